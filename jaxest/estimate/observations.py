"""Whether two likelihoods describe the same observations, on the same scale."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.code import is_built_in
from jaxest._runtime.kernels import call_current
from jaxest._runtime.mesh import on_host
from jaxest.core.data.columns import column_names
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.problem import Problem
from jaxest.optimize.derivatives import slopes_along

_RESPONSE = "column 'y'"
_STEIN_MARGIN = 0.5  # half way from a response's -1 to a covariate's 0
_OTHER_RESPONSE = (
    "their responses differ in value, scale or censoring. To compare y with log(y), give y a "
    "family that includes the logarithm, such as jx.LogNormal"
)


class _Contents(NamedTuple):
    """What a likelihood reads, without padding."""

    problem: Problem
    columns: dict[str, np.ndarray]
    weights: np.ndarray
    responses: list[np.ndarray] | None  # None if the model does not say

    def vectors(self) -> list[np.ndarray]:
        """Each column, and each column of a matrix."""
        matrices = [x for x in self.columns.values() if x.ndim == 2]
        return [*self.columns.values(), *(column for x in matrices for column in x.T)]


def require_same_observations(first: Iterable[Problem], second: Iterable[Problem]) -> None:
    """Refuse unless each pair of problems, set at their estimates, has the same observations."""
    pairs = list(zip(first, second, strict=True))
    for member, pair in enumerate(pairs):
        one, other = map(_contents, pair)
        # Which columns are responses is a property of the models, so one dataset shows it.
        reason = _difference(one, other) or (member == 0 and _undeclared_difference(one, other))
        if reason:
            raise DataError(
                f"The fits are to different data{f' in dataset {member}' * (len(pairs) > 1)}: "
                f"{reason}. Likelihoods can be compared only on the same data, in the same order "
                "and units."
            )


def _contents(problem: Problem) -> _Contents:
    form, names = problem.form, column_names(problem.form.structure)
    rows = ... if problem.length is None else slice(int(problem.length))
    used = {k: on_host(x)[rows] for k, x in zip(form.used, problem.columns, strict=True)}
    weights = np.ones(problem.rows) if problem.weights is None else on_host(problem.weights)
    responses = None
    with contextlib.suppress(ModelError):  # a loaded result may lack its code
        model = problem.model(problem.layout.unravel(problem.values))
        if model.defines("response_values"):
            found = jax.tree.leaves(model.response_values(problem.data()))
            responses = [on_host(x)[rows] for x in found]
        elif len(used) == 1 and is_built_in(model):
            responses = list(used.values())
    return _Contents(problem, {names[k]: x for k, x in used.items()}, weights[rows], responses)


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.size == b.size and np.array_equal(a.ravel(), b.ravel(), equal_nan=True)


def _among(wanted: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> bool:
    return all(any(_equal(a, b) for b in found) for a in wanted)


def _difference(one: _Contents, other: _Contents) -> str:
    first, second = one.columns, other.columns
    unweighted = (one.weights == 1).all() and (other.weights == 1).all()
    if not (unweighted or _equal(one.weights, other.weights)):
        return "their weights differ, or missing values dropped different rows"
    # Beside a common response, matrices of covariates may differ. Nothing else of one name may.
    shared = [k for k in first if k in second and first[k].shape == second[k].shape]
    changed = [k for k in shared if not _equal(first[k], second[k])]
    kept = [k for k in shared if k not in changed and (first[k].ndim < 2 or k == _RESPONSE)]
    if wrong := [k for k in changed if first[k].ndim < 2 or k == _RESPONSE or not kept]:
        return f"they disagree on {wrong[0]}"
    if not (_accounts_for(one, other) and _accounts_for(other, one)):
        counts = sorted({len(one.weights), len(other.weights)})
        return (
            f"they differ in size, with {listing(counts)} rows"
            if len(counts) > 1
            else _OTHER_RESPONSE
        )
    # A column that never varies, such as an intercept, is no sign of common data.
    telling = [x for x in first.values() if x.size and (x != x.flat[0]).any()] or first.values()
    declared = one.responses or other.responses
    if not (declared or any(_equal(a, b) for a in telling for b in second.values())):
        counts = sorted({len(one.weights), len(other.weights)})
        return f"they share no column, and have {listing(counts)} rows"
    return ""


def _accounts_for(one: _Contents, other: _Contents) -> bool:
    """Whether `other` has each response that `one` declares."""
    if not one.responses:
        return True
    if other.responses:  # a binomial's trials may be part of the response, or a constant
        leading = _among(one.responses[:1], other.responses)
        return leading and _among(one.responses, other.responses + other.vectors())
    response = one.responses[0].ravel()
    exact = ~np.isnan(response)
    candidates = [x.ravel()[exact] for x in other.vectors() if x.size == response.size]
    return _among([response[exact]], candidates)


def _undeclared_difference(one: _Contents, other: _Contents) -> str:
    """Whether each of two models that do not say has a response that the other lacks."""
    pairs = (one, other), (other, one)
    own = [[not _among([x], b.vectors()) for x in a.columns.values()] for a, b in pairs]
    if one.responses or other.responses or not all(map(any, own)):
        return ""
    for contents, unshared in zip((one, other), own, strict=True):
        try:
            contents.problem.checked_fingerprints()
            moments = np.asarray(call_current(_stein, contents.problem))
        except ModelError, NotImplementedError:  # the code is gone, or has no such derivative
            return ""
        if not (abs(moments[unshared] + 1) < _STEIN_MARGIN).any():
            return ""
    return _OTHER_RESPONSE


def _stein(problem: Problem) -> Array:
    """The mean slope of the log density as each column is stretched from its least value.

    By Stein's identity that is about -1 for a continuous response, and 0 for a covariate.
    """

    def stretched(amounts: Array) -> Array:
        stretch = lambda x, by: x + by * (x - jnp.nanmin(x)) if x.dtype.kind == "f" else x
        moved = problem.replace(columns=tuple(map(stretch, problem.columns, amounts, strict=True)))
        return moved.loglik(problem.layout.unravel(problem.values))

    count = len(problem.columns)
    slopes = slopes_along(stretched, jnp.zeros(count), jnp.eye(count), problem.form.mode)
    return slopes / problem.nobs()
