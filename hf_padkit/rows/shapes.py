"""The table of shapes: which columns make a text, a pair, a prompt and its completion, a chat or tagged words."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from hf_padkit.rows.fields import TAG_COLUMNS, Row
from hf_padkit.rows.ragged import is_single
from hf_padkit.tasks import Task

Use = Literal["learn", "run", "prompt"]
"""What a row is read for: with labels, whole but without labels, or only as far as its answer."""
Form = Literal["text", "completion", "translation", "chat", "words"]
"""The ways to tokenize and label a row."""


@dataclass(frozen=True, eq=False)
class Shape:
    form: Form
    columns: Mapping[str, str]
    """For each part of the form, the column that holds it."""
    uses: tuple[Use, ...] = ("learn", "run", "prompt")
    fits: Callable[[Mapping[str, object], Row, Task], bool] | None = None
    """Where the names alone do not tell. It is given the parts, the row and the task."""
    last_resort: bool = False
    """Beside unknown columns, this one may be mere metadata or half of a pair."""

    def parts_of(self, row: Row) -> Row:
        return {part: row[column] for part, column in self.columns.items()}


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def _prompt_is_a_chat(parts: Mapping[str, object], row: Row, task: Task) -> bool:
    return is_chat(parts["prompt"])


def _target_is_no_class(parts: Mapping[str, object], row: Row, task: Task) -> bool:
    return "text" not in row or isinstance(parts["target"], str)


def _holds_words(parts: Mapping[str, object], row: Row, task: Task) -> bool:
    """A corpus with both a text and its tagged words is read as the task needs it."""
    if "text" in row or "sentence" in row:
        return tags_words(task) and not any(map(is_single, parts.values()))
    return not (is_single(parts["tags"]) and parts["tags"] is row.get("labels", ()))  # that is a class


def tags_words(task: Task) -> bool:
    return not task.known or (task.labels, task.scores) == ("tags", "classes")


def _texts(*columns: str, uses: tuple[Use, ...] = Shape.uses) -> Shape:
    return Shape("text", dict(zip(("text", "text_pair"), columns, strict=False)), uses)


def _for_inference(use: Use) -> list[Shape]:
    """Beside a `prompt`, a `text` is what a model learns from, and the prompt is what it is asked."""
    chat = Shape("chat", {"prompt": "prompt"}, (use,), _prompt_is_a_chat)
    return [_texts("text", "text_pair", uses=(use,)), chat, _texts("prompt", uses=(use,)), _texts("text", uses=(use,))]


# A row takes the first shape that it fits.
SHAPES: tuple[Shape, ...] = (
    Shape("chat", {"prompt": "prompt", "completion": "completion"}, fits=_prompt_is_a_chat),
    Shape("completion", {"prompt": "prompt", "completion": "completion"}),
    Shape("chat", {"messages": "messages"}),
    *_for_inference("prompt"),
    Shape("translation", {"source": "source", "target": "target"}, fits=_target_is_no_class),
    *_for_inference("run"),
    *(
        Shape("words", {"tokens": words, "tags": tags}, fits=_holds_words)
        for words in ("tokens", "words")
        for tags in ("labels", *TAG_COLUMNS)
    ),
    _texts("text", "text_pair"),
    _texts("text1", "text2"),
    _texts("sentence1", "sentence2"),
    _texts("premise", "hypothesis"),
    _texts("question1", "question2"),
    _texts("question", "sentence"),
    _texts("text"),
    _texts("sentence"),
    Shape("chat", {"prompt": "prompt"}, fits=_prompt_is_a_chat, last_resort=True),
    Shape("text", {"text": "prompt"}, last_resort=True),
    Shape("text", {"text": "content"}, fits=lambda parts, row, task: "role" not in row),
    Shape("chat", {"messages": "conversations"}),
    Shape("text", {"text": "source"}, last_resort=True),
    *(Shape("words", {"tokens": words}, last_resort=True) for words in ("tokens", "words")),
)


def shapes_of(row: Row, task: Task, use: Use) -> Iterator[Shape]:
    """The shapes that a row fits, best first."""
    named = _shapes_among(tuple(row), use)
    return (shape for shape in named if shape.fits is None or shape.fits(shape.parts_of(row), row, task))


@lru_cache(maxsize=256)
def _shapes_among(names: Iterable[str], use: Use) -> list[Shape]:
    return [shape for shape in SHAPES if use in shape.uses and set(shape.columns.values()).issubset(names)]
