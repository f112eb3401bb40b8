"""Keep a model's fields when cloudpickle sends its class to another process.

There the class is made empty and filled afterwards, but equinox has by then told JAX that it has
no fields. Only its bases arrive in time, so a list of the fields travels among them.
"""

import dataclasses
from typing import Any

import equinox as eqx


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A base that adds no class. It says of each field whether it is static."""

    static: dict[str, bool]

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[()]:
        return ()


def carry_fields(cls: Any) -> None:
    """Note the fields of a new class; or declare them, if it is the empty copy of another."""
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    if isinstance(bases[-1], _Fields):
        cls.__annotations__ = dict.fromkeys(bases[-1].static, Any)
        for name, static in bases[-1].static.items():
            setattr(cls, name, eqx.field(static=static, kw_only=True))
        return
    own = {name: vars(cls).get(name) for name in cls.__annotations__}
    fields = {name: x for name, x in own.items() if isinstance(x, dataclasses.Field)}
    note = _Fields({name: bool(field.metadata.get("static")) for name, field in fields.items()})
    cls.__orig_bases__ = (*bases, note)
