"""`torch.compile` keeps the savings. The oracle is each example alone, through a model that is not compiled."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from hf_padkit import PadkitTrainer, explain, predict, score, unpad
from hf_padkit.models import sparse_head
from hf_padkit.models.attention import compiled
from hf_padkit.models.running_pass import running_pass
from tests.support.processes import run_on_processes
from tests.support.training import (
    Gradients,
    arguments,
    gradient_of,
    in_steps,
    loss_of_one_batch,
    problem,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.newest
ALIKE = [row["input_ids"] for row in rows_that_begin_alike(6)]
UNLIKE = token_rows([7, 3, 12, 12, 25])
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    torch.compiler.reset()


@pytest.fixture
def widths(monkeypatch):
    """Receives the width of the row each time that a compiled graph runs the attention of a layer."""
    seen, repeatably, attend = [], compiled._repeatably, compiled._attend

    def note_the_operator(*arguments):
        seen.append(None)
        return repeatably(*arguments)

    def note_the_width(query, *others):
        if seen and seen[-1] is None:
            assert not running_pass().is_a_check
            seen[-1] = query.shape[2]
        return attend(query, *others)

    monkeypatch.setattr(compiled, "_repeatably", note_the_operator)
    monkeypatch.setattr(compiled, "_attend", note_the_width)
    return seen


def two_layers_of(model_type, head="causal_lm", **settings):
    return tiny_model(model_type, head, num_hidden_layers=2, **settings)


def positions_needed(rows):
    return (
        sum(map(len, rows)) if rows is UNLIKE else len({tuple(ids[: at + 1]) for ids in rows for at in range(len(ids))})
    )


def compiled_by(way, model, **options):
    if way == "wrapper":
        return torch.compile(model, **options)
    if way == "forward":
        model.forward = torch.compile(model.forward, **options)
    for part in {"in place": [model], "each layer": model.model.layers}.get(way, []):
        part.compile(**options)
    return model


def alone(model, rows):
    return [model(torch.tensor([ids])).logits[0].detach() for ids in rows]


@pytest.mark.parametrize(
    ("way", "backend"),
    [
        ("wrapper", "eager"),
        *(pytest.param(way, "eager", marks=SLOW) for way in ("in place", "forward", "each layer")),
        pytest.param("wrapper", "inductor", marks=SLOW),
    ],
)
def test_predict_and_score_in_one_graph(way, backend, widths):
    model = two_layers_of("mistral", sliding_window=6, num_key_value_heads=2)
    oracle, model = deepcopy(model), compiled_by(way, model, backend=backend, fullgraph=True)
    for rows in (UNLIKE, ALIKE):
        expected = alone(oracle, rows)
        torch.testing.assert_close(predict(model, None, rows), expected, atol=1e-4, rtol=0)
        for result, logits, ids in zip(score(model, None, rows), expected, rows, strict=True):
            logprobs = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            torch.testing.assert_close(result.token_logprobs, logprobs, atol=1e-4, rtol=0)
        assert len(widths) == 4 and max(widths) == positions_needed(rows)
        widths.clear()
    assert all(explain(model)[name].available for name in ("skip_padding", "share_prefixes", "sparse_head"))
    torch.testing.assert_close(alone(model, UNLIKE[:1]), alone(oracle, UNLIKE[:1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("way", "unpad_first", "backend"),
    [
        ("wrapper", True, "eager"),
        pytest.param("wrapper", False, "inductor", marks=SLOW),
        *(
            pytest.param(way, first, "eager", marks=SLOW)
            for way in ("in place", "forward", "each layer")
            for first in (True, False)
        ),
    ],
)
def test_unpad_in_either_order(way, unpad_first, backend, widths):
    oracle = deepcopy(model := two_layers_of("llama"))
    if unpad_first:
        unpad(model)
    caller = compiled_by(way, model, backend=backend)
    unpad(caller)
    for rows in (UNLIKE, ALIKE):
        ids = torch.tensor([[0] * (35 - len(row)) + row for row in rows])
        output = caller(input_ids=ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100))
        torch.testing.assert_close(output.logits[ids > 0], torch.cat(alone(oracle, rows)), atol=1e-4, rtol=0)
        assert widths == [positions_needed(rows)] * 2
        output.loss.backward()
        loss_of_one_batch(oracle, [{"input_ids": row, "labels": row} for row in rows]).backward()
        assert relative_error(gradient_of(model), gradient_of(oracle)) < 1e-4
        widths.clear()


@SLOW
@pytest.mark.parametrize(("model_type", "settings"), [("gemma2", {"attn_logit_softcapping": 0.5}), ("doge", {})])
def test_a_model_that_needs_its_mask_or_its_own_kernel_is_padded(model_type, settings, widths):
    model = tiny_model(model_type, attention="eager", **settings)
    expected, caller = alone(model, UNLIKE), torch.compile(model, backend="eager")
    torch.testing.assert_close(predict(caller, None, UNLIKE), expected, atol=1e-4, rtol=0)
    assert not widths and not explain(caller)["skip_padding"].available


def test_a_window_that_only_the_mask_knows_of_is_not_lost(widths):
    """It is wider than any example of the probe's."""
    model, rows = (
        two_layers_of("qwen2", use_sliding_window=True, sliding_window=40, layer_types=["sliding_attention"] * 2),
        token_rows([60, 5]),
    )
    for layer in model.model.layers:
        layer.self_attn.sliding_window = None
    results = predict(torch.compile(model, backend="eager"), None, rows)
    torch.testing.assert_close(results, alone(model, rows), atol=1e-4, rtol=0)
    assert not widths


class GraphsByStep(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, *_, **__):
        self.counts.append(counters["stats"]["unique_graphs"])


@pytest.mark.parametrize(
    ("backend", "extras"),
    [
        ("eager", ""),
        pytest.param("inductor", "", marks=SLOW),
        pytest.param("aot_eager", "adapter, bfloat16", marks=SLOW),
        pytest.param("inductor", "gpu, bfloat16", marks=pytest.mark.cuda),
    ],
)
def test_no_graph_is_compiled_after_the_third_of_twenty_steps(backend, extras, tmp_path, widths, monkeypatch):
    model, random = two_layers_of("llama", num_key_value_heads=2), np.random.default_rng(0)
    if "adapter" in extras:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    [stem], oracle = token_rows([30], seed=1), deepcopy(model)
    # The rows of every other step begin alike, so flat rows and trees take turns.
    ids = [stem * (at // 4 % 2 == 0) + row for at, row in enumerate(token_rows(random.integers(2, 60, 80).tolist()))]
    rows, finished, logits = [{"input_ids": row, "labels": row} for row in ids], sparse_head.finished, []
    monkeypatch.setattr(
        sparse_head, "finished", lambda some, *others: logits.append(some.dtype) or finished(some, *others)
    )
    args = arguments(
        tmp_path,
        torch_compile=True,
        torch_compile_backend=backend,
        bf16="bfloat16" in extras,
        use_cpu="gpu" not in extras,
    )
    before = counters["stats"]["unique_graphs"]
    callbacks = [graphs := GraphsByStep(), gradients := Gradients()]
    PadkitTrainer(model, args, train_dataset=rows, callbacks=callbacks).train()
    assert len(graphs.counts) == 20 and before < graphs.counts[2] == graphs.counts[-1] <= before + 2
    assert logits[-20:] == [torch.bfloat16 if args.bf16 else torch.float32] * 20, "the sparse head takes every step"
    assert sum(widths) / 4 <= sum(map(len, ids)) - 10 * 2 * len(stem)
    for step, gradient in list(zip(in_steps(rows, 4), gradients.steps, strict=True))[::3]:
        oracle.zero_grad()
        loss_of_one_batch(oracle, step).backward()
        assert relative_error(gradient, gradient_of(oracle)) < (0.1 if args.bf16 else 1e-4)


@SLOW
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_activation_checkpointing_inside_the_graph_or_between_graphs(name, tmp_path):
    """Transformers' own code may break the graph at each checkpointed layer of a Llama."""
    (model, _), rows = problem(name, num_hidden_layers=2), rows_that_begin_alike(4)
    loss_of_one_batch(oracle := deepcopy(model), rows).backward()
    model.gradient_checkpointing_enable()
    args = arguments(tmp_path, torch_compile=True, torch_compile_backend="aot_eager")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=False):
        gradient = steps_of(trainer := PadkitTrainer(model, args, train_dataset=rows))
    assert relative_error(gradient, gradient_of(oracle)) < 1e-4
    assert trainer.state.log_history[0]["positions_saved"] > 0.5


@pytest.fixture(autouse=True)
def no_compiler_left_in_the_environment(monkeypatch):
    """`torch_compile=True` tells accelerate through the environment, where later Trainers would find it."""
    for name in ("ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_backward_pass_drops_the_same_weights(device):
    """The output is linear in the values, so their gradient gives it back only under the same dropout."""
    query, key, value = (torch.randn(1, 2, 30, 8, device=device, requires_grad=True) for _ in range(3))
    edges = torch.tensor([0, 11, 30], dtype=torch.int32, device=device)

    def attend(seed):
        return compiled._attention(query, key, value, edges, edges, torch.tensor(seed), -1, 0, None, 0.5)

    (output := attend(1)).sum().backward()
    torch.testing.assert_close((value.grad * value).sum(), output.sum(), atol=1e-3, rtol=0)
    assert torch.equal(attend(1), output) and not torch.equal(attend(2), output)


def test_the_operator_keeps_the_rules_of_the_compiler():
    states = [torch.randn(1, 9, heads, 8).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    edges = [torch.tensor(one, dtype=torch.int32) for one in ([0, 6, 9], [0, 6, 13])]
    assert set(torch.library.opcheck(compiled._attention, (*states, *edges, None, 3, 0, 0.3, 0.0)).values()) == {
        "SUCCESS"
    }


@SLOW
def test_dropout_in_a_compiled_encoder(tmp_path, widths):
    model = two_layers_of("bert", "masked_lm", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.5)
    rows = [{"input_ids": ids, "labels": ids} for ids in UNLIKE]
    args = arguments(tmp_path, per_device_train_batch_size=3, num_train_epochs=2, torch_compile=True)
    first, second = steps_of(PadkitTrainer(model, args, train_dataset=rows)).chunk(2)
    assert set(widths) == {positions_needed(UNLIKE)} and relative_error(first, second) > 0.1


@SLOW
@pytest.mark.processes
def test_on_two_processes(tmp_path):
    run_on_processes(2, __file__, tmp_path)


if __name__ == "__main__":
    import sys

    model, rows = two_layers_of("llama", tie_word_embeddings=False), rows_that_begin_alike(8)
    loss_of_one_batch(oracle := deepcopy(model), rows).backward()
    args = arguments(sys.argv[1], torch_compile=True, torch_compile_backend="aot_eager", num_train_epochs=2)
    for gradient in steps_of(PadkitTrainer(model, args, train_dataset=rows)).chunk(2):
        assert relative_error(gradient, gradient_of(oracle)) < 1e-4
    assert counters["stats"]["unique_graphs"] and model.config._attn_implementation != compiled.COMPILED_NAME
