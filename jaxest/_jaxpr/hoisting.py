"""Do once, before a loop, the part of its body that never changes. XLA on a CPU does not.

So what depends only on the data is computed once for a fit, whole sums included.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxest._jaxpr.fusion import is_elementwise, with_barriers
from jaxest._jaxpr.jaxprs import CALLS, reads

# These cost nothing where they are used, and memory anywhere else.
_FREE = {"broadcast_in_dim", "iota", "reshape", "squeeze"}
_PLAIN = {  # beside elementwise operations, those that are known by their inputs and parameters
    "concatenate", "dot_general", "dynamic_slice", "gather", "iota", "pad", "reduce_max",
    "reduce_sum", "split", "stack", "unstack",
}  # fmt: skip


def hoisted(closed: Any) -> Any:
    """A closed jaxpr of the same function. It has lost its own derivative rules."""
    if closed.effects:  # their number and order must stay
        return closed
    program = _Program()
    inputs = [Var(v.aval) for v in closed.jaxpr.invars]
    outputs = program.walk(closed, inputs)
    equations, _ = program.leave(outputs)
    constants, values = list(program.constants), list(program.constants.values())
    return ClosedJaxpr(_like(closed, constants, inputs, outputs, equations), values)


def _like(closed: Any, *parts: Any) -> Jaxpr:
    names = closed.jaxpr.debug_info.with_unknown_names()
    return Jaxpr(*parts, debug_info=names)  # type: ignore[misc]


class _Program:
    """Equations by the depth of their loop. Each stands as far out as its inputs allow."""

    def __init__(self) -> None:
        self.loops: list[list[JaxprEqn]] = [[]]
        self.depths: dict[Var, int] = {}
        self.constants: dict[Var, Any] = {}
        self.free: dict[Var, JaxprEqn] = {}  # repeated wherever they are read
        self.literal: set[Var] = set()  # masks and the like, which XLA folds where it sees them
        self.known: dict[Any, list[Var]] = {}

    def walk(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for old, value in zip(jaxpr.constvars, closed.consts, strict=True):
            self.constants[names.setdefault(old, Var(old.aval))] = value
        renamed = lambda atoms: [x if isinstance(x, Literal) else names[x] for x in atoms]
        for equation in jaxpr.eqns:
            name, given = equation.primitive.name, renamed(equation.invars)
            if name in CALLS:
                results = self.walk(equation.params[CALLS[name]], given)
            elif name == "while":
                results = self._loop(equation, given)
            else:
                results = self._once(equation, given)
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    def leave(self, outputs: Sequence[Any]) -> tuple[list[JaxprEqn], list[Var]]:
        """End the innermost loop: the equations that `outputs` need, and what those read."""
        needed = dict.fromkeys(x for x in outputs if not isinstance(x, Literal))
        kept = []
        for equation in reversed(self.loops.pop()):
            if any(v in needed for v in equation.outvars):
                kept.append(equation)
                needed.update(dict.fromkeys(reads(equation)))
        outer = lambda v: self.depths.get(v, 0) < len(self.loops)
        for v, equation in reversed(self.free.items()):
            if v in needed and outer(v):
                kept.append(equation)
                del needed[v]
                needed.update(dict.fromkeys(reads(equation)))
        return with_barriers(kept[::-1], outputs), list(filter(outer, needed))

    def _once(self, equation: JaxprEqn, inputs: list[Any]) -> list[Var]:
        """Equal operations are done once, so that their uses can be counted."""
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            params = params | {"jaxpr": hoisted(params["jaxpr"])}
        elif name == "cond":
            params = params | {"branches": tuple(map(hoisted, params["branches"]))}
        if not (is_elementwise(equation) or name in _PLAIN):
            return self._add(equation, inputs, params)
        key = equation.primitive, *params.items(), *map(_identity, inputs)
        if key not in self.known:
            self.known[key] = self._add(equation, inputs, params)
        return self.known[key]

    def _add(self, equation: JaxprEqn, inputs: list[Any], params: dict[str, Any]) -> list[Var]:
        outputs = [Var(v.aval) for v in equation.outvars]
        new = equation.replace(inputs, outputs, params=params)
        depth = max((self.depths.get(v, 0) for v in reads(new)), default=0)
        self.loops[depth].append(new)
        self.depths.update(dict.fromkeys(outputs, depth))
        constant = is_elementwise(new) and self.literal.issuperset(reads(new))
        if constant or new.primitive.name in _FREE:
            self.free[outputs[0]] = new
            if self.literal.issuperset(reads(new)):
                self.literal.add(outputs[0])
        return outputs

    def _loop(self, equation: JaxprEqn, inputs: list[Any]) -> list[Var]:
        params, given, captured = dict(equation.params), iter(inputs), []
        for part in ("cond", "body"):
            closed = params[f"{part}_jaxpr"]
            fixed = [next(given) for _ in range(params[f"{part}_nconsts"])]
            state = [Var(v.aval) for v in closed.jaxpr.invars[len(fixed) :]]
            self.depths.update(dict.fromkeys(state, len(self.loops)))
            self.loops.append([])
            outputs = self.walk(closed, fixed + state)
            equations, outer = self.leave(outputs)
            jaxpr = _like(closed, [], outer + state, outputs, equations)
            params |= {f"{part}_jaxpr": ClosedJaxpr(jaxpr, []), f"{part}_nconsts": len(outer)}
            captured += outer
        return self._add(equation, [*captured, *given], params)


def _identity(x: Any) -> Any:
    return (x.aval, np.asarray(x.val).tobytes()) if isinstance(x, Literal) else x
