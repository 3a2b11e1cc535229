"""Keeps a model's head and its loss from reading the padding. The backbone does the unpadding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.batches.unbatching import Relayout, Unbatched, sequences_in
from hf_padkit.compat.torch_internals import tree_map
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.models.introspection import pad_id_of
from hf_padkit.models.patching import patch_method
from hf_padkit.models.running_pass import running_pass
from hf_padkit.rows.fields import IGNORED, SPAN_FIELDS
from hf_padkit.rows.media.images import CROSS_MASK, is_image_field
from hf_padkit.training.weighting import loss_on_real_tokens
from hf_padkit.unpadding.calls import UnpadPlan, has_media, uses_a_cache

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
_ALONG_THE_LABELS = ("shift_labels", "support_ids", "score_ids")


@dataclass(frozen=True)
class PaddedHeadCall:
    model: PreTrainedModel
    forward: Callable[..., object]
    plan: UnpadPlan
    batch: Unbatched
    is_pinned: bool = False
    """Whether an adapter holds values for the caller's rows, so that the backbone leaves them as it gets them."""

    @property
    def keeps_columns(self) -> bool:
        """Whether no token may move here either, since an activated LoRA has been told where they are."""
        return self.is_pinned and self.plan.choice.facts.activated_adapter

    def run(self, call: Batch) -> object:
        rules, batch = self.plan.head_rules, self.batch
        if rules.takes_use_cache and not rules.encoder_decoder and not rules.task.has_choices:
            call["use_cache"] = False  # or the config's default would reach the backbone as a request
        if batch.is_packed:
            call["attention_mask"] = torch.as_tensor(batch.real, device=sequences_in(call).device).long()
        if has_media(call) or self.plan.needs_token_types:
            self._require_sound_images(call)
            return self._repadded(call, "right")
        if rules.encoder_decoder:
            self._require_targets_that_begin_at_once(call)
        needs_no_gap = self.is_pinned or (rules.shifts_labels and call.get("labels") is not None)
        if batch.has_gaps and needs_no_gap and not self.keeps_columns:
            return self._repadded(call, "right")  # the token before a gap must predict the one after it
        if rules.task.labels_each_token:
            call |= batch.labels_as_alone(call, shifts_labels=rules.shifts_labels)
        if batch.real.all():
            return self.forward(**call)
        lacks_targets = rules.encoder_decoder and all(call.get(name) is None for name in _DECODER_INPUTS)
        if lacks_targets and not self.keeps_columns:
            return self._repadded(call, "right")  # BART then feeds its decoder the padded ids themselves
        if rules.output == "example" and not self.keeps_columns:
            return self._repadded(call, self.plan.head_side)
        answers = {name: self._within_its_row(call[name]) for name in SPAN_FIELDS if call.get(name) is not None}
        with loss_on_real_tokens(self.model, rules, call):
            return self.forward(**call | answers)

    def _within_its_row(self, places: torch.Tensor) -> torch.Tensor:
        """Treat an answer as a row alone does: a place before the row is its first token, and one beyond is ignored."""
        real, width = self.batch.real, self.batch.shape[-1]
        bounds = np.stack([real.argmax(1), width - real[:, ::-1].argmax(1)])
        first, end = (bound.view_as(places) for bound in torch.as_tensor(bounds, device=places.device))
        return torch.where(places < end, places.maximum(first), width)

    def _require_targets_that_begin_at_once(self, call: Batch) -> None:
        """Without a mask, ignored labels in front count as padding only where the sources have some there too."""
        mask, labels = call.get("decoder_attention_mask"), call.get("labels")
        if mask is None and labels is not None and self.batch.follows_padding.any():
            mask = labels != IGNORED
        if mask is not None and mask.ndim == 2 and not uses_a_cache(call) and (mask.any(1) & (mask[:, 0] == 0)).any():
            raise PadkitError(
                f"The targets of this batch are padded on the left, so the decoder of {self.plan.head_rules.name} "
                'would read that padding. Set the tokenizer\'s padding_side to "right".'
            )

    def _require_sound_images(self, call: Batch) -> None:
        """The model itself gives images their positions and masks, and under right padding those are as alone."""
        name, right = self.plan.head_rules.name, self.plan.choice.rules.right
        if self.plan.needs_token_types and call.get("token_type_ids") is None and not self.batch.is_whole:
            raise PadkitError(f"{name} reads its padding without `token_type_ids`. Pass the processor's.")
        if call.get(CROSS_MASK) is not None and len(self.batch.real) > 1:
            raise PadkitError(f"{name} lets each row see the padding of its images. Use one row in a batch.")
        if not (right.safe or self.plan.needs_token_types):
            raise PadkitError(f"{name} cannot be unpadded with images: {right.reason}.")

    def _repadded(self, call: Batch, side: Kind) -> object:
        (rows, width), shifts_labels = self.batch.real.shape, self.plan.head_rules.shifts_labels
        move = Relayout(self.batch, np.arange(rows), Layout.of(side, self.batch.lengths, width=width))

        def back(output: torch.Tensor) -> object:
            lacks_a_column = shifts_labels and getattr(output, "shape", ())[:2] == (rows, width - 1)
            return move.back_from_second_column(output) if lacks_a_column else move.back(output)

        return tree_map(back, self.forward(**{name: self._moved(name, value, move) for name, value in call.items()}))

    def _moved(self, name: str, value: Any, move: Relayout) -> object:
        shape = self.batch.shape
        if not isinstance(value, torch.Tensor) or (is_image_field(name) and name != CROSS_MASK):
            return value
        if name == "position_ids":
            if value.ndim > len(shape):
                return move.positions_forth(value)
            value = value.expand(*shape[:-1], -1)
        is_of_a_decoder = name.startswith("decoder_") or (name == "labels" and not self.plan.head_rules.shifts_labels)
        if is_of_a_decoder or value.shape[: len(shape)] != shape:
            return value
        fills = {"input_ids": pad_id_of(self.model) or 0, "labels": IGNORED, "shift_labels": IGNORED}
        return move.forth(value.flatten(0, len(shape) - 2), fills.get(name, 0)).unflatten(0, shape[:-1])


def computes_unread_logits(call: Batch) -> bool:
    """Say whether the call goes to TRL's fused head off a GPU, where that computes logits for every position."""
    labels = call.get("labels")
    is_plain = call.get("fused_lm_head") is True and all(call.get(name) is None for name in _ALONG_THE_LABELS)
    return is_plain and isinstance(labels, torch.Tensor) and labels.ndim == 2 and labels.device.type == "cpu"


def from_the_first_label(model: PreTrainedModel, forward: Callable[..., Any], /, **call: Any) -> object:
    """Spare TRL's fused head the columns before the first label, and fill those with the zeros that it would give."""
    labels = call["labels"]
    first = int((labels[:, 1:] != IGNORED).any(0).int().argmax()) if labels.shape[1] > 1 else 0
    if not first or running_pass().in_compiled_code:
        return forward(**call)

    def cut(backbone: object, run: Callable[..., Any], /, *arguments: object, **options: object) -> object:
        outputs = run(*arguments, **options)
        if not running_pass().is_a_check:
            outputs["last_hidden_state"] = outputs["last_hidden_state"][:, first:]
        return outputs

    with patch_method([model.base_model], cut):
        outputs = forward(**call | {"labels": labels[:, first:]})
    for name, value in list(outputs.items()):
        if value.shape[:2] == (len(labels), labels.shape[1] - first - 1):
            outputs[name] = torch.cat([value.new_zeros(len(value), first, *value.shape[2:]), value], 1)
    return outputs
