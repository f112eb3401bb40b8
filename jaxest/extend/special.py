"""The parts from which the built-in families make densities and tails that keep their digits."""

from jaxest.special.elementary import (
    LOG_ROOT_TWO_PI,
    half_deviance_at_log,
    horner,
    log1p_excess_given,
    log_product,
    log_product_gap,
    sigmoid_complement,
)
from jaxest.special.gamma import (
    log_gamma_peak,
    stirling_error_at_reciprocal,
    stirling_error_beyond_one,
)
from jaxest.special.incomplete import (
    Point,
    Tails,
    log_beta_tail,
    log_gamma_tail,
    with_ends,
)
from jaxest.special.rules import looping, piecewise, with_slopes

__all__ = [
    "LOG_ROOT_TWO_PI", "Point", "Tails", "half_deviance_at_log", "horner", "log1p_excess_given",
    "log_beta_tail", "log_gamma_peak", "log_gamma_tail", "log_product", "log_product_gap",
    "looping", "piecewise", "sigmoid_complement", "stirling_error_at_reciprocal",
    "stirling_error_beyond_one", "with_ends", "with_slopes",
]  # fmt: skip
