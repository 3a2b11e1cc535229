"""Weighted losses. The oracle is the sum of weight times loss over the rows alone, written out by hand."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from hf_padkit import PadkitError, PadkitTrainer, PadkitTrainerMixin, UnifiedCollator, encode, score
from tests.support.chat_templates import assistant, tokenizer_for, user
from tests.support.counting import LargestTensor, multiply_adds_of
from tests.support.training import (
    arguments,
    gradient_of,
    numeral_tokenizer,
    problem,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model

MANUAL = Path(__file__).parents[2] / "docs" / "trainer.md"
ONE_STEP = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
BOTH = pytest.mark.parametrize("kind", [PadkitTrainer, Trainer])
WEIGHTS = [0.5, 0.0, 2.0, -1.0, 1.0, 0.25, 3.0]


def with_weights(rows, *, per_token, name="loss_weights"):
    def weights(number, row):
        own = [WEIGHTS[(number + at) % 7] for at in range(np.size(row.get("labels", 0)))]
        return own if per_token else own[0]

    return [row | {name: weights(number, row)} for number, row in enumerate(rows)]


def losses_alone(model, row, smoothing=0.0):
    """Return the loss and the weight of each of the row's labels."""
    weights = torch.tensor(row.get("loss_weights", 1.0)) * torch.tensor(row.get("loss_mask", 1.0))
    names = row.keys() - {"loss_weights", "loss_mask", "reward"}
    outputs, labels = model(**{name: torch.tensor([row[name]]) for name in names}), torch.tensor(row.get("labels", 0.0))
    if labels.is_floating_point() or labels.ndim == 0:
        return outputs.loss[None], weights[None]
    logits, weights = outputs.logits[0], weights.expand(len(labels))
    if model.can_generate() and not model.config.is_encoder_decoder:
        logits, labels, weights = logits[:-1], labels[1:], weights[1:]
    losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return losses[labels != -100], weights[labels != -100]


def assert_weighted_step(trainer, rows, smoothing=0.0, divisor=lambda weights: (weights != 0).sum(), evaluates=True):
    gradient, model = steps_of(trainer), trainer.model
    model.zero_grad()
    losses, weights = map(torch.cat, zip(*(losses_alone(model, row, smoothing) for row in rows), strict=True))
    (loss := (losses * weights).sum() / divisor(weights)).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-3)
    if evaluates:
        assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)


def trainer_for(kind, model, rows, folder, collator=None, *, options=None, **changes):
    args = arguments(folder, **ONE_STEP | changes)
    return kind(model, args, collator or UnifiedCollator(None), rows, **options or {})


@BOTH
@pytest.mark.parametrize(
    ("name", "per_token"),
    [
        *((name, True) for name in ("llama", "mamba", "seq2seq", "masked_lm", "tags")),
        *((name, False) for name in ("llama", "seq2seq", "classes", "regression", "multi_label", "answers", "choices")),
    ],
)
def test_every_loss_is_weighted(tmp_path, kind, name, per_token):
    model, rows = problem(name)
    rows = with_weights(rows, per_token=per_token)
    assert_weighted_step(trainer_for(kind, model, Dataset.from_list(rows), tmp_path), rows)


@BOTH
@pytest.mark.parametrize("name", ["llama", "seq2seq"])
def test_a_mask_with_fractions_weights_too(tmp_path, kind, name):
    model, rows = problem(name)
    rows = with_weights(with_weights(rows, per_token=True, name="loss_mask"), per_token=False)
    assert_weighted_step(trainer_for(kind, model, rows, tmp_path), rows)


@BOTH
@pytest.mark.parametrize("padding_free", [False, True])
def test_rows_may_bring_a_number_a_list_or_nothing(tmp_path, kind, padding_free):
    model, rows = problem("llama")
    forms = [rows, with_weights(rows, per_token=False), with_weights(rows, per_token=True)]
    rows = [forms[number % 3 if number < 6 else number // 9][number] for number in range(len(rows))]
    trainer = trainer_for(
        kind, model, rows, tmp_path, UnifiedCollator(None, padding_free=padding_free), label_smoothing_factor=0.1
    )
    assert_weighted_step(trainer, rows, smoothing=0.1)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_shared_beginnings_keep_each_rows_weights_under_lora_and_checkpointing(tmp_path, name):
    model = get_peft_model(tiny_model(name), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    rows = [row | {"reward": 0.5} for row in with_weights(rows_that_begin_alike(12), per_token=True)]
    trainer = trainer_for(
        PadkitTrainer, model, rows, tmp_path, gradient_checkpointing=True, remove_unused_columns=False
    )
    assert_weighted_step(trainer, rows)
    assert trainer.state.log_history[0]["positions_saved"] > 0.5


@BOTH
def test_packed_rows(tmp_path, kind):
    model, rows = problem("llama", count=6)
    rows = with_weights(rows, per_token=True)
    packed = [
        {name: first[name] + second[name] for name in first}
        | {"seq_lengths": [len(first["labels"]), len(second["labels"])]}
        for first, second in zip(rows[::2], rows[1::2], strict=True)
    ]
    assert_weighted_step(trainer_for(kind, model, packed, tmp_path), rows)


@pytest.mark.newest
@BOTH
@pytest.mark.parametrize("encoded", [False, True])
def test_a_messages_weight_is_that_of_its_tokens_in_every_branch(tmp_path, kind, encoded):
    tokenizer = tokenizer_for("qwen3")
    chats = [
        [
            user("Ask"),
            assistant("Say", reasoning_content="Hm", weight=0.25),
            user("More"),
            assistant("End", weight=-2.0),
        ],
        [user("Plain"), assistant("Yes")],
    ]
    turns = [(chats[0][:2], 0.25), (chats[0], -2.0), (chats[1], 1.0)]
    plain = [[{key: cell for key, cell in message.items() if key != "weight"} for message in chat] for chat, _ in turns]
    alone = encode(plain, tokenizer, train_on="last")
    alone = [row | {"loss_weights": weight} for row, (_, weight) in zip(alone, turns, strict=True)]
    rows = Dataset.from_list([{"messages": chat} for chat in chats])
    model, rows = tiny_model("llama", vocab_size=len(tokenizer)), encode(rows, tokenizer) if encoded else rows
    assert_weighted_step(trainer_for(kind, model, rows, tmp_path, UnifiedCollator(tokenizer)), alone)


def test_tokens_of_weight_zero_cost_no_logits(tmp_path):
    def work(row):
        trainer = trainer_for(PadkitTrainer, tiny_model("llama", vocab_size=5000), [row] * 2, tmp_path)
        return multiply_adds_of(trainer.train)

    ids = list(range(10, 70))
    hidden = work({"input_ids": ids, "labels": [-100] * 55 + ids[55:]})
    assert work({"input_ids": ids, "loss_weights": [0.0] * 55 + [0.5] * 5}) == hidden < work({"input_ids": ids}) / 2


@pytest.mark.parametrize("name", ["loss_weights", "loss_mask"])
@pytest.mark.parametrize("bad", [float("nan"), [1.0, float("inf")], [1.0, None], [0.5]])
def test_a_bad_weight_is_refused_with_its_row(name, bad):
    good = {"input_ids": [11, 12], name: [0.5, 0.5] if isinstance(bad, list) else 0.5}
    with pytest.raises(PadkitError, match=f"Row 1: `{name}`"):
        UnifiedCollator(None, task="causal_lm")([good, good | {name: bad}])


@pytest.mark.parametrize("name", ["classes", "seq2seq"])
def test_weights_for_tokens_that_have_no_labels_are_refused(name):
    model, rows = problem(name, count=1)
    with pytest.raises(PadkitError, match="Row 0: `loss_weights` has a value for each token of the input"):
        UnifiedCollator(None, model=model)([rows[0] | {"loss_weights": [0.5] * len(rows[0]["input_ids"])}])


def test_weights_that_would_be_lost_are_refused(tmp_path):
    model, rows = problem("llama")
    rows = Dataset.from_list(with_weights(rows, per_token=False))
    with pytest.raises(PadkitError, match="would not reach DataCollatorForSeq2Seq"):
        trainer_for(PadkitTrainer, model, rows, tmp_path, DataCollatorForSeq2Seq(numeral_tokenizer())).train()
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.raises(PadkitError, match="is not the mean of its labels' losses"), pytest.warns():
        trainer_for(PadkitTrainer, model, rows, tmp_path).train()
    with pytest.raises(PadkitError, match="cannot apply `loss_weights`"):
        trainer_for(Trainer, model, rows, tmp_path).train()


def test_weights_do_not_reach_generate_or_change_a_score(tmp_path):
    model, rows = problem("seq2seq", count=3)
    weighted = with_weights(rows, per_token=True)
    args = arguments(tmp_path, Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=3)
    trainer = Seq2SeqTrainer(model, args, UnifiedCollator(None))
    assert (trainer.predict(weighted).predictions == trainer.predict(rows).predictions).all()
    assert [one.logprob for one in score(model, None, weighted)] == [one.logprob for one in score(model, None, rows)]


@pytest.mark.newest
@pytest.mark.parametrize("with_the_mixin", [False, True])
def test_sft_trainer(tmp_path, with_the_mixin):
    from trl import SFTConfig, SFTTrainer

    model, rows = problem("llama")
    rows, tokenizer = with_weights(rows, per_token=True), numeral_tokenizer()
    kind = type("Mixed", (PadkitTrainerMixin, SFTTrainer), {}) if with_the_mixin else SFTTrainer
    options = {"bf16": False, "gradient_checkpointing": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    collator = None if with_the_mixin else UnifiedCollator(tokenizer)
    args = arguments(tmp_path, SFTConfig, **ONE_STEP, **options)
    trainer = kind(model, args, collator, Dataset.from_list(rows), processing_class=tokenizer)
    assert_weighted_step(trainer, rows)


def token_losses(logits, labels):
    return functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def over_the_count(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    weights = inputs.pop("loss_weights")[:, 1:]
    outputs = model(**inputs)
    loss = (token_losses(outputs.logits, inputs["labels"]) * weights).sum() / num_items_in_batch
    return (loss, outputs) if return_outputs else loss


def over_the_weights(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(**dict(inputs))
    weights = (inputs["loss_weights"] * (inputs["labels"] != -100))[:, 1:]
    loss = (token_losses(outputs.logits, inputs["labels"]) * weights).sum() / weights.sum()
    return (loss, outputs) if return_outputs else loss


def over_all_labels(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
    losses = token_losses(outputs.logits, inputs["labels"]) * inputs["loss_weights"][:, 1:] * inputs["reward"][:, None]
    loss = losses.sum() / (inputs["labels"][:, 1:] != -100).sum()
    return (loss, outputs) if return_outputs else loss


def by_the_stock_loss(self, model, inputs, *arguments, **options):
    return Trainer.compute_loss(self, model, inputs, *arguments, **options)


@BOTH
@pytest.mark.parametrize(
    ("compute_loss", "divisor"),
    [
        (over_the_count, torch.count_nonzero),
        (over_the_weights, torch.sum),
        (over_all_labels, len),
        (by_the_stock_loss, torch.count_nonzero),
    ],
)
def test_a_loss_of_ones_own_gets_the_fields_and_keeps_the_savings(tmp_path, kind, compute_loss, divisor):
    rows = with_weights(rows_that_begin_alike(12), per_token=True)
    rows = [row | {"loss_weights": np.abs(row["loss_weights"]).tolist(), "reward": 1.0} for row in rows]
    own, model = type("Own", (kind,), {"compute_loss": compute_loss}), tiny_model("llama")
    trainer = trainer_for(own, model, Dataset.from_list(rows), tmp_path, gradient_checkpointing=True)
    assert_weighted_step(trainer, rows, divisor=divisor)
    if kind is PadkitTrainer:
        plain = trainer_for(own, model, rows, tmp_path, options={"padding_free": False})
        assert multiply_adds_of(trainer_for(own, model, rows, tmp_path).train) < 0.6 * multiply_adds_of(plain.train)


@BOTH
def test_weights_are_never_applied_twice_or_not_at_all(tmp_path, kind):
    class Afterwards(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss * inputs["loss_weights"].mean()

    class Unaware(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return token_losses(model(**inputs).logits, inputs["labels"]).sum() / num_items_in_batch

    def weighted(outputs, labels, num_items_in_batch, loss_weights):
        return (token_losses(outputs.logits, labels) * loss_weights[:, None]).sum() / num_items_in_batch

    model, rows = problem("llama")
    rows = [row | {"loss_weights": 0.5} for row in rows]
    with warnings.catch_warnings(action="ignore"):  # that such a loss does not add up over a batch's parts
        trainer = trainer_for(Afterwards, model, rows, tmp_path, per_device_train_batch_size=len(rows))
        assert_weighted_step(trainer, rows, evaluates=False)
    assert_weighted_step(trainer_for(kind, model, rows, tmp_path, options={"compute_loss_func": weighted}), rows)
    with (
        pytest.raises(PadkitError, match=r"which your loss never reads|Apply them in a compute_loss"),
        warnings.catch_warnings(action="ignore"),
    ):
        trainer_for(Unaware, model, rows, tmp_path).train()


def test_a_call_on_other_tokens_is_not_taken_for_the_batch(tmp_path):
    class Reversing(PadkitTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            other = inputs["input_ids"] + inputs["shift"][:, None]
            logits = model(**inputs).logits + model(other, attention_mask=inputs["attention_mask"]).logits
            logits = logits + model.lm_head(model.model(other).last_hidden_state)
            return token_losses(logits, inputs["labels"]).sum() / num_items_in_batch

    rows, model = [row | {"shift": at} for at, row in enumerate(rows_that_begin_alike(12))], tiny_model("llama")
    expected = steps_of(trainer_for(Reversing, model, rows, tmp_path, options={"padding_free": False}))
    trainer = trainer_for(Reversing, model, rows, tmp_path, gradient_checkpointing=True)
    assert relative_error(steps_of(trainer), expected) < 1e-4
    assert trainer.state.log_history[0]["positions_saved"] > 0.5


def test_the_manuals_offline_rl_loss_is_exact_and_builds_only_the_logits_that_it_reads(tmp_path):
    [recipe] = re.findall(r"^class ClippedPolicyGradient.*?\n\n\n", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    exec(recipe, names := {"PadkitTrainer": PadkitTrainer, "score": score, "torch": torch})
    model, rows = tiny_model("llama"), rows_that_begin_alike(12)
    olds = [-4 - torch.rand(len(row["labels"]), generator=torch.Generator().manual_seed(0)) for row in rows]
    episodes = [
        row | {"old_logprobs": old.tolist(), "advantage": WEIGHTS[at % 7]}
        for at, (row, old) in enumerate(zip(rows, olds, strict=True))
    ]
    trainer = trainer_for(names["ClippedPolicyGradient"], model, episodes, tmp_path)
    gradient = steps_of(trainer)
    with LargestTensor(last_dimension=model.config.vocab_size) as logits:
        trainer.compute_loss(model, UnifiedCollator(None)(episodes), num_items_in_batch=1)
    model.zero_grad()
    terms = []
    for row, old, episode in zip(rows, olds, episodes, strict=True):
        ratios = (-losses_alone(model, row)[0] - old[1:][torch.tensor(row["labels"][1:]) != -100]).exp()
        terms.append(-torch.minimum(ratios * episode["advantage"], ratios.clamp(0.8, 1.2) * episode["advantage"]))
    torch.cat(terms).mean().backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4
    assert 0 < logits.size <= len(torch.cat(terms)) * model.config.vocab_size
