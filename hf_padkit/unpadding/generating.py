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
from hf_padkit.batches.unbatching import Mask, Unbatched, as_array
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.generation.choosing.processors import SAME_FOR_ANY_PADDING
from hf_padkit.generation.generating import Generating
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import option_of, refused_option_in
from hf_padkit.inference.streaming import all_results
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import is_encoder_decoder
from hf_padkit.models.restoring import evaluating
from hf_padkit.models.running_pass import running_with
from hf_padkit.models.state import lock_of
from hf_padkit.unpadding.calls import has_arguments_for_each_row, has_virtual_tokens
from hf_padkit.unpadding.patching import beneath_unpad
from hf_padkit.unpadding.stock_generate import StockGenerate, ids_in, prompts_in

_CRITERIA_FOR_ANY_PADDING = (transformers.StopStringCriteria, transformers.EosTokenCriteria)

Samples = list[list[int]]


class UnservedCallError(Exception):
    """Only Transformers' own `generate` can serve the call. The message says why."""


class EngineCall(Generating):
    """The options of a call of `model.generate`, and the way to each sample's tokens after the padded prompt."""

    @classmethod
    def of(cls, model: PreTrainedModel, options: Batch, prefix_cache: PrefixCache | None = None) -> "EngineCall":
        options = dict(options)
        tokenizer = options.pop("tokenizer", None)
        if name := refused_option_in(options):
            raise UnservedCallError(f"it passes {name}")
        if names := [name for name, value in options.items() if torch.is_tensor(value) and value.ndim > 1]:
            raise UnservedCallError(f"it passes {names[0]}")
        call = cls(model, Collation(tokenizer=tokenizer, use="prompt"), options, prefix_cache=prefix_cache)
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
    """The receiver of the calls of one model's `generate`."""

    model: PreTrainedModel
    uses_the_engine: bool
    prefix_cache: PrefixCache | None = None
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # A copy of a model under `unpad` has its class's method as an attribute.
        generate = beneath_unpad(self.model.generate)
        self._has_own_generate = generate != MethodType(type(self.model).generate, self.model)

    def __call__(self, generate: Callable[..., object], call: Batch) -> object:
        prompts = prompts_in(self.model, call)
        if not self.uses_the_engine or (self.prefix_cache is None and _is_a_single_run(self.model, call, prompts)):
            return StockGenerate(self.model, generate, call).run(prompts)
        try:
            return self._from_the_engine(dict(call), prompts)
        except UnservedCallError as error:
            cause = str(error)
        except PadkitError as error:
            cause = f"padkit's engine refuses it ({str(error).partition('. ')[0]})"
        output = StockGenerate(self.model, generate, call).run(prompts)
        if (topic := cause.partition("(")[0]) not in self._warned:
            self._warned.add(topic)
            warnings.warn(
                f"unpad saves nothing on a call of {type(self.model).__name__}.generate, though it keeps each row's "
                f"tokens right. The call runs in Transformers' own loop, since {cause}.",
                PadkitWarning,
                stacklevel=2,
            )
        return output

    def _from_the_engine(self, options: Batch, prompts: Unbatched | None) -> torch.Tensor:
        if cause := self._why_not_this_model() or _why_not_these_steps(options):
            raise UnservedCallError(cause)
        ids, positions = ids_in(options), options.get("position_ids")
        if ids is None or prompts is None or prompts.shape != ids.shape:
            raise UnservedCallError("it passes no token ids with a mask of their shape")
        for name in ("inputs", "input_ids", "attention_mask", "position_ids", "labels"):
            options.pop(name, None)
        call = EngineCall.of(self.model, options, self.prefix_cache)
        if positions is not None and not _count_the_real_tokens(as_array(positions), prompts.real):
            raise UnservedCallError("it passes position_ids of its own")
        return call.padded(ids, call.samples([prompt.tolist() for prompt in prompts.split(as_array(ids))]))

    def _why_not_this_model(self) -> str | None:
        if is_sharded(self.model):
            return "the model is sharded, so every process must take the same steps"
        if self._has_own_generate:
            return "the model has a generate of its own"
        if has_virtual_tokens(self.model) or has_arguments_for_each_row(self.model):
            return "its adapter needs each token in its place"
        return None


def _is_a_single_run(model: PreTrainedModel, call: Batch, prompts: Unbatched | None) -> bool:
    if prompts is None or len(prompts.real) > 1 or not prompts.real.all():
        return prompts is None
    return (option_of(model, call, "num_return_sequences") or 1) == 1 or call.get("custom_generate") is not None


def _why_not_these_steps(options: Batch) -> str | None:
    """The user wrote them for the rows and columns of their padded batch."""
    steps = [*(options.get("logits_processor") or ()), *(options.get("stopping_criteria") or ())]
    own = [step for step in steps if type(step) not in (*SAME_FOR_ANY_PADDING, *_CRITERIA_FOR_ANY_PADDING)]
    if own or options.get("prefix_allowed_tokens_fn"):
        return f"{type(own[0]).__name__ if own else 'prefix_allowed_tokens_fn'} may read the batch as a whole"
    return None


def _count_the_real_tokens(positions: np.ndarray[Any, Any], real: Mask) -> bool:
    return positions.shape == real.shape and bool((positions == real.cumsum(1) - 1)[real].all())
