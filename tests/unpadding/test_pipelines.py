import copy
import warnings
from itertools import count, islice

import pytest
import torch
from transformers import FeatureExtractionPipeline, Pipeline, pipeline
from transformers.pipelines.pt_utils import KeyDataset

from hf_padkit import PadkitError, PadkitWarning, predict, unpad
from tests.support.chat_templates import user
from tests.support.collating import decoder_tokenizer, encoder_tokenizer
from tests.support.counting import positions_embedded_by
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")

TEXTS = ["the cat sat on the mat", "yes", "the other one then there", "no no", "Answer: the cat"]
NLI = {"id2label": dict(enumerate(["contradiction", "entailment"])), "label2id": {"contradiction": 0, "entailment": 1}}
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|>"


def encoder(task, head, name="bert", **changes):
    tokenizer = encoder_tokenizer(padding_side="left", model_max_length=40)
    model = tiny_model(name, head or "seq_cls", **changes)
    return pipeline(task, model=model if head else model.base_model, tokenizer=tokenizer, device="cpu")


def decoder(task="text-generation", head="causal_lm", name="llama"):
    """The tokenizer has no pad token, so stock could not batch at all."""
    model, tokenizer = tiny_model(name, head, vocab_size=296), decoder_tokenizer(chat_template=TEMPLATE)
    return pipeline(task, model=model, tokenizer=tokenizer, device="cpu")


GREEDY = {"do_sample": False, "max_new_tokens": 6, "eos_token_id": list(range(3, 296, 7))}
CASES = {
    "classes": (lambda: encoder("text-classification", "seq_cls"), TEXTS, {"top_k": None}),
    "pairs": (
        lambda: encoder("text-classification", "seq_cls"),
        [{"text": "a", "text_pair": one} for one in TEXTS],
        {},
    ),
    "a decoder's classes": (lambda: decoder("text-classification", "seq_cls", "gpt2"), TEXTS, {}),
    "tags": (lambda: encoder("ner", "token_cls"), TEXTS, {"aggregation_strategy": "simple"}),
    "tags in windows": (
        lambda: encoder("ner", "token_cls"),
        [one * 4 for one in TEXTS],
        {"aggregation_strategy": "first", "stride": 4},
    ),
    "zero-shot": (
        lambda: encoder("zero-shot-classification", "seq_cls", **NLI),
        TEXTS,
        {"candidate_labels": ["a", "bc", "d"], "hypothesis_template": "{}"},
    ),
    "masks": (lambda: encoder("fill-mask", "masked_lm"), [f"{one} [MASK]" for one in TEXTS], {"top_k": 2}),
    "features": (lambda: encoder("feature-extraction", None), TEXTS, {}),
    "texts": (decoder, TEXTS, GREEDY),
    "stop strings": (decoder, TEXTS, GREEDY | {"return_full_text": False, "stop_sequence": "e"}),
    "beams": (decoder, TEXTS, GREEDY | {"num_beams": 2, "num_return_sequences": 2}),
    "chats": (decoder, [[user(one)] for one in TEXTS], GREEDY),
}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (theirs if isinstance(theirs, str | int) else pytest.approx(theirs, abs=1e-4))


@pytest.mark.parametrize(("build", "inputs", "options"), CASES.values(), ids=CASES)
def test_each_input_gets_what_it_gets_at_batch_size_one(build, inputs, options):
    pipe = build()
    computed = positions_embedded_by(pipe.model)
    expected, alone = pipe(inputs, batch_size=1, **options), list(computed)
    computed.clear()
    with unpad(pipe), warnings.catch_warnings():
        warnings.filterwarnings("error", "Length of IterableDataset")
        assert_same(pipe(inputs, batch_size=4, **options), expected)
    assert len(computed) < len(alone)
    assert "get_iterator" not in vars(pipe)


@pytest.mark.newest  # the oldest pipelines read a generator to its end
def test_datasets_and_generators_are_read_lazily():
    pipe, read = encoder("text-classification", "seq_cls"), count()
    expected = pipe(TEXTS)
    unpad(pipe)
    assert_same(list(islice(pipe((TEXTS[next(read) % 5] for _ in range(1000)), batch_size=3), 5)), expected)
    assert next(read) <= 7
    results = pipe(KeyDataset([{"text": one} for one in TEXTS], "text"), batch_size=2)
    assert len(results) == 5
    assert_same(list(results), expected)
    assert_same(copy.deepcopy(pipe)(TEXTS), expected)


def test_a_bad_input_raises_what_it_raises_alone():
    pipe, texts = encoder("text-classification", "seq_cls", max_position_embeddings=40), ["a", "a " * 60]
    with pytest.raises(Exception) as alone:
        pipe(texts)
    with unpad(pipe), pytest.warns(PadkitWarning, match="a batch failed"), pytest.raises(alone.type):
        pipe(texts, batch_size=2)


def test_what_cannot_share_a_batch_runs_alone_with_one_warning():
    class Pooled(FeatureExtractionPipeline):
        def postprocess(self, outputs, **_):
            return outputs["pooler_output"].tolist()

    stock = encoder("feature-extraction", None)
    for pipe, options in [
        (Pooled(stock.model, tokenizer=stock.tokenizer, device="cpu"), {}),
        (decoder(), GREEDY | {"guidance_scale": 1.5}),
    ]:
        expected = pipe(TEXTS, **options)
        with unpad(pipe), warnings.catch_warnings(record=True, action="always") as caught:
            assert_same(pipe(TEXTS, batch_size=2, **options), expected)
        assert sum("one at a time" in str(one.message) for one in caught) == 1


def test_equal_prompts_draw_different_samples():
    unpad(pipe := decoder())
    torch.manual_seed(0)
    results = pipe(["the"] * 4, batch_size=4, do_sample=True, max_new_tokens=8, temperature=5.0)
    assert len({own[0]["generated_text"] for own in results}) == 4


def test_another_kind_of_pipeline_is_refused():
    class Other(Pipeline):
        _forward = preprocess = postprocess = None

        def _sanitize_parameters(self, **_):
            return {}, {}, {}

    with pytest.raises(PadkitError, match=r"cannot help Other.*text-classification"):
        unpad(Other(tiny_model("bert", "seq_cls"), device="cpu"))
    with pytest.raises(PadkitError, match="unpad"):
        predict(encoder("fill-mask", "masked_lm"), None, TEXTS)
