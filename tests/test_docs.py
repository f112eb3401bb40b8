"""Every example and every block of Python runs, and gives what the manual says that it gives."""

import re

import manual
import pytest

import jaxest as jx

PROSE = [*manual.ROOT.glob("*.md"), *manual.DOCS.rglob("*.md")]
WITH_CODE = [page for page in manual.PAGES if manual.BLOCK.search(page.read_text())]
LONG_RUNNING = ("tutorial.md", "dose_response.py")  # their quadrature takes longer than compiling


@pytest.fixture
def path(request):
    if request.param.name in LONG_RUNNING:
        request.getfixturevalue("long_running")
    return request.param


def assert_current(page):
    stale = page.stale()
    assert not stale, "\n\n".join([*stale, "If that is right, run tools/manual.py."])


@pytest.mark.parametrize("path", WITH_CODE, ids=lambda p: p.name, indirect=True)
def test_page(path):
    page, text = manual.manual_page(path), path.read_text()
    assert "jx." in page.text
    if manual.OUTPUT.search(text) or manual.PICTURE.search(text):
        assert_current(page)


@pytest.mark.parametrize("path", manual.EXAMPLES, ids=lambda p: p.name, indirect=True)
def test_example(path):
    page = manual.gallery_page(path)
    assert manual.OUTPUT.search(page.text) and page.figures
    assert_current(page)


@pytest.mark.quick
def test_links_lead_somewhere():
    for page in PROSE:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.quick
def test_the_reference_lists_every_public_name():
    reference = (manual.DOCS / "api.md").read_text()
    assert [name for name in jx.__all__ if f"`{name}" not in reference] == []
    for page in manual.reference_pages():
        assert_current(page)


@pytest.mark.quick
def test_every_page_and_picture_can_be_reached():
    contents = (manual.ROOT / "zensical.toml").read_text()
    pages = [page.relative_to(manual.DOCS).as_posix() for page in manual.DOCS.rglob("*.md")]
    assert [page for page in pages if f'"{page}"' not in contents] == []
    gallery = (manual.DOCS / "gallery.md").read_text()
    assert [x.name for x in manual.EXAMPLES if f"(gallery/{x.stem}.md)" not in gallery] == []
    prose = "".join(page.read_text() for page in PROSE)
    assert [x.name for x in manual.PICTURES.iterdir() if f"/{x.name})" not in prose] == []


@pytest.mark.quick
def test_the_changelog_has_this_version():
    assert f"\n## {jx.__version__}\n" in (manual.ROOT / "CHANGELOG.md").read_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("was", "now", "same"),
    [
        ("shape  1.60201", "shape 1.602", True),
        ("bias -0.000, gradient 0", "bias 0.001, gradient 1.5e-15", True),
        ("in 8 iterations and 6.8 s.", "in 9\niterations and 12.1 s.", True),
        ("shape 1.60201", "shape 1.60301", False),
        ("coverage 0.947", "coverage 0.95", False),
        ("205 observations", "204 observations", False),
        ("MAXIMUM. 1.5", "BOUNDARY. 1.5", False),
        ("se 0.2", "se nan", False),
    ],
)
def test_outputs_may_differ_by_rounding_only(was, now, same):
    assert manual.agree(was, now) == same


@pytest.mark.quick
def test_a_page_is_stale_until_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(manual, "PICTURES", tmp_path / "pictures")
    manual.PICTURES.mkdir()
    path = tmp_path / "page.md"
    path.write_text(
        "```python\nimport matplotlib.pyplot as plt\nprint(1 / 4)\n```\n\nProse.\n\n"
        "```python\nplt.plot([1, 2])\n```\n\n![A line](pictures/page-1.png)\n"
    )
    for before, after in [("", ""), ("1 / 4", "1 / 8"), ("[1, 2]", "[1, 3]")]:
        path.write_text(path.read_text().replace(before, after))
        page = manual.manual_page(path)
        assert page.stale()
        page.write()
        assert not page.stale()
    assert "```output\n0.125\n```\n\nProse." in path.read_text()
    assert path.read_text().count("![A line]") == 1
    path.write_text(path.read_text().replace("1 / 8)", f"1 / 2)  {manual.VARIES}"))
    assert not manual.manual_page(path).stale()
