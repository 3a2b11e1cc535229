"""Encodes a context with the continuations that are to be scored after it. None of them gets an end token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

from hf_padkit.errors import PadkitError
from hf_padkit.rows.answers import heads_and_tails, mid_text_tokens, token_row
from hf_padkit.rows.chats.markup import Markup
from hf_padkit.rows.columns.languages import LANGUAGE_COLUMNS
from hf_padkit.rows.cutting import Cut
from hf_padkit.rows.fields import ADAPTER_COLUMN, IGNORED, Row
from hf_padkit.rows.media.image_sources import with_listed_images
from hf_padkit.rows.media.images import IMAGES, Images, has_pixels
from hf_padkit.rows.ragged import Cell, as_array
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import (
    Frame,
    Tokenizer,
    frame_of,
    require_text,
    require_tokenizer,
    tokenize,
    tokenize_texts,
)

Asked = Mapping[int, tuple[Cell, Sequence[Cell]]]
"""It maps an input's number to a context and its continuations."""


@dataclass(frozen=True)
class _Split:
    context: list[int]
    continuations: list[list[int]]
    others: Row
    """The context brings these columns."""


@dataclass(frozen=True)
class ContinuationEncoder:
    reader: RowReader
    """It reads prompts."""
    limit: int | None
    """A context loses its beginning until its longest continuation fits this."""

    def rows(self, asked: Asked) -> dict[int, list[Row]]:
        """A context is a text, a chat or a row, with texts after it, or it is ids with ids after it."""
        texts, splits = dict[int, tuple[str, Row]](), dict[int, _Split]()
        for number, (context, continuations) in asked.items():
            self._check(context, continuations, number)
            if not isinstance(continuations[0], str):
                head, *tails = (as_array(part, "input_ids", number).tolist() for part in (context, *continuations))
                splits[number] = _Split(head, tails, {})
            elif text := self._plain_text(context, number):
                texts[number] = text
            else:
                splits[number] = self._of_a_prompt(context, continuations, number)
        pairs = [self._at_a_word(text, tail) for number, (text, _) in texts.items() for tail in asked[number][1]]
        encoded = self._of_texts(*map(list, zip(*pairs, strict=True))) if pairs else iter(())
        for number, (_, others) in texts.items():
            own = [next(encoded) for _ in asked[number][1]]
            splits[number] = _Split(own[0][0], [tail for _, tail in own], others)
        return {number: self._labelled(splits[number], number) for number in asked}

    @property
    def _as_targets(self) -> bool:
        return self.reader.task.feeds_a_decoder

    def _at_a_word(self, context: str, continuation: str) -> tuple[str, str]:
        """A word's token holds the space before it, so a model never goes on from a lone space as from the word's."""
        words = context if self._as_targets else context.rstrip(" ") or context
        return words, context[len(words) :] + continuation

    def _check(self, context: Cell, continuations: Sequence[Cell], number: int) -> None:
        for name, part in [("context", context), *(("continuation", one) for one in continuations)]:
            if not len(part):
                fix = "Begin it with the BOS or EOS token" if name == "context" else "Leave the input out"
                raise PadkitError(f"Input {number} has an empty {name}. {fix}, or score a whole text instead.")
            if isinstance(part, str):
                require_tokenizer(self.reader.tokenizer, f"Input {number}")
                require_text(part, name, number)
        is_a_prompt = isinstance(context, Mapping) or is_chat(context)
        if is_a_prompt and not isinstance(continuations[0], str):
            raise PadkitError(f"Input {number} has a chat or a row as its context. Give its continuation as a text.")
        if not is_a_prompt and isinstance(context, str) != isinstance(continuations[0], str):
            raise PadkitError(f"Input {number} has a text and token ids. Give both parts in one form.")

    def _plain_text(self, context: Cell, number: int) -> tuple[str, Row] | None:
        """Such a context is tokenized with each continuation, since the two may meet inside a word."""
        if isinstance(context, str):
            return context, {}
        row = self.reader.as_row(context, number)
        if not (shape := self.reader.shape_of(row)) or shape.form not in ("text", "completion", "translation"):
            return None
        is_a_pair = shape.form == "text" and len(shape.columns) > 1
        self.reader.refuse_unread(row, shape, number)
        if self.reader.languages.are_known and not LANGUAGE_COLUMNS.isdisjoint(row):
            return None
        if is_a_pair or with_listed_images(row, number, has_processor=self.reader.vision.is_on).get(IMAGES):
            return None
        self.reader.warn_of_unread_text([row])
        column = next(iter(shape.columns.values()))
        return require_text(row[column], column, number), _adapter_in(row)

    def _of_texts(self, contexts: list[str], continuations: list[str]) -> Iterator[tuple[list[int], list[int]]]:
        if not self._as_targets:
            return heads_and_tails(self.reader.tokenizer, contexts, continuations)
        sources = [row["input_ids"] for row in tokenize_texts(self.reader.tokenizer, contexts)]
        return zip(sources, self._targets(continuations), strict=True)

    def _targets(self, texts: Sequence[str], tokenizer: Tokenizer = None) -> list[list[int]]:
        tokenizer = self.reader.tokenizer if tokenizer is None else tokenizer
        closing = len(frame_of(tokenizer, target=True).closing)
        encoded = tokenize(tokenizer, text_target=list(texts))["input_ids"]
        return [ids[: len(ids) - closing] for ids in encoded]

    def _of_a_prompt(self, context: Cell, continuations: Sequence[str], number: int) -> _Split:
        given = self.reader.as_row(context, number)
        shape = self.reader.shape_of(given)
        goes_on = bool(shape and shape.form == "chat" and self.reader.chat_in(shape, given, number).ends_in_an_answer)
        [row] = (self._continuing_reader if goes_on else self.reader).read([context], [number])
        others = _adapter_in(row)
        if isinstance(images := row.get(IMAGES), Images):
            others[IMAGES] = list(images.sources)
        elif has_pixels(row):
            raise PadkitError(f"Input {number} has pixels. Give it the images themselves, under `{IMAGES}`.")
        ids = as_array(row["input_ids"], "input_ids", number)
        head = ids[as_array(row["attention_mask"], "attention_mask", number) != 0] if "attention_mask" in row else ids
        if self._as_targets:
            return _Split(
                head.tolist(), self._targets(continuations, self.reader.languages.tokenizer_for(given, number)), others
            )
        lead_in = self._markup.answer_lead_in if shape and shape.form != "text" and not goes_on else ""
        texts = (text if text[0].isspace() else lead_in + text for text in continuations)
        return _Split(head.tolist(), [list(self._tokens_of(text)) for text in texts], others)

    def _tokens_of(self, text: str) -> list[int]:
        if text not in self._tokens:
            self._tokens[text] = mid_text_tokens(self.reader.tokenizer, text)
        return self._tokens[text]

    def _labelled(self, split: _Split, number: int) -> list[Row]:
        head, tails, limit = split.context, split.continuations, self.limit
        longest = max(map(len, tails))
        if not head or not all(tails):
            raise PadkitError(f"Input {number} has a part with no token. Change it, or leave it out.")
        if limit and longest + (not self._as_targets) > limit:
            raise PadkitError(
                f"Input {number} has a continuation of {longest} tokens, too many for {limit}. Change it, or pass "
                "stride= for long ones."
            )
        if self._as_targets:
            return [token_row(head, tail) | split.others for tail in tails]
        if limit and len(head) + longest > limit:
            if IMAGES in split.others:
                raise PadkitError(f"Input {number} is longer than {limit} tokens, and a cut could split its image.")
            opening = frame_of(self.reader.tokenizer).opening
            head = list(compress(head, Cut(limit - longest, "left", Frame(opening)).kept(head)))
        return [token_row(head + tail, [IGNORED] * len(head) + tail) | split.others for tail in tails]

    @cached_property
    def _tokens(self) -> dict[str, list[int]]:
        return {}

    @cached_property
    def _continuing_reader(self) -> RowReader:
        return replace(self.reader, chats=replace(self.reader.chats, continue_final_message=True))

    @cached_property
    def _markup(self) -> Markup:
        options = {**self.reader.vision.template_options, **(self.reader.chats.template_kwargs or {})}
        return Markup(self.reader.tokenizer, options)


def _adapter_in(row: Row) -> Row:
    return {ADAPTER_COLUMN: row[ADAPTER_COLUMN]} if ADAPTER_COLUMN in row else {}
