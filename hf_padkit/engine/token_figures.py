"""What is read off the distribution at each token: its log-probability, the entropy, and the likeliest tokens."""

from dataclasses import dataclass
from typing import Any

import torch

from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import require_whole_number


@dataclass(frozen=True)
class TokenFigures:
    """The figures of a token travel as one row of float32, which holds any vocabulary's ids exactly:

    logprob | entropy | the k likeliest ids | their log-probabilities
    """

    logprobs: bool = False
    top_logprobs: int | None = None
    entropies: bool = False

    def __post_init__(self) -> None:
        if self.logprobs not in (True, False, None) or type(self.logprobs) is int:
            raise PadkitError(
                f"logprobs is {self.logprobs!r:.60}, and takes True or False. For the likeliest tokens at each step, "
                f"pass top_logprobs={self.logprobs!r:.60}."
            )
        if self.entropies not in (True, False):
            raise PadkitError(f"entropies is {self.entropies!r:.60}. Use True or False.")
        if self.top_logprobs is not None:
            require_whole_number("top_logprobs", self.top_logprobs, least=1)

    def __bool__(self) -> bool:
        return bool(self.logprobs or self.top_logprobs or self.entropies)

    def require_a_vocabulary_of(self, size: int) -> None:
        if 0 < size < (self.top_logprobs or 0):
            raise PadkitError(f"top_logprobs is {self.top_logprobs}, but the model has {size} tokens. Ask for fewer.")

    def of(self, logprobs: torch.Tensor, tokens: torch.Tensor, places: torch.Tensor | None = None) -> torch.Tensor:
        """Return a row for each token. `places` says which row of `logprobs` each was drawn from, if not its own."""
        columns = []
        if self.entropies:
            columns.append(
                -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1, keepdim=True)
            )
        if self.top_logprobs:
            values, ids = logprobs.topk(self.top_logprobs)
            columns += [ids.to(values), values]
        if places is None:
            return torch.cat([logprobs.gather(1, tokens[:, None]), *columns], 1)
        return torch.cat([logprobs[places, tokens][:, None], *(column[places] for column in columns)], 1)

    def fields_of(self, rows: torch.Tensor) -> dict[str, Any]:
        """Return those of `entropies`, `top_token_ids` and `top_logprobs` that were asked for."""
        fields = {"entropies": rows[:, 1].clone()} if self.entropies else {}
        if self.top_logprobs:
            ids, values = rows[:, 1 + self.entropies :].split(self.top_logprobs, 1)
            fields |= {"top_token_ids": ids.long(), "top_logprobs": values.clone()}
        return fields
