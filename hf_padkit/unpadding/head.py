"""Keeps a model's head and its loss from reading the padding. The backbone does the unpadding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.compat.torch_internals import tree_map
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.models.introspection import pad_id_of
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.media.images import CROSS_MASK, has_pixels, is_image_field
from hf_padkit.unpadding.calls import Mask, UnpadPlan
from hf_padkit.unpadding.relayout import Relayout

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


@dataclass(frozen=True)
class PaddedHeadCall:
    model: PreTrainedModel
    forward: Callable[..., object]
    plan: UnpadPlan
    real: Mask
    """It has a row for each sequence, also where the batch has an axis of choices."""
    row_axes: tuple[int, ...]
    keeps_columns: bool = False
    """No token may move, since an adapter has been told where they are."""

    def run(self, call: Batch) -> object:
        rules, real = self.plan.head_rules, self.real
        if rules.takes_use_cache and not rules.encoder_decoder and not rules.task.has_choices:
            call["use_cache"] = False  # or the config's default would reach the backbone as a request
        if has_pixels(call) or self.plan.needs_token_types:
            self._require_sound_images(call)
            return self._repadded(call, "right")
        after_padding = real & ~np.roll(real, 1, 1)
        after_padding[:, 0] = False
        if rules.shifts_labels and call.get("labels") is not None:
            if (after_padding & (real.cumsum(1) > 1)).any() and not self.keeps_columns:
                return self._repadded(call, "right")  # the token before a gap must predict the one after it
            call["labels"] = ignoring(call["labels"], after_padding)
        if call.get("shift_labels") is not None:
            call["shift_labels"] = ignoring(call["shift_labels"], ~real)
        if self.keeps_columns:
            return self.forward(**call)
        if rules.encoder_decoder and all(call.get(name) is None for name in _DECODER_INPUTS) and not real.all():
            return self._repadded(call, "right")  # BART then feeds its decoder the padded ids themselves
        if self.plan.head_side and not real.all():
            return self._repadded(call, self.plan.head_side)
        return self.forward(**call)

    def _require_sound_images(self, call: Batch) -> None:
        """The model itself gives images their positions and masks, and under right padding those are as alone."""
        name, right = self.plan.head_rules.name, self.plan.choice.rules.right
        if self.plan.needs_token_types and call.get("token_type_ids") is None and not self.real.all():
            raise PadkitError(f"{name} reads its padding without `token_type_ids`. Pass the processor's.")
        if call.get(CROSS_MASK) is not None and len(self.real) > 1:
            raise PadkitError(f"{name} lets each row see the padding of its images. Use one row in a batch.")
        if not (right.safe or self.plan.needs_token_types):
            raise PadkitError(f"{name} cannot be unpadded with images: {right.reason}.")

    def _repadded(self, call: Batch, side: Kind) -> object:
        real, shifts_labels = self.real, self.plan.head_rules.shifts_labels
        move = Relayout(real, np.arange(len(real)), Layout.of(side, real.sum(1), width=real.shape[1]))

        def back(output: torch.Tensor) -> object:
            lacks_a_column = shifts_labels and getattr(output, "shape", ())[:2] == (len(real), real.shape[1] - 1)
            return move.back_from_second_column(output) if lacks_a_column else move.back(output)

        return tree_map(back, self.forward(**{name: self._moved(name, value, move) for name, value in call.items()}))

    def _moved(self, name: str, value: Any, move: Relayout) -> object:
        rows = self.row_axes
        if not isinstance(value, torch.Tensor) or (is_image_field(name) and name != CROSS_MASK):
            return value
        if name == "position_ids":
            if value.ndim > len(rows) + 1:
                return move.forth_on_each_axis(value)
            value = value.expand(*rows, -1)
        is_of_a_decoder = name.startswith("decoder_") or (name == "labels" and not self.plan.head_rules.shifts_labels)
        if is_of_a_decoder or value.shape[: len(rows) + 1] != (*rows, self.real.shape[1]):
            return value
        fills = {"input_ids": pad_id_of(self.model) or 0, "labels": IGNORED, "shift_labels": IGNORED}
        return move.forth(value.flatten(0, len(rows) - 1), fills.get(name, 0)).unflatten(0, rows)


def ignoring(labels: torch.Tensor, where: Mask) -> torch.Tensor:
    return (
        labels.masked_fill(torch.as_tensor(where).to(labels.device).view_as(labels), IGNORED) if where.any() else labels
    )
