"""What accelerate and DeepSpeed do not tell through a public name. Neither is imported here."""

import sys
from collections.abc import Callable
from typing import Any


def shared_states() -> list[dict[str, object]]:
    """Where the process keeps `AcceleratorState`, `GradientState` and `PartialState`. Empty before their import."""
    module = sys.modules.get("accelerate.state")
    names = ("AcceleratorState", "GradientState", "PartialState") if module else ()
    return [getattr(module, name)._shared_state for name in names]


def processes_of_the_calling_shard(batch_size: int | None = None) -> int | None:
    """For a batch sampler's `batch_size`: the process count of the sharding wrapper that is reading it, if one is.

    accelerate has no hook that says it is about to shard a sampler, but its wrapper reads that attribute first.
    Given `batch_size`, the wrapper's loader will know its `total_batch_size` although the attribute is None.
    """
    reader, loaders = sys._getframe(2).f_locals.get("self"), sys.modules.get("accelerate.data_loader")
    if not (loaders and isinstance(reader, loaders.BatchSamplerShard)):
        return None
    # The sampler evens out the ranks itself. Older versions refuse to try for batches of varying size.
    processes, reader.even_batches = int(reader.num_processes), False
    if batch_size:
        reader.num_processes = _ProcessCount(processes)
        reader.num_processes.batch_size = batch_size
    return processes


class _ProcessCount(int):
    """`total_batch_size` is the wrapper's batch size, which must stay None, times this."""

    batch_size: int

    def __rmul__(self, other: int | None) -> int:
        size = self.batch_size if other is None and is_asked_for_the_total() else other
        return NotImplemented if size is None else size * int(self)


def is_asked_for_the_total() -> bool:
    """For a batch sampler's `batch_size`: whether a user is reading a prepared loader's `total_batch_size`.

    The loader reads that too, to have `gather_for_metrics` cut the last batch, which is wrong where sizes vary.
    """
    reader = sys._getframe(2)
    askers = (reader, reader.f_back or reader)
    inside = [frame.f_globals.get("__name__") == "accelerate.data_loader" for frame in askers]
    return reader.f_code.co_name == "total_batch_size" and inside == [True, False]


def forward_without_autocast(module: object) -> Callable[..., object] | None:
    """The `forward` that `accelerator.prepare` has wrapped for mixed precision."""
    return vars(module).get("_original_forward")


def autocast_inside(module: object) -> Any:
    """Return the dtype of the autocast that `accelerator.prepare` has put into the module's `forward`, or None."""
    if forward_without_autocast(module) is None:
        return None
    torch, precision = sys.modules["torch"], shared_states()[0].get("_mixed_precision")
    return torch.float16 if precision == "fp16" else torch.bfloat16


def forget_preparation(module: object) -> None:
    """Lets `accelerator.prepare` wrap a model that it has readied for evaluation alone."""
    own = vars(module)
    own.pop("_is_accelerate_prepared", None)
    if "_original_forward" in own:
        own["forward"] = own.pop("_original_forward")


def is_partitioned(weight: object) -> bool:
    """Whether ZeRO-3 has spread this weight over the processes."""
    return hasattr(weight, "ds_id")
