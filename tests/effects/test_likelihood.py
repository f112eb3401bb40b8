"""The marginal likelihood against closed forms and plain integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import jaxest as jx
from jaxest.core.data.intake import take_in
from jaxest.models.regression.bars import Bar, separate

RANDOM = np.random.default_rng(0)
GROUP = RANDOM.permutation(np.repeat(np.arange(6), [1, 2, 3, 4, 5, 15]))
X, COUNTS = RANDOM.normal(size=30), RANDOM.poisson(3 * RANDOM.gamma(2, 0.5, 6)[GROUP])
TABLE = {"g": np.array(list("abcdef"))[GROUP], "x": X, "y": COUNTS}


def integrated(log_prob, density, limits):
    """Each group's integral by SciPy."""
    joint = lambda u, rows: np.exp(log_prob(u)[rows].sum()) * density(u)
    each = lambda k: integrate.quad(joint, *limits, (k == GROUP,), epsabs=0, limit=200)[0]
    return np.log(list(map(each, range(6)))).sum()


@pytest.mark.parametrize(
    ("follows", "law", "link"),
    [
        (lambda m: jx.Gamma(m.k, m.k), stats.gamma(0.7, scale=1 / 0.7), lambda u: u),
        (lambda m: jx.StudentT(2.0, 0.0, m.k), stats.t(2, 0, 0.7), lambda u: np.e**u),
        (
            lambda m: jx.Truncated(jx.Normal(0.0, m.k), 0.2),
            stats.truncnorm(0.2 / 0.7, np.inf, 0, 0.7),
            lambda u: u,
        ),
    ],
    ids=["gamma", "t", "truncated"],
)
def test_an_effect_may_follow_any_distribution(follows, law, link):
    class Frailty(jx.Model):
        k: jax.Array = jx.param(jx.positive)
        u: jax.Array = jx.effect("g", follows)

        def log_prob(self, row):
            return jx.Poisson(3 * link(self.u)).log_prob(row["y"])

    limits = np.clip(law.support(), -40, 40)
    exact = integrated(lambda u: stats.poisson.logpmf(COUNTS, 3 * link(u)), law.pdf, limits)
    np.testing.assert_allclose(
        Frailty(k=0.7).log_likelihood(TABLE), exact, atol=2e-3 * (law.a < 0) + 1e-6
    )


def test_terms_in_a_zero_inflated_family():
    model = jx.Regression(
        jx.ZeroInflated(jx.Poisson(), 0.2), "y ~ x + (1 | g)", coef={"rate": [1, 0.2], "g.sd": 0.8}
    )
    rate = lambda u: np.exp(1 + 0.2 * X + u)
    log_prob = lambda u: np.log(0.2 * (COUNTS == 0) + 0.8 * stats.poisson.pmf(COUNTS, rate(u)))
    exact = integrated(log_prob, stats.norm(0, 0.8).pdf, (-6, 4))
    np.testing.assert_allclose(model.log_likelihood(TABLE), exact, atol=1e-6)


def test_terms_in_two_parameters_of_a_censored_family():
    coef = {"loc": [3.0], "scale": [0.5], "loc.g.sd": 1.0, "scale.g.sd": 0.3}
    model = jx.Regression(
        jx.Censored(jx.Normal(), right=5), "y ~ (1 | g)", scale="~ (1 | g)", coef=coef
    )
    y, (z, weights) = np.minimum(COUNTS + X, 5), special.roots_hermitenorm(150)
    law = stats.norm(3 + z[:, None, None], np.exp(0.5 + 0.3 * z)[:, None])
    terms = np.where(y < 5, law.logpdf(y), law.logsf(5))
    each = [weights @ np.exp(terms[..., k == GROUP].sum(-1)) @ weights for k in range(6)]
    exact = np.log(np.divide(each, 2 * np.pi)).sum()
    np.testing.assert_allclose(model.log_likelihood(TABLE | {"y": y}), exact, atol=1e-5)


class Panel(jx.Model):
    """A random walk for each group, beside an effect that crosses the groups."""

    step: jax.Array = jx.param(jx.positive)
    walk: jax.Array = jx.process(
        lambda m: jx.Normal(1.0, 2.0), lambda m, last: jx.Normal(last, m.step), over="t", by="g"
    )
    rater: jax.Array = jx.effect("r", lambda m: jx.Normal(0.0, 0.7))

    def log_prob(self, row):
        return jx.Normal(self.walk + self.rater, 0.5).log_prob(row["x"])

    def sample(self, key, row):
        return {"x": jx.Normal(self.walk + self.rater, 0.5).sample(key)}


def panel(seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(TABLE | {"t": random.integers(3, 12, 30), "r": random.integers(0, 4, 30)})
    age = (table["t"] - table.groupby("g")["t"].transform("min")).to_numpy()
    same = lambda name: np.equal.outer(*[np.unique(table[name], return_inverse=True)[1]] * 2)
    cov = same("g") * (4 + 0.09 * np.minimum.outer(age, age)) + 0.49 * same("r") + 0.25 * np.eye(30)
    return table, cov


def test_chains_with_gaps_and_ties_beside_a_crossed_effect():
    tables, covs = zip(*map(panel, range(5)), strict=True)
    fits = jx.mle(Panel(step=0.3), list(tables), batched=True, fixed="step")
    exact = [stats.multivariate_normal(np.ones(30), cov).logpdf(X) for cov in covs]
    np.testing.assert_allclose(fits.loglik, exact)


def test_draws_have_the_covariance_of_the_model():
    table, cov = panel(0)
    design = {name: np.unique(table[name], return_inverse=True)[1] for name in "gr"}
    design["t"] = table["t"].to_numpy()
    draw = lambda key: jx.simulate(Panel(step=0.3), key, design=design)["x"]
    draws = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 4000))
    white = np.linalg.solve(np.linalg.cholesky(cov), np.transpose(draws) - 1)
    np.testing.assert_allclose(white @ white.T / 4000, np.eye(30), atol=0.1)


def test_the_error_of_laplace_is_estimated_where_there_is_no_quadrature():
    sleep = {
        "g": np.arange(400) // 10,
        "y": np.random.default_rng(1).poisson(np.tile([1, 3, 0.5, 2], 10).repeat(10)),
    }
    fit = jx.mle(jx.Regression(jx.Poisson(), "y ~ (1 | g)"), sleep, nodes=1)
    without = lambda x: x.replace(integration=x.integration._replace(dimensions=0))
    blind = jx.Fit(fit.problems.transform(without), fit.solution)
    np.testing.assert_allclose(blind.integration_error.loglik, fit.integration_error.loglik, 0.3)
    np.testing.assert_allclose(
        blind.integration_error.shift, fit.integration_error.shift, atol=5e-3
    )


def test_unequal_groups_take_room_in_proportion_to_the_rows():
    g = np.concatenate([np.zeros(20_000), np.arange(1, 5001)])
    problem = take_in(
        jx.Regression(jx.Poisson(), "y ~ (1 | g)"), {"g": g, "y": 0 * g}
    ).batch.groups[0]
    assert problem.grouping.rows.size < 2 * len(g)


@pytest.mark.parametrize(
    ("formula", "fixed", "bars"),
    [
        ("(1|a/b)", "1", [Bar("1", ("a",), True), Bar("1", ("a", "b"), True)]),
        ("x + (0 + x || `a b`:C(c)) - 1", "x - 1", [Bar("0 + x", ("a b", "c"), False)]),
        ("I(a | b) + (x + z)**2", "I(a | b) + (x + z)**2", []),
    ],
)
def test_random_terms_are_read(formula, fixed, bars):
    assert separate(formula) == (fixed, bars)


class Misread(jx.Model):
    u: jax.Array = jx.effect("g", lambda m: jx.Normal(0.0, 1.0))

    def log_prob(self, row):
        return -((row["x"] - self.u * row["g"]) ** 2)


class Classes(jx.Model):
    u: jax.Array = jx.effect("g", lambda m: jx.Bernoulli(0.5))

    def log_prob(self, row):
        return -jnp.square(row["x"] - self.u)


def _counts(formula="y ~ (1 | g)"):
    return jx.Regression(jx.Poisson(), formula)


MANY = np.random.default_rng(0).integers(0, 30_000, (3, 400_000))


@pytest.mark.parametrize(
    ("model", "changes", "options", "words"),
    [
        (_counts(), {"g": [None, *TABLE["g"][1:]]}, {}, "label in column 'g' is missing at row 0"),
        (_counts(), {"g": np.ones(30)}, {}, "only one level"),
        (_counts("y ~ (1 | h)"), {}, {}, "'h', which is not a column"),
        (_counts("y ~ x"), {}, {"reml": True}, "has none"),
        (Panel(), {"r": GROUP, "t": X}, {}, "unevenly spaced"),
        (Panel(), {"r": GROUP, "t": np.arange(30) * 10**9}, {}, "steps, and the limit is"),
        (Panel(), {"r": GROUP, "t": GROUP}, {"reml": True}, "jx.Regression"),
        (_counts("y ~ (1 | g) + (1 | x)"), {"x": np.arange(30) % 7}, {"nodes": 9}, "too many"),
        (_counts("y ~ (1 | g) + (1 | x)"), dict(zip("gxy", MANY, strict=True)), {}, "too large"),
        (Misread(), {}, {}, "holds text"),
        (Classes(), {}, {}, "discrete"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_refused(model, changes, options, words):
    with pytest.raises((jx.DataError, jx.ModelError), match=words):
        jx.mle(model, TABLE | changes, **options)
