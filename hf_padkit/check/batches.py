"""A batch with the place of each example in it, and batches built by hand, without padkit's padding code."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hf_padkit.check.examples import time_axis
from hf_padkit.check.subject import Array, Subject
from hf_padkit.layout.record import Kind
from hf_padkit.models.anatomy import takes
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.tokenizing import text_part

LABEL_FIELDS = ("labels", "label", "shift_labels", "start_positions", "end_positions")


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
class Batch:
    inputs: Any
    spans: list[Span]
    shape: tuple[int, int]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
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
    def in_order(self) -> bool:
        return self.spans == sorted(self.spans, key=lambda span: (span.row, span.start))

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

    def changed(self, **fields: Any) -> Self:
        """The same batch with other fields. None removes one."""
        return replace(self, inputs={name: cell for name, cell in (self.inputs | fields).items() if cell is not None})

    def without_labels(self) -> Self:
        return self.changed(**dict.fromkeys(LABEL_FIELDS))


def placed(subject: Subject, members: Sequence[int], kind: Kind, inputs: Mapping[str, Any]) -> Batch:
    """`inputs` as a batch of `members`, which must lie where this kind of layout puts them."""
    examples, name = [subject.examples[member] for member in members], subject.rules.input_name
    rows, width = len(inputs[name]), inputs[name].shape[time_axis(subject.model, name)]
    lengths = [example.length for example in examples]
    if kind == "flat":
        targets = [len(example.inputs.get("decoder_input_ids", ())) for example in examples]
        places = zip(members, accumulate([0, *lengths]), lengths, accumulate([0, *targets]), strict=False)
        spans = [Span(member, 0, start, length, target) for member, start, length, target in places]
    else:
        spans = [
            Span(member, row, width - length if kind == "left" else 0, length)
            for row, (member, length) in enumerate(zip(members, lengths, strict=True))
        ]
    return Batch(dict(inputs), spans, (rows, width))


def by_hand(subject: Subject, members: Sequence[int], kind: Kind, *, labelled: bool = False) -> Batch:
    """The plainest batch of this kind: padded with a mask, or joined without one. It has no positions."""
    examples = [subject.examples[member] for member in members]
    rows = [example.inputs | (example.labels if labelled else {}) for example in examples]
    fills = {"input_ids": filler_of(subject), "decoder_input_ids": filler_of(subject), "labels": IGNORED}
    inputs = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row[name] if name in row else np.zeros_like(row["input_ids"]) for row in rows]
        if kind != "flat":
            left = kind == "left" and name != "decoder_input_ids"
            inputs[name] = padded(cells, fills.get(name, 0), left=left, axis=time_axis(subject.model, name))
        elif name != "attention_mask":
            inputs[name] = torch.tensor(np.concatenate(cells))[None]
    return placed(subject, members, kind, inputs)


def at_its_best(subject: Subject, members: Sequence[int], kind: Kind) -> Batch:
    """A batch by hand with all that might help the model: positions, and for a flat row no cache."""
    batch, rules = by_hand(subject, members, kind), subject.rules
    if kind == "flat":
        batch = batch.changed(use_cache=False if rules.takes_use_cache else None)
    wants_positions = rules.verdict(kind).positions or (kind != "right" and takes(subject.model, "position_ids"))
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
