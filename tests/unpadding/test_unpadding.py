"""The oracle is each row alone, on the model as it was before `unpad`."""

import inspect
import pickle
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from hf_padkit import PadkitError, generate, predict, unpad
from tests.support.counting import positions_embedded_by
from tests.support.padded_batches import BEGINNING, ROWS, WIDTH, assert_close, labelled, padded
from tests.support.training import NO_DROPOUT, gradient_of, loss_of_one_batch, relative_error
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning", "ignore:unpad saves nothing")


@pytest.mark.parametrize(
    "pair",
    [
        *((name, "causal_lm") for name in ("llama", "gpt2", "opt", "gemma2", "mixtral", "bloom", "mamba", "bart")),
        *((name, "masked_lm") for name in ("bert", "roberta", "modernbert")),
        *((name, "seq_cls") for name in ("bert", "distilbert", "albert", "llama", "xlnet")),
        ("bert", "base"),
        ("bert", "token_cls"),
    ],
    ids="-".join,
)
def test_each_row_gets_what_it_gets_alone_on_any_side(pair):
    model = tiny_model(*pair, **{"pad_token_id": 0} if pair == ("llama", "seq_cls") else {})
    singles = [model(torch.tensor([row]), output_hidden_states=True) for row in ROWS]
    unpad(model)
    for side in ("right", "left", "both"):
        batch = padded(ROWS, side)
        outputs, real = model(**batch, output_hidden_states=True), batch["attention_mask"].bool()
        for name in outputs.keys() & {"logits", "last_hidden_state", "pooler_output"}:
            ours = outputs[name][real] if outputs[name].ndim == 3 else outputs[name]
            assert_close(ours, torch.cat([one[name].flatten(0, -2) for one in singles]))
        for layer, states in enumerate(outputs.hidden_states):
            assert_close(states[real], torch.cat([one.hidden_states[layer][0] for one in singles]))
            assert not states[~real].any()


def test_an_encoder_decoder_and_multiple_choice():
    model, targets = tiny_model("bart", "seq2seq"), torch.tensor(token_rows([4] * len(ROWS)))
    alone = [model(torch.tensor([row]), decoder_input_ids=ids[None]).logits[0] for row, ids in zip(ROWS, targets)]  # noqa: B905
    with unpad(model):
        assert_close(list(model(**padded(ROWS), decoder_input_ids=targets).logits), alone)
    model = tiny_model("distilbert", "multiple_choice")
    alone = torch.cat([model(torch.tensor([[row]])).logits for row in ROWS[:4]]).view(2, 2)
    with unpad(model):
        assert_close(model(**{name: one.view(2, 2, -1) for name, one in padded(ROWS[:4]).items()}).logits, alone)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "plain", "torch"])
@pytest.mark.parametrize("adapted", [False, True])
def test_loss_and_gradient_with_the_backward_pass_after_the_end(checkpointing, adapted):
    model = tiny_model("llama").train()
    if adapted:
        model.enable_input_require_grads()
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    expected = loss_of_one_batch(model, [{"input_ids": row, "labels": row} for row in ROWS if len(row) > 1])
    expected.backward()
    gradient, batch, seen = gradient_of(model), labelled(padded(ROWS, "left")), positions_embedded_by(model)
    model.zero_grad()
    if checkpointing == "torch":
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    elif checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    labels = batch["labels"].clone()
    with unpad(model):
        loss = model(**batch).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient_of(model), gradient) < 1e-4
    assert seen[-1] == sum(map(len, ROWS)) - len(BEGINNING)
    assert torch.equal(labels, batch["labels"])


def test_the_backbone_called_directly_with_adapters_off_and_with_embeddings():
    model = get_peft_model(tiny_model("llama"), LoraConfig(init_lora_weights=False))
    backbone, batch = model.get_base_model().model, padded(ROWS)
    with model.disable_adapter():
        alone = torch.cat([backbone(torch.tensor([row]))[0][0] for row in ROWS])
    unpad(model)
    with model.disable_adapter():
        embeds, mask = backbone.embed_tokens(batch["input_ids"]), batch["attention_mask"]
        assert_close(backbone.forward(batch["input_ids"], mask)[0][mask.bool()], alone)
        assert_close(backbone(inputs_embeds=embeds, attention_mask=mask, return_dict=False)[0][mask.bool()], alone)


def test_virtual_tokens_before_left_padding():
    model = get_peft_model(tiny_model("gpt2"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    rows = [{"input_ids": row, "labels": row, "attention_mask": [1] * len(row)} for row in ROWS]
    expected = loss_of_one_batch(model, rows).item()
    with unpad(model):
        assert model(**labelled(padded(ROWS, "left"))).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("pair", [("gpt2", "causal_lm"), ("bert", "masked_lm")], ids="-".join)
def test_the_callers_positions_are_honoured(pair):
    model, batch = tiny_model(*pair), padded(ROWS)
    positions, real = 2 * torch.arange(WIDTH)[None], batch["attention_mask"].bool()
    alone = [
        model(ids[own][None], position_ids=positions[:, own], attention_mask=own[own][None]).logits[0]
        for ids, own in zip(batch["input_ids"], real, strict=True)
    ]
    with unpad(model):
        assert_close(model(**batch, position_ids=positions).logits[real], torch.cat(alone))


def test_router_logits_and_the_auxiliary_loss():
    model, batch = tiny_model("mixtral", output_router_logits=True), padded(ROWS, "right")
    expected, real = model(**batch), batch["attention_mask"].bool().flatten()
    with unpad(model):
        ours = model(**batch)
    assert_close(ours.aux_loss, expected.aux_loss)
    assert_close([one[real] for one in ours.router_logits], [one[real] for one in expected.router_logits])


def test_long_rows_and_rows_of_nothing_but_padding():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    fresh = tiny_model("llama", rope_parameters=rope, max_position_embeddings=12)
    model, batch = deepcopy(fresh), padded([*ROWS, []])
    with unpad(model):
        logits = model(**batch).logits[batch["attention_mask"].bool()]
    assert_close(logits, torch.cat([deepcopy(fresh)(torch.tensor([row])).logits[0] for row in ROWS]))


@pytest.mark.parametrize(
    ("dropout", "share", "shared"), [(0.0, "auto", True), (0.1, "auto", False), (0.0, False, False)]
)
def test_beginnings_are_shared_only_where_that_changes_nothing(dropout, share, shared):
    model = tiny_model("llama", attention_dropout=dropout).train()
    seen = positions_embedded_by(model)
    with unpad(model, share_prefixes=share):
        model(**padded(ROWS))
    assert seen[-1] == sum(map(len, ROWS)) - len(BEGINNING) * shared


def test_insisting_on_sharing_raises_where_it_cannot_be_had():
    with pytest.raises(PadkitError, match="cannot share beginnings"):
        unpad(tiny_model("bert", "masked_lm"), share_prefixes=True)
    model = tiny_model("gpt2", resid_pdrop=0.1).train()
    with unpad(model, share_prefixes=True), pytest.raises(PadkitError, match="dropout"):
        model(**padded(ROWS))


def test_autocast():
    model, batch = tiny_model("llama"), padded(ROWS)
    exact = torch.cat([model(torch.tensor([row])).logits[0] for row in ROWS])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = torch.cat([model(torch.tensor([row])).logits[0] for row in ROWS])
        with unpad(model):
            ours = model(**batch).logits[batch["attention_mask"].bool()]
    assert relative_error(ours, exact) < 2 * relative_error(rounded, exact)


def test_generate_and_padkits_own_passes_are_unchanged_and_silent():
    model, batch = tiny_model("gpt2"), padded(ROWS, "left")

    def results():
        sequences = model.generate(**batch, max_new_tokens=3).tolist()
        return sequences, generate(model, None, ROWS, max_new_tokens=3), predict(model, None, ROWS)[3].tolist()

    expected = results()
    with unpad(model):
        assert results() == expected


def test_a_model_with_no_safe_layout_is_refused_at_once():
    both = torch.nn.ModuleList([tiny_model("llama"), tiny_model("fnet", "masked_lm")])
    with pytest.raises(PadkitError, match=r"FNetForMaskedLM cannot be unpadded.*padding_leaks"):
        unpad(both)
    assert not any("forward" in vars(module) for module in both.modules())
    with pytest.raises(PadkitError, match="no Transformers model"):
        unpad(torch.nn.Linear(2, 2))


def test_it_leaves_no_trace(tmp_path):
    model, batch = tiny_model("gpt2", **NO_DROPOUT["gpt2"]), padded(ROWS, "left")
    before, signature, stock = (
        [set(vars(one)) for one in model.modules()],
        inspect.signature(model.forward),
        model(**batch),
    )
    handle = unpad(model)
    unpad(model).remove()
    assert not torch.allclose(model(**batch).logits, stock.logits)
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    stored = pickle.dumps(model)
    assert b"padkit" not in stored + (tmp_path / "config.json").read_bytes()
    copies = [deepcopy(model), pickle.loads(stored), type(model).from_pretrained(tmp_path)]
    handle.remove()
    assert [set(vars(one)) for one in model.modules()] == before
    assert torch.equal(model(**batch).logits, stock.logits)
    torch.nn.init.zeros_(model.transformer.wte.weight)
    for copy in copies:
        assert_close(copy(**batch).logits, stock.logits)
