"""`padkit profile`: what padding costs on a data set."""

import json
import warnings
from typing import Annotated

import typer

from hf_padkit.cli import shared_options as options
from hf_padkit.errors import PadkitWarning


def profile(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA",
            help="A text, CSV, TSV, JSON, JSON Lines or Parquet file, a saved or Hub dataset, or - for standard input.",
        ),
    ],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Hub name or a folder. Needed unless the data has input_ids.")
    ] = None,
    column: options.Column = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Rows in a batch.")] = 8,
    max_length: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Plan as if rows were cut to this many tokens.")
    ] = None,
    max_batch_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The token budget. By default, about an average batch."),
    ] = None,
    encoding: options.Encoding = None,
    split: options.Split = None,
    as_json: options.Json = False,
    plot: options.Plot = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    show: Annotated[
        int, typer.Option(metavar="N", min=0, help="Also print the first N rows, with the labelled tokens marked.")
    ] = 0,
) -> None:
    """Show the lengths in a data set and what padding costs under each way of batching."""
    from hf_padkit.cli.files.example_stream import read_examples
    from hf_padkit.cli.profile_lengths import LabelTally, measure_lengths
    from hf_padkit.cli.profile_report import build_profile, per_row
    from hf_padkit.cli.text_reports import print_profile
    from hf_padkit.rows.media.image_sources import IMAGE_COLUMNS

    examples = read_examples(data, column=column, encoding=encoding, split=split, keeps=IMAGE_COLUMNS.__contains__)
    # Reading one example first reports a mistake in the data before Transformers has to be imported.
    first = next(examples)
    loaded = None
    if tokenizer is not None:
        from hf_padkit.cli.loading import load_tokenizer, with_its_processor

        loaded = load_tokenizer(tokenizer, revision=revision, trust_remote_code=trust_remote_code)
        loaded = with_its_processor(loaded, tokenizer, revision=revision, trust_remote_code=trust_remote_code)
    with warnings.catch_warnings(record=True, action="always", category=PadkitWarning) as caught:
        measured = measure_lengths(first, examples, loaded, labels := LabelTally(show))
    lengths = per_row(measured.parts, measured.firsts)
    warned = dict.fromkeys(str(warning.message) for warning in caught if warning.category is PadkitWarning)
    report = {
        **build_profile(
            measured.parts,
            firsts=measured.firsts,
            batch_size=batch_size,
            max_length=max_length,
            max_batch_tokens=max_batch_tokens,
            tokenizer_limit=getattr(getattr(loaded, "tokenizer", loaded), "model_max_length", None),
        ),
        "data": examples.source.name,
        "tokenizer": tokenizer,
        "columns": list(examples.columns.values()),
        "skipped_rows": examples.source.skipped.total(),
        "labelled_tokens": labels.labelled_tokens,
        "labelled_fraction": None if labels.labelled_tokens is None else labels.labelled_tokens / int(lengths.sum()),
        "shown_rows": labels.shown,
        "shown_branches": labels.shown_branches,
        "distinct_tokens": int(lengths.sum()) - measured.shared_tokens,
    }
    if measured.shared_tokens:
        report["notes"].append(
            "Some chats have branches. A length is the sum over a row's branches, as the collator's batch holds them, "
            f"and max_length cuts each. PadkitTrainer computes only the {report['distinct_tokens']:,} distinct tokens."
        )
    report["notes"] = [*examples.remarks(), *warned, *report["notes"]]
    if plot is not None:
        from hf_padkit.cli.plots import draw_profile

        draw_profile(report, lengths, plot)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_profile(report)
