"""Hybrids, which allow no flat row and no prefix tree: `score`, `unpad` and `generate` beside stock batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.generation import NEW_TOKENS, Tokens, _in_batches
from benchmarks.harness import Settings, now, padded_batch, print_figure, print_ratios, race
from hf_padkit import generate, score, unpad

VOCABULARY = 4096
CONFIGS: dict[str, dict[str, Any]] = {
    "LFM2": {"model_type": "lfm2", "intermediate_size": 6656, "layer_types": ["conv", "conv", "full_attention"]},
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
}


@dataclass(frozen=True)
class Contest:
    title: str
    ways: dict[str, Callable[[], list[Any]]]
    """padkit's call on a fresh model, and then its peer's."""
    target: float


def run(settings: Settings) -> None:
    for contest in contests(settings):
        _compare(settings, contest)


def contests(settings: Settings) -> Iterator[Contest]:
    for name, target in (("LFM2", 1.7), ("Qwen3.5", 1.5)):
        yield few_shot_scoring(settings, name)
        if contest := preference_pairs(settings, name, target):
            yield contest
    yield generation(settings)


def few_shot_scoring(settings: Settings, name: str) -> Contest:
    model, rows = hybrid_model(settings, name), settings.rows("gsm8k_test.jsonl")[:15]
    texts = [(f"Question: {row.get('prompt') or row['text']}\nAnswer:", row.get("completion", " So.")) for row in rows]
    texts.sort(key=lambda pair: -len(pair[0] + pair[1]))
    texts = texts[::-1]  # the shortest are the shots
    shots = "".join(f"{question} {answer}\n\n" for question, answer in texts[:3])
    contexts, answers = (
        token_ids([shots + question for question, _ in texts[3:6]]),
        token_ids([one for _, one in texts[3:]]),
    )
    pairs = [(contexts[at // 4], answer[-16:]) for at, answer in enumerate(answers)]

    @torch.no_grad()
    def stock() -> list[float]:
        """Rows this long gain nothing from a batch on a CPU."""
        results = []
        for context, answer in pairs:
            ids = torch.tensor([context + answer[:-1]], device=model.device)
            logits = model(ids, logits_to_keep=len(answer), use_cache=False).logits[0]
            results.append(logits.log_softmax(-1)[range(len(answer)), answer].sum().item())
        return results

    ways = {"padkit": lambda: [one.logprob for one in score(model, None, pairs)], "each alone": stock}
    if find_spec("lm_eval"):
        ways["HFLM, batches of 4"] = partial(_by_hflm, model, pairs, 4)  # with batches of 1 it runs each alone
    tokens = sum(len(context) + len(answer) for context, answer in pairs)
    return Contest(f"Scoring 4 answers to 3 questions after 3 shots with {name}: {tokens} tokens", ways, 6)


def _by_hflm(model: Any, pairs: list[tuple[list[int], list[int]]], batch_size: int) -> list[float]:
    from lm_eval.models.huggingface import HFLM

    lm = HFLM(model, tokenizer=AutoTokenizer.from_pretrained("distilbert/distilgpt2"), batch_size=batch_size)
    return [logprob for logprob, _ in lm._loglikelihood_tokens([(None, *pair) for pair in pairs], disable_tqdm=True)]


def preference_pairs(settings: Settings, name: str, target: float) -> Contest | None:
    chats = [row["messages"] for row in settings.rows("mathdial_chat.jsonl") if len(row.get("messages", ())) > 2]
    if len(chats) < 4:
        print(f"\nPreference pairs with {name}: skipped, since the rows have no `messages`")
        return None
    prompts = token_ids([" ".join(message["content"] for message in chat) for chat in chats[:3]])
    replies = token_ids([chat[-2]["content"] for chat in chats[:4]])
    rows = [prompt[:200] + reply for prompt, pair in zip(prompts, pairwise(replies), strict=True) for reply in pair]
    batch = padded_batch(rows, torch.device(settings.device))
    ids = batch["input_ids"]
    batch["labels"] = ids.masked_fill(ids == 0, -100)

    def step(model: Any) -> list[float]:
        model.zero_grad()
        (loss := model(**batch, use_cache=False).loss).backward()
        return [loss.item()]

    ours, stock = (hybrid_model(settings, name).train() for _ in range(2))
    unpad(ours)
    ways = {"padkit": partial(step, ours), "the padded batch": partial(step, stock)}
    return Contest(f"Forward and backward on 3 pairs under unpad with {name}: {ids.numel()} slots", ways, target)


def generation(settings: Settings) -> Contest:
    model, texts = hybrid_model(settings, "LFM2"), settings.texts("dolly_5k.jsonl")
    [system] = token_ids([" ".join(texts[-50:])])
    prompts = [system[:300] + ids[:200] for ids in token_ids(texts[:16])]
    limits = [4 + 28 * (number * 13 % 16) // 15 for number in range(len(prompts))]
    rows = [{"input_ids": ids, "max_new_tokens": most} for ids, most in zip(prompts, limits, strict=True)]
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": [0], "pad_token_id": 0}
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    ways: dict[str, Callable[[], list[Any]]] = {
        "padkit": lambda: [one.token_ids[0] for one in generate(model, None, rows, **options)],
        "sorted by length": lambda: [one[0] for one in _in_batches(model, prompts, options, 8, by_length)],
    }
    return Contest("Generating with LFM2: 16 prompts behind a system prompt, 4 to 32 new tokens", ways, 2)


def _compare(settings: Settings, contest: Contest) -> None:
    """padkit's first call measures and audits the model. The peer needs no warm-up beside work of this size."""
    ways, start, results = contest.ways, now(), {}
    ways["padkit"]()
    first_call = now() - start
    kept = {name: lambda name=name: results.update({name: ways[name]()}) for name in ways}
    seconds = race(kept, settings.repeats, warm=True)
    for result in results.values():
        torch.testing.assert_close(results["padkit"], result, rtol=1e-4, atol=0)
    print_ratios(contest.title, seconds, {min(list(ways)[1:], key=seconds.__getitem__): contest.target})
    print_figure("padkit's first call, in seconds", first_call)
    print_figure("its first call over a later one", first_call / seconds["padkit"], at_most=2)


def hybrid_model(settings: Settings, name: str) -> Any:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 1024, "num_hidden_layers": len(CONFIGS[name]["layer_types"])}
    if settings.small:
        sizes |= {"hidden_size": 64, "intermediate_size": 64, "head_dim": 4}
        sizes |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4} if name == "Qwen3.5" else {}
    config = AutoConfig.for_model(**CONFIGS[name] | sizes, num_attention_heads=16, eos_token_id=None)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).to(settings.device).eval()


def token_ids(texts: list[str]) -> Tokens:
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return [[1 + token % (VOCABULARY - 1) for token in ids] for ids in tokenizer(texts, verbose=False)["input_ids"]]
