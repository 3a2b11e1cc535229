"""What can be read off a model without running it: its wrappers, config, task and main output."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from hf_padkit.compat.torch_internals import any_is_compiled, own_weights_of, submodules_of, uncompiled
from hf_padkit.errors import PadkitError
from hf_padkit.models.running_pass import read_once
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.head import DecoderShift, Head
from hf_padkit.tasks import CAUSAL_LM, MASKED_LM, SEQ2SEQ, TASKS, UNKNOWN_TASK, Task


@read_once
def modules_of(model: nn.Module) -> list[nn.Module]:
    """Return all modules, in another order than `model.modules()`, which takes as long as a small pass."""
    return submodules_of(model)


@read_once
def weights_of(model: nn.Module) -> list[nn.Parameter]:
    return own_weights_of(modules_of(model))


@read_once
def is_compiled(model: nn.Module) -> bool:
    return any_is_compiled(modules_of(model))


def unwrap(model: nn.Module, *, keep_compiled: bool = False) -> PreTrainedModel:
    """The model without the wrappers that only distribute or compile it. Adapters stay on."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif not keep_compiled and (original := uncompiled(model)) is not None:
            model = original
        else:
            return model


@read_once
def core_of(model: nn.Module) -> PreTrainedModel:
    """The outermost Transformers model inside `model`, or the module itself where it holds none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), unwrap(model))


def text_models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    """Yield the outermost Transformers models inside a module that read token ids."""
    if isinstance(module, PreTrainedModel):
        yield from [module] if input_name_of(module) == "input_ids" else []
    else:
        yield from dict.fromkeys(model for child in module.children() for model in text_models_in(child))


def config_of(model: nn.Module) -> PreTrainedConfig:
    return getattr(core_of(model), "config", None)


def read_setting(config: PreTrainedConfig, name: str) -> Any:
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


@read_once
def task_of(model: nn.Module) -> Task:
    """The task of the model's head."""
    task = _task_of_core(core_of(model))
    return UNKNOWN_TASK if task.scores == "vocabulary" and _has_another_head(unwrap(model)) else task


def _has_another_head(model: nn.Module) -> bool:
    """Whether a module around a language model ends in a layer of its own that scores something other than tokens."""
    core = core_of(model)
    if model is core or hasattr(model, "generate") or hasattr(model, "peft_config"):
        return False
    inside = set(core.modules())
    widths = [part.out_features for part in model.modules() if isinstance(part, nn.Linear) and part not in inside]
    return bool(widths) and widths[-1] not in (setting_of(core, "hidden_size"), vocab_size_of(core))


def _task_of_core(core: PreTrainedModel) -> Task:
    for kind in type(core).__mro__:
        for task in TASKS.values():
            if any(head in kind.__name__ for head in task.heads):
                return task
    if not isinstance(core, GenerationMixin):
        return UNKNOWN_TASK
    if is_encoder_decoder(core):
        return SEQ2SEQ
    # XLM has one head for both objectives, and its config says which.
    return MASKED_LM if setting_of(core, "causal") is False else CAUSAL_LM


@read_once
def head_of(model: nn.Module) -> Head:
    core, config, task = core_of(model), config_of(model), task_of(model)
    arguments = {name for part in (core, unwrap(model)) for name in inspect.signature(part.forward).parameters}
    count = None
    if task.scores in ("classes", "letters"):
        count = getattr(config, "num_labels" if task.scores == "classes" else "vocab_size", None)
    elif task.scores == "vocabulary":
        weight = getattr(core.get_output_embeddings(), "weight", None)
        # Sharded and quantised weights do not show their size.
        count = len(weight) if type(weight) is nn.Parameter and weight.ndim == 2 else None
    regresses = count == 1 or getattr(config, "problem_type", None) in ("regression", "multi_label_classification")
    return Head(
        label_count=count or None,
        label_ids={name: int(number) for number, name in (getattr(config, "id2label", None) or {}).items()},
        wants_floats=(task.labels, task.scores) == ("example", "classes") and regresses,
        shift=_decoder_shift_of(core),
        decoder_start=getattr(config, "decoder_start_token_id", None),
        arguments=frozenset(arguments),
        input_name=input_name_of(model),
        image_tokens=image_tokens_of(model),
        adapters=adapter_names_of(model),
    )


def image_tokens_of(model: nn.Module) -> tuple[int, ...]:
    """Empty for a model that takes no images among its tokens."""
    if not isinstance(main := setting_of(model, "image_token_id", "image_token_index"), int):
        return ()
    settings = vars(config_of(model)).items()
    marks = (value for name, value in settings if re.fullmatch(r"(image|vision|boi|eoi).*_token_(id|index)", name))
    return tuple(dict.fromkeys([main, *(token for token in marks if isinstance(token, int))]))


def is_a_vision_config(config: object) -> bool:
    is_named = getattr(config, "base_config_key", "") == "vision_config" or type(config).__name__.endswith(
        "VisionConfig"
    )
    return is_named and not hasattr(config, "vocab_size") and not hasattr(config, "text_config")


def has_fixed_frames(model: nn.Module) -> bool:
    """Whisper's features always span 30 seconds, with time as their last axis."""
    return (
        input_name_of(model) == "input_features"
        and hasattr(config_of(model), "num_mel_bins")
        and hasattr(config_of(model), "max_source_positions")
    )


def _decoder_shift_of(core: PreTrainedModel) -> DecoderShift | None:
    """None where the model has no rule, or one of another kind: its `forward` then shifts the labels itself."""
    first = 11 + (setting_of(core, "pad_token_id") or 0)
    labels = np.arange(first, first + 8).reshape(2, 4)
    labels[0, 2:] = IGNORED
    try:
        theirs = core.prepare_decoder_input_ids_from_labels(labels=torch.tensor(labels)).numpy()
    except (AttributeError, AssertionError, ValueError, TypeError):
        return None
    pad = int(theirs[0, -1])
    candidates = (DecoderShift(int(theirs[0, 0]), pad), DecoderShift(None, pad))
    return next((shift for shift in candidates if np.array_equal(shift.apply(labels, IGNORED), theirs)), None)


def vocab_size_of(model: nn.Module) -> int | None:
    embedding = token_embedding_of(model)
    size = getattr(embedding, "num_embeddings", None) or setting_of(model, "vocab_size")
    return size if isinstance(size, int) else None


def pad_id_of(model: nn.Module) -> int | None:
    pad_id, size = setting_of(model, "pad_token_id"), vocab_size_of(model)
    return pad_id if isinstance(pad_id, int) and pad_id >= 0 and (size is None or pad_id < size) else None


@read_once
def token_embedding_of(model: nn.Module) -> nn.Module | None:
    """The module that embeds token ids, if there is one."""
    try:
        embedding: nn.Module = core_of(model).get_input_embeddings()
        return embedding
    except (AttributeError, NotImplementedError):
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def main_output(outputs: ModelOutput) -> torch.Tensor:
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


@read_once
def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    """Every Transformers config that a module of the model reads."""
    found = [table["config"] for table in map(vars, modules_of(model)) if "config" in table]
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def has_experts(model: nn.Module) -> bool:
    return any("experts" in name for name, _ in model.named_modules())


def adapter_names_of(model: nn.Module) -> tuple[str, ...]:
    """Gives the names that the model's `adapter_names` argument takes. It is empty where there is no such argument."""
    peft_model = unwrap(model)
    if "adapter_names" not in getattr(peft_model, "special_peft_forward_args", ()):
        return ()
    return (*(name for name, config in peft_model.peft_config.items() if not config.is_prompt_learning), "__base__")


@read_once
def looks_ahead(model: nn.Module) -> bool:
    """Say whether the backbone is known to be bidirectional without a pass. False leaves it to the trials."""
    if is_encoder_decoder(model):
        return True
    if task_of(model).is_causal or setting_of(model, "is_decoder", "causal"):
        return False
    flags = {table["is_causal"] for table in map(vars, modules_of(model)) if "is_causal" in table}
    return flags == {False} or (task_of(model).masks_tokens and not flags)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """Gives the innermost model that embeds the tokens, which heads may call directly, or else the encoder."""
    outer = model.get_encoder() if is_encoder_decoder(model) else model
    embedding = token_embedding_of(outer)
    parts = [part for part in outer.modules() if isinstance(part, PreTrainedModel)]
    return next((part for part in reversed(parts) if embedding in part.modules()), model)


def trained_length_of(model: nn.Module) -> int | None:
    """Gives the longest input that the config provides for. Scaled rotary positions reach further than it says."""
    rope = setting_of(model, "rope_parameters") or {}
    length, factor = setting_of(model, "max_position_embeddings"), rope.get("factor") or 1
    if not isinstance(length, int) or length < 1 or input_name_of(model) != "input_ids":
        return None
    return max(length, int((rope.get("original_max_position_embeddings") or length) * factor))
