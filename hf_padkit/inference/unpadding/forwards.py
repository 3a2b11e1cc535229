"""What stands in for a model's `forward` while `unpad` is on: one kind for the backbone, and one for its head."""

import inspect
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Literal

import numpy as np
import numpy.typing as npt
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.compat.torch_internals import tree_map
from hf_padkit.compat.transformers_internals import CHECKPOINT_FUNCTIONS
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.inference.unpadding.relayout import Relayout
from hf_padkit.layout.record import Batch, Kind, Layout, as_tensors
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.attention.prefix_tree import running_tree
from hf_padkit.models.introspection import pad_id_of, setting_of, token_embedding_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import calls_go_unchanged, forgetting_lengths, overriding, setting
from hf_padkit.passes.planner import flat_is_fast, least_worth_sharing
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.probe.saving_trials import has_dropout
from hf_padkit.probe.session import is_sharded
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.media.images import CROSS_MASK, has_pixels, is_image_field

Mask = npt.NDArray[np.bool_]
_CACHES = ("past_key_values", "cache", "cache_params", "mems")
# What a language model is given of images that have become embeddings. Any other field may bear on its attention.
_FIELDS_AFTER_IMAGES = {"inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks"}
_padded_on_the_right = ContextVar("padded_on_the_right", default=False)
"""Set during a call with images, which is right even where the backbone cannot take its padding off."""


@dataclass(frozen=True)
class UnpadPlan:
    rules: ModelRules
    """Those of the backbone."""
    flat: bool
    head_side: Kind | None = None
    """The side on which a head that gives one result for each row needs its padding."""
    share_prefixes: bool | Literal["auto"] = False
    draws_noise: bool = False
    needs_token_types: bool = False
    """As for PaliGemma, whose mask is sound only where these make it. Its rows are just moved to right padding."""


class PatchedForward:
    """It is set as an attribute, since some libraries call `forward` itself, past any hook."""

    def __init__(self, module: PreTrainedModel, plan: UnpadPlan, rules: ModelRules, warned: set[str]) -> None:
        self.module, self.plan, self.rules, self.warned = module, plan, rules, warned
        self.replaced, self.active = vars(module).get("forward"), True
        self.__wrapped__: Callable[..., object] = module.forward  # which gives it that signature
        self._positional = list(inspect.signature(module.forward).parameters)
        module.forward = self

    def remove(self) -> None:
        """Where accelerate has wrapped it since, it stays in place and lets every call through."""
        if vars(self.module).get("forward") is self and self.active:
            del self.module.forward
            vars(self.module).update({"forward": self.replaced} if self.replaced else {})
        self.active = False

    @property
    def __func__(self) -> Callable[..., object]:
        """Itself, unbound. accelerate wraps and binds this for mixed precision, so a copy then binds its own model."""
        plain: Callable[..., object] = self.__wrapped__.__func__  # type: ignore[attr-defined]

        def forward(module: nn.Module, /, *arguments: object, **options: object) -> object:
            return self(*arguments, **options) if module is self.module else plain(module, *arguments, **options)

        # With `functools.wraps`, accelerate's unwrapping would strip the stand-in too.
        vars(forward)["__signature__"] = inspect.signature(plain)
        return forward

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle of the model gets its own plain `forward`."""
        return (itemgetter(0), ([self.replaced],)) if self.replaced else (getattr, (self.module, "forward"))

    def __call__(self, *arguments: object, **options: object) -> object:
        call: Batch = dict(zip(self._positional, arguments, strict=False)) | options
        mask, sequences = call.get("attention_mask"), call.get("input_ids")
        sequences = call.get("inputs_embeds") if sequences is None else sequences
        if not self.active or calls_go_unchanged.get() or not isinstance(mask, torch.Tensor) or sequences is None:
            return self.__wrapped__(*arguments, **options)
        if (cause := self._why_not(call, mask, sequences)) is None:
            return self._serve(call, mask.cpu().numpy() != 0)
        padded = mask.ndim > 3 or not mask.all()
        if (
            padded
            and not _padded_on_the_right.get()
            and not self.warned
            and not any(frame.f_code.co_name == "generate" for frame, _ in traceback.walk_stack(None))
        ):
            self.warned.add(cause)
            message = f"unpad lets a call of {type(self.module).__name__} through with its padding, since {cause}."
            warnings.warn(f"{message} Its rows may differ from their single runs.", PadkitWarning, stacklevel=2)
        with setting(calls_go_unchanged, True):
            return self.__wrapped__(*arguments, **options)

    def _why_not(self, call: Batch, mask: torch.Tensor, sequences: torch.Tensor) -> str | None:
        if call.get("use_cache") or any(call.get(name) is not None for name in _CACHES):
            return "it passes a cache or asks for one"
        if call.get("output_attentions") or (
            call.get("output_attentions") is None and self.module.config.output_attentions
        ):
            return "it asks for the attention weights"
        if call.get("pixel_values_videos") is not None:
            return "it holds video"
        if mask.ndim != 2 + self.rules.task.has_choices or sequences.shape[: mask.ndim] != mask.shape:
            return f"its mask has the shape {list(mask.shape)}, and not one value for each token"
        return None if mask.max() == 1 and mask.min() >= 0 else "its mask holds other values than 0 and 1, or no 1"

    def _serve(self, call: Batch, real: Mask) -> object:
        raise NotImplementedError


class HeadForward(PatchedForward):
    """Keeps the head and the loss from reading padding. The backbone's stand-in does the unpadding."""

    def _serve(self, call: Batch, real: Mask) -> object:
        if self.rules.takes_use_cache and not self.rules.encoder_decoder and not self.rules.task.has_choices:
            call["use_cache"] = False  # or the config's default would reach the backbone as a request
        shape, real = real.shape[:-1], real.reshape(-1, real.shape[-1])
        if self.plan.needs_token_types and call.get("token_type_ids") is None and not real.all():
            raise PadkitError(f"{self.rules.name} reads its padding without `token_type_ids`. Pass the processor's.")
        if has_pixels(call) or self.plan.needs_token_types:
            with setting(_padded_on_the_right, True):
                return self._with_images(call, real, shape)
        after_padding = real & ~np.roll(real, 1, 1)
        after_padding[:, 0] = False
        scores_the_next = self.rules.shifts_labels and call.get("labels") is not None
        if scores_the_next and (after_padding & (real.cumsum(1) > 1)).any():
            return self._repadded(call, real, shape, "right")  # the token before a gap must predict the one after it
        if scores_the_next and after_padding.any():
            call["labels"] = call["labels"].masked_fill(
                torch.as_tensor(after_padding).to(call["labels"].device), IGNORED
            )
        if call.get("shift_labels") is not None:
            padding = torch.as_tensor(~real).to(call["shift_labels"].device)
            call["shift_labels"] = call["shift_labels"].masked_fill(padding.view_as(call["shift_labels"]), IGNORED)
        if self.plan.head_side and not real.all():
            return self._repadded(call, real, shape, self.plan.head_side)
        return self.__wrapped__(**call)

    def _with_images(self, call: Batch, real: Mask, rows: tuple[int, ...]) -> object:
        """The model itself gives images their positions and masks, and under right padding those are as alone."""
        if call.get(CROSS_MASK) is not None and len(real) > 1:
            raise PadkitError(f"{self.rules.name} lets each row see the padding of its images. Use one row in a batch.")
        if not (self.plan.rules.right.safe or self.plan.needs_token_types):
            raise PadkitError(f"{self.rules.name} cannot be unpadded with images: {self.plan.rules.right.reason}.")
        return self._repadded(call, real, rows, "right")

    def _repadded(self, call: Batch, real: Mask, rows: tuple[int, ...], side: Kind) -> object:
        move = Relayout(real, np.arange(len(real)), Layout.of(side, real.sum(1), width=real.shape[1]))
        fills = {"input_ids": pad_id_of(self.module) or 0, "labels": IGNORED, "shift_labels": IGNORED}
        for name, value in call.items():
            if is_image_field(name) and name != CROSS_MASK:
                continue
            if name == "position_ids" and value is not None:
                if value.ndim > len(rows) + 1:
                    call[name] = move.forth_on_each_axis(value)
                    continue
                value = value.expand(*rows, -1)
            belongs_to_the_tokens = not name.startswith("decoder_") and (name != "labels" or self.rules.shifts_labels)
            if belongs_to_the_tokens and getattr(value, "shape", ())[: len(rows) + 1] == (*rows, real.shape[1]):
                call[name] = move.forth(value.flatten(0, len(rows) - 1), fills.get(name, 0)).unflatten(0, rows)

        def back(output: torch.Tensor) -> object:
            shifted = self.rules.shifts_labels and getattr(output, "shape", ())[:2] == (len(real), real.shape[1] - 1)
            return move.back_from_second_column(output) if shifted else move.back(output)

        return tree_map(back, self.__wrapped__(**call))


class BackboneForward(PatchedForward):
    @property
    def _labels_whole_rows(self) -> bool:
        """A classifier that embeds the tokens itself, as Perceiver does, is its own backbone."""
        return self.rules.task.labels == "example" and not self.rules.length_faults

    def _why_not(self, call: Batch, mask: torch.Tensor, sequences: torch.Tensor) -> str | None:
        for name, value in call.items():
            if name == "labels" and self._labels_whole_rows:
                continue
            shape = getattr(value, "shape", ())
            shape = shape[-2:] if name == "position_ids" else shape  # images may have positions on several axes
            if len(shape) and _padded_on_the_right.get() and name not in _FIELDS_AFTER_IMAGES:
                return f"`{name}` comes with images"
            if len(shape) and shape[:2] != mask.shape and (name != "position_ids" or shape != (1, mask.shape[-1])):
                return f"`{name}` has no value for each token"
            if len(shape) and name.startswith("encoder_"):
                return f"`{name}` belongs to another sequence"
        return super()._why_not(call, mask, sequences)

    def _serve(self, call: Batch, real: Mask) -> object:
        fields = {name: value for name, value in call.items() if getattr(value, "ndim", 0) and name != "attention_mask"}
        fields = {name: fields[name] for name in fields if name != "labels" or not self._labels_whole_rows}
        own_positions = None
        if (positions := fields.pop("position_ids", None)) is not None:
            usual = real.cumsum(1) - 1 + self.rules.first_position
            positions = positions.expand(*positions.shape[:-2], *real.shape)
            own_positions = None if (positions.cpu().numpy() == usual)[..., real].all() else positions
        moves = list(self._moves(real, fields, own_positions is not None, call))
        if len(moves) > 1 and _padded_on_the_right.get():
            raise PadkitError(f"{self.rules.name} treats long rows differently. With images, use one row in a batch.")
        if real.all() and len(moves) == 1 and moves[0].layout.width * moves[0].layout.shape[0] == real.size:
            return self.__wrapped__(**call)
        if len(moves) > 1 and is_sharded(self.module):
            raise PadkitError(
                f"Rows of {real.sum(1).tolist()} tokens need separate passes of {self.rules.name}, which treats long "
                "rows differently. The model is sharded, so the processes would wait for each other for ever. Cut the "
                "rows, or use one row in a batch."
            )
        options = {name: value for name, value in call.items() if name not in ("attention_mask", "position_ids")}
        options |= {"use_cache": False} if self.rules.takes_use_cache else {}
        outputs = []
        for move in moves:
            inputs = as_tensors(self.rules.arguments(move.layout), call["attention_mask"].device)
            inputs |= {
                name: move.forth(value, self.rules.filler(None) * (name == "input_ids"))
                for name, value in fields.items()
            }
            inputs |= {} if own_positions is None else {"position_ids": move.forth_on_each_axis(own_positions)}
            with self._readied(move):
                outputs.append(tree_map(move.back, self.__wrapped__(**options | inputs)))
        return outputs[0] if len(outputs) == 1 else tree_map(_sum_of_tensors, *outputs)

    def _moves(self, real: Mask, fields: Batch, own_positions: bool, call: Batch) -> Iterator[Relayout]:
        """One for each group of rows that may share a pass, which is all of them unless a length keeps some apart."""
        rules, lengths, padded = self.rules, real.sum(1), self.rules.padded_kind()
        fast = flat_is_fast(self.module, training=self.module.training) or not rules.verdict(padded).safe
        # A flat row tells its examples apart by their positions, and a prefix tree does not need to.
        flat = self.plan.flat and fast and (not own_positions or rules.prefix_tree.safe)
        if own_positions and not flat and not rules.verdict(padded).safe:
            raise PadkitError(f"{rules.name} can be unpadded only with the positions of single runs. Pass no others.")
        kept = np.flatnonzero(lengths)
        classes = rules.classes("flat" if flat else padded, lengths[kept, None])
        ids = fields["input_ids"].cpu().numpy() if fields.keys() == {"input_ids"} and not own_positions else None
        for rows in [kept] if classes is None else [kept[classes == label] for label in np.unique(classes)]:
            if ids is not None and (tree := self._as_a_tree([ids[row][real[row]] for row in rows], call)):
                yield Relayout(real, rows[tree[0]], tree[1])
            elif flat and own_positions:
                yield Relayout(real, rows, Layout.tree(lengths[rows], np.zeros_like(rows)))
            else:
                yield Relayout(real, rows, Layout.of("flat" if flat else padded, lengths[rows]))

    def _as_a_tree(self, sequences: list[Ints], call: Batch) -> tuple[Ints, Layout] | None:
        if not self.plan.share_prefixes:
            return None
        order = alphabetical_order(sequences)
        tree = Layout.tree([len(sequences[at]) for at in order], shared_lengths([sequences[at] for at in order]))
        least = 0 if self.plan.share_prefixes is True else least_worth_sharing(self.module)
        if tree.width >= tree.lengths.sum() * (1 - least):
            return None
        routes = call.get("output_router_logits") or setting_of(self.module, "output_router_logits")
        if not self.module.training or not (self.plan.draws_noise or routes or has_dropout(self.module)):
            return order, tree
        if self.plan.share_prefixes is True:
            raise PadkitError(
                "share_prefixes=True would change what is learnt, since the model trains with dropout, noise or an "
                'auxiliary loss. Turn those off, or use share_prefixes="auto".'
            )
        return None

    @contextmanager
    def _readied(self, move: Relayout) -> Iterator[None]:
        module, layout = self.module, move.layout
        switches = layout.kind == "flat" and self.rules.flat_on_padkit.safe
        with ExitStack() as stack:
            stack.enter_context(setting(calls_go_unchanged, True))
            stack.enter_context(setting(running_tree, None if layout.shared is None else layout))
            if switches:
                stack.enter_context(padkit_attention(module))
            if self.rules.length_faults:
                stack.enter_context(forgetting_lengths(module))
            for part in module.modules() if switches and torch.is_grad_enabled() else ():
                for name in vars(part).keys() & CHECKPOINT_FUNCTIONS:
                    stack.enter_context(
                        overriding(part, **{name: partial(_checkpoint_on_padkit, module, vars(part)[name])})
                    )
            if layout.kind != "right" and isinstance(pooler := getattr(module, "pooler", None), nn.Module):
                hook = pooler.register_forward_pre_hook(
                    lambda _, inputs: move.padded_on_the_right(inputs[0]) if inputs[0].ndim == 3 else None
                )
                stack.callback(hook.remove)
            if alpha := getattr(embedding := token_embedding_of(module), "neftune_noise_alpha", None):
                # NEFTune divides its noise by the root of the width that it sees.
                stack.enter_context(
                    overriding(embedding, neftune_noise_alpha=alpha * math.sqrt(layout.width / move.real.shape[1]))
                )
            yield


def _checkpoint_on_padkit(
    model: nn.Module,
    checkpoint: Callable[..., object],
    layer: Callable[..., object],
    /,
    *arguments: object,
    **options: object,
) -> object:
    """The backward pass comes after the call has returned, and must recompute the layer with the same attention."""
    return checkpoint(padkit_attention(model)(layer), *arguments, **options)


def _sum_of_tensors(first: object, *others: torch.Tensor) -> object:
    return sum(others, first) if isinstance(first, torch.Tensor) else first
