"""Rows with images, through the model's own processor: each placeholder becomes its image's tokens."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError, describe
from hf_padkit.rows.fields import IGNORED, LOSS_WEIGHTS, Row
from hf_padkit.rows.head import Head
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS, opened, with_listed_images
from hf_padkit.rows.media.images import CROSS_MASK, IMAGES, TOKEN_TYPES, Images, has_pixels, is_image_field
from hf_padkit.rows.ragged import numbers_in
from hf_padkit.rows.tokenizing import keeping_settings, text_part

# The pixels of one reading that are kept for its passes. The others are made again when it is their turn.
_BYTES_KEPT = 512 << 20
# Tokens next to a placeholder may merge with what the processor puts there.
_EDGE = 2


def reads_images(processor: object) -> bool:
    return getattr(processor, "image_processor", None) is not None and text_part(processor) is not None


@dataclass(frozen=True)
class Text:
    """What the processor is given beside the images."""

    prompt: str
    options: Row = field(default_factory=dict)


@dataclass
class Vision:
    processor: Any
    head: Head
    ignored: int = IGNORED
    _bytes_kept: int = 0

    @cached_property
    def is_on(self) -> bool:
        return reads_images(self.processor)

    @property
    def joins_images(self) -> bool:
        """Whether the model is known to have image tokens. Those of CLIP, say, are pixels like any other field."""
        return bool(self.is_on or self.head.image_tokens)

    @cached_property
    def placeholders(self) -> list[str]:
        known = (getattr(self.processor, name, None) for name in ("image_token", "boi_token")) if self.is_on else ()
        return [str(token) for token in known if token]

    @cached_property
    def token_ids(self) -> tuple[int, ...]:
        tokenizer = text_part(self.processor)
        own = (
            [getattr(tokenizer, "image_token_id", None), *map(tokenizer.convert_tokens_to_ids, self.placeholders)]
            if self.is_on
            else []
        )
        return tuple(dict.fromkeys([*self.head.image_tokens, *(token for token in own if token is not None)]))

    @cached_property
    def template_options(self) -> Row:
        """A processor has a chat template of its own, and the one of its tokenizer may not know images."""
        template = getattr(self.processor, "chat_template", None) if self.is_on else None
        template = template.get("default") if isinstance(template, dict) else template
        return {"chat_template": template} if template else {}

    @cached_property
    def takes_a_suffix(self) -> bool:
        """As PaliGemma's does, which lets the prompt attend in both directions, and the answer in one."""
        # Older versions hide that argument among their keywords.
        return self.is_on and (
            "PaliGemma" in type(self.processor).__name__ or "suffix" in inspect.signature(self.processor).parameters
        )

    def begin_reading(self) -> None:
        self._bytes_kept = 0

    def text_of_a_chat(self, rendered: str) -> Text:
        """The rule of `processor.apply_chat_template`."""
        bos = text_part(self.processor).bos_token
        return Text(rendered, {"add_special_tokens": False} if bos and rendered.startswith(bos) else {})

    def text_of(self, prompt: str, completion: str | None = None) -> Text:
        if completion is None or self.takes_a_suffix:
            return Text(prompt, {} if completion is None else {"suffix": completion})
        end = text_part(self.processor).eos_token or ""
        return Text(prompt + completion + ("" if completion.rstrip().endswith(end) else end))

    def placeholders_in(self, text: str) -> int:
        return next(filter(None, map(text.count, self.placeholders)), 0)

    def expanded(self, plain: Row, text: Text, sources: Sequence[object], number: int) -> Row:
        """`plain` is the row as the tokenizer alone reads this text, with one token for each image."""
        count = self.placeholders_in(text.prompt)
        if self.placeholders and count != len(sources) and (count or not self.takes_a_suffix):
            raise PadkitError(
                f"Row {number} has {len(sources)} images, but its text has {count} of the placeholder "
                f"{self.placeholders[0]}. Give each image one, or in a chat one part of the type `image`."
            )
        output = self._process(text, sources, number)
        ids = output["input_ids"][0].tolist()
        row: Row = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        if "labels" in plain and "suffix" in text.options:
            row["labels"] = np.where(output["token_type_ids"][0], ids, self.ignored).tolist()
        elif "labels" in plain:
            row["labels"] = self._labels_among(ids, plain, number)
        if LOSS_WEIGHTS in plain:
            weights = np.ones(len(ids))
            learnt = np.asarray(plain[LOSS_WEIGHTS])[np.not_equal(plain["labels"], self.ignored)]
            weights[np.not_equal(row["labels"], self.ignored)] = learnt
            row[LOSS_WEIGHTS] = weights.tolist()
        if sources:
            row |= {name: output[name][0].tolist() for name in TOKEN_TYPES if name in output}
            row[IMAGES] = self._images(output, text, sources, number)
        return row

    def of_encoded_rows(self, rows: Sequence[Row], numbers: Sequence[int], advice: str) -> list[Row]:
        """With an `Images` in place of their pixel fields or their images."""
        self.begin_reading()
        if not self.joins_images and (self.head.arguments or all(map(_can_be_stacked, rows))):
            for row, number in zip(rows, numbers, strict=True):
                others = {name: row[name] for name in row if name not in IMAGE_COLUMNS or not _holds_numbers(row[name])}
                with_listed_images(others, number, has_processor=False)  # which refuses what would be lost
            return list(rows)
        return [self._of_encoded(row, number, advice) for row, number in zip(rows, numbers, strict=True)]

    def _of_encoded(self, row: Row, number: int, advice: str) -> Row:
        if isinstance(row.get(IMAGES), Images):
            return row
        if row.get("pixel_values_videos") is not None:
            raise PadkitError(f"Row {number} has `pixel_values_videos`, and padkit batches no video. Take it out.")
        others = {name: cell for name, cell in row.items() if name not in IMAGE_COLUMNS and not is_image_field(name)}
        others = {name: cell for name, cell in others.items() if name not in TOKEN_TYPES or cell is not None}
        if has_pixels(row):
            try:
                return others | {IMAGES: Images.among(row, self.token_ids, self.head.arguments)}
            except PadkitError as error:
                raise PadkitError(f"Row {number}: {error}.") from None
        if sources := with_listed_images(row, number, has_processor=self.is_on).get(IMAGES):
            return self._with_pixels_again(others, sources, number)
        if self.is_on and np.isin(row["input_ids"], self.token_ids[:1]).any():
            raise PadkitError(f"Row {number} has image tokens but no `images`. {advice or 'Keep that column.'}")
        return others

    def _with_pixels_again(self, row: Row, sources: Sequence[object], number: int) -> Row:
        """`encode` stores the images, and neither their pixels nor what follows from the ids."""
        ids, text = np.asarray(row["input_ids"]), Text(" ".join(self.placeholders[-1:] * len(sources)))
        if len(self.placeholders) > 1 and self.placeholders[0] in self.template_options.get("chat_template", ""):
            text = Text(" ".join(self.placeholders[:1] * len(sources)))
        if CROSS_MASK in (output := self._process(text, sources, number)):
            text = Text(text_part(self.processor).decode(ids), {"add_special_tokens": False})
            output = self._process(text, sources, number)
        made, wanted = (int(np.isin(one, self.token_ids[:1]).sum()) for one in (output["input_ids"], ids))
        if made != wanted:
            raise PadkitError(
                f"Row {number} has {wanted} image tokens, but the processor makes {made} of its images. Encode the "
                "rows again with this processor and its present settings."
            )
        types = {
            name: np.isin(ids, output["input_ids"][output[name] != 0]) * 1 for name in TOKEN_TYPES if name in output
        }
        if self.takes_a_suffix:
            types["token_type_ids"] = (np.asarray(row.get("labels", [IGNORED] * len(ids))) != IGNORED) * 1
        return types | row | {IMAGES: self._images(output, text, sources, number)}

    def _images(self, output: Row, text: Text, sources: Sequence[object], number: int) -> Images:
        fields = _image_fields(output)
        self._bytes_kept += sum(array.nbytes for array in fields.values())
        if self._bytes_kept <= _BYTES_KEPT:
            return Images(partial(dict, fields), self.token_ids, sources)
        return Images(lambda: _image_fields(self._process(text, sources, number)), self.token_ids, sources)

    def _process(self, text: Text, sources: Sequence[object], number: int) -> Row:
        images = [opened(source, number) for source in sources]
        given = {"images": [images] if self.placeholders else images} if images else {}
        try:
            with keeping_settings(text_part(self.processor)):
                output = self.processor(text=[text.prompt], **given, **text.options, return_tensors="pt")
        except Exception as error:
            raise PadkitError(f"Row {number}: the processor fails with {describe(error)}. Mend the row.") from error
        arrays = {name: numbers_in(value) for name, value in output.items()}
        if unknown := [name for name, array in arrays.items() if array is None]:
            raise PadkitError(f"Row {number}: the processor's `{unknown[0]}` is no array, so padkit cannot batch it.")
        return arrays

    def _labels_among(self, ids: list[int], plain: Row, number: int) -> list[int]:
        """Finds each stretch between placeholders among the processor's ids. Ids are searched for as characters."""
        old, old_labels, labels = plain["input_ids"], plain["labels"], [self.ignored] * len(ids)
        marks = [at for at, token in enumerate(old) if token in self.token_ids]
        whole, stretches, cursor = "".join(map(chr, ids)), "".join(map(chr, old)), 0
        for before, after in pairwise([-1, *marks, len(old)]):
            learnt = [at for at in range(before + 1, after) if old_labels[at] != self.ignored]
            start, end = min([before + 1 + _EDGE, *learnt]), max([after - _EDGE, *(at + 1 for at in learnt)])
            if (found := whole.find(stretches[start:end], cursor)) >= 0 and start < end:
                labels[found : (cursor := found + end - start)] = old_labels[start:end]
            elif learnt:
                raise PadkitError(
                    f"Row {number}: the processor changes the tokens of an answer, so its labels cannot be placed. "
                    "Give the row `input_ids`, `labels` and the processor's other fields."
                )
        return labels


def _holds_numbers(cell: object) -> bool:
    while isinstance(cell, list | tuple) and cell:
        cell = cell[0]
    return hasattr(cell, "ndim") or isinstance(cell, int | float)


def _can_be_stacked(row: Row) -> bool:
    holds_some = any(row.get(name) is not None for name in ("pixel_values", "pixel_values_videos", *IMAGE_COLUMNS))
    return holds_some and not any(str(name).endswith("_thw") for name in row)


def _image_fields(output: Row) -> Row:
    return {
        name: output[name] for name in output if name not in ("input_ids", "attention_mask", "labels", *TOKEN_TYPES)
    }
