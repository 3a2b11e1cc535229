"""Turns the inputs of a check, or the built-in ones, into unpadded examples with labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from hf_padkit.check.batches import Array, Fields
from hf_padkit.check.subjects import CheckedExample, ModelSubject, Preprocessor
from hf_padkit.engine.probe.image_trials import made_up_rows
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import config_of, core_of, head_of, setting_of, takes
from hf_padkit.rows.fields import IGNORED, INPUT_NAMES, LABEL_NAMES, SPAN_FIELDS, TARGET_FIELDS, is_bookkeeping
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES
from hf_padkit.rows.media.speech import Speech
from hf_padkit.rows.media.vision import Vision
from hf_padkit.rows.ragged import numbers_in
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tokenizing import text_part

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
    """Gives each input its own labels where they fit the task, and otherwise made-up ones."""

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
