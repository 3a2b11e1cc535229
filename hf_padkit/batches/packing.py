"""Splits a packed row into its documents, so that each is an example of its own.

input_ids     a a a b b      position_ids  0 1 2 0 1      seq_lengths  3 2      cu_seq_lens  0 3 5
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import Row
from hf_padkit.rows.ragged import Array, is_single, numbers_in

EDGE_COLUMNS = ("cu_seq_lens", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")
_BOUNDARY_COLUMNS = frozenset({"seq_lengths", "seq_idx", *EDGE_COLUMNS, "max_length_q", "max_length_k"})
PACKING_COLUMNS = _BOUNDARY_COLUMNS | {"position_ids"}


def restarts_in(positions: Array, real: Array) -> Array:
    """Marks, along the last axis, each later real token whose position equals that of the first real one."""
    first = np.take_along_axis(positions, real.argmax(-1)[..., None], -1)
    restarts: Array = (positions == first) & real & (real.cumsum(-1) > 1)
    return restarts


def documents_of(rows: Sequence[Row], numbers: Sequence[int], first_position: int) -> list[list[Row]] | None:
    """Gives the documents of each row, or None where no row says anything of documents."""
    if all(PACKING_COLUMNS.isdisjoint(row) for row in rows):
        return None
    edges = [_edges_of(row, number) for row, number in zip(rows, numbers, strict=True)]
    if not any(map(len, edges)) and all(_BOUNDARY_COLUMNS.isdisjoint(row) for row in rows):
        return None
    documents = [_split(row, own) for row, own in zip(rows, edges, strict=True)]
    counts = partial(_positions_count_from, first=first_position)
    # Positions that only count the tokens would keep the documents out of a flat row.
    if all(counts(row) or all(map(counts, own)) for row, own in zip(rows, documents, strict=True)):
        for document in chain.from_iterable(documents):
            document.pop("position_ids", None)
    return documents


def _edges_of(row: Row, number: int) -> Ints:
    """Gives the columns at which the documents begin, and the end of the last. It is empty for a single document."""
    ids = _integers(row.get("input_ids"))
    if ids is None or not (real := _real_tokens(row, len(ids))).any():
        return np.arange(0)
    first, end = int(real.argmax()), len(real) - int(real[::-1].argmax())
    said: dict[str, Ints] = {}
    for name in ("seq_lengths", *EDGE_COLUMNS):
        if (values := _integers(row.get(name))) is not None:
            edges = np.cumsum(values) if name == "seq_lengths" else values
            if edges[-1] not in (len(ids), end - first) or (np.diff(edges, prepend=0) < 0).any():
                raise PadkitError(
                    f"Row {number}: `{name}` is {values.tolist()!r:.60}, which does not divide its {end - first} "
                    "tokens into documents. If the row was cut after packing, cut that column too."
                )
            said[name] = edges + first * (edges[-1] != len(ids))
    if (values := _integers(row.get("seq_idx"))) is not None and len(values) == len(ids):
        said["seq_idx"] = np.flatnonzero(np.diff(values)) + 1
    positions = _integers(row.get("position_ids"))
    if positions is not None and len(positions) == len(ids) and (restarts := restarts_in(positions, real)).any():
        said["position_ids"] = np.flatnonzero(restarts)
    inner = {name: np.unique(own[(own > first) & (own < end)]) for name, own in said.items()}
    for one, other in pairwise(inner):
        if not np.array_equal(inner[one], inner[other]):
            raise PadkitError(f"Row {number}: `{one}` and `{other}` mark different documents. Remove the wrong one.")
    starts = next(iter(inner.values()), ())
    return np.array([first, *starts, end]) if len(starts) else np.arange(0)


def _split(row: Row, edges: Ints) -> list[Row]:
    kept = {name: cell for name, cell in row.items() if name not in _BOUNDARY_COLUMNS}
    if not len(edges):
        return [kept]
    aligned = {
        name: cell
        for name, cell in kept.items()
        if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
        if len(cell) == len(row["input_ids"])
    }
    return [kept | {name: cell[start:end] for name, cell in aligned.items()} for start, end in pairwise(edges.tolist())]


def _positions_count_from(row: Row, first: int) -> bool:
    if row.get("position_ids") is None:
        return True
    if (positions := _integers(row["position_ids"])) is None:
        return False
    own = positions[_real_tokens(row, len(positions))]
    return np.array_equal(own, first + np.arange(len(own)))


def _real_tokens(row: Row, length: int) -> Array:
    mask = None if is_single(cell := row.get("attention_mask", 1)) or cell is None else numbers_in(cell)
    return np.ones(length, np.bool_) if mask is None or mask.shape != (length,) else mask != 0


def _integers(cell: object) -> Ints | None:
    """Anything but a flat list of integers is left to the reading of the fields, which names the fault."""
    values = None if cell is None else numbers_in(cell)
    return values if values is not None and values.ndim == 1 and values.size and values.dtype.kind in "iu" else None
