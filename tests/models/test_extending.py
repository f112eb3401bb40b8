"""Families and wrappers written as a user would, in each place where a built-in can stand."""

import ast
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxest as jx

ROOT = Path(__file__).parents[2]
RNG = np.random.default_rng(0)
DOSE = RNG.uniform(-1, 1, 120)
TABLE = {"y": np.exp(0.5 * DOSE + 0.4 * RNG.normal(size=120)), "dose": DOSE}
REGIMES = np.exp(np.repeat([0.0, 3, 0, 3], 30) + 0.4 * RNG.normal(size=120))


class Lognormal(jx.Family):
    positional_fields = True
    support = "a positive number"
    support_bounds = (0.0, np.inf)

    loc: jax.Array = jx.param()
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        logs = jnp.log(self.as_value(row))
        return jax.scipy.stats.norm.logpdf(logs, *self.require_parameters()) - logs

    def in_support(self, row):
        return self.as_value(row) > 0

    def log_sf(self, x):
        return jx.special.log_ndtr((self.loc - jnp.log(x)) / self.scale)

    def sample(self, key, row=None):
        return jnp.exp(jax.random.normal(key, self.batch_shape()) * self.scale + self.loc)

    def start(self, data, key):
        logs = jnp.log(self.as_value(data))
        return self.fill_unset(loc=logs.mean(), scale=logs.std())


class Exponentiated(jx.Wrapper):
    support_bounds = (0.0, np.inf)

    def response_log_prob(self, response):
        return self.family.log_prob(jnp.log(response)) - jnp.log(response)

    def response_in_support(self, response):
        return response > 0

    def describe_support(self):
        return "a positive number"

    def response_sample(self, key):
        return jnp.exp(self.family.sample(key))

    def response_start(self, responses, data, key):
        return super().response_start(jnp.log(responses), data, key)

    def log_sf(self, x):
        return self.family.log_sf(jnp.log(x))


class Shifted(jx.Wrapper):
    shift: jax.Array = jx.const()

    def response_log_prob(self, response):
        return self.family.log_prob(response - self.shift)


OWN = {"family": Lognormal, "wrapper": lambda *x: Exponentiated(jx.Normal(*x))}
PLACES = {
    "regression": lambda family: jx.mle(jx.Regression(family, loc="dose"), TABLE),
    "censored": lambda family: jx.em(jx.Censored(family, right=1.5), TABLE["y"]),
    "mixture": lambda family: jx.em(jx.Mixture(family, k=2), REGIMES, restarts=2),
    "hmm": lambda family: jx.em(jx.HMM(family, k=2, initial="uniform"), REGIMES, restarts=2),
}


def assert_same(fit, other):
    assert fit.status == other.status == jx.Status.MAXIMUM
    np.testing.assert_allclose(fit.loglik, other.loglik, 1e-9)
    for name in other.params:
        np.testing.assert_allclose(fit.params[name], other.params[name], 1e-4, 1e-6)
        np.testing.assert_allclose(fit.se[name], other.se[name], 1e-4)


@pytest.mark.parametrize("place", PLACES)
def test_your_own_fit_as_the_built_in_does(place):
    built_in = PLACES[place](jx.LogNormal())
    for make in OWN.values():
        assert_same(PLACES[place](make()), built_in)


def test_a_wrapper_goes_outside_a_regression_too():
    fit = jx.mle(Exponentiated(jx.Regression(jx.Normal(), loc="dose")), TABLE)
    assert_same(fit, PLACES["regression"](jx.LogNormal()))


@pytest.mark.parametrize("kind", OWN)
def test_your_own_draw_and_refuse_rows(kind):
    drawn = jx.simulate(OWN[kind](0.3, 0.5), 0, 500)
    assert stats.kstest(np.log(drawn), stats.norm(0.3, 0.5).cdf).pvalue > 0.01
    with pytest.raises(jx.DataError, match="a positive number"):
        jx.mle(OWN[kind](), np.array([1.0, 2.0, -1.0]))


def test_a_wrapper_claims_only_what_it_has_written():
    shifted = Shifted(jx.Gamma(2.0, 1.0), shift=-1.0)
    hooks = ("sample", "log_cdf", "log_sf", "expected_value")
    assert not any(map(shifted.defines, hooks))
    assert shifted.support_bounds == (-np.inf, np.inf)
    with pytest.raises(jx.ModelError, match=r"log_sf.* from Shifted"):
        jx.Censored(shifted, right=1.0)


def test_a_family_of_vectors_reads_tables_by_name():
    class Spherical(jx.Multivariate):
        loc: jax.Array = jx.param()

        def log_prob(self, row):
            return -jnp.sum((self.as_vector(row, self.loc) - self.loc) ** 2, -1) / 2

        def start(self, data, key):
            return self.fill_unset(loc=self.as_vectors(data)[0])

    frame = pd.DataFrame(TABLE)
    fitted = jx.mle(Spherical(), frame).model
    np.testing.assert_allclose(fitted.loc, frame.mean())
    np.testing.assert_array_equal(fitted.prepare_data(frame[["dose", "y"]])[1], frame)


def test_a_regression_uses_the_density_of_a_subclass():
    class Doubled(jx.Poisson):
        def log_prob(self, row):
            return jx.Poisson(2 * self.rate).log_prob(row)

    model = jx.Regression(Doubled(), rate="x", intercept=False, coef=[0.5])
    model, data = model.prepare_data({"y": np.array([3.0]), "x": np.array([1.0])})
    density = model.log_prob(jx.extend.take(data, 0))
    np.testing.assert_allclose(density, stats.poisson.logpmf(3, 2 * np.exp(0.5)))


def test_an_edit_to_a_hook_inside_a_wrapper_is_seen(monkeypatch):
    class Counts(jx.Family):
        rate: jax.Array = jx.param(jx.positive)

        def log_prob(self, row):
            return self.log_prob_at_log(jnp.log(self.rate), row)

        def log_prob_at_log(self, log_rate, row):
            return row * log_rate - jnp.exp(log_rate)

    data = {"y": np.round(3 * TABLE["y"]), "dose": DOSE}
    before = jx.mle(jx.Regression(Counts(), rate="dose"), data)
    monkeypatch.setattr(Counts, "log_prob_at_log", lambda _, z, x: x * z - 2 * jnp.exp(z))
    after = jx.mle(jx.Regression(Counts(), rate="dose"), data)
    np.testing.assert_allclose(
        before.params["rate"] - after.params["rate"], [np.log(2), 0], atol=1e-6
    )
    with pytest.raises(jx.ModelError, match="has changed"):
        jx.profile(before)


@pytest.mark.parametrize("edit", [("discrete", True), ("support_bounds", (1.0, np.inf))])
def test_an_edit_to_an_attribute_is_seen(monkeypatch, edit):
    fit = jx.mle(jx.Censored(Lognormal(), right=1.5), TABLE["y"])
    monkeypatch.setattr(Lognormal, *edit, raising=False)
    with pytest.raises(jx.ModelError, match="has changed"):
        fit.require_unchanged()


def test_a_batch_of_mixtures_pools_the_structure_of_its_components():
    whole = RNG.normal(size=(2, 60, 2)) + np.repeat([0, 6], 30)[:, None]
    whole[1, 0, 0] = np.nan
    model = jx.Mixture(jx.MultivariateNormal(), k=2)
    assert jx.em(model, list(whole), batched=True, restarts=1).converged.all()


def test_apply_checks_the_data_and_sees_an_edit():
    power = [1]
    scaled = lambda model, x: (x / model.scale) ** power[0]
    for power[0] in (1, 2):
        found = jx.extend.apply(scaled, Lognormal(0.0, 2.0), [2.0, 4.0, 6.0])
        np.testing.assert_allclose(found, np.array([1, 2, 3]) ** power[0])
    with pytest.raises(jx.DataError, match="a positive number"):
        jx.extend.apply(scaled, Lognormal(0.0, 2.0), [2.0, -4.0])


def test_built_in_models_import_only_public_names():
    public = {
        "jaxest.extend": jx.extend.__all__,
        "jaxest.extend.special": jx.extend.special.__all__,
        "jaxest.special": jx.special.__all__,
    }
    private = [
        f"{path.name}: {node.module}.{alias.name}"
        for path in (Path(jx.__file__).parent / "models").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and re.match(r"jaxest\.(?!models|_types)", node.module)
        for alias in node.names
        if alias.name not in public.get(node.module, jx.__all__)
    ]
    assert private == []


def test_the_manual_lists_every_hook_and_tool():
    def unlisted(names, page):
        text = (ROOT / "docs" / page).read_text()
        return [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)]

    declared = [*vars(jx.Model), *inspect.get_annotations(jx.Model)]
    assert unlisted([name for name in declared if name[0] != "_"], "models.md") == []
    assert unlisted([*jx.extend.__all__, *jx.extend.special.__all__], "extending.md") == []
