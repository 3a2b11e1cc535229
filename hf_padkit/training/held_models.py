"""Finds the Transformers models that a trainer holds, and counts what `unpad` saves them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel, Trainer

from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import core_of, text_models_in
from hf_padkit.models.state import unpadded_models

# A longer or deeper container holds data, and reading a dataset's rows may be costly.
_MOST_ITEMS, _MOST_DEPTH = 256, 3
_DATA = ("train_dataset", "eval_dataset")


def models_of(trainer: Trainer) -> dict[str, PreTrainedModel]:
    """Return each model that reads token ids under the first name that leads to it, as in `teacher_models['a']`."""
    names: dict[PreTrainedModel, str] = {}
    for name, module in modules_of_trainer(trainer):
        new = [model for model in text_models_in(module) if model not in names]
        paths = {part: path for path, part in module.named_modules()} if len(new) > 1 else {}
        names |= {model: f"{name}.{paths[model]}" if paths else name for model in new}
    return {name: model for model, name in names.items()}


def modules_of_trainer(trainer: Trainer) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules among the trainer's attributes and in their lists and dicts, its own model first."""
    for name, value in ({"model": trainer.model} | vars(trainer)).items():
        yield from () if name in _DATA else _modules_in(name, value, _MOST_DEPTH)


def _modules_in(name: str, value: object, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield name, value
    elif isinstance(value, dict | list | tuple) and depth and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _modules_in(f"{name}[{key!r}]", item, depth - 1)


def is_under_unpad(trainer: Trainer) -> bool:
    model = getattr(trainer, "model", None)
    return bool(unpadded_models) and isinstance(model, nn.Module) and core_of(model) in unpadded_models


def refuse_data_parallel(trainer: Trainer) -> None:
    is_quantised = any(getattr(trainer.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
    if trainer.args.n_gpu > 1 and not is_quantised:
        raise data_parallel_refusal(trainer.args.n_gpu)


def data_parallel_refusal(devices: int) -> PadkitError:
    return PadkitError(
        f"unpad cannot serve DataParallel over {devices} GPUs, whose replicas would all call the original model. Start "
        "one process for each GPU with `accelerate launch`, or leave one in CUDA_VISIBLE_DEVICES."
    )


@dataclass
class SavedPositions:
    """The positions that a run's training steps passed to models under `unpad`, and those that were computed."""

    _recent: list[int] = field(default_factory=lambda: [0, 0])
    _whole_run: list[int] = field(default_factory=lambda: [0, 0])

    @contextmanager
    def counting(self, trainer: Trainer) -> Iterator[None]:
        counts = [unpadded_models[model] for model in models_of(trainer).values() if model in unpadded_models]
        before = [(count.given, count.computed) for count in counts]
        yield
        for count, (given, computed) in zip(counts, before, strict=True):
            for sums in (self._recent, self._whole_run):
                sums[0] += count.given - given
                sums[1] += count.computed - computed

    def add_to(self, logs: dict[str, float]) -> None:
        if "loss" in logs:
            (given, computed), self._recent = self._recent, [0, 0]
        else:
            given, computed = self._whole_run if "train_loss" in logs else (0, 0)
        if given:
            logs.setdefault("positions_saved", 1 - computed / given)
