"""Runs the Python blocks in the README and the docs, and checks their output."""

import contextlib
import re
import types

import generate_api
import pytest

import grain_packing
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Matches a Python block and, if a text block directly follows, its expected output.
CODE_BLOCK_PATTERN = re.compile(
    r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL
)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if "```python" in p.read_text()],
    ids=lambda p: p.name,
)
def test_code_blocks_print_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "docs"}
    for code, expected_output in CODE_BLOCK_PATTERN.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out == expected_output


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_relative_links_resolve():
    for page in [*PAGES, ROOT / "BUILD.md"]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name}: {name}"
            if heading:
                assert heading in get_heading_anchors(target), (
                    f"{page.name}: {name}#{heading}"
                )


def test_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_api_reference_lists_every_public_name():
    api_reference = (ROOT / "docs" / "api.md").read_text()
    names = grain_packing.__all__ + grain_packing.jax.__all__
    headings = re.findall(r"^### `(?:jax\.)?(\w+)`", api_reference, re.MULTILINE)
    # The other two are a module, and an enum of Grain's.
    assert set(names) - set(headings) <= {"jax", "BOSHandling"}


def test_api_reference_is_generated_from_the_current_docstrings():
    """It raises if an argument has no description."""
    assert generate_api.API_PATH.read_text() == generate_api.format_reference()


def run_page(name, directory):
    namespace = {"__name__": "docs"}
    with contextlib.chdir(directory):
        for code, _ in CODE_BLOCK_PATTERN.findall((ROOT / "docs" / name).read_text()):
            exec(code, namespace)
    return types.SimpleNamespace(**namespace)
