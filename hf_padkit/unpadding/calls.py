"""The plan by which `unpad` runs a model, and what keeps a call from being run by it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.batches.unbatching import Unbatched, as_array
from hf_padkit.compat.torch_internals import hooks_of
from hf_padkit.compat.transformers_internals import ADAPTER_SWITCHES
from hf_padkit.engine.choice import StrategyChoice, safe_strategies
from hf_padkit.engine.strategies.strategy import Needs
from hf_padkit.layout.record import Batch, Kind
from hf_padkit.models.conditions import Conditions
from hf_padkit.models.fingerprint import library_of
from hf_padkit.models.introspection import is_encoder_decoder, setting_of, task_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.running_pass import reading_the_model_once, running_pass
from hf_padkit.rows.media.images import has_pixels

CACHES = ("past_key_values", "cache", "cache_params", "mems")
# A language model is given these of images that have become embeddings. Any other field may bear on its attention.
_FIELDS_AFTER_IMAGES = {"inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks"}


@dataclass(eq=False)
class UnpadPlan:
    """How one model runs under one set of conditions."""

    choice: StrategyChoice
    """The backbone's strategy for rows that share nothing, with all that has been measured so far."""
    head_rules: ModelRules
    head_side: Kind = "right"
    """The side on which a head that gives one result for each row needs its padding."""
    needs_token_types: bool = False
    """Whether the rows are just moved to right padding. PaliGemma's mask is sound only where token types make it."""
    reads_its_padding: bool = False
    """Whether the model takes an output from a row's padding even on the right, as SigLIP pools its last column."""
    audit_key: Hashable = None
    """The conditions under which audits are kept. None for a sharded model, whose every pass is communication."""

    def choice_for(self, backbone: PreTrainedModel, needs: Needs) -> StrategyChoice:
        """Return the strategy for one call. A faster one is tried only once a call could use it."""
        choice = self.choice.for_needs(needs)
        if not choice.is_provisional or running_pass().is_a_check:
            return choice
        with reading_the_model_once():
            measured = next(safe_strategies(backbone, needs))
        if not measured.rules.measured:  # it has been sharded since, and no proxy model can be built
            return choice
        if all(verdict.lasting for verdict in measured.rules.verdicts.values()):
            self.choice = self.choice.with_rules(measured.rules)
        return measured


@dataclass(frozen=True)
class HeadCall:
    """What the head's part of a call tells the backbone's."""

    backbone: PreTrainedModel
    plan: UnpadPlan
    conditions: Conditions
    """The conditions for which the plan was made. An autocast may begin between the head and the backbone."""
    batch: Unbatched
    """The caller's batch. Some heads keep to themselves the arguments that mark a packed row's documents."""
    has_positions: bool
    has_images: bool
    """Whether the batch holds images, and so is padded on the right, which is exact even if the padding stays."""


def uses_a_cache(call: Batch) -> bool:
    return bool(call.get("use_cache")) or any(call.get(name) is not None for name in CACHES)


def has_media(call: Batch) -> bool:
    return has_pixels(call) or call.get("pixel_values_videos") is not None


def has_virtual_tokens(model: PreTrainedModel) -> bool:
    """PEFT puts its own method here while its `generate` runs."""
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return any(config.is_prompt_learning for config in (getattr(wrapper, "peft_config", None) or {}).values())


def why_a_cache_pins_the_tokens(module: PreTrainedModel, call: Batch, *, is_outermost: bool) -> str:
    """An encoder-decoder's cache is the decoder's, and leaves the encoder free."""
    if is_encoder_decoder(module):
        return ""
    if uses_a_cache(call):
        return "it passes a cache or asks for one"
    return "it passes an empty cache, and may expect one back" if is_outermost and _begins_a_cache(module, call) else ""


def why_the_mask_pins_the_tokens(call: Batch, batch: Unbatched | None) -> str:
    if batch is None:
        return f"its mask has the shape {list(call['attention_mask'].shape)}, and not one value for each token"
    return "" if batch.has_plain_mask or batch.is_packed else "its mask holds other values than 0 and 1, or no 1"


def with_masked_tokens(model: PreTrainedModel, call: Batch, batch: Unbatched) -> Unbatched:
    """Count as part of its row each masked position that holds no padding, as in ColBERT's expanded queries."""
    ids, real = call.get("input_ids"), batch.real
    behind_a_token = ~real & (real.cumsum(1) > 0)
    if ids is None or ids.numel() != real.size or batch.is_packed or not behind_a_token.any():
        return batch
    ids = as_array(ids).reshape(real.shape)
    configs = model.config.get_text_config(), model.config, getattr(model, "generation_config", None)
    named = (getattr(config, f"{kind}_token_id", None) for config in configs for kind in ("pad", "eos", "bos", "sep"))
    fillers = [0, 1, *(token for value in named if value is not None for token in np.ravel(value))]
    # A tokenizer may pad with a token that the config does not name. A head's outputs there are of no use to anyone.
    if (task := task_of(model)).known and not task.masks_tokens and len(edges := ids[:, [0, -1]][~real[:, [0, -1]]]):
        fillers.append(np.bincount(edges.clip(0)).argmax())
    masked = behind_a_token & ~np.isin(ids, fillers)
    return replace(batch, real=real | masked, has_masked_tokens=True) if masked.any() else batch


def why_a_field_keeps_the_padding(call: Batch, batch: Unbatched, rules: ModelRules, *, has_images: bool) -> str:
    """Name a tensor of the backbone's call that cannot move with the tokens, or return an empty string."""
    for name, value in call.items():
        if not getattr(value, "shape", ()) or (name == "labels" and labels_whole_rows(rules)):
            continue
        if batch.is_packed and name in PACKING_COLUMNS:
            continue
        if has_images and name not in _FIELDS_AFTER_IMAGES:
            return f"`{name}` comes with images"
        if batch.positions is None if name == "position_ids" else value.shape[:2] != batch.shape:
            return f"`{name}` has no value for each token"
        if name.startswith("encoder_"):
            return f"`{name}` belongs to another sequence"
    return ""


def labels_whole_rows(rules: ModelRules) -> bool:
    """Say whether a backbone takes a label for each row, as Perceiver's classifier does, which is its own backbone."""
    return rules.task.labels == "example" and not rules.length_faults


def _begins_a_cache(module: PreTrainedModel, call: Batch) -> bool:
    """A decoding loop begins with `cache=None`, and counts on the config's default to get a cache back."""
    if not call.keys() & CACHES or call.get("use_cache") is not None or call.get("labels") is not None:
        return False
    decodes = setting_of(module, "is_decoder") is not False or is_encoder_decoder(module)
    return bool(decodes and setting_of(module, "use_cache")) and not (module.training and torch.is_grad_enabled())


def may_save_work(call: Batch, batch: Unbatched) -> bool:
    """Return False for a batch without padding whose rows all begin differently."""
    ids = call.get("input_ids")
    return not batch.is_whole or (ids is not None and len(set(ids[..., 0].flatten().tolist())) < len(batch.real))


def has_arguments_for_each_row(model: PreTrainedModel) -> bool:
    """During a call with `adapter_names` or an activated LoRA, PEFT's hooks hold values for the caller's own rows."""
    layers = (
        (part for part in model.modules() if ADAPTER_SWITCHES[0] in vars(part)) if hasattr(model, "peft_config") else ()
    )
    return any(library_of(hook) == "peft" for layer in islice(layers, 1) for hook in hooks_of(layer).values())
