"""Turns lengths into the profile report, by planning an epoch under each way of batching."""

from itertools import pairwise
from typing import Any

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.planning.batches import Batches
from hf_padkit.planning.budget import Budget, Ints, work
from hf_padkit.planning.epochs import plan_epoch

FORMAT = 1
ProfileReport = dict[str, Any]
"""As `--json` prints it."""
_Strategy = dict[str, Any]

_PERCENTILES = {"min": 0, "p25": 25, "median": 50, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_LITTLE_PADDING = 0.1
# Tokenizers without a limit state a huge one.
_NO_REAL_LIMIT = 10**9


def build_profile(
    parts: Ints,
    *,
    firsts: Ints | None = None,
    batch_size: int,
    max_length: int | None = None,
    max_batch_tokens: int | None = None,
    tokenizer_limit: int | None = None,
) -> ProfileReport:
    """`parts` is `[n, 1]`, or `[n, 2]` for sources and targets, which are cut and padded separately.

    Where chats have branches, each has an entry of its own, and `firsts` says where those of each row begin.
    """
    lengths = per_row(parts, firsts).sum(axis=1)
    cut = parts if max_length is None else np.minimum(parts, max_length)
    kept = per_row(cut, firsts)
    budget = _token_budget(kept.sum(axis=1), batch_size, max_batch_tokens)
    limit = int(tokenizer_limit) if tokenizer_limit and tokenizer_limit < _NO_REAL_LIMIT else None
    strategies = _strategies(kept, batch_size, budget, max_length if firsts is None else None)
    recommended, arguments = _recommend(strategies, batch_size, budget)
    return {
        "format": FORMAT,
        "rows": len(lengths),
        "tokens": int(lengths.sum()),
        "lengths": _summary(lengths),
        "histogram": _histogram(lengths),
        "batch_size": batch_size,
        "max_length": max_length,
        "max_batch_tokens": budget,
        "strategies": list(strategies.values()),
        "truncation": {str(length): _cut_by(length, parts, firsts) for length in _candidates(parts, max_length, limit)},
        "recommended": recommended,
        "advice": _advice(arguments, max_length),
        "notes": _notes(parts, cut, limit),
    }


def per_row(parts: Ints, firsts: Ints | None) -> Ints:
    return parts if firsts is None else np.add.reduceat(parts, firsts)


def _summary(lengths: Ints) -> dict[str, float]:
    values = np.percentile(lengths, list(_PERCENTILES.values())).round(2).tolist()
    summary = dict(zip(_PERCENTILES, values, strict=True)) | {"mean": round(float(lengths.mean()), 2)}
    return {name: int(value) if value.is_integer() else value for name, value in summary.items()}


def _histogram(lengths: Ints) -> list[dict[str, int]]:
    """Bins of one round width, and a last one for the longest hundredth, which would squeeze all others."""
    shortest, longest = int(lengths.min()), int(lengths.max())
    top = int(np.percentile(lengths, 99, method="higher"))
    round_widths = (factor * 10**power for power in range(10) for factor in (1, 2, 5))
    width = next(width for width in round_widths if top - shortest < 14 * width)
    edges = list(range(shortest // width * width, top + width + 1, width))
    if edges[-1] <= longest:
        edges.append(longest + 1)
    counts = np.bincount(np.searchsorted(edges, lengths, side="right") - 1).tolist()
    return [
        {"min": max(start, shortest), "max": min(stop - 1, longest), "rows": count}
        for (start, stop), count in zip(pairwise(edges), counts, strict=True)
    ]


def _token_budget(lengths: Ints, batch_size: int, given: int | None) -> int:
    longest = int(lengths.max())
    if given is None:
        return _power_of_two_from(max(longest, round(min(batch_size, len(lengths)) * float(lengths.mean()))))
    if given < longest:
        raise PadkitError(
            f"The longest row has {longest:,} tokens, more than --max-batch-tokens {given}. "
            "Raise the budget, or cut the rows with --max-length."
        )
    return given


def _strategies(parts: Ints, batch_size: int, tokens: int, max_length: int | None) -> dict[str, _Strategy]:
    by_rows = Budget(batch_size)
    sizes = np.diff([*range(0, len(parts), batch_size), len(parts)])
    shuffled = Batches(np.random.default_rng(0).permutation(len(parts)), sizes)
    widths = parts.max(axis=0) if max_length is None else np.full(parts.shape[1], max_length)
    costs = {
        "fixed": (sizes * widths.sum(), sizes * work(widths).sum()),
        "random": shuffled.costs(parts, by_rows),
    }
    budgets = {
        "grouped": by_rows,
        "token_budget": Budget(max_tokens=tokens),
        "padding_free": Budget(max_tokens=tokens, padding_free=True),
    }
    for name, budget in budgets.items():
        costs[name] = plan_epoch(parts, budget).costs(parts, budget)
    real = int(parts.sum())
    return {
        name: {
            "name": name,
            "padding_fraction": 1 - real / int(positions.sum()),
            "batches": len(positions),
            "positions": int(positions.sum()),
            "largest_batch": int(positions.max()),
            "estimated_speedup": round(float(costs["random"][1].sum() / works.sum()), 2),
        }
        for name, (positions, works) in costs.items()
    }


def _candidates(parts: Ints, max_length: int | None, limit: int | None) -> list[int]:
    """Powers of two from about the median to the first that cuts nothing, and the limits that are in play."""
    widest = parts.max(axis=1)
    enough = _power_of_two_from(int(widest.max()))
    least = _power_of_two_from(int(np.median(widest)) // 2 + 1)
    powers = {least << shift for shift in range((enough // least).bit_length())}
    return sorted(powers | {max_length or enough, min(limit or enough, enough)})


def _cut_by(length: int, parts: Ints, firsts: Ints | None) -> dict[str, float]:
    lost = per_row(np.maximum(parts - length, 0), firsts).sum(axis=1)
    rows, tokens = int(np.count_nonzero(lost)), int(lost.sum())
    return {
        "rows": rows,
        "row_fraction": rows / len(lost),
        "tokens": tokens,
        "token_fraction": tokens / int(parts.sum()),
    }


def _recommend(strategies: dict[str, _Strategy], batch_size: int, tokens: int) -> tuple[str, str]:
    """The simplest strategy that does well, and its arguments. Padding-free is never it: not every model allows it."""
    grouped, budgeted = strategies["grouped"], strategies["token_budget"]
    if strategies["random"]["padding_fraction"] < _LITTLE_PADDING:
        return "random", f"batch_size={batch_size}, shuffle=True"
    needs_less_memory = budgeted["largest_batch"] * 2 <= grouped["largest_batch"]
    extra_padding = budgeted["padding_fraction"] - grouped["padding_fraction"]
    if extra_padding < (_LITTLE_PADDING if needs_less_memory else -_LITTLE_PADDING):
        return "token_budget", f"batch_sampler=LengthGroupedBatchSampler(dataset, max_batch_tokens={tokens})"
    return "grouped", f"batch_sampler=LengthGroupedBatchSampler(dataset, batch_size={batch_size})"


def _advice(arguments: str, max_length: int | None) -> str:
    cut = "" if max_length is None else f", max_length={max_length}"
    return (
        f"dataset = encode(data, tokenizer{cut})\n"
        f"loader = DataLoader(dataset, {arguments}, collate_fn=UnifiedCollator(tokenizer, model=model))"
    )


def _notes(parts: Ints, kept: Ints, limit: int | None) -> list[str]:
    notes = []
    if kept.shape[1] > 1:
        notes.append("A length is source plus target. The two are padded separately, and max_length cuts each.")
    if len(kept) > 1 and (parts == parts[0]).all():
        notes.append("Every row has the same length. If the rows are padded already, profile them before padding.")
    if limit is not None and (over := int(np.count_nonzero(kept.max(axis=1) > limit))):
        notes.append(
            f"Rows longer than the tokenizer's stated limit of {limit:,} tokens: {over:,}. "
            f"To plan with them cut, pass --max-length {limit}."
        )
    return notes


def _power_of_two_from(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
