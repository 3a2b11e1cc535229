"""`PrefixCache`: the user's hold on the store of prefixes, and all that ends its entries."""

from collections.abc import Hashable
from threading import Lock
from weakref import ref

from torch import nn

from hf_padkit.engine.caches import cache_bytes_on, cache_kind_of
from hf_padkit.engine.kept_prefixes import KeptPrefixes
from hf_padkit.errors import PadkitError
from hf_padkit.models.conditions import conditions_key
from hf_padkit.models.fingerprint import checksum_of
from hf_padkit.models.introspection import core_of, device_of
from hf_padkit.models.running_pass import running_pass
from hf_padkit.models.state import ModelState, state_of
from hf_padkit.planning.budget import require_whole_number

_binding = Lock()


class PrefixCache:
    """Keeps the beginnings that one model has computed, so that later calls go on from them.

    Pass it to `generate`, `score`, `choose`, their streams or `unpad` as `prefix_cache`. It changes no result. Any
    change of the model's weights, adapter, precision, device or hooks empties it. A copy or a pickle of it is empty.

    Args:
        max_bytes: The most memory that it takes on the model's device. It drops what was used longest ago. By default
            a fifth of a GPU's free memory, or 1 GiB on a CPU.

    Attributes:
        nbytes: The memory that it takes now.
        reused_tokens: How many tokens it has spared so far.

    Raises:
        PadkitError: In a call with another model than the first that it served.

    Example:
        >>> cache = PrefixCache()
        >>> for ending in (" door", " window"):
        ...     [result] = score(model, tokenizer, [("The baker opened the", ending)], prefix_cache=cache)
        >>> cache.reused_tokens
        3
    """

    def __init__(self, max_bytes: int | None = None) -> None:
        if max_bytes is not None:
            require_whole_number("max_bytes", max_bytes, least=0)
        self.max_bytes, self.reused_tokens = max_bytes, 0
        self._owner: tuple[ref[ModelState], str] | None = None
        self._entries: tuple[Hashable, KeptPrefixes] | None = None
        self._room_left: int | None = None
        """The most that it takes, once the device has run out of memory."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.max_bytes,)

    def __repr__(self) -> str:
        return f"PrefixCache(nbytes={self.nbytes}, reused_tokens={self.reused_tokens})"

    @property
    def nbytes(self) -> int:
        return entries[1].nbytes if (entries := self._entries) else 0

    def clear(self) -> None:
        """Free its memory. It may then serve another model."""
        self._entries = self._owner = self._room_left = None


def bind(cache: object, model: nn.Module) -> None:
    """Raise unless `cache` is None, or a `PrefixCache` that has served no other model."""
    if cache is None:
        return
    if not isinstance(cache, PrefixCache):
        raise PadkitError(f"prefix_cache is {cache!r:.60}. Pass a PrefixCache(), and keep it for your later calls.")
    with _binding:
        owner, name = cache._owner = cache._owner or (ref(state_of(model)), type(core_of(model)).__name__)
    if owner() is not state_of(model):
        raise PadkitError(f"This PrefixCache serves another model, a {name}. Give each model a cache of its own.")


def entries_for(cache: PrefixCache, model: nn.Module) -> KeptPrefixes:
    """Return what holds for the model as it is now. The caller has the model's lock."""
    key: Hashable = None
    if not running_pass().is_a_check:  # a trial's cache lasts only as long as the trial
        key = id(state_of(model)), conditions_key(model), checksum_of(model) or object()
    if (entries := cache._entries) is None or entries[0] != key:
        entries = cache._entries = None  # so that its memory counts as free
        room = cache_bytes_on(device_of(model)) // 2 if cache.max_bytes is None else cache.max_bytes
        room, kind = room if cache._room_left is None else min(room, cache._room_left), cache_kind_of(model)
        entries = cache._entries = key, KeptPrefixes(room, is_recurrent=bool(kind and kind.is_recurrent))
    return entries[1]


def drop_entries(cache: PrefixCache, *, for_lack_of_memory: bool = False) -> bool:
    """Empty the cache, and return whether that frees any memory. After a full memory it takes half as much."""
    held, cache._entries = cache.nbytes, None
    if for_lack_of_memory and held:
        cache._room_left = held // 2
    return held > 0
