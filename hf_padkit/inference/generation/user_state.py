"""Lets prompts take turns on a user's processor or criterion that keeps a state, such as the prompt's length."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from hf_padkit.inference.generation.requests import Request

_ABSENT = object()


class UserState:
    """Each prompt finds the attributes as its own calls left them.

    The objects are not copied, since their owners may read them afterwards.
    """

    def __init__(self, steps: Iterable[Any]) -> None:
        own = (step for step in steps if not type(step).__module__.startswith("transformers."))
        self._steps = {id(step): _SharedStep(step) for step in own}

    def starting(self, request: Request) -> Request:
        """The request with processors and criteria that have not been called yet."""
        return replace(request, processors=self._anew(request.processors), criteria=self._anew(request.criteria))

    @contextmanager
    def one_prompt(self) -> Iterator[None]:
        with ExitStack() as stack:
            for step in self._steps.values():
                stack.enter_context(step.turn({}))
            yield

    def _anew(self, steps: Any) -> Any:
        return type(steps)(self._steps[id(step)].anew() if id(step) in self._steps else step for step in steps)


class _SharedStep:
    def __init__(self, step: Any) -> None:
        self._step = step
        self._attributes: dict[str, Any] = getattr(getattr(step, "__self__", step), "__dict__", {})
        # Only what some call has set. A flag that another thread sets must reach every prompt.
        self._at_first: dict[str, Any] = {}

    def anew(self) -> Callable[[Any, Any], Any]:
        own: dict[str, Any] = {}

        def call(input_ids: Any, scores: Any) -> Any:
            with self.turn(own):
                return self._step(input_ids, scores)

        return call

    @contextmanager
    def turn(self, own: dict[str, Any]) -> Iterator[None]:
        for name, value in (self._at_first | own).items():
            if value is _ABSENT:
                self._attributes.pop(name, None)
            else:
                self._attributes[name] = value
        before = dict(self._attributes)
        try:
            yield
        finally:
            for name, value in list(self._attributes.items()):
                if value is not before.get(name, _ABSENT):
                    self._at_first.setdefault(name, before.get(name, _ABSENT))
                    own[name] = value
