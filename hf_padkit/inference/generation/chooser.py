"""Picks the next token of every row in a batch, as its prompt alone would have had it picked."""

from collections.abc import Sequence
from itertools import groupby

import torch
import transformers

from hf_padkit.inference.generation.requests import Request

# These look at the scores alone, so one call can serve the whole batch.
_BLIND_PROCESSORS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
)


class Chooser:
    """Row `r` is sample `r % samples` of request `r // samples`. Processors and criteria never see padding."""

    def __init__(self, requests: Sequence[Request], device: torch.device) -> None:
        self._requests = requests
        self._samples = samples = requests[0].rows
        self.tokens: list[list[int]] = [[] for _ in range(len(requests) * samples)]
        self.finished = [False] * len(self.tokens)
        self._width = max(len(request.start) for request in requests)
        self._starts = [self._width - len(request.start) for request in requests]
        padded = [[0] * start + request.start for start, request in zip(self._starts, requests, strict=True)]
        ids = torch.tensor(padded, device=device).repeat_interleave(samples, 0)
        self._ids = torch.nn.functional.pad(ids, (0, max(request.most_new_tokens for request in requests)))
        self._generators = [
            torch.Generator(device).manual_seed(request.seed or 0) for request in requests if request.config.do_sample
        ]
        first = requests[0]
        self._own_processors = max(
            (index + 1 for index, step in enumerate(first.processors) if type(step) not in _BLIND_PROCESSORS), default=0
        )
        self._blind_processors = first.processors[self._own_processors :]
        self._ends = {
            token
            for criterion in first.criteria
            if type(criterion) is transformers.EosTokenCriteria
            for token in criterion.eos_token_id.tolist()
        }
        counted_here = (transformers.EosTokenCriteria, transformers.MaxLengthCriteria)
        self._criteria = {index: step for index, step in enumerate(first.criteria) if type(step) not in counted_here}

    def advance(self, scores: torch.Tensor, rows: list[int]) -> torch.Tensor:
        """Appends a token to each of `rows`, given their float32 `scores`, and notes which are then finished."""
        groups = self._groups(rows)
        if self._own_processors:
            for request, places in groups:
                ids, own = self._unpadded(request, [rows[place] for place in places]), scores[_index(places)]
                for processor in self._requests[request].processors[: self._own_processors]:
                    own = processor(ids, own)
                scores[_index(places)] = own
        for processor in self._blind_processors:
            scores = processor(self._ids, scores)
        chosen = self._draw(scores, rows, groups) if self._generators else scores.argmax(-1)
        self._ids[rows, self._width] = chosen
        self._width += 1
        for row, token, stopped in zip(rows, chosen.tolist(), self._stopped(rows, groups), strict=True):
            if not self.finished[row]:
                self.tokens[row].append(token)
                full = len(self.tokens[row]) >= self._requests[row // self._samples].most_new_tokens
                self.finished[row] = stopped or full or token in self._ends
        return chosen

    def results(self) -> list[list[list[int]]]:
        """For each request, the new tokens of each of its samples."""
        return [self.tokens[row : row + self._samples] for row in range(0, len(self.tokens), self._samples)]

    def _groups(self, rows: list[int]) -> list[tuple[int, list[int]]]:
        """The requests that are still running, each with the places of its samples in `rows`."""
        places = sorted(range(len(rows)), key=rows.__getitem__)
        groups = ((key, list(own)) for key, own in groupby(places, lambda place: rows[place] // self._samples))
        return [(key, own) for key, own in groups if not all(self.finished[rows[place]] for place in own)]

    def _unpadded(self, request: int, rows: list[int]) -> torch.Tensor:
        return self._ids[_index(rows), self._starts[request] : self._width]

    def _draw(self, scores: torch.Tensor, rows: list[int], groups: list[tuple[int, list[int]]]) -> torch.Tensor:
        # An exponential race, as in torch.multinomial: rounding changes the winner only in a near tie.
        # Every prompt draws for all its samples from its own generator, whichever of them are still running.
        noise = scores.new_ones(len(groups) + 1, self._samples, scores.shape[1])
        sources = [len(groups) * self._samples] * len(rows)
        for number, (request, places) in enumerate(groups):
            noise[number].exponential_(generator=self._generators[request])
            for place in places:
                sources[place] = number * self._samples + rows[place] % self._samples
        chances = scores.softmax(-1)
        if chances[:, 0].isnan().any():
            raise RuntimeError("The scores to sample from hold NaN, or every token is ruled out.")
        return chances.div_(noise.flatten(0, 1)[sources]).argmax(-1)

    def _stopped(self, rows: list[int], groups: list[tuple[int, list[int]]]) -> list[bool]:
        if not self._criteria:
            return [False] * len(rows)
        stopped = torch.zeros(len(rows), dtype=torch.bool, device=self._ids.device)
        for index, criterion in self._criteria.items():
            left = groups
            if type(criterion) is transformers.StopStringCriteria:
                # It reads only the last few tokens, so rows that have that many can share a call.
                tail = self._width - criterion.maximum_token_len
                left = [(request, places) for request, places in groups if self._starts[request] > tail]
                shared = [place for request, places in groups if self._starts[request] <= tail for place in places]
                if shared:
                    ids = self._ids[[rows[place] for place in shared], tail : self._width]
                    stopped[shared] |= criterion(ids, None)
            for request, places in left:
                ids = self._unpadded(request, [rows[place] for place in places])
                stopped[_index(places)] |= self._requests[request].criteria[index](ids, None)
        return stopped.tolist()


def _index(numbers: list[int]) -> slice | list[int]:
    """A slice where one will do, since that needs no copy."""
    return slice(numbers[0], numbers[0] + 1) if len(numbers) == 1 else numbers
