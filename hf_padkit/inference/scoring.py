"""`score` and `score_iter`: the log-likelihood of continuations, answers and whole texts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.batches.packing import PACKING_COLUMNS
from hf_padkit.compat.pickling import pickled_as_part_of
from hf_padkit.engine.kept_scoring import KEPT_SCORING, kept_prefixes
from hf_padkit.engine.likelihoods import Targets, label_logprobs, read_label_logits
from hf_padkit.engine.planner import inference_planner
from hf_padkit.engine.prefix_cache import PrefixCache, bind
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import runs_alone
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.engine.token_figures import TokenFigures
from hf_padkit.errors import PadkitError
from hf_padkit.inference.inputs import (
    by_input,
    checked_model,
    prepare_inputs,
    require_sizes,
    warn_of_unmasked_padding,
    window_size,
    without_length_limit,
)
from hf_padkit.inference.pass_work import PassWork, Prepared, Readout, Result
from hf_padkit.inference.results import Record
from hf_padkit.inference.streaming import Errors, all_results, streamed_results
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.sparse_head import Projection
from hf_padkit.rows.branches import BRANCH_COLUMNS
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.continuations import ContinuationEncoder
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import ADAPTER_COLUMN, IGNORED, LOSS_MASKS, Row
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.rows.ragged import is_single
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import Tokenizer
from hf_padkit.rows.windows.spans import windows_over


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True, eq=False)
class Score(Record):
    """How likely a model finds the scored tokens of one input.

    Attributes:
        logprob: The sum of `token_logprobs`.
        token_logprobs: A float32 tensor with the log-probability of each of `token_ids`.
        token_ids: The scored tokens.
        is_greedy: Whether each of them is the likeliest token at its place.
        top_token_ids, top_logprobs: With `top_logprobs=k`, the likeliest tokens at each place, as `[tokens, k]`.
        entropies: With `entropies=True`, the entropy in nats at each place.

    Example:
        >>> [result] = score(model, tokenizer, [("The baker opened the", " door")])
        >>> result.token_ids, result.is_greedy
        ([3420], True)
    """

    logprob: float
    token_logprobs: torch.Tensor
    token_ids: list[int]
    is_greedy: bool
    top_token_ids: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None
    entropies: torch.Tensor | None = None


def score(
    model: nn.Module,
    tokenizer: Tokenizer,
    inputs: Iterable[object],
    *,
    stride: int | None = None,
    requires_grad: bool = False,
    bitwise: bool = False,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    train_on: Literal["all", "last"] = "all",
    chat_template_kwargs: Mapping[str, object] | None = None,
    prefix_cache: PrefixCache | None = None,
    top_logprobs: int | None = None,
    entropies: bool = False,
) -> list[Score]:
    """One `Score` for each input, in order. Beginnings that inputs share are computed once.

    Of a pair `(context, continuation)`, it scores the continuation, with no end token. The two are texts, or ids, or
    a chat and the text of an answer. Of a row or a chat, it scores the tokens that `encode` labels. Of a text or a
    list of ids, it scores all but the first.

    Args:
        model: A causal or encoder-decoder language model, or a vision-language model.
        tokenizer: Its tokenizer or processor. May be None for token ids.
        inputs: Pairs, rows, chats, texts or lists of ids. One call may mix them.
        stride: Scores inputs of any length, in windows as long as the model's limit or `max_input_length` that move
            on by this many tokens. Each token is scored once.
        requires_grad: `token_logprobs` keep their graph, and stay on the model's device.
        truncation: Cuts inputs that are too long. A pair loses the beginning of its context.
        train_on: Which of the assistant's turns in a chat are scored: "all" or "last".
        prefix_cache: A `PrefixCache`, which serves and keeps the tokens before the scored ones.
        top_logprobs, entropies: Also gives this many of the likeliest tokens, and the entropy, at each scored token.
        bitwise, max_batch_tokens, accelerator, max_input_length, columns, chat_template_kwargs: As for `predict`.

    Returns:
        A `Score` for each input, in order.

    Raises:
        PadkitError: For a model that generates no text, an empty context or continuation, or an overlong input.

    Example:
        >>> door, cloud = score(model, tokenizer, [("The baker opened the", word) for word in (" door", " cloud")])
        >>> door.logprob > cloud.logprob
        True
    """
    _require_one_process_for_gradients(model, accelerator, requires_grad)
    _refuse_a_lone_pair(inputs)
    chats = ChatSettings(train_on, template_kwargs=chat_template_kwargs)
    work = Scoring(
        model=checked_model(model, tokenizer, keep_compiled=not bitwise),
        collation=Collation(tokenizer=tokenizer, columns=columns, chats=chats),
        stride=stride,
        requires_grad=requires_grad,
        bitwise=bitwise,
        max_batch_tokens=max_batch_tokens,
        truncation=truncation,
        max_input_length=max_input_length,
        prefix_cache=prefix_cache,
        figures=TokenFigures(True, top_logprobs, entropies),
    )
    return all_results(work, inputs, accelerator)


def score_iter(
    model: nn.Module,
    tokenizer: Tokenizer,
    inputs: Iterable[object],
    *,
    skip: Iterable[int] = (),
    errors: Errors = "raise",
    stride: int | None = None,
    requires_grad: bool = False,
    bitwise: bool = False,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    train_on: Literal["all", "last"] = "all",
    chat_template_kwargs: Mapping[str, object] | None = None,
    prefix_cache: PrefixCache | None = None,
    top_logprobs: int | None = None,
    entropies: bool = False,
) -> Iterator[tuple[int, Any]]:
    """As `score`, but hands over each result as soon as it is finished, and reads the inputs a few thousand ahead.

    Args:
        model, tokenizer, inputs, stride, requires_grad, bitwise, max_batch_tokens, accelerator: As for `score`.
        truncation, max_input_length, columns, train_on, chat_template_kwargs: As for `score`.
        prefix_cache, top_logprobs, entropies: As for `score`.
        skip, errors: As for `predict_iter`.

    Returns:
        An iterator of `(index, result)`, in the order of finishing.

    Raises:
        PadkitError: As `predict_iter`.

    Example:
        >>> dict(score_iter(model, tokenizer, [("The baker opened the", " door")]))[0].is_greedy
        True
    """
    _require_one_process_for_gradients(model, accelerator, requires_grad)
    _refuse_a_lone_pair(inputs)
    chats = ChatSettings(train_on, template_kwargs=chat_template_kwargs)
    work = Scoring(
        model=checked_model(model, tokenizer, keep_compiled=not bitwise),
        collation=Collation(tokenizer=tokenizer, columns=columns, chats=chats),
        stride=stride,
        requires_grad=requires_grad,
        bitwise=bitwise,
        max_batch_tokens=max_batch_tokens,
        truncation=truncation,
        max_input_length=max_input_length,
        prefix_cache=prefix_cache,
        figures=TokenFigures(True, top_logprobs, entropies),
    )
    return streamed_results(work, inputs, accelerator, skip, errors)


def scoring_rules(model: nn.Module) -> ModelRules:
    """Raises unless the model can be scored."""
    rules = rules_for(model, [runs_alone])
    if not rules.task.generates or rules.input_name != "input_ids":
        raise PadkitError(
            f"score takes a model that generates text, and {rules.name} is none. Load it with AutoModelForCausalLM or "
            "AutoModelForSeq2SeqLM, or use predict."
        )
    return rules


def _refuse_a_lone_pair(inputs: object) -> None:
    if isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], str):
        raise PadkitError(
            "This is one pair of a context and its continuation. Pass a list of inputs, even for one: [(context, "
            "continuation)]. For two separate texts, pass them in a list."
        )


def _require_one_process_for_gradients(model: nn.Module, accelerator: Accelerator | None, requires_grad: bool) -> None:
    if (
        requires_grad
        and isinstance(model, nn.Module)
        and (accelerator or is_sharded(model) or isinstance(model, nn.parallel.DistributedDataParallel))
    ):
        raise PadkitError(
            "With requires_grad=True, the processes would not share their gradients. Pass the plain model, without "
            "accelerator=, and average the gradients yourself."
        )


@dataclass(kw_only=True)
class Scorer(PassWork[Score, Result]):
    """It scores labelled rows, for `score` and `choose`."""

    stride: int | None = None
    requires_grad: bool = False
    without_last: bool = False
    """A decoder-only model never reads an example's last token, even if it could look ahead."""
    figures: TokenFigures = field(default_factory=partial(TokenFigures, True))

    def begin(self, total: int | None) -> None:
        require_sizes(
            max_input_length=self.max_input_length, max_batch_tokens=self.max_batch_tokens, stride=self.stride
        )
        if self.collation.rules is None:
            self.collation = self.collation.bound_to(self.model, scoring_rules(self.model))
        rules = self.collation.rules
        assert rules is not None
        bind(self.prefix_cache, self.model)
        self.figures.require_a_vocabulary_of(rules.logit_count)
        limit = min(filter(None, (self.max_input_length, rules.hard_limit)), default=None)
        prompt_reader = replace(self.collation.reader, use="prompt")
        self.continuations = ContinuationEncoder(prompt_reader, limit if self.truncation and not self.stride else None)
        self._window = window_size(self.model, self.collation, self.max_input_length) or 0
        if self.stride and rules.encoder_decoder:
            raise PadkitError("stride is for causal models. Pass truncation=True, or split the inputs.")
        if self.stride and self.stride >= self._window:
            raise PadkitError(
                f"stride is {self.stride}, and must be less than the window ({self._window or 'not known'}), so that "
                "every token has one before it. Pass a smaller stride, or set the window with max_input_length."
            )

    def windows_of(self, rows: Sequence[object], numbers: Sequence[int]) -> list[list[Example]]:
        """Gives the windows of each document. Without a stride, each has one."""
        if self.stride:
            examples = without_length_limit(self.collation).prepare(rows, numbers=numbers)
        else:
            limits: Row = {"truncation": self.truncation, "max_input_length": self.max_input_length}
            examples = prepare_inputs(self.collation, rows, numbers=numbers, **limits)
        examples = [one if one.keys().isdisjoint(LOSS_MASKS) else one.without(LOSS_MASKS) for one in examples]
        return [_windows_of(one, self._window, self.stride) if self.stride else [one] for one in examples]

    def readout_for(self, examples: Sequence[Example]) -> tuple[Readout[Score], Sequence[Example]]:
        options: Row = {"bitwise": self.bitwise, "requires_grad": self.requires_grad, "reads_few_logits": True}
        if self.prefix_cache is not None:
            options["preferred"] = {KEPT_SCORING: [kept_prefixes]}
        planner = inference_planner(self.model, self.collation, examples, self.max_batch_tokens, **options)
        rules = planner.rules
        if not rules.encoder_decoder:
            # No label is scored at the last token. Only a model that is proven causal gives the same without it.
            spares_last = self.without_last or (planner.choice.strategy.shares_prefixes and not rules.length_faults)
            examples = [_shifted(one, spares_last) for one in examples]
            planner = replace(planner, collation=replace(planner.collation, rules=replace(rules, shifts_labels=False)))
        return _Scores(self.model, planner, self.requires_grad, self.figures), examples


class Scoring(Scorer[Score]):
    def ready(self, rows: dict[int, object]) -> dict[int, Prepared[Score, Score]]:
        windows = self.windows_of(self._labelled(rows), list(rows))
        return {number: Prepared(own, _joined) for number, own in by_input(chain.from_iterable(windows)).items()}

    def results(self, ready: dict[int, Prepared[Score, Score]], *, streams: bool) -> Iterator[tuple[int, Score] | None]:
        """A stream's reader may call `backward` on each result, which would free a graph that others share."""
        for some in [dict([item]) for item in ready.items()] if streams and self.requires_grad else [ready]:
            yield from super().results(some, streams=streams)

    def _labelled(self, rows: dict[int, Any]) -> list[object]:
        """Gives inputs of every form as rows with `labels`, and with no column that the model does not take."""
        collation, labelled = self.collation, list[object]()
        pairs = self.continuations.rows({at: (row[0], [row[1]]) for at, row in rows.items() if _is_a_pair(row)})
        taken = {"input_ids", "attention_mask", "labels", *LOSS_MASKS, *collation.head.arguments}
        taken |= {*IMAGE_COLUMNS, ADAPTER_COLUMN, *PACKING_COLUMNS, *BRANCH_COLUMNS}
        read = collation.reader.read([pairs[at][0] if at in pairs else row for at, row in rows.items()], list(rows))
        warn_of_unmasked_padding(collation.reader.tokenizer, read, list(rows))
        for number, row in zip(rows, read, strict=True):
            if "labels" not in row and collation.task.feeds_a_decoder:
                raise PadkitError(f"Input {number} has no target to score. Pass a pair, or a row with both texts.")
            if "labels" not in row:
                row = row | {"labels": np.where(row.get("attention_mask", 1), row["input_ids"], IGNORED)}
            labelled.append({name: cell for name, cell in row.items() if name in taken})
        return labelled


@dataclass(frozen=True)
class _Scores(Readout[Score]):
    """Reads out a `Score` for each example. Their labels sit at the positions that score them."""

    requires_grad: bool
    figures: TokenFigures

    @property
    def uses_sparse_head(self) -> bool:
        return self.rules.sparse_head.safe

    def __call__(self, one: Pass) -> list[Score]:
        targets = Targets.of(one, shifted=False)
        with torch.set_grad_enabled(self.requires_grad):
            logprobs, likeliest = label_logprobs(self.model, self.rules, one, targets, self.figures)
            each = (logprobs if self.requires_grad else logprobs.cpu()).split(counts := targets.counts.tolist())
            parts = zip(each, torch.tensor(targets.tokens).split(counts), likeliest.cpu().split(counts), strict=True)
            return [
                _score(own[:, 0].clone(), tokens.tolist(), bool(greedy.all()), **self.figures.fields_of(own))
                for own, tokens, greedy in parts
            ]

    def outputs_of(self, single: Pass, *, sparse: bool) -> torch.Tensor:
        """Gives the logits that score the last labels, as many as one chunk holds."""
        targets = Targets.of(single, shifted=False)

        def read(head: Projection, states: torch.Tensor) -> torch.Tensor:
            positions = targets.among(len(states), single).positions[-head.rows_at_a_time :]
            return head.logits_of(states[torch.as_tensor(positions, device=states.device)])

        return read_label_logits(self.model, self.rules, single, read, sparse=sparse)

    def paired(
        self, batch: Pass, result: list[Score], place: int, alone: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first = len(result[place].token_ids) - len(alone)
        tokens = torch.tensor(result[place].token_ids[first:], dtype=torch.int64, device=alone.device)
        return result[place].token_logprobs[first:], alone.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _shifted(example: Example, spares_last: bool) -> Example:
    """With each label at the position that scores it."""
    shifted = example.part(slice(max(1, len(example["input_ids"]) - spares_last)))
    shifted["labels"] = np.append(example["labels"][1:], IGNORED)[: len(shifted["input_ids"])]
    return shifted


def _score(logprobs: torch.Tensor, tokens: list[int], is_greedy: bool, **figures: torch.Tensor) -> Score:
    return Score(float(logprobs.detach().cpu().sum(dtype=torch.float64)), logprobs, tokens, is_greedy, **figures)


def _joined(parts: list[Score]) -> Score:
    if len(parts) == 1:
        return parts[0]
    logprobs, tokens = torch.cat([part.token_logprobs for part in parts]), [t for part in parts for t in part.token_ids]
    names = parts[0].keys() & {"top_token_ids", "top_logprobs", "entropies"}
    figures = {name: torch.cat([part[name] for part in parts]) for name in names}
    return _score(logprobs, tokens, all(part.is_greedy for part in parts), **figures)


def _is_a_pair(row: object) -> bool:
    if not isinstance(row, tuple | list) or len(row) != 2 or (is_chat(row) and not isinstance(row[1], str)):
        return False
    return all(isinstance(part, str | Mapping) or not is_single(part) for part in row)


def _windows_of(example: Example, size: int, stride: int) -> list[Example]:
    length, windows = len(example["input_ids"]), []
    if length > size and IMAGES in example:
        raise PadkitError(f"Input {example.number} holds an image, which a window could split. Leave out stride.")
    for start, new, end in windows_over(length, size, size - stride):
        window = example.part(slice(start, end))
        window["labels"] = np.where(np.arange(start, end) < new, IGNORED, window["labels"])
        if (window["labels"] != IGNORED).any() or end == length:
            windows.append(window)
    return windows
