"""Decides when an audit is due, and picks the examples that are likeliest to show a fault at the least cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.models.state import AuditHistory
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import alphabetical_order, shared_lengths
from hf_padkit.rows.ragged import Array

MOST_EXAMPLES = 3
_MOST_COST = 0.03
_GROWTH_OF_INTERVALS = 1.25
# An urgent audit reruns one example, and more while they hold no more than this share of the pass or so few tokens.
_MOST_URGENT_COST, _CHEAP_TOKENS = 0.25, 192


@dataclass(frozen=True)
class Sample:
    """The examples of one pass that an audit takes."""

    batch: Pass
    places: list[int]
    """The examples that run alone."""
    sequences: list[Array]
    company: list[int]
    """The examples that run together, for an audit before the pass."""
    is_urgent: bool
    suspects: Sequence[Array] = ()
    """The whole examples of the company, any of which may be the cause if the audit finds a fault."""
    is_costly: bool = False
    """Whether even one example is more than an urgent audit should cost."""
    puts_off: int = 0
    """For an abridged sample, the positions of work after which whole examples are audited."""


def due_sample(
    batch: Pass,
    read_sequences: Callable[[], Sequence[Array]],
    history: AuditHistory,
    suspects: Sequence[int],
    *,
    is_urgent: bool,
    runs_each: int,
    is_coarse: Callable[[], bool],
) -> Sample | None:
    """Return a sample where an audit is urgent, or where enough has been computed since the last to afford one."""
    lengths = batch.layout.lengths if batch.layout is not None else np.zeros(1, np.int64)
    has_a_new_length = lengths.max() > 2 * history.longest
    is_time = has_a_new_length or history.positions_since_audit >= history.interval * _GROWTH_OF_INTERVALS
    allowed = history.positions_since_audit * _MOST_COST
    if not is_urgent and not (is_time and allowed > lengths.min()):
        return None
    sequences = list(read_sequences())
    shared = _shared_with_any(sequences) if batch.strategy.shares_prefixes else np.zeros(len(sequences), np.int64)
    picks = pick_examples(sequences, shared, history.tokens, history.longest, first=suspects)
    sizes = np.array([len(sequences[place]) for place in picks]) + (batch.targets.width if batch.targets else 0)
    affordable = fitting = len(picks)
    if is_urgent:
        fitting = int((sizes.cumsum() <= max(_CHEAP_TOKENS, _MOST_URGENT_COST * batch.positions)).sum())
        affordable = max(1, len(suspects), fitting)
    else:
        # A padded batch of them is as wide as the longest, and half precision often needs a perturbed run as well.
        cost = len(picks) * sizes.max()
        if runs_each * cost > allowed or (runs_each + is_coarse()) * cost > allowed:
            return None
    places = sorted(picks[:affordable])
    alone, company = ([sequences[place] for place in some] for some in (places, picks))
    return Sample(batch, places, alone, sorted(picks), is_urgent, suspects=company, is_costly=not fitting)


def work_that_pays_for(sample: Sample) -> int:
    """Return the positions of which an audit of this sample, together and alone, is no more than an urgent share."""
    return int(2 * sum(map(len, sample.sequences)) / _MOST_URGENT_COST)


def pick_examples(
    sequences: Sequence[Array], shared: Ints, audited_tokens: Ints, audited_length: int, *, first: Sequence[int] = ()
) -> list[int]:
    """Return their places, the most telling first. `shared` counts the first tokens that each shares with another.

    One has a neighbour on each side, one shares a beginning, and one has unusual tokens. An example may be several
    of these, which leaves room for the longest and for the one with the most padding.
    """
    lengths = np.array([len(sequence) for sequence in sequences])
    inner = np.arange(1, len(sequences) - 1)
    picks = [*first, int(lengths.argmax())] if lengths.max() > 2 * audited_length > 0 else [*first]
    unusual = _with_unusual_tokens(sequences, audited_tokens)
    picks += unusual[:1]
    if shared.any() and not shared[picks].any():
        picks.append(int(shared.argmax()))
    if len(inner) and not np.isin(picks, inner).any():
        picks.append(int(inner[lengths[inner].argmax()]))
    picks += [*unusual, int(lengths.argmax()), int(lengths.argmin()), len(sequences) - 1, *inner[:2].tolist()]
    return list(dict.fromkeys(picks))[:MOST_EXAMPLES]


def _shared_with_any(sequences: Sequence[Array]) -> Ints:
    order, shared = alphabetical_order(sequences), np.zeros(len(sequences), np.int64)
    shared[order] = shared_lengths([sequences[place] for place in order])
    return shared


def _with_unusual_tokens(sequences: Sequence[Array], audited_tokens: Ints) -> list[int]:
    """A token is unusual if no audit has seen it and few examples of the pass hold it.

    Among those, the lowest and the highest id are taken, since vocabularies keep their special tokens at the ends.
    """
    unseen = [np.setdiff1d(sequence, audited_tokens) for sequence in sequences if sequence.dtype.kind == "i"]
    if not any(map(len, unseen)):
        return []
    tokens, holders = np.unique(np.concatenate(unseen), return_counts=True)
    rarest = tokens[holders == holders.min()]
    gaps = np.diff(rarest)
    ends = rarest[[0, -1] if len(gaps) and gaps[0] > gaps[-1] else [-1, 0]]  # the one that lies further out first
    return [next(at for at, own in enumerate(unseen) if token in own) for token in ends]
