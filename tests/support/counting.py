"""Counts the work of the passes whose results a user gets. Those by which padkit checks a model are left out."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_padkit.models.running_pass import running_pass


def record_inputs(module, of=lambda states: states.numel()):
    """Gives a list that receives `of` the module's first argument, for each pass."""
    seen = []

    def record(_, inputs):
        if not running_pass().is_a_check:
            seen.append(of(inputs[0]))

    module.register_forward_pre_hook(record)
    return seen


def positions_embedded_by(model):
    return record_inputs(model.get_input_embeddings())


def positions_returned_by(module):
    seen = []
    module.register_forward_hook(
        lambda _, __, output: None if running_pass().is_a_check else seen.append(output.shape[:-1].numel())
    )
    return seen


class MultiplyAdds(TorchFunctionMode):
    """Counts those of the products with weights: linear layers, GPT-2's `Conv1D`, and experts."""

    total = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if not running_pass().is_a_check:
            if name == "linear" and len(args) > 1:
                self.total += args[0].numel() * len(args[1])
            elif name == "addmm" or "grouped_mm" in name:
                states, weight = args[1:3] if name == "addmm" else args[:2]
                self.total += states.numel() * weight.shape[-1]
        return function(*args, **(kwargs or {}))


def multiply_adds_of(call):
    with MultiplyAdds() as counter:
        call()
    return counter.total


class LargestTensor(TorchDispatchMode):
    """Counts the elements of the largest result, or of the largest with this last dimension, such as the logits'."""

    def __init__(self, last_dimension=None):
        super().__init__()
        self.last_dimension, self.size = last_dimension, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and self.last_dimension in (None, *result.shape[-1:]):
            self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
        return result
