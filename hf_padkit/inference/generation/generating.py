"""`generate`: for each prompt what stock `generate` gives it alone, in batches planned by length."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, overload

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.compat.pickling import pickled_as_part_of
from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.requests import Request, capture_requests
from hf_padkit.inference.generation.routes import PROBED_LENGTH, route_is_safe
from hf_padkit.inference.generation.shrinking_cache import cache_budget
from hf_padkit.inference.generation.shrinking_loop import cache_window, generate_shrinking
from hf_padkit.inference.generation.stock_loops import Samples, generate_alone, generate_padded
from hf_padkit.inference.inputs import prepare_inputs
from hf_padkit.models.anatomy import input_name_of, unwrap
from hf_padkit.models.probe import trials
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.restoring import evaluating, lock_of
from hf_padkit.passes.planner import Pass, Workload, pace_of
from hf_padkit.passes.runner import Runner, shared_inputs
from hf_padkit.planning.budget import Budget, Ints, require_whole_number
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.fields import Row
from hf_padkit.rows.tokenizing import Tokenizer

_STOCK_NEW_TOKENS = 20


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True)
class Generation:
    """What one prompt got."""

    text: str | None
    """The new tokens decoded, without special tokens. None where there is no tokenizer."""
    token_ids: list[int]
    """The new tokens, with the EOS if there was one."""
    finish_reason: Literal["eos", "stop", "length"]
    """An end token, a stop string or stopping criterion, or the limit on length."""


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
    **generate_kwargs: Any,
) -> list[Generation] | list[list[Generation]]:
    """Continues strings, chats or token ids, and returns one `Generation` for each, in order.

    With `num_return_sequences` above 1, each prompt gets a list of them. Other keywords are those of
    `model.generate`. `seed` is one integer, or one per prompt; a sample never depends on its batch.
    """
    model = unwrap(model)
    options = Options(model, tokenizer, generate_kwargs)
    if max_batch_tokens is not None:
        require_whole_number("max_batch_tokens", max_batch_tokens, least=1)
    if input_name_of(model) != "input_ids":
        raise PadkitError(
            f"generate takes text, but this model reads {input_name_of(model)}. Batch its inputs with "
            "UnifiedCollator(processor), and call model.generate."
        )
    if not (rows := shared_inputs(prompts, accelerator)):
        return []
    rules = rules_for(model, (*trials.PADDING, trials.left))
    room = 0 if rules.encoder_decoder else options["max_new_tokens"] or _STOCK_NEW_TOKENS
    chats = ChatSettings(continue_final_message=continue_final_message, template_kwargs=chat_template_kwargs)
    collation = Collation(tokenizer=tokenizer, use="prompt", columns=columns, chats=chats).bound_to(model, rules)
    examples = prepare_inputs(collation, rows, truncation=truncation, max_input_length=max_input_length, room=room)
    inputs = [{"input_ids": row["input_ids"]} if _is_plain(row) else row for row in examples]
    seeds = _seeds(seed, len(inputs), samples=bool(options["do_sample"]))
    runner = Runner(model, rules, infers=True)
    if options.one_at_a_time or any(len(row) > 1 for row in inputs):
        allowed = [_new_tokens_allowed(rules, row, options) for row in inputs]
        limits = [rules.most_new_tokens(len(row["input_ids"]), most) for row, most in zip(inputs, allowed, strict=True)]
        cuts = [limit if limit < most else None for limit, most in zip(limits, allowed, strict=True)]
        results = _one_at_a_time(runner, inputs, seeds, cuts, options, accelerator)
    else:
        with lock_of(model), evaluating(model):
            requests = capture_requests(model, rules, [row["input_ids"].tolist() for row in inputs], seeds, options)
        allowed = [request.criteria.max_length - len(request.start) for request in requests]
        limits = [request.most_new_tokens for request in requests]
        results = _in_batches(runner, requests, options, max_batch_tokens, accelerator)
    ends = options.end_tokens
    generations = [
        [_generation(tokens, limit, ends, tokenizer) for tokens in samples]
        for samples, limit in zip(results, limits, strict=True)
    ]
    _warn_of_hard_limit(generations, limits, allowed)
    return generations if (options["num_return_sequences"] or 1) > 1 else [samples[0] for samples in generations]


def _is_plain(row: Row) -> bool:
    """Whether a row holds nothing but its ids, a full mask and the token types that a single text gets."""
    defaults = {"attention_mask": 1, "token_type_ids": 0}
    return all(name == "input_ids" or (name in defaults and (row[name] == defaults[name]).all()) for name in row)


def _seeds(seed: int | Sequence[int] | None, count: int, *, samples: bool) -> list[int | None]:
    if seed is None and not samples:
        return [None] * count
    given: Any = int(torch.randint(2**62, ())) if seed is None else seed
    if isinstance(given, Integral):
        streams = (np.random.SeedSequence([int(given) % 2**64, index]) for index in range(count))
        return [int(stream.generate_state(1, np.uint64)[0]) for stream in streams]
    own = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(own, Sequence) or len(own) != count or not all(isinstance(one, Integral) for one in own):
        raise PadkitError(f"seed must be one integer, or a list of one integer for each of the {count} prompts.")
    return [int(one) for one in own]


def _one_at_a_time(
    runner: Runner,
    rows: Sequence[Row],
    seeds: list[int | None],
    cuts: list[int | None],
    options: Options,
    accelerator: Accelerator | None,
) -> list[Samples]:
    def decode(one: Pass) -> list[Samples]:
        [number] = one.numbers
        with options.user_state.one_prompt():
            try:
                return [generate_alone(runner.model, rows[number], seeds[number], options, cuts[number])]
            except ValueError as error:
                raise PadkitError(f"Prompt {number} cannot be generated with these options: {error}") from error

    work = _workload(np.array([len(row["input_ids"]) for row in rows]), Budget(batch_size=1), 0)
    return runner.results_in_order(work, decode, accelerator)


def _workload(lengths: Ints, budget: Budget, batch_cost: float, classes: Ints | None = None) -> Workload:
    """Its passes hold no tensors, since the decoding loops lay out each step themselves."""
    return Workload(
        lengths, budget, batch_cost, lambda group: Pass(group.tolist(), budget.positions(lengths[group])), classes
    )


def _in_batches(
    runner: Runner,
    requests: list[Request],
    options: Options,
    max_batch_tokens: int | None,
    accelerator: Accelerator | None,
) -> list[Samples]:
    model, rules = runner.model, runner.rules
    lengths = np.array([(len(request.prompt), request.most_new_tokens) for request in requests])
    several = len(requests) > 1
    shrinks = several and not options.needs_stock_loop and route_is_safe(model, "shrinking")
    # Past a window that the probe did not reach, only the model's own cache is known to be right.
    window = cache_window(model) if cache_window(model) >= PROBED_LENGTH else np.inf
    fast_until = min([window, *(fault.threshold for fault in rules.length_faults)]) if shrinks else 0
    fast = lengths[:, 0] + lengths[:, 1].max() <= fast_until
    classes = np.where(
        fast, -1, _stock_loop_classes(model, rules, lengths, options) if several and not fast.all() else 0
    )

    def decode(one: Pass) -> list[Samples]:
        members = [requests[index].starting(options.user_state) for index in one.numbers]
        if fast[one.numbers[0]]:
            return generate_shrinking(model, rules, members)
        return generate_padded(model, rules, members, options)

    default, rows = cache_budget(model), requests[0].rows
    positions, batch_cost = default.positions, default.batch_cost
    if not fast.all():  # the stock loop prefills the padding too, and decodes finished rows
        pace = pace_of(model, rules)
        positions, batch_cost = min(positions, 8 * pace.tokens), 8 * pace.pass_cost
    budget = Budget(batch_size=max(1, default.rows // rows), max_tokens=max_batch_tokens or positions)
    return runner.results_in_order(_workload(lengths * rows, budget, batch_cost, classes), decode, accelerator)


def _stock_loop_classes(model: nn.Module, rules: ModelRules, lengths: Ints, options: Options) -> Ints:
    prompts, new_tokens = lengths.T
    pads = route_is_safe(model, "padded")
    if not (pads or route_is_safe(model, "equal")) or any(fault.across_rows for fault in rules.length_faults):
        return np.arange(len(lengths))
    # Finished rows keep decoding here, so every row may grow by the batch's largest allowance.
    limits = [fault.threshold for fault in rules.length_faults]
    limits += [] if rules.encoder_decoder or rules.hard_limit is None else [rules.hard_limit]
    unpadded = (not pads) | (prompts + new_tokens.max() > min(limits, default=np.inf))
    beams = (options["num_beams"] or 1) > 1
    keys = np.stack([np.where(unpadded, prompts, 0), new_tokens * beams], axis=1)
    return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)


def _new_tokens_allowed(rules: ModelRules, row: Row, options: Options) -> int:
    start = 1 if rules.encoder_decoder else len(row["input_ids"])
    return int(options["max_new_tokens"] or (options["max_length"] or start + _STOCK_NEW_TOKENS) - start)


def _warn_of_hard_limit(generations: list[list[Generation]], limits: list[int], allowed: list[int]) -> None:
    for number, (samples, limit, most) in enumerate(zip(generations, limits, allowed, strict=True)):
        if limit < most and any(sample.finish_reason == "length" for sample in samples):
            warnings.warn(
                f"Prompt {number} reached the model's hard limit after {limit} of {most} new tokens, and ends with "
                'finish_reason "length". Shorten it, or pass truncation=True to leave room.',
                PadkitWarning,
                stacklevel=3,
            )
            return


def _generation(tokens: list[int], limit: int, ends: set[int], tokenizer: Tokenizer) -> Generation:
    text = None if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True)
    if tokens and tokens[-1] in ends:
        return Generation(text, tokens, "eos")
    return Generation(text, tokens, "length" if len(tokens) >= limit else "stop")
