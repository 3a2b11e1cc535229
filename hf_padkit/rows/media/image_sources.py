"""Finds the images of a raw row, in its columns and in its messages, and opens them."""

import base64
import io
import re
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError, describe
from hf_padkit.rows.fields import Row
from hf_padkit.rows.media.images import IMAGES, Images
from hf_padkit.rows.ragged import Cell
from hf_padkit.rows.shapes import is_chat

IMAGE_COLUMNS = (IMAGES, "image")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_NOT_HANDLED = ("video", "videos", "audio", "audios", "pixel_values_videos")


def with_listed_images(row: Row, number: int, *, has_processor: bool) -> Row:
    """The row with all its images in one list under `images`, and an empty part where each stood in a message."""
    if isinstance(row.get(IMAGES), Images):
        return row
    chats, in_parts = (
        {name: cell for name, cell in row.items() if is_chat(cell) and name not in IMAGE_COLUMNS},
        list[object](),
    )
    for name in _NOT_HANDLED if has_processor or any("role" in chat[0] for chat in chats.values()) else ():
        if _listed(row.get(name)):
            raise PadkitError(f"Row {number} has `{name}`, and padkit batches only images beside text. Take it out.")
    stripped = {name: [_without_images(message, in_parts) for message in chat] for name, chat in chats.items()}
    # Beside plain text, a column called `image` is often just an address.
    is_meant = has_processor or in_parts or chats or not isinstance(row.get("image"), str)
    in_columns = _listed(row.get(IMAGES)) or (_listed(row.get("image")) if is_meant else [])
    if not (in_columns or in_parts):
        return row
    if not has_processor:
        raise PadkitError(
            f"Row {number} holds an image, which a tokenizer would lose. Pass the model's processor in place of the "
            "tokenizer, or take the image out."
        )
    if (empty := sum(part is None for part in in_parts)) != len(in_columns) and in_parts:
        raise PadkitError(
            f"Row {number} has {empty} image parts without an image of their own, but {len(in_columns)} in `images`. "
            "Give each image one part."
        )
    rest = iter(in_columns)
    sources = [next(rest) if part is None else part for part in in_parts] or in_columns
    others = {name: cell for name, cell in row.items() if name not in IMAGE_COLUMNS}
    return type(row)(others | (stripped if in_parts else {}) | {IMAGES: sources})


def opened(source: Any, number: int) -> object:
    """As an upright RGB image, which is what `processor.apply_chat_template` makes of it."""
    if hasattr(source, "ndim"):
        return source
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise PadkitError(f"Row {number} holds an image, which needs Pillow. Run `pip install pillow`.") from error
    try:
        if isinstance(source, Image.Image):
            return ImageOps.exif_transpose(source).convert("RGB")
        record = stored(source)
        with Image.open(io.BytesIO(record["bytes"]) if record["bytes"] else record["path"]) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        cause = error if isinstance(error, PadkitError) else describe(error)
        raise PadkitError(
            f"Row {number}: the image {source!r:.80} cannot be read ({cause}). Give a PIL image, the path of a file or "
            "its bytes."
        ) from error


def stored(source: Any) -> Row:
    """In the form of the `Image` feature of datasets, without loss."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str | PathLike):
        source = fspath(source).removeprefix("file://")
        if source.startswith("data:"):
            return {"bytes": base64.b64decode(source.partition(",")[2]), "path": None}
        if re.match(r"\w+://", source):
            raise PadkitError("padkit fetches no URL, so download it first")
        return {"bytes": None, "path": str(Path(source).expanduser().absolute())}
    if not isinstance(source, bytes):
        from PIL import Image

        image = source if isinstance(source, Image.Image) else Image.fromarray(np.asarray(source))
        opened(image, 0).save(file := io.BytesIO(), "PNG", compress_level=1)  # type: ignore[attr-defined]
        source = file.getvalue()
    return {"bytes": source, "path": None}


def _listed(cell: Cell) -> list[object]:
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype == object):
        return list(cell)
    return [] if cell is None or isinstance(cell, int | float) or (isinstance(cell, str) and not cell) else [cell]


def _without_images(message: Cell, found: list[object]) -> object:
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple | np.ndarray):
        return message
    parts = []
    for part in message["content"]:
        if isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS:
            cells = (part.get(name) for name in ("image", "image_url", "url", "path", "base64"))
            source = next((cell for cell in cells if cell is not None), None)
            source = f"data:,{source}" if source is not None and source is part.get("base64") else source
            found.append(source["url"] if isinstance(source, Mapping) and "url" in source else source)
            part = {"type": "image"}
        parts.append(part)
    return {**message, "content": parts}
