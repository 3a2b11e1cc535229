import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import BertForTokenClassification, Trainer
from transformers.modeling_outputs import TokenClassifierOutput

from hf_padkit import PadkitTrainer, PadkitTrainerMixin, UnifiedCollator
from hf_padkit.errors import PadkitWarning
from hf_padkit.training.weighting import mean_over_replicas
from tests.support.training import (
    PROBLEMS,
    Gradients,
    arguments,
    assert_exact_steps,
    gradient_of,
    in_steps,
    problem,
    record_batches,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("error::hf_padkit.errors.PadkitWarning")


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("cap", [None, 45])
def test_every_head_gets_the_gradient_of_one_batch(tmp_path, name, cap):
    model, rows = problem(name)
    trainer = PadkitTrainer(model, arguments(tmp_path), train_dataset=rows, max_batch_tokens=cap)
    assert_exact_steps(trainer, in_steps(rows, 4))


@pytest.mark.parametrize("name", ["llama", "seq2seq", "classes", "tags"])
def test_label_smoothing(tmp_path, name):
    model, rows = problem(name)
    trainer = PadkitTrainer(model, arguments(tmp_path, label_smoothing_factor=0.1), train_dataset=rows)
    assert_exact_steps(trainer, in_steps(rows, 4), smoothing=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing_runs_flat(tmp_path, reentrant):
    model, rows = problem("llama")
    model.enable_input_require_grads()
    seen = record_batches(model.model)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    args = arguments(tmp_path, gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_exact_steps(PadkitTrainer(model, args, train_dataset=rows), in_steps(rows, 4))
    assert "cu_seq_lens_q" in seen[0]
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
@pytest.mark.parametrize(
    ("name", "task"), [("llama", "CAUSAL_LM"), ("classes", "SEQ_CLS"), ("seq2seq", "SEQ_2_SEQ_LM")]
)
def test_virtual_tokens(tmp_path, method, name, task):
    model, rows = problem(name)
    model = get_peft_model(model, method(task_type=task, num_virtual_tokens=3))
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    assert_exact_steps(PadkitTrainer(model, arguments(tmp_path), train_dataset=rows), in_steps(rows, 4))


@pytest.mark.parametrize("name", ["llama", "classes", "seq2seq"])
def test_uneven_batches_from_a_batch_sampler(tmp_path, name):
    model, rows = problem(name)
    batches = [[0], [1, 3, 4, 5, 6], [2], [7], [8, 9, 10]]
    args = arguments(tmp_path, gradient_accumulation_steps=4)
    assert_exact_steps(PadkitTrainer(model, args, train_dataset=rows, batch_sampler=batches), in_steps(rows, 8))


@pytest.mark.parametrize("name", ["gpt2", "classes", "seq2seq", "answers"])
def test_a_foreign_collator_gets_the_stock_batches_and_exact_weights(tmp_path, name):
    model, rows = problem(name)
    batches, inner = [], UnifiedCollator(None, model=model)

    def collate(batch):
        batches.append([row["input_ids"] for row in batch])
        return inner(batch)

    trainer = PadkitTrainer(model, arguments(tmp_path), collate, rows)
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert batches == in_steps([row["input_ids"] for row in rows], 2)


def test_a_step_without_labels_adds_nothing(tmp_path):
    model, rows = problem("tags")
    args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=1, label_smoothing_factor=0.1)
    trainer = PadkitTrainer(model, args, train_dataset=rows[2:3], callbacks=[gradients := Gradients()])
    assert trainer.train().training_loss == 0
    assert not gradients.steps[0].any()


def test_a_loss_function_is_given_a_count_that_makes_it_exact(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    model, rows = problem("gpt2")
    trainer = PadkitTrainer(model, arguments(tmp_path), train_dataset=rows, compute_loss_func=summed)
    assert_exact_steps(trainer, in_steps(rows, 4))


def test_subclasses_see_real_batches_and_their_own_loss_is_exact(tmp_path):
    shapes = []

    class Own(PadkitTrainerMixin, Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            shapes.append(inputs["attention_mask"].shape)
            return super().training_step(model, inputs, num_items_in_batch)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)

    model, rows = problem("classes")
    assert_exact_steps(Own(model, arguments(tmp_path), train_dataset=rows), in_steps(rows, 4))
    assert sum(shape[0] for shape in shapes) == len(rows)


class MeanOverRows(BertForTokenClassification):
    """Like a CRF: a sum over each row's tokens, and a mean over rows."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, **options):
        outputs = super().forward(input_ids, attention_mask=attention_mask, position_ids=position_ids, **options)
        if labels is None:
            return outputs
        losses = torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="none")
        return {"loss": losses.sum(1).mean(), "logits": outputs.logits}


def test_a_models_own_reduction_is_measured(tmp_path):
    model, rows = problem("tags")
    model.__class__ = MeanOverRows
    args = arguments(tmp_path, per_device_train_batch_size=len(rows))
    PadkitTrainer(model, args, train_dataset=rows, callbacks=[gradients := Gradients()], max_batch_tokens=60).train()
    model.zero_grad()
    for row in rows:
        (model(**{name: torch.tensor([value]) for name, value in row.items()})["loss"] / len(rows)).backward()
    assert relative_error(gradients.steps[0], gradient_of(model)) < 1e-4


def test_data_parallel_chunks_are_weighted_by_their_labels():
    losses, items = torch.tensor([2.0, torch.nan, 5.0]), torch.tensor([1, 2, 0, 0, 6])
    assert mean_over_replicas(losses, items, 3, "labels") == pytest.approx((2 * 3 + 5 * 6) / 9)


@pytest.mark.cuda
@pytest.mark.parametrize("name", PROBLEMS)
def test_exact_on_a_gpu(tmp_path, name):
    model, rows = problem(name)
    assert_exact_steps(PadkitTrainer(model, arguments(tmp_path, use_cpu=False), train_dataset=rows), in_steps(rows, 4))


class InTurn(torch.nn.DataParallel):
    """Splits the rows and stacks the losses as DataParallel does, on a CPU."""

    def __init__(self, module, device_ids):
        torch.nn.Module.__init__(self)
        self.module, self.device_ids = module, device_ids

    def forward(self, num_items_in_batch=None, **batch):
        chunks = zip(*(tensor.chunk(2) for tensor in batch.values()), strict=True)
        return {"loss": torch.stack([self.module(**dict(zip(batch, chunk, strict=True))).loss for chunk in chunks])}


@pytest.mark.parametrize("wrapper", [InTurn, pytest.param(torch.nn.DataParallel, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["llama", "classes", "answers"])
def test_exact_under_data_parallel(tmp_path, monkeypatch, name, wrapper):
    """Two replicas, which may share one GPU."""
    model, rows = problem(name)
    trainer = PadkitTrainer(model, arguments(tmp_path, use_cpu=wrapper is InTurn), train_dataset=rows)
    trainer.args._n_gpu, trainer._train_batch_size = 2, 4
    monkeypatch.setattr(trainer, "_wrap_model", lambda model, *_, **__: wrapper(model, [0, 0]))
    seen = record_batches(model)
    assert_exact_steps(trainer, in_steps(rows, 8))
    assert not any("cu_seq_lens_q" in batch for batch in seen)


@pytest.mark.newest
@pytest.mark.cuda
def test_mixed_precision_runs_flat_and_close_to_the_stock_trainer(tmp_path):
    steps = []
    for kind in (PadkitTrainer, Trainer):
        model, rows = problem("llama", count=8)
        seen = record_batches(model)
        args = arguments(tmp_path, use_cpu=False, bf16=True, gradient_checkpointing=True)
        kind(model, args, UnifiedCollator(None, model=model), rows, callbacks=[gradients := Gradients()]).train()
        assert ("cu_seq_lens_q" in seen[0]) == (kind is PadkitTrainer)
        steps.append(torch.cat(gradients.steps))
    assert relative_error(*steps) < 8 * torch.finfo(torch.bfloat16).eps


def test_a_plain_module_around_a_transformer(tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.body, self.head, self.device = inner.bert, inner.classifier, inner.device

        def can_generate(self):
            return False

        def forward(self, input_ids, attention_mask=None, labels=None):
            logits = self.head(self.body(input_ids, attention_mask).last_hidden_state)
            loss = None if labels is None else torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)
            return TokenClassifierOutput(loss=loss, logits=logits)

    model, rows = problem("tags")
    trainer = PadkitTrainer(Wrapper(model), arguments(tmp_path), train_dataset=rows, max_batch_tokens=45)
    assert_exact_steps(trainer, in_steps(rows, 4))
    assert trainer.predict(rows).label_ids[0].tolist()[: len(rows[0]["labels"])] == rows[0]["labels"]


def test_a_loss_that_is_no_mean_of_single_losses_warns(tmp_path):
    model, rows = problem("classes")
    model.register_forward_hook(lambda _, __, out: {**out, "loss": out.logits.std()} if "loss" in out else out)
    with pytest.warns(PadkitWarning, match="no weighted mean"):
        PadkitTrainer(model, arguments(tmp_path), train_dataset=rows).get_train_dataloader()
