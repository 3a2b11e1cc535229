"""What an audit has seen go wrong on a user's rows. It holds under all conditions, and overrules the trials."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn

from hf_padkit.models.fingerprint import users_hooks_in
from hf_padkit.models.introspection import core_of, token_embedding_of
from hf_padkit.models.model_rules import Verdict


@dataclass(frozen=True)
class _Failure:
    verdict: Verdict
    hooks: frozenset[int]
    """The model had these hooks of the user's. Once one is removed, the cause may have gone with it."""


_failures: WeakKeyDictionary[nn.Module, dict[str, _Failure]] = WeakKeyDictionary()


def identity_of(model: nn.Module) -> nn.Module:
    """Gives the part that a model, its backbone and any wrapper around it have in common."""
    embedding = token_embedding_of(model)
    return embedding if isinstance(embedding, nn.Module) else core_of(model)  # Perceiver names a bare weight


def give_up(model: nn.Module, names: Iterable[str], verdict: Verdict) -> None:
    failure = _Failure(verdict, users_hooks_in(model))
    _failures.setdefault(identity_of(model), {}).update(dict.fromkeys(names, failure))


def given_up_for(model: nn.Module) -> dict[str, Verdict]:
    if not _failures or not (failures := _failures.get(identity_of(model))):
        return {}
    hooks = users_hooks_in(model)
    return {name: failure.verdict for name, failure in failures.items() if failure.hooks <= hooks}
