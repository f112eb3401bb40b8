"""Estimates of functions of a model, with delta-method errors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._runtime.tracing import is_tracer, namespace, tracing
from jaxest._types import Targets, Values
from jaxest.core.constraints import Constraint
from jaxest.core.errors import listing
from jaxest.core.labels import Labels, labels_field
from jaxest.core.links import against_zero, wald_interval
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate import sandwich
from jaxest.estimate.fit import Fit
from jaxest.inference import steps
from jaxest.inference.guards import caution, require_estimate
from jaxest.inference.quantity import Linear, Quantity, Shape, linearise, quantity_of


def derive(fit: Fit, fn: Targets, *, constraint: Constraint | None = None) -> Derived:
    """The maximum likelihood estimate of a function of the model, with its standard error.

    Args:
        fit: A fit, single or batched. Robust errors carry over.
        fn: A function of the model that returns a number, an array or a dict of them. A
            parameter's name, or a list or dict of names and functions, works too.
        constraint: The range of the result, such as `jx.positive`. Intervals then stay inside it.

    Returns:
        The value and its delta-method error, each with the shape of the function's result.
        Where the function moves in large steps, the error is NaN, with an `EstimationWarning`.

    Raises:
        DataError: If a single fit reached no maximum, or a name is unknown.
        ModelError: If the function reads a random effect, or JAX cannot differentiate it.
        ValueError: If the value lies outside `constraint`.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> mean = jx.derive(fit, lambda m: 1 / m.rate)
        >>> print(round(mean.value, 3), round(mean.se, 3))
        2.0 1.0
    """
    require_estimate(fit, "derive", traceable=True)
    derived = derive_quantity(fit, quantity_of(fit, fn), constraint)
    for text in () if tracing() else derived.withheld_errors():
        caution(text)
    return derived


def derive_quantity(fit: Fit, quantity: Quantity, constraint: Constraint | None = None) -> Derived:
    """`derive`, without its checks and warnings."""
    shape, linear = quantity.shape, linearise(fit, quantity)
    if constraint is not None:
        lower, upper = constraint.bounds(shape.lower.shape)
        value = linear.value
        if not is_tracer(value) and ((value < lower) | (value > upper)).any():
            raise ValueError(f"The constraint says that the result is {constraint}, but it is not.")
        shape = dataclasses.replace(shape, lower=lower, upper=upper)
    return Derived(linear, shape, fit.errors, fit.labels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derived(Result):
    """The result of `jx.derive`: a function of the parameters, with delta-method errors.

    `value` and `se` have the shape of the function's result, after a batch's axis.
    """

    linear: Linear
    shape: Shape = dataclasses.field(metadata={"static": True})
    errors: str = dataclasses.field(metadata={"static": True})
    labels: Labels | None = labels_field()
    title: str = dataclasses.field(default="Derived quantities", metadata={"static": True})

    @property
    def value(self) -> Any:
        """The function at the estimate."""
        return self.shape.restore(self.linear.value)

    @property
    def flat_se(self) -> Any:
        return namespace().sqrt((self.linear.root**2).sum(-1))

    @property
    def se(self) -> Any:
        """The standard error. It is NaN if it depends on a parameter that has none."""
        return self.shape.restore(self.flat_se)

    @property
    def names(self) -> list[str]:
        """The name of each element, which labels `cov`."""
        return self.shape.names

    @property
    def cov(self) -> Any:
        """The covariance of the q elements in `names`: (q, q), after a batch's axis."""
        root = self.linear.root
        return root @ namespace().swapaxes(root, -1, -2)

    def flat_conf_int(self, level: float) -> Any:
        """`conf_int` at this `level` as one array: (elements, 2), after a batch's axis."""
        bounds = self.shape.lower, self.shape.upper
        return wald_interval(self.linear.value, self.flat_se, level, *bounds, self.linear.df)

    def conf_int(self, *, level: float = 0.95) -> Values:
        """Wald intervals. `jx.profile` is the better choice where the likelihood is skewed.

        Args:
            level: The probability that an interval covers the true value.

        Returns:
            The shape of `value`, with a last axis of the two limits.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        return self.shape.restore(self.flat_conf_int(level), 1)

    def __repr__(self) -> str:
        return "Derived(traced)" if is_tracer(self.linear.value) else self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        lower, upper = np.moveaxis(self.flat_conf_int(0.95), -1, 0)
        columns = {"estimate": self.linear.value, "se": self.flat_se}
        rest = self.shape.lower, self.shape.upper, self.linear.df
        columns["z"], columns["p"] = against_zero(self.linear.value, self.flat_se, *rest)
        return tidy(self.names, "quantity", **columns, lower=lower, upper=upper)

    def withheld_errors(self) -> list[str]:
        """Sentences on the errors that are NaN although the fit itself may be regular."""
        linear, texts = self.linear, []
        for lost, why in ((linear.coarse, steps.WITHHELD), (linear.singular, sandwich.WITHHELD)):
            lost = np.atleast_2d(lost & ~np.isnan(linear.value)).any(0)
            if names := [self.names[k] for k in np.flatnonzero(lost)]:
                texts.append(f"No error is given for {listing(names, 8)}: {why}")
        return texts

    def _notes(self) -> list[str]:
        notes = [f"Standard errors by the delta method, from {self.errors}."]
        if np.any(self.linear.limited):
            notes.append(
                "A quantity that depends on a parameter on a boundary has no Wald error. "
                "jx.profile gives its interval."
            )
        if np.any(self.linear.flat):
            notes.append(
                "A quantity that moves along a flat direction of the likelihood is not "
                "identified: its estimate is arbitrary, and it has no error."
            )
        return notes + self.withheld_errors()

    def _page(self) -> Page:
        return Page(self.title, at_95(self._columns()), self._notes())


def at_95(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table with its limits headed for reading."""
    return {f"95% {k}" if k in ("lower", "upper") else k: x for k, x in table.items()}
