"""Collation in two steps: what concerns each example alone, and then the batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import nn

from hf_padkit.collate.assembly import Assembly
from hf_padkit.collate.limits import Limits
from hf_padkit.collate.masking import Masker
from hf_padkit.layout.record import Kind, Layout, as_tensors
from hf_padkit.models.head_labels import Head, head_of
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ASSUMED_VERDICTS, ModelRules, Verdict, layout_arguments
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.field_table import SPAN_FIELDS, Columns, columns_of
from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES, LOSS_MASKS
from hf_padkit.rows.labels import LabelReader
from hf_padkit.rows.reader import RowEncoder
from hf_padkit.rows.reading import Rows, read_fields, read_inputs
from hf_padkit.rows.speech import Speech
from hf_padkit.rows.tokenizing import text_part
from hf_padkit.tasks import Task

Side = Literal["right", "left"]

_ONLY_FOR_LABELS = {*SPAN_FIELDS, *LOSS_MASKS, "special_tokens_mask", "loss_weights", "loss_mask"}


@dataclass(frozen=True, kw_only=True)
class Collation:
    """UnifiedCollator's options and what is known of the model. It pickles without the model."""

    tokenizer: Any = None
    """A tokenizer, a processor or a feature extractor."""
    rules: ModelRules | None = None
    task: Task | None = None
    padding: Literal["longest", "max_length"] = "longest"
    padding_side: Side | None = None
    max_length: int | None = None
    truncation: bool = False
    pad_to_multiple_of: int | None = None
    padding_free: bool = False
    label_pad_token_id: int = -100
    pad_values: Mapping[str, Any] | None = None
    mlm_probability: float = 0.15
    seed: int | None = None
    return_tensors: str = "pt"
    make_labels: bool = True
    """False for inference: no labels are made, and only a decoder's targets are kept of those given."""
    keep_own_padding: bool = False
    """Whether the padding that a row brings stays in place. Otherwise it is taken off, and the row is shorter."""
    head: Head = field(default_factory=Head)

    def bound_to(self, model: nn.Module) -> Self:
        rules = rules_for(model)
        return replace(self, rules=rules, task=self.task or rules.task, head=head_of(model))

    @property
    def side(self) -> Side:
        """The side that was asked for. Otherwise the tokenizer's, unless only the other is safe for the model."""
        if self.padding_side:
            return self.padding_side
        source = self.speech.extractor or self._text
        side: Side = "left" if getattr(source, "padding_side", None) == "left" else "right"
        if self.rules is None or self.rules.verdict(side).safe:
            return side
        return "left" if self.rules.left.safe else "right"

    def prepare(
        self, rows: Sequence[Any], *, seeds: Sequence[int] | None = None, numbers: Sequence[int] | None = None
    ) -> list[dict[str, Any]]:
        """Encodes, checks, cuts and labels each row. `seeds` decide the masking, and errors name `numbers`."""
        return self.columns(rows, seeds=seeds, numbers=numbers).examples() if len(rows) else []

    def lengths(self, examples: Sequence[dict[str, Any]]) -> Ints:
        """`[examples]`, or `[examples, 2]` with the targets of an encoder-decoder model."""
        if not examples:
            return np.zeros(0, dtype=np.int64)
        columns = self._joined(examples)
        lengths = columns.lengths.reshape(len(examples), -1).max(1)
        targets = columns.targets.get("decoder_input_ids") or columns.targets.get("labels")
        has_decoder = self.rules.encoder_decoder if self.rules else self.task != "ctc"
        return np.stack([lengths, targets.lengths], axis=1) if targets and has_decoder else lengths

    def assemble(self, examples: Sequence[dict[str, Any]], kind: Kind) -> tuple[dict[str, Any], Layout]:
        """The batch under exactly this kind of layout. Whether the model can take it is the caller's concern."""
        batch, layout, _ = self.lay_out(self._joined(examples), kind)
        return as_tensors(batch), layout

    def columns(
        self, rows: Sequence[Any], *, seeds: Sequence[int] | None = None, numbers: Sequence[int] | None = None
    ) -> Columns:
        """What `prepare` gives, before it is split into examples."""
        numbers = range(len(rows)) if numbers is None else numbers
        columns = self._read(self._encoder.encoded(rows, numbers), numbers)
        if self.make_labels:
            self._labels.finish(columns)
        if self.padding_free or not self.keep_own_padding:
            columns = columns.without_own_padding()
        columns = self._limits.apply(columns)
        if self.make_labels and self.task == "masked_lm" and columns.labels is None:
            seeds = torch.randint(2**62, (len(rows),)).tolist() if seeds is None else seeds
            self._masker.apply(columns, self.mlm_probability, seeds, self.label_pad_token_id)
        return columns

    def lay_out(self, columns: Columns, kind: Kind) -> tuple[dict[str, Any], Layout, Layout | None]:
        """The batch as NumPy arrays, with the layouts of its inputs and of its decoder's input."""
        if kind == "flat":
            columns = columns.without_own_padding()
        layout = self._limits.layout(kind, columns)
        assembly = Assembly(
            fills=self._fills(),
            hides_first_labels=self.shifts(columns),
            first_position=self.rules.first_position if self.rules else 0,
            shift=self.head.shift,
        )
        batch = assembly.inputs(columns, layout, self._arguments(columns, layout))
        targets = {name: self._limits.target_layout(columns, name) for name in columns.targets}
        batch |= assembly.targets(columns, targets)
        return batch, layout, targets.get("decoder_input_ids") or targets.get("labels")

    def shifts(self, columns: Columns) -> bool:
        """Whether the loss scores each label at the position before it."""
        if "labels" not in columns.tokens:
            return False
        return self.rules.shifts_labels if self.rules and self.rules.task else columns.labels == "causal"

    @property
    def seems_an_encoder(self) -> bool:
        return getattr(self._text, "cls_token", None) is not None

    def _joined(self, examples: Sequence[dict[str, Any]]) -> Columns:
        return columns_of(examples) or self._read(examples, range(len(examples)))

    def _read(self, rows: Rows, numbers: Sequence[int]) -> Columns:
        columns = read_inputs(rows, numbers, fixed_frames=self.speech.fixed_frames(rows[0]) is not None)
        self._limits.require_known_ids(columns)
        names = dict.fromkeys(chain.from_iterable(rows))
        if self.make_labels or self.task == "seq2seq":
            self._labels.read(columns, rows, names, self._limits.vocab_size)
        done = {columns.input_name, "attention_mask", *LABEL_NAMES, *(() if self.make_labels else _ONLY_FOR_LABELS)}
        others = [name for name in names if name not in done]
        read_fields(columns, rows, others, self.pad_values or (), self.head.arguments)
        return columns

    def _arguments(self, columns: Columns, layout: Layout) -> dict[str, Any]:
        if not columns.tokens:
            return {}
        if self.rules is not None:
            arguments = self.rules.arguments(layout)
            if "attention_mask" in columns.tokens and self.rules.left.positions and columns.own_padding()[0].any():
                arguments["position_ids"] = layout.positions(self.rules.first_position)
            return arguments
        if columns.input_name != "input_ids":
            return layout_arguments(layout, Verdict(), mask=self.speech.takes_mask)
        if layout.kind == "left" and (self.seems_an_encoder or columns.targets or self.task == "seq2seq"):
            return layout_arguments(layout, Verdict())
        return layout_arguments(layout, ASSUMED_VERDICTS[layout.kind])

    def _fills(self) -> dict[str, Any]:
        pad_id = getattr(self._text, "pad_token_id", None)
        if pad_id is None:
            pad_id = getattr(self._text, "eos_token_id", None)
        pad_id = self.rules.filler(pad_id) if self.rules else pad_id or 0
        fills = dict.fromkeys(INPUT_NAMES, getattr(self.speech.extractor, "padding_value", 0.0))
        fills |= {"input_ids": pad_id, "decoder_input_ids": pad_id, "labels": self.label_pad_token_id}
        fills |= {"special_tokens_mask": 1, "token_type_ids": getattr(self._text, "pad_token_type_id", 0)}
        return {**fills, **(self.pad_values or {})}

    @cached_property
    def _text(self) -> Any:
        return text_part(self.tokenizer)

    @cached_property
    def speech(self) -> Speech:
        return Speech.of(self.tokenizer, self.head.decoder_start, self.truncation)

    @cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(
            self._text,
            task=self.task,
            label_ids=self.head.label_ids,
            ignored=self.label_pad_token_id,
            pair_limit=self._limits.cut_at if self.truncation else None,
            make_labels=self.make_labels,
            speech=self.speech,
        )

    @cached_property
    def _labels(self) -> LabelReader:
        encoder_decoder = self.rules is not None and self.rules.encoder_decoder
        return LabelReader(self.task, self.head, self.label_pad_token_id, encoder_decoder)

    @cached_property
    def _limits(self) -> Limits:
        return Limits(self._text, self.rules, self.padding, self.max_length, self.truncation, self.pad_to_multiple_of)

    @cached_property
    def _masker(self) -> Masker:
        return Masker.of(self._text, self.rules.vocab_size if self.rules else None)
