"""Shows the reports of both commands in a terminal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from hf_padkit.check import report as page
from hf_padkit.check.report import Report
from hf_padkit.cli.profile_report import ProfileReport
from hf_padkit.cli.terminal import counted_rows, printable

_BAR_WIDTH = 40
_STYLES = {"pass": "green", "fail": "bold red", "unsupported": "yellow"}


@contextmanager
def _printed(title: str, overview: str, notes: Sequence[str]) -> Iterator[Console]:
    """A console that holds the head of a report, and is printed once the caller has added the rest."""
    console = Console(markup=False, emoji=False, highlight=False)
    # Captured, because rich would end a closed pipe with a status of its own.
    with console.capture() as shown:
        console.print(printable(title), style="bold", soft_wrap=True)
        console.print(printable(overview))
        for note in notes:
            console.print(printable(note), style="yellow")
        yield console
    print("\n".join(line.rstrip() for line in shown.get().splitlines()))


def print_check(report: Report, *, with_hazards: bool = False) -> None:
    title = f"{report.model}: {report.outcome.partition(':')[0].rstrip('.').lower()}"
    with _printed(title, page.overview(report), report.notes) as console:
        _print_details(console, report.faults, "FAILED: ")
        if report.hazards:
            console.print(
                f"\n{page.HAZARDS_TITLE}" + ("" if with_hazards else " (--hazards for the fixes)"), style="bold"
            )
            console.print(_hazards(report))
        is_refused = any(case.status == "unsupported" for case in report.cases)
        console.print(
            f"\n{page.CASES_TITLE}" + (" (unsupported: padkit refuses it)" if is_refused else ""), style="bold"
        )
        console.print(_cases(report))
        _print_details(console, [case for case in page.tried_cases(report) if case not in report.faults])
        for hazard in report.hazards if with_hazards else ():
            console.print(f"\n{hazard.name} ({hazard.cause})", style="yellow")
            console.print(_labelled([("What", hazard.recipe), ("Fix", hazard.fix)]))
        if lines := page.metric_lines(report.metric):
            console.print("\n" + "\n".join(map(printable, lines)))
        console.print("\n" + "\n".join(map(printable, page.coverage(report))))
        console.print(report.outcome, style="bold green" if report.ok else "bold red")
        for fix in dict.fromkeys(case.fix for case in report.faults if case.fix):
            console.print(f"Fix: {printable(fix)}", style="bold")


def _print_details(console: Console, cases: list[page.Case], title: str = "") -> None:
    for (status, cause, details), alike in groupby(cases, lambda case: (case.status, case.cause, page.details(case))):
        if details:
            names = ", ".join(case.name for case in alike) + (f" ({cause})" if cause else "")
            console.print(f"\n{title}{names}", style=_STYLES["fail" if title else status])
            console.print(_labelled(details))


def _hazards(report: Report) -> Table:
    grid = Table.grid(padding=(0, 2))
    for hazard in report.hazards:
        grid.add_row(hazard.recipe, Text(page.extent(hazard), "yellow"))
    return grid


def _cases(report: Report) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in page.COLUMNS:
        table.add_column(title, justify="right" if title in ("Difference", "Tolerance") else "left", overflow="fold")
    for case in page.tried_cases(report):
        name, call, status, *rest = page.cells(case)
        table.add_row(name, call, Text(status, _STYLES[status]), *rest)
    return table


def _labelled(lines: list[tuple[str, str]]) -> Padding:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", width=5)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(label, Text(printable(text)))
    return Padding(grid, (0, 0, 0, 2))


def print_profile(report: ProfileReport) -> None:
    tokenizer = f", tokenizer {report['tokenizer']}" if report["tokenizer"] else ""
    overview = f"{counted_rows(report['rows'])}, {report['tokens']:,} tokens in {' + '.join(report['columns'])}"
    with _printed(report["data"], overview + tokenizer, report["notes"]) as console:
        _print_labels(console, report)
        _section(console, "Lengths in tokens", _percentiles(report))
        console.print()
        console.print(_histogram(report, console))
        _section(console, "What max_length would cut", _truncation(report))
        cut = f", with rows cut to {report['max_length']:,} tokens" if report["max_length"] else ""
        _section(console, f"Padding{cut}", _strategies(report))
        console.print(
            "Speed-ups over random batches are estimates from the tokens computed, not timings. "
            "Whether a model allows padding-free rows, `padkit check-consistency` tells.",
            style="dim",
        )
        console.print(f"\nRecommended: {strategy_labels(report)[report['recommended']].lower()}", style="bold")
        console.print(report["advice"], soft_wrap=True)


def _print_labels(console: Console, report: ProfileReport) -> None:
    if (fraction := report["labelled_fraction"]) is not None:
        console.print(f"{percent(fraction)} of the tokens have labels ({report['labelled_tokens']:,})")
    if report["shown_rows"]:
        marks = "The rows bring no labels for their tokens." if fraction is None else "Labelled tokens are in [[ ]]."
        console.print(f"\nThe first rows. {marks}", style="bold")
    for number, (runs, branches) in enumerate(zip(report["shown_rows"], report["shown_branches"], strict=True), 1):
        console.print(Text.assemble(f"{number}. ", *_marked(runs)), soft_wrap=True)
        for branch in branches:
            fork = "   +- " if console.options.ascii_only else "   └─ " if branch is branches[-1] else "   ├─ "
            after = f"{fork}branch after token {branch['shared_tokens']:,}: ...{printable(branch['after'])}"
            console.print(Text.assemble((after, "dim"), *_marked(branch["runs"])), soft_wrap=True)


def _marked(runs: list[dict[str, Any]]) -> list[str | tuple[str, str]]:
    texts = [(printable(run["text"]), run["labelled"]) for run in runs]
    return [(f"[[{text}]]", "bold green") if labelled else text for text, labelled in texts]


def strategy_labels(report: ProfileReport) -> dict[str, str]:
    rows, tokens = report["batch_size"], report["max_batch_tokens"]
    return {
        "fixed": f"Fixed length, {rows:,} rows",
        "random": f"Random, {rows:,} rows",
        "grouped": f"Grouped by length, {rows:,} rows",
        "token_budget": f"Token budget of {tokens:,}",
        "padding_free": f"Padding-free, {tokens:,} tokens",
    }


def percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"


def _section(console: Console, title: str, table: Table) -> None:
    console.print(f"\n{title}", style="bold")
    console.print(table)


def _table(*numeric_columns: str, first: str | None = None) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    if first is not None:
        table.add_column(first, overflow="fold")
    for name in numeric_columns:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _percentiles(report: ProfileReport) -> Table:
    table = _table(*report["lengths"])
    table.add_row(*(f"{value:,.0f}" for value in report["lengths"].values()))
    return table


def _histogram(report: ProfileReport, console: Console) -> Table:
    table = _table("tokens", "rows")
    table.add_column(no_wrap=True)
    most = max(bar["rows"] for bar in report["histogram"])
    width = max(min(_BAR_WIDTH, console.width - 32), 1)
    block = "#" if console.options.ascii_only else "█"
    for bar in report["histogram"]:
        span = f"{bar['min']:,}" if bar["min"] == bar["max"] else f"{bar['min']:,}-{bar['max']:,}"
        table.add_row(span, f"{bar['rows']:,}", block * -(-bar["rows"] * width // most))
    return table


def _truncation(report: ProfileReport) -> Table:
    table = _table("max_length", "rows cut", "of rows", "tokens cut", "of tokens")
    for length, cut in report["truncation"].items():
        rows, tokens = f"{cut['rows']:,}", f"{cut['tokens']:,}"
        table.add_row(f"{int(length):,}", rows, percent(cut["row_fraction"]), tokens, percent(cut["token_fraction"]))
    return table


def _strategies(report: ProfileReport) -> Table:
    table = _table("padding", "batches", "tokens in\nlargest batch", "estimated\nspeed-up", first="batching")
    labels = strategy_labels(report)
    for strategy in report["strategies"]:
        table.add_row(
            labels[strategy["name"]],
            percent(strategy["padding_fraction"]),
            f"{strategy['batches']:,}",
            f"{strategy['largest_batch']:,}",
            f"{strategy['estimated_speedup']:.2f}x",
            style="green" if strategy["name"] == report["recommended"] else None,
        )
    return table
