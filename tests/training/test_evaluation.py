import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import EvalPrediction, Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_padkit import PadkitError, PadkitTrainer, PadkitTrainerMixin, UnifiedCollator, make_compute_metrics
from tests.support.counting import LargestTensor
from tests.support.metrics import Averaged, Errors, Recording, Tags, Texts
from tests.support.training import PROBLEMS, arguments, loss_of_one_batch, problem
from tests.support.zoo import tiny_model, token_rows


class Numerals:
    """A tokenizer whose text is the ids."""

    def decode(self, ids, skip_special_tokens):
        return " ".join(str(token) for token in ids if token >= 3)


@torch.no_grad()
def outputs_alone(model, rows):
    outputs = [model.eval()(**{name: torch.tensor([value]) for name, value in row.items()}) for row in rows]
    return [output.get("logits", output.get("start_logits"))[0].numpy() for output in outputs]


def assert_rows_as_alone(output, model, rows):
    predictions = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
    for prediction, expected in zip(predictions, outputs_alone(model, rows), strict=True):
        np.testing.assert_allclose(prediction[: len(expected)], expected, atol=1e-4)
        assert (prediction[len(expected) :] == -100).all()


@pytest.mark.parametrize("name", PROBLEMS)
def test_rows_come_back_in_order_and_the_loss_is_that_of_one_batch(tmp_path, name):
    model, rows = problem(name)
    expected = loss_of_one_batch(model, rows).item()
    for size in (1, 4):
        trainer = PadkitTrainer(model, arguments(tmp_path, per_device_eval_batch_size=size), eval_dataset=rows)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert_rows_as_alone(output := trainer.predict(Dataset.from_list(rows)), model, rows)
    for labels, row in zip(output.label_ids, rows if "labels" in rows[0] else output.label_ids, strict=True):
        if "labels" in rows[0]:
            own = np.atleast_1d(row["labels"])
            np.testing.assert_allclose(np.atleast_1d(labels)[: len(own)], own, rtol=1e-6)


@pytest.mark.parametrize("options", [{"padding_side": "left"}, {"padding_free": True}, {"pad_to_multiple_of": 16}])
@pytest.mark.parametrize("foreign", [False, True])
def test_rows_are_aligned_alike_under_every_layout(tmp_path, options, foreign):
    model, rows = problem("llama", attention="padkit")
    collator = UnifiedCollator(None, model=model, **options)
    args = arguments(tmp_path, per_device_eval_batch_size=4)
    output = PadkitTrainer(model, args, collator.__call__ if foreign else collator).predict(rows)
    assert_rows_as_alone(output, model, rows)
    assert output.predictions.shape[1] == max(len(row["input_ids"]) for row in rows)
    assert output.metrics["test_loss"] == pytest.approx(loss_of_one_batch(model, rows).item(), rel=1e-5)


def test_a_stream_and_metrics_by_batch(tmp_path):
    model, rows = problem("classes")
    calls = []

    def running(prediction, compute_result):
        calls.append((prediction.label_ids.tolist(), compute_result))
        return {"calls": len(calls)}

    args = arguments(tmp_path, per_device_eval_batch_size=4, batch_eval_metrics=True)
    trainer = PadkitTrainer(model, args, compute_metrics=running)
    assert trainer.evaluate(Dataset.from_list(rows).to_iterable_dataset())["eval_calls"] == 3
    assert [label for labels, _ in calls for label in labels] == [row["labels"] for row in rows]
    assert [last for _, last in calls] == [False, False, True]


class Generating(PadkitTrainerMixin, Seq2SeqTrainer):
    pass


@pytest.mark.parametrize("name", ["seq2seq", "gpt2"])
def test_predict_with_generate(tmp_path, name):
    model, rows = problem(name, pad_token_id=0)
    rows = [row | {"labels": row["input_ids"]} for row in rows] if name == "gpt2" else rows  # texts without an answer
    args = arguments(tmp_path, Seq2SeqTrainingArguments, predict_with_generate=True)
    metrics = make_compute_metrics(texts := Texts(), tokenizer=Numerals())
    output = Generating(model, args, compute_metrics=metrics).predict(rows, max_new_tokens=5, repetition_penalty=1.5)
    for number, row in enumerate(rows):
        alone = model.generate(torch.tensor([row["input_ids"]]), max_new_tokens=5, repetition_penalty=1.5)[0].tolist()
        assert output.predictions[number, : len(alone)].tolist() == alone
        assert not output.predictions[number, len(alone) :].any()
        assert texts.given[0][number] == Numerals().decode(alone, True)
        assert texts.given[1][number] == [Numerals().decode(row["labels"], True)]
    assert output.metrics["test_loss"] == pytest.approx(loss_of_one_batch(model, rows).item(), rel=1e-5)


@pytest.mark.parametrize("name", ["llama", "masked_lm", "seq2seq", "classes", "tags"])
def test_metrics_see_each_label_beside_its_prediction(tmp_path, name):
    model, rows = problem(name)
    metrics = make_compute_metrics(recording := Recording(), Averaged())
    scores = PadkitTrainer(model, arguments(tmp_path), compute_metrics=metrics).evaluate(rows)
    pairs = []
    for logits, row in zip(outputs_alone(model, rows), rows, strict=True):
        guesses, labels = np.atleast_1d(logits.argmax(-1)), np.atleast_1d(row["labels"])
        guesses, labels = (guesses[:-1], labels[1:]) if name == "llama" else (guesses, labels)
        pairs += [pair for pair in zip(guesses.tolist(), labels.tolist(), strict=True) if pair[1] != -100]
    assert list(zip(*recording.given, strict=True)) == pairs
    assert scores["eval_accuracy"] == pytest.approx(np.mean([guess == label for guess, label in pairs]))
    assert scores["eval_average"] == "macro"


def test_tags_get_their_names_and_scores_stay_numbers():
    model = problem("tags", id2label=dict(enumerate("ABCDE")))[0]
    logits, labels = np.eye(5, dtype=np.float32)[[[0, 1, 2], [3, 4, 0]]], np.array([[0, -100, 1], [3, -100, -100]])
    assert make_compute_metrics(tags := Tags(), model=model)(EvalPrediction(logits, labels)) == {
        "overall_accuracy": 0.5
    }
    assert tags.given == ([["A", "C"], ["D"]], [["A", "B"], ["D"]])
    make_compute_metrics(errors := Errors())(EvalPrediction(np.array([[0.5], [2.0]]), np.array([0.25, 1.0])))
    assert errors.given == ([0.5, 2.0], [0.25, 1.0])
    with pytest.raises(PadkitError, match="Pass model="):
        make_compute_metrics(Tags())(EvalPrediction(logits, labels))


def test_options_and_two_scores_of_one_name():
    prediction = EvalPrediction(np.array([[0.0, 1.0], [0.0, 1.0]]), np.array([1, 0]))
    assert make_compute_metrics(Averaged())(prediction) == {"average": "binary"}
    scores = make_compute_metrics(Recording(), Recording(), (Averaged(), {"average": "micro"}))(prediction)
    assert scores == {"accuracy": 0.5, "recording_accuracy": 0.5, "average": "micro"}


def test_metrics_on_a_long_row_read_the_logits_in_chunks(tmp_path):
    model, [ids] = tiny_model("llama", vocab_size=50_000, max_position_embeddings=2048), token_rows([1500])
    guesses = model.lm_head(model.model(torch.tensor([ids])).last_hidden_state[0].detach()).argmax(-1)
    compute_metrics = make_compute_metrics(metric := Recording())
    trainer = PadkitTrainer(model, arguments(tmp_path), compute_metrics=compute_metrics)
    with LargestTensor(last_dimension=50_000) as logits:
        trainer.evaluate([{"input_ids": ids}])
    assert 0 < logits.size < 1500 * 50_000 / 2
    assert metric.given[0] == guesses[:-1].tolist()
