"""Shows the check report in a terminal."""

from itertools import groupby

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from hf_padkit.check import page
from hf_padkit.check.report import Report
from hf_padkit.cli.terminal import printable

_STYLES = {"pass": "green", "fail": "bold red", "unsupported": "yellow", "skipped": "dim"}


def print_check(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    # Captured, because rich would end a closed pipe with a status of its own.
    with console.capture() as shown:
        console.print(printable(report.model), style="bold", soft_wrap=True)
        console.print(printable(page.overview(report)))
        for note in report.notes:
            console.print(printable(note), style="yellow")
        console.print()
        console.print(_cases(report))
        for (status, details), alike in groupby(report.cases, lambda case: (case.status, page.details(case))):
            if details:
                console.print("\n" + ", ".join(case.name for case in alike), style=_STYLES[status])
                console.print(_labelled(details))
        if report.hazards:
            console.print(f"\n{page.HAZARDS_TITLE}", style="bold")
        for hazard in report.hazards:
            console.print(f"{hazard.name}: off by {page.number(hazard.max_abs_diff)} ({hazard.cause})", style="yellow")
            console.print(_labelled([("What", hazard.recipe), ("Fix", hazard.fix)]))
        if lines := page.metric_lines(report.metric):
            console.print("\n" + "\n".join(map(printable, lines)))
        console.print(f"\n{report.verdict}", style="bold green" if report.ok else "bold red")
    print("\n".join(line.rstrip() for line in shown.get().splitlines()))


def _cases(report: Report) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in page.COLUMNS:
        table.add_column(title, justify="right" if title in ("Difference", "Tolerance") else "left", overflow="fold")
    for case in report.cases:
        name, status, *rest = page.cells(case)
        table.add_row(name, Text(status, _STYLES[status]), *rest)
    return table


def _labelled(lines: list[tuple[str, str]]) -> Padding:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", width=5)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(label, Text(printable(text)))
    return Padding(grid, (0, 0, 0, 2))
