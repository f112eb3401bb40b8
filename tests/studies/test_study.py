"""Studies against exactly known answers."""

import functools
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from scipy import special, stats

import jaxest as jx
from jaxest.core.layout import params_of
from jaxest.studies.measures import performance

N = 10


class Gaussian(jx.Model):
    mean: jax.Array = jx.param()
    variance: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.mean, jnp.sqrt(self.variance))

    def sample(self, key, row=None):
        return self.mean + jnp.sqrt(self.variance) * jax.random.normal(key)


class Line(jx.Model):
    slope: jax.Array = jx.param()

    def log_prob(self, row):
        return jax.scipy.stats.norm.logpdf(row["y"], self.slope * row["x"])

    def sample(self, key, row):
        return {"y": self.slope * row["x"] + jax.random.normal(key)}


TRUTH = Gaussian(mean=1.0, variance=4.0)
X = np.linspace(-1, 2, N)


def student(x):
    se = x.std(ddof=1) / np.sqrt(N)
    reach = stats.t.ppf(0.975, N - 1) * se
    return jx.Estimate(
        {"mean": x.mean(), "variance": x.var(ddof=1)},
        {"mean": se},
        {"mean": (x.mean() - reach, x.mean() + reach)},
    )


def row(result, **labels):
    frame = result.to_frame()
    for name, value in labels.items():
        frame = frame[frame[name] == value]
    assert len(frame) == 1
    return frame.iloc[0]


def assert_near(found, **exact):
    for measure, value in exact.items():
        assert abs(found[measure] - value) < 3.5 * found[f"{measure}_mcse"], (measure, found)


@pytest.fixture(scope="module")
def normal():
    targets = {"sd": lambda m: jnp.sqrt(m.variance)}
    return jx.study(
        TRUTH, n=N, replicates=20_000, key=1, estimators=[jx.mle, student], targets=targets
    )


def test_the_normal_mle_has_its_exact_bias_coverage_width_and_power(normal):
    z, chi2 = stats.norm.ppf(0.975), stats.chi2(N - 1)
    critical = z * np.sqrt((N - 1) / N)
    sd = 2 * np.sqrt(2 / N) * np.exp(special.gammaln(N / 2) - special.gammaln((N - 1) / 2))
    shifted = stats.nct(N - 1, np.sqrt(N) / 2)
    assert_near(
        row(normal, estimator="mle", parameter="mean"),
        bias=0,
        empirical_se=2 / np.sqrt(N),
        model_se=2 * np.sqrt(N - 1) / N,
        coverage=2 * stats.t.cdf(critical, N - 1) - 1,
        width=2 * z * sd / np.sqrt(N),
        power=shifted.sf(critical) + shifted.cdf(-critical),
    )
    reach = np.exp(z * np.sqrt(2 / N))
    assert_near(
        row(normal, estimator="mle", parameter="variance"),
        bias=-4 / N,
        rmse=4 * np.sqrt(2 * N - 1) / N,
        coverage=chi2.cdf(N * reach) - chi2.cdf(N / reach),
    )
    assert_near(row(normal, estimator="mle", parameter="sd"), bias=sd - 2)
    assert_near(row(normal, estimator="student", parameter="mean"), coverage=0.95)
    assert_near(
        row(normal, estimator="student", parameter="sd"), bias=sd * (N / (N - 1)) ** 0.5 - 2
    )
    assert row(normal, estimator="student", parameter="variance")["used_interval"] == 0


def test_monte_carlo_errors_match_the_spread_between_studies(normal):
    outcome = normal.cells[0].outcomes["mle"]
    parts = [performance(outcome.take(slice(k, None, 100)), "variance", 2.0) for k in range(100)]
    for measure in ("bias", "empirical_se", "model_se", "rmse", "coverage", "width", "power"):
        spread = np.std([part[measure] for part in parts])
        claimed = np.mean([part[f"{measure}_mcse"] for part in parts])
        assert 0.8 < claimed / spread < 1.25, measure


def test_estimators_are_compared_in_pairs(normal):
    paired = row(normal.compare(), parameter="variance")
    assert_near(paired, bias=4 / N, mse=32 / (N - 1) - 16 * (2 * N - 1) / N**2)
    assert paired["bias_mcse"] < row(normal, estimator="mle", parameter="variance")["bias_mcse"] / 5
    assert row(normal.compare("student"), parameter="mean")["coverage"] < 0


@pytest.mark.quick
def test_any_replicate_replays(normal):
    frame = normal.replicates().to_frame().query("replicate == 12345 and estimator == 'mle'")
    data, fit = normal.dataset(12345), normal.replay(12345)
    np.testing.assert_allclose(frame["estimate"], [data.mean(), data.var(), data.std()], 1e-6)
    np.testing.assert_allclose(frame["se"][:2], fit.flat_se, 1e-6)
    assert set(frame["status"]) == {"MAXIMUM"}


def test_chunks_change_no_dataset_and_keys_and_conditions_do():
    first = lambda x: {"mean": x[0]}
    run = lambda **options: jx.study([TRUTH] * 2, n=N, replicates=50, estimators=first, **options)
    drawn = lambda result: result.replicates()["estimate"]
    for size in (1, 7):
        np.testing.assert_array_equal(drawn(run(chunk_size=size)), drawn(run()))
    assert len({*drawn(run()), *drawn(run(key=jax.random.key(1)))}) == 200


def test_a_dataset_holds_the_numbers_that_jax_itself_draws():
    def mixed(key, n):
        keys = jax.random.split(key, n)
        return {
            "wide": jax.vmap(jax.random.uniform)(keys),
            "narrow": jax.random.uniform(key, (n, 3), jnp.float32),
            "count": jax.vmap(lambda k: jax.random.poisson(k, 3.0))(keys),
        }

    first = lambda data: {"mean": data["wide"][0]}
    result = jx.study(TRUTH, n=40, replicates=2, key=3, generator=mixed, estimators=first)
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(3), 0), 9)
    for name, column in jax.jit(mixed, static_argnums=1)(key, 40).items():
        np.testing.assert_array_equal(result.dataset(9)[name], column)


def test_a_function_whose_globals_change_runs_anew():
    def shifted(x):
        return {"mean": x.mean() + shift}

    found = []
    for shift in (0.0, 1.0):  # noqa: B007
        found.append(jx.study(TRUTH, n=N, replicates=9, estimators=shifted).table["bias"][0])
    assert found[1] - found[0] == pytest.approx(1)


@pytest.fixture(scope="module")
def coins():
    a, b = 2.0, 3.0
    estimators = {
        "mle": jx.mle,
        "formula": lambda y: (y.sum() + a) / (N + a + b),
        "bayes": functools.partial(jx.posterior, prior={"p": jx.Beta(a, b)}),
    }
    truths = [jx.Bernoulli(p) for p in (0.1, 0.4, 0.8)]
    with pytest.warns(jx.EstimationWarning, match="BOUNDARY") as caught:
        result = jx.study(truths, n=N, replicates=3000, estimators=estimators, chunk_size=1500)
    assert len(caught) == 1
    return result


@pytest.mark.parametrize("condition, p", [(0, 0.1), (1, 0.4), (2, 0.8)])
def test_the_beta_binomial_estimator_has_its_exact_risk(coins, condition, p):
    risk = (N * p * (1 - p) + (2 - 5 * p) ** 2) / (N + 5) ** 2
    y = np.arange(N + 1)
    lower, upper = stats.beta.interval(0.95, y + 2, N - y + 3)
    coverage = stats.binom.pmf(y, N, p) @ ((lower <= p) & (p <= upper))
    assert_near(row(coins, condition=condition, estimator="bayes"), mse=risk, coverage=coverage)
    outcomes = coins.cells[condition].outcomes
    np.testing.assert_allclose(outcomes["bayes"].estimate, outcomes["formula"].estimate)
    assert_near(row(coins, condition=condition, estimator="mle"), bias=0, mse=p * (1 - p) / N)


def test_boundary_estimates_count_and_their_missing_intervals_show(coins):
    found = row(coins, condition=0, estimator="mle")
    assert abs(found["boundary"] / 3000 - 0.9**N) < 0.03
    assert (found["used"], found["failed"]) == (3000, 0)
    assert found["used_interval"] == found["used_se"] == 3000 - found["boundary"]
    assert found["coverage_all"] == pytest.approx(found["coverage"] * found["used_interval"] / 3000)
    assert "coverage_all" in coins.summary()


def test_failed_fits_are_counted_and_never_redrawn():
    def spoilt(key, n):
        x = 1 + jax.random.normal(key, (n,))
        return jnp.where(x[0] > 2, jnp.nan, x)

    estimators = {"mle": jx.mle, "median": lambda x: {"mean": jnp.median(jnp.nan_to_num(x))}}
    with pytest.warns(jx.EstimationWarning, match="NOT_FINITE") as caught:
        result = jx.study(TRUTH, n=N, replicates=200, generator=spoilt, estimators=estimators)
    bad = sum(np.isnan(result.dataset(k)).any() for k in range(200))
    found = row(result, estimator="mle", parameter="mean")
    assert len(caught) == 1 and bad > 10
    assert (found["failed"], found["not_finite"], found["used"]) == (bad, bad, 200 - bad)
    assert row(result.compare())["used"] == 200 - bad


@pytest.mark.usefixtures("hosted")
def test_a_wrong_model_needs_robust_intervals():
    def noisy(key, n, truth):
        x, noise = jax.random.normal(key, (2, n))
        return {"x": x, "y": truth["slope"] * x + 2 * noise}

    result = jx.study(
        {"slope": 0.5}, n=300, generator=noisy, model=Line(), interval=["wald", "robust"]
    )
    assert_near(row(result, estimator="mle (wald)"), bias=0, coverage=2 * stats.norm.cdf(0.98) - 1)
    assert_near(row(result, estimator="mle (robust)"), coverage=0.95)


@pytest.mark.usefixtures("hosted")
def test_profile_intervals_have_their_exact_coverage():
    result = jx.study(TRUTH, n=N, replicates=600, interval="profile", level=0.9)
    critical = np.sqrt((N - 1) * np.expm1(stats.chi2.ppf(0.9, 1) / N))
    assert_near(row(result, parameter="mean"), coverage=2 * stats.t.cdf(critical, N - 1) - 1)
    data, outcome = result.dataset(3), result.cells[0].outcomes["mle"]
    reach = critical * data.std(ddof=1) / np.sqrt(N)
    np.testing.assert_allclose(outcome.upper[3, 0], data.mean() + reach, 1e-5)


def test_designs_are_fixed_or_drawn():
    truth, exact = Line(slope=0.5), 1 / np.sqrt(X @ X)
    fixed = jx.study(truth, design={"x": X}, null={"slope": 0.5})
    assert_near(row(fixed), empirical_se=exact, coverage=0.95, power=0.05)
    assert row(fixed)["n"] == N and row(fixed)["model_se"] == pytest.approx(exact)
    drawn = jx.study(truth, n=N, design=lambda key, n: {"x": jax.random.normal(key, (n,))})
    assert_near(row(drawn), mse=1 / (N - 2))


def test_a_function_may_return_a_fit_or_a_model():
    estimators = {
        "verb": "mle",
        "fit": lambda data: jx.mle(Line(), data),
        "model": lambda model, d: model.replace(slope=d["x"] @ d["y"] / (d["x"] @ d["x"])),
    }
    result = jx.study(Line(slope=0.5), design={"x": X}, replicates=40, estimators=estimators)
    np.testing.assert_allclose(result.table["bias"], result.table["bias"][0], atol=1e-7)
    np.testing.assert_allclose(result.table["width"][1], result.table["width"][0], 1e-6)


def test_a_function_that_jax_cannot_trace_runs_on_each_replicate():
    prior = {"p": jx.Beta(2.0, 3.0)}
    estimators = {
        "batched": jx.Estimator(jx.posterior, prior=prior),
        "single": lambda y: jx.posterior(jx.Bernoulli(), y, prior),
        "numpy": lambda y: (np.count_nonzero(y) + 2) / (N + 5),
        "masked": lambda y: {"p": (len(y[y > 0]) + 2) / (N + 5)},
    }
    targets = {"q": lambda m: 1 - m.p}
    result = jx.study(jx.Bernoulli(0.4), n=N, replicates=6, estimators=estimators, targets=targets)
    assert "cannot trace single, numpy and masked" in result.summary().replace("\n", " ")
    bias = result.table["bias"][0]
    np.testing.assert_allclose(result.table["bias"], [bias, -bias] * 4, 1e-4)
    np.testing.assert_allclose(result.table["width"][:4], result.table["width"][0], 1e-3)


def test_fixed_parameters_are_left_out():
    result = jx.study(TRUTH, n=N, replicates=2000, fixed=["mean"])
    assert_near(row(result), bias=0, mse=32 / N)


def test_a_start_at_the_truth_is_avoided(normal, coins):
    assert not normal.notes and normal.plan.start(0, "mle")[0].mean is None
    assert not coins.notes and coins.plan.start(0, "mle")[0].p is None
    assert not jx.study(TRUTH, n=N, replicates=9, model=Gaussian()).notes


def test_mixture_labels_follow_the_truth():
    parts = jx.Normal(loc=jnp.array([4.0, -4.0]), scale=jnp.array([0.5, 1.5]))
    truth = jx.Mixture(parts, k=2, weights=jnp.array([0.3, 0.7]))
    first = {"first": lambda m: params_of(m)["loc"][0]}
    result = jx.study(truth, n=200, replicates=60, estimators="em", targets=first, restarts=2)
    assert np.abs(result.table["bias"]).max() < 0.06
    for name in ("loc[0]", "first"):
        assert row(result, parameter=name)["model_se"] == pytest.approx(0.5 / 60**0.5, rel=0.1)
    assert result.replay(0).params["loc"][0] > 3


def test_studies_pickle_and_keep_text_as_text(normal):
    again = pickle.loads(pickle.dumps(normal))
    assert again.summary() == normal.summary()
    with pytest.raises(jx.DataError, match="without its code"):
        again.dataset(0)
    plain = jx.study({"<b>$": TRUTH, "$x^$": TRUTH}, n=N, replicates=9)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plain)).dataset(1), plain.dataset(1))
    assert "<b>" not in plain._repr_html_()
    jx.plot(plain).canvas.draw()


@pytest.mark.quick
def test_the_plot_shows_risk_against_the_truth(coins):
    (panel,) = jx.plot(coins, measures="mse").axes
    curve = panel.containers[2].lines[0]
    np.testing.assert_allclose(curve.get_xdata().astype(float), [0.1, 0.4, 0.8])
    np.testing.assert_allclose(curve.get_ydata().astype(float), coins.table["mse"][2::3])
    with pytest.raises(jx.DataError, match="measure"):
        jx.plot(coins, measures="risk")


@pytest.mark.parametrize(
    "options, words",
    [
        ({"truth": Gaussian(mean=0.0)}, "needs a value for variance"),
        ({"truth": Gaussian(mean=0.0, variance=-1.0)}, "breaks its constraint"),
        ({"truth": {"mean": 0.0}}, "generator"),
        ({"n": None}, "Give n"),
        ({"n": [10, 0]}, "whole number"),
        ({"replicates": 0}, "replicates"),
        ({"level": 95}, "level=0.95"),
        ({"interval": "bca"}, "interval must be"),
        ({"estimators": "moments"}, "An estimator is"),
        ({"estimators": "bayes"}, "needs a prior"),
        ({"estimators": jnp.mean}, "what it estimates"),
        ({"generator": lambda key, n: np.sort(jax.random.normal(key, (n,)))}, "jax.numpy"),
        ({"replicate": 5}, "takes replicate="),
        ({"null": {"men": 0}}, "null names 'men'"),
        ({"targets": {"mean": lambda m: m.mean}}, "name of a parameter"),
    ],
)
def test_bad_requests_name_their_cause(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jx.study(**{"truth": TRUTH, "n": N, "replicates": 4} | options)


@pytest.mark.quick
def test_calibration_distrusts_a_small_normal_sample():
    fit = jx.mle(Gaussian(), X)
    result = jx.calibrate(fit, jax.random.key(0), replicates=5000)
    exact = 2 * stats.t.cdf(stats.norm.ppf(0.975) * np.sqrt((N - 1) / N), N - 1) - 1
    assert_near(row(result, parameter="mean"), coverage=exact)
    assert_near(row(result, parameter="variance"), bias=-X.var() / N)
    assert not result.trustworthy and "cannot be trusted" in result.message
    assert pickle.loads(pickle.dumps(result)).message == result.message


def test_calibration_repeats_the_fits_design_weights_and_prior():
    data, weights = {"x": X[:6], "y": X[:6] ** 2}, np.array([1, 0, 2, 3, 1, 3])
    information = weights @ X[:6] ** 2
    result = jx.calibrate(jx.mle(Line(), data, weights=weights))
    assert result.trustworthy and row(result)["n"] == N
    assert row(result)["model_se"] == pytest.approx(information**-0.5)
    shrunk = jx.mle(Line(), data, weights=weights, prior={"slope": jx.Normal(0.0, 1.0)})
    assert_near(row(jx.calibrate(shrunk)), bias=-shrunk.params["slope"] / (information + 1))
    with pytest.raises(jx.DataError, match="not whole numbers"):
        jx.calibrate(jx.mle(Line(), data, weights=weights / 2))


def test_calibration_takes_a_member_of_a_batch_and_keeps_fixed_values():
    fits = jx.mle(Gaussian(mean=0.0), np.stack([X, 3 * X]), batched=True, fixed=["mean"])
    found = row(jx.calibrate(fits[1]))
    assert found["n"] == N and found["truth"] == pytest.approx(9 * X @ X / N)
    assert_near(found, bias=0)
    with pytest.raises(jx.DataError, match="one fit"):
        jx.calibrate(fits)
    with pytest.raises(jx.DataError, match="reached a maximum"):
        jx.calibrate(quietly(jx.mle, jx.Normal(), np.ones(N)))


def test_calibration_keeps_what_was_missing_missing():
    class Gappy(Gaussian):
        accepts_missing = True

        def log_prob(self, x):
            return jnp.where(jnp.isnan(x), 0, super().log_prob(jnp.nan_to_num(x)))

    fit = jx.mle(Gappy(variance=1.0), np.where(X > 0.1, np.nan, X), fixed=["variance"])
    assert_near(row(jx.calibrate(fit)), empirical_se=0.5)


def test_a_study_leaves_the_warning_filters_alone():
    before = list(warnings.filters)
    jx.study(TRUTH, n=N, replicates=4)
    assert warnings.filters == before


class Wave(jx.Model):
    frequency: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        return jax.scipy.stats.norm.logpdf(row["y"], jnp.sin(self.frequency * row["t"]), 2.0)

    def sample(self, key, row=None):
        return {"y": jnp.sin(self.frequency * row["t"]) + 2 * jax.random.normal(key)}


class Waves(Wave):
    def log_prob(self, row):
        return Wave(frequency=self.frequency[0]).log_prob(row)

    def sample(self, key, row=None):
        return Wave(frequency=self.frequency[0]).sample(key, row)


@pytest.mark.filterwarnings("ignore::jaxest.EstimationWarning")
def test_a_study_starts_at_the_truth_only_if_asked(tmp_path):
    def estimates(truth, **options):
        result = jx.study(truth, design={"t": np.linspace(0, 10, 30)}, replicates=40, **options)
        return result, result.replicates()["estimate"]

    truth = Wave(frequency=3.0)
    (result, blind), (told, near) = estimates(truth), estimates(truth, start="truth")
    assert not result.notes and "frequency at the truth" in told.notes[0]
    assert np.std(blind) > 3 * np.std(near)
    np.testing.assert_allclose(estimates(truth, model=Wave())[1], blind)
    np.testing.assert_allclose(estimates(truth, chunk_size=7, checkpoint=tmp_path)[1], blind, 1e-5)
    assert result.replay(5).params["frequency"] == pytest.approx(blind[5], 1e-5)
    # An array with no declared shape cannot be unset.
    np.testing.assert_allclose(estimates(Waves(frequency=[3.0]))[1], blind, 1e-5)
    with pytest.raises(jx.CheckpointError, match="Pass start='data'"):
        estimates(truth, start="truth", checkpoint=tmp_path)
