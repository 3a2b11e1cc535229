"""Finds the rows in JSON: one a line, in a list, in a list under a key, or column by column."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hf_padkit.cli.reading.columns import has_columns, is_example_column, listed
from hf_padkit.cli.reading.json_cursor import JsonCursor
from hf_padkit.cli.reading.source import Records, Source

_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")


def json_records(pieces: Iterator[str], first_lines: Sequence[str], source: Source) -> Records:
    cursor = JsonCursor(pieces, source)
    filled = [line for line in first_lines if line.strip()]
    one_a_line = len(filled) > 1 and is_json(filled[0])
    if cursor.peek() == "{" and not one_a_line:
        yield from _object_rows(cursor, source)
    else:
        source.refuse_split()
        if cursor.peek() == "[" and not one_a_line:
            yield from _list_rows(cursor, source)
    next_line = cursor.line + 1 if not one_a_line else 1
    while cursor.peek():
        for blank in range(next_line, cursor.line):
            source.skip(blank, "blank")
        yield _row(cursor, source)
        next_line = cursor.line + 1


def is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _row(cursor: JsonCursor, source: Source) -> tuple[int, dict[str, Any]]:
    cursor.peek()
    number, value = cursor.line, cursor.value()
    if isinstance(value, dict):
        return number, value
    if value is None or isinstance(value, str | list):
        return number, {"text": value}
    raise source.error(f"{json.dumps(value)} is no example. A row is an object, a text or a list of token ids.", number)


def _list_rows(cursor: JsonCursor, source: Source) -> Records:
    for _ in cursor.entries("[", "]"):
        yield _row(cursor, source)


def _object_rows(cursor: JsonCursor, source: Source) -> Records:
    """The file's first object, which may wrap all the rows, so it is read key by key."""
    number = cursor.line
    members: dict[str, Any] = {}
    lists: list[str] = []
    chosen = None
    passed_over: tuple[int, dict[str, Any]] | None = None
    for _ in cursor.entries("{", "}"):
        if cursor.peek() != '"':
            raise cursor.invalid("expected a key in double quotes")
        key = cursor.value()
        cursor.take(":")
        is_row = is_example_column(key, source) or has_columns(members, source)
        if is_row or not cursor.looking_at(_LIST_OF_OBJECTS):
            members[key] = cursor.value()
            continue
        lists.append(key)
        if source.split is None and chosen is not None:
            raise source.error(f"there are several lists of rows: {listed(lists)}. Name one with --split.", cursor.line)
        wanted = source.split in (None, key)
        for row in _list_rows(cursor, source):
            wanted = wanted and (chosen == key or source.split == key or has_columns(row[1], source))
            if wanted:
                chosen = key
                yield row
            else:
                passed_over = row
    if chosen is not None:
        source.note(f"Read the rows under the key '{chosen}'.")
    elif passed_over and source.split is not None:
        raise source.error(
            f"there is no split '{source.split}'. The splits are {listed(lists)}. Name one with --split."
        )
    elif passed_over and not has_columns(members, source):
        yield passed_over  # for the message that lists its columns
    else:
        source.refuse_split()
        yield from ((number, row) for row in _transposed(members, source) or [members])


def _transposed(members: dict[str, Any], source: Source) -> list[dict[str, Any]] | None:
    """The rows of `Dataset.to_dict()` or `DataFrame.to_json()`, or None if the object is itself a row."""
    columns = list(members.values())
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        columns = [[column[index] for index in columns[0]] for column in columns]
    if not all(isinstance(column, list) and column and len(column) == len(columns[0]) for column in columns):
        return None
    firsts = [column[0] for key, column in zip(members, columns, strict=True) if is_example_column(key, source)]
    if not firsts or not all(isinstance(first, str | list) for first in firsts):
        return None
    source.note("The JSON holds whole columns: each entry of a column is read as a row.")
    return [dict(zip(members, values, strict=True)) for values in zip(*columns, strict=True)]
