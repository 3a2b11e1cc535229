"""The trial of the loss that will really run: is that of a padded batch the weighted mean of those of its parts?"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import count, cycle, islice, pairwise
from typing import Literal, get_args

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from torch import nn
from transformers import Trainer

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.trainer_internals import PRIVATE_HOOKS
from hf_padkit.engine.probe.failures import CannotRunError, PassingError
from hf_padkit.engine.probe.session import Probe, run_probe
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, padding_on
from hf_padkit.engine.strategies.strategy import Needs, Obstacle, Pass, Strategy
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import core_of, device_of, head_of, main_output
from hf_padkit.models.isolation import private_rng
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import Interceptor, TorchFunction, patch
from hf_padkit.models.state_holders import undoing_changes
from hf_padkit.rows.field_table import Example, FieldTable
from hf_padkit.rows.fields import IGNORED, INPUT_NAMES, LOSS_WEIGHTS
from hf_padkit.rows.media.images import TOKEN_TYPES, is_image_field
from hf_padkit.rows.ragged import Array, Ragged
from hf_padkit.sampling.draws import seeded_generators
from hf_padkit.tasks import Reduction
from hf_padkit.training.columns import LAYOUT_FIELDS
from hf_padkit.training.model_calls import ModelCalls
from hf_padkit.training.overrides import has_library_loss, has_own_loss, has_users_loss, overrides_of
from hf_padkit.training.step_planners import ExternalPlanner, RowPlanner
from hf_padkit.training.weighted_labels import items_per_row, row_count, usual_reduction
from hf_padkit.training.weighting import loss_of_one_pass, sparse_loss_of, takes_the_sparse_loss

Finding = Reduction | Literal["does not add up", "unmeasured"]
Batches = Callable[[int | None], list[Pass]]
"""Given the number of classes, a padded batch and then its parts."""

_LENGTHS = (6, 9, 4, 11, 5, 8, 7)
# Audio samples or frames for one token, enough for the convolutions of a speech model.
_SPEECH_SCALES = {"input_values": 640, "input_features": 16}
_MOST_CLASSES = 512
_LATE_STEP = 1_000_000
# No loss keeps its counters in these, and some are large.
_NOT_A_RECORD = {"model", "model_wrapped", "optimizer", "lr_scheduler", "accelerator", "args", "callback_handler"}
_NOT_A_RECORD |= {"train_dataset", "eval_dataset", "processing_class", "data_collator", "batch_sampler"}


def measure_loss(trainer: Trainer, rules: ModelRules, batches: Batches, *, training: bool) -> Finding:
    """What the loss is a mean over. All processes run equally many passes, and come to one finding."""
    # A term of the user's may be phased in or out, so such a loss is tried as at both ends of a run.
    found = _on_every_process(trainer, _Trial(trainer, rules, batches, training, late=False))
    if has_users_loss(trainer) and found in get_args(Reduction):
        late = _on_every_process(trainer, _Trial(trainer, rules, batches, training, late=True))
        return found if late == found else "does not add up"
    return found


def sparse_loss_agrees(trainer: Trainer, rules: ModelRules, batches: Batches, *, training: bool) -> bool:
    """Whether the loss through the sparse head is the one that the Trainer would compute. No process waits."""
    trial = _Trial(trainer, rules, batches, training, late=False)
    with suppress(Exception):  # this is measured anew for each run, so a passing error costs only that run
        return run_probe(trainer.model, rules, trial.sparse_loss_agrees)
    return False


def keeps_the_loss(trainer: Trainer, planner: RowPlanner, examples: Sequence[Example]) -> bool:
    """Return whether one pass by the planner's strategy has the loss of the padded batch, on every process."""
    batches, agrees = made_batches(planner, examples), False

    def padded_and_not(classes: int | None) -> list[Pass]:
        padded = batches(classes)[0]
        return [padded, planner.lay_out(padded.examples, [0], planner.choice.strategy)]

    with suppress(CannotRunError, PassingError):
        trial = _Trial(trainer, planner.rules, padded_and_not, True, late=False)
        agrees = run_probe(trainer.model, planner.rules, trial.both_agree)
    return all(gather_object([agrees])) if trainer.args.world_size > 1 else agrees


def loss_heeds_the_count(trainer: Trainer, rules: ModelRules, batches: Batches) -> bool:
    """Return whether a batch's loss depends on the size of its step, or may do so. All processes come to one answer."""
    heeds = True
    with suppress(CannotRunError, PassingError):
        heeds = run_probe(trainer.model, rules, _Trial(trainer, rules, batches, True, late=False).heeds_the_count)
    return any(gather_object([heeds])) if trainer.args.world_size > 1 else heeds


def _on_every_process(trainer: Trainer, trial: "_Trial") -> Finding:
    try:
        found = run_probe(trainer.model, trial.rules, trial)
    except (CannotRunError, PassingError):
        found = "unmeasured"
    return found if trainer.args.world_size == 1 or len(set(gather_object([found]))) == 1 else "does not add up"


@dataclass(frozen=True)
class _Trial:
    trainer: Trainer
    rules: ModelRules
    batches: Batches
    training: bool
    late: bool

    def __call__(self, probe: Probe) -> Finding:
        trainer, known = self.trainer, has_library_loss(self.trainer)
        if probe.rounding > 1e-6 and not known:
            return "unmeasured"  # half precision would hide class weights
        try:
            whole, *parts = self.batches(None if known else self._classes(probe))
        except Exception as error:
            raise CannotRunError("no batch could be made") from error
        if not known and _is_too_large(whole, self.rules):
            return "unmeasured"
        usual = usual_reduction(trainer.model, self.rules)
        parts = [one for one in parts if items_per_row(one.inputs, usual).any()]
        if len(parts) < 2:
            return "unmeasured"
        if self.late:  # each process then holds another part, which shows a loss that reads the others'
            first = trainer.args.process_index % len(parts)
            parts = parts[first:] + parts[:first]
        expected = probe.inputs.reference(lambda: self._losses(probe, [whole]), probe.rounding, least_size=known)
        if expected.perturbed and trainer.args.world_size > 1 and has_own_loss(trainer):
            perturbed = expected.perturbed()  # now, since it may hold a collective and not every process would need it
            expected.perturbed = lambda: perturbed
        losses = torch.stack(list(probe.inputs.reference(lambda: self._losses(probe, parts), probe.rounding).results))
        if not losses.any():
            return "unmeasured"
        # A flat row is one row, so only a loss that counts labels can mean the same there.
        flat = any(one.strategy.kind == "flat" for one in parts)
        for reduction in (one for one in (usual, *get_args(Reduction)) if not flat or "label" in one):
            items = torch.stack([items_per_row(one.inputs, reduction).sum() for one in parts])
            shares = torch.ones(len(items)) if reduction == "sum" else items / (float(items.sum()) or 1)
            if expected.agrees([losses @ shares]):
                return reduction
        return "does not add up"

    def sparse_loss_agrees(self, probe: Probe) -> bool:
        one = self.batches(None)[0]
        if not takes_the_sparse_loss(one):
            return False
        expected = probe.inputs.reference(lambda: self._losses(probe, [one]), probe.rounding, least_size=True)
        return expected.agrees(self._losses(probe, [one], sparse=True))

    def both_agree(self, probe: Probe) -> bool:
        first, second = self.batches(None)
        expected = probe.inputs.reference(lambda: self._losses(probe, [first]), probe.rounding)
        losses = probe.inputs.reference(lambda: self._losses(probe, [second]), probe.rounding).results
        if self.trainer.args.world_size > 1:  # a further pass on some processes alone might hang in a collective
            expected.perturbed = None
        return expected.agrees(losses)

    def heeds_the_count(self, probe: Probe) -> bool:
        whole = self.batches(None)[:1]
        once = probe.inputs.reference(lambda: self._losses(probe, whole), probe.rounding).results
        twice = probe.inputs.reference(lambda: self._losses(probe, whole, repeats=2), probe.rounding).results
        return not torch.allclose(once[0], twice[0], atol=0)

    def _classes(self, probe: Probe) -> int | None:
        """How many the head tells apart. Of a head of the user's own, its output tells."""
        classes = head_of(self.trainer.model).label_count
        if not self.rules.task.known:
            with suppress(Exception):
                batch = send_to_device(self.batches(None)[0].inputs, device_of(probe.model))
                scores = main_output(probe.model(**batch))
                classes = scores.shape[-1] if scores.ndim == batch["labels"].ndim + 1 else None
        return (
            classes
            if classes and classes > 1 and (classes <= _MOST_CLASSES or self.rules.output == "example")
            else None
        )

    def _losses(
        self, probe: Probe, passes: list[Pass], *, sparse: bool = False, repeats: int = 1
    ) -> list[torch.Tensor]:
        trainer, model = self.trainer, probe.model

        def loss_of(one: Pass) -> torch.Tensor:
            batch = dict(send_to_device(one.inputs, device_of(model)))
            if overrides_of(trainer, PRIVATE_HOOKS.inputs):
                batch = getattr(trainer, PRIVATE_HOOKS.inputs)(batch)
            calls = ModelCalls(trainer, self.rules, one.inputs, one.token_maps)
            with loss_of_one_pass(calls, model, repeats, sparse_loss_of(calls, one) if sparse else None) as compute:
                return torch.tensor(float(compute(model, batch)))

        with ExitStack() as stack:
            stack.enter_context(private_rng())
            if has_users_loss(trainer):  # which may draw from Python's or NumPy's generator
                stack.enter_context(seeded_generators(0))
            if has_own_loss(trainer):
                stack.enter_context(_forgetting_records(trainer))
            state = copy(trainer.state)
            if self.late:
                state.global_step, state.max_steps, state.epoch = _LATE_STEP, _LATE_STEP, trainer.args.num_train_epochs
            state.max_steps = state.max_steps or _LATE_STEP
            stack.enter_context(patch(trainer, model=model, state=state, log=lambda *_, **__: None))
            if self.training and not has_library_loss(trainer):
                # A loss may ask whether it is training. The layers below stay in eval mode.
                for module in {model, core_of(model) if self.rules.task.known else model}:
                    stack.enter_context(patch(module, training=True))
                stack.enter_context(_WithoutDropout())
            return [loss for _, loss in Runner(model, self.rules).run(passes, loss_of)]


def _is_too_large(one: Pass, rules: ModelRules) -> bool:
    """Images, and the rows of another's collator, cannot be shortened. Many at once might not fit in memory."""
    inputs = one.inputs.get(rules.input_name)
    if not isinstance(inputs, torch.Tensor):
        return False
    most_tokens = 2048 if rules.task.scores == "vocabulary" else 8192
    return inputs.numel() > (5_000_000 if inputs.is_floating_point() else most_tokens)


class _WithoutDropout(Interceptor):
    def call(self, function: TorchFunction, /, *args: object, **kwargs: object) -> object:
        return args[0] if function is nn.functional.dropout else function(*args, **kwargs)


def _forgetting_records(trainer: Trainer) -> AbstractContextManager[None]:
    """Undo what a loss writes to the trainer's attributes, and into the containers and objects that they hold."""
    no_records = [trainer, *(getattr(trainer, name, None) for name in _NOT_A_RECORD)]
    return undoing_changes([vars(trainer), trainer.state.log_history], apart_from=no_records)


def made_batches(planner: RowPlanner, examples: Sequence[Example]) -> Batches:
    """Short rows made from the user's. Their lengths and labels differ, however alike the real ones are."""
    planner = replace(planner, collation=replace(planner.collation, padding="longest", pad_to_multiple_of=None))
    strategy = planner.choice.without(padding=None, compact=Obstacle("the loss is measured")).strategy
    return _short_batches(planner.collation, planner.rules, examples, strategy, planner.lay_out)


def batches_like(batch: Mapping[str, torch.Tensor], model: nn.Module, rules: ModelRules) -> Batches:
    """Return the same, made from the rows of a batch. A flat row counts as one row, and images are left out."""
    collation, size = Collation().bound_to(model, rules), row_count(dict(batch))
    left_out = LAYOUT_FIELDS - {"attention_mask"}
    fields = {name: value for name, value in batch.items() if name not in left_out and not is_image_field(name)}
    collation = replace(collation, head=replace(collation.head, arguments=frozenset(fields), image_tokens=()))
    can_pad = rules.right.safe or rules.left.safe or not rules.measured
    strategy = padding_on(rules.padded_kind()) if can_pad else EQUAL_LENGTHS

    def lay_out(examples: Sequence[Example], numbers: list[int], strategy: Strategy) -> Pass:
        return strategy.lay_out(collation, examples, numbers)

    def batches(classes: int | None) -> list[Pass]:
        rows = [{name: value[at] for name, value in fields.items()} for at in range(min(size, len(_LENGTHS)))]
        return _short_batches(collation, rules, collation.prepare(rows), strategy, lay_out)(classes)

    return batches


def _short_batches(
    collation: Collation,
    rules: ModelRules,
    examples: Sequence[Example],
    strategy: Strategy,
    lay_out: Callable[[Sequence[Example], list[int], Strategy], Pass],
) -> Batches:
    tables = sorted((collation.joined([one]) for one in examples), key=lambda table: -table.lengths.max())
    tables = [_as_text(table) for table in tables] if any(table.images for table in tables) else tables
    labelled = [table for table in tables if _has_a_label(table)] or tables
    scale, side = _SPEECH_SCALES.get(rules.input_name, 1), padding_on(rules.padded_kind())

    def batches(classes: int | None) -> list[Pass]:
        size = _row_count(classes, per_token="labels" not in tables[0].fixed)
        sources = list(islice(cycle(labelled[: len(_LENGTHS)]), size))
        rows = [_shortened(table, length * scale, length) for table, length in zip(sources, cycle(_LENGTHS))]
        lengths = collation.lengths(rows)
        if np.any(strategy.classes(rules, lengths, Needs())):  # the model cannot pad
            rows = [_shortened(table, lengths[:, 0].min(), lengths[:, -1].min()) for table in sources]
        _vary(rows, classes, rules)
        if len(labelled) < len(tables) and "labels" in tables[0].fixed:  # a row without a label may still count
            rows[-1]["labels"] = np.full_like(rows[-1]["labels"], IGNORED)
        parts = [lay_out(rows[span], [0], strategy) for span in _parts(size)]
        return [lay_out(rows, [0], side), *parts]

    return batches


def collated_batches(planner: ExternalPlanner, rows: Sequence[object], rules: ModelRules) -> Batches:
    """The same from a collator of the user's, on the shortest of these rows."""

    def batches(classes: int | None) -> list[Pass]:
        def collated(members: Sequence[object]) -> Pass:
            with private_rng(), seeded_generators(0):
                return planner.passes(members, range(len(members)))[0]

        chosen = list(islice(cycle(sorted(rows, key=lambda row: collated([row]).positions)), len(_LENGTHS)))
        inputs = (whole := collated(chosen)).inputs
        if not all(isinstance(value, torch.Tensor) and value.shape[:1] == (len(chosen),) for value in inputs.values()):
            return [whole, *(collated(chosen[span]) for span in _parts(len(chosen)))]
        # Cut from one batch, since a collator may mask at random.
        size = _row_count(classes, per_token=inputs.get("labels", torch.ones(1)).ndim > 1)
        inputs = {name: value[torch.arange(size) % len(chosen)].cpu() for name, value in inputs.items()}
        arrays = {name: value.numpy() for name, value in inputs.items() if value.dtype != torch.bfloat16}
        made = [{name: value[at, ...] for name, value in arrays.items()} for at in range(size)]
        _vary(made, classes, rules)
        inputs |= {name: torch.as_tensor(np.stack([row[name] for row in made])) for name in arrays}
        spans = [slice(None), *_parts(size)]
        return [Pass([0], 0, inputs={name: value[span] for name, value in inputs.items()}) for span in spans]

    return batches


def _row_count(classes: int | None, *, per_token: bool) -> int:
    """Enough for every class to come up, and some twice."""
    return max(len(_LENGTHS), min(classes or 0, _MOST_CLASSES) // (3 if per_token else 1) + 3)


def _parts(size: int) -> list[slice]:
    """Unequal, so that no weights of classes cancel out."""
    return [slice(*edges) for edges in pairwise([0, 1, 2, 2 + (size - 2) * 2 // 5, size])]


def _has_a_label(table: FieldTable) -> bool:
    return bool((np.asarray(table.examples()[0].get("labels", 0)) != IGNORED).any())


def _vary(rows: Sequence[Batch], classes: int | None, rules: ModelRules) -> None:
    """Assigns the classes in turn, and gives the rows unequal numbers of labels and unequal weights."""
    turns = count()
    for number, row in enumerate(rows):
        for name in row.keys() - {*INPUT_NAMES, "attention_mask", "labels"}:
            if getattr(row[name], "dtype", np.dtype(int)).kind == "f":
                row[name] = row[name] * row[name].dtype.type(1 - number % 5 / 8)
        if LOSS_WEIGHTS in row:  # some are 0, and none is negative, in case the loss divides by their sum
            places = np.arange(np.size(row[LOSS_WEIGHTS])).reshape(np.shape(row[LOSS_WEIGHTS]))
            row[LOSS_WEIGHTS] = np.array((places + number + 1) % 4 * (1 + number / 4), np.float32)
        if "labels" not in row:
            continue
        labels: Array = np.array(row["labels"])
        scored = np.flatnonzero(labels != IGNORED)
        if labels.dtype.kind == "f":
            made = (scored + number) * 0.37 % 1
            labels.flat[scored] = made.round() if np.isin(labels, (0, 1, IGNORED)).all() else made
        elif labels.ndim == 0 or rules.output != "example":
            if rules.task.labels_each_token and (classes or rules.task.predicts_its_input) and "input_ids" in row:
                scored = np.flatnonzero(row.get("attention_mask", np.ones(len(labels))))[rules.shifts_labels :]
                labels[scored] = np.where(labels == IGNORED, row["input_ids"], labels)[scored]
            hidden, scored = np.split(scored, [min(number % 3, max(0, len(scored) - 1))])
            labels.flat[hidden] = IGNORED
            if classes:
                labels.flat[scored] = [next(turns) % classes for _ in scored]
        row["labels"] = labels


def _as_text(table: FieldTable) -> FieldTable:
    """No loss reads the pixels, and their tokens are many."""
    if images := next(filter(None, table.images), None):
        table = table.keeping(~np.isin(table.tokens["input_ids"], images.token_ids))
    tokens = {name: table.tokens[name] for name in table.tokens if name not in TOKEN_TYPES}
    return replace(table, tokens=tokens, images=[])


def _shortened(table: FieldTable, length: int, target_length: int) -> Example:
    """The tokens up to the last label, or the last ones. Whole rows in float32 might not fit in memory."""
    ends = table.lengths
    if "labels" in table.tokens and len(scored := np.nonzero(table.tokens["labels"] != IGNORED)[0]):
        ends = np.maximum(scored[-1:] + 1, np.minimum(length, ends))
    places = [np.arange(size) - end for size, end in zip(table.lengths, ends, strict=True)]
    if table.tokens:
        table = table.keeping(np.concatenate([(-length <= place) & (place < 0) for place in places]))
    targets = {
        name: Ragged(one.values[:target_length], one.lengths.clip(max=target_length))
        for name, one in table.targets.items()
    }
    return replace(table, targets=targets).examples()[0]
