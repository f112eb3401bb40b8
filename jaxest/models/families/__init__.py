"""Standard distributions. Each is a model, a prior, and a part for other models."""

from jaxest.models.families.base import Family, Multivariate
from jaxest.models.families.counts import NegativeBinomial, Poisson
from jaxest.models.families.extremes import GEV, Gumbel, Uniform
from jaxest.models.families.multivariate import MultivariateNormal
from jaxest.models.families.positive import Exponential, Gamma, InverseGamma, LogNormal, Weibull
from jaxest.models.families.proportions import Beta, Dirichlet
from jaxest.models.families.real import Cauchy, Logistic, Normal, StudentT
from jaxest.models.families.trials import Bernoulli, BetaBinomial, Binomial, Categorical

__all__ = [
    "GEV", "Bernoulli", "Beta", "BetaBinomial", "Binomial", "Categorical", "Cauchy", "Dirichlet",
    "Exponential", "Family", "Gamma", "Gumbel", "InverseGamma", "LogNormal", "Logistic",
    "Multivariate", "MultivariateNormal", "NegativeBinomial", "Normal", "Poisson", "StudentT",
    "Uniform", "Weibull",
]  # fmt: skip
