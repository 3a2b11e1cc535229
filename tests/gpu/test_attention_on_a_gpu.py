"""Flat rows and prefix trees on CUDA. The oracle is each example alone, on the CPU, with eager attention."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_padkit import predict, score
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import trials_of
from hf_padkit.engine.strategies.flat import FLAT_ROW, PREFIX_TREE
from hf_padkit.layout.record import Layout, as_tensors
from hf_padkit.models.attention import varlen
from hf_padkit.models.attention.dispatch import attend_by_pattern
from hf_padkit.models.attention.kernels import Kernel
from hf_padkit.models.attention.pattern import Pattern
from hf_padkit.models.attention.windows import Window
from hf_padkit.planning.padded_groups import MOST_GROUPS, padded_groups
from tests.support import pretend_cuda
from tests.support.counting import LargestTensor, positions_embedded_by
from tests.support.pretend_cuda import ANY_GPU, WITH_AND_WITHOUT_FLASH
from tests.support.training import gradient_of, relative_error
from tests.support.zoo import tiny_model, token_rows

MODELS = {
    "grouped_heads": ("llama", "causal_lm", {"num_key_value_heads": 2}),
    "sliding_window": ("mistral", "causal_lm", {"sliding_window": 4}),
    "bidirectional": ("bert", "masked_lm", {}),
    "bidirectional_window": ("modernbert", "masked_lm", {"local_attention": 4}),
    "soft_capping": ("gemma2", "causal_lm", {"attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", "causal_lm", {"experts_implementation": "eager"}),
}
STEM, FORK = token_rows([11, 5], seed=1)
ROWS = [*token_rows([9, 1, 17]), STEM, STEM + FORK, *(STEM + FORK[:size] + [7, size + 10] for size in (0, 2, 2, 5))]
CASES = [(name, FLAT_ROW) for name in MODELS] + [(name, PREFIX_TREE) for name in MODELS if "bidir" not in name]
on_any_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=ANY_GPU)])


def one_pass(strategy, model, rows):
    """Gives a function that runs the rows as one pass, and returns their logits end to end."""
    rules = rules_for(model, trials_of(strategy))
    assert strategy.verdict(rules).safe, strategy.verdict(rules).reason
    layout = strategy.layout(rows := [np.array(ids) for ids in rows])
    inputs = {"input_ids": layout.place(np.concatenate(rows), 0), **strategy.arguments(rules, layout)}

    def run():
        with strategy.active(model, rules, strategy.bare_pass(layout)):
            return torch.cat(layout.split(model(**as_tensors(inputs, model.device)).logits))

    return run


def logits_and_gradient(model, logits):
    model.zero_grad()
    logits.float().square().mean().backward()
    return logits.detach().float().cpu(), gradient_of(model).float().cpu()


def alone(model, rows):
    logits = torch.cat([model(torch.tensor([ids], device=model.device)).logits[0] for ids in rows])
    return logits_and_gradient(model, logits)


def model_of(name):
    model_type, head, settings = MODELS[name]
    depth = {"num_hidden_layers": 2} if model_type in ("llama", "mistral", "bert") else {}
    return tiny_model(model_type, head, attention="eager", **settings | depth)


@on_any_gpu
@pytest.mark.parametrize(("name", "strategy"), CASES, ids=lambda one: getattr(one, "name", one))
def test_float32_gives_the_logits_and_gradients_of_single_runs(device, name, strategy):
    model = model_of(name)
    expected = alone(deepcopy(model), ROWS)
    logits, gradient = logits_and_gradient(model.to(device), one_pass(strategy, model, ROWS)())
    torch.testing.assert_close(logits, expected[0], atol=1e-4, rtol=0)
    assert relative_error(gradient, expected[1]) < 1e-4


@WITH_AND_WITHOUT_FLASH
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize(("name", "strategy"), CASES[:4] + CASES[6:8], ids=lambda one: getattr(one, "name", one))
def test_half_precision_is_as_close_to_float32_as_single_runs_are(flash_kernel, dtype, name, strategy):
    model = model_of(name)
    exact = alone(deepcopy(model), ROWS)
    rounded = alone(model.to("cuda", dtype), ROWS)
    varlen.agreed_with_sdpa.clear()
    ours = logits_and_gradient(model, one_pass(strategy, model, ROWS)())
    for one, single, expected in zip(ours, rounded, exact, strict=True):
        assert relative_error(one, expected) < 2 * relative_error(single, expected)
    has_the_kernel = flash_kernel and torch.cuda.get_device_capability() >= (8, 0)
    assert set(varlen.agreed_with_sdpa.values()) == {has_the_kernel}


@WITH_AND_WITHOUT_FLASH
@pytest.mark.parametrize(("name", "dtype"), [("grouped_heads", torch.float16), ("sliding_window", torch.float32)])
def test_a_long_prefix_is_computed_once_however_many_branches_gather_its_keys(flash_kernel, name, dtype, monkeypatch):
    monkeypatch.setattr(
        "hf_padkit.models.attention.dispatch._MOST_GATHERED_KEYS", 130 if name == "grouped_heads" else 20
    )
    model, [stem, other] = model_of(name), token_rows([60, 9], seed=2)
    questions = [stem + question for question in token_rows([3] * 6, seed=3)]
    pairs = [(prompt, answer) for prompt in [*questions, other] for answer in token_rows([2, 1, 3], seed=4)]
    expected = [model(torch.tensor([p + a])).logits[0, len(p) - 1 : -1].log_softmax(-1) for p, a in pairs]
    computed = positions_embedded_by(model.to("cuda", dtype))
    results = score(model, None, pairs, max_batch_tokens=150)
    assert len(computed) == 1
    for result, logprobs, (_, answer) in zip(results, expected, pairs, strict=True):
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        wanted = logprobs[range(len(answer)), answer].detach()
        torch.testing.assert_close(result.token_logprobs.float().cpu(), wanted, atol=tolerance, rtol=0)


@on_any_gpu
def test_a_kernel_without_grouped_heads_gets_the_keys_repeated(device, monkeypatch):
    """That is the kernel of torch 2.11."""
    model, kernel = model_of("grouped_heads"), varlen.varlen_attn
    expected = alone(deepcopy(model), ROWS)
    monkeypatch.setattr(varlen, "agreed_with_sdpa", {})
    monkeypatch.setattr(varlen, "VARLEN_TAKES_GROUPED_HEADS", False)
    monkeypatch.setattr(
        varlen, "varlen_attn", lambda *given, scale, window_size: kernel(*given, scale=scale, window_size=window_size)
    )
    ours = logits_and_gradient(model.to(device, torch.float16), one_pass(PREFIX_TREE, model, ROWS)())
    assert max(map(relative_error, ours, expected)) < 0.01
    assert set(varlen.agreed_with_sdpa.values()) == {torch.cuda.get_device_capability() >= (8, 0)}


def in_chunks(query, key):
    return (key <= query) & (query // 300 == key // 300)


RULES = {
    "causal": (Window(-1, 0), lambda query, key: key <= query),
    "window": (Window(200, 0), lambda query, key: (key <= query) & (query - key <= 200)),
    "both_sides": (Window(70, 70), lambda query, key: (query - key).abs() <= 70),
    "full": (Window(-1, -1), lambda query, key: query - key < 10**6),
    "chunks": (in_chunks, in_chunks),
}
LONG_TREE = Layout.tree([1300, 1290, 700, 700, 640, 3, 900], np.array([0, 1, 650, 700, 639, 0, 2]))
LONG_ROW = Layout.of("flat", [1200, 300, 600, 600, 300, 7])


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), *(pytest.param("cuda", one, marks=ANY_GPU) for one in (torch.float32, torch.float16))],
    ids=str,
)
@pytest.mark.parametrize("rule", RULES)
def test_long_sequences_and_their_gradients(device, dtype, rule):
    torch.manual_seed(0)
    (given_rule, sees), kernel = RULES[rule], Kernel(torch.nn.Identity(), 0.0, None, {})
    for layout in [LONG_ROW] if rule in ("both_sides", "full") else [LONG_ROW, LONG_TREE]:
        states = [torch.randn(1, heads, layout.width, 8).to(dtype).float().requires_grad_() for heads in (2, 1, 1)]
        expected = []
        for columns in torch.tensor(layout.slots).split(layout.lengths.tolist()):
            (query, key, value), places = (one[0][:, columns] for one in states), torch.arange(len(columns))
            scores = (query @ key.mT / 8**0.5).masked_fill(~sees(places[:, None], places), -torch.inf)
            expected.append((scores.softmax(-1) @ value).transpose(0, 1))
        pattern = Pattern(layout, given_rule, torch.device(device))
        output = attend_by_pattern(kernel, *(one.to(device, dtype) for one in states), pattern)
        ours, expected = torch.cat(layout.split(output)).float().cpu(), torch.cat(expected)
        gradients = (torch.autograd.grad(one.sin().sum(), states) for one in (ours, expected))
        for one, other in [(ours.detach(), expected.detach()), *zip(*gradients, strict=True)]:
            assert relative_error(one, other) < max(1e-5, 2 * torch.finfo(dtype).eps)


@on_any_gpu
def test_a_mask_that_the_model_has_made_itself_is_cut_for_each_group(device):
    model, lengths = tiny_model("llama", attention="padkit"), [5, 9, 2]
    layout, rows = Layout.of("flat", lengths), token_rows(lengths)
    places = torch.arange(sum(lengths))
    mask = ((places <= places[:, None]) & (places % 3 != 1) | (places == places[:, None]))[None, None]
    spans = [slice(start, start + size) for start, size in zip(layout.offsets, lengths, strict=True)]
    parts = [model(torch.tensor([ids]), mask[..., at, at]).logits for ids, at in zip(rows, spans, strict=True)]
    inputs = {"input_ids": np.concatenate(rows)[None], "position_ids": layout.positions(), "attention_mask": mask}
    logits = model.to(device)(**as_tensors(inputs | layout.boundaries(), device), use_cache=False).logits
    torch.testing.assert_close(logits.cpu(), torch.cat(parts, 1), atol=1e-4, rtol=0)


@on_any_gpu
@pytest.mark.parametrize("from_length", [1, 129])
def test_a_kernel_that_disagrees_is_not_used_even_if_only_on_long_rows(device, monkeypatch, from_length):
    kernel = varlen.varlen_attn
    monkeypatch.setattr(varlen, "agreed_with_sdpa", {})

    def broken(query, key, value, query_edges, key_edges, longest, *others, **options):
        if longest >= from_length:
            return query
        return kernel(query, key, value, query_edges, key_edges, longest, *others, **options)

    monkeypatch.setattr(varlen, "varlen_attn", broken)
    model, rows = (
        tiny_model("bert", "masked_lm", max_position_embeddings=256).to(device, torch.float16),
        token_rows([9, 140, 3]),
    )
    for result, ids in zip(predict(model, None, rows), rows, strict=True):
        expected = model(torch.tensor([ids], device=device)).logits[0].cpu()
        torch.testing.assert_close(result, expected, atol=0.03, rtol=0)
    assert False in varlen.agreed_with_sdpa.values()


@on_any_gpu
@pytest.mark.parametrize("window", [Window(-1, 0), Window(300, 0)], ids=["causal", "window"])
@pytest.mark.parametrize("shared", [1 / 4000, 0.5, 0.99])
def test_memory_without_the_flash_kernel_is_linear_in_the_length(device, window, shared):
    def largest_tensor(length):
        tree = Layout.tree([length, length], np.array([0, int(length * shared)]))
        states = torch.randn(1, 1, tree.width, 8, device=device)
        with LargestTensor() as largest:
            pattern = Pattern(tree, window, torch.device(device))
            attend_by_pattern(Kernel(torch.nn.Identity(), 0.0, None, {}), states, states, states, pattern)
        return largest.size

    assert largest_tensor(4000) <= 2 * 4000 * 1024


def cost_of_a_training_pass(model, strategy, count):
    lengths = np.random.default_rng(count).integers(5, 60, count).tolist()
    rows = sorted(STEM + ids for ids in token_rows(lengths))
    if strategy is None:
        layout = Layout.of("right", [len(ids) for ids in rows])
        batch = as_tensors({"input_ids": layout.place(np.concatenate(rows), 0), **layout.mask()}, "cuda")
        run = lambda: model(**batch, use_cache=False).logits  # noqa: E731
    else:
        run = one_pass(strategy, model, rows)
    for _ in range(2):  # the first pass compares the kernel with SDPA
        model.zero_grad()
        with pretend_cuda.counting() as cost:
            run().float().square().mean().backward()
    return cost


@pytest.mark.parametrize(
    "flash_kernel", [pytest.param(has, marks=pytest.mark.pretend_cuda(flash_kernel=has)) for has in (True, False)]
)
@pytest.mark.parametrize("strategy", [FLAT_ROW, PREFIX_TREE], ids=["flat", "tree"])
@pytest.mark.parametrize("window", [None, 16])
def test_launches_do_not_grow_with_the_rows(flash_kernel, strategy, window):
    model_type, settings = ("mistral", {"sliding_window": window}) if window else ("llama", {})
    model = tiny_model(model_type, num_hidden_layers=4, num_key_value_heads=2, **settings)
    model.to("cuda", torch.bfloat16).train()
    few, many = (cost_of_a_training_pass(model, strategy, count) for count in (8, 64))
    assert many.launches <= 1.5 * few.launches
    assert many.launches <= 2 * cost_of_a_training_pass(model, None, 64).launches
    assert many.waits <= few.waits + 5 * MOST_GROUPS  # each group uploads its columns once, for all layers


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 3000), st.booleans()), min_size=1, max_size=40))
def test_padded_groups_are_few_and_hold_each_sequence_once(sequences):
    queries, ancestors, kinds = map(np.array, zip(*sequences, strict=True))
    groups = padded_groups(queries, queries + ancestors, kinds)
    assert len(groups) <= MOST_GROUPS and sorted(np.concatenate(groups)) == list(range(len(queries)))
    assert all(len(set(kinds[group])) == 1 for group in groups)


def test_one_long_sequence_does_not_pad_the_short_ones():
    lengths = np.array([20] * 50 + [4000] + [30] * 50)
    assert [50] in [group.tolist() for group in padded_groups(lengths, lengths, lengths > 0)]
