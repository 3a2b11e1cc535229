"""UnifiedCollator, its pickles and the pad token."""

from collections.abc import Callable

when_made: list[Callable[[], None]] = []
"""What is called whenever a collator is made or unpickled. The layers above add to it."""
