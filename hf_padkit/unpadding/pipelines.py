"""Batches the model calls of a Transformers pipeline, which prepares and reads out each input as at batch size 1.

Each input goes through the pipeline's `forward` twice, with a stand-in for the model. The first time, the stand-in
notes the call. The calls of a batch then run together, and the second time it returns that input's output.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from torch import nn
from transformers.utils import ModelOutput

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.errors import PadkitError, PadkitWarning, describe
from hf_padkit.inference.prediction import Prediction
from hf_padkit.inference.streaming import all_results
from hf_padkit.layout.record import Batch
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import task_of, unwrap
from hf_padkit.unpadding.generating import EngineCall, UnservedCallError

_SERVED = {
    "TextClassificationPipeline": "text-classification",
    "TokenClassificationPipeline": "token-classification",
    "ZeroShotClassificationPipeline": "zero-shot-classification",
    "FillMaskPipeline": "fill-mask",
    "FeatureExtractionPipeline": "feature-extraction",
    "TextGenerationPipeline": "text-generation",
}


def is_a_pipeline(candidate: object) -> bool:
    """It goes by names, since importing the pipelines takes seconds."""
    return "Pipeline" in _transformers_classes_of(candidate)


def _transformers_classes_of(pipe: object) -> list[str]:
    return [kind.__name__ for kind in type(pipe).__mro__ if kind.__module__.startswith("transformers.pipelines")]


@dataclass
class _ModelCall(Exception):
    generates: bool
    arguments: tuple[object, ...]
    options: Batch


class _StandIn:
    """It gives out the outputs that it holds, and raises any further call."""

    def __init__(self, model: nn.Module, outputs: list[object]) -> None:
        self._model, self._outputs = model, outputs

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, *arguments: object, **options: object) -> object:
        return self._answer(_ModelCall(False, arguments, options))

    def generate(self, *arguments: object, **options: object) -> object:
        return self._answer(_ModelCall(True, arguments, options))

    def _answer(self, call: _ModelCall) -> object:
        if not self._outputs:
            raise call
        return self._outputs.pop()


@dataclass(eq=False)
class PipelineServer:
    """It receives the calls of one pipeline's `get_iterator`."""

    pipe: Any
    share_prefixes: bool | Literal["auto"]
    generates: bool
    prefix_cache: PrefixCache | None = None
    _warned: set[str] = field(default_factory=set)
    _reads_one_output: bool | None = None

    def __post_init__(self) -> None:
        name = type(self.pipe).__name__
        self._task = next((_SERVED[one] for one in _transformers_classes_of(self.pipe) if one in _SERVED), None)
        if self._task is None:
            raise PadkitError(
                f"unpad cannot help {name}, since it does not know what that pipeline does with its inputs. It serves "
                f"the pipelines on text: {', '.join(_SERVED.values())}. For others, use predict or generate."
            )
        if is_sharded(self.pipe.model):
            raise PadkitError(
                f"unpad cannot help this {name}, since its model is sharded and every process must run the same "
                "batches. Give each process a whole copy of the model."
            )

    def __call__(self, get_iterator: Callable[..., Any], call: Batch) -> object:
        iterator = get_iterator(**call | {"batch_size": 1})
        if call["batch_size"] > 1:
            stage = iterator.loader  # it would call `forward` on each item of its own loader
            stage.loader = _Batches(stage.loader, call["batch_size"], lambda items: self._outputs(items, stage.params))
            stage.infer = lambda outputs, **_: outputs
        return iterator

    def _outputs(self, items: list[Batch], parameters: Batch) -> list[object]:
        calls = [self._through_forward(item, parameters, []) for item in items]
        results: dict[int, object] = {}
        for group in self._groups(calls):
            for at, output in zip(group, self._together([calls[at] for at in group]), strict=False):
                results[at] = self._through_forward(items[at], parameters, [output])
                if isinstance(results[at], _ModelCall):
                    self._warn("it calls the model more than once for an input")
                    del results[at]
        return [
            results[at] if at in results else self.pipe.forward(item, **parameters) for at, item in enumerate(items)
        ]

    def _through_forward(self, item: Batch, parameters: Batch, outputs: list[object]) -> Any:
        """Gives the pipeline's result, or the call of the model that it would need."""
        shadow = copy(self.pipe)
        shadow.model, shadow.device = _StandIn(self.pipe.model, outputs), torch.device("cpu")
        try:
            return shadow.forward(item, **parameters)
        except _ModelCall as call:
            return call.with_traceback(None)

    def _groups(self, calls: Sequence[object]) -> list[list[int]]:
        """Gives the places of the calls that differ only in their tokens."""
        groups: list[tuple[Batch, list[int]]] = []
        for at, call in enumerate(calls):
            if isinstance(call, _ModelCall) and self._can_share_a_batch(call):
                settings = {name: value for name, value in call.options.items() if not _holds_tokens(value)}
                if (group := next((own for other, own in groups if _are_equal(settings, other)), None)) is None:
                    groups.append((settings, group := []))
                group.append(at)
        return [group for _, group in groups]

    def _can_share_a_batch(self, call: _ModelCall) -> bool:
        ids, mask = call.options.get("input_ids"), call.options.get("attention_mask")
        if call.arguments or (ids is not None and ids.shape[:-1] != (1,)):
            return self._warn("it does not pass the model one row of token ids by name")
        if ids is None or (call.generates and not self.generates):
            return False
        if mask is None or mask.all() or (task_of(self.pipe.model).labels == "example" and mask[0, 0]):
            return True
        # With `stride`, the last part of a long text comes padded, and only that one.
        return self._task != "token-classification" and self._warn("its tokenizer is told to pad each input")

    def _together(self, calls: list[_ModelCall]) -> list[object]:
        """It gives nothing where the calls must run alone, which also raises stock's own error for a bad input."""
        try:
            return self._generated(calls) if calls[0].generates else self._predicted(calls)
        except UnservedCallError as error:
            self._warn(str(error))
        except Exception as error:
            self._warn(f"a batch failed ({describe(error)})")
        return []

    def _generated(self, calls: list[_ModelCall]) -> list[object]:
        options = {
            name: value for name, value in calls[0].options.items() if name not in ("input_ids", "attention_mask")
        }
        engine = EngineCall.of(unwrap(self.pipe.model), options, self.prefix_cache)
        rows = [call.options["input_ids"] for call in calls]
        samples = engine.samples([ids[0].tolist() for ids in rows])
        return [engine.padded(ids, [own]) for ids, own in zip(rows, samples, strict=True)]

    def _predicted(self, calls: list[_ModelCall]) -> list[object]:
        if others := [
            name for name, value in calls[0].options.items() if not _holds_tokens(value) and value is not False
        ]:
            raise UnservedCallError(f"it passes the model {others[0]}")
        if not self._needs_only_the_main_output(calls[0]):
            raise UnservedCallError("it is a class of your own, and may read more than the model's first output")
        model = unwrap(self.pipe.model, keep_compiled=True)
        work = Prediction(model=model, collation=Collation(use="run"), share_prefixes=self.share_prefixes)
        rows = [{name: value for name, value in call.options.items() if _holds_tokens(value)} for call in calls]
        name = "logits" if task_of(model).known else "last_hidden_state"
        return [ModelOutput({name: result[None]}) for result in all_results(work, rows, quiet=True)]

    def _needs_only_the_main_output(self, call: _ModelCall) -> bool:
        if self._reads_one_output is None:
            self._reads_one_output = type(self.pipe).__name__ in _transformers_classes_of(self.pipe)[:1]
            if not self._reads_one_output:
                with torch.no_grad():
                    outputs = self.pipe.model(**self.pipe.ensure_tensor_on_device(**call.options))
                self._reads_one_output = len(outputs.keys() - {"cache", "past_key_values"}) == 1
        return self._reads_one_output

    def _warn(self, cause: str) -> Literal[False]:
        if (topic := cause.partition("(")[0]) not in self._warned:
            self._warned.add(topic)
            message = f"unpad runs inputs of {type(self.pipe).__name__} one at a time, which is slower, since {cause}."
            warnings.warn(message, PadkitWarning, stacklevel=2)
        return False


@dataclass
class _Batches:
    """It takes a batch of items from the loader only when the one before has been used up."""

    loader: Any
    size: int
    outputs_of: Callable[[list[Batch]], list[object]]

    def __len__(self) -> int:
        # A loader that was asked for its length warns about every chunk of an input beyond that length.
        return len(self.loader.dataset)

    def __iter__(self) -> Iterator[object]:
        left = iter(self.loader)
        while items := list(islice(left, self.size)):
            yield from self.outputs_of(items)


def _holds_tokens(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1


def _are_equal(ours: Batch, theirs: Batch) -> bool:
    return ours.keys() == theirs.keys() and all(
        value is theirs[name] or (not torch.is_tensor(value) and value == theirs[name]) for name, value in ours.items()
    )
