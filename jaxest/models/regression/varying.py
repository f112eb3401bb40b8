"""The coefficients of a formula that vary between groups."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Numeric, Row, Table
from jaxest.core.constraints import correlation, positive
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import Model, const, param
from jaxest.extend import Effect, listing
from jaxest.models.families import MultivariateNormal, Normal
from jaxest.models.regression import formula as formulas
from jaxest.models.regression.bars import Bar
from jaxest.models.regression.predictor import Predictor


class Varying(Model):
    """Independent normal deviations, for each group, in some coefficients of one parameter.

    The `predictor` has that parameter's name, and the formula of those coefficients.
    """

    predictor: Predictor = eqx.field(static=True)
    by: tuple[str, ...] = eqx.field(static=True)
    sd: Any = param(positive)
    value: Any = eqx.field(default=None, metadata={"constant": True, "unprefixed": True})
    learned: Any = const(default=None)
    may_correlate: bool = eqx.field(static=True, default=False)

    @property
    def terms(self) -> tuple[str, ...]:
        """A label for each deviation. A parameter that is a vector has a set for each element."""
        p = self.predictor
        width = int(p.constraint.independent(p.shape).sum()) if p.shape else 0
        return tuple(f"{k}: {x}" for k in range(width) for x in p.labels) or p.labels

    def random_effects(self) -> Mapping[str, Effect]:
        return {"value": Effect(self.by, _follows, (len(self.terms),), terms=self.terms)}

    def deviations(self) -> Model:
        """Their distribution."""
        return Normal(jnp.zeros(()), self.sd)

    def linear(self, row: Row) -> Array:
        """What the group adds to the linear predictor; nothing while it has no value."""
        if self.value is None:
            return jnp.zeros(())
        x = self.predictor.covariates(row)
        terms = jnp.sum(self.value.reshape(-1, len(x)) * x, -1)
        return terms if self.predictor.shape else terms[0]

    def element_labels(self) -> Mapping[str, Sequence[str]]:
        return {"sd": self.terms}

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        if not self.predictor.is_formula or self.predictor.labels:
            return self
        encoding = formulas.pooled([x.predictor.encoding for x in versions])  # type: ignore[misc]
        return self.replace(predictor=dataclasses.replace(self.predictor, encoding=encoding))

    def encoded(self, table: Table, shape: tuple[int, ...]) -> tuple[Varying, Table]:
        """The model with its terms known, for a parameter of this `shape`, and their matrix."""
        predictor, learned = dataclasses.replace(self.predictor, shape=shape), self.learned
        if predictor.is_formula:
            predictor, table, learned = predictor.encode(table, learned)
        own = self.replace(predictor=predictor, learned=learned)
        if not (count := len(own.terms)):
            raise ModelError(f"The term ({predictor.formula} | ...) has no coefficient to vary.")
        fields = {field.name: getattr(own, field.name) for field in dataclasses.fields(Varying)}
        if own.sd is not None:
            if np.shape(own.sd)[-1:] not in ((), (1,), (count,)):
                raise DataError(
                    f"The standard deviations by {listing(self.by)} have shape {np.shape(own.sd)}, "
                    f"but the terms are {listing(own.terms)}."
                )
            fields["sd"] = own.sd if np.shape(own.sd)[-1:] == (count,) else own.sd * np.ones(count)
        if not (self.may_correlate and count > 1):
            return Varying(**fields), table
        return Correlated(**fields, corr=getattr(self, "corr", None)), table

    def starting(self, data: Table, unit: Array) -> Self:
        """The model with starts at which each term spreads the predictor by about `unit`."""
        x = jax.vmap(self.predictor.covariates)(data)
        size = jnp.sqrt(jnp.mean(x**2, 0))
        sd = unit / jnp.where(size > 0, size, 1)
        return self.replace(sd=jnp.tile(sd, len(self.terms) // len(sd)))


class Correlated(Varying):
    """Deviations with a correlation matrix."""

    corr: Any = param(correlation, default=None)

    def deviations(self) -> Model:
        return _Scaled(sd=self.sd, corr=self.corr)

    def element_labels(self) -> Mapping[str, Sequence[Any]]:
        return {"sd": self.terms, "corr": (self.terms, self.terms)}

    def starting(self, data: Table, unit: Array) -> Self:
        return super().starting(data, unit).replace(corr=jnp.eye(len(self.terms)))


class _Scaled(Model):
    """A multivariate normal whose deviations may be zero."""

    sd: Array
    corr: Array

    def log_prob(self, row: Row) -> Array:
        return (
            MultivariateNormal(jnp.zeros(()), self.corr).log_prob(row / self.sd)
            - jnp.log(self.sd).sum()
        )

    def from_normal(self, z: Array) -> Array:
        return self.sd * MultivariateNormal(jnp.zeros(()), self.corr).from_normal(z)


def _follows(varying: Varying) -> Model:
    return varying.deviations()


def varying_of(bars: Mapping[Predictor, Sequence[Bar]], given: Mapping[str, Numeric]) -> dict:
    """The random terms of every parameter, by name, with the `given` values such as 'g.sd'."""
    users = Counter(by for own in bars.values() for by in {bar.by for bar in own})
    found: dict[str, Varying] = {}
    for fixed, own in bars.items():
        for bar in dict.fromkeys(own):
            name = stem = f"{fixed.name}." * (users[bar.by] > 1) + ":".join(bar.by)
            while name in found:  # as lme4 does
                name = f"{stem}.{sum(x.startswith(stem) for x in found)}"
            predictor = dataclasses.replace(
                fixed, columns=() if bar.formula == "1" else f"~ {bar.formula}", intercept=None,
                offset=None, exposure=None,
            )  # fmt: skip
            fields: dict[str, Any] = {
                "predictor": predictor,
                "by": bar.by,
                "may_correlate": bar.correlated,
            }
            fields["sd"] = given.get(f"{name}.sd")
            several = bar.correlated and bar.formula != "1"
            corr = _as_matrix(given.get(f"{name}.corr"))
            found[name] = Correlated(**fields, corr=corr) if several else Varying(**fields)
    known = [f"{name}.{x}" for name in found for x in found[name].element_labels()]
    if unknown := [name for name in given if name not in known]:
        raise ModelError(
            f"coef names {unknown[0]!r}, but the groups have {listing(known) or 'none'}."
        )
    return found


def _as_matrix(corr: Numeric) -> Numeric:
    """One number is the correlation of two terms."""
    return corr if corr is None or np.ndim(corr) else corr + (1 - corr) * np.eye(2)
