"""An unstable estimate.

A flat likelihood lets a tiny change in the data move the estimate a long way. Here both the number
of trials of a binomial and its probability are unknown.

The example follows Casella and Berger (2002, chapter 7).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import jaxest as jx


class UnknownTrials(jx.Model):
    k: jax.Array = jx.param(jx.positive)
    p: jax.Array = jx.param(jx.unit_interval)

    def log_prob(self, x):
        ways = gammaln(self.k + 1) - gammaln(x + 1) - gammaln(self.k - x + 1)
        return ways + x * jnp.log(self.p) + (self.k - x) * jnp.log1p(-self.p)


counts, start = np.array([16, 18, 22, 25, 27]), UnknownTrials(k=60.0, p=0.3)
fit, changed = jx.mle(start, counts), jx.mle(start, [16, 18, 22, 25, 28])
print(f"k = {fit.params['k']:.2f}; with 28 in place of 27, k = {changed.params['k']:.2f}\n")

binomial, normal = jx.stability(fit), jx.stability(jx.mle(jx.Normal(), counts))
print(binomial.summary(), normal.summary(), sep="\n\n")
assert normal.stable
assert not binomial.stable

jx.plot(binomial).savefig("stability.png")
