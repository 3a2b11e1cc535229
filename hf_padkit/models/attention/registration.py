"""Makes `attn_implementation="padkit"` known to Transformers without making `import hf_padkit` load it."""

from importlib import import_module
from types import ModuleType
from typing import Any

from hf_padkit.compat.import_hook import when_imported
from hf_padkit.models.attention import NAME


def register_attention() -> None:
    when_imported("transformers.modeling_utils", _register)


def _register(registry: ModuleType) -> None:
    registry.AttentionInterface.register(NAME, _attend)
    import_module("transformers.masking_utils").AttentionMaskInterface.register(NAME, _build_mask)


# These two import on first call: the registry may be loading because one of padkit's modules imports it.
def _attend(*arguments: Any, **options: Any) -> object:
    from hf_padkit.models.attention.backend import attend

    return attend(*arguments, **options)


def _build_mask(**arguments: object) -> object:
    from hf_padkit.models.attention.masks import build_mask

    return build_mask(**arguments)
