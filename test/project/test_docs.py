"""The generated pages are current, the links lead somewhere, and the snippets run."""

import re

import pytest
import runners
from processes import ROOT

from benchmark import report
from codegen.__main__ import generate

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(snippet, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.name != "api.md"  # its blocks are signatures
    for number, snippet in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    )
]


def test_the_api_reference_is_current():
    expected = generate(ROOT / "yaml")["docs/api.md"]
    assert (ROOT / "docs/api.md").read_text() == expected, "run `make docs`"


def test_the_benchmark_tables_are_current():
    assert report.PAGE.read_text() == report.page(report.saved_results()), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.filterwarnings("ignore:.*runs in the framework's own ops")
@pytest.mark.parametrize("snippet", SNIPPETS)
def test_snippets(snippet, tmp_path, monkeypatch):
    host = runners.require_host(re.search(r"(?:import|from) (paddle|torch|jax|keras)", snippet)[1])
    if host.__name__ == "paddle":
        host.set_device("cpu")
    monkeypatch.chdir(tmp_path)
    exec(snippet, {})
