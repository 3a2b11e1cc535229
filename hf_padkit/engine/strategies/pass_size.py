"""How large a pass runs fastest on a device, and what one more pass costs there."""

from dataclasses import dataclass

import torch
from torch import nn

from hf_padkit.models.introspection import device_of
from hf_padkit.models.model_rules import ModelRules

# Audio samples or feature frames that take about the compute of one token.
_POSITIONS_PER_TOKEN = {"input_values": 320, "input_features": 8}


@dataclass(frozen=True)
class PassSize:
    tokens: int
    """The device runs passes of this size fastest, per token."""
    pass_cost: int
    """One more pass costs as much as this many tokens."""


def pass_size_for(model: nn.Module, rules: ModelRules, device: torch.device | None = None) -> PassSize:
    """`device` is where the model will run, if an engine has yet to move it there."""
    scale = _POSITIONS_PER_TOKEN.get(rules.input_name, 1)
    # A CPU is fastest while the activations fit its cache. A GPU idles unless it is given a lot at once.
    tokens, pass_cost = (1024, 48) if (device or device_of(model)).type == "cpu" else (32768, 4096)
    return PassSize(tokens * scale, pass_cost * scale)
