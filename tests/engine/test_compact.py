"""Hybrids, encoder-decoders and classifiers compute each distinct token once. The oracle is each row alone."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_padkit import PadkitTrainer, explain, generate, predict, score, unpad
from hf_padkit.engine.probe.cache import rules_for
from hf_padkit.engine.probe.trials import cached_prefixes, compact
from hf_padkit.models.running_pass import running_pass
from tests.support.counting import record_inputs
from tests.support.training import (
    arguments,
    gradient_of,
    loss_of_one_batch,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model, token_rows

pytestmark = [pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning"), pytest.mark.newest]

[SHOTS], QUESTIONS = token_rows([60], seed=9), token_rows([7, 12], seed=8)
ROWS = [SHOTS + question + answer for question in QUESTIONS for answer in token_rows([2, 5, 1], seed=7)]
UNEVEN = token_rows([3, 14, 1, 8])


def distinct_tokens(rows):
    return len({tuple(row[: at + 1]) for row in rows for at in range(len(row))})


def tokens_at(module):
    """A part of a token-wise module sees what that computes. A hook would keep `unpad` from moving the tokens."""
    seen, forward = [], module.forward

    def counting(states):
        if not running_pass().is_a_check:
            seen.append(states.shape[:-1].numel())
        return forward(states)

    module.forward = counting
    return seen


def mlp_of(model):
    return next(part for name, part in model.named_modules() if name.endswith(("down_proj", "w2", "dense_4h_to_h")))


def padded(rows, side="right"):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, 0, side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)


def each_alone(model, rows):
    return [model(torch.tensor([row])).logits[0] for row in rows]


@pytest.mark.parametrize("rows", [UNEVEN, ROWS], ids=["uneven", "shared"])
@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "jamba", "bloom"])
def test_predict_computes_each_distinct_token_once(model_type, rows):
    model = tiny_model(model_type, **{"num_experts": 1} if model_type == "jamba" else {})
    expected, seen = each_alone(model, rows), tokens_at(mlp_of(model))
    assert_close(predict(model, None, rows), expected)
    assert distinct_tokens(rows) <= sum(seen) <= 1.05 * distinct_tokens(rows)
    assert [module for module in model.modules() if "forward" in vars(module)] == [mlp_of(model)]


@pytest.mark.parametrize("gradients", [False, True])
def test_a_recurrent_layer_scans_a_shared_beginning_once_unless_gradients_are_needed(gradients):
    model = tiny_model("qwen3_5_text")
    scanned = record_inputs(model.model.layers[0].input_layernorm, lambda states: states.shape[:2].numel())
    results = score(model, None, [(row[:-1], row[-1:]) for row in ROWS], requires_grad=gradients)
    assert (sum(scanned) < 3 * len(SHOTS)) != gradients
    expected = [logits[-2].log_softmax(-1)[row[-1]] for logits, row in zip(each_alone(model, ROWS), ROWS, strict=True)]
    assert_close([one.token_logprobs[0] for one in results], expected)


def test_hidden_states_come_back_from_the_stages():
    model = tiny_model("lfm2")
    expected = [model(torch.tensor([row]), output_hidden_states=True).hidden_states[-1][0] for row in ROWS]
    assert_close(predict(model, None, ROWS, output="hidden_states"), expected)


def test_a_cache_that_is_wrong_when_it_is_continued_is_not_used():
    model = tiny_model("lfm2")

    def spoil_continuations(module, args, options, output):
        cache = next(filter(lambda value: hasattr(value, "get_seq_length"), options.values()), None)
        goes_on = cache is not None and cache.get_seq_length() > output[0].shape[1] > 1
        return (output[0] + goes_on, *output[1:])

    attention = next(layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn"))
    attention.register_forward_hook(spoil_continuations, with_kwargs=True)
    assert not rules_for(model, [cached_prefixes]).verdict("cached_prefixes").safe
    assert_close(predict(model, None, ROWS), each_alone(model, ROWS))


def test_a_block_that_mixes_tokens_is_left_whole_and_its_linear_layers_are_compacted():
    model = tiny_model("bloom")
    block = model.transformer.h[0].mlp
    block.gelu_impl.register_forward_hook(lambda _, __, states: states + states.cumsum(1) / 10)
    keys = rules_for(model, [compact]).token_wise
    assert "transformer.h.*.mlp.dense_4h_to_h: Linear" in keys and "transformer.h.*.mlp: BloomMLP" not in keys
    assert_close(predict(model, None, UNEVEN), each_alone(model, UNEVEN))


def test_nothing_is_switched_on_without_padding_or_sharing():
    model, rows = tiny_model("lfm2"), token_rows([6] * 4)
    maps = record_inputs(mlp_of(model), lambda _: running_pass().token_maps)
    predict(model, None, rows)
    with unpad(model):
        model(**padded(rows))
    assert maps == [{}, {}]


def test_a_source_that_several_targets_share_is_encoded_once_also_where_the_widths_are_equal():
    model, sources, targets = tiny_model("t5", "seq2seq"), token_rows([6, 3]), token_rows([6, 2, 4], seed=1)
    sources += [[*sources[0][:5], 99]]  # it only begins like the first, which counts for nothing in an encoder
    pairs = [(source, target) for source in sources for target in targets]
    expected = [-model(torch.tensor([s]), labels=torch.tensor([t])).loss.item() * len(t) for s, t in pairs]
    encoded, decoded = (tokens_at(part.block[0].layer[-1].DenseReluDense.wo) for part in (model.encoder, model.decoder))
    assert [one.logprob for one in score(model, None, pairs)] == pytest.approx(expected, abs=1e-3)
    assert sum(encoded) == sum(map(len, sources))
    assert sum(decoded) == len(sources) * distinct_tokens([[0, *target[:-1]] for target in targets])


def test_a_head_inside_a_token_wise_block_still_gets_every_position():
    model = tiny_model("big_bird", is_decoder=True)
    expected = [logits[-1] for logits in each_alone(model, UNEVEN)]
    assert_close(predict(model, None, UNEVEN, pooling="last"), expected)


def test_a_reward_model_shares_beginnings():
    model = tiny_model("llama", "seq_cls", pad_token_id=0)
    expected, seen = each_alone(model, ROWS), tokens_at(mlp_of(model))
    assert_close(predict(model, None, ROWS), expected)
    assert sum(seen) == distinct_tokens(ROWS)


def with_lora(model, **options):
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(model, lora)


def exact_gradient(model, rows):
    loss_of_one_batch(oracle := deepcopy(model), [{"input_ids": row, "labels": row} for row in rows]).backward()
    return gradient_of(oracle)


@pytest.mark.parametrize(
    ("model_type", "adapted", "checkpointing"),
    [("lfm2", False, False), ("qwen3_5_text", True, True), ("qwen3_next", False, True)],
)
def test_the_trainer_takes_the_exact_step(model_type, adapted, checkpointing, tmp_path):
    model = with_lora(tiny_model(model_type)) if adapted else tiny_model(model_type)
    expected, seen = exact_gradient(model, ROWS), tokens_at(mlp_of(model))
    changes = {
        "per_device_train_batch_size": 6,
        "gradient_accumulation_steps": 1,
        "activation_checkpointing": checkpointing,
    }
    trainer = PadkitTrainer(model, arguments(tmp_path, **changes), train_dataset=[{"input_ids": row} for row in ROWS])
    assert relative_error(steps_of(trainer), expected) < 1e-4
    assert set(seen) == {distinct_tokens(ROWS)} and trainer.state.log_history[-1]["positions_saved"] > 0.7


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_recomputation_under_unpad_uses_the_map_of_its_own_call(reentrant):
    model = with_lora(tiny_model("lfm2")).train()
    batches = [ROWS[:3], [UNEVEN[1], ROWS[1], UNEVEN[0]]]  # they have one shape
    expected = sum(exact_gradient(model, rows) for rows in batches)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with unpad(model):
        loss = sum(model(**padded(rows, "left")).loss for rows in batches)
    loss.backward()
    assert relative_error(gradient_of(model), expected) < 1e-4


@pytest.mark.parametrize("cause", ["dropout", "embeddings", None])
def test_tokens_count_as_one_only_where_all_their_inputs_are_equal(cause):
    model = tiny_model("bloom", hidden_dropout=0.1 * (cause == "dropout")).train()
    batch, seen = padded(ROWS), tokens_at(mlp_of(model))
    if cause == "embeddings":
        batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    with unpad(model):
        model(**batch)
    assert seen == [sum(map(len, ROWS)) if cause else distinct_tokens(ROWS)]


def test_rows_with_further_fields_share_nothing():
    model = tiny_model("megatron-bert", is_decoder=True)
    rows = [{"input_ids": ids, "token_type_ids": [at % 2] * len(ids)} for at, ids in enumerate(ROWS)]
    expected = [model(**{name: torch.tensor([row[name]]) for name in row}).logits[0] for row in rows]
    assert_close(predict(model, None, rows), expected)


def test_a_router_with_an_auxiliary_loss_sees_every_token_and_the_experts_each_once():
    model, batch = tiny_model("qwen3_next", output_router_logits=True).train(), padded(ROWS)
    (expected := (stock := deepcopy(model))(**batch)).loss.backward()
    seen = tokens_at(next(part.act_fn for name, part in model.named_modules() if name.endswith("shared_expert")))
    with unpad(model):
        (ours := model(**batch)).loss.backward()
    assert_close([ours.aux_loss, ours.loss], [expected.aux_loss, expected.loss])
    assert relative_error(gradient_of(model), gradient_of(stock)) < 1e-4 and seen == [distinct_tokens(ROWS)]


def test_padding_free_still_means_a_flat_row(tmp_path):
    trainer = PadkitTrainer(
        tiny_model("lfm2"), arguments(tmp_path), train_dataset=[{"input_ids": ROWS[0]}], padding_free=True
    )
    with pytest.raises(ValueError, match=r"cannot be trained padding-free.*examples_leak"):
        trainer.train()


def test_half_precision_and_two_threads():
    model = tiny_model("lfm2")
    exact = torch.cat(each_alone(model, ROWS)).detach()
    model.to(torch.bfloat16)
    rounded, batch = torch.cat(each_alone(model, ROWS)).float(), padded(ROWS)

    @torch.no_grad()
    def error(number):
        logits = predict(model, None, ROWS) if number % 2 else [model(**batch).logits[batch["attention_mask"].bool()]]
        return relative_error(torch.cat(logits).float(), exact)

    with unpad(model), ThreadPoolExecutor(2) as threads:
        assert max(threads.map(error, range(12))) < 2 * relative_error(rounded, exact)
    assert explain(model)["share_prefixes"].available


@pytest.mark.parametrize("pair", [("lfm2", "causal_lm"), ("bloom", "causal_lm"), ("t5", "seq2seq")])
def test_the_prefill_of_generate_skips_its_padding(pair):
    model, prompts = tiny_model(*pair), token_rows([12, 3, 7, 4, 9, 2])
    options = {"max_new_tokens": 3, "min_new_tokens": 3}
    expected = [model.generate(torch.tensor([prompt]), **options)[0, -3:].tolist() for prompt in prompts]
    stack = model.get_encoder() if pair[1] == "seq2seq" else model
    last_linear = [module for module in stack.modules() if isinstance(module, torch.nn.Linear)][-2]
    shapes = record_inputs(last_linear, lambda states: tuple(states.shape[:-1]))
    assert [result.token_ids for result in generate(model, None, prompts, **options)] == expected
    assert shapes[0][0] == 1 and sum(map(len, prompts)) - len(prompts) <= shapes[0][1] <= sum(map(len, prompts))


def test_evaluation_from_a_cache_weights_its_passes_by_their_labels(tmp_path):
    model, rows = tiny_model("lfm2"), rows_that_begin_alike(9)
    metrics = PadkitTrainer(model, arguments(tmp_path), max_batch_tokens=45).evaluate(rows)
    assert metrics["eval_loss"] == pytest.approx(loss_of_one_batch(model, rows).item(), rel=1e-5)
