"""The stock Trainer with UnifiedCollator."""

import pytest
import torch
import transformers
from datasets import Dataset

from hf_padkit import UnifiedCollator, encode
from tests.support.collating import decoder_tokenizer, state_of
from tests.support.zoo import tiny_model

TEXTS = ["The baker opened the door.", "It rained all week in the hills, and nobody came."]
TAGGED = [{"tokens": ["Ada", "Lovelace", "wrote"], "tags": [1, 2, 0]}, {"tokens": ["Hello"], "tags": [0]}]


def train(model, collator, rows, folder, **settings):
    """The loss of each of three steps on one batch."""
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=2, logging_steps=1, use_cpu=True, disable_tqdm=True,
        **{"save_strategy": "no", "report_to": "none", "optim": "sgd", "learning_rate": 0.01} | settings,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "head", "task", "rows"),
    [
        ("distilbert/distilgpt2", "CausalLM", "causal_lm", [{"text": text} for text in TEXTS]),
        ("distilbert/distilbert-base-uncased", "SequenceClassification", None,
         [{"text": text, "label": label} for label, text in enumerate(TEXTS)]),
        ("dslim/bert-base-NER", "TokenClassification", None, TAGGED),
        ("google-t5/t5-small", "Seq2SeqLM", None,
         [{"source": TEXTS[0], "target": TEXTS[1]}, {"source": TEXTS[1], "target": "Regen."}]),
    ],
    ids=["distilgpt2", "distilbert", "bert tagger", "t5-small"],
)  # fmt: skip
@pytest.mark.slow
def test_pretrained_models_train(name, head, task, rows, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name)
    state, dataset = state_of(tokenizer), encode(Dataset.from_list(rows), tokenizer, task=task)

    def loss_alone():
        singles = [{key: torch.tensor([cell]) for key, cell in row.items()} for row in dataset]
        counts = [(row["labels"] != -100).sum() - int(task == "causal_lm") for row in singles]
        with torch.no_grad():
            return sum(model.eval()(**row).loss * n for row, n in zip(singles, counts, strict=True)) / sum(counts)

    before = loss_alone()
    torch.testing.assert_close(model(**UnifiedCollator(tokenizer)(list(dataset))).loss, before, rtol=1e-5, atol=1e-5)
    train(model, UnifiedCollator(tokenizer), dataset, tmp_path)
    assert loss_alone() < before
    assert state_of(tokenizer) == state


def test_raw_rows_train_alike_padded_and_padding_free(tmp_path):
    tokenizer = decoder_tokenizer()
    rows = Dataset.from_list([{"id": "a", "prompt": "Answer:", "completion": text} for text in TEXTS])
    losses = []
    for padding_free in (False, True):
        model = tiny_model("llama", attention="padkit", vocab_size=len(tokenizer))
        collator = UnifiedCollator(tokenizer, model=model, padding_free=padding_free)
        losses.append(train(model, collator, rows, tmp_path, remove_unused_columns=False, save_strategy="steps"))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint-3").pad_token is None
