"""Tell settings and indexes from parameters by a field's annotation."""

import enum
import numbers
import re
import sys
import types
import typing
from typing import Any

import numpy as np

_SETTINGS = (numbers.Integral, np.bool_, str, enum.Enum, range, slice)


def resolved(annotation: Any, owner: type) -> Any:
    """The type that an annotation names, if it is text and can be found from its class."""
    if not isinstance(annotation, str):
        return annotation
    names = vars(typing) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"field": annotation})
    try:
        return typing.get_type_hints(holder, names)["field"]
    except NameError, AttributeError, TypeError, SyntaxError:
        return annotation


def is_setting(annotation: Any) -> bool:
    """Whether it allows only whole numbers, flags and words, alone or in containers."""
    annotation = getattr(annotation, "__supertype__", getattr(annotation, "__value__", annotation))
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return True
    if origin is typing.Annotated:
        return is_setting(parts[0])
    if parts:
        return all(is_setting(part) for part in parts if part not in (Ellipsis, type(None)))
    return isinstance(annotation, type) and issubclass(annotation, _SETTINGS)


def is_integer_array(annotation: Any) -> bool:
    """Whether it is jaxtyping's or NumPy's way of saying an array of whole numbers or flags."""
    annotation = getattr(annotation, "__value__", annotation)
    return bool(
        re.search(r"\b(U?Int\d*|Integer|Bool)\[|\[(np|numpy)\.(u?int|bool)", str(annotation))
    )
