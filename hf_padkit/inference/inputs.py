"""Turns what the user passed into examples, and refuses those that cannot run before any work starts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from hf_padkit.collate.collation import Collation
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.field_table import Example

Result = TypeVar("Result")


def prepare_inputs(
    collation: Collation,
    rows: Sequence[object],
    *,
    truncation: bool,
    max_input_length: int | None,
    room: int = 0,
    numbers: Sequence[int] | None = None,
) -> list[Example]:
    """Unpadded examples. A cut to the model's hard limit leaves `room` for new tokens."""
    for name, size in {
        "max_input_length": max_input_length,
        "pad_to_multiple_of": collation.pad_to_multiple_of,
    }.items():
        if size is not None:
            require_whole_number(name, size, least=1)
    if truncation:
        hard_limit = collation.rules.hard_limit if collation.rules else None
        usable = hard_limit - room if hard_limit and room < hard_limit else hard_limit
        cut_at = min(filter(None, (max_input_length, usable)), default=None)
        collation = replace(collation, truncation=True, max_length=cut_at)
    numbers = range(len(rows)) if numbers is None else numbers
    examples = collation.prepare(rows, numbers=numbers)
    if max_input_length is not None:
        lengths = collation.lengths(examples)[:, 0]
        if (too_long := lengths > max_input_length).any():
            raise PadkitError(
                f"Input {examples[int(too_long.argmax())].number} has {lengths[too_long.argmax()]} tokens, more than "
                f"max_input_length ({max_input_length}). Shorten it, or pass truncation=True to have it cut."
            )
    return examples


def by_input(examples: Sequence[Example], results: Sequence[Result]) -> list[list[Result]]:
    """Gathers the results of each input's documents or windows, which follow each other."""
    pairs = groupby(zip(examples, results, strict=True), key=lambda pair: pair[0].number)
    return [[result for _, result in own] for _, own in pairs]
