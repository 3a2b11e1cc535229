"""Chats with a thought in every turn: one tree for each chat, beside a row for each turn in the stock Trainer."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Qwen3Config,
    Trainer,
)

from benchmarks.attention import small_llama
from benchmarks.harness import Settings, peak_bytes, print_figure, print_ratios, race
from benchmarks.savings import steps_of
from hf_padkit import PadkitTrainer, encode

VOCABULARY = 4096
Chat = list[dict[str, str]]


def run(settings: Settings) -> None:
    chats = [row["messages"] for row in settings.rows("mathdial_chat.jsonl") if len(row.get("messages", ())) > 2]
    if len(chats) < 20:
        return print("\nReasoning turns: skipped, since the rows have no `messages`")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja").read_text()
    thoughts = iter(settings.texts("gsm8k_test.jsonl"))
    chats = [[_with_a_thought(message, next(thoughts)) for message in chat] for chat in chats[:20]]
    _beside_a_row_for_each_turn(settings, tokenizer, chats[:2])
    return _long_chats(settings, tokenizer, chats)


def _with_a_thought(message: dict[str, str], thought: str) -> dict[str, str]:
    return message | {"reasoning_content": thought} if message["role"] == "assistant" else message


def _encoded(chats: list[Chat], tokenizer: Any, **options: Any) -> list[dict[str, list[int]]]:
    """The ids are folded into a small vocabulary, so that the head has the share of the work that it has at scale."""

    def folded(name: str, values: list[int]) -> list[int]:
        return [token % VOCABULARY if token > 0 and name.endswith(("ids", "labels")) else token for token in values]

    return [{name: folded(name, cell) for name, cell in row.items()} for row in encode(chats, tokenizer, **options)]


def _beside_a_row_for_each_turn(settings: Settings, tokenizer: Any, chats: list[Chat]) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=3, head_dim=64, **sizes)
    model, trees = AutoModelForCausalLM.from_config(config).to(settings.device), _encoded(chats, tokenizer)
    ends = [(chat, at + 1) for chat in chats for at, message in enumerate(chat) if message["role"] == "assistant"]
    turns = _encoded([chat[:end] for chat, end in ends], tokenizer, train_on="last")
    contenders = {
        "padkit": steps_of(settings, model, trees, PadkitTrainer, None, len(trees), 1),
        "a row for each turn, batch size 1": steps_of(
            settings, model, turns, Trainer, DataCollatorForSeq2Seq(tokenizer), 1, len(turns)
        ),
    }
    if settings.on_gpu:  # a CPU is fastest on single rows of this length
        flat = DataCollatorWithFlattening()
        contenders["the same, flattened"] = steps_of(settings, model, turns, Trainer, flat, len(turns), 1)
    contenders["padkit"]()
    title = f"Training a Qwen3 of 3 layers on {len(chats)} MathDial chats with {len(turns)} thoughts"
    print_ratios(title, race(contenders, settings.repeats, warm=True), dict.fromkeys(contenders, 2.5))
    distinct = sum(len(row["input_ids"]) + len(row["branch_input_ids"]) for row in trees)
    print_figure("the turns' tokens over the distinct", sum(len(row["input_ids"]) for row in turns) / distinct)


def _long_chats(settings: Settings, tokenizer: Any, chats: list[Chat]) -> None:
    asked, answered = ([m for chat in chats for m in chat if m["role"] == role] for role in ("user", "assistant"))
    brief = [{key: text[:60] for key, text in m.items()} for pair in zip(asked, answered, strict=False) for m in pair]
    model, (short, long) = small_llama(settings), _encoded([brief[:50], brief[:200]], tokenizer)
    few, ids = (tree["input_ids"] + tree["branch_input_ids"] for tree in (short, long))
    rows = {"padkit": long, "a plain row of as many tokens": {"input_ids": ids, "labels": ids}, "25 turns": short}
    steps = {name: steps_of(settings, model, [row], PadkitTrainer, None, 1, 1) for name, row in rows.items()}
    seconds, (ours, plain, shorter) = race(steps, settings.repeats), map(peak_bytes, steps.values())
    growth, more_tokens = seconds["padkit"] / seconds.pop("25 turns"), len(ids) / len(few)
    print_ratios(f"A chat of 100 turns and {len(ids):,} distinct tokens; the small Llama", seconds, {})
    print_figure("peak memory over the plain row's", ours / plain)
    print_figure("time for each token, over 25 turns'", growth / more_tokens)
    print_figure("the same for peak memory", ours / shorter / more_tokens)
