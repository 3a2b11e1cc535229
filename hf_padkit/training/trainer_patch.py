"""The one patch of Transformers' Trainer, which offers no hook. The first collator or `unpad` installs it.

Each wrapper calls the stock method, and does nothing else unless the Trainer has padkit's collator or a model under
`unpad`. The work is done in `stock_loading.py`, `stock_weighting.py` and `held_models.py`. They are imported on first
use, since Trainer's module may be loading because one of padkit's imports it.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

from hf_padkit.compat.import_hook import when_imported

Method = Callable[..., Any]
LOADER_METHODS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")


@cache
def install() -> None:
    """Patch Trainer now, or as soon as someone imports it."""
    when_imported("transformers.trainer", _patch)


def _patch(module: ModuleType) -> None:
    wrappers: dict[str, Method] = {
        "train": _train,
        **dict.fromkeys(("evaluate", "predict"), _run),
        **dict.fromkeys(LOADER_METHODS, _make_loader),
        "get_batch_samples": _get_batch_samples,
        "training_step": _training_step,
        "evaluation_loop": _evaluation_loop,
        "log": _log,
    }
    for name, wrapper in wrappers.items():
        setattr(module.Trainer, name, _only_if_served(getattr(module.Trainer, name), wrapper))


def _only_if_served(stock: Method, wrapper: Method) -> Method:
    @wraps(stock)
    def method(self: Any, *arguments: object, **options: object) -> object:
        from hf_padkit.training.held_models import is_under_unpad
        from hf_padkit.training.stock_loading import collator_in

        if collator_in(getattr(self, "data_collator", None)) is None and not is_under_unpad(self):
            return stock(self, *arguments, **options)
        return wrapper(self, stock.__get__(self), *arguments, **options)

    return method


def _train(trainer: Any, stock: Method, *arguments: object, **options: object) -> object:
    from hf_padkit.training.engines import allow_wrapping

    allow_wrapping(trainer)
    return _run(trainer, stock, *arguments, **options)


def _run(trainer: Any, stock: Method, *arguments: object, **options: object) -> object:
    from hf_padkit.training.held_models import is_under_unpad, refuse_data_parallel
    from hf_padkit.training.stock_loading import binding_every_loader

    if is_under_unpad(trainer):
        refuse_data_parallel(trainer)
    with binding_every_loader(trainer, LOADER_METHODS):
        return stock(*arguments, **options)


def _make_loader(trainer: Any, stock: Method, *arguments: object, **options: object) -> object:
    from hf_padkit.training.stock_loading import with_bound_collator

    return with_bound_collator(trainer, stock, *arguments, **options)


def _get_batch_samples(trainer: Any, stock: Method, epoch_iterator: Any, *arguments: Any, **options: Any) -> object:
    from hf_padkit.training.stock_weighting import count_step, with_labels_of_rows_alone

    loaded = (with_labels_of_rows_alone(trainer, batch, training=True) for batch in epoch_iterator)
    batches, item_count = stock(loaded, *arguments, **options)
    count_step(trainer, batches)
    return batches, item_count


def _training_step(trainer: Any, stock: Method, model: Any, inputs: Any, *arguments: object, **options: object) -> Any:
    from hf_padkit.training.stock_weighting import weighted_step

    return weighted_step(trainer, model, inputs, lambda: stock(model, inputs, *arguments, **options))


def _log(trainer: Any, stock: Method, logs: dict[str, float], *arguments: object, **options: object) -> object:
    from hf_padkit.training.stock_weighting import record_of

    record_of(trainer).saved_positions.add_to(logs)
    return stock(logs, *arguments, **options)


def _evaluation_loop(trainer: Any, stock: Method, dataloader: Any, *arguments: Any, **options: Any) -> object:
    from hf_padkit.training.stock_weighting import weighted_evaluation

    return weighted_evaluation(trainer, stock, dataloader, *arguments, **options)
