"""Holds one vision-language architecture to the promise. The oracle is each row as its processor alone reads it."""

import torch

from hf_padkit import PadkitError, UnifiedCollator, generate, left_pad, predict, score
from hf_padkit.engine.probe.cache import rules_for
from tests.support.vision import alone, image_rows, loss_of_the_rows, tiny_vlm
from tests.support.zoo_trial import TOLERANCE, Trial


@torch.no_grad()
def run_vision_trial(family):
    (model, processor), rows, trial = tiny_vlm(family), image_rows(family), Trial()
    singles, prompts = ([alone(processor, row, as_prompt=asked) for row in rows] for asked in (False, True))
    logits = [model(**one).logits[0] for one in singles]

    def compare(what, results, expected):
        for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, atol=TOLERANCE, rtol=0):
                return trial.problems.append(f"{what}: row {number} differs from its single run")

    compare("predict", predict(model, processor, rows), logits)
    scored = [(own[:-1].log_softmax(-1), one["labels"][0, 1:]) for own, one in zip(logits, singles, strict=True)]
    expected = [own[labels >= 0, labels[labels >= 0]] for own, labels in scored]
    compare("score", [one.token_logprobs for one in score(model, processor, rows)], expected)
    for kind, options in {
        "right": {"padding_side": "right"},
        "left": {"padding_side": "left"},
        "flat": {"padding_free": True},
    }.items():
        try:
            loss = model(**UnifiedCollator(processor, model=model, **options)(rows)).loss
            compare(f"the loss under {kind}", [loss], [loss_of_the_rows(model, processor, rows)])
            trial.offered[kind] = "yes"
        except PadkitError:
            trial.offered[kind] = str(rules_for(model, ()).for_images().verdict(kind).cause)
    if trial.offered["flat"] != "yes" and rules_for(model, ()).with_images("flat_on_padkit").safe:
        trial.offered["flat"] = "with padkit attention"
    new = [model.generate(**one, max_new_tokens=5)[0, one["input_ids"].shape[1] :] for one in prompts]
    compare(
        "generate", [torch.tensor(one.token_ids) for one in generate(model, processor, rows, max_new_tokens=5)], new
    )
    trial.generation = "yes" if rules_for(model, ()).with_images("decoding").safe else "one at a time"
    if trial.offered["left"] == "yes":
        last = model(**left_pad(processor, rows, model=model)).logits[:, -1]
        compare("left_pad", last, [model(**one).logits[0, -1] for one in prompts])
    skips_padding = rules_for(model, ()).with_images("flat_on_padkit").safe
    trial.savings = {
        "skip_padding": "flat row" if skips_padding else "no",
        "share_prefixes": "no",
        "sparse_head": "yes" if rules_for(model, ()).sparse_head.safe else "no",
        "continuous_batching": "no" if trial.generation == "yes" else trial.generation,
    }
    return trial
