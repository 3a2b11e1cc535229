from hf_padkit.cli.terminal import printable


def test_what_would_act_on_a_terminal_is_spelled_out():
    assert printable("a\x1b[31m\x9b\r\n\u202e\ud83d") == r"a\x1b[31m\x9b\r\n\u202e\ud83d"


def test_ordinary_text_stays_and_long_text_is_cut():
    assert printable("café [b] 你好 😀 C:\\data") == "café [b] 你好 😀 C:\\data"
    assert printable("abcdefghij", 8) == "abcde..."
