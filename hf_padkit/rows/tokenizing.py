"""Calls to a tokenizer that leave it as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row
from hf_padkit.rows.tables import rows_of

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:  # importing Transformers takes seconds
    BatchEncoding = Tokenizer = object

__all__ = ["BatchEncoding", "Tokenizer"]

# Transformers gives a tokenizer with no known limit a huge one.
_NO_LIMIT = 10**12


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around a single text."""

    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()


def text_part(processor: object) -> Tokenizer:
    """The tokenizer itself, or the one inside a processor. None for a feature extractor."""
    tokenizer = getattr(processor, "tokenizer", processor)
    return tokenizer if hasattr(tokenizer, "convert_tokens_to_ids") else None


def length_limit(tokenizer: Tokenizer) -> int | None:
    limit = getattr(tokenizer, "model_max_length", _NO_LIMIT)
    return int(limit) if limit < _NO_LIMIT else None


def tokenize(tokenizer: Tokenizer, *texts: object, **options: object) -> BatchEncoding:
    """`tokenizer(*texts, **options)`, which on its own overwrites the back end's padding and truncation."""
    with keeping_settings(tokenizer):
        return tokenizer(*texts, verbose=False, **options)


def frame_of(tokenizer: Tokenizer, *, target: bool = False) -> Frame:
    if tokenizer is None:
        return Frame()
    text = {"text_target" if target else "text": "a"}
    framed = tokenize(tokenizer, **text)["input_ids"]
    bare = tokenize(tokenizer, **text, add_special_tokens=False)["input_ids"]
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
    return Frame(tuple(framed[:start]), tuple(framed[start + len(bare) :]))


def tokens_around_second(tokenizer: Tokenizer, first: str) -> tuple[int, int]:
    """Counts the tokens of a pair that stand before its second text, and after it."""
    [pair] = tokenize_texts(tokenizer, [(first, "a")], return_special_tokens_mask=True)
    second = len(tokenize(tokenizer, "a", add_special_tokens=False)["input_ids"])
    after = pair["special_tokens_mask"][::-1].index(0)
    return len(pair["input_ids"]) - second - after, after


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str | tuple[str, str]], **options: object) -> list[Row]:
    """A row for each text or pair. A text that spells out the BOS does not get a second one."""
    rows = rows_of(tokenize(tokenizer, list(texts), **options))
    bos, bos_id = tokenizer.bos_token, tokenizer.bos_token_id
    firsts = (text if isinstance(text, str) else text[0] for text in texts)
    doubled = [
        row
        for row, first in zip(rows, firsts, strict=True)
        if row["input_ids"][:2] == [bos_id, bos_id] and first.lstrip().startswith(bos)
    ]
    if doubled and frame_of(tokenizer).opening[:1] == (bos_id,):
        for row in doubled:
            for values in row.values():
                del values[0]
    return rows


def ended_with_eos(tokenizer: Tokenizer, rows: Sequence[Row], texts: Sequence[str]) -> list[Row]:
    """Each encoded text with one EOS at its end, whether the text, the tokenizer, both or neither put one there."""
    eos, closing = tokenizer.eos_token_id, frame_of(tokenizer).closing
    if eos is None:
        raise PadkitError("add_eos=True needs an EOS, and the tokenizer has none. Set its eos_token, or drop add_eos.")
    results = []
    for row, text in zip(rows, texts, strict=True):
        ids, is_spelled = row["input_ids"], text.rstrip().endswith(tokenizer.eos_token)
        end = len(ids) - len(closing)
        if eos not in closing and not is_spelled:
            last = {"input_ids": eos, "attention_mask": 1}
            row = {name: [*cell[:end], last.get(name, 0), *cell[end:]] for name, cell in row.items()}
        elif eos in closing and ids[end - 1 : end] == [eos]:
            row = {name: cell[: end - 1] + cell[end:] for name, cell in row.items()}
        results.append(row)
    return results


def require_tokenizer(tokenizer: Tokenizer, what: str) -> None:
    if tokenizer is None:
        raise PadkitError(f"{what} holds text, which needs a tokenizer. Pass one, or pass token ids.")


def require_text(value: object, name: str, number: int) -> str:
    if not isinstance(value, str):
        raise PadkitError(f"Row {number}: `{name}` is {value!r:.60}, not a text. Fill it in, or filter the row out.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise PadkitError(
                f"Row {number}: `{name}` has half of a surrogate pair at character {error.start}. Repair the text."
            ) from None
    return value


@contextmanager
def keeping_settings(tokenizer: Tokenizer) -> Iterator[None]:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        yield
        return
    padding, truncation, splits_special = backend.padding, backend.truncation, backend.encode_special_tokens
    try:
        yield
    finally:
        if backend.padding != padding:
            backend.enable_padding(**padding) if padding else backend.no_padding()
        if backend.truncation != truncation:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        if backend.encode_special_tokens != splits_special:
            backend.encode_special_tokens = splits_special
