"""From the arguments of a check to a bench with the single runs done."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_padkit.check.bench import Bench, CannotRunAloneError
from hf_padkit.check.built_in import LENGTHS, built_in_inputs, built_in_texts
from hf_padkit.check.examples import ExampleReader, has_fixed_frames, pick
from hf_padkit.check.subject import Collate, CustomSubject, Example, Forward, Subject
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.anatomy import core_of, input_name_of, takes
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.specimen import vocab_size_of
from hf_padkit.rows.fields import INPUT_NAMES
from hf_padkit.rows.prompts import prompt_ids


@dataclass(kw_only=True)
class Preparation:
    model: Any
    tokenizer: Any
    inputs: list[Any] | None
    collator: Collate | None
    forward: Forward | None
    task: str | None
    max_examples: int
    max_length: int | None
    with_layers: bool
    notes: list[str] = field(default_factory=list)
    all_examples: list[Example] = field(default_factory=list)

    def bench(self) -> Bench[Any]:
        takes_keywords = isinstance(core_of(self.model), PreTrainedModel) or (
            self.forward is None and any(takes(self.model, name) for name in INPUT_NAMES)
        )
        if takes_keywords and (self.collator is None or self.forward is None or self._collates_to_keywords()):
            try:
                return Bench(self._subject(), with_layers=self.with_layers)
            except CannotRunAloneError:
                if self.inputs is not None:
                    raise
            # Some models pool or convolve more tokens than the shortest built-in text has.
            return Bench(self._subject(stretch=5), with_layers=self.with_layers)
        if self.collator is None:
            raise PadkitError(
                f"{type(self.model).__name__} is not a Transformers model. Pass collator=, from a list of rows to a "
                "batch, and forward=, from the model and a batch to a tensor."
            )
        return Bench(self._custom_subject(self.collator), with_layers=self.with_layers)

    def _subject(self, stretch: int = 1) -> Subject:
        rules = rules_for(self.model)
        if rules.input_name not in INPUT_NAMES:
            raise PadkitError(f"{rules.name} reads {rules.input_name}. The check takes models of text and speech.")
        task = self.task or rules.task
        reader = ExampleReader(self.model, self.tokenizer, rules, task, self.max_length)
        examples = self.all_examples = reader.read(
            self.inputs or built_in_inputs(self.model, self.tokenizer, rules, stretch)
        )
        lengths = [example.length for example in examples]
        chosen = [examples[index] for index in pick(lengths, self.max_examples, rules.input_name)]
        if self.inputs and reader.cut and len({example.length for example in chosen}) == 1:
            # The cut has left no padding to test.
            number = chosen[0].number
            shorter = ExampleReader(self.model, self.tokenizer, rules, task, max(chosen[0].length // 2, 2))
            chosen[0] = replace(shorter.read([self.inputs[number]])[0], number=number)
        self.notes = self._remarks(len(examples), [example.length for example in chosen]) if self.inputs else []
        if reader.cut and self.inputs:
            self.notes.append(
                f"Cut {len(reader.cut):,} of the inputs to at most {reader.limit:,} tokens (first: {reader.cut[0]})."
            )
        longest = max(example.length for example in chosen)
        self.notes += [
            f"Beyond the lengths checked here, {fault.reason}."
            for fault in rules.length_faults
            if fault.threshold >= longest
        ]
        if rules.measured and not rules.padded_targets.safe:
            self.notes.append(f"Batch only targets of one length: {rules.padded_targets.reason}.")
        return Subject(self.model, rules, chosen, self.tokenizer, task, self.collator, self.forward)

    def _collates_to_keywords(self) -> bool:
        assert self.collator is not None
        with suppress(Exception):
            subject = self._subject()
            batch = self.collator([subject.examples[0].row(labelled=subject.examples[0].own_labels)])
            return (
                isinstance(batch, Mapping)
                and subject.rules.input_name in batch
                and all(takes(self.model, name) for name in batch)
            )
        return False

    def _custom_subject(self, collator: Collate) -> CustomSubject:
        errors = []
        for rows in self._forms_of_rows():
            try:
                collator([deepcopy(rows[0])])
            except Exception as error:
                errors.append(error)
                continue
            lengths = [_length_of(row) for row in rows]
            chosen = pick(lengths, self.max_examples)
            self.notes = self._remarks(len(rows), [lengths[index] for index in chosen])
            return CustomSubject(self.model, [rows[index] for index in chosen], chosen, collator, self.forward)
        raise PadkitError(f"The collator fails on the first input with {describe(errors[0])}.") from errors[0]

    def _forms_of_rows(self) -> list[list[Any]]:
        """The rows as given, and as tokenized rows. Texts are tokenized first, where there is a tokenizer."""
        inputs = self.inputs
        if inputs is None and self.tokenizer is not None:
            inputs = built_in_texts(self.tokenizer)
        elif inputs is None:
            if (size := vocab_size_of(self.model)) is None:
                raise PadkitError(f"{type(self.model).__name__} embeds no tokens. Pass some of its rows as inputs=.")
            inputs = [np.random.default_rng(length).integers(size // 2, size, length).tolist() for length in LENGTHS]
        try:
            ids = [row["input_ids"] for row in prompt_ids(self.tokenizer, inputs, add_generation_prompt=False)]
        except (PadkitError, KeyError):
            return [inputs]
        tokenized = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids]
        if self.inputs is None or isinstance(inputs[0], str):
            return [tokenized, inputs, [torch.tensor(row) for row in ids]]
        return [inputs, tokenized]

    def _remarks(self, count: int, lengths: Sequence[int]) -> list[str]:
        remarks = []
        if len(lengths) < count:
            remarks.append(f"The cases run {len(lengths)} of the {count:,} inputs, from the shortest to the longest.")
        if len(set(lengths)) == 1 and not has_fixed_frames(self.model, input_name_of(self.model)):
            remarks.append("All inputs have the same length, so no padding is tested. Add a shorter or longer one.")
        return remarks


def _length_of(row: Any) -> int:
    """The length of the longest sequence in a row of any shape."""
    parts = row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]
    return max(
        (len(part) for part in parts if hasattr(part, "__len__") and getattr(part, "shape", None) != ()), default=1
    )
