"""What the user brings to a check: data, and a collator."""

import inspect
import sys
from functools import partial
from importlib import import_module
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from hf_padkit.cli.files.example_stream import read_examples
from hf_padkit.errors import PadkitError, describe
from hf_padkit.models.anatomy import input_name_of

_MOST_TEXTS, _MOST_CLIPS = 1000, 32
_TOKENIZER_NAMES = ("tokenizer", "tok", "processor")


def read_inputs(model: Any, data: str, *, column: str | None, **options: Any) -> tuple[list[Any], list[str]]:
    """The first rows, and what the reader guessed or skipped. For speech, the column holds the paths of sound files."""
    hears = input_name_of(model) != "input_ids"
    most = _MOST_CLIPS if hears else _MOST_TEXTS
    examples = read_examples(data, column=column or ("audio" if hears else None), **options)
    rows = list(islice(examples, most + 1))
    if len(rows) < 2:
        raise examples.source.error("a batch needs at least two examples, and there is one.")
    if hears:
        rows = [{"audio": Path(data).parent / row.pop("text", ""), **row} for row in rows]
    return rows[:most], [*examples.remarks(), *[f"Read the first {most:,} examples."] * (len(rows) > most)]


def load_collator(reference: str, tokenizer: Any, model: Any) -> Any:
    """A collator, or a class or function that makes one from its `tokenizer` and `model` arguments."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise PadkitError(
            f"--collator {reference}: write it as MODULE:NAME, such as train:collate or train.py:collate."
        )
    is_file = place.endswith(".py")
    sys.path.insert(0, str((Path(place).parent if is_file else Path()).resolve()))
    try:
        found = attrgetter(name)(import_module(Path(place).stem if is_file else place))
        if not callable(found):
            raise TypeError(f"{name} cannot be called")
        parameters = list(inspect.signature(found).parameters)
        if not isinstance(found, type) and not (parameters and parameters[0] in _TOKENIZER_NAMES):
            wanted = {"tokenizer": tokenizer} if _requires(found, "tokenizer") else {}
            return partial(found, **wanted) if wanted else found
        known = dict.fromkeys(_TOKENIZER_NAMES, tokenizer) | {"model": model}
        return found(**{name: known[name] for name in parameters if name in known})
    except (Exception, SystemExit) as error:
        raise PadkitError(f"--collator {reference}: it cannot be loaded ({describe(error)}).") from error  # type: ignore[arg-type]


def _requires(function: Any, name: str) -> bool:
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is not None and parameter.default is parameter.empty
