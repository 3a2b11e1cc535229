"""Recognises the usual shapes of raw rows, and encodes them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_padkit.errors import PadkitError
from hf_padkit.rows.answers import encode_chats, encode_completions
from hf_padkit.rows.chats.rendering import is_chat
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, TAG_COLUMNS
from hf_padkit.rows.ragged import is_single, numbers_in
from hf_padkit.rows.speech import Speech
from hf_padkit.rows.tokenizing import Row, require_text, require_tokenizer, tokenize, tokenize_texts
from hf_padkit.rows.words import encode_words

Rows = Sequence[Mapping[str, Any]]

# The first shape whose columns a row has is the one taken.
_SHAPES: list[tuple[str, tuple[str, ...]]] = [
    ("completion", ("prompt", "completion")),
    ("chat", ("messages",)),
    ("translation", ("source", "target")),
    *(("words", (words, tags)) for words in ("tokens", "words") for tags in ("labels", *TAG_COLUMNS)),
    ("text", ("text", "text_pair")),
    ("text", ("text1", "text2")),
    ("text", ("sentence1", "sentence2")),
    ("text", ("premise", "hypothesis")),
    ("text", ("question1", "question2")),
    ("text", ("question", "sentence")),
    *(("text", (name,)) for name in ("text", "sentence", "prompt", "source")),
    *(("words", (name,)) for name in ("tokens", "words")),
]


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Any
    task: str | None = None
    label_ids: Mapping[str, int] = field(default_factory=dict)
    ignored: int = -100
    pair_limit: int | None = None
    """Pairs are cut here, from their longer text, since only the tokenizer knows where one ends."""
    make_labels: bool = True
    speech: Speech = field(default_factory=Speech)

    def encoded(self, rows: Sequence[Any], numbers: Sequence[int]) -> Rows:
        """The rows with the model's inputs in place of their raw columns. Encoded rows pass as they are."""
        if _hold_flat_ids(rows):
            return rows
        results = [_as_row(row, number) for row, number in zip(rows, numbers, strict=True)]
        groups: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
        for at, row in enumerate(results):
            if "input_ids" in row:
                continue
            if self._is_speech(row):
                transcribe = self.make_labels and self.task != "sequence_classification"
                results[at] = self.speech.encoded(row, numbers[at], transcribe=transcribe)
            else:
                groups[self._required_shape(row, numbers[at])].append(at)
        for (shape, names), members in groups.items():
            require_tokenizer(self.tokenizer, f"Row {numbers[members[0]]}")
            encoded = self._encode(shape, names, [results[at] for at in members], [numbers[at] for at in members])
            for at, new in zip(members, encoded, strict=True):
                replaced = {*names, *(LABEL_NAMES if "labels" in new else ())}
                results[at] = {name: cell for name, cell in results[at].items() if name not in replaced} | new
        return results

    def is_pair(self, row: Any) -> bool:
        """Whether `row` is raw, and its two texts are encoded as a tokenizer's pair."""
        shape, names = self._shape_of(row) or ("", ())
        return len(names) == 2 and shape != "words" and self._reading(shape) == "text"

    def tag_column(self, row: Any) -> str | None:
        shape, names = self._shape_of(row) or ("", ())
        tagged = shape == "words" and len(names) == 2 and self.task in (None, "token_classification")
        return names[1] if tagged and self.make_labels else None

    def _shape_of(self, row: Any) -> tuple[str, tuple[str, ...]] | None:
        if not isinstance(row, Mapping) or "input_ids" in row:
            return None
        for shape, names in _SHAPES:
            if all(name in row for name in names) and (shape != "words" or self._has_words(row, names)):
                return ("chat" if names[0] == "prompt" and is_chat(row["prompt"]) else shape), names
        return None

    def _reading(self, shape: str) -> str:
        """The task decides whether a second text is a target, a completion or half of a pair."""
        if shape not in ("completion", "translation") or self.task is None:
            return shape
        return {"seq2seq": "translation", "causal_lm": "completion"}.get(self.task, "text")

    def _required_shape(self, row: Mapping[str, Any], number: int) -> tuple[str, tuple[str, ...]]:
        if shape := self._shape_of(row):
            return shape
        found = f"only the fields {list(row)}" if row else "no fields"
        raise PadkitError(
            f"Row {number} has no `input_ids` and no text to make them from: it has {found}. Trainer removes the "
            "columns that the model does not take, so pass remove_unused_columns=False, use PadkitTrainer, or call "
            "encode first. Raw rows need `text`, `text` and `text_pair`, `prompt` and `completion`, `messages`, "
            "`source` and `target`, or `tokens` and `tags`."
        )

    def _has_words(self, row: Mapping[str, Any], names: tuple[str, ...]) -> bool:
        """A corpus with both a text and its tagged words is read as the task needs it."""
        if "text" not in row and "sentence" not in row:
            return len(names) == 1 or names[1] != "labels" or not is_single(row["labels"])
        return self.task in (None, "token_classification") and not any(is_single(row[name]) for name in names)

    def _is_speech(self, row: Mapping[str, Any]) -> bool:
        has_audio = "audio" in row and (self.speech.extractor is not None or "text" not in row)
        return has_audio or any(name in row for name in INPUT_NAMES)

    def _encode(self, shape: str, names: tuple[str, ...], rows: Rows, numbers: Sequence[int]) -> list[Row]:
        reading = self._reading(shape)
        if reading == "words":
            tags = self.tag_column(rows[0])
            return encode_words(self.tokenizer, rows, numbers, names[0], tags, self.label_ids, self.ignored)
        ignored = self.ignored if self.make_labels and self.task in (None, "causal_lm") else None
        if reading == "chat":
            # Unless the task says otherwise, a chat with a class or a score is there to be classified.
            scored = self.task is None and any(is_single(rows[0].get(name, [])) for name in LABEL_NAMES)
            return encode_chats(self.tokenizer, rows, numbers, None if scored else ignored)
        texts = [[require_text(row[name], name, at) for row, at in zip(rows, numbers, strict=True)] for name in names]
        if reading == "translation":
            targets = tokenize(self.tokenizer, text_target=texts[1])["input_ids"]
            sources = tokenize_texts(self.tokenizer, texts[0])
            return [source | {"labels": target} for source, target in zip(sources, targets, strict=True)]
        if reading == "completion":
            return encode_completions(self.tokenizer, texts[0], texts[1], ignored)
        if len(names) == 1:
            return tokenize_texts(self.tokenizer, texts[0])
        options = {"truncation": True, "max_length": self.pair_limit} if self.pair_limit else {}
        return tokenize_texts(self.tokenizer, list(zip(texts[0], texts[1], strict=True)), **options)


def _hold_flat_ids(rows: Sequence[Any]) -> bool:
    """The usual case, told quickly."""
    try:
        ids = [dict.__getitem__(row, "input_ids") for row in rows]
        return all(type(cell[0]) is int if type(cell) is list else cell.ndim == 1 for cell in ids)
    except (TypeError, LookupError, AttributeError):
        return False


def _as_row(row: Any, number: int) -> Row:
    if isinstance(row, str):
        return {"text": row}
    if is_chat(row):
        return {"messages": row}
    if isinstance(row, Mapping):
        return _without_batch_axis(dict(row))
    if is_single(row):
        raise PadkitError(f"Row {number} is {row!r:.60}. Give each row as a dict of fields, or filter this one out.")
    return {"input_ids": row}


def _without_batch_axis(row: Row) -> Row:
    """A tokenizer or processor that returns tensors gives a single example a first axis of size 1."""
    name = next((name for name in INPUT_NAMES if name in row), None)
    if name is None or is_single(row[name]) or len(row[name]) != 1:
        return row
    inputs = numbers_in(row[name])
    if inputs is None or inputs.ndim != (3 if name == "input_features" else 2):
        return row
    arrays = {name: numbers_in(cell) for name, cell in row.items()}
    return row | {
        name: cell[0] for name, cell in arrays.items() if cell is not None and cell.ndim > 1 and len(cell) == 1
    }
