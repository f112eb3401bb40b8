"""Statistical estimation on JAX: write a model once, and get fits that can be trusted."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxest import extend, special
from jaxest.bayes.conjugate.priors import (
    Flat,
    InverseWishart,
    NormalInverseGamma,
    NormalInverseWishart,
    OnVariance,
)
from jaxest.bayes.conjugate.rules import conjugate
from jaxest.bayes.evidence import bayes_factor, empirical_bayes
from jaxest.bayes.posterior import posterior
from jaxest.bayes.result import Posterior
from jaxest.checking.comparison import LooComparison, compare
from jaxest.checking.goodness import goodness_of_fit
from jaxest.checking.loo import Loo, loo
from jaxest.checking.residuals import residuals
from jaxest.core.constraints import (
    Constraint,
    correlation,
    interval,
    ordered,
    positive,
    positive_definite,
    real,
    simplex,
    unit_interval,
)
from jaxest.core.data.sharding import shard
from jaxest.core.effects.fields import effect, process
from jaxest.core.errors import DataError, EstimationWarning, ModelError
from jaxest.core.latent.domains import Continuous, Count, Finite
from jaxest.core.latent.marginal import Expectations
from jaxest.core.model import Model, const, inner, param
from jaxest.core.simulate import simulate
from jaxest.estimate.checks import Checks, check
from jaxest.estimate.em.algorithm import em
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import mle
from jaxest.estimate.solution import Status
from jaxest.inference.audit.report import Audit, audit
from jaxest.inference.bootstrap.resampling import bootstrap
from jaxest.inference.bootstrap.result import Bootstrap
from jaxest.inference.comparison import Comparison
from jaxest.inference.components import ComponentChoice, choose_k
from jaxest.inference.derived import Derived, derive
from jaxest.inference.effects.result import Effects, effects
from jaxest.inference.em_rate import EMRate, em_rate
from jaxest.inference.hypotheses import HypothesisTest, lr_test, score_test, wald_test
from jaxest.inference.latent_mean import latent_mean
from jaxest.inference.marginal_effects import marginal_effects
from jaxest.inference.prediction import Prediction, predict
from jaxest.inference.profile.contours import Contour, contour
from jaxest.inference.profile.result import Profile, profile
from jaxest.inference.sandwich import robust
from jaxest.inference.stability.sensitivity import Stability, stability
from jaxest.inference.table import ModelTable, table
from jaxest.models.censoring.censored import Censored
from jaxest.models.censoring.data import interval_censored, left_censored, right_censored
from jaxest.models.censoring.truncated import Truncated
from jaxest.models.families import (
    GEV,
    Bernoulli,
    Beta,
    BetaBinomial,
    Binomial,
    Categorical,
    Cauchy,
    Dirichlet,
    Exponential,
    Family,
    Gamma,
    Gumbel,
    InverseGamma,
    Logistic,
    LogNormal,
    Multivariate,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    Uniform,
    Weibull,
)
from jaxest.models.hmm.model import HMM
from jaxest.models.hmm.sequences import Sequences
from jaxest.models.mixture.model import Mixture
from jaxest.models.regression.links import Link
from jaxest.models.regression.model import Regression
from jaxest.models.wrapper import Wrapper
from jaxest.models.zero_inflated import ZeroInflated
from jaxest.plots import plot
from jaxest.storage.archive import load, save
from jaxest.studies.calibrate import Calibration, calibrate
from jaxest.studies.checkpoint import CheckpointError
from jaxest.studies.estimators import Estimate, Estimator
from jaxest.studies.result import Study
from jaxest.studies.study import load_study, study

__version__ = "0.2.0"

__all__ = [
    "GEV",
    "HMM",
    "Audit",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Bootstrap",
    "Calibration",
    "Categorical",
    "Cauchy",
    "Censored",
    "CheckpointError",
    "Checks",
    "Comparison",
    "ComponentChoice",
    "Constraint",
    "Continuous",
    "Contour",
    "Count",
    "DataError",
    "Derived",
    "Dirichlet",
    "EMRate",
    "Effects",
    "Estimate",
    "EstimationWarning",
    "Estimator",
    "Expectations",
    "Exponential",
    "Family",
    "Finite",
    "Fit",
    "Flat",
    "Gamma",
    "Gumbel",
    "HypothesisTest",
    "InverseGamma",
    "InverseWishart",
    "Link",
    "LogNormal",
    "Logistic",
    "Loo",
    "LooComparison",
    "Mixture",
    "Model",
    "ModelError",
    "ModelTable",
    "Multivariate",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalInverseGamma",
    "NormalInverseWishart",
    "OnVariance",
    "Poisson",
    "Posterior",
    "Prediction",
    "Profile",
    "Regression",
    "Sequences",
    "Stability",
    "Status",
    "StudentT",
    "Study",
    "Truncated",
    "Uniform",
    "Weibull",
    "Wrapper",
    "ZeroInflated",
    "audit",
    "bayes_factor",
    "bootstrap",
    "calibrate",
    "check",
    "choose_k",
    "compare",
    "conjugate",
    "const",
    "contour",
    "correlation",
    "derive",
    "effect",
    "effects",
    "em",
    "em_rate",
    "empirical_bayes",
    "extend",
    "goodness_of_fit",
    "inner",
    "interval",
    "interval_censored",
    "latent_mean",
    "left_censored",
    "load",
    "load_study",
    "loo",
    "lr_test",
    "marginal_effects",
    "mle",
    "ordered",
    "param",
    "plot",
    "positive",
    "positive_definite",
    "posterior",
    "predict",
    "process",
    "profile",
    "real",
    "residuals",
    "right_censored",
    "robust",
    "save",
    "score_test",
    "shard",
    "simplex",
    "simulate",
    "special",
    "stability",
    "study",
    "table",
    "unit_interval",
    "wald_test",
]
