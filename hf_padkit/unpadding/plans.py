"""Finds how `unpad` runs a model: the fastest strategy for its backbone under which the whole model is right."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_padkit.engine.audit import Audit
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_sharing, safe_strategies
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.saving_trials import prefix_tree
from hf_padkit.engine.probe.session import Probe, Trial, trial
from hf_padkit.engine.probe.single_runs import BatchRun
from hf_padkit.engine.strategies.compact import COMPACT
from hf_padkit.engine.strategies.flat import COMPILED_FLAT_ROW, FLAT_ROW
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, RIGHT_PADDING, SINGLE_EXAMPLES, padding_on
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Wish
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Kind
from hf_padkit.models.conditions import conditions_key, facts_of, is_sharded
from hf_padkit.models.introspection import backbone_of, config_of, image_tokens_of, main_output, takes
from hf_padkit.models.length_dependence import faults_of_a_wide_row, length_faults_of
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.running_pass import running_with, setting
from hf_padkit.models.state import given_up_for
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array
from hf_padkit.unpadding.calls import UnpadPlan
from hf_padkit.unpadding.unpadder import Unpadder, on_trial

# Training and evaluation, with an adapter on and off, inside an autocast and outside.
_MOST_PLANS = 8


@dataclass(eq=False)
class Plans:
    """Looking a plan up takes one walk over the modules, where making it again from the verdicts would take several."""

    model: PreTrainedModel
    share_prefixes: Wish
    _known: dict[Hashable, UnpadPlan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._backbone = backbone_of(self.model)

    def first(self) -> UnpadPlan:
        """Raises for a model on which no padded batch can be made right in one pass."""
        plan = self.current()
        rules, inner = plan.head_rules, plan.choice.rules
        needs_several_passes = plan.choice.strategy in (EQUAL_LENGTHS, SINGLE_EXAMPLES) and not plan.needs_token_types
        if needs_several_passes and not given_up_for(self.model):  # what an audit fell back to goes on working
            obstacles = plan.choice.obstacles
            cause = obstacles.get(RIGHT_PADDING) or next(iter(obstacles.values()))
            if not rules.equal.safe and rules.equal.cause != "unknown":
                cause = Obstacle(f"{rules.equal.reason} ({rules.equal.cause})")
            raise PadkitError(f"{rules.name} cannot be unpadded: {cause.reason}. {rules.advice('right')}")
        if self.share_prefixes is True:
            sharing = plan.choice.with_needs(training=False, shared_fraction=1)
            if not sharing.strategy.shares_prefixes:
                cause = obstacle_to_sharing(sharing)
                raise PadkitError(f'{inner.name} cannot share beginnings: {cause.reason}. Use share_prefixes="auto".')
        return plan

    def current(self) -> UnpadPlan:
        facts, training = facts_of(self._backbone), self._backbone.training
        if (key := (state := conditions_key(self.model), facts, training, *given_up_for(self.model))) in self._known:
            return self._known[key]
        plan = _plan_for(self.model, self._needs(training))
        if not plan.choice.rules.measured and self._known:
            # It was sharded since, and no proxy model can be built. What the real one showed still holds.
            before = next(reversed(self._known.values()))
            plan = replace(before, choice=replace(before.choice, facts=facts).with_needs(training=training))
        plan = replace(plan, audit=None if is_sharded(self.model) else Audit(self._backbone, key=state))
        verdicts = (*plan.choice.rules.verdicts.values(), *plan.head_rules.verdicts.values())
        if all(verdict.lasting for verdict in verdicts):
            self._known = dict([*self._known.items()][1 - _MOST_PLANS :]) | {key: plan}
        return plan

    def _needs(self, training: bool) -> Needs:
        # The caller's batch is one pass, so a tree cannot be kept narrow.
        faults = faults_of_a_wide_row(length_faults_of(config_of(self.model)))
        too_wide = Obstacle(f"{faults[0].reason} (length_dependent)") if faults else None
        wish: Wish = "auto" if self.share_prefixes else False
        return Needs(training=training, share_prefixes=wish).without(flat_row=too_wide, tree=too_wide)


def _plan_for(model: PreTrainedModel, needs: Needs) -> UnpadPlan:
    backbone, ruled_out = backbone_of(model), dict[str, Obstacle]()
    rules = rules_for(model, [trials.first_label_unused, trials.equal, trials.positions])
    sides: list[Kind | None] = ["right", "left"] if rules.output == "example" else [None]
    for choice in _strategies_of_one_pass(backbone, needs, has_adapters=hasattr(model, "peft_config")):
        for side in sides if choice.strategy.name not in ruled_out else ():
            plan = UnpadPlan(choice, rules, side)
            trial = Trial(f"unpad by {choice.strategy.name}, {side}", partial(_whole_model, plan), "an unpadded batch")
            if (verdict := rules_for(model, [trial]).verdict(trial.name)).safe:
                return replace(plan, choice=_with_sharing(backbone, choice, ruled_out))
            rules = rules.with_verdicts({trial.name: verdict})
        ruled_out.setdefault(choice.strategy.name, Obstacle(verdict.reason))
    choice = next(safe_strategies(backbone, replace(needs, share_prefixes=False).without(**ruled_out)))
    has_token_types = bool(image_tokens_of(model)) and takes(model, "token_type_ids")
    needs_token_types = has_token_types and rules_for(model, [token_types]).verdict(token_types.name).safe
    return UnpadPlan(choice, rules, needs_token_types=needs_token_types)


def _strategies_of_one_pass(backbone: PreTrainedModel, needs: Needs, *, has_adapters: bool) -> Iterator[StrategyChoice]:
    """A flat row that is slower than padding still beats a pass for each length."""
    also = [*trials.PADDING, prefix_tree, *[trials.left] * has_adapters]
    for wish in (needs.padding_free, True):
        for choice in safe_strategies(backbone, replace(needs, padding_free=wish), also=also):
            if choice.strategy in (EQUAL_LENGTHS, SINGLE_EXAMPLES):
                break
            yield choice


def _with_sharing(backbone: PreTrainedModel, choice: StrategyChoice, ruled_out: dict[str, Obstacle]) -> StrategyChoice:
    """Runs the trials that rows with a common beginning will need."""
    needs = choice.needs.without(**ruled_out)
    if obstacle := ruled_out.get(FLAT_ROW.name) or ruled_out.get(COMPILED_FLAT_ROW.name):
        needs = needs.without(tree=obstacle)
    if obstacle := ruled_out.get(COMPACT.name):
        needs = needs.without(compact=obstacle)
    for gradients in (True, False):
        sharing = next(safe_strategies(backbone, replace(needs, shared_fraction=1, gradients=gradients)))
    return sharing.with_needs(shared_fraction=0)


@trial()
def token_types(probe: Probe) -> Verdict:
    """Tries right padding with token types, which PaliGemma makes its mask from."""

    def run(examples: Sequence[Array]) -> list[torch.Tensor]:
        layout = RIGHT_PADDING.layout(examples)
        types = np.concatenate([np.arange(length) // 2 > 0 for length in layout.lengths]).astype(np.int64)
        ids = layout.place(np.concatenate(examples), probe.inputs.tokens(1)[0])
        outputs = probe.inputs.run(ids, layout.mask() | {"token_type_ids": layout.place(types, 0)})
        return layout.split(main_output(outputs))

    examples = probe.singles.examples
    reference = probe.inputs.reference(lambda: [run([example])[0] for example in examples], probe.rounding)
    return Verdict() if reference.agrees(run(examples)) else Verdict("padding_leaks", "it reads its padding")


def _whole_model(plan: UnpadPlan, probe: Probe) -> Verdict:
    """Tries the whole model's outputs and loss on batches that are padded as a caller would pad them."""
    singles, unpadder = probe.singles, Unpadder(probe.model, plan, lambda: plan)
    with ExitStack() as stack:
        for patch in unpadder.patch():
            stack.callback(patch.remove)
        with setting(on_trial, unpadder), running_with(bypasses_unpad=False):
            runs = [_run_padded(probe, side) for side in ("right", "left")]
    if not all(singles.reference.agrees(run.results) and not singles.pooler_caveat(run.outputs) for run in runs):
        return Verdict("padding_leaks", "without its padding, a batch gives other results than its rows alone")
    first, second = (_loss_in(run.outputs) for run in runs)
    if not singles.reference.explains(largest_gap([first], [second])):
        return Verdict("padding_leaks", "its loss depends on the padding")
    return Verdict()


def _run_padded(probe: Probe, side: Kind) -> BatchRun:
    singles, rules = probe.singles, probe.rules
    layout, tokens = padding_on(side).layout(singles.examples), np.concatenate(singles.examples)
    arguments = layout.mask()
    if singles.targets:
        arguments["decoder_input_ids"] = np.stack(singles.targets)
    if rules.task.labels_each_token:
        arguments["labels"] = layout.place(tokens if rules.task.scores == "vocabulary" else tokens * 0, IGNORED)
    outputs = probe.inputs.run(layout.place(tokens, probe.inputs.tokens(1)[0]), arguments)
    logits = main_output(outputs)
    return BatchRun(layout.split(logits) if rules.output == "tokens" else list(logits), outputs)


def _loss_in(outputs: ModelOutput) -> torch.Tensor:
    with suppress(KeyError, TypeError):
        loss: torch.Tensor = outputs["loss"].reshape(1)
        return loss
    return torch.zeros(1)
