"""Reads messages as OpenAI's format, ShareGPT and Arrow deliver them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row

Chat = Sequence[Row]

ANSWER_ROLES = ("assistant", "model")
SYSTEM_ROLES = ("system", "developer")

_SPEAKERS = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "tool": ("observation", "function", "function_response", "function_result", "tool_response", "tool_result"),
    "function_call": ("tool_call", "tool_calls"),
}
_ROLE_OF = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_TYPES = (*_TEXT_PARTS, "thinking", "reasoning", "image", "audio", "video")


class BareChat(Row):
    """The row made of a chat that came as a mere list. As a prompt, it holds no answer to be left out."""


def is_sharegpt(message: object) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("from"), str) and not message.get("role")


def from_sharegpt(message: Row) -> Row:
    """A ShareGPT message with a `role` and a `content`, and any other as it is.

    Raises PadkitError, with no row in its text, for a `function_call` that holds no call.
    """
    if not is_sharegpt(message) or message.get("value") is None:
        return message
    speaker = message["from"].strip().lower().replace("-", "_")
    role, value = _ROLE_OF.get(speaker, speaker), message["value"]
    others = {key: cell for key, cell in message.items() if key not in ("from", "value")}
    if role != "function_call":
        return others | {"role": role, "content": value}
    found = parsed(value)
    calls: list[Any] = found if isinstance(found, list) else [found]
    if not calls or not all(isinstance(call, dict) and function_of(call).get("name") for call in calls):
        raise PadkitError(f"the function call is {value!r:.60}. Write it as JSON, with a `name` and `arguments`")
    calls = [call if "function" in call else {"type": "function", "function": call} for call in calls]
    return others | {"role": "assistant", "content": "", "tool_calls": calls}


def read_message(message: object, turn: int, number: int) -> Row:
    """A checked message. Its content is None, a text or a list of parts, or data where a tool gave it."""
    try:
        fields = from_sharegpt(message) if isinstance(message, dict) else {}
        # Templates test for a key's presence.
        fields = {key: value for key, value in fields.items() if value is not None or key == "content"}
        if "tool_calls" in fields:
            fields["tool_calls"] = records(fields["tool_calls"], "`tool_calls`")
        content, role = fields.get("content"), fields.get("role")
        if isinstance(content, list) and (role in (*ANSWER_ROLES, *SYSTEM_ROLES, "user") or is_parts(content)):
            fields["content"] = [_text_part(part) for part in content]
    except PadkitError as error:
        raise PadkitError(f"Row {number}: in message {turn}, {error}.") from None
    may_be_empty = role == "tool" or fields.get("tool_calls") or fields.get("tool_responses")
    if role and isinstance(role, str) and (content is not None or may_be_empty):
        return fields | {"content": fields.get("content")}
    raise PadkitError(f"Row {number}: message {turn} is {message!r:.80}. Give it a `role` and a `content`.")


def records(value: object, name: str) -> list[Any]:
    """A list such as `tools`, which data often holds as JSON text, whole or item by item."""
    if value is None or isinstance(value, float) or (isinstance(value, str) and value.strip() in ("", "null")):
        return []  # pandas writes a missing cell as NaN
    items = parsed(value)
    items = [parsed(item) for item in items] if isinstance(items, list) else [items]
    if not all(isinstance(item, dict) or callable(item) for item in items):
        raise PadkitError(f"{name} is {value!r:.60}. Give it a list of dicts, or the same as JSON text")
    return [item for item in items if item]


def parsed(value: object) -> object:
    """What JSON text stands for. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def function_of(call: Row) -> Row:
    """The record with the `name` and `arguments`, which most data nests in the call."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function(call: Row, **fields: object) -> Row:
    function = function_of(call)
    return call | fields if function is call else call | {"function": function | fields}


def is_parts(content: object) -> bool:
    """A tool may also return a list of its own records."""
    return isinstance(content, list) and any(
        isinstance(part, dict) and str(part.get("type")).removeprefix("input_").removesuffix("_url") in _PART_TYPES
        for part in content
    )


def plain_copy(value: Any, drop_nulls: bool = False) -> Any:
    """A copy made of dicts and lists, also of the arrays that pandas holds."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: plain_copy(cell, drop_nulls) for key, cell in value.items() if cell is not None or not drop_nulls}
    if isinstance(value, list | tuple):
        return [plain_copy(item, drop_nulls) for item in value]
    if hasattr(value, "model_dump"):  # the objects of OpenAI's client
        return plain_copy(value.model_dump(), drop_nulls=True)
    return plain_copy(value.tolist(), drop_nulls) if hasattr(value, "tolist") else value


def has_arrow_keys(chat: object) -> bool:
    """Arrow gives all messages the same keys, and fills those that one lacks with null."""
    if not isinstance(chat, list) or not all(isinstance(message, dict) for message in chat):
        return False
    has_null = any(cell is None and key != "content" for message in chat for key, cell in message.items())
    return has_null and len(chat) > 1 and all(message.keys() == chat[0].keys() for message in chat)


def has_arrow_schema(tools: object) -> bool:
    """Nobody writes null for a parameter, or for a keyword that JSON Schema gives a type."""
    if isinstance(tools, list):
        return any(map(has_arrow_schema, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    keywords = ("type", "properties", "items", "enum", "required", "parameters")
    return any(cell is None and key in keywords for key, cell in tools.items()) or has_arrow_schema([*tools.values()])


def _text_part(part: object) -> Row:
    fields = {"text": part} if isinstance(part, str) else part if isinstance(part, dict) else {}
    kind = fields.get("type") or "text"
    if kind in _TEXT_PARTS and isinstance(fields.get("text"), str):
        return {key: cell for key, cell in fields.items() if cell is not None} | {"type": "text"}
    if fields == {"type": "image"}:  # the reader has taken the image itself out
        return fields
    if kind in ("thinking", "reasoning") and isinstance(fields.get(kind) or fields.get("text"), str):
        return fields
    raise PadkitError(
        f"the part {part!r:.60} is of the type `{kind}`, and padkit batches only text and images in a chat. Take the "
        "part out"
    )
