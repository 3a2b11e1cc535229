"""SFTTrainer logs the mean of its figures over the batches that it has seen. Passes are of unequal size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from accelerate.utils import gather_object
from transformers import Trainer

from hf_padkit.compat.trainer_internals import figures_of_batches
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.training.overrides import is_sft
from hf_padkit.training.run_plan import Setup
from hf_padkit.training.weighted_labels import items_per_row

_MEANS_OVER_LABELS = ("mean_token_accuracy", "entropy")


@contextmanager
def metrics_over_labels(trainer: Trainer, mode: str, setup: Setup, passes: Sequence[Pass]) -> Iterator[None]:
    """Puts one figure, that of one batch, in the place of those that are added meanwhile. `passes` fills meanwhile."""
    figures = figures_of_batches(trainer, mode) if is_sft(trainer) else {}
    before = {name: len(figures.get(name, ())) for name in _MEANS_OVER_LABELS}
    try:
        yield
    finally:
        added = {name: figures[name][first:] for name, first in before.items() if name in figures}
        for name in added:
            del figures[name][before[name] :]
            if not figures[name]:
                del figures[name]  # SFTTrainer would divide by its length
    if not any(added.values()):
        return
    labels = np.array([float(items_per_row(one.inputs, setup.reduction or "labels").sum()) for one in passes])
    # SFTTrainer gathers each pass's figures from all processes, which run their passes in lockstep.
    labels = np.sum(gather_object([labels]), 0) if trainer.args.world_size > 1 else labels
    for name, values in added.items():
        is_one_for_each = len(values) == len(labels) and labels.any()
        figures.setdefault(name, []).extend([float(np.average(values, weights=labels))] if is_one_for_each else values)
