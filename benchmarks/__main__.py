"""Runs the benchmarks beside their peers: `python -m benchmarks DATA [NAME ...]`."""

import argparse
from importlib import import_module
from pathlib import Path

import transformers

from benchmarks.harness import Settings, use_threads

NAMES = ["collator", "sampler", "attention", "training", "generation", "prediction", "rnn", "profiling", "checker"]
NAMES += ["savings", "scoring", "unpadding", "vision", "hybrids", "jobs"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of reference sets, or your own JSON Lines file")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    use_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    settings = Settings(arguments.data, arguments.repeats, arguments.device, arguments.random_weights)
    for name in arguments.names or NAMES:
        import_module(f"benchmarks.{name}").run(settings)


if __name__ == "__main__":
    main()
