"""Run as a test, this file starts itself on two processes, where `main` makes the assertions."""

import pytest
import torch
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_padkit import PadkitError, PadkitWarning, generate, predict, score, unpad
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.models.running_pass import running_pass
from tests.support.processes import run_on_processes
from tests.support.zoo import tiny_model, token_rows


@pytest.mark.processes
@pytest.mark.slow
def test_two_processes():
    assert run_on_processes(2, __file__).stdout.count("finished in a world of 2") == 2


def main():
    accelerator, model, rows = Accelerator(cpu=True), tiny_model("gpt2"), token_rows([3, 14, 7, 7, 1])
    wrapped, seen, failing = accelerator.prepare(model), [], False

    def watch(module, inputs, options):
        seen.append(options["input_ids"].numel() * (not running_pass().is_a_check))
        assert not (failing and accelerator.process_index == 1), "planted"

    model.register_forward_pre_hook(watch, with_kwargs=True)
    rules_for(wrapped)
    for inputs in (rows, rows[:1]):
        seen.clear()
        results = predict(wrapped, None, inputs, accelerator=accelerator)
        assert accelerator.gather(torch.tensor([sum(seen)])).sum() == sum(map(len, inputs))
        torch.testing.assert_close(results, [model(input_ids=torch.tensor([ids])).logits[0] for ids in inputs])
        options = {"max_new_tokens": 6, "do_sample": True, "seed": 3}
        shared = generate(wrapped, None, inputs, accelerator=accelerator, **options)
        assert shared == generate(model, None, inputs, max_batch_tokens=1, **options)
    for own in ([[10, 11], [12 + accelerator.process_index]], rows[: accelerator.process_index]):
        for call in (predict, generate, score):
            with pytest.raises(PadkitError, match=r"Input \d differs between process 0"):
                call(model, None, own, accelerator=accelerator)
    failing = True
    with pytest.raises((PadkitError, AssertionError), match="planted"):
        predict(model, None, rows, accelerator=accelerator)

    sharded = fully_shard(tiny_model("llama"), mesh=init_device_mesh("cpu", (2,)))
    if accelerator.is_main_process:  # one process alone can measure it, so the probe holds no collective
        assert rules_for(sharded).flat.safe
    with pytest.raises(PadkitError, match="sharded"):
        predict(sharded, None, rows, accelerator=accelerator)
    ids = torch.tensor([[10, 11, 12], [13, 14, 15 + accelerator.process_index]])
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "min_new_tokens": 3}
    with unpad(sharded, generate=True), pytest.warns(PadkitWarning, match="the model is sharded"):
        assert torch.equal(sharded.generate(**call), tiny_model("llama").generate(**call))
    print(f"finished in a world of {accelerator.num_processes}", flush=True)


if __name__ == "__main__":
    main()
