"""Receives the calls of one model and of its backbone while `unpad` is on, and passes each to what serves it."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.batches.unbatching import Unbatched, sequences_in, unbatch
from hf_padkit.compat.accelerate_internals import autocast_inside
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_skipping_padding
from hf_padkit.engine.explanation import missed
from hf_padkit.engine.runner import Plan
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import Placement, conditions_of
from hf_padkit.models.introspection import backbone_of
from hf_padkit.models.running_pass import running_pass, running_with
from hf_padkit.models.state import lock_of
from hf_padkit.rows.media.images import has_pixels
from hf_padkit.unpadding.backbone import BackboneCall, run_backbone
from hf_padkit.unpadding.calls import (
    HeadCall,
    UnpadPlan,
    has_arguments_for_each_row,
    may_save_work,
    uses_a_cache,
    why_a_field_keeps_the_padding,
    why_padding_stays,
)
from hf_padkit.unpadding.head import PaddedHeadCall, computes_unread_logits, from_the_first_label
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
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.backbone = backbone_of(self.model)

    def handlers(self) -> dict[PreTrainedModel, Handler]:
        """Return what receives the calls of each `forward`. A bare model is its own backbone, and has no head."""
        return {self.model: self._call_head, self.backbone: self._call_backbone}

    def _warn_of_no_saving(self, choice: StrategyChoice) -> None:
        self._warn_once(
            "no saving",
            f"unpad saves nothing on {self.plan.head_rules.name}, though it keeps each row's results right. "
            f"{missed(obstacle_to_skipping_padding(choice)).reason}",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and not running_pass().is_a_check:
            self._warned.add(topic)
            warnings.warn(message, PadkitWarning, stacklevel=2)

    def _call_head(self, forward: Forward, call: Batch) -> object:
        with lock_of(self.model):
            if computes_unread_logits(call):
                forward = partial(from_the_first_label, self.model, forward)
            batch = self._examples_in(call, has_choices=self.plan.head_rules.task.has_choices)
            if not _has_a_mask(call) and not (batch and batch.is_packed):
                return forward(**call)
            cause = why_padding_stays(self.model, call, batch, is_outermost=True)
            if batch and batch.is_packed and batch.has_gaps:
                cause = cause or "its mask has gaps"
            if cause or batch is None:
                return self._with_its_padding(self.model, forward, call, batch, cause)
            if not self._has_work(call, batch):
                return _as_it_is(forward, call)
            # The probe cannot run while PEFT's hooks hold values for this batch.
            is_pinned = has_arguments_for_each_row(self.model)
            with expecting_autocast(self.model, autocast_inside(self.model)):
                self.plan = plan = self.plan if is_pinned else self.current_plan()
                conditions = conditions_of(self.model)
            has_positions, has_images = call.get("position_ids") is not None, has_pixels(call) or plan.needs_token_types
            with running_with(head_call=HeadCall(self.backbone, plan, conditions, batch, has_positions, has_images)):
                return PaddedHeadCall(self.model, forward, plan, batch, is_pinned).run(call)

    def _call_backbone(self, forward: Forward, call: Batch) -> object:
        with lock_of(self.model), expecting_autocast(self.backbone, autocast_inside(self.backbone)):
            head = head if (head := running_pass().head_call) and head.backbone is self.backbone else None
            batch, has_images = self._examples_in(call, head), bool(head and head.has_images)
            if not (_has_a_mask(call) or (batch and batch.is_packed)) or self.plan.needs_token_types:
                return forward(**call)
            cause = why_padding_stays(self.backbone, call, batch, is_outermost=head is None)
            if batch and not cause:
                cause = why_a_field_keeps_the_padding(call, batch, self.plan.choice.rules, has_images=has_images)
            if cause or batch is None:
                return self._with_its_padding(self.backbone, forward, call, batch, "" if has_images else cause)
            if not self._has_work(call, batch):
                return forward(**call)
            if head and not (head.has_positions or has_images) and _numbers_the_columns(batch):
                call, batch = call | {"position_ids": None}, replace(batch, positions=None)
            if has_arguments_for_each_row(self.model):
                return self._in_place(forward, call, batch)
            is_current = head is not None and head.conditions == conditions_of(self.model)
            self.plan = head.plan if head and is_current else self.current_plan()
            return self._unpadded(forward, call, batch, has_images=has_images)

    def _unpadded(self, forward: Forward, call: Batch, batch: Unbatched, *, has_images: bool) -> object:
        key, plans = self.plan.audit_key, chain([self.plan], iter(self.current_plan, None))
        audit = None if key is None else Audit(self.backbone, streams=False, key=key)

        def make_plan() -> Plan[object]:
            self.plan = plan = next(plans)
            if not plan.choice.strategy.skips_padding and not batch.real.all():
                self._warn_of_no_saving(plan.choice)
            work = BackboneCall(self.backbone, plan, call, batch, self.insists_on_sharing, has_images)
            return work.for_the_runner(audit)

        return run_backbone(self.backbone, forward, make_plan)

    def _examples_in(self, call: Batch, head: HeadCall | None = None, *, has_choices: bool = False) -> Unbatched | None:
        """Return None for a call that cannot be taken apart. A step of decoding reads nothing from the device."""
        may_be_packed = not PACKING_COLUMNS.isdisjoint(call) or bool(head and head.batch.is_packed)
        if sequences_in(call) is None or uses_a_cache(call) or not (_has_a_mask(call) or may_be_packed):
            return None
        batch = unbatch(call, has_choices=has_choices)
        if batch and head and head.batch.is_packed and not batch.is_packed:
            batch = replace(head.batch, positions=batch.positions)
        if batch and batch.is_packed and (cause := self._why_not_packed(call)):
            raise self._refusal_of_packed_rows(cause)
        return batch

    def _why_not_packed(self, call: Batch) -> str | None:
        rules = self.plan.head_rules
        if rules.encoder_decoder or rules.task.labels in ("example", "span") or rules.output == "example":
            return "it reads each row as one example"
        if has_pixels(call) or self.plan.needs_token_types:
            return "images are not divided among documents"
        return _ADAPTER_PINS if has_arguments_for_each_row(self.model) else None

    def _refusal_of_packed_rows(self, cause: str) -> PadkitError:
        return PadkitError(
            f"A row of this batch packs several documents, which {self.plan.head_rules.name} cannot keep apart, since "
            f"{cause}. Give each document a row of its own."
        )

    def _in_place(self, forward: Forward, call: Batch, batch: Unbatched) -> object:
        """Leave every token where it is, and give it the position that it has alone."""
        rules, pads_in_front = self.plan.choice.rules, batch.follows_padding.any()
        pads_at_the_end = not batch.real[:, -1].all()
        if batch.has_gaps or (pads_in_front and not rules.left.safe) or (pads_at_the_end and not rules.right.safe):
            return self._with_its_padding(self.backbone, forward, call, batch, _ADAPTER_PINS)
        if pads_in_front and rules.left.positions and call.get("position_ids") is None:
            positions = batch.positions_alone(rules.first_position)
            call = call | {"position_ids": torch.as_tensor(positions, device=call["attention_mask"].device)}
        return _as_it_is(forward, call)

    def _has_work(self, call: Batch, batch: Unbatched) -> bool:
        """A batch that can gain nothing runs as it is, which also spares looking whether the model has changed."""
        return bool(self.plan.choice.rules.length_faults) or has_pixels(call) or may_save_work(call, batch)

    def _with_its_padding(
        self, module: PreTrainedModel, forward: Forward, call: Batch, batch: Unbatched | None, cause: str
    ) -> object:
        """Run the call unchanged. An empty `cause` means that the padding does no harm."""
        if batch and batch.is_packed:
            raise self._refusal_of_packed_rows(cause)
        if cause and "padding" not in self._warned and not running_pass().in_stock_generate:
            mask = call["attention_mask"]
            if not batch.real.all() if batch else mask.ndim > 3 or not mask.all():
                message = f"unpad lets a call of {type(module).__name__} through with its padding, since {cause}."
                self._warn_once("padding", f"{message} Its rows may differ from their single runs.")
        return _as_it_is(forward, call)


def expecting_autocast(model: PreTrainedModel, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Have the model measured for an autocast that has yet to begin, unless one is on already."""
    if dtype is None or (conditions := conditions_of(model)).autocast is not None:
        return nullcontext()
    placement = Placement(conditions.device, dtype, will_shard=False, will_compile=conditions.in_compiled_code)
    return running_with(placement=placement)


def _has_a_mask(call: Batch) -> bool:
    return isinstance(call.get("attention_mask"), torch.Tensor) and sequences_in(call) is not None


def _as_it_is(forward: Forward, call: Batch) -> object:
    with running_with(bypasses_unpad=True):
        return forward(**call)


def _numbers_the_columns(batch: Unbatched) -> bool:
    """Some heads number the columns themselves where the caller gave no positions, which counts the padding."""
    return batch.positions is not None and bool((batch.positions == np.arange(batch.shape[-1])).all())
