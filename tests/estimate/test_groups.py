"""One fit for each group of a long table, and labels on all that follows from it."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxest as jx
from jaxest.core.data.grouping import take_in_groups

SITES = ["east", "north", "west"]
FORMULA = "y ~ x + kind"
POISSON = jx.Regression(jx.Poisson(), FORMULA)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat(SITES, [60, 25, 40]))
    x, n = rng.normal(size=len(site)), len(site)
    columns = {"x": x, "kind": rng.choice(["a", "b"], n), "y": rng.poisson(np.exp(1 + 0.3 * x))}
    return pd.DataFrame({"site": site, **columns, "firm": np.arange(n) % 9}, rng.permutation(n))


@pytest.fixture(scope="module")
def fits(table):
    return jx.mle(POISSON, table, by="site")


def intake(model, data, by, **options):
    return take_in_groups(model, data, by=by, **{"weights": None, "batched": False} | options)


def live_rows(found):
    """Each dataset's columns side by side, with its weights, in the rows that count."""
    for k in found.members:
        problem = found.batch.member(k).groups[0]
        weights = np.ones(problem.rows) if problem.weights is None else problem.weights
        rows = np.column_stack([*problem.columns, weights])[: problem.length]
        yield rows[rows[:, -1] > 0]


@pytest.mark.quick
def test_each_group_has_the_fit_that_statsmodels_gives_it(table, fits):
    assert fits.groups == SITES
    frame = fits.to_frame()
    for site, part in table.groupby("site"):
        peer = smf.poisson(FORMULA, part).fit(disp=0)
        terms = ["Intercept", "x", "kind[T.b]"]
        own = frame[frame["site"] == site][["estimate", "se", "z", "p"]]
        theirs = np.column_stack(
            [x[terms] for x in (peer.params, peer.bse, peer.tvalues, peer.pvalues)]
        )
        assert_allclose(own, theirs, 1e-4, 1e-9)
        assert fits.group(site).nobs == len(part)
    assert_allclose(jx.predict(fits.group("west")).value, peer.predict(), 1e-6)


def test_labels_follow_through(table, fits, tmp_path):
    robust = jx.robust(fits, "firm")
    peer = smf.poisson(FORMULA, west := table[table["site"] == "west"]).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": west["firm"], "use_correction": False}
    )
    assert_allclose(robust.group("west").se["rate"][1], peer.bse["x"], 1e-5)
    jx.save(robust, tmp_path / "fits")
    results = [
        loaded := jx.load(tmp_path / "fits"),
        pickle.loads(pickle.dumps(fits)),
        fits.restarts,
        jx.derive(fits, "rate[x]"),
        jx.wald_test(fits, "rate[x]"),
        jx.predict(fits, table.head(2)),
        jx.compare(fits, robust),
    ]
    for result in results:
        assert result.groups == list(result.to_frame()["site"].unique()) == SITES
        assert "dataset" not in result.to_frame()
    assert loaded.group("west").source.data["y"].tolist() == west["y"].tolist()
    assert "west" in fits.summary()
    with pytest.raises(jx.DataError, match=r"no group 'south'.*'east'"):
        fits.group("south")


def test_a_group_that_fails_spoils_no_other(table, fits):
    spoiled = table.assign(y=np.where(table["site"] == "north", -1, table["y"]))
    with pytest.warns(jx.EstimationWarning, match=r"group\('north'\)"):
        found = jx.mle(POISSON, spoiled, by="site")
    assert found.converged.tolist() == [True, False, True]
    assert_allclose(found.params["rate"][::2], fits.params["rate"][::2])


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "kind", [pd.DataFrame, pl.from_pandas, pa.table, lambda x: x.to_dict("list")]
)
def test_a_long_table_is_read_as_the_list_of_its_groups(kind, seed):
    rng = np.random.default_rng(seed)
    gaps = lambda x: np.where(rng.random(90) < 0.1, None, x)
    long = pd.DataFrame({
        "a": gaps(rng.choice(["u", "v"], 90)), "b": pd.array(gaps(np.arange(90) % 2), "Int64"),
        "x": gaps(rng.normal(size=90)).astype(float), "y": rng.poisson(2, 90),
        "w": rng.integers(3, size=90),
    })  # fmt: skip
    model = jx.Regression(jx.Poisson(), "y ~ center(x)" if seed % 2 else "y ~ .")
    options = {"weights": "w", "missing": "drop"}
    found = intake(model, kind(long), ["a", "b"], **options)
    parts = {label: part.drop(columns=["a", "b"]) for label, part in long.groupby(["a", "b"])}
    listed = intake(model, parts, None, batched=True, **options)
    assert found.batch.labels.values == listed.batch.labels.values == tuple(parts)
    for ours, theirs in zip(live_rows(found), live_rows(listed), strict=True):
        assert_allclose(ours, theirs)


def test_groups_of_very_unequal_sizes_keep_their_rows():
    sizes = np.r_[np.full(600, 2), 5000, 1]
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    found = intake(jx.Normal(), labels * 1.0, labels, weights=labels + 1)
    assert len(found.batch.groups) > 1
    for k, rows in enumerate(live_rows(found)):
        assert rows.tolist() == [[k, k + 1]] * sizes[k]


def test_categories_keep_their_order_and_bad_labels_are_named(table):
    ordered = table.assign(site=pd.Categorical(table["site"], ["west", "none", "east", "north"]))
    assert intake(POISSON, ordered, "site").batch.labels.values == ("west", "east", "north")
    for by, data, words in [
        ("place", table, "'place', which is not a column"),
        ("site", table.assign(site=[None, *table["site"][1:]]), "missing in row 0"),
        (np.arange(3), table, "unequal lengths: 3 and 125"),
        (table["site"].sort_index(), table, "another order"),
    ]:
        with pytest.raises(jx.DataError, match=words):
            jx.mle(POISSON, data, by=by)


class Scaled(jx.Model):
    """An exponential, for data that it first divides by their largest."""

    rate: jnp.ndarray = jx.param(jx.positive)

    def prepare_data(self, data):
        return self, {"t": data["t"] / data["t"].max()}

    def log_prob(self, row):
        return jnp.log(self.rate) - self.rate * row["t"]

    def expected_stats(self, row):
        return 1.0, row["t"]

    def m_step(self, stats):
        return self.replace(rate=stats[0] / stats[1])


def test_a_users_model_prepares_each_group_apart(table):
    times = table.assign(t=np.exp(table["x"]), status=table["site"])
    found = jx.em(Scaled(), times, by="status")
    each = times.groupby("site")["t"]
    assert_allclose(found.params["rate"], each.max() / each.mean(), 1e-6)
    assert found.to_frame()["group_status"].tolist() == SITES


def test_a_posterior_for_each_group(table):
    found = jx.posterior(jx.Poisson(), table[["site", "y"]], {"rate": jx.Gamma(2, 1)}, by="site")
    each = table.groupby("site")["y"]
    assert_allclose(found.mean["rate"], (2 + each.sum()) / (1 + each.size()))
    assert found.group("north").mean["rate"] == found.mean["rate"][1]
    assert found.to_frame()["site"].tolist() == SITES
    with pytest.raises(jx.DataError, match="different groups"):
        jx.posterior(jx.Poisson(), table["y"], found.as_prior(), by=table["site"].str.upper())
