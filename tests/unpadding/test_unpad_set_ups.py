"""`unpad` beside accelerate and hub kernels, and what its first call costs. The oracle is each row alone."""

import gc
import warnings
import weakref
from copy import deepcopy

import pytest
import torch
from accelerate import Accelerator

from hf_padkit import PadkitTrainer, unpad
from hf_padkit.models.running_pass import running_pass
from tests.support.counting import positions_embedded_by
from tests.support.padded_batches import ROWS, assert_close, labelled, padded
from tests.support.training import arguments, gradient_of, relative_error
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")

UNLIKE = token_rows([5, 14, 3, 9], seed=4)


def passes_of(model, monkeypatch):
    """Return a list that receives the record of each pass. A hook would change what padkit does."""
    passes, embedding, forward = [], model.get_input_embeddings(), torch.nn.Embedding.forward

    def recording(module, ids):
        passes.extend([running_pass()] * (module is embedding))
        return forward(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", recording)
    return passes


@pytest.mark.parametrize(
    ("pair", "rows"), [(("gpt2", "causal_lm"), UNLIKE), (("bert", "base"), ROWS), (("bert", "seq_cls"), ROWS)]
)
def test_a_first_call_tries_only_what_it_needs(pair, rows, monkeypatch):
    passes = passes_of(model := tiny_model(*pair), monkeypatch)
    with unpad(model):
        model(**padded(rows))
        assert len(passes) <= 14 and not any(record.tree for record in passes)
        passes.clear()
        model(**padded(rows))
    assert len(passes) == 1


def test_sharing_is_tried_once_a_batch_shares(monkeypatch):
    passes = passes_of(model := tiny_model("gpt2"), monkeypatch)
    with unpad(model):
        for rows in (UNLIKE, ROWS):
            model(**padded(rows))
        passes.clear()
        model(**padded(ROWS))
    assert [bool(record.tree) for record in passes] == [True]


@pytest.mark.parametrize("side", ["right", "left", "both"])
def test_a_question_answering_loss_is_that_of_the_rows_alone(side):
    model, batch = tiny_model("bert", "qa"), padded(UNLIKE, side)
    starts, ends = torch.tensor([1, 7, 0, 2]), torch.tensor([4, 13, 2, 2])
    losses = [
        model(torch.tensor([row]), start_positions=start[None], end_positions=end[None]).loss
        for row, start, end in zip(UNLIKE, starts, ends, strict=True)
    ]
    (expected := sum(losses) / len(losses)).backward()
    gradient, first = gradient_of(model), batch["attention_mask"].argmax(1)
    model.zero_grad()
    with unpad(model):
        (loss := model(**batch, start_positions=first + starts, end_positions=first + ends).loss).backward()
        starts[2], ends[2] = 3, 3  # beyond its row, so that it is ignored
        without_it = model(**batch, start_positions=first + starts, end_positions=first + ends).loss
    assert_close([loss, without_it], [expected, (sum(losses) - losses[2]) / 3])
    assert relative_error(gradient_of(model), gradient) < 1e-4


@pytest.mark.parametrize("unpads_first", [True, False])
def test_a_bare_encoder_that_accelerate_prepares_for_bfloat16(unpads_first, fresh_accelerate):
    model, batch = tiny_model("bert", "base", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0), padded(ROWS)
    exact = torch.cat([model(torch.tensor([row]))[0][0] for row in ROWS])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = torch.cat([model(torch.tensor([row]))[0][0] for row in ROWS])
    accelerator, seen = Accelerator(cpu=True, mixed_precision="bf16"), positions_embedded_by(model)
    if unpads_first:
        unpad(model)
    model = accelerator.prepare(model).train()
    unpad(model)
    assert relative_error(model(**batch)[0][batch["attention_mask"].bool()], exact) < 2 * relative_error(rounded, exact)
    assert seen == [sum(map(len, ROWS))] and not torch.is_autocast_enabled("cpu")


def refusing_float32(model):
    def kernel(states):
        if states.dtype == torch.float32:
            raise RuntimeError("This kernel only supports half precision.")
        return torch.nn.functional.silu(states)

    model.model.layers[0].mlp.act_fn.forward = kernel
    return model


@pytest.mark.parametrize("way", ["unpad, prepare", "prepare, unpad", "trainer"])
def test_a_kernel_that_refuses_float32_is_measured_under_the_autocast(way, tmp_path, fresh_accelerate):
    model, batch = tiny_model("llama").train(), labelled(padded(UNLIKE, "right"))
    expected, seen = model(**batch).loss.item(), positions_embedded_by(refusing_float32(model))
    if way == "trainer":
        args = arguments(tmp_path, bf16=True, per_device_train_batch_size=4, gradient_accumulation_steps=1)
        loss = PadkitTrainer(model, args, train_dataset=[{"input_ids": row} for row in UNLIKE]).train().training_loss
    else:
        steps = {"unpad": unpad, "prepare": Accelerator(cpu=True, mixed_precision="bf16").prepare}
        for step in way.split(", "):
            steps[step](model)
        loss = model(**labelled(padded(UNLIKE, "left"))).loss.item()
    assert loss == pytest.approx(expected, rel=0.01) and seen == [sum(map(len, UNLIKE))]


@pytest.mark.newest
def test_with_hub_kernels_a_training_step_takes_one_pass(monkeypatch):
    pytest.importorskip("kernels")
    model, batch = tiny_model("llama"), labelled(padded(UNLIKE, "left"))
    expected = model(**labelled(padded(UNLIKE, "right"))).loss
    with warnings.catch_warnings(action="ignore"):  # no kernel is fetched for a CPU
        model.set_use_kernels(True)
        passes = passes_of(model, monkeypatch)
        unpad(model)
        for _ in range(3):
            passes.clear()
            loss = model.eval().train()(**batch).loss
    assert len(passes) == 1
    assert_close(loss, expected)


def test_a_model_under_unpad_can_be_freed_and_its_copy_generates_in_the_engine():
    model, batch = tiny_model("gpt2"), padded(UNLIKE, "right")
    expected = [model.generate(torch.tensor([row]), max_new_tokens=2)[0, -2:].tolist() for row in UNLIKE]
    unpad(model)
    model(**batch)
    copy, alive = deepcopy(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    with unpad(copy, generate=True):
        assert copy.generate(**batch, max_new_tokens=2)[:, -2:].tolist() == expected
