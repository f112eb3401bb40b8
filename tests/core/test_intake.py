"""Data as people have it give the result of clean data, or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from user_models import Gaussian, Lifetime, assert_same_fit

import jaxest as jx

RNG = np.random.default_rng(0)
CLEAN = {"time": RNG.integers(1, 120, 30) * 1.0, "event": 1.0 * (RNG.random(30) < 0.7)}
FRAME = pd.DataFrame(CLEAN)
MODEL, NORMAL = Lifetime(shape=1, scale=1), Gaussian(mean=0, variance=1)


def changed(column, row, value):
    return CLEAN | {column: np.where(np.arange(30) == row, value, CLEAN[column])}


TABLES = {
    "lists": {name: column.tolist() for name, column in CLEAN.items()},
    "records": FRAME.to_dict("records"),
    "structured": FRAME.to_records(),
    "jax": jax.tree.map(jnp.asarray, CLEAN),
    "float32": FRAME.astype("float32"),
    "small integers": FRAME.astype("uint8"),
    "nullable": FRAME.astype({"time": "Int64", "event": "boolean"}),
    "arrow-backed": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": FRAME.astype({"time": "category", "event": bool}),
    "objects": FRAME.astype(object),
    "shuffled": FRAME.sample(frac=1, random_state=0),
    "series": dict(FRAME.items()),
    "unused columns": FRAME.assign(name="a", gap=np.nan, day=pd.Timestamp("2020-01-01")),
    "polars": pl.DataFrame(CLEAN).with_columns(pl.col("event") > 0, name=pl.lit("a")),
    "arrow": pa.table(CLEAN),
    "masked": {name: np.ma.masked_array(column) for name, column in CLEAN.items()},
    "thin": CLEAN | {"time": CLEAN["time"][:, None]},
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables(kind):
    assert_same_fit(jx.mle(MODEL, TABLES[kind]), jx.mle(MODEL, CLEAN))


@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.int8, pd.Series, pl.Series, pa.array, pd.DataFrame, lambda x: x[:, None]],
)
def test_single_columns(convert):
    assert_same_fit(jx.mle(NORMAL, convert(CLEAN["time"])), jx.mle(NORMAL, CLEAN["time"]))


def test_a_thin_column_does_not_broadcast_in_a_whole_data_model():
    class Slope(jx.Model):
        slope: jax.Array = 0.0

        def log_likelihood(self, data):
            return -jnp.sum((data["y"] - self.slope * data["x"]) ** 2) / 2

    x, y = CLEAN["event"], CLEAN["time"]
    fit = jx.mle(Slope(), {"x": x, "y": y[:, None]})
    np.testing.assert_allclose(fit.params["slope"], x @ y / (x @ x))


HOLED = {
    "nan": changed("time", 4, np.nan),
    "masked": CLEAN | {"time": np.ma.masked_where(np.arange(30) == 4, CLEAN["time"])},
    "none": CLEAN | {"time": changed("time", 4, None)["time"].tolist()},
    "pandas": pd.DataFrame(changed("time", 4, np.nan)).astype("Int64"),
    "polars": pl.DataFrame(changed("time", 4, np.nan), nan_to_null=True),
}


@pytest.mark.parametrize("kind", HOLED)
def test_missing_values_are_named_or_dropped(kind):
    with pytest.raises(jx.DataError, match=r"'time', at row 4 .*missing=\"drop\""):
        jx.mle(MODEL, HOLED[kind])
    fit = jx.mle(MODEL, HOLED[kind], missing="drop")
    assert_same_fit(fit, jx.mle(MODEL, FRAME.drop(4)))
    assert fit.nobs == 29


@pytest.mark.parametrize("junk", [np.nan, np.inf, -1.0])
def test_a_row_of_weight_zero_has_no_effect(junk):
    fit = jx.mle(MODEL, changed("time", 0, junk), weights=np.arange(30) > 0)
    assert_same_fit(fit, jx.mle(MODEL, FRAME[1:]))


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (FRAME.assign(event="yes"), {}, r"'event', which holds text, such as 'yes'"),
        (FRAME.assign(event=pd.Categorical(["a"] * 30)), {}, "'event', which holds text"),
        (FRAME.assign(time=pd.Timestamp("2020-01-01")), {}, "'time'.*not real numbers"),
        (CLEAN | {"time": CLEAN["time"][:-1]}, {}, "unequal lengths.*'time' has 29"),
        (FRAME[:0], {}, "no rows"),
        (FRAME[["time"]], {}, "'event', which is not a column"),
        (CLEAN, {"weights": np.arange(30) - 1}, "negative in row 0"),
        (CLEAN, {"weights": np.full(30, np.nan)}, "NaN"),
        (CLEAN, {"weights": np.zeros(30)}, "no rows"),
        (CLEAN, {"weights": np.ones(29)}, r"weights have shape \(29,\)"),
        (CLEAN, {"fixed": ["shap"]}, "no parameter 'shap'. It has shape and scale"),
        (CLEAN, {"prior": {"rate": NORMAL}}, "no parameter 'rate'"),
    ],
)
def test_bad_input_is_named(data, options, words):
    with pytest.raises(jx.DataError, match=words):
        jx.mle(MODEL, data, **options)


@pytest.mark.parametrize("shape", [0, -1, np.nan])
def test_a_start_outside_its_constraint(shape):
    with pytest.raises(jx.DataError, match=r"start shape = .* must be positive"):
        jx.mle(Lifetime(shape=shape, scale=1), CLEAN)


def test_a_value_that_no_parameters_allow():
    class Waiting(jx.Model):
        scale: jax.Array = jx.param(jx.positive)

        def log_prob(self, x):
            return jax.scipy.stats.expon.logpdf(x, scale=self.scale)

    with pytest.raises(jx.DataError, match=r"support at row 2 .* is -3"):
        jx.mle(Waiting(), [1, 2, -3])


def test_faults_in_a_models_code_are_explained():
    class Vector(Gaussian):
        def log_prob(self, x):
            return jnp.stack([x, self.mean])

    class Branching(Gaussian):
        def log_prob(self, x):
            return self.mean if x > 0 else self.variance

    with pytest.raises(jx.ModelError, match=r"must return a scalar.*shape \(2,\)"):
        jx.mle(Vector(), CLEAN["time"])
    with pytest.raises(jx.ModelError, match=r"jnp\.where"):
        jx.mle(Branching(), CLEAN["time"])


def test_changing_the_data_later_does_not_change_the_fit():
    x = CLEAN["time"].copy()
    fit = jx.mle(NORMAL, x)
    x[:] = 0
    np.testing.assert_allclose(fit.checks.gradient, 0, atol=1e-9)


def test_a_sharded_fit_keeps_the_columns_that_its_model_does_not_read():
    data = {"y": CLEAN["time"], "site": np.arange(len(CLEAN["time"])) // 5}
    fit = jx.mle(jx.Regression(jx.Normal(), "y ~ 1"), jx.shard(data))
    expected = jx.robust(fit, data["site"]).se
    data["site"] %= 2
    jax.tree.map(np.testing.assert_allclose, jx.robust(fit, "site").se, expected)


@pytest.mark.parametrize("rows", [60, 20_000])
@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_later_changes_to_the_data_do_not_reach_a_fit(kind, rows):
    class Mean(jx.Model):
        loc: jax.Array = 0.0

        def log_prob(self, row):
            return -((row["y"] - self.loc) ** 2) / 2

    site = np.arange(rows) // 10
    y = np.random.default_rng(0).normal(size=rows) + site % 3
    totals = np.bincount(site, y - y.mean())
    data = kind({"y": y.copy(), "site": site.copy()})
    fit = jx.mle(Mean(), data)
    if kind is dict:
        data["y"][:], data["site"][:] = 0, np.arange(rows) % 7
    elif kind is pd.DataFrame:
        data.loc[:, "site"] = np.arange(rows) % 7
    else:
        data.replace_column(1, pl.Series("site", np.arange(rows) % 7))
    np.testing.assert_allclose(jx.robust(fit, "site").se["loc"], np.linalg.norm(totals) / rows)
    np.testing.assert_allclose(
        jx.predict(fit, None, lambda m, row: row["y"] + m.loc).value, y + y.mean()
    )


def test_a_text_column_is_named_where_a_model_reads_them_all():
    frame = pd.DataFrame({"a": [1.0, 2, 4], "b": [0.0, 3, 1], "label": "x"})
    with pytest.raises(jx.DataError, match="'label', which holds text"):
        jx.mle(jx.MultivariateNormal(), frame)
