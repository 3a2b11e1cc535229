"""Draws the reports of both commands, for `--plot`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from hf_padkit.check.report import Case, Hazard, Report
from hf_padkit.cli.profile_report import ProfileReport
from hf_padkit.cli.terminal import printable
from hf_padkit.cli.text_reports import percent, strategy_labels
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints

_BLUE, _GREEN, _ORANGE, _GREY = "#4477aa", "#228833", "#ee7733", "#555555"
_MOST_LABELS = 24
# A logarithmic axis has no 0, so equal results are drawn at its foot.
_FLOOR = 1e-9


@contextmanager
def _picture(title: str, height: float, path: Path) -> Iterator[Figure]:
    """An empty figure, which is saved once the caller has drawn on it."""
    figure = Figure(figsize=(14, height), dpi=120, layout="constrained")
    figure.suptitle(printable(title, 140), parse_math=False, fontweight="bold")
    with warnings.catch_warnings(action="ignore"):  # a name may be in a script that the font lacks
        yield figure
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        try:
            figure.savefig(path)
        except OSError as error:
            raise PadkitError(f"--plot {path}: cannot write it: {error.strerror or error}.") from error


def draw_check(report: Report, path: Path) -> None:
    """The difference at each token, and after each layer."""
    with _picture(f"{report.model}. {report.outcome}", 6, path) as figure:
        _draw_differences(*figure.subplots(1, 2), report=report)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)


def draw_profile(report: ProfileReport, parts: Ints, path: Path) -> None:
    title = f"{printable(Path(report['data']).name, 80)}: {report['rows']:,} rows, {report['tokens']:,} tokens"
    with _picture(title, 4.2, path) as figure:
        lengths, truncation, padding = figure.subplots(1, 3, width_ratios=[1.3, 1, 1])
        _draw_lengths(lengths, parts.sum(axis=1), report)
        _draw_truncation(truncation, report)
        _draw_padding(padding, report)


def _draw_differences(tokens: Axes, layers: Axes, *, report: Report) -> None:
    items: list[Case | Hazard] = [*report.cases, *report.hazards]
    profiles = [(item, item.profile) for item in items if item.profile is not None]
    names = list(dict.fromkeys(name for _, profile in profiles for name in profile.layers))
    for index, (item, profile) in enumerate(profiles):
        status, line = (item.status, ".-") if isinstance(item, Case) else ("hazard", ".--")
        colour, label = f"C{index}", f"{item.name} ({status})"
        tokens.plot(np.maximum(profile.tokens, _FLOOR), line, color=colour, label=label, clip_on=False)
        own = [name for name in names if name in profile.layers]
        heights = np.maximum([profile.layers[name] for name in own], _FLOOR)
        layers.plot([names.index(name) for name in own], heights, line, color=colour, clip_on=False)
    if tolerance := next((case.tolerance for case in report.cases if case.tolerance), None):
        tokens.axhline(tolerance, color=_GREY, linestyle=":", label="tolerance")
    per_token = any(profile.unit == "token" for _, profile in profiles)
    unit, across = ("token", "token of the worst example") if per_token else ("example", "example")
    tokens.set(title=f"Difference per {unit}", xlabel=across, ylabel="largest difference from the single run")
    tokens.xaxis.set_major_locator(MaxNLocator(integer=True))
    layers.set(title="Difference per layer", ylabel="relative to the layer's largest output")
    step = len(names) // _MOST_LABELS + 1
    labels = [printable(".".join(name.split(".")[-2:]), 32) for name in names[::step]]
    layers.set_xticks(range(0, len(names), step), labels, rotation=45, ha="right", fontsize=8, parse_math=False)
    for axes in (tokens, layers):
        axes.set_yscale("log")
        axes.set_ylim(_FLOOR, max(axes.get_ylim()[1], 1))


def _draw_lengths(axes: Axes, lengths: Ints, report: ProfileReport) -> None:
    shortest, longest = max(int(lengths.min()), 1), int(lengths.max())
    if longest > 8 * max(report["lengths"]["median"], 1):
        edges = np.unique(np.geomspace(shortest, longest + 1, 50).round())
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel("tokens (logarithmic)")
    else:
        step = (longest - shortest) // 60 + 1
        edges = np.arange(shortest, longest + step + 1, step, dtype=np.float64)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.set_xlabel("tokens")
    axes.stairs(np.histogram(lengths, edges)[0], edges - 0.5, fill=True, color=_BLUE)
    for name, style in (("median", "-"), ("p95", "--"), ("max", ":")):
        value = report["lengths"][name]
        axes.axvline(value, color=_GREY, linestyle=style, linewidth=1.2, ymax=0.88, label=f"{name} {value:,.0f}")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set(title="Lengths", ylabel="rows")
    axes.set_ylim(top=axes.get_ylim()[1] * 1.15)
    axes.legend(loc="upper center", ncols=3, framealpha=1, edgecolor="none")


def _draw_truncation(axes: Axes, report: ProfileReport) -> None:
    cuts = report["truncation"]
    places = np.arange(len(cuts))
    for shift, key, label, colour in (
        (-0.2, "row_fraction", "rows", _BLUE),
        (0.2, "token_fraction", "tokens", _ORANGE),
    ):
        axes.bar(places + shift, [cut[key] for cut in cuts.values()], 0.4, color=colour, label=label)
    axes.set_xticks(places, [f"{int(length):,}" for length in cuts], rotation=45 if len(cuts) > 5 else 0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(title="What max_length would cut", xlabel="max_length", ylim=(0, None))
    axes.legend(frameon=False)


def _draw_padding(axes: Axes, report: ProfileReport) -> None:
    labels = strategy_labels(report)
    labels[report["recommended"]] += "\n(recommended)"
    fractions = [strategy["padding_fraction"] for strategy in report["strategies"]]
    names = [strategy["name"] for strategy in report["strategies"]]
    colours = [_GREEN if name == report["recommended"] else _BLUE for name in names]
    bars = axes.barh([labels[name] for name in names], fractions, color=colours)
    axes.bar_label(bars, [percent(fraction) for fraction in fractions], padding=3)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    cut = f", with rows cut to {report['max_length']:,}" if report["max_length"] else ""
    axes.set(title=f"Padding{cut}", xlabel="share of the positions computed", xlim=(0, 1))
