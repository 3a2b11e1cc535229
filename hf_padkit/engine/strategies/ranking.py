"""The four strategies with their parameters, fastest first. The first that is safe is taken."""

from hf_padkit.engine.strategies.cached_prefixes import CACHED_PREFIXES
from hf_padkit.engine.strategies.compact import COMPACT, COMPACT_SHARING
from hf_padkit.engine.strategies.flat import (
    COMPILED_FLAT_ROW,
    COMPILED_PREFIX_TREE,
    FLAT_ROW,
    FLAT_ROW_ON_OWN_ATTENTION,
    PREFIX_TREE,
)
from hf_padkit.engine.strategies.padded import EQUAL_LENGTHS, LEFT_PADDING, RIGHT_PADDING, SINGLE_EXAMPLES
from hf_padkit.engine.strategies.strategy import Strategy

STRATEGIES: tuple[Strategy, ...] = (
    COMPILED_PREFIX_TREE,
    COMPILED_FLAT_ROW,
    PREFIX_TREE,
    CACHED_PREFIXES,
    COMPACT_SHARING,
    FLAT_ROW,
    FLAT_ROW_ON_OWN_ATTENTION,
    COMPACT,
    RIGHT_PADDING,
    LEFT_PADDING,
    EQUAL_LENGTHS,
    SINGLE_EXAMPLES,
)
