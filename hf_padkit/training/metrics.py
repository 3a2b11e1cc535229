"""`make_compute_metrics`: feeds `evaluate` modules what they expect, with no padding and no -100."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from torch import nn
from transformers import EvalPrediction

from hf_padkit.compat.datasets_internals import metric_takes
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import first_label_unused
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import config_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.fields import IGNORED, Row
from hf_padkit.rows.ragged import Array, Cell
from hf_padkit.rows.tokenizing import Tokenizer

if TYPE_CHECKING:
    from evaluate import EvaluationModule


def make_compute_metrics(
    *metrics: object, model: nn.Module | None = None, tokenizer: Tokenizer = None
) -> "ComputeMetrics":
    """A `compute_metrics` for Trainer from `evaluate` modules, their names, or `(module, options)` pairs.

    PadkitTrainer supplies `model` and `tokenizer`. Under another Trainer, pass the model so that causal labels are
    shifted and tags get their names, and the tokenizer for metrics on text.

    Args:
        *metrics: One or more, such as `"accuracy"` or `("f1", {"average": "micro"})`.
        model, tokenizer: Needed only under another Trainer than padkit's.

    Returns:
        A function from an `EvalPrediction` to a dict of scores. It leaves out padding and labels of -100.

    Raises:
        PadkitError: If no metric is given, or one cannot be loaded.

    Example:
        >>> import datasets, evaluate, numpy as np
        >>> class Hits(evaluate.Metric):  # with the Hub in reach, a name such as "accuracy" will do
        ...     def _info(self):
        ...         columns = dict.fromkeys(["predictions", "references"], datasets.Value("int32"))
        ...         return evaluate.MetricInfo("", "", datasets.Features(columns))
        ...     def _compute(self, predictions, references):
        ...         return {"hits": int(np.equal(predictions, references).sum())}
        >>> make_compute_metrics(Hits())(transformers.EvalPrediction(np.eye(3), np.array([0, 1, 0])))
        {'hits': 2}
    """
    if not metrics:
        raise PadkitError('Pass at least one metric, as in make_compute_metrics("accuracy").')
    pairs = (metric if isinstance(metric, tuple) else (metric, {}) for metric in metrics)
    modules = tuple((load_metric(metric), dict(options)) for metric, options in pairs)
    unbound = ComputeMetrics(modules, tokenizer=tokenizer)
    return unbound if model is None else unbound.knowing(model, tokenizer, generated=None)


def load_metric(metric: object) -> "EvaluationModule":
    if not isinstance(metric, str):
        return metric
    import evaluate

    try:
        return evaluate.load(metric, keep_in_memory=True)
    except Exception as error:
        raise PadkitError(
            f"The metric {metric!r} could not be loaded ({error}). Check its name and the connection to the Hub, or "
            "pass a local path or a loaded module."
        ) from error


@dataclass(frozen=True)
class ComputeMetrics:
    modules: tuple[tuple["EvaluationModule", Row], ...]
    rules: ModelRules | None = None
    tokenizer: Tokenizer = None
    label_names: Mapping[int, str] | None = None
    problem_type: str | None = None
    generated: bool | None = None
    """Whether predictions come from `generate`, and so do not line up with the labels. None where not known."""

    def knowing(self, model: nn.Module, tokenizer: Tokenizer, *, generated: bool | None) -> Self:
        config = config_of(model)
        return replace(
            self,
            rules=rules_for(model, [first_label_unused]),
            tokenizer=self.tokenizer or tokenizer,
            label_names=getattr(config, "id2label", None),
            problem_type=getattr(config, "problem_type", None),
            generated=generated,
        )

    def __call__(self, prediction: EvalPrediction) -> Row:
        outputs, labels = prediction.predictions, prediction.label_ids
        if isinstance(labels, tuple):  # the start and the end of an answer
            outputs, labels = np.concatenate(outputs[: len(labels)]), np.concatenate(labels)
        outputs = np.asarray(outputs[0] if isinstance(outputs, tuple) else outputs)
        scores: Row = {}
        for module, options in self.modules:
            arguments = self._arguments(module, outputs, np.asarray(labels))
            if metric_takes(module, "average") and self._is_multiclass(outputs, arguments):
                options = {"average": "macro"} | options
            for name, value in _flattened(module.compute(**arguments, **options)).items():
                scores[f"{module.name}_{name}" if name in scores else name] = value
        return scores

    def _arguments(self, module: "EvaluationModule", outputs: Array, labels: Array) -> Row:
        features = module.features[0] if isinstance(module.features, list) else module.features
        name = "prediction_scores" if "prediction_scores" in features else "predictions"
        nested, dtype = _shape_of(features[name])
        if dtype == "string" and not nested:
            texts, references = self._texts(module, outputs, labels)
            several = _shape_of(features["references"])[0]
            return {name: texts, "references": [[text] for text in references] if several else references}
        if labels.ndim > 1 and outputs.shape == labels.shape and outputs.dtype.kind == "f" and labels.shape[1] > 1:
            is_regression = self.problem_type == "regression" or not np.isin(labels, (0, 1)).all()
            guesses = outputs if is_regression else (outputs > 0).astype(np.int64)
            labels = labels if is_regression else labels.astype(np.int64)
            return {name: guesses if nested else guesses.ravel(), "references": labels if nested else labels.ravel()}
        if labels.dtype.kind == "f":
            return {name: outputs.ravel(), "references": labels.ravel()}
        if name == "prediction_scores":
            chances = np.exp(outputs - np.logaddexp.reduce(outputs, axis=-1, keepdims=True))[labels != IGNORED]
            return {name: chances if nested else chances[:, -1], "references": labels[labels != IGNORED]}
        rows = self._aligned(outputs, labels)
        if dtype == "string":
            rows = [[self._named(module, side) for side in row] for row in rows]
        predicted, truths = ([row[side] for row in rows] for side in (0, 1))
        if nested:
            return {name: predicted, "references": truths}
        return {name: np.concatenate(predicted), "references": np.concatenate(truths)}

    def _aligned(self, outputs: Array, labels: Array) -> list[Sequence[Cell]]:
        """For each row, its predicted and true ids wherever there is a label."""
        guesses = outputs.argmax(-1) if outputs.dtype.kind == "f" else outputs
        guesses, labels = guesses.reshape(len(guesses), -1), labels.reshape(len(labels), -1)
        if self.generated or guesses.shape != labels.shape:
            raise PadkitError(
                f"Predictions of shape {guesses.shape} do not line up with labels of shape {labels.shape}. "
                "Score generated tokens with a metric on text."
            )
        if self.rules is not None and self.rules.shifts_labels:
            guesses, labels = guesses[:, :-1], labels[:, 1:]
        return [
            (guess[truth != IGNORED], truth[truth != IGNORED]) for guess, truth in zip(guesses, labels, strict=True)
        ]

    def _texts(self, module: "EvaluationModule", outputs: Array, labels: Array) -> tuple[list[str], list[str]]:
        if self.tokenizer is None:
            raise PadkitError(f"{module.name} scores text. Pass tokenizer= to make_compute_metrics.")
        truths, keep_repeats = [row[row != IGNORED] for row in labels], {}
        if self.rules is not None and self.rules.task.scores == "letters":
            guesses = [row[(row != IGNORED).any(-1)].argmax(-1) for row in outputs]
            keep_repeats = {"group_tokens": False}
        elif outputs.dtype.kind == "f" or self.generated is False:
            guesses, truths = map(list, zip(*self._aligned(outputs, labels), strict=True))
        else:
            guesses = [row[row != IGNORED] for row in outputs]
        decode = self.tokenizer.decode
        return (
            [decode(row.tolist(), skip_special_tokens=not keep_repeats).strip() for row in guesses],
            [decode(row.tolist(), skip_special_tokens=True, **keep_repeats).strip() for row in truths],
        )

    def _named(self, module: "EvaluationModule", ids: Array) -> list[str]:
        if self.label_names is None:
            raise PadkitError(f"{module.name} scores the names of tags. Pass model= to make_compute_metrics.")
        return [self.label_names[tag] for tag in ids.tolist()]

    def _is_multiclass(self, outputs: Array, arguments: Row) -> bool:
        """F1 and its kin are binary by default, and raise on anything else."""
        if "predictions" not in arguments or not isinstance(arguments["references"], np.ndarray):
            return False
        many = outputs.dtype.kind == "f" and outputs.shape[-1] > 2
        return bool(many or arguments["references"].ndim > 1 or max(map(np.max, arguments.values())) > 1)


def _shape_of(feature: object) -> tuple[bool, str]:
    """Whether a metric's input is a list, and the type of its values."""
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
    return (False, str(getattr(feature, "dtype", ""))) if inner is None else (True, _shape_of(inner)[1])


def _flattened(scores: Mapping[str, object], prefix: str = "") -> Row:
    flat: Row = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{name}_")
        else:
            flat[f"{prefix}{name}"] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return flat
