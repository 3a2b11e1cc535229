"""Walks through JSON text one value at a time, so that a file of any size needs little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hf_padkit.cli.reading.source import MAX_JSON_DEPTH, MAX_ROW_SIZE, Source
from hf_padkit.errors import PadkitError

# Joining files leaves byte-order marks between the rows.
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_LONGEST_TOKEN = 32
_parse = json.JSONDecoder().raw_decode


class JsonCursor:
    def __init__(self, pieces: Iterator[str], source: Source) -> None:
        self.line = 1
        self._pieces = pieces
        self._source = source
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Moves to the next character that is not a space and returns it, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def looking_at(self, pattern: re.Pattern[str]) -> bool:
        self.peek()
        if len(self._text) - self._at < 1000:
            self._read_more()
        return pattern.match(self._text, self._at) is not None

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            expected = " or ".join(f"'{char}'" for char in allowed)
            raise self.invalid(f"expected {expected}, found {repr(found) if found else 'the end of the file'}")
        self._at += 1
        return found

    def entries(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each entry of a list or an object, for the caller to read it. A last comma is let pass."""
        self.take(opening)
        while self.peek() != closing:
            yield
            if self.take("," + closing) == closing:
                return
        self.take(closing)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _parse(self._text, self._at)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if not (cut_off and self._read_more()):
                    raise self._explain(error) from None
            except ValueError:
                raise self.invalid("a number has thousands of digits") from None
            else:
                # A number at the end of the text may go on in the next piece.
                if end < len(self._text) - _LONGEST_TOKEN or not self._read_more():
                    break
        if end - self._at > MAX_ROW_SIZE:
            raise self._too_large()
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > MAX_JSON_DEPTH and _is_too_deep(value):
            raise self._too_deep()
        self._move_to(end)
        return value

    def invalid(self, cause: str, line: int | None = None) -> PadkitError:
        return self._source.error(f"not valid JSON: {cause}. Repair or remove it.", line or self.line)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, which keeps the repeated parsing of a long value linear."""
        unread = len(self._text) - self._at
        if unread > MAX_ROW_SIZE + _LONGEST_TOKEN:
            raise self._too_large()
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size > unread:
                break
        if size:
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return size > 0

    def _explain(self, error: json.JSONDecodeError) -> PadkitError:
        line = self.line + self._text.count("\n", self._at, error.pos)
        found = self._text[error.pos : error.pos + 30].split("\n")[0]
        if error.msg.startswith("Unterminated") or (error.msg.startswith("Invalid control") and not found):
            cause = "a string is not closed"
        else:
            complaint = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
            cause = f"{complaint} at {repr(found) if found else 'the end of the file'}"
        return self.invalid(cause if line == self.line else f"{cause}, in the row from line {self.line}", line)

    def _too_deep(self) -> PadkitError:
        cause = f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten or remove the row."
        return self._source.error(cause, self.line)

    def _too_large(self) -> PadkitError:
        return self._source.too_large(self.line, "Save the data as JSON Lines, with one shorter example a line.")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, list | dict)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, list | dict)
        ]
        if not level:
            return False
    return True
