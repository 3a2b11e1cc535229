"""What a check found, as plain values, as text and as HTML. The command's table is made of the same parts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from html import escape
from typing import Any, Literal

from hf_padkit.compat.pickling import pickled_as_part_of

FORMAT = 1
LAYOUT_CASES = ("right_padding", "left_padding", "padding_free")
USUAL_CASES = (*LAYOUT_CASES, "generate", "loss", "score", "unpad", "predict", "stock_trainer")
TRAINER_CASES = ("examples", "labels", "accumulation")
CASE_NAMES = (*USUAL_CASES, "bitwise", "collator", "trainer", "accelerate")
_ON_REQUEST = {
    "bitwise": "equal bits (--bitwise)",
    "collator": "a collator of your own (--collator)",
    "trainer": "PadkitTrainer (--trainer)",
    "accelerate": "several processes (--num-processes)",
}

_CALLS = {
    "right_padding": "UnifiedCollator",
    "left_padding": "left_pad or UnifiedCollator",
    "padding_free": "UnifiedCollator, padding-free",
    "generate": "generate, and left_pad",
    "loss": "model(**batch).loss",
    "score": "score",
    "unpad": "unpad",
    "predict": "predict",
    "stock_trainer": "Trainer with UnifiedCollator",
    "bitwise": "bitwise=True",
    "collator": "your collator",
    "trainer": "PadkitTrainer",
    "accelerate": "gathered results",
}

COLUMNS = ("Case", "Call", "Status", "Difference", "Tolerance")
HAZARDS_TITLE = "Without padkit, these usual ways go wrong"
CASES_TITLE = "With padkit, against each example alone"
ROUNDING_CHANGES_RESULTS = (
    "Rounding this large changes generated texts and close labels. Load the model in float32, or pass bitwise=True to "
    "padkit's generate, predict or score, for results that do not depend on the batch."
)

_COLOURS = {"pass": "#228833", "fail": "#cc3311", "unsupported": "#b8860b"}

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
    measured_in: str = "outputs"
    """What differs: "outputs", "loss" or "gradient". A gradient's difference is a share of its norm."""


Results = tuple[list[Case], list[Hazard]]


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True, repr=False)
class Report:
    """What `check_consistency` found, which prints as text and shows as a table in a notebook.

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
        lines += [line for case in self.faults for line in _lines_of(case)]
        lines += [f"{HAZARDS_TITLE}:"] * bool(self.hazards)
        lines += [f"    {hazard.recipe}: {extent(hazard)} ({hazard.name}). {hazard.fix}" for hazard in self.hazards]
        lines += [line for case in tried_cases(self) if case not in self.faults for line in _lines_of(case)]
        lines += [*metric_lines(self.metric), *coverage(self)]
        return "\n".join("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines)

    def _repr_html_(self) -> str:
        verdict = _coloured(escape(self.outcome), "pass" if self.ok else "fail")
        lines = [*coverage(self), overview(self), *self.notes, *metric_lines(self.metric)]
        parts = [f"<p><b>{escape(self.model)}</b> {verdict}{''.join(f'<br>{escape(line)}' for line in lines)}</p>"]
        if self.hazards:
            rows = [_row((HAZARDS_TITLE, "Difference", "Cause", "Fix"), "th")]
            for hazard in self.hazards:
                rows.append(_row(map(escape, (hazard.recipe, extent(hazard), hazard.cause, hazard.fix))))
            parts.append(f"<table>{''.join(rows)}</table>")
        rows = [_row((*COLUMNS, "Cause"), "th")]
        for case in sorted(tried_cases(self), key=lambda case: case not in self.faults):
            name, call, status, *rest = map(escape, (*cells(case), case.cause or ""))
            rows.append(_row([name, call, _coloured(status, case.status), *rest]))
            if said := [f"<b>{label}:</b> {escape(text)}" for label, text in details(case)]:
                rows.append(f'<tr><td></td><td colspan="5" style="text-align:left">{"<br>".join(said)}</td></tr>')
        # The classes keep notebooks from reading a user's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}<table>{"".join(rows)}</table></div>'


def _lines_of(case: Case) -> list[str]:
    name, _, status, difference, tolerance = cells(case)
    measured = "" if case.max_abs_diff is None else f", difference {difference}, tolerance {tolerance}"
    head = f"{name}: {status}{f' ({case.cause})' if case.cause else ''}{measured}"
    return [head, *(f"    {label}: {text}" for label, text in details(case))]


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


def extent(hazard: Hazard) -> str:
    size = f"{hazard.max_abs_diff:.0%}" if hazard.measured_in == "gradient" and hazard.max_abs_diff >= 0.01 else None
    return f"{hazard.measured_in} off by {size or number(hazard.max_abs_diff)}"


def tried_cases(report: Report) -> list[Case]:
    return [case for case in report.cases if case.status != "skipped"]


def overview(report: Report) -> str:
    setting = report.environment
    attention = setting["attention"] and f"{setting['attention']} attention"
    parts = [setting["task"], setting["dtype"] and f"{setting['dtype']} on {setting['device']}", attention]
    noise = f"noise {number(report.noise_floor)}" if report.noise_floor else None
    return ", ".join(filter(None, [*parts, f"{setting['examples']} examples", noise]))


def coverage(report: Report) -> list[str]:
    """Say what was checked, what was skipped and what was not asked for, a sentence each."""
    setting, names, left = report.environment, [case.name for case in report.cases], []
    if not (checked := [case.name for case in tried_cases(report)]) and setting.get("subject") == "trainer":
        return []  # the outcome has the reason
    inputs = f"{setting['examples']} examples"
    if setting.get("subject", "model") == "model":
        left = [_ON_REQUEST.get(name, name) for name in CASE_NAMES if name not in names]
        if longest := setting.get("longest"):
            inputs += f" of up to {longest:,} tokens"
            left.append("longer inputs (--data)")
        if (with_images := setting.get("with_images")) is not None:
            inputs += f", {with_images} of them with images"
            left += [] if with_images else ["images"]
    sentences = [f"Checked on {inputs}: {', '.join(checked)}."] if checked else []
    skipped = {case.name: case.reason for case in report.cases if case.status == "skipped"}
    for reason in dict.fromkeys(skipped.values()):
        sentences.append(f"Skipped {', '.join(name for name in skipped if skipped[name] == reason)}: {reason}")
    return sentences + ([f"Not checked: {', '.join(left)}."] if left else [])


def cells(case: Case) -> tuple[str, ...]:
    where = ", ".join(filter(None, [f"{case.world_size} processes" * (case.world_size > 1), case.engine]))
    name = f"{case.name} ({where})" if where else case.name
    return name, _CALLS.get(case.name, ""), case.status, number(case.max_abs_diff), number(case.tolerance)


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
