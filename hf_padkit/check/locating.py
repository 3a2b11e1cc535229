"""Finds the examples in a batch that someone else made, without trusting its mask."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hf_padkit.check.batches import Span
from hf_padkit.check.subject import Array


def find_rows(ids: Array, mask: Array | None, rows: Mapping[int, Array]) -> list[Span] | None:
    """Where each row's tokens lie, in the order of `rows`. None unless all are there."""
    taken, spans = np.zeros(ids.shape, dtype=np.bool_), {}
    flat = len(ids) < len(rows)
    offsets = dict(zip(rows, np.cumsum([0, *map(len, rows.values())]).tolist(), strict=False))
    # Longest first, since a short row may also occur inside a long one.
    for place, member in sorted(enumerate(rows), key=lambda pair: -len(rows[pair[1]])):
        length = len(rows[member])
        if length > ids.shape[1]:
            return None
        matches = (sliding_window_view(ids, length, axis=1) == rows[member]).all(-1)
        matches &= ~sliding_window_view(taken, length, axis=1).any(-1)
        found = [Span(member, row, start, length) for row, start in np.argwhere(matches).tolist()]
        if not found:
            return None
        home = (0, offsets[member]) if flat else (place, 0)
        span = spans[member] = min(
            found,
            key=lambda span, home=home: (  # type: ignore[misc]
                span.row != home[0],
                mask is not None and not mask[span.row, span.columns].all(),
                span.start != home[1],
                span.start + span.length != ids.shape[1],
            ),
        )
        taken[span.row, span.columns if flat else slice(None)] = True
    return [spans[member] for member in rows]


def trust_the_mask(shape: Sequence[int], mask: Array | None, lengths: Mapping[int, int]) -> list[Span] | None:
    """For a collator that changes the examples, as by cutting them. None where the rows do not match up."""
    if shape[0] != len(lengths):
        return None
    spans = []
    for row, (member, length) in enumerate(lengths.items()):
        real = np.flatnonzero(mask[row]) if mask is not None and mask[row].any() else [0, min(length, shape[1]) - 1]
        spans.append(Span(member, row, int(real[0]), int(real[-1] - real[0]) + 1))
    return spans


def tensors_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch with tensors for its arrays and lists of numbers."""
    converted = dict(batch)
    for name, value in batch.items():
        if isinstance(value, np.ndarray | list | torch.Tensor):
            with suppress(TypeError, ValueError, RuntimeError):
                converted[name] = torch.as_tensor(value).cpu()
    return converted
