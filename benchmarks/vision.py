"""A SmolVLM training step on chats with and without images, beside the stock Trainer with TRL's vision collator."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from benchmarks.harness import Settings, print_ratios
from benchmarks.savings import training_seconds
from hf_padkit import PadkitTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run(settings: Settings) -> None:
    model = settings.model(AutoModelForImageTextToText, MODEL)
    model(torch.ones(1, 8, dtype=torch.int64, device=model.device)).logits.sum().backward()  # a warm-up
    model.zero_grad()
    _compare(settings, model, "whole images", 8, 4, 1.25, do_image_splitting=False)
    # By default an image becomes 13 tiles, of which a CPU thread trains one in a quarter of a minute.
    tiles = {} if settings.on_gpu else {"size": {"longest_edge": 1024}}
    _compare(settings, model, "images in tiles", 4, 4, 1, **tiles)


def _compare(settings: Settings, model: Any, title: str, count: int, every: int, target: float, **options: Any) -> None:
    processor, scale = AutoProcessor.from_pretrained(MODEL, **options), 8 if settings.on_gpu else 1
    rows = []
    for number, row in enumerate(settings.rows("dolly_5k.jsonl")[: count * scale]):
        pixels = np.random.default_rng(number).integers(256, size=(240, 480, 3), dtype=np.uint8)
        texts = {"user": row.get("prompt", "Go on."), "assistant": row.get("completion") or row["text"]}
        chat = [{"role": role, "content": text[:600]} for role, text in texts.items()]
        rows.append({"messages": chat, "images": [Image.fromarray(pixels)] * (number % every == 0)})
    collator = DataCollatorForVisionLanguageModeling(processor)
    timed = partial(training_seconds, settings, model, rows)
    seconds = {
        "padkit": timed(PadkitTrainer, None, len(rows), 1, warm_up=True, processing_class=processor),
        "TRL's collator": timed(Trainer, lambda batch: collator(deepcopy(batch)), len(rows), 1),
    }
    shown = sum(bool(row["images"]) for row in rows)
    print_ratios(
        f"A step of SmolVLM-256M, {title}: {len(rows)} chats, {shown} images", seconds, {"TRL's collator": target}
    )
