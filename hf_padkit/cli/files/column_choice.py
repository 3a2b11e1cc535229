"""Finds the columns of the table of shapes, or those of --column, as a file spells them."""

from collections.abc import Iterable, Sequence

from hf_padkit.cli.files.data_source import DataSource, FileRow, listed
from hf_padkit.rows.branches import BRANCH_COLUMNS
from hf_padkit.rows.columns.languages import LANGUAGE_COLUMNS
from hf_padkit.rows.fields import LOSS_MASKS
from hf_padkit.rows.shapes import BESIDE_A_CHAT, SHAPES, shapes_of
from hf_padkit.tasks import UNKNOWN_TASK

_LABELS = ("label", "labels")
BESIDE_A_TEXT = (*BESIDE_A_CHAT, *sorted(LANGUAGE_COLUMNS))
"""The reader of rows takes these into the text, or refuses them."""
BESIDE_IDS = ("labels", *LOSS_MASKS, *sorted(BRANCH_COLUMNS))
"""These say which of a row's token ids are learnt."""


def folded(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()


def has_columns(names: Iterable[str], source: DataSource) -> bool:
    return _wanted(dict.fromkeys(map(folded, names)), source) is not None


def has_a_whole_shape(names: Iterable[str], source: DataSource) -> bool:
    """As `has_columns`, but half of a pair, such as a prompt alone, does not count."""
    return has_columns([*names, "any other column"], source)


def is_example_column(name: str, source: DataSource) -> bool:
    usual = [
        {"input_ids": "input_ids"},
        *(shape.columns for shape in SHAPES if shape.form not in ("words", "preference")),
    ]
    return any(folded(name) in map(folded, choice.values()) for choice in _named(source) or usual)


def choose_columns(names: Sequence[str], source: DataSource, number: int | None = None) -> dict[str, str]:
    """The column, as the file spells it, for each part of an example."""
    present = dict.fromkeys(map(folded, names))
    wanted = _wanted(present, source)
    if wanted is None:
        cause = "no column has a usual name" if source.column is None else f"there is no column '{source.column}'"
        if source.column is None and present.keys() >= {"chosen", "rejected"}:
            cause += ", and a preference row holds two examples"
        raise source.error(f"{cause}. The columns are {listed(names)}. Name one with --column.", number)
    if source.with_label and (label := next((name for name in _LABELS if name in present), None)):
        wanted = wanted | {"label": label}
    return {field: _spelling(column, names, source, number) for field, column in wanted.items()}


def _named(source: DataSource) -> list[dict[str, str]]:
    if source.column is None:
        return []
    name = folded(source.column)
    choices = [{name if name in ("input_ids", "messages") else "text": source.column}]
    if source.column.count(",") == 1:
        fields = ("source", "target") if name.replace(" ", "") == "source,target" else ("prompt", "completion")
        choices.append(dict(zip(fields, source.column.split(","), strict=True)))
    return choices


def _wanted(row: FileRow, source: DataSource) -> dict[str, str] | None:
    if source.column is not None:
        return next((choice for choice in _named(source) if row.keys() >= set(map(folded, choice.values()))), None)
    if "input_ids" in row:
        return {"input_ids": "input_ids"}
    # Only the names are known here. An `answer` is taken for a text, which its cells are then held to.
    for shape in shapes_of(row | dict.fromkeys(row.keys() & {"answer"}, ""), UNKNOWN_TASK, "learn"):
        if shape.form == "preference":
            return None
        if not shape.last_resort or row.keys() <= {*shape.columns.values(), "id", "", *_LABELS}:
            return {part: column for part, column in shape.columns.items() if part != "tags"}
    return None


def _spelling(column: str, names: Sequence[str], source: DataSource, number: int | None) -> str:
    matches = [name for name in names if folded(name) == folded(column)]
    if len(matches) > 1 and source.column is not None and matches.count(column) == 1:
        return column
    if len(matches) > 1:
        fix = "Rename one" if len(set(matches)) == 1 else "Name one exactly with --column"
        raise source.error(f"several columns could be meant: {listed(matches)}. {fix}.", number)
    return matches[0]
