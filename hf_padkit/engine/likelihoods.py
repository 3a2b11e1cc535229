"""The readouts of labels: their log-probabilities, and their mean as a loss. Logits exist a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_padkit.compat.torch_internals import without_gradient_hooks
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.engine.token_figures import TokenFigures
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import as_tensors
from hf_padkit.models.introspection import device_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.sparse_head import Projection, Result, read_logits
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.fields import IGNORED, LOSS_WEIGHTS
from hf_padkit.rows.ragged import Array


@dataclass(frozen=True)
class Targets:
    """The labels of a pass, example by example, each with the position whose logits score it."""

    tokens: Ints
    positions: Ints
    counts: Ints
    """How many each example has."""
    weights: Array | None = None

    @classmethod
    def of(cls, one: Pass, *, shifted: bool, skips_weightless: bool = False) -> "Targets":
        layout = one.targets or one.layout
        assert layout is not None

        def end_to_end(name: str) -> Array:
            values: Array = one.inputs[name].cpu().numpy()
            if values.ndim == 1:
                return values.repeat(layout.lengths)
            # A prefix tree keeps the labels of every example, since they differ where its tokens do not.
            return values.ravel() if layout.shared is not None else values.ravel()[layout.slots]

        labels, weights = end_to_end("labels"), end_to_end(LOSS_WEIGHTS) if LOSS_WEIGHTS in one.inputs else None
        scored = labels != IGNORED
        if shifted:
            scored[layout.offsets] = False
        if skips_weightless and weights is not None:
            scored &= weights != 0
        counts = np.add.reduceat(scored, layout.offsets, dtype=np.int64)
        positions = layout.slots[np.flatnonzero(scored) - shifted]
        return cls(labels[scored], positions, counts, None if weights is None else weights[scored])

    def among(self, outputs: int, one: Pass) -> "Targets":
        """Moves the positions past any outputs that the model puts before each row, as it does for virtual tokens."""
        layout = one.targets or one.layout
        assert layout is not None
        (rows, width), extra = layout.shape, outputs // layout.shape[0] - layout.width
        if extra < 0 or outputs % rows:
            raise PadkitError(
                f"The model gives {outputs} rows of logits for {rows * width} tokens, so none can be scored."
            )
        return replace(self, positions=self.positions + extra * (self.positions // width + 1)) if extra else self

    def chunks(self, size: int, device: torch.device) -> Iterator[tuple[torch.Tensor, ...]]:
        """Distinct positions; and for the labels that they score, their numbers, their places and their tokens."""
        distinct, places = np.unique(self.positions, return_inverse=True)
        for start in range(0, max(1, len(distinct)), size):
            numbers = np.flatnonzero((places >= start) & (places < start + size))
            parts = distinct[start : start + size], numbers, places[numbers] - start, self.tokens[numbers]
            yield tuple(torch.as_tensor(part, device=device) for part in parts)


def label_logprobs(
    model: nn.Module, rules: ModelRules, one: Pass, targets: Targets, figures: TokenFigures
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return for each label its row of `figures`, and whether it is the likeliest token."""

    def read(head: Projection, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        def of_chunk(chunk: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
            logits = head.logits_of(chunk)
            return figures.of(logits.log_softmax(-1), tokens, places), logits.argmax(-1)[places] == tokens

        parts = []
        for positions, numbers, *labels in targets.among(len(states), one).chunks(head.rows_at_a_time, states.device):
            # Computed again for the backward pass, so that no chunk's logits are kept.
            parts.append((numbers, *checkpoint(of_chunk, states[positions], *labels, use_reentrant=False)))
        numbers, logprobs, likeliest = map(torch.cat, zip(*parts, strict=True))
        return logprobs[numbers.argsort()], likeliest[numbers.argsort()]

    return read_label_logits(model, rules, one, read, sparse=rules.sparse_head.safe)


def read_label_logits(
    model: nn.Module, rules: ModelRules, one: Pass, read: Callable[[Projection, torch.Tensor], Result], *, sparse: bool
) -> Result:
    """Call `read_logits` on a labelled pass, without the model's own loss wherever the model can do without labels."""
    if rules.encoder_decoder and "decoder_input_ids" not in one.inputs:
        # Only its `forward` knows how labels become the decoder's input, as in M2M100. Its loss then needs all logits.
        inputs = _without_labels(model, one) | as_tensors({"labels": one.inputs["labels"]}, device_of(model))
        return read_logits(model, rules, inputs, read, sparse=False)
    return read_logits(model, rules, _without_labels(model, one), read, sparse=sparse)


def mean_loss(
    model: nn.Module,
    rules: ModelRules,
    one: Pass,
    smoothing: float = 0,
    caller: nn.Module | None = None,
    guesses: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the weighted cross-entropy over a pass's labels, through the sparse head, or 0 where there are none.

    `guesses`, in the shape of the labels, is filled with the likeliest token at each position that scores one.
    """
    targets = Targets.of(one, shifted=rules.shifts_labels, skips_weightless=guesses is None)
    count = len(targets.tokens) if targets.weights is None else np.count_nonzero(targets.weights)

    def read(head: Projection, states: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = _LossWithItsGradient.apply(  # type: ignore[no-untyped-call]
            head, targets, smoothing, guesses, torch.is_grad_enabled(), states, *head.weights
        )
        return loss / max(1, int(count))

    return read_logits(model, rules, _without_labels(model, one), read, sparse=True, caller=caller)


class _LossWithItsGradient(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        head: Projection,
        targets: Targets,
        smoothing: float,
        guesses: torch.Tensor | None,
        learns: bool,
        states: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        total = torch.zeros((), device=states.device)
        gradients: list[torch.Tensor | None] = [torch.zeros_like(states) if learns else None, *[None] * len(weights)]
        factors = None if targets.weights is None else torch.as_tensor(targets.weights, device=states.device)
        for positions, numbers, places, tokens in targets.chunks(head.rows_at_a_time, states.device):
            with torch.set_grad_enabled(learns):
                chunk = states[positions].detach().requires_grad_(learns)
                logprobs = head.logits_of(chunk).log_softmax(-1)
                losses = -logprobs[places, tokens]
                if smoothing:
                    losses = losses * (1 - smoothing) - logprobs.mean(-1)[places] * smoothing
                loss = (losses if factors is None else losses * factors[numbers]).sum()
            if guesses is not None:
                guesses.view(-1)[positions.to(guesses.device)] = logprobs.argmax(-1).to(guesses.device)
            total += loss.detach()
            if gradients[0] is not None:
                with without_gradient_hooks(weights):  # they get the whole gradient, once, in the backward pass
                    of_states, *of_weights = torch.autograd.grad(loss, [chunk, *weights], materialize_grads=True)
                gradients[0][positions] = of_states
                for number, (before, more) in enumerate(zip(gradients[1:], of_weights, strict=True), 1):
                    # In float32, since a sum of many chunks would lose the small ones in half precision.
                    gradients[number] = more if before is None else before.float().add_(more)
        ctx.gradients, ctx.dtypes = gradients, [one.dtype for one in (states, *weights)]
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scaled = (
            one.mul_(upstream.to(one.device)).to(dtype)
            for one, dtype in zip(vars(ctx).pop("gradients"), ctx.dtypes, strict=True)
        )
        return None, None, None, None, None, *scaled


def _without_labels(model: nn.Module, one: Pass) -> dict[str, object]:
    inputs = {name: value for name, value in one.inputs.items() if name not in ("labels", LOSS_WEIGHTS)}
    return as_tensors(inputs, device_of(model))
