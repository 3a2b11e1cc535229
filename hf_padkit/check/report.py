"""What a check found, as plain values, as text and as HTML. The command's table is made of the same parts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from html import escape
from typing import Any, Literal

from hf_padkit.compat.pickling import pickled_as_part_of

FORMAT = 1
USUAL_CASES = ("right_padding", "left_padding", "padding_free", "generate", "loss", "score", "unpad")
CASE_NAMES = (*USUAL_CASES, "bitwise", "collator", "trainer", "accelerate")
_ON_REQUEST = {
    "bitwise": "equal bits (--bitwise)",
    "collator": "a collator of your own (--collator)",
    "trainer": "gradients (--trainer)",
    "accelerate": "several processes (--num-processes)",
}

COLUMNS = ("Case", "Status", "Difference", "Tolerance", "Cause")
HAZARDS_TITLE = "Hazards: shortcuts to avoid if you batch this model by hand"
ROUNDING_CHANGES_RESULTS = (
    "Rounding this large changes generated texts and close labels. Load the model in float32, or pass bitwise=True to "
    "padkit's generate, predict or score, for results that do not depend on the batch."
)

_COLOURS = {"pass": "#228833", "fail": "#cc3311", "unsupported": "#b8860b", "skipped": "#888888"}

Status = Literal["pass", "fail", "unsupported", "skipped"]


@dataclass(frozen=True)
class Profile:
    """Where a batch differs from the single runs, for drawing."""

    tokens: list[float] = field(default_factory=list)
    """The difference at each token of the worst example, or of each example where outputs are not per token."""
    unit: str = "token"
    layers: dict[str, float] = field(default_factory=dict)
    """Each layer's difference on the worst example, relative to the size of its output."""


@dataclass(frozen=True)
class Case:
    """One way of batching, measured against the examples alone."""

    name: str
    status: Status
    max_abs_diff: float | None = None
    tolerance: float | None = None
    cause: str | None = None
    fix: str | None = None
    first_module: str | None = None
    world_size: int = 1
    reason: str | None = None
    diff_after_fix: float | None = None
    worst_example: int | None = None
    worst_token: int | None = None
    worst_token_text: str | None = None
    first_difference: dict[str, float] | None = None
    profile: Profile | None = field(default=None, repr=False)
    engine: str | None = None
    """What shared the gradient between the processes, such as "FSDP2"."""


@dataclass(frozen=True)
class Hazard:
    """A common hand-written recipe that is wrong for this model."""

    name: str
    max_abs_diff: float
    cause: str
    fix: str
    recipe: str
    profile: Profile | None = field(default=None, repr=False)


Results = tuple[list[Case], list[Hazard]]


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True, repr=False)
class Report:
    """What `check_consistency` found. It prints as text, and shows as a table in a notebook.

    Attributes:
        ok: False if a case fails, if neither padding side works, or if a Trainer's batches could not be read.
        verdict: The outcome in words, with what was checked and what was not.
        model: The model's name.
        environment: The task, dtype, device, attention and library versions.
        cases: One for each way of batching, with its `name`, `status`, `max_abs_diff`, `cause` and `fix`.
        hazards: The common hand-written recipes that are wrong for this model.
        noise_floor: How far rounding alone moves the model's outputs.
        notes: Remarks on the inputs and the precision.
        metric: The scores of `metric=`, alone and batched.

    Example:
        >>> report = check_consistency(model, tokenizer, cases=["right_padding"])
        >>> report.ok, report.to_dict()["cases"][0]["status"]
        (True, 'pass')
    """

    model: str
    environment: dict[str, Any]
    cases: list[Case]
    hazards: list[Hazard]
    noise_floor: float
    notes: list[str] = field(default_factory=list)
    metric: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return not any(case.status == "fail" for case in self.cases) and not (self._no_side_works or self._is_unread)

    @property
    def verdict(self) -> str:
        return " ".join([self.outcome, *coverage(self)])

    @property
    def faults(self) -> list[Case]:
        """The cases that keep it from being `ok`."""
        sides = ("right_padding", "left_padding") if self._no_side_works else ()
        return [case for case in self.cases if case.status == "fail" or case.name in sides]

    @property
    def outcome(self) -> str:
        """The verdict's first sentence."""
        if failed := [f"{case.name} ({case.cause})" for case in self.cases if case.status == "fail"]:
            return f"Not consistent: {', '.join(failed)}."
        if self._no_side_works:
            return "Not consistent: neither padding side gives each example its own result."
        if self._is_unread:
            return f"Skipped: the Trainer could not be checked. {self.cases[0].reason}"
        passed = sum(case.status == "pass" for case in self.cases)
        if not passed:
            return "No case failed, and none passed."
        counted = f"{passed} {'case passes' if passed == 1 else 'cases pass'}, and none fails."
        if any(ROUNDING_CHANGES_RESULTS in (case.reason or "") for case in self.cases):
            return f"Consistent up to rounding: {counted} {ROUNDING_CHANGES_RESULTS}"
        return f"Consistent: {counted}"

    @property
    def _is_unread(self) -> bool:
        return self.environment.get("subject") == "trainer" and all(case.status == "skipped" for case in self.cases)

    @property
    def _no_side_works(self) -> bool:
        sides = [case.status for case in self.cases if case.name in ("right_padding", "left_padding")]
        return len(sides) == 2 and not {"pass", "skipped"} & set(sides)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON values. A number that is not finite becomes None."""
        return {"format": FORMAT, "ok": self.ok, "verdict": self.verdict, **_plain(self)}

    def __repr__(self) -> str:
        lines = [f"{self.model}: {self.outcome}", overview(self), *self.notes]
        for case in [] if self._is_unread else self._faults_first():  # each would repeat the outcome
            name, status, difference, tolerance, cause = cells(case)
            measured = "" if case.max_abs_diff is None else f", difference {difference}, tolerance {tolerance}"
            lines.append(f"{name}: {status}{f' ({cause})' if cause else ''}{measured}")
            lines += [f"    {label}: {text}" for label, text in details(case)]
        lines += metric_lines(self.metric)
        lines += [f"{HAZARDS_TITLE}. They are no failures."] * bool(self.hazards)
        for hazard in self.hazards:
            lines.append(f"    {hazard.name} ({hazard.cause}): off by {number(hazard.max_abs_diff)}. {hazard.fix}")
        lines += coverage(self)
        return "\n".join("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines)

    def _faults_first(self) -> list[Case]:
        return sorted(self.cases, key=lambda case: case not in self.faults)

    def _repr_html_(self) -> str:
        rows = [_row(COLUMNS, "th")]
        for case in self._faults_first():
            name, status, *rest = map(escape, cells(case))
            rows.append(_row([name, _coloured(status, case.status), *rest]))
            if said := [f"<b>{label}:</b> {escape(text)}" for label, text in details(case)]:
                rows.append(f'<tr><td></td><td colspan="4" style="text-align:left">{"<br>".join(said)}</td></tr>')
        verdict = _coloured(escape(self.outcome), "pass" if self.ok else "fail")
        lines = [*coverage(self), overview(self), *self.notes, *metric_lines(self.metric)]
        remarks = "".join(f"<br>{escape(line)}" for line in lines)
        parts = [f"<p><b>{escape(self.model)}</b> {verdict}{remarks}</p>", f"<table>{''.join(rows)}</table>"]
        if self.hazards:
            rows = [_row(("Recipe", "Difference", "Cause", "Fix"), "th")]
            for hazard in self.hazards:
                rows.append(_row(map(escape, (hazard.recipe, number(hazard.max_abs_diff), hazard.cause, hazard.fix))))
            parts += [f"<details><summary>{HAZARDS_TITLE}</summary>", f"<table>{''.join(rows)}</table></details>"]
        # The classes keep notebooks from reading a user's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _plain(value: object) -> Any:
    if isinstance(value, Report | Case | Hazard):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value) if item.name != "profile"}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "no result"
    return f"{value:.1e}" if 0 < value < 0.01 else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def overview(report: Report) -> str:
    setting = report.environment
    attention = setting["attention"] and f"{setting['attention']} attention"
    parts = [setting["task"], setting["dtype"] and f"{setting['dtype']} on {setting['device']}", attention]
    overview = ", ".join(filter(None, [*parts, f"{setting['examples']} examples"]))
    noise = f". Rounding alone moves the outputs by about {number(report.noise_floor)} (the noise floor)."
    return overview + noise * bool(report.noise_floor)


def coverage(report: Report) -> list[str]:
    """What was checked and what was not, a sentence each."""
    setting, statuses = report.environment, {case.name: case.status for case in report.cases}
    checked = [name for name, status in statuses.items() if status != "skipped"]
    left = [name for name in USUAL_CASES if name not in statuses] + [name for name in statuses if name not in checked]
    left += [words for name, words in _ON_REQUEST.items() if name not in statuses]
    inputs = f"{setting['examples']} examples"
    if setting.get("subject", "model") != "model":
        left = [name for name in statuses if name not in checked]
        return [f"Checked on {inputs}: {', '.join(checked)}."] * bool(checked) + [
            f"Not checked: {', '.join(left)}."
        ] * bool(left)
    if longest := setting.get("longest"):
        inputs += f" of up to {longest:,} tokens"
        left.append("longer inputs (--data)")
    if (with_images := setting.get("with_images")) is not None:
        inputs += f", {with_images} of them with images"
        left += [] if with_images else ["images"]
    sentences = [f"Checked on {inputs}: {', '.join(checked)}."] if checked else []
    return sentences + ([f"Not checked: {', '.join(left)}."] if left else [])


def cells(case: Case) -> tuple[str, ...]:
    where = ", ".join(filter(None, [f"{case.world_size} processes" * (case.world_size > 1), case.engine]))
    name = f"{case.name} ({where})" if where else case.name
    return name, case.status, number(case.max_abs_diff), number(case.tolerance), case.cause or ""


def details(case: Case) -> list[tuple[str, str]]:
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


def _score(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _coloured(markup: str, status: str) -> str:
    return f'<b style="color:{_COLOURS[status]}">{markup}</b>'


def _row(markups: Iterable[str], tag: str = "td") -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{markup}</{tag}>' for markup in markups) + "</tr>"
