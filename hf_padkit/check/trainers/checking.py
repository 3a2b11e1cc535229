"""The three cases of a Trainer: what its examples see, what its loss learns, and how its steps add up."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from hf_padkit.check.cases.collator_case import label_remedies, mislabelled
from hf_padkit.check.diagnosis.causes import Finding, diagnose
from hf_padkit.check.diagnosis.single_runs import Baseline, Comparison, Gap
from hf_padkit.check.diagnosis.verdicts import case_of, fault_without_a_batch, skipped, tried
from hf_padkit.check.inputs.subject import LABEL_FIELDS, CheckedExample, PlacedBatch, Subject, by_hand
from hf_padkit.check.report import Case
from hf_padkit.check.trainers.accumulation import check_accumulation
from hf_padkit.check.trainers.batches import Loaded, SeenBatch, first_batches, inputs_of_a_decoder, seen_by_the_model
from hf_padkit.check.trainers.copying import UnreadableError, copy_of
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.errors import PadkitError, describe
from hf_padkit.layout.record import as_tensors
from hf_padkit.models.conditions import can_run_alone
from hf_padkit.models.introspection import core_of, takes, unwrap
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.training.trainer import first_step_of
from hf_padkit.unpadding.installing import unpad

_NAMES = ("examples", "labels", "accumulation")
_MOST_BATCHES = 4
_ABOUT_THE_LOSS = ("labels_on_padding", "eos_label_masked", "examples_leak")
_UNPAD = "Call hf_padkit.unpad(trainer.model) before training, which gives each example what it gets alone."


def check_trainer(trainer: Trainer, max_examples: int) -> tuple[list[Case], Comparison[Subject] | None]:
    try:
        return _cases(trainer, max_examples)
    except UnreadableError as error:
        return [skipped(name, str(error)) for name in _NAMES], None


def _cases(trainer: Trainer, max_examples: int) -> tuple[list[Case], Comparison[Subject]]:
    model, args = unwrap(trainer.model), trainer.args
    if args.world_size > 1 or trainer.is_deepspeed_enabled or not can_run_alone(model):
        raise UnreadableError("It runs on several processes or under DeepSpeed. Check it on one, without a launcher.")
    if not isinstance(core_of(model), PreTrainedModel):
        raise UnreadableError("Its model is not of Transformers. Check the model with collator= and forward=.")
    examples, loaded, own_rows = list[CheckedExample](), list[Loaded](), None
    rules, passes = rules_for(model), _own_passes(trainer)
    if passes:
        rules, seen = passes[0], []
        examples = [_checked(model, *pair) for pair in enumerate(one for own in passes[1] for one in own.examples)]
        with copy_of(trainer) as twin:
            own_rows = list(islice(twin.train_dataset, max_examples))
    else:
        with copy_of(trainer) as twin:
            loaded = first_batches(twin, min(max(2, -(-max_examples // args.train_batch_size)), _MOST_BATCHES))
            seen = [seen_by_the_model(twin, one, examples) for one in loaded]
    forward = _last_states if rules.task.scores == "vocabulary" else None
    subject = Subject(model, rules, examples, trainer.processing_class, rules.task, None, forward)
    try:
        comparison = Comparison(subject)
    except PadkitError as error:
        raise UnreadableError(f"Its examples fail alone with {describe(error.__cause__ or error)}.") from error
    if broken := fault_without_a_batch(comparison):
        first = case_of(comparison, "examples", *broken)
    else:
        first = _examples_in_passes(comparison, passes[1]) if passes else _examples(comparison, seen)
    if passes:
        batch = by_hand(subject, comparison.members, "right", labelled=True)
        seen = [SeenBatch(batch.without_labels(), batch.inputs.get("labels"), None)]
    accumulation = check_accumulation(trainer, loaded, own_rows, leaks=first.status == "fail")
    return [first, _labels(comparison, seen), accumulation], comparison


def _last_states(model: PreTrainedModel, batch: Any) -> torch.Tensor:
    """The logits of a whole training batch may not fit in memory, and the head treats each token alone."""
    spare = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}
    outputs = model(**batch | spare | {"output_hidden_states": True, "return_dict": True})
    states: torch.Tensor = (outputs.get("decoder_hidden_states") or outputs.get("hidden_states") or [outputs[0]])[-1]
    return states


def _examples(comparison: Comparison[Subject], seen: Sequence[SeenBatch]) -> Case:
    gaps = []
    for batch in (one.placed for one in seen):
        gaps.append((gap := tried(comparison, batch), batch))
        if not gap.ok:
            finding = _with_unpad(comparison, batch, diagnose(comparison, batch, gap))
            return case_of(comparison, "examples", gap, finding, batch)
    gap, batch = max(gaps, key=lambda pair: pair[0].value)
    return case_of(comparison, "examples", gap, None, batch)


def _with_unpad(comparison: Comparison[Subject], batch: PlacedBatch, finding: Finding) -> Finding:
    """Offers `unpad` first where a rerun shows that it helps, since that is one line in any Trainer."""
    with suppress(PadkitError), unpad(comparison.subject.model):
        if (rerun := comparison.finest.measure(replace(batch))).ok:
            fix = f"Either {finding.fix[0].lower()}{finding.fix[1:]} Or {_UNPAD[0].lower()}{_UNPAD[1:]}"
            return replace(finding, fix=fix, diff_after_fix=rerun.value)
    return finding


def _own_passes(trainer: Trainer) -> tuple[ModelRules, Sequence[Pass]] | None:
    """Gives the passes of a PadkitTrainer's first step, where it does not run the collator's batches as they are."""
    with copy_of(trainer) as twin:
        try:
            step = first_step_of(twin)
        except Exception as error:
            raise UnreadableError(f"Its training loader fails with {describe(error)}.") from error
    if step is None or not step.passes or not all(one.examples for one in step.passes):
        return None
    if any(
        IMAGES in one or one.schema.choices or "input_ids" not in one for own in step.passes for one in own.examples
    ):
        raise UnreadableError("Its rows hold images, sound or choices. Check the model with inputs=.")
    return step.rules, step.passes


def _checked(model: PreTrainedModel, number: int, example: Any) -> CheckedExample:
    inputs = {name: cell for name, cell in example.items() if name not in LABEL_FIELDS}
    labels = {"labels": example["labels"]} if "labels" in example else {}
    targets = torch.tensor(example["labels"])[None] if labels else None
    inputs |= {name: ids[0].numpy() for name, ids in inputs_of_a_decoder(model, inputs, targets).items()}
    return CheckedExample(number, inputs, len(example["input_ids"]), labels, bool(labels))


def _examples_in_passes(comparison: Comparison[Subject], passes: Sequence[Pass]) -> Case:
    gap = comparison.measure(partial(_run_passes, comparison.subject, passes))
    reason, fix = (
        "An example gets another result in PadkitTrainer's pass.",
        "Pass padding_free=False and share_prefixes=False.",
    )
    return case_of(comparison, "examples", gap, None if gap.ok else Finding("unknown", reason, fix))


def _run_passes(subject: Subject, passes: Sequence[Pass], baseline: Baseline) -> Gap:
    pieces: list[torch.Tensor] = []
    for one in passes:
        inputs = {name: value for name, value in as_tensors(one.inputs).items() if name not in LABEL_FIELDS}
        inputs |= inputs_of_a_decoder(subject.model, inputs, as_tensors(one.inputs).get("labels"))
        with baseline.precision(), one.strategy.active(subject.model, subject.rules, one):
            output, layout = subject.run(inputs), one.targets or one.layout
        pieces += layout.split(output) if layout and subject.rules.output != "example" else list(output)
    return baseline.compare(range(len(pieces)), pieces)


def _labels(comparison: Comparison[Subject], seen: Sequence[SeenBatch]) -> Case:
    subject, looked = comparison.subject, False
    for one in seen:
        labels = _learnt_tokens(one) if subject.task.is_causal and one.learnt is not None else one.labels
        given = all(subject.examples[member].own_labels for member in one.placed.members) and not subject.task.is_causal
        if labels is None or not (subject.task.labels_each_token or (given and subject.task.feeds_a_decoder)):
            continue
        batch, looked = one.placed.changed(labels=labels), True
        for finding, mended in label_remedies(subject, batch, given):
            if finding.cause in _ABOUT_THE_LOSS and not torch.equal(mended, labels):
                if (
                    one.labels is not None
                    and one.labels.shape == labels.shape
                    and torch.equal(one.labels[mended != labels] == IGNORED, mended[mended != labels] == IGNORED)
                ):
                    fix = "The batch's labels are right, so have the loss use them, with ignore_index=-100."
                    finding = replace(finding, fix=fix)
                return mislabelled(comparison, batch, finding, mended, "labels")
    return Case("labels", "pass") if looked else skipped("labels", "The batches have no labels for their tokens.")


def _learnt_tokens(seen: SeenBatch) -> torch.Tensor:
    """Gives the labels under which the model's own loss would learn from the same positions as the Trainer's does."""
    assert seen.learnt is not None
    ids, learnt = seen.placed.inputs["input_ids"], seen.learnt.clone()
    if (
        seen.labels is not None
        and seen.labels.shape == ids.shape
        and ((seen.labels != ids) & (seen.labels != IGNORED)).any()
    ):
        # The labels are shifted already, so an example's last token may have one of its own.
        for span in seen.placed.spans:
            learnt[span.row, span.start + span.length - 1] = False
    predicted = torch.nn.functional.pad(learnt[:, :-1], (1, 0))
    return ids.masked_fill(~predicted, IGNORED)  # type: ignore[no-any-return]
