"""The record of where each example sits in a batch. Masks, positions and the way back all derive from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints

_Scalar = TypeVar("_Scalar", bound=np.generic)
Kind = Literal["right", "left", "flat"]

Batch = dict[str, Any]
"""The keyword arguments of one pass."""

KIND_NAMES: dict[Kind, str] = {"right": "right padding", "left": "left padding", "flat": "a padding-free row"}


@dataclass(frozen=True, eq=False)
class Layout:
    """Examples `a a a` and `b` under each kind of layout:

    right  a a a    left  a a a    flat  a a a b
           b . .          . . b

    In a flat row that is a prefix tree, examples share the columns of the tokens that they begin with:

    s t a a  and  s t b      flat  s t a a b      columns  0 1 2 3  and  0 1 4
    """

    kind: Kind
    lengths: Ints
    width: int
    shared: Ints | None = None
    """Of a prefix tree: how many first tokens each example has in common with the one before it."""

    @classmethod
    def tree(cls, lengths: Sequence[int] | Ints, shared: Ints) -> Self:
        sizes = np.asarray(lengths, dtype=np.int64)
        return cls("flat", sizes, int((sizes - shared).sum()), shared)

    @classmethod
    def of(
        cls, kind: Kind, lengths: Sequence[int] | Ints, *, width: int | None = None, multiple: int | None = None
    ) -> Self:
        """The narrowest layout, or one of `width`, rounded up to `multiple`. A flat row is never padded."""
        sizes = np.asarray(lengths, dtype=np.int64)
        if kind == "flat":
            return cls(kind, sizes, int(sizes.sum()))
        longest = int(sizes.max())
        width = longest if width is None else width
        if width < longest:
            raise PadkitError(f"Row {sizes.argmax()} has {longest} tokens, more than the width of {width}.")
        return cls(kind, sizes, -(-width // multiple) * multiple if multiple else width)

    @property
    def shape(self) -> tuple[int, int]:
        return (1 if self.kind == "flat" else len(self.lengths), self.width)

    @property
    def has_padding(self) -> bool:
        return self.kind != "flat" and int(self.lengths.min()) < self.width

    @cached_property
    def offsets(self) -> Ints:
        """Where each example starts among all real tokens laid end to end."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def starts(self) -> Ints:
        """The column of each example's first token."""
        if self.kind == "flat":
            return self.offsets
        return self.width - self.lengths if self.kind == "left" else np.zeros_like(self.lengths)

    @cached_property
    def real(self) -> npt.NDArray[np.bool_]:
        """True where a real token sits."""
        if self.kind == "flat":
            return np.ones(self.shape, dtype=np.bool_)
        columns = np.arange(self.width)
        return columns >= self.starts[:, None] if self.kind == "left" else columns < self.lengths[:, None]

    @cached_property
    def slots(self) -> Ints:
        """For the tokens of all examples end to end, their places in the batch with its rows laid end to end."""
        if self.shared is None:
            return np.flatnonzero(self.real)
        paths, used = [np.arange(0)], 0
        for length, shared in zip(self.lengths.tolist(), self.shared.tolist(), strict=True):
            paths.append(np.concatenate([paths[-1][:shared], np.arange(used, used := used + length - shared)]))
        return np.concatenate(paths)

    def place(self, values: npt.NDArray[_Scalar], fill: float) -> npt.NDArray[_Scalar]:
        """Lays out the per-token values of all examples, given end to end. `split` is the inverse."""
        if self.shared is not None:
            distinct = np.empty((self.width, *values.shape[1:]), dtype=values.dtype)
            distinct[self.slots] = values
            return distinct.reshape(1, *distinct.shape)  # with the strides of a flat row, which a compiler checks
        if not self.has_padding:
            return values.reshape(*self.shape, *values.shape[1:])
        placed = np.full((*self.shape, *values.shape[1:]), fill, dtype=values.dtype)
        placed[self.real] = values
        return placed

    def split(self, batch: torch.Tensor) -> list[torch.Tensor]:
        """Each example's unpadded part of a tensor shaped `[rows, width, ...]`."""
        if self.kind == "flat":
            tokens = batch[0] if self.shared is None else batch[0][torch.as_tensor(self.slots, device=batch.device)]
            return list(tokens.split(self.lengths.tolist()))
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [batch[row, start : start + length] for row, (start, length) in enumerate(spans)]

    def mask(self) -> Batch:
        return {"attention_mask": self.real.astype(np.int64)}

    def positions(self, first: int = 0) -> Ints:
        """Positions that count from `first` in every example. Padding holds 0."""
        return self.place(np.arange(self.lengths.sum()) - np.repeat(self.offsets - first, self.lengths), 0)

    def hide_first_labels(self, labels: Ints, ignored: float) -> None:
        """Overwrites each example's first placed label where a pad or a neighbour would be made to predict it."""
        if self.kind == "flat":
            labels[0, self.starts] = ignored
        elif self.kind == "left":
            labels[np.arange(len(self.lengths)), self.starts] = ignored

    def boundaries(self) -> Batch:
        """A flat row's boundaries, as variable-length attention kernels take them."""
        edges, longest = np.append(self.offsets, self.width).astype(np.int32), int(self.lengths.max())
        return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}

    def example_numbers(self) -> npt.NDArray[np.int32]:
        """The example that each token of a flat row belongs to, as state-space kernels take it."""
        return self.place(np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths), -1)


def uploaded(values: npt.ArrayLike, device: torch.device) -> torch.Tensor:
    """Return whole numbers as a tensor on `device`. A plain copy to a GPU would wait until the GPU is idle."""
    tensor = torch.from_numpy(np.array(values, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def as_tensors(batch: Batch, device: torch.device | str = "cpu") -> Batch:
    """Turns a batch's arrays into tensors on `device`, and leaves its plain values as they are."""
    return {
        name: torch.as_tensor(value, device=device) if isinstance(value, np.ndarray | torch.Tensor) else value
        for name, value in batch.items()
    }
