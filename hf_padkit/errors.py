"""What padkit raises and warns."""


class PadkitError(ValueError):
    """Bad input, or a layout under which the model would give other results than it gives alone.

    It is a `ValueError`. Its message names the row, the cause and the fix.

    Example:
        >>> try:
        ...     generate(model, tokenizer, ["Hi", ""])
        ... except PadkitError as error:
        ...     print(error)
        Prompt 1 has no tokens. Give it some text or a BOS token, or drop it.
    """


class PadkitWarning(UserWarning):
    """Something that padkit went on with, but that the caller should know.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always", category=PadkitWarning) as caught:
        ...     rows = encode([{"text": "One two three"}], tokenizer, max_length=2)
        >>> print(caught[0].message)
        1 of 1 rows ... cut to 2 tokens...
    """


def describe(error: BaseException) -> str:
    """Another library's error in a few words, to stand inside a sentence."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


def ran_out_of_memory(error: BaseException) -> bool:
    # The last is MPS's, for one tensor that is larger than Metal allows.
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "Invalid buffer size")
    # torch's own error is told by its name, so that this module loads without torch.
    is_named = any(kind.__name__ in ("OutOfMemoryError", "MemoryError") for kind in type(error).__mro__)
    return is_named or any(part in str(error) for part in words)


def how_to_install(extra: str) -> str:
    """padkit is on no package index, where its name might fetch a stranger's package."""
    return f'In your clone of hf_padkit, run: pip install ".[{extra}]"'
