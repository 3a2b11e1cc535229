"""One thread at a time on a model, since padkit's passes change its mode and attention for a while."""

from contextlib import AbstractContextManager
from threading import RLock
from weakref import WeakKeyDictionary

from torch import nn

from hf_padkit.models.anatomy import core_of

_locks: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()


def lock_of(model: nn.Module) -> AbstractContextManager[bool]:
    return _locks.setdefault(core_of(model), RLock())
