"""Holds every architecture of the zoo to the promise, with the checker too. Exits 1 on any problem.

It also fails if docs/model-table.md is out of date, and renews that page when it is given --write. Other arguments
name the only model types to try.
"""

import os
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from difflib import unified_diff
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADS = {"causal_lm": "Causal LM", "masked_lm": "Masked LM", "seq_cls": "Classifiers", "seq2seq": "Seq2seq"}
WITH_IMAGES = "Vision-language models, on rows with and without images"
COLUMNS = (
    "| Model type | Right | Left | Padding-free | Skips padding | Shares prefixes | Sparse head | Continuous batching |"
)
INTRODUCTION = """# Model table

What padkit measures on a tiny random model of each architecture, with Transformers {version} on a CPU. padkit never
reads this table: it [measures your model](models.md). `python .ci/zoo_table.py` checks it, and fails if an offered
layout, `predict`, `score` or greedy `generate` differs from the single runs, or if a refused layout works by hand.

The first three columns are the layouts that you can ask `UnifiedCollator` or `left_pad` for: `yes`, or the cause of the
refusal. The other four are the savings that [`explain`](models.md#what-your-model-gets) reports for inference, with
the [strategy](models.md#strategies) that makes them. "partly" means that a count on the tiny model found over a fifth
of its products with weights still on padding, or that sharing saved under 30% on rows that are mostly one beginning.

`predict`, `generate` and PadkitTrainer work on all {count} pairs, down to batches of equal length. "fails alone" means
that stock `generate` raises on a single prompt of this config.
"""


def try_pair(pair):
    import transformers

    from tests.support.checker_trial import false_alarms
    from tests.support.vision_trial import run_vision_trial
    from tests.support.zoo_trial import Trial, run_trial

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        if pair[0] == WITH_IMAGES:
            return run_vision_trial(pair[1])
        trial = run_trial(pair[1], pair[0])
        trial.problems += false_alarms(pair[1], pair[0])
        return trial
    except Exception:
        return Trial(problems=[traceback.format_exc(limit=-4)])


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(ROOT))
    import transformers

    from tests.support.vision import FAMILIES
    from tests.support.zoo import CONFIGS

    only = set(sys.argv[1:]) - {"--write"}
    names = {head: CONFIGS[head] for head in HEADS} | {WITH_IMAGES: FAMILIES}
    pairs = [(head, name) for head in names for name in names[head] if not only or name in only]
    lines, problems, current = [INTRODUCTION.format(version=transformers.__version__, count=len(pairs))], 0, None
    with ProcessPoolExecutor(int(os.environ.get("ZOO_PROCESSES", "2"))) as pool:
        for (head, name), trial in zip(pairs, pool.map(try_pair, pairs), strict=True):
            for problem in trial.problems:
                print(f"{name} {head}: {problem}", flush=True)
            problems += bool(trial.problems)
            if head != current:
                lines += ["\n" * bool(current) + f"## {HEADS.get(head, head)}\n"]
                lines += [COLUMNS, "|---" * 8 + "|"]
                current = head
            cells = [name, *trial.offered.values(), *trial.savings.values()]
            lines.append(f"| {' | '.join(cells)} |")
    page, table = ROOT / "docs" / "model-table.md", "\n".join(lines) + "\n"
    if not only and "--write" in sys.argv:
        page.write_text(table)
    elif not only and page.read_text() != table:
        sys.stdout.writelines(unified_diff(page.read_text().splitlines(True), table.splitlines(True), n=0))
        print("docs/model-table.md is out of date. Renew it with: python .ci/zoo_table.py --write")
        return 1
    print(f"zoo: {len(pairs) - problems} passed, {problems} failed")
    return int(problems > 0)


if __name__ == "__main__":
    sys.exit(main())
