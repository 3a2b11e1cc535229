"""Passes from a collator that is not padkit's, and so cannot be asked to regroup rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.passes.planner import Pass


@dataclass(frozen=True)
class ForeignPlanner:
    """Calls a collator that padkit does not know on the batches that the stock Trainer would give it."""

    collate: Callable[[list[object]], Batch]
    batch_size: int | None
    """None keeps each group of rows in one batch."""
    input_name: str

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        size = self.batch_size or len(rows)
        spans = (slice(first, first + size) for first in range(0, len(rows), size))
        return [self._pass(dict(self.collate(list(rows[span]))), list(numbers[span])) for span in spans]

    def _pass(self, inputs: Batch, numbers: list[int]) -> Pass:
        mask, layout = inputs.get("attention_mask"), _recognise_layout(inputs, len(numbers))
        if isinstance(mask, torch.Tensor) and mask.ndim <= 3:
            return Pass(numbers, mask.numel(), int(mask.count_nonzero()), inputs, layout)
        positions = int(np.prod(np.shape(inputs.get(self.input_name, ()))[:2]))
        return Pass(numbers, positions, positions, inputs, layout)


def _recognise_layout(inputs: Batch, rows: int) -> Layout | None:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == rows:
        real = (mask != 0).cpu().numpy()
        side: Kind = "right" if real[:, 0].all() else "left"
        layout = Layout.of(side, real.sum(1), width=real.shape[1])
        return layout if np.array_equal(layout.real, real) else None
    if mask is None and isinstance(positions, torch.Tensor) and positions.shape[:-1] == (1,):
        starts = (positions[0] == positions[0, 0]).nonzero().flatten().tolist()
        return Layout.of("flat", np.diff([*starts, positions.shape[1]])) if len(starts) == rows else None
    return None
