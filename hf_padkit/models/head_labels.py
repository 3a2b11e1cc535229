"""What a model's head expects of labels, as a plain value that pickles without the model."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from hf_padkit.models import anatomy
from hf_padkit.rows.ragged import Array


@dataclass(frozen=True)
class DecoderShift:
    """How a model makes its decoder's input from the labels `a b c`.

    start token  s a b
    wrap-around  c a b    (mBART, whose last label is the language)
    """

    start: int | None
    pad: int

    def apply(self, labels: Array, ignored: int) -> Array:
        tokens = np.where((labels == ignored) | (labels == -100), self.pad, labels)
        shifted = np.roll(tokens, 1, axis=1)
        last = tokens[np.arange(len(tokens)), (tokens != self.pad).sum(1) - 1]
        shifted[:, 0] = last if self.start is None else self.start
        return shifted


@dataclass(frozen=True)
class Head:
    """The defaults stand for a model that is not known."""

    label_count: int | None = None
    """The classes, tags or tokens that the head tells apart."""
    label_ids: dict[str, int] = field(default_factory=dict)
    wants_floats: bool = False
    shift: DecoderShift | None = None
    decoder_start: int | None = None
    arguments: frozenset[str] = frozenset()
    """What `forward` takes by name."""


def head_of(model: nn.Module) -> Head:
    core, config, task = anatomy.core_of(model), anatomy.config_of(model), anatomy.task_of(model)
    arguments = {name for part in (core, anatomy.unwrap(model)) for name in inspect.signature(part.forward).parameters}
    count, wants_floats = None, False
    if task in ("sequence_classification", "token_classification"):
        count = getattr(config, "num_labels", None)
        problem = getattr(config, "problem_type", None)
        wants_floats = task == "sequence_classification" and (
            count == 1 or problem in ("regression", "multi_label_classification")
        )
    elif task == "ctc":
        count = getattr(config, "vocab_size", None)
    elif task in ("causal_lm", "masked_lm", "seq2seq"):
        weight = getattr(core.get_output_embeddings(), "weight", None)
        # Sharded and quantised weights do not show their size.
        count = len(weight) if type(weight) is nn.Parameter and weight.ndim == 2 else None
    return Head(
        label_count=count or None,
        label_ids={name: int(number) for number, name in (getattr(config, "id2label", None) or {}).items()},
        wants_floats=wants_floats,
        shift=_measure_shift(core),
        decoder_start=getattr(config, "decoder_start_token_id", None),
        arguments=frozenset(arguments),
    )


def _measure_shift(core: Any) -> DecoderShift | None:
    """None where the model has no rule, or one of another kind: its `forward` then shifts the labels itself."""
    first = 11 + (anatomy.setting_of(core, "pad_token_id") or 0)
    labels = np.arange(first, first + 8).reshape(2, 4)
    labels[0, 2:] = -100
    try:
        theirs = core.prepare_decoder_input_ids_from_labels(labels=torch.tensor(labels)).numpy()
    except (AttributeError, AssertionError, ValueError, TypeError):
        return None
    pad = int(theirs[0, -1])
    candidates = (DecoderShift(int(theirs[0, 0]), pad), DecoderShift(None, pad))
    return next((shift for shift in candidates if np.array_equal(shift.apply(labels, -100), theirs)), None)
