"""A router's auxiliary loss, which belongs to a whole batch. The oracle is the stock Trainer on one batch."""

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Trainer

from hf_padkit import PadkitError, PadkitTrainer, PadkitWarning, UnifiedCollator
from tests.support.counting import positions_embedded_by
from tests.support.training import (
    arguments,
    gradient_of,
    in_steps,
    loss_of_one_batch,
    numeral_tokenizer,
    problem,
    record_batches,
    relative_error,
    rows_that_begin_alike,
    steps_of,
)
from tests.support.zoo import tiny_model

ROWS = problem("llama", count=8)[1]
ONE_BATCH = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
STOCK_COLLATOR = DataCollatorForSeq2Seq(numeral_tokenizer())


def experts(name="qwen3_moe"):
    return tiny_model(name, output_router_logits=True, router_aux_loss_coef=0.5)


def stock_step(name, rows, folder):
    return steps_of(Trainer(experts(name), arguments(folder, **ONE_BATCH), STOCK_COLLATOR, rows))


@pytest.mark.newest  # the stock Trainer of 5.2, the oracle here, counts each row's first label
@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("qwen3_moe", ROWS, {}),
        ("qwen3_moe", ROWS, {"padding_free": True, "max_batch_tokens": 32}),
        ("qwen3_moe", ROWS, {"data_collator": STOCK_COLLATOR}),
        ("mixtral", rows_that_begin_alike(8), {}),
        ("qwen3_next", ROWS, {}),
    ],
)
def test_a_batch_stays_one_pass_without_its_padding_or_its_logits(tmp_path, name, rows, options):
    trainer = PadkitTrainer(model := experts(name), arguments(tmp_path, **ONE_BATCH), train_dataset=rows, **options)
    batches = record_batches(model)
    assert relative_error(steps_of(trainer), stock_step(name, rows, tmp_path)) < 1e-4
    logs = trainer.state.log_history[0]
    assert "labels" not in batches[-1] and logs["positions_saved"] > 0.4
    assert logs["aux_loss"] == pytest.approx(model(**STOCK_COLLATOR(rows)).aux_loss.item(), rel=1e-4)


@pytest.mark.parametrize("kind", [PadkitTrainer, Trainer])
@pytest.mark.parametrize("weight", [None, 0.5])
def test_under_accumulation_the_routers_loss_is_the_mean_over_the_batches(tmp_path, kind, weight):
    rows, model = [row | {"loss_weights": weight} for row in ROWS] if weight else ROWS, experts()
    args = arguments(tmp_path, per_device_train_batch_size=4, gradient_checkpointing=True)
    gradient = steps_of(kind(model, args, UnifiedCollator(None), rows))
    model.zero_grad()
    aux_losses = [model(**STOCK_COLLATOR(batch)).aux_loss for batch in in_steps(ROWS, 4)]
    (loss_of_one_batch(model, ROWS) * (weight or 1) + 0.5 * torch.stack(aux_losses).mean()).backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4


def test_padding_free_is_refused_where_it_cannot_be_honoured(tmp_path):
    with pytest.raises(PadkitError, match="cannot be trained padding-free"):
        PadkitTrainer(experts("qwen3_next"), arguments(tmp_path), train_dataset=ROWS, padding_free=True).train()


def test_only_a_full_memory_splits_a_batch_and_that_is_said(tmp_path):
    def run_out(module, _, inputs):
        if module.training and inputs["input_ids"].numel() > 80:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    (model := experts()).register_forward_pre_hook(run_out, with_kwargs=True)
    trainer, seen = (
        PadkitTrainer(model, arguments(tmp_path, **ONE_BATCH), train_dataset=ROWS),
        positions_embedded_by(model),
    )
    with pytest.warns(PadkitWarning, match="splits batches .* router"):
        trainer.train()
    assert len(seen) > 1 and trainer.state.global_step == 1
