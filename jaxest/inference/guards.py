"""Refuse requests that make no sense, and say why."""

import warnings
from typing import Any

from jaxest._runtime.tracing import tracing
from jaxest.core.errors import DataError, EstimationWarning, ModelError
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import is_estimate

_NEED_NO_CODE = ("compare", "lr_test", "table")  # fits from before and after an edit may meet


def has_estimate(fit: Fit) -> Any:
    """Whether each fit reached a finite supremum, if only along a ridge."""
    return is_estimate(fit.solution.reason)


def is_robust(fit: Fit) -> bool:
    """Whether the fit's errors are other than those that its likelihood gives."""
    return fit.errors != Fit.errors


def is_clustered(fit: Fit) -> bool:
    """Whether `jx.robust` was given clusters, which the model knows nothing of."""
    return "clusters" in fit.errors


def require_fit(fit: Any, verb: str, traceable: bool = False) -> None:
    """Refuse what is not a fit, and a trace if the verb steers its refits from Python."""
    if not isinstance(fit, Fit):
        raise TypeError(
            f"jx.{verb} takes the result of jx.mle or jx.em, not a {type(fit).__name__}."
        )
    if tracing() and not traceable:
        raise TypeError(
            f"jx.{verb} cannot run under jit, vmap or grad. Call it on a batched fit instead."
        )
    if verb not in _NEED_NO_CODE:
        fit.require_unchanged()


def require_estimate(fit: Any, verb: str, traceable: bool = False) -> None:
    """Refuse a single fit that failed. In a batch, a failed member's results are NaN."""
    require_fit(fit, verb, traceable)
    if not (fit.batched or tracing() or has_estimate(fit)):
        raise DataError(
            f"jx.{verb} needs a fit that reached a maximum, and this one is {fit.status.name}. "
            f"{fit.message}"
        )


def require_rows(fit: Fit, feature: str, advice: str) -> None:
    """Refuse a row-level feature of a whole-data likelihood."""
    if not fit.problems.groups[0].form.rowwise:
        raise ModelError(
            f"{feature} needs independent rows, but {fit.layout.title} defines its likelihood on "
            f"the whole data. {advice}"
        )


def require_unclustered(fit: Fit, feature: str, advice: str = "") -> None:
    """Refuse a feature that takes the rows to be as independent as the model says."""
    if is_clustered(fit):
        raise DataError(
            f"{feature} would ignore the dependence within clusters that this fit's errors allow "
            f"for. {advice}{' ' * bool(advice)}To ignore it, use the fit from before jx.robust."
        )


def caution(text: str) -> None:
    """Warn the caller of a verb."""
    warnings.warn(text, EstimationWarning, stacklevel=3)


def caution_if_robust(fit: Fit, verb: str) -> None:
    if is_robust(fit):
        warnings.warn(
            f"jx.{verb} rests on the likelihood alone and ignores this fit's robust errors. "
            "conf_int, jx.wald_test and a bootstrap that resamples allow for a wrong model.",
            EstimationWarning,
            stacklevel=3,
        )
