"""Reads a Trainer's settings, and decides how its rows become passes."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np
from torch import nn
from transformers import Trainer

from hf_padkit.collate.collation import Collation
from hf_padkit.collate.collator import collation_of
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Kind
from hf_padkit.models.anatomy import setting_of
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.passes.choosing import fastest_kind, flat_is_safe, pace_of
from hf_padkit.rows.field_table import SPAN_FIELDS
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, LOSS_MASKS, TAG_COLUMNS
from hf_padkit.training.loaders import fetch, is_stream
from hf_padkit.training.loss_probe import measure_loss
from hf_padkit.training.passes import ForeignPlanner, PassPlanner, Planner
from hf_padkit.training.weighting import Reduction, usual_reduction

_ROWS_FOR_THE_LOSS_PROBE = 16
_LAYOUT_FIELDS = {"attention_mask", "position_ids", "use_cache", "seq_idx"}
_LAYOUT_FIELDS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_READ_BY_THE_COLLATOR = {*INPUT_NAMES, *LABEL_NAMES, *LOSS_MASKS, *SPAN_FIELDS, *TAG_COLUMNS, "special_tokens_mask"}


@dataclass(frozen=True)
class Setup:
    rows: Any
    planner: Planner
    rules: ModelRules
    reduction: Reduction


def refuse_what_cannot_work(trainer: Any) -> None:
    sizes = {
        "tensor parallelism": trainer.get_tp_size(),
        "context parallelism": trainer.get_cp_size(),
        "sequence parallelism": trainer.get_sp_size(),
    }
    features = [name for name, size in sizes.items() if size > 1]
    if (backend := trainer.accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        features.append({"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(backend, backend))
    if "lomo" in str(trainer.args.optim).lower():
        features.append("LOMO, which updates the weights in every backward pass")
    if features:
        raise PadkitError(
            f"PadkitTrainer runs a varying number of passes per step, and does not support {features[0]}. "
            "Use the stock Trainer with data_collator=UnifiedCollator(tokenizer, model=model)."
        )


def has_own_loss(trainer: Any) -> bool:
    return type(trainer).compute_loss is not Trainer.compute_loss


def set_up(trainer: Any, dataset: Any, *, training: bool) -> Setup:
    model, args = trainer.model, trainer.args
    rules = rules_for(model)
    batch_size = trainer._train_batch_size if training else args.eval_batch_size
    if training:
        _warn_of_inexact_losses(trainer)
    collation = collation_of(trainer.data_collator)
    if collation is None:
        if training and trainer.padding_free is True:
            raise PadkitError("padding_free=True needs a UnifiedCollator. Leave out data_collator, or pass one.")
        collate = trainer.data_collator
        if isinstance(dataset, datasets.Dataset):
            dataset = trainer._remove_unused_columns(dataset, description="Training" if training else "Evaluation")
        else:
            collate = trainer._get_collator_with_removed_columns(collate)
        foreign = ForeignPlanner(collate, None if training else batch_size, rules.input_name)
        return Setup(dataset, foreign, rules, usual_reduction(model, rules))

    collation = collation.bound_to(model)
    kinds = _kinds(trainer, collation, rules) if training else [rules.padded_kind()]
    never_pads = _must_not_pad(trainer, rules, training=training)
    if never_pads or rules.length_faults or not rules.verdict(kinds[-1]).safe or rules.output == "other":
        collation = replace(collation, padding="longest", pad_to_multiple_of=None)
    fields = None
    if args.remove_unused_columns:
        trainer._set_signature_columns_if_needed()
        named = {*trainer._signature_columns, *collation.head.arguments, *(collation.pad_values or ())}
        fields = frozenset(named | _LAYOUT_FIELDS | {*INPUT_NAMES, "labels"})
        dataset = _without_unused_columns(dataset, fields | _READ_BY_THE_COLLATOR | {args.length_column_name})
    planner = PassPlanner(
        collation=collation,
        rules=rules,
        kind=kinds[0],
        pace=pace_of(model, rules),
        batch_size=batch_size,
        max_batch_tokens=trainer.max_batch_tokens,
        fields=fields,
        seed=args.seed if collation.seed is None else collation.seed,
        never_pads=never_pads,
        traceable=not training,
    )
    if args.n_gpu > 1 and training:
        planner = replace(planner, pace=replace(planner.pace, tokens=planner.pace.tokens * args.n_gpu))
    return _with_measured_loss(trainer, Setup(dataset, planner, rules, usual_reduction(model, rules)), planner, kinds)


def _kinds(trainer: Any, collation: Collation, rules: ModelRules) -> list[Kind]:
    """The layouts to train with, best first. The last is always padded."""
    model, args, padded = trainer.model, trainer.args, rules.padded_kind()
    per_token = rules.task in ("causal_lm", "masked_lm", "token_classification")
    if trainer.padding_free is True or (collation.padding_free and trainer.padding_free == "auto"):
        if reason := _why_not_flat(rules, per_token=per_token, gpus=args.n_gpu):
            raise PadkitError(f'{rules.name} cannot be trained padding-free: {reason}. Use padding_free="auto".')
        return ["flat", padded]
    # A loss of the user's own may expect a row per example, and compiled or fixed shapes must not vary freely.
    shapes_are_free = not (args.torch_compile or collation.padding == "max_length" or args.n_gpu > 1)
    if trainer.padding_free is False or not (per_token and shapes_are_free):
        return [padded]
    if has_own_loss(trainer) or trainer.compute_loss_func is not None:
        return [padded]
    fastest = fastest_kind(model, rules, training=True, autocast=args.bf16 or args.fp16)
    return list(dict.fromkeys([fastest, padded]))


def _why_not_flat(rules: ModelRules, *, per_token: bool, gpus: int) -> str | None:
    if gpus > 1:
        return "DataParallel splits a batch by rows (accelerate launch starts one process per GPU instead)"
    if flat_is_safe(rules):
        return None if per_token else "its loss treats each row as one example"
    if rules.flat.safe or rules.flat_on_padkit.safe:
        return f"{rules.length_faults[0].reason} (length_dependent)"
    return f"{rules.flat.reason} ({rules.flat.cause})"


def _must_not_pad(trainer: Any, rules: ModelRules, *, training: bool) -> bool:
    if training:  # the replicas of DataParallel do not see which columns are padding
        return bool(rules.task == "question_answering" and trainer.args.n_gpu > 1)
    if not getattr(trainer.args, "predict_with_generate", False):
        return False
    # Stock generate counts a decoder's padding towards its limits and penalties, and an encoder's towards these two.
    options = {**vars(trainer.model.generation_config), **getattr(trainer, "_gen_kwargs", {})}
    penalty = options.get("encoder_repetition_penalty") not in (None, 1)
    return not rules.encoder_decoder or penalty or bool(options.get("encoder_no_repeat_ngram_size"))


def _with_measured_loss(trainer: Any, setup: Setup, planner: PassPlanner, kinds: list[Kind]) -> Setup:
    if is_stream(setup.rows) or has_own_loss(trainer) or trainer.compute_loss_func is not None or planner.never_pads:
        return setup
    numbers = np.unique(np.linspace(0, len(setup.rows) - 1, min(len(setup.rows), _ROWS_FOR_THE_LOSS_PROBE), dtype=int))
    examples = planner.prepare(fetch(setup.rows, numbers.tolist()), numbers.tolist(), 0)
    if planner.fields is not None:
        examples = [{name: value for name, value in one.items() if name in planner.fields} for one in examples]
    fit = measure_loss(trainer.model, setup.rules, planner.collation, examples, kinds, setup.reduction)
    if fit is not None:
        return replace(setup, planner=replace(planner, kind=fit[0]), reduction=fit[1])
    if setup.rules.task == "question_answering":
        return replace(setup, planner=replace(planner, never_pads=True))
    _warn(f"The loss of {setup.rules.name} on a batch is no weighted mean of its losses on single rows")
    return replace(setup, planner=replace(planner, kind=kinds[-1]))


def _without_unused_columns(dataset: Any, needed: frozenset[str]) -> Any:
    """Spares decoding them. Raw rows and rows under a transform may need any column."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return dataset
    if not set(INPUT_NAMES) & set(dataset.column_names):
        return dataset
    return dataset.remove_columns([name for name in dataset.column_names if name not in needed])


def _warn_of_inexact_losses(trainer: Any) -> None:
    model: nn.Module = trainer.model
    if has_own_loss(trainer):
        _warn(f"{type(trainer).__name__} has its own compute_loss, which padkit takes for a mean over the labels")
    if setting_of(model, "output_router_logits"):
        _warn("The router's auxiliary loss is computed for each pass and weighted like the pass's labels")
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        _warn("Batch normalisation takes its statistics from each pass")


def _warn(situation: str) -> None:
    message = f"{situation}. A step's gradient may differ from that of one batch of its examples."
    warnings.warn(message, PadkitWarning, stacklevel=2)
