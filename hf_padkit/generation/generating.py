"""`generate` and `generate_iter`: for each prompt what stock `generate` gives it alone."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.compat.pickling import pickled_as_part_of
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.prefix_cache import PrefixCache, bind
from hf_padkit.engine.probe import trials
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.runner import Plan, run_plans
from hf_padkit.engine.token_figures import TokenFigures
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.generation.adapters import ADAPTER_NAMES, AdapterSwitch, require_adapter
from hf_padkit.generation.decoding import Step
from hf_padkit.generation.jobs import Figures, Job
from hf_padkit.generation.options import Options, RowWithOptions
from hf_padkit.generation.requests import STOCK_NEW_TOKENS, Request
from hf_padkit.generation.router import Router
from hf_padkit.inference.inputs import checked_model, prepare_inputs, require_sizes
from hf_padkit.inference.results import Record
from hf_padkit.inference.streaming import Errors, all_results, streamed_results
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import head_of, input_name_of, is_encoder_decoder, task_of
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import INPUT_NAMES, Row
from hf_padkit.rows.media.vision import reads_images
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tokenizing import Tokenizer, text_part


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True)
class Generation(Record):
    """What one prompt got.

    Attributes:
        text: What the new tokens add to the decoded prompt, without special tokens. None where there is no tokenizer.
        token_ids: The new tokens, with the EOS if there was one.
        finish_reason: "eos" for an end token, "stop" for a stop string or criterion, or "length".
        logprobs: With `logprobs=True`, the model's own log-probability of each token, before any processor.
        top_token_ids, top_logprobs: With `top_logprobs=k`, the model's own `k` likeliest tokens at each step.
        entropies: With `entropies=True`, the entropy in nats of the model's own distribution at each step.

    Example:
        >>> [result] = generate(model, tokenizer, ["The baker opened the"], max_new_tokens=2)
        >>> result.text, result.token_ids, result.finish_reason
        (' door to', [3420, 284], 'length')
    """

    text: str | None
    token_ids: list[int]
    finish_reason: Literal["eos", "stop", "length"]
    logprobs: list[float] | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    entropies: list[float] | None = None


Result = Generation | list[Generation]


@overload
def generate(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Iterable[object],
    *,
    num_return_sequences: Literal[1] | None = None,
    **options: Any,
) -> list[Generation]: ...
@overload
def generate(
    model: nn.Module, tokenizer: Tokenizer, prompts: Iterable[object], *, num_return_sequences: int, **options: Any
) -> list[Generation] | list[list[Generation]]: ...
def generate(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Iterable[object],
    *,
    max_batch_tokens: int | None = None,
    seed: int | Sequence[int] | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    logprobs: bool = False,
    bitwise: bool = False,
    prefix_cache: PrefixCache | None = None,
    top_logprobs: int | None = None,
    entropies: bool = False,
    **generate_kwargs: Any,
) -> list[Any]:
    """Continues each prompt as `model.generate` would continue it alone.

    Args:
        model: A causal or encoder-decoder language model, a vision-language model, or a speech model like Whisper.
        tokenizer: Its tokenizer or processor. May be None for token ids.
        prompts: Texts, chats, token ids, clips or rows. A row may bring `max_new_tokens`, `generation_kwargs` and
            `adapter_names`.
        max_batch_tokens: The most prompt and new tokens that run at once. By default, what fits the device.
        seed: One integer, or one for each prompt. A sample never depends on its batch.
        accelerator: Shares the prompts between its processes. Each must pass them all, and each gets all results.
        truncation: Cuts a prompt that is too long, and leaves room for the new tokens.
        max_input_length: The most tokens that a prompt may have.
        columns: Your own name for each usual column, as in `{"prompt": "question"}`.
        continue_final_message: Continues a chat's last message, which must be the assistant's.
        chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.
        logprobs, top_logprobs, entropies: Fill in the fields of those names. `top_logprobs` says how many.
        prefix_cache: A `PrefixCache`, from which each prompt goes on, and which then keeps it with its new tokens.
        bitwise: Makes each result the same to the last bit in any batch, also in half precision.
        **generate_kwargs: The options of `model.generate`. `adapter_names` has a PEFT adapter's name for each prompt.

    Returns:
        A `Generation` for each prompt, in order. With `num_return_sequences` above 1, a list of them for each.

    Raises:
        PadkitError: For an option that cannot be honoured, or a prompt that is empty, too long or fails.

    Example:
        >>> results = generate(model, tokenizer, ["The baker opened the", "Hi"], max_new_tokens=9, stop_strings=["kit"])
        >>> results[0].text
        ' door to the kitchen'
    """
    chats = ChatSettings(continue_final_message=continue_final_message, template_kwargs=chat_template_kwargs)
    collation = Collation(tokenizer=tokenizer, use="prompt", columns=columns, chats=chats)
    figures = TokenFigures(logprobs, top_logprobs, entropies)
    settings = max_batch_tokens, seed, truncation, max_input_length, figures, bitwise, prefix_cache
    return all_results(
        Generating(checked_model(model, tokenizer), collation, generate_kwargs, *settings), prompts, accelerator
    )


def generate_iter(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Iterable[object],
    *,
    skip: Iterable[int] = (),
    errors: Errors = "raise",
    max_batch_tokens: int | None = None,
    seed: int | Sequence[int] | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    logprobs: bool = False,
    bitwise: bool = False,
    prefix_cache: PrefixCache | None = None,
    top_logprobs: int | None = None,
    entropies: bool = False,
    **generate_kwargs: Any,
) -> Iterator[tuple[int, Any]]:
    """As `generate`, but hands over each result as soon as it is finished, and reads the prompts a few thousand ahead.

    Args:
        model, tokenizer, prompts, max_batch_tokens, seed, accelerator, truncation: As for `generate`.
        max_input_length, columns, continue_final_message, chat_template_kwargs: As for `generate`.
        logprobs, top_logprobs, entropies, prefix_cache, bitwise, **generate_kwargs: As for `generate`.
        skip: The indices of prompts that are done already. The others keep their indices and their seeded samples.
        errors: With "yield", a prompt that cannot be read or generated gives a `PadkitError` in place of its result.

    Returns:
        An iterator of `(index, result)`, in the order of finishing. Between results the model is as you left it.

    Raises:
        PadkitError: As `generate`. A prompt that fails while generating is named after the others have been yielded.

    Example:
        >>> prompts = ["Hi", "The baker opened the"]
        >>> for index, result in generate_iter(model, tokenizer, prompts, skip={0}, max_new_tokens=1):
        ...     print(index, result.text)
        1  door
    """
    chats = ChatSettings(continue_final_message=continue_final_message, template_kwargs=chat_template_kwargs)
    collation = Collation(tokenizer=tokenizer, use="prompt", columns=columns, chats=chats)
    figures = TokenFigures(logprobs, top_logprobs, entropies)
    settings = max_batch_tokens, seed, truncation, max_input_length, figures, bitwise, prefix_cache
    work = Generating(checked_model(model, tokenizer), collation, generate_kwargs, *settings)
    return streamed_results(work, prompts, accelerator, skip, errors)


class _Ready(NamedTuple):
    request: Request
    router: Router
    adapter: AdapterSwitch
    goes_on_a_text: bool


@dataclass
class Generating:
    model: nn.Module
    collation: Collation
    given: Row
    max_batch_tokens: int | None = None
    seed: Any = None
    truncation: bool = False
    max_input_length: int | None = None
    figures: TokenFigures = field(default_factory=TokenFigures)
    bitwise: bool = False
    prefix_cache: PrefixCache | None = None

    def __post_init__(self) -> None:
        self.tokenizer = text_part(self.collation.tokenizer)
        self.adapters = self.given.pop(ADAPTER_NAMES, None)
        self.options = Options(self.model, self.tokenizer, self.given)
        require_sizes(max_batch_tokens=self.max_batch_tokens, max_input_length=self.max_input_length)
        bind(self.prefix_cache, self.model)
        self.figures.require_a_vocabulary_of(head_of(self.model).label_count or 0)
        self.reads_text = input_name_of(self.model) == "input_ids"
        if input_name_of(self.model) not in INPUT_NAMES:
            raise PadkitError(f"generate takes text or sound, but this model reads {input_name_of(self.model)}.")
        self.seed = self.seed.tolist() if hasattr(self.seed, "tolist") else self.seed
        self.warned = False
        self._routers: dict[str | None, Router] = {}
        self._audit: Audit | None = None

    @property
    def reads_media(self) -> bool:
        return not self.reads_text or reads_images(self.collation.tokenizer)

    def size_of(self, ready: _Ready) -> int:
        return ready.request.positions

    def failure_message(self, number: int, cause: str) -> str:
        return f"Prompt {number} cannot be generated with these options: {cause}"

    def begin(self, total: int | None) -> None:
        if not isinstance(self.seed, Integral | None):
            is_a_list = isinstance(self.seed, Sequence) and all(isinstance(seed, Integral) for seed in self.seed)
            if not is_a_list or total not in (None, len(self.seed)):
                raise PadkitError(
                    f"seed must be one integer, or a list of one integer for each of the {total} prompts."
                )
        if self.adapters is not None:
            is_a_list = isinstance(self.adapters, Sized) and not isinstance(self.adapters, str)
            if not is_a_list or total not in (None, len(self.adapters)):
                raise PadkitError(f"{ADAPTER_NAMES} must be a list of one name for each of the {total} prompts.")
            self.adapters = list(self.adapters)

    def ready(self, rows: dict[int, object]) -> dict[int, _Ready]:
        by_adapter: dict[str | None, dict[int, RowWithOptions]] = defaultdict(dict)
        for number, row in rows.items():
            split = self.options.split_off(row, number, self._options_implied_by(row, number))
            by_adapter[self._adapter_of(number, split)][number] = split
        ready = {}
        for name, its_rows in by_adapter.items():
            with (adapter := AdapterSwitch(self.model, name)).switched_on():
                router = self._routers[name] = self._routers.get(name) or self._new_router()
                for request in router.ready(self._requests(its_rows, router)):
                    goes_on = self._goes_on_a_text(router, its_rows[request.number].prompt, request.number)
                    ready[request.number] = _Ready(request, router, adapter, goes_on)
        return ready

    def results(self, ready: dict[int, _Ready], *, streams: bool) -> Iterator[tuple[int, Result | Exception] | None]:
        """After a mismatch, a stream goes on with its unfinished prompts, and a whole call starts again."""
        left, user_state = dict(ready), self.options.user_state

        def plan_for_the_rest(adapter: AdapterSwitch, router: Router) -> Plan[Step]:
            requests = [prompt.request for prompt in left.values() if prompt.adapter is adapter]
            return router.plan(requests, self._current_audit(streams=streams))

        try:
            while left:
                first = next(iter(left.values()))
                for outcome in first.adapter.during(run_plans(partial(plan_for_the_rest, first.adapter, first.router))):
                    if outcome is None and not streams:
                        left.update(ready)
                    for job in outcome[1].finished if outcome else ():
                        if streams or job.error:
                            user_state.show()
                        prompt = left.pop(job.request.number)
                        yield job.request.number, job.error or self.result_of(job, prompt.goes_on_a_text)
                    yield None
        finally:
            user_state.show()

    def _current_audit(self, *, streams: bool) -> Audit | None:
        if self._audit:
            self._audit.look_at_the_model()
        # Every pass of a sharded model is a collective, and the other processes may have other prompts.
        elif not is_sharded(self.model):
            self._audit = Audit(self.model, every_call=True, streams=streams)
        return self._audit

    def _options_implied_by(self, prompt: object, number: int) -> Row:
        """A chat's answer ends where `encode` teaches it to, and a translation begins with its row's language."""
        if self.tokenizer is None or not self.reads_text or isinstance(prompt, str):
            return {}
        reader = self._reader
        row = reader.as_row(prompt, number)
        if is_encoder_decoder(self.model):
            return reader.languages.options_for(row, number)
        stops = set() if "eos_token_id" in self.given else set(reader.stop_tokens_of(row, number))
        ends = self.options.end_tokens
        return {"eos_token_id": [*sorted(ends), *sorted(stops - ends)]} if stops - ends else {}

    @cached_property
    def _reader(self) -> RowReader:
        return replace(self.collation, task=task_of(self.model), head=head_of(self.model)).reader

    def _goes_on_a_text(self, router: Router, prompt: object, number: int) -> bool:
        """Return False where the new tokens begin a text of their own, as a chat's answer or a translation does."""
        if router.rules.encoder_decoder or not self.reads_text or self.tokenizer is None:
            return False
        reader = router.collation.reader
        shape = reader.shape_of(reader.as_row(prompt, number))
        is_a_chat = shape is not None and reader.form_of(shape) in ("chat", "instruction")
        return not is_a_chat or reader.chats.continue_final_message

    def _adapter_of(self, number: int, row: RowWithOptions) -> str | None:
        name: str | None = row.adapter
        if name is None and self.adapters is not None:
            if number >= len(self.adapters):
                raise PadkitError(f"Prompt {number} has no adapter. Give {ADAPTER_NAMES} a name for each prompt.")
            name = self.adapters[number]
        if name is not None:
            require_adapter(self.model, name, number)
        return name

    def _new_router(self) -> Router:
        # Reading the prompts needs the model's limits, which a single run shows. Each route asks for its own trials.
        rules = rules_for(self.model, [trials.runs_alone])
        collation = self.collation.bound_to(self.model, rules)
        return Router(self.model, rules, collation, self.max_batch_tokens, self.bitwise, self.prefix_cache)

    def _requests(self, rows: dict[int, RowWithOptions], router: Router) -> list[Request]:
        needs_room = self.truncation and not router.rules.encoder_decoder
        by_room, requests = defaultdict(list), []
        for number, row in rows.items():
            room = (row.max_new_tokens or row.options["max_new_tokens"] or STOCK_NEW_TOKENS) if needs_room else 0
            by_room[room, None if self.reads_text else number].append(number)  # clips may differ in their shapes
        for (room, _), numbers in by_room.items():
            examples = prepare_inputs(
                router.collation,
                [rows[number].prompt for number in numbers],
                truncation=self.truncation,
                max_input_length=self.max_input_length,
                room=room,
                numbers=numbers,
            )
            requests += [self._request(at, rows[at], example) for at, example in zip(numbers, examples, strict=True)]
        return requests

    def _request(self, number: int, row: RowWithOptions, example: Example) -> Request:
        prompt, seed = example["input_ids"].tolist() if self.reads_text else [], self._seed_of(number, row.options)
        return Request(number, prompt, row.options, row.max_new_tokens, _extras_of(example), seed, self.figures)

    def _seed_of(self, number: int, options: Options) -> int | None:
        if self.seed is None and options["do_sample"]:
            self.seed = int(torch.randint(2**62, ()))
        if self.seed is None:
            return None
        if isinstance(self.seed, Integral):
            return int(np.random.SeedSequence([int(self.seed) % 2**64, number]).generate_state(1, np.uint64)[0])
        if number >= len(self.seed):
            raise PadkitError(f"Prompt {number} has no seed. Pass one integer, or one for each prompt.")
        return int(self.seed[number])

    def result_of(self, job: Job, goes_on_a_text: bool) -> Result:
        before = job.request.prompt if goes_on_a_text else []
        samples = [self._generation(job, before, *sample) for sample in zip(job.tokens, job.figures, strict=True)]
        return samples if job.request.options.samples > 1 else samples[0]

    def _generation(self, job: Job, before: list[int], tokens: list[int], figures: Figures) -> Generation:
        request, reason = job.request, "length" if len(tokens) >= job.request.max_new_tokens else "stop"
        reason = "eos" if tokens and tokens[-1] in request.options.end_tokens else reason
        if reason == "length" and request.max_new_tokens < request.allowed and not self.warned:
            self.warned = True
            warnings.warn(
                f"Prompt {request.number} reached the model's hard limit after {request.max_new_tokens} of "
                f'{request.allowed} new tokens, and ends with finish_reason "length". Shorten it, or pass '
                "truncation=True to leave room.",
                PadkitWarning,
                stacklevel=5,
            )
        is_a_templates_stop = reason == "eos" and tokens[-1] not in self.options.end_tokens
        words = tokens[:-1] if is_a_templates_stop else tokens  # such a token need not be marked as special
        text = None if self.tokenizer is None else _added_text(self.tokenizer, before, words)
        asked = self.figures.fields_of(torch.tensor(figures)) if figures else {}
        asked = {name: values.tolist() for name, values in asked.items()}
        asked |= {"logprobs": [row[0] for row in figures]} if self.figures.logprobs else {}
        return Generation(text, tokens, reason, **asked)  # type: ignore[arg-type]


def _added_text(tokenizer: Tokenizer, before: list[int], tokens: list[int]) -> str:
    """SentencePiece drops the space of a text's first token, so the new tokens are decoded after the prompt."""
    prompt, whole = (str(tokenizer.decode(ids, skip_special_tokens=True)) for ids in (before, before + tokens))
    return whole[len(prompt) :] if whole.startswith(prompt) else str(tokenizer.decode(tokens, skip_special_tokens=True))


def _extras_of(example: Example) -> Row:
    """Return nothing where the example holds only ids, a full mask and the token types that a single text gets."""
    defaults = {"attention_mask": 1, "token_type_ids": 0}
    plain = all(
        name == "input_ids" or (name in defaults and (example[name] == defaults[name]).all()) for name in example
    )
    return {} if plain else example
