"""Masks for padkit's attention. That of a flat row is never built whole, only piece by piece."""

import sys
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from transformers.masking_utils import eager_mask, sdpa_mask

from hf_padkit.compat.torch_internals import as_plain_tensors, tree_map_only
from hf_padkit.compat.transformers_internals import mask_device, mask_query_length, supports_sdpa
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.windows import Sees
from hf_padkit.models.patching import Interceptor
from hf_padkit.models.running_pass import running_pass

A_MASK, MORE_THAN_SDPA = "a mask", "more than SDPA"

# Wrappers ask these of every argument, FSDP2 and activation checkpointing among them. None reads a value.
_METADATA = {
    *("shape", "ndim", "size", "dim", "numel", "nelement", "__len__", "__hash__", "layout", "is_sparse", "is_nested"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "is_quantized"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "requires_grad", "grad_fn", "is_leaf", "is_inference"),
}


class MaskRule:
    """Transformers' own rule for which query sees which key, with the arguments to build it from."""

    def __init__(self, arguments: Batch, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self.arguments, self.width, self.device, self.dtype = arguments, width, device, dtype
        self.sees = _rule_from(arguments["mask_function"])
        # The mask remembers the tree, so a recomputation for the backward pass finds it.
        tree = _tree_of(width)
        self.tree = None if tree is None else Pattern(tree, self.sees, device)
        self.flat_row: Pattern | None = None
        """The first layer reads the boundaries of a flat row, and leaves its pattern here for the others."""

    def on(self, device: torch.device) -> "DeferredMask":
        """The mask for a layer on this device. Its pieces move there only when they are used."""
        shape = (1, 1, self.width, self.width)
        mask = torch.ones((), dtype=self.dtype, device=device).expand(shape).as_subclass(DeferredMask)
        mask.rule = self
        return mask

    @cached_property
    def dense(self) -> torch.Tensor:
        if (needs := running_pass().attention_needs) is not None:
            needs.add(A_MASK)
        if running_pass().step is not None:
            raise PadkitError("It reads the mask itself, which would have to span the cached tokens too.")
        mask: torch.Tensor
        if self.tree is not None:
            columns = torch.arange(self.width, device=self.device)
            mask = self.tree.sees(columns[:, None], columns[None])[None, None]
        else:
            mask = sdpa_mask(**self.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        if self.dtype == torch.bool:
            return mask
        return torch.where(mask, mask.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)


def _rule_from(mask_function: Callable[..., torch.Tensor]) -> Sees:
    def sees(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        zero = query.new_zeros(() if query.is_cpu else 1)  # torch reads an index without axes from the device
        try:
            seen = mask_function(zero, zero, query, key)
        except RuntimeError:
            if query.is_cpu:
                raise
            # A device map may have moved the positions to another device. Indices on the CPU suit any.
            return sees(query.cpu(), key.cpu()).to(query.device)
        return seen.expand(torch.broadcast_shapes(query.shape, key.shape))

    return sees


class DeferredMask(torch.Tensor):
    """Passes for the dense mask of one row, and becomes it as soon as a model computes anything from it."""

    rule: MaskRule

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name == "detach":  # gradient checkpointing does this to every argument
            return args[0]
        places = [one for one in (*args[1:], *(kwargs or {}).values()) if not isinstance(one, bool)]
        if name == "to" and len(places) == 1 and isinstance(places[0], torch.device | str | int):
            return args[0].rule.on(torch.device(places[0]))  # as the hooks of `device_map` do to every argument
        if name not in _METADATA:
            args, kwargs = tree_map_only(cls, lambda mask: mask.rule.dense.to(mask.device), (args, kwargs))
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))


def build_mask(**arguments: Any) -> torch.Tensor | None:
    """The mask function of `attn_implementation="padkit"`."""
    config_class: type = type(arguments.get("config"))
    # Any other model may add the mask to its scores itself, or rely on it for causality.
    boolean = _written_for_sdpa(config_class)
    width, device, decodes = arguments["kv_length"], mask_device(arguments), running_pass().step is not None
    one_whole_row = (
        arguments["batch_size"] == 1
        and (arguments.get("attention_mask") is None or _tree_of(width) is not None or decodes)
        and mask_query_length(arguments) == width
        and (width > 1 or decodes)
        and not arguments.get("kv_offset")
    )
    # Patterns that need vmap are the model's own, and may have holes.
    if not one_whole_row or arguments.get("use_vmap") or "mask_function" not in arguments:
        mask: torch.Tensor | None = (sdpa_mask if boolean else eager_mask)(**arguments)
        return mask
    if decodes and running_pass().is_a_check:  # a trial comes before any step of the user's
        with _RefusingTables():
            _rule_from(arguments["mask_function"])(*torch.zeros(2, 1, dtype=torch.int64, device=device))
    dtype = torch.bool if boolean else arguments.get("dtype", torch.float32)
    return MaskRule(arguments, width, device, dtype).on(device)


class _RefusingTables(Interceptor):
    """A rule that looks tokens up in a table of this step would index beyond it when asked about cached ones."""

    def call(self, function: Callable[..., object], /, *args: Any, **kwargs: object) -> object:
        if function is torch.Tensor.__getitem__ and args[0].ndim > 1:
            raise PadkitError("Its mask reads a value for each token, which would have to span the cached tokens too.")
        return function(*args, **kwargs)


def _tree_of(width: int) -> Layout | None:
    return tree if (tree := running_pass().tree) is not None and tree.width == width else None


@cache
def _written_for_sdpa(config_class: type) -> bool:
    for kind in config_class.__mro__:
        if "configuration_" in kind.__module__ and (
            source := sys.modules.get(kind.__module__.replace("configuration_", "modeling_"))
        ):
            own = [value for value in vars(source).values() if getattr(value, "__module__", None) == source.__name__]
            return any(map(supports_sdpa, own))
    return False
