import codecs

import pytest

from tests.support.data_files import ROWS, TEXTS, as_jsonl, as_table, read, refusal, texts_of

CHINESE = "今天天气很好，我们一起去公园散步。"
FILLER = "plain line\n" * 30_000


@pytest.mark.parametrize(("name", "content"), [("a.csv", as_table(ROWS)), ("a.jsonl", as_jsonl(ROWS))])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_change_nothing(name, content, line_end, encoding, tmp_path):
    assert texts_of(tmp_path, name, content.replace("\n", line_end).encode(encoding)) == TEXTS


@pytest.mark.parametrize(("name", "write"), [("a.csv", as_table), ("a.jsonl", as_jsonl)])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_chinese_file_keeps_its_accents(name, write, line_end, mark, tmp_path):
    content = mark + write([*ROWS, ROWS[0] | {"text": CHINESE}]).replace("\n", line_end)
    assert texts_of(tmp_path, name, content.encode("gb18030")) == [*TEXTS, CHINESE]


@pytest.mark.parametrize(
    "text",
    [CHINESE, "你好", "這是一個很好的問題，我們來看看。", "用Python写 😀", "iPhone手机", "现代中医学者多将前庭性偏"],
)
def test_chinese_is_guessed_and_the_guess_is_stated(text, tmp_path):
    examples, [remark] = read(tmp_path, "a.txt", text.encode("gb18030"))
    assert examples == [{"text": text}]
    assert "GB18030" in remark
    assert "--encoding" in remark


@pytest.mark.parametrize("text", ["Größe", "informação", "déjeuner", "it’s", "Müller Straße", "5 €"])
def test_western_text_is_not_taken_for_chinese(text, tmp_path):
    examples, [remark] = read(tmp_path, "a.txt", (text + "\n").encode("cp1252"))
    assert examples == [{"text": text}]
    assert "Windows-1252" in remark


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня хорошая погода", "cp1251"),
        ("今日はいい天気ですね", "shift_jis"),
        ("오늘은 날씨가 좋아서 우리는 공원에 산책을 하러 갔습니다." * 3, "euc_kr"),
    ],
)
def test_other_scripts_are_guessed_or_named(text, encoding, tmp_path):
    content = f"first\n{text}".encode(encoding)
    examples, [remark] = read(tmp_path, "a.txt", content)
    assert examples == [{"text": "first"}, {"text": text}]
    assert "--encoding" in remark
    assert read(tmp_path, "a.txt", content, encoding=encoding) == ([{"text": "first"}, {"text": text}], [])


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), (CHINESE, "utf-8")])
def test_the_first_accent_may_come_late(text, encoding, tmp_path):
    assert texts_of(tmp_path, "a.txt", (FILLER + text).encode(encoding))[-1] == text


def test_characters_and_line_ends_may_straddle_reads(tmp_path):
    content = ("字" * 33 + "\r\n") * 30_000
    assert read(tmp_path, "a.txt", content) == ([{"text": "字" * 33}] * 30_000, [])


def test_a_file_that_begins_with_a_megabyte_of_ascii_is_utf8(tmp_path):
    content = FILLER * 5 + "café"
    assert texts_of(tmp_path, "a.txt", content)[-1] == "café"
    assert "line 150001: byte 0xE9" in refusal(tmp_path, "a.txt", content.encode("cp1252"))
    assert texts_of(tmp_path, "a.txt", content.encode("cp1252"), encoding="cp1252")[-1] == "café"


@pytest.mark.parametrize(("filler", "encoding"), [("", "utf-8"), (FILLER * 5, None)], ids=["early", "late"])
def test_damaged_utf8_is_refused_at_its_line(filler, encoding, tmp_path):
    message = refusal(tmp_path, "a.txt", f"café crème\n{filler}".encode() + b"caf\xe9 noir\n", encoding=encoding)
    assert f"line {filler.count(chr(10)) + 2}: byte 0xE9" in message


def test_utf8_that_is_damaged_early_is_never_misread_in_silence(tmp_path):
    _, [remark] = read(tmp_path, "a.txt", "café crème\n".encode() + b"caf\xe9 noir\n")
    assert "not UTF-8" in remark
    assert "--encoding" in remark


def test_a_named_encoding_drops_the_mark_and_must_exist(tmp_path):
    assert texts_of(tmp_path, "a.txt", codecs.BOM_UTF8 + b"a", encoding="utf-8") == ["a"]
    assert "no text encoding" in refusal(tmp_path, "a.txt", "a", encoding="base64")
    assert "--encoding" in refusal(tmp_path, "a.txt", "abcd", encoding="utf-16")


def test_an_endless_line_is_refused(tmp_path):
    assert "line 2: the row is longer than the limit of 10,000,000" in refusal(
        tmp_path, "a.txt", "a\n" + "b" * 10**7 * 2
    )
