"""What padkit raises and warns."""


class PadkitError(ValueError):
    """Bad input, or a layout under which the model would give other results than it gives alone."""


class PadkitWarning(UserWarning):
    """Something that padkit went on with, but that the caller should know."""


def describe(error: BaseException) -> str:
    """Another library's error in a few words, to stand inside a sentence."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:160].rstrip('.')}"
