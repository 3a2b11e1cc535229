"""Finds the examples in someone else's batch, padded or packed, and moves tensors to another layout and back.

input_ids     . a a b b      examples  a a      slots  1 2
              c c c . .                b b             3 4
position_ids  . 0 1 0 1                c c c           5 6 7
              0 1 2 . .
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from hf_padkit.batches.packing import EDGE_COLUMNS, restarts_in
from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import IGNORED, SHIFT_LABELS
from hf_padkit.rows.ragged import Array

Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Unbatched:
    """Where each example sits in the caller's batch. An example is a row, or a document of a packed row."""

    shape: tuple[int, ...]
    """The batch's shape up to its axis of tokens, with any axis of choices."""
    real: Mask
    """True at each token. Each choice has a row of its own."""
    starts: Mask
    """True at the first token of each document but a row's first."""
    positions: Array | None = None
    """The batch's `position_ids`, as `[rows, tokens]` or `[axes, rows, tokens]`."""
    has_plain_mask: bool = True
    """False where the mask holds no token, or other values than 0, 1 and the numbers of a packed row's documents."""
    has_masked_tokens: bool = False
    """Whether `real` also counts tokens that the mask hides from the others, but whose own outputs may be read."""

    @cached_property
    def is_packed(self) -> bool:
        return bool(self.starts.any())

    @property
    def is_whole(self) -> bool:
        """Whether each row is one example without padding."""
        return not self.is_packed and bool(self.real.all())

    @cached_property
    def follows_padding(self) -> Mask:
        """True at each token that comes right after padding."""
        return np.diff(self.real, prepend=True) & self.real

    @cached_property
    def follows_a_gap(self) -> Mask:
        return self.follows_padding & (self.real.cumsum(1) > 1)

    @cached_property
    def has_gaps(self) -> bool:
        """Whether some row has padding between two tokens."""
        return bool(self.follows_a_gap.any())

    @cached_property
    def lengths(self) -> Ints:
        """The length of each example. A row of nothing but padding has 0, unless the batch is packed."""
        if not self.is_packed:
            return self.real.sum(1)  # type: ignore[no-any-return]
        firsts = np.flatnonzero((self.starts | (self.real.cumsum(1) == 1))[self.real])
        return np.diff(firsts, append=self.real.sum())

    @cached_property
    def slots(self) -> list[Ints]:
        """The places of each example's tokens, in the batch with its rows laid end to end."""
        return np.split(np.flatnonzero(self.real), np.cumsum(self.lengths)[:-1])

    def split(self, values: Array) -> list[Array]:
        """Return each example's part of an array that has a value for each token."""
        end_to_end = values.reshape(self.real.size, *values.shape[len(self.shape) :])
        return [end_to_end[slots] for slots in self.slots]

    def positions_alone(self, first: int) -> Ints:
        """Return the position that each token has in its example's single run. Padding holds 0."""
        positions = np.zeros(self.real.shape, np.int64)
        positions[self.real] = Layout.of("flat", self.lengths).positions(first)[0]
        return positions

    def has_other_positions(self, first: int) -> bool:
        """Say whether the batch brings positions that the single runs would not have."""
        if self.positions is None:
            return False
        if self.is_packed and not (self.positions.ndim == 2 and restarts_in(self.positions, self.real).any()):
            return False  # they count along the row, and other fields mark the documents
        return not (self.positions == self.positions_alone(first))[..., self.real].all()

    def labels_as_alone(self, batch: Batch, *, shifts_labels: bool) -> Batch:
        """Return the batch's labels without those of padding, and those that padding or a neighbour would predict."""
        firsts = (self.follows_padding & ~self.follows_a_gap) | self.starts
        ignored = {
            "labels": ~self.real | (firsts & shifts_labels),
            SHIFT_LABELS: ~self.real | np.roll(self.starts, -1, 1),
        }
        return {
            name: batch[name].masked_fill(torch.as_tensor(where, device=batch[name].device), IGNORED)
            for name, where in ignored.items()
            if getattr(batch.get(name), "shape", ()) == self.shape and where.any()
        }

    def layout_of(self, count: int) -> Layout | None:
        """Return the batch's layout, if it holds `count` rows padded on one side or as many documents in a flat row."""
        if self.shape[:-1] == (count,):
            side: Kind = "right" if self.real[:, 0].all() else "left"
            layout = Layout.of(side, self.real.sum(1), width=self.real.shape[1])
            return layout if np.array_equal(layout.real, self.real) else None
        is_flat = self.shape[:-1] == (1,) and self.real.all() and len(self.lengths) == count
        return Layout.of("flat", self.lengths) if is_flat else None


def unbatch(batch: Batch, *, has_choices: bool = False) -> Unbatched | None:
    """Find the examples of a batch of tensors or arrays. Return None if its mask has no value for each token.

    The mask and each field that can mark documents are read from the device once.
    """
    mask, sequences = batch.get("attention_mask"), sequences_in(batch)
    shape = tuple(getattr(mask if sequences is None else sequences, "shape", ())[: 2 + has_choices])
    if len(shape) != 2 + has_choices or (mask is not None and tuple(getattr(mask, "shape", ())) != shape):
        return None
    values = np.ones(shape, np.bool_) if mask is None else as_array(mask)
    real, positions = (values != 0).reshape(-1, shape[-1]), _positions_in(batch, shape)
    has_one_id_a_token = getattr(batch.get("input_ids"), "ndim", 2) == 2
    can_be_packed = sequences is not None and has_one_id_a_token and not has_choices
    starts = _document_starts(batch, real, positions) if can_be_packed else np.zeros_like(real)
    is_plain = bool((values[values != 0] == 1).all())
    if not is_plain and can_be_packed and (is_plain := _numbers_documents(values)):
        starts |= (np.diff(np.maximum.accumulate(values, 1), prepend=0) > 0) & (real.cumsum(1) > 1)
    return Unbatched(shape, real, starts, positions, is_plain and bool(real.any()))


def _numbers_documents(mask: Array) -> bool:
    """Some collators write `1 1 2 2 2 0` for a row of two documents."""
    return bool(((mask == np.maximum.accumulate(mask, 1)) | (mask == 0)).all() and (mask % 1 == 0).all())


def sequences_in(batch: Batch) -> Any:
    """Return the batch's token ids, or else its embeddings, or None."""
    ids = batch.get("input_ids")
    return batch.get("inputs_embeds") if ids is None else ids


def as_array(value: object) -> Array:
    """Return a tensor's values on the host."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    return np.asarray(value)


def _positions_in(batch: Batch, shape: tuple[int, ...]) -> Array | None:
    """One row of positions may serve all rows, and images have positions on several axes."""
    given = tuple(getattr(batch.get("position_ids"), "shape", ()))
    if len(shape) != 2 or given[-2:] not in (shape, (1, shape[1])):
        return None
    return np.broadcast_to(as_array(batch["position_ids"]), (*given[:-2], *shape))


def _document_starts(batch: Batch, real: Mask, positions: Array | None) -> Mask:
    starts = np.zeros_like(real)
    if positions is not None and positions.ndim == 2:
        starts |= restarts_in(positions, real)
    if getattr(batch.get("seq_idx"), "shape", ()) == real.shape:
        starts[:, 1:] |= np.diff(as_array(batch["seq_idx"])) != 0
    for name in ("seq_lengths", *EDGE_COLUMNS) if real.all() else ():
        if getattr(batch.get(name), "ndim", 0):
            values = as_array(batch[name]).ravel()
            edges = np.cumsum(values) if name == "seq_lengths" else values
            if edges.max(initial=0) == real.size:
                starts.ravel()[edges[edges < real.size]] = True
    return starts & real & (real.cumsum(1) > 1)


@dataclass(frozen=True)
class Relayout:
    """The way of some examples from the caller's batch into a layout, and the way back. Gradients flow along both."""

    batch: Unbatched
    examples: Ints
    """The examples that the layout holds, in its order."""
    layout: Layout

    def forth(self, values: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """Lay out a tensor of `[rows, tokens, ...]`."""
        return _moved(values.flatten(0, 1), self._callers_slots, self.layout.slots, self.layout.shape, fill)

    def positions_forth(self, positions: torch.Tensor) -> torch.Tensor:
        """Lay out `position_ids`, which may have one row for all, and several axes."""
        positions = positions.expand(*positions.shape[:-2], *self.batch.real.shape)
        return self.forth(positions) if positions.ndim == 2 else torch.stack([self.forth(axis) for axis in positions])

    def back(self, output: object) -> object:
        """Return one of the model's outputs in the caller's shape, with zeros wherever these examples have no token."""
        if not isinstance(output, torch.Tensor) or output.ndim == 0:
            return output
        shape, (rows, width) = self.batch.real.shape, self.layout.shape
        is_over_pairs = output.ndim == 4 and (len(output), output.shape[2]) == (rows, width)
        if is_over_pairs and (output.shape[3] == width or output.shape[1] != width):
            return self._attention_back(output)
        if output.ndim > 2 and output.shape[:2] == self.layout.shape:
            return _moved(output.flatten(0, 1), self.layout.slots, self._callers_slots, shape)
        if len(output) == len(self.examples) != np.prod(self.layout.shape):
            # A packed row has no one pooled output.
            return None if self.batch.is_packed else _moved(output, np.arange(len(output)), self.examples, shape[:1])
        if len(output) == np.prod(self.layout.shape):  # router logits come with their rows end to end
            return _moved(output, self.layout.slots, self._callers_slots, (self.batch.real.size,))
        return output

    def _attention_back(self, weights: torch.Tensor) -> torch.Tensor:
        """Move weights of `[rows, heads, queries, keys]`. A last axis of another size counts from each query."""
        (rows, width), slots = self.batch.real.shape, self._callers_slots
        of_queries = weights.transpose(1, 2).flatten(0, 1)[torch.as_tensor(self.layout.slots, device=weights.device)]
        if weights.shape[3] == self.layout.width:
            columns = np.repeat(self.layout.place(slots % width, width), self.layout.lengths, 0)
            keys = torch.as_tensor(columns, device=weights.device)[:, None].expand_as(of_queries)
            of_queries = of_queries.new_zeros(*keys.shape[:2], width + 1).scatter(2, keys, of_queries)[..., :width]
        return _moved(of_queries, np.arange(len(slots)), slots, (rows, width)).transpose(1, 2)

    def back_from_second_column(self, output: torch.Tensor) -> torch.Tensor:
        """Move back values that the first column lacks, such as TRL's log-probability of each next token."""
        whole = torch.cat([torch.zeros_like(output[:, :1]), output], 1)
        return _moved(whole.flatten(0, 1), self.layout.slots, self._callers_slots, self.batch.real.shape)[:, 1:]

    def padded_on_the_right(self, states: torch.Tensor) -> torch.Tensor:
        """Give each example of the layout a row, for a module that reads each row's first column."""
        right = Layout.of("right", self.layout.lengths)
        return _moved(states.flatten(0, 1), self.layout.slots, right.slots, right.shape)

    @cached_property
    def _callers_slots(self) -> Ints:
        return np.concatenate([self.batch.slots[example] for example in self.examples])


def _moved(values: torch.Tensor, sources: Ints, places: Ints, shape: tuple[int, ...], fill: float = 0) -> torch.Tensor:
    here, there = (torch.as_tensor(index, device=values.device) for index in (places, sources))
    moved = values.new_full((int(np.prod(shape)), *values.shape[1:]), fill)
    return moved.index_copy_(0, here, values.index_select(0, there)).view(*shape, *values.shape[1:])
