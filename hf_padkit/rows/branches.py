"""A row that is a tree. Its `input_ids` are one branch, and each other branch is stored from where it leaves that one.

branches  q t a          input_ids         q a r u b
          q a r u b      branch_input_ids  t a          branch_spans  5  1 2 0

`branch_spans` begin with the length of `input_ids`. Then each branch has its start, its own tokens and its images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.planning.prefixes import shared_lengths
from hf_padkit.rows.fields import IGNORED, LOSS_WEIGHTS, Row
from hf_padkit.rows.media.images import IMAGES, TOKEN_TYPES, Images
from hf_padkit.rows.ragged import Array, as_array, is_single
from hf_padkit.rows.tables import aligned_columns

SPANS = "branch_spans"
_COLUMN_OF = {name: f"branch_{name}" for name in ("input_ids", "labels", LOSS_WEIGHTS)}
BRANCH_COLUMNS = frozenset({SPANS, *_COLUMN_OF.values()})


@dataclass(frozen=True)
class Branch:
    start: int
    """The number of first tokens that it has in common with the row's `input_ids`. None of them has a label."""
    fields: Row
    """Its further tokens, with their labels and any weights."""
    images: int = 0
    text: str = ""
    """Its whole rendering, until a processor has put the images' tokens in."""

    @classmethod
    def leaving(cls, ids: Sequence[int], whole: Row, ignored: int, *, skipped: int = 0, images: int = 0) -> "Branch":
        """Keep what differs from `ids`. `whole` may begin after `skipped` tokens that are known to be the same."""
        own = np.asarray(whole["input_ids"])
        shared = int(shared_lengths([np.asarray(ids[skipped : skipped + len(own)]), own])[1])
        shared = min([shared, *np.flatnonzero(np.asarray(whole["labels"]) != ignored)[:1].tolist()])
        fields = {
            name: np.asarray(whole[name])[shared:].tolist() for name in _COLUMN_OF if not is_single(whole.get(name))
        }
        return cls(skipped + shared, fields, images)

    def rendered_as(self, text: str) -> "Branch":
        return replace(self, text=text)

    def after(self, ids: Sequence[int] | Array, ignored: int) -> Row:
        """Return the branch as a whole row."""
        before = {
            "input_ids": ids[: self.start],
            "labels": np.full(self.start, ignored),
            LOSS_WEIGHTS: np.ones(self.start),
        }
        return {
            name: np.append(before[name], own).astype(float if name == LOSS_WEIGHTS else int)
            for name, own in self.fields.items()
        }


def has_branches(row: Row) -> bool:
    return not is_single(row.get(SPANS)) and len(row[SPANS]) > 1


def without_branches(row: Row) -> Row:
    return {name: cell for name, cell in row.items() if name not in BRANCH_COLUMNS}


def with_branches(row: Row, branches: Sequence[Branch]) -> Row:
    if not branches:
        return without_branches(row)
    spans = [size for branch in branches for size in (branch.start, len(branch.fields["input_ids"]), branch.images)]
    columns = {
        _COLUMN_OF[name]: [value for branch in branches for value in branch.fields[name]] for name in branches[0].fields
    }
    return without_branches(row) | columns | {SPANS: [len(row["input_ids"]), *spans]}


def branch_lengths(row: Row) -> Array:
    """Return the whole length of each branch but the row's own."""
    return np.reshape(np.asarray(row[SPANS])[1:], (-1, 3))[:, :2].sum(1) if has_branches(row) else np.arange(0)


def branches_in(row: Row, number: int) -> list[Branch]:
    if not has_branches(row):
        return []
    length, *spans = as_array(row[SPANS], SPANS, number).tolist()
    stored = {name: np.asarray(row[column]) for name, column in _COLUMN_OF.items() if not is_single(row.get(column))}
    stored = {name: values for name, values in stored.items() if len(values) or name != LOSS_WEIGHTS}
    ends = np.cumsum(spans[1::3])
    if length != len(row["input_ids"]) or len(stored) < 2 or any(len(own) != ends[-1] for own in stored.values()):
        raise PadkitError(
            f"Row {number} is a chat with branches, and its tokens or `branch_` columns were changed after encode. "
            "Change the chat or pass max_length, and encode it again."
        )
    return [
        Branch(start, {name: own[end - size : end] for name, own in stored.items()}, images)
        for start, size, images, end in zip(spans[::3], spans[1::3], spans[2::3], ends, strict=True)
    ]


def each_branch(row: Row, number: int, ignored: int = IGNORED) -> list[Row]:
    """Return a plain row for each branch, in the order of the chat's turns. The row's own is the last."""
    main = without_branches(row)
    if not (branches := branches_in(row, number)):
        return [main]
    aligned = aligned_columns(main, but=(IMAGES,)).keys()
    if others := aligned - {"attention_mask", *branches[0].fields, *TOKEN_TYPES}:
        raise PadkitError(
            f"Row {number} is a chat with branches, for which `{min(others)}` has no values. Remove the column, and "
            "give the chat's messages a `weight` before encode."
        )
    ids, beside = np.asarray(row["input_ids"]), {name: cell for name, cell in main.items() if name not in aligned}
    sources = images.sources if isinstance(images := main.get(IMAGES), Images) else images
    shown = ({} if sources is None else {IMAGES: list(sources[: branch.images])} for branch in branches)
    return [*(beside | branch.after(ids, ignored) | next(shown) for branch in branches), main]
