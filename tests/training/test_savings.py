"""The sparse head and shared beginnings give the step of one unpadded batch, from less work."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BambaConfig, BambaForCausalLM, TrainerCallback

from hf_padkit import PadkitError, PadkitTrainer, PadkitWarning, encode
from hf_padkit.models import sparse_head
from hf_padkit.models.running_pass import running_pass
from tests.support.faulty import TRIGGER, holds_the_trigger, leaky_model
from tests.support.training import (
    arguments,
    assert_exact_steps,
    completions,
    gradient_of,
    in_steps,
    loss_of_one_batch,
    numeral_tokenizer,
    problem,
    record_batches,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model, token_rows


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(sparse_head._LOGITS_AT_A_TIME, "cpu", 700)


def positions_at_the_head(model, monkeypatch):
    """How many rows each product with the head's weight has, in training. A hook would ask for all logits."""
    seen, linear, head = [], torch.nn.functional.linear, model.get_output_embeddings()

    def counting(states, weight, bias=None):
        if weight is head.weight and head.training and states.ndim == 2:
            seen.append(len(states))
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    return seen


def label_count(rows, first=1):
    return sum(label != -100 for row in rows for label in row["labels"][first:])


def computed_positions(batches):
    """In the Trainer's own passes. The single runs of the probe and of the oracle are given no positions."""
    return sum(batch["input_ids"].numel() for batch in batches if "position_ids" in batch)


@pytest.mark.parametrize(
    ("name", "smoothing"), [("llama", 0), ("gpt2", 0.1), ("mamba", 0), ("masked_lm", 0), ("seq2seq", 0.1)]
)
def test_only_labelled_positions_reach_the_head(name, smoothing, tmp_path, monkeypatch):
    model, rows = problem(name, count=8)
    seen = positions_at_the_head(model, monkeypatch)
    args = arguments(tmp_path, label_smoothing_factor=smoothing)
    assert_exact_steps(PadkitTrainer(model, args, train_dataset=rows), in_steps(rows, 4), smoothing)
    assert sum(seen) == label_count(rows, first=name not in ("masked_lm", "seq2seq")) and max(seen) <= 7


@pytest.mark.parametrize("model_type", ["gemma2", "cohere", "granite"])
def test_scaled_and_capped_logits(model_type, tmp_path, monkeypatch):
    model, rows = tiny_model(model_type), problem("llama", count=4)[1]
    seen = positions_at_the_head(model, monkeypatch)
    assert_exact_steps(PadkitTrainer(model, arguments(tmp_path), train_dataset=rows), [rows])
    assert sum(seen) == label_count(rows)


def test_lora_on_the_head(tmp_path, monkeypatch):
    model, rows = problem("llama", count=4, tie_word_embeddings=False)
    seen = positions_at_the_head(model, monkeypatch)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    assert_exact_steps(PadkitTrainer(get_peft_model(model, config), arguments(tmp_path), train_dataset=rows), [rows])
    assert sum(seen) == label_count(rows)


def test_under_autocast_the_step_is_as_close_as_with_all_logits(tmp_path):
    def step(*, sparse, **changes):
        model, rows = problem("llama", count=4)
        if not sparse:
            model.register_forward_hook(lambda *_: None)
        return steps_of(PadkitTrainer(model, arguments(tmp_path, **changes), train_dataset=rows))

    exact, ours, dense = step(sparse=False), step(sparse=True, bf16=True), step(sparse=False, bf16=True)
    assert not torch.equal(ours, dense) and relative_error(ours, exact) < 2 * relative_error(dense, exact)


def test_a_hook_gets_all_logits(tmp_path):
    (model, rows), shapes = problem("llama", count=4), []
    model.register_forward_hook(lambda module, _, output: shapes.append(output.logits.shape[1] * module.training))
    PadkitTrainer(model, arguments(tmp_path), train_dataset=rows).train()
    assert sum(shapes) == sum(len(row["input_ids"]) for row in rows)


@pytest.mark.newest
def test_a_term_that_the_model_adds_is_kept(tmp_path):
    sizes = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "mamba_n_heads": 2}
    config = BambaConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, mamba_d_state=4, mamba_chunk_size=8)
    config.z_loss_coefficient = 1e-3
    model, rows = BambaForCausalLM(config), problem("llama", count=1)[1]
    loss = PadkitTrainer(model, arguments(tmp_path), train_dataset=rows).train().training_loss
    assert loss == pytest.approx(model(**{name: torch.tensor([ids]) for name, ids in rows[0].items()}).loss.item())
    assert loss != pytest.approx(loss_of_one_batch(model, rows).item(), rel=1e-4)


@pytest.mark.parametrize(("name", "changes"), [("llama", {"gradient_checkpointing": True}), ("gpt2", {})])
def test_shared_beginnings_run_once(name, changes, tmp_path):
    model, rows = problem(name)[0], rows_that_begin_alike(8)
    seen = record_batches(model)
    trainer = PadkitTrainer(model, arguments(tmp_path, **changes), train_dataset=rows, max_batch_tokens=200)
    assert_exact_steps(trainer, in_steps(rows, 4))
    distinct = [
        {tuple(row["input_ids"][: size + 1]) for row in step for size in range(len(row["input_ids"]))}
        for step in in_steps(rows, 4)
    ]
    assert computed_positions(seen) == sum(map(len, distinct))
    assert all(entry.get("padding_fraction", 0) == 0 for entry in trainer.state.log_history)


def test_evaluating_the_loss_shares_too(tmp_path):
    model, rows, widths = problem("gpt2", resid_pdrop=0.1)[0], rows_that_begin_alike(8), []
    model.register_forward_pre_hook(lambda _, __, inputs: widths.append(inputs["input_ids"].numel()), with_kwargs=True)
    loss = PadkitTrainer(model, arguments(tmp_path)).evaluate(rows)["eval_loss"]
    assert 40 < widths[-1] < sum(len(row["input_ids"]) for row in rows) / 2
    assert loss == pytest.approx(loss_of_one_batch(model.eval(), rows).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "changes", "option", "shares"),
    [
        ("gpt2", {"resid_pdrop": 0.1}, {}, "auto", False),
        ("llama", {"attention_dropout": 0.1}, {}, "auto", False),
        ("llama", {}, {"neftune_noise_alpha": 5}, "auto", False),
        ("llama", {}, {"neftune_noise_alpha": 5}, True, True),
        ("llama", {}, {}, False, False),
        ("gpt2", {"resid_pdrop": 0.1}, {}, True, True),
    ],
)
def test_noise_is_shared_only_on_request(name, settings, changes, option, shares, tmp_path):
    model, rows = problem(name, **settings)[0], rows_that_begin_alike(4)
    seen = record_batches(model)
    PadkitTrainer(model, arguments(tmp_path, **changes), train_dataset=rows, share_prefixes=option).train()
    assert (computed_positions(seen) < sum(len(row["input_ids"]) for row in rows)) == shares
    assert computed_positions(seen)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mamba", {"padding_free": False}, "MambaForCausalLM cannot be trained on shared"),
        ("masked_lm", {}, "see those that follow"),
        ("llama", {"padding_free": False}, "padded batches"),
        ("llama", {"compute_loss_func": lambda output, labels, **_: output.logits.mean()}, "its loss"),
    ],
)
def test_insisting_raises_with_the_cause(name, options, cause, tmp_path):
    model, rows = problem(name, count=4)
    with pytest.raises(PadkitError, match=cause):
        PadkitTrainer(model, arguments(tmp_path), train_dataset=rows, share_prefixes=True, **options).train()


def test_raw_rows_share_too(tmp_path):
    model, tokenizer = problem("llama")[0], numeral_tokenizer()
    rows = [row | {"prompt": "11 12 13 " * 9 + row["prompt"], "id": 1} for row in completions(4)]
    for given in (rows, encode(rows, tokenizer)):
        seen = record_batches(model)
        PadkitTrainer(model, arguments(tmp_path), train_dataset=given, processing_class=tokenizer).train()
        assert 0 < computed_positions(seen) <= sum(len(row["input_ids"]) for row in encode(rows, tokenizer)) - 3 * 27


@pytest.mark.parametrize("tied", [False, True])
def test_a_gradient_hook_on_the_head_gets_the_whole_gradient_once(tied, tmp_path, monkeypatch):
    model, rows = problem("llama", count=4, tie_word_embeddings=tied)
    loss_of_one_batch(model, rows).backward()
    whole, calls = model.lm_head.weight.grad.clone(), []
    model.lm_head.weight.grad = whole / 2
    expected, seen = gradient_of(model), positions_at_the_head(model, monkeypatch)
    model.zero_grad()
    model.lm_head.weight.register_hook(lambda gradient: (calls.append(gradient), gradient / 2)[1])
    assert relative_error(steps_of(PadkitTrainer(model, arguments(tmp_path), train_dataset=rows)), expected) < 1e-4
    assert len(seen) > 1 and len(calls) == 1 and relative_error(calls[0], whole) < 1e-4


def long_rows_that_begin_alike(count):
    [beginning] = token_rows([200], seed=5)
    endings = token_rows([4 + at % 8 for at in range(count)], seed=6)
    return [{"input_ids": beginning + ending, "labels": [-100] * 200 + ending} for ending in endings]


def test_the_first_audit_of_a_long_beginning_is_abridged_until_whole_rows_are_affordable(tmp_path):
    passes, rows = [], long_rows_that_begin_alike(8)
    model = leaky_model(lambda ids: passes.append((running_pass().is_a_check, ids.numel())))
    args = arguments(tmp_path, per_device_train_batch_size=8, gradient_accumulation_steps=1, num_train_epochs=9)
    trainer = PadkitTrainer(model, args, train_dataset=rows)
    trainer.add_callback(type("Start", (TrainerCallback,), {"on_train_begin": lambda *_, **__: passes.clear()}))
    trainer.train()
    first_step = [is_a_check for is_a_check, _ in passes].index(False)
    assert 0 < sum(size for _, size in passes[:first_step]) < passes[first_step][1] / 4
    assert any(is_a_check and size > 200 for is_a_check, size in passes[first_step:])


def test_an_abridged_audit_finds_a_fault_on_a_particular_token(tmp_path):
    model, rows = leaky_model(holds_the_trigger), long_rows_that_begin_alike(4)
    rows[2]["input_ids"][-2] = rows[2]["labels"][-2] = TRIGGER
    with pytest.warns(PadkitWarning, match="falls back"):
        assert_exact_steps(PadkitTrainer(model, arguments(tmp_path), train_dataset=rows), [rows])
