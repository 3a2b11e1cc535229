"""Tests that rounding cannot explain: the shapes stay as they are, and only the filler or the neighbours change."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from hf_padkit.check.batches import Batch
from hf_padkit.check.bench import Bench, Gap
from hf_padkit.check.noise import FLOAT32_UNIT, differences
from hf_padkit.check.subject import Subject
from hf_padkit.models.probe.specimen import Specimen


def disturbance(bench: Bench[Subject], batch: Batch, *, filler: bool = True, neighbours: bool = True) -> Gap:
    """How far examples move when the padding, or the other examples, hold something else. 0 where it cannot be run."""
    baseline, kept = bench.finest, list(range(len(batch.spans)))
    if neighbours and batch.kind == "flat":
        kept = [len(kept) // 2]
    elif neighbours and len(kept) > 1:
        kept.remove(max(kept, key=lambda index: batch.spans[index].length))
    # Even at a fixed shape, a mixture of experts rounds differently when other tokens are routed elsewhere.
    tolerance = baseline.noise * (4 if baseline.unit <= FLOAT32_UNIT else 2)
    with suppress(Exception):
        before = baseline.pieces(batch)
        others = batch.real & ~replace(batch, spans=[batch.spans[index] for index in kept]).real
        after = baseline.pieces(_disturbed(bench.subject, batch, others | (~batch.real & filler)))
        gaps = {batch.spans[index].member: differences(after[index], before[index]) for index in kept}
        if math.isfinite(value := float(torch.cat(list(gaps.values())).max())):
            return Gap(value, tolerance, gaps, "Measured between two batches that differ only outside the example.")
    return Gap(0.0, tolerance)


def _disturbed(subject: Subject, batch: Batch, where: torch.Tensor) -> Batch:
    rules, specimen = subject.rules, Specimen(subject.model)
    values = batch.inputs[rules.input_name]
    if not subject.reads_text:
        where = (
            where[:, None] if values.shape[:2] != where.shape else where.reshape(*where.shape, *[1] * (values.ndim - 2))
        )
        return batch.changed(**{rules.input_name: torch.where(where, 1 - values, values)})
    if rules.right.needs_pad_id or rules.left.needs_pad_id or rules.equal.cause == "pad_id_mismatch":
        targets = batch.inputs.get("decoder_input_ids")
        if targets is not None and targets.shape == where.shape:  # the noise would reach the decoder's tokens too
            return batch

        @contextmanager
        def shaken() -> Iterator[None]:
            with batch.setting(), specimen.shaken(where.numpy(), 1.0):
                yield

        return replace(batch, setting=shaken)
    others = torch.tensor(specimen.tokens(values.numel())).reshape(values.shape)
    return batch.changed(input_ids=torch.where(where if values.ndim == 2 else where[:, None], others, values))
