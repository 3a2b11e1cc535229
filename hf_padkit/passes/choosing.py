"""How padkit runs a model where the choice is its own: the fastest safe layout, and passes of the right size."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.layout.record import Kind
from hf_padkit.models.anatomy import config_of, device_of
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.precision import is_half
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.restoring import as_if_fresh

# Audio samples or feature frames that take about the compute of one token.
_POSITIONS_PER_TOKEN = {"input_values": 320, "input_features": 8}


@dataclass(frozen=True)
class Pace:
    tokens: int
    """The size of pass that the device runs fastest, per token."""
    pass_cost: int
    """What one more pass costs, in tokens."""


def pace_of(model: nn.Module, rules: ModelRules) -> Pace:
    scale = _POSITIONS_PER_TOKEN.get(rules.input_name, 1)
    # A CPU is fastest while the activations fit its cache. A GPU idles unless it is given a lot at once.
    tokens, pass_cost = (1024, 48) if device_of(model).type == "cpu" else (32768, 4096)
    return Pace(tokens * scale, pass_cost * scale)


def flat_is_safe(rules: ModelRules) -> bool:
    """Whether padkit's own passes may use flat rows of any length."""
    follows_width = any("flat" in fault.kinds and not fault.by_position for fault in rules.length_faults)
    return (rules.flat_on_padkit.safe or rules.flat.safe) and not follows_width


def fit_a_flat_row(examples: Iterable[Mapping[str, Any]]) -> bool:
    """False where an example has holes in its mask, or positions of its own that would hide its boundaries."""
    return not any("position_ids" in row or not np.all(row.get("attention_mask", 1)) for row in examples)


def fastest_kind(model: nn.Module, rules: ModelRules, *, training: bool = False, autocast: bool = False) -> Kind:
    """Flat rows where attention then runs per example at full speed, and padding otherwise."""
    if not flat_is_safe(rules):
        return rules.padded_kind()
    if not rules.flat_on_padkit.safe:
        return "flat" if "flash" in (rules.attention or "") else rules.padded_kind()
    device = device_of(model).type
    # On a GPU, a kernel launch per example costs more than the padding. The single kernel needs half precision.
    half = autocast or is_half(model) or (device == "cuda" and torch.is_autocast_enabled(device))
    single_kernel = device == "cuda" and half and not (training and _drops_attention(model))
    return "flat" if device == "cpu" or single_kernel else rules.padded_kind()


@contextmanager
def own_pass(model: nn.Module, rules: ModelRules, kind: Kind) -> Iterator[None]:
    """Readies the model for one of padkit's passes, forward and backward."""
    with ExitStack() as stack:
        if rules.length_faults:
            stack.enter_context(as_if_fresh(model, weights=False))
        if kind == "flat" and rules.flat_on_padkit.safe:
            stack.enter_context(padkit_attention(model))
        yield


def _drops_attention(model: nn.Module) -> bool:
    settings = vars(config_of(model)).items()
    return any("att" in name and "drop" in name and bool(value) for name, value in settings)
