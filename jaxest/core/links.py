"""The scale on which a bounded number is unbounded, and Wald intervals formed on it."""

from typing import Any

import jax
import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from jaxest._runtime.tracing import is_tracer, namespace
from jaxest.core.errors import check_level


def link(value: Any, lower: Any, upper: Any) -> Any:
    """The identity, the log of the distance to a bound, or a logit."""
    xp, below, above = namespace(), np.isfinite(lower), np.isfinite(upper)
    logs = xp.log(xp.where(below, value - lower, 1)) - xp.log(xp.where(above, upper - value, 1))
    return xp.where(below | above, logs, value)


def link_slope(value: Any, lower: Any, upper: Any) -> Any:
    """The derivative of `link`."""
    slope = 1 / (value - lower) + 1 / (upper - value)
    return namespace().where(np.isfinite(lower) | np.isfinite(upper), slope, 1)


def unlink(free: Any, lower: Any, upper: Any) -> Any:
    """The inverse of `link`."""
    xp, below, above = namespace(), np.isfinite(lower), np.isfinite(upper)
    between = lower + (upper - lower) / (1 + xp.exp(-free))
    return xp.select(
        [below & above, below, above], [between, lower + xp.exp(free), upper - xp.exp(-free)], free
    )


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval extends."""
    check_level(level)
    return float(ndtri((1 + level) / 2))


def t_quantile(level: float, df: Any) -> Any:
    """The same with these degrees of freedom. With None it is the normal's."""
    normal = normal_quantile(level)
    if df is None:
        return normal
    quantile = lambda df: stdtrit(np.asarray(df, float), (1 + level) / 2).astype(df.dtype)
    if is_tracer(df):
        df = jax.lax.stop_gradient(df)
        return jax.pure_callback(quantile, df, df, vmap_method="expand_dims")
    return quantile(df)


def against_zero(value: Any, se: Any, lower: Any, upper: Any, df: Any = None) -> tuple[Any, Any]:
    """Wald's z and its two-sided p-value; NaN for a constant, or if zero is not interior."""
    with np.errstate(all="ignore"):
        z = np.where((lower < 0) & (upper > 0) & (se > 0), np.divide(value, se), np.nan)
    return z, 2 * (ndtr(-abs(z)) if df is None else stdtr(df, -abs(z)))


def wald_interval(
    value: Any, se: Any, level: float, lower: Any = -np.inf, upper: Any = np.inf, df: Any = None
) -> Any:
    """Limits on a last axis of length two. They respect the bounds."""
    xp, reach = namespace(), t_quantile(level, df) * se
    with np.errstate(all="ignore"):
        centre, width = link(value, lower, upper), reach * link_slope(value, lower, upper)
        ends = [unlink(centre + sign * width, lower, upper) for sign in (-1, 1)]
    return xp.stack([xp.where(se == 0, value, end) for end in ends], -1)
