"""`generate` on pretend CUDA: its results, and what a step of decoding asks of the device."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, StoppingCriteriaList

from hf_padkit import generate
from hf_padkit.generation.choosing.criteria import HostCriterion
from tests.generation.test_generation import NEW, OPTIONS, PROMPTS, assert_as_alone, build, steps_of
from tests.support import pretend_cuda
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.pretend_cuda

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}


class StopOnTheHost(HostCriterion):
    """It reads the ids as the criteria of `PadkitLM` do."""

    def __call__(self, input_ids, scores, **_):
        return torch.tensor([row[-1] % 16 == 0 for row in input_ids.tolist()], device=input_ids.device)


STEPS = {
    "greedy": {},
    "sampling": SAMPLING,
    "repetition penalty": SAMPLING | {"repetition_penalty": 1.1},
    "limits": {"min_new_tokens": 9, "suppress_tokens": [11], "no_repeat_ngram_size": 3, "bad_words_ids": [[12, 13]]},
    "stop strings": {"stop_strings": ["AB", "C", "xyz"]},
    "criterion on the host": {"stopping_criteria": StoppingCriteriaList([StopOnTheHost()])},
}


def letter_tokenizer():
    letters = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, "?"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters)


def cost_of_a_late_step(model, call):
    """It spans all from the start of the last pass but one to the start of the last."""
    marks = []
    with pretend_cuda.counting() as cost:
        hook = model.register_forward_pre_hook(lambda *_: marks.append((cost.launches, cost.waits)))
        call()
    hook.remove()
    return [last - before for last, before in zip(marks[-1], marks[-2], strict=True)]


@pytest.mark.parametrize("name", STEPS)
def test_the_cost_of_a_step_does_not_grow_with_the_prompts(name):
    model, tokenizer = tiny_model("llama", num_hidden_layers=4).to("cuda", torch.bfloat16), letter_tokenizer()
    options = STEPS[name] | {"max_new_tokens": 3, "eos_token_id": list(range(20, 128, 9)), "pad_token_id": 0}
    prompts = token_rows([3 + number % 5 for number in range(256)])
    batch = torch.tensor([[0] * (7 - len(prompt)) + prompt for prompt in prompts], device="cuda")
    stock = {"attention_mask": (batch > 0).long(), "tokenizer": tokenizer}
    stock_launches, _ = cost_of_a_late_step(model, lambda: model.generate(batch, **stock, **options))
    launches, waits = cost_of_a_late_step(model, lambda: generate(model, tokenizer, prompts, logprobs=True, **options))
    assert launches <= 1.5 * stock_launches + len(prompts) * ("do_sample" in options)
    assert waits <= 4


def test_a_waiting_prompt_takes_a_finished_ones_place():
    model = tiny_model("llama").cuda()
    model.generation_config.eos_token_id = None
    rows = [{"input_ids": [11 + at] * 4, "max_new_tokens": most} for at, most in enumerate([12, 2, 2, 2, 2, 2, 2])]
    steps, results = steps_of(model, rows, max_batch_tokens=32)
    assert [step["input_ids"].shape for step in steps] == [(2, 3), (2, 1), (2, 1), *[(1, 3), (2, 1), (2, 1)] * 5]
    for row, result in zip(rows, results, strict=True):
        ids = torch.tensor([row["input_ids"]], device="cuda")
        assert result.token_ids == model.generate(ids, max_new_tokens=row["max_new_tokens"])[0, 4:].tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", "several_samples"),
        ("llama", "criterion"),
        ("t5", "several_samples"),
        pytest.param("lfm2", "samples", marks=pytest.mark.newest),
    ],
)
def test_one_device(name, options):
    assert_as_alone(build(name).cuda(), OPTIONS[options] | {"max_new_tokens": 4}, max_batch_tokens=60)


@pytest.mark.parametrize(
    "head_on",
    [
        pytest.param("cuda:0", marks=pytest.mark.pretend_cuda(flash_kernel=True)),
        pytest.param("cuda:1", marks=pytest.mark.pretend_cuda(flash_kernel=False)),
    ],
)
def test_two_devices(head_on):
    model = pretend_cuda.spread_over_two_devices(build("llama"), head_on)
    assert_as_alone(model, OPTIONS["samples"] | {"max_new_tokens": 4}, max_batch_tokens=60)


@pytest.mark.newest
def test_a_model_that_was_loaded_with_flash_attention():
    pretend_cuda.install_flash_attention_2()
    model = tiny_model("llama", attention="flash_attention_2").to("cuda", torch.float16)
    steps, results = steps_of(model, PROMPTS, max_new_tokens=3, max_batch_tokens=60)
    assert max(len(step["input_ids"]) for step in steps) > 1
    for prompt, result in zip(PROMPTS, results, strict=True):
        stock = model.generate(torch.tensor([prompt], device="cuda"), max_new_tokens=3)
        assert result.token_ids == stock[0, len(prompt) :].tolist()


def test_a_criterion_gets_its_ids_on_the_models_device_also_after_sampled_beams():
    model, limit = build("llama").cuda(), torch.tensor(10**6, device="cuda")[None]
    options = NEW | {"num_beams": 2, "do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(20, 70))}
    options["stopping_criteria"] = [lambda ids, _: ids.sum(1) > limit]
    results = generate(model, None, PROMPTS, seed=[0] * 6, **options)
    for prompt, samples in zip(PROMPTS, results, strict=True):
        torch.manual_seed(0)
        stock = model.generate(torch.tensor([prompt], device="cuda"), **options)[:, len(prompt) :].tolist()
        for sample, own in zip(samples, stock, strict=True):
            assert sample.token_ids == own[: len(sample.token_ids)]


def test_a_tensor_on_the_device_is_a_state_for_each_prompt():
    model, steps = tiny_model("llama").cuda(), torch.zeros(1, device="cuda")
    options = NEW | {"eos_token_id": None, "stopping_criteria": [lambda ids, _: steps.add_(1) >= 3]}
    assert [len(result.token_ids) for result in generate(model, None, PROMPTS[:3], **options)] == [3] * 3
