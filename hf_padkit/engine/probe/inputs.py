"""Makes up tiny inputs for one model, and runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.engine.probe.failures import CannotRunError, raise_if_passing
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.errors import describe
from hf_padkit.layout.record import Batch, as_tensors
from hf_padkit.models import introspection
from hf_padkit.models.isolation import private_rng
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.patching import patch_method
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

    def run_pass(
        self, strategy: Strategy, rules: ModelRules, examples: Sequence[Array], extra: Batch, filler: float = 0
    ) -> ModelOutput:
        """Runs the examples through the very code that will lay out and run the user's."""
        one = strategy.bare_pass(layout := strategy.layout(examples), examples, rules)
        with one.strategy.active(self.model, rules, one):
            return self.run(layout.place(np.concatenate(examples), filler), strategy.arguments(rules, layout) | extra)

    def run(self, sequences: Array, arguments: Batch) -> ModelOutput:
        batch = {self.input_name: sequences, **arguments}
        if self.task.has_choices:
            batch = {name: value[:, None] if np.ndim(value) == 2 else value for name, value in batch.items()}
        inputs = as_tensors(batch, introspection.device_of(self.model))
        if not self.reads_text:
            inputs[self.input_name] = inputs[self.input_name].to(next(self.model.parameters()).dtype)
        with private_rng():  # a model that draws random numbers even in eval mode draws the same in every pass
            return self.model(**inputs)

    def reference(self, plain_path: Callable[[], Results], rounding: float, least_size: float = 0) -> Reference:
        """Runs the plain path that a fast one is held to."""
        try:
            results = plain_path()
        except Exception as error:
            raise_if_passing(error)
            raise CannotRunError(f"a single example fails with {describe(error)}") from error
        if largest_gap(results, results) > 0:
            raise CannotRunError("a single example gives NaN")
        return Reference(results, rounding, self.perturbed(rounding)(plain_path), least_size)

    @contextmanager
    def perturbed(self, strength: float, where: npt.NDArray[np.bool_] | None = None) -> Iterator[None]:
        """Adds noise of `strength` times their size to the embeddings, or to those at `where`."""

        def perturb(_: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            output = forward(*args, **kwargs)
            if not isinstance(output, torch.Tensor) or (where is not None and output.shape[:2] != where.shape):
                return output
            noise = self._random.standard_normal(output.shape) * (1 if where is None else where[..., None]) * strength
            return output + torch.as_tensor(noise, dtype=torch.float32).to(output) * output.std()

        main = introspection.token_embedding_of(self.model)
        if not isinstance(main, nn.Module):
            main = next((part for part in self.model.modules() if isinstance(part, nn.Conv1d | nn.Linear)), None)
        table = getattr(main, "weight", None)
        tied = (part for part in self.model.modules() if isinstance(part, nn.Embedding) and part.weight is table)
        with patch_method({main, *tied} - {None}, perturb):
            yield
