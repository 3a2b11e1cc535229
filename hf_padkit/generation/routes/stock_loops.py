"""The routes through Transformers' own loops: one prompt untouched, or a batch with each prompt's own rules."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import nn
from transformers import LogitsProcessorList, MaxLengthCriteria, PreTrainedModel, StoppingCriteriaList
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.transformers_internals import beam_search_of, sampling_loop_of
from hf_padkit.engine.strategies.padded import padding_on
from hf_padkit.errors import PadkitError
from hf_padkit.generation.choosing.criteria import stopped_rows
from hf_padkit.generation.choosing.next_tokens import advance, groups_of_equal_options
from hf_padkit.generation.choosing.processors import processed
from hf_padkit.generation.engine import Route
from hf_padkit.generation.jobs import Job, places_of
from hf_padkit.generation.options import Options
from hf_padkit.generation.requests import Request
from hf_padkit.generation.uploads import uploaded
from hf_padkit.layout.record import Batch, Layout, as_tensors
from hf_padkit.models.introspection import (
    device_of,
    has_fixed_frames,
    head_of,
    input_name_of,
    is_encoder_decoder,
    setting_of,
)
from hf_padkit.models.isolation import quietly
from hf_padkit.models.restoring import keeping_rng, seed_rng

Samples = list[list[int]]


class OneAtATime(Route):
    def queue(self, requests: Sequence[Request]) -> list[Request]:
        return list(requests)

    def admissible(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterable[Request]:
        return ()

    def step(self, jobs: Sequence[Job]) -> None:
        [job] = jobs
        with job.turn():
            job.end_with(*generate_alone(self.runner.model, job.request))


def as_inputs_of(model: nn.Module, batch: Batch) -> Batch:
    """Moves a batch to the model's device, and gives sound the model's precision."""
    inputs, name = as_tensors(batch, device_of(model)), input_name_of(model)
    return inputs if name == "input_ids" else inputs | {name: inputs[name].to(next(model.parameters()).dtype)}


@contextmanager
def seeded_for(model: nn.Module, request: Request) -> Iterator[None]:
    with nullcontext() if request.seed is None else keeping_rng(model):
        if request.seed is not None:
            seed_rng(model, request.seed)
        yield


def generate_alone(model: PreTrainedModel, request: Request) -> tuple[Samples, list[list[float]]]:
    """This is the plain path that is always right: stock `generate` on one prompt."""
    options, arguments = request.options, as_inputs_of(model, request.inputs()) | request.arguments
    if request.most_new_tokens < request.allowed:
        arguments |= {"max_new_tokens": request.most_new_tokens, "forced_eos_token_id": None}
    if request.logprobs:
        arguments |= {"return_dict_in_generate": True, "output_logits": True}
    with seeded_for(model, request):
        output = model.generate(**arguments)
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
    return samples, _logprobs_of(samples, output, request)


def _until_it_stopped(
    sequence: list[int], start: int, filler: int | None, options: Options, device: torch.device
) -> list[int]:
    """Cuts off what `generate` has filled a sequence up with, because it was returned together with longer ones."""
    ends, criteria = options.end_tokens, StoppingCriteriaList(options["stopping_criteria"] or [])
    ids = torch.tensor([sequence], device=device)
    for length in range(start + 1, len(sequence)):
        filled = set(sequence[length:]) <= {filler, *ends}
        if sequence[length - 1] in ends or (filled and criteria and criteria(ids[:, :length], None)):
            return sequence[start:length]
    return sequence[start:]


def _logprobs_of(samples: Samples, output: ModelOutput, request: Request) -> list[list[float]]:
    if not request.logprobs:
        return [[] for _ in samples]
    if getattr(output, "logits", None) is None:
        raise PadkitError("This way of generating returns no logits. Leave out logprobs=True, and use score instead.")
    beams = getattr(output, "beam_indices", None)
    return [
        [
            float(output.logits[step][row if beams is None else beams[row, step]].float().log_softmax(-1)[token])
            for step, token in enumerate(tokens)
        ]
        for row, tokens in enumerate(samples)
    ]


class StockLoop(Route):
    """It runs stock `generate` on a padded batch, with each prompt's own processors and criteria."""

    description = "a batch in Transformers' own loop"

    def step(self, jobs: Sequence[Job]) -> None:
        model, rules, requests = self.runner.model, self.runner.rules, [job.request for job in jobs]
        strategy = padding_on(rules.padded_kind() if rules.encoder_decoder else "left")
        layout = Layout.of(strategy.kind, [len(request.prompt) for request in requests])
        batch = {"input_ids": layout.place(np.concatenate([one.prompt for one in requests]), rules.filler(None))}
        batch |= strategy.arguments(rules, layout) if layout.has_padding else layout.mask()
        if any(request.extras for request in requests):
            collation = Collation(rules=rules, task=rules.task, head=head_of(model), use="prompt")
            batch = collation.lay_out(
                collation.table([one.extras or {"input_ids": one.prompt} for one in requests]), strategy
            )[0]
            batch.pop("position_ids", None)  # `generate` makes them from the mask, also for images
        options, most = requests[0].options, max(request.most_new_tokens for request in requests)

        def decode(core: nn.Module, input_ids: torch.Tensor, **arguments: object) -> None:
            (_search_beams if options.beams > 1 else _choose_tokens)(core, jobs, input_ids, arguments)

        with quietly():
            arguments = as_tensors(batch, device_of(model)) | options.arguments | {"max_new_tokens": most}
            model.generate(**arguments, custom_generate=decode)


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
        for job, own in zip(jobs, np.split(input_ids.cpu().numpy(), len(jobs)), strict=True):
            job.ids, job.rows = own[:, width - len(job.request.start) :], list(range(len(own)))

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

    config.return_dict_in_generate, config.output_logits = True, first.logprobs
    arguments["logits_processor"] = LogitsProcessorList([process] * any(job.request.processors for job in jobs))
    arguments["stopping_criteria"] = StoppingCriteriaList([MaxLengthCriteria(config.max_length), finished])
    output = beam_search_of(core)(ids, **arguments)
    counts = (output.beam_indices >= 0).sum(1).tolist()
    samples = [row[width : width + count] for row, count in zip(output.sequences.tolist(), counts, strict=True)]
    logprobs, each = _logprobs_of(samples, output, first), first.options.samples
    for at, job in enumerate(jobs):
        job.end_with(samples[at * each : (at + 1) * each], logprobs[at * each : (at + 1) * each])
