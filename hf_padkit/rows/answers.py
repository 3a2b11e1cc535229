"""Encodes prompts with completions, and chats, so that only the answers get labels."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.rendering import Chat, is_chat, render_chat, tagged_answers, tokenize_rendered
from hf_padkit.rows.chats.turns import RenderedChat, Span, answer_turns, shared_length, special_token_pattern
from hf_padkit.rows.tokenizing import Row, frame_of, tokenize, tokenize_texts


def encode_completions(tokenizer: Any, prompts: list[str], completions: list[str], ignored: int | None) -> list[Row]:
    """The prompt keeps the very tokens that it has alone, as it will when the model is asked to complete it."""
    closing = len(frame_of(tokenizer).closing)
    wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    encoded = [row["input_ids"] for row in tokenize_texts(tokenizer, [*prompts, *wholes])]
    unclosed = [ids[: len(ids) - closing] for ids in encoded]
    end = tokenizer.eos_token or tokenizer.sep_token
    end_ids = [tokenizer.convert_tokens_to_ids(end)] if end else []
    rows = []
    for head, whole, completion in zip(unclosed[: len(prompts)], unclosed[len(prompts) :], completions, strict=True):
        tail = whole[len(head) :] if whole[: len(head)] == head else _continuation(tokenizer, completion)
        if end and not completion.rstrip().endswith(end):
            tail += end_ids
        rows.append(_row(head + tail, None if ignored is None else [ignored] * len(head) + tail))
    return rows


def encode_chats(
    tokenizer: Any, rows: Sequence[Mapping[str, Any]], numbers: Sequence[int], ignored: int | None
) -> list[Row]:
    """Rows with `messages`, or with a `prompt` and a `completion` that are lists of messages."""
    chats = [_chat_of(row, number) for row, number in zip(rows, numbers, strict=True)]
    renderers = [partial(render_chat, tokenizer, row=row, number=at) for row, at in zip(rows, numbers, strict=True)]
    texts = [render(chat) for render, (chat, _) in zip(renderers, chats, strict=True)]
    encoded = tokenize_rendered(tokenizer, texts)
    if ignored is None:
        return [_row(ids, None) for ids in encoded["input_ids"]]
    special, results = special_token_pattern(tokenizer), []
    for at, ((chat, first), ids) in enumerate(zip(chats, encoded["input_ids"], strict=True)):
        turns = answer_turns(chat, first)
        tagged = tagged_answers(tokenizer, chat, rows[at])
        if tagged and (first == 0 or len(tagged) == len(answer_turns(chat))):
            wanted = tagged[len(tagged) - len(turns) :] if first else tagged
            spans = [_with_end_token(texts[at], span, special) for span in wanted]
        else:
            try:
                spans = RenderedChat(chat, texts[at], renderers[at], special, tokenizer.eos_token).answers(turns)
            except PadkitError as error:
                raise PadkitError(
                    f"Row {numbers[at]}: {error}. Put {{% generation %}} tags around the template's assistant turns."
                ) from error
        labels = [ignored] * len(ids)
        for start, end in _token_spans(tokenizer, encoded, at, texts[at], spans):
            labels[start:end] = ids[start:end]
        results.append(_row(ids, labels))
    return results


def _row(ids: list[int], labels: list[int] | None) -> Row:
    return {"input_ids": ids, "attention_mask": [1] * len(ids)} | ({} if labels is None else {"labels": labels})


def _continuation(tokenizer: Any, text: str) -> list[int]:
    """The tokens of `text` in mid-stream. At the start of a text, SentencePiece would put a space before it."""
    for anchor in ("\n", "0", "."):
        head, whole = tokenize(tokenizer, [anchor, anchor + text], add_special_tokens=False)["input_ids"]
        if whole[: len(head)] == head:
            return list(whole[len(head) :])
    return list(tokenize(tokenizer, text, add_special_tokens=False)["input_ids"])


def _chat_of(row: Mapping[str, Any], number: int) -> tuple[Chat, int]:
    """The whole chat, and the first turn that may get labels."""
    if not is_chat(row.get("prompt")) or "completion" not in row:
        return row.get("messages", row.get("prompt")), 0
    completion = row["completion"]
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    if not is_chat(completion):
        raise PadkitError(f"Row {number}: `completion` is {completion!r:.60}. Give it a text or a list of messages.")
    return [*row["prompt"], *completion], len(row["prompt"])


def _with_end_token(text: str, span: Span, special: re.Pattern[str]) -> Span:
    """Many templates close their generation tag before the end token, and a model trained so never stops."""
    start, end = span
    answer = text[start:end].rstrip()
    if any(token.end() == len(answer) for token in special.finditer(answer)):
        return span
    follows = special.match(text, len(text) - len(text[end:].lstrip(" ")))
    return start, follows.end() if follows else end


def _token_spans(tokenizer: Any, encoded: Any, at: int, text: str, spans: Sequence[Span]) -> list[Span]:
    """The tokens that hold any character of each span."""
    if not spans:
        return []
    if encoded.is_fast:
        starts, ends = np.array(encoded.encodings[at].offsets).T
        return [(int((ends <= start).sum()), int((starts < end).sum())) for start, end in spans]
    ids = encoded["input_ids"][at]
    heads = tokenize_rendered(tokenizer, [text[:edge] for span in spans for edge in span])["input_ids"]
    return [(shared_length(before, ids), len(through)) for before, through in zip(heads[::2], heads[1::2], strict=True)]
