"""The one rule for errors in the probe: a passing error is no verdict, and any other error fails the trial."""

from collections.abc import Iterator
from contextlib import contextmanager

from hf_padkit.errors import describe, ran_out_of_memory


class CannotRunError(Exception):
    """The model fails on a single example, so there is nothing to compare a batch with."""


class PassingError(Exception):
    """An error that says nothing about the model, such as running out of memory, has stopped the probe."""


def raise_if_passing(error: Exception) -> None:
    if isinstance(error, PassingError):
        raise error
    if ran_out_of_memory(error) or isinstance(error, TimeoutError | ConnectionError | InterruptedError):
        raise PassingError(describe(error)) from error


@contextmanager
def running_alone() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_passing(error)
        raise CannotRunError(f"a single example fails with {describe(error)}") from error


@contextmanager
def suppress_lasting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_passing(error)
