"""Encodes prompts with completions, and chats, so that only the answers get labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_padkit.data.tokenizing import Row, frame_of, tokenize, tokenize_texts


def encode_completions(tokenizer: Any, prompts: list[str], completions: list[str], ignored: int | None) -> list[Row]:
    closing = len(frame_of(tokenizer).closing)
    rows = []
    tails = tokenize(tokenizer, completions, add_special_tokens=False)["input_ids"]
    for head, tail in zip(tokenize_texts(tokenizer, prompts), tails, strict=True):
        ids = head["input_ids"][: len(head["input_ids"]) - closing]
        tail = [*tail, tokenizer.eos_token_id]
        rows.append({"input_ids": ids + tail, "labels": [-100] * len(ids) + tail})
    return rows


def encode_chats(
    tokenizer: Any, rows: Sequence[Mapping[str, Any]], numbers: Sequence[int], ignored: int | None
) -> list[Row]:
    raise NotImplementedError
