"""Draws docs/speed.svg from the tables of ratios in docs/benchmarks.md: `python -m benchmarks.chart`."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| \*\*(.+?)\*\*.*\| ([\d.]+) \(([\d.]+) to ([\d.]+)\) \|$", re.MULTILINE)
LEFT, WIDTH, LINE = 300, 760, 20
TICKS = (0.5, 1, 2, 4, 8, 16, 32)


def chart() -> str:
    """Return a bar for each row whose first words are bold, on a logarithmic scale, with a line for its range."""
    rows = [(name, *map(float, ratios)) for name, *ratios in ROW.findall((DOCS / "benchmarks.md").read_text("utf-8"))]
    height = LINE * (len(rows) + 3)

    def x_of(ratio: float) -> int:
        return round(LEFT + (WIDTH - LEFT - 30) * math.log2(ratio / TICKS[0]) / math.log2(TICKS[-1] / TICKS[0]))

    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    parts += [f'<text x="{LEFT}" y="14">Times as fast as the strongest peer, on one CPU thread</text>']
    for tick in TICKS:
        parts += [f'<path d="M{x_of(tick)} {LINE}V{height - LINE}" stroke="{"#444" if tick == 1 else "#ddd"}"/>']
        parts += [f'<text x="{x_of(tick)}" y="{height - 6}" text-anchor="middle">{tick:g}</text>']
    for number, (name, ratio, lowest, highest) in enumerate(rows, 2):
        y, (left, right) = LINE * number - 6, sorted((x_of(1), x_of(ratio)))
        parts += [f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{escape(name.replace("`", ""))}</text>']
        parts += [f'<rect x="{left}" y="{y - 6}" width="{right - left}" height="12" fill="#4c8dc9"/>']
        parts += [f'<path d="M{x_of(lowest)} {y}H{x_of(highest)}" stroke="#111"/>']
        parts += [f'<text x="{x_of(max(1, highest)) + 5}" y="{y + 4}">{ratio:g}</text>']
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), "utf-8")
