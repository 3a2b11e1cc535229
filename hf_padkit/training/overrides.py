"""What a trainer's other classes change, TRL's among them, and what the mixin must leave to them."""

import inspect
from typing import Any

from torch import nn
from transformers import Trainer

from hf_padkit.compat.trainer_internals import PRIVATE_HOOKS
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import core_of, setting_of, unwrap
from hf_padkit.rows.branches import BRANCH_COLUMNS
from hf_padkit.rows.fields import LOSS_WEIGHTS, Row

_SFT = "trl.trainer.sft_trainer"


def overrides_of(trainer: Trainer, *names: str, behind_the_mixin: bool = False) -> list[object]:
    """What the instance and its classes define under these names, other than Trainer's and padkit's own."""
    kinds = type(trainer).__mro__
    owners: list[object] = [trainer, *kinds[: kinds.index(Trainer)]]
    ours = [at for at, owner in enumerate(owners) if at and package_of(owner) == "hf_padkit"]
    theirs = [owner for at, owner in enumerate(owners) if at not in ours and (not behind_the_mixin or at > ours[-1])]
    found = [vars(owner)[name] for owner in theirs for name in names if name in vars(owner)]
    # During a run, the mixin has put wrappers on the instance.
    return [one for one in found if package_of(one) != "hf_padkit"]


def has_own_loss(trainer: Trainer) -> bool:
    """Whether code of a subclass, or a function that was passed, has a part in the loss."""
    return trainer.compute_loss_func is not None or bool(_loss_methods(trainer))


def has_users_loss(trainer: Trainer) -> bool:
    """As `has_own_loss`, but SFTTrainer's does not count."""
    return trainer.compute_loss_func is not None or has_users_compute_loss(trainer)


def has_users_compute_loss(trainer: Trainer) -> bool:
    """Whether a loss of the user's is handed the whole batch."""
    return any(getattr(method, "__module__", None) != _SFT for method in _loss_methods(trainer))


def loss_reads_the_process_count(trainer: Trainer) -> bool:
    """Whether a loss of the user's names the number of processes, and not the setting that Trainer's own goes by."""
    functions = (
        inspect.unwrap(function)
        for function in (trainer.compute_loss_func, *_loss_methods(trainer))
        if callable(function)
    )
    names = {name for function in functions for name in getattr(getattr(function, "__code__", None), "co_names", ())}
    return (
        bool(names & {"num_processes", "world_size", "get_world_size"}) and "average_tokens_across_devices" not in names
    )


def has_library_loss(trainer: Trainer) -> bool:
    """Whether all code behind the loss is that of Transformers, PEFT or SFTTrainer, which average over labels."""
    return has_stock_forward(trainer.model) and not has_users_loss(trainer)


def has_stock_forward(model: nn.Module) -> bool:
    """Whether the model's `forward` and its loss are those of Transformers or PEFT."""
    core = core_of(model)
    forwards = (inspect.unwrap(module.forward) for module in (core, unwrap(model)))
    stock = all(package_of(forward) in ("transformers", "peft") for forward in forwards)
    return stock and not any("loss_function" in name for name in vars(core))


def has_router_loss(trainer: Trainer) -> bool:
    return bool(setting_of(trainer.model, "output_router_logits") or getattr(trainer, "aux_loss_enabled", False))


def has_batch_norm(model: nn.Module) -> bool:
    kinds = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
    return any(isinstance(module, kinds) for module in model.modules())


def leaves_loading_to_another(trainer: Trainer, *names: str) -> bool:
    """Whether the loader must come from the classes behind the mixin. One in front of it decides for itself."""
    return bool(overrides_of(trainer, *names, behind_the_mixin=True) or overrides_of(trainer, PRIVATE_HOOKS.loader))


def leaves_evaluation_to_another(trainer: Trainer, loader_method: str) -> bool:
    own_order = overrides_of(trainer, PRIVATE_HOOKS.eval_sampler)
    return bool(own_order) or leaves_loading_to_another(trainer, loader_method, "evaluation_loop")


def method_that_needs_stock_steps(trainer: Trainer) -> str | None:
    """A method of the user's that would miss the weights of the passes, or be handed something other than batches."""
    for step in overrides_of(trainer, "training_step"):
        code = getattr(inspect.unwrap(step), "__code__", None)  # type: ignore[arg-type]
        if code is None or "training_step" not in code.co_names:  # it does not go on to the one that it overrides
            return "training_step"
    return next((name for name in ("get_batch_samples", PRIVATE_HOOKS.item_count) if overrides_of(trainer, name)), None)


def refuse_unfit_class(kind: type, mixin: type) -> None:
    order = kind.__mro__
    if Trainer in order[: order.index(mixin)]:
        first = next(base for base in kind.__bases__ if issubclass(base, Trainer))
        raise PadkitError(
            f"{kind.__name__} lists PadkitTrainerMixin after {first.__name__}, where it has no effect. Put it first: "
            f"class {kind.__name__}(PadkitTrainerMixin, {first.__name__})."
        )
    for base in order:
        # TRL's online trainers make their batches by generating, inside one of these.
        generates = {"get_train_dataloader", PRIVATE_HOOKS.inputs} & vars(base).keys()
        online = package_of(base) == "trl" and base.__module__ != _SFT and generates
        if online or package_of(base) == "sentence_transformers" or base.__name__ == "SentenceTransformerTrainer":
            raise PadkitError(
                f"PadkitTrainerMixin cannot serve {base.__name__}, which forms the model's batches itself. Use "
                f"{base.__name__} without the mixin. To spare it the padding, wrap its model with hf_padkit.unpad."
            )


def has_the_mixin(trainer: Trainer) -> bool:
    return any(package_of(kind) == "hf_padkit" for kind in type(trainer).__mro__)


def is_sft(trainer: Trainer) -> bool:
    return any(kind.__module__ == _SFT for kind in type(trainer).__mro__)


def trls_text_collator(trainer: Trainer) -> Any:
    """SFTTrainer's own collator for text, if that is the one in use."""
    kind = type(trainer.data_collator)
    is_trls = (kind.__module__, kind.__name__) == (_SFT, "DataCollatorForLanguageModeling")
    return trainer.data_collator if is_trls else None


def as_trl_reads(row: Row) -> Row:
    """Return the columns that TRL's collator looks at, and those that it would lose."""
    names = ("input_ids", "labels", "seq_lengths", LOSS_WEIGHTS, *BRANCH_COLUMNS)
    return {name: row[name] for name in names if name in row}


def without_spent_masks(row: Row, *, completion_only: bool) -> Row:
    """SFTTrainer has put into `labels` the masks that it wants, and left the others lying in the row."""
    spent = (
        ("completion_mask", "assistant_masks") if "labels" in row else () if completion_only else ("completion_mask",)
    )
    return {name: cell for name, cell in row.items() if name not in spent}


def _loss_methods(trainer: Trainer) -> list[object]:
    return overrides_of(trainer, "compute_loss", PRIVATE_HOOKS.inputs)


def package_of(code: object) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]
