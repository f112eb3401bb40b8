"""Tail probabilities on the log scale."""

import jax.numpy as jnp
from jax.scipy import special

log_ndtr = special.log_ndtr
log_gammainc = lambda a, x: jnp.log(special.gammainc(a, x))
log_gammaincc = lambda a, x: jnp.log(special.gammaincc(a, x))
log_betainc = lambda a, b, x: jnp.log(special.betainc(a, b, x))
log_betaincc = lambda a, b, x: jnp.log(special.betainc(b, a, 1 - x))
