"""Holds the checker's verdicts on one architecture against batches that are built by hand."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_padkit import check_consistency
from tests.support.zoo import tiny_model, token_rows

TOLERANCE = 1e-3  # passes reach 1e-4 on these models, and the smallest real fault is 4e-2
LENGTHS = (3, 23, 9)


def word_tokenizer(pad_token="<pad>"):
    """Fits the zoo's models: 0 is <pad> and 2 is the EOS."""
    words = ["<pad>", "<unk>", "</s>", "<mask>", "<b>", "[red]", *"abcdefghijklmnopqrstuvwxyz", *map(str, range(96))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "eos_token": "</s>", "mask_token": "<mask>", "pad_token": pad_token}
    return PreTrainedTokenizerFast(tokenizer_object=core, **special)


def false_alarms(model_type, head):
    """What the checker says against this model that a batch by hand does not bear out."""
    model = tiny_model(model_type, head)
    report = check_consistency(model)
    problems = [f"{case.name} fails ({case.cause}): {case.reason}" for case in report.cases if case.status == "fail"]
    for case in report.cases:
        if case.status == "unsupported" and not (case.cause and case.fix and case.first_module):
            problems.append(f"{case.name} is unsupported without a cause, a fix and a module")
    if not report.ok and not problems and _right_padding_works(model, head):
        problems.append(f"it is not ok, although right padding works by hand: {report.cases[0].reason}")
    return problems


@torch.no_grad()
def _right_padding_works(model, head):
    config = model.config.get_text_config()
    reads_the_end = model.config.is_encoder_decoder and head == "seq_cls"
    end = config.eos_token_id if reads_the_end else None

    def logits(rows):
        width, pad = max(map(len, rows)), getattr(config, "pad_token_id", None) or 0
        batch = {"input_ids": [row + [pad] * (width - len(row)) for row in rows]}
        batch["attention_mask"] = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        if head == "seq2seq":
            batch["decoder_input_ids"] = [[11, 12, 13]] * len(rows)
        return model(**{name: torch.tensor(value) for name, value in batch.items()}).logits

    def single_runs(stretch):
        rows = token_rows([length * stretch for length in LENGTHS], end=end)
        return rows, [logits([row])[0] for row in rows]

    # Only a batch that raises speaks against padding. A single run that raises is this trial's own failure.
    try:
        rows, singles = single_runs(1)
    except Exception:
        rows, singles = single_runs(5)  # some models pool more tokens than the shortest row has
    try:
        pairs = zip(logits(rows), singles, strict=True)
        return all((ours[: len(alone)] - alone).abs().max() < TOLERANCE for ours, alone in pairs)
    except Exception:
        return False
