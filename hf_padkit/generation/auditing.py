"""Audits the prefill: a few prompts run alone, and must get the logits from which their first token was chosen."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hf_padkit.engine.audit import Audit, run_plainly
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import GREEDY_TO_THE_END, Options
from hf_padkit.generation.requests import Request
from hf_padkit.generation.routes.stock import StockLoop, as_inputs_of, stock_generate
from hf_padkit.models.tolerance import Results
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths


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
        if sample := self._audit.sample(one, lambda: prompts):
            picked = [jobs[at] for at in sample.places]
            ours = [job.first_logits for job in picked if job.first_logits is not None]

            def alone() -> Results:
                model, rules = route.runner.model, route.runner.rules
                reads = (partial(_first_logits_alone, route.runner, job.request) for job in picked)
                return [run_plainly(model, rules, one, read) for read in reads]

            if fault := self._audit.find_fault(sample, alone, lambda own: list(zip(ours, own, strict=True))):
                self._audit.give_up(fault, f"prompt {picked[fault.place].request.number}")
                return False
        self._audit.count(one)
        return True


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
