"""Under `unpad` a call is right or refused, and none that was right becomes wrong. The oracle is each row alone."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import SiglipTextConfig, SiglipTextModel

from hf_padkit import PadkitError, PadkitWarning, unpad
from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from tests.support.padded_batches import ROWS, WIDTH, assert_close, labelled, padded
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning", "ignore:unpad saves nothing")

LFM2 = pytest.param("lfm2", marks=pytest.mark.newest)
PACKED = {"input_ids": torch.tensor([[11, 12, 13, 14, 15]]), "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
ADAPTERS = {
    "lora": lambda: LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
    "prompt": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def adapted(name, adapter):
    model = tiny_model(name, attention="eager")
    return get_peft_model(model, ADAPTERS[adapter]()).eval() if adapter else model


@cache
def plain_and_unpadded(name, adapter):
    models = adapted(name, adapter), adapted(name, adapter)
    unpad(models[1])
    return models


def doubling(module, inputs, output):
    return 2 * output


@pytest.mark.parametrize("name", ["gpt2", "llama", LFM2])
@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|Position ids are not)")
@settings(max_examples=25)
@given(
    adapter=st.sampled_from([None, *ADAPTERS]),
    side=st.sampled_from(["left", "right", "both"]),
    options=st.sets(st.sampled_from(["use_cache", "output_attentions", "output_hidden_states"])),
    hooked=st.booleans(),
    gradients=st.booleans(),
    rows=st.lists(st.sampled_from([row for row in ROWS if len(row) > 1]), min_size=1, max_size=3),
)
def test_any_call_is_right_or_refused(name, adapter, side, options, hooked, gradients, rows):
    adapter = "lora" if (name, adapter) == ("lfm2", "prefix") else adapter  # PEFT has no prefix for a hybrid
    (plain, model), batch = plain_and_unpadded(name, adapter), labelled(padded(rows, side))
    hooks = [each.get_input_embeddings().register_forward_hook(doubling) for each in (plain, model) if hooked]
    try:
        with torch.set_grad_enabled(gradients):
            alone = (torch.tensor([row]) for row in rows)
            singles = [plain(ids, attention_mask=torch.ones_like(ids), labels=ids) for ids in alone]
            outputs = model(**batch, **dict.fromkeys(options, True))
    except PadkitError:
        assert adapter == "prompt" and "use_cache" in options and side != "right"
        return
    finally:
        for hook in hooks:
            hook.remove()
    expected = torch.cat([single.logits[0, -len(row) :] for single, row in zip(singles, rows, strict=True)])
    assert_close(outputs.logits[:, -WIDTH:][batch["attention_mask"].bool()], expected)
    counts = torch.tensor([len(row) - (adapter != "prompt") for row in rows], dtype=torch.float32)
    assert_close(outputs.loss, torch.stack([single.loss for single in singles]) @ counts / counts.sum())


def decoded_by_hand(model, batch, tokens):
    outputs, mask = model(**batch, use_cache=True), batch["attention_mask"]
    for token in tokens:
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        cache = {CACHE_ARGUMENT: outputs.get("cache") or outputs["past_key_values"]}
        outputs = model(torch.full_like(mask[:, :1], token), attention_mask=mask, **cache)
    return outputs.logits[:, -1]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "opt", "bloom", "mistral", "bart", LFM2])
def test_a_decoding_loop_of_ones_own(name, side):
    model = tiny_model(name, **{"sliding_window": 16} if name == "mistral" else {})
    expected = torch.cat([model(torch.tensor([[*row, 21, 22]])).logits[:, -1] for row in ROWS])
    cause = {("mistral", "right"): "window of 16", ("lfm2", "right"): "inside a row"}.get((name, side))
    cause = "with padding" if name == "bart" else cause
    with unpad(model), pytest.raises(PadkitError, match=cause) if cause else nullcontext():
        assert_close(decoded_by_hand(model, padded(ROWS, side), [21, 22]), expected)


def test_a_call_that_saves_nothing_says_so_once():
    with unpad(model := tiny_model("gpt2")), pytest.warns(PadkitWarning, match="right.*cache") as caught:
        for _ in range(2):
            model(**padded(ROWS), use_cache=True)
    assert len(caught) == 1


@pytest.mark.parametrize("pair", [("gpt2", "causal_lm"), ("bert", "seq_cls"), ("bart", "causal_lm")], ids="-".join)
def test_attention_weights_come_in_the_callers_columns(pair):
    model, batch = tiny_model(*pair, attention="eager"), padded(ROWS)
    singles = [model(torch.tensor([row]), output_attentions=True).attentions[-1][0] for row in ROWS]
    with unpad(model):
        weights = model(**batch, output_attentions=True).attentions[-1]
    for ours, real, single in zip(weights, batch["attention_mask"].bool(), singles, strict=True):
        assert_close(ours[:, real][:, :, real], single)
        assert not ours[:, real][:, :, ~real].any()


@pytest.mark.parametrize("way", ["use_cache", "prompt", "prefix"])
def test_packed_documents_that_cannot_be_kept_apart_are_refused(way):
    model = adapted("gpt2", way if way in ADAPTERS else None)
    with unpad(model), pytest.raises(PadkitError, match="packs several documents"):
        model(**PACKED, use_cache=way == "use_cache")


@pytest.mark.parametrize("marks", ["numbers", "pairs", "additive pairs"])
def test_documents_and_padding_that_only_the_mask_marks(marks):
    model, ids = tiny_model("gpt2"), torch.tensor([[0, 11, 12, 13, 14, 15]])
    expected = torch.cat([model(part).logits[0] for part in (ids[:, 1:4], ids[:, 4:])])
    numbers = torch.tensor([[0, 1, 1, 1, 2, 2]])
    pairs = ((numbers == numbers.T) & (numbers > 0)).tril()[None, None]
    mask = {"numbers": numbers, "pairs": pairs, "additive pairs": torch.where(pairs, 0, -1e30)}[marks]
    with unpad(model):
        assert_close(model(ids, attention_mask=mask).logits[0, 1:], expected)


@pytest.mark.parametrize("pair", [("bert", "base"), ("llama", "base"), ("llama", "causal_lm")], ids="-".join)
def test_masked_positions_that_hold_real_tokens_keep_their_values(pair):
    model = tiny_model(*pair)
    ids = torch.tensor([[11, 12, 40, 40, 0, 0], [13, 14, 41, 16, 17, 0], [0, 0, 11, 12, 40, 40]])
    mask = torch.tensor([[1, 1, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0], [0, 0, 1, 1, 0, 0]])
    ids[2, -1] = 42 if pair[1] == "causal_lm" else 40
    expected = [model(row[row > 0][None], own[row > 0][None])[0][0] for row, own in zip(ids, mask, strict=True)]
    with unpad(model):
        assert_close(model(ids, mask)[0][ids > 0], torch.cat(expected))


def test_an_output_that_the_model_reads_from_its_padding():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = SiglipTextConfig(vocab_size=100, bos_token_id=1, eos_token_id=2, **sizes)
    model, batch = SiglipTextModel(config).eval(), padded(ROWS, "right", fill=1)
    expected = model(**batch).pooler_output
    with unpad(model), pytest.warns(PadkitWarning, match="last column"):
        assert torch.equal(model(**batch).pooler_output, expected)


@pytest.mark.parametrize("name", ["llama", LFM2])
@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("hooks_first", [True, False])
def test_gradients_at_a_hook_are_as_without_unpad(name, side, hooks_first):
    model, kept = tiny_model(name), {}
    batch = padded(ROWS, side) if side else {name: cell[:, :9] for name, cell in padded(ROWS[3:], "right").items()}
    real = batch["attention_mask"].bool()

    def keep(module, inputs, output):
        output.retain_grad()
        kept["states"] = output

    def gradient():
        model(**batch).logits[real].square().mean().backward()
        return kept["states"].grad[real]

    with model.get_input_embeddings().register_forward_hook(keep):
        expected = gradient()
    steps = [lambda: unpad(model), lambda: model.get_input_embeddings().register_forward_hook(keep)]
    for step in steps[::-1] if hooks_first else steps:
        step()
    assert_close(gradient(), expected)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_hook_that_wakes_up_later_is_noticed_at_once(gradients):
    model, rows, strength = tiny_model("llama"), token_rows([3, 9, 6]), [0]

    def steer(module, inputs, output):
        return torch.cat([output[:, :-1], output[:, -1:] + strength[0] * torch.linspace(-1, 1, output.shape[2])], 1)

    model.model.layers[0].mlp.register_forward_hook(steer)
    with unpad(model), torch.set_grad_enabled(gradients):
        model(**(batch := padded(rows, "right")))
        strength[0] = 1
        with pytest.warns(PadkitWarning, match="falls back"):
            ours = model(**batch).logits[batch["attention_mask"].bool()]
        assert_close(ours, torch.cat([model(torch.tensor([row])).logits[0] for row in rows]))


@pytest.mark.parametrize("wrapper", ["hooks", "autocast"])
def test_it_stays_when_accelerate_takes_off_or_renews_what_it_had_put_on(wrapper, fresh_accelerate):
    model, batch = tiny_model("gpt2"), labelled(padded(ROWS, "left"))
    stock, expected = model(**batch).loss, model(**labelled(padded(ROWS, "right"))).loss
    if wrapper == "hooks":
        for module in (model, model.transformer):
            add_hook_to_module(module, ModelHook())
        handle = unpad(model)
        remove_hook_from_module(model, recurse=True)
        add_hook_to_module(model, ModelHook())
    else:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        handle = unpad(accelerator.prepare(model))
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_close(model(**batch).loss, expected)
    handle.remove()
    assert torch.equal(model(**batch).loss, stock)
