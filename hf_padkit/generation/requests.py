"""What stock `generate` would do for each prompt alone, captured before it starts to decode."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import transformers
from torch import nn
from transformers import EosTokenCriteria, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutput

from hf_padkit.engine.token_figures import TokenFigures
from hf_padkit.errors import PadkitError
from hf_padkit.generation.options import Options
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import device_of
from hf_padkit.models.isolation import quietly
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.rows.fields import Row
from hf_padkit.rows.media.images import IMAGES

STOCK_NEW_TOKENS = 20
# After its start token, a speech model's decoder may be given the language, the task and whether to mark times.
_MOST_TASK_TOKENS = 3
_BLIND_TO_THE_LENGTH = {
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
}


@dataclass(frozen=True)
class Request:
    """All that is known of one prompt before it starts."""

    number: int
    prompt: list[int]
    options: Options
    row_limit: int | None = None
    """The row's own `max_new_tokens`."""
    extras: Row = field(default_factory=dict)
    """The whole example, where that holds more than ids."""
    seed: int | None = None
    figures: TokenFigures = field(default_factory=TokenFigures)
    start: list[int] = field(default_factory=list)
    """The tokens that the decoder begins from: the prompt, or the start token of an encoder-decoder model."""
    allowed: int = 0
    """The number of new tokens that the options allow."""
    max_new_tokens: int = 0
    """The number of allowed tokens that the model has room for."""
    processors: LogitsProcessorList = field(default_factory=LogitsProcessorList)
    criteria: StoppingCriteriaList = field(default_factory=StoppingCriteriaList)
    end_tokens: frozenset[int] = frozenset()
    """The tokens at which the criteria end a sample."""

    @property
    def rows(self) -> int:
        return max(self.options.beams, self.options.samples)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    @property
    def positions(self) -> int:
        """The most positions that the caches of all its rows come to hold."""
        return self.rows * self.max_length

    @property
    def arguments(self) -> Batch:
        return self.options.arguments | ({"max_new_tokens": self.row_limit} if self.row_limit else {})

    def inputs(self) -> Batch:
        """Return the prompt as a batch of one."""
        row = {"input_ids": self.prompt, "attention_mask": [1] * len(self.prompt)} if self.prompt else {}
        arrays = {name: np.asarray(cell)[None] for name, cell in (row | self.extras).items() if name != IMAGES}
        return arrays | (self.extras[IMAGES].load() if IMAGES in self.extras else {})

    def for_stock_generate(self, rules: ModelRules) -> "Request":
        """Add only the limits, since Transformers builds the rest itself."""
        start, options = 1 if rules.encoder_decoder else len(self.prompt), self.options
        if not (allowed := self.row_limit or options["max_new_tokens"]):
            allowed = (options["max_length"] or start + STOCK_NEW_TOKENS) - start
            allowed -= 0 if self.prompt else _MOST_TASK_TOKENS
        return replace(self, allowed=allowed, max_new_tokens=rules.max_new_tokens(start, allowed))


def captured(model: PreTrainedModel, rules: ModelRules, requests: Sequence[Request]) -> list[Request]:
    """Add the logits processors and stopping criteria that Transformers builds from each unpadded prompt."""
    results: list[Request] = []
    known: dict[Hashable, Batch] = {}
    with ExitStack() as stack:
        for request in requests:
            group = request.options, request.row_limit
            fields = known.get(group) or known.get((group, len(request.prompt)))
            if fields is None or _reads_the_prompt(request.options):
                fields = _capture(model, rules, request)
                known[group if _suit_any_length(request, fields["processors"]) else (group, len(request.prompt))] = (
                    fields
                )
            start = fields["start"] if rules.encoder_decoder else request.prompt
            own: Batch = {"start": start, "max_new_tokens": rules.max_new_tokens(len(start), fields["allowed"])}
            results.append(replace(request, **fields | own))
            if len(results) == 1:
                stack.enter_context(quietly())  # its remarks on the options have been heard once
    return results


def _capture(model: PreTrainedModel, rules: ModelRules, request: Request) -> Batch:
    def instead_of_decoding(
        model: nn.Module,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        **others: PreTrainedModel,
    ) -> Batch:
        start = input_ids[0].tolist()
        allowed = (stopping_criteria.max_length or others["generation_config"].max_length) - len(start)
        ends = (each.eos_token_id.tolist() for each in stopping_criteria if type(each) is EosTokenCriteria)
        steps = {"processors": logits_processor, "criteria": stopping_criteria}
        return {"start": start, "end_tokens": frozenset().union(*ends), "allowed": allowed, **steps}

    ids = torch.tensor([request.prompt], device=device_of(model))
    inputs: Batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if rules.encoder_decoder:
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=ids[..., None].float())  # spares the encoder
    try:
        fields: Batch = model.generate(**inputs, **request.arguments, custom_generate=instead_of_decoding)
    except ValueError as error:
        raise PadkitError(f"Prompt {request.number} cannot be generated with these options: {error}") from error
    return fields


def _suit_any_length(request: Request, processors: LogitsProcessorList) -> bool:
    """One capture then serves all prompts, which spares a GPU some launches and waits for each length."""
    counts_new_tokens = bool(request.row_limit or request.options["max_new_tokens"])
    return counts_new_tokens and all(type(processor) in _BLIND_TO_THE_LENGTH for processor in processors)


def _reads_the_prompt(options: Options) -> bool:
    """Return whether the processors hold more of a prompt than its length, or a state."""
    penalty = options["encoder_repetition_penalty"] not in (None, 1)
    return bool(penalty or options["encoder_no_repeat_ngram_size"] or options["watermarking_config"])
