"""Finds the documents in a caller's packed rows, and makes of them a batch with a row for each."""

from dataclasses import dataclass

import numpy as np
import torch

from hf_padkit.batches.packing import EDGE_COLUMNS, PACKING_COLUMNS, restarts_in
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.unpadding.calls import Mask, sequences_in, uses_a_cache
from hf_padkit.unpadding.relayout import Origin


@dataclass(frozen=True)
class Documents:
    real: Mask
    starts: Mask
    """It is True at the first token of each document but a row's first."""

    @classmethod
    def in_call(cls, call: Batch) -> "Documents | None":
        """Gives None unless some row holds several."""
        marks = {name: call[name] for name in PACKING_COLUMNS if isinstance(call.get(name), torch.Tensor)}
        if not marks or (sequences := sequences_in(call)) is None or uses_a_cache(call):
            return None
        shape, mask = sequences.shape[:2], call.get("attention_mask")
        if sequences.ndim != 2 + (call.get("input_ids") is None) or getattr(mask, "shape", shape) != shape:
            return None
        real = np.ones(shape, np.bool_) if mask is None else mask.cpu().numpy() != 0
        starts = np.zeros(shape, np.bool_)
        for name, values in marks.items():
            if name == "position_ids" and values.shape in (shape, (1, shape[1])):
                starts |= restarts_in(np.broadcast_to(values.cpu().numpy(), shape), real)
            elif name == "seq_idx" and values.shape == shape:
                starts[:, 1:] |= np.diff(values.cpu().numpy()) != 0
            elif name in EDGE_COLUMNS and values.ndim == 1 and real.all() and values[-1] == real.size:
                starts.ravel()[(edges := values.cpu().numpy())[edges < real.size]] = True
        starts &= real & (real.cumsum(1) > 1)
        return cls(real, starts) if starts.any() else None

    def as_rows(self, call: Batch) -> tuple[Batch, Origin]:
        """Gives the call with a row for each document, padded on the right, and the way back to the caller's rows."""
        firsts = np.flatnonzero((self.starts | (self.real.cumsum(1) == 1))[self.real])
        layout = Layout.of("right", np.diff(firsts, append=self.real.sum()))
        origin = Origin(layout.place(np.flatnonzero(self.real), 0), self.real.shape)
        sequences, positions = sequences_in(call), call.get("position_ids")
        assert sequences is not None
        index = torch.as_tensor(origin.slots, device=sequences.device)
        rows = {name: value for name, value in call.items() if name not in PACKING_COLUMNS}
        if positions is not None and positions.ndim == 2 and restarts_in(*self._beside(positions)).any():
            rows["position_ids"] = positions.expand(self.real.shape)
        for name, value in rows.items():
            if getattr(value, "shape", ())[:2] == self.real.shape:
                rows[name] = value.flatten(0, 1)[index.to(value.device)]
        return rows | {"attention_mask": torch.as_tensor(layout.real, device=sequences.device).long()}, origin

    def _beside(self, positions: torch.Tensor) -> tuple[Mask, Mask]:
        return np.broadcast_to(positions.cpu().numpy(), self.real.shape), self.real
