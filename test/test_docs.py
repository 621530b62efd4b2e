"""The generated pages are current, the links lead somewhere, and the snippets run."""

import re

import pytest
import runners
from processes import ROOT

from benchmark import report
from codegen.__main__ import generate


def test_the_api_reference_is_current():
    expected = generate(ROOT / "yaml")["docs/api.md"]
    assert (ROOT / "docs/api.md").read_text() == expected, "run `make docs`"


def test_the_benchmark_tables_are_current():
    assert report.PAGE.read_text() == report.page(report.saved_results()), "run `make docs`"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("rotary", "rnn", "rwkv7", "mamba3"))]
)
def test_snippets(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        host = runners.require_host("paddle" if "import paddle" in snippet else "torch")
        if host.__name__ == "paddle":
            host.set_device("cpu")
        exec(snippet, {})
