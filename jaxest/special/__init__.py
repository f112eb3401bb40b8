"""Special functions whose values and derivatives are right in far tails and at limits."""

from jaxest.special.elementary import (
    expm1_ratio,
    half_deviance,
    log1mexp,
    log1mexp_of_log,
    log1p_excess,
    log1p_ratio,
    log_ndtr,
    log_sigmoid,
    sigmoid,
)
from jaxest.special.gamma import betaln, stirling_error
from jaxest.special.incomplete import (
    log_betainc,
    log_betaincc,
    log_gammainc,
    log_gammaincc,
)

__all__ = [
    "betaln", "expm1_ratio", "half_deviance", "log1mexp", "log1mexp_of_log", "log1p_excess",
    "log1p_ratio", "log_betainc", "log_betaincc", "log_gammainc", "log_gammaincc", "log_ndtr",
    "log_sigmoid", "sigmoid", "stirling_error",
]  # fmt: skip
