"""Likelihood-ratio, Wald and score tests."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from scipy.special import chdtrc, fdtrc

from jaxest._runtime.batch import take
from jaxest._types import Data, Numeric, PyTree, Seed
from jaxest.core.data.intake import Intake
from jaxest.core.errors import DataError, check_count, listing
from jaxest.core.keys import key_data
from jaxest.core.labels import Labels
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import prepare
from jaxest.estimate.search.rule import Rule, following
from jaxest.estimate.solution import MAX_ITER, Mark, Reason, Solution
from jaxest.inference.bootstrap.parametric import redrawn
from jaxest.inference.comparison import common_unit, require_same_data
from jaxest.inference.effects.comparable import COMMON_RULE, mixes_rules, on_common_rule
from jaxest.inference.guards import (
    caution,
    caution_if_robust,
    has_estimate,
    require_estimate,
    require_unclustered,
)
from jaxest.inference.nesting import nesting
from jaxest.inference.profile.penalty import margin
from jaxest.inference.quantity import linearise, quantity_of
from jaxest.inference.refits import Varied, first_model, members, unstacked, warm
from jaxest.optimize.derivatives import Local


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Result):
    """The result of a test. In a batch, the numbers have a leading axis of datasets.

    Attributes:
        statistic: The test statistic.
        df: Its degrees of freedom; NaN for a test of fit.
        p_value: The p-value; NaN where no null distribution is known to hold.
        null: The name of the distribution that gave it.
        null_statistics: For a bootstrap, the simulated statistics, on a last axis.
    """

    title: str
    statistic: Any
    df: Any
    p_value: Any
    null: str
    notes: Sequence[str] = ()
    null_statistics: np.ndarray | None = None
    labels: Labels | None = None

    @property
    def pvalue(self) -> Any:
        """`p_value`, as SciPy spells it."""
        return self.p_value

    def __repr__(self) -> str:
        return self.summary()

    def _page(self) -> Page:
        statistic = np.atleast_1d(self.statistic)
        table: dict[str, Any] = (
            {"dataset": np.arange(len(statistic))} if np.ndim(self.statistic) else {}
        )
        table |= {"statistic": statistic, "df": np.broadcast_to(self.df, statistic.shape)}
        if np.isnan(table["df"]).all():  # a test of fit has none
            del table["df"]
        table["p_value"] = np.atleast_1d(self.p_value)
        return Page(self.title, table, [f"The null distribution is {self.null}.", *self.notes])


def _chi_square(title: str, statistic: Any, df: Any, labels: Labels | None) -> HypothesisTest:
    statistic, df = np.asarray(statistic)[()], int(np.max(df)) if np.ptp(df) == 0 else df
    return HypothesisTest(title, statistic, df, chdtrc(df, statistic), _name_of(df), labels=labels)


def _name_of(df: Any) -> str:
    return "chi-square" if np.ndim(df) else f"chi-square({df})"


def lr_test(
    small: Fit, large: Fit, *, bootstrap: int | bool = False, key: Seed = None, design: Data = None
) -> HypothesisTest:
    """Test a model against a larger one that contains it, fitted to the same data.

    Args:
        small: The fit under the null hypothesis, single or batched.
        large: The fit under the alternative.
        bootstrap: How many datasets to draw from `small` for the null distribution; True is 999.
            Use it for the number of components, or for several parameters on a boundary. For one
            parameter on a boundary, the default is the right mixture of chi-squares.
        key: A JAX key or an integer seed for those datasets.
        design: Columns that drawing needs and the data lack, such as censoring limits.

    Returns:
        The statistic, its degrees of freedom and the p-value; in a batch, for each dataset.

    Raises:
        DataError: If the fits have priors or different data, if `large` has no more
            identified parameters than `small`, or if a single `large` fits worse or has no maximum.

    Examples:
        >>> x = [1.0, 2.0, 3.0, 2.0]
        >>> small = jx.mle(jx.Exponential(), x, fixed={"rate": 1.0})
        >>> large = jx.mle(jx.Exponential(), x)
        >>> print(round(jx.lr_test(small, large).p_value, 3))
        0.117
    """
    for fit in (small, large):
        require_estimate(fit, "lr_test")
        caution_if_robust(fit, "lr_test")
        if fit.problems.groups[0].penalties:
            raise DataError("A posterior mode does not maximise the likelihood. Fit with no prior.")
    require_same_data(small, large)
    remarks = [COMMON_RULE] * any(mixes_rules([small, large]))
    small, large = on_common_rule([small, large])
    sizes = small.degrees_of_freedom, large.degrees_of_freedom
    if np.all((df := sizes[1] - sizes[0]) <= 0):
        raise DataError(
            "The first fit must have fewer free parameters than the second, but those that are "
            f"identified number {listing([int(np.max(x)) for x in sizes])}. For models that are "
            "not nested, use jx.compare."
        )
    testable = has_estimate(small) & has_estimate(large) & (df > 0)
    gain = np.where(testable, large.loglik - small.loglik, np.nan)
    if (worse := gain < -10 * margin(np.asarray(large.loglik))).any():
        text = (
            "The larger model fits worse than the smaller. Either they are not nested, or its fit "
            "is only a local maximum: try restarts."
        )
        if not small.batched:
            raise DataError(text)
        caution(f"{text} The statistic is NaN in {worse.sum():,} datasets.")
    statistic = np.where(worse, np.nan, 2 * np.maximum(gain, 0) / common_unit([small, large]))
    test = _chi_square("Likelihood-ratio test", statistic, df, small.labels or large.labels)
    if bootstrap:
        replicates = 999 if bootstrap is True else bootstrap
        check_count("bootstrap", replicates)
        for fit in (small, large):
            fit.require_unchanged()
            require_unclustered(fit, "A bootstrap test", "jx.wald_test allows for it.")
        test = _bootstrapped(test, small, large, replicates, key, design)
    else:
        test = _with_boundary(test, small, large)
    if test.notes:
        caution(" ".join(test.notes))
    return dataclasses.replace(test, notes=[*test.notes, *remarks]) if remarks else test


def _with_boundary(test: HypothesisTest, small: Fit, large: Fit) -> HypothesisTest:
    """Allow for one parameter held on its limit, and say where chi-square does not hold."""
    layout, (freed, lost) = small.layout, nesting(small, large)
    labelled = large.problems.groups[0].form.has_labels
    extra = {*large.layout.slots} & {*layout.slots}
    more = labelled and (
        not small.problems.groups[0].form.has_labels
        or (
            large.layout.size > layout.size
            and any(large.layout.slots[n].shape[:1] != layout.slots[n].shape[:1] for n in extra)
        )
    )
    # A term that is redundant throughout does no harm, unlike one that only the null leaves free.
    flat = [(fit.solution.marks == Mark.FLAT).sum(-1) for fit in (small, large)]
    unknown = more | lost | (flat[0] > flat[1])
    singular = (labelled | (large.solution.reason == Reason.LIMIT)) & (flat[1] > 0)
    if np.any(unknown | singular) or len(freed) > 1 or (freed and labelled):
        note = (
            "Under the null hypothesis, parameters lie on a boundary or are not identified, as "
            "when counting components. Chi-square does not hold there: pass bootstrap=999."
        )
        # Chi-square errs on the safe side on a boundary, but not where a parameter is lost.
        p_value = np.where(unknown, np.nan, test.p_value)[()]
        return dataclasses.replace(test, p_value=p_value, notes=[note])
    if not freed:
        return test
    positive = test.statistic > 2 * margin(np.asarray(large.loglik))
    fewer = np.where(test.df > 1, chdtrc(test.df - 1, test.statistic), 0)
    p_value = np.where(positive | np.isnan(test.statistic), (test.p_value + fewer) / 2, 1)[()]
    null = (
        f"an equal mixture of {_name_of(test.df - 1)} and {_name_of(test.df)}, "
        f"as {freed[0]} is held on its limit"
    )
    return dataclasses.replace(test, p_value=p_value, null=null)


def _bootstrapped(
    test: HypothesisTest, small: Fit, large: Fit, replicates: int, key: Any, design: Any
) -> HypothesisTest:
    pairs = list(zip(members(small), members(large), strict=True))
    null = np.full((len(pairs), replicates), np.nan)
    tested = ~np.isnan(np.atleast_1d(test.statistic))
    sampling = small.has_sampling_weights or large.has_sampling_weights
    for number in np.flatnonzero(tested):
        seed = int(np.random.default_rng([*key_data(key).tolist(), number]).integers(2**63))
        truth = pairs[number][0]
        low, high = (
            _null_heights(fit, redrawn(fit, truth, seed, replicates, design, sampling), seed)
            for fit in pairs[number]
        )
        null[number] = 2 * np.maximum(high - low, 0) / common_unit(pairs[number])
    failed, null = int(np.isnan(null[tested]).sum()), unstacked(small, null)
    least = test.statistic - 2 * margin(np.asarray(large.loglik))
    # A refit that failed might have exceeded the statistic, so it counts as if it had.
    p_value = (1 + (~(null < least[..., None])).sum(-1)) / (1 + replicates)
    note = (
        f"{failed:,} of {tested.sum() * replicates:,} refits failed. They count against "
        "rejection, so the p-value errs on the high side."
    )
    return dataclasses.replace(
        test,
        p_value=np.where(np.isnan(test.statistic), np.nan, p_value)[()],
        null=f"that of {replicates:,} datasets drawn from the smaller fit",
        notes=[note] * (failed > 0),
        null_statistics=null,
    )


def _null_heights(fit: Fit, batch: Varied, seed: int) -> np.ndarray:
    """Each replicate is fitted from the starts that the data were, so that the two compare."""
    with following(Rule(offers=False)):
        intake = Intake(batch, len(batch.origins), None, ())
        run = prepare(intake, fit.restart_option, seed + 1, MAX_ITER, None, None)
    # A variation has no pooled rows to search, so effects start where the data's fit ended.
    start = (
        warm(fit, batch.origins)
        if run.problem.form.effects and not fit.model.defines("start") and run.restarts == 1
        else None
    )
    solution = run.solve(start, relabelled=False)
    refits = Fit(fit.problems, take(solution, run.winners(solution)))
    return np.where(has_estimate(refits), refits.loglik, np.nan)


def wald_test(fit: Fit, hypothesis: PyTree, value: Numeric = 0.0) -> HypothesisTest:
    """The Wald test that parameters, or functions of them, equal given values.

    Args:
        fit: A fit, single or batched. Robust errors carry over.
        hypothesis: A name, a function of the model, a list of those, or a dict of values by name.
        value: The value under the null hypothesis: one number, or one for each element.

    Returns:
        The statistic, its degrees of freedom and the p-value; in a batch, for each dataset.

    Raises:
        DataError: If `value` has the wrong size or is not inside the quantity's range, or if in a
            single fit the quantities have no errors or a singular covariance.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> print(round(jx.wald_test(fit, {"rate": 1.0}).p_value, 3))
        0.046
    """
    require_estimate(fit, "wald_test")
    by_name = isinstance(hypothesis, Mapping) and not any(map(callable, hypothesis.values()))
    quantity = quantity_of(fit, list(hypothesis) if by_name else hypothesis)
    shape, linear = quantity.shape, linearise(fit, quantity)
    if by_name:
        pairs = zip(hypothesis.values(), shape.parts.values(), strict=True)
        value = np.concatenate([np.broadcast_to(x, part).ravel() for x, part in pairs])
    value = np.ravel(np.asarray(value, float))
    if value.size not in (1, len(shape.names)):
        raise DataError(
            f"The hypothesis has {len(shape.names)} elements, but value has {value.size}."
        )
    if ((value <= shape.lower) | (value >= shape.upper)).any():
        raise DataError("A Wald test needs a value inside the parameter's range. Use jx.lr_test.")
    root = linear.root
    with np.errstate(all="ignore"):
        se = np.sqrt((root**2).sum(-1))
        unit = root / se[..., None]
        statistic = _quadratic((linear.value - value) / se, unit @ unit.swapaxes(-1, -2))
    if not fit.batched and np.isnan(statistic):
        invalid = [name for name, x in zip(shape.names, se, strict=True) if not x > 0]
        raise DataError(
            f"{listing(invalid)} has no Wald error: it is fixed, on a boundary, not identified, "
            "a function that moves in large steps, or one for which the sandwich is singular."
            if invalid
            else "The restrictions have a singular covariance: one follows from the others, or "
            "there are no more clusters than restrictions."
        )
    test = _chi_square("Wald test", statistic, len(shape.names), fit.labels)
    test = test if linear.df is None else _hotelling(test, linear.df)
    return dataclasses.replace(test, notes=[f"The covariance is from {fit.errors}."])


def _hotelling(test: HypothesisTest, df: np.ndarray) -> HypothesisTest:
    """Allow for a covariance that is estimated, with `df` for each restriction."""
    with np.errstate(all="ignore"):
        pooled = 1 / (1 / df).mean(-1)
        left = pooled - test.df + 1
        p_value = fdtrc(test.df, left, test.statistic * left / (pooled * test.df))
    size = "" if np.ndim(pooled) else f"({test.df}, {pooled:.3g})"
    return dataclasses.replace(test, p_value=p_value, null=f"Hotelling's T-squared{size}")


def score_test(fit: Fit, names: str | Sequence[str] | None = None) -> HypothesisTest:
    """Test whether freeing fixed parameters would improve a fit, by the observed information.

    Args:
        fit: The fit under the null hypothesis, made with `fixed`; single or batched.
        names: The fixed parameters to free. By default, all.

    Returns:
        The statistic, its degrees of freedom and the p-value; in a batch, for each dataset.

    Raises:
        DataError: If those parameters were not fixed, or if a single fit is not interior or the
            larger model's information there is not positive definite.
    """
    require_estimate(fit, "score_test")
    caution_if_robust(fit, "score_test")
    layout = fit.layout
    freed = (
        layout.fixed
        if names is None
        else np.isin(np.arange(layout.size), quantity_of(fit, names).positions)
    )
    if not freed.any() or (freed & ~layout.fixed).any():
        raise DataError(
            "A score test frees parameters that the fit held fixed. Fit the null hypothesis "
            "with fixed=[...], and name only those."
        )
    held = [layout.names[k] for k in np.flatnonzero(layout.held & ~freed)]
    directions = Layout(first_model(fit), None, held).directions
    local = fit.map(_expansion(tuple(np.ravel(directions.any(1)))), directions)
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.diagonal(local.curvature, 0, -1, -2))
        unit = local.curvature / scale[..., None] / scale[..., None, :]
        statistic = _quadratic(local.gradient / scale, unit)
    regular = (fit.solution.marks == Mark.REGULAR).all(-1) & has_estimate(fit)
    statistic = np.where(regular, statistic, np.nan)
    if not fit.batched and np.isnan(statistic):
        raise DataError(
            "A score test needs an interior fit at which the larger model's observed information "
            "is positive definite, and this is not one. Fit the larger model and use jx.lr_test."
        )
    return _chi_square("Score test", statistic, directions.shape[1] - layout.free_size, fit.labels)


@functools.cache
def _expansion(moving: tuple[bool, ...]) -> Any:
    def expansion(problem: Problem, solution: Solution, directions: Array) -> Local:
        layout = problem.layout
        moves, still = layout.unravel(np.array(moving)), layout.unravel(solution.values)
        # What stays fixed is kept out of reach of derivatives, which it may not have.
        moved = lambda v: {
            n: x if moves[n].any() else still[n] for n, x in layout.unravel(v).items()
        }
        chart = lambda v: layout.tie(moved(v), problem.constants)
        return problem.expand(solution.values, directions, chart)

    return expansion


def _quadratic(vector: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`vector @ inv(matrix) @ vector` for a unit diagonal; NaN unless it is positive definite."""
    usable = np.isfinite(matrix).all((-1, -2), keepdims=True)
    sizes, axes = np.linalg.eigh(np.where(usable, matrix, 0))
    along = (vector[..., None, :] @ axes)[..., 0, :]
    definite = sizes[..., 0] > 1e3 * np.finfo(sizes.dtype).eps
    return np.where(definite, (along**2 / sizes).sum(-1), np.nan)
