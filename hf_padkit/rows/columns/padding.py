"""Padding that a row brings without a mask. Only a pad token that can be nothing else tells where it is."""

import re
from collections.abc import Sequence

import numpy as np

from hf_padkit.rows.fields import Row
from hf_padkit.rows.ragged import Array, Cell, Ragged, is_nested, is_single, numbers_in
from hf_padkit.rows.tokenizing import Tokenizer

_OTHER_ROLES = ("eos", "bos", "sep", "cls", "unk", "mask")
# A chat model's tokenizer may pad with the token that ends a document, and name another one as its EOS.
_NAMES_AN_END = re.compile(r"end|eo[stm]|</s>", re.IGNORECASE)


def pad_only_id(tokenizer: Tokenizer) -> int | None:
    """Return the pad id, unless that token may also belong to a text, as an EOS or a plain "!" does."""
    token = getattr(tokenizer, "pad_token", None)
    if token is None or len(token) < 2 or _NAMES_AN_END.search(token):
        return None
    has_another_role = any(getattr(tokenizer, f"{role}_token", None) == token for role in _OTHER_ROLES)
    return None if has_another_role else tokenizer.pad_token_id


def with_masks_on_padding(rows: Sequence[Row], pad_id: int | None) -> list[Row]:
    """Give an `attention_mask` to each row that has none and whose ids begin or end with pads."""
    if pad_id is None:
        return list(rows)
    return [
        row | {"attention_mask": _mask_of(row["input_ids"], pad_id)}
        if "attention_mask" not in row and _is_padded(row.get("input_ids"), pad_id)
        else row
        for row in rows
    ]


def ignore_closing_pads(targets: Ragged, pad_id: int | None, ignored: int) -> None:
    """Take the labels off the pads with which each target ends."""
    if pad_id is None or pad_id not in targets.values:
        return
    for target in targets.rows():
        target[np.logical_and.accumulate(np.isin(target, (pad_id, ignored))[::-1])[::-1]] = ignored


def _is_padded(ids: Cell, pad_id: int) -> bool:
    """Anything but ids, or choices of ids, is left to the reading of the fields, which names the fault."""
    if type(ids) is list and ids and type(ids[0]) is int:  # the usual case, told quickly
        return bool(ids[0] == pad_id or ids[-1] == pad_id)
    if is_single(ids):
        return False
    if is_nested(ids):
        return any(_is_padded(choice, pad_id) for choice in ids)
    values = numbers_in(ids)
    return values is not None and values.ndim == 1 and len(values) > 0 and pad_id in (values[0], values[-1])


def _mask_of(ids: Cell, pad_id: int) -> list[Cell]:
    if is_nested(ids):
        return [_mask_of(choice, pad_id) for choice in ids]
    is_text: Array = np.asarray(numbers_in(ids) != pad_id).reshape(-1)
    inside = np.logical_or.accumulate(is_text) & np.logical_or.accumulate(is_text[::-1])[::-1]
    return inside.astype(np.int64).tolist()  # type: ignore[no-any-return]
