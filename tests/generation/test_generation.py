import mmap
from collections import Counter

import pandas as pd
import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, WatermarkingConfig

from hf_padkit import PadkitError, generate
from hf_padkit.errors import PadkitWarning
from hf_padkit.generation.router import STOCK_EQUAL, Routes
from hf_padkit.models.attention.own_caches import DecodingStep
from hf_padkit.models.running_pass import running_pass
from tests.support.counting import positions_embedded_by
from tests.support.zoo import tiny_model, token_rows

PROMPTS = token_rows([3, 14, 7, 7, 1, 10])
ENDS = list(range(20, 128, 5))  # many, so that rows finish at different steps
MODELS = {"gpt2": "causal_lm", "mistral": "causal_lm", "jamba": "causal_lm", "bart": "causal_lm", "t5": "seq2seq"}


def favour_the_first_token(input_ids, scores):
    return scores.scatter_add(1, input_ids[:, :1], scores.new_full((len(scores), 1), 0.1 * input_ids.shape[1]))


def stop_by_sum_and_length(input_ids, scores, **_):
    return (input_ids.sum(1) + input_ids.shape[1]) % 5 == 0


NEW = {"max_new_tokens": 9}
OPTIONS = {
    "defaults": {},
    "max_length": {"max_length": 17},
    "min_length": {"min_length": 12, "max_length": 20},
    "min_new_tokens": NEW | {"min_new_tokens": 5},
    "repetition": NEW | {"repetition_penalty": 1.8, "no_repeat_ngram_size": 1},
    "encoder_penalties": NEW | {"encoder_repetition_penalty": 1.6, "encoder_no_repeat_ngram_size": 2},
    "forced": {"max_length": 16, "forced_eos_token_id": 20, "forced_bos_token_id": 15},
    "biases": NEW
    | {"sequence_bias": [[[31], 2.0], [[31, 32], 9.0], [[11, 12, 33], 5.0]], "bad_words_ids": [[31, 32, 31]]},
    "ngrams": NEW | {"no_repeat_ngram_size": 2, "sequence_bias": [[[31], 9.0], [[32], 8.0]]},
    "decay": NEW | {"exponential_decay_length_penalty": (2, 1.5), "begin_suppress_tokens": ENDS},
    "processor": NEW | {"logits_processor": [favour_the_first_token]},
    "criterion": NEW | {"stopping_criteria": [stop_by_sum_and_length]},
    "allowed": NEW | {"prefix_allowed_tokens_fn": lambda _, ids: [30 + len(ids), 60 + int(ids[0]) % 9]},
    "config": {"generation_config": GenerationConfig(max_new_tokens=4, repetition_penalty=1.3)},
    "no_cache": NEW | {"use_cache": False},
    "watermark": NEW | {"watermarking_config": WatermarkingConfig()},
    "beams": NEW | {"num_beams": 3, "repetition_penalty": 1.4, "length_penalty": 2.0},
    "beams_to_max_length": {"num_beams": 2, "max_length": 18, "min_length": 9, "early_stopping": "never"},
    "beams_with_criterion": NEW | {"num_beams": 3, "stopping_criteria": [stop_by_sum_and_length]},
    "several_beams": NEW | {"num_beams": 3, "num_return_sequences": 2, "early_stopping": True},
    "samples": NEW | {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.2},
    "several_samples": NEW | {"do_sample": True, "num_return_sequences": 3, "no_repeat_ngram_size": 2},
    "tied_samples": NEW | {"do_sample": True, "num_return_sequences": 2, "encoder_repetition_penalty": 2.0},
    "sampled_beams": NEW | {"do_sample": True, "num_beams": 2, "num_return_sequences": 2},
    "guidance": NEW | {"guidance_scale": 1.5},
    "lookup": NEW | {"prompt_lookup_num_tokens": 2},
}


def build(name):
    model = tiny_model(name, MODELS.get(name, "causal_lm"))
    model.generation_config.update(eos_token_id=ENDS, pad_token_id=0, forced_eos_token_id=None)
    return model


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return build(request.param)


def alone(model, prompt, seed=0, **options):
    """The new tokens of each sequence that stock `generate` returns for this prompt."""
    torch.manual_seed(seed)
    ids = torch.tensor([prompt], device=model.device)
    sequences = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    new = sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ENDS), None)] for row in new]


def assert_as_alone(model, options, **own):
    seeds = list(range(len(PROMPTS)))
    expected = [alone(model, prompt, seed, **options) for prompt, seed in zip(PROMPTS, seeds, strict=True)]
    results = generate(model, None, PROMPTS, seed=seeds, **options, **own)
    several = options.get("num_return_sequences", 1) > 1
    assert [[one.token_ids for one in (result if several else [result])] for result in results] == expected


@pytest.mark.parametrize("name", OPTIONS)
def test_each_prompt_gets_what_it_gets_alone(model, name):
    if name == "guidance" and model.config.is_encoder_decoder:  # stock generate fails on a single prompt
        with pytest.raises(PadkitError, match=r"Prompt \d cannot be generated with these options.*input_ids"):
            generate(model, None, PROMPTS, **OPTIONS[name])
    elif name == "lookup" and transformers.__version__ == "5.2.0" and model._is_stateful:  # as does that version's
        with pytest.raises(PadkitError, match=r"cannot be generated with these options.*stateful"):
            generate(model, None, PROMPTS, **OPTIONS[name])
    else:
        assert_as_alone(model, OPTIONS[name])


class FavourByStep:
    """Learns where the prompt ends, and how many rows it has, at its first call."""

    def __call__(self, input_ids, scores):
        if not hasattr(self, "start"):
            self.start, self.offsets = input_ids.shape[1], torch.arange(len(input_ids))[:, None]
        favoured = 31 + 5 * (self.offsets + input_ids.shape[1] - self.start)
        return scores.scatter_add(1, favoured, torch.full(favoured.shape, 3.0))


class StopAtSixthCall:
    def __init__(self):
        self.calls, self.seen = 0, []

    def __call__(self, input_ids, scores, **_):
        self.calls += 1
        self.seen.append(input_ids)
        return torch.full((len(input_ids),), self.calls >= 6)


@pytest.mark.parametrize("name", ["repetition", "beams", "several_samples", "guidance"])
def test_processors_and_criteria_keep_a_state_for_each_prompt(name):
    def fresh():
        return OPTIONS[name] | {"logits_processor": [FavourByStep()], "stopping_criteria": [StopAtSixthCall()]}

    model, options = build("gpt2"), fresh()
    results = generate(model, None, PROMPTS, seed=[3] * 6, **options)
    tokens = [[one.token_ids for one in (own if isinstance(own, list) else [own])] for own in results]
    assert tokens == [alone(model, prompt, 3, **fresh()) for prompt in PROMPTS]
    seen = [ids[0].tolist() for ids in options["stopping_criteria"][0].seen]
    assert all(any(ids[:-1] == prompt for ids in seen) for prompt in PROMPTS)


@pytest.mark.cuda
@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "t5"])
@pytest.mark.parametrize("name", ["repetition", "criterion", "beams", "samples", "several_samples", "sampled_beams"])
def test_on_a_gpu(model_type, name):
    assert_as_alone(build(model_type).cuda(), OPTIONS[name])


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bloom"])
@pytest.mark.parametrize("samples", [1, 2])
def test_a_common_beginning_is_computed_once(name, samples):
    model, beginning = build(name), token_rows([30], seed=5)[0]
    computed = positions_embedded_by(model)
    prompts, options = [beginning + prompt for prompt in PROMPTS], {"max_new_tokens": 4, "do_sample": True}
    expected = [alone(model, prompt, 3, **options, num_return_sequences=samples) for prompt in prompts]
    for _ in range(2):  # the first call also measures the model
        computed.clear()
        results = generate(model, None, prompts, seed=[3] * 6, **options, num_return_sequences=samples)
    assert [[one.token_ids for one in (own if samples > 1 else [own])] for own in results] == expected
    assert sum(computed) < len(beginning) * len(prompts)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gpt2", {}), ("mistral", {"sliding_window": 5}), ("gemma2", {"sliding_window": 5}), ("gpt_oss", {})],
)
def test_samples_that_share_a_cache_and_end_at_different_steps(name, changes):
    model = tiny_model(name, **changes)
    model.generation_config.update(eos_token_id=ENDS, pad_token_id=0, temperature=0.0)
    options = {"do_sample": True, "temperature": 1.0, "num_return_sequences": 11, "max_new_tokens": 14}
    steps, results = steps_of(model, PROMPTS, seed=[3] * 6, logprobs=True, **options)
    assert {len(step["input_ids"]) for step in steps} == {1}
    for prompt, samples in zip(PROMPTS, results, strict=True):
        assert [one.token_ids for one in samples] == alone(model, prompt, 3, **options)
        assert len({len(one.token_ids) for one in samples}) > 2
        for one in samples:
            logits = model(torch.tensor([prompt + one.token_ids])).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1)[range(len(logits)), one.token_ids]
            assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_samples_that_would_see_each_other_take_another_route(monkeypatch):
    view = DecodingStep._view

    def without_walls(self, span, *others):
        first, mask = view(self, span, *others)
        return first, mask | True if span.decodes and mask is not None else mask

    monkeypatch.setattr(DecodingStep, "_view", without_walls)
    model = build("llama")
    routes = Routes(model)
    assert not routes.obstacle_to(routes.ragged())
    assert routes.obstacle_to(routes.ragged(samples=2))
    assert_as_alone(model, OPTIONS["several_samples"])


def test_prompts_of_one_token():
    model, prompts = build("gpt2"), [[11], [12], [11]]
    assert [[one.token_ids] for one in generate(model, None, prompts, **NEW)] == [
        alone(model, p, **NEW) for p in prompts
    ]


def test_the_cache_grows_for_long_answers():
    model = tiny_model("llama")
    model.generation_config.eos_token_id = None
    until_200 = {"max_new_tokens": 10**4, "stopping_criteria": [lambda ids, _: ids.new_tensor([ids.shape[1]]) == 200]}
    for result, prompt in zip(generate(model, None, PROMPTS[:2], **until_200), PROMPTS, strict=False):
        assert result.token_ids == model.generate(torch.tensor([prompt]), max_length=200)[0, len(prompt) :].tolist()


def test_a_static_cache_and_a_window_beyond_the_probe():
    assert_as_alone(build("llama"), NEW | {"cache_implementation": "static"})
    model = tiny_model("mistral", sliding_window=16)
    model.generation_config.update(eos_token_id=ENDS, pad_token_id=0)
    assert_as_alone(model, NEW)


@pytest.mark.parametrize(
    ("name", "fastest"),
    {"llama": 0, "gpt2": 0, "mistral": 0, "gemma2": 0, "bloom": 1, "bart": 3, "rwkv": 4}.items(),
)
def test_models_take_the_fastest_route_that_they_can(name, fastest):
    routes = Routes(tiny_model(name))
    ranking = routes.ragged(), routes.padded(), routes.stock_padded(), [STOCK_EQUAL]
    safe = [bool(candidates) and not routes.obstacle_to(candidates) for candidates in ranking]
    assert [*safe, True].index(True) == fastest


@pytest.mark.parametrize("name", ["repetition", "criterion", "several_samples", "tied_samples", "max_length"])
def test_the_route_of_a_gpu(name):
    assert_as_alone(build("bloom"), OPTIONS[name])


def steps_of(model, prompts, **options):
    """The inputs of each forward pass, but for padkit's own checks."""
    steps = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: None if running_pass().is_a_check else steps.append(inputs), with_kwargs=True
    )
    return steps, generate(model, None, prompts, **options)


def test_finished_rows_leave_a_padded_batch_and_the_budget_holds():
    steps, results = steps_of(build("bloom"), PROMPTS[:4], max_batch_tokens=50, **NEW)
    assert max(step["attention_mask"].numel() for step in steps) <= 50
    computed = sum(len(step["input_ids"]) for step in steps if step["input_ids"].shape[1] == 1)
    assert computed == sum(len(result.token_ids) for result in results) < 9 * 4


def test_a_waiting_prompt_takes_a_finished_ones_place_at_once():
    model = tiny_model("llama")
    model.generation_config.eos_token_id = None
    rows = [{"input_ids": [11 + at] * 4, "max_new_tokens": most} for at, most in enumerate([12, 2, 2, 2, 2, 2, 2])]
    steps, results = steps_of(model, rows, max_batch_tokens=22)
    assert [len(result.token_ids) for result in results] == [12, 2, 2, 2, 2, 2, 2]
    assert [step["input_ids"].shape for step in steps] == [(1, 8), (1, 2), *[(1, 5), (1, 2)] * 5]


def test_each_distinct_beginning_is_computed_once():
    a, b, c, d = token_rows([9, 8, 7, 6], seed=4)
    prompts = [a + b + c, d + c, a + c, a + b + d, d + a]
    model = build("mistral")
    steps, results = steps_of(model, prompts, max_new_tokens=1)
    assert sum(step["input_ids"].numel() for step in steps) == len(
        {tuple(p[: at + 1]) for p in prompts for at in range(len(p))}
    )
    assert [[result.token_ids] for result in results] == [alone(model, prompt, max_new_tokens=1) for prompt in prompts]


def test_a_hybrid_cache_among_the_defaults_keeps_the_fast_route():
    model = build("gemma2")
    model.generation_config.cache_implementation = "hybrid"
    assert {len(step["input_ids"]) for step in steps_of(model, PROMPTS, **NEW)[0]} == {1}
    assert_as_alone(model, NEW)


def test_an_encoder_decoder_with_a_chunked_prefill():
    assert_as_alone(build("t5"), NEW | {"prefill_chunk_size": 4})


@pytest.mark.newest
def test_beams_with_every_token_suppressed():
    assert_as_alone(build("gpt2"), NEW | {"num_beams": 2, "suppress_tokens": list(range(128))})


@pytest.mark.parametrize("name", ["repetition", "several_samples", "several_beams", "no_cache", "sampled_beams"])
def test_logprobs_are_the_models_own(model, name):
    for prompt, own in zip(
        PROMPTS, generate(model, None, PROMPTS, seed=0, logprobs=True, **OPTIONS[name]), strict=True
    ):
        for result in own if isinstance(own, list) else [own]:
            new = torch.tensor([result.token_ids])
            if model.config.is_encoder_decoder:
                logits = model(torch.tensor([prompt]), labels=new).logits[0]
            else:
                logits = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1).gather(1, new.T)[:, 0].tolist()
            assert result.logprobs == pytest.approx(expected, abs=1e-3)
    assert generate(model, None, PROMPTS[:1], **NEW)[0].logprobs is None


@pytest.mark.parametrize("holder", [list, Dataset.from_list, pd.DataFrame])
def test_rows_bring_their_own_options(model, holder):
    own = [
        None,
        {"do_sample": True, "top_k": 5},
        {"num_beams": 2},
        {"repetition_penalty": 2.0},
        None,
        {"max_new_tokens": 3},
    ]
    limits = [2, None, 5, 12, None, None]
    rows = [
        {"input_ids": prompt, "max_new_tokens": most, "generation_kwargs": options}
        for prompt, most, options in zip(PROMPTS, limits, own, strict=True)
    ]
    expected = [
        alone(model, prompt, 4, **{"max_new_tokens": most or 9} | (options or {}))
        for prompt, most, options in zip(PROMPTS, limits, own, strict=True)
    ]
    assert [[one.token_ids] for one in generate(model, None, holder(rows), seed=[4] * 6, **NEW)] == expected


@pytest.mark.parametrize(
    "own", [{"max_new_tokens": 0}, {"generation_kwargs": "hot"}, {"generation_kwargs": {"streamer": 1}}]
)
def test_a_rows_bad_option_is_named(own):
    with pytest.raises(
        PadkitError, match=r"Prompt 1 has options of its own.*(max_new_tokens|generation_kwargs|streamer)"
    ):
        generate(build("gpt2"), None, [{"input_ids": [11]}, {"input_ids": [12]} | own])


class Counting:
    count = 0

    def __call__(self, input_ids, scores):
        self.count += 1
        return scores.index_fill(1, torch.tensor([10 + self.count]), 1e9)


class Outer:
    def __init__(self):
        self.parts = [Counting()]

    def __call__(self, input_ids, scores):
        return self.parts[0](input_ids, scores)


def counting_closure():
    count = 0

    def force(input_ids, scores):
        nonlocal count
        count += 1
        return scores.index_fill(1, torch.tensor([10 + count]), 1e9)

    return force


@pytest.mark.parametrize("make", [Outer, counting_closure])
def test_a_state_inside_a_processor_is_kept_for_each_prompt(model, make):
    results = generate(model, None, PROMPTS[:2], max_new_tokens=3, logits_processor=[make()])
    assert [result.token_ids for result in results] == [[11, 12, 13]] * 2


def test_one_seed_gives_the_same_samples_at_any_budget_and_leaves_the_global_generator(model):
    state, options = torch.get_rng_state(), NEW | {"do_sample": True}
    runs = [generate(model, None, PROMPTS, seed=7, max_batch_tokens=budget, **options) for budget in (1, 60, None)]
    assert runs[0] == runs[1] == runs[2] != generate(model, None, PROMPTS, seed=8, **options)
    assert torch.equal(state, torch.get_rng_state())


def test_samples_follow_the_models_distribution():
    model, draws = build("gpt2"), 3000
    options = {"max_new_tokens": 1, "do_sample": True, "top_k": 6, "temperature": 0.7}
    counts = Counter(one.token_ids[0] for one in generate(model, None, [PROMPTS[0]] * draws, seed=0, **options))
    best = model(torch.tensor(PROMPTS[:1])).logits[0, -1].topk(6)
    expected, seen = (best.values / 0.7).softmax(0) * draws, torch.tensor([counts[t] for t in best.indices.tolist()])
    assert seen.sum() == draws
    assert ((seen - expected) ** 2 / expected).sum() < 20.5  # chi-squared with 5 degrees of freedom, p = 0.001


def test_why_it_stopped():
    model = build("gpt2")
    results = generate(model, None, token_rows([4] * 30), max_new_tokens=4, stopping_criteria=[stop_by_sum_and_length])
    for result in results:
        reason = "eos" if result.token_ids[-1] in ENDS else "length" if len(result.token_ids) == 4 else "stop"
        assert (result.finish_reason, result.text) == (reason, None)
    assert {result.finish_reason for result in results} == {"eos", "length", "stop"}


def test_running_out_of_memory_loses_nothing():
    model, options = build("gpt2"), NEW | {"do_sample": True, "seed": 1}
    expected = generate(model, None, PROMPTS, **options)

    def run_out(module, inputs, options):
        if armed and options["input_ids"].shape[1] > 14:
            failures.append(1)
            raise torch.OutOfMemoryError

    armed, failures = False, []
    model.train().register_forward_pre_hook(run_out, with_kwargs=True)
    generate(model, None, PROMPTS, **options)
    armed = True
    assert generate(model, None, PROMPTS, **options) == expected
    assert model.training and failures


def test_a_cache_that_cannot_be_mapped_halves_the_batch(monkeypatch):
    model, real_mmap, refusals = build("bloom"), mmap.mmap, [OSError("Cannot allocate memory")]
    generate(model, None, PROMPTS, **NEW)  # so that no trial meets the refusal

    def refuse_once(*arguments, **options):
        if refusals:
            raise refusals.pop()
        return real_mmap(*arguments, **options)

    monkeypatch.setattr(mmap, "mmap", refuse_once)
    assert_as_alone(model, NEW)
    assert not refusals


@pytest.mark.parametrize("options", [{"streamer": object()}, {"output_scores": True}, {"num_beems": 2}])
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(PadkitError, match=next(iter(options))):
        generate(build("gpt2"), None, PROMPTS, **options)


LOOKUP = pytest.param({"prompt_lookup_num_tokens": 2}, marks=pytest.mark.newest)  # it used to need an end token


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"max_time": 60}, LOOKUP])
def test_the_hard_limit(options):
    model, prompts = tiny_model("gpt2", n_positions=40), token_rows([5, 38, 41])
    model.generation_config.eos_token_id = None
    with pytest.raises(PadkitError, match=r"Row 2.*hard limit.*truncation=True"):
        generate(model, None, prompts, **NEW)
    with pytest.warns(PadkitWarning, match="Prompt 1 reached the model's hard limit after 3 of 9"):
        results = generate(model, None, prompts[:2], **NEW, **options)
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(9, "length"), (3, "length")]
    cut = generate(model, None, prompts, truncation=True, **NEW, **options)[2]
    assert cut.token_ids == model.generate(torch.tensor([prompts[2][:31]]), **NEW)[0, 31:].tolist()


def test_bad_prompts():
    model = build("gpt2")
    assert generate(model, None, []) == []
    with pytest.raises(PadkitError, match="Prompt 1 has no tokens"):
        generate(model, None, [[11], []])
    with pytest.raises(PadkitError, match=r"Prompt 1.*max_length"):
        generate(model, None, PROMPTS, max_length=10)
    with pytest.raises(PadkitError, match="each of the 6 prompts"):
        generate(model, None, PROMPTS, seed=[1, 2], do_sample=True)


@pytest.mark.pretrained
def test_texts_and_stop_strings_on_a_real_model():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompts = [
        "The baker opened the",
        "Hi",
        "After a long and rainy week in the hills, the two hikers finally reached the",
    ]
    options = {"max_length": 24, "stop_strings": [".", "the kit"]}
    results = generate(model, tokenizer, prompts, **options)
    for prompt, result in zip(prompts, results, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        new = model.generate(**inputs, **options, tokenizer=tokenizer)[0, inputs["input_ids"].shape[1] :]
        assert (result.token_ids, result.text) == (new.tolist(), tokenizer.decode(new))
    assert (results[0].text, results[0].finish_reason) == (" door to the kitchen", "stop")
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")


@pytest.mark.pretrained
@pytest.mark.slow
def test_chats_on_a_real_model():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "What is the capital of France, in one word?")]
    for chat, result in zip(chats, generate(model, tokenizer, chats, max_new_tokens=8), strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        assert (
            result.token_ids == model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :].tolist()
        )
