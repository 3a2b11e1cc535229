"""Finds out which of a model's modules treat tokens one by one, for the compact strategy."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.compat.torch_internals import tree_leaves, tree_map_only
from hf_padkit.engine.probe.failures import suppress_lasting_errors
from hf_padkit.engine.probe.session import Probe
from hf_padkit.engine.probe.single_runs import MadeUp
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.layout.record import Layout
from hf_padkit.models.introspection import core_of
from hf_padkit.models.model_rules import Sequences, TokenRole
from hf_padkit.models.patching import patch_method
from hf_padkit.models.sparse_head import head_module_of
from hf_padkit.models.token_wise import TokenMap, module_key, takes_tokens_alone
from hf_padkit.models.tolerance import Reference, Results

# These look across tokens, though perhaps too faintly or only in training for a comparison to show it.
_MIXING_KINDS = (nn.Conv1d, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.RNNBase)


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    args: Any
    kwargs: Any


def token_wise_roles(probe: Probe, examples: Sequence[MadeUp], *, whole_blocks: bool) -> dict[str, TokenRole]:
    """Run the examples as a padded batch, and try each module on what it was given there."""
    batch = probe.laid_out(RIGHT_PADDING, probe.rules, examples)
    layouts: dict[Sequences, Layout | None] = {"sources": batch.layout, "targets": batch.targets}
    maps = {name: TokenMap.of(layout) for name, layout in layouts.items() if layout}
    roles, covered = {}, set[nn.Module]()
    for key, calls in _recorded_calls(probe, batch).items():  # a module is called before its parts are
        module = calls[0].module
        is_a_block = any(map(_may_be_token_wise, module.children())) and not hasattr(module, "base_layer")
        if all(call.module in covered for call in calls) or (is_a_block and not whole_blocks):
            continue
        if (role := _role_in(calls, maps)) is None:
            continue
        first, *later = (call for call in calls if _fits(call, maps[role.sequences], role))
        if all(_treats_tokens_alone(probe, call, maps[role.sequences], role) for call in (first, *later[-1:])):
            roles[key] = role
            covered.update(part for call in calls for part in call.module.modules())
    return roles


def _recorded_calls(probe: Probe, batch: Pass) -> dict[str, list[_Call]]:
    calls: dict[str, list[_Call]] = defaultdict(list)

    def record(module: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        calls[keys[module]].append(_Call(module, *tree_map_only(torch.Tensor, torch.clone, (args, kwargs))))
        return forward(*args, **kwargs)

    head, keys = head_module_of(probe.model), {}
    for name, module in core_of(probe.model).named_modules():
        # The sparse head takes the place of the head, and must be given every position.
        holds_the_head = module is not head and head in module.modules()
        if name and not holds_the_head and _may_be_token_wise(module):
            keys[module] = module_key(name, module)
    with patch_method(keys, record):
        probe.run_pass(batch, probe.rules)
    return calls


def _may_be_token_wise(module: nn.Module) -> bool:
    """A module without a matrix, such as a norm, costs less than gathering its tokens would."""
    parts = list(module.named_modules())
    # A router must see every token, for its capacity and its auxiliary loss. The experts inside its block need not.
    holds_a_router = any(name.rpartition(".")[2] == "experts" for name, _ in parts)
    is_excluded = holds_a_router or any(isinstance(part, (*_MIXING_KINDS, nn.Embedding)) for _, part in parts)
    has_a_matrix = any(weight.ndim > 1 for weight in module.parameters())
    return not is_excluded and (has_a_matrix or any(hasattr(part, "in_features") for _, part in parts))


def _role_in(calls: Sequence[_Call], maps: Mapping[Sequences, TokenMap]) -> TokenRole | None:
    """Return None unless all calls agree, but for those on one row, as DeBERTa makes for its relative positions."""
    candidates = [TokenRole(sequences, flattened) for sequences in maps for flattened in (False, True)]
    roles = set()
    for call in calls:
        fitting = [role for role in candidates if _fits(call, maps[role.sequences], role)]
        tensors = [one for one in tree_leaves((call.args, call.kwargs)) if isinstance(one, torch.Tensor)]
        if fitting or not all(one.ndim > 2 and len(one) == 1 for one in tensors):
            roles.add(fitting[0] if len(fitting) == 1 else None)
    return roles.pop() if len(roles) == 1 else None


def _fits(call: _Call, token_map: TokenMap, role: TokenRole) -> bool:
    return takes_tokens_alone((*call.args, *call.kwargs.values()), token_map, flattened=role.flattened)


def _treats_tokens_alone(probe: Probe, call: _Call, token_map: TokenMap, role: TokenRole) -> bool:
    """Whether some of the tokens, shuffled into one row, get what they get among all."""
    chosen = np.random.default_rng(0).permutation(token_map.distinct)[: 2 * len(token_map.distinct) // 3]
    spread = np.zeros_like(token_map.spread)
    spread[chosen] = np.arange(len(chosen))

    def outputs_at_chosen(run: Callable[..., object]) -> Results:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (call.args, call.kwargs))
        tensors = [one for one in tree_leaves(run(args, kwargs)) if isinstance(one, torch.Tensor)]
        if not all(token_map.fits(tensor, flattened=role.flattened) for tensor in tensors):
            raise ValueError("It has no output for each token.")  # indexing it would be fatal on a GPU
        index = torch.as_tensor(chosen, device=tensors[0].device)
        return [(one if role.flattened else one.flatten(0, 1))[index] for one in tensors]

    with suppress_lasting_errors():
        forward, shuffled = call.module.forward, TokenMap(token_map.shape, chosen, spread)
        whole = outputs_at_chosen(lambda args, kwargs: forward(*args, **kwargs))
        compacted = outputs_at_chosen(partial(shuffled.compute, forward, flattened=role.flattened))
        return all(
            Reference([one], probe.rounding).agrees([other]) for one, other in zip(whole, compacted, strict=True)
        )
    return False
