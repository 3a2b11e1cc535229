"""The one choice among strategies, for every entry point: the fastest that has no obstacle and passes its trials."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from hf_padkit.engine.probe.cache import Measure, rules_for
from hf_padkit.engine.probe.session import Trial
from hf_padkit.engine.probe.trials import no_noise_in_training, trials_of
from hf_padkit.engine.strategies.ranking import STRATEGIES
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Strategy
from hf_padkit.errors import PadkitWarning
from hf_padkit.models.conditions import ModelFacts, facts_of
from hf_padkit.models.model_rules import NOT_TRIED, ModelRules, Verdict

Candidates = Mapping[Strategy, Sequence[Trial]]
"""Strategies, fastest first, each with its trials. Generation offers its routes in place of the usual ones."""


@dataclass(frozen=True)
class StrategyChoice:
    """The chosen strategy, with all that it takes to choose again. DataLoader workers can, since it holds no model."""

    strategy: Strategy
    rules: ModelRules
    facts: ModelFacts
    needs: Needs
    obstacles: Mapping[Strategy, Obstacle]
    """Why each faster strategy was not taken."""

    @property
    def is_provisional(self) -> bool:
        """Whether a faster strategy was passed over only because it has not been tried."""
        return any(obstacle.reason == NOT_TRIED.reason for obstacle in self.obstacles.values())

    def with_needs(self, **changes: Any) -> "StrategyChoice":
        """Choose again from what has been measured. A strategy that has not been tried counts as unsafe."""
        return self.for_needs(replace(self.needs, **changes))

    def without(self, **obstacles: Obstacle | None) -> "StrategyChoice":
        return self.for_needs(self.needs.without(**obstacles))

    def for_needs(self, needs: Needs) -> "StrategyChoice":
        return next(_safe_strategies(self.facts, self.rules, needs, None))

    def with_rules(self, rules: ModelRules) -> "StrategyChoice":
        return replace(self, rules=_keeping_failures(rules, self.rules)).with_needs()


def choose_strategy(
    model: nn.Module,
    needs: Needs,
    *,
    also: Iterable[Trial] = (),
    measure: Measure | None = None,
    among: Candidates | None = None,
) -> StrategyChoice:
    """Run only the trials that the choice needs, and those of `also` in the same probe."""
    choices = safe_strategies(model, needs, also=also, measure=measure, among=among)
    choice = last = next(choices)
    while last.strategy.verdict(last.rules).unsafe_tokens and not needs.sequences:
        last = next(choices)  # for the rows to come that hold such a token
    choice, rules = replace(choice, rules=last.rules), last.rules
    needs_equal_lengths = choice.strategy.batches and not choice.strategy.mixes_lengths
    if needs_equal_lengths and not rules.measured and rules.input_name == "input_ids":
        message = f"{rules.name} gets only rows of equal length in a batch, which is much slower: {rules.right.reason}."
        warnings.warn(message, PadkitWarning, stacklevel=2)
    return choice


def safe_strategies(
    model: nn.Module,
    needs: Needs,
    *,
    also: Iterable[Trial] = (),
    measure: Measure | None = None,
    among: Candidates | None = None,
) -> Iterator[StrategyChoice]:
    """Yield every safe strategy, fastest first, for a caller that has a further trial of its own."""
    measure = partial(measure or partial(rules_for, model), tuple(also))
    return _safe_strategies(facts_of(model), rules_for(model, ()), needs, measure, among)


def _safe_strategies(
    facts: ModelFacts, rules: ModelRules, needs: Needs, measure: Measure | None, among: Candidates | None = None
) -> Iterator[StrategyChoice]:
    obstacles: dict[Strategy, Obstacle] = {}
    among = among or {strategy: trials_of(strategy) for strategy in STRATEGIES}
    applicable = [strategy for strategy in among if strategy.applies(facts, needs)]
    for strategy in applicable:
        obstacle = _ruled_out(strategy, needs) or _obstacle_of_adapters(strategy, facts)
        if obstacle := obstacle or strategy.obstacle(facts, rules, needs):
            obstacles[strategy] = obstacle
    candidates = [strategy for strategy in applicable if strategy not in obstacles]

    def measured(alternatives: Sequence[Sequence[Trial]]) -> ModelRules:
        return _keeping_failures(measure(alternatives=alternatives), rules) if measure else rules

    # Processes that measure together must ask equally often, so nothing here depends on what is cached.
    for place, strategy in enumerate(candidates):
        rules = measured([among[other] for other in candidates[place:]])
        verdict = _verdict_for(strategy, rules, needs)
        if (token := rules.unsafe_token_in(verdict, needs.sequences)) is not None:
            verdict = Verdict("unknown", f"a row holds the special token {token}, which it then treats otherwise")
        if verdict.safe and strategy.shares_prefixes and needs.training and needs.share_prefixes is not True:
            rules = measured([[no_noise_in_training]])
            verdict = rules.verdict(no_noise_in_training.name)
        if verdict.safe:
            faster = applicable[: applicable.index(strategy)]
            yield StrategyChoice(
                strategy, rules, facts, needs, {other: obstacles[other] for other in faster if other in obstacles}
            )
        else:
            obstacles[strategy] = _obstacle_from(strategy, verdict)


def _ruled_out(strategy: Strategy, needs: Needs) -> Obstacle | None:
    return next(filter(None, map(needs.ruled_out.get, (strategy.name, *strategy.traits))), None)


def _obstacle_of_adapters(strategy: Strategy, facts: ModelFacts) -> Obstacle | None:
    if facts.activated_adapter and strategy.skips_padding:
        return Obstacle("its activated LoRA looks for the invocation tokens in each row of the batch")
    return None


def _keeping_failures(newer: ModelRules, older: ModelRules) -> ModelRules:
    """The cache holds neither a passing error nor what failed on another process, but one choice must keep to them."""
    return newer.with_verdicts({name: verdict for name, verdict in older.verdicts.items() if not verdict.safe})


def _verdict_for(strategy: Strategy, rules: ModelRules, needs: Needs) -> Verdict:
    if needs.images and strategy.batches:
        return rules.with_images(strategy.name)
    return strategy.verdict(rules)


def _obstacle_from(strategy: Strategy, verdict: Verdict) -> Obstacle:
    reason = verdict.reason if verdict.cause == "unknown" else f"{verdict.reason} ({verdict.cause})"
    return Obstacle(reason, strategy.remedy(verdict))


def obstacle_to_sharing(choice: StrategyChoice) -> Obstacle:
    """Return why prefix sharing is off."""
    return _most_telling(choice, [strategy for strategy in choice.obstacles if strategy.shares_prefixes])


def obstacle_to_skipping_padding(choice: StrategyChoice) -> Obstacle:
    """Return why the padding is computed."""
    unshared = (strategy for strategy in choice.obstacles if not strategy.shares_prefixes)
    return _most_telling(choice, [strategy for strategy in unshared if strategy.skips_padding])


def _most_telling(choice: StrategyChoice, strategies: Sequence[Strategy]) -> Obstacle:
    """The slowest strategy asks the least of a model, so its obstacle counts, unless only a flat row may be taken."""
    is_flat_or_nothing = choice.needs.padding_free is True or "compact" in choice.needs.ruled_out
    return choice.obstacles[strategies[0 if is_flat_or_nothing else -1]]
