"""`padkit check-consistency`: whether batching changes a model's results."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Annotated

import typer

from hf_padkit.cli import options
from hf_padkit.cli.terminal import tell
from hf_padkit.errors import PadkitError

NOT_CONSISTENT = 1


def check_consistency(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name or a folder.")],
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
        typer.Option(metavar="MODULE:NAME", help="Also check your own collator, from a module or a .py file."),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Run only this case; repeat for more. right_padding, left_padding, padding_free, generate, loss, "
            "collator, trainer or accelerate.",
        ),
    ] = None,
    trainer: Annotated[
        bool, typer.Option("--trainer", help="Also check predict, evaluate and one step's gradient.")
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
        from hf_padkit.check.launching import launched_world_size
        from hf_padkit.cli.check_inputs import load_collator, read_inputs
        from hf_padkit.cli.check_loading import Source, choose_device

        api.case_names(case or None)
        processes = launched_world_size() if launched_world_size() > 1 else num_processes
        source = Source(model, revision, trust_remote_code)
        loaded, notes = source.load_model(task, dtype, attn, choose_device(device, processes))
        tokenizer, remarks = source.load_preprocessor(loaded)
        inputs = None
        if data is not None:
            inputs, read = read_inputs(
                loaded, data, column=column, encoding=encoding, split=split, with_label=bool(metric)
            )
            remarks += read
        report = api.check_consistency(
            loaded,
            tokenizer,
            inputs=inputs,
            collator=None if collator is None else load_collator(collator, tokenizer, loaded),
            cases=case or None,
            num_processes=processes,
            trainer=trainer,
            task=None if task == "base" else task,
            metric=metric,
            max_examples=max_examples,
            max_length=max_length,
            layers=plot is not None,
            timeout=timeout,
            progress=progress,
        )
    # A launcher stops all processes once one fails, so only the one that reports ends with the verdict.
    if not speaks:
        return
    report = replace(report, model=model, notes=[*notes, *remarks, *report.notes])
    if plot is not None:
        from hf_padkit.cli.check_plot import draw_check

        draw_check(report, plot)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        from hf_padkit.cli.check_text import print_check

        print_check(report)
    if not report.ok:
        raise typer.Exit(NOT_CONSISTENT)
