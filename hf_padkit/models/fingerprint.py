"""What must stay the same for a model's verdicts to hold: its modules, weights' types, adapters, hooks and configs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter
from types import MethodType
from weakref import ref

import torch
from torch import nn

from hf_padkit.compat.accelerate_internals import is_partitioned
from hf_padkit.compat.torch_internals import global_hooks, hooked_among, hooks_of, output_hooks_of, without_interceptors
from hf_padkit.compat.transformers_internals import ADAPTER_SWITCHES
from hf_padkit.models.introspection import configs_of, modules_of, token_embedding_of, weights_of
from hf_padkit.models.patching import unpatched
from hf_padkit.models.running_pass import read_once

# Transformers collects hidden states by hooks, PEFT passes a call's arguments on, and the others gather weights.
_LIBRARIES_WITH_HOOKS = ("transformers", "peft", "deepspeed")
# Ordinary use changes these, and no layout depends on them.
_IRRELEVANT_SETTINGS = {"problem_type", "use_cache", "id2label", "label2id", "architectures", "dtype"}
# A prime, so that the blocks of a checksum never line up with the rows of a matrix.
_WORDS_IN_A_BLOCK = 509


class Fingerprint:
    """A key that holds no reference to the model, and is hashed only once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


@read_once
def fingerprint_of(model: nn.Module) -> Fingerprint:
    """Every call takes one, so each part is one short loop over the modules."""
    modules = modules_of(model)
    classes, attributes = tuple(map(type, modules)), list(map(vars, modules))
    class_forwards = tuple(map(attrgetter("forward"), dict.fromkeys(classes)))
    forwards = ((place, _own_forward(modules[place])) for place, table in enumerate(attributes) if "forward" in table)
    adapters = [list(map(table.get, ADAPTER_SWITCHES)) for table in attributes if ADAPTER_SWITCHES[0] in table]
    settings = [item for config in configs_of(model) for item in vars(config).items()]
    return Fingerprint(
        classes,
        class_forwards,
        tuple((place, forward) for place, forward in forwards if forward is not None),
        _users_hooks_by_place(model),
        tuple(map(_kind_of, weights_of(model))),
        repr(adapters),
        repr([(name, value) for name, value in settings if name not in _IRRELEVANT_SETTINGS]),
    )


@read_once
def checksum_of(model: nn.Module) -> Hashable | None:
    """Return what changes with any weight, buffer or module's setting, or None where a weight cannot be read.

    It reads every bit, since writing to `.data` leaves no other trace. That takes as long as a step of decoding.
    """
    sums: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    try:
        with torch.no_grad(), without_interceptors():
            for values in _plain_tensors([*weights_of(model), *model.buffers()]):
                words = _as_whole_numbers(values)
                whole = len(words) - len(words) % _WORDS_IN_A_BLOCK
                sums[values.device] += [words[:whole].view(-1, _WORDS_IN_A_BLOCK).sum(1), words[whole:]]
            totals = tuple(_weighted_by_place(torch.cat(own)) for own in sums.values())
    except (RuntimeError, TypeError):
        return None
    return totals, repr(list(_settings_of_modules(model)))


def _weighted_by_place(sums: torch.Tensor) -> int:
    """A plain sum would miss weights that have only changed places, such as two swapped embeddings."""
    return int(sums.mul_(torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum())


def _settings_of_modules(model: nn.Module) -> Iterator[object]:
    """Yield plain attributes, such as a router's `top_k`. An adapter's `scaling` is a dict."""
    for table in map(vars, modules_of(model)):
        for name, value in table.items():
            if name[0] != "_" and name != "training" and (type(value) in (int, float, bool, str) or name == "scaling"):
                yield value


def _plain_tensors(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):  # a quantised weight
            yield from _plain_tensors(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif not tensor.is_meta and tensor.numel():
            yield tensor.detach()


def _as_whole_numbers(values: torch.Tensor) -> torch.Tensor:
    """Adding up 64 bits at a time needs no conversion, and so runs at the speed of the memory."""
    raw = values.reshape(-1).view(torch.uint8)
    kinds = (torch.int64, torch.int32, torch.int16, torch.uint8)
    return raw.view(
        next(kind for kind in kinds if not (len(raw) % kind.itemsize or raw.storage_offset() % kind.itemsize))
    )


def unpatched_forward(module: nn.Module) -> object:
    """Return the `forward` that is set on this very module, if there is one besides padkit's."""
    forward = unpatched(module, "forward")
    return getattr(forward, "replaced_by_unpad", forward)


def users_hooks_of(module: nn.Module) -> list[Hashable]:
    """Identify a module's forward hooks, without those that the libraries set for their own ends."""
    hooks = hooks_of(module).values()
    return [_identity_of(hook, module) for hook in hooks if library_of(hook) not in _LIBRARIES_WITH_HOOKS]


def users_hooks_in(model: nn.Module) -> frozenset[Hashable]:
    return frozenset(hook for _, hook in _users_hooks_by_place(model))


def hooks_may_take_gradients(model: nn.Module) -> bool:
    """Whether a hook of the user's is shown states or gradients inside the model. The embedding's input has none."""
    modules, embedding = modules_of(model), token_embedding_of(model)
    hooked = (modules[place] for place in (*hooked_among(modules), *hooked_among(modules, backward=True)) if place)
    for module in hooked:
        hooks = list(hooks_of(module, backward=True).values())
        if module is embedding:
            hooks = [hook for hook in hooks if hook in output_hooks_of(module) or hook not in hooks_of(module).values()]
        if any(library_of(hook) not in (*_LIBRARIES_WITH_HOOKS, "torch", "trl") for hook in hooks):
            return True
    return False


def library_of(hook: object) -> str:
    function = getattr(hook, "func", hook)  # of a partial
    return str(getattr(function, "__module__", "")).partition(".")[0]


@read_once
def _users_hooks_by_place(model: nn.Module) -> tuple[tuple[int | None, Hashable], ...]:
    """Hooks count by their functions, so registering the same one again changes nothing."""
    modules = modules_of(model)
    own = [(place, hook) for place in hooked_among(modules) for hook in users_hooks_of(modules[place])]
    return (*own, *((None, _identity_of(hook, model)) for hook in global_hooks()))


def _kind_of(weight: nn.Parameter) -> Hashable:
    """The shape of a partitioned weight says only whether it is gathered just now."""
    return weight.dtype, weight.device, type(weight), is_partitioned(weight) or weight.shape


def _own_forward(module: nn.Module) -> Hashable:
    """With `use_kernels`, every `train()` and `eval()` binds `forward` anew, often to the class's own function."""
    forward = unpatched_forward(module)
    if forward is None or forward == MethodType(type(module).forward, module):
        return None
    return _identity_of(forward, module)


def _identity_of(function: object, module: nn.Module) -> Hashable:
    """An id alone could come up again for another function, once this one is gone."""
    if isinstance(function, MethodType):
        owner = function.__self__ is module or _identity_of(function.__self__, module)
        return _identity_of(function.__func__, module), owner
    try:
        hash(identity := ref(function))
    except TypeError:
        return id(function)
    return identity
