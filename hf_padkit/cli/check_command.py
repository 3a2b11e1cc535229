"""`padkit check-consistency`: whether batching changes a model's results."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from hf_padkit.cli import shared_options as options
from hf_padkit.cli.own_collator import load_collator
from hf_padkit.cli.terminal import tell
from hf_padkit.errors import PadkitError
from hf_padkit.tasks import TASKS

NOT_CONSISTENT = 1
_MOST_TEXTS, _MOST_WITH_MEDIA = 1000, 32


def check_consistency(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub name, or the folder of a model, an adapter or a checkpoint.")
    ],
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own inputs: a file, a dataset, or - for standard input.")
    ] = None,
    column: options.Column = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="The head to load, such as causal_lm, or base for none. By default the saved one."
        ),
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="D", help="float32, bfloat16, float16 or float64. By default as it was saved.")
    ] = "auto",
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda ... By default a GPU if there is one.")
    ] = None,
    attn: Annotated[str | None, typer.Option(metavar="A", help="The attention: sdpa, eager, padkit ...")] = None,
    collator: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME",
            help="Also check your collator, from a module or a .py file. NAME may have arguments: 'Mine(mlm=False)'.",
        ),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Run only this case; repeat for more. right_padding, left_padding, padding_free, generate, loss, "
            "score, unpad, predict, stock_trainer, bitwise, collator, trainer or accelerate.",
        ),
    ] = None,
    trainer: Annotated[
        bool, typer.Option("--trainer", help="Also check PadkitTrainer: predict, evaluate and a whole gradient.")
    ] = False,
    num_processes: Annotated[int, typer.Option(metavar="N", min=1, help="Also check on this many processes.")] = 1,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long workers may make no progress.")
    ] = 120,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="An evaluate metric to score on the data, alone and batched.")
    ] = None,
    max_examples: Annotated[int, typer.Option(metavar="N", min=2, help="How many inputs the cases run.")] = 8,
    max_length: Annotated[int, typer.Option(metavar="N", min=2, help="Cut longer inputs to this many tokens.")] = 512,
    encoding: options.Encoding = None,
    split: options.Split = None,
    as_json: options.Json = False,
    plot: options.Plot = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    bitwise: Annotated[
        bool, typer.Option("--bitwise", help="Also check that bitwise=True gives the same bits in any batch.")
    ] = False,
    hazards: Annotated[
        bool, typer.Option("--hazards", help="Also show the cause and the fix of each usual way that goes wrong.")
    ] = False,
) -> None:
    """Compare each example alone with the same example in batches, and name the cause of any difference.

    The exit status is 0 if the model is consistent, 1 if not, and 2 if it could not be checked.
    """
    for name, value in {"metric": metric, "column": column, "split": split, "encoding": encoding}.items():
        if value is not None and data is None:
            raise PadkitError(f"--{name} needs --data.")
    if "collator" in (case or ()) and collator is None:
        raise PadkitError("--case collator needs --collator MODULE:NAME.")
    speaks = os.environ.get("RANK", "0") == "0"
    progress = (lambda step: tell(f"checking {step}")) if speaks else None
    # Whatever a model, a collator or a library prints must not land in the report.
    with redirect_stdout(sys.stderr):
        from hf_padkit.check import api
        from hf_padkit.check.launching import launched_world_size, leave_the_group
        from hf_padkit.cli.loading import choose_device, load_model, load_preprocessor, newest_checkpoint

        api.case_names(case or None)
        processes = launched_world_size() if launched_world_size() > 1 else num_processes
        place = choose_device(device, processes)
        source, notes = newest_checkpoint(model)
        loaded, remarks = load_model(source, task, dtype, attn, revision=revision, trust_remote_code=trust_remote_code)
        loaded, notes = loaded.to(place), notes + remarks
        tokenizer = load_preprocessor(source, loaded, revision=revision, trust_remote_code=trust_remote_code)
        if tokenizer is None:
            notes.append("The folder has no tokenizer or processor, so the built-in inputs are random.")
        inputs = None
        if data is not None:
            reading: dict[str, Any] = {"encoding": encoding, "split": split, "with_label": bool(metric)}
            inputs, remarks = _read_inputs(data, loaded, column, whole_rows=collator is not None, **reading)
            notes += remarks
        report = api.check_consistency(
            loaded,
            tokenizer,
            inputs=inputs,
            collator=None if collator is None else load_collator(collator, tokenizer, loaded, max_length),
            cases=case or None,
            num_processes=processes,
            trainer=trainer,
            task=task if task in TASKS else None,
            metric=metric,
            max_examples=max_examples,
            max_length=max_length,
            layers=plot is not None,
            timeout=timeout,
            progress=progress,
            bitwise=bitwise,
        )
        leave_the_group()
    # A launcher stops all processes once one fails, so only the one that reports ends with the verdict.
    if not speaks:
        return
    report = replace(report, model=model, notes=[*notes, *report.notes])
    if plot is not None:
        from hf_padkit.cli.plots import draw_check

        draw_check(report, plot)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        from hf_padkit.cli.text_reports import print_check

        print_check(report, with_hazards=hazards)
    if not report.ok:
        raise typer.Exit(NOT_CONSISTENT)


def _read_inputs(
    data: str, model: Any, column: str | None, *, whole_rows: bool, **reading: Any
) -> tuple[list[dict[str, object]], list[str]]:
    """The first rows, and what the reader guessed or skipped. For speech, the column holds the paths of sound files."""
    from hf_padkit.cli.files.example_stream import read_examples
    from hf_padkit.models.introspection import head_of
    from hf_padkit.rows.fields import INPUT_NAMES, LABEL_NAMES
    from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS
    from hf_padkit.rows.shapes import SHAPE_COLUMNS

    head = head_of(model)
    hears, sees = head.input_name != "input_ids", bool(head.image_tokens)

    def keeps(name: str) -> bool:
        if name in IMAGE_COLUMNS:
            return sees
        if name in (*INPUT_NAMES, *SHAPE_COLUMNS, "audio"):  # these would change how the row is read
            return whole_rows and not hears and name in (column or "").split(",")
        if name in ("attention_mask", *LABEL_NAMES):
            return whole_rows and name == "label"
        return whole_rows or name in head.arguments

    most = _MOST_WITH_MEDIA if hears or sees else _MOST_TEXTS
    examples = read_examples(data, column=column or ("audio" if hears else None), keeps=keeps, **reading)
    rows = [examples.with_found_images(row) if sees else row for row in islice(examples, most + 1)]
    if len(rows) < 2:
        raise examples.source.error("a batch needs at least two examples, and there is one.")
    if hears:
        rows = [{"audio": Path(data).parent / row.pop("text", ""), **row} for row in rows]
    return rows[:most], [*examples.remarks(), *[f"Read the first {most:,} examples."] * (len(rows) > most)]
