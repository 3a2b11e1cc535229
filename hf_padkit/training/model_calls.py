"""Stands between a Trainer's loss and its model during one pass.

The model gets only the fields that it takes. `loss_weights` go into its loss, unless a loss of the user's reads them.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from hf_padkit.compat.torch_internals import as_plain_tensors, tree_map_only
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import head_of, is_compiled, setting_of
from hf_padkit.models.model_rules import ModelRules, Sequences
from hf_padkit.models.patching import patch, patch_method
from hf_padkit.models.token_wise import TokenMap, compacting
from hf_padkit.rows.fields import LOSS_MASKS, LOSS_WEIGHTS, SPAN_FIELDS
from hf_padkit.training.columns import fields_only_for_the_loss
from hf_padkit.training.overrides import has_router_loss, has_users_loss, is_sft
from hf_padkit.training.weighted_labels import weighted_mean, with_weighted_logprobs

_COUNT = "num_items_in_batch"
_NO_INPUTS = {"labels", "shift_labels", *SPAN_FIELDS, _COUNT, "use_cache"}


class _Watched(torch.Tensor):
    """A tensor that notes whether anything is computed from it. Moving it, or asking for its shape, does not count."""

    uses: list[object]

    @staticmethod
    def of(tensor: torch.Tensor, uses: list[object]) -> torch.Tensor:
        watched = tensor.as_subclass(_Watched)
        watched.uses = uses
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        with as_plain_tensors():
            result = func(*args, **(kwargs or {}))
            if func.__name__ == "to" and isinstance(args[0], cls):
                return cls.of(result, args[0].uses)
        if func.__name__ not in ("__get__", "is_floating_point", "size") or isinstance(result, torch.Tensor):
            tree_map_only(cls, lambda watched: watched.uses.append(func), (args, kwargs))
        return result


@dataclass
class ModelCalls:
    trainer: Trainer
    rules: ModelRules
    batch: Batch
    token_maps: Mapping[Sequences, TokenMap] = field(default_factory=dict)
    """The maps of a compact pass. They hold only for a call with the batch's own inputs."""
    why_unweighted: str | None = None
    """Why padkit cannot put the weights into the model's loss."""
    aux_loss: torch.Tensor | None = None
    """The router's loss in the latest call."""

    def __post_init__(self) -> None:
        trainer = self.trainer
        self._is_users = has_users_loss(trainer)
        self._is_weighted = LOSS_WEIGHTS in self.batch and LOSS_WEIGHTS not in head_of(trainer.model).arguments
        self._kept_back = fields_only_for_the_loss(trainer, self.batch) | (
            {LOSS_WEIGHTS} if self._is_weighted else set()
        )
        self._reads: list[object] = []
        self._loss_uses: list[object] = []
        self._refusal: PadkitError | None = None
        self._has_applied = self._were_passed = self._is_inside = False

    @property
    def router_term(self) -> torch.Tensor | None:
        """What the router has added to a loss of Transformers or TRL. Under label smoothing, they leave it out."""
        name, trainer = "router_aux_loss_coef", self.trainer
        factor = getattr(trainer, name, None) or setting_of(trainer.model, name)
        if self.aux_loss is None or not factor or self._is_users or trainer.label_smoother:
            return None
        return self.aux_loss.mean() * float(factor)

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        trainer, is_guarded = self.trainer, bool(self.token_maps) and self._is_users
        with ExitStack() as stack:
            if is_guarded:
                stack.enter_context(compacting(trainer.model, {}, {}))
            if is_guarded or self._kept_back or has_router_loss(trainer):
                # A patch inside a compiled wrapper would be traced.
                stack.enter_context(patch_method({model} if is_compiled(model) else {model, trainer.model}, self._call))
            if self._kept_back and hasattr(trainer.model, "generate"):
                stack.enter_context(patch_method([trainer.model], self._generate, "generate"))
            if self._is_weighted and trainer.label_smoother:
                stack.enter_context(patch(trainer, label_smoother=_Smoother(self, trainer.label_smoother)))
            if self._is_weighted and _takes_weights(function := trainer.compute_loss_func):
                stack.enter_context(patch(trainer, compute_loss_func=partial(self._give_weights, function)))
            yield

    def loss(self, compute: Callable[[Batch], Any], inputs: Batch) -> Any:
        """Return `compute(inputs)`, with the weights in it exactly once."""
        if not (self._is_weighted and self._is_users):
            return compute(inputs)
        names = [name for name in (LOSS_WEIGHTS, *LOSS_MASKS) if name in inputs and inputs[name].is_floating_point()]
        result = compute(inputs | {name: _Watched.of(inputs[name], self._reads) for name in names})
        loss = result[0] if isinstance(result, tuple) else result
        uses_ours = self._has_applied and (isinstance(loss, _Watched) or bool(self._loss_uses))
        if uses_ours and self._reads:  # it has read them only after the model's loss had got them
            return compute(inputs)
        if not (uses_ours or self._reads):
            raise self._refusal or PadkitError(
                f"The rows have `{LOSS_WEIGHTS}`, which your loss never reads. Apply inputs[{LOSS_WEIGHTS!r}] in "
                f"compute_loss, give compute_loss_func an argument {LOSS_WEIGHTS}, or remove the weights."
            )
        return result

    def weighted(self, outputs: Batch, smoothing: float = 0) -> torch.Tensor | None:
        """Return the weighted loss. A loss of the user's may yet read the weights, so a refusal waits for that."""
        try:
            return self._weighted(outputs, smoothing)
        except PadkitError as refusal:
            if not self._is_users:
                raise
            self._refusal = refusal
            return None

    def _weighted(self, outputs: Batch, smoothing: float) -> torch.Tensor:
        _refuse_weights(self.why_unweighted)
        is_mixed = self.trainer.accelerator.mixed_precision != "no"
        loss = weighted_mean(
            self.trainer.model, self.rules, outputs, self.batch, smoothing, is_mixed_precision=is_mixed
        )
        self._has_applied = True
        return _Watched.of(loss, self._loss_uses) if self._is_users else loss

    @property
    def should_weight(self) -> bool:
        return self._is_weighted and self._were_passed and not self._reads

    def _call(self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        self._were_passed = LOSS_WEIGHTS in kwargs
        has_labels = any(kwargs.get(name) is not None for name in ("labels", SPAN_FIELDS[0]))
        weights_the_loss = self.should_weight and has_labels
        left_out = self._kept_back | ({_COUNT} if weights_the_loss and not self.why_unweighted else set())
        inputs = {name: value for name, value in kwargs.items() if name not in left_out}
        is_own = self._is_users and self.token_maps and self._are_the_batchs(args, inputs)
        with (
            patch(self, _is_inside=True),
            compacting(self.trainer.model, self.rules.token_wise, self.token_maps) if is_own else nullcontext(),
        ):
            outputs = forward(*args, **inputs)
        if isinstance(outputs, Mapping):
            self.aux_loss = aux if isinstance(aux := outputs.get("aux_loss"), torch.Tensor) else None
        if weights_the_loss and is_sft(self.trainer) and outputs.get("log_probs") is not None:
            _refuse_weights('its loss_type is "dft"' if self.trainer.args.loss_type == "dft" else self.why_unweighted)
            with_weighted_logprobs(outputs, self.batch)
            self._has_applied = True
            self._loss_uses.append(self.trainer)
        elif weights_the_loss and (loss := self.weighted(outputs)) is not None:
            outputs["loss"] = loss
        return outputs

    def _are_the_batchs(self, args: tuple[Any, ...], inputs: Batch) -> bool:
        given = dict(zip([self.rules.input_name], args, strict=False)) | inputs
        given = {name: value for name, value in given.items() if not isinstance(value, bool | int | str | None)}
        names = given.keys() - _NO_INPUTS
        return (
            len(args) < 2
            and names == self.batch.keys() - self._kept_back - _NO_INPUTS
            and all(torch.is_tensor(given[name]) and given[name].cpu().equal(self.batch[name].cpu()) for name in names)
        )

    def _generate(self, _: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return generate(*args, **{name: value for name, value in kwargs.items() if name not in self._kept_back})

    def _give_weights(self, function: Callable[..., Any], outputs: Any, labels: torch.Tensor, **options: Any) -> Any:
        self._reads.append(function)
        return function(outputs, labels, **options, loss_weights=self.batch[LOSS_WEIGHTS].to(labels.device))


@dataclass
class _Smoother:
    """Stands in for Trainer's label smoother, which gets the labels in place of the model."""

    calls: ModelCalls
    stock: Any

    @property
    def epsilon(self) -> float:
        return float(self.stock.epsilon)

    def __call__(self, outputs: Batch, labels: torch.Tensor, **options: Any) -> Any:
        loss = self.calls.weighted(outputs, self.epsilon) if self.calls.should_weight else None
        return self.stock(outputs, labels, **options) if loss is None else loss


def _refuse_weights(cause: str | None) -> None:
    if cause:
        raise PadkitError(
            f"padkit cannot apply `{LOSS_WEIGHTS}` to this trainer's loss, since {cause}. Apply them in a compute_loss "
            "of your own, or use PadkitTrainer."
        )


def _takes_weights(function: Callable[..., Any] | None) -> bool:
    return function is not None and LOSS_WEIGHTS in inspect.signature(function).parameters
