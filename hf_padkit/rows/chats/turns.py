"""Finds the assistant's turns in a rendered chat, whatever the template."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.templates import Chat
from hf_padkit.rows.tokenizing import Tokenizer

Span = tuple[int, int]

# Digits, which no template escapes, trims or changes the case of.
_MARK = "58209749445923078164"
# What a template may put between its generation prompt and the content, such as an empty block of reasoning.
_LONGEST_PREAMBLE = 64


def answer_turns(chat: Chat, first: int = 0) -> list[int]:
    return [turn for turn in range(first, len(chat)) if chat[turn]["role"] in ("assistant", "model")]


def special_token_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    tokens = {*map(str, tokenizer.added_tokens_decoder.values()), *tokenizer.all_special_tokens}
    longest_first = sorted((token for token in tokens if token.strip()), key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the longest common beginning."""
    sizes = range(1, min(len(one), len(other)) + 1)
    return bisect_left(sizes, True, key=lambda size: one[:size] != other[:size])


@dataclass
class RenderedChat:
    """Renders the chat again with a mark in place of an answer: what differs is the answer.

    Searching for the content would fail where the user quotes it or the template rewrites it, and rendering turn by
    turn fails where a template treats the last turn in its own way.
    """

    chat: Chat
    text: str
    render: Callable[..., str]
    special: re.Pattern[str]
    eos: str | None

    def answers(self, turns: Sequence[int]) -> list[Span]:
        """The characters that the model is to write in each of these turns, up to and with its end token."""
        if not turns:
            return []
        closer = self._marked(self.chat[: turns[0] + 1], turns[:1])[-1]
        contents = self._verbatim_contents(turns) or [self._content(turn) for turn in turns]
        spans: list[Span] = []
        for start, end in filter(None, contents):
            spans.append((self._start(start, spans[-1][1] if spans else 0), self._end(start, end, closer)))
        return spans

    def _marked(self, chat: Chat, turns: Sequence[int]) -> list[str]:
        """The text around the contents of `turns`. Just one empty piece where the template refuses the changed chat."""
        marked = list(chat)
        for turn in turns:
            in_parts = isinstance(chat[turn].get("content"), list)
            marked[turn] = {
                "role": chat[turn]["role"],
                "content": [{"type": "text", "text": _MARK}] if in_parts else _MARK,
            }
        try:
            return self.render(marked).split(_MARK)
        except PadkitError:
            return [""]

    def _verbatim_contents(self, turns: Sequence[int]) -> Sequence[Span | None]:
        """All turns from one rendering, where the template copies or trims each content."""
        pieces, contents = self._marked(self.chat, turns), [self.chat[turn].get("content") for turn in turns]
        texts = [content for content in contents if isinstance(content, str)]
        if not len(pieces) - 1 == len(texts) == len(turns):
            return []
        for written in (texts, [text.strip() for text in texts]):
            rebuilt, spans = pieces[0], []
            for content, piece in zip(written, pieces[1:], strict=True):
                spans.append((len(rebuilt), len(rebuilt) + len(content)))
                rebuilt += content + piece
            if rebuilt == self.text:
                return spans
        return []

    def _content(self, turn: int) -> Span | None:
        """None where the template leaves the turn out."""
        if turn and self.chat[turn].get("tool_calls") and (call := self._call(turn)):
            return call
        pieces = self._marked(self.chat, [turn])
        if pieces == [""]:
            raise PadkitError(f"message {turn} cannot be located in the rendered chat")
        if len(pieces) == 1:
            return None
        start = shared_length(pieces[0], self.text)
        return start, max(start, len(self.text) - shared_length(pieces[-1][::-1], self.text[::-1]))

    def _call(self, turn: int) -> Span | None:
        """A mark in place of a tool call may take the tool's result with it, so the chat is cut short instead."""
        before, through = self.render(self.chat[:turn], open_answer=True), self.render(self.chat[: turn + 1])
        start, end = shared_length(before, self.text), shared_length(through, self.text)
        # The cut chat may close in another way, but must agree with the whole one as far as its last tokens.
        differs_inside = self.special.sub("", through[self._token_start(through, end) :]).strip()
        if differs_inside or start >= end:
            return None
        return self._token_start(self.text, start), len(self.text[:end].rstrip())

    def _token_start(self, text: str, at: int) -> int:
        return next((token.start() for token in self.special.finditer(text) if token.start() < at < token.end()), at)

    def _start(self, content: int, earliest: int) -> int:
        """The model takes over where the generation prompt ends, which may be before the content."""
        earliest = max(earliest, content - len(self._header) - _LONGEST_PREAMBLE)
        at = self.text.rfind(self._header, earliest, content) if self._header.strip() else -1
        return content if at < 0 else at + len(self._header)

    def _end(self, start: int, end: int, closer: str) -> int:
        """`closer` is what the template writes after an answer that ends the chat."""
        rest = self.text[end:]
        gap = len(rest) - len(rest.lstrip())
        follows, closing = self.special.match(rest, gap), self.special.search(closer)
        if closing and rest.startswith(closer[: closing.end()]):
            return end + closing.end()
        if any(token.start() < end <= token.end() for token in self.special.finditer(self.text, start)):
            return end  # the turn has an end token of its own, as a tool call may
        plain = closer[: closing.start()] if closing else closer
        # Where nothing closes a turn, as in GLM's template, the token that opens the next one is the signal to stop.
        if follows and not plain.strip() and (closing or not closer or follows[0] == self.eos):
            return end + follows.end()
        plain = plain.rstrip() or plain
        return end + len(plain) if rest.startswith(plain) else end

    @cached_property
    def _header(self) -> str:
        try:
            opened = self.render(self.chat, open_answer=True)
        except PadkitError:
            return ""
        return opened[shared_length(opened, self.text) :]
