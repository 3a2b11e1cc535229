"""Generation in batches."""

from importlib import import_module


def __getattr__(name: str) -> object:
    """Release 0.1.0 defined these names here, so its pickles and imports ask this package for them."""
    if name not in ("Generation", "generate"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("hf_padkit"), name)
