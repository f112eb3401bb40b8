"""Where each stored class is today, and what the objects of earlier releases have to catch up on.

Files know a class or function by a name that never changes. After moving or renaming one, edit its
line in `PLACES`. A public name needs no line.
"""

import contextlib
import functools
import importlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import numpy as np

from jaxest.core.errors import DataError, ModelError
from jaxest.estimate.fit import Fit
from jaxest.models.regression.formula import _unpacked, encode
from jaxest.models.regression.predictor import Predictor

# By module, the names that files use; 'Stored=Current' where the code's own name differs.
PLACES = {
    "bayes.conjugate.rules": "Conjugate Update",
    "bayes.evidence": "BayesFactor Evidence",
    "bayes.methods.importance": "Laplace",
    "bayes.methods.nuts": "Nuts",
    "bayes.predictive": "BatchOfPriors Predictive Updated",
    "bayes.conjugate.pairs": "_beta _censored _coefficients _covariance _dirichlet _mean_vector "
    "_normal _normal_inverse_gamma _normal_inverse_wishart _poisson _variance _waiting",
    "bayes.methods.quadrature": "Grid Quadrature",
    "bayes.result": "PosteriorOfFunction=Quantity _Element",
    "bayes.summaries": "Ledger Marginals",
    "bayes.methods.mode_search": "ModeSearch",
    "core.constraints": "Between Correlation Interval Ordered PositiveDefinite Simplex",
    "core.effects.coordinates": "EffectBlock=Block",
    "core.effects.problem": "Integration Mixed",
    "core.effects.structure": "Cliques EffectGrouping=Grouping Pieces",
    "optimize.sparse.ordering": "Pattern",
    "estimate.effects.accuracy": "IntegrationError",
    "inference.effects.rows": "Known",
    "models.regression.varying": "Correlated Varying _Scaled",
    "core.form": "Column Form",
    "core.data.frames": "Unreadable",
    "core.data.groups": "Division Split",
    "core.labels": "Labels",
    "core.restrictions": "Tie",
    "core.layout": "Field Layout Structure",
    "core.prior": "PriorTerm _Opaque",
    "core.problem": "Problem",
    "core.slot": "Slot _Masked _PartOfSimplex _Tied",
    "core.tables": "Page",
    "estimate.source": "GroupedSource Source",
    "estimate.optima": "Optima",
    "estimate.restarts": "Restarts",
    "estimate.sandwich": "Leverage Sandwich",
    "estimate.solution": "Solution",
    "inference.audit.findings": "Finding",
    "inference.new_rows": "Encodings",
    "inference.profile.result": "Curve",
    "inference.quantity": "Linear Quantity Shape",
    "inference.bootstrap.result": "Resampling=Plan Units",
    "inference.stability.sensitivity": "Refits",
    "inference.profile.search": "ProfileSearch",
    "inference.traced": "Request",
    "models.regression.formula": "Encoding",
    "models.mixture.gaussian": "DiagonalNormal Gaussians Normals",
    "models.mixture.components": "Assortment Stack",
    "models.regression.links": "_FreeCoordinates _cloglog _exp _expit _gumbel_cdf _gumbel_odds "
    "_log _log_ratios _logit _normal_cdf _normal_odds _probit _reciprocal _same _softmax",
    "models.regression.predictor": "Predictor",
    "_runtime.batch": "Batch Places",
    "studies.measures": "Outcome",
    "studies.plan": "Condition StudyPlan=Plan",
    "studies.result": "Cell StudyTable=Table",
}
# No other public function may be named, since a file must not choose what a result calls.
_VERBS = ("em", "mle", "posterior", "robust")

# Release 0.1 called everything else as files do.
_CALLED_IN_0_1 = {
    "jaxest.bayes.result.Quantity": "PosteriorOfFunction",
    "jaxest.bayes.survey.Survey": "ModeSearch",
    "jaxest.inference.replicates.Plan": "Resampling",
    "jaxest.inference.survey.Survey": "ProfileSearch",
    "jaxest.studies.plan.Plan": "StudyPlan",
    "jaxest.studies.result.Table": "StudyTable",
}


@functools.cache
def named() -> dict[str, Any]:
    """Everything of jaxest's that a file may hold, by its name there."""
    package = importlib.import_module("jaxest")
    public = {name: getattr(package, name) for name in package.__all__}
    found = {name: x for name, x in public.items() if isinstance(x, type) or name in _VERBS}
    for place, names in PLACES.items():
        module = importlib.import_module(f"jaxest.{place}")
        for both in names.split():
            found[both.split("=")[0]] = getattr(module, both.split("=")[-1])
    return found


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], supplied: Mapping[str, Any]) -> None:
        super().__init__(file)
        self.supplied = supplied

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ImportError, AttributeError:
            known = named() if module.startswith("jaxest.") else self.supplied
            if (found := known.get(_CALLED_IN_0_1.get(f"{module}.{name}", name))) is None:
                raise
            return found


def unpickle(file: IO[bytes], supplied: Mapping[str, Any]) -> Any:
    """A pickle of this release or an earlier one. `supplied` is the user's code, by name."""
    return _Unpickler(file, supplied).load()


def upgrade(result: Any, walk: Callable[[Any], Iterable[Any]], pickled: bool) -> None:
    """Bring the objects of a result up to date, in place. A new field's default needs no step."""
    for fit in walk(result):
        # This step evaluates formulas, and only a pickle is trusted to run code.
        if pickled and isinstance(fit, Fit) and fit.source is not None:
            for x in walk(fit.layout):
                if isinstance(x, Predictor) and x.encoding and x.encoding.declared is None:
                    _learn_again(x, fit.source.data)


def _learn_again(predictor: Any, table: Any) -> None:
    """Release 0.1 did not keep a formula's summaries, so `np.mean(x)` was that of the new rows."""
    if not (isinstance(table, Mapping) and predictor.columns in table):
        return
    with contextlib.suppress(DataError, ModelError):  # what only 0.1 accepts stays as it was
        matrix, encoding, learned = encode(predictor.formula, table)
        if encoding.labels == predictor.labels and np.allclose(
            matrix, table[predictor.columns], equal_nan=True
        ):
            # These models have no constant for what was learned, so the encoding holds it.
            spec = encoding.spec.update(transform_state=_unpacked(encoding, learned))
            state = encoding.state + np.asarray(learned if learned is not None else ()).tobytes()
            vars(predictor.encoding).update(vars(encoding), spec=spec, state=state)
