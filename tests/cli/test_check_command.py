import json
import sys

import pytest

from hf_padkit.cli.main import run
from tests.support.checker_trial import word_tokenizer
from tests.support.processes import run_on_processes
from tests.support.zoo import tiny_model

COLLATORS = """
from tests.support.collators import padding

print("imported")
careless = padding("left")


def make(tokenizer):
    return padding(pad=tokenizer.eos_token_id)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "[red]gpt2"
    tiny_model("gpt2").save_pretrained(folder)
    word_tokenizer(pad_token=None).save_pretrained(folder)
    return folder


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(*arguments):
        capsys.readouterr()
        return run(["check-consistency", *map(str, arguments)]), *capsys.readouterr()

    return check


def test_the_table_and_the_plot(check, folder, tmp_path):
    status, out, err = check(folder, "--plot", tmp_path / "plot.svg")
    assert status == 0 and "checking generate" in err
    assert out.startswith(str(folder)) and out.rstrip().endswith("5 cases pass, and none fails.")
    assert out.index("left_padding") < out.index("left_without_positions")
    assert "h.1" in (tmp_path / "plot.svg").read_text()


def test_own_collator_and_data(check, folder, tmp_path):
    (tmp_path / "my_collators.py").write_text(COLLATORS)
    (tmp_path / "data.csv").write_text("id,words\n1,[red]\n2,a b c d e\n3,f g\n")
    options = [folder, "--json", "--case", "collator", "--data", tmp_path / "data.csv", "--column", "words"]
    status, out, _ = check(*options, "--collator", f"{tmp_path / 'my_collators.py'}:careless")
    report = json.loads(out)
    assert (status, report["ok"], report["cases"][0]["cause"]) == (1, False, "wrong_position_ids")
    assert report["environment"]["examples"] == 3
    assert check(*options, "--collator", "my_collators:make")[0] == 0


def test_task_dtype_and_attention_on_a_folder_without_a_tokenizer(check, tmp_path):
    tiny_model("bert", "masked_lm").save_pretrained(tmp_path)
    options = ["--task", "token_classification", "--dtype", "bfloat16", "--attn", "eager", "--device", "cpu"]
    status, out, _ = check(tmp_path, "--json", "--case", "loss", *options)
    report = json.loads(out)
    expected = {"task": "token_classification", "dtype": "bfloat16", "attention": "eager"}
    assert status == 0 and report["environment"].items() >= expected.items()
    assert "random" in report["notes"][0] and "no tokenizer" in report["notes"][1]


def test_a_folder_with_only_an_adapter(check, folder, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(tmp_path)
    status, out, _ = check(tmp_path, "--json", "--case", "left_padding")
    assert status == 0 and json.loads(out)["notes"] == []


def test_remote_code_runs_only_when_trusted(check, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise RuntimeError('it ran')")
    status, _, err = check(tmp_path)
    assert status == 2 and "--trust-remote-code" in err and "it ran" not in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--case", "left"], "no case called"),
        (["--case", "collator"], "needs --collator"),
        (["--metric", "accuracy"], "needs --data"),
        (["--dtype", "int3"], "--dtype"),
        (["--device", "abacus"], "--device"),
        (["--task", "ctc"], "no such head"),
        (["--collator", "nothing"], "MODULE:NAME"),
        (["--collator", "json:missing"], "cannot be loaded"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(check, folder, options, message):
    status, out, err = check(folder, *options)
    assert (status, out) == (2, "") and message in err and len(err.splitlines()) == 1


def test_an_unknown_model_gets_one_line_and_status_2(check, tmp_path):
    status, out, err = check(tmp_path / "no" / "model")
    assert (status, out) == (2, "") and "Cannot load the model" in err and len(err.splitlines()) == 1


@pytest.mark.processes
def test_under_a_launcher_one_process_reports(folder):
    done = run_on_processes(2, "-m", "hf_padkit", "check-consistency", folder, "--json", "--case", "trainer")
    results = [(case["name"], case["status"], case["world_size"]) for case in json.loads(done.stdout)["cases"]]
    assert results == [("trainer", "pass", 2), ("accelerate", "pass", 2)]


@pytest.mark.pretrained
def test_distilgpt2(check):
    status, out, _ = check("distilbert/distilgpt2", "--json")
    report = json.loads(out)
    assert status == 0 and {case["status"] for case in report["cases"]} == {"pass"}
    assert report["hazards"][0]["name"] == "left_without_positions" and report["hazards"][0]["max_abs_diff"] > 10
