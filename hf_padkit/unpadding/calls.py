"""Reads a caller's padded batch: whether `unpad` can serve it, and how the plan says to run it."""

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch
from transformers import PreTrainedModel

from hf_padkit.compat.torch_internals import hooks_of
from hf_padkit.compat.transformers_internals import ADAPTER_SWITCHES
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.choice import StrategyChoice
from hf_padkit.layout.record import Batch, Kind
from hf_padkit.models.fingerprint import library_of
from hf_padkit.models.introspection import is_encoder_decoder, setting_of
from hf_padkit.models.model_rules import ModelRules

if TYPE_CHECKING:
    from hf_padkit.unpadding.packed import Documents

Mask = npt.NDArray[np.bool_]

_CACHES = ("past_key_values", "cache", "cache_params", "mems")


@dataclass(frozen=True)
class UnpadPlan:
    """It holds for one model under one set of conditions."""

    choice: StrategyChoice
    """It is that of the backbone, for rows that share nothing."""
    head_rules: ModelRules
    head_side: Kind | None = None
    """A head that gives one result for each row needs its padding on this side."""
    needs_token_types: bool = False
    """PaliGemma's mask is sound only where token types make it, so its rows are just moved to right padding."""
    audit: Audit | None = None
    """It is None for a sharded model, since every further pass of that would be communication."""


@dataclass(frozen=True)
class HeadCall:
    """What the head's part of a call tells the backbone's."""

    plan: UnpadPlan
    has_positions: bool
    has_images: bool = False
    """The batch is padded on the right, which is exact even where the backbone cannot take the padding off."""
    documents: "Documents | None" = None
    """Some heads keep to themselves the arguments that mark a packed row's documents."""


def sequences_in(call: Batch) -> torch.Tensor | None:
    sequences: torch.Tensor | None = call.get("input_ids")
    return call.get("inputs_embeds") if sequences is None else sequences


def uses_a_cache(call: Batch) -> bool:
    return bool(call.get("use_cache")) or any(call.get(name) is not None for name in _CACHES)


def why_padding_stays(
    module: PreTrainedModel, call: Batch, *, has_choices: bool, is_outermost: bool = True
) -> str | None:
    mask, sequences = call["attention_mask"], sequences_in(call)
    assert sequences is not None
    if uses_a_cache(call):
        return "it passes a cache or asks for one"
    if is_outermost and _begins_a_cache(module, call):
        return "it passes an empty cache, and may expect one back"
    attentions = call.get("output_attentions")
    if attentions or (attentions is None and module.config.output_attentions):
        return "it asks for the attention weights"
    if call.get("pixel_values_videos") is not None:
        return "it holds video"
    if mask.ndim != 2 + has_choices or sequences.shape[: mask.ndim] != mask.shape:
        return f"its mask has the shape {list(mask.shape)}, and not one value for each token"
    return None if mask.max() == 1 and mask.min() >= 0 else "its mask holds other values than 0 and 1, or no 1"


def _begins_a_cache(module: PreTrainedModel, call: Batch) -> bool:
    """A decoding loop begins with `cache=None`, and counts on the config's default to get a cache back."""
    if not call.keys() & _CACHES or call.get("use_cache") is not None or call.get("labels") is not None:
        return False
    decodes = setting_of(module, "is_decoder") is not False or is_encoder_decoder(module)
    return bool(decodes and setting_of(module, "use_cache")) and not (module.training and torch.is_grad_enabled())


def may_save_work(call: Batch, real: Mask) -> bool:
    """It is False for a batch without padding whose rows all begin differently."""
    ids = call.get("input_ids")
    return not real.all() or (ids is not None and len(set(ids[..., 0].flatten().tolist())) < real[..., 0].size)


def has_arguments_for_each_row(model: PreTrainedModel) -> bool:
    """During a call with `adapter_names` or an activated LoRA, PEFT's hooks hold values for the caller's own rows."""
    layers = (
        (part for part in model.modules() if ADAPTER_SWITCHES[0] in vars(part)) if hasattr(model, "peft_config") else ()
    )
    return any(library_of(hook) == "peft" for layer in islice(layers, 1) for hook in hooks_of(layer).values())
