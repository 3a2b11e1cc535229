"""The routes for Whisper and its kind, whose own `generate` picks the language, seeks through a clip and trims."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.caches import CacheBudget
from hf_padkit.engine.probe.session import Probe, trial
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.options import Options
from hf_padkit.generation.requests import Request
from hf_padkit.generation.routes.stock import OneAtATime, as_inputs_of, stock_generate
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import config_of, device_of
from hf_padkit.models.isolation import quietly
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import Results

# Options that treat all clips alike, and keep nothing from step to step.
_SHARED_BY_A_BATCH = {
    *("language", "task", "return_timestamps", "prompt_ids", "max_length", "max_new_tokens", "min_new_tokens"),
    *("do_sample", "num_beams", "repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "eos_token_id"),
}
_WITH_FALLBACKS = (
    "compression_ratio_threshold",
    "logprob_threshold",
    "no_speech_threshold",
    "condition_on_prev_tokens",
)


def frames_of(model: PreTrainedModel) -> int:
    return 2 * int(config_of(model).max_source_positions)


def can_share_a_batch(model: PreTrainedModel, request: Request) -> bool:
    options = request.options
    return (
        options.arguments.keys() <= _SHARED_BY_A_BATCH
        and not any(options[name] for name in (*_WITH_FALLBACKS, "do_sample", "cache_implementation"))
        and not isinstance(options["language"], list | tuple)
        and not request.figures
        and request.rows == 1
        and request.extras["input_features"].shape[-1] == frames_of(model)
    )


class OneClipAtATime(OneAtATime):
    def step(self, jobs: Sequence[Job]) -> None:
        [job], model, last_tokens = jobs, self.runner.model, list[int]()
        if (request := job.request).figures:
            return super().step(jobs)

        def note_the_last_tokens(input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            last_tokens[:] = input_ids[:, -1].tolist()
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

        is_long = request.extras["input_features"].shape[-1] > frames_of(model)
        arguments: Batch = ({"return_timestamps": True} if is_long else {}) | request.arguments
        criteria = StoppingCriteriaList([*(arguments.pop("stopping_criteria", None) or []), note_the_last_tokens])
        arguments |= as_inputs_of(model, request.inputs()) | {"stopping_criteria": criteria}
        with job.turn():
            output = stock_generate(model, arguments, request.seed)
        samples = _unfilled(output["sequences"] if isinstance(output, dict) else output, request.options)
        # Of one row, the last token tells whether it ended by itself.
        ends = [token for token in last_tokens if token in request.options.end_tokens][:1]
        several = [_end_of(tokens, request.max_new_tokens, request.options) for tokens in samples]
        job.end_with(
            [tokens + (ends if len(last_tokens) == 1 else end) for tokens, end in zip(samples, several, strict=True)],
            [[]] * len(samples),
        )


class ClipBatch(Route):
    def default_budget(self) -> CacheBudget:
        """Count clips, since each holds keys and values for 1,500 frames whatever its text."""
        is_on_the_cpu = device_of(self.runner.model).type == "cpu"
        return replace(super().default_budget(), rows=16 if is_on_the_cpu else 64, positions=sys.maxsize)

    def batch_key(self, request: Request, max_new_tokens: int) -> Hashable:
        return request.options, request.row_limit

    def step(self, jobs: Sequence[Job]) -> None:
        model, first, loop = self.runner.model, jobs[0].request, _ShrinkingLoop()
        features = {"input_features": np.stack([job.request.extras["input_features"] for job in jobs])}
        with quietly():
            output = model.generate(**as_inputs_of(model, features), **first.arguments, custom_generate=loop.decode)
        for job, tokens in zip(jobs, _unfilled(output, first.options), strict=True):
            job.end_with([tokens + _end_of(tokens, loop.max_new_tokens, first.options)], [[]])


@dataclass
class _ShrinkingLoop:
    max_new_tokens: int = 0

    def decode(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        **others: Any,
    ) -> torch.Tensor:
        """Greedy search, in which a clip leaves the batch when it has finished."""
        ids, states, cache = input_ids, others["encoder_outputs"][0], None
        rows, width = torch.arange(len(ids), device=ids.device), stopping_criteria.max_length
        self.max_new_tokens = width - ids.shape[1]
        finished = ids.new_full((len(ids), width), others["generation_config"].pad_token_id)
        while len(rows):
            new = ids if cache is None else ids[:, -1:]
            output = model(encoder_outputs=(states,), decoder_input_ids=new, use_cache=True, **{CACHE_ARGUMENT: cache})
            scores, cache = logits_processor(ids, output.logits[:, -1].float()), getattr(output, CACHE_ARGUMENT)
            ids = torch.cat([ids, scores.argmax(-1, keepdim=True)], 1)
            if (done := stopping_criteria(ids, None)).any():
                finished[rows[done], : ids.shape[1]] = ids[done]
                ids, states, rows = ids[~done], states[~done], rows[~done]
                cache.reorder_cache((~done).nonzero()[:, 0])
        return finished[:, : ids.shape[1]]


def _unfilled(sequences: torch.Tensor, options: Options) -> list[list[int]]:
    fillers, samples = {options["pad_token_id"], *options.end_tokens}, sequences.tolist()
    for tokens in samples:
        while tokens and tokens[-1] in fillers:
            tokens.pop()
    return samples


def _end_of(tokens: list[int], most: int, options: Options) -> list[int]:
    """Whisper's `generate` takes the end token off."""
    return sorted(options.end_tokens)[:1] if len(tokens) < most else []


@trial()
def clip_batch(probe: Probe) -> Verdict:
    """Two clips, of which the first is made to end early."""
    model: PreTrainedModel = probe.model
    probe_inputs, frames = probe.inputs, frames_of(model)
    clips = np.stack([probe_inputs.example(frames // 8 + 1)[:frames].T for _ in range(2)])
    token, end = int(probe_inputs.tokens(1)[0]), int(np.ravel(model.generation_config.eos_token_id)[0])
    options: Batch = {"max_new_tokens": 3, "num_beams": 1, "return_timestamps": False}
    options |= {"language": "en"} if getattr(model.generation_config, "is_multilingual", False) else {}

    def scores_of(members: list[int], **more: object) -> Results:
        seen: dict[int, list[torch.Tensor]] = {member: [] for member in members}

        def record_and_steer(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            running = members[-len(scores) :]
            for member, row in zip(running, scores, strict=True):
                seen[member].append(row.clone())
            chosen = input_ids.new_tensor([[token if member else end] for member in running])
            return torch.zeros_like(scores).scatter_(1, chosen, 1)

        inputs = as_inputs_of(model, {"input_features": clips[members]})
        model.generate(**inputs, **options, **more, logits_processor=LogitsProcessorList([record_and_steer]))
        return [scores for steps in seen.values() for scores in steps]

    reference = probe_inputs.reference(lambda: [*scores_of([0]), *scores_of([1])], probe.rounding)
    together = scores_of([0, 1], custom_generate=_ShrinkingLoop().decode)
    return Verdict() if reference.agrees(together) else Verdict("examples_leak", "a batch gets other scores")
