"""What a Trainer asks of the strategies, and what keeps its loss from going through the sparse head."""

from dataclasses import replace

import torch
from torch import nn
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.torch_internals import output_hooks_of
from hf_padkit.compat.trainer_internals import generation_options_of
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_skipping_padding
from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import core_of, input_name_of, is_encoder_decoder, task_of
from hf_padkit.models.sparse_head import head_module_of
from hf_padkit.training.overrides import (
    has_own_loss,
    has_stock_forward,
    has_users_loss,
    overrides_of,
    package_of,
)


def needs_of_training(model: nn.Module) -> Needs:
    """Return what training asks of a strategy, whatever the Trainer's settings are."""
    task = task_of(model)
    return Needs(training=True).without(
        flat_row=None if task.labels_each_token else Obstacle("its loss treats each row as one example"),
        sharing=Obstacle("its tokens see those that follow them") if task.masks_tokens else None,
    )


def needs_of_trainer(trainer: Trainer, collation: Collation, *, training: bool) -> Needs:
    needs, wish = needs_of_training(trainer.model), trainer.flat_rows
    if collation.padding_free and wish == "auto":
        wish = True
    asked_for_padding = wish is False or collation.padding == "max_length"
    padded = Obstacle("padded batches were asked for") if asked_for_padding else None
    return replace(
        needs,
        training=training,
        traceable=not training,
        padding_free=wish if training or wish is False else "auto",
        share_prefixes=False,  # until the first rows show whether it pays
    ).without(
        flat_row=_why_no_flat_row(trainer, padded, insists=wish is True) or needs.ruled_out.get("flat_row")
        if training
        else Obstacle("evaluation returns a row for each example"),
        compact=padded or _why_not_compact(trainer, training=training),
        sharing=padded or needs.ruled_out.get("sharing"),
        padding=_why_no_padding(trainer, training=training),
    )


def _why_no_flat_row(trainer: Trainer, padded: Obstacle | None, *, insists: bool) -> Obstacle | None:
    if trainer.args.n_gpu > 1:
        return Obstacle("DataParallel splits a batch by rows", "Start one process for each GPU with accelerate launch.")
    if insists:
        return None
    if has_users_loss(trainer):
        remedy = "Pass padding_free=True if it does not."
        return Obstacle("a loss of your own may expect a row for each example", remedy)
    return padded


def _why_not_compact(trainer: Trainer, *, training: bool) -> Obstacle | None:
    """The token-wise modules are told of one batch, so the model must be called with that one alone."""
    steps = overrides_of(trainer, "training_step" if training else "prediction_step")
    if trainer.args.n_gpu > 1 and training:
        return Obstacle("DataParallel splits a batch by rows", "Start one process for each GPU with accelerate launch.")
    if any(package_of(step) not in ("transformers", "trl") for step in steps):
        return Obstacle("a step of your own may call the model with other batches", "Use unpad for that.")
    generates = not training and getattr(trainer.args, "predict_with_generate", False)
    return Obstacle("stock generate makes batches of its own") if generates else None


def _why_no_padding(trainer: Trainer, *, training: bool) -> Obstacle | None:
    if training:
        has_replicas = task_of(trainer.model).labels == "span" and trainer.args.n_gpu > 1
        return Obstacle("the replicas of DataParallel do not see which columns are padding") if has_replicas else None
    if not getattr(trainer.args, "predict_with_generate", False):
        return None
    # An encoder's padding counts only towards these two.
    options = generation_options_of(trainer)
    penalty = options.get("encoder_repetition_penalty") not in (None, 1)
    counts = not is_encoder_decoder(trainer.model) or penalty or options.get("encoder_no_repeat_ngram_size")
    return Obstacle("stock generate counts the padding towards its limits and penalties") if counts else None


def model_needs_full_logits(model: nn.Module) -> Obstacle | None:
    """Return why this model's loss must come from all logits, as far as that can be told without a pass."""
    hooks = [hook for module in (model, core_of(model), head_module_of(model)) for hook in output_hooks_of(module)]
    if task_of(model).scores != "vocabulary" or input_name_of(model) != "input_ids":
        return Obstacle("it is no language model")
    if not has_stock_forward(model):
        return Obstacle("its loss is not that of Transformers")
    if any(map(_is_external, hooks)):
        return Obstacle("a hook of your own may read the logits", "Remove the hook.")
    if any(weight.dtype == torch.float16 for weight in model.parameters()):
        return _FLOAT16
    return None


# The head's gradient is taken before the loss is scaled.
_FLOAT16 = Obstacle("float16 would lose small gradients", "Use bfloat16.")


def trainer_needs_full_logits(trainer: Trainer, *, training: bool) -> Obstacle | None:
    state, head = trainer.accelerator.state, head_module_of(trainer.model)
    fsdp, zero = getattr(state, "fsdp_plugin", None), getattr(state, "deepspeed_plugin", None)
    steps = overrides_of(trainer, "training_step" if training else "prediction_step")
    head_has_parts = head is not None and any(True for _ in head.children())
    causes = {
        Obstacle("its loss is not that of Transformers"): has_own_loss(trainer),
        Obstacle("a step of your own may read the logits"): any(map(_is_external, steps)),
        _FLOAT16: trainer.accelerator.mixed_precision == "fp16",
        Obstacle("DataParallel runs replicas of it"): trainer.args.n_gpu > 1,
        Obstacle("FSDP 1 hides the head's weights", "Use FSDP2."): fsdp is not None and fsdp.fsdp_version == 1,
        # Each chunk would gather the adapter's weights, and the processes have unequally many chunks.
        Obstacle("ZeRO-3 shards the parts of its head"): zero and zero.zero_stage == 3 and head_has_parts,
    }
    return model_needs_full_logits(trainer.model) or next((cause for cause, holds in causes.items() if holds), None)


def refusal_of_flat_rows(choice: StrategyChoice) -> PadkitError:
    reason = obstacle_to_skipping_padding(choice).reason
    return PadkitError(f'{choice.rules.name} cannot be trained padding-free: {reason}. Use padding_free="auto".')


def refusal_to_share(trainer: Trainer, obstacle: Obstacle) -> PadkitError:
    name = type(core_of(trainer.model)).__name__
    return PadkitError(f'{name} cannot be trained on shared beginnings: {obstacle.reason}. Use share_prefixes="auto".')


def _is_external(code: object) -> bool:
    return package_of(code) not in ("torch", "transformers", "deepspeed", "hf_padkit")
