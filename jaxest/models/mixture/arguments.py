"""Turn what a caller gives for the components of a mixture into `Components`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._types import Numeric
from jaxest.core.constraints import correlation, positive_definite
from jaxest.core.errors import ModelError
from jaxest.core.model import Model
from jaxest.extend import (
    Field,
    check_count,
    fields_of,
    is_array,
    is_tracer,
    listing,
    namespace,
    params_of,
    with_params,
)
from jaxest.models.families import MultivariateNormal, Normal
from jaxest.models.families.base import Multivariate
from jaxest.models.mixture.components import Assortment, Components, Stack
from jaxest.models.mixture.gaussian import DiagonalNormal, Gaussians, Normals
from jaxest.models.regression.model import Regression

_COVARIANCES = ("full", "tied", "diagonal", "spherical")


def as_components(
    given: Model | Sequence[Model],
    k: int | None,
    covariance: str,
    shared: str | Sequence[str],
    **counts: Any,
) -> Components:
    """`counts` are other arguments whose first axis has one entry for each component."""
    several = isinstance(given, (list, tuple))
    models: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
    for model in models:
        _check(model)
    shared = (shared,) if isinstance(shared, str) else tuple(shared)
    k = _count(k, len(models) if several else None, counts, models)
    if several and not _same_family(models):
        if shared or covariance != "full":
            raise ModelError("shared= and covariance= apply to components of one family.")
        return Assortment(components=tuple(models), k=k)

    restricted = [_restricted(model, covariance) for model in models]
    models, shared = [model for model, _ in restricted], (*shared, *restricted[0][1])
    family, names = models[0], list(params_of(models[0]))
    if unknown := [name for name in shared if name not in names]:
        raise ModelError(f"shared names {unknown[0]!r}, but the parameters are {listing(names)}.")
    if k > 1 and set(names) <= set(shared):
        raise ModelError("The components must differ in some parameter.")
    shared = tuple(name for name in names if name in shared)
    values = _stacked(models, shared) if several else _spread(family, k, shared)
    kind: type[Stack] = Normals if type(family) is Normal else Stack
    kind = Gaussians if type(family) in (MultivariateNormal, DiagonalNormal) else kind
    complete = all(value is not None for value in params_of(family).values())
    alike = k > 1 and complete and all(map(_repeats, values.values()))
    return kind(family=with_params(family, values), k=k, shared=shared, alike=alike)


def _check(model: Model) -> None:
    if not isinstance(model, Model):
        hint = f" Create one: {model.__name__}()." if isinstance(model, type) else ""
        raise ModelError(f"A component must be an instance of jx.Model, not {model!r}.{hint}")
    whole = model.defines("log_likelihood") or model.defines("log_likelihood_terms")
    if whole or not model.defines("log_prob"):
        raise ModelError(f"A component needs log_prob(row), which {type(model).__name__} lacks.")


def _count(k: int | None, listed: int | None, counts: dict[str, Any], models: list[Model]) -> int:
    found = {"k": k, "the list of models": listed}
    found |= {name: len(x) for name, x in counts.items() if np.ndim(x)}
    found = {name: count for name, count in found.items() if count is not None}
    if not found:
        fields = [(f, x) for f, x in fields_of(models[0]) if f.role == "parameter"]
        found = {f.name: len(x) for f, x in fields if np.ndim(x) > _least_rank(models[0], f)}
    if not found:
        raise ModelError("Give the number of components, as in k=2.")
    for name, count in found.items():
        check_count("The number of components" if name != "k" else "k", count)
    if len(set(found.values())) > 1:
        sizes = listing([f"{name} gives {count}" for name, count in found.items()])
        raise ModelError(f"The number of components is unclear: {sizes}.")
    return int(next(iter(found.values())))  # type: ignore[arg-type]


def _same_family(models: list[Model]) -> bool:
    """Whether the models differ only in the values of their parameters."""
    structure = lambda model: jax.tree.structure(model, is_leaf=lambda x: x is None)
    if not params_of(models[0]) or len(set(map(structure, models))) > 1:
        return False

    def agree(field: Field, a: Any, b: Any) -> bool:
        if a is b or not (is_array(a) and is_array(b)):
            return a is b or (not (is_array(a) or is_array(b)) and a == b)
        if field.role == "parameter":
            return np.shape(a) == np.shape(b)
        return not (is_tracer(a) or is_tracer(b)) and np.array_equal(a, b)

    return all(
        agree(field, a, b)
        for model in models[1:]
        for (field, a), (_, b) in zip(fields_of(models[0]), fields_of(model), strict=True)
    )


def _restricted(family: Model, covariance: str) -> tuple[Model, tuple[str, ...]]:
    """The family with this kind of covariance, and the parameter that this makes shared."""
    covariance = "diagonal" if covariance == "diag" else covariance
    if covariance not in _COVARIANCES:
        raise ModelError(f"covariance must be one of {_COVARIANCES}, not {covariance!r}.")
    if covariance == "full":
        return family, ()
    if type(family) not in (Normal, MultivariateNormal):
        raise ModelError(
            "covariance= applies to Normal and MultivariateNormal. For another family, name the "
            "parameters that the components have in common, as in shared='scale'."
        )
    if covariance == "tied":
        return family, ("scale" if type(family) is Normal else "cov",)
    if type(family) is Normal:
        return family, ()
    spherical = covariance == "spherical"
    if np.ndim(family.cov) > 2 - spherical:
        raise ModelError(
            f"With covariance={covariance!r}, cov holds variances, of shape "
            f"{'(k,)' if spherical else '(k, columns)'}, and not matrices."
        )
    return DiagonalNormal(loc=family.loc, cov=family.cov, spherical=spherical), ()


def _least_rank(family: Model, field: Field) -> int:
    """The number of axes that one component's value has at least."""
    if field.constraint in (positive_definite, correlation):
        return max(len(field.shape), 2)
    return max(len(field.shape), not field.constraint.elementwise or _is_vector(family, field.name))


def _is_vector(family: Model, name: str) -> bool:
    """Whether a parameter has an entry for each covariate or variable."""
    if isinstance(family, Regression) and name in family.coef:
        return True
    if isinstance(wrapped := vars(family).get("family"), Model):  # also in a plain model
        return _is_vector(wrapped, name)
    spherical = isinstance(family, DiagonalNormal) and family.spherical and name == "cov"
    return isinstance(family, Multivariate) and not spherical


def _repeats(value: Numeric) -> bool:
    return not is_tracer(value) and bool((np.asarray(value) == np.asarray(value)[:1]).all())


def _spread(family: Model, k: int, shared: tuple[str, ...]) -> dict[str, Array]:
    """The values for each component. One that has no axis of components serves them all."""
    values = {}
    for field, value in fields_of(family):
        if field.role != "parameter" or value is None or field.name in shared:
            continue
        extra = np.ndim(value) > _least_rank(family, field)
        if extra and len(value) != k and family.positional_fields:
            raise ModelError(f"{field.name} has values for {len(value)} components, and k is {k}.")
        if not (extra and len(value) == k):
            value = namespace().stack([value] * k)
        values[field.name] = value
    return _on_device(values)


def _stacked(models: list[Model], shared: tuple[str, ...]) -> dict[str, Array]:
    params = [params_of(model) for model in models]
    names = [name for name, x in params[0].items() if x is not None and name not in shared]
    return _on_device({name: namespace().stack([p[name] for p in params]) for name in names})


def _on_device(values: dict[str, Numeric]) -> dict[str, Array]:
    """JAX arrays, unlike NumPy's, can be indexed by a traced label."""
    return {name: x if is_tracer(x) else jax.device_put(x) for name, x in values.items()}
