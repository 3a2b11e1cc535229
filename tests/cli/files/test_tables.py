import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data_files import ROWS, TEXTS, as_table, read, refusal, texts_of

CLEAN = as_table(ROWS)
SAVED = {
    "semicolons": as_table(ROWS, ";"),
    "tabs": as_table(ROWS, "\t"),
    "bars": as_table(ROWS, "|"),
    "all quoted": as_table(ROWS, quoting=csv.QUOTE_ALL),
    "space after separator": as_table(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "title": "Reviews, spring\n\n" + CLEAN,
    "title that is a usual name": "Text\n" + CLEAN,
    "title with an open quote": '"Reviews\n' + CLEAN,
    "export details": "Content,reviews\nExported,today\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + as_table(ROWS, ";"),
    "blank rows": CLEAN.replace("label\n", "label\n\n  \n") + ",,\n,,\n",
    "header in capitals": CLEAN.replace("id,text,label", "ID, TEXT ,LABEL"),
    "unnamed index": CLEAN.replace("id,text", ",text"),
    "trailing separator": as_table([row | {"": ""} for row in ROWS]),
    "two files joined": as_table(ROWS[:2]) + "\ufeff" + as_table(ROWS[2:]),
    "one column": as_table([{"text": text} for text in TEXTS]),
    "one column below a title": "Reviews, spring\n\n" + as_table([{"text": text} for text in TEXTS]),
    "one column, semicolons": as_table([{"text": text} for text in TEXTS], ";"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_an_ordinary_table_reads_as_a_clean_one(content, tmp_path):
    assert texts_of(tmp_path, "a.csv", content) == TEXTS


@given(
    texts=st.lists(st.text("ab ,;\t|\"'\n\\é", min_size=1).filter(str.strip), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    labelled=st.booleans(),
)
def test_whatever_the_csv_module_writes_comes_back(texts, separator, labelled, tmp_path):
    rows = [{"text": text, "label": 1} if labelled else {"text": text} for text in texts]
    assert texts_of(tmp_path, "a.csv", as_table(rows, separator)) == texts


def test_lines_above_the_header_are_counted(tmp_path):
    _, remarks = read(tmp_path, "a.csv", "Reviews\n\n" + CLEAN)
    assert remarks[-1] == "Skipped 2 rows: 1 above the header (first at line 1), 1 blank (first at line 2)."


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    texts = ['" open', "plain", '"Yes," he said', '"whole"']
    examples, [remark] = read(tmp_path, "a.tsv", "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [example["text"] for example in examples] == texts
    assert "line 2" in remark


def test_one_column_needs_no_quoting(tmp_path):
    assert texts_of(tmp_path, "a.csv", 'text\na, b\n"Yes," he said\n') == ["a, b", '"Yes," he said']


def test_a_cell_may_hold_a_book(tmp_path):
    assert texts_of(tmp_path, "a.csv", as_table([{"id": 1, "text": "a, b " * 200_000}])) == ["a, b " * 200_000]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("one, two,1\n", "the header has 2 cells and this row has 3"),
        ("one\n", "the header has 2 cells and this row has 1"),
        ('"one,1\nc,1\n', "a quote that opens in this row is never closed"),
        ('"one,1\n"c",1\n', "a quote that opens in this row closes before"),
        ('"one,1\n' + ("c" * 999 + "\n") * 11_000, "the row is longer than the limit"),
    ],
    ids=range(5),
)
def test_a_broken_row_is_named_by_its_first_line(row, cause, tmp_path):
    assert f"line 5: {cause}" in refusal(tmp_path, "a.csv", 'Title\ntext,label\n"a\nb",0\n' + row)


def test_unusual_columns_are_listed_from_below_a_title(tmp_path):
    content = "Reviews, spring\n\nid;review;stars\n1;good, very;5\n2;bad;1\n"
    assert "line 3: no column has a usual name. The columns are 'id', 'review', 'stars'" in refusal(
        tmp_path, "a.csv", content
    )
    assert texts_of(tmp_path, "a.csv", content, column="Review") == ["good, very", "bad"]


def test_a_cell_that_is_a_usual_name_is_not_taken_for_the_header(tmp_path):
    content = "id,kind,body\n1,image,a\n2,text,b\n3,text,c\n4,image,d\n"
    assert "'id', 'kind', 'body'" in refusal(tmp_path, "a.csv", content)


def test_two_columns_of_one_name_are_refused(tmp_path):
    assert "several columns" in refusal(tmp_path, "a.csv", "text,text\na,b\n")
