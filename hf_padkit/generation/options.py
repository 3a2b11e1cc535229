"""Sorts the options of `generate`: those that can be batched, those that need one prompt at a time, and refusals."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any

from torch import nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList, StopStringCriteria

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.generation.adapters import ADAPTER_NAMES
from hf_padkit.generation.user_state import UserState
from hf_padkit.layout.record import Batch
from hf_padkit.models.introspection import core_of, takes
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.tokenizing import Tokenizer

_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states")
_INPUTS = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids", "encoder_outputs")
_REFUSED = {
    **dict.fromkeys(_OUTPUTS, "its results hold the tokens, the text and why they stopped"),
    **dict.fromkeys((*_INPUTS, "cache", "past_key_values", "cache_params"), "it builds each batch from the prompts"),
    **dict.fromkeys(("return_token_timestamps", "return_segments"), "its results have no place for them"),
    "streamer": "prompts do not run in order",
    "synced_gpus": "processes run different batches",
    "token_healing": "it would rewrite the prompt, and results hold the new tokens alone",
}
_ONE_AT_A_TIME = (
    "assistant_model",
    "assistant_early_exit",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "max_time",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "use_mtp",
)
# Other libraries have these options.
_OTHER_NAMES = {
    "batch_size": "Leave it out: padkit makes the batches, and max_batch_tokens= limits their size.",
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "Pass max_new_tokens=."),
    **dict.fromkeys(("stop", "stop_sequences"), "Pass stop_strings=, a list of texts."),
    "stop_token_ids": "Pass eos_token_id=, a list of ids.",
    "n": "Pass num_return_sequences=.",
}
_UNREAD_COLUMNS = {
    **{
        name: f'Put it into a column `generation_kwargs`, as in {{"{name}": ..., "do_sample": True}}.'
        for name in ("temperature", "top_p", "top_k", "min_p")
    },
    **{
        name: f'Put it into a column `generation_kwargs`, as in {{"{name}": ...}}.'
        for name in ("do_sample", "repetition_penalty", "stop_strings")
    },
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "Rename it to `max_new_tokens`."),
    "stop": 'Put it into a column `generation_kwargs`, as in {"stop_strings": [...]}.',
    "seed": "Pass seed=, a list with one for each prompt.",
}
_ROW_OPTIONS = {"max_new_tokens", "generation_kwargs", ADAPTER_NAMES}
_FOR_TEMPLATES = ("enable_thinking", "reasoning_effort", "tools", "documents", "chat_template")
_ARGUMENTS = ("generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_GREEDY = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "use_cache": True}
GREEDY_TO_THE_END = _GREEDY | dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"))
"""padkit's own checks generate with these options, whatever the model's defaults are."""


@dataclass(frozen=True)
class RowWithOptions:
    prompt: object
    """The row without its own options."""
    options: "Options"
    max_new_tokens: int | None = None
    adapter: Any = None


class Options:
    """The generation options of one group of prompts."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, given: Batch, call: "Options | None" = None) -> None:
        self._core, self._made_from = core_of(model), (model, tokenizer, given)
        self._unread: set[str] = set()
        self._of_rows: dict[str, Options] = {}
        self._stop_criteria: dict[str, StopStringCriteria] = call._stop_criteria if call else {}
        if not isinstance(self._core, GenerationMixin):
            raise PadkitError(
                f"{type(self._core).__name__} cannot generate. Load the model with AutoModelForCausalLM or "
                "AutoModelForSeq2SeqLM."
            )
        self._given = {name: value for name, value in given.items() if name not in _REFUSED}
        if name := refused_option_in(given):
            raise PadkitError(f"generate does not take {name}: {_REFUSED[name]}. Call model.generate for that.")
        for name in given.keys() - vars(GenerationConfig()).keys() - {"tokenizer"}:
            if name in _OTHER_NAMES and name not in signature(self._core.forward).parameters:
                raise PadkitError(f"generate does not take {name}. {_OTHER_NAMES[name]}")
            if (name in _FOR_TEMPLATES or _template_reads(tokenizer, name)) and not takes(model, name):
                raise PadkitError(
                    f"{name} is an option of the chat template, not of the model. Pass it as "
                    f"chat_template_kwargs={{{name!r}: {given[name]!r:.60}}}."
                )
        if self["cache_implementation"] == "paged":
            raise PadkitError('generate does not take cache_implementation="paged", which ignores some options.')
        self.users_steps = [*(given.get("logits_processor") or []), *(given.get("stopping_criteria") or [])]
        self.user_state: UserState = call.user_state if call else UserState()
        self.state_holders = self.user_state.holders_within([*self.users_steps, given.get("prefix_allowed_tokens_fn")])
        # The model's own defaults may ask for outputs that nobody would receive.
        self.unreturned_outputs = [name for name in _OUTPUTS if self[name]]
        self._given |= dict.fromkeys(self.unreturned_outputs, False)
        if stop_strings := self["stop_strings"]:
            if tokenizer is None:
                raise PadkitError("stop_strings need a tokenizer. Pass one, or stop on token ids with eos_token_id.")
            # Built here because Transformers hands no tokenizer to a custom decoding function.
            if repr(stop_strings) not in self._stop_criteria:
                self._stop_criteria[repr(stop_strings)] = StopStringCriteria(tokenizer, stop_strings)
            criteria = [*(given.get("stopping_criteria") or []), self._stop_criteria[repr(stop_strings)]]
            self._given |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        if "assistant_tokenizer" in given:
            self._given["tokenizer"] = tokenizer

    def __getitem__(self, name: str) -> Any:
        return option_of(self._core, self._given, name)

    def split_off(self, row: object, number: int, implied: Batch) -> RowWithOptions:
        """`implied` are options that follow from the prompt, and give way to the row's own."""
        for name in sorted(row.keys() & _UNREAD_COLUMNS.keys() - self._unread) if isinstance(row, Mapping) else ():
            if row[name] is not None:  # type: ignore[index]
                self._unread.add(name)
                message = f"Prompt {number} has a column `{name}`, which generate does not read. "
                warnings.warn(message + _UNREAD_COLUMNS[name], PadkitWarning, stacklevel=2)
        if not isinstance(row, Mapping) or not row.keys() & _ROW_OPTIONS:
            return RowWithOptions(row, self._changed_by(implied) if implied else self)
        try:
            changes = implied | _options_in(row.get("generation_kwargs"))
            changes |= {name: row[name] for name in ("max_new_tokens", ADAPTER_NAMES) if row.get(name) is not None}
            most, adapter = _limit_in(changes.pop("max_new_tokens", None)), _name_in(changes.pop(ADAPTER_NAMES, None))
            options = self._changed_by(changes) if changes else self
        except (ValueError, TypeError) as error:
            raise PadkitError(f"Prompt {number} has options of its own that cannot be used: {error}") from error
        prompt = {name: cell for name, cell in row.items() if name not in _ROW_OPTIONS}
        return RowWithOptions(prompt, options, most, adapter)

    def _changed_by(self, changes: Batch) -> "Options":
        """Rows that change the same options in the same way get one object, and so share their processors' calls."""
        if (key := json.dumps(changes, sort_keys=True, default=id)) not in self._of_rows:
            model, tokenizer, given = self._made_from
            overruled = {"max_new_tokens": None} if "max_length" in changes else {}
            self._of_rows[key] = Options(model, tokenizer, given | overruled | changes, self)
        return self._of_rows[key]

    @property
    def arguments(self) -> Batch:
        return dict(self._given)

    @cached_property
    def end_tokens(self) -> set[int]:
        return end_tokens_in(self["eos_token_id"])

    @cached_property
    def one_at_a_time(self) -> bool:
        """Whether only stock `generate` on a single prompt can honour these options."""
        known = {*vars(GenerationConfig()), *_ARGUMENTS}
        return (
            any(self[name] is not None and self[name] is not False for name in _ONE_AT_A_TIME)
            or any(name not in known and value is not None for name, value in self._given.items())
            or self["guidance_scale"] not in (None, 1)
            or (self["num_beam_groups"] or 1) > 1
            or ((self["num_beams"] or 1) > 1 and bool(self["do_sample"]))
            or bool(self["prefill_chunk_size"] and self._core.config.is_encoder_decoder)
            or type(self._core).generate is not GenerationMixin.generate
        )

    @cached_property
    def needs_stock_loop(self) -> bool:
        """Whether the options choose a search or a cache that only Transformers' own loops have."""
        # Transformers builds a plain cache where a model's own defaults say "hybrid".
        plain_cache = self["cache_implementation"] in (None, "dynamic") or (
            self["cache_implementation"] == "hybrid" and "cache_implementation" not in self._given
        )
        return bool(
            self.beams > 1
            or not plain_cache
            or self["prefill_chunk_size"]
            or self._given.get("use_cache") is False
            or self["watermarking_config"]
        )

    @cached_property
    def ties_samples_together(self) -> bool:
        """Whether a processor may hold something for each of a prompt's samples, so that none can leave early."""
        penalty = self["encoder_repetition_penalty"] not in (None, 1)
        return bool(self.users_steps or self["prefix_allowed_tokens_fn"] or penalty or self["watermarking_config"])

    @cached_property
    def beams(self) -> int:
        return int(self["num_beams"] or 1)

    @cached_property
    def samples(self) -> int:
        return int(self["num_return_sequences"] or 1)


def option_of(model: nn.Module, given: Batch, name: str) -> Any:
    """Return an option's value, from the arguments, the config among them, or the model's defaults."""
    if name in given:
        return given[name]
    values = (getattr(config, name, None) for config in (given.get("generation_config"), model.generation_config))
    return next((value for value in values if value is not None), None)


def end_tokens_in(eos_token_id: Any) -> set[int]:
    ends = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)


def refused_option_in(given: Batch) -> str | None:
    values = {name: given.get(name, getattr(given.get("generation_config"), name, None)) for name in _REFUSED}
    return next((name for name, value in values.items() if value is not None and value is not False), None)


def _limit_in(cell: Any) -> int | None:
    most: int | None = cell.item() if hasattr(cell, "item") else cell
    most = int(most) if isinstance(most, float) and most.is_integer() else most  # a column with gaps
    if most is not None:
        require_whole_number("max_new_tokens", most, least=1)
    return most


def _name_in(cell: object) -> object:
    """PEFT takes a list with a name for each row, so a row may hold a list of one."""
    return cell[0] if isinstance(cell, list | tuple) and len(cell) == 1 else cell


def _options_in(cell: object) -> Batch:
    """A Dataset gives a null for each option that only other rows have."""
    if isinstance(cell, str):
        with suppress(ValueError):
            cell = json.loads(cell or "{}")
    if cell is not None and not isinstance(cell, Mapping):
        raise PadkitError(f'`generation_kwargs` is {cell!r:.60}. Give it a dict, such as {{"temperature": 0.7}}.')
    given = {name: value for name, value in (cell or {}).items() if value is not None}
    return {name: _number_for(name, value) if type(value) in (int, float) else value for name, value in given.items()}


def _number_for(name: str, value: float) -> float:
    """Transformers insists on floats, and JSON writes 2.0 as 2. pandas writes the 2 of a column with gaps as 2.0."""
    if re.search("temperature|penalty|_p$|cutoff|scale", name):
        return float(value)
    return int(value) if value % 1 == 0 else value


def _template_reads(tokenizer: Tokenizer, name: str) -> bool:
    return (
        re.search(rf"\b{re.escape(name)} is (not )?defined", str(getattr(tokenizer, "chat_template", ""))) is not None
    )
