"""Has a vision tower encode each distinct image once, however many rows and passes hold it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from hashlib import sha256
from inspect import signature
from itertools import chain
from typing import Any

import torch
from torch import nn

from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.models.patching import patch_method

_MOST_BYTES = 256 * 2**20
# These are large, and a language model reads only the projected features.
_OF_THE_TOWER_ALONE = ("last_hidden_state", "hidden_states", "attentions")

Arguments = dict[int | str, Any]
"""It holds a call's arguments by their places or names."""


def image_encoder_of(model: nn.Module) -> Any:
    """The outer models only hand the call on to the innermost one."""
    return next((part for part in reversed(list(model.modules())) if hasattr(type(part), "get_image_features")), None)


class ImageReuse:
    """It serves one call, during which the weights stay as they are."""

    def __init__(self, model: nn.Module) -> None:
        self._encoder = image_encoder_of(model)
        self._features: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def active(self) -> AbstractContextManager[None]:
        if self._encoder is None:
            return nullcontext()
        return patch_method([self._encoder], self._encoded, "get_image_features")

    def _encoded(self, _: object, encode: Callable[..., Any], /, *positional: object, **named: object) -> object:
        # Its other arguments concern the text, such as the boundaries of a flat row.
        own = {name: named.pop(name) for name in signature(encode).parameters if name in named}
        call: Arguments = dict([*enumerate(positional), *own.items()])
        images = None if torch.is_grad_enabled() else _for_each_image(call)
        if not images:
            return encode(*positional, **own, **named)
        outputs = [self._of_one(partial(encode, **named), image) for image in images]
        if not isinstance(outputs[0], Mapping):
            return _end_to_end(outputs)
        joined: Any = copy(outputs[0])
        for name in list(joined):
            parts = [output[name] for output in outputs]
            has_one_for_each_layer = name != "pooler_output" and isinstance(parts[0], list | tuple)
            joined[name] = (
                list(map(_end_to_end, zip(*parts, strict=True))) if has_one_for_each_layer else _end_to_end(parts)
            )
        return joined

    def _of_one(self, encode: Callable[..., Any], image: Arguments) -> Any:
        if (key := _digest_of(image)) not in self._features:
            named = {name: value for name, value in image.items() if isinstance(name, str)}
            output = encode(*(value for name, value in image.items() if name not in named), **named)
            if isinstance(output, Mapping) and "pooler_output" in output:
                output = type(output)(**{name: output[name] for name in output if name not in _OF_THE_TOWER_ALONE})
            size = sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
            while self._features and self._bytes + size > _MOST_BYTES:
                self._bytes -= self._features.popitem(last=False)[1][1]
            self._features[key], self._bytes = (output, size), self._bytes + size
        self._features.move_to_end(key)
        return self._features[key][0]


def _for_each_image(call: Arguments) -> list[Arguments] | None:
    """Splits a call along the first axis of its tensors. Patches that lie end to end are split by their grids."""
    tensors = {name: value for name, value in call.items() if isinstance(value, torch.Tensor) and value.ndim}
    if not tensors:
        return None
    count = min(map(len, tensors.values()))
    grid = next((one for one in tensors.values() if one.shape == (count, 3) and not one.is_floating_point()), None)
    patches = [] if grid is None else grid.prod(1).tolist()
    if any(len(one) not in (count, sum(patches)) for one in tensors.values()):
        return None
    parts = {name: one.split(1 if len(one) == count else patches) for name, one in tensors.items()}
    return [call | {name: own[at] for name, own in parts.items()} for at in range(count)]


def _digest_of(image: Arguments) -> bytes:
    digest = sha256()
    for value in image.values():
        if isinstance(value, torch.Tensor):
            digest.update(repr(value.shape).encode())
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _end_to_end(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], torch.Tensor) else type(parts[0])(chain.from_iterable(parts))
