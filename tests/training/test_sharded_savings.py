"""Run as a test, this file starts itself on two processes: the sparse head and the tree under DDP and FSDP2."""

import sys
import warnings
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch.distributed.tensor import DTensor

from hf_padkit import PadkitTrainer
from tests.support.processes import run_on_processes
from tests.support.training import (
    arguments,
    gradient_of,
    in_steps,
    loss_of_one_batch,
    problem,
    record_batches,
    relative_error,
    rows_that_begin_alike,
)


@pytest.mark.processes
@pytest.mark.newest
def test_two_processes(tmp_path):
    assert run_on_processes(2, __file__, tmp_path).stdout.count("all steps were exact") == 2


def allow_fsdp_on_a_cpu():
    """accelerate drops its FSDP plugin where there is no GPU."""
    stock = AcceleratorState.__init__

    def keeping_the_plugin(self, *given, fsdp_plugin=None, **options):
        stock(self, *given, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = keeping_the_plugin


def weights(model):
    whole = (weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters())
    return torch.cat([weight.detach().flatten() for weight in whole])


def exact_steps(folder, rows, *, tied, **engine):
    """The processes hold unequal numbers of labels and passes, and in the last step one holds no row."""
    model = problem("llama", tie_word_embeddings=tied)[0]
    oracle, before, seen = deepcopy(model), weights(model), record_batches(model)
    args = arguments(folder, ddp_backend="gloo", learning_rate=0.1, lr_scheduler_type="constant", **engine)
    trainer = PadkitTrainer(model, args, train_dataset=rows, max_batch_tokens=45)
    trainer.train()
    for step in in_steps(rows, 8):
        oracle.zero_grad()
        loss_of_one_batch(oracle, step).backward()
        torch.nn.utils.vector_to_parameters(weights(oracle) - 0.1 * gradient_of(oracle), oracle.parameters())
    assert relative_error(weights(model) - before, weights(oracle) - before) < 1e-4
    assert seen and not any("labels" in batch for batch in seen)  # so the loss came through the sparse head
    assert isinstance(model.lm_head.weight, DTensor) == ("fsdp" in engine)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss_of_one_batch(oracle, rows).item(), rel=1e-4)
    return sum(batch["input_ids"].numel() for batch in seen)


def main(folder):
    warnings.simplefilter("ignore")
    allow_fsdp_on_a_cpu()
    for engine in ({"ddp_find_unused_parameters": False}, {"fsdp": True, "fsdp_config": {"version": 2}}):
        for tied in (True, False):
            exact_steps(folder, problem("llama", count=17)[1], tied=tied, **engine)
            alike = rows_that_begin_alike(9)
            assert exact_steps(folder, alike, tied=tied, **engine) < 0.45 * sum(len(row["input_ids"]) for row in alike)
    print("all steps were exact", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
