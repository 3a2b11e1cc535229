"""What measuring and auditing a model cost: its first call, and the fixed cost of a later one.

Only public names are used, so that `--checkout` can measure any release.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    TrainerCallback,
)

from benchmarks import hybrids
from benchmarks.harness import Settings, now, padded_batch, print_figure, print_ratios, quiet_arguments, race
from hf_padkit import PadkitTrainer, generate, predict, score, unpad

GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
SHORT_INPUTS = [list(range(first, first + length)) for first, length in ((1100, 5), (1200, 12), (1300, 8), (1400, 3))]


def run(settings: Settings) -> None:
    for part in (passes, later_score, smallest_calls, training_step):
        part(settings)


def passes(settings: Settings) -> None:
    @torch.no_grad()
    def under_unpad(model: Any) -> None:
        unpad(model)
        model(**padded_batch(SHORT_INPUTS, model.device), use_cache=False)

    models = {
        "distilgpt2": partial(settings.model, AutoModelForCausalLM, GPT2),
        "MiniLM": partial(settings.model, AutoModel, MINILM),
        "LFM2": partial(hybrids.hybrid_model, settings, "LFM2"),
    }
    # Each call has the most passes that it may take on each model.
    calls: dict[str, tuple[Callable[[Any], object], dict[str, int | None]]] = {
        "score of one input": (lambda model: score(model, None, SHORT_INPUTS[:1]), {"distilgpt2": 3}),
        "score of four": (lambda model: score(model, None, SHORT_INPUTS), {"distilgpt2": 8, "LFM2": 12}),
        "predict of four": (
            lambda model: predict(model, None, SHORT_INPUTS),
            {"distilgpt2": 8, "MiniLM": 8, "LFM2": 12},
        ),
        "generate of 8 tokens": (
            lambda model: generate(model, None, SHORT_INPUTS, max_new_tokens=8, do_sample=False, eos_token_id=None),
            {"distilgpt2": 24, "LFM2": 45},
        ),
        "under unpad": (under_unpad, {"distilgpt2": 14, "MiniLM": 14, "LFM2": None}),
    }
    print("\nPasses of the model in a first call on short inputs")
    for title, (call, limits) in calls.items():
        for name, limit in limits.items():
            print_figure(f"{title}, {name}", _count_passes(models[name](), call), at_most=limit)


def _count_passes(model: Any, call: Callable[[Any], object]) -> int:
    """Count at the backbone's class, which sees copies of the model too. A hook would change what padkit does."""
    backbone, count = type(model.base_model), 0
    forward = backbone.forward

    @wraps(forward)
    def counted(*arguments: Any, **options: Any) -> Any:
        nonlocal count
        count += 1
        return forward(*arguments, **options)

    with patch.object(backbone, "forward", counted):
        call(model)
    return count


def later_score(settings: Settings) -> None:
    torch.manual_seed(0)
    layers = 2 if settings.small else 32
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=2048, **sizes))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    model.to(settings.device).eval()

    @torch.no_grad()
    def stock() -> list[float]:
        batch = padded_batch(SHORT_INPUTS, model.device)
        logprobs = model(**batch, use_cache=False).logits[:, :-1].log_softmax(-1)
        scored = logprobs.gather(2, batch["input_ids"][:, 1:, None])[..., 0]
        return (scored * batch["attention_mask"][:, 1:]).sum(1).tolist()

    def ours() -> list[float]:
        return [result.logprob for result in score(model, None, SHORT_INPUTS)]

    torch.testing.assert_close(ours(), stock(), atol=1e-3, rtol=0)
    seconds = race({"padkit": ours, "stock": stock}, 7 * settings.repeats)
    title = f"A later score of four short inputs; a Llama of {layers} layers of width 64, LoRA on all linear layers"
    print_ratios(title, seconds, {})
    print_figure("over the stock padded call", seconds["padkit"] / seconds["stock"], at_most=1.5)


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.starts.append(now())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(now())


def rows_after_one_beginning(settings: Settings, count: int, shared: int) -> list[dict[str, list[int]]]:
    """Return distilgpt2's rows of Dolly, each of up to 40 learnt tokens after the same `shared` ones."""
    tokenizer, texts = AutoTokenizer.from_pretrained(GPT2), settings.texts("dolly_5k.jsonl")
    stem = tokenizer(" ".join(texts[-60:]), truncation=True, max_length=shared)["input_ids"]
    ends = tokenizer(texts[:count], truncation=True, max_length=40)["input_ids"]
    return [{"input_ids": stem + end, "labels": [-100] * len(stem) + end} for end in ends]


def training_step(settings: Settings) -> None:
    model, rows = settings.model(AutoModelForCausalLM, GPT2, **NO_DROPOUT), rows_after_one_beginning(settings, 8, 260)
    with tempfile.TemporaryDirectory() as folder:
        # Every step holds the same rows. SGD has no state, which would make the stock part of the first step slower.
        steps = {"per_device_train_batch_size": len(rows), "num_train_epochs": 1 + settings.repeats, "optim": "sgd"}
        args, times = quiet_arguments(settings, folder, **steps), StepTimes()
        start = now()
        trainer = PadkitTrainer(model, args, train_dataset=rows, callbacks=[times])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    first, *later = (end - begin for begin, end in zip(times.starts, times.ends, strict=True))
    print("\nTraining distilgpt2 without dropout; steps of 8 rows after the same 260 tokens")
    print_figure("seconds before the first step", times.starts[0] - start)
    print_figure("seconds of the first step", first)
    print_figure("over a later one", first / statistics.median(later), at_most=1.25)


def smallest_calls(settings: Settings) -> None:
    """Show what a first call adds, and from which size on a later one beats the stock padded call."""
    model, tokenizer = settings.model(AutoModelForCausalLM, GPT2), AutoTokenizer.from_pretrained(GPT2)
    rows = tokenizer(settings.texts("sst2_dev.jsonl")[:8])["input_ids"]

    @torch.no_grad()
    def stock(rows: list[list[int]]) -> None:
        batch = padded_batch(rows, model.device)
        model(**batch, use_cache=False).logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])

    stock(rows)
    first, later = (race({"": partial(score, model, None, rows)}, 1, warm=True)[""] for _ in range(2))
    print("\nA first score of 8 SST-2 sentences with distilgpt2")
    print_figure("seconds more than a later one", first - later)
    for count in (1, 2, 8):
        ways = {"padkit": partial(score, model, None, rows[:count]), "stock": partial(stock, rows[:count])}
        print_ratios(f"A later score of {count}", race(ways, 3 * settings.repeats), {})
