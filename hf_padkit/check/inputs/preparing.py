"""From the arguments of a check to its subject: unpadded, labelled examples, and a pick of them for the cases."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_padkit.check.inputs.subject import (
    Array,
    CheckedExample,
    Collate,
    CustomSubject,
    Fields,
    Forward,
    Preprocessor,
    Subject,
)
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.anatomy import (
    config_of,
    core_of,
    has_fixed_frames,
    head_of,
    setting_of,
    takes,
    vocab_size_of,
)
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.specimen import Specimen
from hf_padkit.rows.fields import IGNORED, INPUT_NAMES, LABEL_NAMES, SPAN_FIELDS
from hf_padkit.rows.media.speech import Speech
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tokenizing import text_part
from hf_padkit.tasks import Task

# In no order of length, so that sorting shows, and five, which 2, 3 or 4 processes cannot share evenly.
_TEXTS = (
    "The baker opened the",
    "After a long and rainy week in the hills, the two hikers finally reached the",
    "Hi",
    "Grüße, мир, 中, سلام",
    "It ended.{end}Then a new story",
)
_LENGTHS = (5, 23, 3, 14, 9)
_WITH_INNER_END = 4
_SECONDS = (0.7, 1.2, 0.4)

# All picked examples share one batch, whose outputs are held several times over.
_MOST_POSITIONS = {"input_ids": 4096, "input_values": 1_000_000, "input_features": 12_000}
_FEWEST_EXAMPLES = 3

_TARGET_LENGTHS = (4, 7, 2, 3, 6)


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
    notes: list[str] = field(default_factory=list)
    all_examples: list[CheckedExample] = field(default_factory=list)

    def subject(self, stretch: int = 1) -> Subject | CustomSubject:
        """`stretch` makes the built-in inputs longer, for models that cannot run on a few tokens."""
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
        return self._custom_subject(self.collator)

    def _keyword_subject(self, stretch: int = 1) -> Subject:
        rules = rules_for(self.model)
        if rules.input_name not in INPUT_NAMES:
            raise PadkitError(f"{rules.name} reads {rules.input_name}. The check takes models of text and speech.")
        task = self.task if self.task.known else rules.task
        subject = Subject(self.model, rules, [], self.tokenizer, task, self.collator, self.forward)
        reader = ExampleReader(subject, self.reader, self.max_length)
        examples = self.all_examples = reader.read(self.inputs or _built_in_inputs(subject, stretch))
        lengths = [example.length for example in examples]
        chosen = [examples[index] for index in _pick(lengths, self.max_examples, rules.input_name)]
        if self.inputs and reader.cut and len({example.length for example in chosen}) == 1:
            # The cut has left no padding to test.
            number, shorter = chosen[0].number, ExampleReader(subject, self.reader, max(chosen[0].length // 2, 2))
            chosen[0] = replace(shorter.read([self.inputs[number]])[0], number=number)
        lengths = [example.length for example in chosen]
        notes = self.notes = self._remarks(len(examples), lengths) if self.inputs else []
        if self.inputs and (cut := reader.cut):
            notes.append(f"Cut {len(cut):,} of the inputs to at most {reader.limit:,} tokens (first: {cut[0]}).")
        unseen = (fault for fault in rules.length_faults if fault.threshold >= max(lengths))
        notes += [f"Beyond the lengths checked here, {fault.reason}." for fault in unseen]
        if rules.measured and not rules.padded_targets.safe:
            notes.append(f"Batch only targets of one length: {rules.padded_targets.reason}.")
        return replace(subject, examples=chosen)

    def _gives_keywords(self, collator: Collate) -> bool:
        with suppress(Exception):
            subject = self._keyword_subject()
            batch = collator(subject.rows([0], labelled=subject.examples[0].own_labels))
            if isinstance(batch, Mapping) and subject.rules.input_name in batch:
                return all(takes(self.model, name) for name in batch)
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
            chosen = _pick(lengths, self.max_examples)
            self.notes = self._remarks(len(rows), [lengths[index] for index in chosen])
            return CustomSubject(self.model, [rows[index] for index in chosen], chosen, collator, self.forward)
        raise PadkitError(f"The collator fails on the first input with {describe(errors[0])}.") from errors[0]

    def _forms_of_rows(self) -> list[Sequence[object]]:
        """The rows as given, and as tokenized rows. Texts are tokenized first, where there is a tokenizer."""
        inputs: Sequence[object] | None = self.inputs
        if inputs is None and self.tokenizer is not None:
            inputs = _built_in_texts(self.tokenizer)
        elif inputs is None:
            if (size := vocab_size_of(self.model)) is None:
                raise PadkitError(f"{type(self.model).__name__} embeds no tokens. Pass some of its rows as inputs=.")
            inputs = [np.random.default_rng(length).integers(size // 2, size, length).tolist() for length in _LENGTHS]
        try:
            rows = replace(self.reader, use="run").read(inputs, range(len(inputs)))
            ids = [_array(row["input_ids"]).astype(np.int64, casting="same_kind").tolist() for row in rows]
        except (ValueError, TypeError, KeyError):
            return [inputs]
        tokenized = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids]
        if self.inputs is None or isinstance(inputs[0], str):
            return [tokenized, inputs, [torch.tensor(row) for row in ids]]
        return [inputs, tokenized]

    def _remarks(self, count: int, lengths: Sequence[int]) -> list[str]:
        remarks = []
        if len(lengths) < count:
            remarks.append(f"The cases run {len(lengths)} of the {count:,} inputs, from the shortest to the longest.")
        if len(set(lengths)) == 1 and not has_fixed_frames(self.model):
            remarks.append("All inputs have the same length, so no padding is tested. Add a shorter or longer one.")
        return remarks


def _pick(lengths: Sequence[int], most: int, input_name: str = "") -> list[int]:
    """The shortest, the longest and an even spread between them, in the order given."""
    fitting = _MOST_POSITIONS[input_name] // max(lengths) if input_name in _MOST_POSITIONS else most
    count = min(len(lengths), most, max(fitting, _FEWEST_EXAMPLES))
    ranks = np.linspace(0, len(lengths) - 1, count).round().astype(int)
    return sorted(np.argsort(lengths, kind="stable")[ranks].tolist())


def _length_of(row: object) -> int:
    """The length of the longest sequence in a row of any shape."""
    parts = row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]
    sequences = (part for part in parts if isinstance(part, Sized) and getattr(part, "shape", None) != ())
    return max(map(len, sequences), default=1)


def _built_in_inputs(subject: Subject, stretch: int) -> Sequence[object]:
    """Inputs that need no download. They are short, since every case runs them several times."""
    if not subject.reads_text:
        return _clips(subject)
    # These classifiers read the state at the EOS, and demand equally many in every row.
    ends_inside = not (subject.rules.encoder_decoder and subject.rules.task.scores == "classes")
    if subject.tokenizer is not None:
        return [" ".join([text] * stretch) for text in _built_in_texts(subject.tokenizer, ends_inside=ends_inside)]
    specimen = Specimen(subject.model)
    rows = [specimen.example(length * stretch) for length in _LENGTHS]
    if ends_inside and (token := subject.end_token) is not None:
        rows[_WITH_INNER_END][3] = token
    return rows


def _built_in_texts(tokenizer: Preprocessor, *, ends_inside: bool = True) -> list[str]:
    ends = (getattr(text_part(tokenizer), name, None) for name in ("eos_token", "sep_token"))
    end = next(filter(None, ends), " ") if ends_inside else " "
    return [text.format(end=end) for text in _TEXTS]


def _clips(subject: Subject) -> list[dict[str, Array]]:
    if (extractor := Speech.of(subject.tokenizer).extractor) is not None:
        return [{"audio": _sound(seconds, extractor.sampling_rate)} for seconds in _SECONDS]
    specimen, name = Specimen(subject.model), subject.rules.input_name
    if subject.fixed_frames:
        frames = 2 * config_of(subject.model).max_source_positions
        return [{name: specimen.example(frames // 8 + 1)[:frames].T} for _ in _SECONDS]
    return [{name: specimen.example(int(seconds * 50))} for seconds in _SECONDS]


def _sound(seconds: float, rate: int) -> Array:
    """A gliding vowel that swells like syllables, over a little noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (110 * seconds + 40 * time) * time
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    noise = np.random.default_rng(len(time)).standard_normal(len(time))
    return np.asarray(0.2 * voice * np.sin(4 * np.pi * time) ** 2 + 0.01 * noise, dtype=np.float32)


class ExampleReader:
    """Gives each input its own labels where they fit the task, and otherwise made-up ones."""

    def __init__(self, subject: Subject, reader: RowReader, max_length: int | None) -> None:
        self.subject, self.model, self.rules, self.task = subject, subject.model, subject.rules, subject.task
        self.limit = min(filter(None, (max_length, self.rules.hard_limit)), default=None)
        self.cut: list[int] = []
        """The numbers of the inputs that were too long."""
        self._head, self._end = head_of(self.model), subject.end_token
        self._reader = replace(reader, task=self.task, head=self._head)

    def read(self, inputs: Sequence[object]) -> list[CheckedExample]:
        rows = self._reader.read(inputs, range(len(inputs)))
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
            inputs = {name: _array(row[name]).astype(np.float32)}
            length = inputs[name].shape[self.subject.time_axis(name)]
        if self.rules.takes_mask and not self.subject.fixed_frames:
            inputs["attention_mask"] = np.ones(inputs[name].shape if name == "input_ids" else length, dtype=np.int64)
        own = bool(labels)
        if own and self.task.is_causal and number in self.cut[-1:] and (labels["labels"][1:] == IGNORED).all():
            labels = {}  # the cut took the whole answer
        labels = labels or self._made_up_labels(inputs[name], number)
        if self.rules.encoder_decoder and (self.task.feeds_a_decoder or not self.task.known):
            inputs["decoder_input_ids"] = _decoder_inputs(self.model, labels["labels"][: self.limit])
            labels = {"labels": labels["labels"][: self.limit]} if self.task.known else {}
        return CheckedExample(number, inputs, length, labels, own)

    def _text(self, row: Fields, labels: dict[str, Array], number: int) -> dict[str, Array]:
        """The ids and token types without any padding that they brought. Labels per token are cut with them."""
        ids = self._ids(row["input_ids"], number)
        inputs = {"input_ids": ids}
        if np.any(types := _array(row.get("token_type_ids", 0))) and takes(self.model, "token_type_ids"):
            inputs["token_type_ids"] = types
        if self.task.has_choices:
            choices = inputs if ids.ndim == 2 else {"input_ids": np.stack([ids, ids[::-1]])}
            return {name: cell[:, : self.limit] for name, cell in choices.items()}
        kept = np.flatnonzero(_array(row.get("attention_mask", np.ones_like(ids))))
        closes = self.task.is_causal and self._end is not None and not labels and ids[kept[-1]] != self._end
        if self.limit and len(kept) + closes > self.limit:
            self.cut.append(number)
            kept = np.append(kept[: self.limit - closes - 1], kept[-1])  # the last may be a token that the head reads
        if self.task.labels_each_token and labels:
            if labels["labels"].shape != ids.shape:
                raise PadkitError(f"Input {number} has {len(ids)} tokens, but not as many labels. Give one for each.")
            labels["labels"] = labels["labels"][kept]
        inputs = {name: cell[kept] for name, cell in inputs.items()}
        if closes:
            last = {"input_ids": self._end or 0, "token_type_ids": 0}
            inputs = {name: np.append(cell, last[name]) for name, cell in inputs.items()}
        return inputs

    def _ids(self, cell: object, number: int) -> Array:
        try:
            ids = _array(cell)
        except ValueError:
            ids = np.zeros(0)
        if not ids.size or ids.dtype.kind not in "iu" or ids.ndim > 1 + self.task.has_choices:
            raise PadkitError(f"Input {number} is {cell!r:.60}. Give it some text, or one list of token ids.")
        if ids.min() < 0 or ids.max() >= (self.rules.vocab_size or np.inf):
            raise PadkitError(
                f"Input {number} holds token ids from {ids.min()} to {ids.max()}, but {self.rules.name} embeds "
                f"{self.rules.vocab_size} tokens. Use the model's own tokenizer."
            )
        return ids.astype(np.int64)

    def _given_labels(self, row: Fields) -> dict[str, Array]:
        """Nothing where the row has none that the head could score, as with a class column under a language model."""
        task, head = self.task, self._head
        if task.labels == "span":
            return (
                {name: np.asarray(row[name]) for name in SPAN_FIELDS}
                if all(name in row for name in SPAN_FIELDS)
                else {}
            )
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
            tokens = Specimen(self.model).tokens(length + number % 50)[-length:]
            return {"labels": tokens if self._end is None else np.append(tokens[:-1], self._end)}
        return {}


def _decoder_inputs(model: nn.Module, targets: Array) -> Array:
    """What the model itself would make of these labels."""
    with suppress(AttributeError, AssertionError, ValueError, TypeError):
        shifted = core_of(model).prepare_decoder_input_ids_from_labels(labels=torch.tensor(targets)[None])
        return np.array(shifted[0].tolist())
    start = setting_of(model, "decoder_start_token_id", "bos_token_id", "pad_token_id") or 0
    return np.append(start, np.where(targets == IGNORED, start, targets)[:-1])


def _array(cell: object) -> Array:
    return cell.detach().cpu().numpy() if isinstance(cell, torch.Tensor) else np.asarray(cell)
