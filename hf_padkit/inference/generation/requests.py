"""What stock `generate` would do for each prompt alone, captured before it starts to decode."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from hf_padkit.errors import PadkitError
from hf_padkit.models.anatomy import device_of, is_encoder_decoder
from hf_padkit.models.probe.laboratory import quietly


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int | None
    start: list[int]
    """What the decoder begins from: the prompt, or the start token of an encoder-decoder model."""
    most_new_tokens: int
    processors: Any
    criteria: Any
    config: Any

    @property
    def rows(self) -> int:
        return int(max(self.config.num_beams or 1, self.config.num_return_sequences or 1))


def capture_requests(
    model: Any,
    prompts: Sequence[list[int]],
    seeds: Sequence[int | None],
    options: Mapping[str, Any],
    hard_limit: int | None,
) -> list[Request]:
    """Each prompt's own logits processors and stopping criteria, built by Transformers from the unpadded prompt."""
    requests: list[Request] = []
    by_length: dict[int, Request] = {}
    encoder_decoder = is_encoder_decoder(model)
    with ExitStack() as stack:
        for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            if (alike := by_length.get(len(prompt))) is None:
                alike = _capture(model, number, prompt, options, None if encoder_decoder else hard_limit)
                if not _reads_the_prompt(alike.config):
                    by_length[len(prompt)] = alike
            requests.append(replace(alike, prompt=prompt, seed=seed, start=alike.start if encoder_decoder else prompt))
            if number == 0:
                stack.enter_context(quietly())  # its remarks on the options have been heard once
    return requests


def _capture(model: Any, number: int, prompt: list[int], options: Mapping[str, Any], hard_limit: int | None) -> Request:
    def instead_of_decoding(
        model: nn.Module, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, **model_kwargs: Any
    ) -> Request:
        config, start = model_kwargs["generation_config"], input_ids[0].tolist()
        most = (stopping_criteria.max_length or config.max_length) - len(start)
        if hard_limit is not None:
            most = min(most, hard_limit - len(start) + 1)  # the last token needs no position
        return Request(prompt, None, start, most, logits_processor, stopping_criteria, config)

    ids = torch.tensor([prompt], device=device_of(model))
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if is_encoder_decoder(model):
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=ids[..., None].float())  # spares the encoder
    try:
        request: Request = model.generate(**inputs, **options, custom_generate=instead_of_decoding)
    except ValueError as error:
        raise PadkitError(f"Prompt {number} cannot be generated with these options: {error}") from error
    return request


def _reads_the_prompt(config: Any) -> bool:
    """Whether the processors hold more of a prompt than its length, or a state."""
    penalty = config.encoder_repetition_penalty not in (None, 1)
    return bool(penalty or config.encoder_no_repeat_ngram_size or config.watermarking_config)
