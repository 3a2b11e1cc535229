"""Lets prompts take turns on a user's processor or criterion that keeps a state, such as the prompt's length."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType

from hf_padkit.rows.fields import Row

Changes = dict[tuple[int, str], tuple[object, object]]
"""By the id of an object and the name of an attribute: that object, and the value."""

_ABSENT = object()
_LIBRARIES = ("transformers.", "torch", "tokenizers", "threading", "logging", "_pytest")
# More than this is data, such as a grammar or a vocabulary, and looking through it at every step would be slow.
_MOST_HOLDERS = 64


class UserState:
    """Each prompt finds the attributes as its own calls left them, also in the objects that a processor refers to.

    The objects are not copied, since their owners may read them afterwards.
    """

    def __init__(self, steps: Iterable[object], shared_with: "UserState | None" = None) -> None:
        self._holders = _holders_within(steps)
        # Only what some call has set. A flag that another thread sets must reach every prompt.
        self._at_first: Changes = shared_with._at_first if shared_with else {}

    @contextmanager
    def turn(self, own: Changes) -> Iterator[None]:
        for (_, name), (holder, value) in (self._at_first | own).items():
            _write(holder, name, value)
        states = [(holder, _read(holder)) for holder in self._holders]
        try:
            yield
        finally:
            for holder, before in states:
                for name, value in _read(holder).items():
                    if value is not before.get(name, _ABSENT):
                        self._at_first.setdefault((id(holder), name), (holder, before.get(name, _ABSENT)))
                        own[id(holder), name] = holder, value


def _holders_within(steps: Iterable[object]) -> list[object]:
    """The user's objects and closure variables that can be reached from these, nearest first."""
    queue, seen, holders = list(steps), set(), list[object]()
    for one in queue:
        if id(one) in seen or len(holders) >= _MOST_HOLDERS or isinstance(one, type | ModuleType):
            continue
        seen.add(id(one))
        if isinstance(one, list | tuple | dict) and len(one) <= _MOST_HOLDERS:
            queue += one.values() if isinstance(one, dict) else one
        elif isinstance(one, MethodType):
            queue.append(one.__self__)
        elif isinstance(one, partial):
            queue += [one.func, one.args, one.keywords]
        elif isinstance(one, CellType) or (
            hasattr(one, "__dict__") and not type(one).__module__.startswith(_LIBRARIES)
        ):
            holders.append(one)
            queue += [*_read(one).values(), *((one.__closure__ or ()) if isinstance(one, FunctionType) else ())]
    return holders


def _read(holder: object) -> Row:
    if not isinstance(holder, CellType):
        return dict(vars(holder))
    with suppress(ValueError):  # the variable has no value yet
        return {"cell_contents": holder.cell_contents}
    return {}


def _write(holder: object, name: str, value: object) -> None:
    if isinstance(holder, CellType):
        delattr(holder, name) if value is _ABSENT else setattr(holder, name, value)
    elif value is _ABSENT:
        vars(holder).pop(name, None)
    else:
        vars(holder)[name] = value
