"""What a user can see of padkit, as JSON values. The same code observed the release and observes today's package."""

import inspect
import io
import json
import re
import runpy
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import WeightedRandomSampler
from transformers import AutoModelForCausalLM

import hf_padkit
import hf_padkit.rnn
from hf_padkit import LengthGroupedBatchSampler, LengthGroupedStream, PadkitError, UnifiedCollator, generate
from tests.support.collating import CLS, SEP, encoder_tokenizer

DATA = Path(__file__).with_name("data")
COMMANDS = {
    "profile": ["profile", "rows.jsonl", "--batch-size", "4", "--json"],
    "check-consistency": ["check-consistency", "model", "--device", "cpu", "--json"],
}
LENGTHS = [1 + number**2 % 37 for number in range(48)]
ROWS = [{"id": number, "input_ids": [10 + number] * length} for number, length in enumerate(LENGTHS)]
SAMPLER_OPTIONS = {
    "batch_size": {"batch_size": 5},
    "max_batch_tokens": {"max_batch_tokens": 96, "pad_to_multiple_of": 4},
    "padding_free": {"max_batch_tokens": 96, "padding_free": True},
    "one_rank": {"batch_size": 5, "num_replicas": 3, "rank": 1},
}


# Old pickles name these subclasses, so they must stay in this module.
class TaggingCollator(UnifiedCollator):
    def __init__(self, tokenizer, tag, **options):
        super().__init__(tokenizer, **options)
        self.tag = tag

    def __call__(self, rows):
        return {**super().__call__(rows), "tag": torch.tensor(self.tag)}


class TaggingSampler(LengthGroupedBatchSampler):
    def __init__(self, lengths, tag, **options):
        super().__init__(lengths, **options)
        self.tag = tag

    def __iter__(self):
        return ([self.tag, *batch] for batch in super().__iter__())


def plain(value):
    """A batch with the dtype of each array."""
    if isinstance(value, PackedSequence):
        return [plain(part) for part in value]
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if hasattr(value, "items"):
        return {name: plain(item) for name, item in value.items()}
    return {"dtype": str(value.dtype), "values": value.tolist()} if hasattr(value, "dtype") else value


def collated(collator, batches):
    """What the collator gives for each list of rows in turn, or that it refuses."""
    results = []
    for rows in batches:
        try:
            results.append(plain(collator(rows)))
        except PadkitError:
            results.append("refused")
    return results


def two_epochs(batches):
    """The pass that a sampler or stream would make next, and that of a later epoch."""
    first = list(batches)
    batches.set_epoch(3)
    return [[[row["id"] if isinstance(row, dict) else row for row in b] for b in epoch] for epoch in (first, batches)]


def public_names():
    """Each public name and each public member that padkit gives a public class."""
    for module in (hf_padkit, hf_padkit.rnn):
        for name in module.__all__:
            yield f"{module.__name__}:{name}"
            owners = [c for c in getattr(getattr(module, name), "__mro__", ()) if c.__module__.startswith("hf_padkit")]
            for member in sorted({member for owner in owners for member in vars(owner)}):
                if not member.startswith("_") or member in ("__call__", "__iter__", "__len__"):
                    yield f"{module.__name__}:{name}.{member}"


def parameters_of(value):
    """`[name, kind, default]` for each parameter. None for a property, a field or an exception."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    return [
        ["*" if "VAR" in p.kind.name else p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def padkit(*arguments):
    """What the command line prints."""
    with patch.object(sys, "argv", ["padkit", *arguments]), redirect_stdout(io.StringIO()) as out, chdir(DATA):
        try:
            runpy.run_module("hf_padkit", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"padkit {' '.join(arguments)} ended with status {stop.code}"
    return out.getvalue()


def flags_of(command):
    """The usage line, and for each flag whether it takes a value, its choices and its default."""
    text = padkit(*command.split(), "--help")
    flags = {"usage": text.partition("\n")[0]}
    options = text.partition("\nOptions:\n")[2].partition("\n\n")[0]
    for entry in re.split(r"\n(?=  -)", options):
        spelling = re.split(r"\s{2,}", entry.strip())[0]
        default = re.search(r"\[default: ([^;\]]*)", " ".join(entry.split()))
        value = " ".join(word for word in spelling.split() if not word.startswith("-"))
        choices = dict.fromkeys(value.strip("[]<>").split("|"), True) if "|" in value else {}
        for name in re.findall(r"(?<!\S)-[\w-]+", spelling):
            flags[name] = {"takes_value": bool(value), "choices": choices, "default": default and default[1]}
    return flags


def report_of(command):
    return json.loads(padkit(*COMMANDS[command]))


def weighted_draws():
    return WeightedRandomSampler(LENGTHS, 30, generator=torch.Generator().manual_seed(5))


def sampler_orders():
    options = SAMPLER_OPTIONS | {
        "unshuffled": {"batch_size": 5, "shuffle": False},
        "drop_last": {"batch_size": 5, "drop_last": True},
        "own_generator": {"batch_size": 5, "sampler": weighted_draws()},
        "global_generator": {"batch_size": 5, "sampler": WeightedRandomSampler(LENGTHS, 30)},
    }
    return {name: two_epochs(LengthGroupedBatchSampler(LENGTHS, seed=7, **given)) for name, given in options.items()}


def stream_orders():
    return {
        name: two_epochs(LengthGroupedStream(ROWS, seed=7, buffer_size=20, **given))
        for name, given in SAMPLER_OPTIONS.items()
    }


def masks():
    rows = [{"input_ids": [CLS, *range(10, 10 + length), SEP]} for length in (30, 12)]
    seeded = collated(UnifiedCollator(encoder_tokenizer(), task="masked_lm", seed=7), [rows, rows])
    collator = UnifiedCollator(encoder_tokenizer(), task="masked_lm", mlm_probability=0.4)
    torch.manual_seed(7)
    return {"seed": seeded, "global_generator": collated(collator, [rows, rows])}


def generations():
    model = AutoModelForCausalLM.from_pretrained(DATA / "model")
    prompts = [list(range(10, 10 + length)) for length in (3, 11, 6)]

    def sampled(**options):
        return generate(model, None, prompts, max_new_tokens=8, do_sample=True, **options)

    return {
        "one_seed": [result.token_ids for result in sampled(seed=7)],
        "a_seed_each": [result.token_ids for result in sampled(seed=[1, 2, 3], top_p=0.9, temperature=0.7)],
        "two_samples": [[result.token_ids for result in pair] for pair in sampled(seed=7, num_return_sequences=2)],
    }


SEEDED = {observe.__name__: observe for observe in (sampler_orders, stream_orders, masks, generations)}
