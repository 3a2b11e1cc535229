"""The trials of the compact strategies, which first find out which of a model's modules treat tokens one by one."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.compat.torch_internals import tree_leaves, tree_map_only
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.failures import suppress_lasting_errors
from hf_padkit.engine.probe.session import Measurement, Probe, trial
from hf_padkit.engine.probe.special_tokens import with_unsafe_tokens
from hf_padkit.engine.strategies.cached_prefixes import CACHED_AT_EVERY_FORK
from hf_padkit.engine.strategies.compact import COMPACT, COMPACT_SHARING, Compact
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.layout.record import Layout
from hf_padkit.models.introspection import core_of, main_output
from hf_padkit.models.model_rules import ModelRules, Sequences, TokenRole, Verdict
from hf_padkit.models.sparse_head import head_module_of
from hf_padkit.models.token_wise import TokenMap, module_key, takes_tokens_alone
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.rows.ragged import Array

_TARGET_LENGTHS = (2, 5, 3)
# These look across tokens, though perhaps too faintly or only in training for a comparison to show it.
_MIXING_KINDS = (nn.Conv1d, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.RNNBase)


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    args: Any
    kwargs: Any


@trial(subject="a compacted batch", kernels="model's")
def compact(probe: Probe) -> Verdict | Measurement:
    if not (right := probe.verdict(trials.right)).safe:
        return right
    singles = probe.singles
    targets = [probe.inputs.tokens(length) for length in _TARGET_LENGTHS] if singles.targets else None
    if targets and not probe.verdict(trials.padded_targets).safe:
        targets = singles.targets
    rules = probe.rules.with_verdicts({COMPACT.name: right})
    reference = _each_alone(probe, singles.examples, targets) if targets else singles.reference
    calls, maps = _recorded_calls(probe, singles.examples, targets)
    # A whole block saves the most. If that goes wrong, its linear layers and experts are tried by themselves.
    for whole_blocks in (True, False):
        roles = _token_wise_roles(probe, calls, maps, whole_blocks=whole_blocks)
        if not roles:
            return Verdict("unknown", "none of its modules was found to treat tokens one by one")
        with suppress_lasting_errors():
            if reference.agrees(_run(probe, COMPACT, replace(rules, token_wise=roles), singles.examples, targets)):
                return Measurement(right, {"token_wise": roles})
    return Verdict("padding_leaks", "its results change when its token-wise modules skip the padding")


@trial(subject="a compacted batch")
def compact_sharing(probe: Probe) -> Verdict:
    """Runs the longest example behind two that part from it early and late, or behind two with its source."""
    if not (verdict := probe.verdict(compact)).safe:
        return verdict
    singles, rules = probe.singles, probe.rules.with_verdicts({COMPACT_SHARING.name: verdict})
    short, _, long = singles.examples

    def branches_of(sequence: Array) -> list[Array]:
        forks = (len(sequence) // 4, 2 * len(sequence) // 3)
        rests = (probe.inputs.tokens(len(sequence) - size, unlike=sequence[size]) for size in forks)
        return [np.append(sequence[:size], rest) for size, rest in zip(forks, rests, strict=True)]

    def results_behind_new_branches() -> Results:
        if not singles.targets:
            return _run(probe, COMPACT_SHARING, rules, [*branches_of(long), long, short], None)[2:]
        targets = [*branches_of(singles.targets[2]), singles.targets[2], singles.targets[0]]
        return _run(probe, COMPACT_SHARING, rules, [long, long, long, short], targets)[2:]

    results, again = results_behind_new_branches(), results_behind_new_branches()
    explains, alone = singles.reference.explains, [singles.alone[2], singles.alone[0]]
    if not (explains(largest_gap(results, again), same_shapes=True) and explains(largest_gap(results, alone))):
        return Verdict("examples_leak", "a token's result depends on more than the tokens before it")
    return verdict


@trial(subject="going on from its cache", kernels="model's")
def cached_prefixes(probe: Probe) -> Verdict:
    """Some caches go wrong only when they are continued by several tokens, by few, or by more than one chunk."""
    if not (sharing := probe.verdict(compact_sharing)).safe and not probe.verdict(trials.right).safe:
        return sharing
    inputs, limit = probe.inputs, probe.rules.hard_limit or 128
    if probe.singles.facts()["output"] != "tokens" or inputs.has_targets:
        return Verdict("examples_leak", "it reads a whole row as one example")
    first, second = (inputs.tokens(size) for size in (min(9, limit // 4), 2))
    inner = np.append(first, second)
    rests = [(inner, 1), (inner, 3), (first, min(67, limit - len(first)))]
    examples = [np.append(start, inputs.tokens(size)) for start, size in rests]
    examples = [examples[at] for at in CACHED_AT_EVERY_FORK.order(examples)]
    reference = _each_alone(probe, examples, None)
    if reference.agrees(probe.singles.together(CACHED_AT_EVERY_FORK, probe.rules, examples).results):
        return with_unsafe_tokens(probe, CACHED_AT_EVERY_FORK, Verdict())
    return Verdict("examples_leak", "its cache gives other results when several tokens go on from it at once")


def _each_alone(probe: Probe, examples: Sequence[Array], targets: Sequence[Array] | None) -> Reference:
    def alone() -> Results:
        extras = [{"decoder_input_ids": one[None]} for one in targets] if targets else [{}] * len(examples)
        runs = (probe.singles.run(0, example, **extra) for example, extra in zip(examples, extras, strict=True))
        return [main_output(outputs)[0] for outputs in runs]

    return probe.inputs.reference(alone, probe.rounding)


def _padded_pass(examples: Sequence[Array], targets: Sequence[Array] | None) -> Pass:
    padded = RIGHT_PADDING.bare_pass(RIGHT_PADDING.layout(examples))
    if not targets:
        return padded
    layout = RIGHT_PADDING.layout(targets)
    return replace(padded, targets=layout, positions=padded.positions + layout.real.size)


def _run(
    probe: Probe,
    strategy: Compact | None,
    rules: ModelRules,
    examples: Sequence[Array],
    targets: Sequence[Array] | None,
) -> Results:
    one, filler = _padded_pass(examples, targets), probe.singles.filler
    one = strategy.compacted(one, examples, targets, rules) if strategy else one
    assert one.layout is not None
    arguments = one.strategy.arguments(rules, one.layout)
    if one.targets and targets:
        arguments["decoder_input_ids"] = one.targets.place(np.concatenate(targets), filler)
    with one.strategy.active(probe.model, rules, one):
        output = main_output(probe.inputs.run(one.layout.place(np.concatenate(examples), filler), arguments))
    if rules.output == "other":  # such as virtual tokens before the real ones
        return [
            row[: len(row) - one.layout.width + len(example)] for row, example in zip(output, examples, strict=True)
        ]
    return list(output) if rules.output == "example" else (one.targets or one.layout).split(output)


def _recorded_calls(
    probe: Probe, examples: Sequence[Array], targets: Sequence[Array] | None
) -> tuple[dict[str, list[_Call]], dict[Sequences, TokenMap]]:
    """Runs a padded batch whose sources and targets differ in width, and notes what each module is given."""
    calls: dict[str, list[_Call]] = defaultdict(list)

    def record(key: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        calls[key].append(_Call(module, *tree_map_only(torch.Tensor, torch.clone, (args, kwargs))))

    with ExitStack() as stack:
        head = head_module_of(probe.model)
        for name, module in core_of(probe.model).named_modules():
            # The sparse head takes the place of the head, and must be given every position.
            holds_the_head = module is not head and head in module.modules()
            if name and not holds_the_head and _may_be_token_wise(module):
                hook = partial(record, module_key(name, module))
                stack.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)
        _run(probe, None, probe.rules, examples, targets)
    one = _padded_pass(examples, targets)
    layouts: dict[Sequences, Layout | None] = {"sources": one.layout, "targets": one.targets}
    return calls, {name: TokenMap.of(layout) for name, layout in layouts.items() if layout}


def _may_be_token_wise(module: nn.Module) -> bool:
    """A module without a matrix, such as a norm, costs less than gathering its tokens would."""
    parts = list(module.named_modules())
    # A router must see every token, for its capacity and its auxiliary loss. The experts inside its block need not.
    holds_a_router = any(name.rpartition(".")[2] == "experts" for name, _ in parts)
    is_excluded = holds_a_router or any(isinstance(part, (*_MIXING_KINDS, nn.Embedding)) for _, part in parts)
    has_a_matrix = any(weight.ndim > 1 for weight in module.parameters())
    return not is_excluded and (has_a_matrix or any(hasattr(part, "in_features") for _, part in parts))


def _token_wise_roles(
    probe: Probe, calls: Mapping[str, list[_Call]], maps: Mapping[Sequences, TokenMap], *, whole_blocks: bool
) -> dict[str, TokenRole]:
    roles, covered = {}, set[nn.Module]()
    for key, own in calls.items():  # a module is called before its parts are
        module = own[0].module
        is_a_block = any(map(_may_be_token_wise, module.children())) and not hasattr(module, "base_layer")
        if all(call.module in covered for call in own) or (is_a_block and not whole_blocks):
            continue
        if (role := _role_in(own, maps)) is None:
            continue
        batches = [call for call in own if _fits(call, maps[role.sequences], role)]
        if all(
            _treats_tokens_alone(probe, call, maps[role.sequences], role) for call in (batches[0], *batches[1:][-1:])
        ):
            roles[key] = role
            covered.update(part for call in own for part in call.module.modules())
    return roles


def _role_in(calls: Sequence[_Call], maps: Mapping[Sequences, TokenMap]) -> TokenRole | None:
    """It is None unless all calls agree, but for those on one row, as DeBERTa makes for its relative positions."""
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
