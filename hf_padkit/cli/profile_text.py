"""Shows the profile report in a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table

from hf_padkit.cli.terminal import printable

_BAR_WIDTH = 40


def print_profile(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    # Captured, because rich would end a closed pipe with a status of its own.
    with console.capture() as page:
        console.print(printable(report["data"]), style="bold", soft_wrap=True)
        console.print(printable(_overview(report)))
        for note in report["notes"]:
            console.print(printable(note), style="yellow")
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
    print("\n".join(line.rstrip() for line in page.get().splitlines()))


def strategy_labels(report: dict[str, Any]) -> dict[str, str]:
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


def _overview(report: dict[str, Any]) -> str:
    tokenizer = f", tokenizer {report['tokenizer']}" if report["tokenizer"] else ""
    rows = "1 row" if report["rows"] == 1 else f"{report['rows']:,} rows"
    return f"{rows}, {report['tokens']:,} tokens in {' + '.join(report['columns'])}{tokenizer}"


def _percentiles(report: dict[str, Any]) -> Table:
    table = _table(*report["lengths"])
    table.add_row(*(f"{value:,.0f}" for value in report["lengths"].values()))
    return table


def _histogram(report: dict[str, Any], console: Console) -> Table:
    table = _table("tokens", "rows")
    table.add_column(no_wrap=True)
    most = max(bar["rows"] for bar in report["histogram"])
    width = max(min(_BAR_WIDTH, console.width - 32), 1)
    block = "#" if console.options.ascii_only else "█"
    for bar in report["histogram"]:
        span = f"{bar['min']:,}" if bar["min"] == bar["max"] else f"{bar['min']:,}-{bar['max']:,}"
        table.add_row(span, f"{bar['rows']:,}", block * -(-bar["rows"] * width // most))
    return table


def _truncation(report: dict[str, Any]) -> Table:
    table = _table("max_length", "rows cut", "of rows", "tokens cut", "of tokens")
    for length, cut in report["truncation"].items():
        rows, tokens = f"{cut['rows']:,}", f"{cut['tokens']:,}"
        table.add_row(f"{int(length):,}", rows, percent(cut["row_fraction"]), tokens, percent(cut["token_fraction"]))
    return table


def _strategies(report: dict[str, Any]) -> Table:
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
