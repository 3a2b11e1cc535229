"""One row's images as a model takes them, and how those of several rows join into a batch."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import numpy.typing as npt

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row, is_bookkeeping
from hf_padkit.rows.ragged import Array, numbers_in

IMAGES = "images"
"""The column of a row's images. Once the row has been read, it holds an `Images`."""
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
CROSS_MASK = "cross_attention_mask"
"""It says which images each token sees. Such a model lets a row see the padding of its images too."""

_IMAGE_FIELD = re.compile(rf"(pixel|image|aspect_ratio)_.*|spatial_shapes|batch_num_images|{CROSS_MASK}")
# How many axes these have in a batch. With one less, the row's batch axis was taken off.
_AXES = {"image_sizes": 2, "aspect_ratio_ids": 2, "spatial_shapes": 2, "pixel_mask": 3}
# Marks around an image, and line breaks and labels between its tiles, have other ids than the image itself.
_MARKS_BEFORE, _MARKS_AFTER = 2, 2


@dataclass(frozen=True, eq=False)
class Images:
    load: Callable[[], Row]
    """Gives the fields of a batch of this row alone. Pixels are large, so they may be made anew for each pass."""
    token_ids: tuple[int, ...]
    """Those that stand for an image in the row."""
    sources: Sequence[object] = ()

    @classmethod
    def among(cls, row: Row, token_ids: tuple[int, ...], taken: Collection[str]) -> Self:
        """From an encoded row. `taken` are the arguments of the model, where it is known."""
        names = (
            name for name in row if is_image_field(name) and (name in taken or not (taken or is_bookkeeping(name)))
        )
        arrays = {name: numbers_in(row[name]) for name in names if row[name] is not None}
        if arrays.get("pixel_values", 0) is None:
            raise PadkitError("`pixel_values` is no array of numbers. Give it what the processor returns")
        fields = {
            name: np.float32(one) if one.dtype == float else one
            for name, one in arrays.items()
            if one is not None and one.ndim
        }
        return cls(partial(dict, _as_a_batch(fields, taken)), token_ids)

    def keeping(self, kept: npt.NDArray[np.bool_]) -> Self:
        return replace(self, load=partial(_with_tokens, self.load, kept))

    def spared(self, ids: Sequence[int] | Array) -> npt.NDArray[np.bool_]:
        """The tokens that a cut must leave. All of them, where it is not known which are the images'."""
        if not (own := np.isin(ids, self.token_ids)).any():
            return ~own
        return np.convolve(own, np.ones(_MARKS_BEFORE + 1 + _MARKS_AFTER))[_MARKS_BEFORE:-_MARKS_AFTER] > 0


def is_image_field(name: object) -> bool:
    return isinstance(name, str) and _IMAGE_FIELD.fullmatch(name) is not None


def has_pixels(batch: Mapping[str, object]) -> bool:
    return any(batch.get(name) is not None for name in ("pixel_values", "image_patches"))


def joined_images(of_rows: Sequence[Images | None], place: Callable[[Array], Array]) -> Row:
    """As processors join them: end to end on the first axis, with zeros where another axis falls short.

    `place` lays out values that run along the tokens.
    """
    rows = [images.load() for images in of_rows if images]
    if any(CROSS_MASK in fields for fields in rows):
        if len(of_rows) > 1:
            raise PadkitError(
                "A model with cross-attention lets each row see the padding of its images. Use one row in a batch, as "
                "PadkitTrainer, predict and generate do for this model."
            )
        return rows[0] | {CROSS_MASK: place(rows[0][CROSS_MASK][0])}
    batch = {}
    for name in dict.fromkeys(name for fields in rows for name in fields):
        arrays = [fields.get(name, np.array(None)) for fields in rows]
        if len({array.ndim for array in arrays}) > 1:
            raise PadkitError(
                f"`{name}` is missing in some rows with images, or has other axes. Encode all rows alike."
            )
        shapes = np.array([np.shape(array) for array in arrays])
        batch[name] = np.zeros((shapes[:, 0].sum(), *shapes[:, 1:].max(0)), np.result_type(*arrays))
        for array, shape, end in zip(arrays, shapes, shapes[:, 0].cumsum(), strict=True):
            batch[name][slice(end - shape[0], end), *map(slice, shape[1:])] = array
    return batch


def with_token_types(rows: Sequence[Row]) -> list[Row]:
    """Gives a row of plain text the token types that leave it as it is alone."""
    fills = {}
    for row in (row for row in rows if isinstance(row.get(IMAGES), Images)):
        own = np.isin(row["input_ids"], row[IMAGES].token_ids)
        for name in (name for name in TOKEN_TYPES if row.get(name) is not None):
            # Most models mark the image with 1. PaliGemma marks with 0 all that attends in both directions.
            fills[name] = int(own.any() and len(row[name]) == len(own) and not np.asarray(row[name])[own].any())
    return [
        row | {name: [fill] * len(row["input_ids"]) for name, fill in fills.items() if row.get(name) is None}
        for row in rows
    ]


def _as_a_batch(fields: Row, taken: Collection[str]) -> Row:
    if grids := [name for name in fields if name.endswith("_thw")]:
        flat = {name: fields[name].reshape(-1, fields[name].shape[-1]) for name in (*grids, "pixel_values")}
        return fields | flat
    told = [fields[name].ndim < axes for name, axes in _AXES.items() if name in fields]
    pixels = fields.get("pixel_values", np.zeros(0))
    if told:
        lacks_an_axis = told[0]
    elif "pixel_attention_mask" in (*fields, *taken):
        lacks_an_axis = pixels.ndim == 4
    else:
        lacks_an_axis = pixels.ndim == 3 and "image_position_ids" not in fields
    return {name: array[None] for name, array in fields.items()} if lacks_an_axis else fields


def _with_tokens(load: Callable[[], Row], kept: npt.NDArray[np.bool_]) -> Row:
    return {name: array[:, kept] if name == CROSS_MASK else array for name, array in load().items()}
