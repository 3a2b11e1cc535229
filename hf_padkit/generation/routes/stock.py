"""The routes through Transformers' own loops: one prompt untouched, or a batch with each prompt's own rules."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import LogitsProcessorList, MaxLengthCriteria, PreTrainedModel, StoppingCriteriaList
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.transformers_internals import beam_search_of, sampling_loop_of
from hf_padkit.engine.caches import CacheBudget
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.padded import padding_on
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.errors import PadkitError
from hf_padkit.generation.choosing.criteria import stopped_rows
from hf_padkit.generation.choosing.next_tokens import advance, groups_of_equal_options
from hf_padkit.generation.choosing.processors import processed
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Figures, Job, places_of
from hf_padkit.generation.options import Options
from hf_padkit.generation.requests import Request
from hf_padkit.layout.record import Batch, Layout, as_tensors, uploaded
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import (
    device_of,
    has_fixed_frames,
    head_of,
    input_name_of,
    is_encoder_decoder,
    setting_of,
)
from hf_padkit.models.isolation import private_rng, quietly
from hf_padkit.models.restoring import without_carried_state

Samples = list[list[int]]
Batching = Literal["padded", "equal", "single"]
"""Prompts of any lengths, prompts of one length, or one prompt."""


class _BatchKey(NamedTuple):
    options: Options
    prompt_length: int | None
    max_new_tokens: int | None


class OneAtATime(Route):
    """The plain path that is always right: stock `generate` on one prompt."""

    def queue(self, requests: Sequence[Request]) -> list[Request]:
        return list(requests)

    def admissible(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterable[Request]:
        return ()

    def step(self, jobs: Sequence[Job]) -> None:
        [job] = jobs
        with job.turn():
            job.end_with(*generate_alone(self.runner.model, job.request))


def as_inputs_of(model: nn.Module, batch: Batch) -> Batch:
    """Move a batch to the model's device, and give sound the model's precision."""
    inputs, name = as_tensors(batch, device_of(model)), input_name_of(model)
    return inputs if name == "input_ids" else inputs | {name: inputs[name].to(next(model.parameters()).dtype)}


def stock_generate(model: PreTrainedModel, arguments: Batch, seed: int | None = None) -> Any:
    """Call `model.generate` as on a fresh model. With a seed, it draws from generators of its own."""
    fresh = nullcontext() if is_sharded(model) else without_carried_state(model)  # FSDP swaps its weights' views
    with fresh, nullcontext() if seed is None else private_rng(seed):
        return model.generate(**arguments)


def generate_alone(model: PreTrainedModel, request: Request) -> tuple[Samples, list[Figures]]:
    """Return each sample's new tokens from stock `generate`, and their figures."""
    options, arguments = request.options, as_inputs_of(model, request.inputs()) | request.arguments
    if request.max_new_tokens < request.allowed:
        arguments |= {"max_new_tokens": request.max_new_tokens, "forced_eos_token_id": None}
    if request.figures:
        arguments |= {"return_dict_in_generate": True, "output_logits": True}
    output = stock_generate(model, arguments, request.seed)
    sequences, start = getattr(output, "sequences", output).tolist(), len(request.prompt)
    if is_encoder_decoder(model):
        given = arguments["decoder_input_ids"][0].tolist() if "decoder_input_ids" in arguments else []
        start = len(given) + (sequences[0][: len(given)] != given or not given)
        if has_fixed_frames(model) and getattr(output, "logits", None):  # Whisper begins with its language and task
            start = len(sequences[0]) - len(output.logits)
    filler = options["pad_token_id"] if options["pad_token_id"] is not None else setting_of(model, "pad_token_id")
    samples = [sequences[0][start:]]
    if len(sequences) > 1:
        samples = [_until_it_stopped(sequence, start, filler, options, device_of(model)) for sequence in sequences]
    return samples, _figures_of(samples, output, request)


def _until_it_stopped(
    sequence: list[int], start: int, filler: int | None, options: Options, device: torch.device
) -> list[int]:
    """Cut off what `generate` has filled a sequence up with, because it was returned together with longer ones."""
    ends, criteria = options.end_tokens, StoppingCriteriaList(options["stopping_criteria"] or [])
    ids = torch.tensor([sequence], device=device)
    for length in range(start + 1, len(sequence)):
        filled = set(sequence[length:]) <= {filler, *ends}
        if sequence[length - 1] in ends or (filled and criteria and criteria(ids[:, :length], None)):
            return sequence[start:length]
    return sequence[start:]


def _figures_of(samples: Samples, output: ModelOutput, request: Request) -> list[Figures]:
    if not request.figures:
        return [[] for _ in samples]
    if getattr(output, "logits", None) is None:
        raise PadkitError("This way of generating returns no logits. Leave out logprobs=True, and use score instead.")
    beams = output.beam_indices.tolist() if getattr(output, "beam_indices", None) is not None else None

    def of_sample(row: int, tokens: list[int]) -> Figures:
        logits = torch.stack([output.logits[step][beams[row][step] if beams else row] for step in range(len(tokens))])
        return request.figures.of(logits.float().log_softmax(-1), uploaded(tokens, logits.device)).tolist()

    return [of_sample(row, tokens) if tokens else [] for row, tokens in enumerate(samples)]


class StockLoop(Route):
    """Runs stock `generate` on a batch, with each prompt's own processors and criteria."""

    runs_one_prompt_as_stock = True

    def __init__(self, runner: Runner, max_batch_tokens: int | None = None, *, batches: Batching = "padded") -> None:
        super().__init__(runner, max_batch_tokens)
        self._batches = batches

    def default_budget(self) -> CacheBudget:
        """Batches are smaller here, since the padding is prefilled too and finished rows are decoded."""
        budget, size = super().default_budget(), pass_size_for(self.runner.model, self.runner.rules)
        return CacheBudget(min(budget.positions, 8 * size.tokens), budget.rows, 8 * size.pass_cost)

    def batch_key(self, request: Request, max_new_tokens: int) -> Hashable:
        rules = self.runner.rules
        if self._batches == "single" or any(fault.across_rows for fault in rules.length_faults):
            return request.number
        limits = [fault.threshold for fault in rules.length_faults]
        limits += [rules.hard_limit] if rules.hard_limit and not rules.encoder_decoder else []
        # Finished rows keep decoding here, so every row may grow by the batch's largest allowance.
        may_overflow = len(request.prompt) + max_new_tokens > min(limits, default=np.inf)
        return _BatchKey(
            request.options,
            prompt_length=len(request.prompt) if may_overflow or self._batches == "equal" else None,
            max_new_tokens=request.max_new_tokens if may_overflow or request.options.beams > 1 else None,
        )

    def step(self, jobs: Sequence[Job]) -> None:
        model, rules, requests = self.runner.model, self.runner.rules, [job.request for job in jobs]
        strategy = padding_on(rules.padded_kind() if rules.encoder_decoder else "left")
        layout = Layout.of(strategy.kind, [len(request.prompt) for request in requests])
        batch = {
            "input_ids": layout.place(np.concatenate([request.prompt for request in requests]), rules.filler(None))
        }
        batch |= strategy.arguments(rules, layout) if layout.has_padding else layout.mask()
        if any(request.extras for request in requests):
            collation = Collation(rules=rules, task=rules.task, head=head_of(model), use="prompt")
            examples = [request.extras or {"input_ids": request.prompt} for request in requests]
            batch = collation.lay_out(collation.table(examples), strategy)[0]
            batch.pop("position_ids", None)  # `generate` makes them from the mask, also for images
        options, most = requests[0].options, max(request.max_new_tokens for request in requests)

        def decode(core: nn.Module, input_ids: torch.Tensor, **arguments: object) -> None:
            (_search_beams if options.beams > 1 else _choose_tokens)(core, jobs, input_ids, arguments)

        with quietly():
            arguments = as_tensors(batch, device_of(model)) | options.arguments | {"max_new_tokens": most}
            stock_generate(model, arguments | {"custom_generate": decode})


def _choose_tokens(core: PreTrainedModel, jobs: Sequence[Job], ids: torch.Tensor, arguments: Batch) -> None:
    config, samples = arguments["generation_config"], jobs[0].request.rows

    def leave_one_choice(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if rows := [at * samples + row for at, job in enumerate(jobs) for row in job.rows]:
            advance([job for job in jobs if job.rows], scores[rows])
        chosen = input_ids.new_tensor(np.concatenate([job.ids[:, -1:] for job in jobs]))
        return torch.zeros_like(scores).scatter_(1, chosen, 1)

    def finished(input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.tensor([row not in job.rows for job in jobs for row in range(samples)], device=input_ids.device)

    config.do_sample = False
    arguments["logits_processor"] = LogitsProcessorList([leave_one_choice])
    arguments["stopping_criteria"] = StoppingCriteriaList([MaxLengthCriteria(config.max_length), finished])
    sampling_loop_of(core)(ids, **arguments)


def _search_beams(core: PreTrainedModel, jobs: Sequence[Job], ids: torch.Tensor, arguments: Batch) -> None:
    """All prompts must allow the same number of new tokens, since the search ranks its beams by that."""
    width, config, first = ids.shape[1], arguments["generation_config"], jobs[0].request

    def show_the_beams(input_ids: torch.Tensor) -> None:
        for job, beams in zip(jobs, np.split(input_ids.cpu().numpy(), len(jobs)), strict=True):
            job.ids, job.rows = beams[:, width - len(job.request.start) :], list(range(len(beams)))

    def process(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        show_the_beams(input_ids)
        places, results = places_of(jobs), torch.empty_like(scores)
        for group in groups_of_equal_options(jobs):
            rows = uploaded([row for job in group for row in places[job]], scores.device)
            results[rows] = processed(group, scores[rows])
        return results

    def finished(input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        show_the_beams(input_ids)
        ended = np.concatenate([np.isin(job.ids[:, -1], list(job.request.end_tokens)) for job in jobs])
        return uploaded(ended | stopped_rows(jobs), input_ids.device).bool()

    config.return_dict_in_generate, config.output_logits = True, bool(first.figures)
    arguments["logits_processor"] = LogitsProcessorList([process] * any(job.request.processors for job in jobs))
    arguments["stopping_criteria"] = StoppingCriteriaList([MaxLengthCriteria(config.max_length), finished])
    output = beam_search_of(core)(ids, **arguments)
    counts = (output.beam_indices >= 0).sum(1).tolist()
    samples = [row[width : width + count] for row, count in zip(output.sequences.tolist(), counts, strict=True)]
    figures, each = _figures_of(samples, output, first), first.options.samples
    for at, job in enumerate(jobs):
        job.end_with(samples[at * each : (at + 1) * each], figures[at * each : (at + 1) * each])
