import json
import re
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
    assert out.startswith(str(folder)) and out.rstrip().endswith("9 cases pass, and none fails.")
    assert "Not checked: equal bits" in out
    assert "--hazards for the fixes" in out and "left_without_positions" not in out
    first_screen = "\n".join(out.splitlines()[:24])
    assert re.search(r"Left padding with a mask, but no position_ids +outputs off by \d", first_screen)
    assert re.search(r"Trainer with UnifiedCollator +pass", first_screen)
    assert "h.1" in (tmp_path / "plot.svg").read_text()
    _, out, _ = check(folder, "--case", "left_padding", "--hazards")
    assert out.index("left_padding") < out.index("left_without_positions")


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
@pytest.mark.slow
def test_under_a_launcher_one_process_reports(folder):
    done = run_on_processes(2, "-m", "hf_padkit", "check-consistency", folder, "--json", "--case", "trainer")
    results = [(case["name"], case["status"], case["world_size"]) for case in json.loads(done.stdout)["cases"]]
    assert results == [("trainer", "pass", 2), ("accelerate", "pass", 2)]


@pytest.mark.pretrained
@pytest.mark.slow
def test_distilgpt2(check):
    status, out, _ = check("distilbert/distilgpt2", "--json")
    report = json.loads(out)
    assert status == 0 and {case["status"] for case in report["cases"]} == {"pass"}
    assert report["hazards"][0]["name"] == "left_without_positions" and report["hazards"][0]["max_abs_diff"] > 10


def test_a_failure_comes_first_and_its_fix_last(check, folder):
    status, out, _ = check(folder, "--collator", "tests.support.collators:padding(side='left')")
    assert status == 1 and out.index("FAILED: collator (wrong_position_ids)") < out.index("Tolerance")
    assert out.count("Fix") == 2 and "position_ids_from_mask" in out.rpartition("Fix:")[2]


@pytest.mark.parametrize("name", ["Padder(side='right')", "collate"])
def test_a_collator_gets_its_arguments_and_the_columns_of_the_file(check, folder, tmp_path, name):
    (tmp_path / "needy.py").write_text(
        "def collate(rows, tok, pad_token_id, side='right'):\n"
        "    tok.pad_token_id = pad_token_id\n"
        "    texts = [row['title'] + ' ' + row['words'] for row in rows]\n"
        "    return tok(texts, padding=True, padding_side=side, return_tensors='pt')\n"
        "class Padder:\n"
        "    def __init__(self, tokenizer, pad_token_id, side): self.given = tokenizer, pad_token_id, side\n"
        "    def __call__(self, rows): return collate(rows, *self.given)\n"
    )
    (tmp_path / "data.csv").write_text("title,words\nx,a\ny,a b c d e\n")
    options = [folder, "--case", "collator", "--data", tmp_path / "data.csv", "--column", "words", "--collator"]
    status, _, err = check(*options, f"{tmp_path / 'needy.py'}:{name}")
    assert status == 0, err
    assert "it needs `side`" in check(*options, f"{tmp_path / 'needy.py'}:Padder")[2]


def test_a_classifiers_adapter_in_a_trainers_folder(check, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    from hf_padkit.cli.loading import load_model

    tiny_model("llama").save_pretrained(tmp_path / "base")
    base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    base.resize_token_embeddings(140)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    for step in (9, 10):
        model.save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
    word_tokenizer().save_pretrained(tmp_path / "run")
    loaded, ids = load_model(str(tmp_path / "run" / "checkpoint-9"), None, "auto", None)[0], torch.tensor([[5, 139]])
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    status, out, _ = check(tmp_path / "run", "--json", "--case", "trainer")
    report = json.loads(out)
    assert status == 0 and report["notes"] == ["Checked the folder's newest checkpoint, checkpoint-10."]
    assert "gradient " in report["cases"][0]["reason"]


@pytest.mark.newest
def test_both_commands_read_images_beside_the_file(check, capsys, tmp_path):
    from tests.support.vision import alone, image_rows, tiny_vlm

    (model, processor), rows, lines = tiny_vlm("llava"), image_rows("llava", (1, 0, 2)), []
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    for number, row in enumerate(rows):
        *images, question = row["messages"][0]["content"]
        for at, part in enumerate(images):
            part["image"].save(tmp_path / f"{number}-{at}.png")
        chat = [{"role": "user", "content": question["text"]}, row["messages"][1]]
        lines.append(json.dumps({"messages": chat, "images": [f"{number}-{at}.png" for at in range(len(images))]}))
    (data := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    status, out, _ = check(tmp_path / "model", "--json", "--case", "left_padding", "--data", data)
    assert status == 0 and json.loads(out)["environment"]["with_images"] == 2
    assert run(["profile", str(data), "--tokenizer", str(tmp_path / "model"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == sum(
        alone(processor, row)["input_ids"].numel() for row in rows
    )
