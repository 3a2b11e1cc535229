"""What accelerate and DeepSpeed do not tell through a public name. Neither is imported here."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from hf_padkit.compat.import_hook import when_imported

DISPATCHED_FORWARD = "_old_forward"
"""Where `dispatch_model` keeps the `forward` that it wraps, and from where it later puts it back."""
FORWARD_WITHOUT_AUTOCAST = "_original_forward"
"""The same for `accelerator.prepare`."""


def shared_states() -> list[dict[str, object]]:
    """Where the process keeps `AcceleratorState`, `GradientState` and `PartialState`. Empty before their import."""
    module = sys.modules.get("accelerate.state")
    names = ("AcceleratorState", "GradientState", "PartialState") if module else ()
    return [getattr(module, name)._shared_state for name in names]


@cache
def teach_accelerate(
    kind: type, on_sharding: Callable[[Any, int], None], most_rows: Callable[[Any], int | None]
) -> None:
    """Have accelerate's loaders serve a kind of batch sampler whose batches vary in size. Others stay as they are.

    accelerate has no hook that says it is about to shard a sampler. `on_sharding` is told of that, with the number of
    processes. `most_rows` gives a loader's `total_batch_size`, although the sampler's `batch_size` is None.
    """
    when_imported("accelerate.data_loader", partial(_patch_loaders, kind, on_sharding, most_rows))


def _patch_loaders(
    kind: type, on_sharding: Callable[[Any, int], None], most_rows: Callable[[Any], int | None], loaders: Any
) -> None:
    shard, loader = loaders.BatchSamplerShard, loaders.DataLoaderShard
    stock_init, stock_begin, stock_total = shard.__init__, loader.begin, loader.total_batch_size.fget

    def sampler_in(wrapper: Any) -> tuple[Any, int]:
        """Return the sampler of this kind inside a loader, or None, and the number of processes that share it."""
        processes = 1
        while wrapper is not None and not isinstance(wrapper, kind):
            processes *= wrapper.num_processes if isinstance(wrapper, shard) else 1
            wrapper = getattr(wrapper, "batch_sampler", None)
        return wrapper, processes

    @wraps(stock_init)
    def init(*arguments: object, **options: object) -> None:
        call = inspect.signature(stock_init).bind(*arguments, **options)
        call.apply_defaults()
        if isinstance(sampler := call.arguments["batch_sampler"], kind):
            on_sharding(sampler, call.arguments["num_processes"])
            call.arguments["even_batches"] = False  # the sampler evens out the ranks itself
        stock_init(*call.args, **call.kwargs)

    @wraps(stock_begin)
    def begin(self: Any) -> None:
        stock_begin(self)
        if sampler_in(self)[0] is not None:
            self.remainder = -1  # or `gather_for_metrics` would cut the last batch as if all had one size

    def total_batch_size(self: Any) -> Any:
        sampler, processes = sampler_in(self)
        rows = None if sampler is None else most_rows(sampler)
        return rows * processes if rows else stock_total(self)

    shard.__init__, loader.begin, loader.total_batch_size = init, begin, property(total_batch_size)


def forward_without_autocast(module: object) -> Callable[..., object] | None:
    """The `forward` that `accelerator.prepare` has wrapped for mixed precision."""
    return vars(module).get(FORWARD_WITHOUT_AUTOCAST)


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
    if FORWARD_WITHOUT_AUTOCAST in own:
        own["forward"] = own.pop(FORWARD_WITHOUT_AUTOCAST)


def is_partitioned(weight: object) -> bool:
    """Whether ZeRO-3 has spread this weight over the processes."""
    return hasattr(weight, "ds_id")
