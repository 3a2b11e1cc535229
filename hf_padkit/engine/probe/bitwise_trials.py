"""The trial of `bitwise=True`, at the model's own precision: does each example keep its bits in a batch?"""

from collections.abc import Sequence

import numpy as np

from hf_padkit.engine.probe.session import Probe, trial
from hf_padkit.engine.strategies.flat import FLAT_ROW
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS
from hf_padkit.engine.strategies.strategy import Strategy
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.introspection import main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.rows.ragged import Array


@trial(kernels="real")
def same_bits_flat(probe: Probe) -> Verdict:
    return _same_bits(probe, FLAT_ROW, [(1, 2), (5, 5, 19, 37)])


@trial(kernels="real")
def same_bits_equal(probe: Probe) -> Verdict:
    return _same_bits(probe, EQUAL_LENGTHS, [(7, 7), (19, 19, 19)])


def _same_bits(probe: Probe, strategy: Strategy, batches: Sequence[Sequence[int]]) -> Verdict:
    inputs, rules = probe.inputs, probe.rules
    target = inputs.tokens(3)

    def run(examples: Sequence[Array]) -> Results:
        targets = {"decoder_input_ids": np.tile(target, (len(examples), 1))} if inputs.has_targets else {}
        output = main_output(inputs.run_pass(strategy, rules, examples, targets))
        return strategy.layout(examples).split(output) if strategy.kind == "flat" else list(output)

    with batch_invariant_kernels() as kernels:
        for lengths in batches:
            examples = [inputs.example(min(length, rules.hard_limit or length)) for length in lengths]
            gap = largest_gap(run(examples), [result for example in examples for result in run([example])])
            if cause := kernels.why_bits_differ(gap):
                return Verdict("unknown", cause)
    return Verdict()
