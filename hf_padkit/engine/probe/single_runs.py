"""Three short examples, each run alone, which the trials hold their batches to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from transformers.utils import ModelOutput

from hf_padkit.engine.probe.failures import CannotRunError
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.introspection import main_output
from hf_padkit.models.length_dependence import PositionTables
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.tolerance import Reference, Results, largest_gap
from hf_padkit.rows.ragged import Array

# The other sets are for models that need more tokens than 3 to pool or convolve, or that have room for fewer than 12.
_LENGTH_SETS = ((3, 7, 12), (17, 22, 35), (2, 4, 7))
_TARGET_LENGTH = 5


@dataclass(frozen=True)
class BatchRun:
    results: Results
    """Each example's part of the main output."""
    outputs: ModelOutput


class SingleRuns:
    def __init__(self, inputs: ProbeInputs, rounding: float) -> None:
        self.inputs, self._rounding = inputs, rounding
        self._with_tokens: dict[tuple[int, ...], tuple[list[Array], Reference]] = {}
        self.filler = (inputs.pad_id or 0) if inputs.reads_text else 0
        self.targets = [inputs.tokens(_TARGET_LENGTH) for _ in range(3)] if inputs.has_targets else []
        failures = []
        for attempt in product((True, False), _LENGTH_SETS, (True, False)):
            self._takes_mask, self._lengths, self._takes_use_cache = attempt
            self.examples = [inputs.example(length) for length in self._lengths]
            try:
                self.reference = inputs.reference(self._each_alone, rounding)
                break
            except CannotRunError as error:
                failures.append(error)
        else:
            raise failures[1]  # the plainest call
        self.alone = self.reference.results

    def facts(self) -> dict[str, Any]:
        """Gives the fields of `ModelRules` that these passes show."""
        return {
            "measured": True,
            "output": self._output_axis(),
            "takes_mask": self._takes_mask,
            "takes_use_cache": self._takes_use_cache,
            "hard_limit": self.tables.hard_limit(self.inputs.model) if self.inputs.reads_text else None,
        }

    def _output_axis(self) -> str:
        sizes = [len(result) if result.ndim else 0 for result in self.alone]
        if sizes == [len(example) for example in self.examples]:
            return "tokens"
        if self.inputs.has_targets and set(sizes) == {_TARGET_LENGTH}:
            return "targets"
        return "example" if len({result.shape for result in self.alone}) == 1 else "other"

    def another(self, index: int) -> Array:
        """Makes an example with other tokens, as many as this one has."""
        return self.inputs.example(self._lengths[index])

    def with_tokens_inside(self, tokens: tuple[int, ...]) -> tuple[list[Array], Reference]:
        """Gives two examples with these tokens inside, and the single run of the second, which a batch would pad."""
        if tokens not in self._with_tokens:
            examples = [self.examples[index].copy() for index in (2, 1)]
            for example in examples:
                example[1 : min(1 + len(tokens), len(example) - 1)] = tokens[: len(example) - 2]

            def alone() -> Results:
                return [main_output(self.run(1, examples[1]))[0]]

            self._with_tokens[tokens] = examples, self.inputs.reference(alone, self._rounding)
        return self._with_tokens[tokens]

    def run(self, index: int, example: Array | None = None, /, **extra: object) -> ModelOutput:
        """Runs one example through the model's plain `forward`, or another in its place."""
        example = self.examples[index] if example is None else example
        arguments = {"attention_mask": np.ones((1, len(example)), np.int64)} if self._takes_mask else {}
        if self.targets:
            arguments["decoder_input_ids"] = self.targets[index][None]
        return self.inputs.run(example[None], arguments | extra)

    def together(
        self, strategy: Strategy, rules: ModelRules, examples: Sequence[Array], filler: int | None = None
    ) -> BatchRun:
        """Runs the examples as one pass of the strategy. `rules` hold the verdict that is being tried."""
        layout = strategy.layout(examples)
        targets = {"decoder_input_ids": np.stack(self.targets * len(examples))[: len(examples)]} if self.targets else {}
        outputs = self.inputs.run_pass(strategy, rules, examples, targets, self.filler if filler is None else filler)
        output = main_output(outputs)
        if rules.output == "tokens":
            return BatchRun(layout.split(output), outputs)
        if rules.output == "other" and layout.has_padding and examples is self.examples:
            return BatchRun([row[: len(alone)] for row, alone in zip(output, self.alone, strict=True)], outputs)
        return BatchRun(list(output), outputs)

    def _each_alone(self) -> Results:
        self.tables = PositionTables(self._lengths[-1])
        outputs = [self.run(0, **{"use_cache": False} if self._takes_use_cache else {}), self.run(1)]
        if self.targets:  # FSMT's decoder gives other results without a cache
            outputs[0] = self.run(0)
        with self.tables:
            outputs.append(self.run(2))
        self._pooled_alone = outputs[0].get("pooler_output") if isinstance(outputs[0], Mapping) else None
        return [main_output(output)[0] for output in outputs]

    def pooler_caveat(self, outputs: ModelOutput) -> str:
        """Bare encoders have a second output that reads column 0. `outputs` are those of all three examples."""
        if not isinstance(self._pooled_alone, torch.Tensor):
            return ""
        pooled = outputs["pooler_output"]
        has_a_row_for_each = len(pooled) == len(self.examples)
        if has_a_row_for_each and self.reference.explains(largest_gap([pooled[:1]], [self._pooled_alone])):
            return ""
        return "last_hidden_state is right, but pooler_output reads the first column; use hf_padkit.pool instead"
