"""`explain` says what the real calls do. The oracle is the number of positions that those compute."""

import logging
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer

from hf_padkit import PadkitError, PadkitTrainer, PadkitWarning, explain, predict, unpad
from tests.support.counting import positions_embedded_by, record_inputs
from tests.support.training import arguments, numeral_tokenizer, problem, rows_that_begin_alike
from tests.support.zoo import tiny_model, token_rows

NAMES = ["skip_padding", "share_prefixes", "sparse_head", "continuous_batching"]


def with_lora(dropout):
    return get_peft_model(tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout))


def test_llama_gets_everything_and_prints_a_table():
    explanation = explain(tiny_model("llama"))
    assert list(explanation) == NAMES and all(one.available and one.reason for one in explanation.values())
    assert [line.split()[:2] for line in str(explanation).splitlines()[1:]] == [[name, "yes"] for name in NAMES]
    assert pickle.loads(pickle.dumps(explanation)) == explanation


@pytest.mark.parametrize(
    ("pair", "missing"),
    [
        (("bert", "masked_lm"), {"share_prefixes", "continuous_batching"}),
        (("fnet", "seq_cls"), set(NAMES)),
    ],
)
def test_what_is_missing_has_a_reason(pair, missing):
    explanation = explain(tiny_model(*pair))
    assert {name for name, one in explanation.items() if not one.available} == missing
    assert all(len(one.reason.split()) > 3 for one in explanation.values())


@pytest.mark.parametrize(("dropout", "shares"), [(0.0, True), (0.05, False)])
def test_it_agrees_with_the_trainer_on_lora_dropout(dropout, shares, tmp_path, caplog):
    model, rows = with_lora(dropout), rows_that_begin_alike(4)
    seen, saving = positions_embedded_by(model), explain(model, training=True)["share_prefixes"]
    assert saving.available == shares and (shares or "lora_dropout=0.05" in saving.reason)
    assert explain(model)["share_prefixes"].available
    with caplog.at_level(logging.INFO, "hf_padkit"):
        PadkitTrainer(model, arguments(tmp_path, log_level="warning"), train_dataset=rows).train()
    assert (sum(seen) < sum(len(row["input_ids"]) for row in rows)) == shares
    [line] = [record.getMessage() for record in caplog.records if record.name == "hf_padkit"]
    assert "\n" not in line and "skip_padding: yes" in line and "sparse_head: yes" in line
    assert ("share_prefixes: yes" if shares else saving.reason) in line


def test_a_hook_on_the_logits_costs_training_its_sparse_head():
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda *_: None)
    assert "hook" in explain(model, training=True)["sparse_head"].reason
    assert "token-wise" in explain(model, training=True)["share_prefixes"].reason


@pytest.mark.parametrize("pair", [("llama", "causal_lm"), ("bert", "masked_lm"), ("convbert", "masked_lm")])
def test_it_agrees_with_predict(pair):
    model, [beginning] = tiny_model(*pair), token_rows([20], seed=4)
    seen, explanation = positions_embedded_by(model), explain(model)
    predict(model, None, rows := [beginning + ending for ending in token_rows([2, 5, 3])])
    assert (sum(seen) < sum(map(len, rows))) == explanation["share_prefixes"].available
    assert (len(seen) == 1) == explanation["skip_padding"].available


def test_a_name_is_no_model():
    with pytest.raises(PadkitError, match="model"):
        explain("gpt2")


@pytest.mark.parametrize("name", ["llama", "seq2seq"])
def test_positions_saved_is_measured_against_the_stock_trainers_batches(name, tmp_path):
    def positions_and_logs(kind, **options):
        model, rows = problem(name, count=12)
        ends = ("layers.0.mlp.up_proj", "block.0.layer.1.DenseReluDense.wo", "block.0.layer.2.DenseReluDense.wo")
        first_mlps = [module for path, module in model.named_modules() if path.endswith(ends)]
        seen = [record_inputs(module, lambda states: states.shape[:-1].numel()) for module in first_mlps]
        trainer = kind(model, arguments(tmp_path), train_dataset=rows, **options)
        trainer.train()
        return sum(map(sum, seen)), trainer.state.log_history

    stock, _ = positions_and_logs(Trainer, data_collator=DataCollatorForSeq2Seq(numeral_tokenizer()))
    ours, logs = positions_and_logs(PadkitTrainer)
    assert logs[-1]["positions_saved"] == pytest.approx(1 - ours / stock)
    assert all("positions_saved" in entry for entry in logs)


def test_unpad_warns_once_where_it_saves_nothing():
    model = tiny_model("xlnet", "seq_cls")
    ids = torch.tensor([[0, 0, 11, 12], [13, 14, 15, 16]])
    with pytest.warns(PadkitWarning, match="unpad saves nothing on XLNet") as caught, unpad(model):
        for _ in range(2):
            model(input_ids=ids, attention_mask=(ids > 0).long())
    assert len(caught) == 1
