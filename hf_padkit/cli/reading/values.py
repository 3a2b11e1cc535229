"""Checks the cells of a row, and gives each the one form that the commands expect."""

import ast
import json
import math
import re
from typing import Any

from hf_padkit.cli.reading.source import MAX_ROW_SIZE
from hf_padkit.cli.terminal import printable

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WRITTEN_IDS = re.compile(r"[\[(]?[\d,\s]*[\])]?", re.ASCII)


class BadValue(Exception):
    """Completes the sentence "column 'x' ...". The caller adds the file and the line."""


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    # pandas writes a missing text as NaN.
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise BadValue(f"holds {_shown(value)}, not text. Put it in quotes, or name another column with --column")
    _check_size(value, "characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise BadValue(f"holds {value[error.start]!a}, half of a character. Repair or remove it") from None
    return value


def as_words(value: Any) -> str:
    return as_text(" ".join(map(as_text, value)) if isinstance(value, list) else value)


def as_token_ids(value: Any) -> list[int]:
    if isinstance(value, str) and _WRITTEN_IDS.fullmatch(value.strip()):
        value = [int(digits) if len(digits) < 20 else digits for digits in re.findall(r"\d+", value)]
    if not isinstance(value, list) or not set(map(type, value)) <= {int} or min(value, default=0) < 0:
        raise BadValue(f"holds {_shown(value)}, not token ids. Give a flat list of whole numbers from 0 up")
    _check_size(value, "token ids")
    return value


def as_messages(value: Any) -> list[dict[str, Any]]:
    messages = _written_list(value) if isinstance(value, str) else value
    if not isinstance(messages, list):
        raise BadValue(f"holds {_shown(value)}, not a list of messages with a 'role' and a 'content'")
    return [_as_message(message) for message in messages]


def as_text_or_messages(value: Any) -> str | list[dict[str, Any]]:
    return as_messages(value) if isinstance(value, list) else as_text(value)


def as_label(value: Any) -> Any:
    """A table holds "1" or "1.0" where JSON holds 1. Class names stay text."""
    if is_empty(value):
        raise BadValue("is empty. Give the row a label, or remove it")
    if not isinstance(value, str | float):
        return value
    try:
        number = float(value)
    except ValueError:
        return str(value).strip()
    if not math.isfinite(number):
        raise BadValue(f"holds {_shown(value)}. Give the row a label, or remove it")
    return int(number) if number.is_integer() else number


def _as_message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict):
        # Arrow fills in None for the keys that only other messages have.
        fields = {key.strip().lower(): value for key, value in message.items() if value is not None}
        if isinstance(fields.get("from"), str) and "value" in fields:
            fields = {"role": _SHAREGPT_ROLES.get(fields["from"], fields["from"]), "content": fields["value"]}
        if isinstance(fields.get("role"), str) and ("content" in fields or "tool_calls" in fields):
            content = fields.get("content", "")
            role = fields["role"].strip().lower()
            return fields | {"role": role, "content": content if isinstance(content, list) else as_text(content)}
    raise BadValue(f"holds the message {_shown(message)}. Give each message a 'role' and a 'content'")


def _written_list(cell: str) -> Any:
    """A list in a table's cell, as JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _check_size(value: str | list[int], unit: str) -> None:
    if len(value) > MAX_ROW_SIZE:
        raise BadValue(f"is longer than the limit of {MAX_ROW_SIZE:,} {unit}. Split it into several examples")


def _shown(value: Any) -> str:
    return printable(repr(value), 50)
