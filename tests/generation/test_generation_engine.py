"""Recurrent models and encoder-decoders in the engine, long prompts, and what the engine offers its callers."""

import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from hf_padkit import explain, generate, generate_iter
from hf_padkit.engine import caches, prefill
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.errors import PadkitWarning
from hf_padkit.generation.auditing import FirstLogits
from hf_padkit.generation.router import Routes
from hf_padkit.inference import gathering
from hf_padkit.models.attention import own_caches
from tests.generation.test_generation import NEW, PROMPTS, alone, build, favour_the_first_token, steps_of
from tests.support.counting import LargestTensor, positions_embedded_by, record_inputs
from tests.support.faulty import TRIGGER, holds_the_trigger, leaky_model
from tests.support.zoo import tiny_model, token_rows

BEGINNING = token_rows([150], seed=5)[0]
SLOW_HYBRIDS = ["qwen4_moe_text", "qwen3_next", "granitemoehybrid", "kimi_linear", "jamba", "mamba2", "inkling_text"]
HYBRIDS = ["lfm2", "qwen3_5_text", "nemotron_h", "mamba"]
HYBRIDS += [pytest.param(name, marks=pytest.mark.slow) for name in SLOW_HYBRIDS]


def assert_as_alone(model, prompts, results, **options):
    """The log-probabilities show a small fault that changes no token."""
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt])
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        stock = model.generate(ids, attention_mask=torch.ones_like(ids), **outputs, **options)
        tokens = stock.sequences[0, -len(stock.logits) :].tolist()
        logprobs = torch.cat(stock.logits).log_softmax(-1)[range(len(tokens)), tokens].tolist()
        assert (result.token_ids, result.logprobs) == (tokens, pytest.approx(logprobs, abs=1e-3))


@pytest.mark.newest
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_recurrent_model_scans_a_common_beginning_once_and_computes_no_finished_row(name):
    model, prompts = build(name), [BEGINNING + prompt for prompt in PROMPTS]
    computed = positions_embedded_by(model)
    results = generate(model, None, prompts, max_new_tokens=5, max_batch_tokens=4 * 170, logprobs=True)
    needed = len(BEGINNING) + sum(map(len, PROMPTS)) + sum(len(result.token_ids) - 1 for result in results)
    assert sum(computed) == needed
    assert_as_alone(model, prompts, results, max_new_tokens=5)
    assert "takes its place" in explain(model)["continuous_batching"].reason


@pytest.mark.newest
@pytest.mark.parametrize("name", ["lfm2", "bloom"])
def test_beginnings_within_beginnings_copies_and_prompts_of_one_token(name):
    model, (other, branch) = build(name), token_rows([120, 130], seed=6)
    stems = [BEGINNING, BEGINNING + branch, other]
    prompts = [stem + prompt for stem in stems for prompt in (PROMPTS[0], PROMPTS[2], PROMPTS[5])]
    prompts += [[11], [12, 13], prompts[0], BEGINNING]
    computed = positions_embedded_by(model)
    results = generate(model, None, prompts, max_new_tokens=3, logprobs=True, max_batch_tokens=10**4)
    assert sum(computed) < sum(map(len, prompts)) / 2
    assert_as_alone(model, prompts, results, max_new_tokens=3)
    assert_as_alone(model, [[11], [12]], generate(model, None, [[11], [12]], logprobs=True, **NEW), **NEW)


@pytest.mark.newest
def test_a_cache_that_is_wrong_when_continued_by_several_tokens_goes_on_token_by_token(monkeypatch):
    prompts = [BEGINNING + prompt for prompt in PROMPTS]

    def widest_continuation(model):
        computed, widths = (
            positions_embedded_by(model),
            record_inputs(model.get_input_embeddings(), lambda ids: ids.shape[1]),
        )
        results = generate(model, None, prompts, logprobs=True, **NEW)
        assert widths[0] == len(BEGINNING) and sum(computed) < 2 * len(BEGINNING)
        widest = max(widths[1:])
        assert_as_alone(model, prompts, results, **NEW)
        return widest

    assert widest_continuation(build("lfm2")) > 1
    model, layer = build("lfm2"), transformers.cache_utils.LinearAttentionLayer
    update = layer.update_conv_state

    def forgetting(self, states, *arguments, **options):
        if states.shape[-1] > 1 and self.has_previous_state[0]:
            self.conv_states[0].zero_()
        return update(self, states, *arguments, **options)

    monkeypatch.setattr(layer, "update_conv_state", forgetting)
    assert widest_continuation(model) == 1


@pytest.mark.newest
def test_recurrent_states_count_towards_the_memory_of_a_batch(monkeypatch):
    model, prompts = build("mamba2"), token_rows([4] * 12)
    cache = model(torch.tensor([[11]]), use_cache=True).cache
    size = sum(layer.conv_states[0].nbytes + layer.recurrent_states[0].nbytes for layer in cache.layers)
    monkeypatch.setattr(caches, "_CPU_CACHE_BYTES", 10 * size)
    rows = record_inputs(model.get_input_embeddings(), len)
    results = generate(model, None, prompts, logprobs=True, max_batch_tokens=10**4, **NEW)
    assert 1 < max(rows) < 10
    assert_as_alone(model, prompts, results, **NEW)


@pytest.mark.parametrize("name", [pytest.param("lfm2", marks=pytest.mark.newest), "t5"])
def test_rows_with_different_options_share_a_batch(name):
    model, own = build(name), [{"do_sample": True, "temperature": 0.5 + at / 10} for at in range(len(PROMPTS))]
    rows = record_inputs(model.lm_head, len)
    prompts = [{"input_ids": prompt, "generation_kwargs": one} for prompt, one in zip(PROMPTS, own, strict=True)]
    results = generate(model, None, prompts, seed=[4] * 6, **NEW)
    assert max(rows) == len(PROMPTS)
    expected = [alone(model, prompt, 4, **NEW, **one) for prompt, one in zip(PROMPTS, own, strict=True)]
    assert [[result.token_ids] for result in results] == expected


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_an_encoder_decoder_reads_each_source_once_and_computes_no_finished_row(name):
    model, prompts = tiny_model(name, "seq2seq"), [*PROMPTS, *PROMPTS[:2]]
    ends = {"eos_token_id": list(range(20, 128, 5)), "forced_eos_token_id": None}
    model.generation_config.update(**ends, decoder_start_token_id=0, pad_token_id=0)
    decoder = model.get_decoder()
    cross = decoder.block[0].layer[1].EncDecAttention.k if name == "t5" else decoder.layers[0].encoder_attn.k_proj
    sources, decoded = record_inputs(cross, len), record_inputs(model.lm_head, len)
    options = NEW | {"do_sample": True, "num_return_sequences": 3}
    results = generate(model, None, prompts, seed=list(range(8)), **options)
    lengths = [len(one.token_ids) for samples in results for one in samples]
    assert (sum(sources), sum(decoded)) == (len(PROMPTS), len(PROMPTS) + sum(lengths) - len(lengths))
    assert len(set(lengths)) > 2
    expected = [alone(model, prompt, seed, **options) for seed, prompt in enumerate(prompts)]
    assert [[one.token_ids for one in samples] for samples in results] == expected
    assert explain(model)["continuous_batching"].available


@pytest.mark.parametrize("in_the_mask", [True, False])
def test_prompts_outgrow_a_window_in_a_padded_batch_only_if_the_mask_applies_it(in_the_mask, monkeypatch):
    model, prompts = tiny_model("mistral", sliding_window=20), token_rows([30, 17, 25])
    if not in_the_mask:  # then the model's own cache alone keeps to the window
        source = transformers.models.mistral.modeling_mistral
        monkeypatch.setattr(source, "create_sliding_window_causal_mask", source.create_causal_mask)
    monkeypatch.setattr(Routes, "ragged", lambda *_: [])
    rows = record_inputs(model.lm_head, len)
    own = [{"input_ids": prompt, "max_new_tokens": 9 - 4 * (len(prompt) == 25)} for prompt in prompts]
    results = generate(model, None, own, logprobs=True)
    assert rules_for(model, ()).verdicts["windows_in_the_mask"].safe == in_the_mask
    assert (rows[-1], model.config.sliding_window) == (2 if in_the_mask else 3, 20)
    assert_as_alone(model, prompts[:2], results[:2], **NEW)


@pytest.mark.parametrize("route", ["ragged", "padded"])
def test_memory_is_linear_in_the_length_of_prompts_that_share_a_beginning(route, monkeypatch):
    model, sizes = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=10**4), []
    if route == "padded":
        monkeypatch.setattr(Routes, "ragged", lambda *_: [])
    for length in (2500, 5000):
        prompts = [BEGINNING + row for row in token_rows([length, length - 9])]
        with LargestTensor() as largest:
            generate(model, None, prompts, max_new_tokens=2)
        sizes.append(largest.size)
    assert sizes[1] < 2.2 * sizes[0]


@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("mistral", {"sliding_window": 5}), ("bloom", {})])
def test_long_prompts_attend_in_blocks(name, changes, monkeypatch):
    monkeypatch.setattr(own_caches, "_MOST_MASKED_QUERIES", 16)
    monkeypatch.setattr(prefill, "_WIDEST_MASKED_PASS", 16)
    model, prompts = tiny_model(name, **changes), [BEGINNING[:60] + row for row in token_rows([40, 33, 17])]
    assert_as_alone(model, prompts, generate(model, None, prompts, logprobs=True, **NEW), **NEW)


def late_leak():
    """The audits of the first prompts find nothing. Every prompt after them sets the leak off."""
    model = leaky_model(holds_the_trigger)
    model.generation_config.update(eos_token_id=None)
    harmless = [[11, *row] for row in token_rows([4] * 40) if TRIGGER not in row]
    return model, harmless + [[99, TRIGGER, *row] for row in token_rows([4] * 120)]


def test_a_list_is_redone_when_the_audit_finds_a_leak():
    (model, prompts), options = late_leak(), {"max_new_tokens": 2}
    with pytest.warns(PadkitWarning, match="falls back.*no earlier result is affected"):
        results = generate(model, None, prompts, logprobs=True, max_batch_tokens=60, **options)
    assert_as_alone(model, prompts, results, **options)


def test_a_stream_names_the_results_that_it_gave_before_the_audit_found_a_leak():
    (model, prompts), given, before = late_leak(), {}, None
    rows = [{"input_ids": prompt, "max_new_tokens": 1 + at % 3} for at, prompt in enumerate(prompts)]
    with pytest.warns(PadkitWarning, match="falls back") as caught:
        for number, result in generate_iter(model, None, rows, logprobs=True, max_batch_tokens=60):
            before = set(given) if caught.list and before is None else before
            assert given.setdefault(number, result) is result
    named = set()
    for warning in caught:
        for first, last in re.findall(r"(\d+)(?: to (\d+))?", str(warning.message).partition("stream again:")[2]):
            named.update(range(int(first), int(last or first) + 1))
    assert before <= named < set(given) == set(range(len(rows)))
    for number in given.keys() - named:
        assert_as_alone(model, [prompts[number]], [given[number]], max_new_tokens=1 + number % 3)


def test_rejected_first_logits_start_the_prompts_again_on_the_next_route(monkeypatch):
    model, paired = build("llama"), FirstLogits.paired

    def spoiled_in_a_flat_row(self, batch, *others):
        ours, expected = paired(self, batch, *others)
        torch.testing.assert_close(ours, expected)
        return ours + (batch.strategy.kind == "flat"), expected

    monkeypatch.setattr(FirstLogits, "paired", spoiled_in_a_flat_row)
    options = NEW | {"do_sample": True, "logits_processor": [favour_the_first_token]}
    with pytest.warns(PadkitWarning, match="with prompts in one padding-free row"):
        steps, results = steps_of(model, PROMPTS, seed=[3] * 6, max_batch_tokens=40, **options)
    assert max(len(step["input_ids"]) for step in steps) > 1
    assert [[result.token_ids] for result in results] == [alone(model, prompt, 3, **options) for prompt in PROMPTS]


def test_a_process_that_is_early_keeps_meeting_one_that_is_still_at_work(monkeypatch):
    clock, meetings = [0], []

    def slow_steps():
        for _ in range(600):
            clock[0] += 1
            yield None
        yield "late"

    def gather(own):
        meetings.append(clock[0])
        return [*own, (["early"] * (len(meetings) == 1), None)]

    monkeypatch.setattr(gathering.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("hf_padkit.engine.processes.gather_object", gather)
    assert list(gathering.gathered_in_rounds(slow_steps(), SimpleNamespace(num_processes=2))) == ["early", "late"]
    assert max(torch.tensor([0, *meetings]).diff()) < 30


class IndicesOutOfBounds(TorchDispatchMode):
    """On a GPU each of these would end the process's CUDA context, whether or not it is caught."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except IndexError:
            self.count += 1
            raise


@pytest.mark.newest
def test_no_trial_asks_a_mask_with_a_table_about_cached_tokens():
    model = build("gemma4_unified")
    with IndicesOutOfBounds() as errors, pytest.warns(PadkitWarning, match="one input at a time"):
        results = generate(model, None, PROMPTS[:2], bitwise=True, logprobs=True, max_new_tokens=3)
    assert errors.count == 0
    assert_as_alone(model, PROMPTS[:2], results, max_new_tokens=3)


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.5}, {"max_time": 60}])
def test_no_prompt_inherits_a_state_that_the_model_keeps_in_its_modules(options):
    prompts, model = [[30, 31, 32], [20], [21]], build("recurrent_gemma")
    model.generate(torch.tensor([[40, 41]]), max_new_tokens=2)  # which leaves a state behind
    states = [dict(vars(module)) for module in model.modules()]
    results = generate(model, None, prompts, logprobs=True, **NEW, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_alone(build("recurrent_gemma"), [prompt], [result], **NEW, **options)
    for module, before in zip(model.modules(), states, strict=True):
        assert all(value is before[name] for name, value in vars(module).items())


def test_nor_one_that_an_unknown_layer_keeps():
    def remembering():
        def add_the_last_step(module, _, states):
            last, module.last = getattr(module, "last", 0), states[:, -1:]
            return states + last if states.shape[1] == 1 else states

        model = build("llama")
        model.model.layers[0].mlp.register_forward_hook(add_the_last_step)
        return model

    prompts = [[30, 31, 32], [20], [21]]
    for prompt, result in zip(prompts, generate(remembering(), None, prompts, logprobs=True, **NEW), strict=True):
        assert_as_alone(remembering(), [prompt], [result], **NEW)


def test_sampled_beams_on_two_threads_draw_from_generators_of_their_own():
    options = {"do_sample": True, "num_beams": 2, "seed": 0, "max_new_tokens": 5, "eos_token_id": None}
    models, both_in_a_step = [build("gpt2"), build("gpt2")], Barrier(2, timeout=60)
    serial, state = generate(models[0], None, PROMPTS[:2], **options), torch.get_rng_state()

    def meet(input_ids, scores):
        both_in_a_step.wait()
        assert torch.equal(torch.get_rng_state(), state)
        return scores

    with ThreadPoolExecutor(2) as threads:
        runs = threads.map(lambda model: generate(model, None, PROMPTS[:2], logits_processor=[meet], **options), models)
        assert list(runs) == [serial, serial]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.pretend_cuda)])
@pytest.mark.parametrize(("name", "most"), [("gpt2", 24), pytest.param("lfm2", 45, marks=pytest.mark.newest)])
def test_a_first_call_makes_few_passes_and_a_later_one_only_its_work(name, most, device, monkeypatch):
    model, prompts, passes = tiny_model(name).to(device), token_rows([4, 2, 9, 6]), []
    embed = torch.nn.Embedding.forward

    def counted(module, ids):
        passes.extend([ids] * (module is model.get_input_embeddings()))
        return embed(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counted)  # a hook would have every call audited
    generate(model, None, prompts, max_new_tokens=8, min_new_tokens=8)
    assert len(passes) <= most + 2 * ((name, device) == ("gpt2", "cuda"))  # its padded route has a longer trial
    passes.clear()
    generate(model, None, prompts, max_new_tokens=8, min_new_tokens=8)
    assert len(passes) in (8, 9)
