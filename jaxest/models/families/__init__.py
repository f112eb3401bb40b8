"""Standard distributions. Each is a model, a prior, and a part for other models."""

from jaxest.models.families.base import Family
from jaxest.models.families.counts import NegativeBinomial, Poisson
from jaxest.models.families.multivariate import MultivariateNormal
from jaxest.models.families.positive import Exponential, Gamma, InverseGamma, LogNormal, Weibull
from jaxest.models.families.proportions import Beta, Dirichlet
from jaxest.models.families.real import Normal
from jaxest.models.families.trials import Bernoulli, Binomial, Categorical
