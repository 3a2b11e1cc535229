"""Opens whatever DATA names, tells its format, and hands it to that format's reader."""

import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, cast

from hf_padkit.cli.reading.arrow_rows import arrow_records, folder_records, hub_records, parquet_records
from hf_padkit.cli.reading.decoding import decode, split_lines
from hf_padkit.cli.reading.json_rows import is_json, json_records
from hf_padkit.cli.reading.source import Records, Source
from hf_padkit.cli.reading.tables import find_header, table_records

STANDARD_INPUT = "-"

_CHUNK_BYTES = 1 << 18
_FORMATS = {".csv": "table", ".tsv": "table", ".json": "JSON", ".jsonl": "JSON", ".ndjson": "JSON"}
_FILE_SUFFIXES = {*_FORMATS, ".txt", ".parquet", ".arrow", ".feather", ".gz", ".xlsx", ".zip"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[^/\\]+)?", re.ASCII)
_JSON_START = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*(\{\s*"|\[\s*[\d{]|"[^"]*"\s*,))')
_ARROW_STREAM = b"\xff\xff\xff\xff"
_UNREADABLE = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    b"%PDF-": "a PDF. Save its text first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in: zstdcat FILE | padkit ... -",
    b"\xfd7zXZ": "compressed with xz. Pipe it in: xzcat FILE | padkit ... -",
    b"BZh91AY": "compressed with bzip2. Pipe it in: bzcat FILE | padkit ... -",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def open_records(data: str, source: Source) -> Records:
    path = Path(data).expanduser()
    try:
        if data == STANDARD_INPUT:
            yield from _file_records(sys.stdin.buffer, "", source)
        elif path.is_dir():
            yield from folder_records(path, source)
        elif path.exists():
            with path.open("rb") as file:
                if path.is_file() and (size := path.stat().st_size):
                    source.fraction_read = lambda: 1.0 if file.closed else file.tell() / size
                yield from _file_records(file, Path(path.name.lower().removesuffix(".gz")).suffix, source)
        elif _HUB_NAME.fullmatch(data) and path.suffix.lower() not in _FILE_SUFFIXES:
            yield from hub_records(source)
        else:
            raise source.error("there is no such file or folder.")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise source.error(f"the gzip data is damaged or incomplete ({error}). Copy the file again.") from error
    except OSError as error:
        raise source.error(f"cannot read it: {error.strerror or error}.") from error


class _Rewound:
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = start, rest

    def read(self, size: int) -> bytes:
        taken, self._start = self._start[:size], self._start[size:]
        return taken or self._rest.read(size)


def _file_records(file: IO[bytes], suffix: str, source: Source) -> Records:
    start = file.read(_CHUNK_BYTES)
    zipped = start.startswith(b"\x1f\x8b")
    if zipped:
        file = cast(IO[bytes], gzip.GzipFile(fileobj=cast(IO[bytes], _Rewound(start, file)), mode="rb"))
        start = file.read(_CHUNK_BYTES)
    if not start:
        return
    chunks = chain([start], iter(lambda: file.read(_CHUNK_BYTES), b""))
    for signature, what in _UNREADABLE.items():
        if start.startswith(signature):
            raise source.error(f"this is {what}.")
    is_arrow = start.startswith((b"ARROW1\0", _ARROW_STREAM))
    if not (is_arrow or start.startswith(b"PAR1\x15") or suffix == ".parquet"):
        yield from _text_records(decode(chunks, source), suffix, source)
        return
    source.refuse_split()
    with ExitStack() as stack:
        if zipped or not file.seekable():
            # These formats keep their index at the end.
            copy = stack.enter_context(TemporaryFile())
            copy.writelines(chunks)
            table: IO[bytes] = copy
        else:
            table = file
        table.seek(0)
        if is_arrow:
            yield from arrow_records(table, source, is_stream=start.startswith(_ARROW_STREAM))
        else:
            yield from parquet_records(table, source)


def _text_records(pieces: Iterator[str], suffix: str, source: Source) -> Records:
    start = next(pieces, "")
    start += next(pieces, "")
    pieces = chain([start], pieces)
    first_lines = start.split("\n", 200)[:200]
    if re.fullmatch(r"```\w*\s*", first_lines[0]):
        raise source.error("the data is inside a Markdown code fence. Remove the lines with ```.", 1)
    kind = _FORMATS.get(suffix) or _sniff(start, first_lines, suffix, source)
    if kind == "JSON":
        yield from json_records(pieces, first_lines, source)
        return
    source.refuse_split()
    lines = split_lines(pieces, source)
    if kind == "table" and start.strip():
        yield from table_records(lines, first_lines, source)
    else:
        yield from ((number, {"text": line}) for number, line in enumerate(lines, start=1))


def _sniff(start: str, first_lines: list[str], suffix: str, source: Source) -> str:
    """For pipes, and for names such as .txt, under which spreadsheets also save tables."""
    filled = [line for line in first_lines if line.strip()] or [""]
    header = find_header(first_lines, source)
    if _JSON_START.match(start) or all(line.startswith(("[", "{")) and is_json(line) for line in filled[:2]):
        kind = "JSON"
    elif source.column is not None and (header is not None or source.column != "text"):
        kind = "table"
    elif header is not None and header.fits and not header.spaced:  # prose has a space after each comma
        kind = "table" if len(header.names) > 1 or (header.index == 0 and suffix != ".txt") else "text"
    else:
        kind = "text"
    if kind != "text" or suffix != ".txt":
        described = {"JSON": "JSON", "table": "a table with a header", "text": "plain text, one example a line"}
        source.note(f"Going by its content, read it as {described[kind]}.")
    return kind
