"""Audits the calls of a backbone under `unpad`."""

from dataclasses import dataclass

import numpy as np
import torch

from hf_padkit.engine.audit import Audit, Rerun
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.models.introspection import main_output
from hf_padkit.models.model_rules import ModelRules
from hf_padkit.models.tolerance import Results
from hf_padkit.rows.ragged import Array
from hf_padkit.unpadding.backbone import PaddedBackboneCall


def run_audited(padded: PaddedBackboneCall, audit: Audit | None) -> object | None:
    """Gives the call's outputs, or None where an audit has given up the strategy and the call must be made again.

    In eval mode the real outputs are compared. In training, and for packed rows, a small batch runs first.
    """
    # The embeddings of images come with fields that cannot be cut into rows.
    if audit is None or padded.has_images or padded.runs_as_it_is:
        return padded.run()
    rerun, passes = _Rows(padded), [one for _, one in padded.passes]
    if padded.backbone.training or padded.origin:
        return padded.run() if audit.accepts_in_advance(passes, rerun) else None
    outputs, audit = padded.run(), Audit(audit.model, streams=False)
    return outputs if all(audit.accepts(one, outputs, rerun) for one in passes) else None


@dataclass(frozen=True)
class _Rows(Rerun[object]):
    padded: PaddedBackboneCall
    noun = "row"

    @property
    def rules(self) -> ModelRules:
        return self.padded.choice.rules

    def can_differ(self, batch: Pass) -> bool:
        return True

    def sequences(self, batch: Pass) -> list[Array]:
        return self.padded.sequences_of(np.array(batch.numbers))

    def alone(self, batch: Pass, place: int, *, sparse: bool) -> torch.Tensor:
        return main_output(self.padded.alone(batch.numbers[place]))[0]

    def paired(self, batch: Pass, result: object, place: int, alone: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        row = batch.numbers[place]
        return self._unpadded(main_output(result)[row], row), alone

    def together(self, batch: Pass, places: list[int]) -> Results:
        rows = np.array(batch.numbers)[places]
        return list(map(self._unpadded, main_output(self.padded.with_rows(rows, batch.strategy).run()), rows))

    def _unpadded(self, output: torch.Tensor, row: int) -> torch.Tensor:
        real = torch.as_tensor(self.padded.real[row], device=output.device)
        return output[real] if self.rules.output == "tokens" else output
