"""`unpad`: finds the Transformers models in a module, plans for each, and patches their `forward`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import input_name_of
from hf_padkit.models.running_pass import running_with
from hf_padkit.unpadding.generating import GenerateServer
from hf_padkit.unpadding.patching import Forward, LastingPatch, handlers_on
from hf_padkit.unpadding.pipelines import PipelineServer, is_a_pipeline
from hf_padkit.unpadding.plans import Plans
from hf_padkit.unpadding.unpadder import Unpadder

if TYPE_CHECKING:
    from transformers import Pipeline


@dataclass
class UnpadHandle:
    """Ends `unpad` with `remove()`, or at the end of a `with` block."""

    patches: list[LastingPatch] = field(default_factory=list, repr=False)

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
        return UnpadHandle([] if handlers_on(model, "get_iterator") else [LastingPatch(model, server, "get_iterator")])
    if not (found := list(_text_models_in(model)) if isinstance(model, nn.Module) else []):
        raise PadkitError(
            f"{type(model).__name__} holds no Transformers model that reads token ids. Pass one that does."
        )
    generating = [inner for inner in found if isinstance(inner, GenerationMixin)] if generate else []
    if generate and not generating:
        raise PadkitError(f"{type(model).__name__} holds no model that generates. Leave out generate=True.")
    # All are planned first, so that a refusal leaves none of them changed.
    plans = [Plans(inner, share_prefixes) for inner in found if not handlers_on(inner)]
    unpadders = [Unpadder(each.model, each.first(), each.current, share_prefixes is True) for each in plans]
    patches = [patch for unpadder in unpadders for patch in _patches_for(unpadder)]
    for inner in generating:
        if not any(isinstance(handler, GenerateServer) for handler in handlers_on(inner, "generate")):
            patches.append(LastingPatch(inner, GenerateServer(inner), "generate"))
    return UnpadHandle(patches)


def _patches_for(unpadder: Unpadder) -> Iterator[LastingPatch]:
    for module, handler in unpadder.handlers().items():
        if not handlers_on(module):  # two heads may have one backbone
            yield LastingPatch(module, handler)
    if isinstance(unpadder.model, GenerationMixin):
        yield LastingPatch(unpadder.model, _stock_generate, "generate")


def _stock_generate(generate: Forward, call: Batch) -> object:
    with running_with(in_stock_generate=True):
        return generate(**call)


def _text_models_in(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield from [module] if input_name_of(module) == "input_ids" else []
    else:
        yield from dict.fromkeys(model for child in module.children() for model in _text_models_in(child))
