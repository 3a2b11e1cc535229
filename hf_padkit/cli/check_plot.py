"""Draws the check report: the difference at each token, and after each layer."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hf_padkit.check.report import Case, Hazard, Report
from hf_padkit.cli.terminal import printable
from hf_padkit.errors import PadkitError

_MOST_LABELS = 24
# A logarithmic axis has no 0, so equal results are drawn at its foot.
_FLOOR = 1e-9


def draw_check(report: Report, path: Path) -> None:
    figure = Figure(figsize=(14, 6), dpi=120, layout="constrained")
    figure.suptitle(printable(f"{report.model}. {report.verdict}", 140), parse_math=False, fontweight="bold")
    tokens, layers = figure.subplots(1, 2)
    items: list[Case | Hazard] = [*report.cases, *report.hazards]
    profiles = [(item, item.profile) for item in items if item.profile is not None]
    names = list(dict.fromkeys(name for _, profile in profiles for name in profile.layers))
    for index, (item, profile) in enumerate(profiles):
        is_case = isinstance(item, Case)
        style = {"color": f"C{index}", "linestyle": "-" if is_case else "--", "marker": ".", "clip_on": False}
        label = f"{item.name} ({item.status if isinstance(item, Case) else 'hazard'})"
        tokens.plot(np.maximum(profile.tokens, _FLOOR), label=label, **style)
        own = [name for name in names if name in profile.layers]
        heights = np.maximum([profile.layers[name] for name in own], _FLOOR)
        layers.plot([names.index(name) for name in own], heights, **style)
    if tolerance := next((case.tolerance for case in report.cases if case.tolerance), None):
        tokens.axhline(tolerance, color="#555555", linestyle=":", label="tolerance")
    per_token = any(profile.unit == "token" for _, profile in profiles)
    title, unit = (
        ("Difference per token", "token of the worst example") if per_token else ("Difference per example", "example")
    )
    tokens.set(title=title, xlabel=unit, ylabel="largest difference from the single run")
    tokens.xaxis.set_major_locator(MaxNLocator(integer=True))
    layers.set(title="Difference per layer", ylabel="relative to the layer's largest output")
    step = len(names) // _MOST_LABELS + 1
    labels = [printable(".".join(name.split(".")[-2:]), 32) for name in names[::step]]
    layers.set_xticks(range(0, len(names), step), labels, rotation=45, ha="right", fontsize=8, parse_math=False)
    for axes in figure.axes:
        axes.set_yscale("log")
        axes.set_ylim(_FLOOR, max(axes.get_ylim()[1], 1))
        axes.spines[["top", "right"]].set_visible(False)
    try:
        with warnings.catch_warnings(action="ignore"):  # a name may be in a script that the font lacks
            figure.legend(loc="outside lower center", ncols=4, frameon=False)
            figure.savefig(path)
    except OSError as error:
        raise PadkitError(f"--plot {path}: cannot write it: {error.strerror or error}.") from error
