"""Runs the checker on every architecture of the zoo, or on the model types named. Exits 1 on a false alarm."""

import os
import sys
import traceback
from pathlib import Path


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
    for name, head in pairs:
        try:
            problems = false_alarms(name, head)
        except Exception:
            problems = [traceback.format_exc(limit=-4)]
        for problem in problems:
            print(f"{name} {head}: {problem}", flush=True)
        failed += bool(problems)
    print(f"zoo checker: {len(pairs) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
