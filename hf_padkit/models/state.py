"""All that padkit remembers about a model. None of it is stored on the model, or keeps it alive."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from threading import RLock
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from hf_padkit.models.fingerprint import users_hooks_in
from hf_padkit.models.introspection import core_of, token_embedding_of
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.planning.budget import Ints


@dataclass
class AuditHistory:
    """What one strategy has computed on one model, and how much of that was audited."""

    audits: int = 0
    has_seen_neighbours: bool = False
    examples: int = 0
    examples_since_audit: int = 0
    positions_since_audit: int = 0
    interval: int = 0
    """The positions that lay between the last two audits."""
    put_off: int = 0
    """After an abridged audit, the positions that may be computed before whole examples are audited."""
    tokens: Ints = field(default_factory=lambda: np.arange(0))
    longest: int = 0


@dataclass(frozen=True)
class _Failure:
    verdict: Verdict
    hooks: frozenset[Hashable]
    """The user's hooks at the time. Once one is removed, the cause may have gone with it."""


@dataclass
class ModelState:
    """The state that a model, its backbone and any wrapper around it share."""

    lock: AbstractContextManager[bool] = field(default_factory=RLock)
    """padkit's passes change a model's mode and attention for a while, so threads take turns on it."""
    rules: dict[Hashable, ModelRules] = field(default_factory=dict)
    """The probe's verdicts for each set of conditions, the latest last."""
    audits: dict[Hashable, AuditHistory] = field(default_factory=dict)
    failures: dict[str, _Failure] = field(default_factory=dict)
    """What an audit has seen go wrong on the user's rows. That holds under all conditions, and overrules the probe."""


@dataclass
class PositionCount:
    """The positions of the batches that a model was given, and how many of them it has computed."""

    given: int = 0
    computed: int = 0


_states: WeakKeyDictionary[nn.Module, ModelState] = WeakKeyDictionary()
unpadded_models: WeakKeyDictionary[nn.Module, PositionCount] = WeakKeyDictionary()
"""The Transformers models that are under `unpad` just now."""


def state_of(model: nn.Module) -> ModelState:
    embedding = token_embedding_of(model)
    shared_part = embedding if isinstance(embedding, nn.Module) else core_of(model)  # Perceiver names a bare weight
    return _states.get(shared_part) or _states.setdefault(shared_part, ModelState())


def lock_of(model: nn.Module) -> AbstractContextManager[bool]:
    return state_of(model).lock


def give_up(model: nn.Module, names: Iterable[str], verdict: Verdict) -> None:
    state_of(model).failures.update(dict.fromkeys(names, _Failure(verdict, users_hooks_in(model))))


def given_up_for(model: nn.Module) -> dict[str, Verdict]:
    if not (failures := state_of(model).failures):
        return {}
    hooks = users_hooks_in(model)
    return {name: failure.verdict for name, failure in failures.items() if failure.hooks <= hooks}
