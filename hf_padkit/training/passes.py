"""Turns the rows that one process has in a step into the passes that compute them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_padkit.collate.collation import Collation
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.choosing import Pace, fit_a_flat_row
from hf_padkit.planning.budget import Budget, Ints
from hf_padkit.planning.splitting import split_cheapest


@dataclass(frozen=True)
class Pass:
    inputs: dict[str, Any]
    numbers: list[int]
    """The rows that it holds, as numbered in the dataset."""
    real_tokens: int
    positions: int
    layout: Layout | None = None
    targets: Layout | None = None
    own_flat_row: bool = False
    """Whether padkit made it padding-free, and so must ready the model for it."""


@dataclass(frozen=True, kw_only=True)
class PassPlanner:
    """Regroups rows freely. It holds no model, so DataLoader workers can run it."""

    collation: Collation
    rules: ModelRules
    kind: Kind
    pace: Pace
    batch_size: int
    max_batch_tokens: int | None
    fields: frozenset[str] | None
    """The fields that may reach the model. None for all."""
    seed: int
    never_pads: bool = False
    traceable: bool = False

    def prepare(self, rows: Sequence[Any], numbers: Sequence[int], epoch: int) -> list[dict[str, Any]]:
        seeds = None
        if self.collation.task == "masked_lm":  # so that neither the grouping nor a resume changes the masks
            streams = (np.random.SeedSequence([self.seed, epoch, number]) for number in numbers)
            seeds = [int(stream.generate_state(1, np.uint64)[0] >> 2) for stream in streams]
        return self.collation.prepare(rows, seeds=seeds, numbers=numbers)

    def lengths(self, rows: Sequence[Any], numbers: Sequence[int]) -> Ints:
        return self.collation.lengths(self.prepare(rows, numbers, 0))

    def passes(self, rows: Sequence[Any], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        examples = self.prepare(rows, numbers, epoch)
        kind = self.kind if self.kind != "flat" or fit_a_flat_row(examples) else self.rules.padded_kind()
        lengths = self.collation.lengths(examples).reshape(len(examples), -1)
        classes = self.rules.classes(kind, lengths, traceable=self.traceable)
        if self.never_pads and (classes is None or self.rules.equal.safe):
            classes = np.unique(lengths, axis=0, return_inverse=True)[1].reshape(-1)
        # A multiple-choice example takes a row for each choice.
        choices = len(examples[0]["input_ids"]) if self.rules.task == "multiple_choice" else 1
        sizes = self._padded_sizes(lengths) * choices
        largest_in_stock = self.batch_size * int(sizes.max(0).sum())
        budget = Budget(
            max_tokens=self.max_batch_tokens or min(self.pace.tokens, largest_in_stock), padding_free=kind == "flat"
        )
        passes = []
        for members in split_cheapest(sizes, budget, pass_cost=self.pace.pass_cost, classes=classes):
            members = members[np.argsort(-lengths[members, 0], kind="stable")]  # equal lengths share a kernel
            inputs, layout = self.collation.assemble([examples[index] for index in members], kind)
            targets = Layout.of("right", lengths[members, 1]) if lengths.shape[1] > 1 else None
            inputs = {name: value for name, value in inputs.items() if self.fields is None or name in self.fields}
            passes.append(
                Pass(
                    inputs,
                    [numbers[index] for index in members],
                    real_tokens=int(layout.lengths.sum() + lengths[members, 1:].sum()),
                    positions=int(np.prod(layout.shape) + (np.prod(targets.shape) if targets else 0)),
                    layout=layout,
                    targets=targets,
                    own_flat_row=kind == "flat",
                )
            )
        return passes

    def _padded_sizes(self, lengths: Ints) -> Ints:
        if self.collation.padding == "max_length":
            lengths = np.maximum(lengths, self.collation.max_length or self.rules.hard_limit or 0)
        multiple = self.collation.pad_to_multiple_of or 1
        return -(-lengths // multiple) * multiple


@dataclass(frozen=True)
class ForeignPlanner:
    """Calls a collator that padkit does not know on the batches that the stock Trainer would give it."""

    collate: Callable[[list[Any]], Mapping[str, Any]]
    batch_size: int | None
    """None keeps each group of rows in one batch."""
    input_name: str

    def passes(self, rows: Sequence[Any], numbers: Sequence[int], epoch: int = 0) -> list[Pass]:
        size = self.batch_size or len(rows)
        spans = (slice(first, first + size) for first in range(0, len(rows), size))
        return [self._pass(dict(self.collate(list(rows[span]))), list(numbers[span])) for span in spans]

    def _pass(self, inputs: dict[str, Any], numbers: list[int]) -> Pass:
        mask, layout = inputs.get("attention_mask"), _recognise_layout(inputs, len(numbers))
        if isinstance(mask, torch.Tensor) and mask.ndim <= 3:
            return Pass(inputs, numbers, int(mask.count_nonzero()), mask.numel(), layout)
        positions = int(np.prod(np.shape(inputs.get(self.input_name, ()))[:2]))
        return Pass(inputs, numbers, positions, positions, layout)


def _recognise_layout(inputs: Mapping[str, Any], rows: int) -> Layout | None:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == rows:
        real = (mask != 0).cpu().numpy()
        side: Kind = "right" if real[:, 0].all() else "left"
        layout = Layout.of(side, real.sum(1), width=real.shape[1])
        return layout if np.array_equal(layout.real, real) else None
    if mask is None and isinstance(positions, torch.Tensor) and positions.shape[:-1] == (1,):
        starts = (positions[0] == positions[0, 0]).nonzero().flatten().tolist()
        return Layout.of("flat", np.diff([*starts, positions.shape[1]])) if len(starts) == rows else None
    return None


Planner = PassPlanner | ForeignPlanner
