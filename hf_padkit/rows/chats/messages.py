"""Reads messages as OpenAI's format, ShareGPT and Arrow deliver them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row

Chat = Sequence[Row]

ANSWER_ROLES = ("assistant", "model")
SYSTEM_ROLES = ("system", "developer")

USUAL_ROLES = ("user", "tool", *ANSWER_ROLES, *SYSTEM_ROLES)

_SPEAKERS = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"),
    "tool": (
        "observation",
        "function",
        "function_response",
        "function_result",
        "tool_response",
        "tool_result",
        "ipython",
    ),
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
    others = {key: cell for key, cell in message.items() if key not in ("from", "value")}
    return _spoken_by(message["from"], message["value"], others)


def _with_usual_role(message: Row, template: str) -> Row:
    """Read another name of a role as the usual one, unless the template itself asks for that name."""
    role = message.get("role")
    if (
        not isinstance(role, str)
        or role in USUAL_ROLES
        or _plain_name(role) not in (*_ROLE_OF, *_SPEAKERS, *USUAL_ROLES)
    ):
        return message
    if re.search(rf"""role['"\] ]*(==|!=|in|not in)[ (\[]*(['"]\w+['"], *)*['"]{re.escape(role)}['"]""", template):
        return message
    if message.get("tool_calls"):
        return message | {"role": "assistant"}
    return _spoken_by(role, message.get("content"), message)


def _plain_name(speaker: str) -> str:
    return speaker.strip().lower().replace("-", "_")


def _spoken_by(speaker: str, value: object, others: Row) -> Row:
    role = _ROLE_OF.get(_plain_name(speaker), _plain_name(speaker))
    if role != "function_call":
        return others | {"role": role, "content": value}
    found = parsed(value)
    calls: list[Any] = found if isinstance(found, list) else [found]
    if not calls or not all(isinstance(call, dict) and function_of(call).get("name") for call in calls):
        raise PadkitError(f"the function call is {value!r:.60}. Write it as JSON, with a `name` and `arguments`")
    return others | {"role": "assistant", "content": "", "tool_calls": list(map(as_a_tool, calls))}


def as_a_tool(record: Any) -> Any:
    """Wrap a function or its call of OpenAI's older format."""
    return {"type": "function", "function": record} if isinstance(record, dict) and "function" not in record else record


def read_messages(given: Sequence[object], number: int, template: str = "") -> list[Row]:
    """A message whose role says that it is a call joins the assistant's turn before it."""
    messages: list[Row] = []
    for turn, raw in enumerate(given):
        message = read_message(raw, turn, number, template)
        is_a_call = isinstance(raw, dict) and _ROLE_OF.get(_plain_name(str(raw.get("role")))) == "function_call"
        if is_a_call and message["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
            before = messages.pop()
            message |= before | {"tool_calls": [*before.get("tool_calls", ()), *message["tool_calls"]]}
        messages.append(message)
    return messages


def read_message(message: object, turn: int, number: int, template: str = "") -> Row:
    """A checked message. Its content is None, a text or a list of parts, or data where a tool gave it."""
    try:
        fields = _with_usual_role(from_sharegpt(message), template) if isinstance(message, dict) else {}
        # Templates test for a key's presence.
        fields = {key: value for key, value in fields.items() if value is not None or key == "content"}
        if "tool_calls" in fields:
            fields["tool_calls"] = records(fields["tool_calls"], "`tool_calls`")
        if calls := records(fields.pop("function_call", None), "`function_call`"):
            fields["tool_calls"] = [*fields.get("tool_calls", ()), *map(as_a_tool, calls)]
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
