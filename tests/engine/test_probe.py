import pickle
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaConfig

from hf_padkit import PadkitError, UnifiedCollator, assert_consistent, left_pad, predict
from hf_padkit.engine.audit import Audit
from hf_padkit.engine.probe.cache import rules_for
from tests.support.zoo import tiny_model, token_rows

# Whether right padding, left padding and a flat row work, as found by hand on models with redrawn weights.
KNOWN = {
    ("llama", "causal_lm"): (True, True, True),
    ("gpt2", "causal_lm"): (True, True, True),
    ("mixtral", "causal_lm"): (True, True, True),
    ("mamba", "causal_lm"): (True, True, False),
    ("lfm2", "causal_lm"): (True, True, False),
    ("bart", "causal_lm"): (True, False, False),
    ("rwkv", "causal_lm"): (True, False, False),
    ("convbert", "masked_lm"): (False, False, False),
    ("mobilebert", "seq_cls"): (False, False, False),
    ("bert", "seq_cls"): (True, False, False),
    ("xlnet", "seq_cls"): (False, True, False),
}


def safe_layouts(model):
    rules = rules_for(model)
    return rules.right.safe, rules.left.safe, rules.flat.safe


@pytest.mark.parametrize("pair", KNOWN, ids="-".join)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fresh_and_half_precision_models_get_the_same_verdicts(pair, dtype):
    assert safe_layouts(tiny_model(*pair, redraw=False).to(dtype)) == KNOWN[pair]


@pytest.mark.cuda
@pytest.mark.parametrize("pair", KNOWN, ids="-".join)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verdicts_on_a_gpu_with_tf32_on(pair, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    model, state = tiny_model(*pair, redraw=False).to("cuda", dtype), torch.cuda.get_rng_state()
    assert safe_layouts(model) == KNOWN[pair]
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faint_leak_in_a_hook_is_found_and_forgotten_with_the_hook(dtype):
    model = tiny_model("llama").to(dtype)
    assert rules_for(model).right.safe
    with model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + 1e-3 * out.mean(1, keepdim=True)):
        assert safe_layouts(model) == (False, False, False)
        with pytest.raises(PadkitError, match=r"padding_leaks.*equal length"):
            UnifiedCollator(None, model=model)([{"input_ids": ids} for ids in token_rows([3, 5])])
    assert safe_layouts(model) == (True, True, True)


def test_rows_that_affect_each_other_run_alone():
    model, rows = tiny_model("llama"), token_rows([5, 5, 5])
    model.model.norm.register_forward_hook(lambda _, __, out: out + out.mean((0, 1)))
    for result, ids in zip(predict(model, None, rows), rows, strict=True):
        torch.testing.assert_close(result, model(torch.tensor([ids])).logits[0])


def test_a_subclass_is_judged_by_what_it_does():
    class DropsPositions(GPT2LMHeadModel):
        def forward(self, input_ids=None, position_ids=None, **options):
            return super().forward(input_ids, **options)

    model = tiny_model("gpt2")
    model.__class__ = DropsPositions
    with pytest.raises(PadkitError, match=r"wrong_position_ids.*hf_padkit.generate"):
        left_pad(None, token_rows([3, 5]), model=model)


def test_wrappers_and_adapters():
    model = tiny_model("gpt2")
    assert rules_for(torch.nn.DataParallel(model)) is rules_for(model)
    adapted = get_peft_model(tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM"))
    assert safe_layouts(adapted) == (True, True, True)
    first = rules_for(adapted)
    with adapted.disable_adapter():
        assert rules_for(adapted) is not first
    prompted = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    rows = token_rows([3, 6, 6])
    for result, ids in zip(predict(prompted, None, rows), rows, strict=True):
        torch.testing.assert_close(result, prompted(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


def test_rules_are_measured_once_until_the_model_changes():
    model = tiny_model("llama")
    first = rules_for(model)
    model(torch.tensor([[11, 12]]), output_hidden_states=True)
    assert rules_for(model.train()) is first
    assert pickle.loads(pickle.dumps(first)) == first
    model.set_attn_implementation("eager")
    second = rules_for(model)
    assert (first.attention, second.attention) == ("sdpa", "eager")
    assert rules_for(model.half()) is not second


@pytest.mark.parametrize("pair", [("big_bird", "seq_cls"), ("llama", "causal_lm"), ("t5", "seq2seq")], ids="-".join)
def test_the_probe_leaves_no_trace(pair):
    model = tiny_model(*pair, redraw=False, **{"attention_type": "block_sparse"} if "big" in pair[0] else {}).train()
    next(model.children()).eval()

    def state():
        modules = [(name, id(m), m.training, len(m._forward_hooks), set(vars(m))) for name, m in model.named_modules()]
        tensors = [t.tolist() for t in (*model.parameters(), *model.buffers(), torch.get_rng_state())]
        return modules, tensors, deepcopy(vars(model.config)), [weight.grad for weight in model.parameters()]

    before = state()
    assert rules_for(model).measured
    assert state() == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_rescales_its_weights_in_eval_mode_is_unharmed(dtype):
    model, ids = tiny_model("rwkv", rescale_every=1).to(dtype), torch.tensor(token_rows([5]))
    untouched = deepcopy(model)
    assert rules_for(model).right.safe
    assert_consistent(model, inputs=token_rows([3, 5]), cases=["right_padding"])
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    assert torch.equal(model(ids).logits, untouched(ids).logits)


@pytest.mark.parametrize("name", ["gpt2", "bart", "llama"])
def test_a_model_without_weights_is_measured_on_a_twin(name):
    assert safe_layouts(tiny_model(name).to("meta")) == KNOWN[name, "causal_lm"]


def test_the_twin_of_a_large_model_is_small():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig())
    assert sum(weight.numel() for weight in model.parameters()) > 6e9
    assert safe_layouts(model) == (True, True, True)


def test_a_model_that_cannot_be_measured_gets_batches_of_equal_length():
    model, rows = tiny_model("fnet", "masked_lm"), token_rows([50, 60, 50])

    def refuse_short_rows(_, inputs, options):
        assert options["input_ids"].shape[1] >= 50

    model.register_forward_pre_hook(refuse_short_rows, with_kwargs=True)
    assert not rules_for(model).measured
    for result, ids in zip(predict(model, None, rows), rows, strict=True):
        torch.testing.assert_close(result, model(input_ids=torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "roberta", "opt", "bart", "gptj", "ctrl", "llama", "xglm", "bloom"])
def test_the_hard_limit_is_where_the_model_really_fails(name):
    model = tiny_model(name, max_position_embeddings=40)
    limit = rules_for(model).hard_limit
    model(torch.tensor(token_rows([limit or 100])))
    if limit is not None:
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.tensor(token_rows([limit + 1])))


def test_a_call_runs_only_the_trials_that_it_needs(monkeypatch):
    model, passes = tiny_model("gpt2"), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(Audit, "sample", lambda *_, **__: None)
    predict(model, None, token_rows([3, 5]))
    assert set(rules_for(model, ()).verdicts) == {"runs_alone", "flat_on_padkit"}
    assert len(passes) == 1 + 2 + 1  # a single run, the trial, and the call
    left_pad(None, token_rows([3, 5]), model=model)
    assert rules_for(model, ()).left.safe and "right" not in rules_for(model, ()).verdicts
