"""Public names."""

from jaxest.core.latent import Expectations
from jaxest.core.latent_domains import Continuous, Count, Finite
from jaxest.inference.audit import Audit, audit
from jaxest.inference.em_rate import EMRate, em_rate
from jaxest.inference.latent_mean import latent_mean
