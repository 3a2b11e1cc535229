"""One vector per example from per-token states."""

from typing import Literal, get_args

import torch

from hf_padkit.errors import PadkitError

Pooling = Literal["mean", "max", "first", "last", "cls"]


def checked_pooling(mode: Pooling) -> Pooling:
    """Also gives "cls" its other name."""
    if mode not in get_args(Pooling):
        raise PadkitError(f"There is no pooling called {mode!r}. Use one of {', '.join(get_args(Pooling))}.")
    return "first" if mode == "cls" else mode


def pool(hidden_states: torch.Tensor, attention_mask: torch.Tensor, mode: Pooling) -> torch.Tensor:
    """Pools `[rows, tokens, ...]` over the tokens that the mask marks, whichever side the padding is on.

    Args:
        hidden_states: A value or a vector for each token.
        attention_mask: `[rows, tokens]`, with 1 on real tokens.
        mode: "mean", "max", "last", or "first", which is also called "cls".

    Returns:
        `[rows, ...]`, with each row as it would be pooled alone.

    Raises:
        PadkitError: For an unknown mode, a mask of another shape, or a row without a real token.

    Example:
        >>> pool(torch.tensor([[[9.0], [1.0], [3.0]]]), torch.tensor([[0, 1, 1]]), "mean")
        tensor([[2.]])
    """
    mode = checked_pooling(mode)
    real = torch.as_tensor(attention_mask, device=hidden_states.device) != 0
    if real.ndim != 2 or real.shape != hidden_states.shape[:2]:
        raise PadkitError(
            f"The mask has shape {tuple(real.shape)}, but the states have {tuple(hidden_states.shape)}. "
            "Pass the [rows, tokens] mask of the batch that gave these states."
        )
    counts = real.sum(1)
    if not counts.all():
        raise PadkitError(f"Row {int(counts.argmin())} has no real token to pool: its mask is all 0. Remove the row.")
    if mode in ("first", "last"):
        seen = real.cumsum(1)
        columns = (seen < (1 if mode == "first" else counts[:, None])).sum(1)
        return hidden_states[torch.arange(len(real), device=real.device), columns]
    trailing = (1,) * (hidden_states.ndim - 2)
    # Filled rather than multiplied by the mask, since padding may hold NaN.
    padding = ~real.view(*real.shape, *trailing)
    if mode == "max":
        return hidden_states.masked_fill(padding, -torch.inf).amax(1)
    total = hidden_states.masked_fill(padding, 0).sum(1, dtype=torch.promote_types(hidden_states.dtype, torch.float32))
    return (total / counts.view(-1, *trailing)).to(hidden_states.dtype)


def pool_one(states: torch.Tensor, mode: Pooling) -> torch.Tensor:
    """Pools one example's unpadded `[tokens, ...]`."""
    if mode in ("first", "last"):
        return states[0 if mode == "first" else -1]
    if mode == "max":
        return states.amax(0)
    return states.mean(0, dtype=torch.promote_types(states.dtype, torch.float32)).to(states.dtype)
