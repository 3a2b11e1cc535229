"""Opens whatever DATA names, tells its format, and hands it to the library that reads that format."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, cast

from hf_padkit.cli.files.column_choice import BESIDE_A_TEXT, BESIDE_IDS, choose_columns, is_example_column
from hf_padkit.cli.files.csv_rows import find_header, table_rows
from hf_padkit.cli.files.data_source import MAX_ROW_SIZE, DataSource, FileRow, NumberedRows, listed
from hf_padkit.cli.files.json_rows import is_json, json_rows
from hf_padkit.cli.terminal import one_line
from hf_padkit.errors import PadkitError

if TYPE_CHECKING:
    from pyarrow import RecordBatch

STANDARD_INPUT = "-"

_FIRST_BYTES, _CHUNK_BYTES, _BATCH_ROWS = 1 << 20, 1 << 18, 512
_TEXT, _TABLE, _JSON = "plain text, one example a line", "a table with a header", "JSON"
_FORMATS = {".csv": _TABLE, ".tsv": _TABLE, ".json": _JSON, ".jsonl": _JSON, ".ndjson": _JSON}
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


def open_rows(data: str, source: DataSource) -> NumberedRows:
    path = Path(data).expanduser()
    try:
        if data == STANDARD_INPUT:
            yield from _file_rows(sys.stdin.buffer, "", source)
        elif path.is_dir():
            if not (path / "state.json").is_file() and not (path / "dataset_dict.json").is_file():
                raise source.error("this folder was not written by `save_to_disk`. Name one data file in it.")
            yield from _numbered(_dataset_rows(path, source), source, "the saved dataset is damaged or incomplete")
        elif path.exists():
            with path.open("rb") as file:
                if path.is_file() and (size := path.stat().st_size):
                    source.fraction_read = lambda: 1.0 if file.closed else file.tell() / size
                yield from _file_rows(file, Path(path.name.lower().removesuffix(".gz")).suffix, source)
        elif _HUB_NAME.fullmatch(data) and path.suffix.lower() not in _FILE_SUFFIXES:
            failure = "there is no such file, and it cannot be read as a Hub dataset"
            yield from _numbered(_dataset_rows(None, source), source, failure)
        else:
            raise source.error("there is no such file or folder.")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise source.error(f"the gzip data is damaged or incomplete ({error}). Copy the file again.") from error
    except OSError as error:
        raise source.error(f"cannot read it: {error.strerror or error}.") from error


class _Rewound:
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def read(self, size: int) -> bytes:
        return self._start.read(size) or self._rest.read(size)


def _file_rows(file: IO[bytes], suffix: str, source: DataSource) -> NumberedRows:
    start = file.read(_FIRST_BYTES)
    if zipped := start.startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=cast(IO[bytes], _Rewound(start, file)), mode="rb"))
        start = file.read(_FIRST_BYTES)
    chunks = chain([start], iter(lambda: file.read(_CHUNK_BYTES), b""))
    for signature, what in _UNREADABLE.items():
        if start.startswith(signature):
            raise source.error(f"this is {what}.")
    is_arrow = start.startswith((b"ARROW1\0", _ARROW_STREAM))
    if not (is_arrow or start.startswith(b"PAR1\x15") or suffix == ".parquet"):
        yield from _text_rows(_decoded(chunks, source.encoding or "utf-8", source), suffix, source)
        return
    source.check_split()
    with ExitStack() as stack:
        table = file
        if zipped or not file.seekable():  # these formats keep their index at the end
            table = stack.enter_context(TemporaryFile())
            table.writelines(chunks)
        table.seek(0)
        rows = _arrow_rows(table, start, source) if is_arrow else _parquet_rows(table, source)
        yield from _numbered(rows, source, f"the {'Arrow' if is_arrow else 'Parquet'} file is damaged or incomplete")


def _decoded(chunks: Iterable[bytes], encoding: str, source: DataSource) -> Iterator[str]:
    """Pieces of text, in which every kind of line end is a line feed."""
    line = 1
    try:
        "".encode(encoding)  # refuses codecs such as base64, too
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        for chunk in chain(chunks, [b""]):
            text = decoder.decode(chunk, final=not chunk)
            if "\0" in text:  # as in UTF-16 without a byte order mark, which is valid UTF-8
                cause = "byte 0x00 is no text. If the file is not binary, name its encoding with --encoding."
                raise source.error(cause, line + text.count("\n", 0, text.index("\0")))
            yield text
            line += text.count("\n")
    except LookupError:
        raise source.error(f"--encoding {encoding} is no text encoding. Use a name such as utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line += len(re.findall("\r\n?|\n", error.object[: error.start].decode(encoding, "replace")))
        cause = f"byte 0x{error.object[error.start]:02X} is not valid {encoding}."
        raise source.error(f"{cause} Repair the line, or name the file's encoding with --encoding.", line) from None
    except UnicodeError as error:
        raise source.error(f"the text is not {encoding} ({error}). Check --encoding.", line) from None


def _text_rows(pieces: Iterator[str], suffix: str, source: DataSource) -> NumberedRows:
    start = next(pieces).removeprefix("\ufeff")
    pieces = chain([start], pieces)
    first_lines = start.split("\n", 200)[:200]
    if re.fullmatch(r"```\w*\s*", first_lines[0]):
        raise source.error("the data is inside a Markdown code fence. Remove the lines with ```.", 1)
    kind = _FORMATS.get(suffix) or _format_of(start, first_lines, suffix, source)
    if start and suffix not in _FORMATS and (kind, suffix) != (_TEXT, ".txt"):
        source.notes.append(f"Going by its content, read it as {kind}.")
    if kind == _JSON:
        return json_rows(pieces, first_lines, source)
    source.check_split()
    if kind == _TABLE and start.strip():
        return table_rows(_lines(pieces, source), first_lines, source)
    return enumerate(({"text": line} for line in _lines(pieces, source)), start=1)


def _format_of(start: str, first_lines: list[str], suffix: str, source: DataSource) -> str:
    """For pipes, and for names such as .txt, under which spreadsheets also save tables."""
    filled = [line for line in first_lines if line.strip()] or [""]
    if _JSON_START.match(start) or all(line.startswith(("[", "{")) and is_json(line) for line in filled[:2]):
        return _JSON
    header = find_header(first_lines, source)
    if source.column is not None and (header is not None or source.column != "text"):
        return _TABLE
    if header is None or not header.fits or header.spaced:  # prose has a space after each comma
        return _TEXT
    return _TABLE if len(header.names) > 1 or (header.index == 0 and suffix != ".txt") else _TEXT


def _lines(pieces: Iterable[str], source: DataSource) -> Iterator[str]:
    """Lines without their ends. Unlike `str.splitlines`, this leaves form feeds and U+2028 inside a line."""
    count, rest = 0, ""
    for piece in pieces:
        lines = (rest + piece).split("\n")
        if len(lines[0]) > MAX_ROW_SIZE:
            raise source.too_large(count + 1)
        rest = lines.pop()
        count += len(lines)
        yield from lines
    if rest:
        yield rest


def _parquet_rows(file: IO[bytes], source: DataSource) -> Iterator[FileRow]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    batches = table.iter_batches(_BATCH_ROWS, columns=_needed(table.schema_arrow.names, source))
    yield from _batch_rows(batches, table.metadata.num_rows, source)


def _arrow_rows(file: IO[bytes], start: bytes, source: DataSource) -> Iterator[FileRow]:
    import pyarrow.ipc

    is_stream = start.startswith(_ARROW_STREAM)
    reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    columns = _needed(reader.schema.names, source)
    yield from _batch_rows((batch.select(columns) for batch in batches), None, source)


def _dataset_rows(folder: Path | None, source: DataSource) -> Iterator[FileRow]:
    """Without a folder, `source.name` is on the Hub: `owner/dataset`, or `owner/dataset:configuration`."""
    import datasets

    if folder is None:
        name, _, configuration = source.name.partition(":")
        data = datasets.load_dataset(name, configuration or None, streaming=True)
    else:
        data = datasets.load_from_disk(str(folder.resolve()), keep_in_memory=False)
    splits = list(map(str, data)) if isinstance(data, Mapping) else []
    if source.split is None and len(splits) > 1:
        source.split = "train"
        source.notes.append(f"Read the split 'train' of {listed(splits)}. For another, pass --split.")
    source.check_split(splits)
    data = data[source.split or splits[0]] if splits else data
    # Other columns may hold audio or pictures, which would be decoded for nothing.
    data = data.select_columns(_needed(data.column_names, source)) if data.column_names else data
    yield from data if folder is None else _batch_rows(data.with_format("arrow").iter(_BATCH_ROWS), len(data), source)


def _needed(names: Sequence[str], source: DataSource) -> list[str]:
    """A table may mix shapes, with nulls in the columns of the others."""
    read = {*choose_columns(names, source).values(), *BESIDE_A_TEXT, *BESIDE_IDS}
    return [name for name in names if name in read or is_example_column(name, source) or source.keeps(name)]


def _batch_rows(batches: Iterable["RecordBatch"], total: int | None, source: DataSource) -> Iterator[FileRow]:
    done = 0
    if total:
        source.fraction_read = lambda: done / total
    for batch in batches:
        done += batch.num_rows
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _numbered(rows: Iterator[FileRow], source: DataSource, failure: str) -> NumberedRows:
    source.unit, number = "row", 0
    try:
        for number, row in enumerate(rows, start=1):
            yield number, row
    except PadkitError:
        raise
    except Exception as error:  # pyarrow and datasets share no base class for a bad file or a failed download
        cause = f"reading stopped after row {number}" if number else failure
        raise source.error(f"{cause}: {one_line(error)}") from error
