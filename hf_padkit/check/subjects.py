"""What is checked: a model, any other module or a function, each with its examples. No layout code is used."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import torch
from torch import nn
from transformers import FeatureExtractionMixin, PreTrainedTokenizerBase, ProcessorMixin

from hf_padkit.check.batches import Array, Fields, PlacedBatch, Span, padded, piece_of
from hf_padkit.check.report import LAYOUT_CASES, USUAL_CASES
from hf_padkit.check.results import Result, WrongCountError, on_the_cpu, results_in
from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.errors import PadkitError, describe
from hf_padkit.layout.record import Kind
from hf_padkit.models.introspection import device_of, has_fixed_frames, main_output, setting_of, takes
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.restoring import as_if_fresh
from hf_padkit.rows.fields import IGNORED, INPUT_NAMES
from hf_padkit.rows.media.images import CROSS_MASK, Images
from hf_padkit.rows.tokenizing import text_part
from hf_padkit.tasks import Task

Collate = Callable[[list[Any]], object]
Forward = Callable[[Any, Any], object]
Preprocessor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | FeatureExtractionMixin | None
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class CheckedExample:
    number: int
    """The place among the inputs."""
    length: int
    inputs: dict[str, Array] = field(default_factory=dict)
    labels: dict[str, Array] = field(default_factory=dict)
    own_labels: bool = False
    """Whether the labels are the user's, and not made up."""
    images: Images | None = None
    raw: object = None
    """The row as it was given, for the user's code to read."""

    @cached_property
    def pixels(self) -> dict[str, Array]:
        """The fields of its images, as in a batch of this example alone."""
        return self.images.load() if self.images else {}

    def cells(self, labelled: bool) -> dict[str, Array]:
        return self.inputs | (self.labels if labelled else {})

    def row(self, labelled: bool) -> dict[str, object]:
        """A fresh copy, as a dataset would hold it."""
        return {
            name: cell.copy() if name.startswith("input_") and cell.dtype.kind == "f" else cell.tolist()
            for name, cell in self.cells(labelled).items()
        } | deepcopy(self.pixels)

    def for_a_collator(self, labelled: bool) -> object:
        """Return the row that a collator of the user's gets."""
        if self.raw is not None:
            return deepcopy(self.raw)
        row = self.row(labelled)
        row.pop("decoder_input_ids", None)
        if "input_ids" in row:
            row.setdefault("attention_mask", np.ones_like(row["input_ids"]).tolist())
        return row

    def single(self, labelled: bool = False) -> dict[str, torch.Tensor]:
        """With a batch axis. No padding code is involved."""
        cells = {name: cell[None] for name, cell in self.cells(labelled).items()} | self.pixels
        return {name: torch.tensor(cell) for name, cell in cells.items()}

    def keeping(self, places: Array) -> Self:
        """Only these tokens, and no labels."""
        inputs = {
            name: cell[places] if cell.shape[:1] == (self.length,) else cell for name, cell in self.inputs.items()
        }
        return replace(self, inputs=inputs, length=len(places), labels={})


@dataclass(frozen=True)
class Subject(ABC):
    """All that a comparison needs: a way to run an example alone, and a way to run a batch and divide its output."""

    model: Any
    """The modules that run. Their rounding is the noise floor."""
    examples: list[CheckedExample]
    notes: list[str] = field(default_factory=list, kw_only=True)

    kind: ClassVar[str] = "model"
    """The report's `environment["subject"]`."""

    @abstractmethod
    def usual_cases(self) -> Sequence[str]: ...

    @abstractmethod
    def single(self, member: int) -> Any:
        """Return the inputs of one example alone."""

    @abstractmethod
    def run(self, inputs: Any) -> Any:
        """Return an output with one row for each row of the inputs."""

    def why_not(self, case: str) -> str | None:
        """Return why a case does not apply to this kind of subject."""
        return None

    def alone(self, member: int) -> Any:
        output = self.run(self.single(member))
        is_squeezed = isinstance(output, torch.Tensor) and output.shape[:1] != (1,)
        return output if is_squeezed else output[0]

    def piece(self, output: Any, span: Span, batch: PlacedBatch, alone: Any) -> Any:
        """Return one example's part of a batch's output."""
        return piece_of(output, span, batch, alone)

    @property
    def members(self) -> list[int]:
        return list(range(len(self.examples)))


@dataclass(frozen=True)
class ModelSubject(Subject):
    """A model that takes its batch as keyword arguments, as those of Transformers do."""

    rules: ModelRules
    tokenizer: Preprocessor
    task: Task
    collator: Collate | None = None
    forward: Forward | None = None

    def usual_cases(self) -> Sequence[str]:
        # A `forward` of the user's own is written for one layout.
        return USUAL_CASES if self.forward is None else ["collator" if self.collator else "right_padding"]

    def why_not(self, case: str) -> str | None:
        applies = self.forward is None or case in (*LAYOUT_CASES, "collator", "accelerate")
        return None if applies else "With forward=, only its output is checked."

    @cached_property
    def all_collated(self) -> tuple[object, bool]:
        return self._collated(self.examples)

    def collated(self, members: Sequence[int]) -> tuple[object, bool]:
        """What the user's collator returns, and whether it was handed labels."""
        if list(members) == self.members:
            return self.all_collated
        return self._collated([self.examples[member] for member in members])

    def _collated(self, examples: Sequence[CheckedExample]) -> tuple[object, bool]:
        assert self.collator is not None
        # Labels are tried first where they are the user's, or where a collator would pad them.
        pads_labels = self.task.labels in ("targets", "tags") and not self.task.masks_tokens
        labels_first, errors = examples[0].own_labels or pads_labels, []
        for labelled in (labels_first, not labels_first):
            try:
                return self.collator([example.for_a_collator(labelled) for example in examples]), labelled
            except Exception as error:
                errors.append(error)
        raise PadkitError(f"The collator fails with {describe(errors[0])}.") from errors[0]

    @property
    def reads_text(self) -> bool:
        return self.rules.input_name == "input_ids"

    @property
    def sees_images(self) -> bool:
        return any(example.images for example in self.examples)

    @property
    def image_processor(self) -> Preprocessor:
        """Encoded rows need no tokenizer, but padkit measures a model with images of the processor's making."""
        return self.tokenizer if self.sees_images else None

    def rules_of(self, members: Iterable[int]) -> ModelRules:
        if not any(self.examples[at].images for at in members):
            return self.rules
        return rules_for(self.model, ()).for_images()  # the cases have measured more with images since

    @property
    def end_token(self) -> int | None:
        of_the_tokenizer = getattr(text_part(self.tokenizer), "eos_token_id", None)
        return self.first_embedded(of_the_tokenizer, *np.ravel(setting_of(self.model, "eos_token_id")))

    @property
    def tokenizers_pad(self) -> int | None:
        return self.first_embedded(getattr(text_part(self.tokenizer), "pad_token_id", None))

    def first_embedded(self, *tokens: int | None) -> int | None:
        size = self.rules.vocab_size or np.inf
        return next((int(token) for token in tokens if token is not None and 0 <= token < size), None)

    @property
    def fixed_frames(self) -> bool:
        return has_fixed_frames(self.model)

    def time_axis(self, name: str) -> int:
        return -2 if name == "input_features" and not self.fixed_frames else -1

    def rows(self, members: Iterable[int], *, labelled: bool = False) -> list[dict[str, Any]]:
        return [self.examples[member].row(labelled) for member in members]

    def single(self, member: int, *, labelled: bool = False) -> dict[str, torch.Tensor]:
        return self.examples[member].single(labelled)

    def call(self, function: Callable[..., _Result], inputs: Fields, **options: object) -> _Result:
        """Pass the inputs on the model's device, and keep a model that adapts to lengths from remembering them."""
        device = device_of(self.model)
        moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
        if not self.reads_text:
            moved[self.rules.input_name] = moved[self.rules.input_name].to(dtype_of(self.model))
        with as_if_fresh(self.model) if self.rules.length_faults else nullcontext():
            return function(**moved, **options)

    def run(self, inputs: Fields) -> torch.Tensor:
        return self.call(lambda **batch: _output_of(self.model, self.forward, batch), inputs)

    def loss(self, inputs: Fields) -> torch.Tensor:
        outputs = self.call(self.model, inputs)
        loss: torch.Tensor = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        return loss.reshape(())

    def token_text(self, token: int) -> str | None:
        tokenizer = text_part(self.tokenizer)
        return tokenizer.decode([token]) if hasattr(tokenizer, "decode") else None


@dataclass(frozen=True)
class CodeSubject(Subject):
    """Code of the user's that makes its own batches. Alone means in a batch of one, which has no padding."""

    @abstractmethod
    def batch(self, members: Sequence[int]) -> PlacedBatch: ...

    def with_other_filler(self, batch: PlacedBatch) -> PlacedBatch | None:
        """Return the batch with other values in its padding, or None where the padding cannot be reached."""
        return None

    def rows(self, members: Iterable[int]) -> list[Any]:
        return [deepcopy(self.examples[member].raw) for member in members]


@dataclass(frozen=True)
class FunctionSubject(CodeSubject):
    """Any function from a list of inputs to one result for each."""

    function: Callable[[list[Any]], object]
    kind = "function"

    def usual_cases(self) -> Sequence[str]:
        return ["function"]

    def single(self, member: int) -> list[Any]:
        return self.rows([member])

    def batch(self, members: Sequence[int]) -> PlacedBatch:
        return _one_in_each_row(self.rows(members), members)

    def run(self, inputs: list[Any]) -> list[Result]:
        return results_in(self.function(deepcopy(inputs)), len(inputs))

    def piece(self, output: list[Result], span: Span, batch: PlacedBatch, alone: Result) -> Result:
        return output[span.row]


@dataclass(frozen=True)
class ModuleSubject(CodeSubject):
    """Any module. Only the user's collator knows its rows, and only the user's `forward` its batches."""

    collator: Collate
    forward: Forward | None

    def usual_cases(self) -> Sequence[str]:
        return ["collator"]

    def why_not(self, case: str) -> str | None:
        return None if case in ("collator", "accelerate") else "Only the collator knows how to batch for this module."

    def single(self, member: int) -> Any:
        return self.collator(self.rows([member]))

    def batch(self, members: Sequence[int]) -> PlacedBatch:
        try:
            inputs = self.collator(self.rows(members))
        except Exception as error:
            raise PadkitError(f"The collator fails on {len(members)} rows with {describe(error)}.") from error
        if (found := self._sequences(members, inputs)) is None:
            return _one_in_each_row(inputs, members)
        (together, singles), spans = found, []
        for row, (member, single) in enumerate(zip(members, singles, strict=True)):
            start = together.shape[1] - len(single)
            head, tail = together[row, : len(single)], together[row, start:]
            on_the_left = torch.equal(tail, single) and not torch.equal(head, single)
            spans.append(Span(member, row, start if on_the_left else 0, len(single)))
        return PlacedBatch(inputs, spans, (len(members), together.shape[1]))

    def with_other_filler(self, batch: PlacedBatch) -> PlacedBatch | None:
        """The padding then holds the longest example's steps."""
        inputs = self.collator(self.rows(batch.members))
        if (found := self._sequences(batch.members, inputs)) is None:
            return None
        sequences, padding = found[0], ~batch.real
        sequences[padding] = sequences[batch.by_length[-1].row].clone().expand_as(sequences)[padding]
        return replace(batch, inputs=inputs)

    def run(self, inputs: object) -> torch.Tensor:
        on_its_device = inputs.to(device_of(self.model)) if hasattr(inputs, "to") else inputs
        return _output_of(self.model, self.forward, on_its_device)

    def piece(self, output: torch.Tensor, span: Span, batch: PlacedBatch, alone: torch.Tensor) -> torch.Tensor:
        if output.shape[:1] == batch.shape[:1]:
            return piece_of(output, span, batch, alone)
        if len(batch.spans) > 1:
            raise WrongCountError(f"For {len(batch.spans)} examples, forward returned the shape {list(output.shape)}.")
        return output  # a `forward` may squeeze the batch axis away

    def _sequences(self, members: Sequence[int], inputs: object) -> tuple[torch.Tensor, list[torch.Tensor]] | None:
        """Return the batch's first tensor that is wider than in some batch of one, and each example's own."""
        batches = [inputs, *map(self.single, members)]
        leaves = (tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch) for batch in batches)
        for together, *singles in zip(*leaves, strict=False):
            if all(isinstance(leaf, torch.Tensor) and leaf.ndim > 1 for leaf in (together, *singles)):
                widths = [single.shape[1] for single in singles]
                if len(together) == len(members) and min(widths) < together.shape[1] >= max(widths):
                    return together, [single[0] for single in singles]
        return None


def _one_in_each_row(inputs: object, members: Sequence[int]) -> PlacedBatch:
    return PlacedBatch(inputs, [Span(member, row, 0, 1) for row, member in enumerate(members)], (len(members), 1))


def _output_of(model: nn.Module, forward: Forward | None, batch: object) -> torch.Tensor:
    if forward is not None:
        return on_the_cpu(main_output(forward(model, batch)))
    return on_the_cpu(main_output(model(**batch) if isinstance(batch, Mapping) else model(batch)))


def placed(subject: ModelSubject, members: Sequence[int], kind: Kind, inputs: Fields) -> PlacedBatch:
    """`inputs` as a batch of `members`, which must lie where this kind of layout puts them."""
    examples, name = [subject.examples[member] for member in members], subject.rules.input_name
    rows, width = len(inputs[name]), inputs[name].shape[subject.time_axis(name)]
    lengths = [example.length for example in examples]
    if kind == "flat":
        targets = [len(example.inputs.get("decoder_input_ids", ())) for example in examples]
        places = zip(members, accumulate([0, *lengths]), lengths, accumulate([0, *targets]), strict=False)
        spans = [Span(member, 0, start, length, target) for member, start, length, target in places]
    else:
        starts = [width - length if kind == "left" else 0 for length in lengths]
        spans = list(map(Span, members, range(len(members)), starts, lengths))
    return PlacedBatch(dict(inputs), spans, (rows, width))


def by_hand(
    subject: ModelSubject, members: Sequence[int], kind: Kind, *, labelled: bool = False, pad_id: int | None = None
) -> PlacedBatch:
    """Return the plainest batch of this kind, without positions: padded with a mask, or joined without one."""
    rows = [subject.examples[member].cells(labelled) for member in members]
    pad_id = subject.first_embedded(pad_id, subject.rules.pad_id, subject.tokenizers_pad, subject.end_token) or 0
    fills = {"input_ids": pad_id, "decoder_input_ids": pad_id, "labels": IGNORED}
    inputs, targets = {}, ("decoder_input_ids", "labels") if subject.rules.encoder_decoder else ()
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row[name] if name in row else np.zeros_like(row["input_ids"]) for row in rows]
        if kind != "flat":
            left = kind == "left" and name not in targets
            axis = subject.time_axis(name) if name in INPUT_NAMES or subject.task.has_choices else 0
            inputs[name] = padded(cells, fills.get(name, 0), left=left, axis=axis)
        elif name != "attention_mask":
            inputs[name] = torch.tensor(np.concatenate(cells))[None]
    shown = [subject.examples[member].pixels for member in members if subject.examples[member].images]
    for name in shown[0] if shown else ():
        parts = [part for pixels in shown for part in pixels[name]]
        filled = np.zeros((len(parts), *np.max([part.shape for part in parts], 0).astype(int)), parts[0].dtype)
        for at, part in enumerate(parts):
            filled[at : at + 1][slice(None), *map(slice, part.shape)] = part
            if kind == "left" and name == CROSS_MASK:
                filled[at] = np.roll(filled[at], -len(part), 0)
        inputs[name] = torch.tensor(filled)
    return placed(subject, members, kind, inputs)


def at_its_best(subject: ModelSubject, members: Sequence[int], kind: Kind) -> PlacedBatch:
    """A batch by hand with all that might help the model: positions, and for a flat row no cache."""
    batch, rules = by_hand(subject, members, kind), subject.rules_of(members)
    if kind == "flat":
        batch = batch.changed(use_cache=False if rules.takes_use_cache else None)
    might_help = kind != "right" and rules is subject.rules and takes(subject.model, "position_ids")
    wants_positions = (rules.verdict(kind).positions or might_help) and "position_ids" not in batch.inputs
    if wants_positions and subject.reads_text and not rules.encoder_decoder:
        positions = batch.positions(rules.first_position)
        if (ids := batch.inputs["input_ids"]).ndim == 3:
            positions = positions[:, None].expand_as(ids).contiguous()
        return batch.changed(position_ids=positions)
    return batch


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
