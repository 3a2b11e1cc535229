"""Finds what a template leaves out of a chat. Whatever is in a chat reaches the text, or the row is refused."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.marks import REASONING_FIELDS, MarkedChat, Piece, mark
from hf_padkit.rows.chats.markup import Markup
from hf_padkit.rows.chats.messages import USUAL_ROLES, Chat, function_of, with_function
from hf_padkit.rows.chats.templates import Conversation
from hf_padkit.rows.columns.loss_marks import MARKS_ON_A_TURN
from hf_padkit.rows.fields import Row, is_bookkeeping
from hf_padkit.rows.tables import texts_in

_MARKED_OR_READ = {"role", "content", "tool_calls", "tool_responses", *REASONING_FIELDS, *MARKS_ON_A_TURN}
_MOST_NAMED = 12


@dataclass(frozen=True)
class Omissions:
    """A part that has no mark is left out if the chat renders alike without it."""

    chat: Conversation
    text: str
    marked: MarkedChat | None
    markup: Markup

    def refuse_any(self) -> None:
        if lost := [*self._pieces(), *self._roles_and_keys(), *self._arguments(), *self._tools(), *self._documents()]:
            more = f", and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
            raise PadkitError(
                f"Row {self.chat.number}: the chat template drops {'; '.join(lost[:_MOST_NAMED])}{more}. The model "
                "would never see that. Use a template that prints it, move it into a message's `content`, or remove it."
            )

    def _pieces(self) -> Iterator[str]:
        messages, excused = self.chat.messages, dict[object, bool]()
        for number, piece in self.marked.dropped() if self.marked else ():
            message = messages[piece.turn]
            if (kind := (piece.kind, *message)) not in excused:
                excused[kind] = self._is_dropped_only_later(number, piece)
            if not excused[kind] or piece.turn == len(messages) - 1:
                yield f"the {piece.kind} of message {piece.turn}, with the role `{message['role']}`: {piece.text!r:.80}"

    def _is_dropped_only_later(self, number: int, piece: Piece) -> bool:
        """Templates leave thoughts and the use of tools out of earlier turns by design, also at inference."""
        assert self.marked is not None
        if not piece.by_model and piece.kind != "tool result":
            return False
        text = self.markup.attempt(self.marked.messages[: piece.turn + 1], "closed", self.chat.options) or ""
        return mark(number, 1) in text

    def _roles_and_keys(self) -> Iterator[str]:
        for turn, message in enumerate(self.chat.messages):
            role = message["role"]
            if role not in USUAL_ROLES and self._renders_alike(self._with_message(turn, message | {"role": mark(0)})):
                yield f"the role `{role}` of message {turn}"
            for key in sorted(message.keys() - _MARKED_OR_READ):
                # A result is matched with its call by order, so most templates need neither its id nor its name.
                is_optional = is_bookkeeping(key) or (key == "name" and role == "tool")
                if not is_optional and _holds_text(message[key]):
                    without = {name: cell for name, cell in message.items() if name != key}
                    if self._renders_alike(self._with_message(turn, without)):
                        yield f"the key `{key}` of message {turn}: {message[key]!r:.80}"

    def _arguments(self) -> Iterator[str]:
        for turn, message in enumerate(self.chat.messages):
            given = [function_of(call).get("arguments") for call in message.get("tool_calls", ())]
            if not all(map(self._is_printed, texts_in(given))):
                changed = [with_function(call, arguments={mark(0): 0}) for call in message["tool_calls"]]
                texts = (
                    self.markup.attempt([*self.chat.messages[:turn], last], "closed", self.chat.options)
                    for last in (message, message | {"tool_calls": changed})
                )
                if (text := next(texts)) is not None and text == next(texts):
                    yield f"the arguments of the call in message {turn}: {given!r:.80}"

    def _tools(self) -> Iterator[str]:
        tools = self.chat.options.get("tools") or []
        if tools and self._renders_alike(tools=None):
            names = [getattr(tool, "__name__", None) or function_of(tool) for tool in tools]
            yield f"the row's tools: {names!r:.400}"
            return
        for at, tool in enumerate(tools):
            function = function_of(tool) if isinstance(tool, dict) else {}
            for key in ("name", "description"):
                if all(map(self._is_printed, texts_in(function.get(key)))):
                    continue
                if self._renders_alike(tools=[*tools[:at], with_function(tool, **{key: mark(0)}), *tools[at + 1 :]]):
                    yield f"the {key} of tool {at}: {function[key]!r:.80}"

    def _documents(self) -> Iterator[str]:
        documents = self.chat.options.get("documents") or []
        if documents and self._renders_alike(documents=None):
            yield f"the row's documents: {documents!r:.400}"
            return
        for at, document in enumerate(documents if isinstance(documents, list) else ()):
            for key, cell in document.items() if isinstance(document, dict) else ():
                if is_bookkeeping(key) or all(map(self._is_printed, texts_in(cell))):
                    continue
                if self._renders_alike(documents=[*documents[:at], document | {key: mark(0)}, *documents[at + 1 :]]):
                    yield f"the `{key}` of document {at}: {cell!r:.80}"

    def _is_printed(self, text: str) -> bool:
        return text.strip() in self.text or json.dumps(text, ensure_ascii=False)[1:-1] in self.text

    def _with_message(self, turn: int, message: Row) -> Chat:
        return [*self.chat.messages[:turn], message, *self.chat.messages[turn + 1 :]]

    def _renders_alike(self, messages: Chat | None = None, **options: object) -> bool:
        chat = self.chat
        return self.markup.attempt(messages or chat.messages, chat.ending, chat.options | options) == self.text


def _holds_text(cell: object) -> bool:
    """A number or a flag beside a message is a score or a mark, which no template is meant to print."""
    return not isinstance(cell, Real) and any(text.strip() for text in texts_in(cell))
