"""Runs the benchmarks beside their peers: `python -m benchmarks DATA [NAME[.PART] ...]`."""

import argparse
from importlib import import_module
from pathlib import Path

import transformers

from benchmarks.harness import Settings, import_padkit_from, use_threads

NAMES = ["collator", "sampler", "attention", "training", "generation", "prediction", "rnn", "profiling", "checker"]
NAMES += ["savings", "scoring", "unpadding", "trainers", "vision", "hybrids", "jobs", "first_calls"]
NAMES += ["reasoning", "losses", "prefix_cache"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of reference sets, or your own JSON Lines file")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    parser.add_argument("--small", action="store_true", help="tiny models for hybrids and first_calls, as a trial run")
    parser.add_argument("--checkout", type=Path, help="measure the hf_padkit of this checkout instead")
    arguments = parser.parse_args()
    if unknown := {name.partition(".")[0] for name in arguments.names} - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if arguments.checkout:
        import_padkit_from(arguments.checkout)
    use_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    settings = Settings(arguments.data, arguments.repeats, arguments.device, arguments.random_weights, arguments.small)
    for name in arguments.names or NAMES:
        module, _, part = name.partition(".")
        getattr(import_module(f"benchmarks.{module}"), part or "run")(settings)


if __name__ == "__main__":
    main()
