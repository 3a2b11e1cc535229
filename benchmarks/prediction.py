"""`predict` beside the usual loops over batches of 32."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import Settings, print_figure, print_ratios, race
from hf_padkit import predict


def run(settings: Settings) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), settings.model(AutoModel, name)
    texts = settings.texts("medquad_qtype.jsonl")[: None if settings.on_gpu else 96]
    in_batches = partial(_in_batches, model, tokenizer, texts)
    ways = {
        "padkit": lambda: torch.stack(
            predict(model, tokenizer, texts, output="hidden_states", pooling="mean", truncation=True)
        ),
        "arrival order": partial(in_batches, list(range(len(texts)))),
        "sorted by characters": partial(in_batches, sorted(range(len(texts)), key=lambda index: len(texts[index]))),
    }
    predict(model, tokenizer, texts[:2], truncation=True)  # padkit measures each model once
    in_batches([0, 1])
    vectors: dict[str, torch.Tensor] = {}

    def keeping_vectors(way: str) -> None:
        vectors[way] = ways[way]()

    seconds = race({way: partial(keeping_vectors, way) for way in ways}, settings.repeats, warm=True)
    print_ratios(
        f"Embedding {len(texts)} texts with {name}", seconds, {"arrival order": 2, "sorted by characters": 1.3}
    )
    torch.testing.assert_close(vectors["padkit"], vectors["arrival order"], atol=1e-4, rtol=0)
    if settings.data.is_dir() and not settings.random_weights:
        _sentiment(settings)


@torch.no_grad()
def _in_batches(model: Any, tokenizer: Any, texts: list[str], order: list[int], size: int = 32) -> torch.Tensor:
    vectors = torch.empty(len(texts), model.config.hidden_size)
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        mask = batch.to(model.device)["attention_mask"][..., None]
        vectors[rows] = ((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).float().cpu()
    return vectors


def _sentiment(settings: Settings) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = AutoTokenizer.from_pretrained(name), settings.model(AutoModelForSequenceClassification, name)
    rows = settings.rows("sst2_dev.jsonl")
    for budget in (128, None, 16384):
        logits = predict(model, tokenizer, [row["text"] for row in rows], max_batch_tokens=budget)
        right = sum(int(one.argmax()) == row["label"] for one, row in zip(logits, rows, strict=True))
        print_figure(f"SST-2 right of {len(rows)}, budget {budget}", right)
