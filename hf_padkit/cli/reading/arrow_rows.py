"""Reads Parquet and Arrow files, folders saved by `datasets`, and Hub datasets, a batch at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

from hf_padkit.cli.reading.columns import TEMPLATE_COLUMNS, choose_columns, listed
from hf_padkit.cli.reading.source import Records, Source
from hf_padkit.cli.terminal import one_line
from hf_padkit.errors import PadkitError

_BATCH_ROWS = 512


def parquet_records(file: IO[bytes], source: Source) -> Records:
    def rows() -> Iterable[dict[str, Any]]:
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = _needed(table.schema_arrow.names, source)
        return _rows_of(table.iter_batches(_BATCH_ROWS, columns=columns), table.metadata.num_rows, source)

    return _numbered(rows, source, "the Parquet file is damaged or incomplete")


def arrow_records(file: IO[bytes], source: Source, *, is_stream: bool) -> Records:
    def rows() -> Iterable[dict[str, Any]]:
        import pyarrow.ipc

        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        columns = _needed(reader.schema.names, source)
        return _rows_of((batch.select(columns) for batch in batches), None, source)

    return _numbered(rows, source, "the Arrow file is damaged or incomplete")


def folder_records(folder: Path, source: Source) -> Records:
    if not (folder / "state.json").is_file() and not (folder / "dataset_dict.json").is_file():
        raise source.error("this folder was not written by `save_to_disk`. Name one data file in it.")

    def rows() -> Iterable[dict[str, Any]]:
        import datasets

        data = datasets.load_from_disk(str(folder.resolve()), keep_in_memory=False)
        if isinstance(data, Mapping):
            data = _choose_split(data, source)
        else:
            source.refuse_split()
        data = data.select_columns(_needed(data.column_names, source)).with_format("arrow")
        return _rows_of(data.iter(_BATCH_ROWS), len(data), source)

    return _numbered(rows, source, "the saved dataset is damaged or incomplete")


def hub_records(source: Source) -> Records:
    """`source.name` is `owner/dataset`, or `owner/dataset:configuration`."""

    def rows() -> Iterable[dict[str, Any]]:
        import datasets

        name, _, configuration = source.name.partition(":")
        data = _choose_split(datasets.load_dataset(name, configuration or None, streaming=True), source)
        # Other columns may hold audio or pictures, which would be decoded for nothing.
        stream: Iterable[dict[str, Any]] = (
            data.select_columns(_needed(data.column_names, source)) if data.column_names else data
        )
        return stream

    return _numbered(rows, source, "there is no such file, and it cannot be read as a Hub dataset")


def _needed(names: Sequence[str], source: Source) -> list[str]:
    chosen = choose_columns(names, source).values()
    return [name for name in names if name in chosen or name in TEMPLATE_COLUMNS]


def _choose_split(splits: Mapping[str, Any], source: Source) -> Any:
    names = [str(name) for name in splits]
    split = source.split or (names[0] if len(names) == 1 else "train")
    if split not in names:
        raise source.error(f"there is no split '{split}'. The splits are {listed(names)}. Name one with --split.")
    if source.split is None and len(names) > 1:
        source.note(f"Read the split '{split}' of {listed(names)}. For another, pass --split.")
    return splits[split]


def _rows_of(batches: Iterable[Any], total: int | None, source: Source) -> Iterable[dict[str, Any]]:
    done = 0
    if total:
        source.fraction_read = lambda: done / total
    for batch in batches:
        done += batch.num_rows
        starts = range(0, batch.num_rows, _BATCH_ROWS)
        yield from chain.from_iterable(batch.slice(start, _BATCH_ROWS).to_pylist() for start in starts)


def _numbered(rows: Callable[[], Iterable[dict[str, Any]]], source: Source, failure: str) -> Records:
    source.unit = "row"
    number = 0
    try:
        for number, row in enumerate(rows(), start=1):
            yield number, row
    except PadkitError:
        raise
    except Exception as error:
        # These libraries share no base class for a bad file or a failed download.
        cause = f"reading stopped after row {number}" if number else failure
        raise source.error(f"{cause}: {one_line(error)}") from error
