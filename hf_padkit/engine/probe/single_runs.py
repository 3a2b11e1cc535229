"""Made-up examples, each run alone when a trial first asks for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from transformers.utils import ModelOutput

from hf_padkit.engine.comparison import Alone
from hf_padkit.engine.probe.failures import CannotRunError, running_alone
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.models.introspection import main_output, setting_of
from hf_padkit.models.length_dependence import PositionTables
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.rows.ragged import Array

# The other sets are for models that need more tokens to pool or convolve, or that have room for fewer than 12.
_USUAL_LENGTHS, _LONG_LENGTHS, _SHORT_LENGTHS = (3, 9, 12), (17, 22, 35), (2, 4, 7)
_TARGET_LENGTH = 5
# The pad comes last, since a model may give it no position, and the positions before it must be seen to count up.
_SPECIAL_KINDS = ("mask_token_id", "bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, eq=False)
class MadeUp:
    """One example of a trial's batch."""

    inputs: Array
    target: Array | None = None
    is_subject: bool = field(default=False, kw_only=True)
    """Whether its result is compared with its run alone. The others are only its neighbours."""


class SingleRuns:
    """The first run shows how the model is called. Its example holds the special tokens, and serves most trials."""

    def __init__(self, inputs: ProbeInputs, rounding: float) -> None:
        self.inputs, self._rounding = inputs, rounding
        self._outputs: dict[bytes, ModelOutput] = {}
        self._comparisons: dict[tuple[bytes, ...], Alone] = {}
        self.filler = (inputs.pad_id or 0) if inputs.reads_text else 0
        self.target = inputs.tokens(_TARGET_LENGTH) if inputs.has_targets else None
        failures = []
        for attempt in product((True, False), self._length_sets(), (True, False)):
            self._takes_mask, self._lengths, self._takes_use_cache = attempt
            try:
                self._run_first()
                break
            except CannotRunError as error:
                failures.append(error)
        else:
            raise failures[1]  # the plainest call

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The fields of `ModelRules` that a single run shows."""
        return {
            "measured": True,
            "output": self._output_axis(),
            "takes_mask": self._takes_mask,
            "takes_use_cache": self._takes_use_cache,
            "hard_limit": self.tables.hard_limit(self.inputs.model) if self.inputs.reads_text else None,
        }

    def subject(self, inputs: Array) -> MadeUp:
        return MadeUp(inputs, self.target, is_subject=True)

    def another(self, index: int) -> MadeUp:
        """Make a neighbour with other tokens than `examples[index]`, and as many."""
        return MadeUp(self.inputs.example(self._lengths[index]), self.target)

    def holding(self, tokens: Sequence[int], example: Array) -> Array:
        """Return the example with as many of these tokens as fit before its last one."""
        example, fitting = example.copy(), tokens[max(0, len(tokens) - len(example) + 2) :]
        example[len(example) - 1 - len(fitting) : -1] = fitting
        return example

    def alone(self, *examples: MadeUp) -> Alone:
        """Return what a batch must give for these examples."""

        def again() -> Results:
            with running_alone():
                return [main_output(self.run(example))[0] for example in examples]

        if (key := tuple(map(_key_of, examples))) not in self._comparisons:
            results = [main_output(self.outputs_of(example))[0] for example in examples]
            self._comparisons[key] = Alone(self.inputs.model, again, self._rounding, results=results)
        return self._comparisons[key]

    def runs_alone(self, example: MadeUp) -> bool:
        try:
            self.outputs_of(example)
        except CannotRunError:
            return False
        return True

    def outputs_of(self, example: MadeUp, **extra: object) -> ModelOutput:
        if (key := _key_of(example)) not in self._outputs:
            with running_alone():
                outputs = self.run(example, **extra)
            if main_output(outputs).isnan().any():
                raise CannotRunError("a single example gives NaN")
            self._outputs[key] = outputs
        return self._outputs[key]

    def run(self, example: MadeUp, /, **extra: object) -> ModelOutput:
        """Run one example through the model's plain `forward`."""
        arguments = {"attention_mask": np.ones((1, len(example.inputs)), np.int64)} if self._takes_mask else {}
        if example.target is not None:
            arguments["decoder_input_ids"] = example.target[None]
        return self.inputs.run(example.inputs[None], arguments | extra)

    def pooler_caveat(self, examples: Sequence[MadeUp], outputs: ModelOutput) -> str:
        """Bare encoders have a second output that reads column 0. `outputs` are those of a batch of these examples."""
        place, subject = next((place, example) for place, example in enumerate(examples) if example.is_subject)
        alone = self.outputs_of(subject)
        if not isinstance(alone, Mapping) or not isinstance(alone.get("pooler_output"), torch.Tensor):
            return ""
        pooled = outputs["pooler_output"]
        gap = largest_gap([pooled[place : place + 1]], [alone["pooler_output"]])
        if len(pooled) == len(examples) and self.alone(subject).explains(gap):
            return ""
        return "last_hidden_state is right, but pooler_output reads the first column; use hf_padkit.pool instead"

    def _length_sets(self) -> Sequence[tuple[int, int, int]]:
        """An index beyond a table would be fatal on a GPU, so no set is tried that the config has no room for."""
        room = setting_of(self.inputs.model, "max_position_embeddings") if self.inputs.reads_text else None
        room = room - 2 if isinstance(room, int) and room > 0 else np.inf  # some positions start at 2
        return [lengths for lengths in (_USUAL_LENGTHS, _LONG_LENGTHS) if lengths[-1] <= room] + [_SHORT_LENGTHS]

    def _run_first(self) -> None:
        self.examples = [self.inputs.example(length) for length in self._lengths]
        self.plain = self.subject(self.examples[1])
        """The middle example, which a batch pads and gives a neighbour on each side."""
        self.special_tokens = self._special_tokens()
        self.special = self.subject(self.holding(self.special_tokens, self.examples[1]))
        """`plain` with the special tokens inside, or `plain` itself where the model takes no such row."""
        try:
            self._watch(self.special)
        except CannotRunError:
            if not self.special_tokens:
                raise
            self.special, self.special_tokens = self.plain, ()
            self._watch(self.plain)

    def _watch(self, example: MadeUp) -> None:
        no_cache = {"use_cache": False} if self._takes_use_cache else {}
        if no_cache and self.target is not None:  # FSMT's decoder gives other results without a cache
            with running_alone():
                self.run(example, **no_cache)
            no_cache = {}
        self.tables = PositionTables(len(example.inputs) - 2 * self.inputs.reads_text)
        with self.tables:
            self.outputs_of(example, **no_cache)

    def _special_tokens(self) -> tuple[int, ...]:
        if not self.inputs.reads_text:
            return ()
        settings = (setting_of(self.inputs.model, kind) for kind in _SPECIAL_KINDS)
        known = [token for value in settings for token in np.ravel(value)[:1].tolist()]
        usable = [token for token in known if isinstance(token, int) and 0 <= token < (self.inputs.vocab_size or 0)]
        return tuple(dict.fromkeys(reversed(usable)))[::-1]

    def _output_axis(self) -> str:
        result, length = main_output(self.outputs_of(self.special))[0], len(self.special.inputs)
        size = len(result) if result.ndim else 0
        if result.ndim > 1 and size == length:
            return "tokens"
        if result.ndim > 1 and self.target is not None and size == _TARGET_LENGTH:
            return "targets"
        if result.ndim < 2 and size != length:
            return "example"
        longer = main_output(self.outputs_of(self.subject(self.examples[2])))[0]
        if longer.shape == result.shape:
            return "example"
        return "tokens" if (size, len(longer)) == (length, len(self.examples[2])) else "other"


def _key_of(example: MadeUp) -> bytes:
    return example.inputs.tobytes() + (b"" if example.target is None else b"|" + example.target.tobytes())
