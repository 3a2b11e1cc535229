"""All strategies, fastest first. The first one that is safe is taken."""

from hf_padkit.engine.strategies.cached_prefixes import CACHED_PREFIXES
from hf_padkit.engine.strategies.compact import COMPACT, COMPACT_SHARING
from hf_padkit.engine.strategies.compiled import COMPILED_FLAT_ROW, COMPILED_PREFIX_TREE
from hf_padkit.engine.strategies.equal_lengths import EQUAL_LENGTHS
from hf_padkit.engine.strategies.flat_row import FLAT_ROW, FLAT_ROW_ON_OWN_ATTENTION
from hf_padkit.engine.strategies.one_at_a_time import SINGLE_EXAMPLES
from hf_padkit.engine.strategies.padding import LEFT_PADDING, RIGHT_PADDING
from hf_padkit.engine.strategies.prefix_tree import PREFIX_TREE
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
