"""What can be read off a model without running it: its wrappers, config, task and main output."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hf_padkit.errors import PadkitError
from hf_padkit.tasks import Task

# Transformers names every head this way, and code on the Hub follows it.
_HEADS: dict[str, Task] = {
    "ForSequenceClassification": "sequence_classification",
    "ForAudioClassification": "sequence_classification",
    "ForTokenClassification": "token_classification",
    "ForQuestionAnswering": "question_answering",
    "ForMultipleChoice": "multiple_choice",
    "ForCTC": "ctc",
    "ForMaskedLM": "masked_lm",
    "ForCausalLM": "causal_lm",
}


def unwrap(model: nn.Module) -> Any:
    """The model without the wrappers that only distribute or compile it. Adapters stay on."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def core_of(model: nn.Module) -> Any:
    """The outermost Transformers model inside `model`, or the module itself where it holds none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), unwrap(model))


def config_of(model: nn.Module) -> Any:
    return getattr(core_of(model), "config", None)


def read_setting(config: Any, name: str) -> Any:
    """None where the config lacks the setting. One that varies by layer raises when read, so its default is taken."""
    try:
        return getattr(config, name, None)
    except Exception:
        return vars(config).get(name)


def setting_of(model: nn.Module, *names: str) -> Any:
    """The first of these settings that the config has, looking at its text part first."""
    config = config_of(model)
    parts = [getattr(config, "text_config", None), config, getattr(config, "encoder", None)]
    found = (read_setting(part, name) for name in names for part in parts)
    return next((value for value in found if value is not None), None)


def device_of(model: nn.Module) -> torch.device:
    """Where the model's inputs go."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def is_encoder_decoder(model: nn.Module) -> bool:
    # An encoder that was loaded alone keeps the whole model's config.
    return bool(getattr(config_of(model), "is_encoder_decoder", False)) and takes(model, "decoder_input_ids")


def input_name_of(model: nn.Module) -> str:
    """The argument that takes the sequence."""
    name: str = getattr(core_of(model), "main_input_name", "input_ids")
    return "input_ids" if name == "inputs" and takes(model, "input_ids") else name


def takes(model: nn.Module, argument: str) -> bool:
    """Whether the model names this argument, also where a subclass hides it behind `**kwargs`."""
    forwards = (vars(kind)["forward"] for kind in type(core_of(model)).__mro__ if "forward" in vars(kind))
    return any(argument in inspect.signature(forward).parameters for forward in forwards)


def task_of(model: nn.Module) -> Task | None:
    """The task of the model's head. None for a bare model or a head of the user's own."""
    core = core_of(model)
    for kind in type(core).__mro__:
        for suffix, task in _HEADS.items():
            if suffix in kind.__name__:
                return task
    if not isinstance(core, GenerationMixin):
        return None
    if is_encoder_decoder(core):
        return "seq2seq"
    # XLM has one head for both objectives, and its config says which.
    return "masked_lm" if setting_of(core, "causal") is False else "causal_lm"


def token_embedding_of(model: nn.Module) -> Any:
    """The module that embeds token ids, if there is one."""
    try:
        return core_of(model).get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def main_output(outputs: Any) -> torch.Tensor:
    """The logits (start and end side by side for question answering), or else the last hidden state."""
    if isinstance(outputs, torch.Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        if "start_logits" in outputs:
            return torch.stack([outputs["start_logits"], outputs["end_logits"]], dim=-1)
        outputs = [outputs.get("logits"), outputs.get("last_hidden_state"), *outputs.values()]
    for value in outputs:
        if isinstance(value, torch.Tensor) and value.ndim > 0:
            return value
    raise PadkitError("The model returned no logits or hidden states. Have its `forward` return them as `logits`.")
