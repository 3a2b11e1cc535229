"""`unpad`: finds the Transformers models in a module or a trainer, plans for each, and patches their `forward`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from torch import nn
from transformers import GenerationMixin, PreTrainedModel, Trainer

from hf_padkit.batches.unbatching import unbatch
from hf_padkit.engine.prefix_cache import PrefixCache, bind
from hf_padkit.engine.strategies.strategy import Wish
from hf_padkit.errors import PadkitError
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import text_models_in
from hf_padkit.models.state import unpadded_models
from hf_padkit.training import trainer_patch
from hf_padkit.training.held_models import data_parallel_refusal, modules_of_trainer, refuse_data_parallel
from hf_padkit.unpadding.explaining import explain_models_of, generates_in_vllm
from hf_padkit.unpadding.generating import GenerateServer
from hf_padkit.unpadding.patching import Forward, LastingPatch, handlers_on, lasting_patches
from hf_padkit.unpadding.pipelines import PipelineServer, is_a_pipeline
from hf_padkit.unpadding.plans import Plans
from hf_padkit.unpadding.unpadder import Unpadder, refusal_of_packed_rows

if TYPE_CHECKING:
    from transformers import Pipeline


@dataclass
class UnpadHandle:
    """Ends `unpad` with `remove()`, or at the end of a `with` block."""

    _undo: list[Callable[[], object]] = field(default_factory=list, repr=False)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def unpad(
    model: "nn.Module | Trainer | Pipeline",
    *,
    share_prefixes: bool | Literal["auto"] = "auto",
    generate: bool | None = None,
    prefix_cache: PrefixCache | None = None,
) -> UnpadHandle:
    """From now on, the model runs padded batches without their padding, and each row gets what it gets alone.

    Args:
        model: Any module. It acts on the Transformers models inside, and leaves alone those where it is on already.
            Or any library's Trainer, with every model that it holds.
            Or a Transformers pipeline on text, whose inputs then get at any `batch_size` what they get at 1.
        share_prefixes: "auto" computes once what rows begin with, where that changes nothing. True insists, or raises.
            It concerns forward passes, and generation always decides by itself.
        generate: Sends `model.generate` through padkit's engine, which is the default unless a trainer uses vLLM.
            With False, and where the engine cannot serve a call, Transformers' own loop runs it.
        prefix_cache: A `PrefixCache` for the calls of `model.generate`. In a trainer it serves the trainer's `model`.

    Returns:
        A handle. Its `remove()` restores the model, and so does the end of a `with` block.

    Raises:
        PadkitError: For a model on which no layout of a padded batch is safe, a pipeline that is not on text, or
            DataParallel. Nothing is then changed. A later call raises it too if it cannot be made right.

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
    cached = None if prefix_cache is None else _model_for_a_cache(model, generate)
    if cached is not None:
        bind(prefix_cache, cached)
    if is_a_pipeline(model):
        server = PipelineServer(model, share_prefixes, generate is not False, prefix_cache)
        is_on = bool(handlers_on(model, "get_iterator"))
        return UnpadHandle([] if is_on else [LastingPatch(model, server, "get_iterator").remove])
    if isinstance(model, Trainer):
        handle = _unpad_trainer(model, share_prefixes, generate)
    else:
        handle = _unpad_modules(model, [model] if isinstance(model, nn.Module) else [], share_prefixes, generate)
    for receiver in _servers_of(cached) if cached is not None else ():
        handle._undo.append(partial(setattr, receiver, "prefix_cache", receiver.prefix_cache))
        receiver.prefix_cache = prefix_cache
    return handle


def _model_for_a_cache(owner: object, generate: bool | None) -> PreTrainedModel:
    module = owner if isinstance(owner, nn.Module) else getattr(owner, "model", None)
    models = (
        [model for model in text_models_in(module) if model.can_generate()] if isinstance(module, nn.Module) else []
    )
    if len(models) != 1 or generate is False:
        cause = "generate is False" if generate is False else f"there are {len(models)} here"
        raise PadkitError(f"prefix_cache serves one model that generates, and {cause}. Leave it out.")
    return models[0]


def _servers_of(model: PreTrainedModel) -> list[GenerateServer]:
    return [handler for handler in handlers_on(model, "generate") if isinstance(handler, GenerateServer)]


def _unpad_trainer(trainer: Trainer, share_prefixes: Wish, generate: bool | None) -> UnpadHandle:
    refuse_data_parallel(trainer)
    generate = False if generate is None and generates_in_vllm(trainer) else generate
    handle = _unpad_modules(trainer, [module for _, module in modules_of_trainer(trainer)], share_prefixes, generate)

    def unpad_the_new_model(call_model_init: Forward, call: Batch) -> object:
        made = call_model_init(**call)
        handle._undo.append(_unpad_modules(made, [made], share_prefixes, generate).remove)  # type: ignore[list-item]
        return made

    if trainer.model_init is not None and not handlers_on(trainer, "call_model_init"):
        handle._undo.append(LastingPatch(trainer, unpad_the_new_model, "call_model_init").remove)
    # The lines show at Transformers' default verbosity, since nobody would look for what they do not know is off.
    if trainer.args.should_log and trainer.args.get_process_log_level() <= logging.WARNING:
        for explanation in explain_models_of(trainer, share_prefixes).values():
            logging.getLogger("hf_padkit").warning("padkit: %s", explanation.in_one_line())
    return handle


def _unpad_modules(
    owner: object, modules: Iterable[nn.Module], share_prefixes: Wish, generate: bool | None
) -> UnpadHandle:
    modules = list(modules)
    if not (found := list(dict.fromkeys(model for module in modules for model in text_models_in(module)))):
        raise PadkitError(
            f"{type(owner).__name__} holds no Transformers model that reads token ids. Pass one that does."
        )
    if generate and not any(isinstance(model, GenerationMixin) for model in found):
        raise PadkitError(f"{type(owner).__name__} holds no model that generates. Leave out generate=True.")
    parts = list(dict.fromkeys(part for module in modules for part in module.modules()))
    if replicas := [
        len(part.device_ids) for part in parts if isinstance(part, nn.DataParallel) and part.device_ids[1:]
    ]:
        raise data_parallel_refusal(replicas[0])
    # All are planned first, so that a refusal leaves none of them changed.
    plans = [Plans(model, share_prefixes) for model in found if not handlers_on(model)]
    unpadders = [Unpadder(each.model, each.first(), each.current, share_prefixes is True) for each in plans]
    undo = [step for unpadder in unpadders for step in _install(unpadder)]
    for model in found:
        undo += _serve_generate(model, generate) if isinstance(model, GenerationMixin) else []
    for wrapper in filter(_adds_virtual_tokens, parts):
        undo += [] if handlers_on(wrapper) else [LastingPatch(wrapper, partial(_unless_packed, wrapper)).remove]
    trainer_patch.install()
    return UnpadHandle(undo)


def _install(unpadder: Unpadder) -> list[Callable[[], object]]:
    unpadded_models[unpadder.model] = unpadder.count
    # Two heads may have one backbone.
    free = {module: handler for module, handler in unpadder.handlers().items() if not handlers_on(module)}
    patches = [patch for module, handler in free.items() for patch in lasting_patches(module, handler)]
    return [partial(unpadded_models.pop, unpadder.model, None), *(patch.remove for patch in patches)]


def _serve_generate(model: PreTrainedModel, generate: bool | None) -> list[Callable[[], object]]:
    """A later `unpad` changes how the model generates only if it says so."""
    if not (servers := _servers_of(model)):
        return [LastingPatch(model, GenerateServer(model, generate is not False), "generate").remove]
    before = servers[0].uses_the_engine
    servers[0].uses_the_engine = before if generate is None else generate
    return [partial(setattr, servers[0], "uses_the_engine", before)]


def _adds_virtual_tokens(module: nn.Module) -> bool:
    configs = getattr(module, "peft_config", None) if "prompt_encoder" in dict(module.named_children()) else None
    return isinstance(configs, Mapping)


def _unless_packed(wrapper: nn.Module, forward: Forward, call: Batch) -> object:
    """PEFT drops or shifts the positions that mark a row's documents, before the model inside is called."""
    if wrapper.active_peft_config.is_prompt_learning and (batch := unbatch(call)) and batch.is_packed:  # type: ignore[union-attr]
        raise refusal_of_packed_rows(wrapper, "its virtual tokens stand before the first document alone")
    return forward(**call)
