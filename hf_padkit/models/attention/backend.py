"""`attn_implementation="padkit"`: attention per example in a flat row, and stock SDPA for everything else."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse, pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_padkit.compat.torch_internals import writes_so_far
from hf_padkit.compat.transformers_internals import ATTENTION_SETTING, attention_of
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.attention import NAME
from hf_padkit.models.attention.kernels import Attention, Kernel, additive_mask
from hf_padkit.models.attention.masks import Block, DeferredMask, blocks_of
from hf_padkit.models.attention.prefix_tree import attend_in_tree
from hf_padkit.models.attention.varlen import varlen_attention
from hf_padkit.models.introspection import configs_of, is_a_vision_config
from hf_padkit.models.recomputation import also_when_recomputed
from hf_padkit.models.restoring import shared_override
from hf_padkit.models.running_pass import running_pass, running_with

_lengths_by_tensor = WeakIdKeyDictionary()


def attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes `[rows, heads, tokens, size]` and returns `[rows, tokens, heads, size]`, like Transformers' own."""
    kernel = Kernel(module, dropout, scaling, options)
    attention, rule = kernel.for_this_layer(), getattr(attention_mask, "rule", None)
    if (step := running_pass().step) is not None:
        if kernel.needs_the_whole_row or (rule is None and attention_mask is not None):
            raise PadkitError("Its attention needs a mask or a bias over all tokens.")
        _note("with a cache")
        return step.attend(attention, module, query, key, value, rule and rule.sees), None
    if rule and rule.tree is not None and not kernel.needs_the_whole_row:
        _note("in a tree")
        return attend_in_tree(attention, query, key, value, rule.branches), None
    # Some models hand the text's boundaries to their vision tower too.
    sees_patches = is_a_vision_config(vars(module).get("config"))
    lengths = None if sees_patches else _example_lengths(query, key, attention_mask, options)
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if lengths is None and kernel.is_sdpa:
        _note("whole row")
        mask = rule.dense.to(query.device) if rule else attention_mask
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, query, key, value, mask, dropout=dropout, scaling=scaling, **options
        )
    if lengths is None or kernel.needs_the_whole_row:
        _note("whole row")
        mask = additive_mask(query, key, attention_mask, causal)
        if lengths is not None:
            example = torch.repeat_interleave(torch.tensor(lengths, device=query.device))
            mask = mask.masked_fill(example[:, None] != example, torch.finfo(query.dtype).min)
        return attention(query, key, value, mask, False), None
    _note("per example")
    blocks = _blocks(attention_mask, lengths, causal)
    by_blocks = partial(_attend_by_blocks, attention, query, key, value, blocks)
    if query.is_cuda and kernel.is_sdpa and not dropout and len(blocks) > 1 and not running_pass().bitwise:
        return varlen_attention(query, key, value, blocks, lengths, scaling, by_blocks), None
    return by_blocks(), None


def _attend_by_blocks(
    attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: list[Block]
) -> torch.Tensor:
    # One split, not a slice per block: the backward pass of each slice would fill a tensor as long as the row.
    sizes = [block.count * block.length for block in blocks]
    pieces = zip(*(states.squeeze(0).transpose(0, 1).split(sizes) for states in (query, key, value)), strict=True)
    outputs = []
    for block, states in zip(blocks, pieces, strict=True):
        q, k, v = (part.unflatten(0, (block.count, block.length)).transpose(1, 2) for part in states)
        outputs.append(attention(q, k, v, block.mask, block.causal).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()).unsqueeze(0)


def _example_lengths(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, options: Batch
) -> tuple[int, ...] | None:
    """The lengths of the examples in a flat row, or None for any other batch."""
    width = query.shape[2]
    if len(query) != 1 or key.shape[2] != width:
        return None
    edges, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    if edges is not None:
        lengths = _read_once(edges, lambda: edges.flatten().diff().tolist())
        return lengths if sum(lengths) == width else None
    if not isinstance(mask, DeferredMask) or positions is None or positions.shape != (1, width):
        return None

    def between_restarts() -> list[int]:
        restarts = (positions[0, 1:] == positions.min()).nonzero().flatten() + 1
        return [end - start for start, end in pairwise([0, *restarts.tolist(), width])]

    return _read_once(positions, between_restarts)


def _read_once(boundaries: torch.Tensor, read: Callable[[], list[int]]) -> tuple[int, ...]:
    """Reading from a GPU waits for it, so there the layers share one reading until the tensor is written to."""
    if boundaries.is_cpu or (writes := writes_so_far(boundaries)) is None:
        return tuple(read())
    if _lengths_by_tensor.get(boundaries, [None])[0] != writes:
        _lengths_by_tensor[boundaries] = writes, tuple(read())
    lengths: tuple[int, ...] = _lengths_by_tensor[boundaries][1]
    return lengths


def _blocks(mask: torch.Tensor | None, lengths: tuple[int, ...], causal: bool) -> list[Block]:
    if mask is None:
        return blocks_of(lengths, causal=causal)
    if isinstance(mask, DeferredMask):
        return mask.rule.blocks(lengths)
    whole = mask[0].expand(-1, sum(lengths), -1)
    blocks = []
    for block in blocks_of(lengths):
        edges = range(block.start, block.start + block.count * block.length + 1, block.length)
        blocks.append(replace(block, mask=torch.stack([whole[:, a:b, a:b] for a, b in pairwise(edges)])))
    return blocks


def _note(route: str) -> None:
    if (routes := running_pass().attention_routes) is not None:
        routes.add(route)


@contextmanager
def routes_taken() -> Iterator[set[str]]:
    """Collects how attention was computed meanwhile: "per example", "in a tree", "with a cache" or "whole row"."""
    with running_with(attention_routes=(routes := set[str]())):
        yield routes


def can_switch_attention(model: nn.Module) -> bool:
    """Flash and flex attention keep examples apart themselves, and are left on."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return bool(parts) and all(attention_of(part.config) in ("sdpa", "eager", NAME) for part in parts)


def padkit_attention(model: nn.Module) -> AbstractContextManager[None]:
    """Switches the back end on for some passes, and for their recomputation under activation checkpointing."""
    configs = list(filterfalse(is_a_vision_config, configs_of(model)))
    return also_when_recomputed(model, lambda _: shared_override(configs, ATTENTION_SETTING, lambda _: NAME))
