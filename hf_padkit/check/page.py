"""The words of a report, as plain text and as HTML. The command's table is made of the same parts."""

import math
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_padkit.check.report import Case, Report

COLUMNS = ("Case", "Status", "Difference", "Tolerance", "Cause")
HAZARDS_TITLE = "Hazards: hand-written recipes that are wrong for this model"

_COLOURS = {"pass": "#228833", "fail": "#cc3311", "unsupported": "#b8860b", "skipped": "#888888"}


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "no result"
    return f"{value:.1e}" if 0 < value < 0.01 else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def overview(report: "Report") -> str:
    setting = report.environment
    attention = setting["attention"] and f"{setting['attention']} attention"
    parts = [setting["task"], f"{setting['dtype']} on {setting['device']}", attention]
    parts += [f"{setting['examples']} examples", f"noise floor {number(report.noise_floor)}"]
    return ", ".join(filter(None, parts))


def cells(case: "Case") -> tuple[str, ...]:
    name = case.name if case.world_size == 1 else f"{case.name} ({case.world_size} processes)"
    return name, case.status, number(case.max_abs_diff), number(case.tolerance), case.cause or ""


def details(case: "Case") -> list[tuple[str, str]]:
    """What there is to say beyond the table, under a short label each."""
    places = [f"first in {case.first_module}"] if case.first_module else []
    if case.cause and case.worst_example is not None:
        token = "" if case.worst_token is None else f", token {case.worst_token}"
        text = "" if case.worst_token_text is None else f" ({case.worst_token_text!r})"
        places.append(f"worst in example {case.worst_example}{token}{text}")
    proof = "" if case.diff_after_fix is None else f" Rerun that way, the difference is {number(case.diff_after_fix)}."
    lines = {"Why" if case.cause else "Note": case.reason, "Where": "; ".join(places)}
    lines["Fix"] = case.fix and case.fix + proof
    return [(label, text) for label, text in lines.items() if text]


def metric_lines(metric: dict[str, Any] | None) -> list[str]:
    if metric is None:
        return []
    return [
        f"{name} on {metric['examples']:,} examples: {_score(alone)} alone, {_score(metric['batched'][name])} batched"
        for name, alone in metric["alone"].items()
    ]


def as_text(report: "Report") -> str:
    lines = [f"{report.model}: {report.verdict}", overview(report), *report.notes]
    for case in report.cases:
        name, status, difference, tolerance, cause = cells(case)
        measured = "" if case.status == "skipped" else f", difference {difference}, tolerance {tolerance}"
        lines.append(f"{name}: {status}{f' ({cause})' if cause else ''}{measured}")
        lines += [f"    {label}: {text}" for label, text in details(case)]
    lines += metric_lines(report.metric)
    for hazard in report.hazards:
        lines.append(f"hazard {hazard.name} ({hazard.cause}): off by {number(hazard.max_abs_diff)}. {hazard.fix}")
    return "\n".join("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines)


def as_html(report: "Report") -> str:
    rows = [_row(COLUMNS, "th")]
    for case in report.cases:
        name, status, *rest = map(escape, cells(case))
        rows.append(_row([name, _coloured(status, case.status), *rest]))
        if said := [f"<b>{label}:</b> {escape(text)}" for label, text in details(case)]:
            rows.append(f'<tr><td></td><td colspan="4" style="text-align:left">{"<br>".join(said)}</td></tr>')
    verdict = _coloured(escape(report.verdict), "pass" if report.ok else "fail")
    remarks = "".join(f"<br>{escape(line)}" for line in [overview(report), *report.notes, *metric_lines(report.metric)])
    parts = [f"<p><b>{escape(report.model)}</b> {verdict}{remarks}</p>", f"<table>{''.join(rows)}</table>"]
    if report.hazards:
        rows = [_row(("Recipe", "Difference", "Cause", "Fix"), "th")]
        for hazard in report.hazards:
            rows.append(_row(map(escape, (hazard.recipe, number(hazard.max_abs_diff), hazard.cause, hazard.fix))))
        parts += [f"<p><b>{HAZARDS_TITLE}</b></p>", f"<table>{''.join(rows)}</table>"]
    # The classes keep notebooks from reading a user's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _score(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _coloured(markup: str, status: str) -> str:
    return f'<b style="color:{_COLOURS[status]}">{markup}</b>'


def _row(markups: Any, tag: str = "td") -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{markup}</{tag}>' for markup in markups) + "</tr>"
