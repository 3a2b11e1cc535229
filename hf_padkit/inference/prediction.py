"""`predict`: one unpadded tensor per input, as each gets alone."""

from collections.abc import Iterable, Mapping
from typing import get_args

import torch
from accelerate import Accelerator
from torch import nn

from hf_padkit.collate.collation import Collation
from hf_padkit.errors import PadkitError
from hf_padkit.inference.inputs import by_input, prepare_inputs
from hf_padkit.layout.pooling import Pooling, checked_pooling
from hf_padkit.models.introspection import task_of, unwrap
from hf_padkit.passes.inference_passes import InferencePlan, results_in_order
from hf_padkit.passes.planner import inference_planner
from hf_padkit.passes.readouts import Output, Outputs
from hf_padkit.passes.runner import shared_inputs
from hf_padkit.probe.choice import choose_strategy
from hf_padkit.probe.saving_trials import sparse_head
from hf_padkit.rows.tokenizing import Tokenizer
from hf_padkit.strategies.strategy import Needs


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

    Returns:
        One CPU tensor for each input, in order and without padding: `[tokens, ...]`, unless it is pooled or classified.

    Raises:
        PadkitError: For an input that is empty, too long or unreadable, or one that does not fit in memory alone.

    Example:
        >>> vectors = predict(model, tokenizer, ["Hi", "The baker opened the"], output="hidden_states", pooling="mean")
        >>> torch.stack(vectors).shape
        torch.Size([2, 768])
    """
    if output not in get_args(Output):
        raise PadkitError(f'There is no output called {output!r}. Use "logits" or "hidden_states".')
    pooling = None if pooling is None else checked_pooling(pooling)
    if not (rows := shared_inputs(inputs, accelerator)):
        return []
    model = unwrap(model, keep_compiled=not bitwise)
    pools_logits = pooling and output == "logits" and task_of(model).scores == "vocabulary"
    rules = choose_strategy(model, Needs(uneven=False), also=[sparse_head] if pools_logits else []).rules
    collation = Collation(tokenizer=tokenizer, use="run", columns=columns).bound_to(model, rules)
    examples = prepare_inputs(collation, rows, truncation=truncation, max_input_length=max_input_length)
    if pooling and output == "logits" and rules.output == "example":
        raise PadkitError(
            f"{rules.name} gives one row of logits per input, so there is nothing to pool. Leave out pooling, or pass "
            'output="hidden_states".'
        )
    if pooling and (packed := [one.number for one in examples if one.document]):
        raise PadkitError(
            f"Input {packed[0]} packs several documents, which pooling would blend. Give each a row of its own."
        )

    def plan() -> InferencePlan[torch.Tensor]:
        planner = inference_planner(model, collation, examples, max_batch_tokens, bitwise=bitwise)
        work = planner.workload(examples, range(len(examples)))
        return InferencePlan(planner, work, Outputs(model, output, pooling, planner))

    parts = by_input(examples, results_in_order(model, plan, accelerator))
    results = [own[0] if len(own) == 1 else torch.cat(own) for own in parts]
    return [nn.functional.normalize(one.float(), dim=-1).to(one.dtype) for one in results] if normalize else results
