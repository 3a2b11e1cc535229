"""An `evaluate` score on labelled examples, from each alone and from batches."""

from dataclasses import replace

import torch
from transformers import EvalPrediction

from hf_padkit.check.batches import Array, padded, piece_of
from hf_padkit.check.cases.collator import collate
from hf_padkit.check.subjects import CheckedExample, ModelSubject
from hf_padkit.errors import PadkitError
from hf_padkit.inference.prediction import predict
from hf_padkit.rows.fields import IGNORED
from hf_padkit.training.metrics import make_compute_metrics

_ROWS_AT_A_TIME = 16


def metric_scores(subject: ModelSubject, examples: list[CheckedExample], metric: object) -> dict[str, object]:
    """The batches are the user's collator's if there is one, and otherwise those of `predict`."""
    # A text is its own label under a causal model.
    unlabelled = (example for example in examples if not example.own_labels and not subject.task.is_causal)
    if (example := next(unlabelled, None)) is not None:
        raise PadkitError(
            f"A metric needs labelled data, but input {example.number} has no label that {subject.rules.name} can "
            "score. Give the data a `label` column, with the numbers or the names of the model's classes."
        )
    compute = make_compute_metrics(metric, model=subject.model, tokenizer=subject.tokenizer)
    subject = replace(subject, examples=examples)
    over_a_vocabulary = subject.task.scores == "vocabulary"
    outputs: dict[str, list[Array]] = {"alone": [], "batched": []}
    for first in range(0, len(examples), _ROWS_AT_A_TIME):
        members = list(range(first, min(first + _ROWS_AT_A_TIME, len(examples))))
        alone = [subject.alone(member) for member in members]
        for way, results in (("alone", alone), ("batched", _batched(subject, members, alone))):
            outputs[way] += [(row.argmax(-1) if over_a_vocabulary else row.float()).numpy() for row in results]
    labels = tuple(padded([row.labels[name] for row in examples], IGNORED).numpy() for name in examples[0].labels)
    scores = {}
    for way, arrays in outputs.items():
        joined = padded(arrays, IGNORED, axis=0).numpy()
        prediction = (tuple(joined.transpose(2, 0, 1)), labels) if len(labels) > 1 else (joined, labels[0])
        scores[way] = replace(compute, generated=False)(EvalPrediction(*prediction))
    return {"name": compute.modules[0][0].name, "examples": len(examples), **scores}


def _batched(subject: ModelSubject, members: list[int], alone: list[torch.Tensor]) -> list[torch.Tensor]:
    batch = collate(subject, members)[0] if subject.collator else None
    if batch is None:
        return predict(subject.model, subject.tokenizer, subject.rows(members))
    output = subject.run(batch.without_labels().inputs)
    return [piece_of(output, span, batch, single) for span, single in zip(batch.spans, alone, strict=True)]
