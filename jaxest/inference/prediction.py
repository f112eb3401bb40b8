"""Predictions for new rows, with their uncertainty."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import take
from jaxest._runtime.code import fingerprint_of, is_built_in
from jaxest._runtime.traced import Traced
from jaxest._types import Data, RowFn, Seed, Values
from jaxest.core.data.columns import as_arrays
from jaxest.core.data.frames import as_table, collected
from jaxest.core.data.snapshot import snapshot
from jaxest.core.errors import DataError, ModelError, check_count, check_level, listing
from jaxest.core.form import Column
from jaxest.core.keys import key_data, key_for
from jaxest.core.links import t_quantile
from jaxest.core.problem import Problem
from jaxest.core.simulate import draw
from jaxest.core.tables import FitResult, Page, tidy
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, Solution, among
from jaxest.inference.derived import Derived, at_95, derive_quantity
from jaxest.inference.effects.conditional import limits_known
from jaxest.inference.effects.rows import Known, averaged, known_at, with_drawn_effects
from jaxest.inference.guards import caution, require_estimate
from jaxest.inference.new_rows import encoded_rows, own_row, own_rows
from jaxest.inference.parameter_draws import edge_draws, passes_to_draw, standard_draws
from jaxest.inference.quantity import arguments, quantity_of
from jaxest.inference.refits import first_model
from jaxest.inference.steps import free_root
from jaxest.inference.traced import Request
from jaxest.optimize.derivatives import mode_for, slopes_along

_ROWS_AT_ONCE = 64


def predict(
    fit: Fit, data: Data = None, fn: RowFn | None = None, *, marginal: bool = False
) -> Prediction:
    """The fitted model's mean response at each row of `data`.

    Args:
        fit: A fit, single or batched. Robust errors carry over.
        data: The rows to predict at, which need no response. By default, a single fit's own.
        fn: `fn(model, row)` gives an array to predict in place of `model.expected_value(row)`.
        marginal: Whether to average over the random effects at every row. By default a known
            group uses its effect, and only those of new groups are integrated out.

    Returns:
        Values and standard errors with an axis of rows, after a batch's axis.

    Raises:
        ModelError: If the model has no `expected_value`, and there is no `fn`.
        DataError: If a single fit reached no maximum, or the rows are lacking or cannot be used.

    Examples:
        >>> data = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> fit = jx.mle(jx.Regression(jx.Poisson(), "y ~ x"), data)
        >>> print(jx.predict(fit, {"x": [0, 1]}).value.round(3))
        [2. 6.]
    """
    require_estimate(fit, "predict")
    require_prediction(fit, fn, "jx.predict(fit, data, lambda model, row: ...)")
    cast = functools.partial(cast_rows, fit)
    if (data := collected(data)) is not None:
        rows = encoded_rows(fit, data, cast)
    elif fit.batched or fit.source is None or fit.source.member is not None:
        raise DataError("Give the rows to predict at: jx.predict(fit, data).")
    else:
        rows = own_rows(fit, cast)
    known = known_at(fit, data, len(jax.tree.leaves(rows)[0]), marginal)
    prediction = Prediction(limits_known(fit), rows, fn, known)
    prediction.table = snapshot(as_table(data), ())
    for text in prediction._derived.withheld_errors():
        caution(text)
    return prediction


def require_prediction(fit: Fit, fn: RowFn | None, example: str) -> None:
    """Refuse a model that has no mean, unless `fn` stands in for it."""
    if fn is None and not first_model(fit).defines("expected_value"):
        raise ModelError(
            f"{fit.layout.title} does not say what to predict. Define expected_value(row), "
            f"or pass fn, as in {example}."
        )


def cast_rows(fit: Fit, data: Any, real: Any = None) -> Any:
    """The data with one length, and with the types and row shapes that the fit read them in.

    The column `real` holds floats even so.
    """
    form = fit.problems.groups[0].pooled().form
    paths = jax.tree.flatten_with_path(jax.tree.unflatten(form.structure, range(len(form.leaves))))
    known = {path: form.leaves[k] for path, k in paths[0] if k in form.used and form.rowwise}
    known.pop((jax.tree_util.DictKey(real),), None)

    def cast(path: Any, column: Any) -> np.ndarray:
        like = known.get(path, Column(np.shape(column)[1:], float))
        if like.dtype is not float and (np.asarray(column) != np.asarray(column, like.dtype)).any():
            raise DataError(f"The model needs whole numbers in data{jax.tree_util.keystr(path)}.")
        column = np.asarray(column, like.dtype)
        if column.shape == like.shape:  # one row, or a value for them all
            return column[None]
        if column.size != len(column) * np.prod(like.shape):
            raise DataError(
                f"The rows of data{jax.tree_util.keystr(path)} have shape {column.shape[1:]}, "
                f"but the fit's had {like.shape}."
            )
        return column.reshape(len(column), *like.shape)

    with np.errstate(invalid="ignore"):
        rows = jax.tree.map_with_path(cast, as_arrays(data))
    lengths = {len(column) for column in jax.tree.leaves(rows)}
    if len(lengths - {1}) > 1 or not all(lengths) or not lengths:
        raise DataError(
            f"The data need columns of one length, but have {listing(sorted(lengths)) or 'none'}."
        )
    return jax.tree.map(lambda x: np.broadcast_to(x, (max(lengths), *x.shape[1:])), rows)


def at_row(fn: Any, model: Any, row: Any, known: Known | None = None) -> Array:
    """The prediction at one row. Random effects that are not `known` are integrated out."""
    row = own_row(model, row)
    at = lambda m: jnp.asarray(m.expected_value(row) if fn is None else fn(m, row), float)
    try:
        return averaged(at, model, known)
    except KeyError as error:
        raise DataError(
            f"The prediction reads {error}, which is not a column of the data."
        ) from None


class Prediction(FitResult):
    """The result of `jx.predict`. Each array has an axis of rows, after a batch's axis."""

    table: Any = None  # new rows as they were given, with the text that labels a plot
    _known: Known | None = None

    def __init__(self, fit: Fit, rows: Any, fn: Any, known: Known | None = None) -> None:
        self.fit, self._rows, self._request, self._known = fit, rows, Request(fn), known
        at_rows = lambda model: jax.vmap(functools.partial(at_row, fn, model))(rows, known)
        quantity = quantity_of(fit, {"row": at_rows})
        if quantity.stepwise and fn is None and is_built_in(first_model(fit)):
            quantity = quantity._replace(stepwise=False)  # their means have exact derivatives
        self._derived: Derived = derive_quantity(fit, quantity)
        self._function: Traced | None = self._trace()
        self._found: dict[float, np.ndarray] = {}
        if known is not None:  # the effects are uncertain even at known parameters
            linear, shared = self._derived.linear, (self._function, (rows, known))
            slopes = np.hstack([linear.slopes, fit.map(_by_effects, shared)])
            self._derived = dataclasses.replace(
                self._derived, linear=linear._replace(slopes=slopes)
            )

    def _trace(self) -> Traced:
        fn, layout = self._request.get(), self.fit.layout
        flat = lambda params, constants, row: at_row(
            fn, layout.build(params, constants), *row
        ).ravel()
        function = Traced.of(flat, *arguments(self.fit), take((self._rows, self._known), 0))
        self._request.confirm(function)
        return function

    def __getstate__(self) -> dict[str, Any]:
        self._limits(0.95)
        return self.__dict__ | {"_function": None}

    @property
    def value(self) -> np.ndarray:
        """The prediction at each row."""
        return self._derived.value["row"]

    @property
    def se(self) -> np.ndarray:
        """Its standard error, by the delta method."""
        return self._derived.se["row"]

    def conf_int(self, *, level: float = 0.95) -> np.ndarray:
        """Intervals for the predicted mean, which stay within the values that it can take.

        Their ends are predictions at the edge of the parameters' Wald region. In a generalised
        linear model they are the usual ones, formed on the scale of the link.

        Args:
            level: The probability that an interval covers the true mean.

        Returns:
            The shape of `value`, with a last axis of the two limits.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        return self._limits(level).reshape(*self.value.shape, 2).copy()

    def _limits(self, level: float) -> np.ndarray:
        linear = self._derived.linear
        reach = np.asarray(t_quantile(level, linear.df))[..., None]
        if level not in self._found:
            self._function = self._function or self._trace()
            se = self._derived.flat_se[..., None]
            with np.errstate(all="ignore"):
                steps = np.where(se > 0, reach * linear.root / se, 0)
            ends = self.fit.map(
                _ends, (self._function, (self._rows, self._known)), (self.fit.dense, steps)
            )
            # Where the prediction turns within the step, its ends do not bracket it.
            wald, value = self._derived.flat_conf_int(level), linear.value
            ordered = (ends[..., 0] <= value) & (value <= ends[..., 1]) & (se[..., 0] > 0)
            self._found[level] = np.where(ordered[..., None], ends, wald)
        return self._found[level]

    def prediction_interval(
        self, *, level: float = 0.95, key: Seed = None, draws: int = 10_000
    ) -> Values:
        """Intervals for a new observation at each row; a dict of them if the model draws several.

        They are quantiles of the model's own draws, each under parameters drawn from the
        likelihood. For a linear regression that gives Student's interval.

        Args:
            level: The probability that an interval holds a new observation.
            key: A JAX key or an integer seed.
            draws: The number of draws at each row.

        Returns:
            An axis of rows after a batch's, and a last axis of the two limits.

        Raises:
            DataError: If a single fit has parameters that are not identified.
            ModelError: If the model has no sampler.
        """
        check_level(level)
        check_count("draws", draws, 2)
        if not self.fit.batched and (self.fit.solution.marks == Mark.FLAT).any():
            raise DataError(
                f"Parameters that are not identified cannot be drawn. {self.fit.message}"
            )
        ranks = np.ceil(np.array([1 - level, 1 + level]) / 2 * draws).astype(int) - 1
        at_edge = (self.fit.solution.marks == Mark.EDGE).any() or None  # None compiles less
        shared = (self._rows, self._known), key_data(key), np.arange(draws), ranks, at_edge
        one = self.fit[0] if self.fit.batched else self.fit
        each, first = ((fit.dense, fit.weight_unit()) for fit in (self.fit, one))
        sampler = fingerprint_of(_quantiles, one.problems.groups[0], first, (*shared, None))
        passes = passes_to_draw(one.problems.groups[0])
        found = self.fit.map(_quantiles, (*shared, sampler), each, passes)
        usable = np.asarray(self.fit.converged) & (self.fit.solution.marks != Mark.FLAT).all(-1)
        # Without an error for the mean, a row has no interval either.
        singular = np.broadcast_to(self._derived.linear.singular, self._derived.linear.value.shape)
        rows = self.value.shape[: 1 + self.fit.batched]
        usable = usable[..., None] & ~singular.reshape(*rows, -1).any(-1)
        found = jax.tree.map(lambda x: np.where(usable.T, x.T, np.nan).T, found)
        return next(iter(found.values())) if isinstance(found, dict) and len(found) == 1 else found

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        (lower, upper), derived = np.moveaxis(self._limits(0.95), -1, 0), self._derived
        rows = [name.removeprefix("row[").removesuffix("]") for name in derived.names]
        labels: Any = range(len(rows)) if len(derived.shape.parts["row"]) == 1 else rows
        columns = {"prediction": derived.linear.value, "se": derived.flat_se}
        return tidy(labels, "row", **columns, lower=lower, upper=upper)

    def _page(self) -> Page:
        notes = [*self._derived._notes(), "The intervals are for the mean, not for a new row."]
        return Page(f"Predictions of {self.fit.layout.title}", at_95(self._columns()), notes)


def _ends(problem: Problem, each: tuple[Solution, Array], shared: tuple[Traced, Any]) -> Array:
    (solution, steps), (function, rows) = each, shared
    root = free_root(problem, solution, among(solution.marks, Mark.REGULAR, Mark.FLAT))
    steps = steps.reshape(len(jax.tree.leaves(rows)[0]), -1, steps.shape[-1])

    def ends(row: Any, steps: Array) -> Array:
        def at(k: Array, step: Array) -> Array:
            (own, known), (of_params, of_effects) = row, jnp.split(step, [root.shape[1]])
            params = problem.params(solution.free + root @ of_params)
            return function(params, problem.constants, (own, known and known.moved(of_effects)))[k]

        return jnp.stack([jax.vmap(at)(jnp.arange(len(steps)), s * steps) for s in (-1, 1)], -1)

    return jax.vmap(ends)(rows, steps).reshape(-1, 2)


def _by_effects(problem: Problem, solution: Solution, shared: tuple[Traced, Any]) -> Array:
    """The slope of each prediction along each error of its row's effects."""
    (function, rows), params = shared, problem.layout.unravel(solution.values)

    def slopes(row: Any, known: Known) -> Array:
        at = lambda step: function(params, problem.constants, (row, known.moved(step)))
        size = len(known.mode)
        return slopes_along(at, jnp.zeros(size), jnp.eye(size), mode_for(function.operations))

    return jax.vmap(slopes)(*rows).reshape(-1, rows[1].mode.shape[1])


def _quantiles(problem: Problem, each: tuple[Solution, Array], shared: tuple[Any, ...]) -> Any:
    (solution, unit), (rows, key, numbers, ranks, at_edge, _) = each, shared
    root = free_root(problem, solution, solution.marks == Mark.REGULAR)
    moves = standard_draws(problem, solution, unit, key_for(key, 0, 0), len(numbers)) @ root.T
    if at_edge is not None:
        moves += edge_draws(problem, solution, unit, key_for(key, 1, 0), len(numbers))

    def quantiles(row: Any) -> Any:
        def one(number: Array) -> Any:
            model = problem.model(problem.params(solution.free + moves[number]))
            model = with_drawn_effects(model, row[1], key_for(key, number, 2))
            design = take(own_row(model, row[0]), None)
            drawn = draw(model, key_for(key, number, 1), 1, design)
            if isinstance(drawn, dict) and isinstance(design, dict):
                drawn = {name: x for name, x in drawn.items() if x is not design.get(name)}
            return take(drawn, 0)

        pick = lambda x: jnp.moveaxis(jnp.sort(x.astype(float), 0)[ranks], 0, -1)
        return jax.tree.map(pick, jax.vmap(one)(numbers))

    return lax.map(quantiles, rows, batch_size=_ROWS_AT_ONCE)
