"""Tiny inputs for one model, and passes over them alone and in a batch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from hf_padkit.layout.record import Layout, as_tensors
from hf_padkit.models import anatomy
from hf_padkit.models.restoring import seed_rng

Example = npt.NDArray[Any]

_FEATURE_SIZES = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")


class Specimen:
    """A model under measurement. An example is an array of token ids, audio samples or feature frames."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.task = anatomy.task_of(model)
        self.input_name = anatomy.input_name_of(model)
        self.reads_text = self.input_name == "input_ids"
        self.vocab_size = vocab_size_of(model)
        self.pad_id = pad_id_of(model)
        self.has_targets = anatomy.is_encoder_decoder(model) and self.task in ("seq2seq", None)
        self._random = np.random.default_rng(0)
        settings = [getattr(anatomy.config_of(model), "__dict__", {})]
        settings += [vars(part) for part in settings[0].values() if hasattr(part, "sub_configs")]
        special = {
            token
            for table in settings
            for name, value in table.items()
            if name.endswith(("_id", "_index"))
            for token in (value if isinstance(value, list) else [value])
            if isinstance(token, int)
        }
        size = self.vocab_size or 100
        ordinary = range(1000, 2000) if size > 4000 else range(min(10, size // 4), min(100, size))
        self._ordinary = [token for token in ordinary if token not in special]

    def tokens(self, length: int) -> Example:
        return self._random.choice(self._ordinary, length)

    def example(self, length: int) -> Example:
        if self.input_name == "input_values":
            return self._random.standard_normal(length * 320).astype(np.float32)
        if not self.reads_text:
            features = anatomy.setting_of(self.model, *_FEATURE_SIZES) or 80
            return self._random.standard_normal((length * 8, features)).astype(np.float32)
        ids = self.tokens(length)
        end = anatomy.setting_of(self.model, "eos_token_id")
        if anatomy.is_encoder_decoder(self.model) and end is not None:
            ids[-1] = np.ravel(end)[0]  # their classifiers read the state at the closing EOS
        return ids

    def run(self, layout: Layout, examples: Sequence[Example], arguments: dict[str, Any], filler: float = 0) -> Any:
        batch = {self.input_name: layout.place(np.concatenate(examples), filler), **arguments}
        if self.task == "multiple_choice":
            batch = {name: value[:, None] if np.ndim(value) == 2 else value for name, value in batch.items()}
        seed_rng(self.model, 0)
        inputs = as_tensors(batch, anatomy.device_of(self.model))
        if not self.reads_text:
            inputs[self.input_name] = inputs[self.input_name].to(next(self.model.parameters()).dtype)
        return self.model(**inputs)

    @contextmanager
    def shaken(self, where: npt.NDArray[np.bool_], strength: float) -> Iterator[None]:
        """Adds noise to the embeddings at `where`, `strength` times their size, and leaves the ids alone."""

        def shake(module: nn.Module, inputs: Any, output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or output.shape[:2] != where.shape:
                return output
            noise = self._random.standard_normal(output.shape) * where[..., None] * strength
            return output + torch.as_tensor(noise, dtype=torch.float32).to(output) * output.std()

        main = anatomy.token_embedding_of(self.model)
        table = getattr(main, "weight", None)
        with ExitStack() as stack:
            for module in self.model.modules():
                if module is main or (isinstance(module, nn.Embedding) and module.weight is table):
                    stack.callback(module.register_forward_hook(shake).remove)
            yield


def vocab_size_of(model: nn.Module) -> int | None:
    embedding = anatomy.token_embedding_of(model)
    size = getattr(embedding, "num_embeddings", None) or anatomy.setting_of(model, "vocab_size")
    return size if isinstance(size, int) else None


def pad_id_of(model: nn.Module) -> int | None:
    pad_id, size = anatomy.setting_of(model, "pad_token_id"), vocab_size_of(model)
    return pad_id if isinstance(pad_id, int) and pad_id >= 0 and (size is None or pad_id < size) else None
