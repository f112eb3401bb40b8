"""Cut a row's log density where the parameters meet the data.

A predictor is a number that all rows share, such as a scale or its logarithm, or the inner product
of shared coefficients with a row's covariates. Beyond the cut, the parameters appear only in those.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxest._jaxpr.jaxprs import dependent_outputs, reads

_PARAMETERS, _ROW = 1, 2


class Predictors(NamedTuple):
    """The parts of a row's log density. Each list has an entry for each predictor.

    Attributes:
        coefficients: Of the point; a number or a vector each.
        covariates: Of a row; None where all rows share the predictor.
        density: Of the predictors and a row. Shared values that have no derivative, such as
            comparisons, are those at the point where the density was cut.
    """

    coefficients: Callable[[Array], list[Array]]
    covariates: Callable[[Sequence[Array]], list[Any]]
    density: Callable[[Sequence[Array], Sequence[Array]], Array]


def predictors_of(fn: Callable[[Array, Any], Array], point: Array, row: Any) -> Predictors | None:
    """The parts of `fn(point, row)`; None if a row reads a shared array in some other way."""
    closed = jax.make_jaxpr(fn)(point, row)
    jaxpr, (free, *columns) = closed.jaxpr, closed.jaxpr.invars
    sources = {free: _PARAMETERS} | dict.fromkeys(columns, _ROW)
    source = lambda v: 0 if isinstance(v, Literal) else sources.get(v, 0)
    makers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
    for equation in jaxpr.eqns:
        both = sum(k for k in (_PARAMETERS, _ROW) if any(source(v) & k for v in equation.invars))
        sources.update(dict.fromkeys(equation.outvars, both))
    if jaxpr.effects or source(result := jaxpr.outvars[0]) != _PARAMETERS | _ROW:
        return None

    cut: dict[Any, tuple[Any, Any]] = {}  # each predictor's coefficients and covariates
    needed = {result}
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(equation.outvars) or not source(equation.outvars[0]) & _ROW:
            continue
        factors = sorted(_factors(equation, makers), key=source)
        if [source(v) for v in factors] == [_PARAMETERS, _ROW]:
            cut[equation.outvars[0]] = factors[0], factors[1]
            continue
        needed.update(reads(equation))
        cut |= {v: (v, None) for v in reads(equation) if source(v) == _PARAMETERS}

    def part(inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Array]]:
        wanted, kept = set(outputs) - set(inputs), []
        for equation in reversed(jaxpr.eqns):
            if not wanted.isdisjoint(equation.outvars):
                kept.append(equation)
                wanted.update(set(reads(equation)) - set(inputs))
        piece = jaxpr.replace(invars=inputs, outvars=outputs, eqns=kept[::-1])
        return jaxpr_as_fun(ClosedJaxpr(piece, closed.consts))

    shared = part([free], [coefficients for coefficients, _ in cut.values()])
    tangents = lambda step: jax.jvp(shared, (point,), (step,))[1]
    moves = dependent_outputs(lambda step: list(map(_real, tangents(step), strict=True)), point)
    cut = {v: pair for (v, pair), move in zip(cut.items(), moves, strict=True) if move is not None}
    if any(v.aval.shape for v in cut):
        return None
    of_row = part([free, *columns], [x for _, x in cut.values() if x is not None])
    density = part([*cut, free, *columns], [result])

    def covariates(row: Sequence[Array]) -> list[Any]:
        found = iter(of_row(point, *row))
        return [None if x is None else next(found) for _, x in cut.values()]

    return Predictors(
        part([free], [coefficients for coefficients, _ in cut.values()]),
        covariates,
        lambda predictors, row: density(*predictors, point, *row)[0],
    )


def _real(tangent: Any) -> Any:
    return 0.0 if tangent.dtype == jax.dtypes.float0 else tangent


def _factors(equation: JaxprEqn, makers: dict[Any, JaxprEqn]) -> list[Any]:
    """The two vectors of which this is the inner product, if it is one."""
    name, result = equation.primitive.name, equation.outvars[0].aval
    if name == "reduce_sum" and reads(equation) and equation.invars[0] in makers:
        equation = makers[equation.invars[0]]
        name = "dot_general" if equation.primitive.name == "mul" else ""
    kinds = {(v.aval.shape, v.aval.dtype) for v in equation.invars}  # type: ignore[attr-defined]
    if name != "dot_general" or result.shape or len(kinds) > 1:  # type: ignore[attr-defined]
        return []
    ((shape, dtype),) = kinds
    return list(equation.invars) if len(shape) == 1 and dtype == jnp.result_type(float) else []
