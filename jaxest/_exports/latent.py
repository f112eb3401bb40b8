

from jaxest.core.latent_domains import Continuous, Count, Finite
from jaxest.core.latent_steps import Expectations
