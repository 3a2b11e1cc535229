"""`score` beside lm-eval's HFLM, and the memory of `predict(pooling="last")` on logits."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.harness import Settings, peak_bytes, print_figure, print_ratios, race
from hf_padkit import predict, score

MODEL = "distilbert/distilgpt2"
SHOTS, ANSWERS = 5, 4
QUESTION_WORDS, ANSWER_WORDS, TEXT_WORDS = 18, 3, 60
# For one CPU thread. A GPU gets 16 times as many.
WITH_THE_SAME_SHOTS, WITH_OTHER_SHOTS, TEXTS = 8, 2, 16
BATCH_SIZES, GPU_BATCH_SIZES = (1, 8), (16, 64)
VOCABULARY, ROWS, LENGTHS = 150_000, 8, (64, 512)

Pair = tuple[str, str]


def run(settings: Settings) -> None:
    try:
        import lm_eval  # noqa: F401
    except ImportError:
        print("\nscore beside HFLM: skipped, as it needs the extra lm-eval")
    else:
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        _beside_hflm(settings)
    _memory_of_last_logits(settings)


def _beside_hflm(settings: Settings) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), settings.model(AutoModelForCausalLM, MODEL)
    scale, sizes = (16, GPU_BATCH_SIZES) if settings.on_gpu else (1, BATCH_SIZES)
    words = cycle(text.split() for text in settings.texts("gsm8k_test.jsonl"))

    def question() -> str:
        return f"Question: {' '.join(next(words)[:QUESTION_WORDS])}\nAnswer:"

    def answer() -> str:
        return " " + " ".join(next(words)[-ANSWER_WORDS:])

    def shots() -> str:
        return "".join(f"{question()}{answer()}\n\n" for _ in range(SHOTS))

    def choices(contexts: list[str]) -> list[Pair]:
        return [(context, answer()) for context in contexts for _ in range(ANSWERS)]

    compare = partial(_compare, model, tokenizer)
    repeats = settings.repeats
    pairs = choices([shots() + question() for _ in range(WITH_OTHER_SHOTS * scale)])
    best = compare(f"{len(pairs)} answers, {SHOTS} other shots for each question", pairs, sizes, repeats, 3.5)
    # To HFLM this is the same work, so its best batch size is too.
    same = shots()
    pairs = choices([same + question() for _ in range(WITH_THE_SAME_SHOTS * scale)])
    compare(f"{len(pairs)} answers, the same {SHOTS} shots", pairs, [best], repeats, 15)
    pairs = [("", " ".join(next(words)[:TEXT_WORDS])) for _ in range(TEXTS * scale)]
    compare(f"{len(pairs)} plain texts", pairs, sizes, settings.repeats, 1)


def _compare(
    model: Any, tokenizer: Any, title: str, pairs: list[Pair], sizes: Sequence[int], repeats: int, target: float
) -> int:
    """Gives HFLM's best batch size."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    requests = [Instance("loglikelihood", {}, pair, number) for number, pair in enumerate(pairs)]
    # HFLM begins a text without a context with the EOS.
    inputs = [pair if pair[0] else tokenizer.eos_token + pair[1] for pair in pairs]
    logprobs: dict[str, list[float]] = {}

    def ours() -> None:
        logprobs["padkit"] = [one.logprob for one in score(model, tokenizer, inputs)]

    def theirs(lm: HFLM) -> None:
        logprobs["HFLM"] = [logprob for logprob, _ in lm.loglikelihood(requests, disable_tqdm=True)]

    peers = {f"HFLM, batches of {size}": HFLM(pretrained=model, tokenizer=tokenizer, batch_size=size) for size in sizes}
    score(model, tokenizer, inputs[:2])  # padkit measures each model once
    next(iter(peers.values())).loglikelihood(requests[:1], disable_tqdm=True)
    seconds = race({"padkit": ours} | {name: partial(theirs, lm) for name, lm in peers.items()}, repeats, warm=True)
    best = min(peers, key=seconds.__getitem__)
    print_ratios(f"Scoring with {MODEL}: {title}", seconds, {best: target})
    torch.testing.assert_close(logprobs["padkit"], logprobs["HFLM"], atol=1e-3, rtol=1e-4)
    return int(peers[best].batch_size)


def _memory_of_last_logits(settings: Settings) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).to(settings.device).eval()
    print(f'\nPeak memory of predict(pooling="last") on logits, in one pass, with a vocabulary of {VOCABULARY:,}')
    peaks = []
    for length in LENGTHS:
        rows = torch.randint(VOCABULARY, (ROWS, length)).tolist()
        call = partial(predict, model, None, rows, pooling="last", max_batch_tokens=ROWS * length)
        call()  # the probe's memory is not the call's
        peaks.append(peak_bytes(call))
        print_figure(f"MiB at {ROWS * length:,} tokens", peaks[-1] / 2**20)
    all_logits = ROWS * (LENGTHS[1] - LENGTHS[0]) * VOCABULARY * 4
    print_figure("growth, as a share of all logits'", (peaks[1] - peaks[0]) / all_logits, at_most=0.05)
