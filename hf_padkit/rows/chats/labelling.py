"""Tokenizes chats: with labels on the assistant's turns, or as prompts."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.rows.answers import token_row
from hf_padkit.rows.branches import Branch
from hf_padkit.rows.chats.branching import Branching, Rendering
from hf_padkit.rows.chats.marks import MarkedChat
from hf_padkit.rows.chats.markup import Markup
from hf_padkit.rows.chats.messages import ANSWER_ROLES, SYSTEM_ROLES, function_of, parsed
from hf_padkit.rows.chats.omissions import Omissions
from hf_padkit.rows.chats.templates import Conversation
from hf_padkit.rows.chats.turns import Span
from hf_padkit.rows.columns.loss_marks import doubts_about, is_marked_off, require_whole_turn, weight_of
from hf_padkit.rows.cutting import Cut
from hf_padkit.rows.fields import LOSS_WEIGHTS, Row
from hf_padkit.rows.tokenizing import BatchEncoding, Frame, Tokenizer, tokenize

# Rows may bring options of their own, each set of which is learnt anew.
_MOST_MARKUPS = 64


class ChatEncoder:
    """Remembers what it has learnt of the template, and which warnings it has given."""

    def __init__(self, tokenizer: Tokenizer, placeholders: Sequence[str] | None = None) -> None:
        """With `placeholders` for images, each row also gets its text, under `rendered`."""
        self._tokenizer, self._placeholders = tokenizer, placeholders
        self._markups: dict[str, Markup] = {}
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """What it remembers must not change the key of a Dataset's cache."""
        return type(self), (self._tokenizer, self._placeholders)

    def whole(self, chats: Sequence[Conversation], ignored: int | None) -> list[tuple[Row, list[Branch]]]:
        """Return each chat's row and its other branches. Without `ignored`, there are no labels and no branches."""
        fitted, renderings = [], list[list[Rendering]]()
        for given in chats:
            markup = self._markup(given)
            chat, text = markup.fitted(given)
            fitted.append(chat)
            if ignored is None:
                self._marked(chat, text, markup, only_to_check=True)
                renderings.append([Rendering(text, list)])
            else:
                self._check_marks(given)
                renderings.append(Branching(chat, text, self._marked(chat, text, markup), markup).renderings())
        encoded, results = self._tokenize([own[0].text for own in renderings]), []
        for at, (chat, (main, *others)) in enumerate(zip(fitted, renderings, strict=True)):
            row = self._labelled(chat, encoded, at, main, 0, ignored)
            results.append((row, [] if ignored is None else self._branches(chat, encoded, at, main, others, ignored)))
        return results

    def _labelled(
        self,
        chat: Conversation,
        encoded: BatchEncoding,
        at: int,
        rendering: Rendering,
        skipped: int,
        ignored: int | None,
    ) -> Row:
        """`encoded` holds the rendering without its first `skipped` characters."""
        ids, text = encoded["input_ids"][at], rendering.text[skipped:]
        if ignored is None:
            return self._row(ids, None, text)
        labels, weights, learnt = [ignored] * len(ids), [1.0] * len(ids), rendering.learnt
        spans = self._token_spans(encoded, at, text, [(start - skipped, end - skipped) for start, end, _ in learnt])
        for (start, end), answer in zip(spans, learnt, strict=True):
            labels[start:end] = ids[start:end]
            weights[start:end] = [weight_of(chat.messages[answer.turn])] * (end - start)
        has_weights = any(weight_of(chat.messages[turn]) != 1 for turn in chat.learnt)
        return self._row(ids, labels, text) | ({LOSS_WEIGHTS: list(map(float, weights))} if has_weights else {})

    def _branches(
        self,
        chat: Conversation,
        encoded: BatchEncoding,
        at: int,
        main: Rendering,
        others: list[Rendering],
        ignored: int,
    ) -> list[Branch]:
        """Tokenizing begins anew at each added token, so a branch is tokenized from the last one that it shares."""
        if not others:
            return []
        ids, restarts, offsets = encoded["input_ids"][at], np.arange(0), np.zeros((0, 2), np.int64)
        if encoded.is_fast and self._placeholders is None:
            restarts = np.flatnonzero(np.isin(ids, self._added_ids))
            offsets = np.array(encoded.encodings[at].offsets)[restarts]
        skips = []
        for other in others:
            shared = min([_shared_length(main.text, other.text), *(answer.start for answer in other.learnt)])
            last = int(offsets[:, 1].searchsorted(shared, "right")) - 1
            skips.append((int(restarts[last]), int(offsets[last, 0])) if last >= 0 else (0, 0))
        tails = self._tokenize([other.text[characters:] for other, (_, characters) in zip(others, skips, strict=True)])
        return [
            Branch.leaving(
                ids, self._labelled(chat, tails, place, other, characters, ignored), ignored, skipped=tokens
            ).rendered_as(other.text if self._placeholders is not None else "")
            for place, (other, (tokens, characters)) in enumerate(zip(others, skips, strict=True))
        ]

    @cached_property
    def _added_ids(self) -> list[int]:
        return list(self._tokenizer.added_tokens_decoder)

    def stop_tokens(self, chat: Conversation) -> list[int]:
        return self._markup(chat).stop_tokens

    def prompts(self, chats: Sequence[Conversation], limit: int | None) -> list[Row]:
        """Each chat as far as its answer. One that is cut to `limit` keeps its generation prompt."""
        prompts = [self._markup(chat).fitted(self._prompt(chat)) for chat in chats]
        encoded, results = self._tokenize([text for _, text in prompts]), []
        for at, ((chat, text), ids) in enumerate(zip(prompts, encoded["input_ids"], strict=True)):
            too_long = limit is not None and len(ids) > limit
            marked = self._marked(chat, text, self._markup(chat), only_to_check=not too_long)
            if limit is not None and too_long:
                tails = [(start, len(text)) for start in self._cue_starts(chat, text, marked)]
                ids = self._cut(ids, [start for start, _ in self._token_spans(encoded, at, text, tails)], limit, chat)
                text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            results.append(self._row(ids, None, text))
        return results

    def _row(self, ids: list[int], labels: list[int] | None, text: str) -> Row:
        return token_row(ids, labels) | ({} if self._placeholders is None else {"rendered": text})

    def _markup(self, chat: Conversation) -> Markup:
        template = getattr(self._tokenizer, "chat_template", None)
        if not template and not chat.options.get("chat_template"):
            raise PadkitError(
                f"Row {chat.number} is a chat, but the tokenizer has no chat template. Use the tokenizer of a chat "
                "model, or set tokenizer.chat_template."
            )
        options = {name: bool(cell) if name in ("tools", "documents") else cell for name, cell in chat.options.items()}
        key = f"{template}{options}"
        if key not in self._markups:
            if len(self._markups) == _MOST_MARKUPS:
                self._markups.clear()
            self._markups[key] = Markup(self._tokenizer, chat.options, next(iter(self._placeholders or ()), ""))
        return self._markups[key]

    def _marked(
        self, chat: Conversation, text: str, markup: Markup, *, only_to_check: bool = False
    ) -> MarkedChat | None:
        """Refuse a chat of which the text lacks something."""
        if only_to_check and _is_plainly_whole(chat, text):
            return None
        marked = MarkedChat.of(chat.messages, text, partial(markup.attempt, ending=chat.ending, options=chat.options))
        Omissions(chat, text, marked, markup).refuse_any()
        for message in chat.messages:
            for call in message.get("tool_calls", ()):
                if isinstance(parsed(function_of(call)["arguments"]), str):
                    cause = "A tool call's arguments are a text that is no JSON object"
                    self._warn(cause, f"row {chat.number}", "The template gets that text. Repair it.")
        return marked

    def _check_marks(self, chat: Conversation) -> None:
        for turn in chat.learnt:
            require_whole_turn(chat.messages[turn], turn, chat.number)
            for cause, advice in doubts_about(chat.messages[turn]):
                self._warn(cause, f"row {chat.number}", advice)
        for turn, message in enumerate(() if chat.answers else chat.messages):
            if message["role"] not in ("user", "tool", *SYSTEM_ROLES) and is_marked_off(message):
                raise PadkitError(
                    f"Row {chat.number}: message {turn} is marked as not to be learnt, but a turn with the role "
                    f"`{message['role']}` cannot be told apart. Call the role `assistant`, or give the row `input_ids` "
                    "and `labels`."
                )

    def opened_if_asked(self, chat: Conversation, *, generates: bool) -> Conversation:
        """Decide whether a chat that is run without labels ends with the generation prompt."""
        asked = chat.settings.add_generation_prompt
        if asked is None:
            asked = generates and chat.messages[-1]["role"] not in ANSWER_ROLES
        return replace(chat, ending="open") if asked else chat

    def _prompt(self, chat: Conversation) -> Conversation:
        if chat.ending == "open":
            return chat
        prompt, advice = chat.as_prompt(), "Pass continue_final_message=True to have the model continue it."
        if prompt.ending == "open" and prompt.messages[-1]["role"] in ANSWER_ROLES:
            cause = "A chat ends in an assistant's message, which is closed, and a new answer is opened after it"
            self._warn(cause, f"prompt {chat.number}", advice)
        elif len(prompt.messages) < len(chat.messages) and chat.holds_answer and not chat.has_prompt_column:
            cause = "A row's chat ends in an assistant's message, which is left out of the prompt as its answer"
            self._warn(cause, f"prompt {chat.number}", advice)
        return prompt

    def _cue_starts(self, chat: Conversation, text: str, marked: MarkedChat | None) -> list[int]:
        """Where the ending that a cut spares may begin: at best before the end of the user's turn."""
        markup = self._markup(chat)
        asked = chat.messages[:-1] if chat.ending == "continued" else chat.messages
        closed = markup.attempt(asked, "closed", chat.options) or text
        ends = [place.end for place in marked.places if marked.pieces[place.piece].turn < len(asked)] if marked else []
        return [start for start in (*ends[-1:], markup.agreed(closed, text)) if start < len(text)]

    def _cut(self, ids: list[int], cue_starts: Sequence[int], limit: int, chat: Conversation) -> list[int]:
        cue = next((ids[start:] for start in cue_starts if len(ids) - start < limit), None)
        if cue is None and cue_starts:
            if chat.ending == "open" and len(ids) - cue_starts[-1] > limit:
                raise PadkitError(
                    f"Prompt {chat.number} cannot be cut to {limit} tokens, since its generation prompt alone has "
                    f"{len(ids) - cue_starts[-1]}. Raise max_input_length."
                )
            return ids[-limit:]
        opening = ids[:1] if ids[0] == self._tokenizer.bos_token_id else []
        cut = Cut(limit, self._tokenizer.truncation_side, Frame(tuple(opening), tuple(cue or ())))
        images = np.isin(ids, self._tokenizer.convert_tokens_to_ids(list(self._placeholders or ())))
        beside = np.convolve(images, np.ones(3))[1:-1] > 0  # some templates put marks around a placeholder
        return [token for token, kept in zip(ids, cut.kept_around(ids, beside), strict=True) if kept]

    def _warn(self, cause: str, first: str, advice: str) -> None:
        if cause not in self._said:
            warnings.warn(f"{cause} (first in {first}). {advice}", PadkitWarning, stacklevel=2)
            self._said.add(cause)

    def _tokenize(self, texts: list[str]) -> BatchEncoding:
        """A template writes its own special tokens, so the tokenizer adds none."""
        return tokenize(self._tokenizer, texts, add_special_tokens=False)

    def _token_spans(self, encoded: BatchEncoding, at: int, text: str, spans: Sequence[Span]) -> list[Span]:
        """The tokens that hold any character of each span."""
        if not spans:
            return []
        if encoded.is_fast:
            starts, ends = np.array(encoded.encodings[at].offsets).T
            return [(int((ends <= start).sum()), int((starts < end).sum())) for start, end in spans]
        ids = encoded["input_ids"][at]
        heads = self._tokenize([text[:edge] for span in spans for edge in span])["input_ids"]
        pairs = zip(heads[::2], heads[1::2], strict=True)
        return [(_shared_length(before, ids), len(through)) for before, through in pairs]


def _is_plainly_whole(chat: Conversation, text: str) -> bool:
    """Tell the usual case without rendering the chat again."""
    return not chat.options.keys() & {"tools", "documents"} and all(
        len(message) == 2 and message["role"] in ("user", "assistant") and str(message["content"]).strip() in text
        for message in chat.messages
    )


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the longest common beginning."""
    sizes = range(1, min(len(one), len(other)) + 1)
    return bisect_left(sizes, True, key=lambda size: one[:size] != other[:size])
