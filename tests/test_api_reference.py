"""docs/api.md is up to date, says all that it should, and its examples run."""

import ast
import doctest

import pytest

from tests.support import api_reference

DEFINITIONS = api_reference.definitions()


def test_the_page_is_not_stale():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run python -m tests.support.api_reference"


@pytest.mark.parametrize("name", DEFINITIONS)
def test_every_argument_and_outcome_is_described(name):
    node = DEFINITIONS[name]
    sections, function = api_reference.sections_of(node)[1], api_reference.function_of(node)
    assert sections.keys() >= {"Example", *["Raises"] * bool(function), *["Returns"] * (function is node)}
    described = {
        one.strip("*") for names, _ in api_reference.entries_of(sections.get("Args", "")) for one in names.split(", ")
    }
    arguments = {one.arg for one in ast.walk(function.args) if isinstance(one, ast.arg)} if function else set()
    assert described == arguments - {"self"}


@pytest.fixture(scope="module")
def names():
    exec(api_reference.SETUP, names := {})
    return names


@pytest.mark.pretrained
@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_example_runs(name, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "PadkitLM":
        names = names | {name: pytest.importorskip("hf_padkit.harness", exc_type=ImportError).PadkitLM}
    example = api_reference.sections_of(DEFINITIONS[name])[1]["Example"]
    test, output = doctest.DocTestParser().get_doctest(example, dict(names), name, None, 0), []
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=output.append)
    assert result.attempted and not result.failed, "".join(output)
