"""Moves the tags of words onto their tokens."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import Row
from hf_padkit.rows.ragged import Cell, is_single
from hf_padkit.rows.tables import rows_of
from hf_padkit.rows.tokenizing import BatchEncoding, Tokenizer, frame_of, require_text, tokenize


def encode_words(
    tokenizer: Tokenizer,
    rows: Sequence[Row],
    numbers: Sequence[int],
    words_name: str,
    tags_name: str | None,
    tag_ids: Mapping[str, int],
    ignored: int,
) -> list[Row]:
    """The first token of each word gets its tag, and every other token `ignored`."""
    sentences = [_words(row[words_name], words_name, number) for row, number in zip(rows, numbers, strict=True)]
    if _needs_spaces(tokenizer):
        sentences = [[" " + word for word in words] for words in sentences]
    encoded = tokenize(tokenizer, sentences, is_split_into_words=True)
    owners = [_word_numbers(tokenizer, encoded, at, words) for at, words in enumerate(sentences)]
    results = rows_of(encoded)
    for at, (row, number, words) in enumerate(zip(rows, numbers, sentences, strict=True)):
        if lost := set(range(len(words))).difference(owners[at]):
            results[at], owners[at] = _with_unknown(tokenizer, words, lost, words_name, number)
        if tags_name is not None:
            tags = _tags(row[tags_name], len(words), tag_ids, tags_name, number)
            pairs = zip(owners[at], [None, *owners[at]], strict=False)
            results[at]["labels"] = [
                ignored if word is None or word == previous else tags[word] for word, previous in pairs
            ]
    return results


def _words(cell: Cell, name: str, number: int) -> list[str]:
    if is_single(cell) or len(cell) == 0:
        raise PadkitError(f"Row {number}: `{name}` is {cell!r:.60}. Give it a list of words, or filter the row out.")
    return [require_text(word, name, number) for word in cell]


def _needs_spaces(tokenizer: Tokenizer) -> bool:
    """A byte-level tokenizer without `add_prefix_space` would run the words together."""
    ids = tokenize(tokenizer, ["a", "a"], is_split_into_words=True, add_special_tokens=False)["input_ids"]
    return bool(tokenizer.decode(ids) == "aa")


def _word_numbers(tokenizer: Tokenizer, encoded: BatchEncoding, at: int, words: list[str]) -> list[int | None]:
    """The word that each token belongs to, and None for special tokens."""
    if encoded.is_fast:
        return list(encoded.word_ids(at))
    frame = frame_of(tokenizer)
    inner = [index for index, word in enumerate(words) for _ in tokenizer.tokenize(word)]
    return [*[None] * len(frame.opening), *inner, *[None] * len(frame.closing)]


def _with_unknown(
    tokenizer: Tokenizer, words: list[str], lost: set[int], name: str, number: int
) -> tuple[Row, list[int | None]]:
    """A word that gives no token, such as a zero-width space, would take its tag with it."""
    if tokenizer.unk_token is None:
        raise PadkitError(f"Row {number}: word {min(lost)} of `{name}` gives no token. Remove the word and its tag.")
    words = [tokenizer.unk_token if index in lost else word for index, word in enumerate(words)]
    encoded = tokenize(tokenizer, [words], is_split_into_words=True)
    return rows_of(encoded)[0], _word_numbers(tokenizer, encoded, 0, words)


def _tags(cell: Cell, count: int, tag_ids: Mapping[str, int], name: str, number: int) -> list[int]:
    if is_single(cell) or len(cell) != count:
        found = f"is {cell!r:.60}" if is_single(cell) else f"has {len(cell)} tags"
        raise PadkitError(f"Row {number}: `{name}` {found}, but there are {count} words. Give it one for each word.")
    tags = cell.tolist() if hasattr(cell, "tolist") else cell
    for tag in tags:
        if not isinstance(tag, Integral) and not (isinstance(tag, str) and tag in tag_ids):
            raise PadkitError(
                f"Row {number}: `{name}` holds {tag!r:.60}, which is no known tag. Use integers, or list the tags in "
                "encode's label_names or the model's config.id2label."
            )
    return [tag_ids[tag] if isinstance(tag, str) else int(tag) for tag in tags]
