"""What weights for the labels cost, and what a mixture of experts with its router's loss gains."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Qwen3MoeConfig, Trainer

from benchmarks.harness import Settings, peak_bytes, print_figure, print_ratios, race
from benchmarks.savings import GPT2, encoded, steps_of
from hf_padkit import PadkitTrainer


def run(settings: Settings) -> None:
    weights(settings)
    experts(settings)


def weights(settings: Settings) -> None:
    model, (_, rows) = settings.model(AutoModelForCausalLM, GPT2), encoded(settings, GPT2, "dolly_5k.jsonl", 4, 128)
    weighted = [row | {"loss_weights": [0.5 + at % 3 for at in range(len(row["labels"]))]} for row in rows]
    step = partial(steps_of, settings, model, kind=PadkitTrainer, collator=None, batch_size=4, accumulation=1)
    seconds = race({"padkit": step(rows), "with weights": step(weighted)}, 2 * settings.repeats)
    print_ratios("A step of distilgpt2 on 4 Dolly rows, without weights and with", seconds, {})
    print_figure("time with weights over without", seconds["with weights"] / seconds["padkit"], at_most=1.05)


def experts(settings: Settings) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = Qwen3MoeConfig(vocab_size=150_000, output_router_logits=True, router_aux_loss_coef=0.02, **sizes)
    model, rows = AutoModelForCausalLM.from_config(config), encoded(settings, GPT2, "dolly_5k.jsonl", 8, 256)[1]
    padding = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>"))

    def contenders(rows: list[dict[str, list[int]]]) -> dict[str, object]:
        return {
            "padkit": steps_of(settings, model, rows, PadkitTrainer, None, len(rows), 1),
            "default": steps_of(settings, model, rows, Trainer, padding, len(rows), 1),
        }

    title = "A step of a small Qwen3-MoE with its router's loss and 150,000 tokens; 8 Dolly rows"
    print_ratios(title, race(contenders(rows), settings.repeats), {"default": 2})
    ids = torch.randint(150_000, (4096,)).tolist()
    ours, default = map(peak_bytes, contenders([{"input_ids": ids, "labels": ids}]).values())
    print_figure("peak memory on 4,096 tokens, over its", ours / default, at_most=0.3)
