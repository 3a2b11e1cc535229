"""Run as a script, this file is a job that appends to a JSONL file, and is killed after three lines."""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import pytest
import torch

from hf_padkit import PadkitError, PadkitWarning, generate, generate_iter
from tests.support.processes import ROOT
from tests.support.zoo import tiny_model, token_rows

PROMPTS = token_rows([3, 14, 7, 7, 1, 10, 5, 9])
SAMPLING = {
    "do_sample": True,
    "seed": 5,
    "max_new_tokens": 9,
    "eos_token_id": list(range(20, 128, 5)),
    "pad_token_id": 0,
}


def test_results_come_as_they_finish_and_the_model_is_left_alone_between_them():
    model, order = tiny_model("llama").train(), []
    for index, result in generate_iter(model, None, PROMPTS, **SAMPLING):
        assert (model.training, torch.is_grad_enabled(), model.config._attn_implementation) == (True, True, "sdpa")
        assert model(torch.tensor(PROMPTS[:1])).logits.shape[:2] == (1, 3)
        assert result == generate(model, None, PROMPTS, **SAMPLING)[index]
        order.append((len(result.token_ids), index))
    assert [size for size, _ in order] == sorted(size for size, _ in order)
    assert sorted(index for _, index in order) == list(range(len(PROMPTS)))


@pytest.mark.parametrize("skip", [{0, 3, 4}, range(7), torch.tensor([1]), range(8)])
def test_skipped_prompts_leave_the_other_samples_as_they_were(skip):
    model = tiny_model("llama")
    expected = {at: one for at, one in enumerate(generate(model, None, PROMPTS, **SAMPLING)) if at not in skip}
    assert dict(generate_iter(model, None, iter(PROMPTS), skip=skip, **SAMPLING)) == expected


def test_an_endless_source_is_read_only_as_far_as_needed():
    numbers = count()
    prompts = ([10 + number % 90] for number in numbers)
    assert len(list(islice(generate_iter(tiny_model("llama"), None, prompts, max_new_tokens=1), 5))) == 5
    assert next(numbers) <= 4096


def test_bad_arguments_are_refused_at_the_call():
    for options, name in [({"skip": 3}, "skip"), ({"streamer": 1}, "streamer"), ({"seed": [1]}, "seed")]:
        with pytest.raises(PadkitError, match=name):
            generate_iter(tiny_model("llama"), None, PROMPTS, **options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, {"max_time": 60}])
def test_a_failing_prompt_is_named_after_the_others_have_been_yielded(options):
    def refuse_one(input_ids, scores):
        if input_ids[0].tolist() == PROMPTS[2]:
            raise KeyError("no grammar")
        return scores

    model, results, options = tiny_model("llama"), {}, options | {"max_new_tokens": 4}
    with pytest.raises(PadkitError, match=r"Prompt 2 .*KeyError.*no grammar"):
        for index, result in generate_iter(model, None, PROMPTS, logits_processor=[refuse_one], **options):
            results[index] = result
    assert results == {at: one for at, one in enumerate(generate(model, None, PROMPTS, **options)) if at != 2}
    with pytest.raises(KeyError, match="Prompt 2"):
        generate(model, None, PROMPTS, logits_processor=[refuse_one], **options)


def test_a_batch_that_fails_runs_one_prompt_at_a_time_and_says_so():
    model = tiny_model("llama")

    def refuse_long_rows(module, inputs):
        if inputs[0].shape[1] > 40:
            raise RuntimeError("too wide")

    expected = generate(model, None, PROMPTS, **SAMPLING)
    model.get_input_embeddings().register_forward_pre_hook(refuse_long_rows)
    with pytest.warns(PadkitWarning, match="A batch failed with RuntimeError: too wide"):
        assert generate(model, None, PROMPTS, **SAMPLING) == expected


@pytest.mark.processes
def test_the_job_of_the_docs_survives_being_killed(tmp_path):
    command, path = [sys.executable, "-m", "tests.generation.test_generate_iter"], tmp_path / "answers.jsonl"
    killed = subprocess.run([*command, path], cwd=ROOT, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert path.read_text().count("\n") == 3
    with path.open("a") as file:
        file.write('{"index": 7, "tok')  # as if it had died in the middle of a line
    run_the_job_of_the_docs(path, generate_iter)
    lines = sorted(map(json.loads, path.read_text().splitlines()), key=lambda line: line["index"])
    expected = generate(tiny_model("llama"), None, PROMPTS, **SAMPLING)
    assert [line["token_ids"] for line in lines] == [result.token_ids for result in expected]


def run_the_job_of_the_docs(path, iterate):
    names = {}
    exec(
        re.search(
            r"^import json\nfrom pathlib.*?(?=\n\n\nanswer_all\()",
            (ROOT / "docs/inference.md").read_text(),
            re.S | re.M,
        )[0],
        names,
    )
    names["generate_iter"] = iterate
    names["answer_all"](tiny_model("llama"), None, PROMPTS, Path(path), **SAMPLING)


def dies_after_three(*arguments, **options):
    yield from islice(generate_iter(*arguments, **options), 3)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run_the_job_of_the_docs(sys.argv[1], dies_after_three)
