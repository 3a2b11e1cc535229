"""Calls that go on from earlier ones: chats turn by turn, and judging from `datasets.map`."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks import hybrids
from benchmarks.generation import Tokens, continuously
from benchmarks.harness import Settings, print_ratios, race
from hf_padkit import PrefixCache, generate, score

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, TURNS, NEW_TOKENS = 16, 6, 8
OPTIONS = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
UNCACHED, KEPT = "padkit without the cache", "stock with a kept cache"


def run(settings: Settings) -> None:
    for name in ("SmolLM2", "LFM2"):
        judging(settings, name)
        chats(settings, name)


def _model(settings: Settings, name: str, layers: int | None = None) -> tuple[Any, Callable[[list[str]], Tokens]]:
    if name == "LFM2":
        return hybrids.hybrid_model(settings, name), hybrids.token_ids
    tokenizer, changes = AutoTokenizer.from_pretrained(SMOL), {"num_hidden_layers": layers} if layers else {}
    return settings.model(AutoModelForCausalLM, SMOL, **changes), lambda texts: tokenizer(texts)["input_ids"]


def chats(settings: Settings, name: str = "SmolLM2") -> None:
    model, encode = _model(settings, name, None if settings.on_gpu else 6)
    dialogues = (row.get("messages", ()) for row in settings.rows("mathdial_chat.jsonl"))
    questions = [[message["content"] for message in chat if message["role"] == "user"][:TURNS] for chat in dialogues]
    questions = [encode(own) for own in [own for own in questions if len(own) == TURNS][:CHATS]]
    if len(questions) < CHATS:
        return print("\nChats turn by turn: skipped, since the rows have too few `messages`")
    questions, answers = [[first[:200], *later] for first, *later in questions], {}

    def talk(way: str, answering: Callable[[], Callable[[Tokens], Tokens]], chats: int = CHATS) -> None:
        answer, prompts = answering(), [[] for _ in range(chats)]
        for turn in range(TURNS):
            prompts = [prompt + own[turn] for prompt, own in zip(prompts, questions, strict=False)]
            prompts = [prompt + new for prompt, new in zip(prompts, answer(prompts), strict=True)]
        answers[way] = prompts

    def by_padkit(cache: PrefixCache | None) -> Callable[[Tokens], Tokens]:
        return lambda prompts: [one.token_ids for one in generate(model, None, prompts, prefix_cache=cache, **OPTIONS)]

    ways = {
        "padkit": lambda: by_padkit(PrefixCache()),
        UNCACHED: lambda: by_padkit(None),
        KEPT: lambda: partial(_with_a_kept_cache, model, DynamicCache(config=model.config), []),
    }
    if name != "LFM2":  # it refuses hybrids
        ways["generate_batch, persistent"] = partial(_with_a_persistent_manager, deepcopy(model), settings.on_gpu)
    for way in ("padkit", UNCACHED):  # padkit measures each model once
        talk(way, ways[way], chats=2)
    seconds = race({way: partial(talk, way, ways[way]) for way in ways}, settings.repeats, warm=True)
    title = f"{CHATS} MathDial chats of {TURNS} turns with {name}, {NEW_TOKENS} new tokens a turn"
    print_ratios(title, seconds, dict.fromkeys(ways, 1) | {UNCACHED: 2.5})
    assert answers["padkit"] == answers[UNCACHED] == answers[KEPT]
    return None


def _with_a_kept_cache(model: Any, empty: DynamicCache, caches: list[DynamicCache], prompts: Tokens) -> Tokens:
    """Each chat has a cache of its own, since padding in mid-chat would change a recurrent state."""
    caches += [deepcopy(empty) for _ in prompts[len(caches) :]]
    answers = []
    for prompt, cache in zip(prompts, caches, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **OPTIONS)
        answers.append(output[0, len(prompt) :].tolist())
    return answers


def _with_a_persistent_manager(model: Any, on_gpu: bool) -> Callable[[Tokens], Tokens]:
    model.destroy_cached_continuous_batching_manager()  # each run starts with nothing kept
    return lambda prompts: continuously(model, prompts, OPTIONS | {"eos_token_id": -1}, on_gpu)


def judging(settings: Settings, name: str = "SmolLM2") -> None:
    disable_progress_bars()
    model, encode = _model(settings, name)
    instruction, [labels] = encode([max(settings.texts("dolly_5k.jsonl"), key=len)])[0][:300], encode([" good bad"])
    reviews = encode([f"\n{text}\nIt was" for text in settings.texts("sst2_dev.jsonl")[:64]])
    rows, found = Dataset.from_dict({"ids": reviews}), {}

    def by_padkit(cache: PrefixCache | None) -> Callable[[Tokens], list[float]]:
        def judge(batch: Tokens) -> list[float]:
            pairs = [(instruction + review, [label]) for review in batch for label in labels]
            return [one.logprob for one in score(model, None, pairs, prefix_cache=cache)][:: len(labels)]

        return judge

    @torch.no_grad()
    def by_stock() -> Callable[[Tokens], list[float]]:
        kept = model(torch.tensor([instruction], device=model.device), logits_to_keep=1).past_key_values

        @torch.no_grad()
        def judge(batch: Tokens) -> list[float]:
            (cache := deepcopy(kept)).reorder_cache(torch.zeros(len(batch), dtype=torch.int64))
            ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True).to(model.device)
            states = model.base_model(ids, past_key_values=cache).last_hidden_state
            last = states[range(len(batch)), [len(review) - 1 for review in batch]]
            return model.lm_head(last).log_softmax(-1)[:, labels[0]].tolist()

        return judge

    def judged(way: str, judging: Callable[[], Callable[[Tokens], list[float]]], count: int = 64) -> None:
        judge, options = judging(), {"batched": True, "batch_size": 8, "new_fingerprint": "unused"}
        found[way] = list(rows.take(count).map(lambda batch: {"good": judge(batch["ids"])}, **options)["good"])

    ways = {"padkit": lambda: by_padkit(PrefixCache()), UNCACHED: lambda: by_padkit(None), KEPT: by_stock}
    for way in ("padkit", UNCACHED):
        judged(way, ways[way], 16)
    seconds = race({way: partial(judged, way, ways[way]) for way in ways}, settings.repeats, warm=True)
    title = f"Judging 64 SST-2 sentences after 300 tokens with {name}, from datasets.map in batches of 8"
    print_ratios(title, seconds, {UNCACHED: 1.7, KEPT: 1})
    for way in (UNCACHED, KEPT):
        torch.testing.assert_close(found["padkit"], found[way], atol=1e-3, rtol=0)
