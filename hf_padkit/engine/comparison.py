"""The one comparison of a batch with its examples alone, for the probe and the audit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from hf_padkit.models.introspection import has_experts, token_embedding_of
from hf_padkit.models.patching import patch_method
from hf_padkit.models.tolerance import ROUNDING_UNITS_IN_FLOAT32, Reference, Results, largest_gap

# With fewer outputs than this, one perturbed run is too small a sample of the rounding noise.
_ENOUGH_OUTPUTS, _RUNS_FOR_FEW_OUTPUTS = 1000, 8
# No further sample of the noise will be this many times the ones before.
_HOPELESS = 1000


class Alone:
    """What some examples give alone, and how far rounding can move that.

    Perturbed runs show the rounding noise. They are made only where a gap needs explaining. Processes that run in
    lockstep pass `on_any_process`, so that all of them make equally many.
    """

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[], Results],
        rounding: float,
        on_any_process: Callable[[bool], bool] = bool,
        results: Results | None = None,
    ) -> None:
        self.model, self.rounding, self._run, self._on_any_process = model, rounding, run, on_any_process
        self.results = run() if results is None else results
        self._references = [Reference(_not_empty(self.results), rounding)]

    @property
    def has_nan(self) -> bool:
        return any(result.isnan().any() for result in self.results)

    def agrees(self, ours: Results) -> bool:
        return self.explains(largest_gap(ours, self.results))

    def explains(self, gap: float, *, same_shapes: bool = False) -> bool:
        """Whether rounding can cause this gap. Two passes of the same shapes round almost alike."""
        explained = False
        for place, reference in enumerate(self._ever_more_references()):
            explained = explained or gap == 0 or reference.explains(gap, same_shapes=same_shapes)
            is_hopeless = not explained and place > 0 and not reference.explains(gap / _HOPELESS)
            if not self._on_any_process(not (explained or is_hopeless)):
                break
        return explained

    def tipped_expert_explains(self, gap: float) -> bool:
        """Among many tokens, rounding can tip a near tie between experts. So can noise as large as the tolerance."""
        if self.rounding > 1e-6 or not has_experts(self.model):
            return False
        return gap <= 2 * largest_gap(self._perturbed(ROUNDING_UNITS_IN_FLOAT32), _not_empty(self.results))

    def _ever_more_references(self) -> Iterator[Reference]:
        yield self._references[0]
        are_few = self._on_any_process(sum(result.numel() for result in self.results) < _ENOUGH_OUTPUTS)
        for place in range(1, 1 + (_RUNS_FOR_FEW_OUTPUTS if are_few else 1)):
            if place == len(self._references):
                moved = self._perturbed(1, seed=place)
                self._references.append(Reference(_not_empty(self.results), self.rounding, moved.copy))
            yield self._references[place]

    def _perturbed(self, units: int, seed: int = 0) -> list[torch.Tensor]:
        with perturbed(self.model, self.rounding * units, seed=seed):
            return _not_empty(self._run())


def perturbed(
    model: nn.Module, strength: float, where: npt.NDArray[np.bool_] | None = None, *, seed: int = 0
) -> AbstractContextManager[None]:
    """Add noise of `strength` times their size to this thread's embeddings, or to those at `where`."""
    random = np.random.default_rng(seed)

    def perturb(_: nn.Module, forward: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
        output = forward(*args, **kwargs)
        if not isinstance(output, torch.Tensor) or (where is not None and output.shape[:2] != where.shape):
            return output
        noise = random.standard_normal(output.shape) * (1 if where is None else where[..., None]) * strength
        return output + torch.as_tensor(noise, dtype=torch.float32).to(output) * output.std()

    first = token_embedding_of(model)
    if not isinstance(first, nn.Module):
        first = next((part for part in model.modules() if isinstance(part, nn.Conv1d | nn.Linear)), None)
    table = getattr(first, "weight", None)
    tied = (part for part in model.modules() if isinstance(part, nn.Embedding) and part.weight is table)
    return patch_method({first, *tied} - {None}, perturb)


def _not_empty(results: Results) -> list[torch.Tensor]:
    """An example without a label has no logits to compare."""
    return [result for result in results if result.numel()]
