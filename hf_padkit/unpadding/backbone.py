"""Plans and runs the passes of one call of a model's backbone, and moves the outputs back."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.batches.unbatching import Relayout, Unbatched, as_array, sequences_in
from hf_padkit.compat.torch_internals import eagerly, tree_map
from hf_padkit.engine.audit import Audit, Rerun
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_sharing, obstacle_to_skipping_padding
from hf_padkit.engine.explanation import missed
from hf_padkit.engine.planner import Workload
from hf_padkit.engine.runner import Plan, Runner, run_plans
from hf_padkit.engine.strategies.padded import SINGLE_EXAMPLES
from hf_padkit.engine.strategies.sharing import fraction_worth_sharing
from hf_padkit.engine.strategies.strategy import Obstacle, Pass, Strategy
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, as_tensors
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.fingerprint import hooks_may_take_gradients
from hf_padkit.models.introspection import main_output, token_embedding_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch, patch_method
from hf_padkit.models.running_pass import running_with
from hf_padkit.models.state import PositionCount
from hf_padkit.models.tolerance import Results
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.rows.ragged import Array
from hf_padkit.unpadding.calls import UnpadPlan, labels_whole_rows
from hf_padkit.unpadding.patching import Forward

_OWN_POSITIONS = Obstacle("a flat row tells its examples apart by their positions, and the call brings others")
_ROUTER_LOSS = Obstacle("a router's loss must see every token")


def run_backbone(backbone: PreTrainedModel, forward: Forward, make_plan: Callable[[], Plan[object]]) -> object:
    """Return the outputs of a call, which is planned again whenever an audit gives up its strategy."""
    outputs: list[object] = []
    # What other libraries have wrapped around `unpad` has been entered already, and must not be entered again.
    with patch_method([backbone], lambda _, __, /, *args, **kwargs: forward(*args, **kwargs)):
        for outcome in run_plans(make_plan):
            outputs = [*outputs, outcome[1]] if outcome else []
    return outputs[0] if len(outputs) == 1 else tree_map(_sum_of_tensors, *outputs)


@dataclass(frozen=True)
class BackboneCall(Rerun[object]):
    """One call under one plan."""

    backbone: PreTrainedModel
    plan: UnpadPlan
    call: Batch
    examples: Unbatched
    insists_on_sharing: bool
    has_images: bool
    count: PositionCount
    _has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    noun = "row"

    @property
    def rules(self) -> ModelRules:
        return self._choice.rules

    def for_the_runner(self, audit: Audit | None) -> Plan[object]:
        runner, passes = Runner(self.backbone, self.rules), self._passes()
        self.count.computed += sum(batch.positions for batch in passes)
        if self.examples.is_whole and [batch.positions for batch in passes] == [self.examples.real.size]:
            as_given = Pass(passes[0].numbers, self.examples.real.size)
            return Plan(runner, [as_given], lambda _: self.backbone.forward(**self.call))
        if len(passes) > 1:
            self._require_several_passes_to_work()
        # The embeddings of images come with fields that cannot be cut into rows.
        audit = None if self.has_images else audit
        # Dropout would hide a fault in the real outputs, and a hook that keeps its tensor must see the real pass last.
        first = passes if self.backbone.training or self._hooks_take_gradients else None
        return Plan(runner, passes, self._outputs_of, audit=audit, rerun=self, audited_first=first)

    @property
    def why_nothing_is_saved(self) -> str:
        if self._choice.strategy.skips_padding or self.examples.real.all():
            return ""
        return missed(self._why_rows_stay or obstacle_to_skipping_padding(self._choice)).reason

    def can_differ(self, batch: Pass) -> bool:
        return True

    def sequences(self, batch: Pass) -> list[Array]:
        return [self._sequences[example] for example in batch.numbers]

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        return main_output(self._run(self._lay_out(SINGLE_EXAMPLES, np.array([batch.numbers[place]]))))[0]

    def paired(self, batch: Pass, result: object, place: int, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._part_of(result, batch.numbers[place]), alone

    def together(self, batch: Pass, places: list[int]) -> Results:
        examples = np.array(batch.numbers)[places]
        outputs = Runner(self.backbone, self.rules).read(self._lay_out(batch.strategy, examples), self._outputs_of)
        return [self._part_of(outputs, example) for example in examples]

    def _part_of(self, outputs: object, example: int) -> torch.Tensor:
        values = main_output(outputs)
        if self.rules.output != "tokens":
            return values[example]
        return values.flatten(0, 1)[torch.as_tensor(self.examples.slots[example], device=values.device)]

    @cached_property
    def _choice(self) -> StrategyChoice:
        sequences = [sequence for sequence in self._sequences if len(sequence)]
        needs = replace(self.plan.choice.needs, sequences=sequences, gradients=self._has_gradients)
        choose = partial(self.plan.choice_for, self.backbone)
        if obstacle := self._why_rows_stay:
            needs = needs.without(flat_row=obstacle, compact=obstacle, sharing=obstacle)
            keeps_the_left = self._hooks_take_gradients and self.examples.real[:, -1].all()
            choice = choose(replace(needs, side="left" if keeps_the_left else None))
            return choice if choice.strategy.mixes_lengths else choose(needs)
        if self._has_own_positions and choose(needs).strategy.kind == "flat":
            needs = needs.without(flat_row=_OWN_POSITIONS)
            # A tree whose branches share nothing keeps them apart, whatever their positions are.
            tree = choose(replace(needs, share_prefixes=True).without(sharing=None, compact=_OWN_POSITIONS))
            return tree if tree.strategy.shares_prefixes else choose(needs)
        may_share = needs.share_prefixes and self._has_ids_alone
        if not (fraction := may_share and fraction_worth_sharing(sequences, however_few=self.insists_on_sharing)):
            return choose(needs)
        if self.call.get("output_router_logits"):
            needs = needs.without(tree=_ROUTER_LOSS)
        choice = choose(replace(needs, shared_fraction=1 if self.insists_on_sharing else fraction))
        if self.insists_on_sharing and not choice.strategy.shares_prefixes:
            raise PadkitError(
                f"share_prefixes=True would change what is learnt, since {obstacle_to_sharing(choice).reason}. Turn "
                'off dropout, noise and auxiliary losses, or use share_prefixes="auto".'
            )
        return choice

    @cached_property
    def _why_rows_stay(self) -> Obstacle | None:
        """Return why each example needs a padded row of its own, with all of its positions computed."""
        attentions = self.call.get("output_attentions")
        if attentions or (attentions is None and self.backbone.config.output_attentions):
            return Obstacle("the call asks for the attention weights")
        if self.examples.has_masked_tokens:
            return Obstacle("masked positions hold real tokens", "If those are padding, set the config's pad_token_id.")
        return Obstacle("a hook of your own may take gradients") if self._hooks_take_gradients else None

    @cached_property
    def _hooks_take_gradients(self) -> bool:
        return self._has_gradients and hooks_may_take_gradients(self.backbone)

    def _passes(self) -> list[Pass]:
        """Return one pass, unless the strategy keeps some lengths apart."""
        strategy, lengths = self._choice.strategy, self.examples.lengths
        classes = strategy.classes(self.rules, lengths[:, None], self._choice.needs)
        work = Workload(lengths, Budget(padding_free=True), 0, partial(self._lay_out, strategy), classes)
        return list(work.passes(np.flatnonzero(lengths)))

    def _require_several_passes_to_work(self) -> None:
        name = self.rules.name
        if self.has_images or self._row_labels is not None:
            raise PadkitError(f"{name} needs a pass for each length. With images or labels, use one row in a batch.")
        if is_sharded(self.backbone):
            raise PadkitError(
                f"Rows of {self.examples.lengths.tolist()} tokens need separate passes of {name}, which treats long "
                "rows differently. The model is sharded, so the processes would wait for each other for ever. Cut the "
                "rows, or use one row in a batch."
            )

    def _lay_out(self, strategy: Strategy, members: Ints) -> Pass:
        """Lay these examples out. Their tensors move only as the pass runs."""
        members = np.sort(members)
        members = members[strategy.order([self._sharing_keys[at] for at in members])]
        keys = [self._sharing_keys[at] for at in members]
        layout = strategy.layout(keys)
        if self._hooks_take_gradients and "padding" in strategy.traits and not self.rules.length_faults:
            layout = replace(layout, width=self.examples.shape[-1])  # so that the hooks see the caller's columns
        return replace(strategy.bare_pass(layout, keys, self.rules), numbers=members.tolist())

    def _outputs_of(self, batch: Pass) -> object:
        """Run one pass, and return its outputs in the caller's shape."""
        return tree_map(self._relayout(batch).back, self._run(batch))

    def _run(self, batch: Pass) -> object:
        move = self._relayout(batch)
        with self._as_on_the_padded_batch(move), ExitStack() as stack:
            if self._choice.facts.compiled and not batch.strategy.can_be_compiled:
                stack.enter_context(running_with(in_compiled_code=False))
                stack.enter_context(eagerly())
            return self.backbone.forward(**self._inputs(batch, move))

    def _relayout(self, batch: Pass) -> Relayout:
        assert batch.layout is not None
        return Relayout(self.examples, np.array(batch.numbers), batch.layout)

    def _inputs(self, batch: Pass, move: Relayout) -> Batch:
        call, rules = self.call, self.rules
        inputs = {name: call[name] for name in call.keys() - PACKING_COLUMNS - {"attention_mask"}}
        inputs |= {"use_cache": False} if rules.takes_use_cache else {}
        inputs |= as_tensors(batch.strategy.arguments(rules, move.layout), sequences_in(call).device)
        for name, value in self._token_fields.items():
            inputs[name] = move.forth(value, rules.filler(None) if name == "input_ids" else 0)
        if self.examples.has_masked_tokens:
            inputs["attention_mask"] = move.forth(call["attention_mask"])
        if self._has_own_positions:
            inputs["position_ids"] = move.positions_forth(call["position_ids"])
        if self._row_labels is not None:
            inputs["labels"] = self._row_labels[batch.numbers]
        return inputs

    @contextmanager
    def _as_on_the_padded_batch(self, move: Relayout) -> Iterator[None]:
        """A pooler reads each row's first column, and NEFTune divides its noise by the root of the width."""

        def pool(_: nn.Module, forward: Forward, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return forward(move.padded_on_the_right(states) if states.ndim == 3 else states, *args, **kwargs)

        with ExitStack() as stack:
            if move.layout.kind != "right" and isinstance(pooler := getattr(self.backbone, "pooler", None), nn.Module):
                stack.enter_context(patch_method([pooler], pool))
            if alpha := getattr(embedding := token_embedding_of(self.backbone), "neftune_noise_alpha", None):
                alpha *= math.sqrt(move.layout.width / self.examples.shape[-1])
                stack.enter_context(patch(embedding, neftune_noise_alpha=alpha))
            yield

    @cached_property
    def _sequences(self) -> list[Array]:
        """Each example's ids, or zeros where the call brings embeddings."""
        ids = self.call.get("input_ids")
        return self.examples.split(np.zeros(self.examples.shape, np.float32) if ids is None else as_array(ids))

    @cached_property
    def _sharing_keys(self) -> list[Array]:
        """Sequences that begin alike only as far as all inputs of their examples do."""
        if self._has_ids_alone:
            return self._sequences
        return [np.full(length, number) for number, length in enumerate(self.examples.lengths)]

    @cached_property
    def _has_ids_alone(self) -> bool:
        return self._token_fields.keys() == {"input_ids"} and not self._has_own_positions

    @cached_property
    def _has_own_positions(self) -> bool:
        return self.examples.has_other_positions(self.plan.choice.rules.first_position)

    @cached_property
    def _row_labels(self) -> torch.Tensor | None:
        return self.call.get("labels") if labels_whole_rows(self.plan.choice.rules) else None

    @cached_property
    def _token_fields(self) -> Batch:
        tensors = {name: value for name, value in self.call.items() if getattr(value, "ndim", 0)}
        others = {"attention_mask", *PACKING_COLUMNS}
        return {name: value for name, value in tensors.items() if name not in others and value is not self._row_labels}


def _sum_of_tensors(first: object, *others: torch.Tensor) -> object:
    return sum(others, first) if isinstance(first, torch.Tensor) else first
