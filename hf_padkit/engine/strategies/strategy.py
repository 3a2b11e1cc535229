"""What every strategy has: its obstacles, its layout, the model's inputs, and what it switches on around a pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import numpy as np
from torch import nn

from hf_padkit.batches.collation import Collation, Side
from hf_padkit.layout.record import Batch, Kind, Layout, as_tensors
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.models.model_rules import ModelRules, Sequences, Verdict
from hf_padkit.models.restoring import forgetting_lengths
from hf_padkit.models.running_pass import running_with
from hf_padkit.models.token_wise import TokenMap
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.media.images import has_pixels
from hf_padkit.rows.ragged import Array

Wish = bool | Literal["auto"]
"""True insists on a saving, False forbids it, and "auto" takes it where it is safe and fast."""


@dataclass(frozen=True)
class Obstacle:
    """Why a strategy is not taken. `reason` completes "since ...", and `remedy` is a sentence of its own."""

    reason: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}" if self.remedy else self.reason


PADDING_WAS_ASKED_FOR = Obstacle("padded batches were asked for", 'Pass padding_free="auto".')


@dataclass(frozen=True)
class Needs:
    """What a caller and its examples ask of a strategy."""

    training: bool = False
    """Whether the passes run in training mode, where dropout and a router's loss are active."""
    gradients: bool = False
    padding_free: Wish = "auto"
    share_prefixes: Wish = "auto"
    shared_fraction: float = 0
    """The fraction of the examples' tokens that a prefix tree would save."""
    uneven: bool = True
    """Whether the examples differ in length, or may do so."""
    sequences: Sequence[Array] = field(default=(), compare=False)
    """The examples' ids, which may hold a token that a strategy gets wrong."""
    side: Side | None = None
    """The only side that padding may go on."""
    decoding: bool = False
    images: bool = False
    bitwise: bool = False
    traceable: bool = False
    """Whether the outputs will be cut back to their examples."""
    ruled_out: Mapping[str, Obstacle] = field(default_factory=dict)
    """Why the caller cannot use the strategies with this name, or with this one of their `traits`."""

    def without(self, **obstacles: Obstacle | None) -> Self:
        """Rule out strategies by name or trait, as in `without(tree=...)`. None allows them again."""
        merged = {**self.ruled_out, **obstacles}
        return replace(self, ruled_out={name: obstacle for name, obstacle in merged.items() if obstacle})


@dataclass(frozen=True)
class Strategy:
    """The base class passes a batch to the model as it is. Strategies hold no model, so passes can be pickled.

    Other code reads these properties, and never asks which strategy it holds.
    """

    name: str
    """The name under which its verdict is kept, also in pickled collators."""
    kind: Kind
    description: str
    shares_prefixes: bool = False

    skips_padding: ClassVar[bool] = False
    builds_on: ClassVar[tuple[str, ...]] = ()
    """The names of the strategies that take it with them when they are given up."""

    @property
    def traits(self) -> tuple[str, ...]:
        """The words by which a caller can rule it out.

        "padding", "flat_row", "sharing", "tree" for outputs in which examples share positions, and "compact" for
        modules that are told of one batch.
        """
        return ()

    @property
    def batches(self) -> bool:
        """Whether a pass may hold several examples."""
        return True

    @property
    def mixes_lengths(self) -> bool:
        """Whether examples of different lengths may share a pass."""
        return True

    @property
    def uses_padkit_attention(self) -> bool:
        return False

    @property
    def can_be_compiled(self) -> bool:
        """False where the compiler would trace the attention anew for every set of lengths."""
        return True

    @property
    def attention_route(self) -> str | None:
        """The way in which every layer must have computed its attention for the trial to pass."""
        return None

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        """False where another strategy does the same job for this model, so that this one is not worth a mention."""
        return True

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        """Return what rules this strategy out before any trial is run."""
        return None

    def remedy(self, verdict: Verdict) -> str:
        """Return what would let the model pass a trial that it has failed."""
        return ""

    def verdict(self, rules: ModelRules | None) -> Verdict:
        """Return its verdict, or without a model's rules that of an ordinary decoder."""
        return Verdict() if rules is None else rules.verdict(self.name)

    def classes(self, rules: ModelRules, lengths: Ints, needs: Needs) -> Ints | None:
        """Label the examples so that those with one label may share a pass, or return None where all may.

        `lengths` has a column for the inputs, and one for a decoder's targets.
        """
        if any(fault.across_rows for fault in rules.length_faults):
            return np.arange(len(lengths))
        keys = self._equal_within_a_pass(rules, lengths, needs)
        keys += [fault.classes(part) for fault in rules.length_faults if self.kind in fault.kinds for part in lengths.T]
        return np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].reshape(-1) if keys else None

    def _equal_within_a_pass(self, rules: ModelRules, lengths: Ints, needs: Needs) -> list[Ints]:
        has_targets = rules.encoder_decoder and lengths.shape[1] > 1
        return [lengths[:, 1]] if has_targets and not rules.padded_targets.safe else []

    def order(self, sequences: Sequence[Array]) -> Ints:
        """Return the order in which these sequences are best laid out."""
        return np.arange(len(sequences))

    def layout(self, sequences: Sequence[Array]) -> Layout:
        return Layout.of(self.kind, [len(sequence) for sequence in sequences])

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        """Return what the model needs beside the ids to keep the examples apart, as NumPy arrays."""
        arguments = layout.mask() if rules is None or rules.takes_mask else {}
        if self.verdict(rules).positions:
            arguments["position_ids"] = layout.positions(rules.first_position if rules else 0)
        return arguments

    def lay_out(self, collation: Collation, examples: Sequence[Example], numbers: list[int]) -> "Pass":
        batch, layout, targets = collation.lay_out(collation.joined(examples), self)
        targets = targets if collation.rules and collation.rules.encoder_decoder else None
        layouts = [layout, targets] if targets else [layout]
        return Pass(
            numbers,
            positions=sum(layout.real.size for layout in layouts),
            real_tokens=sum(int(layout.lengths.sum()) for layout in layouts),
            inputs=as_tensors(batch),
            layout=layout,
            targets=targets,
            strategy=self,
            images_are_tokens=bool(collation.head.image_tokens),
        )

    def bare_pass(self, layout: Layout, sequences: Sequence[Array] = (), rules: ModelRules | None = None) -> "Pass":
        """Make the pass for a caller that builds the model's inputs itself."""
        numbers, positions = list(range(len(layout.lengths))), int(np.prod(layout.shape))
        return Pass(numbers, positions, int(layout.lengths.sum()), layout=layout, strategy=self)

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, batch: "Pass") -> Iterator[None]:
        """Ready the model for one pass, and leave it as it was."""
        fresh = forgetting_lengths(model) if rules.length_faults else nullcontext()
        with running_with(bypasses_unpad=True, tree=None, token_maps={}), fresh:
            yield


AS_GIVEN = Strategy("as_given", "right", "batches as they are given")


@dataclass(frozen=True)
class Pass:
    """Examples that run together. Readouts reach each one's positions through the layouts alone."""

    numbers: list[int]
    positions: int
    """The positions that the model's token-wise modules compute, padding included."""
    real_tokens: int = 0
    inputs: Batch = field(default_factory=dict)
    layout: Layout | None = None
    targets: Layout | None = None
    strategy: Strategy = AS_GIVEN
    images_are_tokens: bool = False
    """Whether images have their places among the ids, so that the model's outputs are as long as those."""
    token_maps: Mapping[Sequences, TokenMap] = field(default_factory=dict)
    examples: Sequence[Example] = ()
    """The examples, of which an audit reruns some."""
    idle: bool = False
    """Whether the pass runs only so that other processes do not wait, and counts for nothing."""

    @property
    def slots(self) -> int:
        """The tokens that its tensors have room for, which is what its memory goes by."""
        return sum(layout.real.size for layout in (self.layout, self.targets) if layout) or self.positions

    @property
    def has_images(self) -> bool:
        return has_pixels(self.inputs)


def ids_of(examples: Sequence[Example]) -> list[Array]:
    """Return the ids of each example, with those of its choices end to end, or else its audio or features."""
    cells = (example[example.schema.input_name] for example in examples)
    return [np.concatenate(cell) if isinstance(cell, list) else cell for cell in cells]
