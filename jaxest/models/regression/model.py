"""Any parameters of any family, linked to covariates."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Data, Key, Numeric, Row, Stats, Table
from jaxest.core.constraints import real
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import Model, const, inner
from jaxest.extend import (
    as_table,
    check_indexes,
    fields_of,
    has_shortcut,
    listing,
    namespace,
    params_of,
    pooled,
    shape_of,
)
from jaxest.models.families import Categorical, Gumbel, Logistic, LogNormal, Normal
from jaxest.models.families.trials import check_codes
from jaxest.models.regression import formula as formulas
from jaxest.models.regression.bars import separate
from jaxest.models.regression.formula import Encoding
from jaxest.models.regression.links import LINKS, Link, choose_link
from jaxest.models.regression.predictor import Predictor, solve_normal_equations
from jaxest.models.regression.starts import starting
from jaxest.models.regression.varying import Varying, varying_of
from jaxest.models.wrapper import (
    Response,
    Wrapper,
    applies_last,
    check_family,
    given,
    innermost,
    per_row,
    with_fields,
)

_MAIN = ("loc", "mean", "rate", "p", "probs", "scale")  # what a formula explains by default
_LINKED = "linked"  # stands in the family for a parameter, so that it is not estimated


class Regression(Wrapper):
    """A family whose parameters depend on covariates: `Regression(Poisson(), "y", rate="x")`.

    The coefficients take the name of their parameter, and the other parameters keep theirs.
    `link`, `offset`, `exposure`, `intercept` and `coef` may be dicts by parameter.

    Args:
        family: Any model of one row, such as `Bernoulli()` or `Censored(Weibull())`.
        response: The response's column, "y" by default. Or a formula, "y ~ x + C(group)", for
            the family's only parameter, or its first of loc, mean, rate, p, probs and scale.
        formula: That formula, by keyword.
        link: "identity", "log", "logit", "probit", "cloglog", "inverse", "softmax" or a `Link`.
            By default it follows from the parameter's constraint.
        offset: A column to add to the linear predictor.
        exposure: A column whose logarithm to add.
        intercept: Whether to add one. By default plain columns get one, and a matrix does not.
        coef: The coefficients, to simulate from or to start at. As a dict, it also takes those of
            random terms, such as "g.sd" and "g.corr".
        **covariates: For a parameter, a column, a matrix column, a list of columns or a formula
            "~ x + z + (1 | g)". For a constant of the family, such as a binomial's `n`, its column.

    Raises:
        ModelError: If no parameter has covariates, or a name or a link is unknown.

    Examples:
        >>> data = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> fit = jx.mle(jx.Regression(jx.Poisson(), "y ~ x"), data)
        >>> print(fit.params["rate"].round(3))
        [0.693 1.099]
    """

    coef: dict[str, Any] = eqx.field(
        default_factory=dict, metadata={"constraint": real, **inner().metadata}
    )
    predictors: tuple[Predictor, ...] = eqx.field(static=True, default=())
    constants: tuple[tuple[str, str], ...] = eqx.field(static=True, default=())
    outcome: Encoding | None = eqx.field(static=True, default=None)  # of a response like log(y)
    learned: Any = const(default=None)  # each formula's centres and knots, by parameter
    varying: dict[str, Varying] | None = inner(default=None)  # the random terms, by factor

    def __init__(
        self,
        family: Model,
        response: str | Sequence[str] | None = None,
        *,
        formula: str | None = None,
        link: str | Link | Mapping[str, str | Link] | None = None,
        offset: str | Mapping[str, str] | None = None,
        exposure: str | Mapping[str, str] | None = None,
        intercept: bool | Mapping[str, bool] | None = None,
        coef: Numeric = None,
        **covariates: str | Sequence[str],
    ) -> None:
        check_family(family, "Regression")
        if isinstance(response, str) and "~" in response:
            formula, response = response, None
        fields = {field.name: (field, leaf) for field, leaf in fields_of(family)}
        parameters = list(params_of(family))
        if formula is not None:
            main = _main(parameters, "The formula")
            if main in covariates:
                raise ModelError(f"Both the formula and {main}= give covariates for {main}.")
            covariates = {main: formula if "~" in formula else f"~ {formula}", **covariates}
        for name, columns in covariates.items():
            _check_columns(name, columns, fields, parameters)
        linked = [name for name in covariates if name in parameters]
        if not linked:
            raise ModelError(
                f"Link at least one of {listing(parameters)} to covariates: name='column', "
                "a list of columns, or a formula."
            )
        spreads = {}
        if isinstance(coef, Mapping):
            spreads = {k: x for k, x in coef.items() if k not in linked and "." in k}
            coef = {k: x for k, x in coef.items() if k not in spreads}
        links, offsets, exposures, coefs = (
            _by_parameter(value, linked, option)
            for value, option in ((link, "link"), (offset, "offset"), (exposure, "exposure"),
                                  (coef, "coef"))
        )  # fmt: skip
        each = intercept if isinstance(intercept, Mapping) else dict.fromkeys(linked, intercept)
        intercepts = _by_parameter(each, linked, "intercept")

        predictors, bars = [], {}
        for name in linked:
            (field, leaf), columns = fields[name], covariates[name]
            if not isinstance(columns, str):
                columns = tuple(columns)
            elif "~" in columns:
                left, right = (side.strip() for side in columns.split("~", 1))
                if left and response not in (None, left.strip("`")):
                    raise ModelError(f"The response cannot be both {response!r} and {left!r}.")
                response = response or left.strip("`") or None
                right, bars[name] = separate(right)
                columns = f"~ {right}" + " - 1" * (intercepts.get(name) is False)
            predictors.append(
                Predictor(
                    name, field.constraint, field.shape if leaf is None else np.shape(leaf),
                    choose_link(links.get(name), field.constraint), columns,
                    intercepts.get(name), offsets.get(name), exposures.get(name),
                )
            )  # fmt: skip
        self.family = with_fields(family, dict.fromkeys(linked, _LINKED))
        self.response = tuple(response) if isinstance(response, list) else response
        self.predictors = tuple(predictors)
        self.constants = tuple((n, str(c)) for n, c in covariates.items() if n not in linked)
        as_array = lambda x: None if x is None else jax.device_put(namespace().asarray(x, float))
        self.outcome = self.learned = None
        self.varying = varying_of({p: bars.get(p.name, ()) for p in predictors}, spreads) or None
        self.coef = {name: as_array(coefs.get(name)) for name in linked}

    @property
    def unimodal(self) -> bool:  # type: ignore[override]
        """With a log-concave error, the log-likelihood is concave in coef / scale and 1 / scale."""
        linear = all(x.name == "loc" and x.link == choose_link(None, real) for x in self.predictors)
        return linear and type(self.family) in (Normal, LogNormal, Logistic, Gumbel)

    @property
    def accepts_missing(self) -> bool:  # type: ignore[override]
        return self.family.accepts_missing

    def defines(self, method: str) -> bool:
        if method in ("expected_stats", "m_step"):
            family = self.family.family if applies_last(self.family) else self.family
            linked = [(p.name, p.link) for p in self.predictors]
            linear = type(family) is Normal and linked == [("loc", LINKS["identity"])]
            return linear and not self.varying
        return method != "canonical" and super().defines(method)

    def linear_predictors(self, row: Row) -> dict[str, Array]:
        """Each linked parameter at this `row`, by name, on the scale of its link."""
        linear = {p.name: p.linear(self.coef[p.name], row) for p in self.predictors}
        for part in self._parts.values():
            name = part.predictor.name
            if jnp.ndim(linear[name]) and not part.predictor.shape:
                raise ModelError(
                    f"{name} is a vector, so its random terms need its length. Give the family a "
                    f"value for {name}."
                )
            linear[name] += part.linear(row)
        return linear

    @property
    def _parts(self) -> Mapping[str, Varying]:
        return self.varying or {}

    def location_coefficients(self) -> str:
        return _main(list(self.coef), "reml=True")

    def _values(self, linear: Mapping[str, Array]) -> dict[str, Array]:
        return {p.name: p.link.inverse(linear[p.name]) for p in self.predictors}

    def _family_at(self, values: Mapping[str, Any], row: Row) -> Model:
        constants = {name: per_row(column, row) for name, column in self.constants}
        return with_fields(self.family, {**values, **constants})

    def given(self, row: Row) -> Model:
        return given(self._family_at(self._values(self.linear_predictors(row)), row), row)

    def log_prob(self, row: Row) -> Array:
        return self._log_prob_of(self.read(row), row)

    def _log_prob_of(self, response: Row, row: Row) -> Array:
        linear = self.linear_predictors(row)
        values = self._values(linear)
        family, first = given(self._family_at(values, row), row), self.predictors[0]
        # A probability that has rounded to one no longer tells how likely a failure is.
        if first.name == "p" and first.link.logit and has_shortcut(family, "log_prob_at_logit"):
            density = family.log_prob_at_logit(first.link.logit(linear["p"]), response)
        elif (first.name, first.link) == ("rate", LINKS["log"]) and has_shortcut(
            family, "log_prob_at_log"
        ):
            density = family.log_prob_at_log(linear["rate"], response)
        else:
            density = family.log_prob(response)
        for predictor in self.predictors:
            if (inside := predictor.admits(values[predictor.name])) is not True:
                density = jnp.where(inside, density, -jnp.inf)
        return density

    def in_support(self, row: Row) -> Array:
        valid = jnp.all(self.given(row).in_support(self.read(row)))
        for predictor in self.predictors:
            if predictor.exposure:
                valid &= row[predictor.exposure] >= 0
            if self.accepts_missing:  # a missing response, but never a missing covariate
                valid &= ~jnp.isnan(predictor.covariates(row) + predictor.shift(row)).any()
        return valid

    def describe_support(self) -> str | None:
        needs = self.family.describe_support()
        if needs and isinstance(self.response, str):
            needs += f", in column {self.response!r}"
        if any(predictor.exposure for predictor in self.predictors):
            needs = f"{needs or 'valid'}, with an exposure that is not negative"
        return needs

    def sample(self, key: Key, row: Row = None) -> Row:
        family = self.given(row)
        if isinstance(family, Wrapper):
            return self.write(family.response_sample(key), row)
        return self.write(family.sample(key, self._family_row(row)), row)

    def expected_value(self, row: Row = None) -> Array:
        return self.given(row).expected_value(self._family_row(row))

    def log_cdf(self, x: Array) -> Array:
        raise ModelError("A regression's tails depend on the row: model.given(row).log_cdf(x).")

    def log_sf(self, x: Array) -> Array:
        raise ModelError("A regression's tails depend on the row: model.given(row).log_sf(x).")

    def _family_row(self, row: Row) -> Row:
        """What the family sees of a row whose response may be absent: a binomial's trials, say."""
        if isinstance(self.response, tuple):
            return tuple(row.get(name, 0.0) for name in self.response)
        return row

    def expected_stats(self, row: Row) -> Stats:
        return self.normal_stats(row, lambda family: family.log_prob(self.read(row)))

    def normal_stats(self, row: Row, log_prob: Callable[[Model], Array]) -> tuple[Array, ...]:
        """The E-step of a linear regression for a `row` whose likelihood is `log_prob(family)`.

        By Fisher's identity the scores give the mean residual and its mean square, censored or not.
        """
        loc, scale = self.linear_predictors(row)["loc"], innermost(self).scale
        at = lambda t: given(self._family_at({"loc": loc + t[0], "scale": scale + t[1]}, row), row)
        score = jax.jacfwd(lambda t: log_prob(at(t)))(jnp.zeros(2)) * scale
        x = self.predictors[0].covariates(row)
        return jnp.ones(()), jnp.outer(x, x), x * score[0] * scale, (score[1] + 1) * scale**2

    def m_step(self, stats: tuple[Array, ...]) -> Self:
        count, gram, moments, squares = stats
        step = solve_normal_equations(gram, moments)
        scale = jnp.sqrt(jnp.maximum(squares - step @ moments, 0) / count)
        family = with_fields(self.family, {"scale": scale})
        return self.replace(family=family, coef={"loc": self.coef["loc"] + step})

    def element_labels(self) -> Mapping[str, Sequence[str]]:
        labels: dict[str, Sequence[Any]] = {p.name: p.labels for p in self.predictors}
        for name, part in self._parts.items():
            labels |= {f"{name}.{field}": x for field, x in part.element_labels().items()}
        return {name: x for name, x in {**self.family.element_labels(), **labels}.items() if x}

    def roles(self, table: Table, name: Response = None) -> set[Any]:
        names = super().roles(table, name)
        computed = [x for name in names if _is_computed(name) for x in _read_by(name, table)]
        shifts = [column for p in self.predictors for column in (p.offset, p.exposure)]
        groups = [column for part in self._parts.values() for column in part.by]
        return {*names, *computed, *shifts, *groups, *dict(self.constants).values()}

    def reserve_columns(self, names: frozenset[str]) -> Self:
        """The model, with these columns left out of the '.' in its formulas."""
        return _with_predictors(self, [p.reserving(names) for p in self.predictors])

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        """The model with the levels of all these prepared versions, and nothing else of theirs."""
        predictors = [
            dataclasses.replace(p, encoding=formulas.pooled([x.encoding for x in each]))
            if p.is_formula and not p.labels else p
            for p, *each in zip(self.predictors, *(x.predictors for x in versions), strict=True)
        ]  # fmt: skip
        family = pooled(self.family, [version.family for version in versions])
        varying = self.varying and {
            name: part.pool_structure([x._parts[name] for x in versions])
            for name, part in self._parts.items()
        }
        return self.replace(family=family, predictors=tuple(predictors), varying=varying)

    def has_learned(self) -> bool:
        return bool(self.learned) or any(x.learned is not None for x in self._parts.values())

    def prepare_data(self, data: Data, name: Response = None) -> tuple[Self, Data]:
        model, table = self._with_fixed_terms(data, name)
        shapes, varying = {p.name: p.shape for p in model.predictors}, {}
        if isinstance(family := innermost(model), Categorical) and family.k:
            shapes["probs"] = (family.k,)
        for factor, part in model._parts.items():
            varying[factor], table = part.encoded(table, shapes[part.predictor.name])
        return model.replace(varying=varying) if varying else model, table

    def _with_fixed_terms(self, data: Data, name: Response) -> tuple[Self, Data]:
        name, table = name or self.response, as_table(data)
        if not isinstance(table, Mapping):
            raise DataError(
                "A regression finds its columns by name, so its data are a dict or a data frame: "
                "{'y': response, 'x': covariates}."
            )
        check_indexes(data=table)
        takes_all = any(predictor.takes_all for predictor in self.predictors)
        model = self.reserve_columns(frozenset(self.roles(table, name))) if takes_all else self
        if _is_computed(name) and name not in table:
            model, table = _with_response(model, table, name)
        model, table = _with_covariates(model, table, name)
        if not innermost(self).defines("prepare_data"):
            return model, table
        unset = model.replace(family=with_fields(self.family, dict.fromkeys(self.coef)))
        model, table = Wrapper.prepare_data(unset, table, name)
        if (
            isinstance(family := innermost(self), Categorical)
            and family.k is None
            and self.coef["probs"] is None
        ):
            check_codes([table[x] for x in Wrapper.roles(self, table, name) if x in table])
        found = params_of(model.family)  # such as a probability for each category
        predictors = [
            p if found.get(p.name) is None else dataclasses.replace(p, shape=found[p.name].shape)
            for p in model.predictors
        ]
        family = with_fields(model.family, dict.fromkeys(self.coef, _LINKED))
        return model.replace(family=family, predictors=tuple(predictors)), table

    def response_start(self, responses: Data, data: Data, key: Key) -> Self:
        return starting(self, responses, data, key)


def _with_predictors(model: Model, predictors: Sequence[Predictor]) -> Any:
    same = all(map(operator.is_, predictors, model.predictors, strict=True))
    return model if same else model.replace(predictors=tuple(predictors))


def _with_response(model: Model, table: Table, name: Response) -> tuple[Any, Table]:
    """The table with a column for a response such as 'log(y)', if it has what that needs."""
    if not (model.outcome.can_read(table) if model.outcome else _read_by(name, table)):
        return model, table  # new data to predict from have no response
    learned = model.learned or {}
    values, outcome, own = formulas.encode(f"{name} - 1", table, model.outcome, learned.get("~"))
    learned = model.learned if own is None else learned | {"~": own}
    column = values[..., 0] if values.shape[-1] == 1 else values
    return model.replace(outcome=outcome, learned=learned), {**table, name: column}


def _with_covariates(model: Model, table: Table, name: Response) -> tuple[Any, Table]:
    scalar = model.discrete or model.family.defines("log_cdf")
    response: Any = table.get(name or "y")
    rows = shape_of(response) if scalar and not isinstance(response, Mapping) else None
    predictors = []
    for p in model.predictors:
        if p.is_formula:
            learned = model.learned or {}
            p, table, own = p.encode(table, learned.get(p.name))
            model = model if own is None else model.replace(learned=learned | {p.name: own})
        predictors.append(p if p.is_formula else p.shaped(table, rows))
    return _with_predictors(model, predictors), table


def main_parameter(names: Sequence[str]) -> str | None:
    """The one of these parameters that a formula explains by default, if any."""
    return names[0] if len(names) == 1 else next((n for n in _MAIN if n in names), None)


def _main(names: Sequence[str], subject: str) -> str:
    if (main := main_parameter(names)) is None:
        raise ModelError(f"{subject} could be meant for any of {listing(names)}. Name one.")
    return main


def _by_parameter(value: Any, linked: Sequence[str], option: str) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        value = {_main(linked, f"{option}=, unless it is a dict,"): value}
    for name, entry in value.items():
        if name not in linked:
            raise ModelError(
                f"{option} names {name!r}, but only {listing(linked)} have covariates."
            )
        if option in ("offset", "exposure") and not isinstance(entry, str):
            raise ModelError(f"{option} takes the name of a column. Put its values in the data.")
    return value


def _check_columns(name: str, columns: Any, fields: Mapping, parameters: Sequence[str]) -> None:
    if name not in fields:
        raise ModelError(f"The family has no parameter {name!r}. It has {listing(parameters)}.")
    names = columns if np.iterable(columns) and not isinstance(columns, str) else [columns]
    if not all(isinstance(column, str) for column in names) or (
        name not in parameters and not isinstance(columns, str)
    ):
        raise ModelError(
            f"{name}= takes names of columns. Put the values in the data: "
            f"jx.mle(Regression(..., {name}='x'), {{'y': y, 'x': values}})."
        )


def _is_computed(response: Row) -> bool:
    return isinstance(response, str) and "(" in response


def _read_by(response: str, table: Table) -> list[str]:
    """The table's columns in a response such as 'log(y)'."""
    return [name for name in table if name != response and formulas.mentions(response, str(name))]
