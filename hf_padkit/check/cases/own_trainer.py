"""A user's Trainer: its first batches, what their examples see, what its loss learns, and how its steps add up."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice, zip_longest
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, Trainer

from hf_padkit.batches.packing import PACKING_COLUMNS, documents_of
from hf_padkit.batches.unbatching import unbatch
from hf_padkit.check.batches import LABEL_FIELDS, Array, Fields, PlacedBatch, Setting, Span, find_rows
from hf_padkit.check.cases.collator import label_remedies, mislabelled
from hf_padkit.check.comparison import Baseline, Comparison, Gap
from hf_padkit.check.diagnosis import Finding, case_of, diagnose, skipped, tried
from hf_padkit.check.report import TRAINER_CASES, Case
from hf_padkit.check.subjects import CheckedExample, Collate, ModelSubject, by_hand
from hf_padkit.check.trainers import ExpectedGradient, Gradient, Step, UnreadableError, borrowed, gradient_of
from hf_padkit.collator.unified import UnifiedCollator
from hf_padkit.compat.trainer_internals import PRIVATE_HOOKS, prepared_inputs, set_train_batch_size
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError, describe, ran_out_of_memory
from hf_padkit.layout.record import Batch, as_tensors
from hf_padkit.models.conditions import can_run_alone
from hf_padkit.models.introspection import backbone_of, core_of, is_encoder_decoder, main_output, takes, unwrap
from hf_padkit.models.patching import patch
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.rows.tokenizing import text_part
from hf_padkit.training.overrides import overrides_of
from hf_padkit.training.trainer import first_step_of
from hf_padkit.unpadding.installing import unpad

_MOST_BATCHES = 4
# These choose what the head returns, and do not reach the layers.
_FOR_THE_HEAD = ("num_items_in_batch", "logits_to_keep", "fused_lm_head", "skip_logits", "return_token_accuracy")
_ABOUT_THE_LOSS = ("labels_on_padding", "eos_label_masked", "examples_leak")
_RANDOM_COLLATOR = "Its collator draws random numbers, so no two batches hold the same examples."
_MISWEIGHTED = Finding(
    "wrong_loss_scale",
    "A step that is accumulated over two batches has another gradient than one batch of the same rows. That happens "
    "where each batch takes its own mean, where a sum is divided twice, and where rows affect each other's loss.",
    "Sum the loss over the labels and divide it by num_items_in_batch, as a compute_loss_func may. A Trainer with "
    "UnifiedCollator weights a mean over labels or examples by itself.",
)
_NOT_DIVIDED = Finding(
    "wrong_loss_scale",
    "A step that is accumulated over two batches has about twice the gradient of one batch of the same rows. The "
    "Trainer leaves it to the loss to divide by num_items_in_batch, and the loss ignores that.",
    "Use UnifiedCollator, or divide the summed loss by num_items_in_batch. Where every row has one label, it is "
    "enough to set trainer.model_accepts_loss_kwargs = False.",
)


class Loaded(NamedTuple):
    batch: Batch
    rows: list[Any] | None
    """What the collator was given, which is not known for every kind of loader."""
    collate: Callable[[list[Any]], Any] | None
    is_generated: bool = False
    """Whether the trainer has made the batch from prompts and their completions, ready for its loss."""


class SeenBatch(NamedTuple):
    placed: PlacedBatch
    """What the model was passed."""
    labels: torch.Tensor | None
    learnt: torch.Tensor | None
    """True at each position of the backbone's output that has a gradient."""


@dataclass(frozen=True, kw_only=True)
class TrainerSubject(ModelSubject):
    """The Trainer's model, with the examples of its first batches."""

    trainer: Trainer
    max_examples: int
    loaded: Sequence[Loaded] = ()
    seen: Sequence[SeenBatch] = ()
    passes: Sequence[Pass] = ()
    """The first step of a PadkitTrainer that does not run the collator's batches as they are."""

    kind = "trainer"

    def usual_cases(self) -> Sequence[str]:
        return TRAINER_CASES

    def why_not(self, case: str) -> None:
        return None


TrainerComparison = Comparison[TrainerSubject]


def trainer_comparison(trainer: Trainer, max_examples: int) -> TrainerComparison:
    model, args = unwrap(trainer.model), trainer.args
    if args.world_size > 1 or trainer.is_deepspeed_enabled or not can_run_alone(model):
        raise UnreadableError("It runs on several processes or under DeepSpeed. Check it on one, without a launcher.")
    if not isinstance(core_of(model), PreTrainedModel):
        raise UnreadableError("Its model is not of Transformers. Check the model with collator= and forward=.")
    rules = rules_for(model)
    forward = _last_states if rules.task.scores == "vocabulary" else None
    parts = model, list[CheckedExample](), rules, trainer.processing_class, rules.task, None, forward
    subject = TrainerSubject(*parts, trainer=trainer, max_examples=max_examples)
    with borrowed(trainer):
        subject = _with_planned_passes(subject) or _with_loaded_batches(subject)
    try:
        return Comparison(subject)
    except PadkitError as error:
        raise UnreadableError(f"Its examples fail alone with {describe(error.__cause__ or error)}.") from error


def _last_states(model: PreTrainedModel, batch: Any) -> torch.Tensor:
    """The logits of a whole training batch may not fit in memory, and the head treats each token alone."""
    spare = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}
    outputs = model(**batch | spare | {"output_hidden_states": True, "return_dict": True})
    states: torch.Tensor = (outputs.get("decoder_hidden_states") or outputs.get("hidden_states") or [outputs[0]])[-1]
    return states


def _with_planned_passes(subject: TrainerSubject) -> TrainerSubject | None:
    try:
        step = first_step_of(subject.trainer)
    except Exception as error:
        raise UnreadableError(f"Its training loader fails with {describe(error)}.") from error
    if step is None or not step.passes or not all(planned.examples for planned in step.passes):
        return None
    examples: list[CheckedExample] = []
    for row in (row for planned in step.passes for row in planned.examples):
        if IMAGES in row or row.schema.choices or "input_ids" not in row:
            raise UnreadableError("Its rows hold images, sound or choices. Check the model with inputs=.")
        inputs = {name: cell for name, cell in row.items() if name not in LABEL_FIELDS}
        labels = {"labels": row["labels"]} if "labels" in row else {}
        targets = torch.tensor(row["labels"])[None] if labels else None
        inputs |= {name: ids[0].numpy() for name, ids in inputs_of_a_decoder(subject.model, inputs, targets).items()}
        examples.append(CheckedExample(len(examples), len(row["input_ids"]), inputs, labels, bool(labels)))
    subject = replace(subject, examples=examples, rules=step.rules, passes=step.passes)
    batch = by_hand(subject, subject.members, "right", labelled=True)
    return replace(subject, seen=[SeenBatch(batch.without_labels(), batch.inputs.get("labels"), None)])


def _with_loaded_batches(subject: TrainerSubject) -> TrainerSubject:
    trainer, examples, seen = subject.trainer, list[CheckedExample](), []
    loaded = _first_batches(
        trainer, min(max(2, -(-subject.max_examples // trainer.args.train_batch_size)), _MOST_BATCHES)
    )
    for batch, rows, _, is_generated in loaded:
        call, learnt = _through_the_loss(trainer, batch if is_generated else prepared_inputs(trainer, deepcopy(batch)))
        labels = batch.get("labels", call.get("labels"))
        labels = labels.cpu() if isinstance(labels, torch.Tensor) else None
        placed, found = _examples_in(trainer, call, labels, rows or (), first=len(examples))
        examples += found
        seen.append(SeenBatch(placed, labels, learnt if learnt is not None and learnt.shape == placed.shape else None))
    return replace(subject, examples=examples, loaded=loaded, seen=seen)


def _first_batches(trainer: Trainer, count: int) -> list[Loaded]:
    calls: list[list[Any]] = []
    try:
        loader = trainer.get_train_dataloader()
        inner = getattr(loader, "base_dataloader", loader)
        collate = getattr(inner, "collate_fn", None)

        def recording(rows: Any) -> Any:
            calls.append(deepcopy(rows) if isinstance(rows, list) else [])
            return collate(rows)  # type: ignore[misc]

        with patch(inner, collate_fn=recording):
            batches = list(islice(loader, count))
    except Exception as error:
        raise UnreadableError(f"Its training loader fails with {describe(error)}.") from error
    if not batches:
        raise UnreadableError("Its training loader gives no batch.")
    if isinstance(batches[0], list) and overrides_of(trainer, PRIVATE_HOOKS.inputs):
        return [Loaded(_with_fixed_completions(trainer, batches[0]), None, None, is_generated=True)]
    if not all(isinstance(batch, Mapping) for batch in batches):
        raise UnreadableError(f"Its batches are of the type {type(batches[0]).__name__}, and not dicts of tensors.")
    return [Loaded(dict(batch), rows or None, collate) for batch, rows in zip_longest(batches, calls[: len(batches)])]


def _with_fixed_completions(trainer: Trainer, prompts: list[Any]) -> Batch:
    """Return the first batch of a trainer that generates its own, as GRPO does. No model or reward function runs."""
    model, tokenizer = unwrap(trainer.model), text_part(trainer.processing_class)
    words = tokenizer("The tide came in an hour late", add_special_tokens=False)["input_ids"][:4]

    def completions(input_ids: torch.Tensor, **_: object) -> torch.Tensor:
        texts = [[*np.roll(words, row)[: 1 + row % 4], tokenizer.eos_token_id] for row in range(len(input_ids))]
        return torch.cat([input_ids, pad_sequence(list(map(input_ids.new_tensor, texts)), batch_first=True)], 1)

    def rewards(completions: Sequence[object], **_: object) -> list[float]:
        return [float(row % 3) for row in range(len(completions))]

    settings = dict.fromkeys(("use_vllm", "use_transformers_continuous_batching", "rollout_func", "tools"))
    settings["generation_config"] = getattr(trainer, "generation_config", None)
    try:
        with (
            patch(trainer, **settings, reward_funcs=[rewards] * len(getattr(trainer, "reward_funcs", ()))),
            patch(model, generate=completions, training=True),
        ):
            return dict(prepared_inputs(trainer, deepcopy(prompts)))
    except Exception as error:
        raise UnreadableError(f"It fails with {describe(error)} to make a batch from fixed completions.") from error


def _examples_in(
    trainer: Trainer, call: Batch, labels: torch.Tensor | None, rows: Sequence[Any], first: int
) -> tuple[PlacedBatch, list[CheckedExample]]:
    """Find the examples in a call of the model, and number them from `first`."""
    inputs = {name: value for name, value in call.items() if name not in (*LABEL_FIELDS, *_FOR_THE_HEAD)}
    if not isinstance(ids := inputs.get("input_ids"), torch.Tensor) or ids.ndim != 2:
        raise UnreadableError("Its loss does not pass the model rows of token ids.")
    inputs |= inputs_of_a_decoder(trainer.model, inputs, labels)
    # The dataset's own tokens are looked for first, since the mask itself may be at fault.
    documents = list(_documents_in(trainer, rows))
    tokens = dict(enumerate(document["input_ids"] for document in documents))
    found = find_rows(tokens, inputs | {"labels": labels}) if len(tokens) >= len(ids) else None
    spans, examples = [], []
    for at, span in enumerate(found or _marked(inputs)):
        given = _labels_of(documents[at]) if found else {}
        spans.append(span._replace(member=first + at))
        examples.append(CheckedExample(first + at, span.length, _cells_of(inputs, span, labels), given, bool(given)))
    return PlacedBatch(inputs, spans, (len(ids), ids.shape[1])), examples


def inputs_of_a_decoder(model: nn.Module, inputs: Batch, labels: torch.Tensor | None) -> Batch:
    """The check runs the model without its labels, from which an encoder-decoder would make these."""
    if not is_encoder_decoder(model) or inputs.get("decoder_input_ids") is not None:
        return {}
    if labels is None or not hasattr(core_of(model), "prepare_decoder_input_ids_from_labels"):
        raise UnreadableError("Its batches hold nothing for the model's decoder.")
    return {"decoder_input_ids": core_of(model).prepare_decoder_input_ids_from_labels(labels=labels)}


def _through_the_loss(trainer: Trainer, batch: Batch) -> tuple[Batch, torch.Tensor | None]:
    """Return the model's first call, and the positions that the loss learns from. The layers keep no graph."""
    model, calls, states = unwrap(trainer.model), list[Batch](), list[torch.Tensor]()
    backbone = backbone_of(core_of(model))
    forward, run_layers = model.forward, backbone.forward

    def record(*arguments: object, **options: object) -> None:
        given = dict(zip(("input_ids", "attention_mask"), arguments, strict=False)) | options
        given = {name: value for name, value in given.items() if value is not None}
        calls.append({name: value.cpu() if torch.is_tensor(value) else value for name, value in given.items()})

    def recording(*arguments: object, **options: object) -> object:
        record(*arguments, **options)
        return forward(*arguments, **options)

    def cut_off(*arguments: object, **options: object) -> object:
        record(*arguments, **options)  # a loss may call the backbone alone
        with torch.no_grad():
            outputs = run_layers(*arguments, **options)
        if torch.is_grad_enabled() and not states:
            states.append(main_output(outputs).requires_grad_())
        return outputs

    vars(recording)["__wrapped__"] = forward  # Trainers read its signature
    try:
        with patch(backbone, forward=cut_off), patch(model, forward=recording), torch.enable_grad():
            loss = trainer.compute_loss(model, deepcopy(batch))
    except Exception as error:
        advice = ""
        if ran_out_of_memory(error):
            advice = " Check a Trainer with a smaller batch."
        elif calls and "seq_idx" in calls[0]:
            advice = " hf_padkit.unpad(trainer) keeps packed documents apart without special kernels."
        raise UnreadableError(f"Its loss fails on a batch with {describe(error)}.{advice}") from error
    if not calls:
        raise UnreadableError("Its loss does not call the model's forward.")
    with suppress(Exception):
        return calls[0], (torch.autograd.grad(loss, states)[0] != 0).any(-1).cpu()
    return calls[0], None


def _documents_in(trainer: Trainer, rows: Sequence[Any]) -> Iterator[Batch]:
    """Yield each document of the rows without its own padding, or nothing unless all hold token ids."""
    if not all(isinstance(row, Mapping) and np.ndim(row.get("input_ids", 0)) == 1 for row in rows):
        return
    end = getattr(getattr(trainer.processing_class, "tokenizer", trainer.processing_class), "eos_token_id", None)
    for documents in documents_of(rows, range(len(rows)), 0) or [[row] for row in rows]:
        for document in documents:
            ids = np.asarray(document["input_ids"])
            real = np.asarray(document.get("attention_mask", np.ones_like(ids))) != 0
            # TRL's wrapped packing marks its documents by nothing but their end tokens.
            if getattr(trainer.args, "packing", False) and getattr(trainer.args, "packing_strategy", "") == "wrapped":
                yield from ({"input_ids": part} for part in np.split(ids, np.flatnonzero(ids[:-1] == end) + 1))
            else:
                yield dict(document) | {"input_ids": ids[real if real.any() else ~real], "real": real}


def _labels_of(document: Batch) -> dict[str, Array]:
    labels = np.asarray(document.get("labels", document.get("label")))
    if labels.dtype.kind not in "iuf":
        return {}
    return {"labels": labels[document["real"]] if labels.shape == document["real"].shape else labels}


def _marked(inputs: Batch) -> list[Span]:
    """Find the examples by the mask and the marks of packing."""
    if (found := unbatch(inputs)) is None or found.has_gaps or not found.real.any(1).all():
        raise UnreadableError("Its attention_mask marks no run of tokens in each row, and its rows hold no token ids.")
    return [Span(0, *divmod(int(slots[0]), found.shape[1]), len(slots)) for slots in found.slots]


def _cells_of(inputs: Batch, span: Span, labels: torch.Tensor | None) -> dict[str, Array]:
    """Return the example's own inputs without positions, so that alone the model numbers them itself."""
    shape, cells = inputs["input_ids"].shape, {"attention_mask": np.ones(span.length, dtype=np.int64)}
    of_the_layout = (*PACKING_COLUMNS, "attention_mask", "decoder_attention_mask")
    for name, value in inputs.items():
        if not torch.is_tensor(value) or not value.ndim or name in of_the_layout:
            continue
        if name == "decoder_input_ids":
            length = None if labels is None else len(np.trim_zeros(labels[span.row].numpy() != IGNORED, "b")) or 1
            cells[name] = value[span.row, :length].numpy()
        elif value.shape == shape:
            cells[name] = (value.float() if value.is_floating_point() else value)[span.row, span.columns].numpy()
        else:
            raise UnreadableError(f"Its batches hold `{name}`, which the check cannot divide among the examples.")
    return cells


def check_examples(comparison: TrainerComparison, name: str) -> Case:
    if comparison.subject.passes:
        gap = comparison.measure(partial(_run_passes, comparison.subject))
        reason = "An example gets another result in PadkitTrainer's pass."
        finding = Finding("unknown", reason, "Pass padding_free=False and share_prefixes=False.")
        return case_of(comparison, name, gap, None if gap.ok else finding)
    gap, batch = comparison.once(_worst_batch)
    if gap.ok:
        return case_of(comparison, name, gap, None, batch)
    finding = diagnose(comparison, batch, gap)
    # Offered only where a rerun shows that it helps.
    with suppress(PadkitError), unpad(comparison.subject.model):
        if (rerun := comparison.finest.measure(replace(batch))).ok:
            other = "Or call hf_padkit.unpad(trainer) before training, which gives each example what it gets alone."
            fix = f"Either {finding.fix[0].lower()}{finding.fix[1:]} {other}"
            finding = replace(finding, fix=fix, diff_after_fix=rerun.value)
    return case_of(comparison, name, gap, finding, batch)


def _worst_batch(comparison: TrainerComparison) -> tuple[Gap, PlacedBatch]:
    measured = [(tried(comparison, seen.placed), seen.placed) for seen in comparison.subject.seen]
    return max(measured, key=lambda pair: pair[0].severity)


def _run_passes(subject: TrainerSubject, baseline: Baseline) -> Gap:
    pieces: list[torch.Tensor] = []
    for planned in subject.passes:
        inputs = {name: value for name, value in as_tensors(planned.inputs).items() if name not in LABEL_FIELDS}
        inputs |= inputs_of_a_decoder(subject.model, inputs, as_tensors(planned.inputs).get("labels"))
        with baseline.precision(), planned.strategy.active(subject.model, subject.rules, planned):
            output, layout = subject.run(inputs), planned.targets or planned.layout
        pieces += layout.split(output) if layout and subject.rules.output != "example" else list(output)
    return baseline.compare(range(len(pieces)), pieces)


def check_labels(comparison: TrainerComparison, name: str) -> Case:
    subject, task, looked = comparison.subject, comparison.subject.task, False
    for seen in subject.seen:
        labels = _learnt_tokens(seen) if task.is_causal and seen.learnt is not None else seen.labels
        given = all(subject.examples[member].own_labels for member in seen.placed.members) and not task.is_causal
        if labels is None or not (task.labels_each_token or (given and task.feeds_a_decoder)):
            continue
        batch, looked = seen.placed.changed(labels=labels), True
        for finding, mended in label_remedies(subject, batch, given):
            if finding.cause in _ABOUT_THE_LOSS and (wrong := mended != labels).any():
                in_the_batch = seen.labels if seen.labels is not None and seen.labels.shape == labels.shape else labels
                is_right = torch.equal(in_the_batch[wrong] == IGNORED, mended[wrong] == IGNORED)
                if in_the_batch is seen.labels and is_right:
                    fix = "The batch's labels are right, so have the loss use them, with ignore_index=-100."
                    finding = replace(finding, fix=fix)
                return mislabelled(comparison, batch, finding, mended, name)
    return Case(name, "pass") if looked else skipped(name, "The batches have no labels for their tokens.")


def _learnt_tokens(seen: SeenBatch) -> torch.Tensor:
    """Return the labels under which the model's own loss would learn from the same positions as the Trainer's does."""
    assert seen.learnt is not None
    ids, labels, learnt = seen.placed.inputs["input_ids"], seen.labels, seen.learnt.clone()
    if labels is not None and labels.shape == ids.shape and ((labels != ids) & (labels != IGNORED)).any():
        # The labels are shifted already, so an example's last token may have one of its own.
        for span in seen.placed.spans:
            learnt[span.row, span.start + span.length - 1] = False
    predicted = torch.nn.functional.pad(learnt[:, :-1], (1, 0))
    return ids.masked_fill(~predicted, IGNORED)  # type: ignore[no-any-return]


def check_accumulation(comparison: TrainerComparison, name: str) -> Case:
    """Compare a step that is accumulated over two batches with one batch of the same rows."""
    if comparison.subject.trainer.args.gradient_accumulation_steps == 1:
        return skipped(name, "The Trainer does not accumulate gradients.")
    try:
        whole, accumulated = _own_steps(comparison.subject) if comparison.subject.passes else _stock_steps(comparison)
        if not (expected := ExpectedGradient(comparison, whole)).is_usable:
            return skipped(name, "The gradient of one batch is zero or not finite.")
        gradient = cache(accumulated)
        gap = expected.gap(gradient)
        halved = expected.gap(lambda precision: {name: part / 2 for name, part in gradient(precision).items()})
    except Exception as error:
        return skipped(
            name, str(error) if isinstance(error, UnreadableError) else f"A step fails with {describe(error)}."
        )
    finding = _NOT_DIVIDED if halved.value < gap.value / 2 else _MISWEIGHTED
    return replace(case_of(comparison, name, gap, None if gap.ok else finding), first_module=None)


def _stock_steps(comparison: TrainerComparison) -> tuple[Step, Step]:
    """The halves have as many rows each, and counts of labels that are as unequal as these rows allow."""
    trainer, loaded = comparison.subject.trainer, comparison.subject.loaded
    batch, rows, collate, is_generated = loaded[0]
    if is_generated:
        raise UnreadableError("It generates a whole step's batches at once, and scales their losses itself.")
    if rows and collate and len(rows) < 2:
        rows = sorted((row for other in loaded for row in other.rows or ()), key=_label_count)
        rows = [rows[0], rows[-1]][: len(rows)]
        batch = dict(collate(deepcopy(rows)))
    tensors = [value for value in batch.values() if torch.is_tensor(value)]
    count = len(rows or tensors[0])
    if count > 1 and len(tensors) == len(batch) and all(tensor.shape[:1] == (count,) for tensor in tensors):
        order = sorted(range(count), key=lambda at: _label_count({name: value[at] for name, value in batch.items()}))
        whole, *halves = ({name: value[part] for name, value in batch.items()} for part in _parts(order))
    elif count < 2 or not (rows and collate):
        raise UnreadableError("Its batches cannot be divided or joined.")
    elif not comparison.once(_worst_batch)[0].ok:
        raise UnreadableError("While examples see each other, any regrouping of them changes the gradient.")
    elif _collates_at_random(collate, rows):
        raise UnreadableError(_RANDOM_COLLATOR)
    else:
        whole, *halves = (dict(collate(deepcopy(part))) for part in _parts(sorted(rows, key=_label_count)))

    def step(batches: list[Batch], precision: Setting) -> Gradient:
        with borrowed(trainer, gradient_accumulation_steps=len(batches)):
            trainer.current_gradient_accumulation_steps = len(batches)
            samples, items = trainer.get_batch_samples(iter(deepcopy(batches)), len(batches), trainer.args.device)
            model = trainer.model
            return gradient_of(
                model, lambda: [trainer.training_step(model, batch, items) for batch in samples], precision
            )

    return partial(step, [whole]), partial(step, halves)


def _own_steps(subject: TrainerSubject) -> tuple[Step, Step]:
    """Return the steps of a PadkitTrainer that plans its own passes."""
    trainer = subject.trainer
    with borrowed(trainer):
        rows = list(islice(trainer.train_dataset, subject.max_examples))
        if len(rows) < 2:
            raise UnreadableError("It has only one row.")
        # PadkitTrainer seeds the masks of its own collator by the row.
        if not isinstance(trainer.data_collator, UnifiedCollator) and _collates_at_random(trainer.data_collator, rows):
            raise UnreadableError(_RANDOM_COLLATOR)
    rows = _parts(sorted(rows, key=_label_count))[0]

    def step(parts: int, precision: Setting) -> Gradient:
        with borrowed(trainer, gradient_accumulation_steps=parts):
            trainer.train_dataset, trainer.batch_sampler = rows, None
            trainer.current_gradient_accumulation_steps = parts
            set_train_batch_size(trainer, len(rows) // parts)
            first_step = first_step_of(trainer)
            assert first_step is not None
            return gradient_of(trainer.model, first_step.run, precision)

    return partial(step, 1), partial(step, 2)


def _parts(rows: list[Any]) -> list[list[Any]]:
    half = len(rows) // 2
    return [rows[:half] + rows[-half:], rows[:half], rows[-half:]]


def _label_count(row: Any) -> int:
    if not hasattr(row, "get"):
        return len(row)
    labels = row.get("labels")
    if labels is not None and np.ndim(labels := labels.cpu() if torch.is_tensor(labels) else labels):
        return int((np.asarray(labels) != IGNORED).sum())
    return len(row["input_ids"]) if "input_ids" in row else len(str(row))


def _collates_at_random(collate: Collate, rows: list[Any]) -> bool:
    try:
        first, second = (cast(Fields, collate(deepcopy(rows))) for _ in range(2))
    except Exception:  # the loader would have removed some columns first
        return False
    return any(torch.is_tensor(value) and not torch.equal(value, second[name]) for name, value in first.items())
