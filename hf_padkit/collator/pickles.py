"""The form in which a UnifiedCollator is pickled: plain values that name none of padkit's modules."""

from dataclasses import asdict, fields

from hf_padkit.batches.collation import Collation
from hf_padkit.batches.masking import MaskSeeds
from hf_padkit.compat.pickling import PickledState
from hf_padkit.models.length_dependence import LengthFault
from hf_padkit.models.model_rules import ModelRules, Verdict
from hf_padkit.rows.chats.templates import ChatSettings
from hf_padkit.rows.head import DecoderShift, Head
from hf_padkit.tasks import task_named

VERSION = 2
EARLIER_VERSIONS = (1,)
"""Version 1 lacks the unsafe tokens of a verdict and the adapters of a head, which then take their defaults."""

_VERDICT_FIELDS = ("cause", "reason", "positions", "boundaries", "example_numbers", "needs_pad_id", "unsafe_tokens")
_OPTIONS = [field.name for field in fields(Collation) if field.name not in ("rules", "task", "head", "chats")]


def stored(collation: Collation, seeds: MaskSeeds | None, warned: set[str]) -> PickledState:
    return {
        "options": {name: getattr(collation, name) for name in _OPTIONS},
        "task": collation.task.name,
        "chats": asdict(collation.chats),
        "head": asdict(collation.head),
        "rules": collation.rules and _stored_rules(collation.rules),
        "seeds": seeds and dict(vars(seeds)),
        "warned": warned,
    }


def _stored_rules(rules: ModelRules) -> PickledState:
    """A verdict is stored by its name, with the fields that this format has."""
    verdicts = {
        name: {field: getattr(verdict, field) for field in _VERDICT_FIELDS} for name, verdict in rules.verdicts.items()
    }
    values = asdict(rules)
    del values["token_wise"]  # a collator runs no pass
    return values | {"task": rules.task.name, "verdicts": verdicts}


def restored(values: PickledState) -> tuple[Collation, MaskSeeds | None, set[str]]:
    rules, head = values["rules"], values["head"]
    if rules is not None:
        verdicts = {name: Verdict(**verdict) for name, verdict in rules["verdicts"].items()}
        faults = tuple(LengthFault(**fault) for fault in rules["length_faults"])
        rules = ModelRules(**rules | {"task": task_named(rules["task"]), "verdicts": verdicts, "length_faults": faults})
    head = Head(**head | {"shift": head["shift"] and DecoderShift(**head["shift"])})
    collation = Collation(
        **values["options"],
        task=task_named(values["task"]),
        rules=rules,
        head=head,
        chats=ChatSettings(**values.get("chats", {})),
    )
    return collation, values["seeds"] and MaskSeeds(**values["seeds"]), set(values["warned"])


def migrated(attributes: PickledState) -> PickledState:
    """From the attributes that release 0.1.0 pickled, whose objects arrive as bare records."""
    old, seeds = vars(attributes.pop("_collation")), attributes.pop("_seeds")
    seeds = seeds and {name.lstrip("_"): value for name, value in vars(seeds).items()}
    head, rules = dict(vars(old["head"])), old["rules"] and dict(vars(old["rules"]))
    head["shift"] = head["shift"] and vars(head["shift"])
    if rules is not None:
        layouts = ("equal", "right", "left", "flat", "flat_on_padkit", "padded_targets")
        rules["verdicts"] = {name: vars(rules.pop(name)) for name in layouts}
        rules["length_faults"] = [vars(fault) for fault in rules["length_faults"]]
        head["input_name"] = rules["input_name"]
    options = {name: old[name] for name in _OPTIONS if name in old}
    warned = attributes.pop("_warned")
    return {"options": options, "task": old["task"], "head": head, "rules": rules, "seeds": seeds, "warned": warned}
