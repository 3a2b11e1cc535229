"""Finds the renderings in which each learnt turn stands as it does at inference: as the last turn of its chat.

Many templates drop the thoughts of earlier turns, or end the last turn in its own way. A turn whose own rendering is
the beginning of a later one is learnt there. Any other becomes a branch.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from hf_padkit.rows.chats.marks import MarkedChat
from hf_padkit.rows.chats.markup import Markup
from hf_padkit.rows.chats.templates import Conversation
from hf_padkit.rows.chats.turns import Answer, answers_in

# Beyond so many questions, a turn is rendered after just the exchange before it, which keeps the work linear.
_MOST_QUESTIONS_RENDERED = 12


@dataclass
class Rendering:
    text: str
    find_answers: Callable[[], list[Answer]]
    turns: set[int] = field(default_factory=set)
    """The turns that are learnt here."""

    @cached_property
    def answers(self) -> list[Answer]:
        return self.find_answers()

    @property
    def learnt(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.turn in self.turns]

    def holds(self, turn: int, own_text: str) -> bool:
        """Whether the turn and all before it stand here as in its own rendering, which may lack a stop token."""
        if not (spans := [answer for answer in self.answers if answer.turn == turn]):
            return False
        ends_inside = len(own_text.rstrip()) > spans[0].start and self.text.startswith(own_text.rstrip())
        return ends_inside or own_text.startswith(self.text[: spans[-1].end])


class _DependsOnEarlierTurnsError(Exception):
    """The template renders the end of a long chat otherwise than that of a shortened one."""


@dataclass
class Branching:
    chat: Conversation
    text: str
    marked: MarkedChat | None
    markup: Markup

    def renderings(self) -> list[Rendering]:
        """Return first the one that holds the last learnt turn, and then the others in the order of their turns."""
        with suppress(_DependsOnEarlierTurnsError):
            return self._renderings(may_shorten=self.marked is not None)
        return self._renderings(may_shorten=False)

    def _renderings(self, *, may_shorten: bool) -> list[Rendering]:
        found, learnt = [whole := Rendering(self.text, lambda: self._answers)], self.chat.learnt
        if not self.chat.answers:  # the template has its own name for the assistant
            return [replace(whole, turns={answer.turn for answer in whole.answers})]
        for turn in reversed(learnt):
            own = None if turn == len(self.chat.messages) - 1 else self._ending_with(turn, may_shorten=may_shorten)
            hosts = (host for host in (whole, found[-1]) if own is None or host.holds(turn, own.text))
            if (host := next(hosts, None)) is None:
                assert own is not None
                found.append(host := self._with_its_stop(own, turn))
            host.turns.add(turn)
        by_last_turn = sorted(found, key=lambda rendering: max(rendering.turns, default=-1))
        return [by_last_turn[-1], *by_last_turn[:-1]]

    @cached_property
    def _answers(self) -> list[Answer]:
        return answers_in(self.chat, self.text, self.marked, self.markup)

    def _ending_with(self, turn: int, *, may_shorten: bool) -> Rendering | None:
        """Return None where the template refuses a chat that ends there."""
        messages = self.chat.messages[: turn + 1]
        questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
        is_long = may_shorten and len(questions) > _MOST_QUESTIONS_RENDERED
        # A template may number its calls, and a question is all that surely ends a thought's use.
        if not is_long or any(message["role"] == "tool" for message in messages[questions[-2] :]):
            return self._rendered(replace(self.chat, messages=messages))
        spliced = self._spliced(turn, questions[0], questions[-2])
        is_checked = len(questions).bit_count() == 1 or turn in self.chat.learnt[-2:]
        if spliced is None or (
            is_checked and spliced.text != self.markup.attempt(messages, "closed", self.chat.options)
        ):
            raise _DependsOnEarlierTurnsError
        return spliced

    def _rendered(self, chat: Conversation) -> Rendering | None:
        if (text := self.markup.attempt(chat.messages, "closed", chat.options)) is None:
            return None
        return Rendering(text, lambda: answers_in(chat, text, self._marks_of(chat, text), self.markup))

    def _spliced(self, turn: int, first_question: int, question: int) -> Rendering | None:
        """Join the whole chat's text up to this question with a shortened chat's text after it."""
        messages, left_out = self.chat.messages, question - first_question
        short = replace(
            self.chat, messages=[*messages[:first_question], *messages[question : turn + 1]], prompt_length=0
        )
        text = self.markup.attempt(short.messages, "closed", short.options)
        if text is None or (marked := self._marks_of(short, text)) is None:
            return None
        ours, theirs = self._ends_of_turns.get(question), marked.ends_of_turns().get(first_question)
        if ours is None or theirs is None:
            return None

        def answers() -> list[Answer]:
            found = answers_in(short, text, marked, self.markup)
            return [Answer(start + ours - theirs, end + ours - theirs, at + left_out) for start, end, at in found]

        return Rendering(self.text[:ours] + text[theirs:], answers)

    @cached_property
    def _ends_of_turns(self) -> dict[int, int]:
        return self.marked.ends_of_turns() if self.marked else {}

    def _marks_of(self, chat: Conversation, text: str) -> MarkedChat | None:
        return MarkedChat.of(chat.messages, text, partial(self.markup.attempt, ending="closed", options=chat.options))

    def _with_its_stop(self, own: Rendering, turn: int) -> Rendering:
        """Where a template closes no turn, the model stops by opening the next, which the whole chat shows."""
        in_the_whole = [self.text[start:end] for start, end, at in self._answers if at == turn]
        if self.markup.closes_turns or not in_the_whole or not own.answers or own.answers[-1].turn != turn:
            return own
        *earlier, last = own.answers
        stops = [found[0] for found in self.markup.marker.finditer(in_the_whole[-1]) if found.end() == found.endpos]
        if not stops or own.text[: last.end].endswith(stops[0]):
            return own
        text = own.text[: last.end] + stops[0]
        return Rendering(text, lambda: [*earlier, last._replace(end=len(text))])
