"""Without gradients, a shared beginning runs once, and each branch goes on from a copy of the model's own cache.

The head and the readouts see a prefix tree. Only the backbone runs in stages:

examples  s t a a     first  s t     then, from two copies of its cache  a a
          s t b                                                          b .
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.torch_internals import tree_leaves, tree_map_only
from hf_padkit.engine.strategies.compact import COMPACT_SHARING
from hf_padkit.engine.strategies.flat import PREFIX_TREE
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import PassSize, pass_size_for
from hf_padkit.engine.strategies.sharing import why_not_to_share
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.introspection import backbone_of, core_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.forks import Fork, forks_of
from hf_padkit.planning.splitting import split_cheapest
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array

# Each branch has a copy of the cache, so the copies of a stage hold at most this many times the usual positions.
_CACHED_PER_POSITION = 8
_LEAST_SHARED = 0.2
# The model works these out from its cache.
_DERIVED_ARGUMENTS = ("attention_mask", "position_ids", "cache_position", "use_cache", "return_dict")

Past = dict[str, Cache]
"""It holds the cache under the name of the model's argument for it, and is empty at the start."""


@dataclass(frozen=True)
class CachedPrefixes(Strategy):
    skips_padding = True
    builds_on = ("right",)

    @property
    def traits(self) -> tuple[str, ...]:
        return "sharing", "tree", "compact"

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        if needs.training or needs.gradients:
            return Obstacle("a cache keeps no gradients")
        if needs.bitwise or needs.decoding or needs.images or facts.compiled or facts.router_loss or facts.sharded:
            return Obstacle("it cannot run in several stages here")
        if rules.length_faults or rules.encoder_decoder:
            return Obstacle("its tokens depend on more than those before them")
        return why_not_to_share(facts, needs, _LEAST_SHARED)

    def order(self, sequences: Sequence[Array]) -> Ints:
        return PREFIX_TREE.order(sequences)

    def layout(self, sequences: Sequence[Array]) -> Layout:
        return PREFIX_TREE.layout(sequences)

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        return {}

    def lay_out(self, collation: Collation, examples: Sequence[Example], numbers: list[int]) -> Pass:
        tree = self.layout(ids := [example["input_ids"] for example in examples])
        inputs = {"input_ids": tree.place(np.concatenate(ids), 0)}
        if "labels" in examples[0]:
            inputs["labels"] = np.concatenate([example["labels"] for example in examples])[None]
            if collation.rules and collation.rules.shifts_labels:
                tree.hide_first_labels(inputs["labels"], IGNORED)  # or they would count towards the pass's weight
        return replace(self.bare_pass(tree), numbers=numbers, inputs=as_tensors(inputs))

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, one: Pass) -> Iterator[None]:
        backbone, size = backbone_of(core_of(model)), pass_size_for(model, rules)
        assert one.layout is not None
        stages = _Stages(model, rules, one.layout, backbone.forward, size, self._least_saving(size))
        with super().active(model, rules, one), patch(backbone, forward=stages.run):
            yield

    def _least_saving(self, size: PassSize) -> int:
        """A fork takes a pass of its own, and one for its branches."""
        return 2 * size.pass_cost


@dataclass(frozen=True)
class _AtEveryFork(CachedPrefixes):
    def _least_saving(self, size: PassSize) -> int:
        return 1


@dataclass
class _Stages:
    model: nn.Module
    rules: ModelRules
    tree: Layout
    forward: Callable[..., ModelOutput]
    size: PassSize
    least_saving: int
    _outputs: object = field(default=None, init=False)

    def run(self, *arguments: torch.Tensor, **options: Any) -> object:
        """Takes the place of the backbone's `forward`, and returns its outputs for the columns of the tree."""
        call = dict(zip(["input_ids"], arguments, strict=False)) | options
        self._name = "inputs_embeds" if call.get("input_ids") is None else "input_ids"
        self._inputs, self._outputs = call.pop(self._name)[0], None
        self._options = {
            name: value for name, value in call.items() if value is not None and name not in _DERIVED_ARGUMENTS
        }
        assert self.tree.shared is not None
        waiting: list[tuple[Fork, int, Past]] = [
            (forks_of(self.tree.lengths, self.tree.shared, self.least_saving), 0, {})
        ]
        while waiting:
            fork, start, past = waiting.pop()
            if fork.end > start:
                past = self._stage([self._columns(fork.first)[start : fork.end]], past, keeps_its_cache=True)
            for group in self._groups_of_leaves(fork):
                self._stage(group, past, keeps_its_cache=False)
            waiting += [(inner, fork.end, past) for inner in fork.forks]
        outputs: ModelOutput = self._outputs
        return outputs.to_tuple() if call.get("return_dict") is False else outputs

    def _columns(self, example: int) -> Ints:
        first = self.tree.offsets[example]
        return self.tree.slots[first : first + self.tree.lengths[example]]

    def _groups_of_leaves(self, fork: Fork) -> Iterator[list[Ints]]:
        rests = [self._columns(example)[fork.end :] for example in fork.leaves]
        most_rows = max(1, _CACHED_PER_POSITION * self.size.tokens // fork.end) if fork.end else None
        budget = Budget(most_rows, max(self.size.tokens, self.tree.width))
        for group in split_cheapest([len(rest) for rest in rests], budget, pass_cost=self.size.pass_cost):
            yield [rests[at] for at in group]

    def _stage(self, columns: list[Ints], past: Past, *, keeps_its_cache: bool) -> Past:
        """Runs these columns of the tree as rows. Padding comes last, where no real token sees it."""
        layout, device = RIGHT_PADDING.layout(columns), self._inputs.device
        inputs = self._inputs[torch.as_tensor(layout.place(np.concatenate(columns), 0), device=device)]
        caches = {name: _copies_of(cache, len(columns), device) for name, cache in past.items()}
        # What the rows of a stage still have in common is left to the token-wise modules.
        strategy = COMPACT_SHARING if self.rules.verdict(COMPACT_SHARING.name).safe else RIGHT_PADDING
        one = strategy.bare_pass(layout, columns, self.rules)
        with one.strategy.active(self.model, self.rules, one):
            uses_cache = keeps_its_cache or bool(past)
            outputs = self.forward(
                **{self._name: inputs}, **self._options, **caches, use_cache=uses_cache, return_dict=True
            )
        caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        if keeps_its_cache and not caches:
            raise PadkitError("It returns no cache that can be copied.")
        self._keep(type(outputs)(**{name: outputs[name] for name in outputs if name not in caches}), layout, columns)
        return caches

    def _keep(self, outputs: ModelOutput, layout: Layout, columns: list[Ints]) -> None:
        def room_for(states: torch.Tensor) -> torch.Tensor:
            return states.new_empty(1, self.tree.width, *states.shape[2:])

        self._outputs = self._outputs or tree_map_only(torch.Tensor, room_for, outputs)
        for whole, part in zip(tree_leaves(self._outputs), tree_leaves(outputs), strict=True):
            if isinstance(part, torch.Tensor):
                here, there = (
                    torch.as_tensor(one, device=part.device) for one in (np.concatenate(columns), layout.slots)
                )
                whole[0, here] = part.flatten(0, 1)[there]


def _copies_of(cache: Cache, rows: int, device: torch.device) -> Cache:
    cache = deepcopy(cache)
    if rows > 1:
        cache.reorder_cache(torch.zeros(rows, dtype=torch.int64, device=device))
    return cache


CACHED_PREFIXES = CachedPrefixes(
    "cached_prefixes", "flat", "shared beginnings that run once, into the model's own cache", True
)
CACHED_AT_EVERY_FORK = _AtEveryFork(CACHED_PREFIXES.name, "flat", CACHED_PREFIXES.description, True)
"""The trial runs this one, since its examples are too short for a fork to pay."""
