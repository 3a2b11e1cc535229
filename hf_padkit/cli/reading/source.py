"""What every part of the reader shares: the request, the limits, and the account of what was guessed or skipped."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hf_padkit.errors import PadkitError

MAX_ROW_SIZE = 10_000_000
"""Characters, or token ids, in one row."""
MAX_JSON_DEPTH = 100

Records = Iterator[tuple[int, dict[str, Any]]]
"""Rows as the file has them, each with its line or row number, counted from 1."""


@dataclass
class Source:
    name: str
    column: str | None = None
    encoding: str | None = None
    split: str | None = None
    with_label: bool = False
    unit: str = "line"
    fraction_read: Callable[[], float | None] = lambda: None
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, int] = field(default_factory=dict)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def skip(self, number: int, reason: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, number)

    def error(self, cause: str, number: int | None = None) -> PadkitError:
        place = self.name if number is None else f"{self.name}, {self.unit} {number}"
        return PadkitError(f"{place}: {cause}")

    def too_large(self, number: int, fix: str = "Split it into several examples.") -> PadkitError:
        return self.error(f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters. {fix}", number)

    def refuse_split(self) -> None:
        if self.split is not None:
            raise self.error("this data has no splits. Leave out --split.")
