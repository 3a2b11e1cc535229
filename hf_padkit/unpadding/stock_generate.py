"""Hands a padded batch to Transformers' own `generate`, so that each row gets the tokens of its single run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from hf_padkit.batches.unbatching import Relayout, Unbatched, unbatch
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.errors import PadkitError
from hf_padkit.generation.options import end_tokens_in, option_of
from hf_padkit.generation.router import stock_generate_takes_left_padding
from hf_padkit.layout.record import Batch, Layout
from hf_padkit.models.introspection import is_encoder_decoder, pad_id_of
from hf_padkit.models.running_pass import running_with
from hf_padkit.rows.media.images import CROSS_MASK, is_image_field
from hf_padkit.unpadding.calls import CACHES, has_arguments_for_each_row, has_virtual_tokens
from hf_padkit.unpadding.in_place import InPlace

_PENALTY, _NGRAMS = transformers.RepetitionPenaltyLogitsProcessor, transformers.NoRepeatNGramLogitsProcessor
_MIN_LENGTH = transformers.MinLengthLogitsProcessor


def ids_in(call: Batch) -> torch.Tensor | None:
    ids: torch.Tensor | None = call.get("input_ids") if call.get("inputs") is None else call["inputs"]
    return ids


def prompts_in(model: PreTrainedModel, call: Batch) -> Unbatched | None:
    """Find each prompt's tokens. Without a mask, Transformers takes the pad id for padding, unless it also ends."""
    mask, ids, pad = call.get("attention_mask"), ids_in(call), option_of(model, call, "pad_token_id")
    if mask is None and ids is not None:
        is_padding = pad is not None and int(pad) not in end_tokens_in(option_of(model, call, "eos_token_id"))
        mask = ids != int(pad) if is_padding else torch.ones_like(ids)
    return unbatch({"attention_mask": mask}) if getattr(mask, "ndim", 0) == 2 else None


@dataclass(frozen=True)
class StockGenerate:
    """One call of a model's own `generate`."""

    model: PreTrainedModel
    generate: Callable[..., Any]
    call: Batch

    def run(self, prompts: Unbatched | None) -> Any:
        is_padded = prompts is not None and not prompts.real.all()
        if is_padded and (self._option("encoder_repetition_penalty") not in (None, 1) or self._bans_source_ngrams):
            raise self._refusal("its penalties on the prompt's tokens count the padding", "Leave those out")
        # An encoder is unpadded as in any call, and so are the steps behind virtual tokens, which only `forward` sees.
        sees_the_steps = is_padded and (is_encoder_decoder(self.model) or has_virtual_tokens(self.model))
        with running_with(in_stock_generate=True, bypasses_unpad=not sees_the_steps):
            if prompts is None or not is_padded or is_encoder_decoder(self.model):
                return self.generate(**self.call)
            return self._padded_on_the_left(prompts)

    @property
    def _bans_source_ngrams(self) -> bool:
        return bool(self._option("encoder_no_repeat_ngram_size"))

    def _padded_on_the_left(self, prompts: Unbatched) -> Any:
        # The probe would see PEFT's part in this call. Behind virtual tokens, `forward` judges each step instead.
        is_adapted = has_arguments_for_each_row(self.model) or has_virtual_tokens(self.model)
        if not is_adapted and not stock_generate_takes_left_padding(self.model):
            raise self._refusal("this model's own generate reads the padding", "Pass prompts of equal length")
        has_a_cache = any(self.call.get(name) is not None for name in CACHES)
        if not prompts.has_gaps and prompts.real[:, -1].all():
            return self.generate(**self._counting_no_padding(self.call, prompts))
        if has_a_cache and prompts.real[:, -1].all():
            InPlace(self.model, "it passes a cache", partial(rules_for, self.model)).require_safe(prompts)
            return self.generate(**self._counting_no_padding(self.call, prompts))
        if has_a_cache or self._option("output_attentions") or self._option("output_hidden_states"):
            raise self._refusal("the prompts must end in the last column", "Pad them on the left")
        layout = Layout.of("left", prompts.lengths, width=prompts.shape[-1])
        move, ids = Relayout(prompts, np.arange(len(prompts.real)), layout), ids_in(self.call)
        call = {name: self._moved(name, value, move) for name, value in self.call.items()}
        if call.get("attention_mask") is None and ids is not None:
            call["attention_mask"] = ids.new_tensor(layout.real)
        moved = Unbatched(prompts.shape, layout.real, prompts.starts)
        return _after_the_prompts(ids, self.generate(**self._counting_no_padding(call, moved)))

    def _moved(self, name: str, value: Any, move: Relayout) -> object:
        if not isinstance(value, torch.Tensor) or (is_image_field(name) and name != CROSS_MASK):
            return value
        if name == "position_ids":
            return move.positions_forth(value)
        filler = (pad_id_of(self.model) or 0) if name in ("inputs", "input_ids") else 0
        return move.forth(value, filler) if value.shape[:2] == move.batch.shape else value

    def _counting_no_padding(self, call: Batch, prompts: Unbatched) -> Batch:
        """Replace the limits and penalties that Transformers would apply to a row with its padding."""
        ids, steps, changes = ids_in(call), [], dict[str, object]()
        real = torch.as_tensor(prompts.real, device=self.model.device)
        rows = _Rows(real, 0 if ids is None else ids.shape[1])
        if (penalty := self._option("repetition_penalty")) not in (None, 1):
            steps.append(_PENALTY(penalty))
            changes["repetition_penalty"] = 1.0
        if size := self._option("no_repeat_ngram_size"):
            steps.append(_NGRAMS(size))
            changes["no_repeat_ngram_size"] = 0
        ends = end_tokens_in(self._option("eos_token_id"))
        if (least := self._option("min_length")) and ends and self._option("min_new_tokens") is None:
            steps.append(_MIN_LENGTH(least, sorted(ends), device=real.device))
            changes["min_length"] = 0
        if steps := [*steps, *(call.get("logits_processor") or ())]:
            changes["logits_processor"] = LogitsProcessorList(map(rows.without_padding, steps))
        if (most := self._option("max_length")) and self._option("max_new_tokens") is None:
            if (self._option("num_beams") or 1) > 1 or self._option("forced_eos_token_id") is not None or not ends:
                raise self._refusal("max_length counts the padding", "Pass max_new_tokens in its place")
            criteria = [*(call.get("stopping_criteria") or ()), partial(rows.reach, most)]
            changes["stopping_criteria"] = StoppingCriteriaList(criteria)
            changes["max_length"] = most + int(prompts.shape[-1] - prompts.lengths.min())
        return call | changes

    def _option(self, name: str) -> Any:
        return option_of(self.model, self.call, name)

    def _refusal(self, fault: str, remedy: str) -> PadkitError:
        return PadkitError(
            f"This call of {type(self.model).__name__}.generate must run in Transformers' own loop, where its padded "
            f"rows would differ from their single runs: {fault}. {remedy}, or call it with one row at a time."
        )


@dataclass(frozen=True)
class _Rows:
    """The prompts as the loop's processors and criteria see them: repeated for each beam or sample, and growing."""

    real: torch.Tensor
    prompt_width: int
    """The columns of the loop's ids that hold the prompts. There are none where those came as embeddings."""

    def without_padding(self, step: Any) -> Any:
        ways = {_PENALTY: self._penalised, _NGRAMS: self._without_ngrams, _MIN_LENGTH: self._too_short_to_end}
        is_plain = type(step) in ways and not getattr(step, "prompt_ignore_length", None)
        return partial(ways[type(step)], step) if is_plain else step

    def reach(self, length: int, ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return self._lengths(ids) >= length

    def _penalised(self, step: Any, ids: torch.Tensor, scores: torch.Tensor) -> Any:
        """A token is penalised once however often it occurs, so the padding repeats the row's last token."""
        return step(ids.where(self._real_among(ids), ids[:, -1:]), scores)

    def _without_ngrams(self, step: Any, ids: torch.Tensor, scores: torch.Tensor) -> Any:
        """The padding becomes a token beyond the vocabulary, which is part of no real n-gram."""
        size = scores.shape[1]
        return step(ids.where(self._real_among(ids), size), torch.nn.functional.pad(scores, (0, 1)))[:, :size]

    def _too_short_to_end(self, step: Any, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.where(self._lengths(ids)[:, None] < step.min_length, step(ids[:, :0], scores), scores)

    def _real_among(self, ids: torch.Tensor) -> torch.Tensor:
        real = self.real[:, self.real.shape[1] - self.prompt_width :].repeat_interleave(len(ids) // len(self.real), 0)
        return torch.nn.functional.pad(real.to(ids.device), (0, ids.shape[1] - self.prompt_width), value=True)

    def _lengths(self, ids: torch.Tensor) -> torch.Tensor:
        prompts = self.real.sum(1).repeat_interleave(len(ids) // len(self.real)).to(ids.device)
        return prompts + ids.shape[1] - self.prompt_width


def _after_the_prompts(ids: torch.Tensor | None, output: Any) -> Any:
    """Put the caller's own prompts back. A cache would have other columns than those, so none is returned."""
    sequences = getattr(output, "sequences", output)
    if ids is not None:
        sequences = torch.cat([ids.repeat_interleave(len(sequences) // len(ids), 0), sequences[:, ids.shape[1] :]], 1)
    if isinstance(output, torch.Tensor):
        return sequences
    return type(output)(
        **{name: value for name, value in output.items() if name not in CACHES} | {"sequences": sequences}
    )
