"""Rows that are too long, and passes that are too large for the memory."""

import pytest
import torch

from hf_padkit import PadkitError, PadkitTrainer, PadkitWarning
from hf_padkit.models.running_pass import running_pass
from tests.support.training import arguments, assert_exact_steps, in_steps, loss_of_one_batch, problem
from tests.support.zoo import token_rows


def with_room_for(positions, model, *, in_the_backward_pass=False):
    """Gives a list that receives the size of each pass that failed."""
    failed = []

    def run_out(size):
        failed.append(size)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def check(module, inputs, states):
        if inputs[0].numel() > positions and not running_pass().is_a_check:
            if not (in_the_backward_pass and states.requires_grad):
                run_out(inputs[0].numel())
            states.register_hook(lambda _: run_out(inputs[0].numel()))

    (model.encoder if model.config.is_encoder_decoder else model).get_input_embeddings().register_forward_hook(check)
    return failed


@pytest.mark.parametrize(
    ("name", "late", "changes"),
    [
        ("llama", False, {"auto_find_batch_size": True}),
        ("llama", True, {"dataloader_num_workers": 1, "gradient_checkpointing": True}),
        ("mamba", True, {}),
        ("seq2seq", False, {}),
    ],
)
def test_the_pass_shrinks_and_the_batch_does_not(name, late, changes, tmp_path):
    model, rows = problem(name, count=32)
    failed = with_room_for(60, model, in_the_backward_pass=late)
    args = arguments(tmp_path, per_device_train_batch_size=8, gradient_accumulation_steps=1, **changes)
    with pytest.warns(PadkitWarning, match="ran out of memory. The step is done again"):
        assert_exact_steps(PadkitTrainer(model, args, train_dataset=rows), in_steps(rows, 8))
    assert failed == sorted(set(failed), reverse=True) and len(failed) <= 3


def test_evaluation_survives_too(tmp_path):
    model, rows = problem("llama", count=16)
    expected, failed = loss_of_one_batch(model, rows).item(), with_room_for(60, model)
    assert PadkitTrainer(model, arguments(tmp_path)).evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert failed


@pytest.mark.filterwarnings("ignore:A pass ran out of memory")
def test_a_row_that_does_not_fit_alone_is_named(tmp_path):
    model, rows = problem("llama")[0], [{"input_ids": ids} for ids in token_rows([5, 6, 7, 70])]
    with_room_for(60, model)
    with pytest.raises(PadkitError, match="Input 3 does not fit in memory even alone"):
        PadkitTrainer(model, arguments(tmp_path, auto_find_batch_size=True), train_dataset=rows).train()


@pytest.mark.parametrize(("options", "kept"), [({}, 32), ({"max_length": 20}, 20)])
def test_the_trainer_takes_truncation(options, kept, tmp_path):
    model, rows = problem("gpt2", n_positions=32)[0], [{"input_ids": ids} for ids in token_rows([50, 9])]
    cut = [dict.fromkeys(("input_ids", "labels"), row["input_ids"][:kept]) for row in rows]
    assert_exact_steps(PadkitTrainer(model, arguments(tmp_path), None, rows, truncation=True, **options), [cut])


def test_rows_beyond_the_trained_length_get_one_warning(tmp_path):
    model, rows = problem("llama", max_position_embeddings=32)[0], token_rows([9, 50, 9, 9, 60, 9])
    with pytest.warns(PadkitWarning, match="Row 1 has 50 tokens, and the model was made for 32") as caught:
        PadkitTrainer(model, arguments(tmp_path), train_dataset=[{"input_ids": ids} for ids in rows]).train()
    assert sum(one.category is PadkitWarning for one in caught) == 1
