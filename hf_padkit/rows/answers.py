"""Encodes a prompt with its completion, so that only the completion gets labels."""

from hf_padkit.rows.fields import Row
from hf_padkit.rows.tokenizing import Tokenizer, frame_of, tokenize, tokenize_texts


def encode_completions(
    tokenizer: Tokenizer, prompts: list[str], completions: list[str], ignored: int | None
) -> list[Row]:
    """The prompt keeps the very tokens that it has alone, as it will when the model is asked to complete it."""
    closing = len(frame_of(tokenizer).closing)
    wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    encoded = [row["input_ids"] for row in tokenize_texts(tokenizer, [*prompts, *wholes])]
    unclosed = [ids[: len(ids) - closing] for ids in encoded]
    end = tokenizer.eos_token or tokenizer.sep_token
    end_ids = [tokenizer.convert_tokens_to_ids(end)] if end else []
    rows = []
    for head, whole, completion in zip(unclosed[: len(prompts)], unclosed[len(prompts) :], completions, strict=True):
        tail = whole[len(head) :] if whole[: len(head)] == head else _continuation(tokenizer, completion)
        if end and not completion.rstrip().endswith(end):
            tail += end_ids
        rows.append(token_row(head + tail, None if ignored is None else [ignored] * len(head) + tail))
    return rows


def token_row(ids: list[int], labels: list[int] | None) -> Row:
    return {"input_ids": ids, "attention_mask": [1] * len(ids)} | ({} if labels is None else {"labels": labels})


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of `text` in mid-stream. At the start of a text, SentencePiece would put a space before it."""
    for anchor in ("\n", "0", "."):
        head, whole = tokenize(tokenizer, [anchor, anchor + text], add_special_tokens=False)["input_ids"]
        if whole[: len(head)] == head:
            return list(whole[len(head) :])
    return list(tokenize(tokenizer, text, add_special_tokens=False)["input_ids"])
