"""What jaxest raises and warns."""

import numbers
from collections.abc import Sequence


class DataError(ValueError):
    """The data, the weights, a start or a name cannot be used. The message names the cause."""


class ModelError(TypeError, ValueError):
    """A model's code cannot do what was asked of it. The message explains the fix."""


class EstimationWarning(UserWarning):
    """A result is not a regular maximum, or did not pass its own checks."""


def check_level(level: float) -> None:
    """Refuse a confidence level that is not a probability."""
    if not 0 < level < 1:
        hint = f" For {level}%, write level={level / 100:g}." if 1 < level < 100 else ""
        raise ValueError(f"level must lie between 0 and 1, and is {level}.{hint}")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a count that is not a whole number of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, and is {value!r}.")


def listing(items: Sequence[object], most: int = 6) -> str:
    """'a, b and c', cut short after `most` items."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def rows_named(rows: Sequence[int]) -> str:
    """'row 3' or 'rows 0 and 1', with the reminder that rows count from 0."""
    return f"row{'s' * (len(rows) > 1)} {listing(rows)} (counting from 0)"
