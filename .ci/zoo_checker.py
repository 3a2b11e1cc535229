"""Runs the checker on every architecture of the zoo, or on the model types named. Exits 1 on a false alarm."""

import os
import sys
import traceback
from pathlib import Path

SLOW_CASES_EVERY = 8  # of the architectures, unless they are named


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import transformers

    from tests.support.checker_trial import false_alarms
    from tests.support.zoo import CONFIGS

    transformers.logging.set_verbosity_error()
    only = set(sys.argv[1:])
    pairs = [(name, head) for head in CONFIGS for name in CONFIGS[head] if not only or name in only]
    failed = 0
    for number, (name, head) in enumerate(pairs):
        slow_cases = ("score", "unpad") if only or number % SLOW_CASES_EVERY == 0 else ()
        try:
            problems = false_alarms(name, head, slow_cases)
        except Exception:
            problems = [traceback.format_exc(limit=-4)]
        for problem in problems:
            print(f"{name} {head}: {problem}", flush=True)
        failed += bool(problems)
    print(f"zoo checker: {len(pairs) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
