"""Finds the rows in JSON: one a line, in a list, in a list under a key, or column by column."""

import json
import re
from collections.abc import Iterator, Sequence

from hf_padkit.cli.files.column_choice import has_columns, is_example_column
from hf_padkit.cli.files.data_source import MAX_ROW_SIZE, DataSource, FileRow, NumberedRows, listed
from hf_padkit.errors import PadkitError

_MAX_DEPTH = 100
_TOO_DEEP = f"the JSON is nested deeper than the limit of {_MAX_DEPTH} levels. Flatten or remove the row."
_TOO_LARGE = "Save the data as Parquet, or as JSON Lines with one shorter example a line."
_LOOKAHEAD = 1000
# Joining files leaves byte-order marks between the rows.
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_parse = json.JSONDecoder().raw_decode


def json_rows(pieces: Iterator[str], first_lines: Sequence[str], source: DataSource) -> NumberedRows:
    text = _JsonText(pieces, source)
    filled = [line for line in first_lines if line.strip()]
    one_a_line = len(filled) > 1 and is_json(filled[0])
    if text.peek() == "{" and not one_a_line:
        yield from _object_rows(text, source)
    else:
        source.check_split()
        if text.peek() == "[" and not one_a_line:
            yield from (_row(text, source) for _ in text.entries("]"))
    next_line = 1 if one_a_line else text.line + 1
    while text.peek():
        for blank in range(next_line, text.line):
            source.skip(blank, "blank")
        yield _row(text, source)
        next_line = text.line + 1


def is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


class _JsonText:
    """Gives the json module one value at a time, so that a long list needs little memory and each row has a line."""

    def __init__(self, pieces: Iterator[str], source: DataSource) -> None:
        self._pieces, self._source = pieces, source
        self._text, self._at, self.line = "", 0, 1

    def peek(self, size: int = 1) -> str:
        """Skips white space and returns what follows, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._move_to(found.start() if found else len(self._text))
            if len(self._text) - self._at > _LOOKAHEAD or not self._read_more():
                return self._text[self._at : self._at + size]

    def take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            raise self.invalid(f"expecting {' or '.join(map(repr, allowed))}")
        self._at += 1
        return found

    def entries(self, closing: str) -> Iterator[None]:
        """Stops before each entry of a list or an object, for the caller to read it. A last comma is let pass."""
        self.take("[{")
        while self.peek() != closing:
            yield
            if self.take("," + closing) == closing:
                return
        self.take(closing)

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, end = _parse(self._text, self._at)
                break
            except RecursionError:
                raise self._source.error(_TOO_DEEP, self.line) from None
            except json.JSONDecodeError as error:
                unclosed = error.msg.startswith("Unterminated")
                if (unclosed or error.pos > len(self._text) - _LOOKAHEAD) and self._read_more():
                    continue
                unclosed |= error.msg.startswith("Invalid control") and self._text[error.pos] == "\n"
                cause = "a string is not closed" if unclosed else error.msg[0].lower() + error.msg[1:]
                raise self.invalid(cause.removesuffix(" at"), error.pos) from None
            except ValueError:
                raise self.invalid("a number has thousands of digits in the row") from None
        if end - self._at > MAX_ROW_SIZE:
            raise self._source.too_large(self.line, _TOO_LARGE)
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > _MAX_DEPTH and _is_deeper(value, _MAX_DEPTH):
            raise self._source.error(_TOO_DEEP, self.line)
        self._move_to(end)
        return value

    def invalid(self, cause: str, position: int = 0) -> PadkitError:
        start = self.line
        self._move_to(position or self._at)
        found, line_end, _ = self._text[self._at : self._at + 30].partition("\n")
        place = repr(found) if found else f"the end of the {'line' if line_end else 'file'}"
        row = "" if start == self.line else f", in the row from line {start}"
        return self._source.error(f"not valid JSON: {cause} at {place}{row}. Repair or remove it.", self.line)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, which keeps the repeated parsing of a long value linear."""
        unread, more = len(self._text) - self._at, ""
        if unread > MAX_ROW_SIZE + _LOOKAHEAD:
            raise self._source.too_large(self.line, _TOO_LARGE)
        while len(more) <= unread and (piece := next(self._pieces, None)) is not None:
            more += piece
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_deeper(value: object, levels: int) -> bool:
    inner = list(value.values()) if isinstance(value, dict) else value
    return isinstance(inner, list) and (levels == 0 or any(_is_deeper(item, levels - 1) for item in inner))


def _row(text: _JsonText, source: DataSource) -> tuple[int, FileRow]:
    number, value = text.line, text.value()
    if isinstance(value, int | float):
        raise source.error(
            f"{json.dumps(value)} is no example. A row is an object, a text or a list of token ids.", number
        )
    return number, value if isinstance(value, dict) else {"text": value}


def _object_rows(text: _JsonText, source: DataSource) -> NumberedRows:
    """The file's first object, which may wrap all the rows, so it is read key by key."""
    number = text.line
    members: FileRow = {}
    lists: list[str] = []
    chosen = passed_over = None
    for _ in text.entries("}"):
        if text.peek() != '"':
            raise text.invalid("expecting a key in double quotes")
        key = str(text.value())
        text.take(":")
        is_row = is_example_column(key, source) or has_columns(members, source)
        if is_row or not re.match(r"\[\s*\{", text.peek(_LOOKAHEAD)):
            members[key] = text.value()
            continue
        lists.append(key)
        if source.split is None and chosen is not None:
            raise source.error(f"there are several lists of rows: {listed(lists)}. Name one with --split.", text.line)
        for index, row in enumerate(_row(text, source) for _ in text.entries("]")):
            if index == 0 and (source.split == key or (source.split is None and has_columns(row[1], source))):
                chosen = key
            if chosen == key:
                yield row
            else:
                passed_over = row
    source.check_split(lists)
    if chosen is not None:
        source.notes.append(f"Read the rows under the key '{chosen}'.")
    elif passed_over and not has_columns(members, source):
        yield passed_over  # for the message that lists its columns
    else:
        yield from ((number, row) for row in _transposed(members, source) or [members])


def _transposed(members: FileRow, source: DataSource) -> list[FileRow] | None:
    """The rows of `Dataset.to_dict()` or `DataFrame.to_json()`, or None if the object is itself a row."""
    columns = list(members.values())
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        columns = [[column[index] for index in columns[0]] for column in columns]
    if not all(isinstance(column, list) and column and len(column) == len(columns[0]) for column in columns):
        return None
    firsts = [column[0] for key, column in zip(members, columns, strict=True) if is_example_column(key, source)]
    if not firsts or not all(isinstance(first, str | list) for first in firsts):
        return None
    source.notes.append("The JSON holds whole columns: each entry of a column is read as a row.")
    return [dict(zip(members, values, strict=True)) for values in zip(*columns, strict=True)]
