"""Generation in a batch, by padkit's `generate` and by stock `generate` on `left_pad`'s batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile, zip_longest
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin, LogitsProcessorList

from hf_padkit.check.batches import Fields
from hf_padkit.check.comparison import Baseline, Gap, ModelComparison
from hf_padkit.check.diagnosis import ONE_AT_A_TIME, Finding, blamed, case_of, skipped
from hf_padkit.check.report import ROUNDING_CHANGES_RESULTS, Case
from hf_padkit.check.results import differences, largest_difference
from hf_padkit.check.subjects import CheckedExample, ModelSubject, at_its_best
from hf_padkit.errors import PadkitError, describe
from hf_padkit.generation.generating import Generation, generate
from hf_padkit.generation.left_padding import left_pad
from hf_padkit.models.introspection import core_of, main_output

DOES_NOT_GENERATE = "The model does not generate."
NEW_TOKENS = 3
# The scores are compared, so nothing that the model's defaults would add to them is wanted.
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": NEW_TOKENS}
_GREEDY |= {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0, "forced_eos_token_id": None}
_HEARD: dict[str, Any] = {"do_sample": False, "num_beams": 1, "max_new_tokens": NEW_TOKENS}


@dataclass(frozen=True)
class Continuation:
    start: list[int]
    """What the decoder began from."""
    tokens: list[int]
    scores: list[torch.Tensor]


def check_generate(comparison: ModelComparison, name: str) -> Case:
    subject, rules = comparison.subject, comparison.subject.rules
    if not subject.task.generates or not isinstance(core_of(subject.model), GenerationMixin):
        return skipped(name, DOES_NOT_GENERATE)
    if not subject.reads_text:
        return _check_transcripts(comparison)
    prompts = prompts_of(subject)

    @cache
    def alone(baseline: Baseline) -> list[Continuation]:
        with baseline.precision():
            return [stock_generate(subject, prompt.single())[0] for prompt in prompts]

    def together(batch: Fields | None, baseline: Baseline) -> Gap:
        expected = alone(baseline)
        with baseline.precision():
            batched = _by_padkit(subject, prompts, expected) if batch is None else stock_generate(subject, batch)
        return _compare(subject, batched, expected, baseline)

    try:
        alone(comparison.native)
    except Exception as error:
        return skipped(name, f"Stock generate fails on a single prompt with {describe(error)}.")
    gaps = [comparison.measure(partial(together, None))]
    try:
        left = dict(left_pad(subject.tokenizer, [prompt.row(False) for prompt in prompts], model=subject.model))
    except PadkitError:
        gaps[0] = gaps[0].remarked("left_pad refuses this model, so only padkit's generate was run.")
    else:
        gaps.append(comparison.measure(partial(together, left)))
    if (gap := max(gaps, key=lambda gap: (not gap.ok, gap.first_difference is not None, gap.value))).ok:
        if (native := comparison.native).is_half and _rounding_could_turn_a_token(gaps, alone(native), native):
            gap = gap.remarked(ROUNDING_CHANGES_RESULTS)
        return case_of(comparison, name, gap)
    batch = at_its_best(subject, comparison.members, rules.padded_kind() if rules.encoder_decoder else "left")
    reason = "A forward pass over a padded batch is right, so the fault lies in the steps that use the cache."
    case = blamed(comparison, name, gap, batch, Finding("unknown", reason, ONE_AT_A_TIME), follow=True)
    return replace(case, worst_token=None, worst_token_text=None)


def _rounding_could_turn_a_token(gaps: Sequence[Gap], alone: Sequence[Continuation], baseline: Baseline) -> bool:
    """A few new tokens show little, so it is enough that the scores move by as much as separates the best two."""
    margins = [float(-scores.topk(2).values.diff()) for continuation in alone for scores in continuation.scores]
    # A gap with another tolerance was measured in float32, since the native one was larger than its own.
    was_widened = any(gap.tolerance != baseline.tolerance for gap in gaps)
    return was_widened or any(gap.first_difference or 2 * gap.value > min(margins) for gap in gaps)


def prompts_of(subject: ModelSubject) -> list[CheckedExample]:
    limit, prompts = subject.rules.hard_limit and max(subject.rules.hard_limit - NEW_TOKENS, 1), []
    for example in subject.examples:
        inputs = {name: cell for name, cell in example.inputs.items() if name != "decoder_input_ids"}
        if subject.reads_text:
            inputs.setdefault("attention_mask", np.ones(example.length, dtype=np.int64))
        prompt = replace(example, inputs=inputs)
        if not (subject.rules.encoder_decoder or example.images):
            has_ended = inputs["input_ids"][-1] == subject.end_token and example.length > 1
            prompt = prompt.keeping(np.arange(example.length - has_ended)[:limit])
        prompts.append(prompt)
    return prompts


def padkit_generate(subject: ModelSubject, prompts: Sequence[CheckedExample], **options: Any) -> list[Generation]:
    rows = [prompt.row(False) for prompt in prompts]
    greedy = _GREEDY if subject.reads_text else _HEARD
    return generate(subject.model, subject.image_processor, rows, **greedy, **options)


def _check_transcripts(comparison: ModelComparison) -> Case:
    """Whisper's `generate` runs several loops of its own, so the logits are taken from the model's passes."""
    subject, clips = comparison.subject, prompts_of(comparison.subject)

    def recorded(baseline: Baseline, run: Callable[[], Any]) -> tuple[Any, list[torch.Tensor]]:
        seen: list[torch.Tensor] = []

        def record(_: object, __: object, output: object) -> None:
            seen.extend(main_output(output)[:, -1].to("cpu", torch.float32, copy=True))

        with baseline.precision(), core_of(subject.model).register_forward_hook(record):
            return run(), seen

    def alone(baseline: Baseline, clip: CheckedExample) -> tuple[Any, list[torch.Tensor]]:
        return recorded(baseline, lambda: subject.call(subject.model.generate, clip.single(), **_HEARD)[0].tolist())

    def measure(baseline: Baseline) -> Gap:
        (results, together), gaps = recorded(baseline, partial(padkit_generate, subject, clips)), {}
        for member, (clip, result) in enumerate(zip(clips, results, strict=True)):
            tokens, steps = alone(baseline, clip)
            nearest = [min(largest_difference([row], [step]) for row in together) for step in steps]
            gaps[member] = torch.tensor(nearest)
            ours = result.token_ids[: -1 if result.finish_reason == "eos" else None]
            if ours and ours not in (tokens[-len(ours) :], tokens[-len(ours) - 1 : -1]):
                remark = f"Clip {clip.number} gets the tokens {ours} in the batch, and {tokens} alone."
                return Gap(max(nearest) or 1.0, 0.0, remark=remark)  # in half precision, float32 has the last word
        return Gap.among(gaps, baseline.tolerance)

    try:
        alone(comparison.native, clips[0])
    except Exception as error:
        return skipped("generate", f"Stock generate fails on a single clip with {describe(error)}.")
    finding = Finding("unknown", "A clip gets other scores in a batch than alone.", ONE_AT_A_TIME)
    return case_of(comparison, "generate", gap := comparison.measure(measure), None if gap.ok else finding)


def stock_generate(subject: ModelSubject, batch: Fields, steps: int = NEW_TOKENS) -> list[Continuation]:
    options = _GREEDY | {"max_new_tokens": steps, "return_dict_in_generate": True, "output_scores": True}
    output = subject.call(subject.model.generate, batch, **options)
    scores, begun = torch.stack(output.scores, 1).float().cpu(), output.sequences.shape[1] - len(output.scores)
    rows = zip(output.sequences.tolist(), scores, strict=True)
    return [Continuation(ids[:begun], ids[begun:], list(steps)) for ids, steps in rows]


def _by_padkit(
    subject: ModelSubject, prompts: list[CheckedExample], expected: list[Continuation]
) -> list[Continuation]:
    """`generate` returns no scores, so a logits processor files them under the tokens that they follow."""
    seen: dict[tuple[int, ...], list[torch.Tensor]] = defaultdict(list)

    def record(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for ids, row in zip(input_ids.tolist(), scores, strict=True):
            seen[tuple(ids)].append(row.to("cpu", torch.float32, copy=True))
        return scores

    results = padkit_generate(subject, prompts, logits_processor=LogitsProcessorList([record]))
    continuations = []
    for result, alone in zip(results, expected, strict=True):
        steps = [seen[(*alone.start, *alone.tokens[:step])] for step in range(len(alone.tokens))]
        # Decoders of an encoder-decoder model all start alike, so several rows may be filed together.
        scores = [
            min(filed, key=lambda row: largest_difference([row], [wanted]))
            for filed, wanted in zip(takewhile(bool, steps), alone.scores, strict=False)
        ]
        continuations.append(Continuation(alone.start, result.token_ids, scores))
    return continuations


def _compare(
    subject: ModelSubject, batched: Sequence[Continuation], expected: Sequence[Continuation], baseline: Baseline
) -> Gap:
    """Scores count up to the first differing token, since after it the two runs read different texts."""
    gaps, partings = {}, []
    for member, (ours, alone) in enumerate(zip(batched, expected, strict=True)):
        pairs = enumerate(zip_longest(ours.tokens[: len(alone.tokens)], alone.tokens))
        step = next((step for step, (token, wanted) in pairs if token != wanted), None)
        steps = len(alone.tokens) if step is None else step + 1
        if len(ours.scores) < steps:
            return baseline.no_result("The batch stops before the single run does.")
        gaps[member] = differences(torch.stack(ours.scores[:steps]), torch.stack(alone.scores[:steps]))
        if step is not None:
            best, second = alone.scores[step].topk(2).values.tolist()
            tokens = {"alone": alone.tokens[step], "batched": ours.tokens[step]}
            partings.append(
                {"example": subject.examples[member].number, "step": step, **tokens, "margin": best - second}
            )
    gap = Gap.among(gaps, baseline.tolerance)
    if not partings:
        return gap
    parting = max(partings, key=lambda parting: parting["margin"])
    # Two scores that each move by the tolerance can close a margin of twice that.
    gap = replace(gap, value=max(gap.value, parting["margin"] / 2))
    words = [repr(subject.token_text(parting[run]) or parting[run]) for run in ("alone", "batched")]
    remark = (
        f"New token {parting['step']} of example {parting['example']} is {words[0]} alone and {words[1]} in the batch. "
        f"Alone, the top two scores are {parting['margin']:.2g} apart and the noise is {baseline.noise:.2g}: "
        f"{'a near tie' if gap.ok else 'no near tie explains this'}."
    )
    return replace(gap, remark=remark, first_difference=parting | {"noise": baseline.noise, "near_tie": gap.ok})
