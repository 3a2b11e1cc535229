"""A step of other libraries' trainers with `unpad(trainer)`, beside their strongest stock set-ups.

On a CPU, TRL's head scores every position, which a GPU's fused head does not. So the backbones are also timed alone.
"""

import random
import tempfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer

from benchmarks.harness import Settings, print_figure, print_ratios, quiet_arguments, race
from hf_padkit import unpad
from hf_padkit.models.introspection import backbone_of, looks_ahead
from hf_padkit.models.patching import patch_method
from hf_padkit.training.held_models import models_of

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
ONE_STEP = {"max_steps": 1, "learning_rate": 0.0, "logging_strategy": "no", "activation_checkpointing": False}
ROW_BY_ROW = "batch size 1"


def run(settings: Settings) -> None:
    for part in (dpo, grpo, distillation, sentences):
        part(settings)


def dpo(settings: Settings) -> None:
    from trl import DPOConfig, DPOTrainer

    chats = [row["messages"] for row in settings.rows("mathdial_chat.jsonl") if len(row.get("messages", ())) > 1]
    if len(chats) < 4:
        return print("\nA DPO step: skipped, since the rows have no `messages`")
    random.Random(0).shuffle(chats)
    chats = [[message | {"content": message["content"][:600]} for message in chat] for chat in chats]
    # The tutor's first reply is preferred to that of another dialogue.
    pairs = [{"prompt": chat[:1], "chosen": chat[1:2], "rejected": other[1:2]} for chat, other in pairwise(chats[:3])]

    def trainer(arguments: Callable[..., Any]) -> Trainer:
        model, data = settings.model(AutoModelForCausalLM, SMOL), Dataset.from_list(pairs)
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        return DPOTrainer(model, deepcopy(model), arguments(DPOConfig), train_dataset=data, processing_class=tokenizer)

    return _race(settings, "DPO: SmolLM2-135M, 2 MathDial pairs", trainer, 2, {ROW_BY_ROW: _row_by_row(2)})


def grpo(settings: Settings) -> None:
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[str], **_: object) -> list[float]:
        return [float(len(text)) for text in completions]

    def trainer(arguments: Callable[..., Any]) -> Trainer:
        args, tokenizer = arguments(GRPOConfig, num_generations=4, max_completion_length=16), _tokenizer()
        data = _prompts(settings, (100, 60))
        return GRPOTrainer(settings.model(AutoModelForCausalLM, SMOL), reward, args, data, processing_class=tokenizer)

    paged = {"page_size": 32, "num_blocks": 400, "max_batch_tokens": 512}
    continuous = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": paged}
    title = "GRPO: SmolLM2-135M, prompts of 100 and 60 tokens with 4 completions of 16"
    _race(settings, title, trainer, 8, {"continuous batching": continuous})


def distillation(settings: Settings) -> None:
    from trl import DistillationConfig, DistillationTrainer

    def trainer(arguments: Callable[..., Any]) -> Trainer:
        model, args = (
            settings.model(AutoModelForCausalLM, SMOL),
            arguments(DistillationConfig, max_completion_length=16),
        )
        data = _prompts(settings, (120, 20, 40, 60))
        return DistillationTrainer(model, deepcopy(model), args, data, processing_class=_tokenizer())

    _race(settings, "Distillation: SmolLM2-135M, 4 prompts of 20 to 120 tokens with completions of 16", trainer, 4, {})


def sentences(settings: Settings) -> None:
    if not find_spec("sentence_transformers"):
        return print("\nA step of sentence-transformers: skipped, since it is not installed")
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    rows = random.Random(0).sample(settings.rows("dolly_5k.jsonl"), 16)
    texts = [(row.get("prompt") or row["text"], row.get("completion") or row["text"]) for row in rows]
    data = Dataset.from_list([{"anchor": anchor, "positive": positive} for anchor, positive in texts])

    def trainer(arguments: Callable[..., Any]) -> Trainer:
        model = library.SentenceTransformer(MINILM, device=settings.device)
        args, loss = arguments(library.SentenceTransformerTrainingArguments), MultipleNegativesRankingLoss(model)
        return library.SentenceTransformerTrainer(model, args, data, loss=loss)

    return _race(settings, "MultipleNegativesRankingLoss: MiniLM, 16 Dolly pairs", trainer, 16, {})


def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(SMOL)


def _prompts(settings: Settings, lengths: tuple[int, ...]) -> Dataset:
    tokenizer, texts = _tokenizer(), sorted(settings.texts("dolly_5k.jsonl"), key=len, reverse=True)
    cut = (tokenizer(text, verbose=False)["input_ids"][:length] for text, length in zip(texts, lengths, strict=False))
    return Dataset.from_dict({"prompt": list(map(tokenizer.decode, cut))})


def _row_by_row(rows: int) -> dict[str, int]:
    return {"per_device_train_batch_size": 1, "gradient_accumulation_steps": rows}


def _race(
    settings: Settings, title: str, build: Callable[..., Trainer], rows: int, others: Mapping[str, Mapping[str, Any]]
) -> None:
    """Every step has the same rows. An untimed one comes first, and shows which calls the stock backbones get."""
    with tempfile.TemporaryDirectory() as folder:
        usual = ONE_STEP | {"per_device_train_batch_size": rows}
        set_ups = {"padkit": {}, "stock": {}, **others}
        trainers = {
            name: build(partial(quiet_arguments, settings, folder, **usual | changes))
            for name, changes in set_ups.items()
        }
        for trainer in trainers.values():
            trainer.remove_callback(PrinterCallback)
        unpad(trainers["padkit"])
        calls = _calls_of_backbones(trainers["stock"])
        trainers["padkit"].train()
        seconds = race({name: trainer.train for name, trainer in trainers.items()}, settings.repeats, warm=True)
        print_ratios(f"{title}; the whole step", seconds, {})
    seconds = race(
        {name: partial(_replay, trainers[name], calls) for name in ("padkit", "stock")}, settings.repeats, warm=True
    )
    print_ratios("The same; its backbones alone", seconds, {})
    # A backward pass costs about two forward ones.
    shares = not looks_ahead(next(iter(models_of(trainers["stock"]).values())))
    weights = [3 if trains else 1 for _, _, trains in calls]
    padded = sum(weight * batch["input_ids"].numel() for weight, (_, batch, _) in zip(weights, calls, strict=True))
    distinct = sum(weight * _distinct(batch, shares) for weight, (_, batch, _) in zip(weights, calls, strict=True))
    print_figure("the limit that distinct tokens set", padded / distinct)
    print_figure(
        "the share of it that is reached", seconds["stock"] / seconds["padkit"] * distinct / padded, at_least=0.9
    )


Call = tuple[str, dict[str, torch.Tensor], bool]
"""A model's name, its backbone's ids and mask, and whether the call takes gradients."""


def _calls_of_backbones(trainer: Trainer) -> list[Call]:
    names, calls = {backbone_of(model): name for name, model in models_of(trainer).items()}, list[Call]()

    def record(backbone: Any, forward: Callable[..., object], /, **call: Any) -> object:
        if not call.get("use_cache"):  # which would be a step of generation
            batch = {name: call[name] for name in ("input_ids", "attention_mask")}
            calls.append((names[backbone], batch, torch.is_grad_enabled()))
        return forward(**call)

    with patch_method(names, record):
        trainer.train()
    return calls


def _replay(trainer: Trainer, calls: list[Call]) -> None:
    for name, batch, trains in calls:
        with torch.set_grad_enabled(trains), trainer.accelerator.autocast():
            states = backbone_of(models_of(trainer)[name])(**batch, use_cache=False)[0]
        if trains:
            states[batch["attention_mask"].bool()].sum().backward()


def _distinct(batch: dict[str, torch.Tensor], shares: bool) -> int:
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))}) if shares else sum(map(len, rows))
