"""What every strategy has: its obstacles, its layout, the model's inputs, and what it switches on around a pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, Literal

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


@dataclass(frozen=True)
class Needs:
    """What a caller and its examples ask of a strategy."""

    training: bool = False
    """The passes run in training mode, where dropout and a router's loss are active."""
    gradients: bool = False
    padding_free: Wish = "auto"
    share_prefixes: Wish = "auto"
    shared_fraction: float = 0
    """A prefix tree would save this fraction of the examples' tokens."""
    uneven: bool = True
    """The examples differ in length, or may do so."""
    sequences: Sequence[Array] = field(default=(), compare=False)
    """These are the examples' ids, which may hold a token that a strategy gets wrong."""
    side: Side | None = None
    """Padding may go on this side alone."""
    decoding: bool = False
    images: bool = False
    bitwise: bool = False
    traceable: bool = False
    """The outputs will be cut back to their examples."""
    no_flat_row: Obstacle | None = None
    no_tree: Obstacle | None = None
    """The caller cannot read outputs in which examples share positions."""
    no_compact: Obstacle | None = None
    no_sharing: Obstacle | None = None
    no_padding: Obstacle | None = None
    ruled_out: Mapping[str, Obstacle] = field(default_factory=dict)
    """These strategies, by name, have failed a further trial of the caller's."""


@dataclass(frozen=True)
class Strategy:
    """The base class passes a batch to the model as it is. Strategies hold no model, so passes can be pickled."""

    name: str
    """Its verdict is kept under this name, also in pickled collators."""
    kind: Kind
    description: str

    skips_padding: ClassVar[bool] = False
    shares_prefixes: ClassVar[bool] = False
    builds_on: ClassVar[tuple[str, ...]] = ()
    """It is given up together with the strategies of these names."""
    uses_padkit_attention: ClassVar[bool] = False
    can_be_compiled: ClassVar[bool] = True
    """Where it is False, the compiler would trace the attention anew for every set of lengths."""
    attention_route: ClassVar[str | None] = None
    """Every layer must have computed its attention in this way for the trial to pass."""

    def applies(self, facts: ModelFacts, needs: Needs) -> bool:
        """False where another strategy does the same job for this model, so that this one is not worth a mention."""
        return True

    def obstacle(self, facts: ModelFacts, rules: ModelRules, needs: Needs) -> Obstacle | None:
        """Says what rules this strategy out before any trial is run."""
        return None

    def remedy(self, verdict: Verdict) -> str:
        """Says what would let the model pass a trial that it has failed."""
        return ""

    def verdict(self, rules: ModelRules | None) -> Verdict:
        """Without a model's rules, it is that of an ordinary decoder."""
        return Verdict() if rules is None else rules.verdict(self.name)

    def classes(self, rules: ModelRules, lengths: Ints, needs: Needs) -> Ints | None:
        """Labels the examples so that those with one label may share a pass, or gives None where all may.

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
        """Gives the order in which these sequences are best laid out."""
        return np.arange(len(sequences))

    def layout(self, sequences: Sequence[Array]) -> Layout:
        return Layout.of(self.kind, [len(sequence) for sequence in sequences])

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch:
        """Gives what the model needs beside the ids to keep the examples apart, as NumPy arrays."""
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
            positions=sum(int(np.prod(one.shape)) for one in layouts),
            real_tokens=sum(int(one.lengths.sum()) for one in layouts),
            inputs=as_tensors(batch),
            layout=layout,
            targets=targets,
            strategy=self,
            images_are_tokens=bool(collation.head.image_tokens),
        )

    def bare_pass(self, layout: Layout, sequences: Sequence[Array] = (), rules: ModelRules | None = None) -> "Pass":
        """Makes the pass for a caller that builds the model's inputs itself."""
        numbers, positions = list(range(len(layout.lengths))), int(np.prod(layout.shape))
        return Pass(numbers, positions, int(layout.lengths.sum()), layout=layout, strategy=self)

    @contextmanager
    def active(self, model: nn.Module, rules: ModelRules, one: "Pass") -> Iterator[None]:
        """Readies the model for one pass, and leaves it as it was."""
        fresh = forgetting_lengths(model) if rules.length_faults else nullcontext()
        with running_with(bypasses_unpad=True, tree=None, token_maps={}), fresh:
            yield


AS_GIVEN = Strategy("as_given", "right", "batches as they are given")


@dataclass(frozen=True)
class Pass:
    """Examples that run together. Readouts reach each one's positions through the layouts alone."""

    numbers: list[int]
    positions: int
    """The model's token-wise modules compute this many, padding included."""
    real_tokens: int = 0
    inputs: Batch = field(default_factory=dict)
    layout: Layout | None = None
    targets: Layout | None = None
    strategy: Strategy = AS_GIVEN
    images_are_tokens: bool = False
    """Its images have their places among the ids, so the model's outputs are as long as those."""
    token_maps: Mapping[Sequences, TokenMap] = field(default_factory=dict)
    examples: Sequence[Example] = ()
    """An audit reruns some of them, and may have the pass planned again."""
    idle: bool = False
    """It runs only so that other processes do not wait, and counts for nothing."""

    @property
    def slots(self) -> int:
        """Its tensors have room for this many tokens, which is what its memory goes by."""
        return sum(int(np.prod(one.shape)) for one in (self.layout, self.targets) if one) or self.positions

    @property
    def has_images(self) -> bool:
        return has_pixels(self.inputs)
