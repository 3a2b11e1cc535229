"""What GPU set-ups need, as far as stand-ins can show it on a CPU, and the real thing where there is a GPU."""

from copy import deepcopy

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AttentionInterface, AttentionMaskInterface

from hf_padkit import PadkitTrainer, PadkitWarning, generate, predict, score, unpad
from hf_padkit.compat.transformers_internals import ATTENTION_SETTING
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.models.attention.backend import attend
from hf_padkit.models.attention.masks import MaskRule, build_mask
from tests.support.training import (
    arguments,
    gradient_of,
    loss_of_one_batch,
    problem,
    record_batches,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model, token_rows


def with_a_flash_stand_in(model):
    """Like flash attention, it takes half precision alone, and keeps the examples of a flat row apart."""

    def kernel(module, query, key, value, mask, **options):
        if not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("FlashAttention only supports fp16 and bf16")
        return attend(module, query, key, value, mask, **options)

    name = "stand_in_for_flash"
    AttentionInterface.register(name, kernel)
    AttentionMaskInterface.register(name, build_mask)
    vars(model.config)[ATTENTION_SETTING] = name
    return model


def step_of(model, rows, folder, **changes):
    seen = record_batches(model)
    args = arguments(folder, per_device_train_batch_size=len(rows), gradient_accumulation_steps=1, **changes)
    return steps_of(PadkitTrainer(model, args, train_dataset=rows)), seen


def exact_gradient(model, rows):
    loss_of_one_batch(oracle := deepcopy(model), rows).backward()
    return gradient_of(oracle)


def test_flash_attention_with_float32_weights_is_measured_under_autocast(tmp_path):
    model, rows = problem("llama", count=6)
    expected = exact_gradient(model, rows)
    gradient, seen = step_of(with_a_flash_stand_in(model), rows, tmp_path, bf16=True)
    assert [batch["input_ids"].shape for batch in seen] == [(1, sum(len(row["input_ids"]) for row in rows))]
    assert relative_error(gradient, expected) < 0.1


def test_a_kernel_that_fails_only_as_it_really_runs_is_given_up_with_a_warning(tmp_path):
    model, rows = problem("llama", count=6)

    def leak_in_half_precision(module, inputs, output):
        is_flat = len(output) == 1 and output.shape[1] > 16
        return output + 3 * output.flip(1) if is_flat and torch.is_autocast_enabled("cpu") else output

    model.model.layers[0].mlp.register_forward_hook(leak_in_half_precision)
    with pytest.warns(PadkitWarning, match="takes a slower path, since on its own device and at its own precision"):
        _, seen = step_of(model, rows, tmp_path, bf16=True)
    assert all("attention_mask" in batch for batch in seen)


def test_quantised_layers_are_measured_at_their_compute_precision():
    class Quantised(torch.nn.Linear):
        """Rounds as bitsandbytes does, and a little differently in each shape, as real kernels do."""

        def forward(self, states):
            output = super().forward(states) * (1 + 2e-3 * (states.shape[:2].numel() % 3))
            return output.to(self.compute_dtype).to(states.dtype)

    model = tiny_model("llama")
    layer = model.model.layers[0].mlp.down_proj
    layer.__class__, layer.compute_dtype = Quantised, torch.bfloat16
    assert rules_for(model).flat_on_padkit.safe and rules_for(model).left.safe


def test_the_hooks_of_a_device_map_leave_the_mask_unbuilt(monkeypatch):
    model, rows = tiny_model("llama"), token_rows([7, 3, 12])
    expected = [model(torch.tensor([ids])).logits[0] for ids in rows]
    for layer in model.model.layers:
        add_hook_to_module(layer, AlignDevicesHook(execution_device="cpu"))
    predict(model, None, rows)
    monkeypatch.setattr(MaskRule, "dense", property(lambda _: pytest.fail("the dense mask was built")))
    seen = record_batches(model.train())
    torch.testing.assert_close(predict(model, None, rows), expected, atol=1e-4, rtol=0)
    assert all(len(batch["input_ids"]) == 1 for batch in seen)


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["sdpa", "flash_attention_2", "compiled", "quantised"])
def test_a_step_in_mixed_precision_on_a_gpu(tmp_path, kernel):
    model, rows = problem("llama", count=6)
    if kernel == "quantised":
        pytest.importorskip("bitsandbytes")
        from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
        from transformers import BitsAndBytesConfig

        model.save_pretrained(tmp_path / "model")
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
        model = type(model).from_pretrained(tmp_path / "model", quantization_config=four_bits, device_map={"": 0})
        adapter = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = get_peft_model(prepare_model_for_kbit_training(model), adapter)
    expected = exact_gradient(model, rows).cpu()
    if kernel == "flash_attention_2":
        pytest.importorskip("flash_attn")
        model.cuda().set_attn_implementation(kernel)
    gradient, seen = step_of(model, rows, tmp_path, use_cpu=False, bf16=True, torch_compile=kernel == "compiled")
    assert len(seen) == 1 and relative_error(gradient.cpu(), expected) < 0.1


@pytest.mark.cuda
def test_shared_beginnings_the_sparse_head_and_unpad_on_a_gpu():
    model, rows = tiny_model("llama").cuda(), [row["input_ids"] for row in rows_that_begin_alike(6)]
    alone = [model(torch.tensor([ids]).cuda()).logits[0].cpu() for ids in rows]
    for result, logits, ids in zip(score(model, None, rows), alone, rows, strict=True):
        expected = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        torch.testing.assert_close(result.token_logprobs, expected, atol=1e-3, rtol=0)
    padded = torch.tensor([[0, 0, *rows[0]], [9, 9, *rows[0]]]).cuda()
    with unpad(model):
        logits = model(input_ids=padded, attention_mask=(padded > 0).long()).logits
    torch.testing.assert_close(logits[0, 2:].cpu(), alone[0], atol=1e-3, rtol=0)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_that_is_spread_over_two_gpus(tmp_path):
    (model := tiny_model("llama")).save_pretrained(tmp_path)
    places = {"model.layers.1": 1} | dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm"], 0)
    spread = type(model).from_pretrained(tmp_path, device_map=places | {"model.rotary_emb": 0, "lm_head": 0})
    rows = token_rows([7, 3, 12])
    torch.testing.assert_close(predict(spread, None, rows), predict(model, None, rows), atol=1e-3, rtol=0)
    assert generate(spread, None, rows, max_new_tokens=3) == generate(model, None, rows, max_new_tokens=3)
