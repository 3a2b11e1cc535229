"""What one model allows, as plain values that hold no reference to it."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.layout.record import KIND_NAMES, Kind, Layout
from hf_padkit.models.length_dependence import LengthFault
from hf_padkit.rows.field_table import FieldTable
from hf_padkit.rows.ragged import Array, Ragged
from hf_padkit.tasks import Task


@dataclass(frozen=True)
class Verdict:
    """A trial's outcome: whether every example got its own result, and what the model had to be passed for that."""

    cause: str | None = None
    """This is one of the checker's causes, or None where the trial passed. "unknown" means that it could not run."""
    reason: str = ""
    """This says why the trial failed. On a trial that passed, it is a caveat."""
    positions: bool = False
    boundaries: bool = False
    example_numbers: bool = False
    needs_pad_id: bool = False
    """The model finds the padding by its own pad id, so no other filler will do."""
    unsafe_tokens: tuple[int, ...] = ()
    """The trial fails only where a row holds one of these special tokens."""
    lasting: bool = True
    """False where a passing error, such as running out of memory, stopped the trial. That is not remembered."""

    @property
    def safe(self) -> bool:
        return self.cause is None


Sequences = Literal["sources", "targets"]
"""A decoder-only model has only sources."""


@dataclass(frozen=True)
class TokenRole:
    """The probe has seen what a module is given. Its shape alone could not tell sources from targets."""

    sequences: Sequences
    flattened: bool
    """It takes `[rows * width, ...]`, as experts do, in place of `[rows, width, ...]`."""


NOT_TRIED = Verdict("unknown", "it was not measured")


def _verdict_of(trial: str) -> Verdict:
    return property(lambda rules: rules.verdict(trial))  # type: ignore[return-value]


@dataclass(frozen=True)
class ModelRules:
    """This is a snapshot. `rules_for` returns a new one when more has been measured."""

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
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """They are kept under the names of their trials. What has not been tried counts as unsafe."""
    measured: bool = False
    first_position: int = 0
    hard_limit: int | None = None
    takes_mask: bool = True
    takes_use_cache: bool = True
    logit_count: int = 0
    logit_scale: float = 1
    logit_cap: float | None = None
    logit_bias: str | None = None
    """The model scales its head's output, caps it, and adds the weight or buffer of this name."""
    token_wise: Mapping[str, TokenRole] = field(default_factory=dict)
    """These modules treat tokens one by one. `module_key` gives their keys."""

    equal = _verdict_of("equal")
    right = _verdict_of("right")
    left = _verdict_of("left")
    flat = _verdict_of("flat")
    flat_on_padkit = _verdict_of("flat_on_padkit")
    padded_targets = _verdict_of("padded_targets")
    prefix_tree = _verdict_of("prefix_tree")
    sparse_head = _verdict_of("sparse_head")

    @property
    def lasting(self) -> bool:
        """False where a passing error has stopped a trial, so that these rules must not be kept."""
        return all(verdict.lasting for verdict in self.verdicts.values())

    def verdict(self, trial: str) -> Verdict:
        return self.verdicts.get(trial, NOT_TRIED)

    def with_verdicts(self, verdicts: Mapping[str, Verdict]) -> "ModelRules":
        return replace(self, verdicts={**self.verdicts, **verdicts})

    def with_images(self, trial: str) -> Verdict:
        return self.verdict(f"{trial} with images")

    def for_images(self) -> "ModelRules":
        """The rules of a batch that holds images. Until one has been tried, the model numbers its positions itself."""
        untried = Verdict("unknown", "it was not measured with images, for which it needs the model's processor")
        assumed = dict.fromkeys(("flat", "flat_on_padkit", "prefix_tree"), untried)
        assumed |= {"right": replace(self.right, positions=False), "left": self.verdict("left_without_positions")}
        tried = {name: self.with_images(name) for name in assumed if self.with_images(name).cause != "unknown"}
        verdicts = assumed | tried
        return self.with_verdicts(verdicts | {"equal": verdicts["right"]})

    def unsafe_token_in(self, verdict: Verdict, sequences: Iterable[Array]) -> int | None:
        """Finds a token of these rows for which the verdict does not hold. A BOS or an EOS may stand at the ends."""
        for ids in sequences if verdict.unsafe_tokens else ():
            inside = np.append(ids[1:-1], [token for token in (ids[0], ids[-1]) if token == self.pad_id])
            if len(found := inside[np.isin(inside, verdict.unsafe_tokens)]):
                return int(found[0])
        return None

    def filler(self, preferred: int | None) -> int:
        """The id to pad with: `preferred` (the tokenizer's), unless the model needs its own or cannot embed it."""
        if self.right.needs_pad_id or self.left.needs_pad_id:
            return self.pad_id or 0
        if self.pad_id is not None and (self.encoder_decoder or not self.measured):
            return self.pad_id
        if preferred is not None and (self.vocab_size is None or preferred < self.vocab_size):
            return preferred
        return self.pad_id or 0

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

    def require_safe_tokens(self, layout: Layout, table: FieldTable) -> None:
        verdict = self.verdict(layout.kind)
        if not verdict.unsafe_tokens or not (layout.kind == "flat" or layout.has_padding):
            return
        masks = Ragged(table.tokens.get("attention_mask", table.inputs.values >= 0) != 0, table.lengths).rows()
        for number, ids, real in zip(table.numbers, table.inputs.rows(), masks, strict=True):
            if (token := self.unsafe_token_in(verdict, [ids[real]])) is not None:
                raise PadkitError(
                    f"Row {number} holds the special token {token}, and {self.name} does not give such a row its own "
                    f"result under {KIND_NAMES[layout.kind]} (examples_leak). {self.advice(layout.kind)}"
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

    def max_new_tokens(self, prompt_length: int, allowed: int) -> int:
        """How many of `allowed` fit a decoder's hard limit. The last token needs no position."""
        return (
            allowed
            if self.encoder_decoder or not self.hard_limit
            else min(allowed, self.hard_limit - prompt_length + 1)
        )

    def padded_kind(self) -> Kind:
        """Gives the side to pad on, which is the right one unless only the left is safe."""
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
