"""What the audit needs from generation: the logits for a prompt's first new token, from its batch and alone."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from hf_padkit.engine.audit import Rerun
from hf_padkit.engine.strategies.strategy import Pass, Strategy
from hf_padkit.generation.decoding import DecodingLoop, Step
from hf_padkit.generation.options import GREEDY_TO_THE_END, Options
from hf_padkit.generation.requests import Request
from hf_padkit.generation.routes.stock import as_inputs_of, stock_generate
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.rows.ragged import Array


class FirstLogits(Rerun[Step]):
    noun = "prompt"

    def __init__(self, loop: DecodingLoop, strategy: Strategy, requests: Sequence[Request]) -> None:
        self._loop, self._strategy = loop, strategy
        self._requests = {request.number: request for request in requests}
        prompts = [np.array(request.prompt, dtype=np.int64) for request in requests]
        self._prompts, order = dict(zip(self._requests, prompts, strict=True)), alphabetical_order(prompts)
        shared = zip(order, shared_lengths([prompts[at] for at in order]).tolist(), strict=True)
        self._unshared_tokens = {requests[at].number: len(prompts[at]) - size for at, size in shared}
        """The tokens that every route computes for a prompt, against which the audit's cost is set."""

    @property
    def rules(self) -> ModelRules:
        return self._loop.route.runner.rules

    def checked_part(self, batch: Pass, result: Step) -> Pass:
        """Return the prompts that have started in this step."""
        if not (numbers := list(result.first_logits)):
            return Pass([], 0)
        started = self._strategy.bare_pass(self._strategy.layout([self._prompts[number] for number in numbers]))
        return replace(started, numbers=numbers, positions=sum(self._unshared_tokens[number] for number in numbers))

    def can_differ(self, batch: Pass) -> bool:
        return len(batch.numbers) > (1 if self._loop.route.runs_one_prompt_as_stock else 0)

    def unfinished(self) -> Collection[int]:
        return self._loop.unreported

    def sequences(self, batch: Pass) -> list[Array]:
        return [self._prompts[number] for number in batch.numbers]

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        """Some models add to a prompt before `forward`, so this calls stock `generate`, without the user's code."""
        model, request = self._loop.route.runner.model, self._requests[batch.numbers[place]]
        inputs, options = request.inputs(), Options(model, None, GREEDY_TO_THE_END | {"max_new_tokens": 1}).arguments
        options |= {"return_dict_in_generate": True, "output_logits": True}
        if self.rules.encoder_decoder:
            inputs["decoder_input_ids"], options["decoder_start_token_id"] = np.array([request.start]), request.start[0]
        logits: torch.Tensor = stock_generate(model, as_inputs_of(model, inputs) | options).logits[0][0]
        return logits

    def paired(self, batch: Pass, result: Step, place: int, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return result.first_logits[batch.numbers[place]], alone
