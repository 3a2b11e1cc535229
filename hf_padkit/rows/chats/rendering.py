"""Checks chats, and renders them with the tokenizer's template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hf_padkit.errors import PadkitError
from hf_padkit.rows.tokenizing import require_text, tokenize

Chat = Sequence[Mapping[str, Any]]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def render_chat(tokenizer: Any, chat: Any, row: Mapping[str, Any], number: int, *, open_answer: bool = False) -> str:
    """`row` may bring `tools`, `documents` and `chat_template_kwargs` for the template."""
    if not getattr(tokenizer, "chat_template", None):
        raise PadkitError(
            f"Row {number} is a chat, but the tokenizer has no chat template. Use the tokenizer of a chat model, "
            "or set tokenizer.chat_template."
        )
    if not is_chat(chat):
        raise PadkitError(f"Row {number}: `messages` is {chat!r:.60}. Give it a list of messages, or filter it out.")
    for turn, message in enumerate(chat):
        if not isinstance(message, Mapping) or not message.get("role") or not _says_something(message):
            raise PadkitError(f"Row {number}: message {turn} is {message!r:.80}. Give it a `role` and a `content`.")
    try:
        text = tokenizer.apply_chat_template(
            _messages(chat), tokenize=False, add_generation_prompt=open_answer, **_options(row)
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise PadkitError(f"Row {number}: the chat template refuses `messages`: {error}. Mend the chat.") from error
    return require_text(text, "messages", number)


def tagged_answers(tokenizer: Any, chat: Chat, row: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The spans of characters inside the template's generation tags, where it has any."""
    options = {**tokenizer.special_tokens_map, **_options(row)}
    template = tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
    if not _GENERATION_TAG.search(template):
        return []
    from transformers.utils.chat_template_utils import render_jinja_template  # this loads torch

    _, spans = render_jinja_template(
        conversations=[_messages(chat)], chat_template=template, return_assistant_tokens_mask=True, **options
    )
    return list(spans[0])


def tokenize_rendered(tokenizer: Any, texts: Sequence[str]) -> Any:
    """A template writes its own special tokens, so the tokenizer adds none."""
    return tokenize(tokenizer, list(texts), add_special_tokens=False)


def _messages(chat: Chat) -> list[dict[str, Any]]:
    # Arrow gives every message every key, and templates test for a key's presence.
    return [{key: value for key, value in turn.items() if value is not None or key == "content"} for turn in chat]


def _options(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in ("tools", "documents") if row.get(name)} | (
        row.get("chat_template_kwargs") or {}
    )


def _says_something(message: Mapping[str, Any]) -> bool:
    return message.get("content") is not None or bool(message.get("tool_calls"))
