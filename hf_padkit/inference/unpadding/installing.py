"""`unpad`: finds the Transformers models in a module, plans for each, and patches their `forward`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Self
from weakref import WeakKeyDictionary, ref

from torch import nn
from transformers import PreTrainedModel

from hf_padkit.errors import PadkitError
from hf_padkit.inference.unpadding.patching import PatchedForward
from hf_padkit.inference.unpadding.plans import Plans
from hf_padkit.inference.unpadding.unpadder import Unpadder
from hf_padkit.models.introspection import (
    input_name_of,
)

_in_place: WeakKeyDictionary[nn.Module, ref[PatchedForward]] = WeakKeyDictionary()


@dataclass
class UnpadHandle:
    """Ends `unpad` with `remove()`, or at the end of a `with` block."""

    patches: list[PatchedForward] = field(default_factory=list, repr=False)

    def remove(self) -> None:
        for patch in self.patches:
            patch.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def unpad(model: nn.Module, *, share_prefixes: bool | Literal["auto"] = "auto") -> UnpadHandle:
    """From now on, the model runs padded batches without their padding, and each row gets what it gets alone.

    Args:
        model: Any module. It acts on the Transformers models inside, and leaves alone those where it is on already.
        share_prefixes: "auto" computes once what rows begin with, where that changes nothing. True insists, or raises.

    Returns:
        A handle. Its `remove()` restores the model, and so does the end of a `with` block.

    Raises:
        PadkitError: For a model on which no layout of a padded batch is safe. The model is then unchanged.

    Example:
        >>> batch = {"input_ids": torch.tensor([[0, 0, 464]]), "attention_mask": torch.tensor([[0, 0, 1]])}
        >>> with unpad(model):
        ...     logits = model(**batch).logits
        >>> torch.allclose(logits[0, -1], model(torch.tensor([[464]])).logits[0, -1], atol=1e-3)
        True
    """
    if share_prefixes not in ("auto", True, False):
        raise PadkitError(f'share_prefixes is {share_prefixes!r}. Use "auto", True or False.')
    if not (found := list(_text_models_in(model)) if isinstance(model, nn.Module) else []):
        raise PadkitError(
            f"{type(model).__name__} holds no Transformers model that reads token ids. Pass one that does."
        )
    # All are planned first, so that a refusal leaves none of them changed.
    plans = [Plans(one, share_prefixes) for one in found if not _is_on(one)]
    unpadders = [Unpadder(own.model, own.first(), own.current, share_prefixes is True) for own in plans]
    for unpadder in unpadders:
        # A flat row that is safe and only slow may yet become fast, under an autocast or on another device.
        choice = unpadder.plan.choice
        if not choice.strategy.skips_padding and not (
            choice.rules.flat_on_padkit.safe and not choice.needs.no_flat_row
        ):
            unpadder.warn_of_no_saving(choice)
    patches = [patch for one in unpadders for patch in one.patch(with_backbone=not _is_on(one.backbone))]
    _in_place.update({patch.module: ref(patch) for patch in patches})
    return UnpadHandle(patches)


def _text_models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield from [module] if input_name_of(module) == "input_ids" else []
    else:
        yield from dict.fromkeys(model for child in module.children() for model in _text_models_in(child))


def _is_on(module: nn.Module) -> bool:
    return module in _in_place and (patch := _in_place[module]()) is not None and patch.active
