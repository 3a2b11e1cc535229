"""`unpad` in the stock Trainer. The oracle is a loss written by hand over the rows alone."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding, Seq2SeqTrainer, Trainer

from hf_padkit import PadkitError, PadkitTrainer, explain, unpad
from hf_padkit.compat.trainer_internals import GPU_COUNT
from tests.support.training import NO_DROPOUT, arguments, gradient_of, numeral_tokenizer, relative_error, steps_of
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

IDS = token_rows([3, 14, 9, 2])
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
ONE_STEP = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def build(name="gpt2", head="causal_lm"):
    return tiny_model(name, head, **NO_DROPOUT.get(name, {}))


def collator(side, kind=DataCollatorForSeq2Seq):
    tokenizer = numeral_tokenizer()
    tokenizer.padding_side = side
    return kind(tokenizer)


def summed_loss(outputs, labels, num_items_in_batch):
    losses = cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return losses / num_items_in_batch


def assert_step_and_evaluation(trainer, rows, model, loss):
    loss.backward()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(steps_of(trainer), gradient_of(model)) < 1e-4
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("what", ["trainer", "model"])
@pytest.mark.parametrize("loss", ["the model's", "smoothed", "a function"])
@pytest.mark.parametrize(("name", "side"), [("gpt2", "left"), ("gpt2", "right"), ("llama", "left")])
def test_a_causal_step_is_that_of_the_rows_alone(tmp_path, name, side, loss, what):
    smoothing, model = 0.1 * (loss == "smoothed"), build(name)
    args = arguments(tmp_path, label_smoothing_factor=smoothing, gradient_checkpointing=True, **ONE_STEP)
    function = summed_loss if loss == "a function" else None
    trainer = Trainer(build(name), args, collator(side), ROWS, compute_loss_func=function)
    unpad(trainer if what == "trainer" else trainer.model)
    logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in IDS])
    labels = torch.tensor([token for ids in IDS for token in ids[1:]])
    assert_step_and_evaluation(trainer, ROWS, model, cross_entropy(logits, labels, label_smoothing=smoothing))
    assert 0 < trainer.state.log_history[0]["positions_saved"] < 1


def test_question_answering(tmp_path):
    rows = [{"input_ids": ids, "start_positions": 0, "end_positions": 1} for ids in IDS]
    model, args = build("bert", "qa"), arguments(tmp_path, **ONE_STEP)
    unpad(trainer := Trainer(build("bert", "qa"), args, collator("right", DataCollatorWithPadding), rows))
    losses = [model(**{name: torch.tensor([cell]) for name, cell in row.items()}).loss for row in rows]
    assert_step_and_evaluation(trainer, rows, model, torch.stack(losses).mean())


def test_an_encoder_decoder_and_its_targets_on_the_left(tmp_path):
    from transformers import Seq2SeqTrainingArguments

    rows = [{"input_ids": ids, "labels": ids[::-2]} for ids in IDS]
    model, args = build("t5", "seq2seq"), arguments(tmp_path, Seq2SeqTrainingArguments, **ONE_STEP)
    unpad(trainer := Seq2SeqTrainer(build("t5", "seq2seq"), args, collator("right"), rows))
    sums = [model(**{n: torch.tensor([c]) for n, c in row.items()}).loss * len(row["labels"]) for row in rows]
    assert_step_and_evaluation(trainer, rows, model, sum(sums) / sum(len(row["labels"]) for row in rows))
    with pytest.raises(PadkitError, match=r"targets .* padded on the left"):
        trainer.model(**collator("left")(rows))


def test_the_handle_gives_the_stock_trainer_back_to_the_bit(tmp_path):
    stock, ours = (Trainer(build(), arguments(tmp_path, **ONE_STEP), collator("left"), ROWS) for _ in range(2))
    unpad(ours).remove()
    assert torch.equal(*(torch.as_tensor(steps_of(trainer)) for trainer in (stock, ours)))
    assert "positions_saved" not in ours.state.log_history[0]


def test_a_model_that_the_trainer_makes_anew_is_unpadded_too(tmp_path):
    trainer = Trainer(None, arguments(tmp_path, **ONE_STEP), collator("left"), ROWS, model_init=lambda: build())
    with unpad(trainer):
        first = trainer.model
        trainer.train()
    assert trainer.model is not first and trainer.state.log_history[0]["positions_saved"] > 0
    assert "forward" not in vars(trainer.model) and "call_model_init" not in vars(trainer)


def test_data_parallel_is_refused_before_any_step(tmp_path):
    trainer = Trainer(build(), arguments(tmp_path), collator("left"), ROWS)
    setattr(trainer.args, GPU_COUNT, 2)
    with pytest.raises(PadkitError, match="DataParallel over 2 GPUs"):
        unpad(trainer)
    with unpad(trainer.model), pytest.raises(PadkitError, match="accelerate launch"):
        trainer.train()


def test_explain_names_each_model_of_a_trainer(tmp_path):
    trainer = Trainer(tiny_model("gpt2", resid_pdrop=0.1), arguments(tmp_path), collator("left"), ROWS)
    trainer.judges = {"first": [build("gpt2")], "again": trainer.model}
    explanations = explain(trainer)
    assert {name: each["share_prefixes"].available for name, each in explanations.items()} == {
        "model": False,
        "judges['first'][0]": True,
    }
    assert "dropout" in str(explanations) and "forward" not in vars(trainer.model)
    assert explain(PadkitTrainer(build(), arguments(tmp_path), train_dataset=ROWS))["model"]["sparse_head"].available
