"""The entry point: lists the commands, and turns every way of ending into an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from hf_padkit import __version__
from hf_padkit.cli.check_command import check_consistency
from hf_padkit.cli.lm_eval_command import lm_eval
from hf_padkit.cli.profile_command import profile
from hf_padkit.cli.terminal import one_line, tell
from hf_padkit.errors import PadkitError

COULD_NOT_RUN = 2
# As a shell reports SIGINT and SIGPIPE, so that neither reads as the verdict of a check.
INTERRUPTED = 130
PIPE_CLOSED = 141

# Help is plain because rich's rendering would double the time to answer.
app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command("check-consistency")(check_consistency)
app.command("profile")(profile)
_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
app.command("lm-eval", context_settings=_PASSED_ON)(lm_eval)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"padkit {__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _padkit(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Batch variable-length sequences for Transformers: faster, with the results unchanged."""
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(COULD_NOT_RUN)


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    if status == PIPE_CLOSED:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs one command line and returns its exit status. A command sets one by raising `typer.Exit`."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {one_line(message)}")
            status = _invoke(arguments)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        if os.environ.get("PADKIT_TRACEBACK"):
            raise
        tell(f"error: {_explain(error)}")
        return COULD_NOT_RUN
    return status


def _invoke(arguments: Sequence[str]) -> int:
    # Typer's own `main` would end a closed pipe with status 1, which here means that a check failed.
    command = typer.main.get_command(app)
    try:
        with command.make_context("padkit", list(arguments)) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, PadkitError):
        return one_line(error)
    if hasattr(error, "format_message"):  # a mistake in the arguments; its class moves between versions of Typer
        command = getattr(getattr(error, "ctx", None), "command_path", "padkit")
        return f"{one_line(error.format_message())} See `{command} --help`."
    return f"{type(error).__name__}: {one_line(error)} (set PADKIT_TRACEBACK=1 to see where)"
