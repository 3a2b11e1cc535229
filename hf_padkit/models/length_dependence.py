"""What goes wrong only from some length on: faults that are read from the config, and a model's hard limit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_padkit.compat.transformers_internals import MASKS_RESTART_IN_FLAT_ROWS
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.introspection import read_setting, setting_of, token_embedding_of
from hf_padkit.models.patching import Interceptor, TorchFunction
from hf_padkit.planning.budget import Ints

_ALL: tuple[Kind, ...] = ("right", "left", "flat")
_SHIFTED: tuple[Kind, ...] = ("left", "flat")

# Settings that give the length from which attention picks keys, or cuts the row into blocks counted from column 0.
_KEY_BUDGETS = ("index_topk", "indexer_budget", "keep_window_size", "lsh_attn_chunk_length")
_BLOCK_SIZES = ("local_attn_chunk_length", "global_block_size")


@dataclass(frozen=True)
class LengthFault:
    threshold: int
    """The longest length at which nothing goes wrong."""
    reason: str
    kinds: tuple[Kind, ...] = _ALL
    by_position: bool = False
    """It follows the largest position in the batch, and not the batch's width."""
    single_step: bool = False
    """All lengths beyond the threshold are treated alike."""
    across_rows: bool = False
    """Even rows of equal length affect each other."""

    def classes(self, lengths: Ints) -> Ints:
        return np.where(lengths > self.threshold, 1 if self.single_step else lengths, 0)

    def affects(self, layout: Layout) -> bool:
        several = len(layout.lengths) > 1
        if self.across_rows:
            return several or layout.has_padding
        if layout.kind not in self.kinds:
            return False
        if self.by_position:
            # Right padding takes positions too, since the model numbers every column.
            seen = np.append(layout.lengths, layout.width) if layout.kind == "right" else layout.lengths
            return len(set(self.classes(seen).tolist())) > 1
        return layout.width > self.threshold and (layout.has_padding or (layout.kind == "flat" and several))


def length_faults_of(config: PreTrainedConfig) -> tuple[LengthFault, ...]:
    if not hasattr(config, "sub_configs"):
        return ()
    faults = [*_rotary_faults(config), *_sparse_attention_faults(config), *_capacity_faults(config)]
    for name in config.sub_configs:
        if "vision" not in name and "audio" not in name:
            faults += length_faults_of(read_setting(config, name))
    return tuple(dict.fromkeys(faults))


def _rotary_faults(config: PreTrainedConfig) -> Iterator[LengthFault]:
    parameters = read_setting(config, "rope_parameters") or read_setting(config, "rope_scaling") or {}
    per_layer_type = [part for part in parameters.values() if isinstance(part, Mapping)]
    for part in per_layer_type or [parameters]:
        kind = str(part.get("rope_type") or part.get("type"))
        longest = _number(config, "max_position_embeddings")
        original = part.get("original_max_position_embeddings") or _number(config, "original_max_position_embeddings")
        if "dynamic" in kind and longest and not part.get("alpha"):
            reason = f"dynamic RoPE rescales every row by the longest one beyond {longest} tokens"
            yield LengthFault(longest, reason, by_position=True)
        elif (kind in ("longrope", "su") or "long_mscale" in part) and (threshold := original or longest):
            reason = f"longrope switches every row to other frequencies once one is longer than {threshold} tokens"
            yield LengthFault(threshold, reason, by_position=True, single_step=True)


def _sparse_attention_faults(config: PreTrainedConfig) -> Iterator[LengthFault]:
    block = _number(config, "block_size")
    if block and read_setting(config, "attention_type") == "block_sparse":
        threshold = (5 + 2 * _number(config, "num_random_blocks")) * block
        yield LengthFault(threshold, f"attention turns block-sparse in batches wider than {threshold}")
    elif block and _number(config, "num_global_tokens"):
        threshold = block // 2 if read_setting(config, "stagger_local_blocks") else block
        yield LengthFault(threshold, "attention works in blocks counted from the first column", _SHIFTED)
    budgets = [_number(config, name) for name in _KEY_BUDGETS]
    budgets.append(_number(config, "index_topk_blocks") * _number(config, "index_block_size"))
    for budget in filter(None, budgets):
        yield LengthFault(budget, f"attention picks {budget} keys, and the pick depends on the batch's width")
    for size in filter(None, (_number(config, name) for name in _BLOCK_SIZES)):
        yield LengthFault(size, "attention works in blocks counted from the first column", _SHIFTED)
    if (chunk := _number(config, "attention_chunk_size")) and not MASKS_RESTART_IN_FLAT_ROWS:
        yield LengthFault(chunk, "attention works in chunks counted from the first column", ("flat",))
    if read_setting(config, "attn_temperature_tuning") and (step := _number(config, "floor_scale")):
        yield LengthFault(step - 1, f"the attention temperature rises every {step} columns", _SHIFTED)


def _capacity_faults(config: PreTrainedConfig) -> Iterator[LengthFault]:
    capacity = _number(config, "expert_capacity")
    share = read_setting(config, "moe_eval_capacity_token_fraction")
    if share is not None and not share >= 1:
        yield LengthFault(1, "all rows of a batch compete for each expert's capacity", across_rows=True)
    elif share is None and capacity:
        yield LengthFault(capacity, f"padding takes up each expert's capacity of {capacity} tokens")


def _number(config: PreTrainedConfig, name: str) -> int:
    value = read_setting(config, name)
    return value if isinstance(value, int) and value > 0 else 0


class PositionTables(Interceptor):
    """Watches a pass over `length` tokens for embeddings that are looked up at consecutive indices."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.lookups: list[tuple[torch.Tensor, int]] = []
        self.first_position = 0
        """A table with a row for padding, as RoBERTa's, is looked up by the `position_ids` themselves."""

    def call(self, function: TorchFunction, /, *args: torch.Tensor, **kwargs: object) -> object:
        if function is nn.functional.embedding and args[0].numel() >= self.length:
            # Some models pad the row themselves before they number it.
            indices = args[0].reshape(-1, args[0].shape[-1])[0, : self.length]
            one_row = args[0].numel() == args[0].shape[-1]
            if one_row and len(indices) == self.length and bool((indices.diff() == 1).all()):
                self.lookups.append((args[1], int(indices[0])))
                if kwargs.get("padding_idx") == int(indices[0]) - 1:
                    self.first_position = int(indices[0])
        return function(*args, **kwargs)

    def hard_limit(self, model: nn.Module) -> int | None:
        growing = [module for module in model.modules() if _extends_itself(module)]
        grown = {id(weight) for module in growing for weight in module.parameters(recurse=False)}
        others = grown | {id(getattr(token_embedding_of(model), "weight", None))}
        limits = [len(table) - first for table, first in self.lookups if id(table) not in others]
        # Fixed sinusoids are indexed directly.
        declared = setting_of(model, "max_position_embeddings")
        for module in model.modules():
            tables = [buffer for buffer in module.buffers(recurse=False) if buffer.is_floating_point()]
            if not _extends_itself(module) and any(table.ndim == 2 and len(table) == declared for table in tables):
                limits.append(declared)
        return min(limits, default=None)


def _extends_itself(module: nn.Module) -> bool:
    return any(hasattr(module, name) for name in ("make_weights", "make_weight", "inv_freq"))


def faults_of_a_wide_row(faults: Iterable[LengthFault]) -> list[LengthFault]:
    """These follow the width of a flat row, however short its examples are."""
    return [fault for fault in faults if "flat" in fault.kinds and not fault.by_position]
