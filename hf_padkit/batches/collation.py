"""Collation in two steps: what concerns each example alone, and then the batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Literal, Protocol, Self

import numpy as np
import torch
from torch import nn

from hf_padkit.batches.assembly import Assembly
from hf_padkit.batches.masking import Masker
from hf_padkit.batches.packing import documents_of
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch, Kind, Layout
from hf_padkit.models.introspection import head_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.branches import BRANCH_COLUMNS, each_branch, has_branches, without_branches
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.cutting import Cutter
from hf_padkit.rows.field_reading import read_aligned, read_fields, read_inputs
from hf_padkit.rows.field_table import Example, FieldTable, table_of
from hf_padkit.rows.fields import (
    ADAPTER_COLUMN,
    INPUT_NAMES,
    LABEL_NAMES,
    LABEL_ORDER,
    LOSS_MASKS,
    LOSS_WEIGHTS,
    SHIFT_LABELS,
    SPAN_FIELDS,
    Row,
    label_name_in,
)
from hf_padkit.rows.head import Head
from hf_padkit.rows.labels import Labeller
from hf_padkit.rows.lengths import LengthColumns, measure_rows
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.rows.media.images import IMAGES, Images, has_pixels, joined_images, with_token_types
from hf_padkit.rows.ragged import is_single
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.shapes import Use
from hf_padkit.rows.tokenizing import Tokenizer, length_limit, text_part
from hf_padkit.tasks import UNKNOWN_TASK, Task

Side = Literal["right", "left"]

_UNDER_A_TRAINER = "If a function of yours wraps the collator, give its Trainer remove_unused_columns=False."
_IMAGE_NAMES = frozenset({*IMAGE_COLUMNS, "pixel_values", "image_patches", "pixel_values_videos"})
_ONLY_FOR_LABELS = {*SPAN_FIELDS, *LOSS_MASKS, "special_tokens_mask", LOSS_WEIGHTS, SHIFT_LABELS}


class LayoutRule(Protocol):
    """This is what collation needs of a strategy."""

    @property
    def kind(self) -> Kind: ...

    def arguments(self, rules: ModelRules | None, layout: Layout) -> Batch: ...


@dataclass(frozen=True, kw_only=True)
class Collation:
    """UnifiedCollator's options and what is known of the model."""

    tokenizer: Tokenizer = None
    """A tokenizer, a processor or a feature extractor."""
    rules: ModelRules | None = None
    task: Task = UNKNOWN_TASK
    padding: Literal["longest", "max_length"] = "longest"
    padding_side: Side | None = None
    max_length: int | None = None
    truncation: bool = False
    pad_to_multiple_of: int | None = None
    padding_free: bool = False
    label_pad_token_id: int = -100
    pad_values: Mapping[str, float] | None = None
    mlm_probability: float = 0.15
    seed: int | None = None
    return_tensors: str = "pt"
    whole_word_mask: bool = False
    columns: Mapping[str, str] | None = None
    chats: ChatSettings = field(default_factory=ChatSettings)
    use: Use = "learn"
    """For inference no labels are made, and only a decoder's targets are kept of those given."""
    keep_own_padding: bool = False
    """Whether the padding that a row brings stays in place. Otherwise it is taken off, and the row is shorter."""
    head: Head = field(default_factory=Head)

    def bound_to(self, model: nn.Module, rules: ModelRules) -> Self:
        """Return the collation for this model. A task that was named stays, and an earlier model's gives way."""
        is_named = self.task.known and not (self.rules and self.rules.task == self.task)
        task = rules.task if rules.task.known and not is_named else self.task
        return replace(self, rules=rules, task=task, head=head_of(model))

    @property
    def side(self) -> Side:
        """The side that was asked for. Otherwise the tokenizer's, unless only the other is safe for the model."""
        if self.padding_side:
            return self.padding_side
        source = self.reader.speech.extractor or self._text
        side: Side = "left" if getattr(source, "padding_side", None) == "left" else "right"
        if self.rules is None:
            return side
        # A verdict that passes with a reason holds only in part, as where a pooler reads the first column.
        wanted = self.rules.verdict(side)
        return side if wanted.safe and not wanted.reason else self.rules.padded_kind()  # type: ignore[return-value]

    @cached_property
    def cut_at(self) -> int | None:
        """The most tokens that a row may keep. The tokenizer's limit counts only where a length is called for."""
        if limits := [limit for limit in (self.max_length, self._hard_limit) if limit]:
            return min(limits)
        return length_limit(self._text) if self.truncation or self.padding == "max_length" else None

    @property
    def seems_an_encoder(self) -> bool:
        return getattr(self._text, "cls_token", None) is not None

    def prepare(
        self, rows: Sequence[object], *, seeds: Sequence[int] | None = None, numbers: Sequence[int] | None = None
    ) -> list[Example]:
        """Encodes, checks, cuts and labels each row. `seeds` decide the masking, and errors name `numbers`.

        A packed row gives an example for each of its documents.
        """
        numbers = range(len(rows)) if numbers is None else numbers
        read: Sequence[Row] = self.reader.read(rows, numbers) if len(rows) else []
        trees = {number for row, number in zip(read, numbers, strict=True) if has_branches(row)}
        read, seeds, numbers, places = self._unpacked(read, seeds, numbers)
        # Apart, so that a row of text gets none of the fields that a batch with images would need of it.
        shown, examples = (
            [not _IMAGE_NAMES.isdisjoint(row) and _holds_images(row) for row in read],
            dict[int, Example](),
        )
        for kind in sorted(set(shown)):
            own = [at for at, one in enumerate(shown) if one == kind]
            table = self._finished(
                [read[at] for at in own], seeds and [seeds[at] for at in own], [numbers[at] for at in own]
            )
            examples.update(zip(own, table.examples(), strict=True))
        for at, adapter in enumerate(self.adapters_of(read, numbers)):
            examples[at].adapter, examples[at].number, examples[at].document = adapter, numbers[at], places[at]
            examples[at].is_a_branch = numbers[at] in trees
        return [examples[at] for at in range(len(read))]

    def adapters_of(self, rows: Sequence[object], numbers: Sequence[int]) -> list[str | None]:
        """Gives the adapter that each row names, as PEFT's `adapter_names` takes it."""
        names = [row.get(ADAPTER_COLUMN) if isinstance(row, Mapping) else None for row in rows]
        for name, number in zip(names, numbers, strict=True):
            if name is not None and self.rules and not (isinstance(name, str) and name in self.head.adapters):
                fix = f"Use one of {', '.join(map(repr, self.head.adapters))}."
                fix = fix if self.head.adapters else "Pass a PeftModel with that adapter, or remove the column."
                raise PadkitError(f"Row {number}: `{ADAPTER_COLUMN}` is {name!r:.60}, which the model lacks. {fix}")
        return names

    def lengths(self, examples: Sequence[Example]) -> Ints:
        """`[examples, parts]`, with a part for each choice, or for a decoder's targets."""
        has_decoder = self.rules.encoder_decoder if self.rules else self.task.scores != "letters"
        return measure_rows(examples, LengthColumns.of_schema(examples[0].schema, has_decoder=has_decoder))

    def table(
        self, rows: Sequence[object], *, seeds: Sequence[int] | None = None, numbers: Sequence[int] | None = None
    ) -> FieldTable:
        """What `prepare` gives, before it is split into examples."""
        numbers = range(len(rows)) if numbers is None else numbers
        return self._finished(*self._unpacked(self.reader.read(rows, numbers), seeds, numbers)[:3])

    def _unpacked(
        self, rows: Sequence[Row], seeds: Sequence[int] | None, numbers: Sequence[int]
    ) -> tuple[Sequence[Row], Sequence[int] | None, Sequence[int], Sequence[int | None]]:
        """Gives the documents, each with a seed, its row's number, and its place in that row if the row is packed."""
        documents = documents_of(rows, numbers, self.rules.first_position if self.rules else 0)
        if documents is None and all(BRANCH_COLUMNS.isdisjoint(row) for row in rows):
            return rows, seeds, numbers, [None] * len(rows)
        documents = documents or [[row] for row in rows]
        for at, (row, own, number) in enumerate(zip(rows, documents, numbers, strict=True)):
            if len(own) > 1 and (cause := self._why_not_packed(row)):
                raise PadkitError(f"Row {number} packs {len(own)} documents, but {cause}. Give each a row of its own.")
            documents[at] = [branch for document in own for branch in self._branches_of(document, number)]
        pairs = [(at, place) for at, own in enumerate(documents) for place in range(len(own))]
        return (
            [document for own in documents for document in own],
            seeds and [seeds[at] + place for at, place in pairs],
            [numbers[at] for at, _ in pairs],
            [place if len(documents[at]) > 1 else None for at, place in pairs],
        )

    def _branches_of(self, row: Row, number: int) -> list[Row]:
        return each_branch(row, number, self.label_pad_token_id) if self.use == "learn" else [without_branches(row)]

    def _why_not_packed(self, row: Row) -> str | None:
        label = row.get(label_name_in(row) or "", ())
        if self.use == "prompt":
            return "a prompt is one text"
        if self.task.feeds_a_decoder or (self.rules and self.rules.encoder_decoder):
            return "an encoder-decoder could not tell which part of the target belongs to which"
        if self.task.labels in ("example", "span") or (not self.task.known and is_single(label)):
            return "a classifier or a question-answering head gives one result for a row"
        return "padkit cannot tell which of them its images belong to" if _holds_images(row) else None

    def _finished(self, rows: Sequence[Row], seeds: Sequence[int] | None, numbers: Sequence[int]) -> FieldTable:
        table = self._read(rows, numbers)
        if self.use == "learn":
            self._labeller.finish(table)
        if self.padding_free or not self.keep_own_padding:
            table = table.without_own_padding()
        if table.input_name == "input_ids":
            table = self._cutter.apply(table) if self._cutter else table
        elif self.max_length and table.tokens:
            table = Cutter(None, self.max_length, self.truncation).apply(table)
        if self.use == "learn" and self.task.masks_tokens and table.labels is None:
            seeds = torch.randint(2**62, (len(rows),)).tolist() if seeds is None else seeds
            self._masker.apply(table, self.mlm_probability, seeds, self.label_pad_token_id)
        if self.whole_word_mask:
            table.tokens.pop("offset_mapping", None)
        return table

    def for_images(self, table: FieldTable) -> Self:
        """With the rules for this table. What plain text does not allow holds too, if some row is just that."""
        if self.rules is None:
            return self
        rules = self.rules.for_images()
        if not all(table.images):
            rules = rules.with_verdicts({name: one for name, one in self.rules.verdicts.items() if not one.safe})
        return replace(self, rules=rules)

    def joined(self, examples: Sequence[Example]) -> FieldTable:
        return table_of(examples) or self._read(examples, range(len(examples)))

    def lay_out(self, table: FieldTable, strategy: LayoutRule) -> tuple[Batch, Layout, Layout | None]:
        """The batch as NumPy arrays, with the layouts of its inputs and of its decoder's input.

        Whether the model can take this kind of layout is the caller's concern.
        """
        if (kind := strategy.kind) == "flat":
            table = table.without_own_padding()
        reads_text = table.input_name == "input_ids"
        if kind == "flat" or not table.tokens:
            layout = Layout.of(kind, table.lengths)
        else:
            layout = self._padded(kind, table.lengths, self.cut_at if reads_text else self.max_length)
        # A decoder's first token must be at its first position. For speech, the sizes asked for count samples.
        targets = {
            name: self._padded("right", target.lengths, self.cut_at)
            if reads_text
            else Layout.of("right", target.lengths)
            for name, target in table.targets.items()
        }
        first_position = self.rules.first_position if self.rules else 0
        assembly = Assembly(self._fills(), self.shifts(table), first_position, self.head.shift)
        batch = assembly.inputs(table, layout, self._arguments(table, layout, strategy)) | assembly.targets(
            table, targets
        )
        if table.images:
            batch |= joined_images(table.images, partial(layout.place, fill=0))
        return batch, layout, targets.get("decoder_input_ids") or targets.get("labels")

    def shifts(self, table: FieldTable) -> bool:
        """Whether the loss scores each label at the position before it."""
        if "labels" not in table.tokens:
            return False
        return self.rules.shifts_labels if self.rules and self.rules.task.known else table.labels == "causal"

    def _read(self, rows: Sequence[Row], numbers: Sequence[int]) -> FieldTable:
        names, learns, images = dict.fromkeys(chain.from_iterable(rows)), self.use == "learn", []
        if "input_ids" in names and (not _IMAGE_NAMES.isdisjoint(names) or self.reader.vision.is_on):
            rows = with_token_types(self.reader.vision.of_encoded_rows(rows, numbers, self.reader.advice))
            names, images = dict.fromkeys(chain.from_iterable(rows)), [row.get(IMAGES) for row in rows]
        table = read_inputs(rows, numbers, fixed_frames=self.reader.speech.fixed_frames(rows[0]) is not None)
        if any(isinstance(one, Images) for one in images):
            table.images = images
        if table.input_name == "input_ids":
            self._require_known_ids(table)
        if learns or self.task.feeds_a_decoder:
            self._labeller.read(table, rows, names, self._vocab_size)
        done = {table.input_name, "attention_mask", LABEL_ORDER, *LABEL_NAMES, *(() if learns else _ONLY_FOR_LABELS)}
        read_fields(
            table, rows, [name for name in names if name not in done], self.pad_values or (), self.head.arguments
        )
        if self.whole_word_mask and all("offset_mapping" in row for row in rows):
            table.tokens["offset_mapping"] = read_aligned(
                table, [row["offset_mapping"] for row in rows], "offset_mapping"
            )
        return table

    def _require_known_ids(self, table: FieldTable) -> None:
        ids = table.tokens["input_ids"].view(np.uint64)  # seen as unsigned, a negative id is too large as well
        if ids.max() < self._vocab_size:
            return
        del vars(self)["_vocab_size"]  # tokens may have been added since it was counted
        # A model may swap its image token for another before it embeds it.
        if (unknown := (ids >= self._vocab_size) & ~np.isin(ids, self.head.image_tokens if table.images else ())).any():
            at = unknown.argmax()
            owner = self.rules.name if self.rules and self.rules.vocab_size else "the tokenizer"
            raise PadkitError(
                f"Row {table.numbers[table.inputs.row_of(at)]}: `input_ids` holds {table.inputs.values[at]}, "
                f"outside the vocabulary of {owner} (0 to {self._vocab_size - 1}). Encode with the model's own "
                "tokenizer. After adding tokens, call model.resize_token_embeddings and then make the collator."
            )

    def _padded(self, kind: Kind, lengths: Ints, limit: int | None) -> Layout:
        if self.padding == "max_length" and limit is None:
            raise PadkitError('padding="max_length" needs a length, and the tokenizer has none. Pass max_length.')
        width = limit if self.padding == "max_length" else None
        layout = Layout.of(kind, lengths, width=width, multiple=self.pad_to_multiple_of)
        if self._hard_limit and layout.width > self._hard_limit:
            return Layout.of(kind, lengths, width=self._hard_limit)
        return layout

    def _arguments(self, table: FieldTable, layout: Layout, strategy: LayoutRule) -> Batch:
        if not table.tokens:
            return {}
        if self.rules is not None:
            rules = self.rules.for_images() if table.images else self.rules
            arguments = strategy.arguments(rules, layout)
            if "attention_mask" in table.tokens and rules.left.positions and table.own_padding()[0].any():
                arguments["position_ids"] = layout.positions(rules.first_position)
            return arguments
        if table.input_name != "input_ids":
            return layout.mask() if self.reader.speech.takes_mask else {}
        if layout.kind == "flat" and table.images:
            raise PadkitError("Whether images allow a padding-free row depends on the model. Pass model=.")
        is_plain_decoder = not (self.seems_an_encoder or table.images or table.targets or self.task.feeds_a_decoder)
        return strategy.arguments(None, layout) if is_plain_decoder or layout.kind != "left" else layout.mask()

    def _fills(self) -> dict[str, float]:
        pad_id = getattr(self._text, "pad_token_id", None)
        if pad_id is None:
            pad_id = getattr(self._text, "eos_token_id", None)
        pad_id = self.rules.filler(pad_id) if self.rules else pad_id or 0
        fills = dict.fromkeys(INPUT_NAMES, getattr(self.reader.speech.extractor, "padding_value", 0.0))
        fills |= {"input_ids": pad_id, "decoder_input_ids": pad_id}
        fills |= dict.fromkeys(("labels", SHIFT_LABELS), self.label_pad_token_id)
        fills |= {"special_tokens_mask": 1, "token_type_ids": getattr(self._text, "pad_token_type_id", 0)}
        return {**fills, **(self.pad_values or {})}

    @cached_property
    def reader(self) -> RowReader:
        limit, advice = self.cut_at if self.truncation else None, _UNDER_A_TRAINER if self.keep_own_padding else ""
        return RowReader(
            self.tokenizer,
            self.task,
            self.use,
            self.head,
            self.label_pad_token_id,
            self.truncation,
            limit,
            advice,
            self.columns,
            self.whole_word_mask,
            chats=self.chats,
        )

    @cached_property
    def _text(self) -> Tokenizer:
        return text_part(self.tokenizer)

    @property
    def _hard_limit(self) -> int | None:
        return self.rules.hard_limit if self.rules else None

    @cached_property
    def _vocab_size(self) -> int:
        if self.rules and self.rules.vocab_size:
            return self.rules.vocab_size
        if self._text is None:
            return 2**63
        # Added tokens may leave gaps, so the count alone can be too small.
        return max(len(self._text), max(self._text.added_tokens_decoder, default=0) + 1)

    @cached_property
    def _labeller(self) -> Labeller:
        has_decoder = bool(self.rules and self.rules.encoder_decoder)
        return Labeller(self.task, self.head, self.label_pad_token_id, has_decoder, self.reader.pad_id)

    @cached_property
    def _cutter(self) -> Cutter | None:
        name = (
            f"the hard limit of {self.rules.name}" if self.rules and self.cut_at == self._hard_limit else "max_length"
        )
        return Cutter(self._text, self.cut_at, self.truncation, name) if self.cut_at else None

    @cached_property
    def _masker(self) -> Masker:
        return Masker.of(self._text, self.rules.vocab_size if self.rules else None, self.whole_word_mask)


def _holds_images(row: Row) -> bool:
    return has_pixels(row) or any(
        np.size(row[name]) if hasattr(row[name], "ndim") else row[name] for name in row.keys() & IMAGE_COLUMNS
    )
