"""Turns bytes into text and lines in one pass, so that pipes work as files do."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from hf_padkit.cli.reading.source import MAX_ROW_SIZE, Source

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
_EVIDENCE_BYTES = 1 << 20
_CONTROL_BYTES = re.compile(rb"[\x01-\x08\x0e-\x1a]")
_GB_CHARACTER = re.compile(rb"[\x81-\xfe](?:[0-9][\x81-\xfe][0-9]|[\x40-\xfe])")


def decode(chunks: Iterator[bytes], source: Source) -> Iterator[str]:
    """Pieces of text with no byte-order mark, in which every kind of line end is a line feed."""
    first = next(chunks, b"")
    encoding = _named(source) or _evident(first, source)
    chunks = chain([first], chunks)
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    if encoding is None:
        # The candidates agree on ASCII, so the choice can wait for the first byte that tells them apart.
        for chunk in chunks:
            if not chunk.isascii():
                while len(chunk) < _EVIDENCE_BYTES and (more := next(chunks, b"")):
                    chunk += more
                encoding = _guess(chunk, source, line)
                chunks = chain([chunk], chunks)
                break
            text = line_ends.decode(chunk.decode("ascii"))
            line += text.count("\n")
            yield text
    encoding = encoding or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    for index, chunk in enumerate(chain(chunks, [b""])):
        try:
            text = line_ends.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError as error:
            line += line_ends.decode(error.object[: error.start].decode(encoding, "replace"), final=True).count("\n")
            cause = f"byte 0x{error.object[error.start]:02X} is not valid {encoding}."
            raise source.error(f"{cause} Repair the line, or name the file's encoding with --encoding.", line) from None
        except UnicodeError as error:
            raise source.error(f"the text is not {encoding} ({error}). Check --encoding.", line) from None
        line += text.count("\n")
        yield text.removeprefix("\ufeff") if index == 0 else text


def split_lines(pieces: Iterable[str], source: Source) -> Iterator[str]:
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


def _named(source: Source) -> str | None:
    if source.encoding is None:
        return None
    try:
        "a".encode(source.encoding)
    except LookupError:
        examples = "utf-8, utf-16, gb18030, cp1252 or shift_jis"
        raise source.error(
            f"--encoding {source.encoding} is no text encoding. Use a name such as {examples}."
        ) from None
    return source.encoding


def _evident(start: bytes, source: Source) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) / 8, 10 * min(even, odd)):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        source.note(f"Guessed the encoding {encoding.upper()}. If that is wrong, pass --encoding.")
        return encoding
    if len(_CONTROL_BYTES.findall(start)) > len(start) / 20 or even + odd > len(start) / 2:
        raise source.error("this is binary data, not text. If it is text after all, pass --encoding.")
    return None


def _guess(sample: bytes, source: Source, line: int) -> str:
    # A sample of a longer file may end within a character.
    is_whole = len(sample) < _EVIDENCE_BYTES
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=is_whole)
    invalid = len(re.findall("[\udc80-\udcff]", as_utf8))
    valid = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - invalid
    # Mostly valid UTF-8 is damaged UTF-8: any other reading would garble the good part.
    if not invalid or valid > 4 * invalid:
        return "utf-8"
    if _reads_as_chinese(sample, is_whole):
        encoding, name = "gb18030", "GB18030"
    elif valid >= invalid:
        return "utf-8"
    elif _reads_as_western(sample):
        encoding, name = "cp1252", "Windows-1252"
    else:
        line += re.split(rb"[\x80-\xff]", sample, maxsplit=1)[0].count(b"\n")
        cause = "the text reads as neither UTF-8, GB18030 nor Windows-1252."
        raise source.error(f"{cause} Name its encoding with --encoding, such as cp1251, shift_jis or big5.", line)
    source.note(f"The text is not UTF-8. Guessed the encoding {name}. If that is wrong, pass --encoding.")
    return encoding


def _reads_as_chinese(sample: bytes, is_whole: bool) -> bool:
    """Many byte strings are valid GB18030. Chinese is mostly everyday characters, outside Latin words."""
    try:
        codecs.getincrementaldecoder("gb18030")().decode(sample, final=is_whole)
    except UnicodeDecodeError:
        return False
    total, signs = 0, 0.0
    everyday = []
    for match in _GB_CHARACTER.finditer(sample):
        total += 1
        lead, trail = match[0][:2]
        before, after = sample[match.start() - 1 : match.start()], sample[match.end() : match.end() + 1]
        if len(match[0]) == 4 or (0xA1 <= lead <= 0xA9 and trail >= 0xA1):
            signs += 1
        elif 0xB0 <= lead <= 0xD7 and trail >= 0xA1:
            everyday.append(lead)
            signs += 1 - (before.isalpha() + after.isalpha()) / 2 if (before + after).isascii() else 1
    # Korean uses the same codes but stops at C8, and nearly half of any Chinese text lies beyond.
    korean = len(everyday) >= 30 and max(everyday) <= 0xC8 and sample.count(b" ") > len(everyday) / 8
    return not korean and signs > total / 2


def _reads_as_western(sample: bytes) -> bool:
    """Western text has its accents one or two at a time; other scripts fill whole words with high bytes."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    return sum(length for length in runs if length > 3) <= sum(runs) / 2
