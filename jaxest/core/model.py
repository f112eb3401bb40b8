"""The base class of every model, and the markers for its fields."""

import annotationlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxest._runtime.kernels import call_current
from jaxest._runtime.tracing import is_array, is_tracer
from jaxest._types import Data, Key, Numeric, Row, Stats
from jaxest.core.annotations import is_integer_array, is_setting, resolved
from jaxest.core.by_value import carry_fields
from jaxest.core.constraints import Constraint, Interval, real
from jaxest.core.data.columns import as_arrays
from jaxest.core.errors import ModelError
from jaxest.core.latent.domains import Domain
from jaxest.core.latent.marginal import has_latent, marginal_log_prob
lazy from jaxest.core.data.preparation import has_own_preparation
lazy from jaxest.core.effects.fields import effects_of
lazy from jaxest.core.effects.likelihood import marginal_log_likelihood

_CLASS_SETTINGS = (
    "accepts_missing",
    "default_restarts",
    "support_bounds",
    "positional_fields",
    "unimodal",
)


def _as_value(value: Any, promote: bool = True) -> Any:
    """Numbers and arrays of them as arrays; models, functions and the like as they are."""
    if is_tracer(value) or value is None or isinstance(value, (eqx.Module, str)):
        return value
    if isinstance(value, numbers.Real):
        return np.float64(value) if promote else np.asarray(value)[()]
    if isinstance(value, (list, tuple)):
        numeric = lambda x: isinstance(x, numbers.Real) or hasattr(x, "__array__")
        leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, eqx.Module))
        if not (leaves and all(map(numeric, leaves))):
            return value
        try:
            value = jnp.asarray(value) if any(map(is_tracer, leaves)) else np.asarray(value)
        except ValueError:  # arrays of different shapes, such as a network's layers
            return type(value)(_as_value(x, promote) for x in value)
    elif not hasattr(value, "__array__"):
        return value
    if not isinstance(value, jax.Array):
        value = np.asarray(value)
        if value.dtype.kind not in "biuf":
            return value
    return jnp.asarray(value, float if promote or value.dtype.kind == "f" else None)


def _as_constant(value: Any) -> Any:
    return _as_value(value, promote=False)


def _as_shaped(shape: tuple[int, ...], value: Any) -> Any:
    """`value`, broadcast to a declared shape if it can be. A fit refuses any other."""
    value = _as_value(value)
    if not is_array(value) or value.ndim > len(shape):
        return value
    fits = all(own in (1, n) for own, n in zip(value.shape[::-1], shape[::-1], strict=False))
    return jnp.broadcast_to(value, shape) if fits else value


def param(
    constraint: Constraint = real, *, shape: int | Sequence[int] = (), default: Numeric = None
) -> Any:
    """Declare a parameter. Left out at construction it is unset, and a fit finds its start.

    Args:
        constraint: The values that it may take, such as `jx.positive`.
        shape: Its shape, to which any value or start is broadcast. By default it has the shape of
            its value, and is a scalar if it has none.
        default: Its value if none is given.

    Returns:
        A dataclass field, to assign in the body of a model's class.

    Raises:
        ModelError: If `constraint` is not a `Constraint`.
    """
    if not isinstance(constraint, Constraint):
        raise ModelError(
            f"jx.param takes a constraint such as jx.positive, not {constraint!r}. "
            "Give a starting value to the constructor, or as default=."
        )
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    metadata = {"constraint": constraint, "shape": shape}
    convert = functools.partial(_as_shaped, shape) if shape else _as_value
    return eqx.field(converter=convert, default_factory=lambda: default, metadata=metadata)


def const(**options: Any) -> Any:
    """Declare constant data that is not estimated.

    Args:
        **options: For `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field, to assign in the body of a model's class.
    """
    return eqx.field(converter=_as_constant, metadata={"constant": True}, **options)


def inner(**options: Any) -> Any:
    """Declare a nested model whose parameters keep their own names, with no prefix.

    Args:
        **options: For `dataclasses.field`, such as `default_factory`.

    Returns:
        A dataclass field, to assign in the body of a model's class.
    """
    return eqx.field(metadata={"unprefixed": True}, **options)


def _marks(annotation: Any) -> dict[str, Any]:
    """What a field is that has only its annotation to say so."""
    if is_setting(annotation):
        return {"static": True, "converter": _as_setting}
    if is_integer_array(annotation):
        return {"constant": True, "converter": _as_constant}
    return {"converter": _as_value}


def _as_setting(value: Any) -> Any:
    plain = value.tolist() if is_array(value) and not is_tracer(value) else value
    return tuple(plain) if is_array(value) and isinstance(plain, list) else plain


class Model(eqx.Module):
    """A statistical model: an equinox module whose numeric fields are its parameters.

    Define `log_prob`, or `log_likelihood` if the rows are not independent. Every other method
    is an optional hook, which enables what its docstring says. Calling a hook that has no default
    raises `ModelError`. Hooks are traced by JAX unless they say otherwise.

    Attributes:
        accepts_missing: Whether NaN in the data reaches the model and means a missing value.
        default_restarts: How many starts a fit tries if parameters are unset.
        discrete: Whether the response is a whole number; None if the model does not say.
        support_bounds: Limits that hold the response whatever the parameters are.
        positional_fields: Whether the fields of this very class may be given by position.
        unimodal: Whether the likelihood is known never to have a second maximum, so that a fit
            need not search. A subclass does not inherit it.

    Examples:
        >>> class Waiting(jx.Model):
        ...     rate: jax.Array = jx.param(jx.positive)
        ...
        ...     def log_prob(self, x):
        ...         return jnp.log(self.rate) - self.rate * x
        >>> print(round(jx.mle(Waiting(), [1.0, 3.0]).params["rate"], 3))
        0.5
    """

    accepts_missing: ClassVar[bool] = False
    default_restarts: ClassVar[int] = 1
    discrete: ClassVar[bool | None] = None
    support_bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    positional_fields: ClassVar[bool] = False
    unimodal: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.unimodal = cls.__dict__.get("unimodal", False)
        inherited = getattr(cls, "__dataclass_fields__", {})
        # An annotation may name what is defined only later, or only for a type checker.
        annotations = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        cls.__annotations__ = dict(annotations)
        for name, annotation in annotations.items():
            if "ClassVar" in str(annotation) or "AbstractVar" in str(annotation):
                continue
            if name in _CLASS_SETTINGS and name in cls.__dict__:
                del cls.__annotations__[name]  # a setting of the class, not a field
                continue
            field = cls.__dict__.get(name, dataclasses.MISSING)
            if not isinstance(field, dataclasses.Field):
                field = dataclasses.field(default=field)
                if name in inherited:  # annotating a field again must not drop its constraint
                    field.metadata = inherited[name].metadata
                    if field.default is dataclasses.MISSING:
                        field.default = inherited[name].default
                        field.default_factory = inherited[name].default_factory
            if not field.metadata.keys() & {"constraint", "constant", "unprefixed", "static"}:
                field.metadata = {**_marks(resolved(annotation, cls)), **field.metadata}
            if field.default.__hash__ is None:  # dataclasses refuse an array as a default
                field.default_factory = lambda value=field.default: value
                field.default = dataclasses.MISSING
            if field.kw_only is dataclasses.MISSING:
                field.kw_only = not cls.__dict__.get("positional_fields", False)
            setattr(cls, name, field)
        carry_fields(cls)

    def __getattribute__(self, name: str) -> Any:
        # Equinox makes a pytree of each bound method, which takes longer than a small fit.
        plain = name in ("defines", "prepare_data", "random_effects", "replace")
        return (object if plain else eqx.Module).__getattribute__(self, name)

    @property
    def revises_start(self) -> bool:
        """Whether `start` may replace set values too, as where components begin identical."""
        return False

    def defines(self, method: str) -> bool:
        """Whether the model has the hook named `method`.

        Override it where that depends on a part of the model, as it does for a wrapper.
        """
        return overrides(self, method) or (method == "log_prob" and has_latent(self))

    def _lacks(self, method: str) -> ModelError:
        return ModelError(f"{type(self).__name__} does not define {method}.")

    def log_prob(self, row: Row) -> Array:
        """The log density of one `row`, a scalar. By default `complete_log_prob` summed over z."""
        if self.defines("complete_log_prob") or self.defines("latent"):
            return marginal_log_prob(self, row)
        raise self._lacks("log_prob(row) or log_likelihood(data)")

    def log_prob_at_logit(self, logit: ArrayLike, row: Row) -> Array:
        """`log_prob(row)` at `p = sigmoid(logit)`, whatever the model's own `p` is.

        A `Regression` on `p` uses it to keep the digits of a probability near 0 or 1.
        """
        raise self._lacks("log_prob_at_logit(logit, row)")

    def log_prob_at_log(self, log_rate: ArrayLike, row: Row) -> Array:
        """`log_prob(row)` at `rate = exp(log_rate)`, whatever the model's own `rate` is.

        A `Regression` on `rate` with the log link uses it, so that no rate underflows.
        """
        raise self._lacks("log_prob_at_log(log_rate, row)")

    def log_likelihood(self, data: Data) -> Array:
        """The log-likelihood of the whole `data`, a scalar. By default the sum of `log_prob`.

        Random effects are integrated out. Override it if rows are dependent in another way, or have
        parameters of their own.
        """
        if effects_of(self):
            return marginal_log_likelihood(self, data)
        # Our own preparation, such as a formula's, may be repeated. The user's may not.
        model, data = (self, data) if has_own_preparation(self) else self.prepare_data(data)
        return jnp.asarray(call_current(_total, model, as_arrays(data)))

    def log_likelihood_terms(self, data: Data) -> Array:
        """A term for each step of dependent `data`, (steps,), for the total and robust errors."""
        raise self._lacks("log_likelihood_terms(data)")

    def expected_stats(self, row: Row) -> Stats:
        """The E-step for one `row`: a pytree of statistics, which `jx.em` sums over the rows."""
        raise self._lacks("expected_stats(row) or e_step(data)")

    def e_step(self, data: Data) -> Stats:
        """The E-step for the whole `data`, in place of `expected_stats`: a pytree for `m_step`."""
        raise self._lacks("e_step(data)")

    def block_stats(self, rows: Data, weights: Array) -> tuple[Array, Stats]:
        """The sums of `log_prob` and `expected_stats` over `rows`, with `weights` of shape (rows,).

        Define it only where matrix products do this faster than the rows one by one.
        """
        raise self._lacks("block_stats(rows, weights)")

    def m_step(self, stats: Stats) -> Self:
        """The M-step: the next model, given the `stats` of the E-step."""
        raise self._lacks("m_step(stats)")

    def expected_log_likelihood(self, stats: Stats) -> Array:
        """Q, a scalar, from the E-step's `stats`. `jx.em` maximises it in place of `m_step`."""
        raise self._lacks("expected_log_likelihood(stats)")

    def complete_log_prob(self, row: Row, z: Array) -> Array:
        """The joint log density of one `row` and one value `z` of its latent variable, a scalar."""
        raise self._lacks("complete_log_prob(row, z)")

    def latent(self, row: Row) -> Domain:
        """The values that `row` allows for z: a `jx.Finite`, `jx.Count` or `jx.Continuous`."""
        raise self._lacks("latent(row)")

    def sample(self, key: Key, row: Row = None) -> Row:
        """Draw one row with a JAX `key`. `row` supplies covariates, and a drawn dict joins them."""
        raise self._lacks("sample(key, row=None) or sample_data(key, design)")

    def sample_data(self, key: Key, design: Data) -> Data:
        """Draw a dataset of dependent rows with a JAX `key`. `design` is a dataset or a length."""
        raise self._lacks("sample_data(key, design)")

    def start(self, data: Data, key: Key) -> Self:
        """A model with starting values for the unset parameters.

        Args:
            data: The dataset; of independent rows, up to 2,048 drawn in proportion to weight.
            key: A JAX key. Each restart has its own.
        """
        return self

    def in_support(self, row: Row) -> Array:
        """Whether `row` is possible under some parameters. A row that is not is a `DataError`."""
        return jnp.array(True)

    def log_cdf(self, x: Array) -> Array:
        """log P(X <= `x`), with the shape of `x`, for censoring and truncation."""
        raise self._lacks("log_cdf(x)")

    def log_sf(self, x: Array) -> Array:
        """log P(X > `x`), with the shape of `x`, for censoring and truncation."""
        raise self._lacks("log_sf(x)")

    def expected_value(self, row: Row = None) -> Array:
        """The mean response, given the covariates in `row`. `jx.predict` uses it by default."""
        raise self._lacks("expected_value(row=None)")

    def typical(self) -> Row:
        """A value of high density, shaped like a draw. By default it is `expected_value()`.

        A conjugate update evaluates the evidence there, so it must exist where the mean does not.
        """
        return self.expected_value()

    def support_constraint(self) -> Constraint:
        """The range of an effect that follows this distribution. By default, `support_bounds`."""
        return Interval(*map(float, self.support_bounds))

    def from_normal(self, z: Array) -> Array:
        """The value that standard normal `z` stands for, so that the values have this distribution.

        An effect that follows the model is then integrated in `z`, which stays accurate where its
        variance vanishes.
        """
        raise self._lacks("from_normal(z)")

    def random_effects(self) -> Mapping[str, Any]:
        """The `Effect` of each field that holds one; by default those that `jx.effect` and
        `jx.process` declare. It runs untraced."""
        fields = self.__dataclass_fields__.items()
        return {name: x.metadata["effect"] for name, x in fields if "effect" in x.metadata}

    def location_coefficients(self) -> str:
        """The name of the parameter that `reml=True` integrates out. It runs untraced."""
        raise self._lacks("location_coefficients()")

    def canonical(self, like: Self | None = None) -> Self:
        """The same distribution with its labels in a standard order, or in that of `like`."""
        return self

    def describe_collapse(self, name: str, index: tuple[int, ...], data: Data) -> str | None:
        """A sentence on what it means that an element makes the likelihood unbounded; or None.

        Args:
            name: The parameter.
            index: The element's position in it.
            data: The dataset. It is not traced.
        """
        return None

    def describe_support(self) -> str | None:
        """What `in_support` requires, for error messages: 'a count', say. It runs untraced."""
        return None

    def element_labels(self) -> Mapping[str, Sequence[Any]]:
        """Labels for the last axis of parameters, by name, for summaries. It runs untraced.

        A tuple of such sequences labels every axis.
        """
        return {}

    def response_values(self, data: Data) -> Data:
        """The columns of prepared `data` that the likelihood is a density of; None if unknown.

        A censored value is NaN. It runs untraced, and comparisons of models require it to agree.
        """
        return None

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        """The model and the data that a fit should use, given `data` as the caller passed them.

        It runs untraced, before a fit, a prediction or a simulation.
        """
        return self, data

    def reserve_columns(self, names: frozenset[str]) -> Self:
        """The model, told that the columns `names` are weights, limits or another's response.

        It runs untraced, before `prepare_data`. Define it if the model takes every column that it
        is not told to leave, as the "." of a formula does.
        """
        return self

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        """This unprepared model, with a structure that serves every dataset of a batch.

        It runs untraced, and only if `prepare_data` gave the datasets models that differ in a
        setting, such as the number of categories. `versions` holds one of each kind. Every dataset
        is then prepared again, by the result.
        """
        return self

    def has_learned(self) -> bool:
        """Whether the model holds numbers from earlier data that `prepare_data` applies to new.

        A formula's centres are such. Each model of a batch then prepares its own dataset.
        """
        return False

    def replace(self, **fields: Any) -> Self:
        """A copy with these `fields` changed.

        Raises:
            ModelError: If the model has no such field.
        """
        unknown = fields.keys() - self.__dataclass_fields__.keys()
        if unknown:
            raise ModelError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        copy = object.__new__(type(self))
        for name, field in self.__dataclass_fields__.items():
            if name in fields:
                convert = field.metadata.get("converter", lambda value: value)
                object.__setattr__(copy, name, convert(fields[name]))
            elif name in self.__dict__:
                object.__setattr__(copy, name, self.__dict__[name])
        return copy


def overrides(node: object, method: str) -> bool:
    """Whether `node` is a model whose own class, and not a part of it, has this hook."""
    return isinstance(node, Model) and getattr(type(node), method) is not getattr(Model, method)


def has_shortcut(family: Model, hook: str) -> bool:
    """Whether `family` has this `hook` in place of `log_prob`, which no subclass has changed."""
    nearest = next(c for c in type(family).__mro__ if vars(c).keys() & {hook, "log_prob"})
    return hook in vars(nearest) and family.defines(hook)


def _total(model: Model, data: Data) -> Array:
    if model.defines("log_likelihood_terms"):
        return jnp.sum(model.log_likelihood_terms(data))
    return jnp.sum(jax.vmap(model.log_prob)(data))
