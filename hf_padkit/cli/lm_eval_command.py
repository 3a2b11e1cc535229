"""`padkit lm-eval`: lm-eval's own command line, with padkit as its model."""

import sys

import typer

from hf_padkit.errors import PadkitError

_OTHER_COMMANDS = {"ls", "validate", "-h", "--help"}


def lm_eval(context: typer.Context) -> None:
    """Run lm-eval's command line with the model "padkit", which takes the arguments of its model "hf"."""
    try:
        import hf_padkit.harness  # noqa: F401  (it registers the model)
    except ImportError as error:
        raise PadkitError(str(error)) from error
    from lm_eval.__main__ import cli_evaluate

    before, sys.argv = sys.argv, ["padkit lm-eval", *with_padkit_as_the_model(context.args)]
    try:
        cli_evaluate()
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise PadkitError(str(stop.code)) from None
        raise typer.Exit(stop.code or 0) from None
    finally:
        sys.argv = before


def with_padkit_as_the_model(arguments: list[str]) -> list[str]:
    """A command that was copied from lm-eval's manual says `--model hf`, and would otherwise not use padkit at all."""
    if not arguments or arguments[0] in _OTHER_COMMANDS:
        return arguments
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--model=") else [word])]
    places = [at + 1 for at, word in enumerate(words[:-1]) if word in ("--model", "-M")]
    named = [
        "padkit" if at in places and word in ("hf", "hf-auto", "huggingface") else word for at, word in enumerate(words)
    ]
    return named if places else [*named, "--model", "padkit"]
