"""Reads whatever a function returns as numbers, which may round differently, and other values, which must be equal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Self

import numpy as np
import torch

from hf_padkit.check.diagnosis.single_runs import FLOAT32_UNIT, differences
from hf_padkit.errors import PadkitError


class WrongCountError(Exception):
    """The function did not return one result for each input."""


@dataclass(frozen=True)
class Result:
    """Its parts are kept under their paths of keys, since each has its own scale."""

    numbers: dict[str, torch.Tensor]
    shapes: dict[str, list[tuple[int, ...]]]
    values: dict[str, list[object]]
    unit: float
    """This is the rounding unit of its coarsest number format."""

    @classmethod
    def of(cls, returned: object) -> Self:
        arrays, values = defaultdict[str, list[torch.Tensor]](list), defaultdict[str, list[object]](list)
        for path, leaf in _leaves(returned, ""):
            if isinstance(leaf, torch.Tensor):
                arrays[path].append(leaf)
            else:
                values[path].append(leaf)
        unit = max([FLOAT32_UNIT, *(torch.finfo(one.dtype).eps for own in arrays.values() for one in own)])
        numbers = {path: torch.cat([one.flatten().double() for one in own]) for path, own in arrays.items()}
        shapes = {path: [tuple(one.squeeze().shape) for one in own] for path, own in arrays.items()}
        return cls(numbers, shapes, dict(values), unit)

    def gaps_to(self, other: "Result") -> dict[str, float]:
        """Gives the largest difference under each path where the shapes agree."""
        alike = (path for path, own in self.numbers.items() if self.shapes[path] == other.shapes.get(path) and len(own))
        return {path: float(differences(self.numbers[path], other.numbers[path])) for path in alike}

    def how_it_differs_from(self, other: "Result") -> str | None:
        """Says what differs, other than the size of some number."""
        for noun, ours, theirs in (("is", self.values, other.values), ("has the shape", self.shapes, other.shapes)):
            for path in dict.fromkeys([*ours, *theirs]):
                if ours.get(path) != theirs.get(path):
                    shown = _where_they_part(ours.get(path, []), theirs.get(path, []))
                    return f"{f'its `{path[1:]}`' if path else 'it'} {noun} {shown[0]}, and not {shown[1]}"
        return None


def results_in(returned: Any, count: int) -> list[Result]:
    """Of a single input, some functions return the bare result, as pipelines do."""
    if isinstance(returned, Mapping) and all(_is_a_list(one) and len(one) == count for one in returned.values()):
        returned = [{name: column[at] for name, column in returned.items()} for at in range(count)]
    elif isinstance(returned, Iterator):
        returned = list(returned)
    if _is_a_list(returned) and len(returned) == count:
        return [Result.of(one) for one in returned]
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
        yield from _leaves({one.name: getattr(value, one.name) for one in fields(value)}, path)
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
