"""Tiny inputs for one model, and passes over them alone and together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product

import numpy as np
import numpy.typing as npt
import torch
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.errors import describe
from hf_padkit.layout.record import Batch, Kind, Layout, as_tensors
from hf_padkit.models import introspection
from hf_padkit.models.introspection import main_output
from hf_padkit.models.length_dependence import PositionTables
from hf_padkit.models.model_rules import ModelRules, Verdict, layout_arguments
from hf_padkit.models.restoring import seed_rng
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.rows.ragged import Array

_FEATURE_SIZES = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
# The other sets are for models that need more tokens than 3 to pool or convolve, or that have room for fewer than 12.
_LENGTH_SETS = ((3, 7, 12), (17, 22, 35), (2, 4, 7))
_TARGET_LENGTH = 5


class CannotRunError(Exception):
    """The model fails on a single example, so there is nothing to compare a batch with."""


class ProbeInputs:
    """A model under measurement. An example is an array of token ids, audio samples or feature frames."""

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

    def tokens(self, length: int) -> Array:
        return self._random.choice(self._ordinary, length)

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

    def run(self, layout: Layout, examples: Sequence[Array], arguments: Batch, filler: float = 0) -> ModelOutput:
        batch = {self.input_name: layout.place(np.concatenate(examples), filler), **arguments}
        if self.task.has_choices:
            batch = {name: value[:, None] if np.ndim(value) == 2 else value for name, value in batch.items()}
        seed_rng(self.model, 0)
        inputs = as_tensors(batch, introspection.device_of(self.model))
        if not self.reads_text:
            inputs[self.input_name] = inputs[self.input_name].to(next(self.model.parameters()).dtype)
        return self.model(**inputs)

    def reference(self, plain_path: Callable[[], Results], rounding: float, least_size: float = 0) -> Reference:
        """Runs the plain path that a fast one is held to."""
        try:
            results = plain_path()
        except Exception as error:
            raise CannotRunError(f"a single example fails with {describe(error)}") from error
        if largest_gap(results, results) > 0:
            raise CannotRunError("a single example gives NaN")
        return Reference(results, rounding, self.perturbed(rounding)(plain_path), least_size)

    @contextmanager
    def perturbed(self, strength: float, where: npt.NDArray[np.bool_] | None = None) -> Iterator[None]:
        """Adds noise of `strength` times their size to the embeddings, or to those at `where`."""

        def perturb(module: nn.Module, inputs: object, output: object) -> object:
            if not isinstance(output, torch.Tensor) or (where is not None and output.shape[:2] != where.shape):
                return output
            noise = self._random.standard_normal(output.shape) * (1 if where is None else where[..., None]) * strength
            return output + torch.as_tensor(noise, dtype=torch.float32).to(output) * output.std()

        main = introspection.token_embedding_of(self.model)
        table = getattr(main, "weight", None)
        with ExitStack() as stack:
            for module in self.model.modules():
                if module is main or (isinstance(module, nn.Embedding) and module.weight is table):
                    stack.callback(module.register_forward_hook(perturb).remove)
            yield


class SingleRuns:
    """Three short examples, each run alone. It notes in the rules what those passes show of the model."""

    def __init__(self, probe_inputs: ProbeInputs, rules: ModelRules, rounding: float) -> None:
        self.inputs, self.rules = probe_inputs, rules
        self.filler = (probe_inputs.pad_id or 0) if probe_inputs.reads_text else 0
        self.targets = [probe_inputs.tokens(_TARGET_LENGTH) for _ in range(3)] if probe_inputs.has_targets else []
        failures = []
        for attempt in product((True, False), _LENGTH_SETS, (True, False)):
            self._takes_mask, self._lengths, self._takes_use_cache = attempt
            self.examples = [probe_inputs.example(length) for length in self._lengths]
            try:
                self.reference = probe_inputs.reference(self._each_alone, rounding)
                break
            except CannotRunError as error:
                failures.append(error)
        else:
            raise failures[1]  # the plainest call
        self.alone = self.reference.results
        sizes = [len(result) if result.ndim else 0 for result in self.alone]
        if sizes == [len(example) for example in self.examples]:
            rules.output = "tokens"
        elif probe_inputs.has_targets and set(sizes) == {_TARGET_LENGTH}:
            rules.output = "targets"
        else:
            rules.output = "example" if len({result.shape for result in self.alone}) == 1 else "other"
        rules.measured, rules.takes_mask, rules.takes_use_cache = True, self._takes_mask, self._takes_use_cache
        rules.hard_limit = self.tables.hard_limit(probe_inputs.model) if probe_inputs.reads_text else None

    def another(self, index: int) -> Array:
        """Other tokens, as many as this example has."""
        return self.inputs.example(self._lengths[index])

    def run(self, index: int, **extra: object) -> ModelOutput:
        layout = Layout.of("right", [len(self.examples[index])])
        arguments = layout_arguments(layout, Verdict(), mask=self._takes_mask)
        if self.targets:
            arguments["decoder_input_ids"] = self.targets[index][None]
        return self.inputs.run(layout, self.examples[index : index + 1], arguments | extra)

    def together(self, kind: Kind, examples: Sequence[Array], recipe: Verdict, filler: int | None = None) -> Results:
        rules, layout = self.rules, Layout.of(kind, [len(example) for example in examples])
        arguments = rules.arguments(layout, recipe)
        if self.targets:
            arguments["decoder_input_ids"] = np.stack(self.targets)
        self.latest = self.inputs.run(layout, examples, arguments, self.filler if filler is None else filler)
        output = main_output(self.latest)
        if rules.output == "tokens":
            return layout.split(output)
        if rules.output == "other" and layout.has_padding:
            return [row[: len(alone)] for row, alone in zip(output, self.alone, strict=True)]
        return list(output)

    def _each_alone(self) -> Results:
        self.tables = PositionTables(self._lengths[-1])
        outputs = [self.run(0, **{"use_cache": False} if self._takes_use_cache else {}), self.run(1)]
        if self.targets:  # FSMT's decoder gives other results without a cache
            outputs[0] = self.run(0)
        with self.tables:
            outputs.append(self.run(2))
        self._pooled_alone = outputs[0].get("pooler_output") if isinstance(outputs[0], Mapping) else None
        return [main_output(output)[0] for output in outputs]

    def pooler_caveat(self) -> str:
        """Bare encoders have a second output that reads column 0. Judged on the latest batch."""
        if not isinstance(self._pooled_alone, torch.Tensor):
            return ""
        pooled = self.latest["pooler_output"]
        if len(pooled) == len(self.examples) and self.reference.explains(
            largest_gap([pooled[:1]], [self._pooled_alone])
        ):
            return ""
        return "last_hidden_state is right, but pooler_output reads the first column; use hf_padkit.pool instead"
