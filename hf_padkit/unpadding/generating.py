"""Serves calls of a model's own `generate` from padkit's engine, and returns the padded tensor that stock would."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from hf_padkit.batches.collation import Collation
from hf_padkit.batches.unbatching import Mask
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.generation.choosing.processors import SAME_FOR_ANY_PADDING
from hf_padkit.generation.generating import Generating
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import refused_option_in
from hf_padkit.inference.streaming import all_results
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import is_encoder_decoder
from hf_padkit.models.restoring import evaluating
from hf_padkit.models.running_pass import running_pass, running_with
from hf_padkit.models.state import lock_of
from hf_padkit.unpadding.calls import has_arguments_for_each_row
from hf_padkit.unpadding.patching import beneath_unpad

_CRITERIA_FOR_ANY_PADDING = (transformers.StopStringCriteria, transformers.EosTokenCriteria)

Samples = list[list[int]]


class UnservedCallError(Exception):
    """Only Transformers' own `generate` can serve the call. The message says why."""


class EngineCall(Generating):
    """It holds the options of a call of `model.generate`, and gives each sample's tokens after the padded prompt."""

    @classmethod
    def of(cls, model: PreTrainedModel, options: Batch) -> "EngineCall":
        options = dict(options)
        tokenizer = options.pop("tokenizer", None)
        if name := refused_option_in(options):
            raise UnservedCallError(f"it passes {name}")
        if names := [name for name, value in options.items() if torch.is_tensor(value) and value.ndim > 1]:
            raise UnservedCallError(f"it passes {names[0]}")
        call = cls(model, Collation(tokenizer=tokenizer, use="prompt"), options)
        if "return_dict_in_generate" in call.options.unreturned_outputs:
            raise UnservedCallError("the model's generation_config sets return_dict_in_generate")
        if call.options.one_at_a_time:
            raise UnservedCallError("its options or its model need Transformers' own decoding")
        return call

    def samples(self, prompts: Sequence[Sequence[int]]) -> list[Samples]:
        rows = [{"input_ids": list(ids), "attention_mask": [1] * len(ids)} for ids in prompts]
        # The mode is switched once here, or else each decoding step of a model in training would switch it.
        with lock_of(self.model), evaluating(self.model), running_with(bypasses_unpad=True):
            return all_results(self, rows, quiet=True)  # type: ignore[arg-type]

    def padded(self, ids: torch.Tensor, samples: Sequence[Samples]) -> torch.Tensor:
        sequences = [tokens for own in samples for tokens in own]
        pad, end = self.options["pad_token_id"], self.options["eos_token_id"]
        # Transformers' beam search fills with the end token where the pad id is 0.
        if end is not None and (pad is None or (self.options.beams > 1 and not pad)):
            pad = torch.as_tensor(end).flatten()[0]
        filler = int(pad or 0)
        width = max(map(len, sequences))
        new = ids.new_tensor([tokens + [filler] * (width - len(tokens)) for tokens in sequences])
        if is_encoder_decoder(self.model):
            return new
        return torch.cat([ids.repeat_interleave(self.options.samples, 0), new], 1)

    def result_of(self, job: Job, goes_on_a_text: bool) -> Any:
        start = job.request.start if is_encoder_decoder(self.model) else []
        return [start + tokens for tokens in job.tokens]


@dataclass(eq=False)
class GenerateServer:
    """It receives the calls of one model's `generate`."""

    model: PreTrainedModel
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # A copy of a model under `unpad` has its class's method as an attribute.
        generate = beneath_unpad(self.model.generate)
        self._has_own_generate = generate != MethodType(type(self.model).generate, self.model)

    def __call__(self, generate: Callable[..., object], call: Batch) -> object:
        if running_pass().is_a_check or _is_a_single_run(call):
            return generate(**call)
        try:
            return self._from_the_engine(dict(call))
        except UnservedCallError as error:
            cause = str(error)
        except PadkitError as error:
            cause = f"padkit's engine refuses it ({str(error).partition('. ')[0]})"
        if (topic := cause.partition("(")[0]) not in self._warned:
            self._warned.add(topic)
            warnings.warn(
                f"unpad leaves a call of {type(self.model).__name__}.generate to Transformers, since {cause}. Its rows "
                "are padded, and may differ from their single runs.",
                PadkitWarning,
                stacklevel=2,
            )
        return generate(**call)

    def _from_the_engine(self, options: Batch) -> torch.Tensor:
        if cause := self._why_not_this_model() or _why_not_these_steps(options):
            raise UnservedCallError(cause)
        ids, mask, positions = _ids_in(options), options.get("attention_mask"), options.get("position_ids")
        if ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
            raise UnservedCallError("it passes no token ids with a mask of their shape")
        for name in ("inputs", "input_ids", "attention_mask", "position_ids", "labels"):
            options.pop(name, None)
        call, tokens = EngineCall.of(self.model, options), ids.cpu().numpy()
        real = _real_by_their_ids(tokens, call) if mask is None else mask.cpu().numpy() != 0
        if positions is not None and not _count_the_real_tokens(positions.cpu().numpy(), real):
            raise UnservedCallError("it passes position_ids of its own")
        return call.padded(ids, call.samples([row[own].tolist() for row, own in zip(tokens, real, strict=True)]))

    def _why_not_this_model(self) -> str | None:
        if is_sharded(self.model):
            return "the model is sharded, so every process must take the same steps"
        if self._has_own_generate:
            return "the model has a generate of its own"
        # PEFT puts its own method here while its `generate` runs.
        wrapper = getattr(self.model.prepare_inputs_for_generation, "__self__", None)
        configs = getattr(wrapper, "peft_config", None) or {}
        if any(config.is_prompt_learning for config in configs.values()) or has_arguments_for_each_row(self.model):
            return "its adapter needs each token in its place"
        return None


def _ids_in(call: Batch) -> torch.Tensor | None:
    ids: torch.Tensor | None = call.get("input_ids") if call.get("inputs") is None else call["inputs"]
    return ids


def _is_a_single_run(call: Batch) -> bool:
    ids, mask = _ids_in(call), call.get("attention_mask")
    if ids is None or len(ids) > 1 or (mask is not None and not mask.all()):
        return ids is None and mask is None
    samples = call.get("num_return_sequences") or getattr(call.get("generation_config"), "num_return_sequences", None)
    return (samples or 1) == 1 or call.get("custom_generate") is not None


def _why_not_these_steps(options: Batch) -> str | None:
    """The user wrote them for the rows and columns of their padded batch."""
    steps = [*(options.get("logits_processor") or ()), *(options.get("stopping_criteria") or ())]
    own = [step for step in steps if type(step) not in (*SAME_FOR_ANY_PADDING, *_CRITERIA_FOR_ANY_PADDING)]
    if own or options.get("prefix_allowed_tokens_fn"):
        return f"{type(own[0]).__name__ if own else 'prefix_allowed_tokens_fn'} may read the batch as a whole"
    return None


def _real_by_their_ids(tokens: np.ndarray[Any, Any], call: EngineCall) -> Mask:
    """Without a mask, Transformers takes the pad id for padding, unless it is also an end token."""
    pad = call.options["pad_token_id"]
    is_padding = pad is not None and int(pad) not in call.options.end_tokens
    return tokens != int(pad) if is_padding else np.ones(tokens.shape, dtype=bool)


def _count_the_real_tokens(positions: np.ndarray[Any, Any], real: Mask) -> bool:
    return positions.shape == real.shape and bool((positions == real.cumsum(1) - 1)[real].all())
