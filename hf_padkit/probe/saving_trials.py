"""The trials of the paths that spare work: the prefix tree and the sparse head."""

import math
from operator import attrgetter

import numpy as np
import torch
from torch import nn

from hf_padkit.errors import describe
from hf_padkit.layout.record import Layout
from hf_padkit.models.attention.backend import padkit_attention, routes_taken
from hf_padkit.models.attention.prefix_tree import running_tree
from hf_padkit.models.introspection import configs_of, core_of, main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.restoring import overriding, setting
from hf_padkit.models.sparse_head import finished, head_module_of
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.probe import trials
from hf_padkit.probe.session import Probe

_BEYOND_ANY_CAP = 1e4


def prefix_tree(probe: Probe) -> Verdict:
    """The longest example, in a tree where other branches leave it early and late, and the shortest beside it."""
    if not (flat := probe.verdict(trials.flat_on_padkit)).safe:
        return flat
    singles, probe_inputs = probe.singles, probe.inputs
    short, _, long = singles.examples
    early, late = len(long) // 4, 2 * len(long) // 3

    def among_other_branches() -> Results:
        examples = [*(np.append(long[:size], probe_inputs.tokens(3)) for size in (early, late)), long, short]
        tree = Layout.tree([len(example) for example in examples], np.array([0, early, late, 0]))
        with padkit_attention(probe.model), setting(running_tree, tree):
            return tree.split(main_output(probe_inputs.run(tree, examples, probe.rules.arguments(tree))))[2:]

    try:
        with routes_taken() as routes:
            results, again = among_other_branches(), among_other_branches()
    except Exception as error:
        return Verdict("unknown", f"a prefix tree fails with {describe(error)}")
    if routes != {"in a tree"} or not singles.reference.explains(largest_gap(results, again), same_shapes=True):
        return Verdict("examples_leak", "the branches of a prefix tree see each other")
    if not singles.reference.explains(largest_gap(results, [singles.alone[2], singles.alone[0]])):
        return Verdict("wrong_position_ids", "a token's result depends on more than the tokens before it")
    return Verdict(positions=True)


def sparse_head(probe: Probe) -> Verdict:
    """Whether the logits are one module's output for each position, at most scaled, capped and shifted.

    It notes those three in the rules.
    """
    singles, rules, head = probe.singles, probe.rules, head_module_of(probe.model)
    if rules.task.scores != "vocabulary" or head is None or rules.output not in ("tokens", "targets"):
        return Verdict("unknown", "it has no head over a vocabulary")
    forward, seen = head.forward, []

    def known_values(states: torch.Tensor) -> torch.Tensor:
        """The model's own code turns these into logits, which shows what it does."""
        logits = forward(states.flatten(0, -2))
        wide = torch.linspace(-60, 60, logits.shape[1], device=logits.device)
        seen.extend([logits, torch.stack([wide * 0, wide * 0 + 1, wide * 0 + _BEYOND_ANY_CAP, wide]).to(logits)])
        return seen[1][None].clone()

    try:
        with overriding(head, forward=known_values):
            outputs = main_output(singles.run(1))[0]
        (logits, values), core = seen, core_of(probe.model)
        tensors = [pair for pair in (*core.named_parameters(), *core.named_buffers()) if pair[1].is_floating_point()]
        biases = (
            name for name, one in tensors if one.numel() == len(outputs[0]) and (one.flatten() == outputs[0]).all()
        )
        rules.logit_count, rules.logit_bias = len(outputs[0]), next(biases, None)
        bias = attrgetter(rules.logit_bias)(core) if rules.logit_bias else None
        of_one, of_most = ((outputs[row] - outputs[0]).median().item() for row in (1, 2))
        rules.logit_scale, rules.logit_cap = _scale_and_cap(probe, of_one, of_most)
        as_the_model = all(
            Reference([theirs], probe.rounding).agrees([finished(given, rules, bias)])
            for given, theirs in zip(values, outputs, strict=True)
        )
        if as_the_model and singles.reference.explains(
            largest_gap([finished(logits, rules, bias)], singles.alone[1:2])
        ):
            return Verdict()
    except Exception as error:
        return Verdict("unknown", f"its head cannot run apart from the rest ({describe(error)})")
    return Verdict("unknown", "it does more to its head's output than scale, cap or shift it")


def _scale_and_cap(probe: Probe, of_one: float, of_most: float) -> tuple[float, float | None]:
    """Both must be among the config's settings. That makes them exact, and true of a model as of its small twin."""
    settings = [value for config in configs_of(probe.model) for value in vars(config).values()]
    numbers = [value for value in settings if type(value) in (int, float) and value > 0]
    known = [1, *numbers, *(1 / value for value in numbers)]

    def nearest(measured: float) -> float:
        return float(min(known, key=lambda value: abs(math.log(value / measured))))

    if of_most > of_one * _BEYOND_ANY_CAP * 0.9:
        return nearest(of_most / _BEYOND_ANY_CAP), None
    return nearest(math.atanh(of_one / of_most) * of_most), nearest(of_most)


def has_dropout(model: nn.Module) -> bool:
    """The noise that can be told without a pass. Adapters and NEFTune add theirs where a twin would not show it."""
    return any(
        (isinstance(module, nn.Dropout) and module.p > 0) or getattr(module, "neftune_noise_alpha", None)
        for module in model.modules()
    )


def draws_noise_in_training(probe: Probe) -> bool:
    """Whether two examples would get different results for the tokens that they share, as under dropout."""
    settings = (item for config in configs_of(probe.model) for item in vars(config).items())
    if any(("layerdrop" in name or "drop_path" in name) and value for name, value in settings):
        return True  # these strike too seldom for one pass to show them
    singles = probe.singles
    probe.model.train()
    try:
        trained = main_output(singles.run(2))[0]
    finally:
        probe.model.eval()
    return not singles.reference.explains(largest_gap([trained], singles.alone[2:]), same_shapes=True)
