"""Checked rows, held field by field, so that every step works on the whole batch at once."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt

from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import SPAN_FIELDS, Row
from hf_padkit.rows.media.images import IMAGES, Images
from hf_padkit.rows.ragged import Array, Ragged, join
from hf_padkit.tasks import LabelKind


@dataclass(frozen=True)
class Schema:
    """The part that each field plays. It travels with prepared examples, since a subset's shapes may not tell."""

    input_name: str
    labels: LabelKind | None
    choices: int
    tokens: tuple[str, ...]
    targets: tuple[str, ...]
    fixed: tuple[str, ...]


class Example(Row):
    """One prepared row: NumPy arrays under the names that the model takes, and its `Images` if it has any."""

    schema: Schema
    adapter: str | None = None
    """The row names this adapter of a PEFT model."""
    number: int = 0
    """It comes from the row of this number."""
    document: int | None = None
    """It has this place among the documents of a packed row."""
    is_a_branch: bool = False
    """Whether it is one of the branches of a chat."""
    family: int = 0
    """Only examples of one family may share their beginnings."""
    unread: Collection[str] = ()
    """The fields that never reach the model, and so have no part in its states."""
    kept: range | None = None
    """Only these tokens of a window get their results from it."""

    def part(self, tokens: slice | Ints) -> "Example":
        part = Example(self | {name: self[name][tokens] for name in self.schema.tokens})
        vars(part).update(vars(self))
        return part

    def without(self, names: Container[str]) -> "Example":
        """`names` are fields with a value for each token."""
        rest = Example({name: cell for name, cell in self.items() if name not in names})
        vars(rest).update(vars(self))
        rest.schema = replace(self.schema, tokens=tuple(name for name in self.schema.tokens if name not in names))
        return rest


@dataclass
class FieldTable:
    input_name: str
    lengths: Ints
    """One for each sequence: a multiple-choice row has one for each choice."""
    numbers: Sequence[int]
    """The row number that errors give for each sequence."""
    choices: int = 0
    labels: LabelKind | None = None
    tokens: dict[str, Array] = field(default_factory=dict)
    """Fields with a value for each token, end to end. `attention_mask` is here only if a row masks something."""
    targets: dict[str, Ragged] = field(default_factory=dict)
    """Fields that run along the decoder's tokens."""
    fixed: dict[str, Array] = field(default_factory=dict)
    """Fields of one shape, a row for each example."""
    images: list[Images | None] = field(default_factory=list)
    """For each row. Empty where no row has any."""

    @property
    def inputs(self) -> Ragged:
        return Ragged(self.tokens[self.input_name], self.lengths)

    @property
    def row_numbers(self) -> Sequence[int]:
        return self.numbers[:: self.choices or 1]

    @property
    def schema(self) -> Schema:
        names = tuple(self.tokens), tuple(self.targets), tuple(self.fixed)
        return Schema(self.input_name, self.labels, self.choices, *names)

    def own_padding(self) -> tuple[Ints, Ints]:
        """How many masked tokens each sequence brings before its first real token, and after its last."""
        masks = Ragged(self.tokens["attention_mask"] != 0, self.lengths).rows()
        return np.array([mask.argmax() for mask in masks]), np.array([mask[::-1].argmax() for mask in masks])

    def within_own_padding(self) -> npt.NDArray[np.bool_]:
        """True from the first real token of each sequence to its last."""
        before, after = self.own_padding()
        place = np.arange(self.lengths.sum()) - np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)
        return (place >= np.repeat(before, self.lengths)) & (place < np.repeat(self.lengths - after, self.lengths))

    def without_own_padding(self) -> "FieldTable":
        return self.keeping(self.within_own_padding()) if "attention_mask" in self.tokens else self

    def keeping(self, kept: npt.NDArray[np.bool_]) -> "FieldTable":
        """Only the tokens at `kept`, in every aligned field. Answer spans move with their tokens."""
        rows = Ragged(kept, self.lengths).rows()
        tokens = {name: values[kept] for name, values in self.tokens.items()}
        if "attention_mask" in tokens and tokens["attention_mask"].all():
            del tokens["attention_mask"]
        fixed = dict(self.fixed)
        if all(name in fixed for name in SPAN_FIELDS):
            starts, ends = (fixed[name] for name in SPAN_FIELDS)
            spans = [_moved_span(*span) for span in zip(rows, starts.ravel(), ends.ravel(), strict=True)]
            fixed |= dict(zip(SPAN_FIELDS, np.array(spans).T.reshape(2, *starts.shape), strict=True))
        images = [one and one.keeping(row) for one, row in zip(self.images, rows, strict=False)]
        return replace(self, lengths=np.array([row.sum() for row in rows]), tokens=tokens, fixed=fixed, images=images)

    def examples(self) -> list[Example]:
        fields: Row = {name: Ragged(values, self.lengths).rows() for name, values in self.tokens.items()}
        if count := self.choices:
            fields = {
                name: [rows[at : at + count] for at in range(0, len(rows), count)] for name, rows in fields.items()
            }
        fields |= {name: ragged.rows() for name, ragged in self.targets.items()} | self.fixed
        schema = self.schema
        examples = [Example(zip(fields, cells, strict=True)) for cells in zip(*fields.values(), strict=True)]
        for example in examples:
            example.schema = schema
        for example, images in zip(examples, self.images, strict=False):
            example.update({IMAGES: images} if images else {})
        return examples


def table_of(examples: Sequence[Row]) -> FieldTable | None:
    """The inverse of `FieldTable.examples`. None unless the examples were prepared alike and have kept their fields."""
    schema: Schema | None = getattr(examples[0], "schema", None)
    if schema is None:
        return None
    names = {*schema.tokens, *schema.targets, *schema.fixed}
    if any(getattr(example, "schema", None) != schema or example.keys() - {IMAGES} != names for example in examples):
        return None

    def sequences(name: str) -> list[Array]:
        cells = [example[name] for example in examples]
        return [choice for cell in cells for choice in cell] if schema.choices else cells

    axis = 0 if schema.tokens else -1
    lengths = np.array([np.shape(sequence)[axis] for sequence in sequences(schema.input_name)], dtype=np.int64)
    tokens = {name: np.concatenate(sequences(name)) for name in schema.tokens}
    if "attention_mask" in tokens and tokens["attention_mask"].all():
        del tokens["attention_mask"]
    return FieldTable(
        schema.input_name,
        lengths,
        [index // (schema.choices or 1) for index in range(len(lengths))],
        schema.choices,
        schema.labels,
        tokens,
        {name: join([example[name] for example in examples]) for name in schema.targets},
        {name: np.array([example[name] for example in examples]) for name in schema.fixed},
        images if any(images := [example.get(IMAGES) for example in examples]) else [],
    )


def _moved_span(kept: npt.NDArray[np.bool_], start: int, end: int) -> tuple[int, int]:
    """Where an answer lies among the `kept` tokens. One that was cut points at the first token: "no answer"."""
    if start < 0 or end < 0:
        return start, end
    if max(start, end) >= len(kept) or not kept[start : end + 1].all():
        return 0, 0
    return int(kept[:start].sum()), int(kept[:end].sum())
