"""The options that several commands share, and the checks that go with them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from hf_padkit.errors import PadkitError, how_to_install

PICTURE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def _drawable(path: Path | None) -> Path | None:
    """Refuses before the work what would otherwise fail after it."""
    if path is None:
        return None
    if find_spec("matplotlib") is None:
        raise PadkitError(f"--plot needs matplotlib. {how_to_install('plot')}")
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise PadkitError(f"--plot {path}: end the name with one of {', '.join(PICTURE_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise PadkitError(f"--plot {path}: there is no folder {path.parent}.")
    return path


Column = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column to read, or two as PROMPT,COMPLETION. Usual names are found."),
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The file's text encoding, such as cp1251. UTF-8 by default.")
]
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="The split of a saved or Hub dataset. By default, train.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON, and nothing else.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", callback=_drawable, help="Also draw a picture: .png, .svg or .pdf.")
]
Revision = Annotated[str | None, typer.Option(metavar="R", help="The branch, tag or commit to load from the Hub.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that the repository brings.")
]
