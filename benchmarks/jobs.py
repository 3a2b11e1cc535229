"""Whole inference jobs: two pipelines and labelling with `choose`, each beside its stock counterpart."""

import random
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from benchmarks.harness import Settings, print_ratios, race
from hf_padkit import choose, unpad

GPT2 = "distilbert/distilgpt2"


def run(settings: Settings) -> None:
    for job in (_choosing, _classification_pipeline, _generation_pipeline):
        job(settings)


def _cut(tokenizer: Any, text: str, tokens: int) -> str:
    return str(tokenizer.decode(tokenizer(text, verbose=False)["input_ids"][:tokens]))


def _pipelines(settings: Settings, task: str, auto_class: Any, name: str, **options: Any) -> list[Any]:
    """Gives a stock pipeline, and one under `unpad`."""
    model, tokenizer = settings.model(auto_class, name), AutoTokenizer.from_pretrained(name, **options)
    pipes = [pipeline(task, model=model, tokenizer=tokenizer, device=settings.device) for _ in range(2)]
    unpad(pipes[1])
    return pipes


def _generation_pipeline(settings: Settings) -> None:
    padding = {"pad_token": "<|endoftext|>", "padding_side": "left"}
    stock, ours = _pipelines(settings, "text-generation", AutoModelForCausalLM, GPT2, **padding)
    prompts = [_cut(stock.tokenizer, text, 200) for text in settings.texts("dolly_5k.jsonl")[:16]]
    options = {"do_sample": False, "max_new_tokens": 32, "eos_token_id": stock.tokenizer.convert_tokens_to_ids(".")}
    texts = {}

    def answer(pipe: Any, size: int, count: int | None = None) -> None:
        texts[pipe is ours, size] = pipe(prompts[:count], batch_size=size, **options)

    answer(stock, 2, 2)
    answer(ours, 16)
    ways = {f"stock, batch size {size}": partial(answer, stock, size) for size in (1, 4, 16)}
    seconds = race({"padkit": partial(answer, ours, 16)} | ways, settings.repeats, warm=True)
    print_ratios("The text-generation pipeline, 16 prompts", seconds, {min(ways, key=seconds.__getitem__): 3})
    assert texts[True, 16] == texts[False, 1]


def _classification_pipeline(settings: Settings) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    stock, ours = _pipelines(settings, "text-classification", AutoModelForSequenceClassification, name)
    texts = random.Random(0).sample([row["text"] for row in settings.rows("medquad_qtype.jsonl")], 32)
    options = {"batch_size": 8, "truncation": True, "max_length": 256}
    for pipe in (stock, ours):
        pipe(texts[:8], **options)
    ways = {"padkit": partial(ours, texts, **options), "stock": partial(stock, texts, **options)}
    ways["stock, sorted by length"] = partial(stock, sorted(texts, key=len), **options)
    print_ratios("The classification pipeline, 32 texts", race(ways, settings.repeats, warm=True), {})


def _choosing(settings: Settings) -> None:
    model = settings.model(AutoModelForCausalLM, GPT2)
    tokenizer = AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>", padding_side="left")
    instruction = _cut(tokenizer, max(settings.texts("dolly_5k.jsonl"), key=len), 200)
    prompts = [f"{instruction}\n{text}\nIt was" for text in settings.texts("sst2_dev.jsonl")[:32]]
    labels = [" great", " good", " bad", " terrible"]
    ids = [tokenizer(label)["input_ids"][0] for label in labels]

    @torch.no_grad()
    def padded() -> list[int]:
        chosen = []
        for first in range(0, len(prompts), 16):
            batch = tokenizer(prompts[first : first + 16], padding=True, return_tensors="pt").to(model.device)
            positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            logits = model(**batch, position_ids=positions, logits_to_keep=1, use_cache=False).logits
            chosen += logits[:, -1, ids].argmax(1).tolist()
        return chosen

    ways = {"padkit": lambda: [one.index for one in choose(model, tokenizer, prompts, labels)], "padded": padded}
    assert ways["padkit"]() == padded()
    print_ratios("choose among 4 labels, 32 prompts", race(ways, settings.repeats, warm=True), {"padded": 7})
