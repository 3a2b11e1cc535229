"""The reader that commands use: any source in, checked examples out."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from hf_padkit.cli.files.column_choice import BESIDE_A_TEXT, BESIDE_IDS, choose_columns, folded, has_a_whole_shape
from hf_padkit.cli.files.data_source import MAX_ROW_SIZE, DataSource, FileRow, NumberedRows, listed
from hf_padkit.cli.files.file_formats import STANDARD_INPUT, open_rows
from hf_padkit.cli.terminal import counted_rows, printable
from hf_padkit.rows.chats.messages import from_sharegpt, is_sharegpt
from hf_padkit.rows.fields import LABEL_NAMES
from hf_padkit.rows.media.image_sources import with_listed_images
from hf_padkit.rows.media.images import IMAGES

_MOST_SHAPES = 256
_WRITTEN_IDS = re.compile(r"[\[(]?[\d,\s]*[\])]?", re.ASCII)


def read_examples(
    data: str,
    *,
    column: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    with_label: bool = False,
    keeps: Callable[[str], bool] = lambda name: False,
) -> "Examples":
    """Streams the examples of a file, a saved dataset, a Hub dataset or standard input ("-").

    Each example has the parts of one shape, under their usual names, or `input_ids`.

    With `with_label`, they also have `label` if the data does. A chat keeps the columns that its template
    renders. Nothing is read before the first example is asked for. Bad data, or data without any
    example, raises PadkitError.
    """
    name = "standard input" if data == STANDARD_INPUT else data
    source = DataSource(name, column, encoding, split, with_label, keeps)
    return Examples(open_rows(data, source), source)


class Examples(Iterator[FileRow]):
    """An iterator that keeps an account of its reading. Show `remarks()` to the user afterwards."""

    def __init__(self, rows: NumberedRows, source: DataSource) -> None:
        self.source = source
        self.columns: dict[str, str] = {}
        """For each field of the examples, the column that it comes from."""
        self.number = 0
        """The line or row of the latest example, for `source.error`."""
        self._rows = rows
        self._shape: dict[str, str] = {}
        self._shapes: dict[tuple[str, ...], dict[str, str]] = {}
        self._holds: dict[str, str] = {}
        self._first_label: object = None
        self._spaced = 0

    def __next__(self) -> FileRow:
        for self.number, row in self._rows:  # noqa: B020
            if example := self._example(row):
                return example
        if not self.columns:
            raise self.source.error(" ".join(["there are no examples in it.", *self.remarks()]))
        raise StopIteration

    def remarks(self) -> list[str]:
        """What was guessed and what was skipped so far, a sentence each."""
        source, remarks = self.source, list(self.source.notes)
        if self._spaced:
            remarks.append(f"Kept the space that begins or ends the text in {counted_rows(self._spaced)}.")
        if skipped := source.skipped:
            skips = (f"{skipped[why]:,} {why} (first at {source.unit} {source.first_skipped[why]})" for why in skipped)
            remarks.append(f"Skipped {counted_rows(skipped.total())}: {', '.join(skips)}.")
        return remarks

    def _example(self, row: FileRow) -> FileRow | None:
        if all(map(_is_empty, row.values())):
            self.source.skip(self.number, "blank")
            return None
        self._choose_columns(row)
        cells = {field: row[name if name in row else self._respelled(name, row)] for field, name in self._shape.items()}
        content = [cell for field, cell in cells.items() if field not in ("label", "input")]
        if None in content or all(map(_is_empty, content)):
            self.source.skip(self.number, "with an empty text")
            return None
        cells = self._converted(cells)
        if "label" in cells:
            self._check_label(cells["label"])
        if text := cells.get("text"):
            self._spaced += text[0] == " " or text[-1] == " "
        is_a_chat = "messages" in cells or "instruction" in cells or isinstance(cells.get("prompt"), list)
        if len(row) > len(cells) and "input_ids" not in cells and (is_a_chat or self.source.column is None):
            cells |= {name: row[name] for name in BESIDE_A_TEXT if not _is_empty(row.get(name))}
        elif "input_ids" in cells and "label" not in cells:
            cells |= {name: row[name] for name in BESIDE_IDS if isinstance(row.get(name), list)}
        for name in filter(self.source.keeps, row.keys() - cells.keys()):
            written = row[name] if name in self.columns.values() else _as_written(row[name])
            if not _is_empty(written):
                cells[name] = written if isinstance(written, list | dict) or name in LABEL_NAMES else row[name]
        return cells

    def with_found_images(self, example: FileRow) -> FileRow:
        """A relative path counts from the data's own folder, if the image lies there."""
        folder = Path(self.source.name).parent
        example = with_listed_images(example, self.number, has_processor=True)
        for at, one in enumerate(example.get(IMAGES) or ()):
            if isinstance(one, str) and not one.startswith("data:") and (folder / one).is_file():
                example[IMAGES][at] = str(folder / one)
        return example

    def _check_label(self, label: object) -> None:
        if self._first_label is None:
            self._first_label = label
        if isinstance(label, str) != isinstance(self._first_label, str):
            cause = f"the label is {label!r:.50} but the first was {self._first_label!r:.50}."
            raise self.source.error(f"{cause} Use either numbers or names throughout.", self.number)

    def _respelled(self, column: str, row: FileRow) -> str:
        for name in row:
            if folded(name) == folded(column):
                return name
        cause = f"the row has no '{column}', only {listed(list(row))}. Give every row the same columns."
        raise self.source.error(cause, self.number)

    def _choose_columns(self, row: FileRow) -> None:
        """Each row has the shape that its filled columns make. One that makes none is held to the row before it."""
        if (filled := tuple(name for name, cell in row.items() if cell is not None)) not in self._shapes:
            if len(self._shapes) > _MOST_SHAPES:
                self._shapes.clear()
            is_whole = has_a_whole_shape(filled, self.source)
            self._shapes[filled] = choose_columns(filled, self.source, self.number) if is_whole else {}
        had_labels = {"label": self._shape["label"]} if "label" in self._shape else {}
        own = self._shapes[filled] and had_labels | self._shapes[filled]
        self._shape = own or self._shape or choose_columns(list(row), self.source, self.number)

    def _converted(self, cells: FileRow) -> FileRow:
        """A single column of any name may hold texts, chats, token ids or words. Its first example tells."""
        if "text" in cells and (column := self._shape["text"]) not in self._holds:
            first = cells["text"][0] if isinstance(cells["text"], list) else None
            self._holds[column] = {dict: "messages", int: "input_ids", str: "words"}.get(type(first), "text")
            if isinstance(first, str):
                self.source.notes.append(f"Column '{column}' holds lists of words, which are joined with spaces.")
        converted = {}
        for field, cell in cells.items():
            kind = self._holds[self._shape[field]] if field == "text" else field
            try:
                converted[name := field if kind == "words" else kind] = _CONVERTERS.get(kind, _as_text)(cell)
            except _BadCell as problem:
                raise self.source.error(f"column '{self._shape[field]}' {problem}.", self.number) from None
            self.columns.setdefault(name, self._shape[field])
        return converted


class _BadCell(Exception):
    """Completes the sentence "column 'x' ...". The caller adds the file and the line."""


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    # pandas writes a missing text as NaN.
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise _BadCell(f"holds {_shown(value)}, not text. Put it in quotes, or name another column with --column")
    _check_size(value, "characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _BadCell(f"holds {value[error.start]!a}, half of a character. Repair or remove it") from None
    return value


def _as_words(value: object) -> str:
    return _as_text(" ".join(map(_as_text, value)) if isinstance(value, list) else value)


def _as_token_ids(value: object) -> list[int]:
    if isinstance(value, str) and _WRITTEN_IDS.fullmatch(value.strip()):
        value = [int(digits) if len(digits) < 20 else digits for digits in re.findall(r"\d+", value)]
    if not isinstance(value, list) or not set(map(type, value)) <= {int} or min(value, default=0) < 0:
        raise _BadCell(f"holds {_shown(value)}, not token ids. Give a flat list of whole numbers from 0 up")
    _check_size(value, "token ids")
    return value


def _as_written(value: object) -> object:
    """In a table's cell, a list or a record is written as JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(value.strip()) if isinstance(value, str) else value
    return value


def _as_messages(value: object) -> list[FileRow]:
    if not isinstance(messages := _as_written(value), list):
        raise _BadCell(f"holds {_shown(value)}, not a list of messages with a 'role' and a 'content'")
    return [_as_message(message) for message in messages]


def _as_text_or_messages(value: object) -> str | list[FileRow]:
    return _as_messages(value) if isinstance(value, list) else _as_text(value)


def _as_label(value: object) -> object:
    """A table holds "1" or "1.0" where JSON holds 1. Class names stay text."""
    if _is_empty(value):
        raise _BadCell("is empty. Give the row a label, or remove it")
    if not isinstance(value, str | float):
        return value
    try:
        number = float(value)
    except ValueError:
        return str(value).strip()
    if not math.isfinite(number):
        raise _BadCell(f"holds {_shown(value)}. Give the row a label, or remove it")
    return int(number) if number.is_integer() else number


def _as_message(message: object) -> FileRow:
    if isinstance(message, dict):
        # Arrow fills in None for the keys that only other messages have.
        fields = {key.strip().lower(): value for key, value in message.items() if value is not None}
        if is_sharegpt(fields):
            fields = from_sharegpt(fields)
        if isinstance(fields.get("role"), str) and fields.keys() & {"content", "tool_calls", "function_call"}:
            content = fields.get("content", "")
            role = fields["role"].strip().lower()
            return fields | {
                "role": role,
                "content": content if isinstance(content, list | dict) else _as_text(content),
            }
    raise _BadCell(f"holds the message {_shown(message)}. Give each message a 'role' and a 'content'")


def _check_size(value: str | list[int], unit: str) -> None:
    if len(value) > MAX_ROW_SIZE:
        raise _BadCell(f"is longer than the limit of {MAX_ROW_SIZE:,} {unit}. Split it into several examples")


def _shown(value: object) -> str:
    return printable(repr(value), 50)


# Any other field is a text.
_CONVERTERS: dict[str, Callable[[object], object]] = {
    "prompt": _as_text_or_messages,
    "completion": _as_text_or_messages,
    "messages": _as_messages,
    "input": lambda value: "" if _is_empty(value) else _as_text(value),
    "answers": _as_written,
    "tokens": lambda value: _as_words(value).split() if isinstance(value, str) else value,
    "words": _as_words,
    "input_ids": _as_token_ids,
    "label": _as_label,
}
