"""A padding-free row under padkit's attention, beside the plain batch and stock SDPA."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import Settings, print_figure, print_ratios, race
from hf_padkit import UnifiedCollator


def small_llama(settings: Settings, attention: str = "sdpa") -> Any:
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=4096, pad_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(settings.device)


def run(settings: Settings) -> None:
    dtype = torch.bfloat16 if settings.on_gpu else torch.float32
    stock, ours = (small_llama(settings, attention).to(dtype) for attention in ("sdpa", "padkit"))
    ids = torch.randint(1, 4096, (64, 128))
    flat = UnifiedCollator(None, model=ours, padding_free=True)([{"input_ids": row} for row in ids]).to(settings.device)
    plain = {"input_ids": ids.to(settings.device), "labels": ids.to(settings.device), "use_cache": False}

    def passes(model: Any, batch: Any) -> None:
        for _ in range(50 if settings.on_gpu else 1):
            model(**batch).loss.backward()

    contenders = {
        "padkit": partial(passes, ours, flat),
        "plain batch": partial(passes, stock, plain),
        "flat row on SDPA": partial(passes, stock, flat),
    }
    seconds = race(contenders, settings.repeats)
    print_ratios("Attention: 64 x 128 tokens, forward and backward", seconds, {})
    print_figure("time over the plain batch's", seconds["padkit"] / seconds["plain batch"], at_most=1.2)
