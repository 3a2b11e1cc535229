"""A first call leaves the model and the process as they were, and another thread sees nothing of its checks."""

import logging
import pickle
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import MethodType

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model

import hf_padkit as padkit
from hf_padkit.models.running_pass import running_pass
from hf_padkit.models.state import unpadded_models
from tests.support.training import numeral_tokenizer
from tests.support.zoo import tiny_model, token_rows

ROWS = token_rows([3, 11, 7, 5])
PAIRS = [(row[:-1], row[-1:]) for row in ROWS]
IDS = torch.tensor(ROWS[1:2])


def under_unpad(model):
    batch = padkit.left_pad(None, ROWS)
    with padkit.unpad(model), torch.no_grad():
        model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])


ENTRY_POINTS = {
    "predict": lambda model: padkit.predict(model, None, ROWS),
    "predict_iter": lambda model: list(padkit.predict_iter(model, None, ROWS, output="hidden_states")),
    "score": lambda model: padkit.score(model, None, PAIRS),
    "score_iter": lambda model: list(padkit.score_iter(model, None, PAIRS, bitwise=True)),
    "choose": lambda model: padkit.choose(model, numeral_tokenizer(), ["11 12 13 14 15 16"], [" 21", " 22 23"]),
    "generate": lambda model: padkit.generate(model, None, ROWS, max_new_tokens=2, do_sample=True, seed=0),
    "generate_iter": lambda model: list(padkit.generate_iter(model, None, ROWS, max_new_tokens=2, num_beams=2)),
    "left_pad": lambda model: padkit.left_pad(None, ROWS, model=model),
    "position_ids_from_mask": lambda model: padkit.position_ids_from_mask(torch.ones(1, 3), model),
    "UnifiedCollator": lambda model: padkit.UnifiedCollator(None, model=model),
    "explain": lambda model: padkit.explain(model, training=True),
    "unpad": under_unpad,
    "check_consistency": lambda model: padkit.check_consistency(model, inputs=ROWS),
}


def fresh_model():
    """Its adapter and its norms are still constant, so the probe puts random values in their place."""
    return get_peft_model(tiny_model("llama", redraw=False), LoraConfig(task_type="CAUSAL_LM")).eval()


def process_state():
    loggers = [logging.getLogger(name) for name in ("transformers", "hf_padkit", None)]
    generators = torch.get_rng_state().numpy().tobytes(), np.random.get_state()[1].tobytes(), random.getstate()
    return generators, list(warnings.filters), [logger.level for logger in loggers], torch.backends.cudnn.enabled


def weights_of(model):
    return [(weight.data_ptr(), weight.detach().numpy().tobytes()) for weight in model.parameters()]


def structure_of(model):
    modules = [(name, part.training, sorted(vars(part))) for name, part in model.named_modules()]
    hooks = [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()]
    filters = [list(handler.filters) for handler in logging.getLogger("transformers").handlers]
    return modules, hooks, deepcopy(vars(model.config)), filters


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_the_model_and_the_process_are_as_before_and_also_meanwhile(name):
    ENTRY_POINTS[name](fresh_model())  # importing a library may add a warning filter
    model, main_thread_only, looks = fresh_model(), [], []
    with torch.no_grad():
        expected = model(IDS).logits
    model.generate(IDS, max_new_tokens=1)  # PEFT's own `generate` leaves attributes behind

    @torch.no_grad()
    def look():
        return process_state(), weights_of(model), torch.allclose(model(IDS).logits, expected, atol=1e-5, rtol=0)

    def let_another_thread_look(*_):
        # A call under unpad would wait for the lock, and so never overlaps.
        is_unpadded = model.get_base_model() in unpadded_models
        if not main_thread_only and (running_pass().is_a_check or not is_unpadded):
            main_thread_only.append(True)
            looks.append(other.submit(look_without_a_call if is_unpadded or name == "unpad" else look).result())
            main_thread_only.clear()

    def look_without_a_call():
        return process_state(), weights_of(model), True

    model.get_base_model().model.norm.register_forward_hook(let_another_thread_look)
    before, structure = look_without_a_call(), structure_of(model)
    with ThreadPoolExecutor(1) as other:
        ENTRY_POINTS[name](model)
    assert looks and all(seen == before for seen in looks)
    assert look_without_a_call() == before and structure_of(model) == structure


@pytest.mark.parametrize("layer", [None, 1])
def test_a_model_can_be_pickled_after_its_hidden_states_were_read(layer):
    model = tiny_model("llama")
    states = padkit.predict(model, None, ROWS, output="hidden_states", layer=layer)
    alone = pickle.loads(pickle.dumps(model))(IDS, output_hidden_states=True).hidden_states
    torch.testing.assert_close(states[1], alone[layer or -1][0], atol=1e-4, rtol=0)


def test_the_probes_random_weights_stay_out_of_autocasts_cache(request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model, untouched = accelerator.prepare(fresh_model(), fresh_model())
    with accelerator.autocast():
        ours, stock_afterwards = padkit.predict(model, None, ROWS)[1], model(IDS).logits[0]
    expected = untouched(IDS).logits[0]
    assert torch.equal(stock_afterwards, expected)
    torch.testing.assert_close(ours, expected, atol=0.01, rtol=0)


def test_the_same_hook_or_forward_set_again_is_not_measured_again():
    model, checks = tiny_model("llama"), []
    layer = model.model.layers[0].mlp

    def count(*_):
        checks.extend([1] * running_pass().is_a_check)

    def kernel(self, states):
        return type(self).forward(self, states)

    for _ in range(2):
        checks.clear()
        layer.forward = MethodType(kernel, layer)
        with model.model.norm.register_forward_hook(count):
            padkit.predict(model, None, ROWS)
    assert len(checks) == 3  # a model with a hook is audited in every call


@pytest.mark.parametrize(
    ("model_type", "head", "most"),
    [("gpt2", "causal_lm", 8), ("opt", "causal_lm", 8), ("bert", "base", 8)]
    + [pytest.param(name, "causal_lm", 12, marks=pytest.mark.newest) for name in ("lfm2", "qwen3_5_text")],
)
@pytest.mark.parametrize("beginning", [[], [11, 12, 13]], ids=["apart", "alike"])
def test_a_first_call_makes_few_passes(model_type, head, most, beginning):
    def passes_of(call, rows):
        model, passes = tiny_model(model_type, head), []
        model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
        call(model, None, rows)
        return len(passes)

    rows = [beginning + row for row in ROWS]
    for call in (padkit.predict, padkit.score) if head == "causal_lm" else (padkit.predict,):
        assert passes_of(call, rows) <= most
        assert passes_of(call, rows[:1]) == 2


def test_a_later_call_walks_the_modules_once(monkeypatch):
    from hf_padkit.models import introspection

    model, walks, walk = fresh_model(), [], introspection.submodules_of
    padkit.score(model, None, PAIRS)
    monkeypatch.setattr(introspection, "submodules_of", lambda root: walks.append(root) or walk(root))
    padkit.score(model, None, PAIRS)
    assert walks == [model]
