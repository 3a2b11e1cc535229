"""Says which savings each model of a trainer gets under `unpad`."""

from contextlib import nullcontext

from transformers import Trainer

from hf_padkit.engine.explanation import Explanation, padding_saving, sharing_saving, title_of
from hf_padkit.engine.strategies.strategy import Wish
from hf_padkit.models.introspection import core_of
from hf_padkit.training.engines import as_the_trainer_will_run
from hf_padkit.training.held_models import models_of
from hf_padkit.unpadding.plans import Plans


def generates_in_vllm(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "use_vllm", False) or getattr(trainer.args, "use_vllm", False))


def explain_models_of(trainer: Trainer, share_prefixes: Wish = "auto") -> dict[str, Explanation]:
    explanations = {}
    for name, model in models_of(trainer).items():
        is_trained = model is core_of(trainer.model) or name.startswith("model.")
        with as_the_trainer_will_run(trainer) if is_trained else nullcontext():
            unshared, shared = Plans(model, share_prefixes).choices(training=is_trained)
        savings = {"skip_padding": padding_saving(unshared), "share_prefixes": sharing_saving(shared)}
        title = title_of(unshared).replace(unshared.rules.name, type(model).__name__, 1)
        explanations[name] = Explanation(f"{name}: {title}", savings)
    return explanations
