"""Turns what the user passed into encoded rows, and refuses those that cannot run before any work starts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import input_name_of
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.prompts import prompt_ids
from hf_padkit.rows.tokenizing import Row


def prepare_inputs(
    tokenizer: Any,
    inputs: Iterable[Any],
    model: nn.Module | None,
    *,
    truncation: bool,
    max_input_length: int | None,
    opens_answer: bool,
    room: int = 0,
    pad_to_multiple_of: int | None = None,
) -> tuple[Collation, list[Row]]:
    """Unpadded rows, and the collation that batches them. A cut to the hard limit leaves `room` for new tokens."""
    for name, size in {"max_input_length": max_input_length, "pad_to_multiple_of": pad_to_multiple_of}.items():
        if size is not None:
            require_whole_number(name, size, least=1)
    collation = Collation(tokenizer=tokenizer, pad_to_multiple_of=pad_to_multiple_of, make_labels=False)
    if model is not None and input_name_of(model) != "input_ids":
        rows = [dict(clip) if isinstance(clip, Mapping) else {"audio": clip} for clip in inputs]
    else:
        rows = prompt_ids(tokenizer, inputs, add_generation_prompt=opens_answer, keep_answers=not opens_answer)
    if not rows:
        return collation, []
    if model is not None:
        collation = collation.bound_to(model)
    if truncation:
        hard_limit = collation.rules.hard_limit if collation.rules else None
        usable = hard_limit - room if hard_limit and room < hard_limit else hard_limit
        cut_at = min(filter(None, (max_input_length, usable)), default=None)
        collation = replace(collation, truncation=True, max_length=cut_at)
    rows = collation.prepare(rows)
    if max_input_length is not None:
        lengths = collation.lengths(rows).reshape(len(rows), -1)[:, 0]
        if (too_long := lengths > max_input_length).any():
            raise PadkitError(
                f"Input {too_long.argmax()} has {lengths[too_long.argmax()]} tokens, more than max_input_length "
                f"({max_input_length}). Shorten it, or pass truncation=True to have it cut."
            )
    return collation, rows


def is_plain(row: Row) -> bool:
    """Whether a row holds nothing but its ids, a full mask and the token types that a single text gets."""
    defaults = {"attention_mask": 1, "token_type_ids": 0}
    return all(name == "input_ids" or (name in defaults and (row[name] == defaults[name]).all()) for name in row)
