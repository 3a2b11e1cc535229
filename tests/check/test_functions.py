import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import pipeline

from hf_padkit import PadkitError, assert_consistent, check_consistency, generate, pool, predict, unpad
from tests.support.collating import encoder_tokenizer
from tests.support.zoo import tiny_model, token_rows

ROWS = token_rows([5, 14, 3, 9, 9, 21])
TEXTS = ["the cat sat on the mat", "yes", "the other one then there", "no no"]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def padded(rows, side="right"):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def embedder(dtype, after=lambda states, mask: pool(states, mask, "mean"), training=False):
    model = tiny_model("bert", "base", hidden_dropout_prob=0.1).to(dtype).train(training)

    @torch.no_grad()
    def embed(rows):
        batch = padded(rows)
        return after(model(**batch).last_hidden_state, batch["attention_mask"])

    return embed


def greedy(dtype, side="left", **options):
    model = tiny_model("gpt2").to(dtype)

    def answer(rows):
        new = model.generate(**padded(rows, side), max_new_tokens=5, pad_token_id=0, eos_token_id=None, **options)
        return [" ".join(map(str, row)) for row in new[:, -5:].tolist()]

    return answer


def mean(states, mask):
    return pool(states, mask, "mean")


RIGHT = {
    "a tensor": embedder,
    "arrays": lambda dtype: embedder(dtype, lambda *given: mean(*given).float().numpy()),
    "a squeezed tensor": lambda dtype: embedder(dtype, lambda *given: mean(*given).squeeze()),
    "numbers": lambda dtype: embedder(dtype, lambda *given: mean(*given)[:, 0].tolist()),
    "dicts": lambda dtype: embedder(
        dtype,
        lambda states, mask: [
            {"n": int(own.sum()), "big": 1e4 * one[0], "rows": one[own > 0].tolist()}
            for one, own in zip(states, mask, strict=True)
        ],
    ),
    "columns": lambda dtype: embedder(dtype, lambda states, mask: {"first": states[:, 0], "count": mask.sum(1)}),
    "texts": greedy,
    "predict": lambda dtype: partial(predict, tiny_model("llama").to(dtype), None),
    "generate": lambda dtype: partial(generate, tiny_model("llama").to(dtype), None, max_new_tokens=4, logprobs=True),
    "no model": lambda dtype: lambda rows: (np.sqrt(sum(row)) for row in rows),
}


@each_dtype
@pytest.mark.parametrize("build", RIGHT.values(), ids=RIGHT)
def test_correct_code_passes(build, dtype):
    report = assert_consistent(build(dtype), inputs=ROWS)
    assert [(case.name, case.status) for case in report.cases] == [("function", "pass")]
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"]
    assert "right_padding" not in report.verdict + report._repr_html_()


def sorting(dtype):
    embed = embedder(dtype)
    return lambda rows: embed(sorted(rows, key=len))


PADDING, NEIGHBOUR, PLACE, CHANCE = "amount of padding", "content of a neighbour", "place in the batch", "chance"
WRONG = {
    "a mean over the width": (
        lambda dtype: embedder(dtype, lambda states, _: states.mean(1)),
        "padding_leaks",
        PADDING,
    ),
    "a small share of it": (
        lambda dtype: embedder(dtype, lambda states, mask: mean(states, mask).float() + 1e-3 * states.mean(1)),
        "padding_leaks",
        PADDING,
    ),
    "padded results": (lambda dtype: embedder(dtype, lambda states, _: states), "padding_leaks", "shape"),
    "right padding for generate": (lambda dtype: greedy(dtype, "right"), "padding_leaks", PADDING),
    "a mean over the batch": (
        lambda dtype: embedder(dtype, lambda *given: mean(*given) + mean(*given).mean(0)),
        "examples_leak",
        NEIGHBOUR,
    ),
    "the row before": (
        lambda dtype: embedder(dtype, lambda *given: mean(*given) + mean(*given).roll(1, 0)),
        "examples_leak",
        NEIGHBOUR,
    ),
    "a softmax over the batch": (
        lambda dtype: embedder(dtype, lambda *given: mean(*given).softmax(0)),
        "examples_leak",
        "how many",
    ),
    "the row's number": (
        lambda dtype: embedder(dtype, lambda states, mask: mean(states, mask) + torch.arange(len(mask))[:, None]),
        "wrong_order",
        PLACE,
    ),
    "a sort": (sorting, "wrong_order", PLACE),
    "a lost result": (
        lambda dtype: embedder(dtype, lambda *given: mean(*given)[:4]),
        "wrong_order",
        "returns 4 results",
    ),
    "dropout": (lambda dtype: embedder(dtype, training=True), "nondeterministic", CHANCE),
    "sampling": (lambda dtype: greedy(dtype, do_sample=True), "nondeterministic", CHANCE),
    "no padding at all": (lambda dtype: lambda rows: torch.tensor(rows).sum(1), "padding_leaks", "ValueError"),
    "NaN at the padding": (
        lambda dtype: embedder(dtype, lambda states, mask: (states / mask[..., None] * mask[..., None]).sum(1)),
        "non_finite",
        PADDING,
    ),
}


@each_dtype
@pytest.mark.parametrize(("build", "cause", "words"), WRONG.values(), ids=WRONG)
def test_a_fault_is_found_with_what_it_depends_on(build, cause, words, dtype):
    report = check_consistency(build(dtype), inputs=ROWS)
    [case] = report.cases
    assert (report.ok, case.status, case.cause) == (False, "fail", cause), report
    assert words in case.reason and case.fix


def test_a_label_that_only_rounding_turns_is_no_fault_but_is_pointed_out():
    layer = torch.nn.Linear(1, 1, bias=False).bfloat16()
    torch.nn.init.ones_(layer.weight)

    @torch.no_grad()
    def label(rows):
        """It adds and takes away the batch's size, which loses the last bits in half precision."""
        values = layer(torch.tensor(rows, dtype=torch.bfloat16)[:, None])[:, 0]
        return ["high" if value > 1.03 else "low" for value in (values + 64 * (len(rows) - 1)) - 64 * (len(rows) - 1)]

    report = check_consistency(label, inputs=[1.125, 0.5, 3.0])
    assert report.ok and "bitwise=True" in report.outcome and "'low', and not 'high'" in report.cases[0].reason


def test_pipelines_with_and_without_unpad():
    classify = pipeline(
        "text-classification",
        model=tiny_model("bert", "seq_cls"),
        tokenizer=encoder_tokenizer(padding_side="left"),
        device="cpu",
        batch_size=2,
    )
    with pytest.raises(AssertionError, match=PADDING):
        assert_consistent(classify, inputs=TEXTS)
    unpad(classify)
    assert_consistent(classify, inputs=TEXTS)
    fill = pipeline(
        "fill-mask", model=tiny_model("bert", "masked_lm"), tokenizer=encoder_tokenizer(), device="cpu", batch_size=4
    )
    assert_consistent(fill, inputs=[f"{text} [MASK]" for text in TEXTS])


def test_the_inputs_the_generators_and_the_model_are_left_as_they_were():
    model, rows = tiny_model("llama"), [list(row) for row in ROWS]

    def function(given):
        given[0].append(random.randrange(10, 11) + int(np.random.rand() + torch.rand(())) * 0)
        return [model(torch.tensor([row[:3]])).logits.sum().item() for row in given]

    before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
    assert_consistent(function, inputs=rows)
    assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before
    assert rows == ROWS and not any(part._forward_hooks for part in model.modules())


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (sorted, {}, "pass inputs="),
        (sorted, {"inputs": ROWS, "cases": ["loss"]}, "leave out cases"),
        (lambda rows: 1 / 0, {"inputs": ROWS}, "input 0.*ZeroDivisionError"),
        (lambda rows: [object() for _ in rows], {"inputs": ROWS}, "cannot be compared"),
    ],
)
def test_what_cannot_be_checked_is_refused(function, options, cause):
    with pytest.raises(PadkitError, match=cause):
        check_consistency(function, **options)


FORWARDS = {
    "a mean": ("bert", "base", lambda m, b: m(**b).last_hidden_state.mean(1), "padding_leaks", "averages the padding"),
    "the last column": (
        "gpt2",
        "causal_lm",
        lambda m, b: m(**b).logits[:, -1],
        "wrong_padding_side",
        "the last column",
    ),
    "no mask": (
        "bert",
        "base",
        lambda m, b: m(b["input_ids"]).last_hidden_state[:, 0],
        "missing_attention_mask",
        "does not pass",
    ),
    "the batch's mean": (
        "bert",
        "base",
        lambda m, b: (first := m(**b).last_hidden_state[:, 0]) + first.mean(0),
        "examples_leak",
        "rows of a batch",
    ),
}


@each_dtype
@pytest.mark.parametrize("has_a_collator", [False, True])
@pytest.mark.parametrize(("name", "head", "forward", "cause", "words"), FORWARDS.values(), ids=FORWARDS)
def test_a_fault_of_forward_is_not_blamed_on_the_model(name, head, forward, cause, words, has_a_collator, dtype):
    collator = (lambda rows: padded([row["input_ids"] for row in rows])) if has_a_collator else None
    [case] = check_consistency(tiny_model(name, head).to(dtype), inputs=ROWS, forward=forward, collator=collator).cases
    assert (case.status, case.cause, case.first_module) == ("fail", cause, None)
    assert "your forward function" in case.reason and words in case.reason
    assert "equal length" not in case.fix


@pytest.mark.pretrained
@pytest.mark.slow
def test_rounding_that_changes_texts_is_named():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "EleutherAI/pythia-70m"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16),
        AutoTokenizer.from_pretrained(name),
    )
    report = check_consistency(model, tokenizer, inputs=TEXTS, cases=["generate"])
    assert "float32" in report.outcome and "bitwise=True" in report.cases[0].reason
    assert "bitwise" not in check_consistency(model.float(), tokenizer, inputs=TEXTS, cases=["generate"]).outcome
