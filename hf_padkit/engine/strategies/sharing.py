"""What all strategies that compute shared beginnings once have in common: when tokens count as one."""

from collections.abc import Sequence

import numpy as np

from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.models.conditions import ModelFacts
from hf_padkit.planning.budget import Ints
from hf_padkit.planning.prefixes import shared_fraction
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import LOSS_MASKS, LOSS_WEIGHTS
from hf_padkit.rows.ragged import Array

# So few shared tokens pay neither for sharing nor for its trial.
_SHARED_BY_CHANCE = 4
_IDS_ALONE = {"input_ids", "labels", "decoder_input_ids", LOSS_WEIGHTS, *LOSS_MASKS}


def why_not_to_share(facts: ModelFacts, needs: Needs, least_shared: float) -> Obstacle | None:
    if not needs.share_prefixes:
        return Obstacle("share_prefixes is False", 'Pass share_prefixes="auto".')
    if facts.bidirectional:
        return Obstacle("its tokens see those that follow them")
    if needs.share_prefixes is True:
        return None
    if needs.training and (noise := noise_in_training(facts)):
        return noise
    if needs.shared_fraction <= least_shared:
        return Obstacle(f"the examples share no more than {least_shared:.0%} of their tokens")
    return None


def noise_in_training(facts: ModelFacts) -> Obstacle | None:
    """Return why training on shared tokens would learn something else than training on each example."""
    if facts.training_noise:
        reason = f"it trains with {facts.training_noise}, and each example must draw its own noise"
        return Obstacle(reason, "Set that to 0.")
    if facts.router_loss:
        return Obstacle("its router's auxiliary loss must see every token", "Set output_router_logits=False.")
    return None


def numbers_of_distinct(sequences: Sequence[Array]) -> list[int]:
    """Give equal sequences the same number."""
    numbers: dict[bytes, int] = {}
    return [numbers.setdefault(sequence.tobytes(), len(numbers)) for sequence in sequences]


def sharing_keys(examples: Sequence[Example], *, has_decoder: bool) -> list[Ints]:
    """Return a sequence for each example, so that two begin alike as far as the examples' work is the same."""
    sources = [
        example["input_ids"] + (example.family << 32) if example.family else example["input_ids"]
        for example in examples
    ]
    if not has_decoder:
        return sources
    targets = (np.asarray(one.get("decoder_input_ids", one.get("labels", ())), np.int64).ravel() for one in examples)
    parts = zip(sources, numbers_of_distinct(sources), targets, strict=True)
    return [np.append(np.full(len(source), number), target) for source, number, target in parts]


def hold_ids_alone(examples: Sequence[Example]) -> bool:
    """Tokens are equal only where the model is given nothing but their ids."""
    return all(example.keys() - example.unread <= _IDS_ALONE and not example.schema.choices for example in examples)


def shareable_fraction(examples: Sequence[Example], *, has_decoder: bool, however_few: bool = False) -> float:
    """Return the fraction of tokens that sharing would save."""
    if not hold_ids_alone(examples):
        return 0
    return fraction_worth_sharing(sharing_keys(examples, has_decoder=has_decoder), however_few=however_few)


def fraction_worth_sharing(keys: Sequence[Ints], *, however_few: bool = False) -> float:
    """Return the fraction of these sequences' tokens that a tree would save, or 0 if they share only by chance."""
    fraction = shared_fraction(keys)
    return fraction if however_few or round(fraction * sum(map(len, keys))) > _SHARED_BY_CHANCE else 0
