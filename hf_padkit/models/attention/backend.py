"""`attn_implementation="padkit"`: attention per example in a flat row, and stock SDPA for everything else."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_padkit.compat.torch_internals import writes_so_far
from hf_padkit.compat.transformers_internals import ATTENTION_SETTING, attention_of
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.attention import NAME
from hf_padkit.models.attention.dispatch import attend_by_pattern, note_route
from hf_padkit.models.attention.kernels import Kernel, additive_mask
from hf_padkit.models.attention.masks import A_MASK, MORE_THAN_SDPA, DeferredMask
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.windows import CAUSAL, FULL, UNLIMITED, Sees, Window, is_causal, window_in
from hf_padkit.models.introspection import configs_of, is_a_vision_config, modules_of
from hf_padkit.models.patching import also_when_recomputed, patch
from hf_padkit.models.running_pass import read_once, running_pass, running_with

_patterns_by_edges = WeakIdKeyDictionary()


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
    if (needs := running_pass().attention_needs) is not None:
        needs.update(_needs_of(kernel, attention_mask))
    if (step := running_pass().step) is not None:
        if kernel.needs_the_whole_row or (rule is None and attention_mask is not None):
            raise PadkitError("Its attention needs a mask or a bias over all tokens.")
        note_route("with a cache")
        return step.attend(attention, module, query, key, value, rule and rule.sees), None
    if rule and rule.tree is not None and not kernel.needs_the_whole_row:
        return attend_by_pattern(kernel, query, key, value, rule.tree), None
    # Some models hand the text's boundaries to their vision tower too.
    sees_patches = is_a_vision_config(vars(module).get("config"))
    causal = is_causal(module, options)
    pattern = None if sees_patches else _flat_row(query, key, attention_mask, options, causal=causal)
    if pattern is None and kernel.is_sdpa:
        note_route("whole row")
        mask = rule.dense.to(query.device) if rule else attention_mask
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, query, key, value, mask, dropout=dropout, scaling=scaling, **options
        )
    if pattern is None or kernel.needs_the_whole_row:
        note_route("whole row")
        mask = additive_mask(query, key, attention_mask, causal)
        if pattern is not None:
            example = torch.as_tensor(pattern.layout.example_numbers()[0], device=query.device)
            mask = mask.masked_fill(example[:, None] != example, torch.finfo(query.dtype).min)
        return attention(query, key, value, mask, False), None
    return attend_by_pattern(kernel, query, key, value, pattern, None if rule else attention_mask), None


def _flat_row(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, options: Batch, *, causal: bool
) -> Pattern | None:
    """It is None for any other batch than a flat row."""
    if len(query) != 1 or key.shape[2] != query.shape[2]:
        return None
    width, edges = query.shape[2], options.get("cu_seq_lens_q")
    if isinstance(mask, DeferredMask):
        rule = mask.rule
        rule.flat_row = rule.flat_row or _read_boundaries(
            width, edges, options.get("position_ids"), rule.sees, rule.device
        )
        return rule.flat_row
    if edges is None:
        return None
    window = CAUSAL if causal and mask is None else FULL
    read = partial(_read_boundaries, width, edges, None, window, query.device)
    if edges.is_cpu or (writes := writes_so_far(edges)) is None:
        return read()
    # Reading from a GPU waits for it, so there the layers share one reading until the tensor is written to.
    if _patterns_by_edges.get(edges, [None])[0] != (state := (writes, width, window)):
        _patterns_by_edges[edges] = state, read()
    pattern: Pattern | None = _patterns_by_edges[edges][1]
    return pattern


def _read_boundaries(
    width: int, edges: torch.Tensor | None, positions: torch.Tensor | None, rule: Window | Sees, device: torch.device
) -> Pattern | None:
    if edges is not None:
        lengths = np.diff(edges.flatten().tolist())
    elif positions is not None and positions.shape == (1, width):
        places = positions[0].cpu().numpy()
        lengths = np.diff(np.flatnonzero(places[1:] == places.min()) + 1, prepend=0, append=width)
    else:
        return None
    return Pattern(Layout.of("flat", lengths[lengths > 0]), rule, device) if lengths.sum() == width else None


def _needs_of(kernel: Kernel, mask: torch.Tensor | None) -> Iterator[str]:
    """Yields what a layer needs beyond the boundaries of the examples and its own arguments."""
    window = window_in(kernel.module, kernel.options)
    # A causal mask counts the query as part of its window, and a bidirectional one does not.
    size = None if window.left == UNLIMITED else window.left + (window.right == 0)
    if isinstance(mask, DeferredMask):
        yield from [A_MASK] if mask.rule.arguments.get("local_size") != size else []
    elif mask is not None or size is not None:
        yield A_MASK
    if not kernel.is_sdpa:
        yield MORE_THAN_SDPA


@contextmanager
def attention_needs() -> Iterator[set[str]]:
    """Collects what any layer needed meanwhile that a plain flash kernel lacks: `A_MASK` or `MORE_THAN_SDPA`."""
    with running_with(attention_needs=(needs := set[str]())):
        yield needs


@contextmanager
def routes_taken() -> Iterator[set[str]]:
    """Collects how attention was computed meanwhile: "per example", "in a tree", "with a cache" or "whole row"."""
    with running_with(attention_routes=(routes := set[str]())):
        yield routes


def can_switch_attention(model: nn.Module) -> bool:
    """Flash and flex attention keep examples apart themselves, and are left on."""
    parts = _transformers_models_in(model)
    return bool(parts) and all(attention_of(part.config) in ("sdpa", "eager", NAME) for part in parts)


@read_once
def _transformers_models_in(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in modules_of(model) if "config" in vars(module) and isinstance(module, PreTrainedModel)]


def padkit_attention(model: nn.Module, name: str = NAME) -> AbstractContextManager[None]:
    """Switches the back end on for some passes, and for their recomputation under activation checkpointing."""
    configs = list(filterfalse(is_a_vision_config, configs_of(model)))

    @contextmanager
    def switched(_: nn.Module | None) -> Iterator[None]:
        with ExitStack() as stack:
            for config in configs:
                stack.enter_context(patch(config, **{ATTENTION_SETTING: name}))
            yield

    return also_when_recomputed(model, switched)
