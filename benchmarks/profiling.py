"""`padkit profile` beside batched tokenizing alone, its growth with the data, and how fast the command starts."""

import json
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Settings, print_figure, print_ratios, race

TOKENIZER = "distilbert/distilgpt2"
FEW_ROWS, MANY_ROWS = 100_000, 1_000_000
# Short rows are the hardest case: reading and planning cost by the row, tokenizing by the character.
ROW_CHARACTERS = 100

PADKIT = [sys.executable, "-m", "hf_padkit"]
TOKENIZE_ALONE = """
import json, sys
from itertools import islice
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
with open(sys.argv[2]) as lines:
    while texts := [json.loads(line)["text"] for line in islice(lines, 1000)]:
        tokenizer(texts)
"""
# A child's peak memory counts from its parent's, so a small process stands between this one and the command.
PEAK_MEMORY = """
import resource, subprocess, sys

subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def run(settings: Settings) -> None:
    print("\nStart-up, seconds")
    starts = race({option: lambda option=option: _output([*PADKIT, option]) for option in ("--help", "--version")}, 5)
    for option, seconds in starts.items():
        print_figure(f"padkit {option}", seconds, at_most=0.5)

    rows = settings.rows("sst2_dev.jsonl")
    texts = [text[:ROW_CHARACTERS] for row in rows if (text := row.get("text") or row.get("prompt"))]
    if not texts or not isinstance(texts[0], str):
        print("\nSkipped the rest: the data has no text or prompt column.")
        return
    with TemporaryDirectory() as folder:
        files = {count: _write(Path(folder), texts, count) for count in (1, FEW_ROWS, MANY_ROWS)}
        _beside_tokenizing(files[FEW_ROWS], settings.repeats)
        _growth(files)


def _beside_tokenizing(file: Path, repeats: int) -> None:
    contenders = {
        "padkit": lambda: _output(_profile(file)),
        "batched tokenizing alone": lambda: _output([sys.executable, "-c", TOKENIZE_ALONE, TOKENIZER, str(file)]),
    }
    seconds = race(contenders, repeats)
    print_ratios(f"Profile {FEW_ROWS:,} short rows, each as a whole process", seconds, {})
    print_figure("time over tokenizing alone", seconds["padkit"] / seconds["batched tokenizing alone"], at_most=1.5)


def _growth(files: dict[int, Path]) -> None:
    seconds, megabytes = {}, {}
    for count, file in files.items():
        start = time.perf_counter()
        megabytes[count] = float(_output([sys.executable, "-c", PEAK_MEMORY, *_profile(file)]))
        seconds[count] = time.perf_counter() - start
    print(f"\nFrom {FEW_ROWS:,} to {MANY_ROWS:,} rows")
    for count in (FEW_ROWS, MANY_ROWS):
        print_figure(f"seconds at {count:,}", seconds[count])
        print_figure(f"peak MiB at {count:,}", megabytes[count])
    per_row = {count: (seconds[count] - seconds[1]) / count for count in (FEW_ROWS, MANY_ROWS)}
    print_figure("growth in time per row, less start-up", per_row[MANY_ROWS] / per_row[FEW_ROWS], at_most=1.25)
    print_figure("growth in peak memory", megabytes[MANY_ROWS] / megabytes[FEW_ROWS], at_most=1.25)


def _write(folder: Path, texts: list[str], count: int) -> Path:
    file = folder / f"{count}.jsonl"
    with file.open("w") as lines:
        lines.writelines(islice(cycle(json.dumps({"text": text}) + "\n" for text in texts), count))
    return file


def _profile(file: Path) -> list[str]:
    return [*PADKIT, "profile", str(file), "--tokenizer", TOKENIZER, "--json"]


def _output(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
