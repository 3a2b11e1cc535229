"""Puts into words which savings a model gets."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hf_padkit.compat.pickling import pickled_as_part_of
from hf_padkit.engine.choice import StrategyChoice, obstacle_to_sharing, obstacle_to_skipping_padding
from hf_padkit.engine.strategies.strategy import Obstacle

_WIDTH = 100


@dataclass(frozen=True)
class Saving:
    available: bool
    reason: str
    """It says how the saving is made, or why it is not and what would change that."""


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True, repr=False)
class Explanation(Mapping[str, Saving]):
    """Which savings a model gets. It prints as a table, and maps the name of each saving to a record.

    A record's `available` says whether the model gets the saving. Its `reason` says how, or why not and what would
    change that. The names are "skip_padding", "share_prefixes", "sparse_head" and "continuous_batching".

    Attributes:
        title: The model's class, and the conditions under which this holds.
        savings: The records by name.

    Example:
        >>> explain(model)["sparse_head"].available
        True
    """

    title: str
    savings: Mapping[str, Saving]

    def __getitem__(self, name: str) -> Saving:
        return self.savings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.savings)

    def __len__(self) -> int:
        return len(self.savings)

    def __repr__(self) -> str:
        lines = [self.title]
        for name, saving in self.items():
            start = f"{name:<21}{'yes' if saving.available else 'no':<5}"
            lines.append(textwrap.fill(saving.reason, _WIDTH, initial_indent=start, subsequent_indent=" " * len(start)))
        return "\n".join(lines)

    def in_one_line(self) -> str:
        parts = (f"{name}: {'yes' if one.available else f'no ({one.reason})'}" for name, one in self.items())
        return f"{self.title}. {'; '.join(parts)}"


class Explanations(dict[str, Explanation]):
    """The `Explanation` of each model of a trainer, under the attribute that holds it. It prints as their tables."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values()))


def title_of(choice: StrategyChoice) -> str:
    precision = "half precision" if choice.facts.half_precision else "full precision"
    work = "training" if choice.needs.training else "inference"
    return f"{choice.rules.name} on {choice.facts.device_type}, in {precision}, for {work}"


def padding_saving(choice: StrategyChoice) -> Saving:
    """`choice` is for examples that share nothing."""
    how = f"It gets {choice.strategy.description}."
    if choice.strategy.skips_padding:
        tokens = " or ".join(map(str, choice.strategy.verdict(choice.rules).unsafe_tokens))
        return Saving(True, f"{how} Rows that hold the token {tokens} are batched otherwise." if tokens else how)
    return Saving(False, f"{missed(obstacle_to_skipping_padding(choice)).reason} {how}")


def sharing_saving(choice: StrategyChoice) -> Saving:
    if choice.strategy.shares_prefixes:
        return Saving(True, f"It gets {choice.strategy.description}.")
    return missed(obstacle_to_sharing(choice))


def sparse_head_saving(obstacle: Obstacle | None) -> Saving:
    return missed(obstacle) if obstacle else Saving(True, "Logits are computed only where they are read.")


def missed(obstacle: Obstacle) -> Saving:
    return Saving(False, f"{_as_sentence(obstacle.reason)} {obstacle.remedy}".strip())


def _as_sentence(reason: str) -> str:
    first_word = reason.partition(" ")[0]
    is_a_name = first_word == "padkit" or not first_word.isalpha()
    return f"{reason if is_a_name else reason[0].upper() + reason[1:]}."
