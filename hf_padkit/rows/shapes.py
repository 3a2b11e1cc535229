"""The table of shapes: which columns make a text, a pair, a prompt and its completion, a chat or tagged words."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal

from hf_padkit.errors import PadkitError
from hf_padkit.rows.fields import LOSS_WEIGHTS, TAG_COLUMNS, Row, label_name_in
from hf_padkit.rows.ragged import is_single
from hf_padkit.tasks import Task

Use = Literal["learn", "run", "prompt"]
"""What a row is read for: with labels, whole but without labels, or only as far as its answer."""
Form = Literal["text", "completion", "translation", "chat", "words", "instruction", "extraction", "preference"]
"""The ways to tokenize and label a row."""
Fit = Callable[[Row, Row, Task], bool]

BESIDE_A_CHAT = ("tools", "functions", "documents", "chat_template_kwargs", "system", "history")
"""Columns that a chat template renders with the messages."""


@dataclass(frozen=True, eq=False)
class Shape:
    form: Form
    columns: Mapping[str, str]
    """For each part of the form, the column that holds it."""
    uses: tuple[Use, ...] = ("learn", "run", "prompt")
    fits: Fit | None = None
    """Where the names alone do not tell. It is given the parts, the row and the task."""
    last_resort: bool = False
    """Beside unknown columns, this one may be mere metadata or half of a pair."""
    keeps: tuple[str, ...] = ()
    """The parts whose columns stay in an encoded row, since evaluation and rewards need them."""

    def parts_of(self, row: Row) -> Row:
        return {part: row[column] for part, column in self.columns.items()}


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def holds_turns(history: object) -> bool:
    """A `history` that is prose, such as a patient's, holds no earlier turns."""
    return history.lstrip().startswith("[") if isinstance(history, str) else not is_single(history)


def tags_words(task: Task) -> bool:
    return not task.known or (task.labels, task.scores) == ("tags", "classes")


def _prompt_is_a_chat(parts: Row, row: Row, task: Task) -> bool:
    return is_chat(parts["prompt"])


def _target_is_no_class(parts: Row, row: Row, task: Task) -> bool:
    return "text" not in row or isinstance(parts["target"], str)


def _holds_words(parts: Row, row: Row, task: Task) -> bool:
    """A corpus with both a text and its tagged words is read as the task needs it."""
    if "text" in row or "sentence" in row:
        return tags_words(task) and not any(map(is_single, parts.values()))
    return not (is_single(parts["tags"]) and parts["tags"] is row.get("labels", ()))  # that is a class


def _answers_a_question(parts: Row, row: Row, task: Task) -> bool:
    """Beside options or a passage, the question alone is not the prompt."""
    has_more = not row.keys().isdisjoint(("context", "passage", "choices", "options"))
    has_a_class = not task.known and is_single(row.get(label_name_in(row) or "", []))
    return isinstance(parts["completion"], str | None) and not has_more and not has_a_class


def _answered_in(column: str) -> Iterator[Shape]:
    """A prompt whose answer goes by another name than `completion`."""

    def is_an_answer(parts: Row, row: Row, task: Task) -> bool:
        # A missing response is an error to name. An `answer` is often a number or a choice, and may be absent.
        answer, has_a_class = parts["completion"], not task.known and is_single(row.get(label_name_in(row) or "", []))
        return not has_a_class and (
            isinstance(answer, str) or is_chat(answer) or (answer is None and column != "answer")
        )

    shape = Shape(
        "completion", {"prompt": "prompt", "completion": column}, ("learn",), is_an_answer, keeps=("completion",)
    )
    yield replace(shape, form="chat", fits=lambda *given: _prompt_is_a_chat(*given) and is_an_answer(*given))
    yield shape


def _has_a_response(shape: Shape, parts: Row, row: Row, task: Task) -> bool:
    return "text" not in row and parts["completion"] is not None and bool(shape.fits and shape.fits(parts, row, task))


def _instructions(answer: str | None, uses: tuple[Use, ...] = Shape.uses) -> Iterator[Shape]:
    """Alpaca's columns, and Dolly's."""
    for more in ({"input": "input"}, {"input": "context"}, {}):
        columns = {"instruction": "instruction", **more} | ({"output": answer} if answer else {})
        yield Shape("instruction", columns, uses, keeps=("instruction", "input", "output"))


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
    *(replace(shape, uses=("run",), fits=partial(_has_a_response, shape)) for shape in _answered_in("response")),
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
    Shape("preference", {"chosen": "chosen", "rejected": "rejected"}, ("learn",)),
    *(shape for column in ("response", "answer", "output") for shape in _answered_in(column)),
    *(shape for column in ("output", "response") for shape in _instructions(column)),
    Shape("extraction", {"question": "question", "context": "context", "answers": "answers"}, keeps=("answers",)),
    Shape("extraction", {"question": "question", "context": "context"}, ("run", "prompt")),
    Shape("chat", {"messages": "conversations"}),
    Shape(
        "completion",
        {"prompt": "question", "completion": "answer"},
        ("learn",),
        _answers_a_question,
        keeps=("completion",),
    ),
    Shape("chat", {"prompt": "prompt"}, fits=_prompt_is_a_chat, last_resort=True),
    Shape("text", {"text": "prompt"}, last_resort=True),
    *_instructions(None, ("run", "prompt")),
    Shape("text", {"text": "content"}, fits=lambda parts, row, task: "role" not in row),
    Shape("text", {"text": "question"}, ("run", "prompt"), last_resort=True),
    Shape("text", {"text": "source"}, last_resort=True),
    *(Shape("words", {"tokens": words}, last_resort=True) for words in ("tokens", "words")),
)
SHAPE_COLUMNS = frozenset(column for shape in SHAPES for column in shape.columns.values()) - {"labels"}
_OTHER_COLUMNS = (
    "label",
    "labels",
    "input_ids",
    "audio",
    "images",
    "src_lang",
    "tgt_lang",
    LOSS_WEIGHTS,
    *BESIDE_A_CHAT,
)


def shapes_of(row: Row, task: Task, use: Use, named: Mapping[str, str] | None = None) -> Iterator[Shape]:
    """The shapes that a row fits, best first. `named` gives the row's own column for a usual one."""
    given = {usual: own for usual, own in (named or {}).items() if usual in SHAPE_COLUMNS and own in row}
    if given:
        row = {name: row[name] for name in row if name not in given.values()} | {
            name: row[given[name]] for name in given
        }
    for shape in _shapes_among(tuple(row), use, tuple(given)):
        if shape.fits is None or shape.fits(shape.parts_of(row), row, task):
            yield _renamed(shape, tuple(given.items())) if given else shape


@lru_cache(maxsize=256)
def _shapes_among(names: Iterable[str], use: Use, required: Iterable[str]) -> list[Shape]:
    whole = [shape for shape in SHAPES if set(required) <= set(shape.columns.values()) <= set(names)]
    return [shape for shape in whole if use in shape.uses] or (whole if required else [])


@lru_cache(maxsize=256)
def _renamed(shape: Shape, given: Iterable[tuple[str, str]]) -> Shape:
    return replace(shape, columns={part: dict(given).get(column, column) for part, column in shape.columns.items()})


def usual_columns(columns: Mapping[str, str] | None) -> set[str]:
    """The names by which the columns of rows are known."""
    return {*SHAPE_COLUMNS, *_OTHER_COLUMNS, *(columns or {}).values()}


def require_usual_names(columns: Mapping[str, str] | None) -> None:
    if columns is not None and not isinstance(columns, Mapping):
        raise PadkitError(f'columns is {columns!r:.60}. Give it a dict, such as {{"prompt": "q", "completion": "a"}}.')
    for usual, own in (columns or {}).items():
        if usual not in (*SHAPE_COLUMNS, *_OTHER_COLUMNS):
            raise PadkitError(
                f"columns= has the key {usual!r}. Its keys are padkit's names and its values are yours, as in "
                f'{{"prompt": {usual if own in SHAPE_COLUMNS else own!r}}}. The keys are '
                f"{', '.join(sorted({*SHAPE_COLUMNS, *_OTHER_COLUMNS}))}."
            )
