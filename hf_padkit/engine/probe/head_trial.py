"""The trial of the sparse head."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from hf_padkit.engine.probe.session import Measurement, Probe, trial
from hf_padkit.models.introspection import configs_of, core_of, main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.patching import patch_method
from hf_padkit.models.sparse_head import finished, head_module_of
from hf_padkit.models.tolerance import Reference

_BEYOND_ANY_CAP = 1e4


@trial(subject="its head, run apart from the rest,")
def sparse_head(probe: Probe) -> Verdict | Measurement:
    """Find whether the logits are one module's output for each position, at most scaled, capped and shifted."""
    alone, head = probe.singles.alone(probe.singles.special), head_module_of(probe.model)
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
    ours = finished(head_output, rules, bias).to(alone.results[0].device)
    if as_the_model and alone.agrees([ours]):
        return Measurement(Verdict(), facts)
    return Verdict("unknown", "it does more to its head's output than scale, cap or shift it")


def _with_known_head_output(probe: Probe, head: nn.Module) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Swap the head's output for known values, which the model's own code then turns into logits.

    Return the real output, the known values, and their logits.
    """
    seen = []

    def known_values(_: nn.Module, forward: Callable[..., torch.Tensor], states: torch.Tensor) -> torch.Tensor:
        output = forward(states.flatten(0, -2))
        wide = torch.linspace(-60, 60, output.shape[1], device=output.device)
        seen.extend([output, torch.stack([wide * 0, wide * 0 + 1, wide * 0 + _BEYOND_ANY_CAP, wide]).to(output)])
        return seen[1][None].clone()

    with patch_method([head], known_values):
        logits = main_output(probe.singles.run(probe.singles.special))[0]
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
