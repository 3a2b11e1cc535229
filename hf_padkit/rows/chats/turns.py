"""Finds what the model must write in a rendered chat: from the end of the generation prompt through the stop token."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.marks import MarkedChat, Place
from hf_padkit.rows.chats.markup import Markup
from hf_padkit.rows.chats.messages import function_of
from hf_padkit.rows.chats.templates import Conversation, Ending

Span = tuple[int, int]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Answer(NamedTuple):
    """Characters that the model must write."""

    start: int
    end: int
    turn: int


def answers_in(chat: Conversation, text: str, marked: MarkedChat | None, markup: Markup) -> list[Answer]:
    """Return the spans of the chat's learnt turns."""
    if not chat.answers:
        return _tagged_answers(chat, text, markup) or []
    try:
        if marked is None:
            raise PadkitError("the assistant's turns cannot be found with certainty in the rendered chat")
        return _RenderedChat(chat, text, marked, markup).answers(set(chat.learnt))
    except PadkitError as error:
        if (tagged := _tagged_answers(chat, text, markup)) is not None:
            return tagged
        raise PadkitError(
            f"Row {chat.number}: {error}. Put {{% generation %}} tags around the template's assistant turns, or "
            "give the row `input_ids` and `labels`."
        ) from error


@dataclass
class _RenderedChat:
    """The places of the messages are known. What is left is to share out the template's own text between them."""

    chat: Conversation
    text: str
    marked: MarkedChat
    markup: Markup
    _prompted: dict[tuple[str, str], int] = field(default_factory=dict)

    def answers(self, turns: Collection[int]) -> list[Answer]:
        """A turn has two spans where the template puts a tool's result inside it."""
        places, pieces = self.marked.places, self.marked.pieces
        owners = [pieces[place.piece].turn if pieces[place.piece].by_model else None for place in places]
        spans: list[Answer] = []
        for turn, group in groupby(range(len(places)), owners.__getitem__):
            if turn is not None and turn in turns:
                run = list(group)
                if self._may_hide_result(turn, [places[at] for at in run]):
                    raise PadkitError(
                        f"the result of the call in message {turn} is empty or no text, and cannot be found"
                    )
                start = self._start(turn, places[run[0] - 1] if run[0] else None, places[run[0]])
                bound = places[run[-1] + 1].start if run[-1] + 1 < len(places) else len(self.text)
                spans.append(Answer(start, self._end(turn, places[run[-1]], bound), turn))
        return spans

    def _may_hide_result(self, turn: int, run: list[Place]) -> bool:
        """A result that took no mark may stand between a call and a text that the template puts after it."""
        pieces, following = self.marked.pieces, self.chat.messages[turn + 1 : turn + 2]
        kinds = [pieces[place.piece].kind for place in run]
        if "tool call" not in kinds or kinds[-1] == "tool call" or not following or following[0]["role"] != "tool":
            return False
        return all(piece.turn != turn + 1 for piece in pieces)

    def _start(self, turn: int, before: Place | None, first: Place) -> int:
        earliest = before.end if before else 0
        between = self.text[earliest : first.start]
        # Turns that the same text leads up to are prompted in the same way.
        key = between, self.chat.messages[self.marked.pieces[before.piece].turn]["role"] if before else ""
        if key not in self._prompted:
            self._prompted[key] = self._prompted_length(turn, before, between)
        return earliest + self._prompted[key]

    def _prompted_length(self, turn: int, before: Place | None, between: str) -> int:
        """How much of `between` the model is given when it is asked for this turn."""
        earlier = self.marked.pieces[before.piece].turn if before else -1
        prompt = self._after(before, max(turn, earlier + 1), "open") if before else None
        header = self.markup.header
        # A turn may repeat the header for each of its blocks, and turns that print no piece may come before it.
        is_next = before is not None and earlier >= turn - 1 and not self.marked.inside
        at = (between.find if is_next else between.rfind)(header) if header else -1
        if prompt is None and at < 0:
            if before and between.strip():
                raise PadkitError(f"the beginning of message {turn} cannot be found in the rendered chat")
            return len(between)
        return max(self.markup.agreed(prompt or "", between), at + len(header) if at >= 0 else 0)

    def _end(self, turn: int, last: Place, bound: int) -> int:
        rest = self.text[last.end : bound]
        if self.marked.pieces[last.piece].kind == "tool call":
            return last.end + self._call_length(turn, last, rest)
        if stop := self.markup.stop.search(rest):
            return last.end + stop.end()
        if bound == len(self.text):
            return last.end + len(rest.rstrip())
        opener = None if self.markup.closes_turns else self.markup.marker_at(rest)
        return last.end + (opener.end() if opener else 0)

    def _call_length(self, turn: int, name: Place, rest: str) -> int:
        """The call goes on as far as it does in the chat that ends with it. A tool's result may follow at once."""
        markup, alone = self.markup, self._after(name, turn + 1, "closed")
        arguments = function_of(self.chat.messages[turn]["tool_calls"][-1]).get("arguments")
        quoted = len(markup.stop.findall(json.dumps(arguments, ensure_ascii=False, default=str)))
        call = rest if alone is None else rest[: markup.agreed(alone, rest)].rstrip()
        if stops := list(markup.stop.finditer(call))[quoted:]:
            return stops[0].end()
        if alone is None or re.search(r"\w", markup.marker.sub("", alone[len(call) :])):
            raise PadkitError(f"the end of the tool call in message {turn} cannot be found in the rendered chat")
        has_own_stop = any(found.end() == len(call) for found in markup.marker.finditer(call))
        follows = markup.marker_at(rest, len(call))
        later = (self.marked.pieces[place.piece] for place in self.marked.places if place.start > name.end)
        goes_on = alone[len(call) :].strip() or any(piece.turn == turn for piece in later)
        if follows and (goes_on or not has_own_stop or not markup.closes_turns):
            return follows.end()
        stop = markup.stop.match(rest, follows.start()) if follows else None
        return stop.end() if stop else len(call)

    def _after(self, place: Place, turns: int, ending: Ending) -> str | None:
        """What follows a piece where the chat ends after so many turns."""
        *earlier, last = self.marked.messages[:turns]
        if ending == "closed":  # the model stops before the results that its own message holds
            last = {key: cell for key, cell in last.items() if key != "tool_responses"}
        return self.marked.after(place, self.markup.attempt([*earlier, last], ending, self.chat.options))


def _tagged_answers(chat: Conversation, text: str, markup: Markup) -> list[Answer] | None:
    """The last resort: the spans in the template's generation tags, if they hold nothing of another role."""
    options = {**markup.tokenizer.special_tokens_map, **chat.options}
    template = markup.tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
    if not _GENERATION_TAG.search(template):
        return None
    from transformers.utils.chat_template_utils import render_jinja_template  # this loads torch

    messages = [{key: cell for key, cell in message.items() if cell is not None} for message in chat.messages]
    [rendered], [spans] = render_jinja_template(
        conversations=[messages], chat_template=template, return_assistant_tokens_mask=True, **options
    )
    if rendered != text:
        return None
    if chat.answers:
        if len(spans) != len(chat.answers) or any(message["role"] == "tool" for message in messages):
            return None
        pairs = zip(chat.answers, spans, strict=True)
        return [Answer(*_with_end_token(text, span, markup), turn) for turn, span in pairs if turn in chat.learnt]
    # The template has its own name for the assistant, so the turns are not known.
    is_last_alone = chat.prompt_length or chat.settings.train_on == "last"
    return [Answer(*_with_end_token(text, span, markup), -1) for span in (spans[-1:] if is_last_alone else spans)]


def _with_end_token(text: str, span: Span, markup: Markup) -> Span:
    """Many templates close their generation tag before the end token, and a model trained so never stops."""
    start, end = span
    answer = text[start:end].rstrip()
    if any(token.end() == len(answer) for token in markup.marker.finditer(answer)):
        return span
    follows = markup.marker_at(text, end)
    return start, follows.end() if follows else end
