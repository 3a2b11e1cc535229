"""`bitwise=True`: every result of a batch against the same call with that input alone, with no tolerance."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from hf_padkit.check.cases.generate_case import padkit_generate, prompts_of, stock_generate
from hf_padkit.check.diagnosis.causes import ONE_AT_A_TIME, Finding
from hf_padkit.check.diagnosis.single_runs import Baseline, Comparison, Gap, differences
from hf_padkit.check.diagnosis.verdicts import case_of
from hf_padkit.check.inputs.subject import Subject
from hf_padkit.check.report import Case
from hf_padkit.errors import PadkitWarning
from hf_padkit.inference.prediction import predict
from hf_padkit.inference.scoring import score

_Call = Callable[[Sequence[int]], list[torch.Tensor]]


def check_bitwise(comparison: Comparison[Subject]) -> Case:
    calls = dict(_calls(comparison.subject))

    def measure(baseline: Baseline) -> Gap:
        for name, call in calls.items():
            alone = [call([member])[0] for member in comparison.members]
            for members in (comparison.members, comparison.members[:0:-1]):
                gaps = {at: differences(ours, alone[at]) for at, ours in zip(members, call(members), strict=True)}
                if not (gap := Gap.among(gaps, 0.0, f"It shows in {name}.")).ok:
                    return gap
        return Gap(0.0, 0.0, remark=f"Equal to the bit: {', '.join(calls)}.")

    with warnings.catch_warnings(record=True, action="always", category=PadkitWarning) as caught:
        gap = comparison.native.measure(measure)
    slower = dict.fromkeys(str(one.message) for one in caught if "bitwise=True" in str(one.message))
    finding = Finding("unknown", "With bitwise=True, a result still depends on its batch.", ONE_AT_A_TIME)
    return case_of(
        comparison, "bitwise", replace(gap, remark=" ".join([gap.remark, *slower])), None if gap.ok else finding
    )


def _calls(subject: Subject) -> Iterator[tuple[str, _Call]]:
    model, processor = subject.model, subject.image_processor
    yield "predict", lambda members: predict(model, subject.tokenizer, subject.rows(members), bitwise=True)
    if not (subject.task.generates and subject.reads_text):
        return
    prompts = prompts_of(subject)

    def scored(members: Sequence[int]) -> list[torch.Tensor]:
        scores = score(model, processor, subject.rows(members, labelled=True), bitwise=True)
        return [torch.tensor([one.logprob, *one.token_logprobs.tolist()]) for one in scores]

    def generated(members: Sequence[int]) -> list[torch.Tensor]:
        results = padkit_generate(subject, [prompts[member] for member in members], bitwise=True, logprobs=True)
        return [torch.tensor([*one.token_ids, *(one.logprobs or ())]) for one in results]

    yield "score", scored
    with suppress(Exception):  # the `generate` case tells of a model that cannot generate at all
        stock_generate(subject, prompts[0].single(), steps=1)
        yield "generate", generated
