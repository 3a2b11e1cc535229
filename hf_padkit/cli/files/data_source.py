"""What the readers of all formats share: the request, the limit, and the account of what was guessed or skipped."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_padkit.cli.terminal import printable
from hf_padkit.errors import PadkitError

MAX_ROW_SIZE = 10_000_000
FileRow = dict[str, Any]
NumberedRows = Iterator[tuple[int, FileRow]]
"""Rows as the file has them, each with its line or row number, counted from 1."""


@dataclass
class DataSource:
    name: str
    column: str | None = None
    encoding: str | None = None
    split: str | None = None
    with_label: bool = False
    keeps: Callable[[str], bool] = lambda name: False
    """Which other columns the examples carry along as they are."""
    unit: str = "line"
    fraction_read: Callable[[], float | None] = lambda: None
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, int] = field(default_factory=dict)

    def skip(self, number: int, reason: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, number)

    def error(self, cause: str, number: int | None = None) -> PadkitError:
        place = self.name if number is None else f"{self.name}, {self.unit} {number}"
        return PadkitError(f"{place}: {cause}")

    def too_large(self, number: int, fix: str = "Split it into several examples.") -> PadkitError:
        return self.error(f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters as written. {fix}", number)

    def check_split(self, splits: Sequence[str] = ()) -> None:
        """Refuses a `--split` that the data does not have."""
        if self.split is not None and self.split not in splits:
            unknown = f"there is no split '{self.split}'. The splits are {listed(splits)}. Name one with --split."
            raise self.error(unknown if splits else "this data has no splits. Leave out --split.")


def listed(names: Sequence[str], most: int = 30) -> str:
    shown = ", ".join(f"'{printable(name, 40)}'" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
