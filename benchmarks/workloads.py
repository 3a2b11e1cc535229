"""padkit's side of the benchmarks, each cut to a few seconds on one CPU thread, for `benchmarks.versions`.

Each function prepares its work and returns the call to time. Only public names are used, so any release can run them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.trainer_callback import PrinterCallback

from benchmarks import hybrids
from benchmarks.attention import small_llama
from benchmarks.first_calls import GPT2, MINILM, NO_DROPOUT, rows_after_one_beginning
from benchmarks.generation import Tokens
from benchmarks.harness import Settings, padded_batch, quiet_arguments
from hf_padkit import PadkitTrainer, generate, predict, score, unpad

Call = Callable[[], object]


def _dolly(settings: Settings, count: int, limit: int) -> Tokens:
    texts = settings.texts("dolly_5k.jsonl")[:count]
    return AutoTokenizer.from_pretrained(GPT2)(texts, truncation=True, max_length=limit)["input_ids"]


def _after_one_beginning(settings: Settings, count: int, shared: int) -> Tokens:
    return [row["input_ids"] for row in rows_after_one_beginning(settings, count, shared)]


def _for_a_small_vocabulary(rows: Tokens) -> Tokens:
    return [[1 + token % (hybrids.VOCABULARY - 1) for token in ids] for ids in rows]


def _gpt2(settings: Settings, **changes: Any) -> Any:
    return settings.model(AutoModelForCausalLM, GPT2, **changes)


def _epoch(settings: Settings, folder: str, model: Any, rows: list[dict[str, Any]]) -> Call:
    args = quiet_arguments(settings, folder, per_device_train_batch_size=8, gradient_accumulation_steps=2)
    trainer = PadkitTrainer(model, args, train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    return trainer.train


def train_a_small_llama(settings: Settings, folder: str) -> Call:
    rows = [{"input_ids": ids} for ids in _for_a_small_vocabulary(_dolly(settings, 64, 512))]
    return _epoch(settings, folder, small_llama(settings), rows)


def train_after_one_beginning(settings: Settings, folder: str) -> Call:
    return _epoch(settings, folder, _gpt2(settings, **NO_DROPOUT), rows_after_one_beginning(settings, 8, 200))


def train_a_classifier(settings: Settings, folder: str) -> Call:
    texts = settings.texts("medquad_qtype.jsonl")[:16]
    encoded = AutoTokenizer.from_pretrained(MINILM)(texts, truncation=True, max_length=128)["input_ids"]
    rows = [{"input_ids": ids, "labels": number % 2} for number, ids in enumerate(encoded)]
    return _epoch(settings, folder, settings.model(AutoModelForSequenceClassification, MINILM), rows)


def _generating(model: Any, prompts: Tokens, **options: Any) -> Call:
    """Rows end at different steps, as they do at an end token, and whatever a release samples."""
    rows = [{"input_ids": ids, "max_new_tokens": 4 + number * 7 % 21} for number, ids in enumerate(prompts)]
    return partial(generate, model, None, rows, eos_token_id=None, pad_token_id=0, **options)


def generate_greedily(settings: Settings, _: str, **options: Any) -> Call:
    return _generating(_gpt2(settings), _dolly(settings, 16, 120), do_sample=False, **options)


def generate_samples(settings: Settings, _: str) -> Call:
    prompts = _after_one_beginning(settings, 3, 150)
    return _generating(_gpt2(settings), prompts, do_sample=True, num_return_sequences=8, seed=0)


def generate_with_a_hybrid(settings: Settings, _: str) -> Call:
    prompts = _for_a_small_vocabulary(_after_one_beginning(settings, 16, 300))
    return _generating(hybrids.hybrid_model(settings, "LFM2"), prompts, do_sample=False)


def score_after_the_same_shots(settings: Settings, _: str) -> Call:
    contexts = _after_one_beginning(settings, 12, 200)
    pairs = [(context, answer) for context in contexts for answer in _dolly(settings, 4, 4)]
    return partial(score, _gpt2(settings), None, pairs)


def score_plain_texts(settings: Settings, _: str) -> Call:
    return partial(score, _gpt2(settings), None, _dolly(settings, 16, 100))


def score_with_a_hybrid(settings: Settings, _: str) -> Call:
    return hybrids.few_shot_scoring(settings, "LFM2").ways["padkit"]


def embed(settings: Settings, _: str) -> Call:
    model, tokenizer = settings.model(AutoModel, MINILM), AutoTokenizer.from_pretrained(MINILM)
    texts = settings.texts("medquad_qtype.jsonl")[:32]
    return partial(predict, model, tokenizer, texts, output="hidden_states", pooling="mean", truncation=True)


def _forward_and_backward(model: Any, rows: Tokens) -> Call:
    unpad(model.train())
    batch = padded_batch(rows, model.device)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return lambda: model(**batch, labels=labels, use_cache=False).loss.backward()


def unpad_a_step(settings: Settings, _: str) -> Call:
    return _forward_and_backward(_gpt2(settings), _dolly(settings, 6, 100))


def unpad_a_step_of_a_hybrid(settings: Settings, _: str) -> Call:
    rows = _for_a_small_vocabulary(_after_one_beginning(settings, 4, 200))
    return _forward_and_backward(hybrids.hybrid_model(settings, "LFM2"), rows)


def unpad_without_padding(settings: Settings, _: str) -> Call:
    unpad(model := _gpt2(settings))
    batch = padded_batch(torch.randint(1, 50_000, (4, 32)).tolist(), model.device)
    return torch.no_grad()(lambda: [model(**batch, use_cache=False) for _ in range(4)])


WORKLOADS: dict[str, Callable[[Settings, str], Call]] = {
    "training: the small Llama": train_a_small_llama,
    "training: distilgpt2 after one beginning": train_after_one_beginning,
    "training: a MiniLM classifier": train_a_classifier,
    "generation: distilgpt2, greedy": generate_greedily,
    "generation: the same, bitwise": partial(generate_greedily, bitwise=True),
    "generation: 8 samples for each prompt": generate_samples,
    "generation: LFM2 after a system prompt": generate_with_a_hybrid,
    "scoring: distilgpt2 after the same shots": score_after_the_same_shots,
    "scoring: distilgpt2 on plain texts": score_plain_texts,
    "scoring: LFM2 after the same shots": score_with_a_hybrid,
    "prediction: MiniLM embeddings": embed,
    "unpad: distilgpt2, forward and backward": unpad_a_step,
    "unpad: LFM2, forward and backward": unpad_a_step_of_a_hybrid,
    "unpad: distilgpt2 without padding": unpad_without_padding,
}
