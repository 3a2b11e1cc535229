"""Runs the manual: the `python` blocks of each page in order, and its links."""

import re
from pathlib import Path

import pytest

from benchmarks.chart import chart

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.pretrained
@pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning:hf_padkit")
@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for example in examples_in(page):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            # GitHub numbers the anchors of headings that repeat.
            repeats = [f"{slug}-{number}" for slug in slugs for number in range(1, slugs.count(slug))]
            assert anchor in slugs + repeats


def test_the_chart_shows_the_figures_of_the_page():
    bold_rows = re.findall(r"^\| \*\*", (ROOT / "docs/benchmarks.md").read_text(), re.MULTILINE)
    assert chart().count('height="12"') == len(bold_rows) > 0
    assert (ROOT / "docs/speed.svg").read_text() == chart(), "Run: python -m benchmarks.chart"
