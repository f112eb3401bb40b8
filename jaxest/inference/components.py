"""How many components or states: by BIC, or by bootstrap likelihood-ratio tests."""

import dataclasses
import itertools
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxest._types import Data, Seed
from jaxest.core.errors import DataError, EstimationWarning, check_count, check_level, listing
from jaxest.core.keys import key_data
from jaxest.core.model import Model
from jaxest.core.tables import Page, Result
from jaxest.estimate.em.algorithm import em
from jaxest.estimate.fit import Fit
from jaxest.inference.guards import caution, has_estimate
from jaxest.inference.hypotheses import HypothesisTest, lr_test
from jaxest.models.hmm.model import HMM
from jaxest.models.mixture.model import Mixture


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComponentChoice(Result):
    """The result of `jx.choose_k`.

    Attributes:
        k: The chosen number of components.
        fits: The fit of each candidate, by k.
        tests: With `bootstrap`, the test of each k against the next.
    """

    k: int
    fits: dict[int, Fit]
    tests: dict[int, HypothesisTest]
    rule: str
    notes: tuple[str, ...]

    @property
    def fit(self) -> Fit:
        """The fit with the chosen k."""
        return self.fits[self.k]

    @property
    def bic(self) -> dict[int, float]:
        """BIC by k; NaN where the fit reached no maximum."""
        return {k: float(fit.bic) if has_estimate(fit) else np.nan for k, fit in self.fits.items()}

    def __repr__(self) -> str:
        return self.summary()

    def _page(self) -> Page:
        fits = self.fits.values()
        table: dict[str, Any] = {
            "k": list(self.fits),
            "parameters": [fit.layout.free_size for fit in fits],
            "loglik": [float(fit.loglik) for fit in fits],
            "bic": list(self.bic.values()),
            "status": [fit.status.name for fit in fits],
        }
        if self.tests:
            table["p_value"] = [
                float(self.tests[k].p_value) if k in self.tests else np.nan for k in self.fits
            ]
        return Page("Number of components", table, [f"k = {self.k} {self.rule}.", *self.notes])


def choose_k(
    model: Model | Callable[[int], Model],
    data: Data,
    k: int | Iterable[int] = 5,
    *,
    bootstrap: int | bool = False,
    level: float = 0.95,
    key: Seed = None,
    design: Data = None,
    **options: Any,
) -> ComponentChoice:
    """Fit a mixture or an HMM for each k, and choose among them.

    Args:
        model: A `Mixture` or `HMM` to resize, a family to mix, or a function from k to a model.
        data: One dataset.
        k: The candidates, or the largest of 1, 2, ...
        bootstrap: The number of replicates; True is 999. Each k is then tested against the next,
            and the first that is not rejected is chosen. By default the lowest BIC is.
        level: One minus the size of each test.
        key: A JAX key or an integer seed for the restarts and the replicates.
        design: Columns that drawing needs and the data lack, such as censoring limits.
        **options: For `jx.em`, such as `weights` or `restarts`.

    Returns:
        The chosen k, the fit of each candidate, and any tests.

    Raises:
        DataError: If no candidate reaches a maximum, or the data are a batch.
        ValueError: If there are too few replicates for a test to reject at `level`.
    """
    check_level(level)
    candidates = list(range(1, int(k) + 1) if isinstance(k, numbers.Integral) else k)  # type: ignore[arg-type]
    for count in candidates or [0]:
        check_count("k", count)
    if options.get("batched"):
        raise DataError("choose_k takes one dataset. For a batch, compare the .bic of its fits.")
    replicates = 999 if bootstrap is True else bootstrap
    if replicates and 1 / (1 + replicates) > 1 - level + 1e-12:
        raise ValueError(f"With {replicates} replicates, no test can reject at level {level}.")
    build = _builder(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EstimationWarning)  # too many components are expected
        fits = {int(n): em(build(n), data, key=key, **options) for n in sorted(set(candidates))}
    usable = {n: fit for n, fit in fits.items() if has_estimate(fit)}
    if not usable:
        first = next(iter(fits))
        raise DataError(f"No k gives a maximum. With k = {first}: {fits[first].message}")
    notes = []
    if failed := [n for n in fits if n not in usable]:
        notes.append(f"The fit reached no maximum with k = {listing(failed)}, which is left out.")
    tests: dict[int, HypothesisTest] = {}
    if replicates:
        chosen, tests = _tested(usable, replicates, level, key, design)
        rule = (
            f"is the first that a bootstrap test against the next does not reject at {1 - level:g}"
        )
    else:
        chosen, rule = min(usable, key=lambda n: usable[n].bic), "has the lowest BIC"
    if chosen == max(usable) and len(fits) > 1:
        notes.append("That is the largest k with a maximum, so a larger one may be better.")
    if not usable[chosen].converged:
        caution(f"With the chosen k = {chosen}: {usable[chosen].message}")
    return ComponentChoice(chosen, fits, tests, rule, tuple(notes))


def _builder(model: Any) -> Callable[[int], Any]:
    if isinstance(model, (Mixture, HMM)):
        return model.with_k
    return (lambda k: Mixture(model, k=k)) if isinstance(model, (Model, type)) else model  # type: ignore[arg-type]


def _tested(
    fits: dict[int, Fit], replicates: int, level: float, key: Any, design: Any
) -> tuple[int, dict[int, HypothesisTest]]:
    tests: dict[int, HypothesisTest] = {}
    for small, large in itertools.pairwise(fits):
        if fits[large].loglik < fits[small].loglik:  # a local maximum, and no evidence for more
            return small, tests
        seed = int(np.random.default_rng([*key_data(key).tolist(), small]).integers(2**63))
        tests[small] = lr_test(
            fits[small], fits[large], bootstrap=replicates, key=seed, design=design
        )
        if tests[small].p_value > 1 - level + 1e-12:
            return small, tests
    return max(fits), tests
