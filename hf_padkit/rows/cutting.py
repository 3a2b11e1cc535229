"""Which tokens survive a cut."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from hf_padkit.rows.ragged import Array, Ragged
from hf_padkit.rows.tokenizing import Frame


@dataclass(frozen=True)
class Cut:
    """Cuts as the tokenizer would have, inside its special tokens. `[CLS] a b c [SEP]` cut to 4:

    right  [CLS] a b [SEP]
    left   [CLS] b c [SEP]
    """

    limit: int
    side: str
    frame: Frame

    def kept(self, ids: Sequence[int] | Array) -> npt.NDArray[np.bool_]:
        kept = np.ones(len(ids), dtype=np.bool_)
        excess = len(ids) - self.limit
        if excess > 0 and self.side == "left":
            start = self._spared(ids, self.frame.opening)
            kept[start : start + excess] = False
        elif excess > 0:
            start = self.limit - self._spared(ids[::-1], self.frame.closing[::-1])
            kept[start : start + excess] = False
        return kept

    def kept_in(self, rows: Ragged) -> npt.NDArray[np.bool_]:
        return np.concatenate([self.kept(row) for row in rows.rows()])

    def _spared(self, ids: Sequence[int] | Array, special: tuple[int, ...]) -> int:
        return len(special) if len(special) < self.limit and tuple(ids[: len(special)]) == special else 0
