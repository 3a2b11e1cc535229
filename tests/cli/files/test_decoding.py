import codecs
import re

import pytest

from tests.support.data_files import ROWS, TEXTS, as_jsonl, as_table, read, refusal, texts_of

CHINESE = "今天天气很好，我们一起去公园散步。"
FILLER = "plain line\n" * 30_000


@pytest.mark.parametrize(("name", "content"), [("a.csv", as_table(ROWS)), ("a.jsonl", as_jsonl(ROWS))])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030"])
def test_encodings_and_line_ends_change_nothing(name, content, line_end, encoding, tmp_path):
    saved, named = content.replace("\n", line_end).encode(encoding), None if encoding == "utf-8-sig" else encoding
    assert texts_of(tmp_path, name, saved, encoding=named) == TEXTS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Café", "cp1252"),
        ("Příliš žluťoučký", "cp1250"),
        ("Сегодня хорошая погода", "cp1251"),
        (CHINESE, "gb18030"),
        ("這是一個很好的問題", "big5"),
        ("今日はいい天気ですね", "shift_jis"),
    ],
)
def test_another_encoding_is_never_guessed(text, encoding, tmp_path):
    content = f"first\n{text}\n".encode(encoding)
    assert re.search("line 2: byte 0x.*--encoding", refusal(tmp_path, "a.txt", content))
    assert read(tmp_path, "a.txt", content, encoding=encoding) == ([{"text": "first"}, {"text": text}], [])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_is_refused_even_where_it_is_valid_utf8(encoding, tmp_path):
    assert re.search("line 1: byte 0x.*--encoding", refusal(tmp_path, "a.txt", "first\nlast".encode(encoding)))


def test_a_log_with_colour_codes_is_text(tmp_path):
    lines = ["\x1b[31mfailed\x1b[0m", "\x1b[1;32mpassed\x1b[0m"] * 20
    assert texts_of(tmp_path, "a.log", "\n".join(lines)) == lines


def test_characters_and_line_ends_may_straddle_reads(tmp_path):
    content = ("字" * 33 + "\r\n") * 30_000
    assert read(tmp_path, "a.txt", content) == ([{"text": "字" * 33}] * 30_000, [])


def test_a_file_that_begins_with_a_megabyte_of_ascii_is_utf8(tmp_path):
    content = FILLER * 5 + "café"
    assert texts_of(tmp_path, "a.txt", content)[-1] == "café"
    assert "line 150001: byte 0xE9" in refusal(tmp_path, "a.txt", content.encode("cp1252"))
    assert texts_of(tmp_path, "a.txt", content.encode("cp1252"), encoding="cp1252")[-1] == "café"


@pytest.mark.parametrize("filler", ["", FILLER * 5], ids=["early", "late"])
def test_damaged_utf8_is_refused_at_its_line(filler, tmp_path):
    message = refusal(tmp_path, "a.txt", f"café crème\n{filler}".encode() + b"caf\xe9 noir\n")
    assert f"line {filler.count(chr(10)) + 2}: byte 0xE9" in message


def test_a_named_encoding_drops_the_mark_and_must_exist(tmp_path):
    assert texts_of(tmp_path, "a.txt", codecs.BOM_UTF8 + b"a", encoding="utf-8") == ["a"]
    assert "no text encoding" in refusal(tmp_path, "a.txt", "a", encoding="base64")
    assert "--encoding" in refusal(tmp_path, "a.txt", "abcd", encoding="utf-16")


def test_an_endless_line_is_refused(tmp_path):
    assert "line 2: the row is longer than the limit of 10,000,000" in refusal(
        tmp_path, "a.txt", "a\n" + "b" * 10**7 * 2
    )
