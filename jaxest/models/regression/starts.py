"""Starting values for a regression's coefficients and random terms."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Data, Key
from jaxest.core.constraints import real
from jaxest.extend import fields_of, params_of
from jaxest.models.censoring.data import points_of
from jaxest.models.regression.links import LINKS
from jaxest.models.regression.predictor import solve_normal_equations
from jaxest.models.regression.varying import Varying
from jaxest.models.wrapper import start, with_fields

if TYPE_CHECKING:
    from jaxest.models.regression.model import Regression

_START_SHARE = 0.5


def starting(model: Regression, responses: Data, data: Data, key: Key) -> Any:
    """The regression with a start for every parameter."""
    begun = _fixed_start(model, responses, data, key)
    if not model.varying:
        return begun
    starts = {name: _started(begun, name, responses, data) for name in model._parts}
    return begun.replace(varying=starts)


def _started(model: Regression, factor: str, responses: Data, data: Data) -> Varying:
    """A random term whose spread is a share of what one row can tell of the predictor."""
    part = model._parts[factor]
    intercept = part.replace(predictor=dataclasses.replace(part.predictor, columns=()))

    def loglik(shift: Array) -> Array:
        shifted = intercept.replace(value=jnp.full(len(intercept.terms), shift))
        moved = model.replace(varying={factor: shifted})
        return jnp.mean(jax.vmap(moved._log_prob_of)(responses, data))

    set_all = all(x is not None for x in params_of(model.replace(varying=None)).values())
    information = jnp.abs(jax.jacfwd(jax.jacfwd(loglik))(0.0)) if set_all else jnp.ones(())
    usable = jnp.isfinite(information) & (information > 0)
    return part.starting(data, _START_SHARE / jnp.sqrt(jnp.where(usable, information, 1)))


def _fixed_start(model: Regression, responses: Data, data: Data, key: Key) -> Any:
    """The family's own start for every row; or least squares for a location, if better."""
    designs = {p.name: jax.vmap(p.covariates)(data) for p in model.predictors}
    points = points_of(responses)
    flat = _flat_start(model, responses, data, designs, key)
    location = next((p for p in model.predictors if p.constraint == real), None)
    if not (
        location is not None
        and location.link == LINKS["identity"]
        and flat.coef[location.name].ndim == 1
        and getattr(points, "ndim", 0) == 1
        and all(value is not None for value in params_of(flat.replace(varying=None)).values())
    ):
        return flat
    x = designs[location.name]
    target = points - jax.vmap(lambda row: location.shift(row) + 0.0)(data)
    slopes = solve_normal_equations(x.T @ x, x.T @ target)
    unshifted = model.replace(
        predictors=tuple(
            dataclasses.replace(p, offset=None) if p is location else p for p in model.predictors
        )
    )
    centred = _flat_start(unshifted, target - x @ slopes, data, designs, key)
    sloped = centred.replace(
        predictors=model.predictors,
        coef=centred.coef | {location.name: centred.coef[location.name] + slopes},
    )
    height = lambda own: jnp.sum(jax.vmap(own._log_prob_of)(responses, data))
    better = height(sloped) > jnp.nan_to_num(height(flat), nan=-jnp.inf)
    pick = lambda a, b: jnp.where(better, a, b) if eqx.is_array(a) else a
    return jax.tree.map(pick, sloped, flat)


def _flat_start(
    model: Regression, responses: Data, data: Data, designs: Mapping[str, Array], key: Key
) -> Any:
    family = start(model._family_at(dict.fromkeys(model.coef), data), responses, data, key)
    found, coef = {field.name: leaf for field, leaf in fields_of(family)}, {}
    for p in model.predictors:
        value, x = found[p.name], designs[p.name]
        if value is None:
            count = int(p.constraint.independent(p.shape).sum())
            value = p.constraint.constrain(jnp.zeros(count), p.shape)
        level = p.link.link(jnp.asarray(value, float))
        if p.offset or p.exposure:
            shift = jax.vmap(p.shift)(data)
            in_logs = jax.nn.logsumexp(shift) - np.log(len(x))
            level -= in_logs if p.link == LINKS["log"] else jnp.mean(shift)
        if p.labels[:1] == ("Intercept",):
            one: Any = np.eye(x.shape[1])[0]
        else:
            one = solve_normal_equations(x.T @ x, jnp.sum(x, 0))
        coef[p.name] = jnp.where(jnp.isfinite(level), level, 0)[..., None] * one
    before = {field.name: leaf for field, leaf in fields_of(model.family)}
    restored = {name: before[name] for name in (*coef, *dict(model.constants))}
    return model.replace(family=with_fields(family, restored), coef=coef)
