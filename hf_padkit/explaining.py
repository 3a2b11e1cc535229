"""`explain`: which savings a model gets, read from the same choices that training and inference make."""

from collections.abc import Mapping
from dataclasses import replace
from typing import overload

from torch import nn
from transformers import GenerationMixin, Trainer

from hf_padkit.engine.choice import choose_strategy
from hf_padkit.engine.explanation import (
    Explanation,
    Explanations,
    Saving,
    missed,
    padding_saving,
    sharing_saving,
    sparse_head_saving,
    title_of,
)
from hf_padkit.engine.probe.trials import sparse_head
from hf_padkit.engine.strategies.strategy import Needs, Obstacle
from hf_padkit.errors import PadkitError
from hf_padkit.generation.options import Options
from hf_padkit.generation.router import why_finished_prompts_stay
from hf_padkit.models.introspection import core_of, is_encoder_decoder, task_of, unwrap
from hf_padkit.training.engines import as_the_trainer_will_run
from hf_padkit.training.held_models import models_of
from hf_padkit.training.overrides import has_the_mixin
from hf_padkit.training.savings import model_needs_full_logits, needs_of_training
from hf_padkit.unpadding.explaining import explain_models_of, generates_in_vllm


@overload
def explain(model: nn.Module, *, training: bool = False) -> Explanation: ...
@overload
def explain(model: Trainer) -> Mapping[str, Explanation]: ...
def explain(model: nn.Module | Trainer, *, training: bool = False) -> Explanation | Mapping[str, Explanation]:
    """Say for each saving whether the model gets it here, and if not, why and what would change that.

    "Here" is the model's device and precision, with any autocast that is on during this call.

    Args:
        model: Any Transformers model, also with an adapter or inside a wrapper. It is measured, and left as it was.
            Or a Trainer, for what each of its models gets from `unpad(trainer)`, or from `PadkitTrainer`.
        training: Explains `PadkitTrainer` with its default settings, in place of `predict` and `score`.

    Returns:
        An `Explanation`, which prints as a table. For a Trainer, a dict with one for each of its models.

    Raises:
        PadkitError: If `model` is no module or Trainer.

    Example:
        >>> explanation = explain(model, training=True)
        >>> explanation["skip_padding"].available, explanation["share_prefixes"].reason
        (True, 'It trains with a dropout of 0.1 in transformer.drop, and each example must draw its own noise. ...')
    """
    if isinstance(model, Trainer):
        return _explain_trainer(model)
    if not isinstance(model, nn.Module):
        raise PadkitError(f"explain takes a loaded model or a Trainer, not {type(model).__name__}.")
    model = unwrap(model, keep_compiled=True)
    needs = needs_of_training(model) if training else Needs(traceable=True)
    unshared = choose_strategy(model, needs, also=[sparse_head])
    not_sparse = model_needs_full_logits(model) if training else None
    if not not_sparse and not (verdict := unshared.rules.sparse_head).safe:
        not_sparse = Obstacle(verdict.reason)
    # Only the loss through the sparse head can read a tree.
    no_tree = not_sparse if training else None
    sharing = choose_strategy(model, replace(needs, shared_fraction=1).without(tree=no_tree))
    savings = {
        "skip_padding": padding_saving(unshared),
        "share_prefixes": sharing_saving(sharing),
        "sparse_head": sparse_head_saving(not_sparse),
        "continuous_batching": _decoding_saving(unwrap(model)),
    }
    return Explanation(title_of(unshared), savings)


def _explain_trainer(trainer: Trainer) -> Explanations:
    if has_the_mixin(trainer):
        with as_the_trainer_will_run(trainer):
            return Explanations(model=explain(trainer.model, training=True))
    explanations = Explanations(explain_models_of(trainer))
    for (name, explanation), model in zip(explanations.items(), models_of(trainer).values(), strict=True):
        is_vllms = generates_in_vllm(trainer)
        others = {
            "sparse_head": missed(Obstacle("under unpad, the trainer decides which logits it computes")),
            "continuous_batching": missed(Obstacle("the trainer generates in vLLM"))
            if is_vllms
            else _decoding_saving(model),
        }
        explanations[name] = replace(explanation, savings={**explanation.savings, **others})
    return explanations


def _decoding_saving(model: nn.Module) -> Saving:
    if not isinstance(core_of(model), GenerationMixin) or not task_of(model).generates:
        return missed(Obstacle("it generates no text"))
    if Options(model, None, {"stop_strings": None}).one_at_a_time:
        return missed(Obstacle("it has a generate method or default options that only serve one prompt at a time"))
    if obstacle := why_finished_prompts_stay(model):
        return missed(replace(obstacle, remedy="Finished prompts keep their place until the batch ends."))
    if not is_encoder_decoder(model):
        return Saving(True, "A finished prompt leaves the batch, and a waiting one takes its place.")
    return Saving(True, "A finished prompt leaves the batch.")
