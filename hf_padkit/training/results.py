"""Cuts what a pass returned into one result per row, and joins rows again with -100 on the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils._pytree import tree_flatten, tree_map

from hf_padkit.layout.record import Layout
from hf_padkit.rows.fields import IGNORED

Array = npt.NDArray[Any]


def split_rows(
    values: Any, rows: int, first: Layout | None, others: Layout | None, *, least_rank: int = 2
) -> list[Any]:
    """For each row, `values` with every tensor cut to that row and keeping a first axis of 1.

    `first` is the layout of the first tensor and `others` that of the rest. It applies to tensors that fit it and
    have `least_rank` axes.
    """
    leaves, structure = tree_flatten(values)
    columns = [_split(leaf, rows, others if index else first, least_rank) for index, leaf in enumerate(leaves)]
    return [structure.unflatten([column[row] for column in columns]) for row in range(rows)]


def _split(leaf: Any, rows: int, layout: Layout | None, least_rank: int) -> list[Array | None]:
    if not isinstance(leaf, torch.Tensor):
        return [None] * rows
    leaf = torch.atleast_1d(leaf.detach().float() if leaf.dtype == torch.bfloat16 else leaf.detach()).cpu()
    if layout is not None and leaf.ndim >= least_rank and leaf.shape[:2] == layout.shape:
        return [piece[None].numpy().copy() for piece in layout.split(leaf)]
    if len(leaf) == rows:
        return list(leaf[:, None].numpy())
    # It belongs to the batch as a whole, like a router's loss, and is kept once as the stock Trainer keeps it.
    return [leaf.numpy()] + [leaf[:0].numpy()] * (rows - 1)


def join_rows(rows: Sequence[Any], fill: int = IGNORED) -> Any:
    return tree_map(lambda *pieces: _join(pieces, fill), *rows) if rows else None


def _join(pieces: Sequence[Array | None], fill: int) -> Array | None:
    arrays = [piece for piece in pieces if piece is not None]
    if not arrays:
        return None
    shape = (sum(map(len, arrays)), *np.max([array.shape for array in arrays], axis=0)[1:])
    joined, row = np.full(shape, fill, dtype=np.result_type(arrays[0].dtype, np.int8)), 0
    for array in arrays:
        joined[(slice(row, row + len(array)), *map(slice, array.shape[1:]))] = array
        row += len(array)
    return joined
