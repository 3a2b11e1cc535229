"""What belongs to one prompt stays with it: the state of the user's processors and criteria, and its adapter."""

import random
from collections import Counter, defaultdict, deque
from copy import deepcopy
from queue import Queue

import numpy as np
import peft
import pytest
import torch
import transformers
from datasets import Dataset

from hf_padkit import PadkitError, explain, generate, generate_iter
from tests.generation.test_generation import ENDS, NEW, PROMPTS, alone, build
from tests.support.counting import positions_embedded_by
from tests.support.zoo import tiny_model, token_rows


class Slotted:
    __slots__ = ("count",)


def bump_a_slot(state):
    state.count = getattr(state, "count", 0) + 1
    return state.count


def bump_an_item(state):
    state[0] += 1
    return int(state[0])


def counting_draws(make, draw):
    generator = make()
    draws = [draw(generator) for _ in range(200)]
    return make, lambda state: draws.index(draw(state)) + 1


# Each has a way to make the state, and one to count a call in it.
STATES = {
    "tensor": (lambda: torch.zeros(()), lambda state: int(state.add_(1))),
    "tensor's data": (lambda: torch.tensor([0, torch.nan]), lambda state: bump_an_item(state.data)),
    "array": (lambda: np.zeros(2), bump_an_item),
    "list": (list, lambda state: state.append(0) or len(state)),
    "long list": (lambda: [0] * 5000, bump_an_item),
    "shrinking list": (lambda: [5, 4, 3, 2, 1], list.pop),
    "deque": (deque, lambda state: state.append(0) or len(state)),
    "dict": (dict, lambda state: state.setdefault(len(state), len(state) + 1)),
    "large dict": (lambda: dict.fromkeys(range(5000), 0), bump_an_item),
    "shrinking dict": (lambda: dict.fromkeys([5, 4, 3, 2, 1]), lambda state: state.pop(min(state)) or 5 - len(state)),
    "counter": (Counter, bump_an_item),
    "set": (set, lambda state: state.add(len(state)) or len(state)),
    "nested": (lambda: {"calls": ([0],)}, lambda state: bump_an_item(state["calls"][0])),
    "slots": (Slotted, bump_a_slot),
    "Python's generator": counting_draws(lambda: random.Random(0), random.Random.random),
    "NumPy's generator": counting_draws(lambda: np.random.default_rng(0), lambda state: state.random()),
    "NumPy's old generator": counting_draws(lambda: np.random.RandomState(0), lambda state: state.rand()),
    "torch's generator": counting_draws(torch.Generator, lambda state: torch.rand((), generator=state)),
}


class StopAtFifthCall:
    __module__ = "torch_helpers"

    def __init__(self, state, count):
        self.state, self.count = state, count

    def __call__(self, input_ids, scores, **_):
        return torch.full((len(input_ids),), self.count(self.state) >= 5)


@pytest.fixture(scope="module")
def endless():
    model = tiny_model("llama")
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize("options", [{}, {"max_time": 60}], ids=["together", "one at a time"])
@pytest.mark.parametrize("kind", STATES)
def test_each_prompt_starts_from_the_state_of_the_calls_start(endless, kind, options):
    make, count = STATES[kind]
    results = generate(endless, None, PROMPTS[:4], stopping_criteria=[StopAtFifthCall(make(), count)], **NEW, **options)
    assert [len(result.token_ids) for result in results] == [5] * 4


def test_a_state_in_a_default_argument_or_behind_one_of_transformers_own_processors(endless):
    def allowed(_, ids, calls=[]):  # noqa: B006
        calls.append(ids)
        return [10 + len(calls)]

    processor = transformers.PrefixConstrainedLogitsProcessor(allowed, 1)
    results = generate(endless, None, PROMPTS[:3], max_new_tokens=3, logits_processor=[processor])
    assert [result.token_ids for result in results] == [[11, 12, 13]] * 3


def test_containers_afterwards_hold_every_prompts_additions(endless):
    log, lengths, by_prompt, queue = ["before"], set(), {}, Queue()

    def record(input_ids, scores):
        log.append(input_ids.shape[1])
        lengths.add(input_ids.shape[1])
        by_prompt[tuple(input_ids[0].tolist())] = len(log)
        queue.put(1)
        return scores

    generate(endless, None, PROMPTS, max_new_tokens=2, logits_processor=[record])
    expected = [len(prompt) + step for prompt in PROMPTS for step in (0, 1)]
    assert (log[0], sorted(log[1:]), lengths) == ("before", sorted(expected), set(expected))
    assert (sorted(by_prompt.values()), queue.qsize()) == ([2] * 6 + [3] * 6, 12)


def test_lists_that_several_prompts_begin_under_one_key_are_all_kept(endless):
    by_step = defaultdict(list)

    def note(input_ids, scores):
        by_step["all"].append(input_ids.shape[1])
        return scores

    generate(endless, None, PROMPTS, max_new_tokens=2, logits_processor=[note])
    assert sorted(by_step["all"]) == sorted(len(prompt) + step for prompt in PROMPTS for step in range(2))


def test_a_log_may_be_read_and_emptied_between_results(endless):
    criterion, read = StopAtFifthCall([], STATES["list"][1]), 0
    rows = [{"input_ids": prompt, "max_new_tokens": most} for prompt, most in zip(PROMPTS, [2, 9, 9], strict=False)]
    lengths = {}
    for index, result in generate_iter(endless, None, rows, stopping_criteria=[criterion]):
        lengths[index], read = len(result.token_ids), read + len(criterion.state)
        criterion.state.clear()
    assert (lengths, read, criterion.state) == ({0: 2, 1: 5, 2: 5}, 12, [])


def lora(**settings):
    modules = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **modules | settings)


def with_two_adapters(name="llama", **settings):
    settings = {"modules_to_save": ["lm_head"]} | settings
    model = peft.get_peft_model(build(name), lora(**settings))
    model.add_adapter("second", lora(**settings | {"modules_to_save": ["lm_head"]}))
    torch.nn.init.normal_(model.base_model.model.lm_head.modules_to_save["second"].weight, std=0.2)
    return model.eval()


def alone_with(model, name, prompt, **options):
    model = deepcopy(model)
    if name == "__base__":
        with model.disable_adapter():
            return alone(model, prompt, **options)
    model.set_adapter(name or "default")
    return alone(model, prompt, **options)


def state_of(model):
    hooks = sum(len(module._forward_pre_hooks) for module in model.modules())
    active = [repr(getattr(module, "active_adapter", None)) for module in model.modules()]
    return hooks, active, [weight.requires_grad for weight in model.parameters()]


NAMES = ["second", "default", "__base__", "second", None, "default"]


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"num_beams": 2}),
        ("llama", {"use_dora": True}, {}),
        pytest.param("lfm2", {"target_modules": ["w1"], "modules_to_save": None}, {}, marks=pytest.mark.newest),
    ],
)
def test_each_prompt_gets_the_adapter_that_it_names(name, settings, options):
    model, options = with_two_adapters(name, **settings), options | {"max_new_tokens": 4}
    prompts, before = [PROMPTS[1] + prompt for prompt in PROMPTS], state_of(model)
    expected = [alone_with(model, own, prompt, **options) for own, prompt in zip(NAMES, prompts, strict=True)]
    assert expected != [alone(model, prompt, **options) for prompt in prompts]
    rows = [{"input_ids": prompt, "adapter_names": own} for own, prompt in zip(NAMES, prompts, strict=True)]
    for index, result in generate_iter(model, None, Dataset.from_list(rows), **options):
        assert ([result.token_ids], state_of(model)) == (expected[index], before)
    assert [[one.token_ids] for one in generate(model, None, prompts, adapter_names=NAMES, **options)] == expected


def test_a_beginning_is_shared_only_under_one_adapter():
    model, beginning = with_two_adapters(), token_rows([30], seed=5)[0]
    computed, prompts = positions_embedded_by(model), [[*beginning, token] for token in (11, 12, 13, 14)]
    generate(model, None, prompts, adapter_names=["default", "second"] * 2, max_new_tokens=1)
    assert sum(computed) == 2 * (30 + 2)


def test_adapters_that_cannot_be_given_are_refused():
    model = with_two_adapters()
    with pytest.raises(PadkitError, match=r"Prompt 1 asks for the adapter 'third'.*'second'"):
        generate(model, None, PROMPTS[:2], adapter_names=["default", "third"])
    with pytest.raises(PadkitError, match="one name for each of the 2 prompts"):
        generate(model, None, PROMPTS[:2], adapter_names=["default"])
    with pytest.raises(PadkitError, match=r"Prompt 0.*the model has none"):
        generate(build("llama"), None, [{"input_ids": [11], "adapter_names": "second"}])
    model.merge_adapter()
    before = state_of(model)
    with pytest.raises(PadkitError, match="unmerge_adapter"):
        generate(model, None, PROMPTS[:1], adapter_names=["second"])
    assert state_of(model) == before


VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
METHODS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(**VIRTUAL),
    "prefix tuning": lambda: peft.PrefixTuningConfig(**VIRTUAL),
    "p-tuning": lambda: peft.PromptEncoderConfig(**VIRTUAL, encoder_hidden_size=8),
    "activated lora": lambda: lora(alora_invocation_tokens=[95, 96]),
    "dora": lambda: lora(use_dora=True),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
}
INVOKING = [[11, 12, 95, 96, 13, 14], [11, 12, 23, 24, 95, 96, 25, 26], [11, 12, 31, 32, 33, 34], [11, 12, 95, 96]]


@pytest.mark.parametrize("method", METHODS)
def test_every_kind_of_adapter_gives_the_tokens_of_the_single_run(method):
    model = peft.get_peft_model(build("llama"), METHODS[method]()).eval()
    for options in (NEW, NEW | {"do_sample": True}):
        expected = [alone(model, prompt, 3, **options) for prompt in INVOKING]
        assert [[one.token_ids] for one in generate(model, None, INVOKING, seed=[3] * 4, **options)] == expected
    assert explain(model)["continuous_batching"].available == (method in ("dora", "ia3"))


@pytest.mark.parametrize("method", ["LORA", "PROMPT_TUNING", "PREFIX_TUNING"])
def test_adapters_of_an_encoder_decoder(method):
    settings = {"init_lora_weights": False} if method == "LORA" else {"num_virtual_tokens": 3}
    config = peft.get_peft_config({"peft_type": method, "task_type": "SEQ_2_SEQ_LM", **settings})
    model = peft.get_peft_model(build("t5"), config).eval()
    for prompt, result in zip(PROMPTS, generate(model, None, PROMPTS, **NEW), strict=True):
        ids = torch.tensor([prompt])
        new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), eos_token_id=ENDS, **NEW)[0, 1:]
        assert result.token_ids == new.tolist()


def test_an_activated_lora_that_fails_leaves_no_hooks():
    model = peft.get_peft_model(build("llama"), METHODS["activated lora"]()).eval()
    before = state_of(model)
    with pytest.raises(PadkitError, match="Beam search"):
        generate(model, None, INVOKING, num_beams=2, **NEW)
    assert state_of(model) == before
