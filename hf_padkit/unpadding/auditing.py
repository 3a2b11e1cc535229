"""Audits the calls of a backbone under `unpad`."""

from functools import partial

import numpy as np
import torch

from hf_padkit.engine.audit import Audit, Fault, Sample, run_plainly
from hf_padkit.engine.strategies.strategy import Pass
from hf_padkit.models.introspection import main_output
from hf_padkit.models.tolerance import Results
from hf_padkit.unpadding.backbone import PaddedBackboneCall


def run_audited(padded: PaddedBackboneCall, audit: Audit | None) -> object | None:
    """Gives the call's outputs, or None where an audit has given up the strategy and the call must be made again.

    In eval mode the real outputs are compared. In training, and for packed rows, a small batch runs first.
    """
    # The embeddings of images come with fields that cannot be cut into rows.
    if audit is None or padded.has_images or padded.runs_as_it_is:
        return padded.run()
    runs_first, passes = padded.backbone.training or bool(padded.origin), [one for _, one in padded.passes]
    outputs = None if runs_first else padded.run()
    for one in passes:
        sample = audit.sample(one, partial(padded.sequences_of, np.array(one.numbers)), runs_each=1 + runs_first)
        if sample and (fault := _fault_in(padded, audit, sample, one, outputs)):
            audit.give_up(fault, f"row {one.numbers[sample.places[fault.place]]} of a batch")
            return None
    for one in passes:
        audit.count(one)
    return padded.run() if runs_first else outputs


def _fault_in(padded: PaddedBackboneCall, audit: Audit, sample: Sample, one: Pass, outputs: object) -> Fault | None:
    rows, rules = np.array(one.numbers)[sample.places], padded.choice.rules

    def alone() -> Results:
        runs = (run_plainly(padded.backbone, rules, one, partial(padded.alone, row)) for row in rows.tolist())
        return [main_output(output)[0] for output in runs]

    def pairs(singles: Results) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if outputs is None:
            batch = main_output(padded.with_rows(rows, one.strategy).run())
        else:
            batch = main_output(outputs)[rows.tolist()]
        masks = torch.as_tensor(padded.real[rows], device=batch.device)
        ours = [row[real] for row, real in zip(batch, masks, strict=True)] if rules.output == "tokens" else batch
        return list(zip(ours, singles, strict=True))

    return audit.find_fault(sample, alone, pairs)
