"""Runs a model and puts it back as it was found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_padkit.models.anatomy import device_of

# Larger buffers hold weights or fixed tables, which no forward pass writes to.
_LARGEST_COPIED_BUFFER = 1 << 20
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
_ABSENT = object()


@contextmanager
def overriding(target: Any, **values: Any) -> Iterator[None]:
    """Sets attributes on one object for a while."""
    attributes = vars(target)
    before = {name: attributes.get(name, _ABSENT) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def writes_to_a_weight(name: str, arguments: Any) -> bool:
    """Whether the torch function of this name changes a parameter in place."""
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return in_place and bool(arguments) and isinstance(arguments[0], nn.Parameter)


class _UndoingWrites(TorchFunctionMode):
    """Copies a weight only when something is about to change it, and puts it back on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if writes_to_a_weight(getattr(func, "__name__", ""), args) and args[0].data_ptr() not in self._originals:
            self._originals[args[0].data_ptr()] = (args[0].data, args[0].data.clone())
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for weight, original in self._originals.values():
            weight.copy_(original)


@contextmanager
def keeping_state(model: nn.Module, *, weights: bool = True) -> Iterator[None]:
    """Undoes what forward passes do to a model's attributes, submodules, hooks, buffers, configs and `weights`.

    BigBird swaps its attention modules on a short input, dynamic RoPE rewrites its buffers, RWKV rescales its
    weights, and classifiers write `problem_type` to the config.
    """
    tables: list[dict[Any, Any]] = [vars(config) for config in configs_of(model)]
    for module in model.modules():
        tables += [vars(module), module._modules, module._buffers, module._parameters]
        tables += [module._forward_hooks, module._forward_pre_hooks]
    saved = [(table, dict(table)) for table in tables]
    buffers = [
        (buffer, buffer.clone())
        for buffer in model.buffers()
        if not buffer.is_meta and buffer.numel() <= _LARGEST_COPIED_BUFFER
    ]
    try:
        with _UndoingWrites() if weights else nullcontext():
            yield
    finally:
        for table, before in saved:
            table.clear()
            table.update(before)
        for buffer, before_values in buffers:
            if not torch.equal(buffer, before_values):
                buffer.data = before_values


@contextmanager
def keeping_rng(model: nn.Module) -> Iterator[None]:
    device = device_of(model)
    if device.type == "cpu":
        forked = torch.random.fork_rng(devices=[])
    else:
        forked = torch.random.fork_rng(devices=[device.index or 0], device_type=device.type)
    with forked:
        yield


def seed_rng(model: nn.Module, seed: int) -> None:
    """Seeds just the generators that `keeping_rng` restores; `torch.manual_seed` would seed every device."""
    torch.default_generator.manual_seed(seed)
    if (device := device_of(model)).type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def as_if_fresh(model: nn.Module, *, weights: bool = True) -> Iterator[None]:
    """For one pass, a model that remembers no earlier length, and that will not remember this one."""
    with keeping_state(model, weights=weights):
        for module in model.modules():
            own = vars(module)
            if "dynamic" in str(own.get("rope_type")) and "original_max_seq_len" in own:
                # The names have a prefix where each type of layer has frequencies of its own.
                own.update({name: own["original_max_seq_len"] for name in own if name.endswith("max_seq_len_cached")})
                for name in [name for name in (*own, *module._buffers) if name.endswith("original_inv_freq")]:
                    setattr(module, name.replace("original_", ""), getattr(module, name).clone())
        yield


def configs_of(model: nn.Module) -> list[Any]:
    """Every Transformers config that a module of the model reads."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "_attn_implementation")}.values())
