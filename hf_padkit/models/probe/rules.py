"""What one model allows, as a plain value that pickles without the model."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import KIND_NAMES, Kind, Layout
from hf_padkit.models.probe.length_faults import LengthFault
from hf_padkit.planning.budget import Ints
from hf_padkit.tasks import Task


@dataclass(frozen=True)
class Verdict:
    """Whether a layout gives every example its own result, and what the model must be passed for that."""

    cause: str | None = None
    """One of the checker's causes, or None where the layout is safe. "unknown" means that it could not be run."""
    reason: str = ""
    """Why it is not safe. On a safe layout, a caveat."""
    positions: bool = False
    boundaries: bool = False
    example_numbers: bool = False
    needs_pad_id: bool = False
    """The model finds the padding by its own pad id, so no other filler will do."""

    @property
    def safe(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class ModelRules:
    name: str
    task: Task | None
    encoder_decoder: bool
    input_name: str
    attention: str | None
    vocab_size: int | None
    pad_id: int | None
    length_faults: tuple[LengthFault, ...]

    equal: Verdict
    """Examples of one length, unpadded. Fails only where rows of a batch affect each other."""
    right: Verdict
    left: Verdict
    flat: Verdict
    """A padding-free row under a plain `model(**batch)`, with the attention that the model has now."""
    flat_on_padkit: Verdict
    """A padding-free row once padkit's attention is switched on."""
    padded_targets: Verdict
    """Right padding of the decoder's input in an encoder-decoder model."""

    measured: bool = True
    output: Literal["tokens", "targets", "example", "other"] = "other"
    """What the main output's second axis runs over."""
    first_position: int = 0
    hard_limit: int | None = None
    shifts_labels: bool = False
    """The loss scores token i + 1 at position i, so an example's first label is never used."""
    takes_mask: bool = True
    takes_use_cache: bool = True

    def verdict(self, kind: Kind) -> Verdict:
        return {"right": self.right, "left": self.left, "flat": self.flat}[kind]

    def filler(self, preferred: int | None) -> int:
        """The id to pad with: `preferred` (the tokenizer's), unless the model needs its own or cannot embed it."""
        if self.right.needs_pad_id or self.left.needs_pad_id:
            return self.pad_id or 0
        if self.pad_id is not None and (self.encoder_decoder or not self.measured):
            return self.pad_id
        if preferred is not None and (self.vocab_size is None or preferred < self.vocab_size):
            return preferred
        return self.pad_id or 0

    def arguments(self, layout: Layout) -> dict[str, Any]:
        """What the model needs beside the ids to keep the examples of `layout` apart. Arrays are NumPy's."""
        verdict = self.verdict(layout.kind)
        if layout.kind == "flat" and not verdict.safe:
            verdict = self.flat_on_padkit
        return layout_arguments(
            layout, verdict, self.first_position, mask=self.takes_mask, cache_switch=self.takes_use_cache
        )

    def require(self, layout: Layout, targets: Layout | None = None) -> None:
        """Raises unless a plain `model(**batch)` gives each example of this very batch its own result."""
        what = KIND_NAMES[layout.kind]
        if layout.kind == "flat" or layout.has_padding:
            self._require(self.verdict(layout.kind), what, layout.kind)
        elif len(layout.lengths) > 1:
            self._require(self.equal, "batching", "right")
        if targets is not None and targets.has_padding:
            self._require(self.padded_targets, "padding of the targets", "right")
        for fault in self.length_faults:
            if fault.bites(layout):
                row = int(layout.lengths.argmax())
                raise PadkitError(
                    f"{self.name} cannot take this batch under {what} (length_dependent): {fault.reason}. Row {row} "
                    f"has {layout.lengths[row]} tokens and the batch is {layout.width} wide. Keep batches within "
                    f"{fault.threshold} tokens, or use predict, generate or PadkitTrainer, which keep such rows apart."
                )

    def advice(self, kind: Kind) -> str:
        """What to do instead of `kind`."""
        if self.equal.cause == "pad_id_mismatch":
            return "Call ensure_pad_token(tokenizer, model), which gives the model's config a pad id."
        if kind == "flat" and self.flat_on_padkit.safe:
            return 'Load the model with attn_implementation="padkit", which keeps the examples apart.'
        if (side := self.padded_kind()) != kind and self.verdict(side).safe:
            return f'Use {KIND_NAMES[side]} (padding_side="{side}"), which is safe for this model.'
        batches = "Batch only examples of equal length" if self.equal.safe else "Run one example at a time"
        return f"{batches}, as padkit's predict, generate and PadkitTrainer do for this model."

    def classes(self, kind: Kind, lengths: Ints, *, traceable: bool = False) -> Ints | None:
        """Labels examples so that those with one label can safely share a batch. None where all can.

        `lengths` is `[examples]`, or `[examples, 2]` with the lengths of the targets. `traceable` also keeps
        padding away from outputs that could not be cut back to their example afterwards.
        """
        if not self.equal.safe or any(fault.across_rows for fault in self.length_faults):
            return np.arange(len(lengths))
        parts = lengths.reshape(len(lengths), -1)
        safe = self.verdict(kind).safe or (kind == "flat" and self.flat_on_padkit.safe)
        keys = [] if safe and not (traceable and self.output == "other") else [parts[:, 0]]
        if parts.shape[1] > 1 and not self.padded_targets.safe:
            keys.append(parts[:, 1])
        keys += [fault.classes(part) for fault in self.length_faults if kind in fault.kinds for part in parts.T]
        return np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].reshape(-1) if keys else None

    def padded_kind(self) -> Kind:
        """The side to pad on. Where neither is safe, `classes` keeps the batches free of padding."""
        return "left" if self.left.safe and not self.right.safe else "right"

    def _require(self, verdict: Verdict, what: str, kind: Kind) -> None:
        if verdict.safe or (not self.measured and kind == "right"):
            if verdict.reason:
                warnings.warn(f"{self.name} under {what}: {verdict.reason}.", PadkitWarning, stacklevel=4)
            return
        raise PadkitError(
            f"{self.name} does not give each example its own result under {what} ({verdict.cause}): "
            f"{verdict.reason}. {self.advice(kind)}"
        )


def layout_arguments(
    layout: Layout, verdict: Verdict, first_position: int = 0, *, mask: bool = True, cache_switch: bool = True
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if layout.kind != "flat" and mask:
        arguments["attention_mask"] = layout.real.astype(np.int64)
    if verdict.positions:
        arguments["position_ids"] = layout.positions(first_position)
    if verdict.boundaries:
        arguments |= layout.boundaries()
    if verdict.example_numbers:
        arguments["seq_idx"] = layout.example_numbers()
    if layout.kind == "flat" and cache_switch:
        # Transformers looks for boundaries in the positions only where there is no mask and no cache.
        arguments["use_cache"] = False
    return arguments


# What is assumed where no model is given: a decoder whose positions start at 0.
ASSUMED_VERDICTS: dict[Kind, Verdict] = {
    "right": Verdict(),
    "left": Verdict(positions=True),
    "flat": Verdict(positions=True, boundaries=True),
}
