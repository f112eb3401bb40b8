"""Every example, and every block of Python in the README and the manual, runs."""

import re
import runpy
from pathlib import Path

import pytest

import jaxest as jx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

pytestmark = pytest.mark.filterwarnings("ignore::jaxest.EstimationWarning")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    assert "jx" in runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_example(path, tmp_path, monkeypatch, capsys, request):
    if path.name == "dose_response.py":
        request.getfixturevalue("long_running")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.quick
def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.quick
def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jx.__all__ if f"`{name}" not in reference] == []
