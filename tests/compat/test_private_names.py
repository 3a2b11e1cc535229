"""Only hf_padkit/compat may touch what another library keeps private."""

import ast
import re
from pathlib import Path

import pytest

import hf_padkit

PACKAGE = Path(hf_padkit.__file__).parent
# Documented, in spite of the underscore: named tuples, os._exit, and IPython's display protocol.
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_exit", "_repr_html_"}


def is_private(name):
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and not name.endswith("__") and name not in DOCUMENTED


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def names_defined_in(tree):
    """The members that these classes give themselves."""
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for member in owner.body:
            if isinstance(member, ast.FunctionDef):
                yield member.name
            elif isinstance(member, ast.Assign | ast.AnnAssign):
                yield from map(ast.unparse, getattr(member, "targets", None) or [member.target])
        for node in ast.walk(owner):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
                yield node.attr


def names_given_as_text(node):
    """In `getattr(x, "_a")` and its kin, `x["_a"]`, `x.get("_a")`, `"_a" in x` and `f(_a=...)`."""
    if isinstance(node, ast.Call):
        function = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        by_name = ("getattr", "setattr", "hasattr", "delattr", "attrgetter", "methodcaller", "get", "import_module")
        texts = node.args[:2] if function in by_name else []
        yield from (keyword.arg for keyword in node.keywords if keyword.arg)
    else:
        texts = (
            [node.slice] if isinstance(node, ast.Subscript) else [node.left] if isinstance(node, ast.Compare) else []
        )
    for text in texts:
        if isinstance(text, ast.Constant) and isinstance(text.value, str):
            yield from text.value.split(".")


def foreign_private_names(tree, own):
    """`(line, name)` for each private name that is used here and that padkit does not define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names]
            names = [part for path in paths if not path.startswith("hf_padkit") for part in path.split(".")]
        else:
            names = [node.attr] if isinstance(node, ast.Attribute) else names_given_as_text(node)
            names = [name for name in names if name not in own]
        yield from ((node.lineno, name) for name in names if is_private(name))


def test_no_module_outside_compat_touches_a_private_name():
    paths = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py"))]
    # The adapter subclasses lm-eval's HFLM, and its contracts are in tests/peers.
    paths = [path for path in paths if path.parts[0] not in ("compat", "harness.py")]
    trees = {path: ast.parse((PACKAGE / path).read_text()) for path in paths}
    defined = {path: set(names_defined_in(tree)) for path, tree in trees.items()}
    everywhere = set().union(*defined.values())
    found = [
        f"{path}:{line} {name}"
        for path, tree in trees.items()
        for line, name in foreign_private_names(tree, everywhere)
    ]
    assert not found, "Move these into hf_padkit/compat, each with a contract test:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "import torch._hidden",
        "from torch.utils._hidden import public",
        "from torch import _hidden as public",
        "import_module('torch._hidden')",
        "model._hidden()",
        "model._hidden = 1",
        "class Child(Trainer):\n  def step(self): return self._hidden",
        "getattr(model, '_hidden', None)",
        "vars(model)['_hidden']",
        "vars(model).get('_hidden')",
        "'_hidden' in vars(model)",
        "patch(model, _hidden=1)",
    ],
)
def test_each_way_to_a_private_name_is_seen(code):
    tree = ast.parse(f"{code}\nclass Own:\n  def _mine(self): self._kept = self._mine, self.__dict__")
    assert [name for _, name in foreign_private_names(tree, set(names_defined_in(tree)))] == ["_hidden"]
