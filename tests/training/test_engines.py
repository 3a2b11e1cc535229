"""Run as a test, this file starts itself on two processes, which train under one engine."""

import gc
import os
import sys
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_padkit import PadkitTrainer, PadkitWarning, UnifiedCollator, check_consistency
from hf_padkit.models.running_pass import running_pass
from tests.support.counting import record_inputs
from tests.support.faulty import TRIGGER, holds_the_trigger, leaky_model
from tests.support.processes import run_on_processes
from tests.support.training import (
    arguments,
    in_steps,
    loss_of_one_batch,
    numeral_tokenizer,
    problem,
    record_batches,
    relative_error,
    rows_that_begin_alike,
)
from tests.support.zoo import tiny_model, token_rows

with_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")


@pytest.mark.processes
@pytest.mark.newest
@pytest.mark.parametrize(
    "engine", [pytest.param("torch", marks=pytest.mark.slow), pytest.param("deepspeed", marks=with_deepspeed)]
)
def test_two_processes(engine, tmp_path):
    assert run_on_processes(2, __file__, engine, tmp_path).stdout.count("all steps were exact") == 2


@pytest.mark.processes
@pytest.mark.newest
def test_one_process_runs_out_of_memory_in_an_audit(tmp_path):
    output = run_on_processes(2, __file__, "out_of_memory", tmp_path, timeout=300).stdout
    assert output.count("went on under DDP") == output.count("raised under FSDP") == 2


def allow_fsdp_on_a_cpu():
    """accelerate drops its FSDP plugin where there is no GPU."""
    stock = AcceleratorState.__init__

    def keeping_the_plugin(self, *given, fsdp_plugin=None, **options):
        stock(self, *given, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = keeping_the_plugin


def allow_deepspeed_on_a_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    del os.environ["ACCELERATE_USE_CPU"]
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # it would need a compiler
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)


def zero(stage):
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 50_000)
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
    config = {"zero_optimization": sharding, "zero_allow_untested_optimizer": True, **dict.fromkeys(automatic, "auto")}
    return {"deepspeed": config, "use_cpu": False}


def llama(**changes):
    unset_hf_deepspeed_config()  # or the last run's ZeRO-3 would shard it as it is built
    return problem("llama", **changes)


def weights(model):
    def whole(weight):
        if hasattr(weight, "ds_id"):
            return sys.modules["deepspeed"].utils.safe_get_full_fp32_param(weight)
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    return torch.cat([whole(weight).detach().flatten() for weight in model.parameters() if weight.requires_grad])


def settings(folder, **changes):
    return arguments(folder, ddp_backend="gloo", learning_rate=0.1, lr_scheduler_type="constant", **changes)


def trainer_for(folder, model, rows, collator=None, budget=45, **changes):
    return PadkitTrainer(model, settings(folder, **changes), collator, rows, rows, max_batch_tokens=budget)


def train_alone(oracle, rows, most_norm=0, loss_of=loss_of_one_batch):
    optimizer = torch.optim.SGD(oracle.parameters(), lr=0.1)
    for step in in_steps(rows, 8):
        optimizer.zero_grad()
        loss_of(oracle, step).backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), most_norm or float("inf"))
        optimizer.step()


def exact_steps(folder, model, rows, *, runs=1, evaluates_first=False, **changes):
    """The processes hold unequal numbers of labels and passes, and in the last step one holds no row."""
    oracle, before, seen = deepcopy(model), weights(model), record_batches(model)
    trainer = trainer_for(folder, model, rows, **changes)
    if evaluates_first:
        trainer.evaluate(rows)
    for _ in range(runs):
        trainer.train()
        train_alone(oracle, rows, trainer.args.max_grad_norm)
    assert relative_error(weights(model) - before, weights(oracle) - before) < 1e-4, changes
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss_of_one_batch(oracle, rows).item(), rel=1e-4)
    for logits, row in zip(trainer.predict(rows[:3]).predictions, rows[:3], strict=True):
        alone = oracle(torch.tensor([row["input_ids"]])).logits[0]
        torch.testing.assert_close(torch.tensor(logits[: len(alone)]), alone, atol=1e-3, rtol=0)
    return seen


def every_feature(folder, **engine):
    alike = rows_that_begin_alike(9)
    for tied in (True, False):
        model, rows = llama(count=17, tie_word_embeddings=tied)
        more = {"max_grad_norm": 0.5, "gradient_checkpointing": True} if tied else {}
        seen = exact_steps(folder, model, rows, **engine | more)
        assert seen and not any("labels" in batch for batch in seen)  # so the loss came through the sparse head
    seen = exact_steps(folder, llama()[0], alike, **engine)
    assert sum(batch["input_ids"].numel() for batch in seen) < 0.45 * sum(len(row["input_ids"]) for row in alike)
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    exact_steps(folder, get_peft_model(llama(tie_word_embeddings=False)[0], adapter), rows, **engine)
    return model


def compact_and_audited(folder, **engine):
    """A hybrid skips a stock collator's padding, and a fault that one process sees makes both give the strategy up."""
    unset_hf_deepspeed_config()
    hybrid, rows = tiny_model("lfm2"), rows_that_begin_alike(9)
    computed = record_inputs(hybrid.model.layers[0].feed_forward.w2, lambda states: states.shape[:-1].numel())
    exact_steps(folder, hybrid, rows, collator=DataCollatorForSeq2Seq(numeral_tokenizer()), budget=200, **engine)
    assert (
        max(len(row["input_ids"]) for row in rows) < computed[0] < 0.6 * sum(len(row["input_ids"]) for row in rows[:4])
    )

    unset_hf_deepspeed_config()
    faulty, ids = leaky_model(holds_the_trigger), token_rows([5, 3, 8, 4, 6, 7, 5, 4] * 2)
    ids[2][1] = TRIGGER
    rows = [{"input_ids": row, "labels": row} for row in ids]
    oracle, before = deepcopy(faulty), weights(faulty)
    with pytest.warns(PadkitWarning, match="falls back to a safer way"):
        trainer_for(folder, faulty, rows, **engine).train()
    train_alone(oracle, rows, loss_of=loss_of_single_runs)
    assert relative_error(weights(faulty) - before, weights(oracle) - before) < 1e-4


def loss_of_single_runs(model, rows):
    singles = [torch.tensor([row["input_ids"]]) for row in rows]
    return sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in singles) / sum(
        ids.numel() - 1 for ids in singles
    )


def resumes(folder, **engine):
    finals = []
    for checkpoint in (None, str(folder / "checkpoint-1")):
        model, rows = llama(count=17)
        trainer = trainer_for(
            folder, model, rows, save_strategy="no" if checkpoint else "steps", save_steps=1, **engine
        )
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        finals.append(weights(model))
    assert relative_error(*finals) < 1e-6


def checked_under(engine, **launch):
    """With the settings that `accelerate launch` puts into the environment."""
    model = llama()[0]
    with patch.dict(
        os.environ,
        {f"ACCELERATE_{name}" if name.startswith(("USE", "DEEP")) else name: value for name, value in launch.items()},
    ):
        case = check_consistency(model, cases=["trainer"], num_processes=2).cases[0]
        assert (case.status, case.engine, case.world_size) == ("pass", engine, 2), case
        model.lm_head.register_forward_hook(scale_the_gradient)
        assert check_consistency(model, cases=["trainer"], num_processes=2).cases[0].status == "fail"


def scale_the_gradient(module, inputs, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient * gradient.shape[:2].numel())


def bytes_in_tensors():
    gc.collect()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
    storages = [(one.to_local() if isinstance(one, DTensor) else one).untyped_storage() for one in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def gradient_bytes_between_passes(folder, kind, **engine):
    """What this process holds after a step's first pass beyond what it held before, as a share of the weights."""
    (model, rows), held = llama(count=16, intermediate_size=2048), []
    whole, options = sum(weight.nbytes for weight in model.parameters()), {"max_batch_tokens": 2}
    args, collator = settings(folder, max_steps=1, **engine), UnifiedCollator(None, model=model)
    trainer = kind(model, args, collator, rows, **options if kind is PadkitTrainer else {})
    step = trainer.accelerator.backward

    def backward(*arguments, **options):
        step(*arguments, **options)
        held.append(bytes_in_tensors() if len(held) < 2 else 0)

    class Starting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            held.append(bytes_in_tensors())

    trainer.accelerator.backward = backward
    trainer.add_callback(Starting)
    trainer.train()
    assert len(held) > 2
    return (held[1] - held[0]) / whole


def stays_sharded(folder, **engine):
    ours, stock = (gradient_bytes_between_passes(folder, kind, **engine) for kind in (PadkitTrainer, Trainer))
    print(f"share of the gradient between passes: {ours:.3f}, stock {stock:.3f}", flush=True)
    assert ours <= min(stock, 0.5) + 0.02, (ours, stock)  # the rest is ids and masks


def sharded_at_load(folder):
    from transformers.distributed import DistributedConfig

    (oracle, rows), saved = llama(count=17), folder / "model"
    oracle.save_pretrained(saved)
    torch.distributed.barrier()
    model = type(oracle).from_pretrained(saved, distributed_config=DistributedConfig(fsdp_size=2))
    trains_as_if_whole(model, oracle, rows, settings(folder))


def in_the_stock_trainer(folder, **engine):
    unset_hf_deepspeed_config()
    model, rows = tiny_model("llama", "token_cls", num_labels=5, classifier_dropout=0.0), problem("tags", count=16)[1]
    oracle, before = deepcopy(model), weights(model)
    trainer = Trainer(model, settings(folder, **engine), UnifiedCollator(numeral_tokenizer()), rows)
    trainer.train()
    train_alone(oracle, rows)
    assert relative_error(weights(model) - before, weights(oracle) - before) < 1e-4
    assert trainer.evaluate(rows[:11])["eval_loss"] == pytest.approx(
        loss_of_one_batch(oracle, rows[:11]).item(), rel=1e-4
    )


def under_torch(folder):
    allow_fsdp_on_a_cpu()
    ddp, fsdp = {"ddp_find_unused_parameters": False}, {"fsdp": True, "fsdp_config": {"version": 2}}
    compact_and_audited(folder, **ddp)
    every_feature(folder, **ddp)
    exact_steps(folder, *llama(count=17), evaluates_first=True, runs=2, **ddp)
    exact_steps(folder, *llama(count=17), ddp_static_graph=True, **ddp)
    exact_steps(folder, *llama(count=17), eval_on_start=True, **ddp)
    sharded_at_load(folder)
    assert isinstance(every_feature(folder, **fsdp), FSDPModule)
    resumes(folder, optim="adamw_torch", **fsdp)  # torch cannot restore an optimizer without a state
    stays_sharded(folder, **fsdp)
    in_the_stock_trainer(folder, **fsdp)
    compact_and_audited(folder, **fsdp)
    checked_under("FSDP2", USE_FSDP="true", FSDP_VERSION="2", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP")


def out_of_memory_in_an_audit(folder):
    """Under DDP both processes go on. Under FSDP the other one is inside a collective, and neither may take a step."""

    class Failing(TrainerCallback):
        """Strikes in the audit, which is the first check after the set-up."""

        has_begun, failures = False, 0

        def on_train_begin(self, *_, **__):
            self.has_begun = True

        def strikes(self, ids):
            if self.has_begun and running_pass().is_a_check and os.environ["RANK"] == "1":
                self.failures += 1
                raise torch.OutOfMemoryError("CUDA out of memory.")

    def failing_trainer(**engine):
        trainer = trainer_for(folder, leaky_model((failing := Failing()).strikes), rows, **engine)
        trainer.add_callback(failing)
        return trainer, failing

    allow_fsdp_on_a_cpu()
    rows = [{"input_ids": ids, "labels": ids} for ids in token_rows([5, 3] * 4)]
    trainer, failing = failing_trainer(ddp_find_unused_parameters=False)
    model = trainer.model
    oracle, before = tiny_model("llama"), weights(model)
    trainer.train()
    train_alone(oracle, rows)
    assert relative_error(weights(model) - before, weights(oracle) - before) < 1e-4
    assert bool(failing.failures) == (os.environ["RANK"] == "1")
    print("went on under DDP", flush=True)

    trainer, _ = failing_trainer(fsdp=True, fsdp_config={"version": 2})
    with pytest.raises(torch.OutOfMemoryError if os.environ["RANK"] == "1" else RuntimeError):
        trainer.train()
    assert trainer.state.global_step == 0
    print("raised under FSDP", flush=True)
    os._exit(0)  # as an error that nobody catches would, which ends the other's wait


def trains_as_if_whole(model, oracle, rows, args):
    before = weights(oracle)
    PadkitTrainer(model, args, train_dataset=rows, max_batch_tokens=45).train()
    train_alone(oracle, rows)
    assert relative_error(weights(model) - before, weights(oracle) - before) < 1e-4


def under_deepspeed(folder):
    allow_deepspeed_on_a_cpu()
    exact_steps(folder, *llama(count=17), **zero(1))
    for stage in (2, 3):
        assert hasattr(every_feature(folder, **zero(stage)).lm_head.weight, "ds_id") == (stage == 3)
        compact_and_audited(folder, **zero(stage))
        resumes(folder / str(stage), **zero(stage))
        stays_sharded(folder, **zero(stage))
        in_the_stock_trainer(folder, **zero(stage))
        launch = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": str(stage)}
        checked_under(f"DeepSpeed ZeRO-{stage}", **launch)

    (oracle, rows), saved = llama(count=17), folder / "model"
    oracle.save_pretrained(saved)
    torch.distributed.barrier()
    args = settings(folder, **zero(3))
    model = type(oracle).from_pretrained(saved)
    assert model.lm_head.weight.numel() == 0
    trains_as_if_whole(model, oracle, rows, args)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scenarios = {"torch": under_torch, "deepspeed": under_deepspeed, "out_of_memory": out_of_memory_in_an_audit}
    scenarios[sys.argv[1]](Path(sys.argv[2]))
    print("all steps were exact", flush=True)
