"""The one record that says what this thread is running."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from hf_padkit.layout.record import Layout

if TYPE_CHECKING:
    from hf_padkit.engine.prefix_store import PrefixStore
    from hf_padkit.models.attention.own_caches import DecodingStep
    from hf_padkit.models.batch_invariance import BatchInvariantKernels
    from hf_padkit.models.conditions import Placement
    from hf_padkit.models.isolation import Draws
    from hf_padkit.models.token_wise import TokenMap
    from hf_padkit.unpadding.calls import HeadCall

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class RunningPass:
    bypasses_unpad: bool = False
    """Whether the batch is laid out as it must be, so that `unpad` lets the call through."""
    is_a_check: bool = False
    """Whether the probe or an audit runs the pass, whose results then go to no user."""
    quiet: bool = False
    """Whether log records and progress bars are dropped."""
    warnings: list[str] | None = None
    """The list that takes the messages of warnings, which are then not shown."""
    draws: "Draws | None" = None
    """The generators that stand in for torch's own."""
    tree: Layout | None = None
    """The prefix tree that the pass is."""
    prefixes: "PrefixStore | None" = None
    """The store from which the pass's examples may go on."""
    step: "DecodingStep | None" = None
    """The step of decoding that the pass is, in one flat row."""
    bitwise: "BatchInvariantKernels | None" = None
    """The kernels that keep each example's bits independent of the others."""
    token_maps: "Mapping[nn.Module, tuple[TokenMap, bool]]" = field(default_factory=dict)
    """The modules that compute only the distinct tokens of a map, and whether they take their rows end to end."""
    attention_routes: set[str] | None = None
    """A trial's collection of how each layer computed its attention."""
    attention_needs: set[str] | None = None
    """A trial's collection of what any layer's attention needed beyond the boundaries of the examples."""
    in_compiled_code: bool = False
    """Whether the model was called from code that `torch.compile` is compiling, which no module may show."""
    placement: "Placement | None" = None
    """Where a Trainer will run the model, which it has not prepared yet."""
    head_call: "HeadCall | None" = None
    """The call of a model under `unpad` whose head is running."""
    in_stock_generate: bool = False
    """Whether Transformers' own `generate` makes the calls, so that `unpad` does not warn of each one's cache."""
    handlers: Mapping[object, tuple[Callable[..., Any], ...]] = field(default_factory=dict)
    """The handlers of each patched method, innermost first."""
    readings: dict[Hashable, Any] | None = None
    """What has been read off the model during a call in which it cannot change."""


_current = ContextVar("running_pass", default=RunningPass())  # noqa: B039  (it is frozen)
running_pass = _current.get


@contextmanager
def running_with(**changes: Any) -> Iterator[None]:
    """Change some fields of this thread's record for a while."""
    token = _current.set(replace(running_pass(), **changes))
    try:
        yield
    finally:
        _current.reset(token)


def reading_the_model_once() -> AbstractContextManager[object]:
    """Promise that the user cannot change the model meanwhile, so that its modules are walked only once."""
    return running_with(readings={}) if running_pass().readings is None else nullcontext()


def read_once(read: Callable[[nn.Module], _Value]) -> Callable[[nn.Module], _Value]:
    """Decorate a function of a model, so that `reading_the_model_once` keeps its result."""

    @wraps(read)
    def remembered(model: nn.Module) -> _Value:
        if (readings := running_pass().readings) is None:
            return read(model)
        if (key := (read, model)) not in readings:
            readings[key] = read(model)
        value: _Value = readings[key]
        return value

    return remembered
