import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit.cli.files.data_source import DataSource
from hf_padkit.cli.files.json_rows import json_rows
from tests.support.data_files import ROWS, TEXTS, as_jsonl, read, refusal, texts_of

SAVED = {
    "list": json.dumps(ROWS),
    "list with a last comma": json.dumps(ROWS)[:-1] + ",]",
    "lines": as_jsonl(ROWS),
    "files joined": as_jsonl(ROWS[:2]) + "\ufeff" + as_jsonl(ROWS[2:]),
    "indented objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "list of strings": json.dumps(TEXTS, indent=1),
    "lines of strings": as_jsonl(TEXTS),
    "wrapped": json.dumps({"version": 1, "authors": [{"name": "A"}], "data": ROWS, "more": None}),
    "columns": json.dumps({"text": TEXTS, "id": list(range(len(TEXTS)))}),
    "pandas": json.dumps({"text": dict(enumerate(TEXTS)), "id": dict.fromkeys(range(len(TEXTS)), 1)}),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_every_arrangement_gives_the_same_rows(content, name, tmp_path):
    assert texts_of(tmp_path, name, content) == TEXTS


@given(
    rows=st.lists(st.fixed_dictionaries({"text": st.text(), "n": st.floats(allow_nan=False) | st.booleans()})),
    size=st.integers(1, 50),
)
def test_pieces_may_end_anywhere(rows, size):
    text = "[" + ",\n".join(map(json.dumps, rows)) + "]"
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert list(json_rows(pieces, [], DataSource("a"))) == list(enumerate(rows, start=1))


def test_lines_of_token_ids(tmp_path):
    assert read(tmp_path, "a.jsonl", "[1, 2]\n[3]\n")[0] == [{"input_ids": [1, 2]}, {"input_ids": [3]}]


def test_several_lists_need_a_split(tmp_path):
    content = json.dumps({"train": ROWS[:2], "test": ROWS[2:]})
    assert "'train', 'test'. Name one with --split" in refusal(tmp_path, "a.json", content)
    assert texts_of(tmp_path, "a.json", content, split="test") == TEXTS[2:]
    assert "no split 'dev'" in refusal(tmp_path, "a.json", content, split="dev")


def test_unusual_columns_are_listed_from_inside_a_wrapper(tmp_path):
    assert "'review'" in refusal(tmp_path, "a.json", json.dumps({"data": [{"review": "a"}]}))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut\n{"text": "b"}', "line 2: not valid JSON: a string is not closed"),
        ('{"text": "cut', "line 2: not valid JSON: a string is not closed"),
        ('{"text": "a"\n{"text": "b"}', "in the row from line 2"),
        ("{'text': 'a'}", "line 2: not valid JSON: expecting property name enclosed in double quotes"),
        ("// note", "line 2: not valid JSON: expecting value at '// note'"),
        ("17", "line 2: 17 is no example"),
        ('{"text": "a", "n": ' + "1" * 5000 + "}", "line 2: not valid JSON: a number"),
        (
            '{"text": "a", "n": ' + "[" * 100 + "]" * 100 + "}",
            "line 2: the JSON is nested deeper than the limit of 100",
        ),
        ("[" * 100_000, "line 2: the JSON is nested deeper"),
        ('{"text": "' + "a" * 10**7 + '"}', "line 2: the row is longer than the limit"),
    ],
    ids=range(10),
)
def test_broken_json_is_named_by_its_line(line, cause, tmp_path):
    assert cause in refusal(tmp_path, "a.jsonl", '{"text": "a"}\n' + line)


def test_nesting_up_to_the_limit_and_brackets_in_texts_are_fine(tmp_path):
    line = '{"text": "' + "[" * 500 + '", "n": ' + "[" * 99 + "]" * 99 + "}\n"
    assert texts_of(tmp_path, "a.jsonl", line * 2) == ["[" * 500] * 2


def test_a_list_that_is_cut_off_is_refused(tmp_path):
    assert "the end of the file" in refusal(tmp_path, "a.json", json.dumps(ROWS)[:-1])
