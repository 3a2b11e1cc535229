"""Tokenizes chats, with labels on the assistant's turns."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.answers import token_row
from hf_padkit.rows.chats.templates import Conversation
from hf_padkit.rows.chats.turns import RenderedChat, Span, answer_turns, shared_length, special_token_pattern
from hf_padkit.rows.fields import Row
from hf_padkit.rows.tokenizing import BatchEncoding, Tokenizer, tokenize


def encode_chats(tokenizer: Tokenizer, chats: Sequence[Conversation], ignored: int | None) -> list[Row]:
    """Without `ignored`, the rows get no labels."""
    texts = [chat.render(tokenizer, chat.messages, open_answer=chat.opens_answer) for chat in chats]
    encoded = _tokenize_rendered(tokenizer, texts)
    if ignored is None:
        return [token_row(ids, None) for ids in encoded["input_ids"]]
    special, results = special_token_pattern(tokenizer), []
    for at, (chat, ids) in enumerate(zip(chats, encoded["input_ids"], strict=True)):
        labels = [ignored] * len(ids)
        for start, end in _token_spans(
            tokenizer, encoded, at, texts[at], _answers(tokenizer, chat, texts[at], special)
        ):
            labels[start:end] = ids[start:end]
        results.append(token_row(ids, labels))
    return results


def _answers(tokenizer: Tokenizer, chat: Conversation, text: str, special: re.Pattern[str]) -> list[Span]:
    turns, tagged = answer_turns(chat.messages, chat.first_answer), chat.tagged_answers(tokenizer)
    if tagged and (chat.first_answer == 0 or len(tagged) == len(answer_turns(chat.messages))):
        wanted = tagged[len(tagged) - len(turns) :] if chat.first_answer else tagged
        return [_with_end_token(text, span, special) for span in wanted]
    try:
        rendered = RenderedChat(chat.messages, text, partial(chat.render, tokenizer), special, tokenizer.eos_token)
        return rendered.answers(turns)
    except PadkitError as error:
        raise PadkitError(
            f"Row {chat.number}: {error}. Put {{% generation %}} tags around the template's assistant turns."
        ) from error


def _tokenize_rendered(tokenizer: Tokenizer, texts: list[str]) -> BatchEncoding:
    """A template writes its own special tokens, so the tokenizer adds none."""
    return tokenize(tokenizer, texts, add_special_tokens=False)


def _with_end_token(text: str, span: Span, special: re.Pattern[str]) -> Span:
    """Many templates close their generation tag before the end token, and a model trained so never stops."""
    start, end = span
    answer = text[start:end].rstrip()
    if any(token.end() == len(answer) for token in special.finditer(answer)):
        return span
    follows = special.match(text, len(text) - len(text[end:].lstrip(" ")))
    return start, follows.end() if follows else end


def _token_spans(tokenizer: Tokenizer, encoded: BatchEncoding, at: int, text: str, spans: Sequence[Span]) -> list[Span]:
    """The tokens that hold any character of each span."""
    if not spans:
        return []
    if encoded.is_fast:
        starts, ends = np.array(encoded.encodings[at].offsets).T
        return [(int((ends <= start).sum()), int((starts < end).sum())) for start, end in spans]
    ids = encoded["input_ids"][at]
    heads = _tokenize_rendered(tokenizer, [text[:edge] for span in spans for edge in span])["input_ids"]
    return [(shared_length(before, ids), len(through)) for before, through in zip(heads[::2], heads[1::2], strict=True)]
