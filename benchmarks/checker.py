"""The default check of distilgpt2 beside importing Transformers and loading the model, each in a new process."""

import subprocess
import sys

from benchmarks.harness import Settings, print_figure, race

MODEL = "distilbert/distilgpt2"
LOAD = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

AutoTokenizer.from_pretrained(sys.argv[1])
AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(sys.argv[2])
"""


def run(settings: Settings) -> None:
    commands = {
        "import and load": ["-c", LOAD, MODEL, settings.device],
        "padkit check-consistency": ["-m", "hf_padkit", "check-consistency", MODEL, "--device", settings.device],
    }
    contenders = {name: lambda command=command: _run(command) for name, command in commands.items()}
    contenders["import and load"]()  # downloads the model, and warms the file cache for both
    seconds = race(contenders, settings.repeats, warm=True)
    print(f"\nThe default check of {MODEL}, seconds")
    for name, value in seconds.items():
        print_figure(name, value)
    print_figure(
        "check over import and load", seconds["padkit check-consistency"] / seconds["import and load"], at_most=3
    )


def _run(arguments: list[str]) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
