"""Sorts the options of `generate`: those that can be batched, those that need one prompt at a time, and refusals."""

import re
from typing import Any

from torch import nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList, StopStringCriteria

from hf_padkit.errors import PadkitError
from hf_padkit.inference.generation.user_state import UserState
from hf_padkit.layout.record import Batch
from hf_padkit.models.anatomy import core_of, takes
from hf_padkit.rows.tokenizing import Tokenizer

_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states")
_INPUTS = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids", "encoder_outputs")
_REFUSED = {
    **dict.fromkeys(_OUTPUTS, "its results hold the tokens, the text and why they stopped"),
    **dict.fromkeys((*_INPUTS, "cache", "past_key_values", "cache_params"), "it builds each batch from the prompts"),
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
_FOR_TEMPLATES = ("enable_thinking", "reasoning_effort", "tools", "documents", "chat_template")
_ARGUMENTS = ("generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


class Options:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer, given: Batch) -> None:
        self._core = core_of(model)
        if not isinstance(self._core, GenerationMixin):
            raise PadkitError(
                f"{type(self._core).__name__} cannot generate. Load the model with AutoModelForCausalLM or "
                "AutoModelForSeq2SeqLM."
            )
        self._given = {name: value for name, value in given.items() if name not in _REFUSED}
        for name, reason in _REFUSED.items():
            value = given.get(name, getattr(given.get("generation_config"), name, None))
            if value is not None and value is not False:
                raise PadkitError(f"generate does not take {name}: {reason}. Call model.generate for that.")
        for name in given.keys() - vars(GenerationConfig()).keys() - {"tokenizer"}:
            if (name in _FOR_TEMPLATES or _template_reads(tokenizer, name)) and not takes(model, name):
                raise PadkitError(
                    f"{name} is an option of the chat template, not of the model. Pass it as "
                    f"chat_template_kwargs={{{name!r}: {given[name]!r:.60}}}."
                )
        if self["cache_implementation"] == "paged":
            raise PadkitError('generate does not take cache_implementation="paged", which ignores some options.')
        self._own_steps = [*(given.get("logits_processor") or []), *(given.get("stopping_criteria") or [])]
        self.user_state = UserState(self._own_steps)
        # The model's own defaults may ask for outputs that nobody would receive.
        self._given |= {name: False for name in _OUTPUTS if self[name]}
        if stop_strings := self["stop_strings"]:
            if tokenizer is None:
                raise PadkitError("stop_strings need a tokenizer. Pass one, or stop on token ids with eos_token_id.")
            # Built here because Transformers hands no tokenizer to a custom decoding function.
            criteria = [*(given.get("stopping_criteria") or []), StopStringCriteria(tokenizer, stop_strings)]
            self._given |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        if "assistant_tokenizer" in given:
            self._given["tokenizer"] = tokenizer

    def __getitem__(self, name: str) -> Any:
        """An option's value, from the arguments, the config among them, or the model's defaults."""
        if name in self._given:
            return self._given[name]
        values = (
            getattr(config, name, None)
            for config in (self._given.get("generation_config"), self._core.generation_config)
        )
        return next((value for value in values if value is not None), None)

    @property
    def arguments(self) -> Batch:
        return dict(self._given)

    @property
    def end_tokens(self) -> set[int]:
        ends = self["eos_token_id"]
        ends = ends.tolist() if hasattr(ends, "tolist") else ends
        return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)

    @property
    def one_at_a_time(self) -> bool:
        """Whether only stock `generate` on a single prompt can honour these options."""
        known = {*vars(GenerationConfig()), *_ARGUMENTS}
        return (
            any(self[name] is not None and self[name] is not False for name in _ONE_AT_A_TIME)
            or any(name not in known and value is not None for name, value in self._given.items())
            or self["guidance_scale"] not in (None, 1)
            or (self["num_beam_groups"] or 1) > 1
            or ((self["num_beams"] or 1) > 1 and bool(self["do_sample"]))
            or type(self._core).generate is not GenerationMixin.generate
        )

    @property
    def needs_stock_loop(self) -> bool:
        """Whether the options choose a search or a cache that only Transformers' own loops have."""
        # These may hold something for each of a prompt's samples, so none of them can leave the batch early.
        ties_samples_together = (
            self._own_steps or self["prefix_allowed_tokens_fn"] or self["encoder_repetition_penalty"] not in (None, 1)
        )
        return bool(
            (self["num_beams"] or 1) > 1
            or self["cache_implementation"]
            or self["prefill_chunk_size"]
            or self._given.get("use_cache") is False
            or self["watermarking_config"]
            or ((self["num_return_sequences"] or 1) > 1 and ties_samples_together)
        )


def _template_reads(tokenizer: Tokenizer, name: str) -> bool:
    return (
        re.search(rf"\b{re.escape(name)} is (not )?defined", str(getattr(tokenizer, "chat_template", ""))) is not None
    )
