"""Finds how `unpad` runs a model: the fastest strategy for its backbone under which the whole model is right."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_padkit.compat.accelerate_internals import autocast_inside
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_sharing, safe_strategies
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.session import BatchRun, Probe, Trial, trial
from hf_padkit.engine.probe.single_runs import MadeUp
from hf_padkit.engine.strategies.padded import RIGHT_PADDING, padding_on
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Wish
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Kind
from hf_padkit.models.conditions import conditions_key, facts_of, is_sharded
from hf_padkit.models.introspection import backbone_of, config_of, image_tokens_of, looks_ahead, main_output, takes
from hf_padkit.models.length_dependence import faults_of_a_wide_row, length_faults_of
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.running_pass import reading_the_model_once, running_with
from hf_padkit.models.state import given_up_for
from hf_padkit.models.tolerance import largest_gap
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array
from hf_padkit.unpadding.calls import UnpadPlan
from hf_padkit.unpadding.patching import patch_for_now
from hf_padkit.unpadding.unpadder import Unpadder, expecting_autocast

# Training and evaluation, with an adapter on and off, inside an autocast and outside.
_MOST_PLANS = 8
# The whole model is tried without sharing. Where that fails, so would the same layout with sharing.
_FAIL_WITH = {"flat_row": "tree", "compact": "compact"}


@dataclass(eq=False)
class Plans:
    """One model's plans. Looking one up takes a single walk over the modules."""

    model: PreTrainedModel
    share_prefixes: Wish
    _known: dict[Hashable, UnpadPlan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._backbone = backbone_of(self.model)

    def first(self) -> UnpadPlan:
        """Return the first plan, or raise for a model on which no padded batch can be made right in one pass."""
        # Some kernels refuse float32, so that the model only ever runs under an autocast.
        for autocast in (autocast_inside(self.model), torch.bfloat16):
            with expecting_autocast(self.model, autocast):
                if (plan := self.current()).choice.rules.measured:
                    self._require_what_was_asked_for(plan)
                    return plan
        self._require_what_was_asked_for(plan)
        return plan

    def choices(self, *, training: bool) -> tuple[StrategyChoice, StrategyChoice]:
        """Return the strategy for rows that share nothing, and that for rows which begin alike."""
        plan = self.first()
        needs = replace(plan.choice.needs, training=training)
        unshared, shared = (plan.choice_for(self._backbone, replace(needs, shared_fraction=part)) for part in (0, 1))
        return unshared, shared

    def current(self) -> UnpadPlan:
        """Return the plan for the model as it is now."""
        with reading_the_model_once():
            state, facts, training = conditions_key(self.model), facts_of(self._backbone), self._backbone.training
            if (key := (state, facts, training, *given_up_for(self.model))) in self._known:
                return self._known[key]
            plan = _plan_for(self.model, self._needs(training))
            if not plan.choice.rules.measured and is_sharded(self.model) and self._known:
                # No proxy model can be built. What the real one showed before it was sharded still holds.
                before = next(reversed(self._known.values()))
                plan = replace(before, choice=replace(before.choice, facts=facts).with_needs(training=training))
            plan.audit_key = None if is_sharded(self.model) else state
        verdicts = (*plan.choice.rules.verdicts.values(), *plan.head_rules.verdicts.values())
        if all(verdict.lasting for verdict in verdicts):
            self._known = dict([*self._known.items()][1 - _MOST_PLANS :]) | {key: plan}
        return plan

    def _needs(self, training: bool) -> Needs:
        # The caller's batch is one pass, so a tree cannot be kept narrow.
        faults = faults_of_a_wide_row(length_faults_of(config_of(self.model)))
        too_wide = Obstacle(f"{faults[0].reason} (length_dependent)") if faults else None
        unshareable = Obstacle("its tokens see those that follow them") if looks_ahead(self.model) else None
        needs = Needs(training=training, share_prefixes="auto" if self.share_prefixes else False)
        return needs.without(flat_row=too_wide, tree=too_wide, sharing=unshareable)

    def _require_what_was_asked_for(self, plan: UnpadPlan) -> None:
        choice, name = plan.choice, plan.head_rules.name
        # What an audit fell back to goes on working.
        is_served = choice.strategy.mixes_lengths or plan.needs_token_types or plan.reads_its_padding
        if not (is_served or given_up_for(self.model)):
            rules = rules_for(self.model, [trials.equal])
            cause = choice.obstacles.get(RIGHT_PADDING) or next(iter(choice.obstacles.values()))
            if not rules.equal.safe and rules.equal.cause != "unknown":
                cause = Obstacle(f"{rules.equal.reason} ({rules.equal.cause})")
            raise PadkitError(f"{name} cannot be unpadded: {cause.reason}. {rules.advice('right')}")
        if self.share_prefixes is True:
            sharing = plan.choice_for(self._backbone, replace(choice.needs, training=False, shared_fraction=1))
            if not sharing.strategy.shares_prefixes:
                cause = obstacle_to_sharing(sharing)
                raise PadkitError(f'{name} cannot share beginnings: {cause.reason}. Use share_prefixes="auto".')


def _plan_for(model: PreTrainedModel, needs: Needs) -> UnpadPlan:
    ruled_out, failures = dict[str, Obstacle](), dict[str, Verdict]()
    for choice in _choices_of_one_pass(model, needs):
        if choice.strategy.name in ruled_out:
            continue
        allowed = choice.without(**ruled_out)
        for side in ("right", "left"):
            name = f"unpad by {choice.strategy.name}, {side}"
            whole_model = Trial(name, partial(_whole_model, allowed, side), "an unpadded batch")
            rules = rules_for(model, [trials.first_label_unused, whole_model]).with_verdicts(failures)
            if (verdict := rules.verdict(name)).safe:
                return UnpadPlan(allowed, rules, side)
            failures[name] = verdict
            if rules.output != "example":
                break
        alike = (_FAIL_WITH[trait] for trait in choice.strategy.traits if trait in _FAIL_WITH)
        ruled_out = dict.fromkeys((choice.strategy.name, *alike), Obstacle(verdict.reason)) | ruled_out
    choice = next(safe_strategies(backbone_of(model), replace(needs, share_prefixes=False).without(**ruled_out)))
    has_token_types = bool(image_tokens_of(model)) and takes(model, "token_type_ids")
    rules = rules_for(model, [trials.first_label_unused, trials.right, trials.equal, *[token_types] * has_token_types])
    return UnpadPlan(
        choice,
        rules.with_verdicts(failures),
        needs_token_types=rules.verdict(token_types.name).safe,
        reads_its_padding=rules.right.safe and bool(rules.right.reason),
    )


def _choices_of_one_pass(model: PreTrainedModel, needs: Needs) -> Iterator[StrategyChoice]:
    """Yield the backbone's safe strategies. A flat row that is slower than padding beats a pass for each length."""
    # A batch keeps its padding if it holds images, or if an adapter has been told where its tokens are.
    also = [trials.right] if image_tokens_of(model) or takes(model, "pixel_values") else []
    also += [trials.right, trials.left] if hasattr(model, "peft_config") else []
    for wish in (needs.padding_free, True):
        choices = safe_strategies(backbone_of(model), replace(needs, padding_free=wish), also=also)
        yield from takewhile(lambda choice: choice.strategy.mixes_lengths, choices)


@trial()
def token_types(probe: Probe) -> Verdict:
    """Try right padding with token types, which PaliGemma makes its mask from."""

    def run(examples: Sequence[Array]) -> list[torch.Tensor]:
        layout = RIGHT_PADDING.layout(examples)
        types = np.concatenate([np.arange(length) // 2 > 0 for length in layout.lengths]).astype(np.int64)
        ids = layout.place(np.concatenate(examples), probe.inputs.tokens(1)[0])
        outputs = probe.inputs.run(ids, layout.mask() | {"token_type_ids": layout.place(types, 0)})
        return layout.split(main_output(outputs))

    examples = probe.singles.examples
    reference = probe.inputs.reference(lambda: [run([example])[0] for example in examples], probe.rounding)
    return Verdict() if reference.agrees(run(examples)) else Verdict("padding_leaks", "it reads its padding")


def _whole_model(choice: StrategyChoice, side: Kind, probe: Probe) -> Verdict:
    """Try the whole model's outputs and loss on batches that are padded as a caller would pad them."""
    singles = probe.singles
    plan = UnpadPlan(choice, probe.rules, side)
    batch, alone = [singles.another(0), singles.plain, singles.another(2)], singles.alone(singles.plain)
    with ExitStack() as stack:
        for module, handler in Unpadder(probe.model, plan, lambda: plan).handlers().items():
            stack.enter_context(patch_for_now(module, handler))
        stack.enter_context(running_with(bypasses_unpad=False, head_call=None))
        runs = [_run_padded(probe, batch, padded_side) for padded_side in ("right", "left")]
    if not all(alone.agrees(run.results) and not singles.pooler_caveat(batch, run.outputs) for run in runs):
        return Verdict("padding_leaks", "without its padding, a batch gives other results than its rows alone")
    first, second = (_loss_in(run.outputs) for run in runs)
    if not alone.explains(largest_gap([first], [second])):
        return Verdict("padding_leaks", "its loss depends on the padding")
    return Verdict()


def _run_padded(probe: Probe, batch: Sequence[MadeUp], side: Kind) -> BatchRun:
    rules, examples = probe.rules, [example.inputs for example in batch]
    layout, tokens = padding_on(side).layout(examples), np.concatenate(examples)
    arguments = layout.mask()
    if (target := probe.singles.target) is not None:
        arguments["decoder_input_ids"] = np.tile(target, (len(batch), 1))
    if rules.task.labels_each_token:
        arguments["labels"] = layout.place(tokens if rules.task.scores == "vocabulary" else tokens * 0, IGNORED)
    outputs = probe.inputs.run(layout.place(tokens, probe.inputs.tokens(1)[0]), arguments)
    logits = main_output(outputs)
    return BatchRun((layout.split(logits) if rules.output == "tokens" else list(logits))[1:2], outputs, layout)


def _loss_in(outputs: ModelOutput) -> torch.Tensor:
    with suppress(KeyError, TypeError):
        loss: torch.Tensor = outputs["loss"].reshape(1)
        return loss
    return torch.zeros(1)
