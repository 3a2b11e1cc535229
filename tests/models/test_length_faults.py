from copy import deepcopy
from functools import partial

import pytest
import torch

from hf_padkit import PadkitError, PadkitTrainer, UnifiedCollator, generate, predict
from tests.support.training import arguments
from tests.support.zoo import tiny_model, token_rows

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONG = {"rope_type": "longrope", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 32}
LONG |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
MODELS = {
    "dynamic_rope": ("llama", "causal_lm", {"rope_parameters": DYNAMIC, "max_position_embeddings": 32}),
    "longrope": ("llama", "causal_lm", {"rope_parameters": LONG, "max_position_embeddings": 128}),
    "top_k": ("deepseek_v32", "causal_lm", {"index_topk": 16}),
    "dynamic_mask": ("doge", "causal_lm", {"keep_window_size": 16}),
    "block_sparse": (
        "big_bird",
        "masked_lm",
        {"attention_type": "block_sparse", "block_size": 4, "num_random_blocks": 2},
    ),
    "capacity": ("switch_transformers", "seq2seq", {"expert_capacity": 14, "decoder_start_token_id": 0}),
    "shared_capacity": ("nllb-moe", "seq2seq", {"moe_eval_capacity_token_fraction": 0.25}),
}
LENGTHS = [6, 90, 32, 45, 14, 30, 45, 60]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_long_batch_mates_change_nothing(name):
    model_type, head, settings = MODELS[name]
    fresh = tiny_model(model_type, head, **settings)
    model, prompts = deepcopy(fresh), token_rows(LENGTHS)
    if name == "dynamic_rope":
        model(torch.tensor(token_rows([120])))  # it now remembers that length
    rows = [{"input_ids": ids} | ({"decoder_input_ids": ids[:4]} if head == "seq2seq" else {}) for ids in prompts]
    for result, row in zip(predict(model, None, rows), rows, strict=True):
        alone = deepcopy(fresh)(**{key: torch.tensor([ids]) for key, ids in row.items()}).logits[0]
        torch.testing.assert_close(result, alone, atol=5e-4, rtol=0)
    for result, ids in zip(generate(model, None, prompts, max_new_tokens=5) if head != "masked_lm" else [], prompts):  # noqa: B905
        alone = deepcopy(fresh).generate(torch.tensor([ids]), max_new_tokens=5)[0].tolist()
        assert result.token_ids == alone[1 if head == "seq2seq" else len(ids) :]


def test_the_collator_refuses_only_the_batches_that_would_be_wrong():
    collator = UnifiedCollator(None, model=tiny_model("llama", **MODELS["dynamic_rope"][2]))
    for lengths in ([6, 32], [50, 50]):
        assert collator([{"input_ids": ids} for ids in token_rows(lengths)])["input_ids"].shape == (2, lengths[1])
    with pytest.raises(PadkitError, match=r"length_dependent.*Row 1 has 33 tokens"):
        collator([{"input_ids": ids} for ids in token_rows([6, 33])])


def test_what_a_model_counts_while_training_is_kept(tmp_path):
    model = tiny_model("llama", **MODELS["dynamic_rope"][2])
    model.register_buffer("passes", torch.zeros(()))
    model.calls = 0

    def count(module, _):
        if module.training:
            module.passes += 1
            module.calls += 1

    model.register_forward_pre_hook(count)
    args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=1)
    PadkitTrainer(model, args, train_dataset=[{"input_ids": ids} for ids in token_rows([5, 40, 9])]).train()
    assert (model.passes, model.calls) == (3, 3)


@pytest.mark.newest
def test_a_tree_stays_narrower_than_the_width_at_which_the_model_changes():
    model, widths = tiny_model("llama4_text", floor_scale=40, attn_scale=2.0), []
    stem, *ends = token_rows([30, 4, 5, 3, 5, 4, 30])
    rows = [stem + end for end in ends]
    model.forward = partial(
        lambda forward, **inputs: (widths.append(inputs["input_ids"].shape), forward(**inputs))[1], model.forward
    )
    predict(model, None, rows)
    widths.clear()
    results = predict(model, None, rows)
    *trees, longest = sorted(shape.numel() for shape in widths)
    assert longest == 60 and max(trees) < 40 and sum(trees) < sum(map(len, rows[:-1])), widths
    for result, ids in zip(results, rows, strict=True):
        torch.testing.assert_close(result, model(input_ids=torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)
