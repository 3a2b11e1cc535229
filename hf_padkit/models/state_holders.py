"""The one walk over a user's objects: finds the places that can keep a state, and reads and writes each kind."""

import pickle
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import LogitsProcessor, PreTrainedModel, StoppingCriteria, StopStringCriteria

from hf_padkit.compat.torch_internals import writes_so_far

ABSENT: Any = object()

# Their objects hold no state of the user's, or are how the user's code talks to other threads.
_LIBRARIES = {"hf_padkit", "transformers", "torch", "tokenizers", "peft", "accelerate", "datasets"}
_LIBRARIES |= {"tqdm", "rich", "logging", "_pytest", "threading", "queue", "asyncio", "concurrent", "multiprocessing"}
# A grammar or a vocabulary has more, and looking through it at every step would be slow.
_MOST_HOLDERS = 256
_MOST_UNDONE = 10_000
# Above these sizes, a cheaper test for changes is used.
_MANY_ITEMS, _MANY_VALUES = 4096, 1 << 20

Values = dict[Hashable, Any]


class Holder(ABC):
    """The state of one object, by keys. What has not changed is read as the very same value."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @abstractmethod
    def read(self) -> Values: ...

    @abstractmethod
    def write(self, key: Any, value: Any) -> None: ...

    def merged(self, shown: Any, before: Any, after: Any) -> object:
        """Return what the owner sees instead of `shown`, once a prompt has turned `before` into `after`."""
        return after


class _Table(Holder):
    """A dict, which may be that of an object's attributes."""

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
    """A closure's cell, or an object with `__slots__`."""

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
    """An object that is changed in place, whose one value is a copy of all that it holds."""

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
    """No prompt's own copy, so additions can go into it in place."""


class _MergedSet(set[object]):
    """No prompt's own copy, so additions can go into it in place."""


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


class _Generator(_Contents):
    """A random generator of Python, NumPy or torch."""

    def _copy(self) -> object:
        if isinstance(self.target, np.random.Generator):
            return self.target.bit_generator.state
        return self.target.getstate() if isinstance(self.target, random.Random) else self.target.get_state()

    def _is_unchanged(self) -> bool:
        state = self._copy()
        if isinstance(state, torch.Tensor):
            return torch.equal(state, self._last)
        return pickle.dumps(state) == pickle.dumps(self._last)  # NumPy's states hold arrays

    def _fill(self, value: Any) -> None:
        if isinstance(self.target, np.random.Generator):
            self.target.bit_generator.state = value
        else:
            (self.target.setstate if isinstance(self.target, random.Random) else self.target.set_state)(value)


def holders_within(
    objects: Iterable[object], *, apart_from: Iterable[object] = (), most: int = _MOST_HOLDERS
) -> list[Holder]:
    """Return the holders that can be reached from `objects`, nearest first. Pass `vars(x)` for a library's object."""
    queue, seen, holders = list(objects), set(map(id, apart_from)), list[Holder]()
    for value in queue:
        if len(holders) >= most:
            break
        if id(value) not in seen:
            seen.add(id(value))
            found = list(_holders_of(value))
            holders += found
            queue += _parts_of(value, found)
    return holders


@contextmanager
def undoing_changes(objects: Iterable[object], *, apart_from: Iterable[object] = ()) -> Iterator[None]:
    """Undo what the block writes into `objects` and into what they hold. Large arrays count as data, and are left."""
    holders = holders_within(objects, apart_from=apart_from, most=_MOST_UNDONE)
    states = {holder: holder.read() for holder in holders if not _is_data(holder)}
    try:
        yield
    finally:
        for holder, before in states.items():
            after = holder.read()
            for key in [*before, *after.keys() - before.keys()]:
                if after.get(key, ABSENT) is not before.get(key, ABSENT):
                    holder.write(key, before.get(key, ABSENT))


def _is_data(holder: Holder) -> bool:
    """Whether the holder's array is large, or of a subclass such as a mapped file or a sharded tensor."""
    if not isinstance(holder, _Array | _Tensor):
        return False
    return type(holder.target) not in (np.ndarray, torch.Tensor) or prod(holder.target.shape) > _MANY_VALUES


def _holders_of(value: object) -> Iterator[Holder]:
    if isinstance(value, dict):
        yield _Table(value)
    elif isinstance(value, list | deque | bytearray):
        yield _Sequence(value)
    elif isinstance(value, set):
        yield _Set(value)
    elif isinstance(value, np.ndarray):
        yield from [_Array(value)] * value.flags.writeable
    elif isinstance(value, torch.Tensor):
        is_a_state = not isinstance(value, nn.Parameter) and value.layout == torch.strided and not value.is_meta
        yield from [_Tensor(value)] * is_a_state
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        yield from [] if isinstance(value, random.SystemRandom) else [_Generator(value)]
    elif isinstance(value, CellType):
        yield _Slots(value, ["cell_contents"])
    elif _is_the_users(value):
        if hasattr(value, "__dict__"):
            yield _Table(vars(value))
        kinds = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
        if names := [name for kind in kinds for name, it in vars(kind).items() if isinstance(it, MemberDescriptorType)]:
            yield _Slots(value, names)


def _is_the_users(value: object) -> bool:
    if isinstance(value, type | ModuleType | MethodType | PreTrainedModel | StopStringCriteria):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, LogitsProcessor | StoppingCriteria) or package not in _LIBRARIES


def _parts_of(value: object, holders: list[Holder]) -> list[object]:
    if isinstance(value, list | tuple | deque | dict):
        return [*(value.values() if isinstance(value, dict) else value)] if len(value) <= _MOST_HOLDERS else []
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    parts = [part for holder in holders if isinstance(holder, _Table | _Slots) for part in holder.read().values()]
    if isinstance(value, partial):
        parts += [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        parts += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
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
