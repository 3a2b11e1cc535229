"""The collator and `left_pad` with nothing but a tokenizer: right for its checkpoint, or refused."""

import json
import os
import socket

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from hf_padkit import PadkitError, UnifiedCollator, left_pad
from hf_padkit.engine.probe import checkpoints
from tests.support.first_uses import tokenizer_of_a_checkpoint, try_first_uses
from tests.support.training import numeral_tokenizer
from tests.support.zoo import CONFIGS, tiny_model, token_rows

PROMPTS = token_rows([3, 14, 7])
LABELLED = [{"input_ids": ids, "labels": ids} for ids in PROMPTS]
CLASSIFIED = [{"input_ids": ids, "label": 1} for ids in PROMPTS]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.mark.parametrize(
    ("name", "head", "refused"),
    [
        ("gpt2", "causal_lm", []),
        ("lfm2", "causal_lm", []),
        ("roberta", "causal_lm", []),
        ("bart", "causal_lm", ["generate"]),
        ("rwkv", "causal_lm", ["generate"]),
        ("marian", "seq2seq", []),
        ("llama", "seq_cls", []),
        ("xlnet", "seq_cls", []),
        ("convbert", "masked_lm", ["loader", "trainer"]),
    ],
)
def test_what_is_safe_is_right_and_the_rest_is_refused(tmp_path, name, head, refused):
    outcomes = try_first_uses(name, head, tmp_path)
    assert outcomes == {use: "refused" if use in refused else "right" for use in outcomes}


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(("name", "head"), [(name, head) for head, names in CONFIGS.items() for name in names])
def test_every_architecture_is_right_or_refused(tmp_path, name, head):
    assert set(try_first_uses(name, head, tmp_path).values()) <= {"right", "refused", "fails alone"}


@pytest.mark.filterwarnings("ignore:.*right on a padding-free row but slow")
@pytest.mark.parametrize("name", ["llama", "bloom", "mamba", "lfm2", "mpt"])
def test_a_padding_free_row_is_checked_against_the_checkpoint(tmp_path, name):
    model = tiny_model(name)
    collator = UnifiedCollator(tokenizer_of_a_checkpoint(model, tmp_path), padding_free=True)
    if name != "llama":
        with pytest.raises(PadkitError, match="this tokenizer's checkpoint"):
            collator(LABELLED)
        return
    alone = torch.cat([model(torch.tensor([ids])).logits for ids in PROMPTS], 1)
    torch.testing.assert_close(model(**collator(LABELLED)).logits, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tokenizers", "models"), [(None, 5), ("<pad>", 0), ("<pad>", 5)])
def test_the_labels_tell_the_head_and_so_the_pad_id(tmp_path, tokenizers, models):
    """The checkpoint is a language model whose pad id is 5. The classifier keeps that, or gets the tokenizer's."""
    tokenizer = tokenizer_of_a_checkpoint(tiny_model("llama", pad_token_id=5), tmp_path)
    tokenizer.pad_token, model = tokenizers, tiny_model("llama", "seq_cls", pad_token_id=models)
    alone = torch.cat([model(torch.tensor([ids])).logits for ids in PROMPTS])
    torch.testing.assert_close(model(**UnifiedCollator(tokenizer)(CLASSIFIED)).logits, alone, atol=1e-4, rtol=0)


def test_a_checkpoint_is_measured_once_and_again_when_it_changes(tmp_path, monkeypatch):
    tokenizer, built, stock = tokenizer_of_a_checkpoint(tiny_model("gpt2"), tmp_path), [], checkpoints.proxies_from
    monkeypatch.setattr(checkpoints, "proxies_from", lambda *given: built.append(given) or stock(*given))
    random_state = torch.get_rng_state()
    for _ in range(2):
        left_pad(tokenizer, PROMPTS)
        UnifiedCollator(tokenizer)(LABELLED)
    assert len(built) == 2 and torch.equal(random_state, torch.get_rng_state())
    tokenizer_of_a_checkpoint(tiny_model("rwkv"), tmp_path)
    os.utime(tmp_path / "config.json", ns=(1, 1))
    with pytest.raises(PadkitError, match="RwkvForCausalLM"):
        left_pad(tokenizer, PROMPTS)


@pytest.mark.newest
@pytest.mark.parametrize(("name", "side"), [("gpt_oss", "left"), ("marian", "right")])
def test_a_config_of_real_size_is_measured(tmp_path, name, side):
    (config := AutoConfig.for_model(name, num_hidden_layers=4)).save_pretrained(tmp_path)
    tokenizer = numeral_tokenizer(name_or_path=str(tmp_path))
    expected = [14, config.pad_token_id] if side == "right" else [tokenizer.pad_token_id, 14]
    assert left_pad(tokenizer, [[11, 12], [14]])["input_ids"][1].tolist() == expected


def test_an_adapters_folder_leads_to_its_base(tmp_path):
    tokenizer_of_a_checkpoint(tiny_model("rwkv"), tmp_path / "base")
    numeral_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "base")}))
    with pytest.raises(PadkitError, match="RwkvForCausalLM"):
        left_pad(AutoTokenizer.from_pretrained(tmp_path), PROMPTS)


@pytest.mark.parametrize("config", [None, "{", '{"model_type": "of_its_own"}', "on the Hub alone"])
def test_where_nothing_is_known(tmp_path, config):
    tokenizer = numeral_tokenizer(padding_side="left")
    tokenizer.name_or_path = "someone/not-downloaded" if config == "on the Hub alone" else str(tmp_path)
    if config:
        (tmp_path / "config.json").write_text(config)
    for rows in (LABELLED, CLASSIFIED):
        assert UnifiedCollator(tokenizer)(rows)["attention_mask"][:, 0].all()
        assert UnifiedCollator(tokenizer, padding_side="left")(rows)["attention_mask"][:, -1].all()
    assert UnifiedCollator(tokenizer)(PROMPTS)["attention_mask"][:, -1].all()
    with pytest.raises(PadkitError, match="cannot be checked without the model"):
        UnifiedCollator(tokenizer, padding_free=True)(LABELLED)


@pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")
def test_a_bare_encoder_is_padded_on_the_side_that_its_pooler_needs():
    model = tiny_model("bert", "base")
    batch = UnifiedCollator(numeral_tokenizer(padding_side="left"), model=model)(PROMPTS)
    alone = torch.cat([model(torch.tensor([ids])).pooler_output for ids in PROMPTS])
    torch.testing.assert_close(model(**batch).pooler_output, alone, atol=1e-4, rtol=0)
