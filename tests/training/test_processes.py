"""Run as a test, this file starts itself on two processes, where `main` makes the assertions."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import Trainer

from hf_padkit import LengthGroupedBatchSampler, PadkitTrainer, PadkitTrainerMixin, UnifiedCollator
from tests.support.processes import run_on_processes
from tests.support.training import (
    arguments,
    assert_exact_steps,
    class_weighted,
    completions,
    in_steps,
    loss_of_one_batch,
    numeral_tokenizer,
    problem,
    record_batches,
    relative_error,
    steps_of,
)
from tests.training.test_loss_weights import assert_weighted_step, with_weights


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes(tmp_path):
    assert run_on_processes(2, __file__, tmp_path).stdout.count("finished in a world of 2") == 2


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def settings(folder, **changes):
    return arguments(folder, ddp_backend="gloo", ddp_find_unused_parameters=False, **changes)


class GathersStatistics(PadkitTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.accelerator.gather(torch.ones(1))
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def exact_steps(folder):
    """The last step has one row, so one process has none."""
    for name in ("llama", "gpt2", "seq2seq", "classes", "tags", "answers"):
        model, rows = problem(name, count=17)
        trainer = PadkitTrainer(model, settings(folder), train_dataset=rows, max_batch_tokens=45)
        assert_exact_steps(trainer, in_steps(rows, 8))
    model, rows = problem("classes", count=17)
    stream = Dataset.from_list(rows).to_iterable_dataset()
    assert_exact_steps(PadkitTrainer(model, settings(folder, max_steps=3), train_dataset=stream), in_steps(rows, 8))
    foreign = UnifiedCollator(None, model=model).__call__
    assert_exact_steps(PadkitTrainer(model, settings(folder), foreign, rows), in_steps(rows, 8))
    trainer = GathersStatistics(model, settings(folder), train_dataset=rows, max_batch_tokens=45)
    assert_exact_steps(trainer, in_steps(rows, 8))
    trainer.evaluate(rows)
    batches = [[0], [1, 2, 3, 4, 5], [6], [7, 8], [*range(9, 17)]]
    assert_exact_steps(PadkitTrainer(model, settings(folder), None, rows, batch_sampler=batches), in_steps(rows, 9))


def weighted_steps(folder):
    for name, per_token in (("llama", True), ("classes", False)):
        for kind in (PadkitTrainer, Trainer):
            model, rows = problem(name, count=8)
            rows = with_weights(rows, per_token=per_token)
            assert_weighted_step(kind(model, settings(folder), UnifiedCollator(None), rows), rows)


def same_run_as_stock_with_balanced_work(folder):
    moves = []
    for kind in (Trainer, PadkitTrainer):
        model, rows = problem("llama", count=16)
        rows = [{"input_ids": row["input_ids"], "labels": [-100, *row["input_ids"][1:]]} for row in rows]
        before, seen = weights(model), record_batches(model)
        one_batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        args = settings(folder, learning_rate=0.05, train_sampling_strategy="random", num_train_epochs=2, **one_batch)
        kind(model, args, UnifiedCollator(None, model=model), rows).train()
        moves.append(weights(model) - before)
    assert relative_error(moves[1], moves[0]) < 1e-4
    tokens = gather_object([sum(batch["input_ids"].numel() for batch in seen)])
    assert sum(tokens) == 2 * sum(len(row["input_ids"]) for row in rows)
    assert max(tokens) < 1.15 * min(tokens)


def evaluation(folder):
    for name, count in (("classes", 11), ("llama", 11), ("llama", 1)):
        model, rows = problem(name, count=count)
        output = PadkitTrainer(model, settings(folder, per_device_eval_batch_size=2)).predict(rows)
        assert output.metrics["test_loss"] == pytest.approx(loss_of_one_batch(model, rows).item(), rel=1e-5)
        for prediction, row in zip(output.predictions, rows, strict=True):
            alone = model(torch.tensor([row["input_ids"]])).logits[0].detach()
            np.testing.assert_allclose(prediction[: len(alone)], alone, atol=1e-4)


def resuming(folder):
    def run(order, checkpoint=None):
        model, rows = problem("gpt2", count=17, resid_pdrop=0.1)
        sampler = LengthGroupedBatchSampler(rows, max_batch_tokens=50) if order == "budget" else None
        changes = {"train_sampling_strategy": "random" if sampler else order, "save_strategy": "steps", "save_steps": 1}
        args = settings(folder, learning_rate=0.05, num_train_epochs=3, **changes)
        trainer = PadkitTrainer(model, args, train_dataset=rows, batch_sampler=sampler)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return weights(model)

    for order in ("random", "group_by_length", "budget"):
        final = run(order)
        for step in (3, 4):
            assert relative_error(run(order, str(folder / f"checkpoint-{step}")), final) < 1e-6


def losses_of_other_classes(folder):
    steps = []
    for kind in (Trainer, PadkitTrainer):
        model, rows = problem("classes", count=16)
        args = settings(folder, per_device_train_batch_size=4, gradient_accumulation_steps=1)
        args.average_tokens_across_devices = False
        steps.append(
            steps_of(kind(model, args, UnifiedCollator(None, model=model), rows, compute_loss_func=class_weighted))
        )
    assert relative_error(steps[1], steps[0]) < 1e-4
    if not hasattr(Trainer, "get_resumed_dataloader"):  # TRL needs a newer Transformers
        return
    from trl import SFTConfig, SFTTrainer

    steps = []
    for kind in (SFTTrainer, type("Ours", (PadkitTrainerMixin, SFTTrainer), {})):
        args = settings(folder, kind=SFTConfig, bf16=False)
        trainer = kind(problem("llama")[0], args, None, Dataset.from_list(completions()), None, numeral_tokenizer())
        steps.append(steps_of(trainer))
    assert relative_error(steps[1], steps[0]) < 1e-4
    assert trainer.state.log_history[-1]["padding_fraction"] == 0


def a_prepared_loader(folder):
    accelerator = PadkitTrainer(problem("classes")[0], settings(folder)).accelerator
    sampler = LengthGroupedBatchSampler(list(range(1, 15)), batch_size=4)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(14), batch_sampler=sampler))
    assert loader.total_batch_size == 8
    gathered = [
        row for batch in loader for row in accelerator.gather_for_metrics(batch.tolist(), use_gather_object=True)
    ]
    assert sorted(gathered) == list(range(14))


def main(folder):
    warnings.simplefilter("ignore")
    for scenario in (
        exact_steps,
        weighted_steps,
        same_run_as_stock_with_balanced_work,
        evaluation,
        resuming,
        losses_of_other_classes,
        a_prepared_loader,
    ):
        scenario(folder)
    print(f"finished in a world of {torch.distributed.get_world_size()}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
