"""Turns whatever a user may pass as a prompt into encoded rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.rendering import is_chat, render_chat, tokenize_rendered
from hf_padkit.rows.fields import INPUT_NAMES
from hf_padkit.rows.ragged import numbers_in
from hf_padkit.rows.tokenizing import Row, require_text, require_tokenizer, rows_of, text_part, tokenize_texts

_FORMS = "a string, a pair of strings, a list of messages, a list of token ids or a row with `input_ids`"
_WITH_AN_ANSWER = ({"prompt", "completion"}, {"source", "target"})


def prompt_ids(
    tokenizer: Any, prompts: Iterable[Any], *, add_generation_prompt: bool, keep_answers: bool = False
) -> list[Row]:
    """One new row for each prompt, with `input_ids` as a list. Padding that a row brings stays, with its mask.

    With `keep_answers`, a raw row that has an answer stays raw, for the collation to encode whole.
    """
    if isinstance(prompts, str):
        raise PadkitError("The prompts are one string. Pass a list of prompts, even for one: [prompt].")
    if isinstance(prompts, Mapping):
        prompts = _rows_of_batch(prompts)
    tokenizer = text_part(tokenizer)
    rows: dict[int, Row] = {}
    texts: dict[int, Any] = {}
    chats: dict[int, str] = {}
    for number, prompt in enumerate(prompts):
        options: Mapping[str, Any] = {}
        if isinstance(prompt, Mapping) and not any(name in prompt for name in INPUT_NAMES):
            if keep_answers and any(names <= prompt.keys() for names in _WITH_AN_ANSWER):
                rows[number] = dict(prompt)
                continue
            options, prompt = prompt, _content_of(prompt, number)
        if isinstance(prompt, str):
            texts[number] = require_text(prompt, "prompt", number)
        elif isinstance(prompt, tuple | list) and len(prompt) == 2 and isinstance(prompt[0], str):
            texts[number] = tuple(require_text(text, "prompt", number) for text in prompt)
        elif is_chat(prompt):
            require_tokenizer(tokenizer, f"Prompt {number}")
            chats[number] = render_chat(tokenizer, prompt, options, number, open_answer=add_generation_prompt)
        else:
            rows[number] = _encoded_row(prompt, number)
    if texts:
        require_tokenizer(tokenizer, f"Prompt {min(texts)}")
        rows.update(zip(texts, tokenize_texts(tokenizer, list(texts.values())), strict=True))
    if chats:
        rows.update(zip(chats, rows_of(tokenize_rendered(tokenizer, list(chats.values()))), strict=True))
    ordered = [rows[number] for number in range(len(rows))]
    for number, row in enumerate(ordered):
        if "input_ids" in row and len(row["input_ids"]) == 0:
            raise PadkitError(f"Prompt {number} has no tokens. Give it some text or a BOS token, or leave it out.")
    return ordered


def _rows_of_batch(batch: Mapping[str, Any]) -> list[Row]:
    inputs: Any = next((batch[name] for name in INPUT_NAMES if name in batch), [])
    if len(inputs) == 0 or getattr(numbers_in(inputs[0]), "ndim", 0) == 0:
        raise PadkitError("The prompts are one row. Pass a list of prompts, even for one: [row].")
    return rows_of(batch)


def _content_of(row: Mapping[str, Any], number: int) -> Any:
    if "text" in row and "text_pair" in row:
        return row["text"], row["text_pair"]
    for name in ("prompt", "messages", "text", "source"):
        if name in row:
            return row[name]
    if "role" in row:
        raise PadkitError(f"Prompt {number} is a single message. Pass a list of chats, even for one: [messages].")
    raise PadkitError(f"Prompt {number} has the fields {list(row)}. Pass {_FORMS}.")


def _encoded_row(prompt: Any, number: int) -> Row:
    row = dict(prompt) if isinstance(prompt, Mapping) else {"input_ids": prompt}
    if "input_ids" not in row:
        return row
    ids = numbers_in(row["input_ids"])
    if ids is None and isinstance(prompt, Mapping) and isinstance(row["input_ids"], list):
        return row  # choices of unequal length, or a fault that the collation will name
    if ids is None or ids.ndim not in (1, 2) or (ids.size and ids.dtype.kind not in "iu"):
        raise PadkitError(f"Prompt {number} is {row['input_ids']!r:.60}. Pass {_FORMS}.")
    row["input_ids"] = ids
    for name, cell in row.items():
        values = numbers_in(cell)
        if values is not None and values.shape == ids.shape:
            # A tokenizer that returns tensors gives a single text a batch axis.
            row[name] = (values[0] if ids.ndim == 2 and len(ids) == 1 else values).tolist()
    return row
