"""Random numbers and silence for one thread. torch's generators and the log levels belong to the whole process."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from hf_padkit.models.patching import Interceptor, TorchFunction, patch, unpatched
from hf_padkit.models.running_pass import running_pass, running_with

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal", "poisson"),
    *("bernoulli_", "normal_", "uniform_", "random_", "exponential_", "geometric_", "cauchy_", "log_normal_"),
    "kaiming_uniform_",
}


@dataclass(frozen=True)
class Draws:
    """A generator for each device, all with one seed."""

    seed: int
    _generators: dict[torch.device, torch.Generator] = field(default_factory=dict)

    def generator_on(self, device: torch.device) -> torch.Generator | None:
        if device.type == "meta":
            return None
        device = torch.empty(0, device=device).device  # with its index
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self._generators[device]


class _PrivateDraws(Interceptor):
    """Dropout keeps its rate, though not its stream. That serves checks, which only ask whether there is noise."""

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
        draws = running_pass().draws
        return draws.generator_on(device) if draws else None


@contextmanager
def private_rng(seed: int = 0) -> Iterator[None]:
    """Draw this thread's random numbers as after `torch.manual_seed(seed)`, and leave torch's generators alone."""
    # One interceptor serves all levels, since each would slow every torch function down.
    with nullcontext() if running_pass().draws else _PrivateDraws(), running_with(draws=Draws(seed)):
        yield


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
    with patch(warnings, warn=_warn_unless_caught), running_with(warnings=(messages := list[str]())):
        yield messages


def _warn_unless_caught(
    message: object, category: object = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    if (messages := running_pass().warnings) is not None:
        messages.append(str(message))
    else:
        unpatched(warnings, "warn")(message, category, max(1, stacklevel) + 1, *args, **kwargs)
