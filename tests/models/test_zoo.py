"""One pair for each way in which architectures differ. `.ci/zoo_table.py` tries them all."""

import pytest

from tests.support.zoo_trial import run_trial

PAIRS = {
    "causal_lm": "llama gpt2 opt bloom mistral gemma2 gpt_oss mixtral llama4_text deepseek_v32 roberta bart whisper "
    "mamba jamba lfm2 rwkv xlnet cpmant prophetnet",
    "masked_lm": "bert roberta modernbert convbert fnet deberta-v2",
    "seq_cls": "distilbert gpt2 bart xlnet mobilebert",
    "seq2seq": "t5 marian encoder-decoder switch_transformers",
}


@pytest.mark.parametrize(("name", "head"), [(name, head) for head, names in PAIRS.items() for name in names.split()])
def test_nothing_is_silently_wrong_and_nothing_safe_is_refused(name, head):
    assert run_trial(name, head).problems == []
