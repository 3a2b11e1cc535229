import json
import re
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import hf_padkit
from hf_padkit.cli.files.example_stream import read_examples
from hf_padkit.cli.main import run
from hf_padkit.cli.profile_lengths import measure_lengths
from tests.support.chat_templates import assistant, tokenizer_for, user
from tests.support.data_files import as_jsonl, as_table

TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    " {{ m.role }} {{ m.content }} </s>{% endfor %}"
)
COUNTS = [1 + index**2 % 61 for index in range(40)]


def words(count):
    return " a" * count


def chat(count):
    return [{"role": "user", "content": words(count)}, {"role": "assistant", "content": "a"}]


# How a row is made of n words, and the tokens that it has besides those.
SHAPES = {
    "text": (lambda n: {"text": words(n)}, 1),
    "text with its BOS": (lambda n: {"text": "<s>" + words(n)}, 1),
    "pair": (lambda n: {"text": words(n), "text_pair": "a"}, 3),
    "completion": (lambda n: {"prompt": words(n), "completion": " a a"}, 4),
    "long prompt": (lambda n: {"prompt": words(n + 150), "completion": " a a"}, 154),
    "long prompt that ends within a word": (lambda n: {"prompt": words(n + 150), "completion": "n a"}, 154),
    "completion with its EOS": (lambda n: {"prompt": words(n), "completion": " a a</s>"}, 4),
    "chat": (lambda n: {"messages": chat(n)}, 6),
    "chat in two parts": (lambda n: {"prompt": chat(n)[:1], "completion": chat(n)[1:]}, 6),
    "translation": (lambda n: {"source": words(n), "target": "a a"}, 4),
    "ids": (lambda n: {"input_ids": [4] * n}, 0),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A folder with a tokenizer of whole words, which was saved with truncation and padding switched on."""
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "a": 4, "b": 5}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A </s> $B", [("<s>", 1), ("</s>", 2)])
    backend.enable_truncation(5)
    backend.enable_padding(length=5)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def profile(tmp_path, tokenizer, capsys):
    def profile(content, *options, name="data.jsonl", status=0):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        assert run(["profile", str(tmp_path / name), "--tokenizer", tokenizer, *options]) == status
        return capsys.readouterr()

    return profile


TEXTS = as_jsonl([{"text": words(count).strip()} for count in COUNTS])


@pytest.mark.parametrize(("make_row", "extra"), SHAPES.values(), ids=SHAPES)
def test_every_shape_is_counted_in_full(make_row, extra, profile):
    out, err = profile(as_jsonl(map(make_row, COUNTS)), "--json")
    report = json.loads(out)
    assert (report["rows"], report["tokens"]) == (40, sum(COUNTS) + 40 * extra)
    assert (report["lengths"]["min"], report["lengths"]["max"]) == (min(COUNTS) + extra, max(COUNTS) + extra)
    assert err == ""


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "FacebookAI/roberta-base"]
)
def test_lengths_are_those_of_encode(name, tmp_path):
    loaded = AutoTokenizer.from_pretrained(name)
    for shape, (make_row, _) in SHAPES.items():
        if loaded.chat_template or "chat" not in shape:
            rows = [make_row(count) for count in COUNTS]
            (tmp_path / "a.jsonl").write_text(as_jsonl(rows))
            examples = read_examples(str(tmp_path / "a.jsonl"))
            lengths = measure_lengths(next(examples), examples, loaded).parts.sum(axis=1)
            encoded = hf_padkit.encode(rows, loaded)
            targets = [len(row["labels"]) if shape == "translation" else 0 for row in encoded]
            assert (lengths - targets).tolist() == [len(row["input_ids"]) for row in encoded], shape


def test_a_tokenizer_that_does_more_than_its_back_end_is_obeyed(tokenizer, tmp_path):
    class Prefixing(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(["b " + one for one in text], **options)

    (tmp_path / "a.jsonl").write_text(TEXTS)
    examples = read_examples(str(tmp_path / "a.jsonl"))
    lengths = measure_lengths(next(examples), examples, Prefixing.from_pretrained(tokenizer))
    assert lengths.parts.ravel().tolist() == [count + 2 for count in COUNTS]


def test_a_spreadsheets_export_gives_the_same_figures_and_says_what_it_did(profile):
    rows = [{"id": "é", " Text": words(count).strip()} for count in COUNTS]
    saved = ("Reviews\n" + as_table(rows, ";")).replace("\n", "\r\n").encode("utf-8-sig")
    clean, messy = json.loads(profile(TEXTS, "--json").out), json.loads(profile(saved, "--json", name="A [1].CSV").out)
    assert {key for key in clean if clean[key] != messy[key]} == {"data", "columns", "notes", "skipped_rows"}
    assert messy["skipped_rows"] == 1


@pytest.mark.newest
def test_the_branches_of_a_chat_are_counted_and_drawn(tmp_path, capsys):
    (tokenizer := tokenizer_for("qwen3")).save_pretrained(tmp_path)
    chat = [user("Ask"), assistant("Say", reasoning_content="Early"), user("More")]
    rows = [{"messages": [*chat, assistant("End", reasoning_content="Late")]}]
    (tmp_path / "a.jsonl").write_text(as_jsonl(rows))
    command = ["profile", str(tmp_path / "a.jsonl"), "--tokenizer", str(tmp_path), "--show", "1"]
    assert run([*command, "--json"]) == 0
    report, [row] = json.loads(capsys.readouterr().out), hf_padkit.encode(rows, tokenizer)
    assert report["distinct_tokens"] == len(row["input_ids"]) + len(row["branch_input_ids"])
    [[branch]] = report["shown_branches"]
    assert [part["text"] for part in branch["runs"] if part["labelled"]] == [
        "<think>\nEarly\n</think>\n\nSay<|im_end|>"
    ]
    assert run(command) == 0
    assert re.search("Late.*Early", capsys.readouterr().out, re.DOTALL)


@pytest.mark.filterwarnings("ignore::hf_padkit.errors.PadkitWarning")
def test_the_report_ends_with_code_that_gives_the_stated_padding(profile, tokenizer):
    report = json.loads(profile(TEXTS, "--json", "--max-length", "50").out)
    assert profile(TEXTS, "--max-length", "50").out.endswith(report["advice"] + "\n")
    names = {name: getattr(hf_padkit, name) for name in ("encode", "LengthGroupedBatchSampler", "UnifiedCollator")}
    data = [json.loads(line) for line in TEXTS.splitlines()]
    names |= {"DataLoader": DataLoader, "data": data, "tokenizer": AutoTokenizer.from_pretrained(tokenizer)}
    exec(report["advice"], names := names | {"model": None})
    masks = [batch["attention_mask"] for batch in names["loader"]]
    [stated] = [strategy for strategy in report["strategies"] if strategy["name"] == report["recommended"]]
    assert (len(masks), sum(mask.numel() for mask in masks)) == (stated["batches"], stated["positions"])


def test_the_terminal_shows_the_figures_and_keeps_names_as_text(profile):
    report = json.loads(profile(TEXTS, "--json").out)
    out = profile(TEXTS, name="[bold]:smile:\x1b[31m.jsonl").out
    assert r"[bold]:smile:\x1b[31m.jsonl" in out
    assert "\x1b" not in out
    assert "estimate" in out
    assert re.search(rf"Random, 8 rows +{report['strategies'][1]['padding_fraction']:.1%} +5 ", out)


@pytest.mark.parametrize(("suffix", "signature"), [("png", b"\x89PNG"), ("SVG", b"<?xml")])
@pytest.mark.parametrize("content", [TEXTS, '{"text": "a"}'], ids=["many", "one"])
def test_a_picture_is_drawn(suffix, signature, content, profile, tmp_path):
    _, err = profile(content, "--plot", str(tmp_path / f"a.{suffix}"), name="$\\bad$ 数据.jsonl")
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(signature)
    assert "warning" not in err


def test_a_terminal_gets_a_progress_bar(profile, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "40 rows" in profile(TEXTS).err


def test_a_chat_that_the_template_refuses_is_named_by_its_line(profile):
    content = as_jsonl([{"messages": chat(1)}]) + "\n" + as_jsonl([{"messages": [{"role": "robot", "content": "a"}]}])
    out, err = profile(content, "--json", status=2)
    assert out == ""
    assert re.search("data.jsonl, line 3: .*no robots", err)


def test_text_needs_a_tokenizer(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("a")
    assert run(["profile", str(tmp_path / "a.txt")]) == 2
    assert "--tokenizer" in capsys.readouterr().err


def test_what_is_learnt_is_counted_and_shown(profile):
    rows = as_jsonl([{"prompt": "a a a", "response": " b"}, {"prompt": "a", "response": " b b"}])
    report = json.loads(profile(rows, "--json", "--show", "1").out)
    assert (report["labelled_tokens"], report["labelled_fraction"]) == (5, 5 / report["tokens"])
    assert [run["labelled"] for run in report["shown_rows"][0]] == [False, True]
    assert len(report["shown_rows"]) == 1
    assert json.loads(profile(TEXTS, "--json").out)["labelled_fraction"] is None
    masked = as_jsonl([{"input_ids": [3, 4, 3, 4], "completion_mask": [0, 1, 1, 0]}] * 2)
    assert "50.0% of the tokens have labels" in (shown := profile(masked, "--show", "2").out)
    assert shown.count("[[") == 1 + 2
