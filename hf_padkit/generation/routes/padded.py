"""The route for a GPU, recurrent layers and encoder-decoders: one padded batch, which finished samples leave."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.utils import ModelOutput

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.caches import CachedRow, FinishedRows, JointCache, cache_bytes_on, recurrent_bytes_of
from hf_padkit.engine.prefill import Prefill, run_prefill
from hf_padkit.engine.runner import Runner
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.pass_size import pass_size_for
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.generation.choosing.next_tokens import advance
from hf_padkit.generation.decoding import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.requests import Request
from hf_padkit.layout.record import Layout, uploaded
from hf_padkit.models.introspection import core_of, device_of
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import Ints

Sample = tuple[Job, int]

# An admission costs a prefill and a copy of the cache, so it waits until this share of the rows has finished.
_SHARE_FINISHED = 1 / 8
# A prefill holds a row's recurrent states about this many times.
_COPIES_OF_A_STATE = 3
# So few rows are not worth a pass that measures their states.
_ROWS_THAT_ALWAYS_FIT = 8


class PaddedBatch(Route):
    """Prompts can join a decoder's batch. An encoder-decoder counts by its cache, so its rows start together."""

    def __init__(self, runner: Runner, max_batch_tokens: int | None = None, pass_cost: int | None = None) -> None:
        """A trial sets `pass_cost`, to make tiny prompts share their prefixes."""
        super().__init__(runner, max_batch_tokens)
        self.is_continuous = not runner.rules.encoder_decoder
        pass_cost = pass_size_for(runner.model, runner.rules).pass_cost if pass_cost is None else pass_cost
        self._prefill = Prefill(runner, pass_cost)
        self.forget()

    def forget(self) -> None:
        self._rows = _DecoderRows(self._prefill) if self.is_continuous else _EncoderDecoderRows(self.runner)
        self._samples: list[Sample] = []
        self._rows_at_admission = 0

    def batch_key(self, request: Request, max_new_tokens: int) -> Hashable:
        return None if self.is_continuous else request.rows

    def queue(self, requests: Sequence[Request]) -> list[Request]:
        """Start the longest first, so that a prompt which joins later does not widen the batch."""
        if not self.is_continuous:
            return super().queue(requests)
        self._prefill.expect([np.array(request.prompt[:-1], dtype=np.int64) for request in requests])
        if self._prefill.kind.is_recurrent and sum(request.rows for request in requests) > _ROWS_THAT_ALWAYS_FIT:
            self.budget = replace(self.budget, batch_size=min(self.budget.max_rows, self._rows_whose_states_fit()))
        return sorted(requests, key=lambda request: (-len(request.prompt), request.prompt))

    def admissible(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterable[Request]:
        return self._joining(running, waiting) if self.is_continuous else super().admissible(running, waiting)

    def step(self, jobs: Sequence[Job]) -> None:
        if newcomers := [job for job in jobs if not job.steps]:
            self._samples += _samples_of(newcomers)
            self._rows_at_admission = len(self._samples)
        logits = self._rows.next_logits(self._samples, newcomers)
        places = {sample: place for place, sample in enumerate(self._samples)}
        order = uploaded([places[sample] for sample in _samples_of(jobs)], logits.device)
        advance(jobs, logits[order].to(jobs[0].device, torch.float32))
        stays = [row in job.rows for job, row in self._samples]
        if isinstance(self._rows, _DecoderRows):
            self._rows.keep({place: sample for place, sample in enumerate(self._samples) if not stays[place]})
        if not any(stays):
            self.forget()
        elif not all(stays):
            finished = FinishedRows.all_but(stays)
            self._samples = [self._samples[place] for place in finished.kept]
            self._rows.drop(finished, self._samples)

    def _joining(self, running: Sequence[Job], waiting: Iterable[Request]) -> Iterator[Request]:
        rows = sum(len(job.rows) for job in running)
        if running[0].steps and rows > self._rows_at_admission * (1 - _SHARE_FINISHED):
            return
        width, tokens = max(job.length for job in running), sum(job.length * len(job.rows) for job in running)
        widest = max(job.request.max_length for job in running)
        for request in waiting:
            rows, tokens = rows + request.rows, tokens + request.rows * len(request.prompt)
            width, widest = max(width, len(request.prompt)), max(widest, request.max_length)
            wastes_too_much = rows * width - tokens > self.batch_cost + tokens / 4
            if rows > self.budget.max_rows or rows * widest > self.budget.room() or wastes_too_much:
                return
            yield request

    def _rows_whose_states_fit(self) -> int:
        """A recurrent state may be as large as the keys of thousands of tokens, and only a pass shows its size."""
        with running_with(is_a_check=True):
            [(_, cache)] = self.runner.run([Pass([0], 1)], lambda _: self._prefill.cache_of_one_token())
        return max(1, cache_bytes_on(self._prefill.device) // max(1, _COPIES_OF_A_STATE * recurrent_bytes_of(cache)))


class _DecoderRows:
    """A left-padded cache. A prompt's last token is left out of its prefill, so one pass serves old and new rows."""

    _cache: JointCache

    def __init__(self, prefill: Prefill) -> None:
        self._prefill, self._width = prefill, 0

    def next_logits(self, samples: Sequence[Sample], newcomers: Sequence[Job]) -> torch.Tensor:
        if newcomers:
            self._admit(samples, newcomers)
        lengths = np.array([job.length for job, _ in samples])
        self._width += 1
        mask = Layout.of("left", lengths).real
        return self._prefill.forward(self._cache, _last_tokens(samples), mask, lengths[:, None] - 1)

    def keep(self, finished: Mapping[int, Sample]) -> None:
        """Offer the store the samples at these places. The model has read all their tokens but the last."""
        rows = [CachedRow(self._cache, place, self._width, job.length - 1) for place, (job, _) in finished.items()]
        self._prefill.keep([job.ids[row, :-1] for job, row in finished.values()], rows)

    def drop(self, finished: FinishedRows, samples: Sequence[Sample]) -> None:
        was, self._width = self._width, max(job.length for job, _ in samples) - 1
        self._cache.shrink(finished, self._width, was=was)

    def _admit(self, samples: Sequence[Sample], newcomers: Sequence[Job]) -> None:
        prefilled = dict(zip(newcomers, self._prefill.rows_after([job.ids[0, :-1] for job in newcomers]), strict=True))
        rows = [
            prefilled.get(job) or CachedRow(self._cache, place, self._width, job.length - 1)
            for place, (job, _) in enumerate(samples)
        ]
        steps_left = max(job.request.max_new_tokens - job.steps for job, _ in samples)
        self._cache = JointCache.for_decoding(rows, steps_left)
        self._width = self._cache.width


class _EncoderDecoderRows:
    """The encoded sources and the decoder's cache. Each distinct source is encoded once."""

    _states: torch.Tensor
    _mask: torch.Tensor

    def __init__(self, runner: Runner) -> None:
        self._runner, self._device = runner, device_of(runner.model)
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def next_logits(self, samples: Sequence[Sample], newcomers: Sequence[Job]) -> torch.Tensor:
        if not newcomers:
            return self._decode(_last_tokens(samples))
        # The first step projects the sources to keys and values, so it too runs only the distinct ones.
        places: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        keys = ((tuple(job.request.prompt), tuple(job.request.start)) for job, _ in samples)
        rows = [places.setdefault(key, len(places)) for key in keys]
        self._encode([np.array(source) for source, _ in places])
        logits = self._decode(np.array([start for _, start in places]))
        if len(places) == len(rows):
            return logits
        index = uploaded(rows, self._device)
        self._states, self._mask = self._states[index.to(self._states.device)], self._mask[index]
        self._cache.reorder_cache(index)
        return logits[index.to(logits.device)]

    def drop(self, finished: FinishedRows, samples: Sequence[Sample]) -> None:
        self._states, self._mask = finished.removed_from(self._states), finished.removed_from(self._mask)
        for layer in (*self._cache.self_attention_cache.layers, *self._cache.cross_attention_cache.layers):
            if layer.keys is not None:
                layer.keys, layer.values = finished.removed_from(layer.keys), finished.removed_from(layer.values)

    def _encode(self, sources: Sequence[Ints]) -> None:
        encoder, layout = core_of(self._runner.model).get_encoder(), RIGHT_PADDING.layout(sources)

        def read(batch: Pass) -> ModelOutput:
            inputs = {name: uploaded(array, self._device) for name, array in batch.inputs.items()}
            return encoder(**inputs, return_dict=True)

        states = None
        for batch, output in run_prefill(self._runner, RIGHT_PADDING, sources, read):
            encoded = output.last_hidden_state
            states = encoded.new_zeros(*layout.shape, encoded.shape[2]) if states is None else states
            states[uploaded(batch.numbers, encoded.device), : batch.inputs["input_ids"].shape[1]] = encoded
        assert states is not None
        self._states, self._mask, self._output_type = states, uploaded(layout.real, self._device), type(output)

    def _decode(self, ids: Ints) -> torch.Tensor:
        logits: torch.Tensor = self._runner.model(
            encoder_outputs=self._output_type(last_hidden_state=self._states),
            attention_mask=self._mask,
            decoder_input_ids=uploaded(ids, self._device),
            use_cache=True,
            return_dict=True,
            **{CACHE_ARGUMENT: self._cache},
        ).logits[:, -1]
        return logits


def _samples_of(jobs: Iterable[Job]) -> list[Sample]:
    return [(job, row) for job in jobs for row in job.rows]


def _last_tokens(samples: Sequence[Sample]) -> Ints:
    return np.array([job.ids[row, -1:] for job, row in samples])
