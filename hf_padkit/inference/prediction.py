"""`predict` and `predict_iter`: one unpadded tensor per input, as each gets alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.batches.collation import Collation
from hf_padkit.engine.planner import inference_planner
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.inputs import ProbeInputs
from hf_padkit.engine.probe.trials import causal, runs_alone
from hf_padkit.errors import PadkitError
from hf_padkit.inference.inputs import (
    by_input,
    checked_model,
    prepare_inputs,
    require_sizes,
    window_size,
    without_length_limit,
)
from hf_padkit.inference.outputs import Output, Outputs
from hf_padkit.inference.pass_work import PassWork, Prepared
from hf_padkit.inference.streaming import Errors, all_results, streamed_results
from hf_padkit.inference.windowing import Windowing, pooled_over_windows
from hf_padkit.layout.pooling import Pooling, checked_pooling
from hf_padkit.models.introspection import setting_of
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.running_pass import running_with
from hf_padkit.planning.budget import require_whole_number
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.field_table import Example
from hf_padkit.rows.ragged import is_single
from hf_padkit.rows.tokenizing import Tokenizer

_MOST_TOKENS_AWAITING_THEIR_INPUT = 16384


def predict(
    model: nn.Module,
    tokenizer: Tokenizer,
    inputs: Iterable[object],
    *,
    output: Output = "logits",
    pooling: Pooling | None = None,
    normalize: bool = False,
    bitwise: bool = False,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    overlap: int | None = None,
    layer: int | Sequence[int] | None = None,
    add_generation_prompt: bool | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
) -> list[torch.Tensor]:
    """Runs the model over texts, pairs, chats, token ids or encoded rows, in the fastest safe batches.

    Args:
        model: Any Transformers model of text, images beside text, or speech.
        tokenizer: Its tokenizer or processor. May be None for token ids.
        inputs: A list, a Dataset, a DataFrame or a dict of columns.
        output: "logits", or "hidden_states" for the last layer's states, as a model without a head gives.
        pooling: Reduces each input's tokens to one vector: "mean", "max", "last", or "first", also called "cls".
        normalize: Scales each vector to length 1.
        bitwise: Makes each result the same to the last bit in any batch, also in half precision.
        max_batch_tokens: The most positions in one pass. By default, what is fastest on the device.
        accelerator: Shares the inputs between its processes. Each must pass them all, and each gets all results.
        truncation: Cuts an input that is too long.
        max_input_length: The most tokens that an input may have.
        columns: Your own name for each usual column, as in `{"text": "review"}`.
        overlap: Runs inputs of any length, in windows as long as the model's limit or `max_input_length` that have
            this many tokens in common. Each token gets its result from the window where it is farthest from a cut,
            or has the most context in a causal model. A classifier's result is the mean over the windows. Each
            window holds the whole first text of a pair.
        layer: With `output="hidden_states"`, an index into Transformers' `hidden_states`: 0 for the embeddings, -1
            for the last layer. A list takes them all in one pass, and adds a first axis for the layers.
        add_generation_prompt: Opens the assistant's turn after each chat, so that the last logits predict the
            answer. By default a chat gets it unless it ends in an answer.
        chat_template_kwargs: Options for the chat template, such as `{"enable_thinking": False}`.

    Returns:
        One CPU tensor for each input, in order and without padding: `[tokens, ...]`, unless it is pooled or classified.

    Raises:
        PadkitError: For an input that is empty, too long or unreadable, or one that does not fit in memory alone.

    Example:
        >>> vectors = predict(model, tokenizer, ["Hi", "The baker opened the"], output="hidden_states", pooling="mean")
        >>> torch.stack(vectors).shape
        torch.Size([2, 768])
    """
    chats = ChatSettings(template_kwargs=chat_template_kwargs, add_generation_prompt=add_generation_prompt)
    work = Prediction(
        model=_plain_model(model, tokenizer, bitwise),
        collation=Collation(tokenizer=tokenizer, use="run", columns=columns, chats=chats),
        output=output,
        pooling=pooling,
        normalize=normalize,
        overlap=overlap,
        layer=layer,
        bitwise=bitwise,
        max_batch_tokens=max_batch_tokens,
        truncation=truncation,
        max_input_length=max_input_length,
    )
    return all_results(work, inputs, accelerator)


def predict_iter(
    model: nn.Module,
    tokenizer: Tokenizer,
    inputs: Iterable[object],
    *,
    skip: Iterable[int] = (),
    errors: Errors = "raise",
    output: Output = "logits",
    pooling: Pooling | None = None,
    normalize: bool = False,
    bitwise: bool = False,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    truncation: bool = False,
    max_input_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    overlap: int | None = None,
    layer: int | Sequence[int] | None = None,
    add_generation_prompt: bool | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
) -> Iterator[tuple[int, Any]]:
    """As `predict`, but hands over each result as soon as it is finished, and reads the inputs a few thousand ahead.

    Args:
        model, tokenizer, inputs, output, pooling, normalize, bitwise, max_batch_tokens, accelerator: As for `predict`.
        truncation, max_input_length, columns, overlap, layer: As for `predict`.
        add_generation_prompt, chat_template_kwargs: As for `predict`.
        skip: The indices of inputs that are done already. The others keep their indices.
        errors: With "yield", an input that cannot be read or run gives a `PadkitError` in place of its result.

    Returns:
        An iterator of `(index, result)`, in the order of finishing. Between results the model is as you left it.

    Raises:
        PadkitError: For wrong arguments, at the call. With `errors="raise"`, for an input that cannot be read when it
            is reached, and for one that fails in the model after the others have been yielded.

    Example:
        >>> for index, result in predict_iter(model, tokenizer, ["", "Hi"], pooling="last", errors="yield"):
        ...     print(index, type(result).__name__)
        0 PadkitError
        1 Tensor
    """
    chats = ChatSettings(template_kwargs=chat_template_kwargs, add_generation_prompt=add_generation_prompt)
    work = Prediction(
        model=_plain_model(model, tokenizer, bitwise),
        collation=Collation(tokenizer=tokenizer, use="run", columns=columns, chats=chats),
        output=output,
        pooling=pooling,
        normalize=normalize,
        overlap=overlap,
        layer=layer,
        bitwise=bitwise,
        max_batch_tokens=max_batch_tokens,
        truncation=truncation,
        max_input_length=max_input_length,
    )
    return streamed_results(work, inputs, accelerator, skip, errors)


def _plain_model(model: nn.Module, tokenizer: Tokenizer, bitwise: bool) -> nn.Module:
    if type(model).__module__.startswith(("sentence_transformers.", "transformers.pipelines.")):
        raise PadkitError(
            f"predict takes a Transformers model, and this is a {type(model).__name__}. Call hf_padkit.unpad on it "
            "and go on using it as before, which keeps its own pooling and its cut of long texts."
        )
    return checked_model(model, tokenizer, keep_compiled=not bitwise)


@dataclass(kw_only=True)
class Prediction(PassWork[torch.Tensor, torch.Tensor]):
    output: Output = "logits"
    pooling: Pooling | None = None
    normalize: bool = False
    overlap: int | None = None
    layer: int | Sequence[int] | None = None
    share_prefixes: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.output not in get_args(Output):
            raise PadkitError(f'There is no output called {self.output!r}. Use "logits" or "hidden_states".')
        self.pooling = None if self.pooling is None else checked_pooling(self.pooling)
        require_sizes(max_input_length=self.max_input_length, max_batch_tokens=self.max_batch_tokens)
        if self.overlap is not None:
            require_whole_number("overlap", self.overlap, least=0)
        if self.layer is not None:
            layers: list[Any] = [self.layer] if is_single(self.layer) else list(self.layer)  # type: ignore[arg-type]
            are_whole = all(isinstance(layer, Integral) and not isinstance(layer, bool) for layer in layers)
            if not (layers and are_whole) or self.output != "hidden_states":
                raise PadkitError(
                    f"layer is {self.layer!r:.60}. It takes a whole number or a list of them, and goes with "
                    'output="hidden_states".'
                )
            self.layer = int(layers[0]) if is_single(self.layer) else tuple(map(int, layers))

    def begin(self, total: int | None) -> None:
        rules = rules_for(self.model, [runs_alone])
        self.collation = self.collation.bound_to(self.model, rules)
        self._classifies = self.output == "logits" and rules.output == "example"
        if self.pooling and self._classifies:
            raise PadkitError(
                f"{rules.name} gives one row of logits per input, so there is nothing to pool. Leave out pooling, or "
                'pass output="hidden_states".'
            )
        self._windowing = None if self.overlap is None else self._new_windowing(rules, self.overlap)
        if self.layer is not None and rules.input_name == "input_ids":
            self._require_the_layers(rules)

    def _require_the_layers(self, rules: ModelRules) -> None:
        """Where the config suggests that a layer is missing, only a pass can tell. No input is to blame."""
        count = setting_of(self.model, "num_hidden_layers") or 0
        layers = np.array(self.layer)
        if layers.min() < -count - 1 or layers.max() > count:
            [example] = self.collation.prepare([{"input_ids": ProbeInputs(self.model).example(3)}])
            with running_with(is_a_check=True):
                list(self.results({0: Prepared([example], partial(self._joined, [example]))}, streams=False))

    def ready(self, rows: dict[int, object]) -> dict[int, Prepared[torch.Tensor, torch.Tensor]]:
        collation = without_length_limit(self.collation) if self._windowing else self.collation
        truncation, limit = (False, None) if self._windowing else (self.truncation, self.max_input_length)
        examples = prepare_inputs(
            collation, list(rows.values()), truncation=truncation, max_input_length=limit, numbers=list(rows)
        )
        if self.pooling and (packed := [one.number for one in examples if one.document]):
            raise PadkitError(
                f"Input {packed[0]} packs several documents, which pooling would blend. Give each a row of its own."
            )
        examples = [window for one in examples for window in self._windows_of(one, rows[one.number])]
        return {number: Prepared(own, partial(self._joined, own)) for number, own in by_input(examples).items()}

    def readout_for(self, examples: Sequence[Example]) -> tuple[Outputs, Sequence[Example]]:
        planner = inference_planner(
            self.model,
            self.collation,
            examples,
            self.max_batch_tokens,
            bitwise=self.bitwise,
            share_prefixes=self.share_prefixes,
            reads_few_logits=bool(self.pooling) and self.output == "logits",
        )
        return Outputs(self.model, planner, self.output, self.pooling, self.layer), examples

    def results(
        self, ready: dict[int, Prepared[torch.Tensor, torch.Tensor]], *, streams: bool
    ) -> Iterator[tuple[int, torch.Tensor] | None]:
        """The windows of an input run in any order, so a stream takes few long inputs at a time."""
        some, held = {}, 0
        for number, one in ready.items():
            some[number] = one
            if streams and len(one.examples) > 1 and not (self.pooling or self._classifies):
                held += self.size_of(one)
            if held >= _MOST_TOKENS_AWAITING_THEIR_INPUT:
                yield from super().results(some, streams=streams)
                some, held = {}, 0
        yield from super().results(some, streams=streams)

    def _new_windowing(self, rules: ModelRules, overlap: int) -> Windowing:
        if rules.input_name != "input_ids":
            raise PadkitError(f"overlap makes windows of text, but {rules.name} reads {rules.input_name}.")
        size = window_size(self.model, self.collation, self.max_input_length)
        if size is None or overlap >= size:
            raise PadkitError(
                f"overlap is {overlap}, and must be less than the window ({size or 'not known'}). Pass a smaller "
                "overlap, or set the window with max_input_length."
            )
        is_causal = not self._classifies and (
            rules.task.is_causal or rules_for(self.model, [causal]).verdict(causal.name).safe
        )
        return Windowing(self.collation.reader, size, overlap, is_causal)

    def _windows_of(self, example: Example, row: object) -> list[Example]:
        windows = self._windowing.windows_of(example, row) if self._windowing else [example]
        for window in windows if self._classifies else ():
            window.kept = None
        return {"first": windows[:1], "last": windows[-1:]}.get(self.pooling or "", windows)

    def _joined(self, examples: list[Example], parts: list[torch.Tensor]) -> torch.Tensor:
        if len(parts) == 1:
            result = parts[0]
        elif self.pooling or self._classifies:
            result = pooled_over_windows(parts, examples, self.pooling or "mean")
        else:
            result = torch.cat(parts)
        result = result.movedim(-2, 0).contiguous() if isinstance(self.layer, tuple) else result
        return nn.functional.normalize(result.float(), dim=-1).to(result.dtype) if self.normalize else result
