import pytest
import torch

from hf_padkit import PadkitError, predict, predict_iter
from tests.support.collating import CLS, SEP, encoder_tokenizer
from tests.support.zoo import shared_model, tiny_model, token_rows

SIZE = 12


def text_of(ids):
    return " ".join(f"w{token}" for token in ids)


def words(length, seed=0):
    return (torch.randint(80, 100, (length,), generator=torch.Generator().manual_seed(seed))).tolist()


def spans_of(length, room, overlap):
    spans = [range(min(room, length))]
    while spans[-1].stop < length:
        spans.append(range(start := spans[-1].stop - overlap, min(start + room, length)))
    return spans


def each_window(run, body, overlap, before=(), after=()):
    spans = spans_of(len(body), SIZE - len(before) - len(after), overlap)
    return spans, [run([*before, *body[span.start : span.stop], *after]) for span in spans]


def stitched(run, body, overlap, before=(), after=(), causal=False):
    """Chooses a window for each token by the rule itself."""
    spans, outputs = each_window(run, body, overlap, before, after)

    def merit(span, at):
        to_the_cuts = [at - span.start] * (span.start > 0) + [span.stop - 1 - at] * (span.stop < len(body))
        return at - span.start if causal else min(to_the_cuts, default=0)

    rows = list(outputs[0][: len(before)])
    for at in range(len(body)):
        best = max((one for one, span in enumerate(spans) if at in span), key=lambda one: merit(spans[one], at))
        rows.append(outputs[best][len(before) + at - spans[best].start])
    return torch.stack(rows + list(outputs[-1][len(outputs[-1]) - len(after) :]))


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("overlap", [0, 3, 4, 9])
def test_each_token_comes_from_the_window_where_it_is_farthest_from_a_cut(overlap):
    model, bodies = tiny_model("bert", "token_cls"), [words(37), words(4, 1), words(11, 2)]
    results = predict(model, encoder_tokenizer(), map(text_of, bodies), overlap=overlap, max_input_length=SIZE)
    for body, result in zip(bodies, results, strict=True):
        assert_close(result, stitched(lambda ids: model(torch.tensor([ids])).logits[0], body, overlap, [CLS], [SEP]))


@pytest.mark.parametrize("name", ["llama", pytest.param("lfm2", marks=pytest.mark.newest)])
@pytest.mark.parametrize("has_a_head", [True, False])
@pytest.mark.parametrize("pooling", [None, "mean", "max", "first", "last"])
def test_a_causal_model_gives_each_token_the_most_context(name, has_a_head, pooling):
    model, [body] = shared_model(name), token_rows([31])
    model = model if has_a_head else model.model
    expected = stitched(lambda ids: model(torch.tensor([ids]))[0][0], body, 5, causal=True)
    pooled = {"mean": expected.mean(0), "max": expected.amax(0), "first": expected[0], "last": expected[-1]}
    [result] = predict(model, None, [body], overlap=5, max_input_length=SIZE, pooling=pooling)
    assert_close(result, pooled.get(pooling, expected))


def test_a_classifier_gives_the_mean_over_its_windows():
    model, body = tiny_model("bert", "seq_cls"), words(27)
    _, outputs = each_window(lambda ids: model(torch.tensor([ids])).logits[0], body, 2, [CLS], [SEP])
    [(_, result)] = predict_iter(model, encoder_tokenizer(), [text_of(body)], overlap=2, max_input_length=SIZE)
    assert_close(result, torch.stack(outputs).mean(0))


@pytest.mark.parametrize("is_encoded", [False, True])
def test_each_window_holds_the_first_text_of_a_pair(is_encoded):
    model, tokenizer, first, body = tiny_model("bert", "token_cls"), encoder_tokenizer(), words(3, 1), words(25)

    def run(ids):
        types = torch.tensor([[0] * 5 + [1] * (len(ids) - 5)])
        return model(torch.tensor([ids]), token_type_ids=types).logits[0]

    pair = text_of(first), text_of(body)
    [result] = predict(model, tokenizer, [tokenizer(*pair) if is_encoded else pair], overlap=2, max_input_length=SIZE)
    assert_close(result, stitched(run, body, 2, [CLS, *first, SEP], [SEP]))


def test_the_window_is_the_models_limit():
    model = tiny_model("bert", "token_cls", max_position_embeddings=40)
    assert len(predict(model, encoder_tokenizer(), [text_of(words(150))], overlap=8)[0]) == 152


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ("w90", {"overlap": SIZE}, "less than the window"),
        ("w90", {"overlap": -1}, "overlap"),
        ((text_of(words(8)), text_of(words(8))), {"overlap": 2}, "Row 0.*first text"),
        ({"input_ids": words(20), "position_ids": list(range(3, 23))}, {"overlap": 2}, "Input 0.*positions"),
        ("w90", {"layer": 1}, "hidden_states"),
        ("w90", {"layer": 9, "output": "hidden_states"}, "layer is 9"),
    ],
)
def test_what_cannot_be_done_is_named(row, options, cause):
    with pytest.raises(PadkitError, match=cause):
        predict(tiny_model("bert", "token_cls"), encoder_tokenizer(), [row], max_input_length=SIZE, **options)


@pytest.mark.parametrize(
    ("name", "head"),
    [("llama", "causal_lm"), ("bert", "seq_cls"), ("bert", None), ("t5", "seq2seq"), ("bloom", "causal_lm"),
     pytest.param("lfm2", "causal_lm", marks=pytest.mark.newest)],
)  # fmt: skip
@pytest.mark.parametrize("layer", [0, 1, -1, -2])
def test_layer_picks_from_the_hidden_states(name, head, layer):
    model = shared_model(name, head or "seq_cls")
    model, [beginning] = model if head else model.base_model, token_rows([70], seed=3)
    rows, stack = [beginning + row for row in token_rows([3, 9, 5])], model.encoder if name == "t5" else model
    for row, result in zip(rows, predict(model, None, rows, output="hidden_states", layer=layer), strict=True):
        assert_close(result, stack(torch.tensor([row]), output_hidden_states=True).hidden_states[layer][0])


@pytest.mark.newest
def test_the_other_layers_are_not_kept():
    model, kept = tiny_model("llama"), []
    predict(model, None, rows := token_rows([3, 9]))
    model.model.register_forward_hook(
        lambda _, __, out: kept.append(sum(one is not None for one in out.hidden_states or ()))
    )
    predict(model, None, rows, output="hidden_states", layer=1)
    assert max(kept) == 1
