"""Runs the checker on every architecture of the zoo, or on the model types named. Exits 1 on a false alarm."""

import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def problems_of(pair):
    import transformers

    from tests.support.checker_trial import false_alarms

    transformers.logging.set_verbosity_error()
    try:
        return false_alarms(*pair)
    except Exception:
        return [traceback.format_exc(limit=-4)]


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.zoo import CONFIGS

    only, failed = set(sys.argv[1:]), 0
    pairs = [(name, head) for head in CONFIGS for name in CONFIGS[head] if not only or name in only]
    with ProcessPoolExecutor(int(os.environ.get("ZOO_PROCESSES", "2"))) as pool:
        for (name, head), problems in zip(pairs, pool.map(problems_of, pairs), strict=True):
            for problem in problems:
                print(f"{name} {head}: {problem}", flush=True)
            failed += bool(problems)
    print(f"zoo checker: {len(pairs) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
