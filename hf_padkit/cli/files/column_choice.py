"""Decides which columns make an example."""

from collections.abc import Iterable, Sequence

from hf_padkit.cli.files.data_source import DataSource, listed

# In order of preference: the example's fields, each with the column that it is read from.
_USUAL = [
    {"input_ids": "input_ids"},
    {"prompt": "prompt", "completion": "completion"},
    {"messages": "messages"},
    {"text": "text", "text_pair": "text_pair"},
    {"text": "text"},
    {"text": "sentence"},
    {"text": "content"},
    {"source": "source", "target": "target"},
    {"messages": "conversations"},
]
TEMPLATE_COLUMNS = ("tools", "documents", "chat_template_kwargs")
"""A chat template renders these with the messages."""
_LABELS = ("label", "labels")


def folded(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()


def has_columns(names: Iterable[str], source: DataSource) -> bool:
    return _wanted({folded(name) for name in names}, source) is not None


def is_example_column(name: str, source: DataSource) -> bool:
    return any(folded(name) in map(folded, choice.values()) for choice in _choices(source))


def choose_columns(names: Sequence[str], source: DataSource, number: int | None = None) -> dict[str, str]:
    """The column, as the file spells it, for each field of an example."""
    present = {folded(name) for name in names}
    wanted = _wanted(present, source)
    if wanted is None:
        cause = "no column has a usual name" if source.column is None else f"there is no column '{source.column}'"
        raise source.error(f"{cause}. The columns are {listed(names)}. Name one with --column.", number)
    if source.with_label and (label := next((name for name in _LABELS if name in present), None)):
        wanted = wanted | {"label": label}
    return {field: _spelling(column, names, source, number) for field, column in wanted.items()}


def _choices(source: DataSource) -> list[dict[str, str]]:
    if source.column is None:
        return _USUAL
    name = folded(source.column)
    choices = [{name if name in ("input_ids", "messages") else "text": source.column}]
    if source.column.count(",") == 1:
        fields = ("source", "target") if name.replace(" ", "") == "source,target" else ("prompt", "completion")
        choices.append(dict(zip(fields, source.column.split(","), strict=True)))
    return choices


def _wanted(present: set[str], source: DataSource) -> dict[str, str] | None:
    for choice in _choices(source):
        if all(folded(column) in present for column in choice.values()):
            return choice
    # Prompts alone are a data set for inference. Beside other columns they may be half of a pair.
    if source.column is None and "prompt" in present and present <= {"prompt", "id", "", *_LABELS}:
        return {"text": "prompt"}
    return None


def _spelling(column: str, names: Sequence[str], source: DataSource, number: int | None) -> str:
    matches = [name for name in names if folded(name) == folded(column)]
    if len(matches) > 1 and source.column is not None and matches.count(column) == 1:
        return column
    if len(matches) > 1:
        fix = "Rename one" if len(set(matches)) == 1 else "Name one exactly with --column"
        raise source.error(f"several columns could be meant: {listed(matches)}. {fix}.", number)
    return matches[0]
