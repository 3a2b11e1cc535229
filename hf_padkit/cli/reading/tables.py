"""Reads CSV and TSV. Every cell stays text, and every row keeps the line on which it starts."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from hf_padkit.cli.reading.columns import choose_columns, has_columns
from hf_padkit.cli.reading.source import MAX_ROW_SIZE, Records, Source

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_LINES_SEARCHED = 50
_QUOTING_FIX = 'Put the cell in quotes, and write each quote inside it twice ("").'


@dataclass(frozen=True)
class Header:
    index: int
    """How many lines lie above it."""
    separator: str
    names: list[str]
    fits: bool
    """Whether most rows below have as many cells."""

    @property
    def spaced(self) -> bool:
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def find_header(lines: Sequence[str], source: Source) -> Header | None:
    """The line that names the wanted columns. A title may do so too, but the rows below it are of another width."""
    found = [
        _header_at(index, separator, lines)
        for index, line in enumerate(lines[:_LINES_SEARCHED])
        for separator in _SEPARATORS + _NO_SEPARATOR
        if (separator in line or separator == _NO_SEPARATOR) and has_columns(_cells(line, separator), source)
    ]
    found = [header for header in found if not _is_data(header, lines)]
    return max(found, key=lambda header: (header.fits and len(header.names) > 1, -header.index), default=None)


def table_records(lines: Iterator[str], first_lines: Sequence[str], source: Source) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))
    header = find_header(first_lines, source) or _likeliest_header(first_lines)
    names = _cells(first_lines[header.index], header.separator, header.spaced)
    columns = {name: names.index(name) for name in choose_columns(names, source, header.index + 1).values()}
    for number, line in enumerate(islice(lines, header.index + 1), start=1):
        if number <= header.index:
            source.skip(number, "above the header" if line.strip(_SEPARATORS + " ") else "blank")
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    for number, cells in _rows(_LineFeed(lines, header.index + 1), header, source):
        if not "".join(cells).strip():
            source.skip(number, "blank")
        elif len(cells) < width or "".join(cells[len(names) :]).strip():
            cause = f"the header has {len(names)} cells and this row has {len(cells)}."
            fix = "Add the missing cells, and put a text with a separator or a line break in quotes."
            raise source.error(f"{cause} {_QUOTING_FIX if len(cells) > width else fix}", number)
        elif width > 1 and cells[1:] == names[1:] and cells[0].lstrip("\ufeff") == names[0]:
            source.skip(number, "repeating the header")
        else:
            yield number, {name: cells[index] for name, index in columns.items()}


class _LineFeed:
    """Gives lines to the csv module and remembers those of the current row, so that they can be read again."""

    def __init__(self, lines: Iterator[str], number: int) -> None:
        self._lines = lines
        self._again: deque[str] = deque()
        self._row: list[str] = []
        self._size = 0
        self._before = number

    def __iter__(self) -> "_LineFeed":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self._row.append(line)
        self._size += len(line) + 1
        if self._size > MAX_ROW_SIZE + 1:
            raise OverflowError
        return line + "\n"

    def start_row(self) -> int:
        self._before += len(self._row)
        self._row, self._size = [], 0
        return self._before + 1

    def keep_first_line(self) -> str:
        self._again.extendleft(reversed(self._row[1:]))
        del self._row[1:]
        return self._row[0]


def _rows(feed: _LineFeed, header: Header, source: Source) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(feed, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        number = feed.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, OverflowError) as error:
            cells = feed.keep_first_line().split(header.separator)
            # Many TSV files, GLUE's among them, know no quoting: a quote is a character like any other.
            if len(cells) == len(header.names) and (header.separator == "\t" or _is_lone_quotation(cells)):
                source.note(f"From line {number} on, quotes are read as part of the text: they do not enclose cells.")
                reader = csv.reader(feed, delimiter=header.separator, quoting=csv.QUOTE_NONE)
            elif isinstance(error, OverflowError):
                raise source.too_large(number, "Is a quote left open?") from None
            else:
                cause = "is never closed" if "end of data" in str(error) else "closes before its cell ends"
                raise source.error(f"a quote that opens in this row {cause}. {_QUOTING_FIX}", number) from None
        yield number, cells


def _is_lone_quotation(cells: list[str]) -> bool:
    """A line such as `"Yes," he said` in a table of one column, which is really a list of lines."""
    return len(cells) == 1 and cells[0].count('"') % 2 == 0


def _cells(line: str, separator: str, spaced: bool = True) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=spaced), [])


def _header_at(index: int, separator: str, lines: Sequence[str]) -> Header:
    names = _cells(lines[index], separator, spaced=False)
    below = (line[:1000] if len(line) > 100_000 else line for line in lines[index + 1 : index + 2 * _LINES_SEARCHED])
    widths = Counter(len(row) for row in csv.reader(below, delimiter=separator, skipinitialspace=True) if any(row))
    return Header(index, separator, names, fits=not widths or widths[len(names)] == max(widths.values()))


def _is_data(header: Header, lines: Sequence[str]) -> bool:
    """Whether this line lies inside a table that began above it, and only happens to hold a word such as "text"."""
    earlier = _likeliest_header(lines)
    if earlier.index >= header.index or len(earlier.names) == 1 or not earlier.fits:
        return False
    if len(header.names) == 1:
        return any(line.strip() for line in lines[earlier.index + 1 : header.index])
    if len(earlier.names) != len(header.names):
        return not header.fits
    below = [_cells(line, header.separator, spaced=False) for line in lines[header.index + 1 : 2 * _LINES_SEARCHED]]
    named = {(column, name) for column, name in enumerate(header.names) if name.strip()}
    recurs = any(named & set(enumerate(row)) for row in below if row[1:] != header.names[1:])
    return recurs or any(re.fullmatch(r"\s*[\d.-]+|.{60,}", name) for name in header.names)


def _likeliest_header(lines: Sequence[str]) -> Header:
    """Going by shape alone: the first full line that is as wide as the rows below it."""
    filled = [index for index, line in enumerate(lines[:_LINES_SEARCHED]) if line.strip()] or [0]
    for index in filled[:-1] or filled:
        for separator in _SEPARATORS:
            header = _header_at(index, separator, lines)
            named = sum(bool(re.search(r"\w", name)) for name in header.names)
            if header.fits and named > max(1, len(header.names) / 2):
                return header
    return _header_at(filled[0], ",", lines)
