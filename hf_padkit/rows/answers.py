"""Encodes rows that hold an answer: a prompt with its completion, or a question with a span of its context."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import IGNORED, SPAN_FIELDS, Row
from hf_padkit.rows.ragged import Array, Cell, is_single, numbers_in
from hf_padkit.rows.tables import aligned_columns, rows_of
from hf_padkit.rows.tokenizing import (
    Tokenizer,
    frame_of,
    require_text,
    tokenize,
    tokenize_texts,
)

# A template may put a line break and an EOS after the token that ends the turn.
_MOST_TOKENS_AFTER_AN_ANSWER = 2


def encode_completions(
    tokenizer: Tokenizer, prompts: list[str], completions: list[str], ignored: int | None
) -> list[Row]:
    end = tokenizer.eos_token or tokenizer.sep_token
    end_ids = [tokenizer.convert_tokens_to_ids(end)] if end else []
    rows = []
    for (head, tail), completion in zip(heads_and_tails(tokenizer, prompts, completions), completions, strict=True):
        if end and not completion.rstrip().endswith(end):
            tail += end_ids
        rows.append(token_row(head + tail, None if ignored is None else [ignored] * len(head) + tail))
    return rows


def heads_and_tails(
    tokenizer: Tokenizer, prompts: list[str], completions: list[str]
) -> Iterator[tuple[list[int], list[int]]]:
    """The prompt keeps the very tokens that it has alone, as it will when the model is asked to complete it."""
    closing, distinct = len(frame_of(tokenizer).closing), list(dict.fromkeys(prompts))
    wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    encoded = [row["input_ids"] for row in tokenize_texts(tokenizer, [*distinct, *wholes])]
    unclosed = [ids[: len(ids) - closing] for ids in encoded]
    heads = dict(zip(distinct, unclosed, strict=False))
    for head, whole, completion in zip(
        map(heads.__getitem__, prompts), unclosed[len(distinct) :], completions, strict=True
    ):
        yield head, whole[len(head) :] if whole[: len(head)] == head else mid_text_tokens(tokenizer, completion)


def without_its_answer(row: Row) -> Row:
    """Cut an encoded row off before its last answer, where its labels show one at its end."""
    ids, labels = numbers_in(row["input_ids"]), None if is_single(row.get("labels")) else numbers_in(row["labels"])
    if ids is None or labels is None or ids.ndim != 1 or ids.shape != labels.shape:
        return row
    if (length := prompt_length(ids, labels, np.asarray(row.get("attention_mask", ids >= 0)) != 0)) == len(ids):
        return row
    return row | {name: cell[:length] for name, cell in aligned_columns(row, but=("images",)).items()}


def prompt_length(ids: Array, labels: Array, real: Array) -> int:
    """Return where the last run of labels begins, or the whole length for a plain text or an unanswered chat."""
    is_learnt = labels != IGNORED
    if not is_learnt.any() or (labels != ids)[is_learnt].any():
        return len(ids)
    start = int(np.flatnonzero(is_learnt & ~np.append(False, is_learnt[:-1]))[-1])
    unlearnt_tail = int((real & ~is_learnt)[start:].sum())
    return start if real[:start].sum() > 1 and unlearnt_tail <= _MOST_TOKENS_AFTER_AN_ANSWER else len(ids)


def token_row(ids: list[int], labels: list[int] | None) -> Row:
    return {"input_ids": ids, "attention_mask": [1] * len(ids)} | ({} if labels is None else {"labels": labels})


def mid_text_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of `text` in mid-stream. At the start of a text, SentencePiece would put a space before it."""
    for anchor in ("\n", "0", "."):
        head, whole = tokenize(tokenizer, [anchor, anchor + text], add_special_tokens=False)["input_ids"]
        if whole[: len(head)] == head:
            return list(whole[len(head) :])
    return list(tokenize(tokenizer, text, add_special_tokens=False)["input_ids"])


def encode_extractions(
    tokenizer: Tokenizer, rows: Sequence[Row], numbers: Sequence[int], limit: int | None
) -> list[Row]:
    """Each question and context as a pair, with the first and last token of its answer where it has `answers`."""
    if not getattr(tokenizer, "is_fast", False):
        raise PadkitError(f"Row {numbers[0]}: finding an answer's tokens needs offsets. Load a fast tokenizer.")
    results = []
    for row, number in zip(rows, numbers, strict=True):
        texts = [require_text(row[name], name, number) for name in ("question", "context")]
        encoded = tokenize(tokenizer, *texts, return_offsets_mapping=True)
        if limit and (excess := len(encoded["input_ids"]) - limit) > 0:
            cut = "only_second" if encoded.sequence_ids().count(1) > excess else "longest_first"
            encoded = tokenize(tokenizer, *texts, return_offsets_mapping=True, truncation=cut, max_length=limit)
        offsets = encoded.pop("offset_mapping")
        results.append(dict(encoded))
        if "answers" in row:
            context = {at: offsets[at] for at, part in enumerate(encoded.sequence_ids()) if part == 1}
            span = _tokens_of(_answer_span(row, number), context) or no_answer(tokenizer, encoded["input_ids"])
            results[-1] |= dict(zip(SPAN_FIELDS, span, strict=True))
    return results


def no_answer(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Gives the span that stands for no answer: the CLS token, or else the first."""
    return [ids.index(tokenizer.cls_token_id) if tokenizer.cls_token_id in ids else 0] * 2


def first_answer(answers: Cell, number: int) -> Row | None:
    """Of SQuAD's `{"text": [...], "answer_start": [...]}`, or of a list of such records. None where there is none."""
    if isinstance(answers, Mapping) and "text" in answers:
        answers = [answers] if isinstance(answers["text"], str) else rows_of(answers)
    if is_single(answers) or not all(isinstance(one, Mapping) and isinstance(one.get("text"), str) for one in answers):
        raise PadkitError(
            f'Row {number}: `answers` is {answers!r:.60}. Give it {{"text": [...], "answer_start": [...]}}, with empty '
            "lists for no answer."
        )
    return next(iter(answers), None)


def _answer_span(row: Row, number: int) -> tuple[int, int] | None:
    if (answer := first_answer(row["answers"], number)) is None or not (text := answer["text"]).strip():
        return None
    context, start = row["context"], answer.get("answer_start")
    if start is None and context.count(text) == 1:
        start = context.index(text)
    if start is None or not context.startswith(text, int(start)):
        raise PadkitError(
            f"Row {number}: the answer {text!r:.60} is not at character {start} of `context`. Correct its "
            "`answer_start`, or filter the row out."
        )
    return int(start) + len(text) - len(text.lstrip()), int(start) + len(text.rstrip())


def _tokens_of(span: tuple[int, int] | None, offsets: Mapping[int, tuple[int, int]]) -> list[int]:
    """The first and last token of these characters. None of them where a cut has taken any."""
    inside = [at for at, (start, end) in offsets.items() if span and start < span[1] and end > span[0]]
    whole = span and inside and offsets[inside[0]][0] <= span[0] and offsets[inside[-1]][1] >= span[1]
    return [inside[0], inside[-1]] if whole else []
