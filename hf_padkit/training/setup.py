"""Reads a Trainer's settings, and decides how its rows become passes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import datasets
import numpy as np
from accelerate.utils import gather_object
from transformers import Trainer

from hf_padkit.collate.collation import Collation
from hf_padkit.collator.unified import collation_of
from hf_padkit.compat.torch_internals import is_compiled
from hf_padkit.compat.trainer_internals import (
    PRIVATE_HOOKS,
    columns_taken_by,
    generation_options_of,
    train_batch_size_of,
    without_unused_columns,
)
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import Kind
from hf_padkit.models.introspection import image_tokens_of, task_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.passes.planner import (
    choose_layout,
    fit_a_flat_row,
    flat_is_fast,
    flat_row_fault,
    image_trial_for,
    pass_size_for,
)
from hf_padkit.probe import trials
from hf_padkit.probe.cache import rules_for
from hf_padkit.probe.image_trials import measure_with_images
from hf_padkit.probe.saving_trials import sparse_head
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, LOSS_MASKS, SPAN_FIELDS, TAG_COLUMNS, Row
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.sampling.sampler import LengthGroupedBatchSampler
from hf_padkit.tasks import Reduction
from hf_padkit.training.engines import agreed, at_its_workplace
from hf_padkit.training.loaders import Rows, fetch, is_stream
from hf_padkit.training.loss_probe import Finding, collated_batches, made_batches, measure_loss
from hf_padkit.training.overrides import (
    as_trl_reads,
    has_batch_norm,
    has_library_loss,
    has_own_loss,
    has_router_loss,
    has_users_loss,
    is_sft,
    overrides_of,
    packs_documents,
    trls_text_collator,
    without_spent_masks,
)
from hf_padkit.training.row_checks import require_good_rows
from hf_padkit.training.savings import least_share, need_of_full_logits, refusal_to_share, why_not_sparse
from hf_padkit.training.step_planners import ExternalPlanner, RowPlanner, StepPlanner, StockWidth
from hf_padkit.training.weighting import LAYOUT_FIELDS, usual_reduction

_SAMPLE_ROWS = 16
_WIDTHS_OF_A_COMPILED_MODEL = 32
_READ_BY_THE_COLLATOR = {*INPUT_NAMES, *LABEL_NAMES, *LOSS_MASKS, *SPAN_FIELDS, *TAG_COLUMNS, "special_tokens_mask"}
_READ_BY_THE_COLLATOR |= {*IMAGE_COLUMNS}


@dataclass
class Setup:
    rows: Rows
    planner: StepPlanner
    rules: ModelRules
    reduction: Reduction | None
    """None for a loss that does not add up: each stock batch then runs whole, and all count alike."""
    fit: "Callable[[Setup, list[object], list[int]], None] | None" = None
    """Measures the loss on some rows, and chooses the passes by it. None once that is done."""
    sparse: bool = False
    """Whether the loss comes through the sparse head."""
    sees_images: bool = False

    def planner_for(self, rows: list[object], numbers: list[int]) -> StepPlanner:
        """The planner, fitted to the first rows that it is asked about."""
        if fit := self.fit:
            self.fit = None
            fit(self, rows, numbers)
        return self.planner


def refuse_what_cannot_work(trainer: Trainer) -> None:
    sizes = {
        "tensor parallelism": trainer.get_tp_size(),
        "context parallelism": trainer.get_cp_size(),
        "sequence parallelism": trainer.get_sp_size(),
    }
    features = [name for name, size in sizes.items() if size > 1]
    if (backend := trainer.accelerator.distributed_type.value) in ("MEGATRON_LM", "XLA"):
        features.append(backend.replace("MEGATRON_LM", "Megatron-LM"))
    if "lomo" in str(trainer.args.optim).lower():
        features.append("LOMO, which updates the weights in every backward pass")
    if features:
        raise PadkitError(
            f"PadkitTrainer runs a varying number of passes per step, and does not support {features[0]}. "
            "Use the stock Trainer with data_collator=UnifiedCollator(tokenizer, model=model)."
        )


def set_up(trainer: Trainer, dataset: Rows, *, training: bool, reads_logits: bool = False) -> Setup:
    """For a stream, the loss is measured only once its first rows arrive."""
    if training:
        _warn_of_inexact_losses(trainer)
    collation, columns = _collation_for(trainer, dataset)
    with at_its_workplace(trainer):
        if collation is None:
            setup = _external_setup(trainer, dataset, training=training)
        else:
            setup = _own_setup(trainer, dataset, collation, columns, training=training)
    setup.sees_images = bool(image_tokens_of(trainer.model))
    if training:
        own_order = trainer.batch_sampler is not None or overrides_of(trainer, PRIVATE_HOOKS.train_sampler)
        reads_all = not own_order or isinstance(trainer.batch_sampler, LengthGroupedBatchSampler)
        check_rows(trainer, setup, dataset, "train_dataset", surely_read=reads_all)
    setup.fit = partial(at_its_workplace(trainer)(_fit), trainer, training=training, reads_logits=reads_logits)
    if not is_stream(setup.rows) and (size := len(setup.rows)):
        numbers = np.unique(np.linspace(0, size - 1, min(size, _SAMPLE_ROWS), dtype=int)).tolist()
        skips = isinstance(setup.planner, ExternalPlanner) and has_library_loss(trainer)
        setup.planner_for([] if skips else fetch(setup.rows, numbers), numbers)
    return setup


def check_rows(trainer: Trainer, setup: Setup, rows: Rows, name: str, *, surely_read: bool) -> None:
    """Refuses a row that the run would stumble over, and warns of one that it may never reach."""
    planner = setup.planner
    if isinstance(planner, ExternalPlanner):
        # Transformers' collators leave the ids as they are. Another's might cut or mend them.
        if not type(trainer.data_collator).__module__.startswith("transformers.") or not has_library_loss(trainer):
            return
        collation = Collation(use="run").bound_to(trainer.model, setup.rules)
        pass_size = pass_size_for(trainer.model, setup.rules)
        planner = RowPlanner(
            collation=collation, rules=setup.rules, kind="right", pass_size=pass_size, columns=_ids_alone
        )
    elif _collation_for(trainer, rows)[0] is None:
        return
    try:
        require_good_rows(rows, planner)
    except PadkitError as error:
        if surely_read:
            raise PadkitError(f"{error} (The row is in {name}.)") from None
        warnings.warn(f"{name} will fail if it is read whole. {error}", PadkitWarning, stacklevel=2)


def _ids_alone(row: Row) -> Row:
    return {name: row[name] for name in ("input_ids",) if name in row}


def _collation_for(trainer: Trainer, rows: Rows) -> tuple[Collation | None, Callable[[Row], Row] | None]:
    """How padkit collates these rows and which columns it reads, or None where another's collator must."""
    if trls_text_collator(trainer) and not packs_documents(trainer, rows):
        return Collation(tokenizer=trainer.processing_class), as_trl_reads
    columns = partial(without_spent_masks, completion_only=trainer.completion_only_loss) if is_sft(trainer) else None
    return collation_of(trainer.data_collator), columns


def _external_setup(trainer: Trainer, dataset: Rows, *, training: bool) -> Setup:
    if training and trainer.flat_rows is True and not trls_text_collator(trainer):
        raise PadkitError("padding_free=True needs a UnifiedCollator. Leave out data_collator, or pass one.")
    rules = rules_for(trainer.model, (trials.positions, trials.first_label_unused))
    dataset, collate = without_unused_columns(trainer, dataset, "Training" if training else "Evaluation")
    if training and trainer.flat_rows is True:
        collate = replace(trls_text_collator(trainer), padding_free=True, pad_to_multiple_of=None)
    return Setup(dataset, ExternalPlanner(collate, rules.input_name), rules, usual_reduction(trainer.model, rules))


def _own_setup(
    trainer: Trainer, dataset: Rows, collation: Collation, columns: Callable[[Row], Row] | None, *, training: bool
) -> Setup:
    model, args = trainer.model, trainer.args
    # Evaluation runs on one device, also under DataParallel.
    batch_size = train_batch_size_of(trainer) if training else args.per_device_eval_batch_size
    rules, kind = _layout(trainer, collation, training=training)
    while not agreed(trainer, rules):
        rules, kind = _layout(trainer, collation, training=training)
    collation, never_pads = collation.bound_to(model, rules), _must_not_pad(trainer, rules, training=training)
    stock = trls_text_collator(trainer) or collation
    least = (collation.cut_at or 0) if collation.padding == "max_length" else 0
    stock_width = StockWidth(stock.padding_free, stock.pad_to_multiple_of, least)
    if never_pads or rules.length_faults or kind == "flat" or not rules.verdict(kind).safe or rules.output == "other":
        collation = replace(collation, padding="longest", pad_to_multiple_of=None)
    elif _is_compiled(trainer) and not collation.pad_to_multiple_of:
        collation = replace(collation, pad_to_multiple_of=_WIDTHS_OF_A_COMPILED_MODEL)
    fields = None
    if args.remove_unused_columns:
        named = {*columns_taken_by(trainer), *collation.head.arguments, *(collation.pad_values or ())}
        fields = frozenset(named | LAYOUT_FIELDS | {*INPUT_NAMES, "labels"})
        read = _READ_BY_THE_COLLATOR | ({"offset_mapping"} if collation.whole_word_mask else set())
        dataset = _without_unused_columns(
            dataset, fields | read | {args.length_column_name, *(collation.columns or {}).values()}
        )
    pass_size = pass_size_for(model, rules, args.device)
    # A generation's cache and a decoder's logits grow with the rows, however short their inputs are.
    grows_by_row = not training and (rules.encoder_decoder or getattr(args, "predict_with_generate", False))
    planner = RowPlanner(
        columns=columns,
        most_rows=batch_size if grows_by_row else None,
        stock_width=stock_width if training and trainer.neftune_noise_alpha else None,
        collation=collation,
        rules=rules,
        kind=kind,
        pass_size=replace(pass_size, tokens=pass_size.tokens * max(1, args.n_gpu)) if training else pass_size,
        batch_size=batch_size,
        max_batch_tokens=trainer.max_batch_tokens,
        fields=fields,
        seed=args.seed if collation.seed is None else collation.seed,
        never_pads=never_pads,
        traceable=not training,
    )
    return Setup(dataset, planner, rules, usual_reduction(model, rules))


def _layout(trainer: Trainer, collation: Collation, *, training: bool) -> tuple[ModelRules, Kind]:
    model, args, per_token = trainer.model, trainer.args, task_of(trainer.model).labels_each_token
    if training and (trainer.flat_rows is True or (collation.padding_free and trainer.flat_rows == "auto")):
        rules = rules_for(model, (trials.flat_on_padkit, trials.flat, trials.first_label_unused))
        if reason := _why_not_flat(trainer, rules):
            raise PadkitError(f'{rules.name} cannot be trained padding-free: {reason}. Use padding_free="auto".')
        return rules, "flat"
    # Compiled or fixed shapes must not vary freely.
    shapes_are_free = not (_is_compiled(trainer) or collation.padding == "max_length" or args.n_gpu > 1)
    # A loss of the user's own may expect a row per example, also for what it only logs.
    flat = training and trainer.flat_rows is not False and per_token and shapes_are_free and not has_users_loss(trainer)
    asked_of_trl = getattr(trls_text_collator(trainer), "padding_free", False)
    flat = flat and (
        asked_of_trl or flat_is_fast(model, training=True, autocast=args.bf16 or args.fp16, device=args.device)
    )
    # One sitting is cheaper than two.
    sparse = training and task_of(model).scores == "vocabulary" and not need_of_full_logits(trainer, training=True)
    return choose_layout(model, flat=flat, also=[trials.first_label_unused, *[sparse_head] * sparse])


def _is_compiled(trainer: Trainer) -> bool:
    return bool(trainer.args.torch_compile or is_compiled(trainer.model))


def _why_not_flat(trainer: Trainer, rules: ModelRules) -> str | None:
    if trainer.args.n_gpu > 1:
        return "DataParallel splits a batch by rows (accelerate launch starts one process per GPU instead)"
    if not (rules.flat.safe or rules.flat_on_padkit.safe):
        return f"{rules.flat.reason} ({rules.flat.cause})"
    if fault := flat_row_fault(trainer.model):
        return f"{fault} (length_dependent)"
    return None if rules.task.labels_each_token else "its loss treats each row as one example"


def _must_not_pad(trainer: Trainer, rules: ModelRules, *, training: bool) -> bool:
    if training:  # the replicas of DataParallel do not see which columns are padding
        return bool(rules.task.labels == "span" and trainer.args.n_gpu > 1)
    if not getattr(trainer.args, "predict_with_generate", False):
        return False
    # Stock generate counts a decoder's padding towards its limits and penalties, and an encoder's towards these two.
    options = generation_options_of(trainer)
    penalty = options.get("encoder_repetition_penalty") not in (None, 1)
    return not rules.encoder_decoder or penalty or bool(options.get("encoder_no_repeat_ngram_size"))


def _fit(
    trainer: Trainer, setup: Setup, rows: list[object], numbers: list[int], *, training: bool, reads_logits: bool
) -> None:
    planner, examples = setup.planner, []
    not_sparse: str | None = "its collator or its metrics need all logits"
    if isinstance(planner, RowPlanner) and (setup.sees_images or not reads_logits):
        examples = planner.prepare(rows, numbers)
        if any(IMAGES in one for one in examples):
            measure_with_images(
                trainer.model, planner.collation, image_trial_for(planner.rules, planner.kind), examples
            )
            agreed(trainer, planner.rules)
    if isinstance(planner, RowPlanner) and not reads_logits:
        not_sparse = why_not_sparse(trainer, planner, examples, training=training)
    setup.sparse = not_sparse is None
    # A loss that has proved to be the mean over its labels adds up.
    if not (setup.sparse and fit_a_flat_row(examples)):
        _fit_to_the_loss(trainer, setup, rows, numbers, training=training)
    if isinstance(planner := setup.planner, RowPlanner) and setup.sparse:
        setup.planner = replace(planner, shares_from=least_share(trainer, planner, examples, training=training))
    elif training and trainer.share_prefixes is True:
        raise refusal_to_share(trainer, not_sparse)


def _fit_to_the_loss(trainer: Trainer, setup: Setup, rows: list[object], numbers: list[int], *, training: bool) -> None:
    """Falls back from a flat row to padding, and from there to whole batches, as the rows or the loss need."""
    planner, known = setup.planner, has_library_loss(trainer)
    if isinstance(planner, ExternalPlanner) and known:
        return
    if trainer.args.world_size > 1 and has_own_loss(trainer):  # its collectives need the same shapes everywhere
        rows, numbers = gather_object([(rows, numbers) if trainer.args.process_index == 0 else None])[0]
    found: Finding | None
    if isinstance(planner, ExternalPlanner):
        found = measure_loss(trainer, setup.rules, collated_batches(planner, rows, setup.rules), training=training)
    else:
        found = _measure_own_passes(trainer, setup, planner, planner.prepare(rows, numbers), training=training)
    planner, rules = setup.planner, setup.rules
    if found is None or (found == "unmeasured" and known):
        return
    if found not in ("unmeasured", "does not add up"):
        setup.reduction = found
    elif rules.task.labels == "span" and not has_users_loss(trainer):
        if isinstance(planner, RowPlanner):
            setup.planner = replace(planner, never_pads=True)
    elif rules.equal.cause == "pad_id_mismatch":
        _warn(f"The loss could not be measured, since {rules.name} takes no batch: {rules.equal.reason}")
    elif has_users_loss(trainer) or not has_router_loss(trainer):
        if isinstance(planner, RowPlanner):
            rules_for(trainer.model, [trials.left])  # the loss may count on the side that the collator pads
        setup.planner, setup.reduction = planner.keeping_batches(), None
        if training:
            _say_why_batches_stay_whole(trainer, setup, found)


def _measure_own_passes(
    trainer: Trainer, setup: Setup, planner: RowPlanner, examples: list[Example], *, training: bool
) -> Finding | None:
    """Leaves `setup` with the layout that was measured. None where there is nothing to measure."""
    model = trainer.model
    if not fit_a_flat_row(examples):
        rules_for(model, trials.PADDING)  # for the steps that must pad
    has_loss = training or trainer.can_return_loss or examples[0].keys() & {"labels", *trainer.label_names}
    is_speech = planner.rules.input_name != "input_ids"
    stays_as_it_is = has_library_loss(trainer) or (
        planner.rules.task.scores == "letters" and not has_users_loss(trainer)
    )
    if not has_loss or (is_speech and stays_as_it_is) or (planner.never_pads and not has_users_loss(trainer)):
        return None
    if planner.kind == "flat":
        if fit_a_flat_row(examples):
            found = measure_loss(trainer, planner.rules, made_batches(planner, examples), training=training)
            if found != "does not add up" and (found != "unmeasured" or has_library_loss(trainer)):
                return found
        setup.rules, kind = choose_layout(model, flat=False, also=[trials.first_label_unused])
        collation = replace(planner.collation, rules=setup.rules, padding_free=False)
        setup.planner = planner = replace(planner, kind=kind, rules=setup.rules, collation=collation)
    return measure_loss(trainer, planner.rules, made_batches(planner, examples), training=training)


def _say_why_batches_stay_whole(trainer: Trainer, setup: Setup, found: Finding) -> None:
    rules = setup.rules
    cause = "could not be measured on a few short rows"
    if found == "does not add up":
        cause = "on a batch is no weighted mean of its losses on the batch's parts"
    message = (
        f"The loss of {rules.name} {cause}, so a step cannot be regrouped. Each stock batch runs whole and padded, "
        "which is slower, and the step is the mean over those batches."
    )
    if isinstance(setup.planner, RowPlanner) and (rules.length_faults or not (rules.right.safe or rules.left.safe)):
        message += " As under the stock Trainer, a row's batch mates can then change this model's results."
    trainer.warn_once(message)


def _without_unused_columns(dataset: Rows, needed: frozenset[str]) -> Rows:
    """Spares decoding them. Raw rows and rows under a transform may need any column."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return dataset
    if not set(INPUT_NAMES) & set(dataset.column_names):
        return dataset
    return dataset.remove_columns([name for name in dataset.column_names if name not in needed])


def _warn_of_inexact_losses(trainer: Trainer) -> None:
    if has_router_loss(trainer):
        _warn("The router's auxiliary loss is computed for each pass and weighted like the pass's labels")
    if has_batch_norm(trainer.model):
        _warn("Batch normalisation takes its statistics from each pass")


def _warn(situation: str) -> None:
    message = f"{situation}. A step's gradient may differ from that of one batch of its examples."
    warnings.warn(message, PadkitWarning, stacklevel=2)
