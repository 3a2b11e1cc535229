"""Runs a padded batch through a model's backbone by the chosen strategy, and moves the outputs back."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.compat.torch_internals import eagerly, tree_map
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_sharing
from hf_padkit.engine.strategies.cached_prefixes import CACHED_PREFIXES
from hf_padkit.engine.strategies.flat import PREFIX_TREE
from hf_padkit.engine.strategies.strategy import Obstacle, Pass, Strategy
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import token_embedding_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import shared_fraction
from hf_padkit.rows.ragged import Array
from hf_padkit.unpadding.calls import Mask
from hf_padkit.unpadding.relayout import Origin, Relayout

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
    origin: Origin | None = None
    """It is given where the rows of `call` are the documents of the caller's packed rows."""
    strategy: Strategy | None = None
    """An audit sets it, so that its few rows run as the whole batch does."""

    def run(self) -> object:
        if len(self.passes) > 1:
            self._require_several_passes_to_work()
        elif self.runs_as_it_is:
            return self.forward(**self.call)
        outputs = []
        for move, one in self.passes:
            with (
                one.strategy.active(self.backbone, self.choice.rules, one),
                self._as_on_the_padded_batch(move),
                self._uncompiled_unless_it_can_be(one),
            ):
                # That strategy runs the backbone in stages, and has put them in the place of its `forward`.
                forward = self.backbone.forward if one.strategy == CACHED_PREFIXES else self.forward
                outputs.append(tree_map(move.back, forward(**self._inputs(move, one))))
        return outputs[0] if len(outputs) == 1 else tree_map(_sum_of_tensors, *outputs)

    @cached_property
    def passes(self) -> list[tuple[Relayout, Pass]]:
        return list(self._passes())

    @property
    def runs_as_it_is(self) -> bool:
        is_whole = not self.origin and bool(self.real.all())
        return is_whole and [one.positions for _, one in self.passes] == [self.real.size]

    def sequences_of(self, rows: Ints) -> list[Array]:
        """Gives these rows' ids, or zeros where the call brings embeddings."""
        return [self._tokens[row][self.real[row]] for row in rows]

    def with_rows(self, rows: Ints, strategy: Strategy) -> "PaddedBackboneCall":
        """Gives the call for just these rows, which must then run by this strategy."""
        index = torch.as_tensor(rows, device=self.call["attention_mask"].device)
        call = self._without_whole_row_labels() | {
            name: self.call[name][index] for name in (*self._token_fields, "attention_mask")
        }
        call["position_ids"] = None if self._own_positions is None else self._own_positions[..., index, :]
        call = {name: value for name, value in call.items() if name != "position_ids" or value is not None}
        return replace(self, call=call, real=self.real[rows], origin=None, strategy=strategy)

    def alone(self, row: int) -> object:
        """Runs one row through the plain `forward`."""
        real = torch.as_tensor(self.real[row], device=self.call["attention_mask"].device)
        call = {name: value for name, value in self._without_whole_row_labels().items() if name != "position_ids"}
        call |= {name: self.call[name][row][real][None] for name in (*self._token_fields, "attention_mask")}
        if self._own_positions is not None:
            call["position_ids"] = self._own_positions[..., row : row + 1, real]
        return self.forward(**call)

    def _without_whole_row_labels(self) -> Batch:
        return {name: value for name, value in self.call.items() if name != "labels" or name in self._token_fields}

    @cached_property
    def _tokens(self) -> Array:
        ids = self.call.get("input_ids")
        return np.zeros(self.real.shape, np.float32) if ids is None else ids.cpu().numpy()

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
            choice = choice.without(flat_row=_OWN_POSITIONS)
        lengths = real.sum(1)
        kept = np.flatnonzero(lengths)
        if choice.strategy.verdict(choice.rules).unsafe_tokens or choice.rules.prefix_tree.unsafe_tokens:
            choice = choice.with_needs(sequences=self.sequences_of(kept))
        classes = choice.strategy.classes(choice.rules, lengths[kept, None], choice.needs)
        shareable = self._token_fields.keys() == {"input_ids"} and self._own_positions is None
        for rows in [kept] if classes is None else [kept[classes == label] for label in np.unique(classes)]:
            sequences = self.sequences_of(rows)
            strategy = self.strategy or (self._sharing_strategy(choice, sequences) if shareable else choice.strategy)
            if strategy.kind == "flat" and self._own_positions is not None:
                # A tree whose branches share nothing keeps them apart, whatever their positions are.
                strategy, layout = PREFIX_TREE, Layout.tree(lengths[rows], np.zeros_like(rows))
            else:
                order = strategy.order(sequences) if strategy.shares_prefixes else np.arange(len(rows))
                rows, layout = rows[order], strategy.layout([sequences[at] for at in order])
            one = strategy.bare_pass(layout, self.sequences_of(rows), choice.rules)
            yield Relayout(real, rows, layout, self.origin), replace(one, numbers=rows.tolist())

    def _sharing_strategy(self, choice: StrategyChoice, sequences: list[Ints]) -> Strategy:
        if not choice.needs.share_prefixes or not (fraction := shared_fraction(sequences)):
            return choice.strategy
        routes = Obstacle("a router's loss must see every token") if self.call.get("output_router_logits") else None
        needs, fraction = (
            choice.needs.without(tree=routes) if routes else choice.needs,
            self.insists_on_sharing or fraction,
        )
        sharing = choice.for_needs(replace(needs, shared_fraction=fraction, gradients=torch.is_grad_enabled()))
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
                alpha *= math.sqrt(move.layout.width / (self.origin or move.real).shape[1])
                stack.enter_context(patch(embedding, neftune_noise_alpha=alpha))
            yield


def _sum_of_tensors(first: object, *others: torch.Tensor) -> object:
    return sum(others, first) if isinstance(first, torch.Tensor) else first
