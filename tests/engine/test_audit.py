"""The audit finds faults that only the user's rows show. The oracle is each row alone, through the plain `forward`."""

import warnings
from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_padkit import PadkitTrainer, PadkitWarning, explain, generate, predict, score, unpad
from hf_padkit.engine import audit
from hf_padkit.engine.audit_picks import pick_examples
from hf_padkit.models.running_pass import running_pass
from tests.support.faulty import TRIGGER, has_a_long_run_of_tokens, holds_the_trigger, leaky_model
from tests.support.training import arguments, gradient_of, relative_error, steps_of
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("ignore:unpad saves nothing")

FALLS_BACK = "falls back to a safer way of batching"
SHORT = token_rows([5, 3, 8, 4, 6, 7])
WITH_THE_TRIGGER = [*SHORT[:3], [11, TRIGGER, 12, 13], *SHORT[3:]]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def logprobs_of(logits, row):
    return logits.log_softmax(-1)[range(len(row) - 1), row[1:]]


def by_predict(model, rows):
    return list(map(logprobs_of, predict(model, None, rows), rows))


def by_score(model, rows):
    return [one.token_logprobs for one in score(model, None, rows)]


@torch.no_grad()
def by_unpad(model, rows):
    with unpad(model):
        return list(map(logprobs_of, model(**padded(rows)).logits, rows))


@torch.no_grad()
def alone(model, rows):
    return [logprobs_of(model(torch.tensor([row])).logits[0], row) for row in rows]


def is_right(call, model, rows):
    if call is generate:
        results = generate(model, None, rows, max_new_tokens=1, logprobs=True)
        best = [model(torch.tensor([row])).logits[0, -1].log_softmax(-1).max().item() for row in rows]
        return np.allclose([result.logprobs[0] for result in results], best, atol=2e-4, rtol=0)
    return all(
        torch.allclose(*pair, atol=2e-4, rtol=0) for pair in zip(call(model, rows), alone(model, rows), strict=True)
    )


def gradient_of_single_runs(model, rows):
    model = deepcopy(model)
    total = sum(-logprobs_of(model(torch.tensor([row])).logits[0], row).sum() for row in rows)
    (total / sum(len(row) - 1 for row in rows)).backward()
    return gradient_of(model)


def trainer_on(model, steps, folder, **changes):
    rows = [{"input_ids": row, "labels": row} for step in steps for row in step]
    settings = {"per_device_train_batch_size": len(steps[0]), "gradient_accumulation_steps": 1, "learning_rate": 0}
    return PadkitTrainer(model, arguments(folder, **settings | changes), train_dataset=rows)


ENTRY_POINTS = pytest.mark.parametrize("call", [by_predict, by_score, by_unpad, generate])


@ENTRY_POINTS
def test_a_fault_on_a_particular_token_is_found_in_the_first_pass(call):
    model = leaky_model(holds_the_trigger)
    assert explain(model)["skip_padding"].available
    with pytest.warns(PadkitWarning, match=f"{FALLS_BACK}.*off by.*no earlier result is affected"):
        assert is_right(call, model, WITH_THE_TRIGGER)
    assert "An audit found" in explain(model)["continuous_batching" if call is generate else "skip_padding"].reason
    assert is_right(call, model, WITH_THE_TRIGGER)  # and there is no further warning


def calls_until_it_is_right(call, model, rows):
    with warnings.catch_warnings(record=True, action="always") as caught:
        count = next(count for count in range(1, 200) if is_right(call, model, rows))
    assert "earlier results may be affected" in next(
        str(one.message) for one in caught if FALLS_BACK in str(one.message)
    )
    with warnings.catch_warnings(action="ignore"):
        assert all(is_right(call, model, rows) for _ in range(3))
    return count


@ENTRY_POINTS
def test_a_fault_beyond_some_length_is_found_later(call):
    model = leaky_model(has_a_long_run_of_tokens)
    assert is_right(call, model, SHORT)
    assert calls_until_it_is_right(call, model, token_rows([64, *[9] * 40], seed=2)) < 30


@ENTRY_POINTS
def test_a_fault_that_begins_later_is_found(call):
    model = leaky_model(holds_the_trigger)
    rows, model.get_input_embeddings().switched_on = [*WITH_THE_TRIGGER, *token_rows([6] * 40, seed=3)], False
    assert all(is_right(call, model, rows) for _ in range(6))
    model.get_input_embeddings().switched_on = True
    assert calls_until_it_is_right(call, model, rows) < 10


@pytest.mark.parametrize("call", [by_predict, by_score, generate])
@pytest.mark.parametrize("place", ["layer", "head"])
def test_a_model_with_a_hook_is_audited_in_every_call(call, place):
    model, strength = tiny_model("llama"), [0]

    def steer(module, inputs, states):
        moved = states.clone()
        moved[:, -2:, ::2] += strength[0]
        return moved

    hook = (model.model.layers[0].mlp if place == "layer" else model.lm_head).register_forward_hook(steer)
    assert is_right(call, model, SHORT) and is_right(call, model, SHORT)
    strength[0] = 3
    with pytest.warns(PadkitWarning, match="A forward hook may be the cause"):
        assert is_right(call, model, SHORT)
    hook.remove()
    assert all(saving.available for saving in explain(model).values())


@pytest.mark.parametrize("model_type", ["bloom", pytest.param("lfm2", marks=pytest.mark.newest)])
def test_the_padded_routes_of_generate_are_audited(model_type):
    model = leaky_model(holds_the_trigger, model_type)
    with pytest.warns(PadkitWarning, match=f"{FALLS_BACK}.*prompt .* was off by") as caught:
        assert is_right(generate, model, WITH_THE_TRIGGER)
    assert len(caught) == 1


@pytest.mark.parametrize("changes", [{}, {"gradient_checkpointing": True, "dataloader_num_workers": 1}])
def test_the_trainer_takes_exact_steps_from_the_first(changes, tmp_path):
    model, steps = leaky_model(holds_the_trigger), [WITH_THE_TRIGGER, WITH_THE_TRIGGER[::-1]]
    expected = torch.cat([gradient_of_single_runs(model, step) for step in steps])
    with pytest.warns(PadkitWarning, match=FALLS_BACK):
        assert relative_error(steps_of(trainer_on(model, steps, tmp_path, **changes)), expected) < 1e-4


def test_the_trainer_finds_a_fault_that_its_first_steps_do_not_show(tmp_path):
    model, later = leaky_model(holds_the_trigger), [*WITH_THE_TRIGGER, *token_rows([6] * 41, seed=3)]
    steps = [token_rows([6] * 48), *[later] * 9]
    with warnings.catch_warnings(record=True, action="always") as caught:
        gradients = steps_of(trainer_on(model, steps, tmp_path)).chunk(len(steps))
    assert "earlier results may be affected" in next(
        str(one.message) for one in caught if FALLS_BACK in str(one.message)
    )
    are_right = [relative_error(one, gradient_of_single_runs(model, later)) < 1e-4 for one in gradients[1:]]
    assert are_right == sorted(are_right) and not are_right[0] and all(are_right[5:])


def test_the_trainers_evaluation_is_audited(tmp_path):
    model = leaky_model(holds_the_trigger)
    with pytest.warns(PadkitWarning, match=FALLS_BACK):
        metrics = PadkitTrainer(model, arguments(tmp_path)).evaluate([{"input_ids": row} for row in WITH_THE_TRIGGER])
    assert metrics["eval_loss"] == pytest.approx(-torch.cat(alone(model, WITH_THE_TRIGGER)).mean().item(), rel=1e-5)


def test_unpad_audits_before_it_trains():
    model = leaky_model(holds_the_trigger).train()
    expected, batch = gradient_of_single_runs(model, WITH_THE_TRIGGER), padded(WITH_THE_TRIGGER)
    with pytest.warns(PadkitWarning, match=FALLS_BACK), unpad(model):
        model(**batch, labels=batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)).loss.backward()
    assert relative_error(gradient_of(model), expected) < 1e-4


def test_training_is_the_same_to_the_bit_without_audits(tmp_path, monkeypatch):
    def state_after_training():
        model = tiny_model("gpt2", resid_pdrop=0.2)
        model.register_buffer("passes", torch.zeros(()))
        model.transformer.ln_f.register_forward_pre_hook(lambda *_: model.passes.add_(1) * 0 or None)
        trainer_on(model, [SHORT] * 3, tmp_path, learning_rate=0.1).train()
        return model.state_dict(), torch.get_rng_state()

    audited = state_after_training()
    monkeypatch.setattr(audit.Audit, "sample", lambda *_, **__: None)
    torch.testing.assert_close(audited, state_after_training(), atol=0, rtol=0)


@pytest.mark.parametrize("entry_point", ["predict", "unpad", "trainer"])
def test_audits_cost_at_most_three_percent_and_grow_rarer(entry_point, tmp_path):
    passes, rows = [], token_rows([4, 9, 6, 5] * 15)
    model = leaky_model(lambda ids: passes.append((running_pass().is_a_check, len(ids), ids.numel())))
    if entry_point == "trainer":
        trainer_on(model, [rows] * 40, tmp_path).train()
    for _ in range(40 * (entry_point != "trainer")):
        (by_predict if entry_point == "predict" else by_unpad)(model, rows)
    passes = passes[[is_a_check for is_a_check, *_ in passes].index(False) :]
    runs = np.split(passes, np.flatnonzero(np.diff([is_a_check for is_a_check, *_ in passes])) + 1)
    later = list(zip(runs[::2], runs[1::2], strict=False))[entry_point != "trainer" :]
    intervals = [work[:, 2].sum() for work, _ in later]
    assert len(later) >= 3 and intervals == sorted(intervals) and intervals[-1] > intervals[0]
    assert all(check[:, 2].sum() <= 0.03 * work[:, 2].sum() and len(check) <= 4 for work, check in later)


def test_the_picks_cover_each_kind_of_example():
    sequences = [np.array(row) for row in ([1, 2, 3, 4], [1, 2, 3], [1, 2, 5], [3, 2, 1], [5, 4], [9, 1])]
    picks = pick_examples(sequences, np.array([0, 0, 2, 0, 0, 0]), np.arange(0), 0)
    assert sorted(picks) == [0, 2, 5]
    assert 5 not in pick_examples(sequences[:5] + sequences[:1], np.zeros(6, int), np.arange(5), 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pair", [("llama", "causal_lm"), ("mixtral", "causal_lm"), ("bert", "seq_cls")], ids="-".join)
def test_half_precision_raises_no_false_alarm(pair, dtype):
    model = tiny_model(*pair).to(dtype)
    model.register_forward_pre_hook(lambda *_: None)
    for seed in range(8):
        rows = token_rows([5, 17, 2, 9], seed=seed)
        predict(model, None, rows)
        if pair[1] == "causal_lm":
            score(model, None, [(row[:-1], row[-1:]) for row in rows])
    assert "audit" not in str(explain(model))


@pytest.mark.pretrained
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_real_models_raise_no_false_alarm(name, dtype):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.register_forward_pre_hook(lambda *_: None)
    beginning = "After a long and rainy week in the hills, the two hikers"
    for texts in (
        ["The baker opened the", beginning, "Hi there"],
        [beginning + end for end in (" left", " saw a", " ran")],
    ):
        predict(model, tokenizer, texts, pooling="last")
        score(model, tokenizer, [(text, " door") for text in texts])
    assert "audit" not in str(explain(model))
