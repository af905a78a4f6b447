"""Runs the Python blocks of each page in order, sharing names as a reader's session would."""

import re

import pytest
from oracle import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())
]


def test_the_python_page_has_examples():
    assert ROOT / "docs" / "python.md" in PAGES


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), names)
