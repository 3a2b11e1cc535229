"""What padkit raises and warns."""


class PadkitError(ValueError):
    """Bad input, or a layout under which the model would give other results than it gives alone."""


class PadkitWarning(UserWarning):
    """Something that padkit went on with, but that the caller should know."""
