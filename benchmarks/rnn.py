"""run_rnn beside pack_padded_sequence, then three small recurrent models trained on real data."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from benchmarks.harness import Seconds, Settings, print_figure, print_ratios, race
from hf_padkit import LengthGroupedBatchSampler, pool
from hf_padkit.rnn import SequenceBatch, SequenceCollator, run_rnn

SIZE = 128
BATCH_SIZE = 32
# Packing is so slow on the CPU that an epoch would take many minutes. These many batches stand for it.
GROUPED_BATCHES = 5
RANDOM_BATCHES = 2

Examples = list[tuple[Any, Any]]


def run(settings: Settings) -> None:
    compare_speed(settings)
    if not settings.data.is_dir():
        print("\nTraining on real data: skipped, as it needs the reference sets")
        return
    for task in (speakers, word_classes, disciplines):
        torch.manual_seed(0)
        task(settings)


def compare_speed(settings: Settings) -> None:
    texts = [row.get("text") or " ".join(map(str, row.values())) for row in settings.rows("medquad_qtype.jsonl")]
    lengths = np.array([len(text.split()) for text in texts]).clip(1, 512)
    by_width = sorted(LengthGroupedBatchSampler(lengths, batch_size=BATCH_SIZE), key=lambda rows: lengths[rows].max())
    grouped = [by_width[int((part + 0.5) * len(by_width) / GROUPED_BATCHES)] for part in range(GROUPED_BATCHES)]
    random = np.random.default_rng(0).choice(len(lengths), (RANDOM_BATCHES, BATCH_SIZE))
    lstm = nn.LSTM(SIZE, SIZE, bidirectional=True, batch_first=True).to(settings.device)

    def padkit(inputs: Tensor, steps: Tensor) -> Tensor:
        return run_rnn(lstm, inputs, steps)[0]

    def packing(inputs: Tensor, steps: Tensor) -> Tensor:
        packed = pack_padded_sequence(inputs, steps, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]

    def passes(forward: Callable[[Tensor, Tensor], Tensor], batches: Iterable[Any]) -> Callable[[], None]:
        collated = [SequenceCollator()([torch.randn(length, SIZE) for length in lengths[rows]]) for rows in batches]
        on_device = [batch.to(settings.device) for batch in collated]

        def run_all() -> None:
            for batch in on_device:
                forward(batch.inputs.detach().requires_grad_(), batch.lengths).sum().backward()

        return run_all

    routes = {"padkit": (padkit, grouped), "bucketed packing": (packing, grouped), "random packing": (packing, random)}
    passes(padkit, grouped)()  # the first pass builds the kernels
    seconds = race({name: passes(*route) for name, route in routes.items()}, settings.repeats, warm=True)
    steps = {name: sum(lengths[rows].sum() for rows in batches) for name, (_, batches) in routes.items()}
    targets = {"bucketed packing": 2, "random packing": 5} if settings.device == "cpu" else {}
    title = f"BiLSTM {SIZE}, forward and backward, for 10,000 real steps"
    scaled = {name: Seconds([10_000 * run / steps[name] for run in seconds[name].runs]) for name in routes}
    print_ratios(title, scaled, targets)


class Recurrent(nn.Module):
    """A BiLSTM that gives one prediction for each step, or one for each sequence."""

    def __init__(self, embed: nn.Module, size: int, classes: int, *, per_step: bool = False) -> None:
        super().__init__()
        self.embed, self.per_step = nn.Sequential(embed, nn.Dropout(0.3)), per_step
        self.lstm = nn.LSTM(size, size, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * size, classes))

    def forward(self, batch: SequenceBatch) -> Tensor:
        outputs, _ = run_rnn(self.lstm, self.embed(batch.inputs), batch.lengths)
        return self.head(outputs[batch.mask] if self.per_step else pool(outputs, batch.mask, "mean"))

    def targets(self, batch: SequenceBatch) -> Tensor:
        return batch.labels[batch.mask] if self.per_step else batch.labels


def speakers(settings: Settings) -> None:
    rows = settings.rows("japanese_vowels.jsonl")
    train, test = ([(row["values"], row["label"]) for row in rows if row["split"] == s] for s in ("train", "test"))
    train_and_report("japanese_vowels", Recurrent(nn.Linear(12, 64), 64, 9), train, test, 30, settings.device)


def word_classes(settings: Settings) -> None:
    rows = shuffled(settings.rows("ud_ewt_dev.jsonl"))
    sentences, cut = [[word.lower() for word in row["tokens"]] for row in rows], 1600
    words = vocabulary(sentences[:cut])
    tags = sorted({tag for row in rows for tag in row["upos"]})
    examples = [
        ([words.get(word, 0) for word in sentence], [tags.index(tag) for tag in row["upos"]])
        for sentence, row in zip(sentences, rows, strict=True)
    ]
    model = Recurrent(nn.Embedding(len(words) + 1, 64), 64, len(tags), per_step=True)
    train_and_report("ud_ewt_dev", model, examples[:cut], examples[cut:], 12, settings.device)


def disciplines(settings: Settings) -> None:
    rows, cut = shuffled(settings.rows("csl_zh.jsonl")), 1600
    characters = vocabulary(row["text"] for row in rows[:cut])
    examples = [([characters.get(character, 0) for character in row["text"]], row["label"]) for row in rows]
    model = Recurrent(nn.Embedding(len(characters) + 1, 64), 64, 1 + max(row["label"] for row in rows))
    train_and_report("csl_zh", model, examples[:cut], examples[cut:], 10, settings.device)


def shuffled(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [rows[number] for number in np.random.default_rng(0).permutation(len(rows))]


def vocabulary(sequences: Iterable[Sequence[str]]) -> dict[str, int]:
    """Ids from 1 for what occurs twice or more. That leaves 0 to be learned as the unknown."""
    counts = Counter(item for sequence in sequences for item in sequence)
    return {item: number for number, item in enumerate((item for item in counts if counts[item] > 1), start=1)}


def train_and_report(name: str, model: Recurrent, train: Examples, test: Examples, epochs: int, device: str) -> None:
    collator = SequenceCollator()
    sampler = LengthGroupedBatchSampler(train, batch_size=BATCH_SIZE)
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(train, batch_sampler=sampler, collate_fn=collator):
            batch = batch.to(device)
            nn.functional.cross_entropy(model(batch), model.targets(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        alone, batched = (
            torch.cat([model(batch.to(device)) for batch in DataLoader(test, size, collate_fn=collator)]).cpu()
            for size in (1, 64)
        )
    targets = model.targets(collator(test))
    print(f"\nBiLSTM on {name}: {len(train):,} sequences to train, {len(test):,} to test, {epochs} epochs")
    print_figure("accuracy, %", 100 * (batched.argmax(-1) == targets).float().mean().item())
    print_figure("always the commonest class, %", 100 * targets.bincount().max().item() / len(targets))
    print_figure(
        "predictions changed by batch size 64", (alone.argmax(-1) != batched.argmax(-1)).sum().item(), at_most=0
    )
    print_figure("largest logit difference", (alone - batched).abs().max().item())
