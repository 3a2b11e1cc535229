"""The model under check, its examples, and batches built by hand. None of it uses padkit's layout code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import nn
from transformers import FeatureExtractionMixin, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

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

Array = npt.NDArray[Any]
Fields = Mapping[str, Any]
"""A row, or a batch as the model's keyword arguments."""
Collate = Callable[[list[Any]], object]
Forward = Callable[[Any, Any], object]
Setting = Callable[[], AbstractContextManager[object]]
Preprocessor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | FeatureExtractionMixin | None
_Result = TypeVar("_Result")


LABEL_FIELDS = ("labels", "label", "shift_labels", "start_positions", "end_positions")


@dataclass(frozen=True)
class CheckedExample:
    number: int
    """Its place among the inputs."""
    inputs: dict[str, Array]
    length: int
    labels: dict[str, Array]
    own_labels: bool
    """Whether the labels are the user's, and not made up."""
    images: Images | None = None
    raw: object = None
    """The row as it was given, for a collator that does its own tokenizing."""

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
class Subject:
    """A model that takes its batch as keyword arguments, as those of Transformers do."""

    model: PreTrainedModel
    rules: ModelRules
    examples: list[CheckedExample]
    tokenizer: Preprocessor
    task: Task
    collator: Collate | None
    forward: Forward | None

    @cached_property
    def all_collated(self) -> tuple[object, bool]:
        return self._collated(self.examples)

    def collated(self, members: Sequence[int]) -> tuple[object, bool]:
        """What the user's collator returns, and whether it was handed labels."""
        if list(members) == list(range(len(self.examples))):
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
    def numbers(self) -> list[int]:
        return [example.number for example in self.examples]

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
        own, size = getattr(text_part(self.tokenizer), "eos_token_id", None), self.rules.vocab_size or np.inf
        known = [own, *np.ravel(setting_of(self.model, "eos_token_id"))]
        return next((int(token) for token in known if token is not None and 0 <= token < size), None)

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
        """Passes the inputs on the model's device, and keeps a model that adapts to lengths from remembering them."""
        device = device_of(self.model)
        moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
        if not self.reads_text:
            moved[self.rules.input_name] = moved[self.rules.input_name].to(dtype_of(self.model))
        with as_if_fresh(self.model) if self.rules.length_faults else nullcontext():
            return function(**moved, **options)

    def run(self, inputs: Fields) -> torch.Tensor:
        return self.call(lambda **batch: _output_of(self, batch), inputs)

    def loss(self, inputs: Fields) -> torch.Tensor:
        outputs = self.call(self.model, inputs)
        loss: torch.Tensor = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        return loss.reshape(())

    def token_text(self, token: int) -> str | None:
        tokenizer = text_part(self.tokenizer)
        return tokenizer.decode([token]) if hasattr(tokenizer, "decode") else None


@dataclass(frozen=True)
class CustomSubject:
    """Any module. Only the user's collator knows its rows, and only the user's `forward` its batches."""

    model: nn.Module
    examples: list[object]
    numbers: list[int]
    collator: Collate
    forward: Forward | None

    def single(self, member: int) -> Any:
        return self.collate([member])

    def collate(self, members: Iterable[int]) -> object:
        return self.collator([deepcopy(self.examples[member]) for member in members])

    def run(self, inputs: object) -> torch.Tensor:
        return _output_of(self, inputs.to(device_of(self.model)) if hasattr(inputs, "to") else inputs)


def _output_of(subject: Subject | CustomSubject, batch: object) -> torch.Tensor:
    if subject.forward is not None:
        outputs = subject.forward(subject.model, batch)
    else:
        outputs = subject.model(**batch) if isinstance(batch, Mapping) else subject.model(batch)
    output = main_output(outputs).detach()
    return output.to("cpu", torch.promote_types(output.dtype, torch.float32))


class Span(NamedTuple):
    member: int
    """Which of the subject's examples it is."""
    row: int
    start: int
    length: int
    target_start: int = 0

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True, eq=False)
class PlacedBatch:
    """What the model is passed, and the place of each example in it."""

    inputs: Any
    spans: list[Span]
    shape: tuple[int, int]
    setting: Setting = nullcontext
    """What must hold while the model runs it."""

    @property
    def members(self) -> list[int]:
        return [span.member for span in self.spans]

    @property
    def kind(self) -> Kind:
        if len({span.row for span in self.spans}) < len(self.spans):
            return "flat"
        return "left" if any(span.start for span in self.spans) else "right"

    @property
    def lengths(self) -> list[int]:
        return [span.length for span in self.spans]

    @property
    def by_length(self) -> list[Span]:
        return sorted(self.spans, key=lambda span: span.length)

    @property
    def by_place(self) -> list[Span]:
        return sorted(self.spans, key=lambda span: (span.row, span.start))

    @property
    def in_order(self) -> bool:
        return self.spans == self.by_place

    @property
    def real(self) -> torch.Tensor:
        real = torch.zeros(self.shape, dtype=torch.bool)
        for span in self.spans:
            real[span.row, span.columns] = True
        return real

    def positions(self, first: int) -> torch.Tensor:
        positions = torch.zeros(self.shape, dtype=torch.int64)
        for span in self.spans:
            positions[span.row, span.columns] = torch.arange(span.length) + first
        return positions

    def changed(self, **fields: object) -> Self:
        """The same batch with other fields. None removes one."""
        return replace(self, inputs={name: cell for name, cell in (self.inputs | fields).items() if cell is not None})

    def without_labels(self) -> Self:
        return self.changed(**dict.fromkeys(LABEL_FIELDS))


def placed(subject: Subject, members: Sequence[int], kind: Kind, inputs: Fields) -> PlacedBatch:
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


def by_hand(subject: Subject, members: Sequence[int], kind: Kind, *, labelled: bool = False) -> PlacedBatch:
    """The plainest batch of this kind: padded with a mask, or joined without one. It has no positions."""
    rows = [subject.examples[member].cells(labelled) for member in members]
    fills = {"input_ids": filler_of(subject), "decoder_input_ids": filler_of(subject), "labels": IGNORED}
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


def at_its_best(subject: Subject, members: Sequence[int], kind: Kind) -> PlacedBatch:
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


def padded(cells: Sequence[Array], fill: float, *, left: bool = False, axis: int = -1) -> torch.Tensor:
    if np.ndim(cells[0]) == 0:
        return torch.tensor(np.stack(cells))
    width, rows = max(cell.shape[axis] for cell in cells), []
    for cell in cells:
        margins, missing = [(0, 0)] * cell.ndim, width - cell.shape[axis]
        margins[axis] = (missing, 0) if left else (0, missing)
        rows.append(np.pad(cell, margins, constant_values=fill))
    return torch.tensor(np.stack(rows))


def filler_of(subject: Subject) -> int:
    """The model's own pad id, or else what a user would pad with."""
    known = (subject.rules.pad_id, getattr(text_part(subject.tokenizer), "pad_token_id", None), subject.end_token, 0)
    return next(token for token in known if token is not None and token < (subject.rules.vocab_size or np.inf))


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
