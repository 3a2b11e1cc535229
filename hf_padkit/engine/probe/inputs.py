"""Makes up tiny inputs for one model, and runs them."""

from collections.abc import Callable

import numpy as np
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.engine.comparison import perturbed
from hf_padkit.engine.probe.failures import CannotRunError, running_alone
from hf_padkit.layout.record import Batch, as_tensors
from hf_padkit.models import introspection
from hf_padkit.models.isolation import private_rng
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.rows.ragged import Array

_FEATURE_SIZES = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")


class ProbeInputs:
    """An example is an array of token ids, audio samples or feature frames."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.task = introspection.task_of(model)
        self.input_name = introspection.input_name_of(model)
        self.reads_text = self.input_name == "input_ids"
        self.vocab_size = introspection.vocab_size_of(model)
        self.pad_id = introspection.pad_id_of(model)
        self.has_targets = introspection.is_encoder_decoder(model) and (self.task.generates or not self.task.known)
        self._random = np.random.default_rng(0)
        settings = [getattr(introspection.config_of(model), "__dict__", {})]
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

    def tokens(self, length: int, *, unlike: int | None = None) -> Array:
        return self._random.choice([token for token in self._ordinary if token != unlike], length)

    def example(self, length: int) -> Array:
        if self.input_name == "input_values":
            return self._random.standard_normal(length * 320).astype(np.float32)
        if not self.reads_text:
            features = introspection.setting_of(self.model, *_FEATURE_SIZES) or 80
            return self._random.standard_normal((length * 8, features)).astype(np.float32)
        ids = self.tokens(length)
        end = introspection.setting_of(self.model, "eos_token_id")
        if introspection.is_encoder_decoder(self.model) and end is not None:
            ids[-1] = np.ravel(end)[0]  # their classifiers read the state at the closing EOS
        return ids

    def run(self, sequences: Array, arguments: Batch) -> ModelOutput:
        return self.call(self.as_choices({self.input_name: sequences, **arguments}))

    def as_choices(self, batch: Batch) -> Batch:
        """For a multiple-choice head, make each row a question with one choice."""
        if not self.task.has_choices:
            return batch
        return {name: value[:, None] if getattr(value, "ndim", 0) == 2 else value for name, value in batch.items()}

    def call(self, batch: Batch) -> ModelOutput:
        inputs = as_tensors(batch, introspection.device_of(self.model))
        if not self.reads_text:
            inputs[self.input_name] = inputs[self.input_name].to(next(self.model.parameters()).dtype)
        with private_rng():  # a model that draws random numbers even in eval mode draws the same in every pass
            return self.model(**inputs)

    def reference(self, plain_path: Callable[[], Results], rounding: float, least_size: float = 0) -> Reference:
        """Run the plain path that a fast one is held to."""

        def with_noise() -> Results:
            with perturbed(self.model, rounding):
                return plain_path()

        with running_alone():
            results = plain_path()
        if largest_gap(results, results) > 0:
            raise CannotRunError("a single example gives NaN")
        return Reference(results, rounding, with_noise, least_size)
