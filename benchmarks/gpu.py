"""padkit beside its peers on one GPU, with no download and no data: `python -m benchmarks.gpu [NAME ...]`.

Models have real sizes and random weights, and rows have made-up lengths like Dolly's. Each result is printed at once,
as a row of a Markdown table.
"""

import argparse
import gc
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer, TrainingArguments

from benchmarks import prediction
from benchmarks.harness import Settings, race
from benchmarks.savings import steps_of
from hf_padkit import PadkitTrainer, generate, predict, score, unpad

NAMES = ("training", "generation", "prediction", "scoring", "sharing", "unpadding")
HEADER = "| Work | padkit | Peer | Its time | Ratio | Goal |\n|---|---|---|---|---|---|"
GOALS = {"default Trainer": 4, "`generate_batch`": 1.5}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LLAMAS = {"Llama-3.2-1B": (128256, 16, 2048, 8192, 32, 8), "SmolLM2-135M": (49152, 30, 576, 1536, 9, 3)}
SMALL_LLAMA = (512, 2, 32, 64, 4, 2)
DOLLY = ((13, 0.6), (190, 0.8), (45, 1.1))
"""These are the median tokens of a question, a passage and an answer, each with the spread of its logarithm."""

Tokens = list[list[int]]
Timed = Callable[[], float]


@dataclass
class Benchmarks:
    settings: Settings
    small: bool
    """Everything is tiny, which shows only that the benchmarks still run."""
    failures: list[str] = field(default_factory=list)

    def training(self) -> None:
        self._train("Llama-3.2-1B", self._rows(384), 8, 8)
        self._train("SmolLM2-135M", self._rows(1024), 32, 4)

    def sharing(self) -> None:
        [beginning] = self._ids([300], seed=2)
        rows = [
            {"input_ids": beginning + row["input_ids"], "labels": [-100] * len(beginning) + row["labels"]}
            for row in self._rows(256)
        ]
        self._train("Llama-3.2-1B", rows, 8, 8, shared=True)

    def unpadding(self) -> None:
        class Unpadded(Trainer):
            def __init__(self, model: Any, *arguments: Any, **options: Any) -> None:
                super().__init__(model, *arguments, **options)
                unpad(model)

        rows, padding = self._rows(256), DataCollatorForSeq2Seq(self._tokenizer())
        timed = partial(self._steps, self._llama("Llama-3.2-1B"), rows, 8, 4)
        peers = {"the same without `unpad`": partial(timed, Trainer, padding)}
        title = f"The stock Trainer with `unpad`: Llama-3.2-1B, {len(rows)} rows, batch 8 x 4"
        self._compare(title, partial(timed, Unpadded, padding), peers)

    def generation(self) -> None:
        from benchmarks.generation import _in_batches, continuously

        # A random model with tied weights repeats its last token. It writes no EOS, so one token in 32 ends a row.
        model = self._llama("Llama-3.2-1B", half=True, tied=False)
        prompts, ends = self._ids(self._dolly(512)[0].clip(max=400)), list(range(0, model.config.vocab_size, 32))
        most = 4 if self.small else 64
        options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": ends, "pad_token_id": 0}
        in_batches, numbers = partial(_in_batches, model, prompts, options, 128), list(range(len(prompts)))
        peers = {
            "batches of 128": partial(in_batches, numbers),
            "batches of 128, sorted": partial(in_batches, sorted(numbers, key=lambda at: len(prompts[at]))),
            "`generate_batch`": partial(continuously, model, prompts, options, self.settings.on_gpu),
        }
        title = f"`generate`: Llama-3.2-1B, {len(prompts)} prompts, up to {most} tokens"
        self._race(title, partial(generate, model, None, prompts, **options), peers)

    def prediction(self) -> None:
        sizes = dict(zip(SIZES[:4], SMALL_LLAMA[1:], strict=False)) if self.small else {}
        model = self._model(transformers.AutoModel, transformers.BertConfig(**sizes), half=True)
        tokenizer = self._tokenizer()
        texts = [" ".join(map(str, ids)) for ids in self._ids(self._dolly(4096).sum(0).clip(max=512))]
        in_batches, numbers = partial(prediction._in_batches, model, tokenizer, texts, size=128), range(len(texts))
        peers = {
            "batches of 128": partial(in_batches, list(numbers)),
            "batches of 128, sorted": partial(in_batches, sorted(numbers, key=lambda at: len(texts[at]))),
        }
        ours = partial(predict, model, tokenizer, texts, output="hidden_states", pooling="mean")
        self._race(f"`predict`: mean states of BERT-base, {len(texts)} texts", ours, peers)

    def scoring(self) -> None:
        model, [shots] = self._llama("Llama-3.2-1B", half=True), self._ids([500], seed=2)
        questions = self._ids(self._dolly(128)[0].clip(max=100))
        answers = self._ids([5] * 4, seed=3)
        works = {
            "answers after the same 500 tokens": [(shots + own, answer) for own in questions for answer in answers],
            "plain texts": [(ids[:1], ids[1:]) for ids in self._ids(self._dolly(1024).sum(0).clip(max=1024))],
        }
        for title, pairs in works.items():
            peers = {"batches of 32, sorted": partial(_scores_in_batches, model, pairs)}
            self._race(f"`score`: Llama-3.2-1B, {len(pairs)} {title}", partial(score, model, None, pairs), peers)

    def _train(self, name: str, rows: list[Any], size: int, accumulation: int, *, shared: bool = False) -> None:
        timed = partial(self._steps, self._llama(name), rows, size, accumulation)
        padded = partial(timed, Trainer, DataCollatorForSeq2Seq(self._tokenizer()))
        peers = {"default Trainer": padded, "`group_by_length`": partial(padded, "group_by_length")}
        if not shared:
            peers["`batch_rebalance`"] = partial(padded, "batch_rebalance")
            peers["flattening on SDPA"] = partial(timed, Trainer, DataCollatorWithFlattening())
        title = f"Training {name}: {len(rows)} rows{' after the same 300 tokens' * shared}"
        self._compare(f"{title}, batch {size} x {accumulation}", partial(timed, PadkitTrainer, None), peers)

    def _steps(
        self, model: Any, rows: list[Any], size: int, accumulation: int, kind: type, collator: Any, *order: str
    ) -> float:
        """The first epoch is not timed, since some kernels prepare themselves for each new shape."""
        size, accumulation = (2, 2) if self.small else (size, accumulation)
        arguments = partial(TrainingArguments, train_sampling_strategy=order[0] if order else "random")
        epoch = steps_of(self.settings, model, rows, kind, collator, size, accumulation, arguments)
        return race({"": epoch}, 1, warm=self.small)[""]

    def _race(self, title: str, ours: Callable[[], object], peers: Mapping[str, Callable[[], object]]) -> None:
        def timed(call: Callable[[], object]) -> Timed:
            return lambda: race({"": call}, self.settings.repeats, warm=self.small)[""]

        self._compare(title, timed(ours), {name: timed(call) for name, call in peers.items()})

    def _compare(self, title: str, ours: Timed, peers: Mapping[str, Timed]) -> None:
        own, title = self._seconds("padkit", ours), f"(A tiny stand-in) {title}" if self.small else title
        for name, peer in peers.items():
            seconds, goal = self._seconds(name, peer), GOALS.get(name)
            ratio = f"{seconds / own:.2f}" if own and seconds else ""
            ratio = f"**{ratio}**" if ratio and goal and float(ratio) < goal else ratio
            print(f"| {title} | {_shown(own)} | {name} | {_shown(seconds)} | {ratio} | {goal or ''} |", flush=True)

    def _seconds(self, name: str, timed: Timed) -> float | None:
        """A contender that fails leaves the others their turn."""
        gc.collect()
        torch.cuda.empty_cache()
        try:
            seconds = timed()
        except Exception:
            traceback.print_exc(limit=-4)
            self.failures.append(name)
            return None
        print(f"{name}: {seconds:.3g} s", file=sys.stderr, flush=True)
        return seconds

    def _llama(self, name: str, *, half: bool = False, tied: bool = True) -> Any:
        vocabulary, *sizes = SMALL_LLAMA if self.small else LLAMAS[name]
        config = transformers.LlamaConfig(
            vocab_size=vocabulary, pad_token_id=0, tie_word_embeddings=tied, **dict(zip(SIZES, sizes, strict=True))
        )
        return self._model(transformers.AutoModelForCausalLM, config, half=half)

    def _model(self, auto_class: Any, config: Any, *, half: bool) -> Any:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if half and self.settings.on_gpu else torch.float32
        with torch.device(self.settings.device):
            return auto_class.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()

    def _dolly(self, count: int) -> np.ndarray:
        """Gives the lengths of prompts and of answers. Three prompts in ten quote a passage."""
        random, count = np.random.default_rng(0), 8 if self.small else count
        question, passage, answer = (random.lognormal(np.log(median), spread, count) for median, spread in DOLLY)
        return np.stack([question + passage * (random.random(count) < 0.3), answer]).astype(int) + 1

    def _ids(self, lengths: Any, seed: int = 1) -> Tokens:
        random = np.random.default_rng(seed)
        lengths = np.maximum(2, np.array(lengths) // 8) if self.small else lengths
        return [random.integers(1, self._words, length).tolist() for length in lengths]

    def _rows(self, count: int) -> list[dict[str, list[int]]]:
        return [{"input_ids": ids, "labels": ids} for ids in self._ids(self._dolly(count).sum(0).clip(max=1024))]

    @property
    def _words(self) -> int:
        return SMALL_LLAMA[0] if self.small else 30_000

    def _tokenizer(self) -> Any:
        vocabulary = {"<pad>": 0} | {str(number): number for number in range(1, self._words)}
        words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=2048)


@torch.no_grad()
def _scores_in_batches(model: Any, pairs: list[tuple[list[int], list[int]]]) -> list[float]:
    """Pads on the right, and computes the logits from the batch's first scored position on."""
    scores, pairs = [], sorted(pairs, key=lambda pair: sum(map(len, pair)))
    for first in range(0, len(pairs), 32):
        batch = pairs[first : first + 32]
        width, start = max(sum(map(len, pair)) for pair in batch), min(len(context) for context, _ in batch)
        rows = [(context, ending, width - len(context) - len(ending)) for context, ending in batch]
        ids = torch.tensor([context + ending + [0] * rest for context, ending, rest in rows], device=model.device)
        scored = [[0] * len(context) + [1] * len(ending) + [0] * rest for context, ending, rest in rows]
        logits = model(ids[:, :-1], logits_to_keep=width - start, use_cache=False).logits
        logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids[:, start:, None])[..., 0]
        scores += (logprobs * torch.tensor(scored, device=model.device)[:, start:]).sum(1).tolist()
    return scores


def _shown(seconds: float | None) -> str:
    return "failed" if seconds is None else f"{seconds:.3g} s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--small", action="store_true", help="run tiny models on the CPU, and fail if any peer does")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if not (arguments.small or torch.cuda.is_available()):
        parser.error("there is no GPU. Pass --small to try the benchmarks on the CPU")
    transformers.logging.disable_progress_bar()
    settings = Settings(Path(), arguments.repeats, "cpu" if arguments.small else "cuda", random_weights=True)
    benchmarks = Benchmarks(settings, arguments.small)
    print(HEADER, flush=True)
    for name in arguments.names or NAMES:
        getattr(benchmarks, name)()
    sys.exit(bool(benchmarks.failures) if arguments.small else "padkit" in benchmarks.failures)


if __name__ == "__main__":
    main()
