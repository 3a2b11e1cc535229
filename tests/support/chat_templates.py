"""The chat templates of the installed TRL, read in place, each with a tokenizer made of its own markers."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
BOS, EOS = "<BOS>", "<EOS>"
MARKER = re.compile(r"<｜[^<>\s]+｜>|<[|/]?[\w|:]+>|\[/?[A-Z_]+\]")
# Markers that templates put together from the name of a role.
_COMPOSED = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]


@cache
def tokenizer_for(name):
    return tokenizer_with((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))


def tokenizer_with(template):
    """One token for each byte and each marker. Its EOS is no marker, so it gives no hint of what ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*MARKER.findall(template), *_COMPOSED, BOS, EOS}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=template)


def labelled(tokenizer, row):
    """The text of each run of labels."""
    runs = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for has_label, run in runs if has_label]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments, content=None, **fields):
    function = {"name": name, "arguments": arguments}
    return assistant(
        content, tool_calls=[{"type": "function", "id": name[:9].ljust(9, "0"), "function": function}], **fields
    )


def result(name, content):
    return {"role": "tool", "name": name, "tool_call_id": name[:9].ljust(9, "0"), "content": content}
