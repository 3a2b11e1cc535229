"""`unpad`: finds the Transformers models in a module, plans for each, and patches their `forward`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self
from weakref import WeakKeyDictionary, ref

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hf_padkit.errors import PadkitError
from hf_padkit.models.introspection import input_name_of
from hf_padkit.unpadding.generating import GenerateServer
from hf_padkit.unpadding.patching import PatchedMethod
from hf_padkit.unpadding.pipelines import PipelineServer, is_a_pipeline
from hf_padkit.unpadding.plans import Plans
from hf_padkit.unpadding.unpadder import Unpadder

if TYPE_CHECKING:
    from transformers import Pipeline

_in_place: defaultdict[str, WeakKeyDictionary[object, ref[PatchedMethod]]] = defaultdict(WeakKeyDictionary)
"""It holds the patches of each method name."""


@dataclass
class UnpadHandle:
    """Ends `unpad` with `remove()`, or at the end of a `with` block."""

    patches: list[PatchedMethod] = field(default_factory=list, repr=False)

    def remove(self) -> None:
        for patch in self.patches:
            patch.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def unpad(
    model: "nn.Module | Pipeline", *, share_prefixes: bool | Literal["auto"] = "auto", generate: bool | None = None
) -> UnpadHandle:
    """From now on, the model runs padded batches without their padding, and each row gets what it gets alone.

    Args:
        model: Any module. It acts on the Transformers models inside, and leaves alone those where it is on already.
            Or a Transformers pipeline on text, whose inputs then get at any `batch_size` what they get at 1.
        share_prefixes: "auto" computes once what rows begin with, where that changes nothing. True insists, or raises.
            It concerns forward passes, and generation always decides by itself.
        generate: Sends `model.generate` through padkit's engine. A call that the engine cannot serve goes to
            Transformers, with a warning. By default it is on for a pipeline, and off for a model.

    Returns:
        A handle. Its `remove()` restores the model, and so does the end of a `with` block.

    Raises:
        PadkitError: For a model on which no layout of a padded batch is safe, or a pipeline that is not on text. It
            is then unchanged.

    Example:
        >>> batch = {"input_ids": torch.tensor([[0, 0, 464]]), "attention_mask": torch.tensor([[0, 0, 1]])}
        >>> with unpad(model):
        ...     logits = model(**batch).logits
        >>> torch.allclose(logits[0, -1], model(torch.tensor([[464]])).logits[0, -1], atol=1e-3)
        True
    """
    if share_prefixes not in ("auto", True, False):
        raise PadkitError(f'share_prefixes is {share_prefixes!r}. Use "auto", True or False.')
    if generate not in (None, True, False):
        raise PadkitError(f"generate is {generate!r:.60}. Use True, False or None.")
    if is_a_pipeline(model):
        server = PipelineServer(model, share_prefixes, generate is not False)
        return _handle([] if _is_on(model, "get_iterator") else [PatchedMethod(model, server, "get_iterator")])
    if not (found := list(_text_models_in(model)) if isinstance(model, nn.Module) else []):
        raise PadkitError(
            f"{type(model).__name__} holds no Transformers model that reads token ids. Pass one that does."
        )
    generating = [one for one in found if isinstance(one, GenerationMixin)] if generate else []
    if generate and not generating:
        raise PadkitError(f"{type(model).__name__} holds no model that generates. Leave out generate=True.")
    # All are planned first, so that a refusal leaves none of them changed.
    plans = [Plans(one, share_prefixes) for one in found if not _is_on(one)]
    unpadders = [Unpadder(own.model, own.first(), own.current, share_prefixes is True) for own in plans]
    for unpadder in unpadders:
        # A flat row that is safe and only slow may yet become fast, under an autocast or on another device.
        choice = unpadder.plan.choice
        if not choice.strategy.skips_padding and not (
            choice.rules.flat_on_padkit.safe and "flat_row" not in choice.needs.ruled_out
        ):
            unpadder.warn_of_no_saving(choice)
    patches = [patch for one in unpadders for patch in one.patch(with_backbone=not _is_on(one.backbone))]
    patches += [
        PatchedMethod(one, GenerateServer(one), "generate") for one in generating if not _is_on(one, "generate")
    ]
    return _handle(patches)


def _handle(patches: list[PatchedMethod]) -> UnpadHandle:
    for patch in patches:
        _in_place[patch.name][patch.module] = ref(patch)
    return UnpadHandle(patches)


def _text_models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield from [module] if input_name_of(module) == "input_ids" else []
    else:
        yield from dict.fromkeys(model for child in module.children() for model in _text_models_in(child))


def _is_on(module: object, name: str = "forward") -> bool:
    return module in _in_place[name] and (patch := _in_place[name][module]()) is not None and patch.active
