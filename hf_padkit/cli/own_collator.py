"""Makes the collator that `--collator` names."""

import ast
import inspect
import re
import sys
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from hf_padkit.errors import PadkitError, describe

_TOKENIZER_NAMES = ("tokenizer", "tok", "processor", "processing_class")


def load_collator(reference: str, tokenizer: Any, model: Any, max_length: int) -> Any:
    """`reference` names a collator, or a class or function that makes one, and may end in keyword arguments."""
    if not (parts := re.fullmatch(r"([^(]+|.+\.py):([\w.]+)\s*(\(.*\))?", reference, re.DOTALL)):
        raise PadkitError(
            f"--collator {reference}: write it as MODULE:NAME, such as train:collate or train.py:Collator(mlm=False)."
        )
    place, name, call = parts.groups()
    is_file, text = place.endswith(".py"), getattr(tokenizer, "tokenizer", tokenizer)
    ends = [getattr(text, token, None) for token in ("pad_token_id", "eos_token_id")]
    pad_id = next((token for token in ends if token is not None), 0)
    always = dict.fromkeys(_TOKENIZER_NAMES, tokenizer) | {"model": model}
    if_required = dict.fromkeys(("pad_token_id", "pad_id"), pad_id) | {
        "eos_token_id": ends[1],
        "max_length": max_length,
    }
    sys.path.insert(0, str((Path(place).parent if is_file else Path()).resolve()))
    try:
        found = attrgetter(name)(import_module(Path(place).stem if is_file else place))
        if not callable(found):
            raise TypeError(f"{name} cannot be called")
        parameters, known = inspect.signature(found).parameters, always | if_required
        arguments = _keywords_in(call or "()", known)
        makes_one = isinstance(found, type) or next(iter(parameters), "model") in (*known, *arguments)
        for argument, parameter in list(parameters.items())[not makes_one :]:
            is_required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            if argument not in arguments and (is_required or (makes_one and argument in always)):
                if argument not in known:
                    raise TypeError(f"it needs `{argument}`, so write '{place}:{name}({argument}=...)'")
                arguments[argument] = known[argument]
        return found(**arguments) if makes_one else partial(found, **arguments) if arguments else found
    except (Exception, SystemExit) as error:
        raise PadkitError(f"--collator {reference}: it cannot be loaded ({describe(error)}).") from error


def _keywords_in(call: str, known: dict[str, object]) -> dict[str, object]:
    parsed = ast.parse(f"collator{call}", mode="eval").body
    if not isinstance(parsed, ast.Call) or parsed.args:
        raise TypeError("give each argument by its name")
    return {
        str(one.arg): known[one.value.id] if isinstance(one.value, ast.Name) else ast.literal_eval(one.value)
        for one in parsed.keywords
    }
