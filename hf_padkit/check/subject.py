"""The model under check, its examples, and how to run it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from hf_padkit.models import anatomy
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.restoring import as_if_fresh
from hf_padkit.rows.tokenizing import text_part

Array = npt.NDArray[Any]
Collate = Callable[[list[Any]], Any]
Forward = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Example:
    number: int
    """Its place among the inputs."""
    inputs: dict[str, Array]
    length: int
    labels: dict[str, Array] = field(default_factory=dict)
    own_labels: bool = False
    """Whether the labels are the user's, and not made up."""

    def row(self, *, labelled: bool) -> dict[str, Any]:
        """A fresh copy, as a dataset would hold it."""
        cells = self.inputs | (self.labels if labelled else {})
        return {
            name: cell.copy() if name.startswith("input_") and cell.dtype.kind == "f" else cell.tolist()
            for name, cell in cells.items()
        }


@dataclass(frozen=True)
class Subject:
    """A model that takes its batch as keyword arguments, as those of Transformers do."""

    model: Any
    rules: ModelRules
    examples: list[Example]
    tokenizer: Any = None
    task: Any = None
    collator: Collate | None = None
    forward: Forward | None = None

    @property
    def reads_text(self) -> bool:
        return self.rules.input_name == "input_ids"

    @property
    def end_token(self) -> int | None:
        return end_token_of(self.model, self.tokenizer, self.rules.vocab_size)

    def single(self, member: int, *, labelled: bool = False) -> dict[str, torch.Tensor]:
        """One example with a batch axis. No padding code is involved."""
        example = self.examples[member]
        cells = example.inputs | (example.labels if labelled else {})
        return {name: torch.tensor(cell)[None] for name, cell in cells.items()}

    def fresh(self) -> Any:
        """Keeps a model that adapts to the lengths it has seen from carrying them into the next pass."""
        return as_if_fresh(self.model) if self.rules.length_faults else nullcontext()

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        device = anatomy.device_of(self.model)
        moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
        if not self.reads_text:
            moved[self.rules.input_name] = moved[self.rules.input_name].to(dtype_of(self.model))
        return moved

    def run(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        batch = self.on_device(inputs)
        with self.fresh():
            return comparable(self.forward(self.model, batch) if self.forward else self.model(**batch))

    def token_text(self, token: int) -> str | None:
        tokenizer = text_part(self.tokenizer)
        return tokenizer.decode([token]) if hasattr(tokenizer, "decode") else None


@dataclass(frozen=True)
class CustomSubject:
    """Any module. Only the user's collator knows its rows, and only the user's `forward` its batches."""

    model: Any
    examples: list[Any]
    numbers: list[int]
    collator: Collate
    forward: Forward | None = None

    def single(self, member: int) -> Any:
        return self.collate([member])

    def collate(self, members: list[int]) -> Any:
        return self.collator([deepcopy(self.examples[member]) for member in members])

    def run(self, inputs: Any) -> torch.Tensor:
        device = anatomy.device_of(self.model)
        batch = inputs.to(device) if hasattr(inputs, "to") else inputs
        if self.forward is not None:
            return comparable(self.forward(self.model, batch))
        return comparable(self.model(**batch) if isinstance(batch, Mapping) else self.model(batch))


def comparable(outputs: Any) -> torch.Tensor:
    output = anatomy.main_output(outputs).detach()
    return output.to("cpu", torch.promote_types(output.dtype, torch.float32))


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)


def end_token_of(model: nn.Module, tokenizer: Any, vocab_size: int | None) -> int | None:
    known = [getattr(text_part(tokenizer), "eos_token_id", None), *np.ravel(anatomy.setting_of(model, "eos_token_id"))]
    return next((int(token) for token in known if token is not None and 0 <= token < (vocab_size or np.inf)), None)
