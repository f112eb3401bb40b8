"""The ways of taking a large pass apart, on small data, against the plain derivatives."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxest as jx
from jaxest.core.data.intake import take_in
from jaxest.core.effects import expansion, structure
from jaxest.core.problem import Stride

RANDOM = np.random.default_rng(0)


class Drift(jx.Model):
    """A chain for each group, beside an effect that is nested in it."""

    step: jax.Array = jx.param(jx.positive)
    sd: jax.Array = jx.param(jx.positive)
    walk: jax.Array = jx.process(
        lambda m: jx.Normal(0.0, 1.0), lambda m, last: jx.Normal(last, m.step), over="t", by="g"
    )
    own: jax.Array = jx.effect(("g", "h"), lambda m: jx.Normal(0.0, m.sd))

    def log_prob(self, row):
        return jx.Normal(self.walk + self.own, 0.5).log_prob(row["y"])


def test_pieces_add_up_to_the_whole_with_weights_and_resampled_groups(monkeypatch):
    monkeypatch.setattr(structure, "_PIECE_ROWS", 64)
    monkeypatch.setattr(structure, "_FEW_PIECES", 2)
    table = {k: RANDOM.integers(n, size=250) for k, n in {"g": 50, "h": 2, "t": 4}.items()}
    table["y"], weights = RANDOM.normal(size=250), RANDOM.integers(3, size=250)
    (problem,) = take_in(Drift(step=1.0, sd=1.0), table, weights=weights).batch.groups
    counts = problem.grouping.counts * RANDOM.integers(3, size=len(problem.grouping.counts))
    problem, point = problem.counting(counts), np.array([-0.5, -1.0])
    assert problem.blocks == 4
    part = jax.jit(
        lambda first: problem.expand(point, np.eye(2)[:, :1], stride=Stride(first, 3)).value
    )
    whole = jax.jit(lambda: problem.loglik(problem.params(point)))
    assert_allclose(np.mean(list(map(part, range(3)))), whole(), 1e-12)


def test_one_vast_group_leaves_the_data_whole():
    g = np.concatenate([np.zeros(20_000), np.arange(1, 20_001)])
    model = jx.Regression(jx.Poisson(), "y ~ (1 | g)")
    blocks = lambda g: take_in(model, {"g": g, "y": 0 * g}).batch.groups[0].blocks
    assert (blocks(g), blocks(np.arange(40_000) // 8)) == (1, 20)


def test_the_determinant_apart_has_the_derivatives_of_the_normal_density(monkeypatch):
    monkeypatch.setattr(expansion, "_COSTLY_FACTOR", 0)
    a, b = RANDOM.integers(30, size=(2, 300))
    y, model = RANDOM.normal(size=300), jx.Regression(jx.Normal(), "y ~ (1 | a) + (1 | b)")
    (problem,) = take_in(model, {"a": a, "b": b, "y": y}).batch.groups
    assert problem.grouping.pattern.dense.size

    def loglik(u):
        scale, first, second = jax.numpy.exp(2 * u[np.array([0, 2, 3])])
        cov = scale * np.eye(300) + first * np.equal.outer(a, a) + second * np.equal.outer(b, b)
        return jax.scipy.stats.multivariate_normal.logpdf(y, u[1] * np.ones(300), cov)

    # A fit under jax.grad differentiates the expansion once more.
    exact = lambda u: (loglik(u), jax.grad(loglik)(u), -jax.hessian(loglik)(u))
    point, change = np.array([0.1, 0.2, -0.5, -1.0]), RANDOM.normal(size=4)
    found, wanted = (
        jax.jit(lambda fn=fn: jax.jvp(fn, (point,), (change,)))()
        for fn in (lambda u: tuple(problem.expand(u, np.eye(4))), exact)
    )
    jax.tree.map(lambda x, y: assert_allclose(x, y, 1e-8, 1e-9), found, wanted)
