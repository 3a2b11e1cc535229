"""Lets prompts take turns on a user's processor or criterion that keeps a state, such as the prompt's length."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

Step = Callable[[Tensor, Tensor], object]
_ABSENT = object()


class UserState:
    """Each prompt finds the attributes as its own calls left them.

    The objects are not copied, since their owners may read them afterwards.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        own = (step for step in steps if not type(step).__module__.startswith("transformers."))
        self._steps = {id(step): _SharedStep(step) for step in own}

    @contextmanager
    def one_prompt(self) -> Iterator[None]:
        with ExitStack() as stack:
            for step in self._steps.values():
                stack.enter_context(step.turn({}))
            yield

    def anew(self, steps: list[Step]) -> list[Step]:
        """These processors or criteria, as if they had not been called yet."""
        return type(steps)(self._steps[id(step)].anew() if id(step) in self._steps else step for step in steps)


class _SharedStep:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._attributes: dict[str, object] = getattr(getattr(step, "__self__", step), "__dict__", {})
        # Only what some call has set. A flag that another thread sets must reach every prompt.
        self._at_first: dict[str, object] = {}

    def anew(self) -> Step:
        own: dict[str, object] = {}

        def call(input_ids: Tensor, scores: Tensor) -> object:
            with self.turn(own):
                return self._step(input_ids, scores)

        return call

    @contextmanager
    def turn(self, own: dict[str, object]) -> Iterator[None]:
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
