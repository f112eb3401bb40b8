"""Check that a prior covers the free parameters, and lies on their support."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest.bayes.conjugate.priors import InverseWishart, NormalInverseGamma
from jaxest.bayes.conjugate.rules import live_terms
from jaxest.core.constraints import PositiveDefinite, Simplex
from jaxest.core.errors import DataError, EstimationWarning, listing
from jaxest.core.layout import Layout, params_of
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.models.families import Dirichlet

_LEAK = 1e-3  # of a prior's mass outside the constraint, beyond which a warning is due


def _require_cover(problem: Problem) -> None:
    layout, lacking = problem.layout, ~problem.layout.held
    for term in live_terms(problem):
        for where in term.positions:
            lacking[where] = False
    names = []
    for name, mask in layout.unravel(lacking & layout.independent).items():
        whole = np.array_equal(mask, layout.slots[name].independent) and mask.any()
        names += [name] if whole else [layout.names[k] for k in layout.locate(name)[mask]]
    if names:
        raise DataError(
            f"There is no prior for {listing(names)}. Give each free parameter one (jx.Flat() is "
            "the improper flat prior), or hold it at the model's value with fixed=."
        )


def _require_valid(term: Any) -> None:
    prior, layout = term.distribution, term.layout
    kind, slot = type(prior).__name__, layout.slots.get(term.key)
    if getattr(prior, "discrete", False) is True or getattr(prior, "is_discrete", False) is True:
        raise DataError(
            f"The prior for {term.key} has the wrong support: {kind} is discrete, and parameters "
            "are continuous."
        )
    for family, constraint in ((Dirichlet, Simplex), (InverseWishart, PositiveDefinite)):
        if isinstance(prior, family) and not (slot and isinstance(slot.constraint, constraint)):
            raise DataError(
                f"The prior for {term.key} has the wrong support: {kind} describes "
                f"{constraint()}, and {term.key} is not declared as one."
            )
    if isinstance(prior, NormalInverseGamma) and str(term.key[-1]).endswith("scale"):
        raise DataError(
            f"{kind} describes a variance, and {term.key[-1]} is a scale. Write "
            f"jx.OnVariance({kind}(...))."
        )
    if isinstance(prior, Model):
        own = Layout(prior)
        values = np.concatenate([np.zeros(0), *map(np.ravel, params_of(prior).values())])
        if (bad := ~((own.bounds[0] <= values) & (values <= own.bounds[1]))).any():
            k = int(np.argmax(bad))
            raise DataError(
                f"The prior for {term.key} has an invalid {own.names[k]}, {values[k]:g}."
            )


def _leaky(problem: Problem) -> list[Any]:
    """The priors that can tell how much of their mass is outside the constraint, if any can be."""
    found, (lower, upper) = [], problem.layout.bounds
    for term in live_terms(problem):
        prior, where = term.distribution, term.positions[0]
        if not isinstance(prior, Model):
            continue
        low, high = prior.support_bounds
        tails = prior.defines("log_cdf") and prior.defines("log_sf")
        if (
            tails
            and len(term.positions) == 1
            and ((low < lower[where]) | (high > upper[where])).any()
        ):
            found.append(term)
    return found


def masses(problem: Problem, *_: Any) -> Array:
    """The share of each element's prior that lies within its constraint."""
    layout, inside = problem.layout, jnp.ones(problem.layout.size)
    for term in _leaky(problem):
        prior, (where,) = term.distribution, term.positions
        mass = jnp.ones(where.shape)
        for limit, tail in zip(layout.bounds, (prior.log_cdf, prior.log_sf), strict=True):
            if (bounded := np.isfinite(limit[where])).any():
                mass -= jnp.where(bounded, jnp.exp(tail(np.where(bounded, limit[where], 0))), 0)
        inside = inside.at[where].set(jnp.where(layout.held[where], 1, mass))
    return inside


def check_priors(problem: Problem) -> None:
    """Refuse priors that cannot be meant."""
    _require_cover(problem)
    for term in live_terms(problem):
        _require_valid(term)


def log_prior_mass(problems: Batch[Problem], members: np.ndarray) -> np.ndarray:
    """What the evidence must be divided by, as priors are cut to their parameters' constraints."""
    if not _leaky(problems.groups[0]):
        return np.zeros(len(members))
    inside, layout = problems.map(masses, members, members), problems.groups[0].layout
    k = int(np.argmin(least := inside.min(0)))
    name, limits = layout.names[k], f"({layout.bounds[0][k]:g}, {layout.bounds[1][k]:g})"
    text = (
        f"The prior for {name} has the wrong support: {1 - least[k]:.1%} of its mass lies outside "
        f"{limits}, where {name} must be."
    )
    if least[k] < _LEAK:
        raise DataError(text)
    if least[k] < 1 - _LEAK:
        text += (
            " It is cut to that range and scaled up. If that is meant, say so with jx.Truncated."
        )
        warnings.warn(text, EstimationWarning, stacklevel=4)
    return np.log(inside).sum(1)
