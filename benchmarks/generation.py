"""`generate` beside stock batches and Transformers' continuous batching."""

import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from benchmarks.harness import Settings, print_figure, print_ratios, race
from hf_padkit import generate

TARGETS = {"arrival order": 3, "sorted by length": 1.3}
NEW_TOKENS = 32

Tokens = list[list[int]]


def run(settings: Settings) -> None:
    texts = settings.texts("dolly_5k.jsonl")
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(texts[: 1024 if settings.on_gpu else 32], truncation=True, max_length=200)["input_ids"]
    _compare(settings, name, prompts, [*tokenizer.encode("."), tokenizer.eos_token_id], 1.25)
    _samples(settings, name, tokenizer(" ".join(texts[:200]), verbose=False)["input_ids"])
    translation(settings)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": text[:800]}] for text in texts[: 512 if settings.on_gpu else 16]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    _compare(settings, name, prompts, [tokenizer.eos_token_id], 2.1)


def _compare(settings: Settings, name: str, prompts: Tokens, ends: list[int], target: float) -> None:
    model = settings.model(AutoModelForCausalLM, name)
    if settings.random_weights:  # such a model writes no full stops, so one token in 16 ends a row
        ends = list(range(0, model.config.vocab_size, 16))
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": ends, "pad_token_id": ends[-1]}
    in_batches = partial(_in_batches, model, prompts, options, 128 if settings.on_gpu else 8)
    # Its manager persists, and keeps its own attention on the model. Shared blocks would remember the run before.
    by_generate_batch = partial(
        continuously, deepcopy(model), options=options, on_gpu=settings.on_gpu, allow_block_sharing=False
    )
    ways = {
        "padkit": lambda: [result.token_ids for result in generate(model, None, prompts, **options)],
        "arrival order": partial(in_batches, list(range(len(prompts)))),
        "sorted by length": partial(in_batches, sorted(range(len(prompts)), key=lambda index: len(prompts[index]))),
        "generate_batch": partial(by_generate_batch, prompts),
    }
    if name.endswith("gpt2"):  # whose prompts share nothing
        ways["bitwise=True"] = lambda: generate(model, None, prompts, bitwise=True, **options)
    few, brief = sorted(prompts, key=len)[:2], options | {"max_new_tokens": 2}
    generate(model, None, few, **brief)  # padkit measures each model once
    if "bitwise=True" in ways:  # and each size of a product, when it first comes up
        ways["bitwise=True"]()
    _in_batches(model, few, brief, 2, [0, 1])
    by_generate_batch(prompts)  # its manager is sized for good by the first call
    tokens: dict[str, Tokens] = {}

    def keeping_tokens(way: str) -> None:
        tokens[way] = ways[way]()

    seconds = race({way: partial(keeping_tokens, way) for way in ways}, settings.repeats, warm=True)
    to_the_bit, targets = seconds.pop("bitwise=True", None), TARGETS | {"generate_batch": target}
    print_ratios(f"Generating with {name}: {len(prompts)} prompts, up to {NEW_TOKENS} tokens", seconds, targets)
    for way in ("arrival order", "sorted by length"):
        assert tokens[way] == tokens["padkit"], f"padkit's tokens differ from those of {way}"
    differing = sum(ours != theirs for ours, theirs in zip(tokens["padkit"], tokens["generate_batch"], strict=True))
    print_figure("rows where generate_batch differs", differing)
    if to_the_bit:
        print_figure("time with bitwise=True over without", to_the_bit / seconds["padkit"], at_most=1.15)
    if not settings.on_gpu:
        print_figure("share of the time in matrix products", _share_of_products(ways["padkit"]))


def _share_of_products(call: Callable[[], object]) -> float:
    spent = 0.0

    def timed(product: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal spent
        start, result = time.perf_counter(), product(*arguments, **options)
        spent += time.perf_counter() - start
        return result

    linear, addmm = partial(timed, torch.nn.functional.linear), partial(timed, torch.addmm)
    with patch("torch.nn.functional.linear", linear), patch("torch.addmm", addmm):
        seconds = race({"padkit": call}, 1, warm=True)["padkit"]
    return spent / seconds


def _samples(settings: Settings, name: str, ids: list[int]) -> None:
    model, prompts = settings.model(AutoModelForCausalLM, name), [ids[at : at + 200] for at in range(0, 400, 200)]
    options = {"do_sample": True, "num_return_sequences": 8, "pad_token_id": 0, "eos_token_id": None}

    def ways(prompts: Tokens, count: int) -> dict[str, Callable[[], object]]:
        batch, own = torch.tensor(prompts, device=model.device), options | {"max_new_tokens": count}
        return {
            "padkit": partial(generate, model, None, prompts, seed=0, **own),
            "num_return_sequences": partial(model.generate, batch, attention_mask=torch.ones_like(batch), **own),
        }

    race(ways([ids[:4], ids[4:8]], 2), 1, warm=True)
    seconds = race(ways(prompts, 32), settings.repeats, warm=True)
    print_ratios("8 samples of 32 tokens for each of 2 prompts of 200", seconds, {"num_return_sequences": 3.5})


def translation(settings: Settings) -> None:
    """It counts the positions that an encoder-decoder's decoder computes."""
    name, rows = "google/flan-t5-small", settings.rows("ntrex_en_de.jsonl")[:64]
    tokenizer, model = AutoTokenizer.from_pretrained(name), settings.model(AutoModelForSeq2SeqLM, name)
    sources = [row.get("source") or row.get("prompt") or row["text"] for row in rows]
    prompts, computed = [f"translate English to German: {source}" for source in sources], []
    # This counts the audit's passes too, which a hook brings about in every call.
    model.lm_head.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[:2].numel()))
    generate(model, tokenizer, prompts[:2], max_new_tokens=2)  # padkit measures each model once
    computed.clear()
    needed = sum(len(result.token_ids) for result in generate(model, tokenizer, prompts, max_new_tokens=128))
    print(f"\nTranslating {len(prompts)} sentences with {name}")
    print_figure("decoder's positions over those needed", sum(computed) / needed, at_most=1.1)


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


def continuously(model: Any, prompts: Tokens, options: dict[str, Any], on_gpu: bool, **changes: Any) -> Tokens:
    sizes = {"num_blocks": 1024, "max_batch_tokens": 4096} if on_gpu else {"num_blocks": 400, "max_batch_tokens": 512}
    tuned = ContinuousBatchingConfig(page_size=32, **sizes, **changes)
    outputs = model.generate_batch(
        prompts, GenerationConfig(**options), continuous_batching_config=tuned, persistent_manager=True
    )
    return [output.generated_tokens for output in outputs.values()]
