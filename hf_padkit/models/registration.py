"""Makes `attn_implementation="padkit"` known to Transformers without making `import hf_padkit` load it."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "padkit"
_REGISTRY = "transformers.modeling_utils"


def register_attention() -> None:
    """Registers now if Transformers' models are loaded, and otherwise as soon as they are."""
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


class _RegistryWatcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _register(registry: ModuleType) -> None:
    registry.AttentionInterface.register(NAME, _attend)
    import_module("transformers.masking_utils").AttentionMaskInterface.register(NAME, _build_mask)


# These two import on first call: the registry may be loading because one of padkit's modules imports it.
def _attend(*arguments: Any, **options: Any) -> Any:
    from hf_padkit.models.attention import attend

    return attend(*arguments, **options)


def _build_mask(**arguments: Any) -> Any:
    from hf_padkit.models.attention_masks import build_mask

    return build_mask(**arguments)
