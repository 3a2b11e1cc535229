"""Reads CSV and TSV. Every cell stays text, and every row keeps the line on which it starts."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from hf_padkit.cli.files.column_choice import BESIDE_A_TEXT, choose_columns, has_columns
from hf_padkit.cli.files.data_source import MAX_ROW_SIZE, DataSource, NumberedRows

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_LINES_SEARCHED = 50
_QUOTING_FIX = 'Put the cell in quotes, and write each quote inside it twice ("").'


@dataclass(frozen=True)
class TableHeader:
    index: int
    """How many lines lie above it."""
    separator: str
    names: list[str]
    fits: bool
    """Whether most rows below have as many cells."""

    @property
    def spaced(self) -> bool:
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def find_header(lines: Sequence[str], source: DataSource) -> TableHeader | None:
    """The line that names the wanted columns. A title may do so too, but the rows below it are of another width."""
    found = [
        _header_at(index, separator, lines)
        for index, line in enumerate(lines[:_LINES_SEARCHED])
        for separator in _SEPARATORS + _NO_SEPARATOR
        if (separator in line or separator == _NO_SEPARATOR) and has_columns(_cells(line, separator), source)
    ]
    found = [header for header in found if not _is_data(header, lines)]
    return max(found, key=lambda header: (header.fits and len(header.names) > 1, -header.index), default=None)


def table_rows(lines: Iterator[str], first_lines: Sequence[str], source: DataSource) -> NumberedRows:
    csv.field_size_limit(MAX_ROW_SIZE)
    header = find_header(first_lines, source) or _likeliest_header(first_lines)
    names = _cells(first_lines[header.index], header.separator, header.spaced)
    columns = {name: names.index(name) for name in choose_columns(names, source, header.index + 1).values()}
    columns |= {name: names.index(name) for name in names if name in BESIDE_A_TEXT or source.keeps(name)}
    for number, line in enumerate(islice(lines, header.index + 1), start=1):
        if number <= header.index:
            source.skip(number, "above the header" if line.strip(_SEPARATORS + " ") else "blank")
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    for number, cells in _split_rows(lines, header, source):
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


def _split_rows(lines: Iterator[str], header: TableHeader, source: DataSource) -> Iterator[tuple[int, list[str]]]:
    number = header.index + 2
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line + "\n"

    try:
        for cells in csv.reader(remembered(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True):
            if (
                len(taken) > 1
                and header.separator == "\t"
                and all(line.count("\t") == len(cells) - 1 for line in taken)
            ):
                raise csv.Error  # each line is a whole row, so the quotes at both ends belong to two texts
            if len(taken) > 1 and len(cells) == 1 and not any("quoted cell" in note for note in source.notes):
                source.notes.append(f"Read lines {number} to {number + len(taken) - 1} as one quoted cell.")
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        cells = taken[0].split(header.separator)
        # Many TSV files, GLUE's among them, know no quoting. Nor does one column with a line such as `"Yes," he said`.
        unquoted = header.separator == "\t" or (len(cells) == 1 and cells[0].count('"') % 2 == 0)
        if unquoted and len(cells) == len(header.names):
            source.notes.append(
                f"From line {number} on, quotes are read as part of the text: they do not enclose cells."
            )
            yield from enumerate((line.split(header.separator) for line in chain(taken, lines)), start=number)
        elif "field limit" in str(error):
            raise source.too_large(number, "Is a quote left open?") from None
        else:
            cause = "is never closed" if "end of data" in str(error) else "closes before its cell ends"
            raise source.error(f"a quote that opens in this row {cause}. {_QUOTING_FIX}", number) from None


def _cells(line: str, separator: str, spaced: bool = True) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=spaced), [])


def _header_at(index: int, separator: str, lines: Sequence[str]) -> TableHeader:
    names = _cells(lines[index], separator, spaced=False)
    below = (line[:1000] if len(line) > 100_000 else line for line in lines[index + 1 : index + 2 * _LINES_SEARCHED])
    widths = Counter(len(row) for row in csv.reader(below, delimiter=separator, skipinitialspace=True) if any(row))
    return TableHeader(index, separator, names, fits=not widths or widths[len(names)] == max(widths.values()))


def _is_data(header: TableHeader, lines: Sequence[str]) -> bool:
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


def _likeliest_header(lines: Sequence[str]) -> TableHeader:
    """Going by shape alone: the first full line that is as wide as the rows below it."""
    filled = [index for index, line in enumerate(lines[:_LINES_SEARCHED]) if line.strip()] or [0]
    for index in filled[:-1] or filled:
        for separator in _SEPARATORS:
            header = _header_at(index, separator, lines)
            named = sum(bool(re.search(r"\w", name)) for name in header.names)
            if header.fits and named > max(1, len(header.names) / 2):
                return header
    return _header_at(filled[0], ",", lines)
