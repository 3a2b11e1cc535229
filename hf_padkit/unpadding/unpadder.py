"""Receives the calls of one model and of its backbone while `unpad` is on, and passes each to what serves it."""

import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.engine.choice import StrategyChoice, obstacle_to_skipping_padding
from hf_padkit.engine.explanation import missed
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import Conditions, conditions_of
from hf_padkit.models.introspection import backbone_of
from hf_padkit.models.running_pass import running_with, setting
from hf_padkit.models.state import lock_of
from hf_padkit.rows.media.images import has_pixels
from hf_padkit.unpadding.auditing import run_audited
from hf_padkit.unpadding.backbone import PaddedBackboneCall, why_a_field_keeps_the_padding
from hf_padkit.unpadding.calls import (
    HeadCall,
    Mask,
    UnpadPlan,
    has_arguments_for_each_row,
    may_save_work,
    sequences_in,
    why_padding_stays,
)
from hf_padkit.unpadding.fused_head import computes_unread_logits, from_the_first_label
from hf_padkit.unpadding.head import PaddedHeadCall, ignoring
from hf_padkit.unpadding.packed import Documents
from hf_padkit.unpadding.patching import PatchedMethod

Forward = Callable[..., object]

on_trial: ContextVar["Unpadder | None"] = ContextVar("on_trial", default=None)
"""While the probe tries one, any other on the same model lets calls through."""
_head_call: ContextVar[tuple["Unpadder", Conditions, HeadCall] | None] = ContextVar("head_call", default=None)


@dataclass(eq=False)
class Unpadder:
    model: PreTrainedModel
    plan: UnpadPlan
    """It is the latest one."""
    current_plan: Callable[[], UnpadPlan]
    """It measures the model again if that has changed."""
    insists_on_sharing: bool = False
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.backbone = backbone_of(self.model)

    def patch(self, *, with_backbone: bool = True) -> list[PatchedMethod]:
        patches = [PatchedMethod(self.backbone, self._call_backbone)] if with_backbone else []
        return patches + ([] if self.backbone is self.model else [PatchedMethod(self.model, self._call_head)])

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, PadkitWarning, stacklevel=2)

    def warn_of_no_saving(self, choice: StrategyChoice) -> None:
        self.warn_once(
            "no saving",
            f"unpad saves nothing on {self.plan.head_rules.name}, though it keeps each row's results right. "
            f"{missed(obstacle_to_skipping_padding(choice)).reason}",
        )

    def _call_head(self, forward: Forward, call: Batch) -> object:
        with lock_of(self.model):
            if computes_unread_logits(call):
                forward = partial(from_the_first_label, self.model, forward)
            if documents := self._documents_in(call):
                call = self._for_a_head_over(documents, call)
            if not self._is_a_batch(call):
                return forward(**call)
            if cause := why_padding_stays(self.model, call, has_choices=self.plan.head_rules.task.has_choices):
                return self._with_its_padding(self.model, forward, call, cause)
            real = call["attention_mask"].cpu().numpy() != 0
            if not (documents or self._has_work(call, real)):
                with running_with(bypasses_unpad=True):
                    return forward(**call)
            # The probe cannot run while PEFT's hooks hold values for this batch.
            is_pinned = has_arguments_for_each_row(self.model)
            self.plan = plan = self.plan if is_pinned else self.current_plan()
            has_images = has_pixels(call) or plan.needs_token_types
            told = HeadCall(plan, call.get("position_ids") is not None, has_images, documents)
            with setting(_head_call, (self, conditions_of(self.model), told)):
                rows = real.reshape(-1, real.shape[-1])
                return PaddedHeadCall(self.model, forward, plan, rows, real.shape[:-1], is_pinned).run(call)

    def _call_backbone(self, forward: Forward, call: Batch) -> object:
        with lock_of(self.model):
            owner, conditions, told = _head_call.get() or (None, None, None)
            told, origin = told if owner is self else None, None
            if documents := self._documents_in(call) or (told and told.documents):
                call, origin = documents.as_rows(call)
            if not self._is_a_batch(call) or self.plan.needs_token_types:
                return forward(**call)
            rules, has_images = self.plan.choice.rules, bool(told and told.has_images)
            cause = why_a_field_keeps_the_padding(call, rules, has_images=has_images)
            choices = rules.task.has_choices
            if cause := cause or why_padding_stays(self.backbone, call, has_choices=choices, is_outermost=not told):
                if origin:
                    raise self._refusal_of_packed_rows(cause)
                return self._with_its_padding(self.backbone, forward, call, "" if has_images else cause)
            real = call["attention_mask"].cpu().numpy() != 0
            if not (origin or self._has_work(call, real)):
                return forward(**call)
            if told and not (told.has_positions or told.has_images):
                call = _without_column_numbers(call)
            if has_arguments_for_each_row(self.model):
                return self._in_place(forward, call, real)
            # An autocast may begin between the head and the backbone.
            is_current = told is not None and conditions == conditions_of(self.model)
            self.plan = plan = told.plan if told and is_current else self.current_plan()
            while True:
                if not plan.choice.strategy.skips_padding and not real.all() and on_trial.get() is None:
                    self.warn_of_no_saving(plan.choice)
                padded = PaddedBackboneCall(
                    self.backbone, forward, plan.choice, call, real, self.insists_on_sharing, has_images, origin
                )
                if (outputs := run_audited(padded, plan.audit)) is not None:
                    return outputs
                self.plan = plan = self.current_plan()

    def _documents_in(self, call: Batch) -> Documents | None:
        documents = Documents.in_call(call) if on_trial.get() in (None, self) else None
        if documents and (cause := self._why_not_packed(call)):
            raise self._refusal_of_packed_rows(cause)
        return documents

    def _why_not_packed(self, call: Batch) -> str | None:
        rules = self.plan.head_rules
        if rules.encoder_decoder or rules.task.labels in ("example", "span"):
            return "it reads each row as one example"
        if has_pixels(call) or self.plan.needs_token_types:
            return "images are not divided among documents"
        return "its adapter needs each token in its place" if has_arguments_for_each_row(self.model) else None

    def _refusal_of_packed_rows(self, cause: str) -> PadkitError:
        return PadkitError(
            f"A row of this batch packs several documents, which {self.plan.head_rules.name} cannot keep apart, since "
            f"{cause}. Give each document a row of its own."
        )

    def _for_a_head_over(self, documents: Documents, call: Batch) -> Batch:
        """No document's last token may predict the next one's first."""
        sequences = sequences_in(call)
        assert sequences is not None
        call = call | {"attention_mask": torch.as_tensor(documents.real, device=sequences.device).long()}
        if cause := why_padding_stays(self.model, call, has_choices=False):
            raise self._refusal_of_packed_rows(cause)
        if ((np.diff(documents.real, prepend=False) & documents.real).sum(1) > 1).any():
            raise self._refusal_of_packed_rows("its mask has gaps")
        if self.plan.head_rules.shifts_labels and call.get("labels") is not None:
            call["labels"] = ignoring(call["labels"], documents.starts)
        if call.get("shift_labels") is not None:
            call["shift_labels"] = ignoring(call["shift_labels"], np.roll(documents.starts, -1, 1))
        return call

    def _in_place(self, forward: Forward, call: Batch, real: Mask) -> object:
        """Leaves every token where it is, and gives it the position that it has alone."""
        rules, starts = self.plan.choice.rules, real.argmax(1)
        is_right, has_gaps = not starts.any(), (np.diff(real, prepend=False) & real).sum(1).max() > 1
        pads_at_the_end = not real[:, -1].all()
        if has_gaps or not (is_right or rules.left.safe) or (pads_at_the_end and not rules.right.safe):
            return self._with_its_padding(self.backbone, forward, call, "its adapter needs each token in its place")
        if not is_right and rules.left.positions and call.get("position_ids") is None:
            positions = np.where(real, real.cumsum(1) - 1 + rules.first_position, 0)
            call = call | {"position_ids": torch.as_tensor(positions, device=call["attention_mask"].device)}
        with running_with(bypasses_unpad=True):
            return forward(**call)

    def _is_a_batch(self, call: Batch) -> bool:
        has_a_mask = isinstance(call.get("attention_mask"), torch.Tensor)
        return has_a_mask and sequences_in(call) is not None and on_trial.get() in (None, self)

    def _has_work(self, call: Batch, real: Mask) -> bool:
        """A batch that can gain nothing runs as it is, which also spares looking whether the model has changed."""
        return bool(self.plan.choice.rules.length_faults) or has_pixels(call) or may_save_work(call, real)

    def _with_its_padding(self, module: PreTrainedModel, forward: Forward, call: Batch, cause: str) -> object:
        """An empty `cause` means that the padding does no harm."""
        mask = call["attention_mask"]
        if (
            cause
            and "padding" not in self._warned
            and not _is_called_by_generate()
            and (mask.ndim > 3 or not mask.all())
        ):
            message = f"unpad lets a call of {type(module).__name__} through with its padding, since {cause}."
            self.warn_once("padding", f"{message} Its rows may differ from their single runs.")
        with running_with(bypasses_unpad=True):
            return forward(**call)


def _without_column_numbers(call: Batch) -> Batch:
    """Some heads number the columns themselves where the caller gave no positions, which counts the padding."""
    positions = call.get("position_ids")
    if positions is None or not (positions == torch.arange(positions.shape[-1], device=positions.device)).all():
        return call
    return call | {"position_ids": None}


def _is_called_by_generate() -> bool:
    return any(frame.f_code.co_name == "generate" for frame, _ in traceback.walk_stack(None))
