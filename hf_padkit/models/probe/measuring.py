"""Finds a model's rules with a few tiny forward passes."""

from dataclasses import replace

from torch import nn

from hf_padkit.models import anatomy
from hf_padkit.models.attention.backend import can_switch_attention, padkit_attention, routes_taken
from hf_padkit.models.probe.fingerprint import once_per_model
from hf_padkit.models.probe.laboratory import CannotRunError, examine
from hf_padkit.models.probe.length_faults import length_faults_of
from hf_padkit.models.probe.rules import ModelRules, Verdict
from hf_padkit.models.probe.specimen import pad_id_of, vocab_size_of
from hf_padkit.models.probe.trials import Trials


@once_per_model
def rules_for(model: nn.Module) -> ModelRules:
    """What `model` allows. It leaves no trace on the model, and waits for no other process."""
    try:
        return examine(model, lambda subject, rounding: _measure(subject, rounding, _conservative_rules(model, "")))
    except CannotRunError as error:
        return _conservative_rules(model, f"it could not be measured, since {error}")


def _conservative_rules(model: nn.Module, reason: str) -> ModelRules:
    core, config, task = anatomy.core_of(model), anatomy.config_of(model), anatomy.task_of(model)
    unknown = Verdict("unknown", reason)
    # Whisper takes a fixed number of frames, so its inputs are never padded; its decoder is causal.
    fixed_input = anatomy.input_name_of(model) == "input_features" and hasattr(config, "max_source_positions")
    return ModelRules(
        name=type(core).__name__,
        task=task,
        encoder_decoder=anatomy.is_encoder_decoder(model),
        input_name=anatomy.input_name_of(model),
        attention=getattr(config, "_attn_implementation", None),
        vocab_size=vocab_size_of(model),
        pad_id=pad_id_of(model),
        length_faults=length_faults_of(config),
        equal=Verdict(),
        right=unknown,
        left=unknown,
        flat=unknown,
        flat_on_padkit=unknown,
        padded_targets=Verdict() if fixed_input else unknown,
        measured=False,
        output="targets" if task == "seq2seq" else "other",
        shifts_labels=task == "causal_lm",
    )


def _measure(model: nn.Module, rounding: float, known: ModelRules) -> ModelRules:
    trials = Trials(model, rounding)
    takes_positions, cache_switch = trials.find_first_position(), trials.takes_use_cache()
    equal = trials.equal()
    flat = flat_on_padkit = trials.flat(takes_positions=takes_positions, cache_switch=cache_switch)
    if trials.output == "tokens" and can_switch_attention(model):
        with padkit_attention(model), routes_taken() as routes:
            flat_on_padkit = trials.flat(takes_positions=takes_positions, cache_switch=cache_switch)
        if flat_on_padkit.safe and routes != {"per example"}:
            flat_on_padkit = Verdict("unknown", "its attention is more than SDPA can compute")
    elif flat.safe:
        flat_on_padkit = Verdict("unknown", "its attention cannot be switched")
    return replace(
        known,
        measured=True,
        equal=equal,
        right=trials.padded("right", takes_positions=takes_positions) if equal.safe else equal,
        left=trials.padded("left", takes_positions=takes_positions) if equal.safe else equal,
        flat=flat,
        flat_on_padkit=flat_on_padkit,
        padded_targets=trials.padded_targets(),
        output=trials.output,
        first_position=trials.first_position,
        hard_limit=trials.tables.hard_limit(model) if trials.specimen.reads_text else None,
        shifts_labels=trials.shifts_labels(),
        takes_mask=trials.takes_mask,
        takes_use_cache=cache_switch,
    )
