"""Powers, log gamma, erf, sines and cosines, in forms that a CPU can vectorise.

For doubles XLA calls the C library one element at a time, which is most of the cost of a typical
likelihood. These versions are plain arithmetic, accurate to a few ulps. They stand in only where
`exactness` finds that the last digits cannot show.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxest._jaxpr.exactness import Need, is_seamless, needs
from jaxest._jaxpr.jaxprs import BETALN, Planned, Rule, builtin_name, enter_custom_jvp, rewrite
from jaxest._jaxpr.quotients import as_power, divide_by_shared, operands, quotient_rule, sound_log
from jaxest.special import gamma
from jaxest.special.elementary import LOG_ROOT_TWO_PI, horner, sigmoid, sigmoid_complement
from jaxest.special.rules import piecewise, seamless, with_slopes

_LEFT_TO_JAX = Need.NOTHING, Need.EXACT
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_MAGIC = 1.5 * 2.0**52  # adding a small integer to its bits converts that integer to a float
_LOG_TWO = 0.6931471803691238, 1.9082149292705877e-10  # the first's multiples are exact
_HALF_BITS = 25  # products of two numbers so short are exact
_EXACT_BITS = 44  # a power this short is recognised as an exact one
_POWER_ERROR = 2.0**-50  # a bound on the relative error of an ordinary power
_LGAMMA_OVERFLOWS = 2.556e305
_ARTANH = [2 / k for k in range(1, 23, 2)]
_SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]
_FLAT_ERF = 30.0  # beyond it the slope is zero, and an infinite square would make its own NaN
_HALF_PI = (
    1.5707963109016418,
    1.5893254712295857e-08,
    6.123233932053594e-17,
    6.36831716351095e-25,
)  # short parts
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(9)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(9)]
_ERF = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(13)]


def _decompose(x: Array) -> tuple[Array, Array]:
    """The mantissa m near one and the whole number k for which x = m * 2 ** k."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    magic = int(np.float64(_MAGIC).view(np.int64))
    return mantissa, lax.bitcast_convert_type(exponent + magic, jnp.float64) - _MAGIC


def _shortened(x: Array, bits: int) -> Array:
    """`x`, rounded to so many bits after the leading one."""
    unit = 1 << 52 - bits
    rounded = (lax.bitcast_convert_type(x, jnp.int64) + unit // 2) & -unit
    return lax.bitcast_convert_type(rounded, jnp.float64)


def _log_less(x: Array, head: Array) -> Array:
    """log(x) - head, to some seven bits beyond a double's logarithm, where head is close to it."""
    mantissa, scale = _decompose(x)
    above, below = mantissa - 1, mantissa + 1
    s = above / below
    short, short_mantissa = _shortened(s, _HALF_BITS), _shortened(mantissa, _HALF_BITS)
    residual = (above - 2 * short) - short * (short_mantissa - 1)
    residual -= short * (mantissa - short_mantissa)
    small = residual * (1 - s) + s**3 * horner(_ARTANH[1:], s**2) + scale * _LOG_TWO[1]
    return (scale * _LOG_TWO[0] - head) + 2 * short + small


def _log_of_power(x: Array, y: Array) -> Array:
    return jnp.where((y == 0) | (jnp.abs(x) == 1), 0, y * jnp.log(jnp.abs(x)))


def _signed(size: Array, x: Array, y: Array) -> Array:
    """x ** y, given its size."""
    whole = y == jnp.floor(y)
    odd = whole & (y != 2 * jnp.floor(y / 2))
    sign = jnp.where(odd & jnp.signbit(x), -1, 1)
    return size / jnp.where((x < 0) & (x > -jnp.inf) & ~whole, jnp.nan, sign)


@functools.partial(as_power, log=sound_log)
def _rough_power(x: Array, y: Array) -> Array:
    """x ** y to a few ulps times its logarithm, which is what rounding y - 1 costs any slope."""
    return _signed(jnp.exp(_log_of_power(x, y)), x, y)


@functools.partial(as_power, log=sound_log, in_slopes=_rough_power)
def power(x: Array, y: Array) -> Array:
    """x ** y. A result that fits in 44 bits, such as 2 ** 3, is exact."""
    # The exponential magnifies the rounding of its argument, so what that lost is put back.
    rounded = _log_of_power(x, y)
    head, short = _shortened(jnp.log(jnp.abs(x)), _HALF_BITS), _shortened(y, _HALF_BITS)
    lost = (short * head - rounded) + ((y - short) * head + y * _log_less(jnp.abs(x), head))
    rough = jnp.exp(rounded)
    size = rough * jnp.where(jnp.abs(lost) < 1, 1 + lost, 1)
    # Close to one the error is smaller, and 1 - x ** y must keep its sign.
    nearest = _shortened(size, _EXACT_BITS)
    error = _POWER_ERROR * jnp.minimum(jnp.abs(rounded), 1)
    lift = jnp.where(size < 1, 2.0**64, 1)  # or near underflow both sides would flush to zero
    exact = jnp.abs(nearest * lift - size * lift) <= error * (size * lift)
    return _signed(jnp.where(exact, nearest, size), x, y)


def _shifted(x: Array) -> Array:
    """A point from one upward, which is x or else reached by a step or by reflection."""
    return jnp.where(x < 0, 1 - x, jnp.where(x < 1, x + 1, x))


def _sine_of_turns(x: Array) -> Array:
    """|sin(pi x)| / pi."""
    r = x - jnp.round(x)
    r = jnp.where(r < 0, -r, r)
    return r * horner(_SINC, r * r)


def _sine(x: Array) -> Array:
    """|sin(pi x)| / pi where x is negative; x up to one; and one beyond."""
    return jnp.where(x < 0, _sine_of_turns(x), jnp.where(x < 1, x, 1))


@with_slopes(lambda w: sound_log(w) - 0.5 / w)
def _stirling(w: Array) -> Array:
    """Stirling's formula. Differentiated as it stands, its curvature would underflow in part."""
    return (w - 0.5) * jnp.log(w) - w + LOG_ROOT_TWO_PI


@piecewise
def lgamma(x: Array) -> Array:
    w = _shifted(x)
    main = _stirling(w) + gamma.stirling_error_beyond_one(1 / w)
    value = jnp.where(x < 0, -main, main) - sound_log(_sine(x))
    value -= jnp.where((x == 1) | (x == 2), lax.stop_gradient(value), 0)  # the slopes remain
    return jnp.where(jnp.abs(x) > _LGAMMA_OVERFLOWS, jnp.inf, value)


@piecewise
def betaln(a: Array, b: Array) -> Array:
    """The log of |B(a, b)|. Reflection brings the arguments above zero."""
    low, high, total = jnp.where(a < b, a, b), jnp.where(a < b, b, a), a + b
    cases = [low > 0, total > 0, high > 0]
    first = jnp.select(cases, [low, 1 - low, 1 - total], 1 - low)
    second = jnp.select(cases, [high, total, high], 1 - high)
    of_low, of_high, of_total = map(_sine_of_turns, (low, high, total), strict=True)
    ratio = jnp.where((of_low == 0) & (of_total == 0), 1, of_low / of_total)  # two poles cancel
    divisor = jnp.select(cases, [1, of_low * high, ratio], ratio * of_high * (1 - total))
    value = gamma.betaln(first, second)
    value = jnp.where(cases[0] | (cases[2] & ~cases[1]), value, -value) - sound_log(divisor)
    return jnp.where((high == jnp.inf) & (low > 0), -jnp.inf, value)


@seamless
def erf(x: Array) -> Array:
    beyond = jnp.sign(x) * (1 - lax.erfc(jnp.abs(x)))
    return jnp.where(jnp.abs(x) < 0.5, x * horner(_ERF, x * x), beyond)


erf.defjvps(lambda dx, _, x: dx * (_ERF[0] * jnp.exp(-(jnp.clip(x, -_FLAT_ERF, _FLAT_ERF) ** 2))))


def _sine_at(x: Array, quarter_turns: int) -> Array:
    """sin(x + quarter_turns * pi / 2)."""
    turns = jnp.round(x * (2 / math.pi))
    high, rest = _shortened(turns, _HALF_BITS), x
    for piece in _HALF_PI:
        rest = (rest - high * piece) - (turns - high) * piece
    # Zero keeps its sign. The clip acts only where the spacing of floats exceeds a turn.
    rest = jnp.where(turns == 0, x, jnp.clip(rest, -1, 1))
    quadrant = turns - 4 * jnp.floor(turns / 4) + quarter_turns
    square, odd = rest * rest, (quadrant == 1) | (quadrant == 3)
    value = jnp.where(odd, horner(_COSINE, square), rest * horner(_SINE, square))
    return jnp.where((quadrant == 2) | (quadrant == 3), -value, value)


sin = seamless(functools.partial(_sine_at, quarter_turns=0))
cos = seamless(functools.partial(_sine_at, quarter_turns=1))
sin.defjvps(lambda dx, _, x: dx * cos(x))
cos.defjvps(lambda dx, _, x: dx * -sin(x))


@with_slopes(lambda a, b: sigmoid(a - b), lambda a, b: sigmoid_complement(a - b))
def logaddexp(a: Array, b: Array) -> Array:
    """JAX's own, but its slopes share its exponential."""
    return jnp.logaddexp(a, b)


_REPLACEMENTS: dict[str, Any] = {
    "pow": power,
    "lgamma": lgamma,
    BETALN: betaln,
    "erf": erf,
    "sin": sin,
    "cos": cos,
    "logaddexp": logaddexp,
}
_COSTLY = ("lgamma", BETALN)  # JAX's derivatives of these matter even once in a pass


def _exact(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
    if any(varying) and equation.primitive.name == "custom_jvp_call":
        return enter_custom_jvp(equation, inputs, varying, _exact)
    return quotient_rule(equation, inputs, varying)


def _are_double(inputs: list[Any]) -> bool:
    return all(jax.typeof(x).dtype == jnp.float64 for x in inputs)


def _fast(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
    name = builtin_name(equation)
    if name in _REPLACEMENTS and (any(varying) or name in _COSTLY) and _are_double(inputs):
        return [_REPLACEMENTS[name](*operands(equation, inputs))]
    if name == "div" and varying == [True, False] and _are_double(inputs):
        return [divide_by_shared(*inputs)]
    if any(varying) and equation.primitive.name == "custom_jvp_call":
        rule = _fast if is_seamless(equation) else _inner
        return enter_custom_jvp(equation, inputs, varying, rule)
    return quotient_rule(equation, inputs, varying)


def vector_plan(
    closed: Any, parameters: Sequence[bool], of_outputs: Need, otherwise: Rule = quotient_rule
) -> Rule:
    """A rule for one run, which uses these functions where an argument varies and they are safe."""
    remaining = iter(needs(closed, parameters, of_outputs))

    def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
        chosen = _exact if next(remaining) in _LEFT_TO_JAX else _fast
        ours = equation.primitive.name in (*_REPLACEMENTS, "div", "jit", "custom_jvp_call")
        return (chosen if ours else otherwise)(equation, inputs, varying)

    return rule


@Planned
def _inner(closed: Any, varying: Sequence[bool]) -> Rule:
    """For a function with its own derivative, any of whose arguments may be data."""
    return vector_plan(closed, [False] * len(varying), Need.CLOSE)


@Planned
def _outer(closed: Any, varying: Sequence[bool]) -> Rule:
    return vector_plan(closed, [not varies for varies in varying], Need.CLOSE)


@Planned
def _brief(closed: Any, varying: Sequence[bool]) -> Rule:
    """Only JAX's log beta is replaced, as its derivatives would compile for many seconds."""
    remaining = iter(needs(closed, [not varies for varies in varying], Need.CLOSE))

    def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
        replaced = next(remaining) not in _LEFT_TO_JAX and builtin_name(equation) == BETALN
        return (_fast if replaced else quotient_rule)(equation, inputs, varying)

    return rule


def vectorised(fn: Callable[..., Any], wanted: bool = True) -> Callable[..., Any]:
    """`fn(row, *parameters)` with these functions wherever the argument depends on the row.

    They take longer to compile, so for brief work they are not `wanted`.
    """
    return rewrite(fn, _outer if wanted and jax.default_backend() == "cpu" else _brief)
