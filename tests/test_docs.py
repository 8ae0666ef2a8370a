"""The Python blocks of each page run, top to bottom, in one namespace."""

import re
import warnings
from pathlib import Path

import pytest
from flax import nnx

import compat

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXPECTATION = re.compile(r"# (raises|warns) (\w+): (.*)")
NEEDS = re.compile(r"# needs nnx\.(\w+)")
"""As the first line of a block that older releases of Flax cannot run."""


# `.value` is what every Flax has.
@pytest.mark.filterwarnings("ignore::DeprecationWarning:example|flax")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page):
    text, namespace = page.read_text(), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        if (needed := NEEDS.match(block[1])) and not hasattr(nnx, needed[1]):
            continue
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks show the page
        code = compile(padding + block[1], str(page), "exec")
        if expected := EXPECTATION.match(block[1]):
            how, name, phrase = expected.groups()
            with getattr(pytest, how)(getattr(compat, name), match=re.escape(phrase)):
                exec(code, namespace)
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("error", compat.CaptureWarning)
                exec(code, namespace)


def test_each_error_is_explained():
    text = (ROOT / "docs/errors.md").read_text()
    errors = {name for name in dir(compat) if name.endswith(("Error", "Warning"))}
    assert set(re.findall(r"^## (\w+)", text, re.MULTILINE)) == errors - {"CompatError"}


def test_each_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in dir(compat) if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
