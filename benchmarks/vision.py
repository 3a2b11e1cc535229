"""A SmolVLM training step on chats with and without images, beside the stock Trainer with TRL's vision collator."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from benchmarks.harness import Settings, print_figure, print_ratios, race
from benchmarks.savings import steps_of
from hf_padkit import PadkitTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run(settings: Settings) -> None:
    model = settings.model(AutoModelForImageTextToText, MODEL)
    model(torch.ones(1, 8, dtype=torch.int64, device=model.device)).logits.sum().backward()  # a warm-up
    model.zero_grad()
    _compare(settings, model, "whole images", 4, 4, 1.25, do_image_splitting=False)
    if settings.on_gpu:  # an image becomes 13 tiles, of which a CPU thread trains one in a quarter of a minute
        _compare(settings, model, "images in tiles", 4, 4, 1)


def _compare(settings: Settings, model: Any, title: str, count: int, every: int, target: float, **options: Any) -> None:
    processor, scale = AutoProcessor.from_pretrained(MODEL, **options), 8 if settings.on_gpu else 1
    rows = []
    for number, row in enumerate(settings.rows("dolly_5k.jsonl")[: count * scale]):
        pixels = np.random.default_rng(number).integers(256, size=(240, 480, 3), dtype=np.uint8)
        texts = {"user": row.get("prompt", "Go on."), "assistant": row.get("completion") or row["text"]}
        chat = [{"role": role, "content": text[:600]} for role, text in texts.items()]
        rows.append({"messages": chat, "images": [Image.fromarray(pixels)] * (number % every == 0)})
    collator = DataCollatorForVisionLanguageModeling(processor)
    step = partial(steps_of, settings, model, rows)
    contenders = {
        "padkit": step(PadkitTrainer, None, len(rows), 1, processing_class=processor),
        "TRL's collator": step(Trainer, lambda batch: collator(deepcopy(batch)), len(rows), 1),
    }
    first, seconds = contenders["padkit"](), race(contenders, settings.repeats, warm=True)
    shown = sum(bool(row["images"]) for row in rows)
    print_ratios(
        f"A step of SmolVLM-256M, {title}: {len(rows)} chats, {shown} images", seconds, {"TRL's collator": target}
    )
    print_figure("padkit's first step over a later one", first / seconds["padkit"], at_most=2)
