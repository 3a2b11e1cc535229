"""Runs a Trainer, the user's or a new one, without training its model and without a trace, and takes its gradient."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any, cast

import torch
import transformers
from torch import nn
from torch.utils.data import IterableDataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_padkit.check.batches import Setting
from hf_padkit.check.comparison import Gap, ModelComparison, rounding_differently, tolerance_for
from hf_padkit.check.launching import without_a_launcher
from hf_padkit.check.subjects import Collate
from hf_padkit.compat.accelerate_internals import shared_states
from hf_padkit.errors import describe
from hf_padkit.models.conditions import is_dtensor
from hf_padkit.models.introspection import device_of
from hf_padkit.models.patching import patch, patch_method
from hf_padkit.models.precision import rounding_of
from hf_padkit.models.restoring import keeping_state
from hf_padkit.models.state_holders import undoing_changes

Gradient = dict[str, torch.Tensor]
Step = Callable[[Setting], Gradient]
"""A function that computes one step's gradient in a precision."""

_ENGINE_SWITCHES = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")
_NO_WORKERS: dict[str, object] = {"dataloader_num_workers": 0, "dataloader_persistent_workers": False}
_NO_WORKERS |= dict.fromkeys(("dataloader_prefetch_factor", "dataloader_multiprocessing_context"))
_accelerates_state = RLock()


class UnreadableError(Exception):
    """The check cannot read a Trainer's batches. The message is a sentence that says why."""


class ExpectedGradient:
    """The gradient that a step should have, in float32 where the model allows it. Gaps are relative to its norm."""

    def __init__(self, comparison: ModelComparison, step: Step, *, widen: bool = True, least_noise: float = 0) -> None:
        self._model, self._step, self._precision = comparison.subject.model, step, comparison.native.precision
        self._unit = rounding_of(self._model, None)  # gradients have the weights' format in any precision
        gradient = None
        if widen and comparison.finest is not comparison.native:
            with suppress(Exception):  # the float32 copies that a backward pass keeps may not fit
                gradient, self._precision = step(comparison.finest.precision), comparison.finest.precision
        if gradient is None:
            gradient, self._unit = step(self._precision), max(self._unit, comparison.native.unit)
        self._gradient, self._least_noise = gradient, max(self._unit, least_noise)
        self._norm = _distance(gradient, {})

    @property
    def is_usable(self) -> bool:
        return 0 < self._norm < math.inf

    def gap(self, step: Step) -> Gap:
        gradient = step(self._precision)
        gap = Gap(_distance(gradient, self._gradient) / self._norm, tolerance_for(self._least_noise, self._unit))
        if not gap.ok:
            gap = replace(gap, tolerance=max(gap.tolerance, tolerance_for(self._moved, self._unit)))
        if gap.ok:
            return gap
        return gap.remarked(
            f"The gradient is {_distance(gradient, {}) / self._norm:.3g} times as large as it should be."
        )

    @cached_property
    def _moved(self) -> float:
        with rounding_differently(self._model):
            return _distance(self._step(self._precision), self._gradient) / self._norm


def _distance(ours: Gradient, theirs: Gradient) -> float:
    """A weight without a gradient has one of zero."""
    zero = torch.zeros(())
    return math.hypot(*(float((ours.get(name, zero) - theirs.get(name, zero)).norm()) for name in ours | theirs))


@contextmanager
def lending_gradients(model: nn.Module) -> Iterator[None]:
    """Turn gradients on, empty them and keep dropout off. Afterwards the weights have the gradients that they had."""
    saved = [(weight, weight.grad) for weight in model.parameters()]
    model.zero_grad()
    try:
        with keeping_state(model), patch(model, train=lambda mode=True: model), torch.enable_grad():
            yield
    finally:
        for weight, gradient in saved:
            weight.grad = gradient


def trainable_weights(model: nn.Module) -> list[nn.Parameter]:
    """An adapter is loaded frozen unless it was asked not to be. A wholly frozen model lends all its weights."""
    layers = [getattr(part, name) for part in model.modules() for name in getattr(part, "adapter_layer_names", ())]
    weights = [weight for layer in layers for weight in layer.parameters()]
    weights += [weight for weight in model.parameters() if weight.requires_grad]
    return [weight for weight in weights or model.parameters() if weight.is_floating_point()]


@contextmanager
def training_only(model: nn.Module, weights: Iterable[nn.Parameter]) -> Iterator[None]:
    chosen = set(weights)
    with ExitStack() as stack:
        for weight in model.parameters():
            if weight.requires_grad != (weight in chosen):
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(weight in chosen)
        yield


def take_gradient(model: nn.Module, of: Callable[[Any], Any] = lambda weight: weight.grad) -> Gradient:
    """Remove the whole gradient from the model, which leaves an optimizer nothing to apply."""
    taken = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad and (gradient := of(weight)) is not None:
            gradient = gradient.full_tensor() if is_dtensor(gradient) else gradient.to_dense()
            taken[re.sub(r"_\w+_wrapped_module\.|_orig_mod\.", "", name)] = gradient.flatten().float().cpu()
    model.zero_grad()
    return taken


@contextmanager
def borrowed(trainer: Trainer, **arguments: object) -> Iterator[None]:
    """Let the block read and run a user's Trainer under other `arguments`, and undo all that it writes to it."""
    shared = [trainer, trainer.model, trainer.processing_class, trainer.accelerator]
    parts = (trainer, trainer.args, trainer.state, trainer.control)
    # accelerate keeps a list of the loaders that it has prepared, and one of those that are being read.
    tables = list(map(vars, (*parts, trainer.accelerator, trainer.accelerator.gradient_state)))
    dataset, memo = trainer.train_dataset, {id(value): value for value in shared}
    with undoing_changes(tables, apart_from=shared):
        vars(trainer.args).update(_NO_WORKERS | arguments)
        trainer.log = lambda *_, **__: None
        for name in ("data_collator", "batch_sampler"):  # a library's may hold a generator or a count
            with suppress(Exception):
                setattr(trainer, name, deepcopy(getattr(trainer, name), dict(memo)))
        try:
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
                trainer.train_dataset = deepcopy(dataset, memo)
        except Exception as error:
            raise UnreadableError(
                f"Its train_dataset is a stream that cannot be copied ({describe(error)}), so reading it would use up "
                "rows. Check a Trainer that has a list of the first rows."
            ) from error
        yield


@contextmanager
def fresh_accelerate_state(world_size: int, *, with_engine: bool = False) -> Iterator[None]:
    """Set aside the settings that accelerate keeps in the process, which would clash with the user's own Trainer.

    One process hides the launcher, if there is one. Several use its engine and mixed precision only `with_engine`.
    """
    with _accelerates_state, undoing_changes(tables := shared_states()), ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        for table in tables:
            table.clear()
        if world_size == 1:
            _restore_environment(without_a_launcher(os.environ))
        elif not with_engine:
            os.environ.update(dict.fromkeys(_ENGINE_SWITCHES, "false"), ACCELERATE_MIXED_PRECISION="no")
        yield


def _restore_environment(wanted: Mapping[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


@contextmanager
def new_trainer(
    kind: type[Trainer], model: nn.Module, collator: Collate, rows: list[Any], world_size: int, **changes: object
) -> Iterator[Trainer]:
    """Yield a Trainer whose one step takes all the rows, in two batches on each process.

    With `max_steps` it is meant to train, and does so under the launcher's engine. That runs on a copy of the model,
    since sharding cannot be undone.
    """
    trains, device = world_size > 1 and "max_steps" in changes, device_of(model)
    fsdp, deepspeed = (trains and os.environ.get(name, "").lower() in ("true", "1") for name in _ENGINE_SWITCHES)

    class OnTheModelsDevice(TrainingArguments):  # type: ignore[misc]
        device = property(lambda _: (super().device, device)[1])
        n_gpu = property(lambda _: min(super().n_gpu, 1))  # no DataParallel

    with ExitStack() as stack:
        stack.enter_context(fresh_accelerate_state(world_size, with_engine=fsdp or deepspeed))
        # Trainer would seed every generator of the process, and make the first GPU the current one.
        stack.enter_context(patch_method([transformers.trainer], lambda *_: None, "set_seed"))
        if device.type == "cuda" and torch.cuda.is_available():
            stack.enter_context(torch.cuda.device(device))
        if fsdp or deepspeed:
            model = deepcopy(model)
            model.zero_grad()
            stack.enter_context(patch(model, train=lambda mode=True: model))
            stack.enter_context(torch.enable_grad())
            stack.callback(unset_hf_deepspeed_config)
        else:
            stack.enter_context(lending_gradients(model))
        arguments = OnTheModelsDevice(
            stack.enter_context(TemporaryDirectory()),
            per_device_train_batch_size=-(-len(rows) // (2 * world_size)),
            gradient_accumulation_steps=2,
            per_device_eval_batch_size=2,
            learning_rate=0.0,
            optim="sgd",
            max_grad_norm=0.0,
            data_seed=0,
            use_cpu=device.type == "cpu" and not deepspeed,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            log_level_replica="passive",
            **changes,
        )
        cast(dict[str, object], vars(arguments))["place_model_on_device"] = False
        trainer = kind(model=model, args=arguments, data_collator=collator, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        accelerator = trainer.accelerator
        accelerator.device_placement = world_size > 1
        accelerator.free_memory = lambda: None  # its garbage collection can take longer than the step
        accelerator.clip_grad_norm_ = lambda *_, **__: torch.zeros(())  # it would unscale the gradient, to log its norm
        yield trainer


def engine_name(trainer: Trainer) -> str | None:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"DeepSpeed ZeRO-{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"FSDP{state.fsdp_plugin.fsdp_version}"
    return "DDP" if trainer.args.world_size > 1 else None


def gradient_of_training(trainer: Trainer, precision: Setting) -> Gradient:
    """Call `train` on a new Trainer, and take its step's gradient before the optimizer can apply it."""
    taken: Gradient = {}

    def in_place_of_deepspeeds_step(*_: object, **__: object) -> None:
        whole = take_gradient(trainer.model, import_module("deepspeed.utils").safe_get_full_grad)
        scale = getattr(trainer.deepspeed.optimizer, "loss_scale", 1)
        taken.update({name: part / scale for name, part in whole.items()})

    class Taker(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: object, **__: object) -> None:
            # No earlier, since preparing a model in float32 would convert its weights for good.
            during_the_step.enter_context(precision())
            if trainer.is_deepspeed_enabled:  # it updates the weights inside the backward pass
                trainer.deepspeed.step = in_place_of_deepspeeds_step

        def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
            with during_the_step:
                if hasattr(wrapped := trainer.model_wrapped, "summon_full_params"):  # FSDP 1
                    during_the_step.enter_context(wrapped.summon_full_params(trainer.model, with_grads=True))
                if not trainer.is_deepspeed_enabled:
                    scale = trainer.accelerator.scaler.get_scale() if trainer.accelerator.scaler else 1
                    taken.update({name: part / scale for name, part in take_gradient(trainer.model).items()})

    trainer.add_callback(Taker())
    with ExitStack() as during_the_step:
        trainer.train()
    return taken


def gradient_of(model: nn.Module, backward: Callable[[], object], precision: Setting) -> Gradient:
    with lending_gradients(model):
        with precision():
            backward()
        return take_gradient(model)
