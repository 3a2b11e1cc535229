"""Where the windows of a long sequence lie."""

from typing import NamedTuple

from hf_padkit.errors import PadkitError


class Window(NamedTuple):
    start: int
    new: int
    """The first token that no earlier window holds."""
    end: int


def windows_over(length: int, size: int, overlap: int) -> list[Window]:
    """Gives the windows that a tokenizer makes with `stride=overlap`, which must be less than `size`.

    Eight tokens, with a size of 4 and an overlap of 1, and the new tokens in capitals:

        A B C D
              d E F G
                    g H
    """
    starts = range(0, max(length - overlap, 1), size - overlap)
    return [Window(start, start + overlap if start else 0, min(start + size, length)) for start in starts]


def require_room(size: int, repeated: int, overlap: int, number: int, size_name: str) -> None:
    if size - repeated <= overlap:
        raise PadkitError(
            f"Row {number}: the special tokens and any question or first text take {repeated} of a window's {size} "
            f"tokens, which leaves no more than the overlap ({overlap}). Raise {size_name}, or lower overlap."
        )
