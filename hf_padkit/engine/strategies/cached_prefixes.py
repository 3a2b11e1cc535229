"""Without gradients, a shared beginning runs once, and each branch goes on from a copy of the model's own cache.

The head and the readouts see a prefix tree. Only the backbone runs in stages, as the store of prefixes directs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.torch_internals import tree_leaves, tree_map_only
from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.caches import CachedRow, JointCache, cache_kind_of
from hf_padkit.engine.prefix_store import PrefixStore
from hf_padkit.engine.strategies.compact import COMPACT_SHARING
from hf_padkit.engine.strategies.flat import PREFIX_TREE
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import PassSize, pass_size_for
from hf_padkit.engine.strategies.sharing import why_not_to_share
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout, as_tensors, uploaded
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.introspection import backbone_of, core_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.splitting import split_cheapest
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import IGNORED, LOSS_WEIGHTS
from hf_padkit.rows.ragged import Array

# Each branch has a copy of the cache, so the copies of a stage hold at most this many times the usual positions.
CACHED_PER_POSITION = 8
_LEAST_SHARED, _LEAST_SHARED_TOKENS = 0.2, 96
# The model works these out from its cache.
_DERIVED_ARGUMENTS = ("attention_mask", "position_ids", "cache_position", "use_cache", "return_dict")


@dataclass(frozen=True)
class CachedPrefixes(Strategy):
    at_every_fork: bool = False
    """Whether forks that do not pay are taken too. The trial needs that, since its examples are short."""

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
        if needs.sequences and needs.shared_fraction * sum(map(len, needs.sequences)) < _LEAST_SHARED_TOKENS:
            return Obstacle("the examples share too few tokens to pay for a further pass")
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
        if any(LOSS_WEIGHTS in example for example in examples):
            weights = [np.broadcast_to(example.get(LOSS_WEIGHTS, 1), len(example["input_ids"])) for example in examples]
            inputs[LOSS_WEIGHTS] = np.concatenate(weights, dtype=np.float32)[None]
        return replace(self.bare_pass(tree), numbers=numbers, inputs=as_tensors(inputs))

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, batch: Pass) -> Iterator[None]:
        backbone, size = backbone_of(core_of(model)), pass_size_for(model, rules)
        assert batch.layout is not None
        # A fork takes a pass of its own, and one for its branches.
        fork_cost = 1 if self.at_every_fork else 2 * size.pass_cost
        stages = Stages(model, rules, batch.layout, backbone.forward, size, fork_cost)
        with super().active(model, rules, batch), patch(backbone, forward=stages.run):
            yield


@dataclass
class Stages:
    """The backbone's passes for one tree. An example is named by its columns, which are equal where it shares."""

    model: nn.Module
    rules: ModelRules
    tree: Layout
    forward: Callable[..., ModelOutput]
    size: PassSize
    fork_cost: int
    _outputs: object = field(default=None, init=False)

    def run(self, *arguments: torch.Tensor, **options: Any) -> object:
        """Take the place of the backbone's `forward`, and return its outputs for the columns of the tree."""
        call = dict(zip(["input_ids"], arguments, strict=False)) | options
        self._name = "inputs_embeds" if call.get("input_ids") is None else "input_ids"
        self._inputs, self._outputs = call.pop(self._name)[0], None
        self._options = {
            name: value for name, value in call.items() if value is not None and name not in _DERIVED_ARGUMENTS
        }
        self.run_stages()
        outputs: ModelOutput = self._outputs
        return outputs.to_tuple() if call.get("return_dict") is False else outputs

    def call(self, columns: Ints, arguments: Batch) -> ModelOutput:
        inputs = {self._name: self._inputs[uploaded(columns, self._inputs.device)]}
        return self.forward(**inputs, **self._options | arguments, return_dict=True)

    def run_stages(self) -> None:
        examples = np.split(self.tree.slots, self.tree.offsets[1:])
        for past, places in PrefixStore().branches(examples, self._extended, lambda _: self.fork_cost):
            start = past.length if past else 0
            rests = [examples[place][start:] for place in places if len(examples[place]) > start]
            most_rows = max(1, CACHED_PER_POSITION * self.size.tokens // start) if start else None
            budget = Budget(most_rows, max(self.size.tokens, self.tree.width))
            for group in split_cheapest([len(rest) for rest in rests], budget, pass_cost=self.size.pass_cost):
                rows = [rests[at] for at in group]
                self._stage(rows, JointCache([past] * len(rows), max(map(len, rows))) if past else None)

    def _extended(self, columns: Ints, past: CachedRow | None) -> CachedRow:
        if (kind := cache_kind_of(self.model)) is None:
            raise PadkitError("Its cache holds more than keys, values and recurrent states.")
        rest = columns[past.length :] if past else columns
        self._stage([rest], cache := JointCache([past], len(rest)) if past else kind.empty())
        return CachedRow(cache, 0, len(columns), len(columns))

    def _stage(self, columns: list[Ints], cache: Cache | None) -> None:
        """Run these columns of the tree as rows. Padding comes last, where no real token sees it."""
        layout = RIGHT_PADDING.layout(columns)
        caching = {"use_cache": False} if cache is None else {"use_cache": True, CACHE_ARGUMENT: cache}
        # What the rows of a stage still have in common is left to the token-wise modules.
        strategy = COMPACT_SHARING if self.rules.verdict(COMPACT_SHARING.name).safe else RIGHT_PADDING
        batch = strategy.bare_pass(layout, columns, self.rules)
        with batch.strategy.active(self.model, self.rules, batch):
            outputs = self.call(layout.place(np.concatenate(columns), 0), caching)
        self.keep(outputs, layout, columns)

    def keep(self, outputs: ModelOutput, layout: Layout, columns: list[Ints]) -> None:
        def room_for(states: torch.Tensor) -> torch.Tensor:
            return states.new_zeros(1, self.tree.width, *states.shape[2:])

        outputs = type(outputs)(**{name: value for name, value in outputs.items() if not isinstance(value, Cache)})
        self._outputs = self._outputs or tree_map_only(torch.Tensor, room_for, outputs)
        for whole, part in zip(tree_leaves(self._outputs), tree_leaves(outputs), strict=True):
            if isinstance(part, torch.Tensor):
                if part.shape[:2] != layout.shape:  # indexing it would be fatal on a GPU
                    raise PadkitError("It returns a state of its own in place of a cache.")
                here, there = uploaded(np.concatenate(columns), part.device), uploaded(layout.slots, part.device)
                whole[0, here] = part.flatten(0, 1)[there]


CACHED_PREFIXES = CachedPrefixes(
    "cached_prefixes", "flat", "shared beginnings that run once, into the model's own cache", True
)
