"""Reads any output as numbers, which may round differently, and other values, which must be equal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Self

import numpy as np
import torch

from hf_padkit.errors import PadkitError

FLOAT32_UNIT = torch.finfo(torch.float32).eps


class WrongCountError(Exception):
    """The user's code did not return one result for each input."""


@dataclass(frozen=True)
class Result:
    """One example's output. The parts are kept under their paths of keys, since each has its own scale."""

    numbers: dict[str, torch.Tensor]
    shapes: dict[str, list[tuple[int, ...]]]
    values: dict[str, list[object]]
    unit: float
    """The rounding unit of the coarsest number format."""

    @classmethod
    def of(cls, returned: object) -> Self:
        arrays, values = defaultdict[str, list[torch.Tensor]](list), defaultdict[str, list[object]](list)
        for path, leaf in _leaves(returned, ""):
            if isinstance(leaf, torch.Tensor):
                arrays[path].append(leaf)
            else:
                values[path].append(leaf)
        unit = max([FLOAT32_UNIT, *(torch.finfo(part.dtype).eps for parts in arrays.values() for part in parts)])
        numbers = {path: torch.cat([part.flatten().double() for part in parts]) for path, parts in arrays.items()}
        shapes = {path: [tuple(part.squeeze().shape) for part in parts] for path, parts in arrays.items()}
        return cls(numbers, shapes, dict(values), unit)

    def gaps_to(self, other: "Result") -> dict[str, torch.Tensor]:
        """Return the `differences` under each path where the shapes agree."""
        alike = (path for path, shapes in self.shapes.items() if shapes == other.shapes.get(path))
        return {
            path: differences(self.numbers[path], other.numbers[path]) for path in alike if self.numbers[path].numel()
        }

    def how_it_differs_from(self, other: "Result") -> str | None:
        """Say what differs, other than the size of some number."""
        for noun, ours, theirs in (("is", self.values, other.values), ("has the shape", self.shapes, other.shapes)):
            for path in dict.fromkeys([*ours, *theirs]):
                if ours.get(path) != theirs.get(path):
                    shown = _where_they_part(ours.get(path, []), theirs.get(path, []))
                    return f"{f'its `{path[1:]}`' if path else 'it'} {noun} {shown[0]}, and not {shown[1]}"
        return None


def as_result(output: torch.Tensor | Result) -> Result:
    """A model's tensor keeps its axes, so that differences can be told token by token."""
    if isinstance(output, Result):
        return output
    return Result({"": on_the_cpu(output)}, {"": [tuple(output.shape)]}, {}, FLOAT32_UNIT)


def on_the_cpu(output: torch.Tensor) -> torch.Tensor:
    return output.detach().to("cpu", torch.promote_types(output.dtype, torch.float32))


def results_in(returned: Any, count: int) -> list[Result]:
    """Of a single input, some functions return the bare result, as pipelines do."""
    if isinstance(returned, Mapping) and all(_is_a_list(part) and len(part) == count for part in returned.values()):
        returned = [{name: column[at] for name, column in returned.items()} for at in range(count)]
    elif isinstance(returned, Iterator):
        returned = list(returned)
    if _is_a_list(returned) and len(returned) == count:
        return list(map(Result.of, returned))
    if count == 1:
        return [Result.of(returned)]
    got = f"{len(returned)} results" if _is_a_list(returned) else f"one {type(returned).__name__}"
    raise WrongCountError(f"For {count} inputs, the function returns {got}.")


def _is_a_list(value: Any) -> bool:
    is_sized = isinstance(value, Sized) and isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | bytes | Mapping)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, object]]:
    """Floating-point numbers come as tensors, and all else as plain values."""
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        value = torch.tensor(array.copy()) if array.dtype.kind == "f" else array.tolist()
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        yield from [(path, value.clone())] if value.is_floating_point() else _leaves(value.tolist(), path)
    elif isinstance(value, str | bytes | int | None):
        yield path, value
    elif isinstance(value, Mapping):
        yield from (leaf for key, part in value.items() for leaf in _leaves(part, f"{path}.{key}"))
    elif is_dataclass(value):
        yield from _leaves({part.name: getattr(value, part.name) for part in fields(value)}, path)
    elif isinstance(value, tuple):
        yield from _leaves(dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True)), path)
    elif isinstance(value, set | frozenset):
        yield path, value
    elif _is_a_list(value):
        if len(value) > 1 and all(type(part) is float for part in value):
            yield path, torch.tensor(list(value), dtype=torch.float64)
        else:
            yield from (leaf for part in value for leaf in _leaves(part, path))
    elif type(value).__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
        yield path, value
    else:
        raise PadkitError(
            f"A result holds a {type(value).__name__}, which cannot be compared. Have the function return tensors, "
            "arrays, numbers or texts, or lists and dicts of them."
        )


def _where_they_part(ours: list[Any], theirs: list[Any]) -> list[str]:
    at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if at is None:
        return [f"{len(ours)} long", str(len(theirs))]
    return [f"{ours[at]!r:.80}", f"{theirs[at]!r:.80}"]


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The largest difference for each entry of the first axis. NaN where either side is, or only one is infinite."""
    if ours.shape != theirs.shape:
        return torch.tensor([torch.inf])
    rows = len(ours) if ours.ndim > 1 else 1
    gaps = (ours - theirs).abs_().reshape(rows, -1).amax(1)
    if gaps.isfinite().all():
        return gaps
    gaps = torch.where(ours == theirs, 0, ours - theirs).abs().reshape(rows, -1).amax(1)
    return gaps.masked_fill(gaps.isinf(), torch.nan)


def largest_difference(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    return float(torch.stack([differences(*pair).max().double() for pair in zip(ours, theirs, strict=True)]).max())


def size_of(outputs: Sequence[torch.Tensor]) -> float:
    """Masked logits hold a huge constant, which says nothing about the size of the others."""
    sizes = (output.abs() for output in outputs if output.numel())
    return max((float(size.masked_fill_(~(size < 1e8), 0).max()) for size in sizes), default=0.0)
