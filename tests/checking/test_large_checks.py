"""Shortcuts in drawing and in tails change no result."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxest as jx
from jaxest.core.simulate import draw


class Echo(jx.Model):
    slope: jax.Array = jx.param()

    def sample(self, key, row):
        return row[0], jx.Normal(self.slope * row[0], 1.0).sample(key)


def test_rows_drawn_in_blocks_are_the_same_and_keep_their_covariates():
    x, key = jax.numpy.linspace(0, 1, 20), jax.random.key(0)
    whole, blocked = (draw(Echo(slope=2.0), key, design=(x, x + 1), block=k) for k in (None, 8))
    assert blocked[0] is x
    assert_array_equal(blocked[1], whole[1])


def test_residuals_keep_their_digits_in_both_far_tails():
    y = np.append(np.linspace(0.01, 30, 30), [1e-30, 300.0])
    fit = jx.mle(jx.Exponential(1.0), y, fixed="rate")
    exact = np.where(y < 1, stats.norm.ppf(-np.expm1(-y)), -special.ndtri_exp(-y))
    assert_allclose(jx.residuals(fit, key=0), exact, 1e-9)
