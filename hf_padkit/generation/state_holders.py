"""Finds the places in which a user's processor or criterion can keep a state, and reads and writes each kind."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import LogitsProcessor, PreTrainedModel, StoppingCriteria, StopStringCriteria

from hf_padkit.compat.torch_internals import writes_so_far

ABSENT: Any = object()

# Their objects hold no state of a prompt, or are how a processor talks to other threads.
_LIBRARIES = {"transformers", "torch", "tokenizers", "peft", "tqdm", "rich", "logging", "_pytest"}
_LIBRARIES |= {"threading", "queue", "asyncio", "concurrent", "multiprocessing"}
# A grammar or a vocabulary has more, and looking through it at every step would be slow.
_MOST_HOLDERS = 256
# Above these sizes, a cheaper test for changes is used.
_MANY_ITEMS, _MANY_VALUES = 4096, 1 << 20

Values = dict[Hashable, Any]


class Holder(ABC):
    """It gives the state of one object by keys. What has not changed is read as the very same value."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @abstractmethod
    def read(self) -> Values: ...

    @abstractmethod
    def write(self, key: Any, value: Any) -> None: ...

    def merged(self, shown: Any, before: Any, after: Any) -> object:
        """Gives what the owner sees instead of `shown`, once a prompt has turned `before` into `after`."""
        return after


class _Table(Holder):
    """The target is a dict, which may be that of an object's attributes."""

    _last: Values | None = None

    def read(self) -> Values:
        if self._last is None or len(self.target) <= _MANY_ITEMS or not _equal(self.target, self._last):
            self._last = dict(self.target)
        return self._last

    def write(self, key: Hashable, value: object) -> None:
        if value is ABSENT:
            self.target.pop(key, None)
        else:
            self.target[key] = value


class _Slots(Holder):
    """The target is a closure's cell, or an object with `__slots__`."""

    def __init__(self, target: object, names: list[str]) -> None:
        super().__init__(target)
        self._names = names

    def read(self) -> Values:
        values: Values = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # it has no value yet
                values[name] = getattr(self.target, name)
        return values

    def write(self, key: str, value: object) -> None:
        if value is not ABSENT:
            setattr(self.target, key, value)
        elif key in self.read():
            delattr(self.target, key)


class _Contents(Holder):
    """The target is changed in place, so its one value is a copy of all that it holds."""

    _last: Any = ABSENT

    def read(self) -> Values:
        if self._last is ABSENT or not self._is_unchanged():
            self._last = self._copy()
        return {None: self._last}

    def write(self, key: None, value: Any) -> None:
        self._fill(value)
        self._last = value

    @abstractmethod
    def _copy(self) -> object: ...

    @abstractmethod
    def _is_unchanged(self) -> bool: ...

    @abstractmethod
    def _fill(self, value: Any) -> None: ...


class _MergedList(list[object]):
    """It is no prompt's own copy, so additions can go into it in place."""


class _MergedSet(set[object]):
    """It is no prompt's own copy, so additions can go into it in place."""


class _Sequence(_Contents):
    def _copy(self) -> object:
        return list(self.target)

    def _is_unchanged(self) -> bool:
        return _same_items(self.target, self._last)

    def _fill(self, value: list[object]) -> None:
        self.target.clear()
        self.target.extend(value)

    def merged(self, shown: list[object], before: list[object], after: list[object]) -> object:
        if not _same_items(after[: len(before)], before):
            return after
        log = shown if isinstance(shown, _MergedList) else _MergedList(shown)
        log += after[len(before) :]
        return log


class _Set(_Contents):
    def _copy(self) -> object:
        return set(self.target)

    def _is_unchanged(self) -> bool:
        return _equal(self.target, self._last)

    def _fill(self, value: set[object]) -> None:
        self.target.clear()
        self.target.update(value)

    def merged(self, shown: set[object], before: set[object], after: set[object]) -> object:
        merged = shown if isinstance(shown, _MergedSet) else _MergedSet(shown)
        merged -= before - after
        merged |= after - before
        return merged


class _Array(_Contents):
    def _copy(self) -> object:
        return self.target.copy()

    def _is_unchanged(self) -> bool:
        return bool(np.array_equal(self.target, self._last)) or self.target.tobytes() == self._last.tobytes()

    def _fill(self, value: Any) -> None:
        self.target[...] = value


class _Tensor(_Contents):
    _writes: int | None = None

    def _copy(self) -> object:
        self._writes = writes_so_far(self.target)
        return self.target.detach().clone()

    def _is_unchanged(self) -> bool:
        """The count of writes misses those through `data` or NumPy, but comparing values waits for a GPU."""
        writes = writes_so_far(self.target)
        if writes is None or (writes == self._writes and self.target.is_cpu and self.target.numel() <= _MANY_VALUES):
            return torch.equal(self.target, self._last) or _same_but_for_nan(self.target, self._last)
        return writes == self._writes

    def _fill(self, value: torch.Tensor) -> None:
        with torch.inference_mode(self.target.is_inference()), torch.no_grad():
            if self.target.shape != value.shape:
                self.target.resize_(value.shape)
            self.target.copy_(value)
        self._writes = writes_so_far(self.target)


def holders_within(steps: Iterable[object]) -> list[Holder]:
    """Gives the holders that can be reached from these, nearest first."""
    queue, seen, holders = list(steps), set[int](), list[Holder]()
    for one in queue:
        if len(holders) >= _MOST_HOLDERS:
            break
        if id(one) not in seen:
            seen.add(id(one))
            own = list(_holders_of(one))
            holders += own
            queue += _parts_of(one, own)
    return holders


def _holders_of(one: object) -> Iterator[Holder]:
    if isinstance(one, dict):
        yield _Table(one)
    elif isinstance(one, list | deque | bytearray):
        yield _Sequence(one)
    elif isinstance(one, set):
        yield _Set(one)
    elif isinstance(one, np.ndarray):
        yield from [_Array(one)] * one.flags.writeable
    elif isinstance(one, torch.Tensor):
        is_a_state = not isinstance(one, nn.Parameter) and one.layout == torch.strided and not one.is_meta
        yield from [_Tensor(one)] * is_a_state
    elif isinstance(one, CellType):
        yield _Slots(one, ["cell_contents"])
    elif _is_the_users(one):
        if hasattr(one, "__dict__"):
            yield _Table(vars(one))
        kinds = (kind for kind in type(one).__mro__ if "__slots__" in vars(kind))
        if names := [name for kind in kinds for name, it in vars(kind).items() if isinstance(it, MemberDescriptorType)]:
            yield _Slots(one, names)


def _is_the_users(one: object) -> bool:
    if isinstance(one, type | ModuleType | MethodType | PreTrainedModel | StopStringCriteria):
        return False
    return isinstance(one, LogitsProcessor | StoppingCriteria) or type(one).__module__.split(".")[0] not in _LIBRARIES


def _parts_of(one: object, holders: list[Holder]) -> list[object]:
    if isinstance(one, list | tuple | deque | dict):
        return [*(one.values() if isinstance(one, dict) else one)] if len(one) <= _MOST_HOLDERS else []
    if isinstance(one, MethodType):
        return [one.__self__, one.__func__]
    parts = [value for holder in holders if isinstance(holder, _Table | _Slots) for value in holder.read().values()]
    if isinstance(one, partial):
        parts += [one.func, one.args, one.keywords]
    if isinstance(one, FunctionType):
        parts += [*(one.__closure__ or ()), one.__defaults__, one.__kwdefaults__]
    return parts


def _same_items(ours: Any, theirs: list[object]) -> bool:
    if len(ours) != len(theirs):
        return False
    return all(map(is_, ours, theirs)) if len(ours) <= _MANY_ITEMS else _equal(list(ours), theirs)


def _equal(ours: object, theirs: object) -> bool:
    """Containers compare their items by identity first, so only an array that was replaced can raise."""
    try:
        return ours == theirs
    except (RuntimeError, ValueError):
        return False


def _same_but_for_nan(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.shape == theirs.shape and bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())
