"""`score`: the log-likelihood of continuations, answers and whole texts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.collate.packing import PACKING_COLUMNS
from hf_padkit.compat.pickling import pickled_as_part_of
from hf_padkit.errors import PadkitError
from hf_padkit.inference.inputs import by_input, prepare_inputs
from hf_padkit.layout.record import as_tensors
from hf_padkit.models.conditions import is_sharded
from hf_padkit.models.introspection import device_of, setting_of, unwrap
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.sparse_head import Projection, read_logits
from hf_padkit.passes.inference_passes import InferencePlan, results_in_order
from hf_padkit.passes.likelihoods import Targets, label_logprobs
from hf_padkit.passes.planner import inference_planner
from hf_padkit.passes.runner import shared_inputs
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.probe.choice import choose_strategy
from hf_padkit.probe.saving_trials import sparse_head
from hf_padkit.rows.answers import encode_continuations
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.fields import ADAPTER_COLUMN, IGNORED, LOSS_MASKS
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.rows.media.images import IMAGES
from hf_padkit.rows.ragged import is_single
from hf_padkit.rows.shapes import is_chat
from hf_padkit.rows.tokenizing import Tokenizer, length_limit
from hf_padkit.rows.windows.spans import windows_over
from hf_padkit.strategies.strategy import Needs, Pass


@pickled_as_part_of("hf_padkit")
@dataclass(frozen=True, eq=False)
class Score:
    """How likely a model finds the scored tokens of one input.

    Attributes:
        logprob: The sum of `token_logprobs`.
        token_logprobs: A float32 tensor with the log-probability of each of `token_ids`.
        token_ids: The scored tokens.
        is_greedy: Whether each of them is the likeliest token at its place.

    Example:
        >>> [result] = score(model, tokenizer, [("The baker opened the", " door")])
        >>> result.token_ids, result.is_greedy
        ([3420], True)
    """

    logprob: float
    token_logprobs: torch.Tensor
    token_ids: list[int]
    is_greedy: bool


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
) -> list[Score]:
    """One `Score` for each input, in order. Beginnings that inputs share are computed once.

    Of a pair `(context, continuation)`, as texts or as ids, it scores the continuation, with no end token. Of a row
    or a chat, it scores the tokens that `encode` labels. Of a text or a list of ids, it scores all but the first.

    Args:
        model: A causal or encoder-decoder language model, or a vision-language model.
        tokenizer: Its tokenizer or processor. May be None for token ids.
        inputs: Pairs, rows, chats, texts or lists of ids. One call may mix them.
        stride: Scores inputs of any length, in windows as long as the model's limit or `max_input_length` that move
            on by this many tokens. Each token is scored once.
        requires_grad: `token_logprobs` keep their graph, and stay on the model's device.
        truncation: Cuts inputs that are too long. A pair loses the beginning of its context.
        train_on: Which of the assistant's turns in a chat are scored: "all" or "last".
        bitwise, max_batch_tokens, accelerator, max_input_length, columns: As for `predict`.

    Returns:
        A `Score` for each input, in order.

    Raises:
        PadkitError: For a model that generates no text, an empty context or continuation, or an overlong input.

    Example:
        >>> door, cloud = score(model, tokenizer, [("The baker opened the", word) for word in (" door", " cloud")])
        >>> door.logprob > cloud.logprob
        True
    """
    if requires_grad and (accelerator or is_sharded(model) or isinstance(model, nn.parallel.DistributedDataParallel)):
        raise PadkitError(
            "With requires_grad=True, the processes would not share their gradients. Pass the plain model, without "
            "accelerator=, and average the gradients yourself."
        )
    if not (rows := shared_inputs(inputs, accelerator)):
        return []
    model = unwrap(model, keep_compiled=not bitwise)
    rules = scoring_rules(model)
    collation = Collation(tokenizer=tokenizer, columns=columns, chats=ChatSettings(train_on)).bound_to(model, rules)
    limit = min(filter(None, (max_input_length, rules.hard_limit)), default=None)
    rows = _labelled(collation, rows, limit if truncation and stride is None else None)
    if stride is None:
        examples = prepare_inputs(collation, rows, truncation=truncation, max_input_length=max_input_length)
    else:
        limit = limit or setting_of(model, "max_position_embeddings") or length_limit(collation.reader.tokenizer)
        examples = _in_windows(collation, rules, rows, limit, stride)
    examples = [one if one.keys().isdisjoint(LOSS_MASKS) else one.without(LOSS_MASKS) for one in examples]
    scores = scores_of(model, collation, examples, max_batch_tokens, accelerator, requires_grad, bitwise=bitwise)
    return [_joined(own) for own in by_input(examples, scores)]


def scoring_rules(model: nn.Module) -> ModelRules:
    """Raises unless the model can be scored."""
    rules = choose_strategy(model, Needs(uneven=False), also=[sparse_head]).rules
    if not rules.task.generates or rules.input_name != "input_ids":
        raise PadkitError(
            f"score takes a model that generates text, and {rules.name} is none. Load it with AutoModelForCausalLM or "
            "AutoModelForSeq2SeqLM, or use predict."
        )
    return rules


def scores_of(
    model: nn.Module,
    collation: Collation,
    examples: Sequence[Example],
    max_batch_tokens: int | None,
    accelerator: Accelerator | None = None,
    requires_grad: bool = False,
    *,
    without_last: bool = False,
    bitwise: bool = False,
) -> list[Score]:
    """With `without_last`, a decoder-only model never reads an example's last token, even if it could look ahead."""

    def plan() -> InferencePlan[Score]:
        options = {"bitwise": bitwise, "requires_grad": requires_grad}
        planner, own = inference_planner(model, collation, examples, max_batch_tokens, **options), examples
        rules = planner.rules
        if not rules.encoder_decoder:
            # No label is scored at the last token. Only a model that is proven causal gives the same without it.
            spares_last = without_last or (planner.choice.strategy.shares_prefixes and not rules.length_faults)
            own = [_shifted(one, spares_last) for one in examples]
            planner = replace(planner, collation=replace(planner.collation, rules=replace(rules, shifts_labels=False)))
        return InferencePlan(planner, planner.workload(own, range(len(own))), _Scores(model, rules, requires_grad))

    return results_in_order(model, plan, accelerator)


@dataclass(frozen=True)
class _Scores:
    """Reads out a `Score` for each example. Their labels sit at the positions that score them."""

    model: nn.Module
    rules: ModelRules
    requires_grad: bool

    @property
    def uses_sparse_head(self) -> bool:
        return self.rules.sparse_head.safe

    def __call__(self, one: Pass) -> list[Score]:
        targets = Targets.of(one, shifted=False)
        with torch.set_grad_enabled(self.requires_grad):
            logprobs, likeliest = label_logprobs(self.model, self.rules, one, targets)
            each = (logprobs if self.requires_grad else logprobs.cpu()).split(counts := targets.counts.tolist())
            parts = zip(each, torch.tensor(targets.tokens).split(counts), likeliest.cpu().split(counts), strict=True)
            return [_score(own.clone(), tokens.tolist(), bool(greedy.all())) for own, tokens, greedy in parts]

    def alone(self, single: Pass, *, sparse: bool) -> torch.Tensor:
        """Gives the logits that score the last labels, as many as one chunk holds."""
        targets = Targets.of(single, shifted=False)

        def read(head: Projection, states: torch.Tensor) -> torch.Tensor:
            positions = targets.among(len(states), single).positions[-head.rows_at_a_time :]
            return head.logits_of(states[torch.as_tensor(positions, device=states.device)])

        inputs = {name: value for name, value in single.inputs.items() if name != "labels"}
        return read_logits(self.model, self.rules, as_tensors(inputs, device_of(self.model)), read, sparse=sparse)

    def paired(self, single: Pass, result: Score, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        first = len(result.token_ids) - len(alone)
        tokens = torch.tensor(result.token_ids[first:], dtype=torch.int64, device=alone.device)
        return result.token_logprobs[first:], alone.log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _shifted(example: Example, spares_last: bool) -> Example:
    """With each label at the position that scores it."""
    shifted = example.part(slice(max(1, len(example["input_ids"]) - spares_last)))
    shifted["labels"] = np.append(example["labels"][1:], IGNORED)[: len(shifted["input_ids"])]
    return shifted


def _score(logprobs: torch.Tensor, tokens: list[int], is_greedy: bool) -> Score:
    return Score(float(logprobs.detach().cpu().sum(dtype=torch.float64)), logprobs, tokens, is_greedy)


def _joined(parts: list[Score]) -> Score:
    if len(parts) == 1:
        return parts[0]
    logprobs, tokens = torch.cat([part.token_logprobs for part in parts]), [t for part in parts for t in part.token_ids]
    return _score(logprobs, tokens, all(part.is_greedy for part in parts))


def _labelled(collation: Collation, rows: list[object], limit: int | None) -> list[object]:
    """Inputs of every form as rows with `labels`, and with no column that the model does not take."""
    reader, has_decoder = collation.reader, collation.task.feeds_a_decoder
    pairs = {number: row for number, row in enumerate(rows) if _is_a_pair(row)}
    encoded = encode_continuations(reader.tokenizer, pairs, limit, as_targets=has_decoder)
    taken, labelled = {"input_ids", "attention_mask", "labels", *LOSS_MASKS, *collation.head.arguments}, list[object]()
    taken |= {*IMAGE_COLUMNS, ADAPTER_COLUMN, *PACKING_COLUMNS}
    for number, row in enumerate(reader.read([encoded.get(at, row) for at, row in enumerate(rows)], range(len(rows)))):
        if "labels" not in row and has_decoder:
            raise PadkitError(f"Input {number} has no target to score. Pass a pair, or a row that holds both texts.")
        if "labels" not in row:
            row = row | {"labels": np.where(row.get("attention_mask", 1), row["input_ids"], IGNORED)}
        labelled.append({name: cell for name, cell in row.items() if name in taken})
    return labelled


def _is_a_pair(row: object) -> bool:
    if not isinstance(row, tuple | list) or len(row) != 2 or is_chat(row):
        return False
    return all(isinstance(part, str) or not is_single(part) for part in row)


def _in_windows(
    collation: Collation, rules: ModelRules, rows: list[object], size: int | None, stride: int
) -> list[Example]:
    require_whole_number("stride", stride, least=1)
    if rules.encoder_decoder:
        raise PadkitError("stride is for causal models. Pass truncation=True, or split the inputs.")
    if size is None or stride >= size:
        raise PadkitError(
            f"stride is {stride}, and must be less than the window ({size or 'not known'}), so that every token has "
            "one before it. Pass a smaller stride, or set the window with max_input_length."
        )
    unlimited = replace(collation, rules=replace(rules, hard_limit=None))
    windows = [window for example in unlimited.prepare(rows) for window in _windows_of(example, size, stride)]
    for window, following in pairwise(windows):
        if IMAGES in window and window.number == following.number:
            raise PadkitError(f"Input {window.number} holds an image, which a window could split. Leave out stride.")
    return windows


def _windows_of(example: Example, size: int, stride: int) -> Iterator[Example]:
    for start, new, end in windows_over(length := len(example["input_ids"]), size, size - stride):
        window = example.part(slice(start, end))
        window["labels"] = np.where(np.arange(start, end) < new, IGNORED, window["labels"])
        if (window["labels"] != IGNORED).any() or end == length:
            yield window
