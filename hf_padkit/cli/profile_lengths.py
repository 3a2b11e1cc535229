"""Counts the tokens and labels of a stream of examples, and keeps little else."""

import re
import sys
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, groupby

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from hf_padkit.cli.files.column_choice import BESIDE_A_TEXT, BESIDE_IDS
from hf_padkit.cli.files.data_source import FileRow
from hf_padkit.cli.files.example_stream import Examples
from hf_padkit.errors import PadkitError
from hf_padkit.planning.budget import Ints
from hf_padkit.rows.branches import Branch, branch_lengths, branches_in, has_branches, without_branches
from hf_padkit.rows.columns.languages import LANGUAGE_COLUMNS
from hf_padkit.rows.encoding import Finisher
from hf_padkit.rows.fields import IGNORED
from hf_padkit.rows.lengths import LengthColumns, measure_rows
from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
from hf_padkit.rows.reader import RowReader
from hf_padkit.rows.tokenizing import Tokenizer, tokenize_texts

_CHUNK_ROWS = 1000
_CHUNK_CHARACTERS = 500_000
_FEW_TEXTS = 8
_TOKENS_BEFORE_A_FORK = 12
_IMAGES_UNCOUNTED = "The images are not counted, since this tokenizer has no image processor."
_LONG_PROMPT, _PROMPT_END = 200, 48
# No token spans this, and another word lies between it and the completion.
_WORD_GAP = re.compile(r"(?<=[\w.,]) (?=\w+\W+\w)|(?<=[，。])(?=\w+\W)")


@dataclass
class LabelTally:
    """What a model would learn from the rows that were measured."""

    rows_to_show: int = 0
    labelled_tokens: int | None = None
    """None where the rows do not tell, as plain texts do not."""
    shown: list[list[dict[str, str | bool]]] = field(default_factory=list)
    """The first rows, each as runs of `text` that are `labelled` or not."""
    shown_branches: list[list[dict[str, object]]] = field(default_factory=list)
    """For each of those rows its other branches, with the tokens that each shares and the runs that follow."""
    failed: bool = False

    def add(self, rows: list[FileRow], tokenizer: Tokenizer, *, has_targets: bool) -> None:
        if any("labels" in row for row in rows) and not self.failed:
            columns = (row.get(name) or [] for row in rows for name in ("labels", "branch_labels"))
            self.labelled_tokens = (self.labelled_tokens or 0) + sum(len(own) - own.count(IGNORED) for own in columns)
        for row in rows[: self.rows_to_show - len(self.shown)]:
            ids, labels = row["input_ids"], row.get("labels", [])
            if has_targets or len(labels) != len(ids):
                ids, labels = ids + [label for label in labels if label != IGNORED], [IGNORED] * len(ids) + labels
            self.shown.append(_runs(ids, labels, tokenizer))
            self.shown_branches.append([_shown(branch, ids, tokenizer) for branch in branches_in(row, len(self.shown))])


def _shown(branch: Branch, trunk: list[int], tokenizer: Tokenizer) -> dict[str, object]:
    before = trunk[max(0, branch.start - _TOKENS_BEFORE_A_FORK) : branch.start]
    runs = _runs(branch.fields["input_ids"].tolist(), branch.fields["labels"].tolist(), tokenizer)
    return {"shared_tokens": branch.start, "after": _spelled([(token, 0) for token in before], tokenizer), "runs": runs}


def _runs(ids: list[int], labels: list[int], tokenizer: Tokenizer) -> list[dict[str, str | bool]]:
    runs = groupby(zip(ids, labels, strict=False), lambda pair: pair[1] != IGNORED)
    return [{"text": _spelled(list(run), tokenizer), "labelled": has} for has, run in runs]


def _spelled(run: list[tuple[int, int]], tokenizer: Tokenizer) -> str:
    ids = [token for token, _ in run]
    return str(tokenizer.decode(ids)) if tokenizer else "".join(f" {token}" for token in ids)


@dataclass(frozen=True)
class Lengths:
    parts: Ints
    """`[n, 1]` with an entry for each branch of each row, or `[n, 2]` for sources and targets."""
    firsts: Ints | None
    """Where each row's entries begin, if any has several."""
    shared_tokens: int = 0
    """The tokens that branches have in common with their rows' own."""


def measure_lengths(first: FileRow, rest: Examples, tokenizer: Tokenizer, labels: LabelTally | None = None) -> Lengths:
    """Return the lengths that `encode` gives."""
    is_fast = hasattr(getattr(tokenizer, "backend_tokenizer", None), "encode_batch_fast")
    reader, labels, has_targets = RowReader(tokenizer), labels or LabelTally(), "target" in first
    quick_reader = RowReader(_IdsOnly(tokenizer)) if is_fast else reader
    columns = LengthColumns("input_ids", "labels", surely_a_target=True) if has_targets else "input_ids"
    lengths, branches, rows, shared = array("q"), dict[int, Ints](), 0, 0
    progress = _progress_bar()
    with nullcontext() if progress.disable else progress:  # older versions of rich print a line even when disabled
        task = progress.add_task("", total=None if rest.source.fraction_read() is None else 1, rows=0)
        for chunk, numbers in _chunks(first, rest, sees_images=reader.vision.is_on):
            _require_one_kind(chunk, numbers, rest, has_targets=has_targets, has_a_tokenizer=tokenizer is not None)
            are_texts = all(isinstance(row.get("text", row.get("prompt", row.get("source"))), str) for row in chunk)
            are_texts = are_texts and all(LANGUAGE_COLUMNS.isdisjoint(row) for row in chunk)
            whole = len(chunk) if reader.vision.is_on else max(labels.rows_to_show - rows, 0)
            own_reader = quick_reader if are_texts else reader
            left_out = _shorten_prompts(chunk, own_reader.tokenizer, whole)
            encoded = _encoded(own_reader, chunk, numbers, rest, labels)
            labels.add(encoded, tokenizer, has_targets=has_targets)
            for at, row in enumerate(encoded if not are_texts else ()):
                if has_branches(row):
                    branches[rows + at], encoded[at] = branch_lengths(row), without_branches(row)
                    shared += int(branches[rows + at].sum()) - len(row["branch_input_ids"])
            parts = measure_rows(encoded, columns)
            parts[:, 0] += left_out
            lengths.frombytes(parts.tobytes())
            progress.update(task, completed=rest.source.fraction_read(), rows=(rows := rows + len(chunk)))
    if not any(lengths):
        raise rest.source.error("the tokenizer finds no token in any row. Check --tokenizer and --column.")
    parts = np.frombuffer(lengths, dtype=np.int64).reshape(rows, -1)
    if not branches:
        return Lengths(parts, None)
    owners = np.repeat(list(branches), list(map(len, branches.values())))
    parts = np.insert(parts, owners, np.concatenate(list(branches.values()))[:, None], axis=0)
    return Lengths(parts, np.arange(rows) + owners.searchsorted(np.arange(rows)), shared)


def _require_one_kind(
    chunk: list[FileRow], numbers: list[int], examples: Examples, *, has_targets: bool, has_a_tokenizer: bool
) -> None:
    for row, number in zip(chunk, numbers, strict=True):
        if not has_a_tokenizer and "input_ids" not in row:
            raise PadkitError("Counting the tokens of a text needs a tokenizer. Name one with --tokenizer.")
        if ("target" in row) != has_targets:
            raise examples.source.error(
                "some rows have a source and a target, and others do not. Split the file.", number
            )


class _IdsOnly:
    """A tokenizer that spares itself the masks and offsets of a batch, which no length depends on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def __call__(self, text: object = None, **options: object) -> object:
        if isinstance(text, list) and len(text) > _FEW_TEXTS and options.keys() <= {"add_special_tokens", "verbose"}:
            # The ordinary call sets the back end up, and shows whether this class does more than its back end.
            expected = self._tokenizer(text[:1], **options)["input_ids"]
            encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(
                text, add_special_tokens=options.get("add_special_tokens", True)
            )
            if [encodings[0].ids] == expected:
                return {"input_ids": [encoding.ids for encoding in encodings]}
        return self._tokenizer(text, **options)


def _shorten_prompts(chunk: list[FileRow], tokenizer: Tokenizer, first: int) -> list[int]:
    """Cuts long prompts from `first` on down to their last words, and returns how many tokens each row has lost.

    Encoding tokenizes a prompt twice, alone and with its completion, but the two differ only where they meet.
    """
    left_out = [0] * len(chunk)
    prompts = {}
    for index, example in enumerate(chunk[first:], first):
        prompt = example.get("prompt")
        is_long = isinstance(prompt, str) and len(prompt) > _LONG_PROMPT and isinstance(example.get("completion"), str)
        is_long = is_long and example.keys().isdisjoint(BESIDE_A_TEXT)
        if is_long and (gap := _WORD_GAP.search(example["prompt"], len(example["prompt"]) - _PROMPT_END)):
            prompts[index] = example["prompt"]
            example["prompt"] = prompts[index][gap.start() :]
    if prompts:
        rows = tokenize_texts(tokenizer, [*prompts.values(), *(chunk[index]["prompt"] for index in prompts)])
        for index, whole, end in zip(prompts, rows, rows[len(prompts) :], strict=False):
            left_out[index] = len(whole["input_ids"]) - len(end["input_ids"])
    return left_out


def _encoded(
    reader: RowReader, chunk: list[FileRow], numbers: list[int], examples: Examples, labels: LabelTally
) -> list[FileRow]:
    # For short texts, recognising each row's shape would be a fifth of the time.
    if all(len(row) == 1 and "text" in row for row in chunk):
        return tokenize_texts(reader.tokenizer, [example["text"] for example in chunk])
    try:
        if labels.failed:
            return replace(reader, use="run").read(chunk, numbers)
        if any(row.keys() & BESIDE_IDS for row in chunk):
            return [row.fields for row in Finisher(reader, None).finish(chunk, numbers)]
        return reader.read(chunk, numbers)
    except PadkitError as error:
        if not labels.failed:  # the lengths may be known all the same
            labels.failed, labels.labelled_tokens = True, None
            examples.source.notes.append(f"The labels could not be counted, and encode would refuse the data. {error}")
            return _encoded(reader, chunk, numbers, examples, labels)
        if named := re.match(r"Row (\d+)(:?) (.*)", str(error), re.DOTALL):
            raise examples.source.error(named[3] if named[2] else f"the row {named[3]}", int(named[1])) from error
        raise examples.source.error(str(error)) from error


def _chunks(first: FileRow, rest: Examples, *, sees_images: bool) -> Iterator[tuple[list[FileRow], list[int]]]:
    """Examples and their line numbers. Long examples come in smaller chunks, which keeps memory flat."""
    chunk, numbers, size = [], [], 0
    for example in chain([first], rest):
        if sees_images:
            example = rest.with_found_images(example)
        elif not example.keys().isdisjoint(IMAGE_COLUMNS):
            example = {name: cell for name, cell in example.items() if name not in IMAGE_COLUMNS}
            rest.source.notes += [] if _IMAGES_UNCOUNTED in rest.source.notes else [_IMAGES_UNCOUNTED]
        chunk.append(example)
        numbers.append(rest.number)
        size += sum(map(_size, example.values()))
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk, numbers
            chunk, numbers, size = [], [], 0
    if chunk:
        yield chunk, numbers


def _size(cell: object) -> int:
    if not isinstance(cell, str | list):
        return 1
    return len(str(cell)) if isinstance(cell, list) and isinstance(cell[0] if cell else None, dict) else len(cell)


def _progress_bar() -> Progress:
    return Progress(
        TextColumn("Counting tokens"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
    )
