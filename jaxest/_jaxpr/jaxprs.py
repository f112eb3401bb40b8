"""Read a traced function, or run it with some of its operations replaced."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# A rule gets an equation, its inputs and which of them vary; it returns the outputs.
Rule = Callable[[JaxprEqn, list[Any], list[bool]], list[Any]]

# The primitives that only call a jaxpr, and where each keeps it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vmap_call": "call"}
BETALN = "_betaln"  # a call that rules meet whole
_STEPS = ("floor", "ceil", "round", "sign", "rem", "stop_gradient")


@dataclasses.dataclass(frozen=True)
class Planned:
    """A rule that reads the whole function first: `plan(closed, varying)` serves for one run."""

    plan: Callable[[Any, Sequence[bool]], Rule]


def name_of(equation: JaxprEqn) -> str:
    """The name of the primitive, or of the function where that has its own derivative."""
    if equation.primitive.name == "custom_jvp_call":
        return str(equation.params["call_jaxpr"].jaxpr.debug_info.func_name)
    return equation.primitive.name


def builtin_name(equation: JaxprEqn) -> str:
    """The name of the primitive, or of the function that it calls if that is JAX's own."""
    called = equation.params.get(CALLS.get(equation.primitive.name, ""))
    source = called and called.jaxpr.debug_info
    if source and (source.func_filename or "").startswith(jax.__path__[0] + os.sep):
        return str(source.func_name)
    return equation.primitive.name


def reads(equation: JaxprEqn) -> list[Var]:
    """The distinct variables among an equation's inputs."""
    return list(dict.fromkeys(v for v in equation.invars if not isinstance(v, Literal)))


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation, nested ones included, except inside functions with their own derivative."""
    for equation in jaxpr.eqns:
        yield equation
        if not equation.primitive.name.startswith("custom_"):
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner)


def numbers_computed(jaxpr: Any, varying: Sequence[bool]) -> int:
    """About how many numbers the jaxpr computes from the inputs that are `varying`."""
    reached, count = {v for v, flag in zip(jaxpr.invars, varying, strict=True) if flag}, 0
    for equation in jaxpr.eqns:
        flags = [not isinstance(v, Literal) and v in reached for v in equation.invars]
        if any(flags):
            reached.update(equation.outvars)
            count += sum(math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
            for inner in jaxprs_in_params(equation.params):
                own = flags if equation.primitive.name == "jit" else [True] * len(inner.invars)
                count += numbers_computed(inner, own) * equation.params.get("length", 1)
    return count


def takes_steps(jaxpr: Any, varying: Sequence[bool]) -> bool:
    """Whether anything that is `varying` is compared, rounded or hidden from derivatives."""
    reached = {v for v, flag in zip(jaxpr.invars, varying, strict=True) if flag}
    smooth = lambda v: jax.dtypes.issubdtype(getattr(v.aval, "dtype", int), np.inexact)
    for equation in jaxpr.eqns:
        flags = [not isinstance(v, Literal) and v in reached for v in equation.invars]
        if not any(flags):
            continue
        reached.update(equation.outvars)
        name = equation.primitive.name
        if name in _STEPS or not all(map(smooth, equation.outvars)):
            return True
        for inner in () if name.startswith("custom_") else jaxprs_in_params(equation.params):
            if takes_steps(inner, flags if name == "jit" else list(map(smooth, inner.invars))):
                return True
    return False


def used_inputs(jaxpr: Any, outputs: float = math.inf) -> list[bool]:
    """Which inputs have any effect on the outputs, or on the first so many."""
    return list(dce_jaxpr(jaxpr, [k < outputs for k in range(len(jaxpr.outvars))])[1])[
        -len(jaxpr.invars) :
    ]


def apply(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Run one equation unchanged."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def run(
    closed: Any, inputs: Sequence[Any], varying: Sequence[bool], rule: Rule | Planned
) -> list[Any]:
    """Run a closed jaxpr through `rule`, entering nested `jit` calls but not loops."""
    if isinstance(rule, Planned):
        rule = rule.plan(closed, varying)
    return _run(closed, inputs, varying, rule)[0]


def _run(
    closed: Any, inputs: Sequence[Any], varying: Sequence[bool], rule: Rule
) -> tuple[list[Any], list[bool]]:
    jaxpr = closed.jaxpr
    known = {v: (c, False) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)}
    known.update(zip(jaxpr.invars, zip(inputs, varying, strict=True), strict=True))

    def read(atoms: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        pairs = [(a.val, False) if isinstance(a, Literal) else known[a] for a in atoms]
        return [value for value, _ in pairs], [varies for _, varies in pairs]

    for equation in jaxpr.eqns:
        values, varies = read(equation.invars)
        if equation.primitive.name == "jit" and builtin_name(equation) != BETALN:
            values, varies = _run(equation.params["jaxpr"], values, varies, rule)
        else:
            values = rule(equation, values, varies)
            varies = [any(varies)] * len(values)
        known.update(zip(equation.outvars, zip(values, varies, strict=True), strict=True))
    return read(jaxpr.outvars)


def dependent_outputs(fn: Callable[[Any], list[Any]], x: Any) -> list[Any]:
    """`fn(x)`, with None for the results that do not depend on `x`."""
    outputs, varying = _run(jax.make_jaxpr(fn)(x), [x], [True], lambda e, v, _: apply(e, v))
    return [value if varies else None for value, varies in zip(outputs, varying, strict=True)]


def enter_custom_jvp(
    equation: JaxprEqn, inputs: Sequence[Any], varying: Sequence[bool], rule: Rule | Planned
) -> list[Any]:
    """Run a function that has its own derivative through `rule`, and that derivative too."""
    call = lambda *args: run(equation.params["call_jaxpr"], args, varying, rule)
    call.__name__ = call.__qualname__ = name_of(equation)
    fn = jax.custom_jvp(call)

    def derivative(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def push(args: Sequence[Any], moving: dict[int, Any]) -> Any:
            original = lambda new: apply(equation, [new.get(k, x) for k, x in enumerate(args)])
            return jax.jvp(original, ({k: args[k] for k in moving},), (moving,))

        flags = [*varying, *[False] * len(moving)]
        outputs = run(jax.make_jaxpr(push)(args, moving), [*args, *moving.values()], flags, rule)
        return outputs[: len(equation.outvars)], outputs[len(equation.outvars) :]

    fn.defjvp(derivative, symbolic_zeros=True)
    return fn(*inputs)


def rewrite(fn: Callable[..., Any], rule: Rule | Planned) -> Callable[..., Any]:
    """`fn`, run through `rule`. Its first argument is the one that varies."""

    def rewritten(first: Any, *rest: Any) -> Any:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(first, *rest)
        moving, still = jax.tree.leaves(first), jax.tree.leaves(rest)
        outputs = run(closed, moving + still, [True] * len(moving) + [False] * len(still), rule)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten
