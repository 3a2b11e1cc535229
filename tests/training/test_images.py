"""Run as a test, this file also starts itself on two processes, of which often only one has an image."""

import sys
import warnings
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from transformers import Trainer

from hf_padkit import PadkitTrainer, UnifiedCollator, encode, generate
from tests.support.processes import run_on_processes
from tests.support.training import arguments, gradient_of, in_steps, record_batches, relative_error, steps_of
from tests.support.vision import KINDS, alone, image_rows, loss_of_the_rows, tiny_vlm
from tests.training.test_engines import allow_fsdp_on_a_cpu, weights

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("form", ["raw", "stored", "pixels"])
def test_a_step_is_that_of_the_rows_alone(family, form, tmp_path):
    (model, processor), raw = tiny_vlm(family), image_rows(family)
    rows = {"raw": raw, "stored": encode(raw, processor), "pixels": [alone(processor, row) for row in raw]}[form]
    args, seen = arguments(tmp_path, per_device_train_batch_size=3), record_batches(model)
    trainer = PadkitTrainer(model, args, train_dataset=rows, processing_class=None if form == "pixels" else processor)
    gradient, passes = steps_of(trainer), list(seen)
    (loss := loss_of_the_rows(model.eval(), processor, raw)).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    for logits, row in zip(trainer.predict(rows).predictions, raw, strict=True):
        expected = model(**alone(processor, row)).logits[0]
        torch.testing.assert_close(torch.tensor(logits[: len(expected)]), expected, atol=1e-3, rtol=0)
    assert not any("labels" in batch for batch in passes)  # so the loss came through the sparse head
    assert family == "mllama" or len(passes) <= 2


@pytest.mark.parametrize("form", ["raw", "stored"])
def test_so_is_a_step_of_the_stock_trainer(form, tmp_path):
    (model, processor), raw = tiny_vlm("llava"), image_rows("llava")
    rows = encode(raw, processor) if form == "stored" else raw
    gradient = steps_of(
        Trainer(model, arguments(tmp_path, per_device_train_batch_size=3), UnifiedCollator(processor), rows)
    )
    loss_of_the_rows(model.eval(), processor, raw).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes(tmp_path):
    assert run_on_processes(2, __file__, tmp_path).stdout.count("no process waited") == 2


def main(folder):
    allow_fsdp_on_a_cpu()
    for engine in ({"ddp_find_unused_parameters": False}, {}, {"fsdp": True, "fsdp_config": {"version": 2}}):
        (model, processor), rows = tiny_vlm("smolvlm"), image_rows("smolvlm", (1, 0, 0, 0, 0, 0, 0, 0, 2))
        oracle, before = deepcopy(model), weights(model)
        changes = {"ddp_backend": "gloo", "learning_rate": 0.1, "lr_scheduler_type": "constant", **engine}
        args = arguments(folder, per_device_train_batch_size=1, **changes)
        trainer = PadkitTrainer(model, args, train_dataset=rows, processing_class=processor, max_batch_tokens=30)
        if not engine:
            assert generate(model, processor, rows, max_new_tokens=3, accelerator=trainer.accelerator) == generate(
                model, processor, rows, max_new_tokens=3
            )
        trainer.train()
        optimizer = torch.optim.SGD(oracle.parameters(), lr=0.1)
        for step in in_steps(rows, 4):
            optimizer.zero_grad()
            loss_of_the_rows(oracle, processor, step).backward()
            optimizer.step()
        assert relative_error(weights(model) - before, weights(oracle) - before) < 1e-4, engine
        expected = loss_of_the_rows(oracle, processor, rows[:5]).item()
        assert trainer.evaluate(rows[:5])["eval_loss"] == pytest.approx(expected, rel=1e-4)
    print("no process waited", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
