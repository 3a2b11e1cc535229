"""What accelerate and DeepSpeed do not tell through a public name. Neither is imported here."""

import sys
from collections.abc import Callable


def shared_states() -> list[dict[str, object]]:
    """Where the process keeps `AcceleratorState`, `GradientState` and `PartialState`. Empty before their import."""
    module = sys.modules.get("accelerate.state")
    names = ("AcceleratorState", "GradientState", "PartialState") if module else ()
    return [getattr(module, name)._shared_state for name in names]


def processes_of_the_calling_shard() -> int | None:
    """For a batch sampler's `batch_size`: the process count of the sharding wrapper that is reading it, if one is.

    accelerate has no hook that says it is about to shard a sampler, but its wrapper reads that attribute first.
    """
    reader, loaders = sys._getframe(2).f_locals.get("self"), sys.modules.get("accelerate.data_loader")
    return getattr(reader, "num_processes", None) if loaders and isinstance(reader, loaders.BatchSamplerShard) else None


def forward_without_autocast(module: object) -> Callable[..., object] | None:
    """The `forward` that `accelerator.prepare` has wrapped for mixed precision."""
    return vars(module).get("_original_forward")


def is_partitioned(weight: object) -> bool:
    """Whether ZeRO-3 has spread this weight over the processes."""
    return hasattr(weight, "ds_id")
