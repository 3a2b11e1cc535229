import copy
import warnings
from functools import partial

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import (
    DataCollatorForSeq2Seq,
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TopKLogitsWarper,
)

from hf_padkit import PadkitError, PadkitWarning, generate, left_pad, unpad
from tests.generation.test_generation import PROMPTS, alone, build
from tests.support.collating import decoder_tokenizer
from tests.support.counting import positions_embedded_by
from tests.support.zoo import tiny_model, token_rows

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.PadkitWarning")
SAVES_NOTHING = partial(pytest.warns, PadkitWarning, match="saves nothing")


def padded(prompts, side="left"):
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(one) for one in prompts], batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2, "num_return_sequences": 2}, {"logits_processor": LogitsProcessorList([TopKLogitsWarper(3)])}],
    ids=["greedy", "beams", "a stock processor"],
)
def test_it_returns_the_tensor_of_stock_where_that_is_right(name, options):
    model = build(name)
    batch = padded(PROMPTS, "right" if model.config.is_encoder_decoder else "left")
    expected = model.generate(**batch, max_new_tokens=7, **options)
    with unpad(model, generate=True):
        assert torch.equal(model.generate(**batch, max_new_tokens=7, **options), expected)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("name", ["llama", pytest.param("lfm2", marks=pytest.mark.newest)])
@pytest.mark.parametrize("form", ["right", "without a mask", "with positions"])
def test_each_row_gets_the_tokens_of_its_single_run(name, form):
    model, options = build(name), {"max_new_tokens": 7, "repetition_penalty": 1.5, "min_length": 9}
    expected = [alone(model, prompt, **options)[0] for prompt in PROMPTS]
    batch = {
        "right": padded(PROMPTS, "right"),
        "without a mask": {"inputs": padded(PROMPTS)["input_ids"]},
        "with positions": left_pad(None, PROMPTS, model=build("gpt2")),
    }[form]
    unpad(model, generate=True)
    new = model.generate(**batch, **options)[:, max(map(len, PROMPTS)) :].tolist()
    assert new == [tokens + [0] * (max(map(len, expected)) - len(tokens)) for tokens in expected]


def test_a_repeated_prompt_is_computed_once_and_draws_different_samples_that_a_seed_repeats():
    model, prompts = build("llama"), [row for row in token_rows([90, 70]) for _ in range(4)]
    config = GenerationConfig(do_sample=True, temperature=3.0, max_new_tokens=6, min_new_tokens=6)
    unpad(model, generate=True)
    computed, runs = positions_embedded_by(model), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(model.generate(**padded(prompts), generation_config=config)[:, 90:].tolist())
    assert runs[0] == runs[1] != runs[2]
    assert len(set(map(tuple, runs[0]))) == 8
    assert sum(computed) <= 3 * (90 + 70 + 8 * 6)


def test_it_sees_the_weights_of_the_current_step_and_leaves_the_model_training():
    model = get_peft_model(build("llama"), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.gradient_checkpointing_enable()
    unpad(model.train(), generate=True)
    before = model.generate(**padded(PROMPTS), max_new_tokens=5)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.mul_(3)
    after = model.generate(**padded(PROMPTS), max_new_tokens=5)
    assert model.training and not torch.equal(before, after)
    assert torch.equal(after, copy.deepcopy(model).eval().generate(**padded(PROMPTS), max_new_tokens=5))
    assert [one.token_ids[0] for one in generate(model, None, PROMPTS, max_new_tokens=5)] == after[:, -5].tolist()


def whole_batch(ids, scores):
    return scores + torch.arange(len(PROMPTS))[:, None]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"return_dict_in_generate": True}, "return_dict_in_generate"),
        ({"logits_processor": LogitsProcessorList([whole_batch])}, "as a whole"),
        ({"position_ids": torch.ones_like(padded(PROMPTS)["input_ids"])}, "position_ids"),
        ({"max_time": 60.0}, "own decoding"),
    ],
)
def test_a_call_that_the_engine_cannot_serve_goes_to_stock_with_one_warning(options, cause):
    model = build("llama")
    expected = model.generate(**padded(PROMPTS), max_new_tokens=4, **options)
    with unpad(model, generate=True), warnings.catch_warnings(record=True, action="always") as caught:
        outputs = [model.generate(**padded(PROMPTS), max_new_tokens=4, **options) for _ in range(2)]
    [warning] = [one for one in caught if one.category is PadkitWarning]
    assert cause in str(warning.message)
    assert torch.equal(*(getattr(one, "sequences", one) for one in (outputs[1], expected)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["prompt", "prefix", "adapter_names"])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_adapters_that_hold_values_for_each_row_run_in_stock_and_are_right(kind, side):
    config = {
        "prompt": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "adapter_names": LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
    }[kind]
    model, names = get_peft_model(build("llama"), config).eval(), ["default", "__base__"]

    def logits(rows, adapters):
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        options |= {"adapter_names": adapters} if kind == "adapter_names" else {}
        return torch.stack(model.generate(**padded(rows, side), **options).logits, 1)

    expected = torch.cat([logits([row], [name]) for row, name in zip(PROMPTS, names, strict=False)])
    with unpad(model), pytest.warns(PadkitWarning, match="adapter"):
        torch.testing.assert_close(logits(PROMPTS[:2], names), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("generate", [None, False])
def test_right_padding_generates_as_alone_with_the_engine_and_without(generate):
    model = build("gpt2")
    expected = [alone(model, prompt, max_new_tokens=4, min_new_tokens=4)[0] for prompt in PROMPTS]
    with unpad(model, generate=generate):
        sequences = model.generate(**(batch := padded(PROMPTS, "right")), max_new_tokens=4, min_new_tokens=4)
    assert sequences[:, -4:].tolist() == expected and torch.equal(sequences[:, :-4], batch["input_ids"])
    with pytest.raises(PadkitError, match="generates"):
        unpad(tiny_model("bert", "seq_cls"), generate=True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6, "repetition_penalty": 3.0},
        {"max_new_tokens": 6, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 6, "no_repeat_ngram_size": 2, "num_beams": 2},
        {"max_length": 12, "min_length": 9},
        {"max_new_tokens": 6, "logits_processor": LogitsProcessorList([RepetitionPenaltyLogitsProcessor(3.0)])},
    ],
    ids=lambda options: "-".join(options),
)
def test_what_transformers_own_loop_runs_counts_no_padding(side, options):
    """The model's favourite token is both the end and the padding, so a counted pad changes the text."""
    model, prompts = build("gpt2"), token_rows([2, 9, 5])
    end = alone(model, prompts[0], max_new_tokens=1)[0][0]
    options |= {"eos_token_id": end, "pad_token_id": end}
    singles = [model.generate(torch.tensor([row]), **options)[0, len(row) :].tolist() for row in prompts]
    batch = padded(prompts, side)
    batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, end)
    with unpad(model), SAVES_NOTHING():
        output = model.generate(**batch, **options, return_dict_in_generate=True, output_scores=True)
    new = output.sequences[:, 9:].tolist()
    assert new == [tokens + [end] * (len(new[0]) - len(tokens)) for tokens in singles]
    assert len(output.scores) >= len(new[0]) and torch.equal(output.sequences[:, :9], batch["input_ids"])


def test_what_transformers_own_loop_would_get_wrong_is_refused():
    call = padded(PROMPTS) | {"max_new_tokens": 2, "return_dict_in_generate": True}
    with unpad(model := tiny_model("bart")), pytest.raises(PadkitError, match="reads the padding"):
        model.generate(**call)
    with unpad(model := build("t5")), pytest.raises(PadkitError, match="count the padding"):
        model.generate(**call, encoder_repetition_penalty=2.0)


def test_a_source_that_is_padded_on_the_unsafe_side():
    model, options = (
        tiny_model("bart", "seq2seq"),
        {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True},
    )
    singles = torch.cat([model.generate(torch.tensor([row]), **options).logits[0] for row in PROMPTS])
    with unpad(model), SAVES_NOTHING():
        torch.testing.assert_close(model.generate(**padded(PROMPTS), **options).logits[0], singles, atol=1e-4, rtol=0)


def test_seq2seq_trainer_predicts_what_it_predicts_without(tmp_path):
    model, rows = build("t5"), [{"input_ids": ids, "labels": ids[:3]} for ids in PROMPTS]
    args = Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, generation_max_length=6, use_cpu=True)
    trainer = Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(decoder_tokenizer(pad_token="<|user|>"), model))
    expected = trainer.predict(rows).predictions
    unpad(model, generate=True)
    assert (trainer.predict(rows).predictions == expected).all()
