import subprocess
import sys

import pytest
import torch
from torch.profiler import profile
from transformers import DataCollatorWithFlattening

from hf_padkit import UnifiedCollator, unpad
from tests.support.training import gradient_of, relative_error
from tests.support.zoo import tiny_model, token_rows

LENGTHS = [9, 9, 1, 17, 3, 3, 9]
MODELS = {
    "grouped_heads": ("llama", "causal_lm", {"num_key_value_heads": 2}),
    "sliding_window": ("mistral", "causal_lm", {"sliding_window": 4}),
    "learned_positions": ("gpt2", "causal_lm", {}),
    "bidirectional": ("bert", "masked_lm", {}),
    "bidirectional_window": ("modernbert", "masked_lm", {"local_attention": 4}),
    "soft_capping": ("gemma2", "causal_lm", {"attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", "causal_lm", {}),
}


def on_padkit_and_eager(name):
    model_type, head, settings = MODELS[name]
    return [tiny_model(model_type, head, attention=attention, **settings) for attention in ("padkit", "eager")]


def flat_batch(model, rows):
    batch = UnifiedCollator(None, model=model, padding_free=True)([{"input_ids": ids, "labels": ids} for ids in rows])
    return batch.to(model.device)


@pytest.mark.parametrize("name", MODELS)
def test_a_flat_row_gives_the_logits_and_gradients_of_single_runs(name):
    (model, eager), rows = on_padkit_and_eager(name), token_rows(LENGTHS)
    logits = model(**flat_batch(model, rows)).logits[0]
    alone = torch.cat([eager(torch.tensor([ids])).logits[0] for ids in rows])
    torch.testing.assert_close(logits, alone, atol=1e-4, rtol=0)
    for result in (logits, alone):
        result.square().mean().backward()
    assert relative_error(gradient_of(model), gradient_of(eager)) < 1e-4


def test_boundaries_are_also_read_from_restarting_positions():
    (model, eager), rows = on_padkit_and_eager("sliding_window"), token_rows(LENGTHS)
    batch = DataCollatorWithFlattening()([{"input_ids": ids} for ids in rows])
    alone = torch.cat([eager(torch.tensor([ids])).logits[0] for ids in rows])
    torch.testing.assert_close(model(**batch, use_cache=False).logits[0], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "mistral",
        "gemma2",
        "gpt_oss",
        "bloom",
        "xglm",
        "bigbird_pegasus",
        pytest.param("doge", marks=pytest.mark.newest),
    ],
)
@pytest.mark.parametrize("padding", [0, 3])
def test_padded_batches_and_cached_decoding_are_served_too(name, padding):
    ids = torch.tensor(token_rows([8] * (2 if padding else 1)))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (
        tiny_model(name, attention=kind).generate(ids, attention_mask=mask, **options) for kind in ("padkit", "eager")
    )
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-4, rtol=0)


def test_position_bias_is_served():
    inputs = {"input_ids": torch.tensor(token_rows([8])), "decoder_input_ids": torch.tensor(token_rows([8], 1))}
    ours, eager = (tiny_model("t5", "seq2seq", attention=kind)(**inputs).logits for kind in ("padkit", "eager"))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["grouped_heads", "sliding_window", "bidirectional_window"])
def test_nothing_as_large_as_the_square_of_the_row_is_built(name):
    model = on_padkit_and_eager(name)[0]
    batch = flat_batch(model, token_rows([30, 31] * 20))
    with profile(record_shapes=True) as trace:
        model(**batch).loss.backward()
    assert not [event.name for event in trace.events() if event.name.startswith("aten::") and _is_dense(event)]


def _is_dense(event, width=1220):
    views = ("aten::alias", "aten::expand", "aten::as_strided")  # the deferred mask is a view of one element
    return event.name not in views and any(shape[-2:] == [width, width] for shape in event.input_shapes)


def test_dropout_acts_in_training_alone():
    model = tiny_model("llama", attention="padkit", attention_dropout=0.5)
    batch = flat_batch(model, token_rows(LENGTHS))
    assert torch.equal(model(**batch).logits, model(**batch).logits)
    assert not torch.equal(model.train()(**batch).logits, model(**batch).logits)


def test_the_name_is_registered_by_an_import_that_loads_no_torch():
    script = (
        "import sys, hf_padkit; assert 'torch' not in sys.modules\n"
        "from tests.support.zoo import tiny_model, torch\n"
        "print(tiny_model('llama', attention='padkit')(torch.tensor([[11, 12]])).logits.shape)"
    )
    assert "[1, 2, 128]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("shared", [1, 1500, 2999])
def test_memory_is_linear_in_the_length(model_type, shared):
    first, second = token_rows([3000, 3000])
    rows = [first, [*first[:shared], 9, *second[shared + 1 :]]]
    window = {"sliding_window": 700} if model_type == "mistral" else {}
    model = tiny_model(model_type, num_hidden_layers=1, max_position_embeddings=4096, **window)
    batch = {"input_ids": torch.tensor(rows), "attention_mask": torch.ones(2, 3000, dtype=torch.int64)}
    with unpad(model, share_prefixes=True), torch.no_grad():
        model(**batch)  # the first call is audited, and a row alone gets Transformers' own square mask
        with profile(profile_memory=True) as trace:
            logits = model(**batch).logits
    assert max(event.self_cpu_memory_usage for event in trace.events()) < 3000 * 1500
    torch.testing.assert_close(logits[1], model(torch.tensor(rows[1:])).logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("question", ["is_floating_point", "get_device", "numel", "is_complex", "element_size"])
def test_what_wrappers_ask_of_the_mask_leaves_it_unbuilt(question):
    model, masks = tiny_model("llama", attention="padkit"), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
    )
    model(**flat_batch(model, token_rows(LENGTHS)))
    plain = torch.ones(masks[-1].shape, dtype=torch.bool)
    assert getattr(masks[-1], question)() == getattr(plain, question)()
    assert torch.is_floating_point(masks[-1]) is False and "dense" not in vars(masks[-1].rule)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.pretend_cuda])])
def test_boundaries_that_are_changed_in_place_are_read_again(device):
    model, ids = tiny_model("llama", attention="padkit").to(device), torch.tensor(token_rows([8]), device=device)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=device)
    model(ids, position_ids=positions, use_cache=False)
    positions.copy_(torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]]))
    alone = torch.cat([model(part).logits for part in ids.split([5, 3], dim=1)], dim=1)
    torch.testing.assert_close(model(ids, position_ids=positions, use_cache=False).logits, alone, atol=1e-4, rtol=0)
