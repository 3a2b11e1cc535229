"""Audits the prefill: a few prompts run alone, and must get the logits from which their first token was chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hf_padkit.engine.audit import Audit, Rerun
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.strategy import Pass, Strategy
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import GREEDY_TO_THE_END, Options
from hf_padkit.generation.requests import Request
from hf_padkit.generation.routes.stock import StockLoop, as_inputs_of, stock_generate
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.rows.ragged import Array


class PrefillAudit:
    """It checks the prompts that one route is given."""

    def __init__(self, audit: Audit, strategy: Strategy, requests: Sequence[Request]) -> None:
        self._audit, self._strategy = audit, strategy
        prompts = {request.number: np.array(request.prompt, dtype=np.int64) for request in requests if request.prompt}
        self._prompts, numbers = prompts, list(prompts)
        order = [numbers[at] for at in alphabetical_order(list(prompts.values()))] if prompts else []
        shared = shared_lengths([prompts[number] for number in order]).tolist() if prompts else list[int]()
        self._own_tokens = {number: len(prompts[number]) - one for number, one in zip(order, shared, strict=True)}
        """Every route computes at least these for a prompt, so the audit's cost is set against them."""

    def __call__(self, route: Route, jobs: Sequence[Job]) -> bool:
        numbers = [job.request.number for job in jobs]
        if not self._prompts.keys() >= set(numbers) or (isinstance(route, StockLoop) and len(jobs) == 1):
            return True  # clips have no tokens, and one prompt in the stock loop is the run alone
        strategy, prompts = self._strategy, [self._prompts[at] for at in numbers]
        positions = sum(self._own_tokens[number] for number in numbers)
        one = replace(strategy.bare_pass(strategy.layout(prompts)), positions=positions)
        return self._audit.accepts(replace(one, numbers=numbers), jobs, _Prompts(route.runner, jobs))


@dataclass(frozen=True)
class _Prompts(Rerun[Sequence[Job]]):
    runner: Runner
    jobs: Sequence[Job]
    noun = "prompt"

    @property
    def rules(self) -> ModelRules:
        return self.runner.rules

    def can_differ(self, batch: Pass) -> bool:
        return True

    def sequences(self, batch: Pass) -> list[Array]:
        return [np.array(job.request.prompt, dtype=np.int64) for job in self.jobs]

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        return _first_logits_alone(self.runner, self.jobs[place].request)

    def paired(
        self, batch: Pass, result: Sequence[Job], place: int, alone: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ours = result[place].first_logits
        assert ours is not None
        return ours, alone


def _first_logits_alone(runner: Runner, request: Request) -> torch.Tensor:
    """Some models add to a prompt before they call `forward`, so this is stock `generate`, without the user's code."""
    inputs = request.inputs() | (
        {"decoder_input_ids": np.array([request.start])} if runner.rules.encoder_decoder else {}
    )
    options = Options(runner.model, None, GREEDY_TO_THE_END | {"max_new_tokens": 1}).arguments
    options |= {"decoder_start_token_id": request.start[0]} if runner.rules.encoder_decoder else {}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    logits: torch.Tensor = stock_generate(runner.model, as_inputs_of(runner.model, inputs) | options).logits[0][0]
    return logits
