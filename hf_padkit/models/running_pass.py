"""The one record through which a running pass tells padkit's attention, and `unpad`, what it is."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import nn

from hf_padkit.layout.record import Layout
from hf_padkit.models.restoring import setting

if TYPE_CHECKING:
    from hf_padkit.models.attention.own_caches import DecodingStep
    from hf_padkit.models.batch_invariance import BatchInvariantKernels
    from hf_padkit.models.token_wise import TokenMap


@dataclass(frozen=True)
class RunningPass:
    bypasses_unpad: bool = False
    """The batch is laid out as it must be, so `unpad` lets the call through."""
    is_a_check: bool = False
    """The probe or an audit runs the pass, and its results go to no user."""
    tree: Layout | None = None
    """The pass is this prefix tree."""
    step: "DecodingStep | None" = None
    """The pass is this step of decoding, in one flat row."""
    bitwise: "BatchInvariantKernels | None" = None
    """These kernels keep each example's bits independent of the others."""
    token_maps: "Mapping[nn.Module, tuple[TokenMap, bool]]" = field(default_factory=dict)
    """These modules compute only the distinct tokens of a map. The flag says that they take their rows end to end."""
    attention_routes: set[str] | None = None
    """A trial collects here how each layer computed its attention."""
    attention_needs: set[str] | None = None
    """A trial collects here what any layer's attention needed beyond the boundaries of the examples."""
    in_compiled_code: bool = False
    """The model was called from code that `torch.compile` is compiling, which no module may show."""


_current = ContextVar("running_pass", default=RunningPass())  # noqa: B039  (it is frozen)
running_pass = _current.get


def running_with(**changes: Any) -> AbstractContextManager[RunningPass]:
    """Changes some fields of this thread's record for a while."""
    return setting(_current, replace(running_pass(), **changes))
