"""Plans padkit's own passes: which strategy each example gets, and which examples share a pass."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.choice import Candidates, StrategyChoice, choose_strategy
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import ImageTrial, measure_with_images
from hf_padkit.engine.probe.session import Trial
from hf_padkit.engine.probe.trials import same_bits_trial, sparse_head
from hf_padkit.engine.processes import digest_of
from hf_padkit.engine.strategies.cached_prefixes import CACHED_PER_POSITION
from hf_padkit.engine.strategies.flat import fit_a_flat_row
from hf_padkit.engine.strategies.padded import SINGLE_EXAMPLES
from hf_padkit.engine.strategies.pass_size import PassSize, pass_size_for
from hf_padkit.engine.strategies.sharing import hold_ids_alone, shareable_fraction, sharing_keys
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy, ids_of
from hf_padkit.errors import PadkitWarning
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.image_reuse import ImageReuse, image_encoder_of
from hf_padkit.models.length_dependence import faults_of_a_wide_row
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.prefixes import (
    distinct_tokens,
    shared_fraction,
    shared_lengths,
    split_sharing,
    split_to_fit_padded,
)
from hf_padkit.planning.splitting import split_cheapest, split_further
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.images import IMAGES

# Every tree computes its first example whole, so a long beginning needs room for many examples after it.
_EXAMPLES_PER_BEGINNING = 8
# What mixes tokens still runs on the padded batch, and so its memory goes by that.
_PADDED_PER_DISTINCT = 4
_LARGEST_WHOLE_TREE = 32768
# A lone input of so few tokens runs as it is. A longer one may save memory by padkit's attention and the sparse head.
_NOT_WORTH_A_TRIAL = 128

_NEEDS_NO_LAYOUT = Obstacle("one short input needs no layout")
NEEDS_ITS_OWN_ROW = Obstacle("a row has holes in its mask, positions of its own, or pixels for the whole row")


@dataclass(frozen=True)
class Workload:
    """The examples as the planning sees them, and the way from any group of them to a pass."""

    lengths: Ints
    budget: Budget
    pass_cost: float
    lay_out: Callable[[Ints], Pass]
    classes: Ints | None = None
    """Only examples of one class may share a pass."""
    ids: Sequence[Ints] | None = None
    """These are given where passes share beginnings, so that the budget counts distinct positions."""
    most_padded: int | None = None
    """Where passes that share beginnings are padded, they hold at most this many positions."""

    def passes(self, members: Ints | None = None) -> Iterator[Pass]:
        """Yields the cheapest passes over these examples, or over all. Each is laid out only when it is its turn."""
        members = np.arange(len(self.lengths)) if members is None else members
        classes = None if self.classes is None else self.classes[members]
        if self.ids is not None and len(members):
            ids = [self.ids[at] for at in members]
            groups = split_sharing(ids, self.budget.room(), classes)
            groups = [part for group in groups for part in self._fitting_padded(members, group)]
        else:
            groups = split_cheapest(self.lengths[members], self.budget, pass_cost=self.pass_cost, classes=classes)
        return (self.lay_out(members[group]) for group in groups)

    def _fitting_padded(self, members: Ints, group: Ints) -> list[Ints]:
        if self.most_padded is None or self.ids is None:
            return [group]
        shared = shared_lengths([self.ids[at] for at in members[group]])
        return split_to_fit_padded(group, shared, self.lengths[members[group]], self.most_padded)

    def halve(self, one: Pass) -> Iterator[Pass]:
        return map(self.lay_out, split_further([np.array(one.numbers)], self.lengths, 2))


@dataclass(frozen=True, kw_only=True)
class Planner:
    """It regroups examples freely. It holds no model, so DataLoader workers can run it."""

    collation: Collation
    choice: StrategyChoice
    pass_size: PassSize
    max_batch_tokens: int | None = None
    batch_size: int | None = None
    """Without `max_batch_tokens`, no pass is larger than a padded batch of this many rows."""
    fields: frozenset[str] | None = None
    """Only these fields may reach the model. None lets all through."""
    seed: int = 0
    is_settled: bool = False
    """Whether the choice holds for any examples, so that none is made for each workload."""

    @property
    def rules(self) -> ModelRules:
        return self.choice.rules

    def with_choice(self, choice: StrategyChoice) -> Self:
        return replace(self, choice=choice, collation=replace(self.collation, rules=choice.rules))

    def prepare(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Example]:
        seeds = None
        if self.collation.task.masks_tokens:  # so that neither the grouping nor a resume changes the masks
            streams = (np.random.SeedSequence([self.seed, epoch, number]) for number in numbers)
            seeds = [int(stream.generate_state(1, np.uint64)[0] >> 2) for stream in streams]
        return self.collation.prepare(rows, seeds=seeds, numbers=numbers)

    def lengths(self, rows: Sequence[object], numbers: Sequence[int]) -> Ints:
        examples = self.prepare(rows, numbers)
        firsts = np.flatnonzero([not example.document for example in examples])
        lengths: Ints = np.add.reduceat(self.collation.lengths(examples), firsts)
        for at, (first, end) in enumerate(pairwise([*firsts, len(examples)])):
            if examples[first].is_a_branch and self.choice.strategy.shares_prefixes:
                lengths[at, 0] = distinct_tokens(ids_of(examples[first:end]))
        return lengths

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        return self.passes_over(self.prepare(rows, numbers, epoch))

    def passes_over(self, examples: Sequence[Example]) -> list[Pass]:
        return list(self.workload(examples, numbers_of(examples)).passes()) if examples else []

    def workload(self, examples: Sequence[Example], numbers: Sequence[int]) -> Workload:
        lengths = self.collation.lengths(examples)
        main, strategies = self._strategies_for(examples)
        is_ordered = main.kind == "flat" or main.shares_prefixes
        sequences = sharing_keys(examples, has_decoder=self.rules.encoder_decoder) if is_ordered else []

        def lay_out(members: Ints) -> Pass:
            strategy = strategies[members[0]]
            if strategy.kind == "flat":
                members = members[strategy.order([sequences[at] for at in members])]
            else:
                members = members[np.argsort(-lengths[members, 0], kind="stable")]
            return self.lay_out([examples[at] for at in members], [numbers[at] for at in members], strategy)

        classes = self._classes(examples, strategies, lengths)
        if main.shares_prefixes:
            # A cut through a chat's branches would compute its trunk twice.
            distinct, padded = (0, 0) if self.max_batch_tokens else _largest_tree(examples, sequences)
            budget = Budget(max_tokens=self._most_distinct_tokens(sequences, lengths, distinct), padding_free=True)
            work = Workload(lengths, budget, self.pass_size.pass_cost, lay_out, classes, sequences)
            if main.kind == "flat":
                return work
            most_padded = self._most_positions(_PADDED_PER_DISTINCT * budget.room(), lengths)
            return replace(work, most_padded=max(most_padded, padded))
        sizes = self._padded_sizes(lengths)
        budget = Budget(max_tokens=self._most_positions(self.pass_size.tokens, sizes), padding_free=main.kind == "flat")
        return Workload(sizes, budget, self.pass_size.pass_cost, lay_out, classes)

    def lay_out(self, examples: Sequence[Example], numbers: list[int], strategy: Strategy) -> Pass:
        one = strategy.lay_out(self.collation, examples, numbers)
        inputs = {name: value for name, value in one.inputs.items() if self.fields is None or name in self.fields}
        return replace(one, inputs=inputs | _adapter_argument(examples, one), examples=examples)

    def single_pass(self, example: Example, number: int) -> Pass:
        """Lays one example out without any padding, whatever widths were asked for."""
        unpadded = replace(self.collation, padding="longest", pad_to_multiple_of=None)
        return replace(self, collation=unpadded).lay_out([example], [number], SINGLE_EXAMPLES)

    def _strategies_for(self, examples: Sequence[Example]) -> tuple[Strategy, list[Strategy]]:
        """Gives the strategy that the budget goes by, and the strategy of each example."""
        has_images = [IMAGES in example for example in examples]
        if self.is_settled:
            return self.choice.strategy, [self.choice.strategy] * len(examples)
        if self.choice.needs.bitwise:
            # An example's strategy must not depend on the other examples.
            main = self.choice.strategy
            return main, [main if self._keeps_its_bits(one) else SINGLE_EXAMPLES for one in examples]
        text = self.choice.for_needs(needs_of(examples, self.choice.needs, self.rules))
        if not any(has_images):
            return text.strategy, [text.strategy] * len(examples)
        for_images = text.with_needs(images=True).strategy
        if text.strategy.kind == "flat" and for_images != text.strategy and for_images.batches:
            text = text.with_needs(padding_free=False)
        return text.strategy, [for_images if shown else text.strategy for shown in has_images]

    def _keeps_its_bits(self, example: Example) -> bool:
        verdict = self.choice.strategy.verdict(self.rules)
        is_plain = self.rules.unsafe_token_in(verdict, ids_of([example])) is None
        return is_plain and IMAGES not in example and fit_a_flat_row([example])

    def _classes(self, examples: Sequence[Example], strategies: Sequence[Strategy], lengths: Ints) -> Ints | None:
        """Examples share a pass only if they have one strategy and one adapter, and that strategy lets them."""
        kinds = [(strategy, example.adapter) for strategy, example in zip(strategies, examples, strict=True)]
        distinct, needs = list(dict.fromkeys(kinds)), self.choice.needs
        if len(distinct) == 1:
            return strategies[0].classes(self.rules, lengths, needs)
        classes = np.zeros(len(examples), dtype=np.int64)
        for number, kind in enumerate(distinct):
            members = np.array([own == kind for own in kinds])
            within = kind[0].classes(self.rules, lengths[members], needs)
            classes[members] = number * len(examples) + (0 if within is None else within)
        return classes

    def _padded_sizes(self, lengths: Ints) -> Ints:
        if self.collation.padding == "max_length":
            lengths = np.maximum(lengths, self.collation.cut_at or 0)
        return Budget(multiple=self.collation.pad_to_multiple_of).rounded(lengths)

    def _most_positions(self, fastest: int, sizes: Ints) -> int:
        if self.max_batch_tokens is not None:
            return self.max_batch_tokens
        return min(fastest, self.batch_size * int(sizes.max(0).sum())) if self.batch_size else fastest

    def _most_distinct_tokens(self, sequences: Sequence[Ints], lengths: Ints, least: int) -> int:
        beginning = int(lengths.mean() * shared_fraction(sequences))
        fastest = max(self.pass_size.tokens, _EXAMPLES_PER_BEGINNING * min(self.pass_size.tokens, beginning))
        thresholds = [fault.threshold for fault in faults_of_a_wide_row(self.rules.length_faults)]
        return max(1, min([max(self._most_positions(fastest, lengths), least), *thresholds]))


def _largest_tree(examples: Sequence[Example], sequences: Sequence[Ints]) -> tuple[int, int]:
    """Return the most distinct tokens and the most padded positions that the branches of one chat have."""
    trees: dict[int, list[Ints]] = defaultdict(list)
    for example, sequence in zip(examples, sequences, strict=True):
        trees[example.number] += [sequence] * example.is_a_branch
    distinct = (distinct_tokens(own) for own in trees.values())
    padded = (len(own) * max(map(len, own), default=0) for own in trees.values())
    return min(max(distinct), _LARGEST_WHOLE_TREE), min(max(padded), _LARGEST_WHOLE_TREE)


def _adapter_argument(examples: Sequence[Example], one: Pass) -> Batch:
    if examples[0].adapter is None or one.layout is None:
        return {}
    return {"adapter_names": [examples[0].adapter] * one.layout.shape[0]}


def numbers_of(examples: Sequence[Example]) -> list[int]:
    """The documents of a packed row all have its number."""
    return [example.number for example in examples]


def reuse_of_images(model: nn.Module, collation: Collation, examples: Sequence[Example]) -> ImageReuse | None:
    """Return None unless some image occurs twice, and the model gives the same for images encoded one by one."""
    shown = [example[IMAGES] for example in examples if IMAGES in example]
    if len(shown) < 2 or any(one.adapter for one in examples) or image_encoder_of(model) is None or is_sharded(model):
        return None
    digests = [digest_of(image) for images in shown for image in images.sources or [images.load()]]
    if len(set(digests)) == len(digests) or not (images := ImageTrial.of(collation, examples)):
        return None
    return ImageReuse(model) if rules_for(model, [trial := images.reuse()]).verdict(trial.name).safe else None


def needs_of(examples: Sequence[Example], given: Needs, rules: ModelRules) -> Needs:
    """Return the caller's needs together with those of the examples."""
    insists, may_share, fraction = given.share_prefixes is True, "sharing" not in given.ruled_out, 0.0
    if given.share_prefixes and may_share:
        fraction = shareable_fraction(examples, has_decoder=rules.encoder_decoder, however_few=insists)
    ids = ids_of(examples)
    is_uneven = rules.encoder_decoder or examples[0].schema.choices > 0 or len(set(map(len, ids))) > 1
    needs = replace(given, shared_fraction=fraction, sequences=ids, uneven=is_uneven)
    if insists and may_share and not fraction:
        needs = needs.without(sharing=Obstacle("the examples share nothing"))
    if any(example.adapter or IMAGES in example for example in examples):
        needs = needs.without(compact=Obstacle("the rows bring images or name their adapters"))
    return needs if fit_a_flat_row(examples) else needs.without(flat_row=NEEDS_ITS_OWN_ROW)


def inference_planner(
    model: nn.Module,
    collation: Collation,
    examples: Sequence[Example],
    max_batch_tokens: int | None,
    *,
    bitwise: bool = False,
    requires_grad: bool = False,
    share_prefixes: bool | Literal["auto"] = "auto",
    reads_few_logits: bool = False,
    preferred: Candidates | None = None,
) -> Planner:
    """Find the fastest safe way to run these examples. It tries on the model only what they could use.

    `preferred` holds a strategy of the caller's own, which is taken if it is safe.
    """
    assert collation.rules is not None
    has_images, lengths = any(IMAGES in example for example in examples), collation.lengths(examples)
    is_small = len(examples) == 1 and not examples[0].schema.choices and lengths.sum() <= _NOT_WORTH_A_TRIAL
    may_be_sparse = reads_few_logits and collation.rules.task.scores == "vocabulary"
    also = [sparse_head] if may_be_sparse and (bitwise or not is_small) else []
    if bitwise:
        choice = _bitwise_choice(model, also, requires_grad=requires_grad)
        if has_images:
            warn_one_at_a_time(choice.rules, "the inputs hold images")
    else:
        needs = Needs(traceable=True, gradients=requires_grad, share_prefixes=share_prefixes)
        needs = needs_of(examples, needs, collation.rules)
        if preferred and not requires_grad and hold_ids_alone(examples):
            choice = choose_strategy(model, needs, also=[sparse_head], among={**preferred, SINGLE_EXAMPLES: ()})
            if choice.strategy in preferred:
                size = pass_size_for(model, choice.rules)
                # Most of a pass's tokens may be kept already, and its stages have a budget of their own.
                most = max_batch_tokens or size.tokens * (CACHED_PER_POSITION if choice.rules.sparse_head.safe else 1)
                planner = Planner(
                    collation=collation, choice=choice, pass_size=size, max_batch_tokens=most, is_settled=True
                )
                return planner.with_choice(choice)
            warn_of_an_unused_cache(choice.rules, next(iter(choice.obstacles.values())).reason)
        if is_small:
            needs = needs.without(**dict.fromkeys(("flat_row", "sharing", "padding", "equal"), _NEEDS_NO_LAYOUT))
        choice = choose_strategy(model, needs, also=also)
        if has_images and len(examples) > 1:
            choice = choice.with_rules(measure_with_images(model, collation, choice.strategy, examples))
    size = pass_size_for(model, choice.rules)
    planner = Planner(collation=collation, choice=choice, pass_size=size, max_batch_tokens=max_batch_tokens)
    return planner.with_choice(choice)


def _bitwise_choice(model: nn.Module, also: Sequence[Trial], *, requires_grad: bool) -> StrategyChoice:
    """Pad nothing and share nothing, and use batch size 1 if batching changes any bit."""
    choice = choose_strategy(model, Needs(bitwise=True, share_prefixes=False), also=also)
    if requires_grad:
        cause = "gradients are asked for"
    elif not choice.strategy.batches:
        cause = choice.rules.equal.reason
    else:
        trial = same_bits_trial(choice.strategy)
        cause = rules_for(model, [trial]).verdict(trial.name).reason
    if not cause:
        return choice
    warn_one_at_a_time(choice.rules, cause)
    return replace(choice, strategy=SINGLE_EXAMPLES)


def warn_of_an_unused_cache(rules: ModelRules, cause: str) -> None:
    warnings.warn(f"prefix_cache saves nothing on {rules.name}, since {cause}.", PadkitWarning, stacklevel=2)


def warn_one_at_a_time(rules: ModelRules, cause: str) -> None:
    message = f"With bitwise=True, {rules.name} runs one input at a time, which is slower, since {cause}."
    warnings.warn(message, PadkitWarning, stacklevel=2)
