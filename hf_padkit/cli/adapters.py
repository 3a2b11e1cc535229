"""Opens a PEFT adapter as it was saved, on a base model with the head and the vocabulary that it was trained with."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from transformers.utils import find_adapter_config_file

from hf_padkit.errors import PadkitError, describe

_TASKS = {
    "SEQ_2_SEQ_LM": "seq2seq",
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
    "QUESTION_ANS": "question_answering",
}
_CLASSIFIER = re.compile(r"(.*\.)?(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


@dataclass
class SavedAdapter:
    name: str
    revision: str | None
    base: str
    base_revision: str | None
    task: str | None

    @classmethod
    def at(cls, name: str, revision: str | None) -> Self | None:
        with suppress(Exception):  # whatever is wrong with the name, loading the model will say
            saved = json.loads(Path(find_adapter_config_file(name, revision=revision)).read_text())
            if (base := saved["base_model_name_or_path"]) and base != name:
                return cls(name, revision, base, saved.get("revision"), _TASKS.get(saved.get("task_type")))
        return None

    def head_settings(self) -> dict[str, object]:
        """The number of labels is saved nowhere but in the shape of the head."""
        counts = [shape[0] for name, shape in self._shapes.items() if _CLASSIFIER.fullmatch(name)]
        return {"num_labels": counts[0], "ignore_mismatched_sizes": True} if counts else {}

    def holds(self, weight: str) -> bool:
        return weight in self._shapes

    def onto(self, model: Any) -> Any:
        embedding = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
        for name, module in model.named_modules():
            if module is embedding and (shape := self._shapes.get(f"{name}.weight")):
                model.resize_token_embeddings(shape[0], mean_resizing=False)  # tokens may have been added
                break
        try:
            return self._peft.PeftModel.from_pretrained(model, self.name, revision=self.revision, torch_device="cpu")
        except Exception as error:
            raise PadkitError(f"Cannot load the adapter '{self.name}' onto '{self.base}': {describe(error)}") from error

    @cached_property
    def _peft(self) -> Any:
        if find_spec("peft") is None:
            raise PadkitError(f"'{self.name}' holds an adapter, which needs PEFT. Run `pip install peft`.")
        return import_module("peft")

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        """By the names that the weights have in the base model."""
        peft = self._peft
        try:
            weights = peft.load_peft_weights(self.name, device="cpu", revision=self.revision)
        except Exception as error:
            raise PadkitError(f"Cannot load the weights of the adapter '{self.name}': {describe(error)}") from error
        wrappers = re.compile(r"^base_model\.model\.|(token_adapter|base_layer)\.")
        return {wrappers.sub("", name): weight.shape for name, weight in weights.items()}
