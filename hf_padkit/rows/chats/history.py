"""Reads the earlier turns that an instruction keeps in its `history` column."""

from hf_padkit.errors import PadkitError
from hf_padkit.rows.chats.messages import parsed, plain_copy, read_message
from hf_padkit.rows.fields import Row
from hf_padkit.rows.shapes import holds_turns, is_chat
from hf_padkit.rows.tokenizing import require_text


def earlier_turns(history: object, number: int) -> list[Row]:
    """Gives messages, from pairs of a question and its answer or from messages. Either may be JSON text."""
    if not holds_turns(history):
        return []
    turns = plain_copy(parsed(history), drop_nulls=True)
    if is_chat(turns):
        return [read_message(message, turn, number) for turn, message in enumerate(turns)]
    if not isinstance(turns, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        raise PadkitError(
            f"Row {number}: `history` is {history!r:.60}. Give it a list of [question, answer] pairs, or of messages."
        )
    return [
        {"role": role, "content": require_text(text, "history", number)}
        for pair in turns
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
