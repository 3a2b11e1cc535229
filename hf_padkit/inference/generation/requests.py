"""What stock `generate` would do for each prompt alone, captured before it starts to decode."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutput

from hf_padkit.errors import PadkitError
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.user_state import UserState
from hf_padkit.layout.record import Batch
from hf_padkit.models.anatomy import device_of
from hf_padkit.models.probe.laboratory import quietly
from hf_padkit.models.probe.rules import ModelRules


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int | None
    start: list[int]
    """What the decoder begins from: the prompt, or the start token of an encoder-decoder model."""
    most_new_tokens: int
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig

    @property
    def rows(self) -> int:
        return int(max(self.config.num_beams or 1, self.config.num_return_sequences or 1))

    def starting(self, state: UserState) -> "Request":
        return replace(self, processors=state.anew(self.processors), criteria=state.anew(self.criteria))


def capture_requests(
    model: PreTrainedModel,
    rules: ModelRules,
    prompts: Sequence[list[int]],
    seeds: Sequence[int | None],
    options: Options,
) -> list[Request]:
    """Each prompt's own logits processors and stopping criteria, built by Transformers from the unpadded prompt."""
    requests: list[Request] = []
    by_length: dict[int, Request] = {}
    with ExitStack() as stack:
        for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            if (alike := by_length.get(len(prompt))) is None:
                alike = _capture(model, rules, number, prompt, options)
                if not _reads_the_prompt(alike.config):
                    by_length[len(prompt)] = alike
            requests.append(
                replace(alike, prompt=prompt, seed=seed, start=alike.start if rules.encoder_decoder else prompt)
            )
            if number == 0:
                stack.enter_context(quietly())  # its remarks on the options have been heard once
    return requests


def _capture(model: PreTrainedModel, rules: ModelRules, number: int, prompt: list[int], options: Options) -> Request:
    def instead_of_decoding(
        model: nn.Module,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        **model_kwargs: GenerationConfig,
    ) -> Request:
        config, start = model_kwargs["generation_config"], input_ids[0].tolist()
        most = rules.most_new_tokens(len(start), (stopping_criteria.max_length or config.max_length) - len(start))
        return Request(prompt, None, start, most, logits_processor, stopping_criteria, config)

    ids = torch.tensor([prompt], device=device_of(model))
    inputs: Batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if rules.encoder_decoder:
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=ids[..., None].float())  # spares the encoder
    try:
        request: Request = model.generate(**inputs, **options.arguments, custom_generate=instead_of_decoding)
    except ValueError as error:
        raise PadkitError(f"Prompt {number} cannot be generated with these options: {error}") from error
    return request


def _reads_the_prompt(config: GenerationConfig) -> bool:
    """Whether the processors hold more of a prompt than its length, or a state."""
    penalty = config.encoder_repetition_penalty not in (None, 1)
    return bool(penalty or config.encoder_no_repeat_ngram_size or config.watermarking_config)
