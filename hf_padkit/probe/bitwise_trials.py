"""The trial of `bitwise=True`, at the model's own precision: does each example keep its bits in a batch?"""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from hf_padkit.errors import describe
from hf_padkit.layout.record import Kind, Layout
from hf_padkit.models.attention.backend import padkit_attention
from hf_padkit.models.batch_invariance import batch_invariant_kernels
from hf_padkit.models.introspection import main_output
from hf_padkit.models.model_rules import Verdict
from hf_padkit.models.tolerance import Results, largest_gap
from hf_padkit.probe.session import Probe
from hf_padkit.rows.ragged import Array


def same_bits_flat(probe: Probe) -> Verdict:
    return _same_bits(probe, "flat", [(1, 2), (5, 5, 19, 37)])


def same_bits_equal(probe: Probe) -> Verdict:
    return _same_bits(probe, "right", [(7, 7), (19, 19, 19)])


def _same_bits(probe: Probe, kind: Kind, batches: Sequence[Sequence[int]]) -> Verdict:
    probe_inputs, rules = probe.inputs, probe.rules
    target = probe_inputs.tokens(3)

    def run(examples: Sequence[Array]) -> Results:
        layout = Layout.of(kind, [len(example) for example in examples])
        arguments = rules.arguments(layout)
        if probe_inputs.has_targets:
            arguments["decoder_input_ids"] = np.tile(target, (len(examples), 1))
        output = main_output(probe_inputs.run(layout, examples, arguments))
        return layout.split(output) if kind == "flat" else list(output)

    try:
        with padkit_attention(probe.model) if kind == "flat" else nullcontext(), batch_invariant_kernels() as kernels:
            for lengths in batches:
                examples = [probe_inputs.example(min(length, rules.hard_limit or length)) for length in lengths]
                gap = largest_gap(run(examples), [result for example in examples for result in run([example])])
                if cause := kernels.why_bits_differ(gap):
                    return Verdict("unknown", cause)
    except Exception as error:
        return Verdict("unknown", f"a batch fails with {describe(error)}")
    return Verdict()
