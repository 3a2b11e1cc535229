"""Pipelines, rollouts, choices, long inputs and checks of the user's code on CUDA, on one device and over two."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorForSeq2Seq, Trainer, pipeline

from hf_padkit import check_consistency, choose, predict, predict_iter, unpad
from tests.gpu.test_entry_points_on_a_gpu import ALIKE, UNLIKE, assert_as_alone, in_every_set_up, models_for
from tests.support import pretend_cuda
from tests.support.collating import encoder_tokenizer
from tests.support.pretend_cuda import ANY_GPU
from tests.support.training import numeral_tokenizer
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")

on_one_device = pytest.mark.parametrize("device", [pytest.param("cuda", marks=ANY_GPU)])
quick_on_two_devices = in_every_set_up(quick=["two devices, tied head on the first"])


def padded(rows, side):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to("cuda")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@quick_on_two_devices
def test_choices_windows_and_streams(set_up):
    model, oracle = models_for(set_up)
    chosen = [torch.tensor(one.logprobs) for one in choose(model, numeral_tokenizer(), ALIKE, ["20", "30"])]
    assert_as_alone(chosen, oracle, ALIKE, set_up, lambda logits, _: logits[-1].log_softmax(-1)[[20, 30]])
    streamed = dict(predict_iter(model, None, iter(UNLIKE)))
    assert_as_alone([streamed[at] for at in range(len(UNLIKE))], oracle, UNLIKE, set_up)
    [logits] = predict(model, None, [ids := UNLIKE[-1]], overlap=7, max_input_length=16)
    assert_as_alone([logits[:16]], oracle, [ids[:16]], set_up)
    assert_as_alone([logits[16:]], oracle, [ids[9:]], set_up, lambda logits, _: logits[7:])


@pytest.mark.parametrize(
    "set_up", [pytest.param("float32", marks=ANY_GPU), pytest.param("two devices", marks=pytest.mark.pretend_cuda)]
)
def test_a_padded_call_of_generate(set_up):
    (model, oracle), options = models_for(set_up), {"max_new_tokens": 4, "min_new_tokens": 4}
    with unpad(model, generate=True):
        output = model.generate(**padded(UNLIKE, "right"), **options)
    assert output.is_cuda
    assert output[:, -4:].tolist() == [
        oracle.generate(torch.tensor([ids]), **options)[0, -4:].tolist() for ids in UNLIKE
    ]


@on_one_device
def test_a_pipeline(device):
    texts, parts = ["the cat sat on the mat", "yes", "no no"], {"tokenizer": encoder_tokenizer(padding_side="left")}
    expected = pipeline("text-classification", tiny_model("bert", "seq_cls"), device="cpu", **parts)(texts)
    pipe = pipeline("text-classification", tiny_model("bert", "seq_cls"), device=device, **parts)
    with unpad(pipe):
        assert pipe(texts, batch_size=3) == [pytest.approx(one, abs=1e-4) for one in expected]


@on_one_device
@pytest.mark.parametrize(("side", "cause"), [("right", None), ("left", "padding_leaks")])
def test_the_check_of_a_function(device, side, cause):
    model = tiny_model("gpt2").to(device)

    def first_logits(rows):
        batch = padded(rows, side)
        return [
            logits[mask.bool()][0] for logits, mask in zip(model(**batch).logits, batch["attention_mask"], strict=True)
        ]

    report = check_consistency(first_logits, inputs=UNLIKE)
    assert (report.ok, report.cases[0].cause) == (cause is None, cause), str(report)


@on_one_device
@pytest.mark.parametrize(("side", "ok"), [("right", True), ("left", False)])
def test_the_check_of_a_trainer(device, side, ok, tmp_path):
    model, tokenizer = tiny_model("gpt2").to(device), numeral_tokenizer()
    tokenizer.padding_side = side
    args = pretend_cuda.training_arguments(model, tmp_path, per_device_train_batch_size=3)
    rows = [{"input_ids": ids, "labels": ids} for ids in UNLIKE + ALIKE]
    report = check_consistency(Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), rows))
    assert report.ok == ok and report.cases[0].status == ("pass" if ok else "fail"), str(report)
