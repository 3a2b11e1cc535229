import gzip
import io
import json
import sys
import tracemalloc
from itertools import islice

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from hf_padkit import PadkitError
from hf_padkit.cli.files.example_stream import read_examples
from tests.support.data_files import ROWS, TEXTS, as_jsonl, as_table, read, refusal, texts_of

CHAT = [{"role": "user", "content": "Hi, it's me"}, {"role": "assistant", "content": "Hello"}]


def as_arrow(write):
    file = io.BytesIO()
    write(pa.Table.from_pylist(ROWS), file)
    return file.getvalue()


FILES = {
    "csv": as_table(ROWS).encode(),
    "tsv": as_table(ROWS, "\t").encode(),
    "json": json.dumps(ROWS, indent=2).encode(),
    "jsonl": as_jsonl(ROWS).encode(),
    "parquet": as_arrow(pa.parquet.write_table),
    "arrow": as_arrow(pa.feather.write_feather),
}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("way", ["plain", "gzip", "odd name", "no suffix", "piped", "piped gzip"])
def test_every_format_by_every_way_gives_the_same_examples(suffix, way, tmp_path, monkeypatch):
    content = gzip.compress(FILES[suffix]) if "gzip" in way else FILES[suffix]
    names = {"gzip": f"a.{suffix}.GZ", "odd name": f"my [data] (1)*.{suffix.upper()}", "no suffix": "export"}
    path = tmp_path / names.get(way, f"a.{suffix}")
    path.write_bytes(content)

    monkeypatch.setattr(sys, "stdin", type("Pipe", (), {"buffer": Unseekable(io.BytesIO(content))}))
    examples = read_examples("-" if "piped" in way else str(path), with_label=True)
    assert list(examples) == [{"text": row["text"], "label": row["label"]} for row in ROWS]


class Unseekable:
    def __init__(self, file):
        self.read = file.read

    def seekable(self):
        return False


def test_text_is_one_example_a_line_as_typed(tmp_path):
    lines = ["text", '"NA", he said', " 0042 ", "a\u2028b\x0cc", "[1] {x}"]
    examples, remarks = read(tmp_path, "a.txt", "\n\n  \n".join(lines[:2]) + "\n" + "\n".join(lines[2:]))
    assert examples == [{"text": line} for line in lines]
    assert remarks == [
        "Kept the space that begins or ends the text in 1 row.",
        "Skipped 2 rows: 2 blank (first at line 2).",
    ]


@pytest.mark.parametrize("lines", [["Hello, text", "foo, bar"], ["[1]", "see above"], ["a", "Content", "b"]])
def test_prose_is_not_taken_for_a_table_or_json(lines, tmp_path):
    assert texts_of(tmp_path, "a.txt", "\n".join(lines)) == lines


def test_a_spreadsheets_unicode_text_is_a_table(tmp_path):
    assert texts_of(tmp_path, "a.txt", as_table(ROWS, "\t").encode("utf-16"), encoding="utf-16") == TEXTS


@pytest.mark.parametrize("order", [1, -1])
def test_each_row_has_its_own_shape(order, tmp_path):
    rows = [{"instruction": "a", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}]
    rows += [{"text": "f"}, {"text": "g", "text_pair": "h"}]
    assert read(tmp_path, "a.jsonl", as_jsonl(rows[::order]))[0] == rows[::order]


def test_quotes_that_belong_to_two_texts_join_no_rows(tmp_path):
    texts = ["one", '"two', "three", 'four"', "five"]
    assert texts_of(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


@pytest.mark.parametrize(
    ("row", "column", "example"),
    [
        ({" Sentence ": "a", "x": "b"}, None, {"text": "a"}),
        ({"CONTENT": "a"}, None, {"text": "a"}),
        ({"Prompt": "a", "completion ": "b"}, None, {"prompt": "a", "completion": "b"}),
        ({"prompt": "a", "completion": ""}, None, {"prompt": "a", "completion": ""}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, None, {"prompt": CHAT[:1], "completion": CHAT[1:]}),
        ({"prompt": "a", "id": 1}, None, {"text": "a"}),
        ({"source": "a", "target": "b"}, None, {"source": "a", "target": "b"}),
        ({"source": "web", "target": 1, "text": "a"}, None, {"text": "a"}),
        ({"messages": CHAT, "prompt": "a"}, None, {"messages": CHAT}),
        ({"conversations": [{"from": "human", "value": "Hi, it's me"}]}, None, {"messages": CHAT[:1]}),
        ({"input_ids": [5, 0, 7], "text": "a"}, None, {"input_ids": [5, 0, 7]}),
        ({"Body": "a", "text": "b"}, "body", {"text": "a"}),
        ({"Text": "a", "text": "b"}, "Text", {"text": "a"}),
        ({"q": "a", "a": "b"}, "q, a", {"prompt": "a", "completion": "b"}),
        ({"q, a": "a", "q": "b", "a": "c"}, "q, a", {"text": "a"}),
        ({"messages": [{"Role": "User ", "content": "Hi, it's me"}]}, None, {"messages": CHAT[:1]}),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, None, {"messages": CHAT, "tools": [{"name": "f"}]}),
        ({"chosen": CHAT}, "chosen", {"messages": CHAT}),
        ({"Prompt": "a", "answer": "b"}, None, {"prompt": "a", "completion": "b"}),
        ({"premise": "a", "hypothesis": "b"}, None, {"text": "a", "text_pair": "b"}),
        ({"instruction": "a", "input": None, "output": "b"}, None, {"instruction": "a", "output": "b"}),
        ({"ids": [4, 5]}, "ids", {"input_ids": [4, 5]}),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_columns_are_found(row, column, example, count, tmp_path):
    assert read(tmp_path, "a.jsonl", as_jsonl([row] * count), column=column)[0] == [example] * count


def test_lists_of_words_are_joined(tmp_path):
    examples, [remark] = read(tmp_path, "a.jsonl", as_jsonl([{"tokens": ["a", "b"]}] * 2), column="tokens")
    assert examples == [{"text": "a b"}] * 2
    assert "joined with spaces" in remark


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_written_into_cells_are_parsed(write, tmp_path):
    assert read(tmp_path, "a.csv", as_table([{"messages": write(CHAT)}]))[0] == [{"messages": CHAT}]
    assert read(tmp_path, "a.csv", as_table([{"input_ids": write([1, 20])}]))[0] == [{"input_ids": [1, 20]}]


@pytest.mark.parametrize("suffix", FILES)
def test_an_unknown_column_lists_the_known_ones(suffix, tmp_path):
    message = refusal(tmp_path, f"a.{suffix}", FILES[suffix], column="body")
    assert "'id', 'text', 'label'" in message
    assert "--column" in message


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"body": "b"}, "has no 'text', only 'label', 'body'"),
        ({"text": "b", "label": "n/a"}, "either numbers or names"),
        ({"text": 42}, "holds 42, not text"),
        ({"text": "\ud83d"}, "half of a character"),
        ({"text": "b", "label": None}, "'label' is empty"),
    ],
)
def test_a_bad_row_is_named(second, cause, tmp_path):
    content = '{"text": "a", "label": 1}\n\n' + json.dumps({"label": 0} | second)
    message = refusal(tmp_path, "a.jsonl", content, with_label=True)
    assert "a.jsonl, line 3: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, -2]}, "not token ids"),
        ({"input_ids": [1.5]}, "not token ids"),
        ({"input_ids": [[1], [2, 3]], "n": 1}, "not token ids"),
        ({"input_ids": "[1 2 ... 9]"}, "not token ids"),
        ({"messages": [{"content": "a"}]}, "'role' and a 'content'"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"Text": "a", "text": "b"}, "several columns"),
        ({"prompt": "a", "reply": "b"}, "'prompt', 'reply'"),
    ],
)
def test_a_bad_value_is_refused(row, cause, tmp_path):
    assert cause in refusal(tmp_path, "a.jsonl", as_jsonl([row]))


def test_rows_without_text_are_counted(tmp_path):
    content = '{"text": null, "n": 1}\n{"Text": "a"}\n\n{"text": " ", "n": 1}\n{"text": NaN, "n": 1}\n{"text": "b"}'
    examples, remarks = read(tmp_path, "a.jsonl", content)
    assert examples == [{"text": "a"}, {"text": "b"}]
    assert remarks == ["Skipped 4 rows: 3 with an empty text (first at line 1), 1 blank (first at line 3)."]


def test_labels_in_a_table_are_numbers_or_names(tmp_path):
    examples, _ = read(tmp_path, "a.csv", "text,Label\na,1\nb,2.0\nc,0.5\n", with_label=True)
    assert [repr(example["label"]) for example in examples] == ["1", "2", "0.5"]
    assert read(tmp_path, "a.csv", "text,label\na, spam\n", with_label=True)[0] == [{"text": "a", "label": "spam"}]
    assert read(tmp_path, "a.csv", "text\na\n", with_label=True)[0] == [{"text": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"", "no examples"),
        ("a.csv", b"\n \n", "no examples"),
        ("a.csv", b"text,label\n", "no examples"),
        ("a.json", b"[]", "no examples"),
        ("a.json", b"{}", "no examples"),
        ("a.csv", b"PK\x03\x04...", "Excel workbook"),
        ("a.txt", bytes(range(256)), "not valid utf-8"),
        ("a.parquet", FILES["parquet"][:-20], "damaged or incomplete"),
        ("a.csv.gz", gzip.compress(FILES["csv"])[:-20], "gzip data is damaged"),
        ("a.txt", b"```text\na\n```", "code fence"),
    ],
)
def test_a_file_without_usable_data_is_refused(name, content, cause, tmp_path):
    assert cause in refusal(tmp_path, name, content)


@pytest.mark.parametrize("suffix", FILES)
def test_a_split_is_not_silently_ignored(suffix, tmp_path):
    assert "no splits" in refusal(tmp_path, f"a.{suffix}", FILES[suffix], split="test")


def test_saved_datasets_and_their_splits(tmp_path):
    splits = {"test": datasets.Dataset.from_list(ROWS[:2]), "train": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    folder = (tmp_path / "saved").rename(tmp_path / "my [data]")
    examples = read_examples(str(folder))
    assert [example["text"] for example in examples] == TEXTS
    assert "split 'train'" in examples.remarks()[0]
    assert len(list(read_examples(str(folder), split="test"))) == 2
    assert len(list(read_examples(str(folder / "test")))) == 2
    assert len(list(read_examples(str(next(folder.glob("test/*.arrow")))))) == 2
    with pytest.raises(PadkitError, match="The splits are 'test', 'train'"):
        next(read_examples(str(folder), split="dev"))
    with pytest.raises(PadkitError, match="save_to_disk"):
        next(read_examples(str(tmp_path)))


def test_a_hub_dataset_is_streamed_but_a_mistyped_file_is_not_looked_for_there(monkeypatch):
    calls = []

    def load_dataset(name, configuration, streaming):
        calls.append((name, configuration, streaming))
        return {"dev": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [example["text"] for example in read_examples("owner/set:part", split="dev")] == TEXTS
    with pytest.raises(PadkitError, match="no such file or folder"):
        next(read_examples("data/trian.jsonl"))
    assert calls == [("owner/set", "part", True)]


@pytest.mark.parametrize("suffix", ["txt", "csv", "json", "jsonl"])
def test_memory_does_not_grow_with_the_file(suffix, tmp_path):
    rows = [{"id": 1, "text": "wörd " * 2000}] * 2000
    writers = {"csv": as_table, "json": json.dumps, "jsonl": as_jsonl}
    path = tmp_path / f"a.{suffix}"
    path.write_text(writers.get(suffix, lambda rows: "\n".join(row["text"] for row in rows))(rows), "utf-8")
    tracemalloc.start()
    examples = read_examples(str(path))
    count = sum(1 for _ in islice(examples, 1000))
    halfway = examples.source.fraction_read()
    count += sum(1 for _ in examples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert halfway == pytest.approx(0.5, abs=0.05)
    assert peak < path.stat().st_size / 2


def test_a_row_of_token_ids_too_long_for_json_is_read_from_parquet(tmp_path):
    row = {"input_ids": [1234] * 3_000_000}
    message = refusal(tmp_path, "a.jsonl", as_jsonl([row]))
    assert "10,000,000 characters as written. Save the data as Parquet" in message
    pa.parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert list(read_examples(str(tmp_path / "a.parquet"))) == [row]
