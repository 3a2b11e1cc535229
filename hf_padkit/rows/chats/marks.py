"""Finds where a template puts each piece of each message, by rendering the chat with marks around the pieces.

Searching for a content would fail where the user quotes it or the template rewrites it, and comparing turn by turn
fails where a template treats the last turn in its own way. The marks are trusted only if taking them out again gives
the very text of the chat.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hf_padkit.rows.chats.messages import ANSWER_ROLES, SYSTEM_ROLES, Chat, function_of, is_parts, with_function
from hf_padkit.rows.fields import Row

Kind = Literal["text", "reasoning", "tool call", "tool result", "blank"]

# Digits, which no template escapes, trims or changes the case of. A mark goes on with its piece and its side.
_STEM = "58209749445923078164"
_MARK = re.compile(_STEM + r"(\d{6})[01]")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_INLINE_REASONING = re.compile(r"(\s*(?:<think>)?)(.*)(</think>)(.*)", re.DOTALL)


def mark(piece: int, side: int = 0) -> str:
    return f"{_STEM}{piece:06}{side}"


class Piece(NamedTuple):
    turn: int
    kind: Kind
    by_model: bool
    text: str = ""


class Place(NamedTuple):
    """The characters of the rendered chat that surely belong to a piece."""

    piece: int
    start: int
    end: int


@dataclass
class MarkedChat:
    inside: bool
    """For templates that look at how a text begins or ends: the marks keep away from there, as far as they can."""
    with_blanks: bool
    """Empty messages are marked too, which some templates notice."""
    messages: list[Row] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    """In the order of the text."""

    @classmethod
    def of(cls, chat: Chat, text: str, render: Callable[[Chat], str | None]) -> "MarkedChat | None":
        """None where every way to mark the chat changes what the template writes."""
        for with_blanks in (True, False):
            for inside in (False, True):
                marked = cls(inside, with_blanks)
                marked.messages = [marked._message(message, turn) for turn, message in enumerate(chat)]
                if marked._locate(render(marked.messages) or "") == text:
                    return marked
        return None

    def dropped(self) -> list[tuple[int, Piece]]:
        """Return what the template leaves out, each piece with its number."""
        found = {place.piece for place in self.places}
        return [(at, piece) for at, piece in enumerate(self.pieces) if at not in found and piece.kind != "blank"]

    def ends_of_turns(self) -> dict[int, int]:
        return {self.pieces[place.piece].turn: place.end for place in self.places}

    def after(self, place: Place, rendered: str | None) -> str | None:
        """What follows a piece in another rendering of the marked messages, up to the next piece."""
        _, found, rest = (rendered or "").partition(mark(place.piece, 1))
        for other in _MARK.finditer(rest):
            if self.pieces[int(other[1])].kind != "tool call":
                rest = rest[: other.start()]
                break
        return _MARK.sub("", rest) if found else None

    def _locate(self, rendered: str) -> str:
        texts = _MARK.split(rendered)
        at, seen = 0, dict[int, int]()
        for before, digits in zip(texts[:-1:2], texts[1::2], strict=True):
            at, piece = at + len(before), int(digits)
            if piece >= len(self.pieces):
                return rendered
            seen[piece] = seen.get(piece, 0) + 1
            if seen[piece] > 2 and self.pieces[piece].kind == "tool call":
                continue  # the function's name again, in the header of its result
            if self.places and self.places[-1].piece == piece:
                self.places[-1] = Place(piece, self.places[-1].start, at)
            else:
                self.places.append(Place(piece, at, at))
        return "".join(texts[::2])

    def _message(self, message: Row, turn: int) -> Row:
        role, content, marked = message["role"], message.get("content"), dict(message)
        own = Piece(turn, "tool result" if role == "tool" else "text", role in ANSWER_ROLES)
        may_vanish = role in SYSTEM_ROLES or bool(message.get("tool_calls"))
        if isinstance(content, str):
            marked["content"] = self._content(content, own, may_vanish)
        elif is_parts(content):
            marked["content"] = [self._part(part, own, may_vanish) for part in message["content"]]
        elif content:
            marked["content"] = self._data(content, own)
        if not own.by_model:
            return marked
        thoughts: dict[str, str] = {}  # the same reasoning may stand under several names
        for name in REASONING_FIELDS:
            if isinstance(thought := message.get(name), str):
                marked[name] = thoughts[thought] = thoughts.get(thought) or self._reasoning(thought, turn)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, turn) for call in calls]
        if results := message.get("tool_responses"):
            marked["tool_responses"] = [self._data(result, Piece(turn, "tool result", False)) for result in results]
        return marked

    def _content(self, text: str, piece: Piece, may_vanish: bool) -> str:
        if not text.strip():
            blank = piece._replace(kind="blank")
            return self._around("", blank) + text if self.with_blanks and not may_vanish else text
        if piece.by_model and "</think>" in text and (inline := _INLINE_REASONING.fullmatch(text)):
            opening, thought, closing, answer = inline.groups()
            return opening + self._reasoning(thought, piece.turn) + closing + self._content(answer, piece, may_vanish)
        return self._around(text, piece)

    def _part(self, part: Row, piece: Piece, may_vanish: bool) -> Row:
        if part["type"] == "text":
            return part | {"text": self._content(part["text"], piece, may_vanish)}
        if part["type"] == "image":
            return part
        name = part["type"] if part.get(part["type"]) else "text"
        return part | {name: self._reasoning(part[name], piece.turn)}

    def _reasoning(self, text: str, turn: int) -> str:
        return self._around(text, Piece(turn, "reasoning", True)) if text.strip() else text

    def _call(self, call: Row, turn: int) -> Row:
        return with_function(
            call, name=self._around(str(function_of(call).get("name")), Piece(turn, "tool call", True))
        )

    def _data(self, value: object, piece: Piece) -> object:
        """One mark is enough to tell that a tool's record stands here."""
        if isinstance(value, list) and value:
            return [self._data(value[0], piece), *value[1:]]
        if isinstance(value, dict) and value:
            if texts := [key for key, cell in value.items() if isinstance(cell, str) and key != "type"]:
                return value | {texts[0]: self._around(value[texts[0]], piece)}
            (key, cell), *others = value.items()
            return {self._around(str(key), piece): cell, **dict(others)}
        return self._around(value, piece) if isinstance(value, str) else value

    def _around(self, text: str, piece: Piece) -> str:
        """The marks stand inside the white space that a template may trim."""
        end = len(text.rstrip())
        start = min(end, len(text) - len(text.lstrip()))
        if self.inside:
            start = end = end if piece.by_model else (start + end) // 2
        number = len(self.pieces)
        self.pieces.append(piece._replace(text=text))
        return f"{text[:start]}{mark(number)}{text[start:end]}{mark(number, 1)}{text[end:]}"
