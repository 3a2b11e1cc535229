"""The padding fraction and real tokens per second that PadkitTrainer adds to its logs."""

import time
from dataclasses import dataclass

from transformers import TrainerCallback


@dataclass
class _Tally:
    real_tokens: int = 0
    positions: int = 0
    seconds: float = 0

    def logs(self) -> dict[str, float]:
        if not (self.positions and self.seconds):
            return {}
        return {
            "padding_fraction": 1 - self.real_tokens / self.positions,
            "real_tokens_per_second": self.real_tokens / self.seconds,
        }


class Throughput(TrainerCallback):  # type: ignore[misc]
    """Times whole steps, from loading their rows to the update. Evaluation and saving are left out."""

    def __init__(self) -> None:
        self._recent, self._whole_run, self._started = _Tally(), _Tally(), time.perf_counter()

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def count(self, real_tokens: int, positions: int) -> None:
        for tally in (self._recent, self._whole_run):
            tally.real_tokens += real_tokens
            tally.positions += positions

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._recent, self._whole_run = _Tally(), _Tally()

    def on_step_end(self, *_: object, **__: object) -> None:
        for tally in (self._recent, self._whole_run):
            tally.seconds += time.perf_counter() - self._started

    def since_last_log(self) -> dict[str, float]:
        recent, self._recent = self._recent, _Tally()
        return recent.logs()

    def of_whole_run(self) -> dict[str, float]:
        return self._whole_run.logs()
