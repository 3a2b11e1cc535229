"""Random numbers and silence for one thread. torch's generators and the log levels belong to the whole process."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import get_ident
from types import SimpleNamespace
from typing import Any, cast

import torch

from hf_padkit.models.patching import Interceptor, TorchFunction, patch
from hf_padkit.models.running_pass import running_pass, running_with

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal", "poisson"),
    *("bernoulli_", "normal_", "uniform_", "random_", "exponential_", "geometric_", "cauchy_", "log_normal_"),
    "kaiming_uniform_",
}


class PrivateRng(Interceptor):
    """Draws this thread's random numbers from generators of its own, which give what `torch.manual_seed` would.

    Dropout keeps its rate, though not its stream. It is meant for checks, which only ask whether there is noise.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._generators = seed, dict[torch.device, torch.Generator]()

    def call(self, function: TorchFunction, /, *args: Any, **kwargs: Any) -> object:
        name = getattr(function, "__name__", "")
        if name in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
            device = kwargs.get("device") or next((tensor.device for tensor in tensors), torch.get_default_device())
            kwargs["generator"] = self._generator_on(torch.device(device))
        elif "dropout" in name and kwargs.get("training") and kwargs.get("p"):
            return self._dropped(args[0], kwargs["p"])
        elif name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            return self._dropped(function(*args, **kwargs | {"dropout_p": 0.0}), kwargs["dropout_p"])
        return function(*args, **kwargs)

    def _dropped(self, values: Any, rate: float) -> object:
        kept = torch.empty_like(values).bernoulli_(1 - rate, generator=self._generator_on(values.device))
        return values * kept / max(1 - rate, 1e-9)

    def _generator_on(self, device: torch.device) -> torch.Generator | None:
        if device.type == "meta":
            return None
        device = torch.empty(0, device=device).device  # with its index
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


@contextmanager
def private_rng(seed: int = 0) -> Iterator[PrivateRng]:
    with (rng := PrivateRng(seed)):
        yield rng


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what Transformers and padkit log on this thread, about inputs that the user never gave."""
    loggers = map(logging.getLogger, ("transformers", "hf_padkit", None))
    handlers = {handler for logger in loggers for handler in logger.handlers or filter(None, [logging.lastResort])}
    with ExitStack() as stack, running_with(quiet=True):
        for handler in handlers:
            stack.enter_context(patch(handler, filters=list(dict.fromkeys([*handler.filters, _is_heard]))))
        yield


def _is_heard(record: logging.LogRecord) -> bool:
    return not (running_pass().quiet and record.name.startswith(("transformers", "hf_padkit")))


@contextmanager
def caught_warnings() -> Iterator[list[str]]:
    """Hide this thread's warnings, and yield their messages. `warnings.catch_warnings` would act on every thread."""
    messages, thread, filters = list[str](), get_ident(), cast(list[object], warnings.filters)

    def match(message: str) -> bool:
        if is_ours := get_ident() == thread:
            messages.append(message)
        return is_ours

    # A filter only ever calls `match` on its pattern.
    filters.insert(0, entry := ("ignore", SimpleNamespace(match=match), Warning, None, 0))
    try:
        yield messages
    finally:
        with suppress(ValueError):  # someone has reset the filters
            filters.remove(entry)
