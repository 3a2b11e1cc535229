"""The windows in which `predict` runs an input that is too long, and the way back to one result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from hf_padkit.errors import PadkitError
from hf_padkit.layout.pooling import Pooling
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.images import IMAGES, has_pixels
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tokenizing import Frame, frame_of, tokens_around_second
from hf_padkit.rows.windows.spans import require_room, windows_over


@dataclass(frozen=True)
class Windowing:
    reader: RowReader
    size: int
    overlap: int
    causal: bool
    """A causal model gives a token its result in the first window that holds it, where it has the most context."""

    def windows_of(self, example: Example, row: object) -> list[Example]:
        """Each window's `kept` says which of its tokens get their results from it."""
        ids = example["input_ids"]
        length = max(map(len, ids)) if example.schema.choices else len(ids)
        if length <= self.size:
            return [example]
        if held := _unsplittable(example):
            raise PadkitError(
                f"Input {example.number} has {length} tokens, more than a window's {self.size}, and holds {held}, "
                "which a window could not keep whole. Shorten it, or pass truncation=True in place of overlap."
            )
        before, after = self._repeated(example, row)
        require_room(self.size, before + after, self.overlap, example.number, "max_input_length")
        spans = windows_over(length - before - after, self.size - before - after, self.overlap)
        turns = [one.end if self.causal else (one.end + later.start + 1) // 2 for one, later in pairwise(spans)]
        windows = []
        for span, first, last in zip(spans, [-before, *turns], [*turns, length - before], strict=True):
            window = example.part(np.r_[:before, before + span.start : before + span.end, length - after : length])
            window.kept = range(before + first - span.start, before + last - span.start)
            windows.append(window)
        return windows

    def _repeated(self, example: Example, row: object) -> tuple[int, int]:
        """Counts the tokens at the start and at the end that every window holds."""
        raw = self.reader.as_row(row, example.number)
        shape = self.reader.shape_of(raw)
        if shape and len(shape.columns) > 1 and self.reader.form_of(shape) in ("text", "extraction"):
            return tokens_around_second(self.reader.tokenizer, next(iter(shape.parts_of(raw).values())))
        ids, opening, closing = tuple(example["input_ids"].tolist()), self._frame.opening, self._frame.closing
        before = len(opening) if ids[: len(opening)] == opening else 0
        after = len(closing) if ids[len(ids) - len(closing) :] == closing else 0
        second = np.flatnonzero(example.get("token_type_ids", np.zeros(0)) == 1)
        return max(before, int(second[0]) if len(second) else 0), after

    @cached_property
    def _frame(self) -> Frame:
        return frame_of(self.reader.tokenizer)


def _unsplittable(example: Example) -> str | None:
    kinds = {
        "an image": IMAGES in example or has_pixels(example),
        "choices": example.schema.choices,
        "positions of its own": "position_ids" in example,
        "a decoder's tokens": example.schema.targets,
    }
    return next((kind for kind, held in kinds.items() if held), None)


def pooled_over_windows(parts: Sequence[torch.Tensor], windows: Sequence[Example], pooling: Pooling) -> torch.Tensor:
    """Each part pools the tokens that its window keeps. Those of a classifier keep none, and count alike."""
    if pooling == "max":
        return torch.stack(list(parts)).amax(0)
    counts = torch.tensor([len(window.kept or ()) or 1 for window in windows], dtype=torch.float64)
    mean: torch.Tensor = torch.tensordot(counts / counts.sum(), torch.stack(list(parts)).double(), dims=1)
    return mean.to(parts[0].dtype)
