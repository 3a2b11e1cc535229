"""Spares TRL's fused head the columns before the first label. Off a GPU, it computes logits for every position."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_padkit.layout.record import Batch
from hf_padkit.models.running_pass import running_pass
from hf_padkit.rows.fields import IGNORED

_ALONG_THE_LABELS = ("shift_labels", "support_ids", "score_ids")


def computes_unread_logits(call: Batch) -> bool:
    labels = call.get("labels")
    is_plain = call.get("fused_lm_head") is True and all(call.get(name) is None for name in _ALONG_THE_LABELS)
    return is_plain and isinstance(labels, torch.Tensor) and labels.ndim == 2 and labels.device.type == "cpu"


def from_the_first_label(model: PreTrainedModel, forward: Callable[..., Any], /, **call: Any) -> object:
    """The head gives zeros where there is no label, so the columns that it did not see are filled with those."""
    labels = call["labels"]
    first = int((labels[:, 1:] != IGNORED).any(0).int().argmax()) if labels.shape[1] > 1 else 0
    if not first or running_pass().in_compiled_code:
        return forward(**call)

    def cut(_: object, __: object, outputs: Any) -> None:
        if not running_pass().is_a_check:
            outputs["last_hidden_state"] = outputs["last_hidden_state"][:, first:]

    with model.base_model.register_forward_hook(cut):
        outputs = forward(**call | {"labels": labels[:, first:]})
    for name, value in list(outputs.items()):
        if value.shape[:2] == (len(labels), labels.shape[1] - first - 1):
            outputs[name] = torch.cat([value.new_zeros(len(value), first, *value.shape[2:]), value], 1)
    return outputs
