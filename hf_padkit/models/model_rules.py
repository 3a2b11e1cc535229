"""What one model allows, as plain values that hold no reference to it."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import KIND_NAMES, Batch, Kind, Layout
from hf_padkit.models.length_dependence import LengthFault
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


_NOT_TRIED = Verdict("unknown", "it was not measured")


def _verdict_of(trial: str) -> Verdict:
    return property(lambda rules: rules.verdict(trial))  # type: ignore[return-value]


@dataclass
class ModelRules:
    name: str
    task: Task
    encoder_decoder: bool
    input_name: str
    attention: str | None
    vocab_size: int | None
    pad_id: int | None
    length_faults: tuple[LengthFault, ...]
    shifts_labels: bool
    """The loss scores token i + 1 at position i, so an example's first label is never used."""
    output: Literal["tokens", "targets", "example", "other"]
    """What the main output's second axis runs over."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """By the names of the trials that have run. What has not been tried counts as unsafe."""
    measured: bool = False
    first_position: int = 0
    hard_limit: int | None = None
    takes_mask: bool = True
    takes_use_cache: bool = True
    logit_count: int = 0
    logit_scale: float = 1
    logit_cap: float | None = None
    logit_bias: str | None = None
    """With the two above, what the model does to its head's output. This is the name of a weight or buffer."""

    equal = _verdict_of("equal")
    right = _verdict_of("right")
    left = _verdict_of("left")
    flat = _verdict_of("flat")
    flat_on_padkit = _verdict_of("flat_on_padkit")
    padded_targets = _verdict_of("padded_targets")
    prefix_tree = _verdict_of("prefix_tree")
    sparse_head = _verdict_of("sparse_head")

    def verdict(self, trial: str) -> Verdict:
        return self.verdicts.get(trial, _NOT_TRIED)

    def with_images(self, trial: str) -> Verdict:
        return self.verdict(f"{trial} with images")

    def for_images(self) -> "ModelRules":
        """The rules of a batch that holds images. Until one has been tried, the model numbers its positions itself."""
        untried = Verdict("unknown", "it was not measured with images, for which it needs the model's processor")
        assumed = dict.fromkeys(("flat", "flat_on_padkit", "prefix_tree"), untried)
        assumed |= {"right": replace(self.right, positions=False), "left": self.verdict("left_without_positions")}
        tried = {name: self.with_images(name) for name in assumed if self.with_images(name).cause != "unknown"}
        verdicts = self.verdicts | assumed | tried
        return replace(self, verdicts=verdicts | {"equal": verdicts["right"]})

    def filler(self, preferred: int | None) -> int:
        """The id to pad with: `preferred` (the tokenizer's), unless the model needs its own or cannot embed it."""
        if self.right.needs_pad_id or self.left.needs_pad_id:
            return self.pad_id or 0
        if self.pad_id is not None and (self.encoder_decoder or not self.measured):
            return self.pad_id
        if preferred is not None and (self.vocab_size is None or preferred < self.vocab_size):
            return preferred
        return self.pad_id or 0

    def arguments(self, layout: Layout, verdict: Verdict | None = None) -> Batch:
        """What the model needs beside the ids to keep the examples of `layout` apart. Arrays are NumPy's."""
        on_padkit = layout.kind == "flat" and not self.flat.safe
        if layout.shared is not None:
            verdict = Verdict(positions=True)
        verdict = verdict or (self.flat_on_padkit if on_padkit else self.verdict(layout.kind))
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
            if fault.affects(layout):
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

    def classes(self, kind: Kind, parts: Ints, *, traceable: bool = False) -> Ints | None:
        """Labels examples so that those with one label can safely share a batch. None where all can.

        `parts` are the examples' lengths, with those of their targets. `traceable` also keeps padding away from
        outputs that could not be cut back to their example afterwards.
        """
        safe = self.verdict(kind).safe or (kind == "flat" and self.flat_on_padkit.safe)
        if not (safe or self.equal.safe) or any(fault.across_rows for fault in self.length_faults):
            return np.arange(len(parts))
        keys = [] if safe and not (traceable and self.output == "other") else [parts[:, 0]]
        if self.encoder_decoder and parts.shape[1] > 1 and not self.padded_targets.safe:
            keys.append(parts[:, 1])
        keys += [fault.classes(part) for fault in self.length_faults if kind in fault.kinds for part in parts.T]
        return np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].reshape(-1) if keys else None

    def most_new_tokens(self, prompt_length: int, allowed: int) -> int:
        """How many of `allowed` fit a decoder's hard limit. The last token needs no position."""
        return (
            allowed
            if self.encoder_decoder or not self.hard_limit
            else min(allowed, self.hard_limit - prompt_length + 1)
        )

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
) -> Batch:
    arguments: Batch = {}
    # In a prefix tree, the full mask stops Transformers from taking each jump in the positions for a new example.
    if (layout.kind != "flat" or layout.shared is not None) and mask:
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
