"""Splits an encoded row into windows. The row is tokenized and labelled once, whole, so each label has one place."""

from dataclasses import dataclass
from functools import cached_property

from hf_padkit.errors import PadkitError
from hf_padkit.rows.answers import no_answer
from hf_padkit.rows.fields import SPAN_FIELDS, Row
from hf_padkit.rows.media.image_sources import with_listed_images
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.rows.ragged import Cell
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tables import aligned_columns
from hf_padkit.rows.tokenizing import Frame, frame_of, tokens_around_second
from hf_padkit.rows.windows.spans import Window, require_room, windows_over

ROW_INDEX = "row_index"

_REFUSED = {
    "completion": "a prompt and its completion",
    "translation": "a source and its target",
    "chat": "a chat",
    "instruction": "an instruction or a question whose answer is generated",
    "preference": "a preference",
}


@dataclass(frozen=True)
class Splitter:
    reader: RowReader
    size: int
    overlap: int

    def require_splittable(self, raw: Row, number: int) -> None:
        """Goes by the shape alone, so that a stream does not fail only at its first long row."""
        if ROW_INDEX in raw:
            raise PadkitError(f"Row {number} has a `{ROW_INDEX}`, which overlap= would overwrite. Rename the column.")
        if held := self._unsplittable(raw, number):
            raise PadkitError(
                f"Row {number} holds {held}, and overlap= makes windows only of a plain text, of tagged words, or of "
                "the context of an extractive question. Encode such rows without overlap."
            )

    def split(self, raw: Row, whole: Row, number: int) -> tuple[list[Row], bool]:
        """Gives the windows, and whether the row has an answer that none of them holds whole."""
        whole, length = whole | {ROW_INDEX: number}, len(whole["input_ids"])
        if length <= self.size:
            return [whole], False
        body = self._body(raw, length, number)
        labels_tokens = self.reader.task.labels_each_token or not self.reader.task.known
        aligned = aligned_columns(whole, but=() if labels_tokens else ("labels",))
        span = [whole[name] - body.start for name in SPAN_FIELDS if name in whole]
        rows, holds_answer = [], False
        for window in windows_over(len(body), self.size - length + len(body), self.overlap):
            row = whole | {name: _part_of(values, body, window) for name, values in aligned.items()}
            if "labels" in aligned:
                row["labels"] = self._labels(aligned["labels"], body, window)
            if span and window.start <= min(span) and max(span) < window.end:
                row |= {name: whole[name] - window.start for name in SPAN_FIELDS}
                holds_answer = True
            elif span:
                row |= dict(zip(SPAN_FIELDS, no_answer(self.reader.tokenizer, row["input_ids"]), strict=True))
            rows.append(row)
        return rows, bool(span) and 0 <= span[0] < len(body) and not holds_answer

    def _unsplittable(self, raw: Row, number: int) -> str | None:
        shape = self.reader.shape_of(raw)
        if shape is None:  # the reader has the better words for a row of no known shape
            is_speech = not raw.keys().isdisjoint(("audio", "input_values", "input_features"))
            return "token ids" if "input_ids" in raw else "speech" if is_speech else None
        if self.reader.vision.is_on and with_listed_images(raw, number, has_processor=True).get(IMAGES):
            return "an image"
        form = self.reader.form_of(shape)
        return "a pair of texts" if form == "text" and len(shape.columns) > 1 else _REFUSED.get(form)

    def _body(self, raw: Row, length: int, number: int) -> range:
        """Gives the tokens that the windows share out. Every window repeats those before and after them."""
        shape = self.reader.shape_of(raw)
        if shape and shape.form == "extraction":
            before, after = tokens_around_second(self.reader.tokenizer, raw[shape.columns["question"]])
        else:
            before, after = len(self._frame.opening), len(self._frame.closing)
        require_room(self.size, before + after, self.overlap, number, "max_length")
        return range(before, length - after)

    def _labels(self, labels: list[int], body: range, window: Window) -> list[int]:
        """Only the last window learns the closing tokens: an EOS at a cut would teach a model to stop mid-sentence."""
        own, ignored = _part_of(labels, body, window), self.reader.ignored
        if window.start:
            # No position predicts the first token of a causal row.
            seen = max(body.start + window.new - window.start, self.reader.task.is_causal)
            own[:seen] = [ignored] * seen
        if window.end < len(body):
            closing = len(labels) - body.stop
            own[len(own) - closing :] = [ignored] * closing
        return own

    @cached_property
    def _frame(self) -> Frame:
        return frame_of(self.reader.tokenizer)


def _part_of(values: list[Cell], body: range, window: Window) -> list[Cell]:
    return values[: body.start] + values[body.start + window.start : body.start + window.end] + values[body.stop :]
