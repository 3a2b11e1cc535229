"""Every entry point of forward passes on CUDA, on one device and over two. The oracle is each example alone."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

from hf_padkit import PadkitTrainer, UnifiedCollator, check_consistency, explain, left_pad, predict, score, unpad
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.models.conditions import Placement
from hf_padkit.models.running_pass import running_with
from tests.support import pretend_cuda
from tests.support.counting import positions_embedded_by, record_inputs
from tests.support.pretend_cuda import ANY_GPU
from tests.support.training import (
    gradient_of,
    loss_of_one_batch,
    numeral_tokenizer,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model, token_rows

PRETEND, NO_FLASH = pytest.mark.pretend_cuda, pytest.mark.pretend_cuda(flash_kernel=False)
SLOW = pytest.mark.slow
SET_UPS = {
    "float32": [*ANY_GPU, SLOW],
    "float16": ANY_GPU,
    "float16 without flash": [NO_FLASH, SLOW],
    "float16 with flash_attention_2": [PRETEND],
    "two devices, tied head on the first": [PRETEND],
    "two devices in float16, head on the second": [PRETEND, SLOW],
    "two devices in float16 without flash, head on the second": [NO_FLASH],
}


def in_every_set_up(quick=SET_UPS):
    cases = [pytest.param(name, marks=marks + [SLOW] * (name not in quick)) for name, marks in SET_UPS.items()]
    return pytest.mark.parametrize("set_up", cases)


ALIKE = [row["input_ids"] for row in rows_that_begin_alike(6)]
UNLIKE = token_rows([7, 3, 12, 12, 25])


def models_for(set_up, half=torch.float16):
    """Gives the model in its place, and a copy with the same values in float32 on the CPU."""
    model = tiny_model("llama", num_hidden_layers=2, num_key_value_heads=2, tie_word_embeddings="tied" in set_up)
    model = model.to(half) if "float16" in set_up else model
    oracle = deepcopy(model).float()
    if "flash_attention_2" in set_up:
        pretend_cuda.install_flash_attention_2()
        model.set_attn_implementation("flash_attention_2")
    if "two devices" in set_up:
        return pretend_cuda.spread_over_two_devices(model, "cuda:1" if "second" in set_up else "cuda:0"), oracle
    return model.to("cuda"), oracle


def assert_as_alone(results, oracle, rows, set_up, of=lambda logits, ids: logits):
    expected = [of(oracle(torch.tensor([ids])).logits[0], ids) for ids in rows]
    results = [result.float().cpu() for result in results]
    torch.testing.assert_close(results, expected, atol=0.03 if "float16" in set_up else 1e-4, rtol=0)


def distinct_tokens(rows):
    return len({tuple(ids[:end]) for ids in rows for end in range(1, len(ids) + 1)})


@in_every_set_up()
def test_predict_and_score(set_up):
    model, oracle = models_for(set_up)
    for rows in (UNLIKE, ALIKE):
        positions = positions_embedded_by(model)
        assert_as_alone(predict(model, None, rows), oracle, rows, set_up)
        assert positions == [distinct_tokens(rows) if rows is ALIKE else sum(map(len, rows))]
        last = predict(model, None, rows, pooling="last")
        assert_as_alone(last, oracle, rows, set_up, lambda logits, _: logits[-1])
        logprobs = [one.token_logprobs for one in score(model, None, rows)]
        assert_as_alone(logprobs, oracle, rows, set_up, lambda x, ids: x.log_softmax(-1)[range(len(ids) - 1), ids[1:]])
    assert all(explain(model)[name].available for name in ("skip_padding", "share_prefixes", "sparse_head"))


@in_every_set_up()
def test_a_training_step_shares_beginnings_and_takes_the_sparse_head(set_up, tmp_path):
    """Only the sparse head can read the loss of a prefix tree."""
    (model, oracle), rows = models_for(set_up, torch.bfloat16), rows_that_begin_alike(6)
    loss_of_one_batch(oracle, rows).backward()
    positions = positions_embedded_by(model)
    args = pretend_cuda.training_arguments(model, tmp_path, per_device_train_batch_size=3)
    trainer = PadkitTrainer(model, args, train_dataset=rows, share_prefixes=True)
    assert relative_error(steps_of(trainer).float().cpu(), gradient_of(oracle)) < (0.1 if "16" in set_up else 1e-4)
    assert positions == [distinct_tokens(ALIKE)]
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss_of_one_batch(oracle, rows).item(), rel=0.01)


@in_every_set_up(quick=["two devices, tied head on the first"])
def test_unpad_left_pad_and_the_collator(set_up):
    (model, oracle), tokenizer = models_for(set_up), numeral_tokenizer()
    for rows in (UNLIKE, ALIKE):
        batch = left_pad(tokenizer, rows, model=model).to("cuda")
        logits = model(**batch).logits
        assert_as_alone([one[-len(ids) :] for one, ids in zip(logits, rows, strict=True)], oracle, rows, set_up)
        with unpad(model):
            positions = positions_embedded_by(model)
            logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        assert_as_alone([one[-len(ids) :] for one, ids in zip(logits, rows, strict=True)], oracle, rows, set_up)
        assert positions == [distinct_tokens(rows) if rows is ALIKE else sum(map(len, rows))]
    if "flash_attention_2" not in set_up:
        model.set_attn_implementation("padkit")
    batch = UnifiedCollator(tokenizer, model=model, padding_free=True)([{"input_ids": ids} for ids in UNLIKE])
    logits = model(**batch.to("cuda")).logits[0]
    assert_as_alone(logits.split([len(ids) for ids in UNLIKE]), oracle, UNLIKE, set_up)


@in_every_set_up(quick=[])
def test_the_checker(set_up):
    model, _ = models_for(set_up)
    if "head on the second" in set_up:  # Transformers' own mask for a flat row mixes the devices there
        model.set_attn_implementation("padkit")
    texts = [" ".join(map(str, ids)) for ids in UNLIKE]
    cases = ["right_padding", "left_padding", "padding_free", "loss", "score", "unpad", "predict", "stock_trainer"]
    report = check_consistency(model, numeral_tokenizer(), inputs=texts, cases=cases)
    assert {case.name: case.status for case in report.cases} == dict.fromkeys(cases, "pass"), str(report)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ANY_GPU)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_adapter_with_checkpointing_in_mixed_precision(device, reentrant, tmp_path):
    adapter = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, rows = get_peft_model(tiny_model("mistral", sliding_window=8), adapter), rows_that_begin_alike(6)
    loss_of_one_batch(oracle := deepcopy(model), rows).backward()
    model.to(device).gradient_checkpointing_enable({"use_reentrant": reentrant})
    positions = positions_embedded_by(model)
    args = pretend_cuda.training_arguments(model, tmp_path, per_device_train_batch_size=3, bf16=True)
    gradient = steps_of(PadkitTrainer(model, args, train_dataset=rows))
    assert relative_error(gradient.cpu(), gradient_of(oracle)) < 0.1 and positions == [distinct_tokens(ALIKE)]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ANY_GPU)])
def test_attention_dropout_acts_in_a_flat_row(device, tmp_path):
    model = tiny_model("llama", attention_dropout=0.5).to(device, torch.bfloat16)
    rows, shapes = [{"input_ids": ids} for ids in UNLIKE], record_inputs(model.get_input_embeddings(), len)
    args = pretend_cuda.training_arguments(model, tmp_path, per_device_train_batch_size=3, num_train_epochs=2)
    first, second = steps_of(PadkitTrainer(model, args, train_dataset=rows)).float().chunk(2)
    assert shapes == [1, 1] and relative_error(first, second) > 0.3


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ANY_GPU)])
def test_a_model_that_waits_to_be_sharded_is_measured_on_its_device(device, monkeypatch):
    rotate = modeling_llama.apply_rotary_pos_emb

    def on_cuda_alone(query, *others, **options):
        if not query.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return rotate(query, *others, **options)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", on_cuda_alone)
    model, state = tiny_model("llama"), torch.cuda.get_rng_state()
    placement = Placement(torch.device(device, 0), torch.bfloat16, will_shard=True, will_compile=False)
    with running_with(placement=placement):
        rules = rules_for(model)
    assert rules.right.safe and rules.flat_on_padkit.safe and torch.equal(torch.cuda.get_rng_state(), state)
    assert {one.device.type for one in (model, *placement.proxies.values())} == {"cpu"}


@PRETEND
def test_flash_attention_with_soft_capping_is_not_given_up_for_a_tree():
    model = tiny_model("gemma2", attn_logit_softcapping=50.0).to("cuda", torch.float16)
    pretend_cuda.install_flash_attention_2()
    model.set_attn_implementation("flash_attention_2")
    assert "terms that SDPA lacks" in rules_for(model).flat_on_padkit.reason


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ANY_GPU)])
def test_with_gradients_a_tree_whose_keys_are_gathered_in_parts_stays_one_pass(device, monkeypatch):
    monkeypatch.setattr("hf_padkit.models.attention.dispatch._MOST_GATHERED_KEYS", 200)
    [stem], model = token_rows([40]), tiny_model("llama", num_hidden_layers=2)
    rows, oracle = [[*stem, end, 11] for end in range(10, 30)], deepcopy(model)
    positions = positions_embedded_by(model.to(device))
    logprobs = [result.token_logprobs for result in score(model, None, rows, max_batch_tokens=100, requires_grad=True)]
    assert_as_alone(logprobs, oracle, rows, "float32", lambda x, ids: x.log_softmax(-1)[range(len(ids) - 1), ids[1:]])
    torch.cat(logprobs).mean().neg().backward()
    loss_of_one_batch(oracle, [{"input_ids": ids, "labels": ids} for ids in rows]).backward()
    assert positions == [60] and relative_error(gradient_of(model), gradient_of(oracle)) < 1e-4
