"""Remembers what was measured on a model for as long as the model stays the same."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from hf_padkit.models.anatomy import unwrap
from hf_padkit.models.locking import lock_of
from hf_padkit.models.restoring import configs_of

Result = TypeVar("Result")

# Ordinary use changes these, and no layout depends on them.
_IRRELEVANT_SETTINGS = {"problem_type", "use_cache", "id2label", "label2id", "architectures", "dtype"}
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")


def once_per_model(measure: Callable[[nn.Module], Result]) -> Callable[[nn.Module], Result]:
    """Caches `measure` until the model's modules, dtype, device, config, adapters or hooks change."""
    known: WeakKeyDictionary[nn.Module, tuple[Hashable, Result]] = WeakKeyDictionary()

    @wraps(measure)
    def remembered(model: nn.Module) -> Result:
        model = unwrap(model)
        with lock_of(model):
            fingerprint = _fingerprint(model)
            if model not in known or known[model][0] != fingerprint:
                known[model] = (fingerprint, measure(model))
            return known[model][1]

    return remembered


def _fingerprint(model: nn.Module) -> Hashable:
    parts: list[Any] = []
    for module in model.modules():
        own = vars(module)
        # Transformers adds its own hooks the first time that hidden states are asked for.
        hooks = [
            number
            for number, hook in (*module._forward_hooks.items(), *module._forward_pre_hooks.items())
            if not getattr(hook, "__module__", "").startswith("transformers.")
        ]
        weights = [(w.dtype, w.device, w.shape, type(w)) for w in module._parameters.values() if w is not None]
        adapters = [repr(own[name]) for name in _ADAPTER_SWITCHES if name in own]
        parts.append((id(type(module).forward), id(own.get("forward")), *hooks, *weights, *adapters))
    for config in configs_of(model):
        parts.append(repr([item for item in vars(config).items() if item[0] not in _IRRELEVANT_SETTINGS]))
    return tuple(parts)
