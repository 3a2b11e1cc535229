"""Trainers that run on the model under check and leave no trace, and the gradient of their step."""

import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_padkit.check.cases.forward_cases import (
    padkit_collator,
)
from hf_padkit.check.inputs.subject import Subject
from hf_padkit.compat.accelerate_internals import shared_states
from hf_padkit.compat.trainer_internals import GPU_COUNT
from hf_padkit.models.conditions import is_dtensor
from hf_padkit.models.introspection import device_of
from hf_padkit.models.patching import patch
from hf_padkit.models.restoring import keeping_state

_ENGINE_SWITCHES = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")


@contextmanager
def keeping_accelerate_state(*, as_launched: bool = False) -> Iterator[None]:
    """accelerate keeps its settings in the process, where they would clash with the user's own Trainer.

    Unless `as_launched`, the launcher's engine and mixed precision are off meanwhile.
    """
    tables = shared_states()
    saved, environment = [dict(table) for table in tables], dict(os.environ)
    for table in tables:
        table.clear()
    if not as_launched:
        os.environ.update(dict.fromkeys(_ENGINE_SWITCHES, "false"), ACCELERATE_MIXED_PRECISION="no")
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def lending_gradients(model: nn.Module) -> Iterator[None]:
    """Gradients on and empty, dropout off. Afterwards the weights have the gradients and the device that they had."""
    saved, device = [(weight, weight.grad) for weight in model.parameters()], device_of(model)
    model.zero_grad()
    try:
        with keeping_state(model), patch(model, train=lambda mode=True: model), torch.enable_grad():
            yield
    finally:
        if device_of(model) != device:
            model.to(device)
        for weight, gradient in saved:
            weight.grad = gradient


@contextmanager
def with_a_weight_to_train(model: nn.Module) -> Iterator[None]:
    """An adapter is loaded frozen unless it was asked not to be. A wholly frozen model lends all its weights."""
    layers = [getattr(part, name) for part in model.modules() for name in getattr(part, "adapter_layer_names", ())]
    weights = [weight for layer in layers for weight in layer.parameters()]
    if not (weights or any(weight.requires_grad for weight in model.parameters())):
        weights = list(model.parameters())
    with ExitStack() as stack:
        for weight in weights:
            if weight.is_floating_point() and not weight.requires_grad:
                stack.callback(weight.requires_grad_, False)
                weight.requires_grad_(True)
        yield


def take_gradient(model: nn.Module, of: Callable[[Any], Any] = lambda weight: weight.grad) -> dict[str, torch.Tensor]:
    """Removes the whole gradient from the model, which leaves an optimizer nothing to apply."""
    taken = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad and (gradient := of(weight)) is not None:
            gradient = gradient.full_tensor() if is_dtensor(gradient) else gradient.to_dense()
            taken[re.sub(r"_\w+_wrapped_module\.|_orig_mod\.", "", name)] = gradient.flatten().float().cpu()
    model.zero_grad()
    return taken


def engine_name(trainer: Trainer) -> str | None:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"DeepSpeed ZeRO-{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"FSDP{state.fsdp_plugin.fsdp_version}"
    return "DDP" if trainer.args.world_size > 1 else None


@contextmanager
def trainer_for(
    subject: Subject, kind: type[Trainer], world_size: int, *, trains: bool, **changes: str
) -> Iterator[Trainer]:
    """A Trainer of this class whose one step takes all the examples, in several micro-batches.

    One that `trains` does so under the launcher's engine, on a copy of the model, since sharding cannot be undone.
    """
    fsdp, deepspeed = (trains and os.environ.get(name, "").lower() in ("true", "1") for name in _ENGINE_SWITCHES)
    collator, model = padkit_collator(subject, {}), deepcopy(subject.model) if fsdp or deepspeed else subject.model
    rows = subject.rows(range(len(subject.examples)), labelled=True)
    size = max(1, len(rows) // (2 * world_size))
    with ExitStack() as stack:
        # Trainer seeds every generator.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(keeping_accelerate_state(as_launched=fsdp or deepspeed))
        if model is subject.model:
            stack.enter_context(lending_gradients(model))
        else:
            model.zero_grad()
            stack.enter_context(patch(model, train=lambda mode=True: model))
            stack.enter_context(torch.enable_grad())
            stack.callback(unset_hf_deepspeed_config)
        arguments = TrainingArguments(
            stack.enter_context(TemporaryDirectory()),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=-(-len(rows) // (size * world_size)),
            per_device_eval_batch_size=2,
            max_steps=1,
            learning_rate=0.0,
            optim="sgd",
            max_grad_norm=0.0,
            use_cpu=device_of(model).type == "cpu" and not deepspeed,
            label_names=list(subject.examples[0].labels),
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **changes,
        )
        setattr(arguments, GPU_COUNT, min(arguments.n_gpu, 1))  # no DataParallel
        trainer = kind(model=model, args=arguments, data_collator=collator, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        yield trainer


def step_gradient(trainer: Trainer) -> dict[str, torch.Tensor]:
    taken: dict[str, torch.Tensor] = {}

    def in_place_of_deepspeeds_step(*_: object, **__: object) -> None:
        whole = take_gradient(trainer.model, import_module("deepspeed.utils").safe_get_full_grad)
        taken.update(
            {name: part / getattr(trainer.deepspeed.optimizer, "loss_scale", 1) for name, part in whole.items()}
        )

    class Taker(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: object, **__: object) -> None:
            if trainer.is_deepspeed_enabled:  # it updates the weights inside the backward pass
                trainer.deepspeed.step = in_place_of_deepspeeds_step

        def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
            if not trainer.is_deepspeed_enabled:
                with ExitStack() as stack:
                    if hasattr(trainer.model_wrapped, "summon_full_params"):  # FSDP 1
                        stack.enter_context(trainer.model_wrapped.summon_full_params(trainer.model, with_grads=True))
                    scale = trainer.accelerator.scaler.get_scale() if trainer.accelerator.scaler else 1
                    taken.update({name: part / scale for name, part in take_gradient(trainer.model).items()})

    trainer.add_callback(Taker())
    trainer.train()
    return taken
