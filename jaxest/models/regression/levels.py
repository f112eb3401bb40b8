"""The levels of a formula's categories: which columns have them, their order, and new ones."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxest.core.errors import DataError
from jaxest.extend import listing, odd_one, reads_as_number, require

_SAMPLED_CELLS = 1000  # how many cells show what a column of text spells
_FEW_LEVELS = 20  # so many levels are plausible even with one row each, as in a table of counts
_LABEL_SHARE = 0.75  # levels for each row. Pairs have 0.5, and labels of rows nearly 1

_CURRENCY = r"(?:[$€£¥₹₩₽¢]|R\$|US\$|USD|EUR|GBP|CHF|kr\.?|zł)"
_NUMBER = re.compile(
    rf"['(]?[-+\u2212]?\s?{_CURRENCY}?\s?[-+\u2212]?[.,]?\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)?"
    rf"\s?(?:[%‰]|{_CURRENCY})?[-)]?"
)
_MONTH = (
    r"(?:(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|oct(?:ober)?"
    r"|(?:sept?|nov|dec)(?:ember)?)\.?"
)
_TIME = r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?\s?(?:[ap]m)?\s?(?:z|utc|[-+]\d\d:?\d\d)?"
_DAY = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|(?:19|20)\d\d[-/](?:0\d|1[0-2])|\d\d?/(?:19|20)\d\d|\d+ days?"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?)?{_MONTH}[- /]?(?:\d\d?(?:st|nd|rd|th)?,? )?\d\d(?:\d\d)?"
)
_DATE = re.compile(rf"(?:[a-z]+day,? )?(?:{_DAY})(?:(?:t|,? ){_TIME})?|{_TIME}", re.IGNORECASE)


def check_text(expr: str, values: np.ndarray) -> None:
    """Refuse text that spells numbers or dates. One stray word makes a column of numbers text."""
    counts = Counter(str(x).strip() for x in values[:: len(values) // _SAMPLED_CELLS + 1])
    kinds = (
        ("dates", _DATE, "with pd.to_datetime, and then to a number such as days since a start"),
        ("numbers", _NUMBER, "to numbers, with decimal= or thousands= in pd.read_csv if need be"),
    )
    for kind, pattern, how in kinds:
        spelled = [count for text, count in counts.items() if pattern.fullmatch(text)]
        if 2 * sum(spelled) > counts.total() or 2 * len(spelled) > len(counts):
            raise DataError(
                f"Column {expr!r} holds {kind} as text, such as {odd_one(list(counts))!r}. "
                f"Convert it {how}; or write C({quoted(expr)}) if they are categories."
            )


def check_count(expr: str, name: str, levels: int, rows: int) -> None:
    """Refuse text that names each row. `name` is the factor as a formula spells it."""
    if levels > max(_FEW_LEVELS, _LABEL_SHARE * rows):
        raise DataError(
            f"{expr!r} has {levels:,} different values in {rows:,} rows, so it looks like a label "
            "for each row. Leave it out of the formula, convert it to numbers, or write "
            f"C({name}) to get a coefficient for each."
        )


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() else f"`{name}`"


def coded(expr: str, values: Any, levels: Sequence[Any]) -> Any:
    """The values as a pandas Categorical of these levels. 10, 10.0 and '10' are one level."""
    pandas = require("pandas", "frames")
    codes, found = pandas.factorize(values)
    as_number = lambda x: float(x) if reads_as_number(x) else x
    exact = {level: k for k, level in enumerate(levels)}
    # Text is matched with numbers, but never with other text: '01' is not '1'.
    numbers = Counter(as_number(x) for x in levels if isinstance(x, str))
    spelled = {as_number(x): k for x, k in exact.items() if numbers[as_number(x)] == 1}
    other = lambda x: exact.get(as_number(x)) if isinstance(x, str) else spelled.get(x)
    found = found.tolist()
    places = [exact[x] if x in exact else other(x) for x in found]
    if new := [repr(x) for x, place in zip(found, places, strict=True) if place is None]:
        raise DataError(
            f"{expr} has levels that the model does not know: {listing(new, 12)}. "
            f"It knows {listing(list(map(repr, levels)), 12)}."
        )
    return pandas.Categorical.from_codes(np.array([*places, -1])[codes], list(levels))


def _sorted(levels: Iterable[Any]) -> list[Any]:
    return sorted(levels, key=lambda x: (isinstance(x, str), x))


def found_in(values: Any) -> list[Any]:
    """The levels that a series uses: in the order that it declares, or else sorted."""
    used = values.dropna().unique()
    return used.sort_values().tolist() if values.dtype == "category" else _sorted(used.tolist())


def union(orders: Sequence[Sequence[Any]], declared: Iterable[Any] = ()) -> list[Any]:
    """All the levels: in the declared or the sorted order if each keeps to it, or the longest's."""
    levels = dict.fromkeys(x for order in sorted(orders, key=len, reverse=True) for x in order)
    for whole in ([x for x in declared if x in levels], _sorted(levels)):
        if all(list(order) == [*filter(set(order).__contains__, whole)] for order in orders):
            return whole
    return list(levels)
