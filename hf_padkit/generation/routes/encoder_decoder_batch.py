"""The route for text encoder-decoders: each distinct source is encoded once, and finished prompts leave the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.utils import ModelOutput

from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine.strategies.padded import RIGHT_PADDING
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.generation.engine import Route
from hf_padkit.generation.jobs import Job
from hf_padkit.generation.routes.padded_batch import Sample, advance_samples, samples_of
from hf_padkit.generation.routes.padded_cache import Departure
from hf_padkit.generation.routes.prefill import run_prefill
from hf_padkit.generation.uploads import uploaded
from hf_padkit.layout.record import Layout
from hf_padkit.models.introspection import core_of, device_of
from hf_padkit.planning.budget import Ints


@dataclass
class _Sources:
    """It holds what the decoder reads beside its own tokens, with a row for each of them."""

    output_type: type[ModelOutput]
    states: torch.Tensor
    mask: torch.Tensor
    cache: EncoderDecoderCache

    def repeat(self, rows: Ints) -> None:
        index = uploaded(rows, self.mask.device)
        self.states, self.mask = self.states[index.to(self.states.device)], self.mask[index]
        self.cache.reorder_cache(index)

    def shrink(self, departure: Departure) -> None:
        self.states, self.mask = departure.applied_to(self.states), departure.applied_to(self.mask)
        for layer in (*self.cache.self_attention_cache.layers, *self.cache.cross_attention_cache.layers):
            if layer.keys is not None:
                layer.keys, layer.values = departure.applied_to(layer.keys), departure.applied_to(layer.values)


@dataclass(eq=False)
class EncoderDecoderBatch(Route):
    """The prompts of a batch start together, since many of these decoders take their positions from the cache."""

    def __post_init__(self) -> None:
        self._device = device_of(self.runner.model)
        self.forget()

    def forget(self) -> None:
        self._sources: _Sources | None = None
        self._samples: list[Sample] = []

    def step(self, jobs: Sequence[Job]) -> None:
        logits = self._decode([job.ids[row, -1:] for job, row in self._samples]) if jobs[0].steps else self._start(jobs)
        advance_samples(jobs, self._samples, logits)
        stays = [row in job.rows for job, row in self._samples]
        if not any(stays):
            self.forget()
        elif not all(stays):
            assert self._sources is not None
            departure = Departure.of_all_but(stays)
            self._samples = [self._samples[place] for place in departure.kept]
            self._sources.shrink(departure)

    def _start(self, jobs: Sequence[Job]) -> torch.Tensor:
        """The first step projects the sources to keys and values, so it too runs only the distinct ones."""
        self._samples = samples_of(jobs)
        places: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        keys = ((tuple(job.request.prompt), tuple(job.request.start)) for job, _ in self._samples)
        rows = np.array([places.setdefault(key, len(places)) for key in keys])
        self._sources = self._encode([np.array(source) for source, _ in places])
        logits = self._decode([start for _, start in places])
        if len(places) == len(rows):
            return logits
        self._sources.repeat(rows)
        return logits[uploaded(rows, logits.device)]

    def _encode(self, sources: Sequence[Ints]) -> _Sources:
        encoder, layout = core_of(self.runner.model).get_encoder(), Layout.of("right", [len(one) for one in sources])

        def read(one: Pass) -> ModelOutput:
            inputs = {name: uploaded(array, self._device) for name, array in one.inputs.items()}
            return encoder(**inputs, return_dict=True)

        states = None
        for one, output in run_prefill(self.runner, RIGHT_PADDING, sources, read):
            own = output.last_hidden_state
            states = own.new_zeros(*layout.shape, own.shape[2]) if states is None else states
            states[uploaded(one.numbers, own.device), : one.inputs["input_ids"].shape[1]] = own
        assert states is not None
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return _Sources(type(output), states, uploaded(layout.real, self._device), cache)

    def _decode(self, ids: Sequence[Sequence[int] | Ints]) -> torch.Tensor:
        sources = self._sources
        assert sources is not None
        logits: torch.Tensor = self.runner.model(
            encoder_outputs=sources.output_type(last_hidden_state=sources.states),
            attention_mask=sources.mask,
            decoder_input_ids=uploaded(np.array(ids), self._device),
            use_cache=True,
            return_dict=True,
            **{CACHE_ARGUMENT: sources.cache},
        ).logits[:, -1]
        return logits
