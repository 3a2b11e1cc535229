"""Labels for the examples: the user's where they fit the task, and otherwise made-up ones."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from hf_padkit.check.subject import Array
from hf_padkit.models.anatomy import config_of, core_of, setting_of
from hf_padkit.models.head_labels import Head
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.probe.specimen import Specimen
from hf_padkit.rows.fields import IGNORED, LABEL_NAMES

_TARGET_LENGTHS = (4, 7, 2, 3, 6)
_SPAN = ("start_positions", "end_positions")


def given_labels(row: Mapping[str, Any], task: str | None, head: Head) -> dict[str, Array]:
    """Nothing where the row has none that this head could score, as with a class column under a language model."""
    if task == "question_answering":
        return {name: np.asarray(row[name]) for name in _SPAN} if all(name in row for name in _SPAN) else {}
    cell = next((row[name] for name in LABEL_NAMES if name in row), None)
    if isinstance(cell, str):
        cell = {name.casefold(): number for name, number in head.label_ids.items()}.get(cell.casefold())
    if cell is None or task is None:
        return {}
    labels = np.array(cell.tolist() if hasattr(cell, "tolist") else cell)
    if task == "sequence_classification" and (head.wants_floats or labels.size > 1):
        return {"labels": labels.astype(np.float32)}
    per_example = task in ("sequence_classification", "multiple_choice")
    if labels.dtype.kind not in "iub" or labels.ndim != (0 if per_example else 1) or not labels.size:
        return {}
    known = ((labels >= 0) & (labels < (head.label_count or np.inf))) | (labels == IGNORED)
    return {"labels": labels.astype(np.int64)} if known.all() else {}


def made_up_labels(
    model: Any, rules: ModelRules, task: str | None, sequence: Array, number: int, end: int | None
) -> dict[str, Array]:
    config, places = config_of(model), np.arange(len(sequence))
    classes = getattr(config, "num_labels", 2)
    if task == "causal_lm":
        return {"labels": sequence.copy()}
    if task == "masked_lm":
        return {"labels": np.where(places % 2 == len(places) % 2, IGNORED, sequence)}
    if task == "token_classification" and rules.input_name == "input_ids":
        return {"labels": (places + number) % classes}
    if task == "question_answering":
        return dict(zip(_SPAN, np.array([len(places) // 3, len(places) // 2]), strict=True))
    if task == "multiple_choice":
        return {"labels": np.array(number % len(sequence))}
    if task == "sequence_classification":
        if classes == 1 or getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
            return {"labels": ((np.arange(classes) + number) % 2).astype(np.float32)}
        return {"labels": np.array(number % classes)}
    # Where targets cannot be padded, padkit batches those of one length.
    length = _TARGET_LENGTHS[number % len(_TARGET_LENGTHS) if rules.padded_targets.safe else 0]
    if task == "ctc":
        letters = [token for token in range(config.vocab_size) if token != config.pad_token_id]
        return {"labels": np.random.default_rng(number).choice(letters, length)}
    if rules.encoder_decoder:
        tokens = Specimen(model).tokens(length + number % 50)[-length:]
        return {"labels": tokens if end is None else np.append(tokens[:-1], end)}
    return {}


def decoder_inputs(model: Any, targets: Array) -> Array:
    """What the model itself would make of these labels."""
    with suppress(AttributeError, AssertionError, ValueError, TypeError):
        return np.array(
            core_of(model).prepare_decoder_input_ids_from_labels(labels=torch.tensor(targets)[None])[0].tolist()
        )
    start = setting_of(model, "decoder_start_token_id", "bos_token_id", "pad_token_id") or 0
    return np.append(start, np.where(targets == IGNORED, start, targets)[:-1])
