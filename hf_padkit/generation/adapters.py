"""Gives prompts the PEFT adapter that they name, by making it the model's active one while they run."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

from hf_padkit.compat.torch_internals import tables_of
from hf_padkit.compat.transformers_internals import ADAPTER_SWITCHES
from hf_padkit.errors import PadkitError
from hf_padkit.models.patching import patch
from hf_padkit.models.running_pass import running_with
from hf_padkit.models.state import lock_of

Item = TypeVar("Item")

ADAPTER_NAMES = "adapter_names"
_NO_ADAPTER = "__base__"
_ACTIVE, _DISABLED, _MERGED = ADAPTER_SWITCHES


def require_adapter(model: nn.Module, name: object, number: int) -> None:
    configs = getattr(model, "peft_config", None) or {}
    if not configs:
        raise PadkitError(f"Prompt {number} asks for the adapter {name!r}, but the model has none. Load it with PEFT.")
    if not isinstance(name, str) or name not in (*configs, _NO_ADAPTER):
        raise PadkitError(
            f"Prompt {number} asks for the adapter {name!r:.60}, which the model lacks. Give it one of "
            f"{[*configs, _NO_ADAPTER]}."
        )
    if name == _NO_ADAPTER and any(config.is_prompt_learning for config in configs.values()):
        raise PadkitError(
            f"Prompt {number} asks for no adapter, but virtual tokens cannot be switched off for one prompt. "
            "Generate it in a call of its own, inside model.disable_adapter()."
        )


def is_activated_by_tokens(model: nn.Module) -> bool:
    """An activated LoRA looks for its invocation tokens in the prompt, which only PEFT's own `generate` remembers."""
    configs = getattr(model, "peft_config", None) or {}
    return any(getattr(config, "alora_invocation_tokens", None) for config in configs.values())


class AdapterSwitch:
    """Makes one adapter the active one for a while. Unlike `set_adapter`, that changes no `requires_grad`."""

    def __init__(self, model: nn.Module, name: str | None) -> None:
        """A `name` of None leaves the model its own choice."""
        self._model, self._has_activated_adapter = model, is_activated_by_tokens(model)
        self._readings: dict[Hashable, Any] = {}
        """What has been read from the model under this adapter, so that no step walks its modules again."""
        switches = [] if name is None else [(module, _switches_of(module, name)) for module in model.modules()]
        self._switches = [(module, values) for module, values in switches if values]

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        with running_with(readings=self._readings), ExitStack() as stack:
            if self._switches or self._has_activated_adapter:
                stack.enter_context(lock_of(self._model))
            for module, values in self._switches:
                stack.enter_context(patch(module, **values))
            if self._has_activated_adapter:
                stack.enter_context(_removing_new_hooks(self._model))
            yield

    def during(self, steps: Iterator[Item]) -> Iterator[Item]:
        """Keep the adapter active while each step runs. In between, the model is as its owner left it."""
        while True:
            with self.switched_on():
                try:
                    item = next(steps)
                except StopIteration:
                    return
            yield item


def _switches_of(module: nn.Module, name: str) -> dict[str, object]:
    if vars(module).get(_MERGED):
        raise PadkitError(
            f"A prompt asks for the adapter {name!r}, but {vars(module)[_MERGED]} is merged into the weights. "
            "Call model.unmerge_adapter() first."
        )
    if _ACTIVE in vars(module):
        return {_DISABLED: True} if name == _NO_ADAPTER else {_ACTIVE: [name]}
    return {"active_adapter": name} if "active_adapter" in vars(module) and name != _NO_ADAPTER else {}


@contextmanager
def _removing_new_hooks(model: nn.Module) -> Iterator[None]:
    """PEFT leaves the hooks of an activated LoRA on its layers when `generate` raises."""
    tables = [tables_of(module)[-1] for module in model.modules() if _ACTIVE in vars(module)]
    known = {number for table in tables for number in table}
    try:
        yield
    finally:
        for table in tables:
            for number in table.keys() - known:
                del table[number]
