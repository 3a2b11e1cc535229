"""lm-evaluation-harness on padkit. The one module that uses HFLM's private names, since it overrides them."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteriaList

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.kept_scoring import kept_prefixes
from hf_padkit.engine.prefix_cache import PrefixCache
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.errors import PadkitError, PadkitWarning, how_to_install
from hf_padkit.generation.choosing.criteria import HostCriterion
from hf_padkit.generation.generating import Generation, generate
from hf_padkit.inference.inputs import without_length_limit
from hf_padkit.inference.scoring import Scoring, scoring_rules
from hf_padkit.inference.streaming import all_results
from hf_padkit.models.conditions import can_run_alone
from hf_padkit.models.introspection import is_encoder_decoder, unwrap
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.fields import IGNORED, Row

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.utils_hf import stop_sequences_criteria
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lm_eval":
        raise
    raise ImportError(f"This needs lm-eval. {how_to_install('lm-eval')}") from error

__all__ = ["PadkitLM"]

_TokenRequest = tuple[tuple[str, str] | None, list[int], list[int]]
"""The key for lm-eval's cache, the context and the continuation."""

# Enough for the planner to find what is shared, and few enough for an interrupted run to leave results in the cache.
_REQUESTS_AT_A_TIME = 2048


@register_model("padkit")
class PadkitLM(HFLM):  # type: ignore[misc]
    """lm-eval's `HFLM` with the same arguments. It gives what `HFLM` gives at batch size 1, in padkit's batches.

    Args:
        max_batch_tokens: The most positions in one pass.
        *arguments, **options: Those of `HFLM`. `batch_size` counts only for what is left to HFLM's own code: sharded
            and prompt-tuned models, a `softmax_dtype` other than float32, beam search, and a task's `max_length`.

    Raises:
        ImportError: On import, without the extra `lm-eval`.

    Example:
        >>> from lm_eval.api.instance import Instance
        >>> request = Instance("loglikelihood", {}, ("The baker opened the", " door"), 0)
        >>> [(logprob, is_greedy)] = PadkitLM(pretrained=model, tokenizer=tokenizer).loglikelihood([request])
        >>> is_greedy
        True
    """

    def __init__(self, *arguments: Any, max_batch_tokens: int | None = None, **options: Any) -> None:
        if max_batch_tokens is not None:
            require_whole_number("max_batch_tokens", max_batch_tokens, least=1)
        self.max_batch_tokens = max_batch_tokens
        self.prefix_cache = PrefixCache()
        self._handing_over: int | None = None
        super().__init__(*arguments, **options)

    @property
    def batch_size(self) -> int | str:
        return self._handing_over or self.batch_size_per_gpu

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        with self._in_batches_of(_REQUESTS_AT_A_TIME if self._scores_on_padkit() else None):
            return list(super().loglikelihood_rolling(requests, disable_tqdm))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        fits, texts = self._model_fits(), dict[int, str]()
        groups: dict[bool, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            groups[fits and self._takes_options(request.args[1])].append(number)
        for ours, numbers in groups.items():
            with self._in_batches_of(_REQUESTS_AT_A_TIME if ours else None):
                results = super().generate_until([requests[number] for number in numbers], disable_tqdm)
            texts.update(zip(numbers, results, strict=True))
        return [texts[number] for number in range(len(requests))]

    def tok_batch_encode(
        self,
        strings: list[str],
        padding_side: str = "left",
        left_truncate_len: int | None = None,
        truncation: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each string alone, since HFLM lets the first of a batch decide whether all get a BOS."""
        encode = super().tok_batch_encode
        rows = [encode([string], padding_side, left_truncate_len, truncation)[0][0].long() for string in strings]
        return (
            pad_sequence(rows, True, self.tokenizer.pad_token_id, padding_side),
            pad_sequence([torch.ones_like(row) for row in rows], True, 0, padding_side),
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[_TokenRequest], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if not self._scores_on_padkit():
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
        rows = [self._row_of(number, *request[1:]) for number, request in enumerate(requests)]
        answers: list[tuple[float, bool]] = []
        for start in range(0, len(requests), _REQUESTS_AT_A_TIME):
            part = slice(start, start + _REQUESTS_AT_A_TIME)
            try:
                answers += self._answers(rows[part])
            except PadkitError as refusal:
                _warn_of(refusal)
                with self._in_batches_of(1):
                    return answers + list(super()._loglikelihood_tokens(requests[start:], disable_tqdm))
            for (key, *_), answer in zip(requests[part], answers[part], strict=True):
                if key is not None:  # the windows of a text have none
                    self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def _row_of(self, number: int, context: list[int], continuation: list[int]) -> dict[str, list[int]]:
        """Cut as HFLM cuts it. A causal model never reads the last token, so its row may be one longer."""
        limit = self.max_length
        if not context or not 0 < len(continuation) <= limit:
            raise PadkitError(
                f"Request {number} has {len(context)} tokens of context and {len(continuation)} of continuation. Each "
                f"needs at least one, and the continuation at most max_length ({limit}). Mend the task's texts."
            )
        room = limit + 1 - len(continuation) if self.backend == "causal" else limit
        if len(context) > room:
            message = f"Contexts that do not fit max_length ({limit}) lose their beginning, as they do in HFLM."
            warnings.warn(message, PadkitWarning, stacklevel=1)
            context = context[-room:]
        if self.backend == "causal":
            return {"input_ids": context + continuation, "labels": [IGNORED] * len(context) + continuation}
        return {"input_ids": context, "labels": continuation}

    def _answers(self, rows: list[dict[str, list[int]]]) -> list[tuple[float, bool]]:
        model = unwrap(self.model)
        with self._precision():
            collation = without_length_limit(Collation(tokenizer=None).bound_to(model, scoring_rules(model)))
            options: Row = {"max_batch_tokens": self.max_batch_tokens, "prefix_cache": self._cache_if_usable()}
            scores = all_results(Scoring(model=model, collation=collation, without_last=True, **options), rows)
        return [(one.logprob, one.is_greedy) for one in scores]

    def _model_generate(self, context: torch.Tensor, max_length: int, stop: list[str], **options: Any) -> object:
        if self._handing_over is None:
            return super()._model_generate(context, max_length, stop, **options)
        masks, width = options.pop("attention_mask").bool(), context.shape[1]
        prompts = [row[mask] for row, mask in zip(context, masks, strict=True)]
        # HFLM counts an encoder's input against the new tokens, so there each length has a limit of its own.
        groups: dict[int, list[int]] = defaultdict(list)
        for number, prompt in enumerate(prompts):
            groups[0 if self.backend == "causal" else len(prompt)].append(number)
        sequences = _Sequences([[]] * len(prompts))
        for numbers in groups.values():
            own = [prompts[number] for number in numbers]
            try:
                new = self._new_tokens(own, max_length - width, stop, options)
            except PadkitError as refusal:
                _warn_of(refusal)
                new = [self._new_tokens_by_hflm(prompt, max_length - width, stop, options) for prompt in own]
            for number, tokens in zip(numbers, new, strict=True):
                sequences[number] = context[number].tolist() + tokens if self.backend == "causal" else tokens
        return sequences

    def _new_tokens(
        self, prompts: list[torch.Tensor], most: int, stop: list[str], options: dict[str, Any]
    ) -> list[list[int]]:
        """For an encoder-decoder model, they follow the decoder's first token, as in stock `generate`."""
        causal, defaults, tokenizer = self.backend == "causal", self.model.generation_config, self.tokenizer
        limit = (
            {"max_new_tokens": defaults.max_new_tokens or most} if causal else {"max_length": len(prompts[0]) + most}
        )
        options = {name: value for name, value in options.items() if name != "temperature" or options["do_sample"]}
        source_length = len(prompts[0])
        criterion = _Until(lambda at: stop_sequences_criteria(tokenizer, stop, at if causal else source_length, 1))
        with self._precision():
            results = generate(
                self.model,
                None,
                [prompt.tolist() for prompt in prompts],
                max_batch_tokens=self.max_batch_tokens,
                prefix_cache=self._cache_if_usable(),
                stopping_criteria=StoppingCriteriaList([criterion]),
                pad_token_id=tokenizer.pad_token_id,
                use_cache=True,
                **limit | options,
            )
        first = options.get("decoder_start_token_id", defaults.decoder_start_token_id)
        start = [] if causal else [defaults.bos_token_id if first is None else first]
        return [start + result.token_ids for result in cast(list[Generation], results)]

    def _new_tokens_by_hflm(
        self, prompt: torch.Tensor, most: int, stop: list[str], options: dict[str, Any]
    ) -> list[int]:
        ids = prompt[None]
        output = super()._model_generate(ids, len(prompt) + most, stop, attention_mask=torch.ones_like(ids), **options)
        return list(output[0, len(prompt) if self.backend == "causal" else 0 :].tolist())

    def _cache_if_usable(self) -> PrefixCache | None:
        """The user has asked for no cache, and so gets no warning where the model can have none."""
        model = unwrap(self.model)
        if self.backend != "causal" or rules_for(model, ()).length_faults:
            return None
        return self.prefix_cache if rules_for(model, [kept_prefixes]).verdict(kept_prefixes.name).safe else None

    def _model_fits(self) -> bool:
        adds_tokens = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        return (
            type(self)._model_call is HFLM._model_call
            and isinstance(self.model, torch.nn.Module)
            and can_run_alone(self.model)
            and not adds_tokens
            and is_encoder_decoder(unwrap(self.model)) == (self.backend == "seq2seq")
        )

    def _scores_on_padkit(self) -> bool:
        return self.softmax_dtype in (None, torch.float32) and self._model_fits()

    def _takes_options(self, options: dict[str, Any]) -> bool:
        """HFLM ends all of a prompt's beams or samples by the text of the first, which only its own loop does."""
        names, defaults = ("num_beams", "num_return_sequences"), self.model.generation_config
        return "max_length" not in options and all(options.get(n, getattr(defaults, n)) in (None, 1) for n in names)

    def _precision(self) -> AbstractContextManager[object]:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    @contextmanager
    def _in_batches_of(self, size: int | None) -> Iterator[None]:
        """HFLM's loops then hand over this many requests at a time. None leaves it at the user's `batch_size`."""
        before, self._handing_over = self._handing_over, size
        try:
            yield
        finally:
            self._handing_over = before


class _Sequences(list[list[int]]):
    """Stands in for the tensor that HFLM expects, whose padding some tokenizers would decode."""

    def tolist(self) -> list[list[int]]:
        return self


class _Until(HostCriterion):
    """It builds HFLM's criteria once it sees where the new tokens start. Each prompt gets a state of its own."""

    def __init__(self, criteria_from: Callable[[int], StoppingCriteriaList]) -> None:
        self.criteria_from = criteria_from
        self.criteria: StoppingCriteriaList | None = None

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        if self.criteria is None:
            self.criteria = self.criteria_from(input_ids.shape[1] - 1)
        stops: torch.Tensor = self.criteria(input_ids, scores)
        return stops


def _warn_of(refusal: PadkitError) -> None:
    warnings.warn(
        f"HFLM runs these requests one at a time, since padkit cannot: {refusal}", PadkitWarning, stacklevel=2
    )
