"""Runs a real Trainer on the user's model without training it, and without a trace in the process."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from hf_padkit.check.subject import Subject
from hf_padkit.collate.collator import UnifiedCollator
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.restoring import keeping_state, overriding


@contextmanager
def keeping_accelerate_state() -> Iterator[None]:
    """accelerate keeps its settings in the process, where they would clash with the user's own Trainer."""
    tables: list[Any] = [state._shared_state for state in (AcceleratorState, GradientState, PartialState)]
    saved, environment = [dict(table) for table in tables], dict(os.environ)
    for table in tables[:2] if torch.distributed.is_initialized() else tables:
        table.clear()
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
def lending_gradients(model: Any) -> Iterator[None]:
    """Gradients on and empty, dropout off. Afterwards the weights have the gradients and the device that they had."""
    saved, device = [(weight, weight.grad) for weight in model.parameters()], device_of(model)
    model.zero_grad()
    try:
        with keeping_state(model), overriding(model, train=lambda mode=True: model), torch.enable_grad():
            yield
    finally:
        if device_of(model) != device:
            model.to(device)
        for weight, gradient in saved:
            weight.grad = gradient


def take_gradient(model: Any) -> list[torch.Tensor]:
    """Removes the gradient from the model, which leaves an optimizer nothing to apply."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    taken = [torch.zeros(w.numel()) if w.grad is None else w.grad.to_dense().flatten().float().cpu() for w in weights]
    model.zero_grad()
    return taken


@contextmanager
def trainer_for(subject: Subject, kind: Any, world_size: int, **changes: Any) -> Iterator[Any]:
    """A Trainer of this class whose one step takes all the examples, in several micro-batches."""
    rows = [example.row(labelled=True) for example in subject.examples]
    size = max(1, len(rows) // (2 * world_size))
    with ExitStack() as stack:
        # Trainer seeds every generator.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(keeping_accelerate_state())
        stack.enter_context(lending_gradients(subject.model))
        arguments = TrainingArguments(
            stack.enter_context(TemporaryDirectory()),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=-(-len(rows) // (size * world_size)),
            per_device_eval_batch_size=2,
            max_steps=1,
            learning_rate=0.0,
            optim="sgd",
            max_grad_norm=0.0,
            use_cpu=device_of(subject.model).type == "cpu",
            label_names=list(subject.examples[0].labels),
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **changes,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # no DataParallel
        collator = UnifiedCollator(subject.tokenizer, model=subject.model, task=subject.task)
        trainer = kind(model=subject.model, args=arguments, data_collator=collator, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        yield trainer


def gradient_of_one_step(trainer: Any) -> list[torch.Tensor]:
    taken: list[torch.Tensor] = []

    class Taker(TrainerCallback):  # type: ignore[misc]
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            taken.extend(take_gradient(trainer.model))

    trainer.add_callback(Taker())
    trainer.train()
    return taken
