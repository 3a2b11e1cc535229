"""Prompts take turns on a user's processors and criteria, and each finds the state that its own calls have left."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any

from hf_padkit.models.state_holders import ABSENT, Holder, holders_within

Changes = dict[tuple[Holder, Hashable], object]
"""The value under each holder and key."""


class UserState:
    """The state of one call's processors. The objects are not copied, since their owners may read them afterwards.

    Between turns they are as the call found them, until `show` writes into them what all prompts have done.
    Only what some turn has changed is ever written, so a flag that another thread sets reaches every prompt.
    """

    def __init__(self) -> None:
        self._holders: dict[int, Holder] = {}
        self._at_first: Changes = {}
        self._for_the_owner: Changes = {}
        self._begun: dict[tuple[Holder, Hashable], list[Any]] = {}
        """Prompts have each begun a container of their own in these empty places, as under a key of a defaultdict."""
        self._is_shown = False

    def holders_within(self, steps: Iterable[object]) -> list[Holder]:
        return [self._holders.setdefault(id(holder.target), holder) for holder in holders_within(steps)]

    @contextmanager
    def turn(self, holders: list[Holder], own: Changes) -> Iterator[None]:
        """The prompt whose changes are `own` has the objects to itself meanwhile."""
        self._hide()
        _write(own)
        states = [holder.read() for holder in holders]
        try:
            yield
        finally:
            for holder, before in zip(holders, states, strict=True):
                self._note_changes(holder, before, own)
            _write({place: self._at_first[place] for place in own})

    def show(self) -> None:
        """Containers get every prompt's additions, and anything else the value that was set last."""
        if not self._is_shown:
            self._for_the_owner |= {place: _joined(parts) for place, parts in self._begun.items() if len(parts) > 1}
            _write(self._for_the_owner)
            self._is_shown = True

    def _hide(self) -> None:
        """The owner may have changed what was shown, say by emptying a log, so that is read again."""
        if self._is_shown:
            shown = {holder: holder.read() for holder in {holder for holder, _ in self._at_first}}
            self._for_the_owner = {(holder, key): shown[holder].get(key, ABSENT) for holder, key in self._at_first}
            self._begun = {place: parts for place, parts in self._begun.items() if _is_kept(self._for_the_owner[place])}
            _write(self._at_first)
            self._is_shown = False

    def _note_changes(self, holder: Holder, before: dict[Hashable, object], own: Changes) -> None:
        if (after := holder.read()) is before:
            return
        for key in [*after, *before.keys() - after.keys()]:
            old, new, place = before.get(key, ABSENT), after.get(key, ABSENT), (holder, key)
            if new is not old:
                self._at_first.setdefault(place, old)
                self._for_the_owner[place] = holder.merged(self._for_the_owner.get(place, old), old, new)
                own[place] = new
                if (old is ABSENT or old is None) and isinstance(new, list | set | dict):
                    self._begun.setdefault(place, []).append(new)
                elif old is not ABSENT:
                    self._begun.pop(place, None)


def _is_kept(shown: object) -> bool:
    return isinstance(shown, list | set | dict) and len(shown) > 0


def _joined(parts: list[Any]) -> object:
    if not isinstance(last := parts[-1], list | set | dict) or any(type(part) is not type(last) for part in parts):
        return last
    joined = copy(last)
    joined.clear()
    if isinstance(joined, dict):
        for key in dict.fromkeys(chain.from_iterable(parts)):
            joined[key] = _joined([part[key] for part in parts if key in part])
    else:
        (joined.extend if isinstance(joined, list) else joined.update)(chain.from_iterable(parts))
    return joined


def _write(changes: Changes) -> None:
    for (holder, key), value in changes.items():
        holder.write(key, value)
