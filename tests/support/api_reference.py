"""Makes docs/api.md from the docstrings: `python -m tests.support.api_reference`."""

import ast
import re
import textwrap
from pathlib import Path

import hf_padkit
import hf_padkit.rnn

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "api.md"
NAMES = {"hf_padkit": hf_padkit.__all__, "hf_padkit.rnn": hf_padkit.rnn.__all__, "hf_padkit.harness": ["PadkitLM"]}
SETUP = """import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_padkit import *
from hf_padkit.rnn import *

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
"""
_INTRODUCTION = f"""# API reference

This page is made from the docstrings by `python -m tests.support.api_reference`. The examples assume:

```py
{SETUP}```
"""
_TABLES = {"Args": "Argument", "Attributes": "Attribute"}


def definitions():
    """Read from the source, since the lm-eval adapter cannot be imported without lm-eval."""
    files = sorted(file for file in (ROOT / "hf_padkit").rglob("*.py") if "cli" not in file.parts)
    nodes = [node for file in files for node in ast.parse(file.read_text()).body]
    found = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return {name: found[name] for names in NAMES.values() for name in names}


def function_of(node):
    """What a call of this name runs, if it is written out."""
    if isinstance(node, ast.FunctionDef):
        return node
    if any("kw_only=True" in ast.unparse(decorator) for decorator in node.decorator_list):
        fields = [f"{one.target.id}={ast.unparse(one.value)}" for one in node.body if isinstance(one, ast.AnnAssign)]
        return ast.parse(f"def made(*, {', '.join(fields)}): ...").body[0]
    return next((part for part in node.body if getattr(part, "name", "") == "__init__"), None)


def sections_of(node):
    summary, *rest = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", ast.get_docstring(node), flags=re.M)
    return summary.strip(), {
        title: textwrap.dedent(text).strip() for title, text in zip(rest[::2], rest[1::2], strict=True)
    }


def entries_of(section):
    return [entry.split(": ", 1) for entry in re.sub(r"\n +", " ", section).splitlines()]


def _signature(name, function):
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args)).replace("'", '"')
    return textwrap.fill(f"{name}({arguments})", 110, subsequent_indent="    ")


def _entry(name, node):
    (summary, sections), function = sections_of(node), function_of(node)
    parts = [f"### `{name}`", *([f"```py\n{_signature(name, function)}\n```"] if function else []), summary]
    for title, text in sections.items():
        if title in _TABLES:
            rows = [
                f"| {', '.join(f'`{one}`' for one in names.split(', '))} | {words} |"
                for names, words in entries_of(text)
            ]
            parts.append("\n".join([f"| {_TABLES[title]} | Meaning |", "|---|---|", *rows]))
        elif title == "Raises":
            parts += [f"**Raises `{kind}`:** {words}" for kind, words in entries_of(text)]
        else:
            parts.append(f"```pycon\n{text}\n```" if title == "Example" else f"**Returns:** {text}")
    methods = [part for part in node.body if isinstance(part, ast.FunctionDef) and not part.decorator_list]
    described = [method for method in methods if not method.name.startswith("_") and ast.get_docstring(method)]
    if rows := [f"| `{_signature(one.name, one)}` | {' '.join(ast.get_docstring(one).split())} |" for one in described]:
        parts.append("\n".join(["| Method | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def page():
    nodes, parts = definitions(), [_INTRODUCTION]
    for package, names in NAMES.items():
        ordered = sorted(names, key=str.lower)
        # Where two headings differ only in case, as `Score` and `score` do, GitHub numbers the second's anchor.
        links = (f"[`{name}`](#{name.lower()}{'-1' * (name.islower() and name.title() in names)})" for name in ordered)
        parts += [f"## `{package}`\n", ", ".join(links) + "\n", *(_entry(name, nodes[name]) for name in ordered)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
