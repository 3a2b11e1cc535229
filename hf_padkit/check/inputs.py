"""From the arguments of a check to its subject: unpadded, labelled examples, and a pick of them for the cases."""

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

from hf_padkit.check.batches import LABEL_FIELDS, Array, Fields
from hf_padkit.check.comparison import Comparison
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
from hf_padkit.engine.probe.image_trials import made_up_rows, with_few_tiles
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.introspection import (
    config_of,
    core_of,
    has_fixed_frames,
    head_of,
    setting_of,
    takes,
    vocab_size_of,
)
from hf_padkit.models.running_pass import running_pass
from hf_padkit.rows.fields import IGNORED, INPUT_NAMES, LABEL_NAMES, SPAN_FIELDS, TARGET_FIELDS, is_bookkeeping
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES
from hf_padkit.rows.media.speech import Speech
from hf_padkit.rows.media.vision import Vision
from hf_padkit.rows.ragged import numbers_in
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import text_part
from hf_padkit.tasks import Task

_Code = TypeVar("_Code", bound=CodeSubject)

# All picked examples share one batch, whose outputs are held several times over.
_MOST_POSITIONS = {"input_ids": 4096, "input_values": 1_000_000, "input_features": 12_000}
_FEWEST_EXAMPLES = 3
# In no order of length, so that sorting shows, and five, which 2, 3 or 4 processes cannot share evenly.
_TEXTS = (
    "The baker opened the",
    "After a long and rainy week in the hills, the two hikers finally reached the",
    "Hi",
    "Grüße, мир, 中, سلام",
    "It ended.{end}Then a new story",
)
LENGTHS = (5, 23, 3, 14, 9)
_WITH_INNER_END = 4
_SECONDS = (0.7, 1.2, 0.4)
_TARGET_LENGTHS = (4, 7, 2, 3, 6)
_NO_FURTHER_FIELDS = {*INPUT_NAMES, *LABEL_NAMES, *SPAN_FIELDS, *TARGET_FIELDS, "attention_mask"}


class ExampleReader:
    """A reader that gives each input its own labels where they fit the task, and otherwise made-up ones."""

    def __init__(
        self, subject: ModelSubject, reader: RowReader, max_length: int | None, *, closes: bool = True
    ) -> None:
        """`closes` ends the text of a causal model with its EOS."""
        self._closes = closes
        self.subject, self.model, self.rules, self.task = subject, subject.model, subject.rules, subject.task
        self.limit = min(filter(None, (max_length, self.rules.hard_limit)), default=None)
        self.cut: list[int] = []
        """The numbers of the inputs that were too long."""
        self.unused: set[str] = set()
        """The fields of numbers that the model does not take."""
        self._head, self._end = head_of(self.model), subject.end_token
        self._reader = replace(reader, task=self.task, head=self._head)
        self.vision = self._reader.vision

    def read(self, inputs: Sequence[object]) -> list[CheckedExample]:
        rows = self._reader.read(inputs, range(len(inputs)))
        if self.subject.reads_text:
            rows = self.vision.of_encoded_rows(rows, range(len(rows)), "")
        return [self._example(row, number) for number, row in enumerate(rows)]

    def _example(self, row: Fields, number: int) -> CheckedExample:
        name = self.rules.input_name
        if name not in row:
            raise PadkitError(f"Input {number} has no `{name}`, which {self.rules.name} reads. It has {list(row)}.")
        labels = self._given_labels(row)
        if name == "input_ids":
            inputs = self._text(row, labels, number)
            length = inputs[name].shape[-1]
        else:
            inputs = {name: as_numpy(row[name]).astype(np.float32)} | self._further_fields(row)
            length = inputs[name].shape[self.subject.time_axis(name)]
        if self.rules.takes_mask and not self.subject.fixed_frames:
            inputs["attention_mask"] = np.ones(inputs[name].shape if name == "input_ids" else length, dtype=np.int64)
        has_labels = bool(labels)
        if has_labels and self.task.is_causal and number in self.cut[-1:] and (labels["labels"][1:] == IGNORED).all():
            labels = {}  # the cut took the whole answer
        labels = labels or self._made_up_labels(inputs[name], number)
        if self.rules.encoder_decoder and (self.task.feeds_a_decoder or not self.task.known):
            inputs["decoder_input_ids"] = _decoder_inputs(self.model, labels["labels"][: self.limit])
            labels = {"labels": labels["labels"][: self.limit]} if self.task.known else {}
        if (images := row.get(IMAGES)) and self.task.is_causal:
            labels = {"labels": np.where(np.isin(inputs[name], images.token_ids), IGNORED, labels["labels"])}
        return CheckedExample(number, length, inputs, labels, has_labels, images)

    def _further_fields(self, row: Fields) -> dict[str, Array]:
        names = [name for name in row if name not in _NO_FURTHER_FIELDS and name != IMAGES and row[name] is not None]
        arrays = {name: array for name in names if (array := numbers_in(row[name])) is not None}
        if not np.any(arrays.get("token_type_ids", 1)) and IMAGES not in row:
            del arrays["token_type_ids"]
        taken = {name for name in arrays if name in self._head.arguments or takes(self.model, name)}
        self.unused |= {name for name in arrays.keys() - taken - {*TOKEN_TYPES} if not is_bookkeeping(name)}
        kept = {name: cell for name, cell in arrays.items() if name in taken}
        return {name: cell.astype(np.float32) if cell.dtype == float else cell for name, cell in kept.items()}

    def _text(self, row: Fields, labels: dict[str, Array], number: int) -> dict[str, Array]:
        """The ids and the other fields without any padding that they brought. Labels per token are cut with them."""
        ids = self._ids(row["input_ids"], number)
        inputs = {"input_ids": ids} | self._further_fields(row)
        if self.task.has_choices:
            choices = inputs if ids.ndim == 2 else {"input_ids": np.stack([ids, ids[::-1]])}
            return {name: cell[:, : self.limit] if cell.ndim > 1 else cell for name, cell in choices.items()}
        kept = np.flatnonzero(as_numpy(row.get("attention_mask", np.ones_like(ids))))
        closes = self.task.is_causal and self._end is not None and not labels and ids[kept[-1]] != self._end
        closes &= self._closes and IMAGES not in row
        if self.limit and len(kept) + closes > self.limit and IMAGES not in row:
            self.cut.append(number)
            kept = np.append(kept[: self.limit - closes - 1], kept[-1])  # the last may be a token that the head reads
        if self.task.labels_each_token and labels:
            if labels["labels"].shape != ids.shape:
                raise PadkitError(f"Input {number} has {len(ids)} tokens, but not as many labels. Give one for each.")
            labels["labels"] = labels["labels"][kept]
        places = np.append(kept, kept[-1]) if closes else kept
        inputs = {name: cell[places] if cell.shape[:1] == ids.shape else cell for name, cell in inputs.items()}
        if closes:
            inputs["input_ids"][-1] = self._end
        return inputs

    def _ids(self, cell: object, number: int) -> Array:
        try:
            ids = as_numpy(cell)
        except ValueError:
            ids = np.zeros(0)
        if not ids.size or ids.dtype.kind not in "iu" or ids.ndim > 1 + self.task.has_choices:
            raise PadkitError(f"Input {number} is {cell!r:.60}. Give it some text, or one list of token ids.")
        words = np.where(np.isin(ids, self._head.image_tokens), 0, ids)
        if ids.min() < 0 or words.max() >= (self.rules.vocab_size or np.inf):
            raise PadkitError(
                f"Input {number} holds token ids from {ids.min()} to {ids.max()}, but {self.rules.name} embeds "
                f"{self.rules.vocab_size} tokens. Use the model's own tokenizer."
            )
        return ids.astype(np.int64)

    def _given_labels(self, row: Fields) -> dict[str, Array]:
        """Nothing where the row has none that the head could score, as with a class column under a language model."""
        task, head = self.task, self._head
        if task.labels == "span":
            return {name: np.asarray(row[name]) for name in SPAN_FIELDS} if {*SPAN_FIELDS} <= row.keys() else {}
        cell = next((row[name] for name in LABEL_NAMES if name in row), None)
        if isinstance(cell, str):
            cell = {name.casefold(): number for name, number in head.label_ids.items()}.get(cell.casefold())
        if cell is None or not task.known:
            return {}
        labels = np.array(cell.tolist() if hasattr(cell, "tolist") else cell)
        if task.labels == "example" and not task.has_choices and (head.wants_floats or labels.size > 1):
            return {"labels": labels.astype(np.float32)}
        if labels.dtype.kind not in "iub" or labels.ndim != (0 if task.labels == "example" else 1) or not labels.size:
            return {}
        known = ((labels >= 0) & (labels < (head.label_count or np.inf))) | (labels == IGNORED)
        return {"labels": labels.astype(np.int64)} if known.all() else {}

    def _made_up_labels(self, sequence: Array, number: int) -> dict[str, Array]:
        task, config, places = self.task, config_of(self.model), np.arange(len(sequence))
        classes = len(sequence) if task.has_choices else getattr(config, "num_labels", 2)
        if task.is_causal:
            return {"labels": sequence.copy()}
        if task.masks_tokens:
            return {"labels": np.where(places % 2 == len(places) % 2, IGNORED, sequence)}
        if task.labels == "tags" and self.rules.input_name == "input_ids":
            return {"labels": (places + number) % classes}
        if task.labels == "span":
            return dict(zip(SPAN_FIELDS, np.array([len(places) // 3, len(places) // 2]), strict=True))
        if task.labels == "example":
            problem = "regression" if classes == 1 else getattr(config, "problem_type", None)
            if not task.has_choices and problem in ("regression", "multi_label_classification"):
                return {"labels": ((np.arange(classes) + number) % 2).astype(np.float32)}
            return {"labels": np.array(number % classes)}
        # Where targets cannot be padded, padkit batches those of one length.
        length = _TARGET_LENGTHS[number % len(_TARGET_LENGTHS) if self.rules.padded_targets.safe else 0]
        if task.scores == "letters":
            letters = [token for token in range(config.vocab_size) if token != config.pad_token_id]
            return {"labels": np.random.default_rng(number).choice(letters, length)}
        if self.rules.encoder_decoder:
            tokens = ProbeInputs(self.model).tokens(length + number % 50)[-length:]
            return {"labels": tokens if self._end is None else np.append(tokens[:-1], self._end)}
        return {}


def _decoder_inputs(model: nn.Module, targets: Array) -> Array:
    """What the model itself would make of these labels."""
    with suppress(AttributeError, AssertionError, ValueError, TypeError):
        shifted = core_of(model).prepare_decoder_input_ids_from_labels(labels=torch.tensor(targets)[None])
        return np.array(shifted[0].tolist())
    start = setting_of(model, "decoder_start_token_id", "bos_token_id", "pad_token_id") or 0
    return np.append(start, np.where(targets == IGNORED, start, targets)[:-1])


def as_numpy(cell: object) -> Array:
    return cell.detach().cpu().numpy() if isinstance(cell, torch.Tensor) else np.asarray(cell)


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


def built_in_inputs(subject: ModelSubject, vision: Vision, stretch: int) -> Sequence[object]:
    """Return inputs that need no download, and are short, since every case runs them several times."""
    if vision.is_on and vision.head.image_tokens:
        first, second = made_up_rows(vision, "A few coloured squares.")
        # PaliGemma takes no row without an image.
        return [first, *_TEXTS[: 0 if vision.takes_a_suffix else 1], second]
    if not subject.reads_text:
        return _clips(subject)
    # These classifiers read the state at the EOS, and demand equally many in every row.
    ends_inside = not (subject.rules.encoder_decoder and subject.rules.task.scores == "classes")
    if subject.tokenizer is not None:
        return [" ".join([text] * stretch) for text in built_in_texts(subject.tokenizer, ends_inside=ends_inside)]
    probe_inputs = ProbeInputs(subject.model)
    rows = [probe_inputs.example(length * stretch) for length in LENGTHS]
    if ends_inside and (token := subject.end_token) is not None:
        rows[_WITH_INNER_END][3] = token
    return rows


def built_in_texts(tokenizer: Preprocessor, *, ends_inside: bool = True) -> list[str]:
    ends = (getattr(text_part(tokenizer), name, None) for name in ("eos_token", "sep_token"))
    end = next(filter(None, ends), " ") if ends_inside else " "
    return [text.format(end=end) for text in _TEXTS]


def _clips(subject: ModelSubject) -> list[dict[str, Array]]:
    if (extractor := Speech.of(subject.tokenizer).extractor) is not None:
        return [{"audio": _sound(seconds, extractor.sampling_rate)} for seconds in _SECONDS]
    probe_inputs, name = ProbeInputs(subject.model), subject.rules.input_name
    if subject.fixed_frames:
        frames = 2 * config_of(subject.model).max_source_positions
        return [{name: probe_inputs.example(frames // 8 + 1)[:frames].T} for _ in _SECONDS]
    return [{name: probe_inputs.example(int(seconds * 50))} for seconds in _SECONDS]


def _sound(seconds: float, rate: int) -> Array:
    """A gliding vowel that swells like syllables, over a little noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (110 * seconds + 40 * time) * time
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    noise = np.random.default_rng(len(time)).standard_normal(len(time))
    return np.asarray(0.2 * voice * np.sin(4 * np.pi * time) ** 2 + 0.01 * noise, dtype=np.float32)
