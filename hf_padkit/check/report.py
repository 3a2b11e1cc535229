"""What a check found, as plain values."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from hf_padkit.check.page import as_html, as_text

FORMAT = 1
CASE_NAMES = ("right_padding", "left_padding", "padding_free", "generate", "loss", "collator", "trainer", "accelerate")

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
    first_difference: dict[str, Any] | None = None
    profile: Profile | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Hazard:
    """A common hand-written recipe that is wrong for this model."""

    name: str
    max_abs_diff: float
    cause: str
    fix: str
    recipe: str
    profile: Profile | None = field(default=None, repr=False)


@dataclass(frozen=True, repr=False)
class Report:
    model: str
    environment: dict[str, Any]
    cases: list[Case]
    hazards: list[Hazard]
    noise_floor: float
    notes: list[str] = field(default_factory=list)
    metric: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return not any(case.status == "fail" for case in self.cases) and not self._no_side_works

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        if failed := [f"{case.name} ({case.cause})" for case in self.cases if case.status == "fail"]:
            return f"Not consistent: {', '.join(failed)}."
        if self._no_side_works:
            return "Not consistent: neither padding side gives each example its own result."
        passed = sum(case.status == "pass" for case in self.cases)
        if not passed:
            return "No case failed, and none passed."
        return f"Consistent: {passed} {'case passes' if passed == 1 else 'cases pass'}, and none fails."

    @property
    def _no_side_works(self) -> bool:
        sides = [case.status for case in self.cases if case.name in ("right_padding", "left_padding")]
        return len(sides) == 2 and not {"pass", "skipped"} & set(sides)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON values: a number that is not finite becomes None."""
        return {"format": FORMAT, "ok": self.ok, **_plain(self)}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def _plain(value: Any) -> Any:
    if isinstance(value, Report | Case | Hazard):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value) if item.name != "profile"}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
