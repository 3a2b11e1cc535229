"""Renders chats, and learns once for each template how it takes content and how it opens and ends an answer."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.marks import mark
from hf_padkit.rows.chats.messages import ANSWER_ROLES, Chat, function_of, is_parts, parsed, with_function
from hf_padkit.rows.chats.templates import Conversation, Ending
from hf_padkit.rows.fields import Row
from hf_padkit.rows.tokenizing import Tokenizer, require_text

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_ROLE_NAME = re.compile("assistant|model|bot", re.IGNORECASE)
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_QUESTION, _ANSWER, _NEXT = mark(0), mark(1), mark(2)


@dataclass
class Markup:
    """One template, with one set of its options."""

    tokenizer: Tokenizer
    options: Row
    placeholder: str = ""
    """What stands for an image, for a template that takes no parts."""
    _forms: dict[str, tuple[bool, bool]] = field(default_factory=dict)

    def fitted(self, chat: Conversation) -> tuple[Conversation, str]:
        """The chat in the form that this template needs, and its text."""
        refusals = []
        for messages in _variants(chat.messages):
            fitted = replace(chat, messages=[self._in_form(message) for message in messages])
            try:
                text = self._render(fitted.messages, chat.ending, chat.options)
            except Exception as error:  # a template is a program, and may raise anything
                refusals.append(error)
                continue
            if not self._prints_python(fitted, chat.messages, text):
                return fitted, require_text(text, "messages", chat.number)
        cause = refusals[0] if refusals else None
        raise PadkitError(
            f"Row {chat.number}: the chat template refuses `messages`: {cause}. Mend the chat."
        ) from cause

    def attempt(self, messages: Chat, ending: Ending, options: Row) -> str | None:
        """None where the template refuses."""
        try:
            return self._render(messages, ending, options)
        except Exception:
            return None

    def agreed(self, one: str, other: str) -> int:
        """The length of the common beginning, which never ends inside a tag or a word."""
        if one.startswith(other) or other.startswith(one):
            return min(len(one), len(other))
        pairs = zip(self._unit.finditer(one), self._unit.finditer(other), strict=False)
        return next((ours.start() for ours, theirs in pairs if ours[0] != theirs[0]), min(len(one), len(other)))

    def marker_at(self, text: str, at: int = 0) -> re.Match[str] | None:
        """The marker that comes next, with nothing but white space before it."""
        return self.marker.match(text, len(text) - len(text[at:].lstrip()))

    @cached_property
    def marker(self) -> re.Pattern[str]:
        """A special token, or a tag that looks like one."""
        tokens = {*map(str, self.tokenizer.added_tokens_decoder.values()), *self.tokenizer.all_special_tokens}
        others = (token for token in tokens if token.strip() and not re.fullmatch(_TAG, token))
        return re.compile("|".join([*map(re.escape, sorted(others, key=lambda token: (-len(token), token))), _TAG]))

    @cached_property
    def header(self) -> str:
        """What names the assistant before its answer. Empty where the user's turn ends in the cue, as in Mistral's."""
        closed, opened = (self._following(_QUESTION, 1, ending) or "" for ending in ("closed", "open"))
        between = self._following(_QUESTION, 3) or ""
        prompt = opened[self.agreed(closed, opened) :].lstrip()
        turn = between[self.agreed(closed, between) :].lstrip()
        shared = self.agreed(prompt, turn)
        return turn if not prompt or _ROLE_NAME.search(turn, shared) else turn[:shared]

    @cached_property
    def answer_lead_in(self) -> str:
        """This white space stands between the generation prompt and an answer, as it does after Llama 2's `[/INST]`."""
        opened, answered = self._following(_QUESTION, 1, "open") or "", self._following(_QUESTION, 2) or ""
        rest = answered.removeprefix(opened)
        return rest if answered.startswith(opened) and rest.isspace() else ""

    @cached_property
    def closes_turns(self) -> bool:
        return bool((self._following(_ANSWER, 2) or "").strip())

    @cached_property
    def stop(self) -> re.Pattern[str]:
        """What ends a plain answer, in mid-chat or as the last turn."""
        last, inner = self._following(_ANSWER, 2), self._following(_ANSWER, 3)
        if last is None:
            raise PadkitError("the template prints no answer of a plain chat")
        inner = last if inner is None else inner
        closer, eos = last[: self.agreed(last, inner)], self.tokenizer.eos_token
        markers = list(self.marker.finditer(closer))
        if len(markers) > 1 and markers[-1].end() == len(closer) and last[len(closer) :][:1].isalpha():
            closer = closer[: markers.pop().start()]  # the template opens a new turn, asked or not
        if eos and eos in closer:
            stops = [eos]
        elif closer.strip():
            stops = [markers[-1][0] if markers and closer.rstrip().endswith(markers[-1][0]) else closer.strip()]
        else:
            stops = [found[0] for text in (last, inner) if (found := self.marker_at(text))] or [closer]
        return re.compile("|".join(map(re.escape, filter(None, stops))) or "(?!)")

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens at which a plain answer is taught to end, where each is a single token."""
        added = self.tokenizer.get_added_vocab()
        with suppress(PadkitError):
            return sorted(token for text, token in added.items() if self.stop.fullmatch(text))
        return []

    @cached_property
    def _unit(self) -> re.Pattern[str]:
        return re.compile(self.marker.pattern + r"|\w+|.", re.DOTALL)

    def _render(self, messages: Chat, ending: Ending, options: Row) -> str:
        """A last answer follows its prompt as that is at inference."""
        text = self._apply(messages, ending, options)
        is_answered = ending != "open" and len(messages) > 2 and messages[-1]["role"] in ANSWER_ROLES
        if is_answered and messages[0]["role"] == "system" and self._prints_the_system_in_prompts_alone:
            without = self._apply(messages[1:-1], "open", options)
            if text.startswith(without):
                return self._apply(messages[:-1], "open", options) + text[len(without) :]
        return text

    @cached_property
    def _prints_the_system_in_prompts_alone(self) -> bool:
        """Mistral's templates put it into the question that ends a chat, and so drop it once that has an answer."""
        chat = [
            {"role": role, "content": text}
            for role, text in (("system", _NEXT), ("user", _QUESTION), ("assistant", _ANSWER))
        ]
        try:
            prompt, answered = self._apply(chat[:2], "open", self.options), self._apply(chat, "closed", self.options)
        except Exception:
            return False
        return _NEXT in prompt and _NEXT not in answered

    def _apply(self, messages: Chat, ending: Ending, options: Row) -> str:
        flags = {"add_generation_prompt": ending == "open", "continue_final_message": ending == "continued"}
        text: str = self.tokenizer.apply_chat_template(list(messages), tokenize=False, **flags, **options)
        return text

    def _following(self, content: str, turns: int, ending: Ending = "closed") -> str | None:
        """The template's own text after one content of a plain chat of so many turns."""
        chat = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT)][:turns]
        text = self._probe([self._in_form({"role": role, "content": text}) for role, text in chat], ending)
        _, found, rest = text.partition(content)
        return re.split(f"{_ANSWER}|{_NEXT}", rest)[0] if found else None

    def _probe(self, chat: Chat, ending: Ending = "closed") -> str:
        """Some templates insist on a system message, or on calling the assistant `model`."""
        renamed = [message | {"role": "model"} if message["role"] == "assistant" else message for message in chat]
        tries = (chat, [{"role": "system", "content": "Help."}, *chat], renamed)
        return next(filter(None, (self.attempt(messages, ending, self.options) for messages in tries)), "")

    def _reads(self, role: str) -> tuple[bool, bool]:
        """Whether the template prints this role's content when it is a text, and when it is a list of parts."""
        if role not in self._forms:
            parts = [{"type": "text", "text": text} for text in (_QUESTION, _NEXT)]
            as_text, as_parts = (self._probe(self._chat_with(role, content)) for content in (_QUESTION, parts))
            is_dumped = re.search(rf"""text\\?['"]: ?\\?['"]{_QUESTION}""", as_parts)
            is_whole = _NEXT in as_parts or _QUESTION not in as_text
            self._forms[role] = _QUESTION in as_text, _QUESTION in as_parts and is_whole and not is_dumped
        return self._forms[role]

    def _chat_with(self, role: str, content: object) -> Chat:
        message: Row = {"role": role, "content": content}
        if role == "user":
            return [message]
        question = self._in_form({"role": "user", "content": "Hello"})
        if role in ANSWER_ROLES:
            return [question, message]
        if role in ("system", "developer"):
            return [message, question]
        call = {"type": "function", "id": "a" * 9, "function": {"name": "look", "arguments": {"at": "it"}}}
        asks = self._in_form({"role": "assistant", "content": "", "tool_calls": [call]})
        return [question, asks, message | {"name": "look", "tool_call_id": call["id"]}]

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The key under which the template looks for a thought."""
        question, answer = self._chat_with("assistant", "Yes")
        chats = ((name, [question, self._with_its_content(answer) | {name: _ANSWER}]) for name in _THOUGHTS)
        return next((name for name, chat in chats if _ANSWER in self._probe(chat)), None)

    def _in_form(self, message: Row) -> Row:
        message = self._with_its_content(message)
        given = [name for name in _THOUGHTS if message.get(name)]
        if given and (wanted := self._reasoning_field) and wanted not in given:
            return {name: cell for name, cell in message.items() if name != given[0]} | {wanted: message[given[0]]}
        return message

    def _with_its_content(self, message: Row) -> Row:
        content = message.get("content")
        if isinstance(content, str) and self._reads(message["role"]) == (False, True):
            return message | {"content": [{"type": "text", "text": content}]}
        if (is_parts(content) or content == []) and not self._reads(message["role"])[1]:
            as_text = {"type": "text", "text": self.placeholder}
            parts = [as_text if part["type"] == "image" else part for part in message["content"]]
            thought = "".join(part.get(part["type"]) or part["text"] for part in parts if part["type"] != "text")
            text = "".join(part["text"] for part in parts if part["type"] == "text")
            return message | {"content": text} | ({"reasoning_content": thought} if thought else {})
        return message

    def _prints_python(self, fitted: Conversation, given: Chat, text: str) -> bool:
        """Whether the template wrote `None` for no content, or a dict's repr for arguments that came as JSON."""
        written = (function_of(call).get("arguments") for turn in given for call in turn.get("tool_calls", ()))
        sent = (function_of(call).get("arguments") for turn in fitted.messages for call in turn.get("tool_calls", ()))
        for before, after in zip(written, sent, strict=True):
            if isinstance(before, str) and isinstance(after, dict) and after and repr(after) in text:
                return repr(after) not in repr(given)
        if "None" not in text or all(message.get("content", "") is not None for message in fitted.messages):
            return False
        filled = self.attempt([*map(self._in_form, _filled(fitted.messages))], fitted.ending, fitted.options)
        return filled is not None and filled.count("None") < text.count("None")


def _variants(chat: Chat) -> Iterator[Chat]:
    """What templates want, the usual form first: arguments as a dict or as JSON, no content or an empty one."""
    for as_text in (False, True) if any(message.get("tool_calls") for message in chat) else (False,):
        messages = [
            message | {"tool_calls": [_with_arguments(call, as_text) for call in message["tool_calls"]]}
            if message.get("tool_calls")
            else message
            for message in chat
        ]
        yield messages
        if any(message.get("content") is None for message in chat):
            yield _filled(messages)


def _filled(chat: Chat) -> Chat:
    return [message | {"content": ""} if message.get("content") is None else message for message in chat]


def _with_arguments(call: Row, as_text: bool) -> Row:
    given = function_of(call).get("arguments") or {}
    if as_text:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
        return with_function(call, arguments=text)
    return with_function(call, arguments=found if isinstance(found := parsed(given), dict) else given)
