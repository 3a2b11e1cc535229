"""Verdicts are kept for each set of conditions, passing errors leave none, and measuring leaves no trace."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_padkit import PadkitWarning, UnifiedCollator, assert_consistent, explain, generate, predict, score, unpad
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import trials_of
from hf_padkit.engine.strategies.padded import Padded
from tests.support.counting import positions_embedded_by
from tests.support.zoo import tiny_model, token_rows

ROWS = token_rows([3, 11, 7, 5, 9, 4])


def out_of_memory_in_batches(model):
    """Gives the switch: while that list is not empty, any pass of over 12 ids fails."""
    failing = [True]

    def fail(_, inputs):
        if failing and inputs[0].numel() > 12:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.get_input_embeddings().register_forward_pre_hook(fail)
    return failing


def logits_of(model, rows):
    return predict(model, None, rows)


def logprobs_of(model, rows):
    return [one.token_logprobs for one in score(model, None, rows)]


def tokens_of(model, rows):
    return [one.token_ids for one in generate(model, None, rows, max_new_tokens=1)]


@pytest.mark.parametrize("call", [logits_of, logprobs_of, tokens_of])
def test_running_out_of_memory_in_the_probe_is_no_verdict(call):
    model, expected = tiny_model("llama"), call(tiny_model("llama"), ROWS)
    failing, passes = out_of_memory_in_batches(model), positions_embedded_by(model)
    with pytest.warns(PadkitWarning, match="for this call, since it could not be measured just now"):
        torch.testing.assert_close(call(model, ROWS), expected, atol=1e-4, rtol=0)
    failing.clear(), passes.clear()
    torch.testing.assert_close(call(model, ROWS), expected, atol=1e-4, rtol=0)
    assert len(passes) == 1
    assert UnifiedCollator(None, model=model)([{"input_ids": ids} for ids in ROWS])["input_ids"].shape == (6, 11)


def test_a_collator_measures_again_after_a_passing_error():
    failing = out_of_memory_in_batches(model := tiny_model("gpt2"))
    with pytest.warns(PadkitWarning, match="just now"):
        collator = UnifiedCollator(None, model=model, padding_side="left")
    failing.clear()
    assert collator([{"input_ids": ids} for ids in ROWS])["position_ids"][0, -1] == 2


@pytest.mark.parametrize("condition", ["autocast", "adapter", "attention"])
def test_each_condition_is_measured_once(condition):
    model, passes, counts = get_peft_model(tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM")), [], []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    for changed in (False, False, True, False, True):
        passes.clear()
        if condition == "attention":
            model.set_attn_implementation("eager" if changed else "sdpa")
        change = {"autocast": lambda: torch.autocast("cpu"), "adapter": model.disable_adapter}.get(
            condition, nullcontext
        )
        with change() if changed else nullcontext():
            predict(model, None, ROWS)
        counts.append(len(passes))
    # A model with a hook is audited in every call, which takes up to three passes.
    assert min(counts[0], counts[2]) > 4 >= max(counts[1], *counts[3:])


class MergingAdapter(torch.nn.Linear):
    """It merges into its weight in eval mode, as loralib's layers do."""

    def train(self, mode=True):
        if mode == self.merged:
            delta = self.update * (-1 if mode else 1)
            if self.rebinds:
                self.weight.data = self.weight.data + delta
            else:
                self.weight.data += delta
            self.merged = not mode
        return super().train(mode)

    def forward(self, states):
        return super().forward(states) + (0 if self.merged else states @ self.update.T)


@pytest.mark.parametrize("rebinds", [False, True])
@pytest.mark.parametrize(
    "call",
    [logits_of, tokens_of, lambda model, _: explain(model, training=True), lambda model, _: assert_consistent(model)],
)
def test_an_adapter_that_merges_in_eval_mode_is_as_it_was(call, rebinds):
    model = tiny_model("llama").train()
    layer = model.model.layers[0].mlp.down_proj
    layer.__class__, layer.merged, layer.rebinds = MergingAdapter, False, rebinds
    layer.update = torch.nn.Parameter(torch.randn_like(layer.weight) / 5)
    model.model.norm.eval()
    before, modes = deepcopy(model.state_dict()), [module.training for module in model.modules()]
    call(model, ROWS)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert [module.training for module in model.modules()] == modes and not layer.merged
    model(torch.tensor(ROWS[:1])).logits.sum().backward()
    assert layer.update.grad.any()


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_two_threads_under_unpad_beside_predict(attention):
    model, [beginning] = tiny_model("llama", attention=attention), token_rows([20], seed=5)
    rows = [beginning + ending for ending in ROWS[:3]]
    batch, alone = padded(rows), [model(torch.tensor([row])).logits[0].detach() for row in rows]

    @torch.no_grad()
    def gap(number):
        if number % 3 == 2:
            return (predict(model, None, rows)[1] - alone[1]).abs().max()
        if number % 3 == 1:
            return (model(**padded(rows[:1])).logits[0] - alone[0]).abs().max()
        return (model(**batch).logits[batch["attention_mask"].bool()] - torch.cat(alone)).abs().max()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with unpad(model), ThreadPoolExecutor(2) as threads:
            assert max(threads.map(gap, range(150))) < 2e-4
    finally:
        sys.setswitchinterval(interval)
    assert model.config._attn_implementation == attention


def test_a_faint_leak_is_found_under_a_coarse_float32_that_stays_switched_on(request):
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "bf16"
    model, seen = tiny_model("llama"), set()
    model.register_forward_pre_hook(lambda *_: seen.add(products.fp32_precision))
    assert rules_for(model).right.safe and seen == {"bf16"}
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + 1e-3 * out.mean(1, keepdim=True))
    assert not rules_for(model).right.safe


def test_a_model_may_turn_cudnn_off_inside_the_probe():
    model = tiny_model("llama")

    def without_cudnn(*_):
        with torch.backends.cudnn.flags(enabled=False):
            return None

    model.model.norm.register_forward_hook(without_cudnn)
    assert rules_for(model).right.safe


def test_unpad_with_checkpointing_walks_the_modules_a_fixed_number_of_times(monkeypatch):
    def walks_with(layers):
        model = get_peft_model(tiny_model("llama", num_hidden_layers=layers), LoraConfig(task_type="CAUSAL_LM")).train()
        model.gradient_checkpointing_enable()
        visits, named_modules = [], torch.nn.Module.named_modules
        with unpad(model), monkeypatch.context() as patch:
            model(**padded(ROWS)).logits.sum().backward()
            patch.setattr(
                torch.nn.Module,
                "named_modules",
                lambda *given, **more: visits.append(1) or named_modules(*given, **more),
            )
            model(**padded(ROWS)).logits.sum().backward()
        return len(visits)

    assert walks_with(16) < 4.5 * walks_with(4)


def test_a_new_strategy_needs_no_trial_of_its_own():
    new = Padded("once more", "left", "padding on the left once more")
    assert new.verdict(rules_for(tiny_model("gpt2"), trials_of(new))).safe
    assert not new.verdict(rules_for(tiny_model("rwkv"), trials_of(new))).safe
