import json

import pytest
import transformers
from huggingface_hub import constants

from hf_padkit import PadkitError
from hf_padkit.cli.loading import load_pretrained, load_tokenizer


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(("name", "cause"), [("nobody/nothing", "Check the name"), ("./no/such/folder", "no folder")])
def test_an_unknown_name_is_explained_in_one_line(name, cause):
    with pytest.raises(PadkitError, match=f"^Cannot load the model '{name}': .*{cause}.*$"):
        load_pretrained(transformers.AutoConfig, name, what="model")


def test_a_folder_without_a_vocabulary_is_no_tokenizer(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(PadkitError, match="Cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))


def test_code_in_a_repository_needs_consent(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(PadkitError, match="--trust-remote-code"):
        load_pretrained(transformers.AutoConfig, str(tmp_path), what="model")
