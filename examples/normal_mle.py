"""The normal maximum and its checks.

The estimates and the second-order conditions agree with their closed forms. The picture sets the
joint likelihood region beside Wald's, which rests only on the curvature at the maximum.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx


class Gaussian(jx.Model):
    mean: jax.Array = jx.param()
    variance: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return -(jnp.log(2 * jnp.pi * self.variance) + (x - self.mean) ** 2 / self.variance) / 2


x = np.random.default_rng(0).normal(3, 2, 50)
n, v = len(x), x.var()
fit = jx.mle(Gaussian(), x)
print(fit.summary())
print(f"\nIn closed form: mean {x.mean():.6g}, variance {v:.6g}.\n")
print(fit.checks.summary())
print(f"\nIn closed form: second derivatives {-n / v:.6g} and {-n / (2 * v**2):.6g},", end=" ")
print(f"determinant {n**2 / (2 * v**3):.6g}.")

jx.plot(jx.contour(fit, "mean", "variance")).savefig("normal_mle.png")
