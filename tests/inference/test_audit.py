"""`jx.audit` finds planted bugs, names their method, and passes correct models."""

import pickle

import jax
import jax.numpy as jnp
import latent_models as lm
import numpy as np
import pytest
from estimate import test_em as written
from jax.scipy.stats import norm

import jaxest as jx

X = written.beta_sample(3, 5, 500)


class Line(jx.Model):
    """A regression whose noise has one of several faults, chosen by a constant."""

    slope: jax.Array
    scale: jax.Array = jx.param(jx.positive)
    fault: jax.Array = jx.const(default=0)

    def log_prob(self, row):
        return norm.logpdf(row["y"], self.slope * row["x"], self.scale)

    def sample(self, key, row):
        noise = jax.random.normal(key)
        flat = jax.random.uniform(key, minval=-(3**0.5), maxval=3**0.5)
        noise = jnp.array([noise, 1.05 * noise, flat, jnp.log(noise)])[self.fault]
        return {"y": self.slope * row["x"] + self.scale * noise}


DESIGN = {"x": np.linspace(-1, 3, 50)}


def failed(report):
    return [finding.check for finding in report.findings if finding.passed is False]


@pytest.mark.parametrize(
    ("fault", "check"),
    [(1, "score has mean zero"), (2, "information equality"), (3, "draws are possible")],
)
@pytest.mark.quick
def test_a_wrong_sampler(fault, check):
    report = jx.audit(Line(slope=2, scale=3, fault=fault), design=DESIGN)
    assert failed(report) == [check]
    assert report.suspects == ("sample", "log_prob")
    assert not report
    assert fault == 3 or "of scale" in report.message


def test_no_false_alarm_at_any_scale():
    for seed, scale in enumerate(np.geomspace(1e-8, 1e8, 20)):
        report = jx.audit(Line(slope=scale, scale=scale), design=DESIGN, key=seed)
        assert [finding.passed for finding in report.findings] == [True] * 3, report


def test_no_false_alarm_at_a_kink_a_moving_support_or_a_rare_event():
    class Awkward(jx.Model):
        loc: jax.Array
        high: jax.Array = jx.param(jx.positive)
        logit: jax.Array

        def log_prob(self, row):
            uniform = jnp.where(row[1] < self.high, -jnp.log(self.high), -jnp.inf)
            rare = row[2] * self.logit - jax.nn.softplus(self.logit)
            return -jnp.abs(row[0] - self.loc) + uniform + rare

        def sample(self, key, row=None):
            first, second = jax.random.split(key)
            u = jax.random.uniform(second, (2,))
            x = self.loc + jax.random.laplace(first)
            return jnp.array([x, self.high * u[0], u[1] < jax.nn.sigmoid(self.logit)])

    for logit in range(-16, 1, 2):
        report = jx.audit(Awkward(loc=1, high=2, logit=logit), jax.random.key(-logit))
        assert report.passed, report
        assert "The support depends on high" in report.summary()


def test_a_sampler_of_dependent_rows():
    class Autoregression(jx.Model):
        phi: jax.Array = jx.param(jx.interval(-1, 1))
        drawn: jax.Array = jx.const()

        def log_likelihood(self, x):
            return norm.logpdf(x, self.phi * jnp.append(0, x[:-1])).sum()

        def sample_data(self, key, n):
            step = lambda x, noise: (self.drawn * x + noise,) * 2
            return jax.lax.scan(step, 0.0, jax.random.normal(key, (n,)))[1]

    assert jx.audit(Autoregression(phi=0.5, drawn=0.5), n=100).passed
    report = jx.audit(Autoregression(phi=0.5, drawn=0.45), n=100)
    assert report.suspects == ("sample_data", "log_likelihood")


class Planted(written.BetaMixture):
    fault: jax.Array = jx.const(default=0)

    def expected_stats(self, x):
        first, second = self.parts(x)
        w = jax.nn.sigmoid(second - first - (self.fault == 1) * jax.scipy.special.logit(self.pi))
        w = jnp.where(self.fault == 2, jnp.round(w), w)
        return w, 1 - w, (1 - w) * jnp.log(x), w * jnp.log1p(-x)

    def m_step(self, stats):
        new = super().m_step(stats)
        return self.replace(
            pi=jnp.where(self.fault == 3, self.pi, new.pi),
            a=jnp.where(self.fault == 4, 1.002 * new.a, new.a),
            b=jnp.where(self.fault == 5, -new.b, new.b),
        )


@pytest.mark.parametrize(
    ("fault", "suspects", "words"),
    [
        (0, (), "No check failed"),
        (1, ("expected_stats",), "no linear function"),
        (2, ("expected_stats",), "no linear function"),
        (3, ("m_step",), "never moves pi"),
        (4, ("m_step",), "leaves the maximum"),
        (5, ("m_step",), "NaN"),
    ],
)
def test_a_wrong_step_is_named(fault, suspects, words):
    report = jx.audit(Planted(pi=0.5, a=2.5, b=3.5, fault=fault), X)
    assert report.suspects == suspects
    assert words in report.message
    assert report.passed == (fault == 0)
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_step_that_leaves_a_fixed_parameter_alone_is_right():
    model = Planted(pi=0.5, a=2.5, b=3.5, fault=3)
    assert jx.audit(jx.mle(model, X, fixed=["pi"], weights=np.arange(500) % 3)).passed


def test_a_complete_density_that_disagrees_with_log_prob():
    class Both(lm.BetaMixture):
        power: jax.Array = jx.const()
        parts = written.BetaMixture.parts

        def log_prob(self, x):
            return written.BetaMixture.log_prob(self, x**self.power)

    assert jx.audit(Both(pi=0.4, a=2.5, b=3.5, power=1.0), X).passed
    report = jx.audit(Both(pi=0.4, a=2.5, b=3.5, power=1.1), X)
    assert report.suspects[0] == "complete_log_prob"


def test_a_written_q_shows_a_statistic_on_the_wrong_scale():
    class WithQ(written.CensoredExponential):
        factor: jax.Array = jx.const()

        def expected_stats(self, row):
            count, time = super().expected_stats(row)
            return count, self.factor * time

        def expected_log_likelihood(self, stats):
            return stats[0] * jnp.log(self.rate) - self.rate * stats[1]

    assert jx.audit(WithQ(rate=0.7, factor=1.0), written.lifetimes()).passed
    report = jx.audit(WithQ(rate=0.7, factor=1.01), written.lifetimes())
    assert report.suspects == ("expected_stats", "expected_log_likelihood")


def test_an_automatic_model_is_audited_on_its_own_draws():
    report = jx.audit(lm.Occupancy(psi=0.6, p=0.3))
    assert list(report.to_frame()["result"]) == ["passed"] * 6


def test_a_whole_data_e_step_cannot_be_told_from_its_m_step():
    class Rates(written.PoissonRates):
        share: jax.Array = jx.const()

        def e_step(self, data):
            return jnp.where(jnp.isnan(data["x"]), self.share * self.tau, data["x"]), data["y"]

        def m_step(self, stats):
            new = super().m_step(stats)
            return self.replace(beta=new.beta, tau=new.tau)

    data = {"x": np.array([np.nan, 4, 9]), "y": np.array([5.0, 9, 14])}
    assert jx.audit(Rates(beta=1, tau=np.ones(3), share=1.0), data).passed
    report = jx.audit(Rates(beta=1, tau=np.ones(3), share=0.9), data)
    assert report.suspects == ("e_step", "m_step")


@pytest.mark.parametrize(
    "model",
    [
        jx.Normal(1.0, 2.0),
        jx.Mixture(jx.Normal(np.array([0.0, 3.0]), np.array([1.0, 0.5])), weights=[0.3, 0.7]),
    ],
    ids=["family", "mixture"],
)
def test_built_in_models_pass(model):
    report = jx.audit(model)
    assert report.passed, report


def test_requests_that_cannot_be_met():
    with pytest.raises(jx.DataError, match="needs data"):
        jx.audit(written.START)
    with pytest.raises(jx.DataError, match="value for psi and p"):
        jx.audit(lm.Occupancy())
    with pytest.raises(jx.ModelError, match="instance"):
        jx.audit(Line)
