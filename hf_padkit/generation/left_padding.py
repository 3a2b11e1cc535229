"""Left-padded batches that are right for both `model(**batch)` and `model.generate(**batch)`."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import nn
from transformers import BatchEncoding

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.choice import trials_of
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.image_trials import measure_with_images
from hf_padkit.engine.strategies.padded import LEFT_PADDING
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.generation.router import stock_generate_takes_left_padding
from hf_padkit.inference.inputs import prepare_inputs
from hf_padkit.layout.record import as_tensors
from hf_padkit.models.introspection import device_of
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
    """Pads strings, chats, token ids or encoded rows on the left, with the positions that undo the shift.

        input_ids       . . a a      attention_mask  0 0 1 1      position_ids  0 0 0 1
                        b b b b                      1 1 1 1                    0 1 2 3

    Args:
        tokenizer: A tokenizer or processor. It needs no pad token, and may be None for token ids.
        prompts: Of a row with an answer, only the prompt is taken.
        model: Puts the batch on this model's device, with positions only where the model heeds them.
        pad_to_multiple_of: Rounds the width up.
        truncation, max_input_length, columns, continue_final_message, chat_template_kwargs: As for `generate`.

    Returns:
        A `BatchEncoding` for both `model(**batch)` and `model.generate(**batch)`.

    Raises:
        PadkitError: For an empty or overlong prompt, or a model that cannot be padded on the left.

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
        collation = collation.bound_to(
            model, rules_for(model, (), alternatives=[trials_of(LEFT_PADDING), trials.PADDING])
        )
    examples = prepare_inputs(collation, rows, truncation=truncation, max_input_length=max_input_length)
    if (table := collation.joined(examples)).images:
        if model is not None and len(examples) > 1:
            rules_for(model, [trials.left_without_positions])
            collation = replace(collation, rules=measure_with_images(model, collation, LEFT_PADDING, examples))
        collation = collation.for_images(table)
    (batch, layout, targets), rules = collation.lay_out(table, LEFT_PADDING), collation.rules
    if model is not None and rules is not None:
        rules.require(layout, targets if rules.encoder_decoder else None)
        rules.require_safe_tokens(layout, table)
        if layout.has_padding and rules.task.is_causal and not stock_generate_takes_left_padding(model):
            warnings.warn(
                f"This batch is right for {rules.name}'s forward pass, but its generate reads the padding. "
                "Use hf_padkit.generate, which batches prompts of equal length for this model.",
                PadkitWarning,
                stacklevel=2,
            )
    elif collation.seems_an_encoder:
        warnings.warn(
            "This is an encoder's tokenizer, and encoders count positions in different ways, so the batch has no "
            "position_ids and may be wrong. Pass model= to have padkit measure what the model needs.",
            PadkitWarning,
            stacklevel=2,
        )
    return BatchEncoding(as_tensors(batch, "cpu" if model is None else device_of(model)))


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
