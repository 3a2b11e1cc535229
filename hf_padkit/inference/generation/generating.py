"""`generate`: for each prompt what stock `generate` gives it alone, in batches planned by length."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from hf_padkit.errors import PadkitError, PadkitWarning
from hf_padkit.inference.generation.cache_budget import cache_budget
from hf_padkit.inference.generation.options import Options
from hf_padkit.inference.generation.requests import Request, capture_requests
from hf_padkit.inference.generation.routes import PROBED_LENGTH, route_is_safe
from hf_padkit.inference.generation.shrinking_loop import cache_window, generate_shrinking
from hf_padkit.inference.generation.stock_loops import Samples, generate_alone, generate_padded
from hf_padkit.inference.prompts import is_plain, prepare_inputs
from hf_padkit.inference.workload import run_workload
from hf_padkit.models.anatomy import input_name_of, is_encoder_decoder, unwrap
from hf_padkit.models.locking import lock_of
from hf_padkit.models.probe.measuring import rules_for
from hf_padkit.models.probe.rules import ModelRules
from hf_padkit.models.restoring import evaluating
from hf_padkit.passes.choosing import own_pass, pace_of
from hf_padkit.planning.budget import Budget, Ints, require_whole_number
from hf_padkit.rows.tokenizing import Row

_STOCK_NEW_TOKENS = 20


@dataclass(frozen=True)
class Generation:
    text: str | None
    """The new tokens decoded, without special tokens. None where there is no tokenizer."""
    token_ids: list[int]
    """The new tokens, with the EOS if there was one."""
    finish_reason: Literal["eos", "stop", "length"]
    """An end token, a stop string or stopping criterion, or the limit on length."""


def generate(
    model: nn.Module,
    tokenizer: Any,
    prompts: Iterable[Any],
    *,
    max_batch_tokens: int | None = None,
    seed: int | Sequence[int] | None = None,
    accelerator: Any = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    **generate_kwargs: Any,
) -> list[Any]:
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
    room = 0 if is_encoder_decoder(model) else options["max_new_tokens"] or _STOCK_NEW_TOKENS
    _, rows = prepare_inputs(
        tokenizer,
        prompts,
        model,
        truncation=truncation,
        max_input_length=max_input_length,
        opens_answer=True,
        room=room,
    )
    if not rows:
        return []
    rules = rules_for(model)
    rows = [{"input_ids": row["input_ids"]} if is_plain(row) else row for row in rows]
    seeds = _seeds(seed, len(rows), samples=bool(options["do_sample"]))
    with lock_of(model), evaluating(model):
        if options.one_at_a_time or any(len(row) > 1 for row in rows):
            results = _one_at_a_time(model, rules, rows, seeds, options, accelerator)
            limits = [_most_new_tokens(rules, row, options) for row in rows]
        else:
            ids = [np.asarray(row["input_ids"]).tolist() for row in rows]
            requests = capture_requests(model, ids, seeds, options.arguments, rules.hard_limit)
            results = _in_batches(model, rules, requests, options, max_batch_tokens, accelerator)
            limits = [request.most_new_tokens for request in requests]
            _warn_of_hard_limit(requests, results, options)
    ends = options.end_tokens
    generations = [
        [_generation(tokens, limit, ends, tokenizer) for tokens in samples]
        for samples, limit in zip(results, limits, strict=True)
    ]
    return generations if (options["num_return_sequences"] or 1) > 1 else [samples[0] for samples in generations]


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
    model: nn.Module, rules: ModelRules, rows: list[Row], seeds: list[int | None], options: Options, accelerator: Any
) -> list[Samples]:
    def run(batch: list[int]) -> list[Samples]:
        with own_pass(model, rules, "left"), options.user_state.one_prompt():
            try:
                return [generate_alone(model, rows[batch[0]], seeds[batch[0]], options)]
            except ValueError as error:
                raise PadkitError(f"Prompt {batch[0]} cannot be generated with these options: {error}") from error

    lengths = np.array([len(row["input_ids"]) for row in rows])
    return run_workload(
        model, run, lengths, Budget(batch_size=1), pass_cost=0, classes=None, accelerator=accelerator, unit="prompt"
    )


def _in_batches(
    model: nn.Module,
    rules: ModelRules,
    requests: list[Request],
    options: Options,
    max_batch_tokens: int | None,
    accelerator: Any,
) -> list[Samples]:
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

    def run(batch: list[int]) -> list[Samples]:
        members = [options.user_state.starting(requests[index]) for index in batch]
        with own_pass(model, rules, "left"):
            if fast[batch[0]]:
                return generate_shrinking(model, rules, members)
            return generate_padded(model, rules, members, options)

    default, rows = cache_budget(model), requests[0].rows
    positions, batch_cost = default.positions, default.batch_cost
    if not fast.all():  # the stock loop prefills the padding too, and decodes finished rows
        pace = pace_of(model, rules)
        positions, batch_cost = min(positions, 8 * pace.tokens), 8 * pace.pass_cost
    return run_workload(
        model,
        run,
        lengths * rows,
        Budget(batch_size=max(1, default.rows // rows), max_tokens=max_batch_tokens or positions),
        pass_cost=batch_cost,
        classes=classes,
        accelerator=accelerator,
        unit="prompt",
    )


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


def _most_new_tokens(rules: ModelRules, row: Row, options: Options) -> int:
    start = 1 if rules.encoder_decoder else len(row["input_ids"])
    return int(options["max_new_tokens"] or (options["max_length"] or start + _STOCK_NEW_TOKENS) - start)


def _warn_of_hard_limit(requests: list[Request], results: list[Samples], options: Options) -> None:
    for number, (request, samples) in enumerate(zip(requests, results, strict=True)):
        allowed = request.criteria.max_length - len(request.start)
        unfinished = [tokens for tokens in samples if tokens[-1] not in options.end_tokens]
        if any(len(tokens) == request.most_new_tokens < allowed for tokens in unfinished):
            warnings.warn(
                f"Prompt {number} reached the model's hard limit after {request.most_new_tokens} of {allowed} new "
                'tokens, and ends with finish_reason "length". Shorten it, or pass truncation=True to leave room.',
                PadkitWarning,
                stacklevel=3,
            )
            return


def _generation(tokens: list[int], limit: int, ends: set[int], tokenizer: Any) -> Generation:
    text = None if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True)
    if tokens and tokens[-1] in ends:
        return Generation(text, tokens, "eos")
    return Generation(text, tokens, "length" if len(tokens) >= limit else "stop")
