"""Take lme4's terms, such as (x | g), out of a formula."""

import re
from typing import NamedTuple

from jaxest.core.errors import ModelError

_OPENING, _CLOSING, _QUOTES = "([{", ")]}", "`'\""
_NAME = re.compile(r"(?:(?:C|factor)\((?P<inner>.+)\)|(?P<plain>.+))")


class Bar(NamedTuple):
    """The terms whose coefficients vary, the columns that they vary by, and if they correlate."""

    formula: str
    by: tuple[str, ...]
    correlated: bool


def _split(text: str, symbol: str) -> list[str]:
    """The parts between those symbols that are outside all brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for character in text:
        if quote or character in _QUOTES:
            quote = "" if character == quote else quote or character
        else:
            depth += (character in _OPENING) - (character in _CLOSING)
        if character == symbol and not (depth or quote):
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def separate(formula: str) -> tuple[str, list[Bar]]:
    """The formula of the fixed coefficients, and the random terms."""
    fixed, bars = [], []
    for part in _split(formula, "+"):
        term, *removed = _split(part, "-")
        sides = _split(term[1:-1], "|") if term[:1] + term[-1:] == "()" else []
        if len(sides) < 2:
            fixed.append(part)
            continue
        if len(sides) > 3 or any(sides[1:-1]) or not (sides[0] and sides[-1]):
            raise ModelError(f"The term {term} cannot be read. Write (1 | g), (x | g) or (x || g).")
        bars += [Bar(sides[0], by, len(sides) == 2) for by in _factors(sides[-1], term)]
        fixed += [f"-{x}" for x in removed]
    text = " + ".join(fixed).replace("+ -", "- ")
    return (f"1 {text}" if text[:1] == "-" else text or "1") if bars else formula, bars


def _factors(text: str, term: str) -> list[tuple[str, ...]]:
    """a/b stands for a and a:b."""
    found: list[tuple[str, ...]] = []
    outer: tuple[str, ...] = ()
    for level in _split(text, "/"):
        found.append(outer := (*outer, *(_column(name, term) for name in _split(level, ":"))))
    return found


def _column(text: str, term: str) -> str:
    match = _NAME.fullmatch(text)
    name = (match["inner"] or match["plain"]).strip() if match else ""
    if not re.fullmatch(r"`[^`]+`|[\w.]+", name):
        raise ModelError(
            f"In {term}, the groups must be columns, joined by : or /. For crossed factors, write "
            "a term for each."
        )
    return name.strip("`")
