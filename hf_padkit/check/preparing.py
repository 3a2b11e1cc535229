"""From the arguments of a check to its subject, with a pick of the examples for the cases."""

from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import PreTrainedModel

from hf_padkit.check.batches import LABEL_FIELDS, Fields
from hf_padkit.check.comparison import Comparison
from hf_padkit.check.examples import LENGTHS, ExampleReader, as_numpy, built_in_inputs, built_in_texts
from hf_padkit.check.subjects import (
    CheckedExample,
    CodeSubject,
    Collate,
    Forward,
    FunctionSubject,
    ModelSubject,
    ModuleSubject,
    Preprocessor,
    Subject,
)
from hf_padkit.compat.torch_internals import tree_leaves
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import with_few_tiles
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.introspection import core_of, has_fixed_frames, takes, vocab_size_of
from hf_padkit.models.running_pass import running_pass
from hf_padkit.rows.fields import INPUT_NAMES
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.shapes import is_chat
from hf_padkit.tasks import Task

_Code = TypeVar("_Code", bound=CodeSubject)

# All picked examples share one batch, whose outputs are held several times over.
_MOST_POSITIONS = {"input_ids": 4096, "input_values": 1_000_000, "input_features": 12_000}
_FEWEST_EXAMPLES = 3


@dataclass
class Preparation:
    model: nn.Module
    tokenizer: Preprocessor
    inputs: list[object] | None
    collator: Collate | None
    forward: Forward | None
    task: Task
    """The task that the user has named. Where it is unknown, the model's head tells."""
    max_examples: int
    max_length: int | None
    reader: RowReader
    with_layers: bool
    all_examples: list[CheckedExample] = field(default_factory=list)

    def comparison(self) -> Comparison[Subject]:
        subject = self._subject()
        try:
            return Comparison(subject, with_layers=self.with_layers)
        except PadkitError:
            if self.inputs is not None or not isinstance(subject, ModelSubject):
                raise
        # Some models pool or convolve more tokens than the shortest built-in text has.
        return Comparison(self._subject(stretch=5), with_layers=self.with_layers)

    def _subject(self, stretch: int = 1) -> Subject:
        takes_keywords = isinstance(core_of(self.model), PreTrainedModel) or (
            self.forward is None and any(takes(self.model, name) for name in INPUT_NAMES)
        )
        if takes_keywords and (self.collator is None or self.forward is None or self._gives_keywords(self.collator)):
            return self._keyword_subject(stretch)
        if self.collator is None:
            raise PadkitError(
                f"{type(self.model).__name__} is not a Transformers model. Pass collator=, from a list of rows to a "
                "batch, and forward=, from the model and a batch to a tensor."
            )
        return self._module_subject(self.collator)

    def _keyword_subject(self, stretch: int = 1, refusal: PadkitError | None = None) -> ModelSubject:
        """`refusal` is that of the collator to take tokenized rows."""
        rules = rules_for(self.model)
        if rules.input_name not in INPUT_NAMES:
            raise PadkitError(f"{rules.name} reads {rules.input_name}. The check takes models of text and speech.")
        task = self.task if self.task.known else rules.task
        subject = ModelSubject(self.model, [], rules, self.tokenizer, task, self.collator, self.forward)
        reader = ExampleReader(subject, self.reader, self.max_length)
        with nullcontext() if self.inputs else with_few_tiles(reader.vision):
            given = self.inputs or built_in_inputs(subject, reader.vision, stretch)
            examples = reader.read(given)
            if self.collator is not None and refusal is not None:
                examples = _as_it_tokenizes(self.collator, given, reader, refusal)
        self.all_examples = examples
        lengths = [example.length for example in examples]
        chosen = [examples[index] for index in spread_over_lengths(lengths, self.max_examples, rules.input_name)]
        if self.inputs and reader.cut and chosen[0].raw is None and len({example.length for example in chosen}) == 1:
            # The cut has left no padding to test.
            number, shorter = chosen[0].number, ExampleReader(subject, self.reader, max(chosen[0].length // 2, 2))
            chosen[0] = replace(shorter.read([self.inputs[number]])[0], number=number)
        lengths = [example.length for example in chosen]
        notes = _remarks(self.model, len(examples), lengths) if self.inputs else []
        if self.inputs and (cut := reader.cut):
            notes.append(f"Cut {len(cut):,} of the inputs to at most {reader.limit:,} tokens (first: {cut[0]}).")
        if reader.unused:
            notes.append(f"{rules.name} does not take {', '.join(sorted(reader.unused))}, which is left out.")
        unseen = (fault for fault in rules.length_faults if fault.threshold >= max(lengths))
        notes += [f"Beyond the lengths checked here, {fault.reason}." for fault in unseen]
        if rules.measured and not rules.padded_targets.safe:
            notes.append(f"Batch only targets of one length: {rules.padded_targets.reason}.")
        subject = replace(subject, examples=chosen, notes=notes)
        try:
            if self.collator is not None and refusal is None:
                subject.collated(range(len(chosen)))
        except PadkitError as error:
            return self._keyword_subject(stretch, error)
        return subject

    def _gives_keywords(self, collator: Collate) -> bool:
        with suppress(Exception):
            subject = self._keyword_subject()
            batch = collator([subject.examples[0].for_a_collator(subject.examples[0].own_labels)])
            if isinstance(batch, Mapping) and subject.rules.input_name in batch:
                return all(takes(self.model, name) for name in batch)
        return False

    def _module_subject(self, collator: Collate) -> ModuleSubject:
        errors = []
        for rows in self._forms_of_rows():
            try:
                collator([deepcopy(rows[0])])
            except Exception as error:
                errors.append(error)
                continue
            return _watched(ModuleSubject(self.model, [], collator, self.forward), rows, self.max_examples)
        raise PadkitError(f"The collator fails on the first input with {describe(errors[0])}.") from errors[0]

    def _forms_of_rows(self) -> list[Sequence[object]]:
        """The rows as given, and as tokenized rows. Texts are tokenized first, where there is a tokenizer."""
        inputs: Sequence[object] | None = self.inputs
        if inputs is None and self.tokenizer is not None:
            inputs = built_in_texts(self.tokenizer)
        elif inputs is None:
            if (size := vocab_size_of(self.model)) is None:
                raise PadkitError(f"{type(self.model).__name__} embeds no tokens. Pass some of its rows as inputs=.")
            inputs = [np.random.default_rng(length).integers(size // 2, size, length).tolist() for length in LENGTHS]
        try:
            rows = replace(self.reader, use="run").read(inputs, range(len(inputs)))
            ids = [as_numpy(row["input_ids"]).astype(np.int64, casting="same_kind").tolist() for row in rows]
        except (ValueError, TypeError, KeyError):
            return [inputs]
        tokenized = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids]
        if self.inputs is None or isinstance(inputs[0], str):
            return [tokenized, inputs, [torch.tensor(row) for row in ids]]
        return [inputs, tokenized]


def function_subject(function: Callable[[list[Any]], object], inputs: list[object] | None, most: int) -> Subject:
    if inputs is None:
        raise PadkitError("To check a function, pass inputs=, a list of some that it takes, of different lengths.")
    return _watched(FunctionSubject(None, [], function), inputs, most)


def _watched(subject: _Code, rows: Sequence[object], most: int) -> _Code:
    """Give the subject a pick of the rows, and run each alone to see its length and the modules that it uses."""
    numbers = spread_over_lengths(list(map(length_of, rows)), most)
    examples = [CheckedExample(number, length_of(rows[number]), raw=rows[number]) for number in numbers]
    subject, modules, widths = replace(subject, examples=examples), dict[nn.Module, None](), dict[int, int]()

    def note(module: nn.Module, arguments: tuple[object, ...]) -> None:
        modules[module] = None
        tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.ndim > 1)
        if member not in widths and not running_pass().is_a_check and (first := next(tensors, None)) is not None:
            widths[member] = first.numel()

    with register_module_forward_pre_hook(note):
        for member, number in enumerate(numbers):
            try:
                subject.alone(member)
            except Exception as error:
                raise PadkitError(
                    f"The {subject.kind} fails on a list of just input {number} ({describe(error)}), so there is "
                    "nothing to compare a batch with. Pass inputs that it takes, and have it give one result for each."
                ) from error
    if len(widths) == len(examples) and len(set(widths.values())) > 1:
        examples = [replace(example, length=width) for example, width in zip(examples, widths.values(), strict=True)]
    inner = {child for module in modules for child in module.modules() if child is not module}
    outermost = nn.ModuleList(module for module in modules if module not in inner)
    model = outermost if subject.model is None else subject.model
    notes = _remarks(model, len(rows), [example.length for example in examples])
    return replace(subject, model=model, examples=examples, notes=notes)


def _remarks(model: nn.Module, count: int, lengths: Sequence[int]) -> list[str]:
    remarks = []
    if len(lengths) < count:
        remarks.append(f"The cases run {len(lengths)} of the {count:,} inputs, from the shortest to the longest.")
    if len(set(lengths)) == 1 and not has_fixed_frames(model):
        remarks.append("All inputs have the same length, so no padding is tested. Add a shorter or longer one.")
    return remarks


def _as_it_tokenizes(
    collator: Collate, given: Sequence[object], reader: ExampleReader, refusal: PadkitError
) -> list[CheckedExample]:
    """For a collator of raw rows, an example alone is what it makes of that row alone."""
    errors = []
    uncut = ExampleReader(reader.subject, RowReader(reader.subject.tokenizer), None, closes=False)
    for rows in (given, [{"text": row} if isinstance(row, str) else row for row in given]):
        try:
            examples = uncut.read([_unbatched(dict(cast(Fields, collator([deepcopy(row)])))) for row in rows])
            return [replace(example, raw=row) for example, row in zip(examples, rows, strict=True)]
        except Exception as error:
            errors.append(error)
    raise PadkitError(
        f"{refusal} That is on tokenized rows. On the inputs as they are, it fails with {describe(errors[-1])}. "
        "Pass rows that it takes as inputs= or --data."
    ) from refusal


def _unbatched(single: dict[str, Any]) -> Fields:
    """A class or a score loses its batch axis here. The reader sees to the other fields."""
    return single | {name: single[name][0] for name in LABEL_FIELDS if np.shape(single.get(name, 0)) == (1,)}


def spread_over_lengths(lengths: Sequence[int], most: int, input_name: str = "") -> list[int]:
    """The shortest, the longest and an even spread between them, in the order given."""
    fitting = _MOST_POSITIONS[input_name] // max(lengths) if input_name in _MOST_POSITIONS else most
    count = min(len(lengths), most, max(fitting, _FEWEST_EXAMPLES))
    ranks = np.linspace(0, len(lengths) - 1, count).round().astype(int)
    return sorted(np.argsort(lengths, kind="stable")[ranks].tolist())


def length_of(row: object) -> int:
    """The length of the longest sequence in a row of any shape. That of a chat is the sum over its messages."""
    if is_chat(row):
        return sum(map(length_of, cast(Sequence[object], row)))
    parts = row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]
    sequences = (part for part in parts if isinstance(part, Sized) and getattr(part, "shape", None) != ())
    return max(map(len, sequences), default=1)
