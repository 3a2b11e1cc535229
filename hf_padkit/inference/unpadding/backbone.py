"""Runs a padded batch through a model's backbone by the chosen strategy, and moves the outputs back."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.compat.torch_internals import eagerly, tree_map
from hf_padkit.errors import PadkitError
from hf_padkit.inference.unpadding.calls import Mask
from hf_padkit.inference.unpadding.relayout import Relayout
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import token_embedding_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import overriding
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import shared_fraction
from hf_padkit.probe.choice import StrategyChoice, obstacle_to_sharing
from hf_padkit.strategies.prefix_tree import PREFIX_TREE
from hf_padkit.strategies.strategy import Obstacle, Pass, Strategy

# A language model is given these of images that have become embeddings. Any other field may bear on its attention.
_FIELDS_AFTER_IMAGES = {"inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks"}
_OWN_POSITIONS = Obstacle("a flat row tells its examples apart by their positions, and the call brings others")


def why_a_field_keeps_the_padding(call: Batch, rules: ModelRules, *, has_images: bool) -> str | None:
    tokens = call["attention_mask"].shape
    for name, value in call.items():
        if not (shape := getattr(value, "shape", ())) or (name == "labels" and _labels_whole_rows(rules)):
            continue
        if has_images and name not in _FIELDS_AFTER_IMAGES:
            return f"`{name}` comes with images"
        # Images may have positions on several axes, and one row of positions may serve all rows.
        fits = shape[-2:] in (tokens, (1, tokens[-1])) if name == "position_ids" else shape[:2] == tokens
        if not fits:
            return f"`{name}` has no value for each token"
        if name.startswith("encoder_"):
            return f"`{name}` belongs to another sequence"
    return None


def _labels_whole_rows(rules: ModelRules) -> bool:
    """A classifier that embeds the tokens itself, as Perceiver does, is its own backbone."""
    return rules.task.labels == "example" and not rules.length_faults


@dataclass(frozen=True)
class PaddedBackboneCall:
    backbone: PreTrainedModel
    forward: Callable[..., object]
    choice: StrategyChoice
    call: Batch
    real: Mask
    insists_on_sharing: bool
    has_images: bool

    def run(self) -> object:
        real, rules = self.real, self.choice.rules
        passes = list(self._passes())
        if len(passes) > 1:
            self._require_several_passes_to_work()
        elif real.all() and passes[0][1].positions == real.size:
            return self.forward(**self.call)
        outputs = []
        for move, one in passes:
            with (
                one.strategy.active(self.backbone, rules, one),
                self._as_on_the_padded_batch(move),
                self._uncompiled_unless_it_can_be(one),
            ):
                outputs.append(tree_map(move.back, self.forward(**self._inputs(move, one))))
        return outputs[0] if len(outputs) == 1 else tree_map(_sum_of_tensors, *outputs)

    @cached_property
    def _token_fields(self) -> Batch:
        others = {"attention_mask", "position_ids", *["labels"] * _labels_whole_rows(self.choice.rules)}
        return {name: value for name, value in self.call.items() if getattr(value, "ndim", 0) and name not in others}

    @cached_property
    def _own_positions(self) -> torch.Tensor | None:
        """They are None where the call's positions are those of the single runs."""
        positions: torch.Tensor | None = self.call.get("position_ids")
        if positions is None:
            return None
        positions = positions.expand(*positions.shape[:-2], *self.real.shape)
        usual = self.real.cumsum(1) - 1 + self.choice.rules.first_position
        return None if (positions.cpu().numpy() == usual)[..., self.real].all() else positions

    def _passes(self) -> Iterator[tuple[Relayout, Pass]]:
        """Yields one for each group of rows that may share a pass. That is all of them, unless a length forbids it."""
        real, choice = self.real, self.choice
        if self._own_positions is not None and not choice.rules.prefix_tree.safe:
            choice = choice.with_needs(no_flat_row=_OWN_POSITIONS)
        lengths = real.sum(1)
        kept = np.flatnonzero(lengths)
        classes = choice.strategy.classes(choice.rules, lengths[kept, None], choice.needs)
        shareable = self._token_fields.keys() == {"input_ids"} and self._own_positions is None
        tokens = self.call["input_ids"].cpu().numpy() if shareable else real
        for rows in [kept] if classes is None else [kept[classes == label] for label in np.unique(classes)]:
            sequences = [tokens[row][real[row]] for row in rows]
            strategy = self._sharing_strategy(choice, sequences) if shareable else choice.strategy
            if strategy.kind == "flat" and self._own_positions is not None:
                # A tree whose branches share nothing keeps them apart, whatever their positions are.
                strategy, layout = PREFIX_TREE, Layout.tree(lengths[rows], np.zeros_like(rows))
            else:
                order = strategy.order(sequences) if strategy.shares_prefixes else np.arange(len(rows))
                rows, layout = rows[order], strategy.layout([sequences[at] for at in order])
            yield Relayout(real, rows, layout), strategy.bare_pass(layout)

    def _sharing_strategy(self, choice: StrategyChoice, sequences: list[Ints]) -> Strategy:
        if not choice.needs.share_prefixes or not (fraction := shared_fraction(sequences)):
            return choice.strategy
        sharing = choice.with_needs(shared_fraction=1 if self.insists_on_sharing else fraction)
        if self.insists_on_sharing and not sharing.strategy.shares_prefixes:
            raise PadkitError(
                f"share_prefixes=True would change what is learnt, since {obstacle_to_sharing(sharing).reason}. Turn "
                'off dropout, noise and auxiliary losses, or use share_prefixes="auto".'
            )
        return sharing.strategy

    def _require_several_passes_to_work(self) -> None:
        name = self.choice.rules.name
        if self.has_images:
            raise PadkitError(f"{name} treats long rows differently. With images, use one row in a batch.")
        if is_sharded(self.backbone):
            raise PadkitError(
                f"Rows of {self.real.sum(1).tolist()} tokens need separate passes of {name}, which treats long rows "
                "differently. The model is sharded, so the processes would wait for each other for ever. Cut the "
                "rows, or use one row in a batch."
            )

    def _inputs(self, move: Relayout, one: Pass) -> Batch:
        call, rules = self.call, self.choice.rules
        inputs = {name: value for name, value in call.items() if name not in ("attention_mask", "position_ids")}
        inputs |= {"use_cache": False} if rules.takes_use_cache else {}
        inputs |= as_tensors(one.strategy.arguments(rules, move.layout), call["attention_mask"].device)
        for name, value in self._token_fields.items():
            inputs[name] = move.forth(value, rules.filler(None) if name == "input_ids" else 0)
        if self._own_positions is not None:
            inputs["position_ids"] = move.forth_on_each_axis(self._own_positions)
        return inputs

    @contextmanager
    def _uncompiled_unless_it_can_be(self, one: Pass) -> Iterator[None]:
        with ExitStack() as stack:
            if self.choice.facts.compiled and not one.strategy.can_be_compiled:
                stack.enter_context(running_with(in_compiled_code=False))
                stack.enter_context(eagerly())
            yield

    @contextmanager
    def _as_on_the_padded_batch(self, move: Relayout) -> Iterator[None]:
        """A pooler reads each row's first column, and NEFTune divides its noise by the root of the width."""
        with ExitStack() as stack:
            if move.layout.kind != "right" and isinstance(pooler := getattr(self.backbone, "pooler", None), nn.Module):
                hook = pooler.register_forward_pre_hook(
                    lambda _, inputs: move.padded_on_the_right(inputs[0]) if inputs[0].ndim == 3 else None
                )
                stack.callback(hook.remove)
            if alpha := getattr(embedding := token_embedding_of(self.backbone), "neftune_noise_alpha", None):
                alpha *= math.sqrt(move.layout.width / move.real.shape[1])
                stack.enter_context(overriding(embedding, neftune_noise_alpha=alpha))
            yield


def _sum_of_tensors(first: object, *others: torch.Tensor) -> object:
    return sum(others, first) if isinstance(first, torch.Tensor) else first
