"""Every argument and method of Trainer works as in stock, differs as the docs say, or is refused by name."""

import inspect
import os
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from hf_padkit import PadkitError, PadkitTrainer, PadkitTrainerMixin, PadkitWarning, UnifiedCollator
from tests.support.training import arguments, numeral_tokenizer, problem, record_batches, relative_error, steps_of

FIELDS = {
    "as in stock": """output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
        lr_scheduler_kwargs warmup_steps warmup_ratio optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
        optim_target_modules max_grad_norm label_smoothing_factor bf16 fp16 bf16_full_eval fp16_full_eval tf32
        activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
        torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha
        torch_empty_cache_steps auto_find_batch_size logging_strategy logging_steps logging_first_step logging_dir
        log_on_each_node log_level log_level_replica disable_tqdm report_to run_name project trackio_space_id
        trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay prediction_loss_only eval_on_start
        eval_do_concat_batches batch_eval_metrics save_only_model save_strategy save_steps save_on_each_node
        save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_strategy
        hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip
        restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu dataloader_drop_last
        dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context
        label_names length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_backend
        ddp_timeout fsdp_config debug skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
        sortish_sampler generation_max_length generation_num_beams generation_config""",
    "differs": """gradient_accumulation_steps average_tokens_across_devices torch_compile logging_nan_inf_filter
        include_num_input_tokens_seen per_device_eval_batch_size eval_use_gather_object eval_accumulation_steps
        include_for_metrics accelerator_config dataloader_persistent_workers dataloader_in_order remove_unused_columns
        train_sampling_strategy ddp_static_graph fsdp predict_with_generate deepspeed""",
    "refused, wholly or for some values": "parallelism_config optim",
}
METHODS = {
    "as in stock": """create_accelerator_and_postprocess get_resumed_dataloader num_examples create_optimizer
        create_optimizer_and_scheduler create_scheduler get_optimizer_cls_and_kwargs get_decay_parameter_names train
        compute_loss_context_manager autocast_smart_context_manager set_initial_training_values log evaluate predict
        get_total_train_batch_size save_model store_flos init_hf_repo create_model_card push_to_hub call_model_init
        hyperparameter_search add_callback pop_callback remove_callback is_local_process_zero is_world_process_zero
        end get_learning_rates get_num_trainable_parameters get_optimizer_group log_metrics metrics_format save_metrics
        save_state""",
    "differs": """get_train_dataloader get_eval_dataloader get_test_dataloader training_step compute_loss
        get_batch_samples evaluation_loop prediction_step floating_point_ops""",
    "refused, wholly or for some values": "get_sp_size get_cp_size get_tp_size",
}


def test_every_field_and_method_is_accounted_for(missing_from_a_table):
    manual = (Path(__file__).parents[2] / "docs" / "trainer.md").read_text()
    methods = [name for name, _ in inspect.getmembers(Trainer, callable) if not name.startswith("_")]
    unknown = set()
    for table, names in ((FIELDS, [field.name for field in fields(Seq2SeqTrainingArguments)]), (METHODS, methods)):
        unknown |= set(names) - set(" ".join(table.values()).split())
        special = [name for kind, text in table.items() if kind != "as in stock" for name in text.split()]
        assert not [name for name in special if f"`{name}" not in manual]
    if unknown:
        missing_from_a_table(f"Find out what PadkitTrainer does with these, and enter them above: {sorted(unknown)}")


def both(tmp_path, stock=Trainer, ours=PadkitTrainer, name="classes", options=(), **changes):
    for kind in (stock, ours):
        model, rows = problem(name, count=12)
        args = arguments(tmp_path, **{"gradient_accumulation_steps": 1} | changes)
        yield kind(model, args, UnifiedCollator(None, model=model), rows, rows, **dict(options))


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset[::-2], batch_size=3, collate_fn=self.data_collator)


class EditsBatches(Trainer):
    def get_train_dataloader(self):
        return [{**batch, "labels": batch["labels"] * 0} for batch in super().get_train_dataloader()]


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs).logits.std()).backward()
        return loss.detach()


class OwnSampler(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return [7, 1, 1, 4, 0, 9]


@pytest.mark.parametrize("own", [OwnLoader, EditsBatches, OwnStep, OwnSampler])
@pytest.mark.parametrize("in_front", [False, True])
def test_a_subclasss_own_parts_are_used(tmp_path, recwarn, own, in_front):
    kind = type("Ours", (own, PadkitTrainer) if in_front else (PadkitTrainerMixin, own), {})
    order = "group_by_length" if own is OwnSampler else "sequential"
    stock, ours = map(steps_of, both(tmp_path, own, kind, train_sampling_strategy=order))
    assert relative_error(ours, stock) < 1e-4
    assert any("does not regroup" in str(one.message) for one in recwarn) == (own is not OwnSampler)


def test_an_own_evaluation_loader_is_used(tmp_path):
    class Own(Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return super().get_eval_dataloader(self.eval_dataset[:3])

    stock, ours = (one.evaluate() for one in both(tmp_path, Own, type("Ours", (PadkitTrainerMixin, Own), {})))
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], rel=1e-5)


def test_a_class_that_cannot_work_is_refused():
    with pytest.raises(PadkitError, match="Put it first"):
        type("Late", (Trainer, PadkitTrainerMixin), {})
    with pytest.raises(PadkitError, match=r"without the mixin.*unpad"):
        type("Ours", (PadkitTrainerMixin, type("SentenceTransformerTrainer", (Trainer,), {})), {})


@pytest.mark.newest
def test_trls_online_trainers_are_refused():
    from trl import GRPOTrainer

    with pytest.raises(PadkitError, match=r"GRPOTrainer without the mixin.*unpad"):
        type("Ours", (PadkitTrainerMixin, GRPOTrainer), {})


def test_the_loaders_hold_the_stock_batches(tmp_path):
    stock, ours = both(tmp_path, gradient_accumulation_steps=2)
    for theirs, batch in zip(stock.get_train_dataloader(), ours.get_train_dataloader(), strict=True):
        assert torch.equal(batch["input_ids"], theirs["input_ids"])
    for loader in ("get_train_dataloader", "get_eval_dataloader"):
        assert getattr(ours, loader)().total_batch_size == getattr(stock, loader)().total_batch_size


def test_tokens_are_counted_without_padding(tmp_path):
    stock = next(both(tmp_path, include_num_input_tokens_seen="non_padding"))
    ours = list(both(tmp_path, include_num_input_tokens_seen="all"))[1]
    stock.train(), ours.train()
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen


class ReadElsewhere(list):
    """Rows that note which processes read them. Row 0 is slow to come."""

    def __getitems__(self, numbers):
        (self.folder / f"pid-{os.getpid()}").touch()
        time.sleep(0.2 * (0 in numbers))
        return [self[number] for number in numbers]


@pytest.mark.newest
@pytest.mark.processes
def test_workers_read_for_evaluation_and_may_overtake_in_training(tmp_path):
    model, rows = problem("classes", count=12)
    rows = ReadElsewhere(rows)
    rows.folder, seen = tmp_path, record_batches(model)
    args = arguments(tmp_path, dataloader_num_workers=2, dataloader_in_order=False, gradient_accumulation_steps=3)
    trainer = PadkitTrainer(model, args, train_dataset=rows)
    assert trainer.predict(rows).label_ids.tolist() == [row["labels"] for row in rows]
    assert len(list(tmp_path.glob("pid-*"))) > 1
    assert trainer.train().global_step == 2
    assert sum(len(batch["labels"]) for batch in seen) == 12
    assert not trainer.get_train_dataloader().in_order


def test_steps_are_pinned_where_asked(tmp_path, monkeypatch):
    model, rows = problem("classes")
    trainer = PadkitTrainer(model, arguments(tmp_path, gradient_accumulation_steps=1), train_dataset=rows)
    step = next(iter(trainer.get_train_dataloader().steps()))
    trainer.args.dataloader_pin_memory = True
    assert trainer.get_train_dataloader().steps().pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    assert set(torch.utils.data._utils.pin_memory.pin_memory(step).passes[0].inputs.values()) == {"pinned"}


def test_a_stock_checkpoint_within_a_grouped_epoch_is_refused(tmp_path):
    changes = {"train_sampling_strategy": "group_by_length", "save_strategy": "steps", "save_steps": 4}
    stock, ours = both(tmp_path, logging_steps=99, **changes)
    stock.train()
    with pytest.raises(PadkitError, match="Finish the epoch with the stock Trainer"):
        ours.train(str(tmp_path / "checkpoint-4"))
    ours.train()
    assert ours.train(str(tmp_path / "checkpoint-4")).global_step == 6


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("by_batch", [False, True])
def test_metrics_get_the_losses_and_inputs_that_stock_gives(tmp_path, size, by_batch):
    given = []
    options = {"compute_metrics": lambda prediction, compute_result=None: given.append(prediction) or {}}
    changes = {"per_device_eval_batch_size": size, "batch_eval_metrics": by_batch}
    for trainer in both(tmp_path, options=options, include_for_metrics=["loss", "inputs"], **changes):
        trainer.evaluate()
    for stock, ours in zip(given[: len(given) // 2], given[len(given) // 2 :], strict=True):
        np.testing.assert_allclose(ours.losses, stock.losses, rtol=1e-4)
        if by_batch:
            assert {name: value.tolist() for name, value in ours.inputs.items()} == {
                name: value.tolist() for name, value in stock.inputs.items()
            }


def test_generation_gets_no_more_rows_than_the_batch_size(tmp_path):
    model, sizes = problem("seq2seq")[0], []
    rows = [{"input_ids": [11] * size, "labels": [12, 1]} for size in [4] * 15 + [100]]
    generate = model.generate
    model.generate = lambda **inputs: sizes.append(len(inputs["input_ids"])) or generate(**inputs)
    args = arguments(tmp_path, Seq2SeqTrainingArguments, predict_with_generate=True, per_device_eval_batch_size=4)
    type("Ours", (PadkitTrainerMixin, Seq2SeqTrainer), {})(model, args).predict(rows, max_new_tokens=2)
    assert max(sizes) == 4


BAD_ROWS = {
    "more than": {"input_ids": [11] * 2000, "labels": [1] * 2000},
    "vocabulary": {"input_ids": [11, 9999], "labels": [1, 1]},
    "only the labels": {"input_ids": [11, 12], "labels": [-100, 77]},
    "one for each token": {"input_ids": [11, 12], "labels": [1]},
    "empty": {"input_ids": [], "labels": []},
}


@pytest.mark.parametrize("cause", BAD_ROWS)
@pytest.mark.parametrize("rows_as", [list, lambda rows: Dataset.from_list(rows[::-1]).select(range(99, -1, -1))])
@pytest.mark.parametrize("name", ["train_dataset", "eval_dataset"])
def test_a_bad_row_is_refused_before_the_first_step(tmp_path, cause, rows_as, name):
    model, rows = problem("tags", count=100)
    sets = {"train_dataset": rows, "eval_dataset": rows, name: rows_as([*rows[:71], BAD_ROWS[cause], *rows[72:]])}
    seen = record_batches(model)
    with pytest.raises(PadkitError, match=f"Row 71.*{cause}.*{name}"):
        PadkitTrainer(model, arguments(tmp_path, eval_strategy="epoch"), **sets).train()
    assert not seen


def test_bad_rows_under_a_stock_collator_or_that_may_never_be_read(tmp_path):
    model, rows = problem("classes")
    bad = [*rows, {"input_ids": [11] * 2000, "labels": 0}]
    with pytest.raises(PadkitError, match=r"Row 11.*more than"):
        PadkitTrainer(
            model, arguments(tmp_path), DataCollatorWithPadding(numeral_tokenizer()), bad
        ).get_train_dataloader()
    with pytest.warns(PadkitWarning, match="eval_dataset will fail.*Row 11"):
        PadkitTrainer(model, arguments(tmp_path, max_steps=1), None, rows, bad).train()


def test_a_million_rows_are_checked_within_two_seconds(tmp_path):
    ids = np.full(32_000_000, 11, dtype=np.int32)
    ids[-40] = 9999
    column = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, 32, dtype=np.int32), ids)
    rows = Dataset(pa.table({"input_ids": column, "labels": column}), fingerprint="million")
    trainer, started = PadkitTrainer(problem("llama")[0], arguments(tmp_path), None, rows), time.process_time()
    with pytest.raises(PadkitError, match="Row 999998"):
        trainer.get_train_dataloader()
    assert time.process_time() - started < 2
