"""When a Trainer may do less work for the same step: the loss through the sparse head, and shared beginnings."""

from collections.abc import Sequence

import torch
from accelerate.utils import gather_object
from transformers import Trainer

from hf_padkit.compat.torch_internals import is_compiled, output_hooks_of
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import core_of
from hf_padkit.models.sparse_head import head_module_of
from hf_padkit.passes.planner import is_worth_sharing, least_worth_sharing
from hf_padkit.probe.cache import rules_for
from hf_padkit.probe.inputs import CannotRunError
from hf_padkit.probe.saving_trials import draws_noise_in_training, has_dropout, prefix_tree, sparse_head
from hf_padkit.probe.session import examine
from hf_padkit.rows.field_table import Example
from hf_padkit.training.engines import agreed
from hf_padkit.training.loss_probe import made_batches, sparse_loss_agrees
from hf_padkit.training.overrides import has_library_loss, has_own_loss, has_router_loss, overrides_of, package_of
from hf_padkit.training.step_planners import RowPlanner


def need_of_full_logits(trainer: Trainer, *, training: bool) -> str | None:
    """Why the loss must come from all logits, as far as that can be told without a pass."""
    args, model = trainer.args, trainer.model
    steps = overrides_of(trainer, "training_step" if training else "prediction_step")
    head = head_module_of(model)
    hooks = [hook for module in (model, core_of(model), head) for hook in output_hooks_of(module)]
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    zero = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    causes = {
        "its loss is not that of Transformers": has_own_loss(trainer) or not has_library_loss(trainer),
        "it has an auxiliary loss": has_router_loss(trainer),
        "a step of your own may read the logits": any(map(_is_external, steps)),
        "a hook of your own may read the logits": any(map(_is_external, hooks)),
        # The head's gradient is taken before the loss is scaled.
        "float16 would lose small gradients": trainer.accelerator.mixed_precision == "fp16"
        or any(w.dtype == torch.float16 for w in model.parameters()),
        "it is compiled": args.torch_compile or is_compiled(model),
        "DataParallel runs replicas of it": args.n_gpu > 1,
        "FSDP 1 hides the head's weights": fsdp is not None and fsdp.fsdp_version == 1,
        # Each chunk would gather the adapter's weights, and the processes have unequally many chunks.
        "ZeRO-3 shards the parts of its head": zero
        and zero.zero_stage == 3
        and head
        and any(True for _ in head.children()),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def why_not_sparse(trainer: Trainer, planner: RowPlanner, examples: Sequence[Example], *, training: bool) -> str | None:
    """None where the loss through the sparse head has proved to be the Trainer's own, on every process."""
    if cause := need_of_full_logits(trainer, training=training):
        return cause
    if planner.rules.task.scores != "vocabulary" or planner.rules.input_name != "input_ids":
        return "it is no language model"
    verdict = rules_for(trainer.model, [sparse_head]).sparse_head
    agrees = verdict.safe and sparse_loss_agrees(
        trainer, planner.rules, made_batches(planner, examples), training=training
    )
    if all(gather_object([agrees]) if trainer.args.world_size > 1 else [agrees]):
        return None
    return verdict.reason or "its loss is not the mean cross-entropy of its labels"


def least_share(trainer: Trainer, planner: RowPlanner, examples: Sequence[Example], *, training: bool) -> float | None:
    """The share of a step's tokens from which on it runs as prefix trees. None for never."""
    model, insists = trainer.model, trainer.share_prefixes is True
    least = 0 if insists else least_worth_sharing(model, trainer.args.device)
    if not (insists or (trainer.share_prefixes and is_worth_sharing(examples, least))):
        return None
    if cause := _why_no_tree(trainer, planner):
        if insists and training:
            raise refusal_to_share(trainer, cause)
        return None
    return None if training and not insists and _draws_noise(trainer, planner) else least


def refusal_to_share(trainer: Trainer, cause: str | None) -> PadkitError:
    name = type(core_of(trainer.model)).__name__
    return PadkitError(f'{name} cannot be trained on shared beginnings: {cause}. Use share_prefixes="auto".')


def _why_no_tree(trainer: Trainer, planner: RowPlanner) -> str | None:
    if trainer.flat_rows is False or planner.collation.padding == "max_length":
        return "padded batches were asked for"
    if not planner.rules.shifts_labels:
        return "its tokens see those that follow them"
    agreed(trainer, rules := rules_for(trainer.model, [prefix_tree]))
    return rules.prefix_tree.reason or None


def _draws_noise(trainer: Trainer, planner: RowPlanner) -> bool:
    if trainer.neftune_noise_alpha or has_dropout(trainer.model):
        return True
    try:
        return examine(trainer.model, planner.rules, draws_noise_in_training)
    except CannotRunError:
        return True


def _is_external(code: object) -> bool:
    return package_of(code) not in ("torch", "transformers", "deepspeed", "hf_padkit")
