"""What a model expects of a row, as plain values."""

from dataclasses import dataclass, field

import numpy as np

from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.ragged import Array


@dataclass(frozen=True)
class DecoderShift:
    """How a model makes its decoder's input from the labels `a b c`.

    start token  s a b
    wrap-around  c a b    (mBART, whose last label is the language)
    """

    start: int | None
    pad: int

    def apply(self, labels: Array, ignored: float) -> Array:
        tokens = np.where((labels == ignored) | (labels == IGNORED), self.pad, labels)
        shifted = np.roll(tokens, 1, axis=1)
        last = tokens[np.arange(len(tokens)), (tokens != self.pad).sum(1) - 1]
        shifted[:, 0] = last if self.start is None else self.start
        return shifted


@dataclass(frozen=True)
class Head:
    """What a model expects of a row. The defaults stand for a model that is not known."""

    label_count: int | None = None
    """The classes, tags or tokens that the head tells apart."""
    label_ids: dict[str, int] = field(default_factory=dict)
    wants_floats: bool = False
    shift: DecoderShift | None = None
    decoder_start: int | None = None
    arguments: frozenset[str] = frozenset()
    """What `forward` takes by name."""
    input_name: str = "input_ids"
    adapters: tuple[str, ...] = ()
    """A row may name one of these in `adapter_names`."""
    image_tokens: tuple[int, ...] = ()
    """The id that stands for a piece of an image, and then those that mark one."""
