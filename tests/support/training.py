"""Tiny training problems, and the step that one unpadded batch of their rows would take."""

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback, TrainingArguments

from tests.support.zoo import tiny_model, token_rows

NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "t5": {"dropout_rate": 0.0},
    "fnet": {"hidden_dropout_prob": 0.0},
    "bart": {"dropout": 0.0},
}
PROBLEMS = {
    "llama": ("llama", "causal_lm", {}),
    "gpt2": ("gpt2", "causal_lm", {}),
    "mamba": ("mamba", "causal_lm", {}),
    "masked_lm": ("bert", "masked_lm", {}),
    "seq2seq": ("t5", "seq2seq", {}),
    "classes": ("bert", "seq_cls", {"num_labels": 3}),
    "leaky_classes": ("fnet", "seq_cls", {"num_labels": 3}),
    "regression": ("bert", "seq_cls", {"num_labels": 1}),
    "multi_label": ("bert", "seq_cls", {"num_labels": 3, "problem_type": "multi_label_classification"}),
    "tags": ("bert", "token_cls", {"num_labels": 5}),
    "answers": ("bert", "qa", {"num_labels": 2}),
    "choices": ("bert", "multiple_choice", {}),
}


def problem(name, count=11, **changes):
    """A model without dropout, and labelled rows of very different lengths."""
    model_type, head, settings = PROBLEMS[name]
    model = tiny_model(model_type, head, **NO_DROPOUT.get(model_type, {}) | settings | changes)
    random = np.random.default_rng(0)
    rows = [{"input_ids": ids} for ids in token_rows(random.choice([3, 4, 7, 12, 19, 40], count).tolist())]
    for number, row in enumerate(rows):
        ids, size = row["input_ids"], len(row["input_ids"])
        if head in ("causal_lm", "masked_lm", "token_cls"):
            labels = random.integers(5, size=size) if head == "token_cls" else np.array(ids)
            hidden = random.random(size) < 0.4
            hidden[-1] = False
            row["labels"] = np.where(hidden | (number == 2), -100, labels).tolist()  # row 2 has no label at all
        elif head == "seq2seq":
            row["labels"] = token_rows([random.integers(1, 9)], seed=number)[0]
        elif head == "qa":
            row["start_positions"], row["end_positions"] = sorted(random.integers(size, size=2).tolist())
        elif head == "multiple_choice":
            row["input_ids"], row["labels"] = token_rows([size] * 2, seed=number), number % 2
        elif name == "multi_label":
            row["labels"] = random.integers(2, size=3).astype(float).tolist()
        else:
            row["labels"] = float(random.normal()) if name == "regression" else number % 3
    return model, rows


def loss_of_one_batch(model, rows, smoothing=0.0):
    """The loss that one unpadded batch would have, from the logits of each row alone."""
    total, items = 0, 0
    for row in rows:
        inputs = {name: torch.tensor([value], device=model.device) for name, value in row.items()}
        labels = inputs.get("labels")
        if labels is None or labels.is_floating_point():
            total, items = total + model(**inputs).loss, items + 1
            continue
        logits = model(**inputs).logits
        if model.can_generate() and not model.config.is_encoder_decoder:
            scored = min(logits.shape[1] - 1, labels.shape[1])  # a virtual token predicts the first label too
            logits, labels = logits[:, -scored - 1 : -1], labels[:, -scored:]
        total = total + torch.nn.functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), reduction="sum", label_smoothing=smoothing
        )
        items += int((labels != -100).sum())
    return total / items


def gradient_of(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten().cpu() for w in weights])


def relative_error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(gradient_of(model))


def arguments(folder, kind=TrainingArguments, **changes):
    """By default the rows are taken in order and the weights never move, so that every step can be checked."""
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 0.0,
        "optim": "sgd",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **settings | changes)


def assert_exact_steps(trainer, steps, smoothing=0.0, bound=1e-4):
    """Trains, and compares each step's gradient and logged loss with those of one batch of `steps[i]`."""
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    for rows, gradient, logged_loss in zip(steps, gradients.steps, logged, strict=True):
        trainer.model.zero_grad()
        loss = loss_of_one_batch(trainer.model, rows, smoothing)
        loss.backward()
        assert relative_error(gradient, gradient_of(trainer.model)) < bound
        assert abs(logged_loss - loss.item()) < bound * max(1, loss.item())


def in_steps(rows, size):
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def record_batches(model):
    """A list that receives the keyword arguments of each training pass."""
    seen = []
    model.register_forward_pre_hook(lambda m, _, inputs: seen.append(inputs) if m.training else None, with_kwargs=True)
    return seen


def steps_of(trainer):
    """Trains, and returns the gradients of all steps, end to end."""
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    return torch.cat(gradients.steps)


def class_weighted(outputs, labels, num_items_in_batch=None):
    """The last class counts six times."""
    logits = outputs["logits"].flatten(0, -2)
    weights = torch.ones(logits.shape[-1])
    weights[-1] = 6
    return torch.nn.functional.cross_entropy(logits, labels.flatten(), weight=weights)


def numeral_tokenizer(**options):
    """The words "10" to "99" are those ids. Its chat template marks the assistant's tokens."""
    vocabulary = {"<pad>": 0, "<unk>": 1, "<eos>": 2} | {str(number): number for number in range(3, 100)}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", **options)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}4 {% generation %}{{ m.content }} <eos>"
        "{% endgeneration %} {% else %}3 {{ m.content }} {% endif %}{% endfor %}"
        "{% if add_generation_prompt %}4 {% endif %}"
    )
    return tokenizer


def completions(count=8):
    texts = [" ".join(map(str, ids)) for ids in token_rows([1 + number * 5 % 13 for number in range(2 * count)])]
    return [{"prompt": prompt, "completion": f" {answer}"} for prompt, answer in in_steps(texts, 2)]


def rows_that_begin_alike(count):
    """Two levels of shared beginnings. Some rows learn the shared tokens too, and the fourth is the first again."""
    stem, *parts = token_rows([20, 5, 6, *(1 + number % 4 for number in range(count))], seed=4)
    rows = [stem + parts[number % 2] + end for number, end in enumerate(parts[2:])]
    rows[3] = rows[0]
    return [{"input_ids": ids, "labels": [-100] * (at % 3 * 11) + ids[at % 3 * 11 :]} for at, ids in enumerate(rows)]
