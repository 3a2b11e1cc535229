"""Tries one architecture in the shortest calls of the collator and `left_pad`. The oracle is each row alone."""

import warnings

import torch
from transformers import AutoTokenizer, Trainer

from hf_padkit import PadkitError, UnifiedCollator, left_pad
from tests.support.training import arguments, gradient_of, numeral_tokenizer, relative_error, steps_of
from tests.support.zoo import tiny_model, token_rows

LENGTHS = (5, 18, 9, 4)


def tokenizer_of_a_checkpoint(model, folder, **options):
    """A tokenizer that was loaded from a folder with this model's config, and no weights."""
    model.config.architectures = [type(model).__name__]
    numeral_tokenizer(**options).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model.config.save_pretrained(folder)
    return tokenizer


def try_first_uses(model_type, head, folder):
    """Return "right", "refused", "fails alone" or what went wrong, for each use."""
    model = tiny_model(model_type, head)
    tokenizer = tokenizer_of_a_checkpoint(model, folder, padding_side="left")
    rows, outcomes = _rows_for(model, head), {}
    uses = {"generate": _generate} if head in ("causal_lm", "seq2seq") and model.can_generate() else {}
    for name, use in (uses | {"loader": _plain_loader, "trainer": _trainer}).items():
        with warnings.catch_warnings(action="ignore"):
            steps = use(model, tokenizer, rows, folder)
            try:
                next(steps)
            except Exception:
                outcomes[name] = "fails alone"
                continue
            try:
                outcomes[name] = "right" if next(steps) else "differs from the rows alone"
            except PadkitError:
                outcomes[name] = "refused"
    return outcomes


def _rows_for(model, head):
    ends = head == "seq_cls" and model.config.is_encoder_decoder
    ids = token_rows(LENGTHS, seed=1, end=model.config.get_text_config().eos_token_id if ends else None)
    labels = {"seq_cls": [0, 1, 1, 0], "seq2seq": token_rows((3, 6, 2, 4), seed=2)}.get(head, ids)
    return [{"input_ids": each, "labels": label} for each, label in zip(ids, labels, strict=True)]


def _alone(row):
    return {
        name: torch.tensor([cell]) for name, cell in (row | {"attention_mask": [1] * len(row["input_ids"])}).items()
    }


# Each use yields once it has run the rows alone, and then yields whether the batch agrees.


def _generate(model, tokenizer, rows, _):
    options = {"max_new_tokens": 5, "do_sample": False, "num_beams": 1, "eos_token_id": None}
    prompts = [row["input_ids"] for row in rows]
    alone = [model.generate(**_alone({"input_ids": ids}), **options)[0, -5:].tolist() for ids in prompts]
    yield
    yield model.generate(**left_pad(tokenizer, prompts), **options)[:, -5:].tolist() == alone


def _plain_loader(model, tokenizer, rows, _):
    alone = [model(**_alone(row)).logits[0] for row in rows]
    yield
    batch = UnifiedCollator(tokenizer)(rows)
    logits = model(**batch).logits
    if logits.ndim == 3:
        is_source = logits.shape[1] == batch["input_ids"].shape[1]
        logits = [
            row[real]
            for row, real in zip(
                logits, batch["attention_mask"] == 1 if is_source else batch["labels"] >= 0, strict=True
            )
        ]
    yield all(torch.allclose(ours, theirs, atol=1e-3, rtol=0) for ours, theirs in zip(logits, alone, strict=True))


def _trainer(model, tokenizer, rows, folder):
    model.train = lambda mode=True: model  # so that no dropout draws
    model.config.use_cache = False  # as Trainer sets it
    singles = list(map(_alone, rows))
    losses = torch.stack([model(**single).loss for single in singles])
    other_first = singles[0]["labels"].clone()
    other_first.view(-1)[0] = 1
    skips_the_first = model(**singles[0] | {"labels": other_first}).loss == losses[0]
    counts = torch.tensor([single["labels"].numel() - int(skips_the_first) for single in singles])
    (losses @ (counts / counts.sum())).backward()
    expected = gradient_of(model)
    yield
    trainer = Trainer(model, arguments(folder), UnifiedCollator(tokenizer), rows)
    yield relative_error(steps_of(trainer), expected) < 1e-3
