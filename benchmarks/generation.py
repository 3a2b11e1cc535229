"""`generate` beside stock batches and Transformers' continuous batching."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks.harness import Settings, print_figure, print_ratios, race
from hf_padkit import generate

TARGETS = {"arrival order": 3, "sorted by length": 1.3, "generate_batch": 0.95}
NEW_TOKENS = 48

Tokens = list[list[int]]


def run(settings: Settings) -> None:
    texts = settings.texts("dolly_5k.jsonl")
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(texts[: 1024 if settings.on_gpu else 64], truncation=True, max_length=400)["input_ids"]
    _compare(settings, name, prompts, [*tokenizer.encode("."), tokenizer.eos_token_id])
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": text[:1500]}] for text in texts[: 512 if settings.on_gpu else 32]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    _compare(settings, name, prompts, [tokenizer.eos_token_id])


def _compare(settings: Settings, name: str, prompts: Tokens, ends: list[int]) -> None:
    model = settings.model(AutoModelForCausalLM, name)
    if settings.random_weights:  # such a model writes no full stops, so one token in 16 ends a row
        ends = list(range(0, model.config.vocab_size, 16))
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": ends, "pad_token_id": ends[-1]}
    in_batches = partial(_in_batches, model, prompts, options, 128 if settings.on_gpu else 16)
    ways = {
        "padkit": lambda: [result.token_ids for result in generate(model, None, prompts, **options)],
        "arrival order": partial(in_batches, list(range(len(prompts)))),
        "sorted by length": partial(in_batches, sorted(range(len(prompts)), key=lambda index: len(prompts[index]))),
        "generate_batch": partial(_continuously, model, prompts, options, settings.on_gpu),
    }
    generate(model, None, prompts[:2], **options)  # padkit measures each model once
    tokens: dict[str, Tokens] = {}

    def keeping_tokens(way: str) -> None:
        tokens[way] = ways[way]()

    seconds = race({way: partial(keeping_tokens, way) for way in ways}, settings.repeats)
    print_ratios(f"Generating with {name}: {len(prompts)} prompts, up to {NEW_TOKENS} tokens", seconds, TARGETS)
    for way in ("arrival order", "sorted by length"):
        assert tokens[way] == tokens["padkit"], f"padkit's tokens differ from those of {way}"
    differing = sum(ours != theirs for ours, theirs in zip(tokens["padkit"], tokens["generate_batch"], strict=True))
    print_figure("rows where generate_batch differs", differing)


def _in_batches(model: Any, prompts: Tokens, options: dict[str, Any], size: int, order: list[int]) -> Tokens:
    results, ends = {}, set(options["eos_token_id"])
    for first in range(0, len(order), size):
        rows = [prompts[index] for index in order[first : first + size]]
        width = max(map(len, rows))
        ids = torch.tensor([[options["pad_token_id"]] * (width - len(row)) + row for row in rows], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
        new = model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()
        for index, row in zip(order[first : first + size], new, strict=True):
            results[index] = row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)]
    return [results[index] for index in range(len(prompts))]


def _continuously(model: Any, prompts: Tokens, options: dict[str, Any], on_gpu: bool) -> Tokens:
    sizes = {"num_blocks": 1024, "max_batch_tokens": 4096} if on_gpu else {"num_blocks": 400, "max_batch_tokens": 512}
    tuned = ContinuousBatchingConfig(page_size=32, **sizes)
    outputs = model.generate_batch(
        prompts, GenerationConfig(**options), continuous_batching_config=tuned, progress_bar=False
    )
    return [output.generated_tokens for output in outputs.values()]
