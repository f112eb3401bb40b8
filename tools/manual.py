"""Run the manual's code, and write its output and pictures into the pages.

    python tools/manual.py [docs/tutorial.md examples/garch.py ...]

Without arguments it runs every page and example. It always writes the pages of the reference.
tests/test_docs.py makes the same pages in memory, and compares them with the committed ones.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import itertools
import operator
import re
import runpy
import sys
import tempfile
import warnings
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

import jaxest as jx
from jaxest.core.tables import Result

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PICTURES = DOCS / "pictures"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))

OUTPUT = re.compile(r"^```output\n((?s:.*?))^```\n", re.MULTILINE)
PICTURE = re.compile(r"^!\[(.*)\]\(.*pictures/.*\)\n", re.MULTILINE)
# A block of code, and whatever was last written under it.
BLOCK = re.compile(
    r"^```python\n(?P<code>(?s:.*?))^```\n"
    rf"(?P<shown>(?:\n{OUTPUT.pattern})?(?:\n{PICTURE.pattern})*)",
    re.MULTILINE,
)
GENERATED = "<!-- Written by tools/manual.py from {}. -->\n\n"
DPI, COLOURS = 120, 128  # a palette takes a third of the bytes of full colour

NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
RELATIVE, ABSOLUTE = 1e-4, 1e-6  # what rounding on another processor may do to an estimate
EFFORT = re.compile(r"\d[\d.,]*\s+(?=(?:s|iterations?)\b)")  # times and counts of steps vary more
VARIES = "# varies between processors"  # marks a block that runs NUTS, which amplifies rounding

# The page of the reference for each package. The first that matches holds a name.
REFERENCE = {
    "core": "Models",
    "models.families": "Families",
    "models": "Wrappers",
    "estimate": "Fitting",
    "inference": "Inference",
    "checking": "Checking",
    "bayes": "Bayes",
    "studies": "Studies",
    "plots": "Plots",
    "storage": "Saving",
    "special": "Special functions",
    "extend": "Extending",
}


@dataclasses.dataclass
class Page:
    """A page as its code would have it now, with the figure for each of its pictures."""

    path: Path
    text: str = ""
    figures: dict[Path, Figure] = dataclasses.field(default_factory=dict)

    def picture(self, figure: Figure, caption: str) -> str:
        """Add the figure, and return the Markdown that shows it."""
        path = PICTURES / f"{self.path.stem.lower()}-{len(self.figures) + 1}.png"
        self.figures[path] = figure
        return f"\n![{caption}]({path.relative_to(self.path.parent, walk_up=True).as_posix()})\n"

    def write(self) -> None:
        self.path.write_text(self.text, encoding="utf-8")
        for path, figure in self.figures.items():
            save_picture(figure, path)

    def stale(self) -> list[str]:
        """Where the committed page and pictures differ from these by more than rounding."""
        if missing := [path for path in (self.path, *self.figures) if not path.exists()]:
            return [f"{path.name} is missing" for path in missing]
        old, new = OUTPUT.split(self.path.read_text(encoding="utf-8")), OUTPUT.split(self.text)
        if old[::2] != new[::2]:
            return [f"the text of {self.path.name} has changed"]
        pairs = [
            (NUMBER.sub("0", was), NUMBER.sub("0", now)) if VARIES in code else (was, now)
            for code, was, now in zip(old[:-1:2], old[1::2], new[1::2], strict=True)
        ]
        for path, figure in self.figures.items():
            with Image.open(path) as picture:
                pairs.append((picture.info["Description"], describe(figure)))
        return [f"{was}\nis now\n{now}" for was, now in pairs if not agree(was, now)]


def agree(was: str, now: str) -> bool:
    """Whether two outputs have the same words, and the same numbers but for their last digits."""
    old, new = (NUMBER.split(EFFORT.sub("", text)) for text in (was, now))
    words = lambda parts: ["".join(part.split()) for part in parts[::2]]
    return words(old) == words(new) and all(map(_close, old[1::2], new[1::2], strict=True))


def _close(was: str, now: str) -> bool:
    a, b = Decimal(was), Decimal(now)
    places = [number.as_tuple().exponent for number in (a, b)]
    last_digit = Decimal(1).scaleb(min(places)) if any(places) else 0  # a count is exact
    return abs(a - b) <= max(last_digit, RELATIVE * abs(float(a)), ABSOLUTE)


def describe(figure: Figure) -> str:
    """The labels and a few numbers of a figure, which unlike its pixels do not depend on fonts."""
    lines = [figure.get_suptitle()]
    for panel in figure.axes:
        lines += [panel.get_title(), panel.get_xlabel(), panel.get_ylabel()]
        lines += panel.get_legend_handles_labels()[1]
        means = [np.ma.masked_invalid(line.get_xydata()).mean(0) for line in panel.lines]
        numbers = np.ma.concatenate([panel.dataLim.extents, *means]).compressed()
        lines.append(" ".join(f"{number:.2e}" for number in numbers))
    return "\n".join(filter(None, lines))


def save_picture(figure: Figure, path: Path) -> None:
    drawn, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    figure.savefig(drawn, format="png", dpi=DPI)
    notes.add_text("Description", describe(figure), zip=True)
    small = Image.open(drawn).convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
    small.save(path, optimize=True, pnginfo=notes)


def run(blocks: list[str]) -> list[tuple[str, list[Figure]]]:
    """Run the blocks as one script in an empty folder. Give each one's output and figures."""
    shown = []

    def end_block() -> None:
        text = "\n".join(line.rstrip() for line in printed.getvalue().splitlines()).strip("\n")
        figures = [plt.figure(number) for number in plt.get_fignums()]
        shown.append((f"\n```output\n{text}\n```\n" if text else "", figures))
        printed.seek(0)
        printed.truncate()
        plt.close("all")

    plt.close("all")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pd.option_context("display.width", 120, "display.max_columns", 20),  # not the terminal's
        warnings.catch_warnings(action="ignore", category=jx.EstimationWarning),
    ):
        script = Path(folder, "page.py")
        script.write_text("".join(f"{code}_end_block()\n" for code in blocks), encoding="utf-8")
        runpy.run_path(str(script), {"_end_block": end_block}, "__main__")
    return shown


def manual_page(path: Path) -> Page:
    """The page, with each block's output and pictures under it. Pictures keep their captions."""
    page, text = Page(path), path.read_text(encoding="utf-8")
    shown = iter(run([block["code"] for block in BLOCK.finditer(text)]))

    def completed(block: re.Match[str]) -> str:
        output, figures = next(shown)
        captions = itertools.chain(PICTURE.findall(block["shown"]), itertools.repeat("The figure"))
        pictures = "".join(map(page.picture, figures, captions, strict=False))
        return f"```python\n{block['code']}```\n{output}{pictures}"

    page.text = BLOCK.sub(completed, text)
    return page


def gallery_page(path: Path) -> Page:
    """An example's page. The first line of its docstring is the title."""
    page, source = Page(DOCS / "gallery" / f"{path.stem}.md"), path.read_text(encoding="utf-8")
    module = ast.parse(source)
    title, _, story = ast.get_docstring(module).partition("\n\n")
    title = title.removesuffix(".")
    code = "".join(source.splitlines(keepends=True)[module.body[0].end_lineno :]).lstrip()
    [(output, figures)] = run([source])
    page.text = (
        f"{GENERATED.format(f'examples/{path.name}')}# {title}\n\n{story}\n"
        f"{''.join(page.picture(figure, title) for figure in figures)}"
        f"\n## Code\n\nThis is `examples/{path.name}`.\n\n```python\n{code}```\n"
        f"\n## Output\n{output}"
    )
    return page


def reference_pages() -> list[Page]:
    """Every public name on the page of its package. The site fills in the docstrings."""
    entries: dict[str, list[str]] = {package: [] for package in REFERENCE}
    modules = {"special": jx.special, "extend": jx.extend}
    for name in sorted(set(jx.__all__) - set(modules), key=lambda x: (x[0].isupper(), x)):
        home = getattr(jx, name).__module__.removeprefix("jaxest.")
        entries[next(x for x in REFERENCE if home.startswith(x))].append(name)
    for package, module in modules.items():
        entries[package] = [f"{package}.{name}" for name in module.__all__]
    return [
        Page(
            DOCS / "reference" / f"{package.rpartition('.')[2]}.md",
            f"{GENERATED.format('the public names')}# {title}\n"
            + "".join(map(_entry, entries[package])),
        )
        for package, title in REFERENCE.items()
    ]


def _entry(name: str) -> str:
    """What mkdocstrings is told of one name. It reads the source, and imports nothing."""
    value, path, options = operator.attrgetter(name)(jx), f"jaxest.{name}", ""
    if isinstance(value, jx.Constraint):  # its class has the docstring
        path = f"{value.__module__}.{type(value).__name__}"
        hidden = "members", "separate_signature", "show_labels", "show_symbol_type_heading"
        options = f"heading: {name}, toc_label: {name}" + "".join(f", {x}: false" for x in hidden)
    elif inspect.isclass(value) and issubclass(value, Result):  # users do not construct results
        options = "merge_init_into_class: false, inherited_members: [summary, to_frame]"
    elif inspect.isclass(value) and getattr(value, "positional_fields", False):
        # The constructor is made from the fields, so the source does not show it.
        fields = inspect.signature(value).parameters.values()
        arguments = ", ".join(x.name for x in fields if x.kind != x.KEYWORD_ONLY)
        options = f'heading: "{name}({arguments})", toc_label: {name}'
    return f"\n::: {path}\n" + (f"    options: {{{options}}}\n" if options else "")


def main() -> None:
    plt.switch_backend("Agg")
    for page in reference_pages():
        page.write()
    for path in [Path(name).resolve() for name in sys.argv[1:]] or [*PAGES, *EXAMPLES]:
        print(path.relative_to(ROOT), flush=True)
        (gallery_page if path.suffix == ".py" else manual_page)(path).write()


if __name__ == "__main__":
    main()
