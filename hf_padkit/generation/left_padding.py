"""Left-padded batches that are right for both `model(**batch)` and `model.generate(**batch)`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import nn
from transformers import BatchEncoding, GenerationMixin

from hf_padkit.batches.collation import Collation, Side
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.checkpoints import checkpoint_rules
from hf_padkit.engine.probe.image_trials import measure_with_images
from hf_padkit.engine.probe.trials import trials_of
from hf_padkit.engine.strategies.padded import LEFT_PADDING, padding_on
from hf_padkit.errors import PadkitError
from hf_padkit.generation.router import stock_generate_takes_left_padding
from hf_padkit.inference.inputs import prepare_inputs
from hf_padkit.layout.record import as_tensors
from hf_padkit.models.introspection import core_of, device_of, is_encoder_decoder
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.tables import listed_rows
from hf_padkit.rows.tokenizing import Tokenizer


def left_pad(
    tokenizer: Tokenizer,
    prompts: Iterable[object],
    *,
    model: nn.Module | None = None,
    pad_to_multiple_of: int | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
) -> BatchEncoding:
    """Pad strings, chats, token ids or encoded rows on the left, with the positions that undo the shift.

        input_ids       . . a a      attention_mask  0 0 1 1      position_ids  0 0 0 1
                        b b b b                      1 1 1 1                    0 1 2 3

    An encoder-decoder's source is padded on the right where the left is not safe.

    Args:
        tokenizer: A tokenizer or processor. It needs no pad token, and may be None for token ids.
        prompts: Of a row with an answer, only the prompt is taken.
        model: The model to measure, on whose device the batch is put. By default the architecture of the tokenizer's
            checkpoint is measured, if its config is on disk.
        pad_to_multiple_of: Rounds the width up.
        truncation, max_input_length, columns, continue_final_message, chat_template_kwargs: As for `generate`.

    Returns:
        A `BatchEncoding` for both `model(**batch)` and `model.generate(**batch)`.

    Raises:
        PadkitError: For an empty or overlong prompt, or a decoder that cannot be padded on the left.

    Example:
        >>> left_pad(tokenizer, ["Good morning", "The baker opened the"], model=model)["position_ids"].tolist()
        [[0, 0, 0, 1], [0, 1, 2, 3]]
    """
    if not (rows := listed_rows(prompts)):
        raise PadkitError("There are no prompts to pad. Pass at least one.")
    chats = ChatSettings(continue_final_message=continue_final_message, template_kwargs=chat_template_kwargs)
    collation = Collation(
        tokenizer=tokenizer, use="prompt", columns=columns, chats=chats, pad_to_multiple_of=pad_to_multiple_of
    )
    if model is not None:
        collation = collation.bound_to(model, _measure_padding(model))
    examples = prepare_inputs(collation, rows, truncation=truncation, max_input_length=max_input_length)
    table = collation.joined(examples)
    if model is None and not table.images:  # only the model itself can be tried with images
        collation = replace(collation, rules=checkpoint_rules(tokenizer, _measure_generate))
    strategy = padding_on(_side_for(collation.rules))
    if table.images:
        if model is not None and len(examples) > 1:
            rules_for(model, [trials.left_without_positions])
            collation = replace(collation, rules=measure_with_images(model, collation, strategy, examples))
        collation = collation.for_images(table)
    (batch, layout, targets), rules = collation.lay_out(table, strategy), collation.rules
    if rules is not None:
        if model is not None and layout.has_padding and not table.images:
            rules = _with_the_verdict_on_generate(model, rules)
        try:
            rules.require(layout, targets if rules.encoder_decoder else None)
            rules.require_safe_tokens(layout, table)
        except PadkitError as error:
            remedy = " If your model is another, pass it as model=." if model is None else ""
            cause = str(error)
            if rules.task.is_causal and rules.right.safe:  # a decoder cannot go on from padding on the right
                cause = cause.removesuffix(f" {rules.advice('left')}")
            raise PadkitError(
                f"{cause} hf_padkit.generate and predict find a safe way by themselves.{remedy}"
            ) from None
    elif collation.seems_an_encoder and layout.has_padding:
        raise PadkitError(
            "This is an encoder's tokenizer, and encoders count positions in different ways, so a left-padded batch "
            "may be wrong. Pass model= to have padkit measure what the model needs."
        )
    return BatchEncoding(as_tensors(batch, "cpu" if model is None else device_of(model)))


def _side_for(rules: ModelRules | None) -> Side:
    """No token follows an encoder-decoder's source, so it goes on the right unless the left is as good."""
    if rules is None or not rules.encoder_decoder:
        return "left"
    is_as_good = rules.left.safe and not (rules.left.positions or rules.length_faults)
    return "left" if is_as_good or rules.padded_kind() == "left" else "right"


def _measure_padding(model: nn.Module) -> ModelRules:
    if is_encoder_decoder(model):
        return rules_for(model, [*trials_of(LEFT_PADDING), *trials.PADDING])
    return rules_for(model, (), alternatives=[trials_of(LEFT_PADDING), trials.PADDING])


def _measure_generate(model: nn.Module) -> ModelRules:
    return _with_the_verdict_on_generate(model, _measure_padding(model))


def _with_the_verdict_on_generate(model: nn.Module, rules: ModelRules) -> ModelRules:
    continues = rules.task.is_causal or (not rules.encoder_decoder and isinstance(core_of(model), GenerationMixin))
    if rules.left.safe and continues and not stock_generate_takes_left_padding(model):
        return rules.with_verdicts({"left": Verdict("padding_leaks", "its generate reads the padding")})
    return rules


def position_ids_from_mask(attention_mask: torch.Tensor, model: nn.Module | None = None) -> torch.Tensor:
    """Numbers the tokens that the mask marks as `model` numbers an example alone, from 0 where none is given.

    Args:
        attention_mask: `[rows, tokens]`, with 1 on real tokens.
        model: Tells where positions start: at 0 for GPT-2, and at 2 for RoBERTa.

    Returns:
        The `position_ids`, in the mask's shape.

    Raises:
        PadkitError: For a mask of four or more dimensions.

    Example:
        >>> position_ids_from_mask(torch.tensor([[0, 1, 1, 0, 1]]), model)
        tensor([[0, 0, 1, 0, 2]])
    """
    real = torch.as_tensor(attention_mask) != 0
    if real.ndim not in (1, 2, 3):
        raise PadkitError(f"The mask has shape {tuple(real.shape)}. Pass the [rows, tokens] mask of 0 and 1.")
    first = 0 if model is None else rules_for(model, [trials.positions]).first_position
    return torch.where(real, real.cumsum(-1) + (first - 1), max(first - 1, 0))
