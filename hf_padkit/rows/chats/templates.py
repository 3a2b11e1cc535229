"""Checks chats, and renders them with the tokenizer's template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import Tokenizer, require_text

Chat = Sequence[Row]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


@dataclass(frozen=True)
class ChatSettings:
    """What the caller asks of every chat."""

    train_on: Literal["all", "last"] = "all"
    continue_final_message: bool = False
    template_kwargs: Mapping[str, object] | None = None
    """A row's own `chat_template_kwargs` win over these."""
    from_arrow: bool = False
    """The rows surely come from Arrow, which gives every nested record every key."""


@dataclass(frozen=True)
class Conversation:
    messages: Chat
    options: Row
    """What the template takes beside the messages."""
    number: int
    first_answer: int = 0
    """The first turn that may get labels."""
    opens_answer: bool = False

    @classmethod
    def of(cls, parts: Row, row: Row, number: int) -> Self:
        """`parts` are `messages`, or a `prompt` and perhaps its `completion`. `row` may bring the options."""
        chat, completion = parts["messages" if "messages" in parts else "prompt"], parts.get("completion", ())
        if not is_chat(chat):
            raise PadkitError(
                f"Row {number}: `messages` is {chat!r:.60}. Give it a list of messages, or filter it out."
            )
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if "completion" in parts and not is_chat(completion):
            raise PadkitError(
                f"Row {number}: `completion` is {completion!r:.60}. Give it a text or a list of messages."
            )
        messages = [_checked(message, turn, number) for turn, message in enumerate([*chat, *completion])]
        options = {name: row[name] for name in ("tools", "documents") if row.get(name)}
        return cls(messages, options | (row.get("chat_template_kwargs") or {}), number, len(chat) if completion else 0)

    def before_its_answer(self) -> Self:
        return replace(self, messages=self.messages[: self.first_answer or None], opens_answer=True)

    def render(self, tokenizer: Tokenizer, messages: Chat, *, open_answer: bool = False) -> str:
        if not getattr(tokenizer, "chat_template", None):
            raise PadkitError(
                f"Row {self.number} is a chat, but the tokenizer has no chat template. Use the tokenizer of a chat "
                "model, or set tokenizer.chat_template."
            )
        try:
            text = tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=open_answer, **self.options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise PadkitError(
                f"Row {self.number}: the chat template refuses `messages`: {error}. Mend the chat."
            ) from error
        return require_text(text, "messages", self.number)

    def tagged_answers(self, tokenizer: Tokenizer) -> list[tuple[int, int]]:
        """The spans of characters inside the template's generation tags, where it has any."""
        options = {**tokenizer.special_tokens_map, **self.options}
        template = tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
        if not _GENERATION_TAG.search(template):
            return []
        from transformers.utils.chat_template_utils import render_jinja_template  # this loads torch

        _, spans = render_jinja_template(
            conversations=[list(self.messages)], chat_template=template, return_assistant_tokens_mask=True, **options
        )
        return list(spans[0])


def _checked(message: object, turn: int, number: int) -> Row:
    fields = message if isinstance(message, Mapping) else {}
    if fields.get("role") and (fields.get("content") is not None or fields.get("tool_calls")):
        # Arrow gives every message every key, and templates test for a key's presence.
        return {key: value for key, value in fields.items() if value is not None or key == "content"}
    raise PadkitError(f"Row {number}: message {turn} is {message!r:.80}. Give it a `role` and a `content`.")
