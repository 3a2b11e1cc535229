"""Keeps users' text from acting on the terminal."""

import sys
import unicodedata

# Controls, invisible formatting such as direction overrides, half surrogates, line and paragraph separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def printable(text: object, limit: int | None = None) -> str:
    r"""The text with escape codes and line breaks spelled out (`\x1b`, `\n`), cut to `limit` characters.

    Square brackets stay, so give the result to rich as `Text`, or to a console with `markup=False`.
    """
    shown = str(text)
    if limit is not None and len(shown) > limit:
        shown = shown[: max(limit - 3, 0)] + "..."
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE_CATEGORIES else char for char in shown)


def one_line(message: object) -> str:
    return " ".join(line.strip() for line in str(message).splitlines() if line.strip())


def tell(message: str) -> None:
    """Writes one line to standard error, which leaves standard output to the report."""
    print(f"padkit: {printable(message)}", file=sys.stderr)


def counted_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
