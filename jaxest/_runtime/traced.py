"""A user's function as a pytree: its numbers are leaves, and its code is a key for caches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxest._jaxpr.jaxprs import apply
from jaxest._runtime.code import trace
from jaxest._runtime.fingerprint import Fingerprint, digest, is_scalar_literal


@dataclasses.dataclass(frozen=True)
class _Code:
    fingerprint: Fingerprint
    result: Any  # the structure of what it returns
    jaxpr: Any = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function of arrays, kept as it was when it was traced."""

    constants: list[Any]
    literals: np.ndarray  # kept out of the code, so that a loop over quantiles compiles once
    code: _Code = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(fn: Callable[..., Any], *args: Any) -> Traced:
        """Trace `fn` now, on arguments of these shapes."""
        closed, shapes, fingerprint = trace(fn, *args, numbers=False)
        literals = [a.val for e in closed.jaxpr.eqns for a in e.invars if is_scalar_literal(a)]
        return Traced(
            [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts],
            np.array(literals, float),
            _Code(fingerprint, jax.tree.structure(shapes), closed.jaxpr),
        )

    @property
    def operations(self) -> frozenset[str]:
        return self.code.fingerprint.operations

    @property
    def shapes(self) -> Any:
        """The shapes of what it returns."""
        avals = [v.aval for v in self.code.jaxpr.outvars]
        return self.code.result.unflatten(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)

    def fingerprint(self) -> Fingerprint:
        """That of the code together with its numbers."""
        return self.code.fingerprint + Fingerprint(digest(self.constants, self.literals))

    def __call__(self, *args: Any) -> Any:
        jaxpr, literals = self.code.jaxpr, iter(self.literals)
        inputs = [*self.constants, *jax.tree.leaves(args)]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else known[atom]
        for equation in jaxpr.eqns:
            values = [
                next(literals).astype(atom.aval.dtype) if is_scalar_literal(atom) else read(atom)
                for atom in equation.invars
            ]
            known.update(zip(equation.outvars, apply(equation, values), strict=True))
        return self.code.result.unflatten(map(read, jaxpr.outvars))
