"""What the passes of a step must heed of the way in which the model is distributed. One class for each engine."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer

from hf_padkit.compat.accelerate_internals import forget_preparation
from hf_padkit.engine.audit import Peers, Value
from hf_padkit.engine.audit_picks import Sample
from hf_padkit.engine.choice import StrategyChoice, choose_strategy
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.session import Trial
from hf_padkit.engine.strategies.strategy import Needs
from hf_padkit.models.conditions import Placement, is_sharded
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.running_pass import running_with
from hf_padkit.rows.media.images import IMAGES


class Engine:
    """This one serves DDP and a single process."""

    def __init__(self, trainer: Trainer, model: nn.Module) -> None:
        self.accelerator, self.model = trainer.accelerator, model

    @property
    def syncs_every_pass(self) -> bool:
        """Then all processes must run equally many. A static graph cannot begin under `no_sync`."""
        asked = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        return bool(asked or getattr(self.model, "static_graph", False))

    @property
    def divisor(self) -> int:
        """What the backward pass divides the loss by. It is 1 in newer Trainers."""
        return int(self.accelerator.gradient_accumulation_steps)

    def around_pass(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last or self.syncs_every_pass else self.accelerator.no_sync(self.model)


class FsdpEngine(Engine):
    syncs_every_pass = True  # under `no_sync`, every device would keep the whole gradient


class DeepSpeedEngine(Engine):
    syncs_every_pass = True
    divisor = 1

    @contextmanager
    def around_pass(self, *, last: bool) -> Iterator[None]:
        """It updates the weights inside the backward pass that syncs."""
        self.accelerator.sync_gradients = last
        yield


def engine_of(trainer: Trainer, model: nn.Module) -> Engine:
    if trainer.is_deepspeed_enabled:
        return DeepSpeedEngine(trainer, model)
    sharded = trainer.is_fsdp_enabled or (trainer.args.world_size > 1 and is_sharded(model))
    return (FsdpEngine if sharded else Engine)(trainer, model)


class Ranks(Peers):
    """The processes of a Trainer, which audit together and give up what fails on any of them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.in_lockstep = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model)

    def gather(self, value: Value) -> list[Value]:
        return list(gather_object([value]))

    def agree_on(self, sample: Sample | None) -> tuple[bool, Sample | None]:
        urgency = torch.tensor([0 if sample is None else 1 + sample.is_urgent], device=self.trainer.args.device)
        urgencies = self.trainer.accelerator.gather(urgency).tolist()
        if max(urgencies) < 2 and not (all if self.in_lockstep else any)(urgencies):
            return False, None
        if not self.in_lockstep:
            return True, sample
        # A process without rows borrows some. All do so if any has images, whose encoder is sharded too.
        portable = sample and replace(sample, batch=replace(sample.batch, inputs={}, token_maps={}))
        of_ranks = [theirs for theirs in self.gather(portable) if theirs]
        has_images = any(IMAGES in theirs.batch.examples[place] for theirs in of_ranks for place in theirs.company)
        return True, max(of_ranks, key=lambda theirs: theirs.is_urgent) if sample is None or has_images else sample


def can_redo_a_step(trainer: Trainer) -> bool:
    """Other processes would be waiting in a collective, and DeepSpeed keeps gradients of its own."""
    return trainer.args.world_size == 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def allow_wrapping(trainer: Trainer) -> None:
    """After an evaluation, accelerate would leave the model outside DDP, and each process would train its own."""
    is_ddp = trainer.args.world_size > 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    if is_ddp and not any(
        isinstance(one, nn.parallel.DistributedDataParallel) for one in trainer.model_wrapped.modules()
    ):
        forget_preparation(trainer.model)
        trainer.model_wrapped = trainer.model


@contextmanager
def as_the_trainer_will_run(trainer: Trainer) -> Iterator[None]:
    """Meanwhile the model is measured for the device and the autocast that the Trainer will give it."""
    autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision)
    shards, compiles = bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled), bool(trainer.args.torch_compile)
    proxies = getattr(trainer, "proxy_models", {})  # a stock Trainer keeps none
    with running_with(placement=Placement(trainer.args.device, autocast, shards, compiles, proxies)):
        yield


def agreed_rules(trainer: Trainer, *arguments: Any, **options: Any) -> ModelRules:
    """This is `rules_for` on the Trainer's model. What has failed on any process is given up on all."""
    rules = rules_for(trainer.model, *arguments, **options)
    if trainer.args.world_size == 1:
        return rules
    of_ranks = reversed(gather_object([rules.verdicts]))
    return rules.with_verdicts({name: verdict for own in of_ranks for name, verdict in own.items() if not verdict.safe})


def agreed_choice(trainer: Trainer, needs: Needs, also: Iterable[Trial] = ()) -> StrategyChoice:
    return choose_strategy(trainer.model, needs, also=also, measure=partial(agreed_rules, trainer))
