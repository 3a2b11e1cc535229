"""Receives the calls of one model and of its backbone while `unpad` is on, and passes each to what serves it."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.batches.unbatching import Unbatched, sequences_in, unbatch
from hf_padkit.compat.accelerate_internals import autocast_inside
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.session import Trial
from hf_padkit.engine.runner import Plan
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import Placement, conditions_of
from hf_padkit.models.introspection import backbone_of
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.models.running_pass import running_pass, running_with
from hf_padkit.models.state import PositionCount, lock_of
from hf_padkit.training.weighting import loss_on_real_tokens
from hf_padkit.unpadding.backbone import BackboneCall, run_backbone
from hf_padkit.unpadding.calls import (
    HeadCall,
    UnpadPlan,
    has_arguments_for_each_row,
    has_media,
    may_save_work,
    why_a_cache_pins_the_tokens,
    why_a_field_keeps_the_padding,
    why_the_mask_pins_the_tokens,
    with_masked_tokens,
)
from hf_padkit.unpadding.head import PaddedHeadCall, computes_unread_logits, from_the_first_label
from hf_padkit.unpadding.in_place import InPlace
from hf_padkit.unpadding.patching import Forward, Handler

_ADAPTER_PINS = "its adapter needs each token in its place"


@dataclass(eq=False)
class Unpadder:
    model: PreTrainedModel
    plan: UnpadPlan
    """The plan of the previous call."""
    current_plan: Callable[[], UnpadPlan]
    """The source of plans, which measures the model again if that has changed."""
    insists_on_sharing: bool = False
    count: PositionCount = field(default_factory=PositionCount)
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.backbone = backbone_of(self.model)

    def handlers(self) -> dict[PreTrainedModel, Handler]:
        """Return what receives the calls of each `forward`. A bare model is its own backbone, and has no head."""
        return {self.model: self._call_head, self.backbone: self._call_backbone}

    def _warn_of_no_saving(self, reason: str) -> None:
        running = running_pass()
        if reason and reason not in self._warned and not (running.is_a_check or running.in_stock_generate):
            self._warned.add(reason)
            message = f"unpad saves nothing on {self.plan.head_rules.name}, though it keeps each row's results right."
            warnings.warn(f"{message} {reason}", PadkitWarning, stacklevel=2)

    def _call_head(self, forward: Forward, call: Batch) -> object:
        with lock_of(self.model):
            if computes_unread_logits(call):
                forward = partial(from_the_first_label, self.model, forward)
            if not _may_hold_padding(call):
                return forward(**call)
            if cause := self._why_tokens_stay(self.model, call, is_outermost=True):
                return self._in_place(self.model, forward, call, cause)
            batch = self._examples_in(call, has_choices=self.plan.head_rules.task.has_choices)
            if not _has_a_mask(call) and not (batch and batch.is_packed):
                return forward(**call)
            if (cause := why_the_mask_pins_the_tokens(call, batch)) or batch is None:
                return self._in_place(self.model, forward, call, cause)
            if not self._has_work(call, batch):
                return self._as_it_is(forward, call)
            # The probe cannot run while PEFT's hooks hold values for this batch.
            is_pinned = has_arguments_for_each_row(self.model)
            with expecting_autocast(self.model, autocast_inside(self.model)):
                self.plan = plan = self.plan if is_pinned else self.current_plan()
                conditions = conditions_of(self.model)
            has_positions, has_images = call.get("position_ids") is not None, has_media(call) or plan.needs_token_types
            with running_with(head_call=HeadCall(self.backbone, plan, conditions, batch, has_positions, has_images)):
                return PaddedHeadCall(self.model, forward, plan, batch, is_pinned).run(call)

    def _call_backbone(self, forward: Forward, call: Batch) -> object:
        with lock_of(self.model), expecting_autocast(self.backbone, autocast_inside(self.backbone)):
            head = head if (head := running_pass().head_call) and head.backbone is self.backbone else None
            is_packed, has_images = bool(head and head.batch.is_packed), bool(head and head.has_images)
            if not (_may_hold_padding(call) or is_packed) or self.plan.needs_token_types:
                return forward(**call)
            if cause := self._why_tokens_stay(self.backbone, call, is_outermost=head is None):
                return self._in_place(self.backbone, forward, call, cause, head)
            batch = self._examples_in(call, head)
            if not _has_a_mask(call) and not (batch and batch.is_packed):
                return forward(**call)
            cause = why_the_mask_pins_the_tokens(call, batch)
            if batch and not cause:
                cause = why_a_field_keeps_the_padding(call, batch, self.plan.choice.rules, has_images=has_images)
            # The trial of the whole model covers a mask that the head has made, and images are padded on the right.
            if (has_images and cause) or (head and batch is None):
                return self._as_it_is(forward, call)
            if cause or batch is None:
                return self._in_place(self.backbone, forward, call, cause, head)
            if not self._has_work(call, batch):
                return self._as_it_is(forward, call)
            if head and not (head.has_positions or has_images) and _numbers_the_columns(batch):
                call, batch = call | {"position_ids": None}, replace(batch, positions=None)
            if has_arguments_for_each_row(self.model):
                return self._in_place(self.backbone, forward, call, _ADAPTER_PINS, head)
            is_current = head is not None and head.conditions == conditions_of(self.model)
            self.plan = head.plan if head and is_current else self.current_plan()
            return self._unpadded(forward, call, batch, has_images=has_images)

    def _why_tokens_stay(self, module: PreTrainedModel, call: Batch, *, is_outermost: bool) -> str:
        if self.plan.reads_its_padding:
            return "the model takes an output from its last column"
        return why_a_cache_pins_the_tokens(module, call, is_outermost=is_outermost)

    def _unpadded(self, forward: Forward, call: Batch, batch: Unbatched, *, has_images: bool) -> object:
        key, plans = self.plan.audit_key, chain([self.plan], iter(self.current_plan, None))
        audit = None if key is None else Audit(self.backbone, every_call=True, streams=False, key=key)
        self.count.given += batch.real.size

        def make_plan() -> Plan[object]:
            self.plan = plan = next(plans)
            work = BackboneCall(self.backbone, plan, call, batch, self.insists_on_sharing, has_images, self.count)
            self._warn_of_no_saving(work.why_nothing_is_saved)
            return work.for_the_runner(audit)

        return run_backbone(self.backbone, forward, make_plan)

    def _examples_in(self, call: Batch, head: HeadCall | None = None, *, has_choices: bool = False) -> Unbatched | None:
        """Return None for a call that cannot be taken apart."""
        if (batch := unbatch(call, has_choices=has_choices)) is None:
            return None
        if head and head.batch.is_packed and not batch.is_packed:
            batch = replace(head.batch, positions=batch.positions)
        if batch.is_packed and (cause := "its mask has gaps" if batch.has_gaps else self._why_not_packed(call)):
            raise refusal_of_packed_rows(self.model, cause)
        return batch if head and not head.batch.has_masked_tokens else with_masked_tokens(self.model, call, batch)

    def _why_not_packed(self, call: Batch) -> str | None:
        rules = self.plan.head_rules
        if rules.encoder_decoder or rules.task.labels in ("example", "span") or rules.output == "example":
            return "it reads each row as one example"
        if has_media(call) or self.plan.needs_token_types:
            return "images are not divided among documents"
        return _ADAPTER_PINS if has_arguments_for_each_row(self.model) else None

    def _has_work(self, call: Batch, batch: Unbatched) -> bool:
        """A batch that can gain nothing runs as it is, which also spares looking whether the model has changed."""
        return bool(self.plan.choice.rules.length_faults) or has_media(call) or may_save_work(call, batch)

    def _in_place(
        self, module: PreTrainedModel, forward: Forward, call: Batch, cause: str, head: HeadCall | None = None
    ) -> object:
        """Leave every token where it is, and give it the position that it has alone."""
        if head and head.batch.is_packed:
            raise refusal_of_packed_rows(self.model, cause)
        in_place = InPlace(module, cause, partial(self._rules_in_place, module))
        if batch := in_place.columns_of(call):
            call = in_place.made_right(call, batch, keeps_positions=head is None or head.has_positions)
            self._warn_of_no_saving(f"A call keeps its padding, since {cause}.")
        with loss_on_real_tokens(module, self.plan.head_rules, call):
            return self._as_it_is(forward, call)

    def _rules_in_place(self, module: PreTrainedModel, needed: Sequence[Trial]) -> ModelRules:
        rules = self.plan.choice.rules if has_arguments_for_each_row(self.model) else rules_for(module, needed)
        return rules.with_verdicts({"right": Verdict()}) if self.plan.needs_token_types else rules

    def _as_it_is(self, forward: Forward, call: Batch) -> object:
        positions = math.prod(sequences_in(call).shape[:2])
        self.count.given += positions
        self.count.computed += positions
        with running_with(bypasses_unpad=True):
            return forward(**call)


def refusal_of_packed_rows(model: nn.Module, cause: str) -> PadkitError:
    return PadkitError(
        f"A row of this batch packs several documents, which {type(model).__name__} cannot keep apart, since {cause}. "
        "Give each document a row of its own."
    )


def expecting_autocast(model: PreTrainedModel, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Have the model measured for an autocast that has yet to begin, unless one is on already."""
    if dtype is None or (conditions := conditions_of(model)).autocast is not None:
        return nullcontext()
    placement = Placement(conditions.device, dtype, will_shard=False, will_compile=conditions.in_compiled_code)
    return running_with(placement=placement)


def _has_a_mask(call: Batch) -> bool:
    return isinstance(call.get("attention_mask"), torch.Tensor) and sequences_in(call) is not None


def _may_hold_padding(call: Batch) -> bool:
    """A single token packs no documents, so a step of decoding without a mask reads nothing from the device."""
    if (sequences := sequences_in(call)) is None:
        return False
    return _has_a_mask(call) or (sequences.shape[1:2] != (1,) and not PACKING_COLUMNS.isdisjoint(call))


def _numbers_the_columns(batch: Unbatched) -> bool:
    """Some heads number the columns themselves where the caller gave no positions, which counts the padding."""
    return batch.positions is not None and bool((batch.positions == np.arange(batch.shape[-1])).all())
