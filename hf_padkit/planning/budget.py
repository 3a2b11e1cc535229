"""What one batch may hold, and what it costs.

Throughout planning, `lengths` is an integer array `[n]`, or `[n, k]` for examples with k parts that are
padded separately, such as the source and the target of a translation.
"""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_padkit.errors import PadkitError

Ints = NDArray[np.int64]

# The length at which attention costs as much as the rest of a mid-sized Transformer's layer.
_ATTENTION_BREAK_EVEN = 4096
_UNLIMITED = 2**62


@dataclass(frozen=True)
class Budget:
    """Limits on one batch. `None` means no limit."""

    batch_size: int | None = None
    max_tokens: int | None = None
    padding_free: bool = False
    multiple: int | None = None
    """Every padded width, or the whole row when padding-free, is rounded up to a multiple of this."""

    def __post_init__(self) -> None:
        limits = {"batch_size": self.batch_size, "max_batch_tokens": self.max_tokens}
        for name, value in (limits | {"pad_to_multiple_of": self.multiple}).items():
            if value is not None:
                require_whole_number(name, value, least=1)

    def positions(self, lengths: ArrayLike) -> int:
        """The positions that one batch of these examples holds, padding included."""
        parts = as_parts(lengths)
        if self.padding_free:
            return int(self.rounded(parts.sum(axis=0)).sum())
        return len(parts) * int(self.rounded(parts.max(axis=0, initial=0)).sum())

    def rounded(self, widths: Ints) -> Ints:
        return -(-widths // self.multiple) * self.multiple if self.multiple else widths

    @property
    def max_rows(self) -> int:
        return self.batch_size or _UNLIMITED

    def rows_at(self, widths: Ints) -> Ints:
        """How many rows a batch may have at each of these padded widths. One row is always allowed."""
        rows: Ints = np.clip((self.max_tokens or _UNLIMITED) // np.maximum(widths, 1), 1, self.max_rows)
        return rows

    def room(self, part_count: int = 1) -> int:
        """The sum of lengths that surely fits into one padding-free batch once each part is rounded up."""
        step = self.multiple or 1
        cap = self.max_tokens or _UNLIMITED
        return cap if step == 1 else (cap // step - (part_count - 1)) * step


def as_parts(lengths: ArrayLike) -> Ints:
    """Lengths as `[n, k]`."""
    array = np.asarray(lengths, dtype=np.int64)
    return array[:, None] if array.ndim == 1 else array


def work(widths: Ints) -> NDArray[np.float64]:
    """The compute that one row of each width takes, in tokens: linear layers plus attention."""
    return np.asarray(widths * (1 + widths / _ATTENTION_BREAK_EVEN), dtype=np.float64)


def require_whole_number(name: str, value: object, *, least: int, most: float = np.iinfo(np.int64).max) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PadkitError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    if int(value) > most:
        raise PadkitError(f"{name} is {value!r}, which is too large to count with. Pass a smaller number.")
