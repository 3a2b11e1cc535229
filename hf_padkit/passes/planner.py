"""Plans padkit's own passes: the fastest safe layout, which examples share a pass, and its tensors."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.compat.torch_internals import is_compiled
from hf_padkit.compat.transformers_internals import attention_of
from hf_padkit.errors import PadkitWarning
from hf_padkit.layout.record import Batch, Kind, Layout, as_tensors
from hf_padkit.models.introspection import config_of, device_of
from hf_padkit.models.length_dependence import LengthFault, length_faults_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.precision import is_half
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_fraction, shared_lengths, split_sharing
from hf_padkit.planning.splitting import split_cheapest, split_further
from hf_padkit.probe import trials
from hf_padkit.probe.bitwise_trials import same_bits_equal, same_bits_flat
from hf_padkit.probe.cache import rules_for, verdict_as_it_runs
from hf_padkit.probe.image_trials import measure_with_images
from hf_padkit.probe.saving_trials import prefix_tree
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.images import IMAGES, has_pixels

# Audio samples or feature frames that take about the compute of one token.
_POSITIONS_PER_TOKEN = {"input_values": 320, "input_features": 8}
# So few shared tokens pay neither for a tree nor for its trial.
_SHARED_BY_CHANCE = 4


@dataclass(frozen=True)
class Pass:
    """Examples that run together. Readouts reach each one's positions through the layouts alone."""

    numbers: list[int]
    positions: int
    """How many are computed, padding included."""
    real_tokens: int = 0
    inputs: Batch = field(default_factory=dict)
    layout: Layout | None = None
    targets: Layout | None = None
    own_flat_row: bool = False
    """Whether padkit made it padding-free, and so must ready the model for it."""
    images_are_tokens: bool = False
    """Its images have their places among the ids, so the model's outputs are as long as those."""
    idle: bool = False
    """It runs only so that other processes do not wait, and counts for nothing."""

    @property
    def has_images(self) -> bool:
        return has_pixels(self.inputs)


@dataclass(frozen=True)
class Workload:
    """Examples as the planning sees them, and the way from any group of them to a pass."""

    lengths: Ints
    budget: Budget
    pass_cost: float
    lay_out: Callable[[Ints], Pass]
    classes: Ints | None = None
    """Only examples of one class may share a pass."""
    ids: Sequence[Ints] | None = None
    """Given where passes are prefix trees, whose budget counts distinct positions."""

    def passes(self, members: Ints | None = None) -> Iterator[Pass]:
        """The cheapest passes over these examples, or over all. Each is laid out only when it is its turn."""
        members = np.arange(len(self.lengths)) if members is None else members
        classes = None if self.classes is None else self.classes[members]
        if self.ids is not None:
            groups = (
                split_sharing([self.ids[at] for at in members], self.budget.room(), classes) if len(members) else []
            )
        else:
            groups = split_cheapest(self.lengths[members], self.budget, pass_cost=self.pass_cost, classes=classes)
        return (self.lay_out(members[group]) for group in groups)

    def halve(self, one: Pass) -> Iterator[Pass]:
        return map(self.lay_out, split_further([np.array(one.numbers)], self.lengths, 2))


@dataclass(frozen=True)
class PassSize:
    tokens: int
    """The size of pass that the device runs fastest, per token."""
    pass_cost: int
    """What one more pass costs, in tokens."""


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Regroups examples freely. It holds no model, so DataLoader workers can run it."""

    collation: Collation
    rules: ModelRules
    kind: Kind
    pass_size: PassSize
    max_batch_tokens: int | None = None
    batch_size: int | None = None
    """Without `max_batch_tokens`, no pass is larger than a padded batch of this many rows."""
    fields: frozenset[str] | None = None
    """The fields that may reach the model. None for all."""
    seed: int = 0
    never_pads: bool = False
    traceable: bool = False
    """Whether the outputs will be cut back to their examples."""
    shares_from: float | None = None
    """Examples run as prefix trees where that spares at least this share of their tokens."""

    bitwise: Literal["steadied", "alone"] | None = None
    """How each example's bits are kept from depending on the others."""

    def prepare(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Example]:
        seeds = None
        if self.collation.task.masks_tokens:  # so that neither the grouping nor a resume changes the masks
            streams = (np.random.SeedSequence([self.seed, epoch, number]) for number in numbers)
            seeds = [int(stream.generate_state(1, np.uint64)[0] >> 2) for stream in streams]
        return self.collation.prepare(rows, seeds=seeds, numbers=numbers)

    def lengths(self, rows: Sequence[object], numbers: Sequence[int]) -> Ints:
        return self.collation.lengths(self.prepare(rows, numbers))

    def passes(self, rows: Sequence[object], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        return list(self.workload(self.prepare(rows, numbers, epoch), numbers).passes())

    def workload(self, examples: Sequence[Example], numbers: Sequence[int]) -> Workload:
        fits = self.kind != "flat" or self.bitwise or fit_a_flat_row(examples)
        kind = self.kind if fits else self.rules.padded_kind()
        shown = np.array([IMAGES in one for one in examples])
        alone = shown.copy()
        if shown.any() and not self.bitwise:
            trial = image_trial_for(self.rules, kind)
            kind = kind if self.rules.with_images(trial).safe or not self.rules.with_images("right").safe else "right"
            alone &= not self.rules.with_images(image_trial_for(self.rules, kind)).safe
        lengths = sizes = self.collation.lengths(examples)
        classes = self.rules.classes(kind, lengths, traceable=self.traceable)
        if classes is not None and shown.any() and not alone.any() and kind != "flat":  # their rules may allow more
            own = self.rules.for_images().classes(kind, lengths, traceable=self.traceable)
            classes = np.where(shown, len(examples) + (0 if own is None else own), classes)
        if self.never_pads and (classes is None or self.rules.equal.safe):
            classes = np.unique(lengths, axis=0, return_inverse=True)[1].reshape(-1)
        if self.bitwise:
            alone |= [self.bitwise == "alone" or not fit_a_flat_row([one]) for one in examples]
        if alone.any():
            classes = np.where(alone, -1 - np.arange(len(alone)), 0 if classes is None else classes)
        if self.collation.padding == "max_length":
            sizes = np.maximum(lengths, self.collation.cut_at or 0)
        sizes = Budget(multiple=self.collation.pad_to_multiple_of).rounded(sizes)
        most = (
            min(self.pass_size.tokens, self.batch_size * int(sizes.max(0).sum()))
            if self.batch_size
            else self.pass_size.tokens
        )

        if self.shares_from is not None and is_worth_sharing(examples, self.shares_from):
            return self._sharing_workload(examples, numbers, lengths)

        def lay_out(members: Ints) -> Pass:
            members = members[np.argsort(-lengths[members, 0], kind="stable")]  # equal lengths share a kernel
            own_kind = "right" if alone[members[0]] else kind
            return self.lay_out([examples[at] for at in members], [numbers[at] for at in members], own_kind)

        budget = Budget(
            max_tokens=most if self.max_batch_tokens is None else self.max_batch_tokens, padding_free=kind == "flat"
        )
        return Workload(sizes, budget, self.pass_size.pass_cost, lay_out, classes)

    def _sharing_workload(self, examples: Sequence[Example], numbers: Sequence[int], lengths: Ints) -> Workload:
        ids = [example["input_ids"] for example in examples]
        # Every pass computes its first example whole, so long beginnings need room for many examples after them.
        most = max(
            self.pass_size.tokens, min(8 * self.pass_size.tokens, 8 * int(lengths.mean() * shared_fraction(ids)))
        )
        most = self.max_batch_tokens or (min(most, self.batch_size * int(lengths.max())) if self.batch_size else most)
        most = max(1, min([most, *(fault.threshold for fault in _faults_of_a_wide_row(self.rules.length_faults))]))

        def lay_out(members: Ints) -> Pass:
            members = members[alphabetical_order([ids[at] for at in members])]
            return self.lay_out_as_tree([examples[at] for at in members], [numbers[at] for at in members])

        budget = Budget(max_tokens=most, padding_free=True)
        return Workload(lengths, budget, self.pass_size.pass_cost, lay_out, self.rules.classes("flat", lengths), ids)

    def lay_out_as_tree(self, examples: Sequence[Example], numbers: list[int]) -> Pass:
        """Each example shares its beginning with the one before it. `labels` stay those of a flat row."""
        flat, ids = self.lay_out(examples, numbers, "flat"), [example["input_ids"] for example in examples]
        if not (shared := shared_lengths(ids)).any():
            return flat
        tree = Layout.tree([len(one) for one in ids], shared)
        inputs = as_tensors({"input_ids": tree.place(np.concatenate(ids), 0), **self.rules.arguments(tree)})
        labels = {"labels": flat.inputs["labels"]} if "labels" in flat.inputs else {}
        return replace(flat, positions=tree.width, inputs=inputs | labels, layout=tree)

    def lay_out(self, examples: Sequence[Example], numbers: list[int], kind: Kind) -> Pass:
        batch, layout, targets = self.collation.lay_out(self.collation.joined(examples), kind)
        targets = targets if self.rules.encoder_decoder else None
        layouts = [layout, targets] if targets else [layout]
        return Pass(
            numbers,
            positions=sum(int(np.prod(one.shape)) for one in layouts),
            real_tokens=sum(int(one.lengths.sum()) for one in layouts),
            inputs=as_tensors({name: batch[name] for name in batch if self.fields is None or name in self.fields}),
            layout=layout,
            targets=targets,
            own_flat_row=kind == "flat",
            images_are_tokens=bool(self.collation.head.image_tokens),
        )


def image_trial_for(rules: ModelRules, kind: Kind) -> str:
    return "flat_on_padkit" if kind == "flat" and rules.flat_on_padkit.safe else kind


def pass_size_for(model: nn.Module, rules: ModelRules, device: torch.device | None = None) -> PassSize:
    """`device` is where the model will run, if an engine has yet to move it there."""
    scale = _POSITIONS_PER_TOKEN.get(rules.input_name, 1)
    # A CPU is fastest while the activations fit its cache. A GPU idles unless it is given a lot at once.
    tokens, pass_cost = (1024, 48) if (device or device_of(model)).type == "cpu" else (32768, 4096)
    return PassSize(tokens * scale, pass_cost * scale)


def choose_layout(model: nn.Module, *, flat: bool, also: Iterable[trials.Trial] = ()) -> tuple[ModelRules, Kind]:
    """A flat row if one is wanted and attention then runs per example, and otherwise the safe side to pad on."""
    if flat and not flat_row_fault(model):
        rules = rules_for(model, [trials.flat_on_padkit, *also])
        if rules.flat_on_padkit.safe or (rules.flat.safe and "flash" in (rules.attention or "")):
            return rules, "flat"
    rules = rules_for(model, [*trials.PADDING, *also])
    if not rules.measured and rules.input_name == "input_ids":
        message = f"{rules.name} gets only rows of equal length in a batch, which is much slower: {rules.right.reason}."
        warnings.warn(message, PadkitWarning, stacklevel=2)
    return rules, rules.padded_kind()


def flat_row_fault(model: nn.Module) -> str | None:
    """Why a long flat row would go wrong although a short one passes."""
    return next((fault.reason for fault in _faults_of_a_wide_row(length_faults_of(config_of(model)))), None)


def _faults_of_a_wide_row(faults: Iterable[LengthFault]) -> Iterator[LengthFault]:
    return (fault for fault in faults if "flat" in fault.kinds and not fault.by_position)


def flat_is_fast(
    model: nn.Module, *, training: bool = False, autocast: bool = False, device: torch.device | None = None
) -> bool:
    kind, config = (device or device_of(model)).type, config_of(model)
    if is_compiled(model):  # attention for each example would be traced anew for every set of lengths
        return False
    if kind == "cpu" or "flash" in (attention_of(config) or ""):
        return True
    # On a GPU, a kernel launch per example costs more than the padding. The single kernel needs half precision.
    half = kind == "cuda" and (autocast or is_half(model) or torch.is_autocast_enabled(kind))
    settings = getattr(config, "__dict__", {}).items()
    half = half and attention_of(config) != "eager"  # such a model may have terms that the kernel lacks
    return half and not (training and any("att" in name and "drop" in name and value for name, value in settings))


def least_worth_sharing(model: nn.Module, device: torch.device | None = None) -> float:
    """Attention in a tree has not been timed on a GPU, so there it must at least halve the positions."""
    return 0.03 if (device or device_of(model)).type == "cpu" else 0.5


def is_worth_sharing(examples: Sequence[Example], least: float) -> bool:
    """Tokens are the same only where nothing but the ids tells them apart."""
    if not all(example.keys() <= {"input_ids", "labels"} and not example.schema.choices for example in examples):
        return False
    ids = [example["input_ids"] for example in examples]
    return shared_fraction(ids) > max(least, _SHARED_BY_CHANCE / max(1, sum(map(len, ids))) if least else 0)


def inference_planner(
    model: nn.Module,
    collation: Collation,
    examples: Sequence[Example],
    max_batch_tokens: int | None,
    *,
    bitwise: bool = False,
    requires_grad: bool = False,
) -> Planner:
    """The fastest safe way to run these examples. It tries on the model only what they could use."""
    if bitwise:
        if any(IMAGES in one for one in examples):
            say_one_at_a_time(rules_for(model, ()), "the inputs hold images")
        return _bitwise_planner(
            model, collation, max_batch_tokens, "gradients are asked for" if requires_grad else None
        )
    rules, kind = choose_layout(model, flat=flat_is_fast(model) and fit_a_flat_row(examples))
    if len(examples) > 1 and any(IMAGES in one for one in examples):
        measure_with_images(model, collation, image_trial_for(rules, kind), examples)
    least = least_worth_sharing(model)
    shares = (
        is_worth_sharing(examples, least)
        and not is_compiled(model)
        and rules_for(model, [prefix_tree]).prefix_tree.safe
    )
    return Planner(
        collation=collation,
        rules=rules,
        kind=kind,
        pass_size=pass_size_for(model, rules),
        max_batch_tokens=max_batch_tokens,
        traceable=True,
        shares_from=least if shares else None,
    )


def _bitwise_planner(
    model: nn.Module, collation: Collation, max_batch_tokens: int | None, obstacle: str | None
) -> Planner:
    """Passes without padding or sharing, laid out alike for any inputs. They hold one input where bits would differ."""
    rules, kind = choose_layout(model, flat=True)
    is_flat = kind == "flat" and rules.flat_on_padkit.safe
    rules = rules_for(model, () if is_flat else trials.PADDING)
    obstacle = obstacle or (None if is_flat else rules.equal.reason)
    if obstacle := obstacle or verdict_as_it_runs(model, same_bits_flat if is_flat else same_bits_equal).reason:
        say_one_at_a_time(rules, obstacle)
    return Planner(
        collation=collation,
        rules=rules,
        kind="flat" if is_flat and not obstacle else "right",
        pass_size=pass_size_for(model, rules),
        max_batch_tokens=max_batch_tokens,
        never_pads=not is_flat,
        bitwise="alone" if obstacle else "steadied",
    )


def say_one_at_a_time(rules: ModelRules, cause: str) -> None:
    message = f"With bitwise=True, {rules.name} runs one input at a time, which is slower, since {cause}."
    warnings.warn(message, PadkitWarning, stacklevel=2)


def fit_a_flat_row(examples: Iterable[Example]) -> bool:
    """False where an example has holes in its mask, positions of its own, or pixels that belong to a whole row."""
    return not any(
        "position_ids" in row or "pixel_values" in row or not np.all(row.get("attention_mask", 1)) for row in examples
    )
