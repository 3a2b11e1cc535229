"""Beginnings that are kept from call to call. The oracle is each input alone, by stock Transformers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from hf_padkit import PadkitError, PadkitWarning, PrefixCache, choose, generate, generate_iter, score, unpad
from hf_padkit.engine.caches import CachePool
from tests.support import pretend_cuda
from tests.support.counting import positions_embedded_by
from tests.support.training import numeral_tokenizer
from tests.support.vision import image_rows, tiny_vlm
from tests.support.zoo import tiny_model, token_rows

MODELS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "window": ("mistral", {"sliding_window": 5}),
    "lfm2": ("lfm2", {}),
    "qwen3_next": ("qwen3_next", {}),
    "mamba2": ("mamba2", {}),
}
NAMES = [pytest.param(name, marks=[pytest.mark.newest] * (name in ("lfm2", "qwen3_next", "mamba2"))) for name in MODELS]
GREEDY = {"do_sample": False, "max_new_tokens": 4, "suppress_tokens": [0, 1, 2]}
[INSTRUCTION] = token_rows([60], seed=9)
PAIRS = [(INSTRUCTION + row, [20, 21][: 1 + at % 2]) for at, row in enumerate(token_rows([3, 7, 5, 4] * 4, seed=3))]


def model_named(name):
    return tiny_model(MODELS[name][0], max_position_embeddings=1024, **MODELS[name][1])


@torch.no_grad()
def scored_alone(model, context, answer):
    logits = model(torch.tensor([context + answer], device=model.device)).logits[0, len(context) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(answer)), answer].cpu()


def generated_alone(model, prompt):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY)[0, len(prompt) :].tolist()


def assert_scored_as_alone(model, pairs, cache, atol=2e-4):
    found = [result.token_logprobs for result in score(model, None, pairs, prefix_cache=cache)]
    torch.testing.assert_close(found, [scored_alone(model, *pair) for pair in pairs], atol=atol, rtol=0)


def chat(model, cache, chats=1, turns=8, rewrites=0):
    """Yield the prompts and the answers of each turn. A template may rewrite the last tokens of earlier prompts."""
    prompts = token_rows([20 + 3 * (number % 5) for number in range(chats)], seed=1)
    for turn in range(turns):
        answers = [result.token_ids for result in generate(model, None, prompts, prefix_cache=cache, **GREEDY)]
        yield prompts, answers
        questions = token_rows([15 + number % 5 for number in range(chats)], seed=turn + 2)
        prompts = [
            old[: len(old) - rewrites] + answer + new
            for old, answer, new in zip(prompts, answers, questions, strict=True)
        ]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("chats", "rewrites"), [(1, 0), (3, 3)])
def test_a_chat_computes_each_token_about_once(name, chats, rewrites):
    model, cache = model_named(name), PrefixCache()
    seen = positions_embedded_by(model)
    turns = list(chat(model, cache, chats, rewrites=rewrites))
    sequences = [prompt + answer for turn in turns for prompt, answer in zip(*turn, strict=True)]
    distinct = len({tuple(ids[: at + 1]) for ids in sequences for at in range(len(ids))})
    assert sum(seen) <= (1.15 if chats == 1 else 1.3) * distinct and cache.reused_tokens > 2 * distinct
    for prompts, answers in turns[1::3]:
        assert answers == [generated_alone(model, prompt) for prompt in prompts]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [1, 4])
def test_rows_after_one_instruction_cost_little_more_than_one_call(name, size):
    model, cache = model_named(name), PrefixCache()
    seen = positions_embedded_by(model)
    scores = [one for at in range(0, 16, size) for one in score(model, None, PAIRS[at : at + size], prefix_cache=cache)]
    assert sum(seen) <= 1.6 * (60 + 16 * 7)
    expected = [scored_alone(model, *pair) for pair in PAIRS]
    torch.testing.assert_close([one.token_logprobs for one in scores], expected, atol=2e-4, rtol=0)


SEQUENCES = st.lists(st.sampled_from([[11] * 9, [12, 13], [14], [15, 16, 17] * 4]), min_size=1, max_size=4)


@pytest.mark.parametrize("name", ["window", "lfm2"])
def test_any_calls_under_any_budget(name):
    model = model_named(name)

    @settings(max_examples=15)
    @given(
        st.lists(st.tuples(st.booleans(), st.lists(SEQUENCES, min_size=1, max_size=4)), max_size=6), st.integers(0, 40)
    )
    def check(calls, kilobytes):
        cache = PrefixCache(kilobytes * 1000)
        for generates, rows in calls:
            rows = [[token for part in row for token in part] for row in rows]
            if generates:
                found = generate(model, None, rows, prefix_cache=cache, **GREEDY)
                assert [result.token_ids for result in found] == [generated_alone(model, row) for row in rows]
            else:
                assert_scored_as_alone(model, [(row, [12, 13]) for row in rows], cache)
            assert cache.nbytes <= cache.max_bytes

    check()


def test_what_was_used_longest_ago_goes_first():
    model, (first, second, third) = model_named("llama"), [[(row, [20])] for row in token_rows([40] * 3)]
    score(model, None, first, prefix_cache=(measure := PrefixCache()))
    cache = PrefixCache(measure.nbytes * 3 // 2)  # the pool grows by half, so this holds two and a quarter
    for pairs in (first, second, first, third):
        score(model, None, pairs, prefix_cache=cache)
    for pairs, is_kept in ((first, True), (third, True), (second, False)):
        before = cache.reused_tokens
        assert_scored_as_alone(model, pairs, cache)
        assert (cache.reused_tokens - before == 39) == is_kept


def step(model):
    model(torch.tensor([INSTRUCTION]), labels=torch.tensor([INSTRUCTION])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()


def rescale(model):
    model.base_model.model.model.layers[0].self_attn.k_proj.scaling["default"] = 3.0


def swap_embeddings(model):
    weight, places = model.get_input_embeddings().weight.data, [10, 98]
    weight[places] = weight[places[::-1]]


CHANGES = {
    "an optimizer's step": step,
    "one embedding, through .data": lambda model: model.get_input_embeddings().weight.data[INSTRUCTION[3]].add_(1),
    "weights that change places": swap_embeddings,
    "a module's setting": lambda model: vars(model.model.model.layers[0].input_layernorm).update(variance_epsilon=0.5),
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "an adapter's scale": rescale,
    "precision": lambda model: model.double(),
    "a hook": lambda model: model.get_input_embeddings().register_forward_hook(lambda _, __, output: output * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_the_model_ends_the_entries(change):
    config = LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model, cache = get_peft_model(model_named("llama"), config), PrefixCache()
    model.add_adapter("other", config)
    assert_scored_as_alone(model.eval(), PAIRS[:2], cache)
    CHANGES[change](model)
    assert_scored_as_alone(model, PAIRS[2:4], cache)
    assert cache.reused_tokens == 0
    assert_scored_as_alone(model, PAIRS[4:6], cache)
    assert cache.reused_tokens >= 120


def test_the_audit_finds_a_hook_that_has_changed_its_mind():
    model, cache, factor = model_named("llama"), PrefixCache(), [1.0]
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output * factor[0])
    assert_scored_as_alone(model, PAIRS[:2], cache)
    factor[0] = 2.0
    with pytest.warns(PadkitWarning):
        assert_scored_as_alone(model, [(row, [20]) for row in token_rows([90, 80, 70, 3])] + PAIRS[2:3], cache)
    assert cache.nbytes == 0


def test_a_stream_keeps_nothing_that_it_began_under_other_weights():
    model, cache, prompts = model_named("llama"), PrefixCache(), token_rows([30, 40])
    rows = [{"input_ids": prompt, "max_new_tokens": count} for prompt, count in zip(prompts, (1, 9), strict=True)]
    for _ in generate_iter(model, None, rows, prefix_cache=cache, do_sample=False, eos_token_id=None):
        if model.model.norm.weight.grad is None:
            step(model)
    assert_scored_as_alone(model, [(prompt, [20]) for prompt in prompts], cache)


def test_another_model_is_refused_until_the_cache_is_cleared():
    model, cache = model_named("llama"), PrefixCache()
    score(model, None, PAIRS[:1], prefix_cache=cache)
    with pytest.raises(PadkitError, match="serves another model"):
        generate(other := copy.deepcopy(model), None, [INSTRUCTION], prefix_cache=cache)
    with pytest.raises(PadkitError, match="Pass a PrefixCache"):
        score(model, None, PAIRS, prefix_cache=True)
    assert cache.nbytes > 0 == pickle.loads(pickle.dumps(cache)).nbytes
    cache.clear()
    assert cache.nbytes == 0
    assert_scored_as_alone(other, PAIRS[:1], cache)


@pytest.mark.newest
def test_gradients_bits_and_images_do_without_it():
    model, cache = model_named("llama"), PrefixCache()
    score(model, None, PAIRS, prefix_cache=cache)
    score(model, None, PAIRS[:1], prefix_cache=cache, requires_grad=True)[0].token_logprobs.sum().backward()
    assert model.get_input_embeddings().weight.grad[INSTRUCTION[0]].any()
    ours, plain = (score(model, None, PAIRS[:2], bitwise=True, prefix_cache=each)[0].logprob for each in (cache, None))
    assert ours == plain and cache.reused_tokens == 0
    (model, processor), rows, cache = tiny_vlm("llava"), image_rows("llava"), PrefixCache()
    for row in (rows[0], rows[3]):  # they differ in their pixels alone
        assert generate(model, processor, [row], prefix_cache=cache, **GREEDY) == generate(
            model, processor, [row], **GREEDY
        )
        assert (
            score(model, processor, [row], prefix_cache=cache)[0].logprob == score(model, processor, [row])[0].logprob
        )


def test_a_model_that_can_keep_nothing_is_right_and_says_so():
    model = tiny_model("rwkv")
    with pytest.warns(PadkitWarning, match="prefix_cache saves nothing"):
        assert_scored_as_alone(model, PAIRS[:2], PrefixCache())


@pytest.mark.parametrize("generates", [False, True])
def test_it_gives_way_when_memory_runs_out(generates):
    model, cache = model_named("llama"), PrefixCache()
    held, forward = float("inf"), (mlp := model.model.layers[0].mlp).act_fn.forward

    def run_out(states):
        if cache.nbytes >= held:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(states)

    mlp.act_fn.forward = run_out
    score(model, None, PAIRS, prefix_cache=cache)
    generate(model, None, [INSTRUCTION], prefix_cache=cache, **GREEDY)
    held = cache.nbytes
    if generates:
        assert generate(model, None, [INSTRUCTION], prefix_cache=cache, **GREEDY)[0].token_ids == generated_alone(
            model, INSTRUCTION
        )
    else:
        assert_scored_as_alone(model, PAIRS[:1], cache)
    assert cache.nbytes <= held // 2


def test_an_interrupt_leaves_nothing_half_written(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, cache = model_named("llama"), PrefixCache()
    score(model, None, PAIRS[:1], prefix_cache=cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CachePool, "copy_keys", interrupt)
        score(model, None, PAIRS[1:3], prefix_cache=cache)
    assert_scored_as_alone(model, PAIRS[1:3], cache)


def test_two_threads():
    model, cache = model_named("lfm2"), PrefixCache(60_000)
    expected = [generated_alone(model, prompt) for prompt, _ in PAIRS]

    def answer(pair):
        score(model, None, [pair], prefix_cache=cache)
        return generate(model, None, [pair[0]], prefix_cache=cache, **GREEDY)[0].token_ids

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(answer, PAIRS)) == expected


def test_choose_from_datasets_map_and_generate_under_unpad():
    model, tokenizer, cache = model_named("llama"), numeral_tokenizer(), PrefixCache()
    rows, choices = Dataset.from_dict({"ids": [context for context, _ in PAIRS]}), [" 20", " 21 22", " 21 23"]
    with torch.inference_mode():
        judged = rows.map(lambda row: choose(model, tokenizer, [row["ids"]], choices, prefix_cache=cache)[0])
    expected = [result.logprobs for result in choose(model, tokenizer, rows["ids"], choices)]
    torch.testing.assert_close(list(judged["logprobs"]), expected, atol=2e-4, rtol=0)
    answer, before = generated_alone(model, PAIRS[0][0]), cache.reused_tokens
    with unpad(model, prefix_cache=cache):
        assert generated_alone(model, PAIRS[0][0]) == answer
    assert before >= 15 * 60 and cache.reused_tokens - before == len(PAIRS[0][0]) - 1


@pytest.mark.pretend_cuda
@pytest.mark.parametrize("name", ["llama", pytest.param("lfm2", marks=pytest.mark.newest)])
def test_launches_do_not_grow_with_the_batch(name):
    model = model_named(name).to("cuda")

    def launches(chats):
        turns = chat(model, cache := PrefixCache(), chats, turns=3)
        prompts, _ = next(turns)
        with pretend_cuda.counting() as cost:
            prompts, answers = next(turns)
            score(
                model,
                None,
                [(prompt + answer, [20]) for prompt, answer in zip(prompts, answers, strict=True)],
                prefix_cache=cache,
            )
        assert answers[-1] == generated_alone(model, prompts[-1])
        return cost.launches, cost.waits

    few, many = (min(launches(chats) for _ in range(2)) for chats in (20, 40))  # one of two may hold an audit
    assert many[0] <= few[0] and many[1] <= few[1]
