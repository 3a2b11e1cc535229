"""Models and adapters that treat some rows otherwise than the probe's. The oracle is each row alone."""

from copy import deepcopy

import peft
import pytest
import torch
from transformers import EsmConfig, EsmForMaskedLM

from hf_padkit import (
    PadkitError,
    PadkitTrainer,
    PadkitWarning,
    UnifiedCollator,
    assert_consistent,
    explain,
    predict,
    score,
    unpad,
)
from hf_padkit.compat.transformers_internals import CACHE_ARGUMENT
from hf_padkit.engine import audit
from hf_padkit.engine.probe.cache import rules_for
from tests.support.training import arguments, gradient_of, relative_error, steps_of
from tests.support.zoo import redrawn, tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning", "ignore:unpad saves nothing")

ROWS = [[11, 12, 95, 96, 13, 14], [21, 22, 23, 24, 95, 96, 25, 26], [11, 12, 95, 96, 15], [31, 32, 33]]
ADAPTERS = {
    "lora": lambda **task: peft.LoraConfig(**task, init_lora_weights=False),
    "activated": lambda **task: peft.LoraConfig(**task, alora_invocation_tokens=[95, 96], init_lora_weights=False),
    "dora": lambda **task: peft.LoraConfig(**task, use_dora=True, init_lora_weights=False),
    "ia3": lambda **task: peft.IA3Config(**task, init_ia3_weights=False),
    "prompt": lambda **task: peft.PromptTuningConfig(**task, num_virtual_tokens=4),
    "p_tuning": lambda **task: peft.PromptEncoderConfig(**task, num_virtual_tokens=4, encoder_hidden_size=8),
    "prefix": lambda **task: peft.PrefixTuningConfig(**task, num_virtual_tokens=4),
}


@pytest.fixture(autouse=True)
def without_audits(monkeypatch):
    """These kinds are known, so they must be right even in the passes between two audits."""
    monkeypatch.setattr(audit.Audit, "sample", lambda *_, **__: None)


def adapted(kind):
    return peft.get_peft_model(tiny_model("llama"), ADAPTERS[kind](task_type="CAUSAL_LM")).eval()


def alone(model, row, **options):
    ids = torch.tensor([row])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **options)


def padded(rows, side="right", fill=0):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -1, side)
    return {"input_ids": ids.masked_fill(ids < 0, fill), "attention_mask": (ids >= 0).long()}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_predict_and_score_with_every_kind_of_adapter(kind):
    model = adapted(kind)
    assert_close(predict(model, None, ROWS), [alone(model, row).logits[0] for row in ROWS])
    for row, result in zip(ROWS, score(model, None, [(row[:-2], row[-2:]) for row in ROWS]), strict=True):
        loss = alone(model, row, labels=torch.tensor([[-100] * (len(row) - 2) + row[-2:]])).loss
        assert result.logprob == pytest.approx(-2 * loss.item(), abs=2e-4)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_training_with_every_kind_of_adapter(kind, tmp_path):
    model, rows = adapted(kind), [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ROWS]
    oracle = deepcopy(model)
    losses = [alone(oracle, row["input_ids"], labels=torch.tensor([row["labels"]])).loss for row in rows]
    (
        sum(loss * (len(row) - 1) for loss, row in zip(losses, ROWS, strict=True)) / sum(len(row) - 1 for row in ROWS)
    ).backward()
    changes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    args = arguments(tmp_path, **changes, gradient_checkpointing=kind in ("lora", "activated"))
    assert relative_error(steps_of(PadkitTrainer(model, args, train_dataset=rows)), gradient_of(oracle)) < 1e-4


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["lora", "activated", "dora", "ia3", "prompt"])
def test_unpad_with_adapters(kind, side):
    model, batch = adapted(kind), padded(ROWS, side)
    expected = torch.cat([alone(model, row).logits[0, -len(row) :] for row in ROWS])
    with unpad(model):
        logits = model(**batch).logits[:, -batch["input_ids"].shape[1] :]
    assert_close(logits[batch["attention_mask"].bool()], expected)


def test_the_checker_reads_logits_behind_virtual_tokens():
    assert_consistent(adapted("prompt"), cases=["score"])


def with_two_adapters(model_type="llama"):
    model = peft.get_peft_model(tiny_model(model_type), ADAPTERS["lora"](task_type="CAUSAL_LM"))
    model.add_adapter("second", ADAPTERS["lora"](task_type="CAUSAL_LM"))
    return model.eval()


NAMES = ["second", "default", "second", "__base__"]


def test_each_row_gets_the_adapter_that_it_names():
    model = with_two_adapters()
    rows = [{"input_ids": row, "adapter_names": name} for row, name in zip(ROWS, NAMES, strict=True)]
    expected = [alone(model, row, adapter_names=[name]).logits[0] for row, name in zip(ROWS, NAMES, strict=True)]
    assert_close(predict(model, None, [*rows, ROWS[0]]), [*expected, alone(model, ROWS[0]).logits[0]])
    scored = [logits.log_softmax(-1)[range(len(row) - 1), row[1:]] for logits, row in zip(expected, ROWS, strict=True)]
    assert_close([one.token_logprobs for one in score(model, None, rows)], scored)
    assert_close(model(**UnifiedCollator(None, model=model)(rows)).logits[1], expected[1])
    assert_close(model(**UnifiedCollator(None, model=model)(rows)).logits[0, :6], expected[0])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("side", ["right", "left"])
def test_unpad_gives_each_row_its_adapter(side):
    model, batch = with_two_adapters("gpt2"), padded(ROWS, side)
    expected = [alone(model, row, adapter_names=[name]).logits[0] for row, name in zip(ROWS, NAMES, strict=True)]
    with unpad(model):
        assert_close(model(**batch, adapter_names=NAMES).logits[batch["attention_mask"].bool()], torch.cat(expected))


def test_an_adapter_that_cannot_be_had_is_refused(tmp_path):
    rows = [{"input_ids": ROWS[0]}, {"input_ids": ROWS[1], "adapter_names": "third"}]
    with pytest.raises(PadkitError, match=r"Row 1: `adapter_names` is 'third'.*'default', 'second'"):
        predict(with_two_adapters(), None, rows)
    with pytest.raises(PadkitError, match="Pass a PeftModel"):
        score(tiny_model("llama"), None, rows)
    rows[1]["adapter_names"] = "second"
    with pytest.raises(PadkitError, match="Row 1 has `adapter_names`, which PEFT takes only for inference"):
        PadkitTrainer(with_two_adapters(), arguments(tmp_path), train_dataset=rows).train()


def esm():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 100, "mask_token_id": 32, "pad_token_id": 1}
    torch.manual_seed(0)
    config = EsmConfig(**sizes, **tokens, token_dropout=True, position_embedding_type="rotary")
    return redrawn(EsmForMaskedLM(config).eval())


SPECIAL = {
    "esm": (esm, [[0, 5, 32, 32, 8, 9, 2], [0, 10, 11, 12, 2]]),
    "roberta": (lambda: tiny_model("roberta", "masked_lm", pad_token_id=1), [[0, 11, 1, 12, 13, 2], [0, 14, 2]]),
}


@pytest.mark.parametrize("name", [pytest.param("esm", marks=pytest.mark.newest), "roberta"])
def test_special_tokens_inside_a_row(name):
    model, rows = SPECIAL[name][0](), SPECIAL[name][1]
    expected, batch = [alone(model, row).logits[0] for row in rows], padded(rows, fill=1)
    assert_close(predict(model, None, rows), expected)
    assert_close(predict(model, None, rows[:1]), expected[:1])
    assert_close(predict(model, None, rows, bitwise=True), expected)
    with unpad(model):
        assert_close(model(**batch).logits[batch["attention_mask"].bool()], torch.cat(expected))
    saving = explain(model)["skip_padding"]
    assert saving.available and f"token {rows[0][2]} " in saving.reason


def test_the_collator_refuses_a_flat_row_with_such_a_token():
    model = esm()
    model.set_attn_implementation("padkit")
    collator = deepcopy(UnifiedCollator(None, model=model, padding_free=True))
    rows = [{"input_ids": row, "labels": row} for row in SPECIAL["esm"][1]]
    assert collator(rows[1:] * 2)["input_ids"].shape == (1, 10)
    with pytest.raises(PadkitError, match="Row 0 holds the special token 32"):
        collator(rows)


@pytest.mark.parametrize("change", ["config", "hook"])
def test_unpad_notices_that_the_model_has_changed(change):
    model, [beginning] = tiny_model("llama"), token_rows([9], seed=2)
    rows = [beginning + row for row in ROWS]
    batch = padded(rows, "left")
    with unpad(model):
        model(**batch)
        if change == "config":
            model.config.is_causal = False
        else:
            model.model.layers[0].mlp.register_forward_hook(
                lambda _, __, out: torch.cat([out[:, :1] + 3, out[:, 1:]], 1)
            )
        logits = model(**batch).logits[batch["attention_mask"].bool()]
    assert_close(logits, torch.cat([alone(model, row).logits[0] for row in rows]))


@pytest.mark.newest
def test_an_error_that_says_that_examples_leak_is_final():
    verdict = rules_for(tiny_model("qwen3_next")).flat_on_padkit
    assert verdict.reason == "its kernels cannot keep the examples of a flat row apart"


def test_a_faint_leak_is_found_behind_quantised_layers():
    model = tiny_model("llama")
    model.model.layers[0].mlp.down_proj.compute_dtype = torch.bfloat16
    assert rules_for(model).flat_on_padkit.safe
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + 1e-3 * out.roll(1, 1))
    assert rules_for(model).flat_on_padkit.cause == "examples_leak"


def test_a_decoding_loop_under_unpad_gets_its_cache():
    @torch.no_grad()
    def decoded(model):
        batch, cache, tokens = padded(ROWS, "left"), None, []
        for _ in range(4):
            output = model(**batch, **{CACHE_ARGUMENT: cache})
            cache, tokens = getattr(output, CACHE_ARGUMENT), [*tokens, output.logits[:, -1:].argmax(-1)]
            batch = {
                "input_ids": tokens[-1],
                "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1),
            }
        return torch.cat(tokens, 1)

    expected = decoded(model := tiny_model("llama"))
    with unpad(model), pytest.warns(PadkitWarning, match="cache"):
        assert torch.equal(decoded(model), expected)


@pytest.mark.parametrize("pair", [("bart", "seq2seq"), ("fuyu", "causal_lm")], ids="-".join)
def test_unpad_where_the_head_reads_the_padded_ids_or_counts_the_columns(pair):
    model, mask = tiny_model(*pair), torch.tensor([[1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1], [1] * 6])
    ids = torch.tensor(token_rows([6] * 3)).masked_fill(mask == 0, model.config.get_text_config().pad_token_id)
    expected = torch.cat(
        [alone(model, row[real.bool()].tolist()).logits[0] for row, real in zip(ids, mask, strict=True)]
    )
    with unpad(model):
        assert_close(model(input_ids=ids, attention_mask=mask).logits[mask.bool()], expected)
