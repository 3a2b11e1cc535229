"""Picks the examples of a pass that are likeliest to show a fault."""

from collections.abc import Sequence

import numpy as np

from hf_padkit.planning.budget import Ints
from hf_padkit.rows.ragged import Array

MOST_EXAMPLES = 3


def pick_examples(
    sequences: Sequence[Array], shared: Ints, audited_tokens: Ints, audited_length: int, *, first: Sequence[int] = ()
) -> list[int]:
    """Gives their places in the pass. `shared` says how many first tokens each has in common with another.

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
    return sorted(list(dict.fromkeys(picks))[:MOST_EXAMPLES])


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
