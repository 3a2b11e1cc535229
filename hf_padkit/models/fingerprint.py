"""What must stay the same for a model's verdicts to hold: its modules, weights' types, adapters, hooks and configs."""

from collections.abc import Hashable
from weakref import ref

from torch import nn
from transformers import PreTrainedConfig

from hf_padkit.compat.accelerate_internals import is_partitioned
from hf_padkit.compat.torch_internals import global_hooks, hooks_of, own_weights_of
from hf_padkit.compat.transformers_internals import ADAPTER_SWITCHES

# Transformers collects hidden states by hooks, PEFT passes a call's arguments on, and the others gather weights.
_LIBRARIES_WITH_HOOKS = ("transformers", "peft", "deepspeed")
# Ordinary use changes these, and no layout depends on them.
_IRRELEVANT_SETTINGS = {"problem_type", "use_cache", "id2label", "label2id", "architectures", "dtype"}


def fingerprint_of(model: nn.Module) -> Hashable:
    """It holds no reference to the model. `unpad` takes it in every call, so it walks the modules only once."""
    parts: list[Hashable] = [*global_hooks()]
    configs = {}
    for module in model.modules():
        attributes = vars(module)
        parts.append(type(module).forward)
        if "forward" in attributes and (forward := unpatched_forward(module)) is not None:
            parts.append(_identity_of(forward))
        parts += users_hooks_of(module)
        for weight in own_weights_of(module):
            # The shape of a partitioned weight says only whether it is gathered just now.
            parts += weight.dtype, weight.device, type(weight), is_partitioned(weight) or weight.shape
        if ADAPTER_SWITCHES[0] in attributes:
            parts.append(repr([attributes.get(name) for name in ADAPTER_SWITCHES]))
        if isinstance(config := attributes.get("config"), PreTrainedConfig):
            configs[id(config)] = config
    for config in configs.values():
        parts.append(repr([item for item in vars(config).items() if item[0] not in _IRRELEVANT_SETTINGS]))
    return tuple(parts)


def unpatched_forward(module: nn.Module) -> object:
    """Gives the `forward` that is set on this very module, if there is one besides that of `unpad`."""
    forward = vars(module).get("forward")
    return getattr(forward, "replaced_by_unpad", forward)


def users_hooks_of(module: nn.Module) -> list[int]:
    """Gives the numbers of a module's forward hooks, without those that the libraries set for their own ends."""
    return [number for number, hook in hooks_of(module).items() if library_of(hook) not in _LIBRARIES_WITH_HOOKS]


def users_hooks_in(model: nn.Module) -> frozenset[int]:
    own = (number for module in model.modules() for number in users_hooks_of(module))
    return frozenset([*own, *global_hooks()])


def library_of(hook: object) -> str:
    function = getattr(hook, "func", hook)  # of a partial
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _identity_of(forward: object) -> Hashable:
    """An id alone could come up again for another function, once this one is gone."""
    try:
        hash(identity := ref(forward))
    except TypeError:
        return id(forward)
    return identity
