"""Writes small data files and reads them back through the command line's reader."""

import csv
import io
import json

import pytest

from hf_padkit import PadkitError
from hf_padkit.cli.files.example_stream import read_examples

TEXTS = ["The café opened, at last.", "NA", "0042", 'She said "no"; twice', "two\n\nlines", " it’s\tspaced "]
ROWS = [{"id": index, "text": text, "label": index % 2} for index, text in enumerate(TEXTS)]


def as_table(rows, separator=",", **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=separator, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(folder, name, content, **options):
    """The examples, and the reader's remarks."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    examples = read_examples(str(folder / name), **options)
    return list(examples), examples.remarks()


def texts_of(folder, name, content, **options):
    return [example["text"] for example in read(folder, name, content, **options)[0]]


def refusal(folder, name, content, **options):
    with pytest.raises(PadkitError) as caught:
        read(folder, name, content, **options)
    assert name in str(caught.value)
    return str(caught.value)
