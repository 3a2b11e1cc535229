"""The trials of the paths that save more than padding: shared beginnings and the sparse head."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.session import Measurement, Probe, Trial, trial
from hf_padkit.engine.probe.special_tokens import with_unsafe_tokens
from hf_padkit.engine.strategies.flat import COMPILED_FLAT_ROW, COMPILED_PREFIX_TREE, FLAT_ROW, PREFIX_TREE
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.attention.backend import attention_needs, routes_taken
from hf_padkit.models.introspection import configs_of, core_of, main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.patching import patch_method
from hf_padkit.models.restoring import in_mode
from hf_padkit.models.sparse_head import finished, head_module_of
from hf_padkit.models.tolerance import Reference, Results, largest_gap

_BEYOND_ANY_CAP = 1e4


@trial(subject="a prefix tree", kernels="padkit's")
def prefix_tree(probe: Probe) -> Verdict:
    if not (flat := probe.verdict(trials.flat_on_padkit)).safe:
        return flat
    return _among_other_branches(PREFIX_TREE, probe)


@trial(subject="a flat row without a mask", kernels="padkit's")
def compiled_flat(probe: Probe) -> Verdict:
    """The examples are too short to show a window, so each layer's arguments are also held to its mask."""
    if not (flat := probe.verdict(trials.flat_on_padkit)).safe:
        return flat
    with attention_needs() as needs:
        probe.singles.together(FLAT_ROW, probe.rules, probe.singles.examples)
    if needs:
        return Verdict("unknown", f"it is compiled, and its attention needs {' and '.join(sorted(needs))}")
    verdict = _among_other_branches(COMPILED_FLAT_ROW, probe)
    return replace(verdict, reason=flat.reason, unsafe_tokens=flat.unsafe_tokens) if verdict.safe else verdict


@trial(subject="a prefix tree without a mask", kernels="padkit's")
def compiled_tree(probe: Probe) -> Verdict:
    for basis in (compiled_flat, prefix_tree):
        if not (verdict := probe.verdict(basis)).safe:
            return verdict
    return replace(_among_other_branches(COMPILED_PREFIX_TREE, probe), unsafe_tokens=verdict.unsafe_tokens)


def general_trial_of(strategy: Strategy) -> Trial:
    kernels: Any = "padkit's" if strategy.uses_padkit_attention else "model's"
    return Trial(strategy.name, partial(_among_other_branches, strategy), strategy.description, kernels=kernels)


def _among_other_branches(strategy: Strategy, probe: Probe) -> Verdict:
    """Runs the longest example beside two that part from it early and late, and beside the shortest."""
    singles, candidate = probe.singles, Verdict(positions=probe.verdict(trials.positions).safe)
    rules = probe.rules.with_verdicts({strategy.name: candidate})
    short, _, long = singles.examples

    def results_beside_new_branches() -> Results:
        forks = (len(long) // 4, 2 * len(long) // 3)
        branches = [np.append(long[:size], probe.inputs.tokens(3, unlike=long[size])) for size in forks]
        return singles.together(strategy, rules, [*branches, long, short]).results[2:]

    with routes_taken() as routes:
        results, again = results_beside_new_branches(), results_beside_new_branches()
    took_its_route = strategy.attention_route is None or routes == {strategy.attention_route}
    if not (took_its_route and singles.reference.explains(largest_gap(results, again), same_shapes=True)):
        return Verdict("examples_leak", "examples that begin alike see each other")
    if not singles.reference.explains(largest_gap(results, [singles.alone[2], singles.alone[0]])):
        return Verdict("wrong_position_ids", "a token's result depends on more than the tokens before it")
    return with_unsafe_tokens(probe, strategy, candidate)


@trial(subject="its head, run apart from the rest,")
def sparse_head(probe: Probe) -> Verdict | Measurement:
    """Finds whether the logits are one module's output for each position, at most scaled, capped and shifted."""
    singles, head = probe.singles, head_module_of(probe.model)
    if probe.rules.task.scores != "vocabulary" or head is None or probe.rules.output not in ("tokens", "targets"):
        return Verdict("unknown", "it has no head over a vocabulary")
    head_output, known_values, logits_of_known = _with_known_head_output(probe, head)
    bias_name, bias = _tensor_equal_to(logits_of_known[0], core_of(probe.model))
    of_one, of_most = ((logits_of_known[row] - logits_of_known[0]).median().item() for row in (1, 2))
    scale, cap = _scale_and_cap(probe, of_one, of_most)
    facts = {"logit_count": len(logits_of_known[0]), "logit_bias": bias_name, "logit_scale": scale, "logit_cap": cap}
    rules = replace(probe.rules, **facts)  # type: ignore[arg-type]
    as_the_model = all(
        Reference([theirs], probe.rounding).agrees([finished(given, rules, bias).to(theirs.device)])
        for given, theirs in zip(known_values, logits_of_known, strict=True)
    )
    ours = finished(head_output, rules, bias).to(singles.alone[1].device)
    if as_the_model and singles.reference.explains(largest_gap([ours], singles.alone[1:2])):
        return Measurement(Verdict(), facts)
    return Verdict("unknown", "it does more to its head's output than scale, cap or shift it")


def _with_known_head_output(probe: Probe, head: nn.Module) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Swaps the head's output for known values, which the model's own code then turns into logits.

    It returns the real output, the known values, and their logits.
    """
    seen = []

    def known_values(_: nn.Module, forward: Callable[..., torch.Tensor], states: torch.Tensor) -> torch.Tensor:
        output = forward(states.flatten(0, -2))
        wide = torch.linspace(-60, 60, output.shape[1], device=output.device)
        seen.extend([output, torch.stack([wide * 0, wide * 0 + 1, wide * 0 + _BEYOND_ANY_CAP, wide]).to(output)])
        return seen[1][None].clone()

    with patch_method([head], known_values):
        logits = main_output(probe.singles.run(1))[0]
    output, values = seen
    return output, values, logits


def _tensor_equal_to(values: torch.Tensor, model: nn.Module) -> tuple[str | None, torch.Tensor | None]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        has_the_size = tensor.is_floating_point() and tensor.numel() == len(values)
        if has_the_size and (tensor.flatten().to(values.device) == values).all():
            return name, tensor
    return None, None


def _scale_and_cap(probe: Probe, of_one: float, of_most: float) -> tuple[float, float | None]:
    """Both must be among the config's settings. That makes them exact, and true of a model as of its proxy."""
    settings = [value for config in configs_of(probe.model) for value in vars(config).values()]
    numbers = [value for value in settings if type(value) in (int, float) and value > 0]
    known = [1, *numbers, *(1 / value for value in numbers)]

    def nearest(measured: float) -> float:
        return float(min(known, key=lambda value: abs(math.log(value / measured))))

    if of_most > of_one * _BEYOND_ANY_CAP * 0.9:
        return nearest(of_most / _BEYOND_ANY_CAP), None
    return nearest(math.atanh(of_one / of_most) * of_most), nearest(of_most)


@trial(subject="a pass in training mode")
def no_noise_in_training(probe: Probe) -> Verdict:
    """Finds the noise that no setting tells of. Under it, two examples differ even in the tokens that they share."""
    singles = probe.singles
    with in_mode(probe.model, training=True):
        trained = main_output(singles.run(2))[0]
    if singles.reference.explains(largest_gap([trained], singles.alone[2:]), same_shapes=True):
        return Verdict()
    return Verdict("unknown", "it trains with dropout or other noise, which each example must draw for itself")
