"""The columns that a row's shape leaves unread. One with a known meaning is refused, and a likely text is named."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hf_padkit.errors import PadkitError
from hf_padkit.rows.columns.languages import LANGUAGE_COLUMNS
from hf_padkit.rows.fields import Row, is_bookkeeping, label_name_in
from hf_padkit.rows.ragged import Cell, is_single
from hf_padkit.rows.shapes import BESIDE_A_CHAT, SHAPE_COLUMNS, Form, Shape, Use, holds_turns
from hf_padkit.rows.tables import texts_in

_ANSWERS = re.compile(
    r"(.*_)?(answers?|responses?|outputs?|completions?|reply|solution|summary|highlights|target|translation|chosen|"
    r"rejected|reference|code)(_?(\d|[ab]|text))?"
)
_HALVES = re.compile(
    r"(.*_)?(query|question|prompt|instruction|inputs?|context|passage|document|article|abstract|body|content|text|"
    r"sentence|premise|hypothesis|problem|system|history|messages|conversations|anchor|positive|negative|title|"
    r"options?|choices?)(_?(\d|[a-e]))?|[a-e]"
)
_METADATA = re.compile(
    r"(.*_)?(url|uri|link|source|origin|path|file|filename|name|authors?|date|time|at|lang|language|code|category|"
    r"topic|subject|domain|type|kind|task|dataset|subset|licen[cs]e|version|model|hash|meta|metadata|tags?|notes?)"
    r"|(label|class).*"
)


_WITH_A_MEANING = frozenset({*BESIDE_A_CHAT, *LANGUAGE_COLUMNS, "answer"})


class Reading(NamedTuple):
    form: Form
    learns_answers: bool
    has_languages: bool
    """Whether the tokenizer marks the language of a text."""


def is_filled(cell: Cell) -> bool:
    """pandas writes a missing cell as NaN, and a table an empty list as text."""
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]", "{}", "null")
    return cell is not None and cell == cell if is_single(cell) and not isinstance(cell, Mapping) else len(cell) > 0


def refuse_unread(row: Row, shape: Shape, reading: Reading, named: Mapping[str, str], who: str) -> None:
    """Whoever has named the shape's columns has left the others on purpose, but for those that are named too."""
    for name in sorted(_WITH_A_MEANING.intersection(row).difference(shape.columns.values())):
        is_left_on_purpose = name not in named and named.keys() & SHAPE_COLUMNS
        if not is_left_on_purpose and is_filled(row[name]) and (remedy := _remedy_for(name, row, shape, reading)):
            read = " and ".join(f"`{column}`" for column in shape.columns.values())
            raise PadkitError(
                f"{who} is read from {read}, so the model would never see its `{name}`: {row[name]!r:.80}. {remedy}, "
                "or remove the column."
            )


def _remedy_for(name: str, row: Row, shape: Shape, reading: Reading) -> str | None:
    """Return None where the column is read, or is no input at all."""
    if name == "answer":
        is_missed = reading.learns_answers and shape.last_resort and not label_name_in(row)
        return "Give it as a text to have it learnt, or call it `label`" if is_missed else None
    if name in LANGUAGE_COLUMNS:
        is_read = reading.has_languages and reading.form in ("text", "translation", "completion")
        is_an_input = "source" in shape.columns.values()
        return None if is_read or not is_an_input else "Use a tokenizer that marks languages"
    if name == "history" and not holds_turns(row[name]):
        return None
    if "instruction" in shape.columns or (name != "history" and reading.form in ("chat", "instruction")):
        return None
    texts = list(texts_in(row[name]))
    if texts and all(_is_part_of(text, shape.parts_of(row).values(), least=0) for text in texts):
        return None
    if name == "history":
        return 'Put its turns into the chat, or pass columns={"instruction": ..., "output": ...}'
    return "Give the row as a chat, or write it into the text"


def unread_columns(row: Row, shape: Shape, use: Use) -> Iterator[str]:
    """The other columns that may well be the row's answer or its other half."""
    read = {*shape.columns.values(), *(BESIDE_A_CHAT if shape.form in ("chat", "instruction") else ())}
    if shape.form == "chat" or not holds_turns(row.get("history")):
        read.discard("history")
    read |= {"text", "sentence"} if shape.form == "words" else set()  # the same words, joined
    for name in (name for name in row if name not in read and not is_bookkeeping(name)):
        cell, key = row[name], name.lower()
        is_answer = bool(_ANSWERS.fullmatch(key)) and not key.endswith("_code")
        if isinstance(cell, str):
            prose = len(cell.split()) > 3 or (len(cell) > 12 and not cell.isascii())
            suspect = (
                is_answer
                or (not key.startswith("label") and _HALVES.fullmatch(key))
                or (prose and not _METADATA.fullmatch(key))
            )
            suspect = suspect and not _is_part_of(cell, shape.parts_of(row).values())
        else:
            holds_text = isinstance(cell, list | tuple | Mapping) and "'" in repr(cell)
            suspect = (holds_text and (is_answer or _HALVES.fullmatch(key))) or (
                key in ("answer", "output") and "prompt" in read
            )
        if suspect and not (is_answer and use == "prompt"):
            yield name


def _is_part_of(text: str, cells: Iterable[object], least: int = 20) -> bool:
    """Whether the text is empty or was read all the same, as a chat's first message that has a column too."""
    texts = (cell if isinstance(cell, list | tuple) else [cell] for cell in cells)
    read = (one for held in texts for cell in held for one in (cell.values() if isinstance(cell, Mapping) else [cell]))
    text = text.strip()
    # A word or a digit may turn up in any text by chance.
    return not text or any(
        isinstance(one, str) and (text == one.strip() or (len(text) > least and text in one)) for one in read
    )
