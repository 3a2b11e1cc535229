"""Lets the modules that treat tokens one by one compute only the distinct real tokens of a padded batch."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.compat.torch_internals import tree_map_only
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Layout
from hf_padkit.models.introspection import core_of
from hf_padkit.models.model_rules import Sequences, TokenRole
from hf_padkit.models.patching import also_when_recomputed, patch_method
from hf_padkit.models.running_pass import running_pass, running_with
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths


@dataclass(frozen=True, eq=False)
class TokenMap:
    """Rows `s t a`, `s t b` and `c . .` have the distinct tokens `s t a b c`:

    distinct  0 1 2 5 6           the slot that each is read from
    spread    0 1 2 0 1 3 4 4 4   the distinct token that each slot gets
    """

    shape: tuple[int, int]
    distinct: Ints
    spread: Ints
    _indices: dict[torch.device, tuple[torch.Tensor, ...]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, layout: Layout, keys: Sequence[Ints] | None = None) -> "TokenMap":
        """Tokens count as one where their rows' `keys` agree up to and at them."""
        numbers = np.arange(len(layout.slots))
        if keys is not None:
            order = alphabetical_order(keys)
            tree = Layout.tree(layout.lengths[order], shared_lengths([keys[at] for at in order]))
            places = np.concatenate([np.arange(layout.lengths[at]) + layout.offsets[at] for at in order])
            numbers[places] = tree.slots
        _, firsts, numbers = np.unique(numbers, return_index=True, return_inverse=True)
        if layout.kind == "left" and layout.has_padding:
            # A recurrent layer sets its padding to zero and needs it to stay so, so one pad is really computed.
            spread = np.full(layout.real.size, len(firsts))
            spread[layout.slots] = numbers
            return cls(layout.shape, np.append(layout.slots[firsts], layout.real.argmin()), spread)
        # Padding repeats the last token of its row, so that it holds ordinary values whatever is done with it.
        last_real = np.cumsum(layout.real.ravel()) - 1
        return cls(layout.shape, layout.slots[firsts], numbers[last_real])

    def fits(self, value: torch.Tensor, *, flattened: bool) -> bool:
        leading = (len(self.spread),) if flattened else self.shape
        return value.ndim > len(leading) and value.shape[: len(leading)] == leading

    def compute(self, forward: Callable[..., object], args: Any, kwargs: Any, *, flattened: bool) -> object:
        def gathered(value: torch.Tensor) -> torch.Tensor:
            tokens = (value if flattened else value.flatten(0, 1)).index_select(0, self._on(value.device)[0])
            return tokens if flattened else tokens[None]

        def spread(value: torch.Tensor) -> torch.Tensor:
            if not value.ndim:
                return value
            tokens = value if flattened else value.squeeze(0)
            if len(tokens) != len(self.distinct):  # indexing it would be fatal on a GPU
                raise PadkitError(f"A module gave {len(tokens)} outputs for {len(self.distinct)} tokens.")
            tokens = tokens.index_select(0, self._on(value.device)[1])
            return tokens if flattened else tokens.unflatten(0, self.shape)

        args, kwargs = tree_map_only(torch.Tensor, gathered, (args, kwargs))
        return tree_map_only(torch.Tensor, spread, forward(*args, **kwargs))

    def _on(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        if device not in self._indices:
            with torch.inference_mode(False):
                self._indices[device] = tuple(
                    torch.as_tensor(one, device=device) for one in (self.distinct, self.spread)
                )
        return self._indices[device]


def module_key(name: str, module: nn.Module) -> str:
    """Modules at the same place in different layers have one key, also in a proxy model and under wrappers."""
    while isinstance(inner := getattr(module, "base_layer", None), nn.Module):
        module = inner
    kind = "Linear" if isinstance(module, nn.Linear) else type(module).__name__.removeprefix("FSDP")
    return f"{_pattern_of(name)}: {kind}"


@cache
def _pattern_of(name: str) -> str:
    return re.sub(r"\.?_\w+_wrapped_module", "", re.sub(r"(?<![^.])\d+(?![^.])", "*", name))


def compacting(
    model: nn.Module, roles: Mapping[str, TokenRole], maps: Mapping[Sequences, TokenMap]
) -> AbstractContextManager[None]:
    """While it is on, the modules that `roles` names compute only the distinct tokens of these maps."""
    modules: dict[nn.Module, tuple[TokenMap, bool]] = {}

    def find(parent: nn.Module, path: str) -> None:
        for name, module in parent.named_children():
            if (role := roles.get(module_key(path + name, module))) is None:
                find(module, f"{path}{name}.")
            elif role.sequences in maps:
                modules[module] = maps[role.sequences], role.flattened

    find(core_of(model), "")
    return also_when_recomputed(model, partial(_compacting_within, modules))


@contextmanager
def _compacting_within(
    modules: Mapping[nn.Module, tuple[TokenMap, bool]], scope: nn.Module | None = None
) -> Iterator[None]:
    own = modules if scope is None else [module for module in scope.modules() if module in modules]
    with patch_method(own, _compact_forward), running_with(token_maps=modules):
        yield


def _compact_forward(module: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    token_map, flattened = running_pass().token_maps.get(module, (None, False))
    if token_map is None or not takes_tokens_alone((*args, *kwargs.values()), token_map, flattened=flattened):
        return forward(*args, **kwargs)
    return token_map.compute(forward, args, kwargs, flattened=flattened)


def takes_tokens_alone(arguments: Iterable[object], token_map: TokenMap, *, flattened: bool) -> bool:
    """Whether every argument is a tensor with a vector for each token, or a plain value."""
    given = [one for one in arguments if not isinstance(one, bool | int | float | str | None)]
    return bool(given) and all(
        isinstance(one, torch.Tensor) and token_map.fits(one, flattened=flattened) for one in given
    )
