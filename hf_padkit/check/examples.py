"""Turns the user's inputs into unpadded examples, and picks those that the cases run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hf_padkit.check.labelling import decoder_inputs, given_labels, made_up_labels
from hf_padkit.check.subject import Array, Example, end_token_of
from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import config_of, takes
from hf_padkit.models.head_labels import head_of
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.reader import RowEncoder
from hf_padkit.rows.speech import Speech
from hf_padkit.rows.tokenizing import text_part

# All picked examples share one batch, whose outputs are held several times over.
_MOST_POSITIONS = {"input_ids": 4096, "input_values": 1_000_000, "input_features": 12_000}
_FEWEST_EXAMPLES = 3


@dataclass
class ExampleReader:
    model: Any
    tokenizer: Any
    rules: ModelRules
    task: Any
    max_length: int | None
    cut: list[int] = field(default_factory=list)
    """The numbers of the inputs that were too long."""

    def __post_init__(self) -> None:
        self._head = head_of(self.model)
        self._speech = Speech.of(self.tokenizer, self._head.decoder_start)
        self._end = end_token_of(self.model, self.tokenizer, self.rules.vocab_size)
        self.limit = min(filter(None, (self.max_length, self.rules.hard_limit)), default=None)

    def read(self, inputs: Sequence[Any]) -> list[Example]:
        encoder = RowEncoder(text_part(self.tokenizer), self.task, self._head.label_ids, speech=self._speech)
        rows = encoder.encoded([self._raw(one) for one in inputs], range(len(inputs)))
        return [self._example(row, number) for number, row in enumerate(rows)]

    def _raw(self, one: Any) -> Any:
        if isinstance(one, tuple | list) and len(one) == 2 and isinstance(one[0], str):
            return {"text": one[0], "text_pair": one[1]}
        if self.rules.input_name != "input_ids" and not isinstance(one, Mapping):
            return {"audio" if self._speech.extractor else self.rules.input_name: one}
        return one

    def _example(self, row: Mapping[str, Any], number: int) -> Example:
        name = self.rules.input_name
        if name not in row:
            raise PadkitError(f"Input {number} has no `{name}`, which {self.rules.name} reads. It has {list(row)}.")
        labels = given_labels(row, self.task, self._head)
        if name == "input_ids":
            inputs = self._text(row, labels, number)
            length = inputs[name].shape[-1]
        else:
            inputs = {name: _array(row[name]).astype(np.float32)}
            length = inputs[name].shape[time_axis(self.model, name)]
        if self.rules.takes_mask and not has_fixed_frames(self.model, name):
            inputs["attention_mask"] = np.ones(inputs[name].shape if name == "input_ids" else length, dtype=np.int64)
        own = bool(labels)
        if own and self.task == "causal_lm" and number in self.cut[-1:] and (labels["labels"][1:] == IGNORED).all():
            labels = {}  # the cut took the whole answer
        labels = labels or made_up_labels(self.model, self.rules, self.task, inputs[name], number, self._end)
        if self.rules.encoder_decoder and self.task in ("seq2seq", None):
            inputs["decoder_input_ids"] = decoder_inputs(self.model, labels["labels"][: self.limit])
            labels = {"labels": labels["labels"][: self.limit]} if self.task else {}
        return Example(number, inputs, length, labels, own)

    def _text(self, row: Mapping[str, Any], labels: dict[str, Array], number: int) -> dict[str, Array]:
        """The ids and token types without any padding that they brought. Labels per token are cut with them."""
        ids = self._ids(row["input_ids"], number)
        inputs = {"input_ids": ids}
        if np.any(types := _array(row.get("token_type_ids", 0))) and takes(self.model, "token_type_ids"):
            inputs["token_type_ids"] = types
        if self.task == "multiple_choice":
            choices = inputs if ids.ndim == 2 else {"input_ids": np.stack([ids, ids[::-1]])}
            return {name: cell[:, : self.limit] for name, cell in choices.items()}
        kept = np.flatnonzero(_array(row.get("attention_mask", np.ones_like(ids))))
        closes = self.task == "causal_lm" and self._end is not None and not labels and ids[kept[-1]] != self._end
        if self.limit and len(kept) + closes > self.limit:
            self.cut.append(number)
            kept = np.append(kept[: self.limit - closes - 1], kept[-1])  # the last may be a token that the head reads
        if self.task in ("causal_lm", "masked_lm", "token_classification") and labels:
            if labels["labels"].shape != ids.shape:
                raise PadkitError(f"Input {number} has {len(ids)} tokens, but not as many labels. Give one for each.")
            labels["labels"] = labels["labels"][kept]
        inputs = {name: cell[kept] for name, cell in inputs.items()}
        if closes:
            last = {"input_ids": self._end or 0, "token_type_ids": 0}
            inputs = {name: np.append(cell, last[name]) for name, cell in inputs.items()}
        return inputs

    def _ids(self, cell: Any, number: int) -> Array:
        try:
            ids = _array(cell)
        except ValueError:
            ids = np.zeros(0)
        if not ids.size or ids.dtype.kind not in "iu" or ids.ndim > 1 + (self.task == "multiple_choice"):
            raise PadkitError(f"Input {number} is {cell!r:.60}. Give it some text, or one list of token ids.")
        if ids.min() < 0 or ids.max() >= (self.rules.vocab_size or np.inf):
            raise PadkitError(
                f"Input {number} holds token ids from {ids.min()} to {ids.max()}, but {self.rules.name} embeds "
                f"{self.rules.vocab_size} tokens. Use the model's own tokenizer."
            )
        return ids.astype(np.int64)


def pick(lengths: Sequence[int], most: int, input_name: str = "") -> list[int]:
    """The shortest, the longest and an even spread between them, in the order given."""
    fitting = _MOST_POSITIONS[input_name] // max(lengths) if input_name in _MOST_POSITIONS else most
    count = min(len(lengths), most, max(fitting, _FEWEST_EXAMPLES))
    ranks = np.linspace(0, len(lengths) - 1, count).round().astype(int)
    return sorted(np.argsort(lengths, kind="stable")[ranks].tolist())


def has_fixed_frames(model: Any, input_name: str) -> bool:
    """Whisper's features always span 30 seconds, with time as their last axis."""
    return input_name == "input_features" and hasattr(config_of(model), "max_source_positions")


def time_axis(model: Any, input_name: str) -> int:
    return -2 if input_name == "input_features" and not has_fixed_frames(model, input_name) else -1


def _array(cell: Any) -> Array:
    return cell.detach().cpu().numpy() if isinstance(cell, torch.Tensor) else np.asarray(cell)
