"""Turns what the user passed into examples, and refuses those that cannot run before any work starts."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.models.introspection import setting_of, unwrap
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.columns.padding import pad_only_id
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.ragged import is_single, numbers_in
from hf_padkit.rows.tokenizing import Tokenizer, length_limit


def checked_model(model: object, tokenizer: object, *, keep_compiled: bool = False) -> nn.Module:
    """Return the model without the wrappers that distribute it, or say what the first two arguments should be."""
    if not isinstance(model, nn.Module):
        fix = "Pass the model first, and then its tokenizer." if isinstance(tokenizer, nn.Module) else None
        fix = fix or "Load it first, as with AutoModelForCausalLM.from_pretrained(name)."
        raise PadkitError(f"The model is {model if isinstance(model, str) else type(model).__name__!r:.60}. {fix}")
    if isinstance(tokenizer, str | list | tuple | nn.Module):
        raise PadkitError(
            f"The tokenizer is a {type(tokenizer).__name__}. Pass AutoTokenizer.from_pretrained(name), or None for ids."
        )
    plain: nn.Module = unwrap(model, keep_compiled=keep_compiled)
    return plain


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
    require_sizes(max_input_length=max_input_length, pad_to_multiple_of=collation.pad_to_multiple_of)
    if truncation:
        hard_limit = collation.rules.hard_limit if collation.rules else None
        usable = hard_limit - room if hard_limit and room < hard_limit else hard_limit
        cut_at = min(filter(None, (max_input_length, usable)), default=None)
        collation = replace(collation, truncation=True, max_length=cut_at)
    numbers = range(len(rows)) if numbers is None else numbers
    examples = collation.prepare(rows, numbers=numbers)
    warn_of_unmasked_padding(collation.reader.tokenizer, rows, numbers)
    if max_input_length is not None:
        lengths = collation.lengths(examples)[:, 0]
        if (too_long := lengths > max_input_length).any():
            raise PadkitError(
                f"Input {examples[int(too_long.argmax())].number} has {lengths[too_long.argmax()]} tokens, more than "
                f"max_input_length ({max_input_length}). Shorten it, or pass truncation=True to have it cut."
            )
    return examples


def require_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None:
            require_whole_number(name, size, least=1)


def without_length_limit(collation: Collation) -> Collation:
    return replace(collation, rules=collation.rules and replace(collation.rules, hard_limit=None))


def window_size(model: nn.Module, collation: Collation, max_input_length: int | None) -> int | None:
    limit = min(filter(None, (max_input_length, collation.rules.hard_limit if collation.rules else None)), default=None)
    return limit or setting_of(model, "max_position_embeddings") or length_limit(collation.reader.tokenizer)


def by_input(examples: Iterable[Example]) -> dict[int, list[Example]]:
    """Gathers each input's documents or windows, which follow each other."""
    return {number: list(own) for number, own in groupby(examples, key=lambda example: example.number)}


def warn_of_unmasked_padding(tokenizer: Tokenizer, rows: Sequence[Any], numbers: Sequence[int]) -> None:
    """Refuse ids that are padded with a token which may also be text. One EOS at an end may be either, and warns."""
    pad = getattr(tokenizer, "pad_token_id", None)
    if pad is None or pad_only_id(tokenizer) is not None or len(rows) < 2 or not all(map(_is_bare_ids, rows)):
        return
    ids = [row["input_ids"] if isinstance(row, Mapping) else row for row in rows]
    if len(set(map(len, ids))) > 1:
        return
    ends = np.array(
        [[own[at] == pad for at in (0, 1, -1, -2)] for own in map(numbers_in, ids) if own is not None and own.ndim == 1]
    )
    for padded, twice in (ends.T[:2], ends.T[2:]) if len(ends) == len(rows) else ():
        is_padding = padded.any() and (
            pad not in (tokenizer.eos_token_id, tokenizer.bos_token_id) or twice[padded].any()
        )
        if is_padding or 1 / 4 <= padded.mean() < 1:
            message = (
                f"The inputs are ids of one length, and input {numbers[int(padded.argmax())]} has the pad token at "
                "one end. Without an attention_mask, padding would be read as text. Tokenize without padding=True, or "
                "pass the tokenizer's whole output, with its mask."
            )
            if is_padding:
                raise PadkitError(message)
            return warnings.warn(message, PadkitWarning, stacklevel=3)


def _is_bare_ids(row: Any) -> bool:
    if isinstance(row, Mapping):
        return row.keys().isdisjoint(("attention_mask", "labels")) and _is_bare_ids(row.get("input_ids"))
    return not is_single(row) and len(row) > 1 and not isinstance(next(iter(row)), str | Mapping)
