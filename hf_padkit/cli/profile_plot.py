"""Draws the profile report."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from hf_padkit.cli.profile_text import percent, strategy_labels
from hf_padkit.cli.terminal import printable
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints

_BLUE, _GREEN, _ORANGE, _GREY = "#4477aa", "#228833", "#ee7733", "#555555"


def draw_profile(report: dict[str, Any], parts: Ints, path: Path) -> None:
    figure = Figure(figsize=(14, 4.2), dpi=120, layout="constrained")
    title = f"{printable(Path(report['data']).name, 80)}: {report['rows']:,} rows, {report['tokens']:,} tokens"
    figure.suptitle(title, parse_math=False, fontweight="bold")
    lengths, truncation, padding = figure.subplots(1, 3, width_ratios=[1.3, 1, 1])
    _draw_lengths(lengths, parts.sum(axis=1), report)
    _draw_truncation(truncation, report)
    _draw_padding(padding, report)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a file's name may be in a script that the font lacks
            figure.savefig(path)
    except OSError as error:
        raise PadkitError(f"--plot {path}: cannot write it: {error.strerror or error}.") from error


def _draw_lengths(axes: Axes, lengths: Ints, report: dict[str, Any]) -> None:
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


def _draw_truncation(axes: Axes, report: dict[str, Any]) -> None:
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


def _draw_padding(axes: Axes, report: dict[str, Any]) -> None:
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
