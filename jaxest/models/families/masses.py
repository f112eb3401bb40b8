"""Log probabilities of counts in saddle-point form: small terms only, however large the count."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.extend.special import (
    LOG_ROOT_TWO_PI,
    log1p_excess_given,
    looping,
    sigmoid_complement,
    stirling_error_at_reciprocal,
    stirling_error_beyond_one,
    with_slopes,
)
from jaxest.special import half_deviance, log_sigmoid, sigmoid


def is_not_count(x: Array) -> Array:
    """Whether `x` is a number but not a count. NaN is left to give NaN."""
    return (x < 0) | (x > jnp.floor(x)) | (x == jnp.inf)


def log_peak(count: Array) -> Array:
    """The log probability of `count` under the Poisson distribution with that mean."""
    safe = jnp.where(count == 0, 1, count)
    peak = -jnp.log(safe) / 2 - LOG_ROOT_TWO_PI - stirling_error_beyond_one(1 / safe)
    return jnp.where(count == 0, 0, peak)


def binomial(x: Array, n: Array, p: Array, q: Array) -> Array:
    """Successes and failures are independent Poisson counts, given their total."""
    deviance = half_deviance(x, n * p) + half_deviance(n - x, n * q)
    return log_peak(x) + log_peak(n - x) - log_peak(n) - deviance


def _no_slope(x: Array, n: Array, logit: Array) -> Array:
    return jnp.zeros(())


def _logit_slope(x: Array, n: Array, logit: Array) -> Array:
    return x * sigmoid_complement(logit) - (n - x) * sigmoid(logit)


@with_slopes(_no_slope, _no_slope, _logit_slope)
def binomial_at_logit(x: Array, n: Array, logit: Array) -> Array:
    """The binomial log probability, even where the probability of a success underflows."""
    limit = -0.8 * np.log(jnp.finfo(logit.dtype).tiny)  # beyond which it is linear in the logit
    near = jnp.clip(logit, -limit, limit)
    against = jnp.where(jnp.signbit(logit), x, n - x)
    beyond = jnp.where(against == 0, 0, against * jnp.abs(logit - near))
    return binomial(x, n, sigmoid(near), sigmoid_complement(near)) - beyond


def _overdispersion(x: Array, dispersion: Array) -> Array:
    """How much lower the peak at `x` is than that of the Poisson distribution, in logs."""
    grown = stirling_error_beyond_one(dispersion / (1 + dispersion * jnp.where(x == 0, 1, x)))
    stirling = jnp.where(x == 0, 0, stirling_error_at_reciprocal(dispersion) - grown)
    return jnp.log1p(dispersion * x) / 2 + stirling


def negative_binomial(x: Array, mean: Array, dispersion: Array) -> Array:
    """The negative binomial log probability, which is smooth at a dispersion of zero."""
    shrink = 1 / (1 + dispersion * mean)
    ratio, gap = (1 + dispersion * x) * shrink, (x - mean) * shrink
    deviance = half_deviance(x, mean * ratio) - gap * log1p_excess_given(dispersion * gap, ratio)
    return log_peak(x) - _overdispersion(x, dispersion) - deviance


def beta_binomial(x: Array, n: Array, a: Array, b: Array) -> Array:
    """Successes and failures are independent negative binomial counts, given their total."""
    u = 1 / (a + b)
    parts = negative_binomial(x, n * (a * u), 1 / a) + negative_binomial(n - x, n * (b * u), 1 / b)
    return jnp.where((a < 0) | (b < 0), jnp.nan, parts - log_peak(n) + _overdispersion(n, u))


@looping
def beta_binomial_odds(x: Array, n: Array, a: Array, b: Array) -> Array:
    """log P(X <= x) - log P(X > x) for 0 <= x < n, by a sum over all the n + 1 outcomes."""

    def add(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        k, term, lower, upper = state
        term = term + jnp.log((n - k + 1) / k * ((a + (k - 1)) / (b + (n - k))))
        including = lambda total: total - log_sigmoid(total - term)
        upper = jnp.where(k == x + 1, term, jnp.where(k <= n, including(upper), upper))
        return k + 1, term, jnp.where(k <= x, including(lower), lower), upper

    last, zero = jnp.max(jnp.where(jnp.isfinite(n), n, 0), initial=0), jnp.zeros_like(x)
    _, _, lower, upper = lax.while_loop(
        lambda s: s[0] <= last, add, (jnp.ones(()), zero, zero, zero)
    )
    return jnp.where(jnp.isfinite(x + n), lower - upper, jnp.nan)
