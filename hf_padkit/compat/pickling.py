"""Pickles that outlive a change to the package: a versioned plain state, and the names of retired modules."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import MemberDescriptorType, ModuleType
from typing import Any, TypeVar

from hf_padkit.errors import PadkitError

PickledState = dict[str, Any]
_Class = TypeVar("_Class", bound=type)
_KEY = "_padkit_state"


def pickled_as_part_of(package: str) -> Callable[[_Class], _Class]:
    """A class decorator. Pickles then name the package that exports the class, not the file that defines it."""

    def rename(public_class: _Class) -> _Class:
        public_class.__module__ = package
        return public_class

    return rename


def versioned_state(instance: object, version: int, values: PickledState, replacing: Collection[str]) -> PickledState:
    """For `__getstate__`: plain `values` in place of the attributes named in `replacing`.

    Every other attribute is a subclass's or the user's, and keeps its own key, where a subclass expects it.
    """
    attributes = _with_slots(object.__getstate__(instance))
    others = {name: value for name, value in attributes.items() if name not in replacing}
    return others | {_KEY: {"version": version, **values}}


def restored_values(
    instance: object,
    state: PickledState,
    version: int,
    migrate: Callable[[PickledState], PickledState],
    earlier: Collection[int] = (),
) -> PickledState:
    """For `__setstate__`: gives the instance its other attributes back, and returns the values that were stored.

    A state without a version is the instance's `__dict__`, as 0.1.0 stored it. `migrate` pops padkit's attributes
    from that and returns them as today's values.
    """
    others = _with_slots(state)
    values = dict(others.pop(_KEY)) if _KEY in others else {"version": version, **migrate(others)}
    if (found := values.pop("version", None)) != version and found not in earlier:
        raise PadkitError(
            f"This {type(instance).__name__} was pickled with state version {found!r}, and this release of padkit "
            f"reads version {version}. Upgrade padkit, or build the object anew."
        )
    for name, value in others.items():
        if isinstance(slot := getattr(type(instance), name, None), MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value
    return values


@dataclass(frozen=True)
class PickleFormat:
    """The two functions above, for a class whose attributes are still those that it had in 0.1.0."""

    version: int
    plain: Collection[str]
    """Attributes that are stored as they are."""
    records: Mapping[str, type] = field(default_factory=dict)
    """Attributes that hold one of padkit's dataclasses or None. Only the fields are stored."""
    caches: Collection[str] = ()
    """Attributes that are left out."""

    def state_of(self, instance: object, **changes: object) -> PickledState:
        values = self._pop_values(vars(instance) | changes)
        return versioned_state(instance, self.version, values, {*self.plain, *self.records, *self.caches})

    def restore(self, instance: object, state: PickledState) -> None:
        values = restored_values(instance, state, self.version, self._pop_values)
        for name in (*self.plain, *self.records):
            value = values[name.lstrip("_")]
            vars(instance)[name] = self.records[name](**value) if name in self.records and value else value

    def _pop_values(self, attributes: PickledState) -> PickledState:
        for name in self.caches:
            attributes.pop(name, None)
        values = {name.lstrip("_"): attributes.pop(name) for name in self.plain}
        for name in self.records:
            record = attributes.pop(name)
            fields = None if record is None else {key.lstrip("_"): value for key, value in vars(record).items()}
            values[name.lstrip("_")] = fields
        return values


def _with_slots(state: object) -> PickledState:
    """Python's own state as one dict. It is a pair where a subclass has `__slots__`."""
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if isinstance(part, Mapping) for name, value in part.items()}


class RetiredRecord:
    """What an internal object of 0.1.0 unpickles as: its attributes, with no methods, properties or defaults."""


# The names that earlier releases' pickles ask of modules that are gone. No new module may take one of these paths.
RETIRED_MODULES = {
    "hf_padkit.data": (),
    "hf_padkit.data.collation": ("Collation",),
    "hf_padkit.data.collator": ("UnifiedCollator",),
    "hf_padkit.data.draws": ("Draws",),
    "hf_padkit.data.encoding": ("encode",),
    "hf_padkit.data.head": ("DecoderShift", "Head"),
    "hf_padkit.data.labels": ("LabelReader",),
    "hf_padkit.data.limits": ("Limits",),
    "hf_padkit.data.mask_seeds": ("MaskSeeds",),
    "hf_padkit.data.masking": ("Masker",),
    "hf_padkit.data.progress": ("Progress",),
    "hf_padkit.data.ranks": ("Ranks",),
    "hf_padkit.data.raw_rows": ("RowEncoder",),
    "hf_padkit.data.sampler": ("LengthGroupedBatchSampler",),
    "hf_padkit.data.speech": ("Speech",),
    "hf_padkit.data.stream": ("LengthGroupedStream",),
    "hf_padkit.inference.generation": ("Generation", "generate"),
    "hf_padkit.models.length_faults": ("LengthFault",),
    "hf_padkit.models.rules": ("ModelRules", "Verdict"),
    "hf_padkit.probe": (),
    "hf_padkit.probe.explanation": ("Explanation", "Saving"),
    "hf_padkit.rnn.collator": ("SequenceBatch", "SequenceCollator"),
}
# Retired modules whose classes live on, unchanged, in another module.
_MOVED_TO = {"hf_padkit.probe.explanation": "hf_padkit.engine.explanation", "hf_padkit.rnn.collator": "hf_padkit.rnn"}


def resolve_retired_modules() -> None:
    """Lets `pickle` import the retired modules. Nothing is loaded until it does."""
    sys.meta_path.append(_RetiredModuleImporter())


class _RetiredModuleImporter:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in RETIRED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(_MOVED_TO.get(module.__name__, "hf_padkit"))
        for name in RETIRED_MODULES[module.__name__]:
            setattr(module, name, getattr(home, name, RetiredRecord))
