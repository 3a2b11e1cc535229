"""Plans an epoch: which examples share a batch, which batches share a step, and the order of the steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_padkit.errors import PadkitError
from hf_padkit.planning.batches import Batches
from hf_padkit.planning.budget import Budget, Ints, as_parts
from hf_padkit.planning.grouping import group_padded
from hf_padkit.planning.packing import group_padding_free
from hf_padkit.planning.splitting import split_cheapest

# Batches whose work differs by less than this share are as good as equal.
_LIKE_WORK = 0.002


class UnevenRanksError(PadkitError):
    """The examples cannot give every rank the same number of batches."""


def plan_epoch(
    lengths: ArrayLike,
    budget: Budget,
    *,
    seed: int | Sequence[int] = 0,
    epoch: int = 0,
    num_ranks: int = 1,
    shuffle: bool = True,
    drop_last: bool = False,
) -> Batches:
    """Every rank's batches in turn: batch `b` is for rank `b % num_ranks`. The costliest comes first.

    The number of batches is a multiple of `num_ranks`, and depends on neither `seed` nor `epoch`.
    """
    parts = as_parts(lengths)
    require_each_to_fit(parts, budget)
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,))) if shuffle else None
    if (
        drop_last
        and _rows_are_the_only_limit(parts, budget)
        and (surplus := len(parts) % (budget.max_rows * num_ranks))
    ):
        dropped = np.arange(-surplus, 0) if rng is None else rng.choice(len(parts), surplus, replace=False)
        kept = np.delete(np.arange(len(parts)), dropped)
        plan = _plan(parts[kept], Budget(budget.batch_size, None, budget.padding_free, budget.multiple), num_ranks, rng)
        return plan.renumbered(kept)
    return _plan(parts, budget, num_ranks, rng, drop_last)


def require_each_to_fit(parts: Ints, budget: Budget, first_row: int = 0) -> None:
    if budget.max_tokens is None or _widest(parts, budget) <= budget.max_tokens:
        return
    widths = budget.rounded(parts).sum(axis=1)
    if len(over := np.flatnonzero(widths > budget.max_tokens)):
        rounding = f" once rounded up to a multiple of {budget.multiple}" if budget.multiple else ""
        raise PadkitError(
            f"Row {first_row + over[0]} takes {widths[over[0]]} positions{rounding}, more than "
            f"max_batch_tokens={budget.max_tokens} (rows over the cap: {len(over)}). Raise max_batch_tokens to "
            f"at least {widths.max()}, or truncate or filter out the long rows."
        )


def _widest(parts: Ints, budget: Budget) -> int:
    return int(budget.rounded(np.array([column.max(initial=0) for column in parts.T])).sum())


def _rows_are_the_only_limit(parts: Ints, budget: Budget) -> bool:
    return budget.max_tokens is None or budget.max_rows * _widest(parts, budget) <= budget.max_tokens


def _plan(
    parts: Ints, budget: Budget, num_ranks: int, rng: np.random.Generator | None, drop_last: bool = False
) -> Batches:
    if not len(parts):
        return Batches(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64))
    most_batches = len(parts) // num_ranks * num_ranks
    if budget.padding_free:
        batches = group_padding_free(parts, budget, num_ranks, rng)
    else:
        batches = group_padded(parts, budget, rng)
        if len(batches) > most_batches:
            batches = _fewest_batches(parts, budget)
    if len(batches) > most_batches:
        if not drop_last:
            raise UnevenRanksError(
                f"{len(parts)} rows need {len(batches)} or more batches, and no split of them gives each of "
                f"{num_ranks} ranks the same number. Pass drop_last=True, allow larger batches, or use fewer ranks."
            )
        numbers = np.arange(len(batches)) if rng is None else rng.permutation(len(batches))
        batches = batches.take(numbers[:most_batches])
    if not len(batches):
        return batches
    positions, works = batches.costs(parts, budget)
    if missing := -len(batches) % num_ranks:
        pieces = batches.pieces_to_reach(len(batches) + missing, works)
        batches, positions, works = batches.split(pieces), np.repeat(positions, pieces), np.repeat(works, pieces)
        changed = np.flatnonzero(np.repeat(pieces > 1, pieces))
        positions[changed], works[changed] = batches.take(changed).costs(parts, budget)
    return batches.take(_order_of_batches(positions, works, num_ranks, rng))


def _fewest_batches(parts: Ints, budget: Budget) -> Batches:
    """Leaves no room for batch mates to change, which can save the few batches that even out the ranks."""
    batches = split_cheapest(parts, budget, pass_cost=len(parts) * _widest(parts, budget))
    return Batches(np.concatenate(batches), np.array([len(batch) for batch in batches]))


def _order_of_batches(
    positions: Ints, works: NDArray[np.float64], num_ranks: int, rng: np.random.Generator | None
) -> Ints:
    steps = _form_steps(positions, works, num_ranks)
    # Memory peaks either in the batch with the most positions or in the one with the most attention.
    step, rank = divmod(int(positions[steps].argmax()), num_ranks)
    fullest = steps[step, rank]
    most_attention = int((works - positions)[steps].argmax()) // num_ranks
    opening = [step] if step == most_attention else [step, most_attention]
    rest = np.delete(np.arange(len(steps)), opening)
    if rng is not None:
        rng.shuffle(rest)
        if num_ranks > 1:
            steps = rng.permuted(steps, axis=1)  # or rank 0 would always have the most to do
    steps = steps[np.concatenate([opening, rest])]
    steps[0] = np.roll(steps[0], -int((steps[0] == fullest).argmax()))
    numbers: Ints = steps.ravel()
    return numbers


def _form_steps(positions: Ints, works: NDArray[np.float64], num_ranks: int) -> Ints:
    """Batch numbers as `[steps, ranks]`, from the most work to the least."""
    steps = np.argsort(-works, kind="stable").reshape(-1, num_ranks)
    if num_ranks == 1:
        return steps
    # Attention's true weight depends on the model. So among steps of like work, match that term on its own too.
    tiers = np.log(works.max(initial=1) / works[steps].mean(axis=1).clip(min=1)) // _LIKE_WORK
    numbers = steps.ravel()
    attention = (works - positions)[numbers]
    return numbers[np.lexsort((-attention, np.repeat(tiers, num_ranks)))].reshape(-1, num_ranks)
