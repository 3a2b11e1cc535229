"""The reader that commands use: any source in, examples of one shape out."""

from collections.abc import Callable, Iterator
from typing import Any

from hf_padkit.cli.reading import values
from hf_padkit.cli.reading.columns import TEMPLATE_COLUMNS, choose_columns, folded, listed
from hf_padkit.cli.reading.formats import STANDARD_INPUT, open_records
from hf_padkit.cli.reading.source import Source

Example = dict[str, Any]

_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "text": values.as_text,
    "text_pair": values.as_text,
    "prompt": values.as_text_or_messages,
    "completion": values.as_text_or_messages,
    "source": values.as_text,
    "target": values.as_text,
    "messages": values.as_messages,
    "input_ids": values.as_token_ids,
    "label": values.as_label,
}


def read_examples(
    data: str,
    *,
    column: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    with_label: bool = False,
) -> "Examples":
    """Streams the examples of a file, a saved dataset, a Hub dataset or standard input ("-").

    All examples of one source have the same keys: `text` (with `text_pair` if the data has one), `prompt` and
    `completion`, `source` and `target`, `messages`, or `input_ids`.

    With `with_label`, they also have `label` if the data does. A chat keeps its row's `tools`, `documents` and
    `chat_template_kwargs`. Nothing is read before the first example is asked for. Bad data, or data without any
    example, raises PadkitError.
    """
    name = "standard input" if data == STANDARD_INPUT else data
    return Examples(data, Source(name, column, encoding, split, with_label))


class Examples:
    """An iterator that keeps an account of its reading. Show `remarks()` to the user afterwards."""

    def __init__(self, data: str, source: Source) -> None:
        self.source = source
        self.columns: dict[str, str] = {}
        """For each field of the examples, the column that it comes from."""
        self.number = 0
        """The line or row of the latest example, for `source.error`."""
        self._converters: dict[str, Callable[[Any], Any]] = {}
        self._first_label: Any = None
        self._spaced = 0
        self._examples = self._read(data)

    def __iter__(self) -> Iterator[Example]:
        return self._examples

    def __next__(self) -> Example:
        return next(self._examples)

    def remarks(self) -> list[str]:
        """What was guessed and what was skipped so far, a sentence each."""
        source = self.source
        skips = [
            f"{count:,} {reason} (first at {source.unit} {source.first_skipped[reason]})"
            for reason, count in source.skipped.items()
        ]
        remarks = list(source.notes)
        if self._spaced:
            remarks.append(f"Kept the space that begins or ends the text in {_rows(self._spaced)}.")
        if skips:
            remarks.append(f"Skipped {_rows(source.skipped.total())}: {', '.join(skips)}.")
        return remarks

    def _read(self, data: str) -> Iterator[Example]:
        found = False
        for number, record in open_records(data, self.source):
            self.number = number
            if example := self._example(record):
                found = True
                yield example
        if not found:
            raise self.source.error(" ".join(["there are no examples in it.", *self.remarks()]))

    def _example(self, record: dict[str, Any]) -> Example | None:
        if all(map(values.is_empty, record.values())):
            self.source.skip(self.number, "blank")
            return None
        if not self.columns:
            self.columns = choose_columns(list(record), self.source, self.number)
        try:
            cells = {field: record[column] for field, column in self.columns.items()}
        except KeyError:
            cells = {field: self._respelled(record, column) for field, column in self.columns.items()}
        content = [cell for field, cell in cells.items() if field != "label"]
        if None in content or all(map(values.is_empty, content)):
            self.source.skip(self.number, "with an empty text")
            return None
        if not self._converters:
            self._settle_shape(cells)
            return self._example(record)
        for field, convert in self._converters.items():
            try:
                cells[field] = convert(cells[field])
            except values.BadValue as problem:
                raise self.source.error(f"column '{self.columns[field]}' {problem}.", self.number) from None
        if "label" in cells:
            self._check_label(cells["label"])
        if text := cells.get("text"):
            self._spaced += text[0] == " " or text[-1] == " "
        elif "messages" in cells or isinstance(cells.get("prompt"), list):
            cells |= {name: record[name] for name in TEMPLATE_COLUMNS if isinstance(record.get(name), list | dict)}
        return cells

    def _check_label(self, label: Any) -> None:
        if self._first_label is None:
            self._first_label = label
        if isinstance(label, str) != isinstance(self._first_label, str):
            cause = f"the label is {label!r:.50} but the first was {self._first_label!r:.50}."
            raise self.source.error(f"{cause} Use either numbers or names throughout.", self.number)

    def _respelled(self, record: dict[str, Any], column: str) -> Any:
        for name, cell in record.items():
            if folded(name) == folded(column):
                return cell
        cause = f"the row has no '{column}', only {listed(list(record))}. Give every row the same columns."
        raise self.source.error(cause, self.number)

    def _settle_shape(self, cells: dict[str, Any]) -> None:
        """A single column of any name may hold texts, chats, token ids or words. The first example tells."""
        first = cells["text"][0] if isinstance(cells.get("text"), list) else None
        if isinstance(first, dict | int):
            held = "messages" if isinstance(first, dict) else "input_ids"
            self.columns = {held if field == "text" else field: column for field, column in self.columns.items()}
        self._converters = {field: _CONVERTERS[field] for field in self.columns}
        if isinstance(first, str):
            self.source.note(f"Column '{self.columns['text']}' holds lists of words, which are joined with spaces.")
            self._converters["text"] = values.as_words


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
