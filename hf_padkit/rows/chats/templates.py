"""A row's chat, with all that its template takes and all that the caller asks of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.messages import (
    ANSWER_ROLES,
    SYSTEM_ROLES,
    BareChat,
    Chat,
    as_a_tool,
    has_arrow_keys,
    has_arrow_schema,
    parsed,
    plain_copy,
    read_messages,
    records,
)
from hf_padkit.rows.columns.loss_marks import is_marked_off
from hf_padkit.rows.fields import Row
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import require_text

_OPTIONS = ("tools", "functions", "documents", "chat_template_kwargs")
_IMAGE_TAG = "<image>"

Ending = Literal["closed", "open", "continued"]
"""How a rendered chat ends: after its last turn, with the generation prompt, or inside its last message."""


@dataclass(frozen=True)
class ChatSettings:
    """What the caller asks of every chat."""

    train_on: Literal["all", "last"] = "all"
    continue_final_message: bool = False
    template_kwargs: Mapping[str, object] | None = None
    """A row's own `chat_template_kwargs` win over these."""
    from_arrow: bool = False
    """The rows surely come from Arrow, which gives every nested record every key."""
    add_generation_prompt: bool | None = False
    """It concerns chats that are run without labels. With None, a chat gets it unless it ends in an answer."""

    def __post_init__(self) -> None:
        if self.train_on not in ("all", "last"):
            raise PadkitError(
                f'train_on is {self.train_on!r}. Use "all" for every assistant turn, or "last" for the last one.'
            )
        if not isinstance(self.template_kwargs, Mapping | None):
            raise PadkitError(
                f'chat_template_kwargs is {self.template_kwargs!r:.60}. Give a dict, as {{"enable_thinking": False}}.'
            )


@dataclass(frozen=True)
class Conversation:
    messages: Chat
    options: Row
    """What the template takes beside the messages."""
    number: int
    settings: ChatSettings
    prompt_length: int | None = None
    """The number of messages in the prompt, where the row tells it from the completion."""
    holds_answer: bool = True
    """An assistant's message at the end is the row's answer, and no part of its prompt."""
    has_prompt_column: bool = False
    ending: Ending = "closed"

    @classmethod
    def of(cls, parts: Row, row: Row, number: int, settings: ChatSettings, template: str = "") -> Self:
        """`parts` are `messages`, or a `prompt` and perhaps its `completion`. `row` may bring the options."""
        given = [parts["messages" if "messages" in parts else "prompt"], parts.get("completion", ())]
        given = plain_copy([*given, {name: row.get(name) for name in _OPTIONS}])
        if settings.from_arrow or any(map(has_arrow_keys, given[:2])) or has_arrow_schema([*given[2].values()][:2]):
            given = plain_copy(given, drop_nulls=True)
        chat, completion, columns = given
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
        prompt = _with_system(read_messages(chat, number, template), row.get("system"), number)
        messages = read_messages([*prompt, *completion], number, template) if completion else prompt
        return cls(
            messages,
            {**(settings.template_kwargs or {}), **_options(columns, number)},
            number,
            settings,
            prompt_length=len(prompt) if completion else None,
            holds_answer="messages" in parts and not isinstance(row, BareChat),
            has_prompt_column="prompt" in row,
        )

    @property
    def answers(self) -> list[int]:
        """The assistant's turns."""
        return [turn for turn, message in enumerate(self.messages) if message["role"] in ANSWER_ROLES]

    @property
    def learnt(self) -> list[int]:
        """The turns that get labels."""
        turns = self.answers[-1:] if self.settings.train_on == "last" else self.answers
        return [turn for turn in turns if turn >= (self.prompt_length or 0) and not is_marked_off(self.messages[turn])]

    @property
    def ends_in_an_answer(self) -> bool:
        """Whether the chat, or the row's prompt, ends in the beginning of an answer."""
        return self.messages[: self.prompt_length][-1]["role"] in ANSWER_ROLES

    def showing(self, count: int, placeholders: Sequence[str]) -> Self:
        """Where no message says where the row's images go, they open the first one of the user's."""
        contents = [str(message.get("content")) for message in self.messages]
        if not count or any(mark in text for text in contents for mark in (str({"type": "image"}), *placeholders)):
            return self
        if any(_IMAGE_TAG in text for text in contents):  # as in LLaVA's data, whatever the processor's placeholder is
            return replace(self, messages=list(map(_with_images_at_their_tags, self.messages)))
        turn = next((turn for turn, message in enumerate(self.messages) if message["role"] == "user"), 0)
        messages, content = list(self.messages), self.messages[turn]["content"]
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        messages[turn] = messages[turn] | {"content": [{"type": "image"}] * count + parts}
        return replace(self, messages=messages)

    def as_prompt(self) -> Self:
        """What the model is asked."""
        messages = list(self.messages[: self.prompt_length])
        if self.settings.continue_final_message:
            if messages[-1]["role"] not in ANSWER_ROLES or messages[-1].get("tool_calls"):
                raise PadkitError(
                    f"Prompt {self.number} does not end in an assistant's text, so continue_final_message=True has "
                    "nothing to continue. Add the beginning of the answer, or leave the option out."
                )
            return replace(self, messages=messages, ending="continued")
        while self.holds_answer and messages and messages[-1]["role"] in ANSWER_ROLES:
            messages.pop()
        if not messages:
            raise PadkitError(f"Prompt {self.number} holds only an answer. Put a user's message before it.")
        return replace(self, messages=messages, ending="open")


def _with_system(messages: list[Row], system: object, number: int) -> list[Row]:
    if system is None or isinstance(system, float) or not str(system).strip():
        return messages
    if messages[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": require_text(system, "system", number)}, *messages]
    if messages[0]["content"] not in (system, [{"type": "text", "text": system}]):
        raise PadkitError(
            f"Row {number} has a system message, and another in its `system` column: {system!r:.80}. Keep one of them."
        )
    return messages


def _with_images_at_their_tags(message: Row) -> Row:
    content, parts = message["content"], list[Row]()
    if _IMAGE_TAG not in str(content):
        return message
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        texts = re.split(f"({_IMAGE_TAG})", part["text"]) if part["type"] == "text" else []
        pieces = [{"type": "image"} if text == _IMAGE_TAG else part | {"text": text} for text in texts if text]
        parts += pieces or [part]
    return message | {"content": parts}


def _options(columns: Row, number: int) -> Row:
    try:
        functions = map(as_a_tool, records(columns.get("functions"), "`functions`"))
        options = {"tools": [*records(columns.get("tools"), "`tools`"), *functions]}
    except PadkitError as error:
        raise PadkitError(f"Row {number}: {error}.") from None
    options["documents"] = parsed(columns.get("documents"))  # type: ignore[assignment]
    own = parsed(columns.get("chat_template_kwargs"))
    if own and not isinstance(own, dict | float):
        raise PadkitError(f"Row {number}: `chat_template_kwargs` is {own!r:.60}. Give it a dict.")
    given = {name: cell for name, cell in options.items() if cell and not isinstance(cell, float)}
    return given | (own if isinstance(own, dict) else {})
