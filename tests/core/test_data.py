"""Data as people have it give the clean result, or a message that names the cause."""

import datetime
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import jaxest as jx
from jaxest.core.data.intake import take_in

rng = np.random.default_rng(2)
N = 120
D = pd.DataFrame({"x": rng.uniform(1, 9, N), "arm": rng.choice([10, 20, 40], N)})
D["y"] = 1 + 0.5 * D.x + 0.2 * D.x**2 + 3 * (D.arm == 20) + rng.normal(size=N)
DOSE = pd.Categorical(D.arm.map({10: "low", 20: "mid", 40: "high"}), ["low", "mid", "high"])
POINTS = pd.DataFrame(
    rng.normal(size=(N, 2)) + np.repeat([[0, 9], [9, 0]], N // 2, 0), columns=["b", "a"]
)
HALVES = [D[D.x < 5], D[D.x >= 5]]
NEW = pd.DataFrame({"x": [2.0, 4.5], "arm": [40, 10]})
TABLES = {
    "pandas": lambda frame: frame,
    "pandas on arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": pa.table,
    "record batch": pa.RecordBatch.from_pandas,
    "reader": lambda frame: pa.table(frame).to_reader(50),
    "arrow arrays": lambda frame: {name: pa.array(x) for name, x in frame.items()},
    "series": lambda frame: dict(frame.items()),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "records": lambda frame: frame.to_dict("records"),
    "lists": lambda frame: frame.to_dict("list"),
}


class Mean(jx.Model):
    mu: jax.Array = jx.param()

    def log_prob(self, row):
        return -((row["y"] - self.mu) ** 2)


class Centre(jx.Model):
    mu: jax.Array = jx.param(shape=2)

    def log_prob(self, row):
        return -jnp.sum((row - self.mu) ** 2) / 2


def normal(formula, **options):
    return jx.Regression(jx.Normal(), formula, **options)


def linear(formula, data, **options):
    return jx.mle(normal(formula), data, **options)


def least_squares(*columns, y=D.y):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), *columns]), y, rcond=None)[0]


def design(formula, data, new=None):
    """The labels and the matrix of a formula, for new data if there are any."""
    model, table = normal(f"y ~ {formula}").prepare_data(data)
    table = table if new is None else model.prepare_data(new)[1]
    return model.element_labels()["loc"], table[f"~ {formula}"]


def test_numbered_categories_predicted_from_plain_numbers():
    fit = linear("y ~ arm", D.astype({"arm": "category"}))
    new = pd.DataFrame({"arm": [10, 20, 40]})
    assert_allclose(jx.predict(fit, new).value, D.groupby("arm").y.mean())
    with pytest.raises(jx.DataError, match="30"):
        jx.predict(fit, pd.DataFrame({"arm": [30]}))
    drawn = jx.simulate(fit, 0, design=D.astype({"arm": "category"}))
    assert linear("y ~ arm", drawn).names == fit.names


@pytest.mark.parametrize(
    "arm",
    [[40.0, 10.0], ["40", "10"], pd.Categorical([40, 10], [40, 99, 10]), pl.Series([40, 10])],
)
def test_new_data_of_any_dtype(arm):
    for formula, data in (("arm", D.astype({"arm": "category"})), ("C(arm)", D)):
        assert_array_equal(design(formula, data, {"arm": arm})[1], [[1, 0, 1], [1, 0, 0]])


def test_numbers_stay_numbers_in_new_data():
    assert_array_equal(design("arm", D, NEW.astype("category"))[1], [[1, 40], [1, 10]])
    assert_array_equal(design("x + arm", D, {"x": [1, 2], "arm": 5})[1], [[1, 1, 5], [1, 2, 5]])
    assert_array_equal(design("I(arm**3)", D, {"arm": [10**7]})[1], [[1, 1e21]])
    with pytest.raises(jx.DataError, match="'arm' held numbers"):
        design("arm", D, {"arm": ["a", "b"]})


def test_a_term_that_reads_its_whole_column():
    b = least_squares(D.x)
    fit = pickle.loads(pickle.dumps(linear("y ~ I(x - np.mean(x))", D)))
    assert_allclose(jx.predict(fit, {"x": [1.0, 2.0]}).value, b[0] + b[1] * np.array([1, 2]))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I((x - x.mean()) / x.std())", (NEW.x - D.x.mean()) / D.x.std()),
        ("I(x > np.median(x))", NEW.x > D.x.median()),
        ("np.log(x / max(x))", np.log(NEW.x / D.x.max())),
        ("I(x - x.iloc[0])", NEW.x - D.x[0]),
        ("I(x / len(x))", NEW.x / N),
        (
            "np.digitize(x, np.quantile(x, [0.1, 0.3, 0.9]))",
            [(D.x.quantile([0.1, 0.3, 0.9]) < x).sum() for x in NEW.x],
        ),
        ("center(x / x.max())", (NEW.x - D.x.mean()) / D.x.max()),
        ("exp10(x)", 10**NEW.x),
    ],
)
def test_summaries_of_a_column_are_frozen(term, expected):
    assert_allclose(design(term, D, NEW)[1][:, 1], expected)


@pytest.mark.parametrize(
    "term", ["np.cumsum(x)", "x.rank()", "lag(x)", "I(x.groupby(arm).transform('mean'))"]
)
def test_a_term_that_reads_other_rows_serves_only_its_own_data(term):
    assert_array_equal(design(term, D, D.copy())[1], design(term, D)[1])
    with pytest.raises(jx.DataError, match=r"depends on the others.*center"):
        design(term, D, NEW)


def test_a_computed_response_keeps_its_centre():
    model = normal("center(y) ~ x").prepare_data(D)[0]
    assert_allclose(model.prepare_data(D[:3])[1]["center(y)"], D.y[:3] - D.y.mean())


@pytest.mark.parametrize("terms", ["x + x**2", "x + x^2", "x + I(x^2)", "x*x", "x + arm:x**2"])
def test_a_square_as_people_write_it(terms):
    with pytest.raises(jx.ModelError, match=r"I\(x\*\*2\)"):
        linear(f"y ~ {terms}", D.assign(x=D.x.round().astype(int)))


def test_operators_keep_their_meaning():
    assert design("(x + arm)**2", D)[0] == ("Intercept", "x", "arm", "x:arm")
    assert design("x*arm - arm - 1", D)[0] == ("x", "x:arm")
    assert design("Q('a b') + np.log(`a b`)", {"a b": D.x})[1][0, 2] == np.log(D.x[0])
    with pytest.raises(jx.ModelError, match="minus removes arm"):
        design("x - arm", D)


def test_a_dot_leaves_out_the_response():
    want = least_squares(D.x, y=np.log(D.y + 5))
    assert_allclose(linear("np.log(y + 5) ~ .", D[["y", "x"]]).params["loc"], want)


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        (normal("y ~ .", offset="o", scale="~ ."), ["y", "o"]),
        (normal("y ~ . - o", exposure="o"), ["y", "o"]),
        (jx.Regression(jx.Normal(), loc="~ ."), ["y"]),
        (jx.Regression(jx.Binomial(), "k ~ .", n="n"), ["k", "n"]),
        (jx.Regression(jx.Binomial(), p="~ ."), ["successes", "trials"]),
        (jx.Regression(jx.Censored(jx.Weibull(), observed="d"), "t ~ ."), ["t", "d"]),
        (jx.Regression(jx.Censored(jx.Weibull()), scale="~ ."), ["time", "event"]),
        (jx.Regression(jx.Censored(jx.Normal(), ("a", "b")), loc="~ ."), ["a", "b"]),
        (jx.Censored(normal("t ~ ."), censored="c", right="end"), ["t", "c", "end"]),
        (jx.Truncated(normal("t ~ ."), lower="entry"), ["t", "entry"]),
        (jx.Mixture(normal("np.log(t) ~ ."), k=2), ["t"]),
    ],
)
def test_a_dot_leaves_out_every_column_with_another_role(model, columns):
    prepared = model.prepare_data(dict.fromkeys([*columns, "x"], D.x))[0]
    assert set(prepared.element_labels().values()) == {("Intercept", "x")}


def test_weights_are_not_covariates_or_variables():
    data = D.rename(columns={"arm": "w"})
    exact = smf.wls("y ~ x", data, weights=data.w).fit().params
    for weights in ("w", data.w):
        assert_allclose(linear("y ~ .", data, weights=weights).params["loc"], exact)
    means = np.average(D[["x", "y"]], 0, D.arm)
    assert_allclose(jx.mle(jx.MultivariateNormal(), data, weights="w").params["loc"], means)
    assert_allclose(jx.mle(Centre(), data, weights="w").params["mu"], means)


@pytest.mark.parametrize("stacked", [False, True])
def test_each_dataset_of_a_batch_equals_its_own_fit(stacked):
    parts = [part[:50] for part in HALVES]
    data = {name: np.stack([part[name] for part in parts]) for name in D} if stacked else parts
    fits = linear("y ~ center(x)", data, batched=True)
    assert len(fits.problems.groups) == 1
    together = jx.predict(fits, NEW)
    for k, part in enumerate(parts):
        assert_allclose(fits.params["loc"][k], least_squares(part.x - part.x.mean(), y=part.y))
        exact = smf.ols("y ~ x", part).fit().predict(NEW)
        assert_allclose(together.value[k], exact)
        assert_allclose(jx.predict(fits[k], NEW).value, exact)
    assert_allclose(together.conf_int()[1], jx.predict(fits[1], NEW).conf_int())
    assert_allclose(together.prediction_interval().mean(-1), together.value, atol=0.3)
    again = jx.mle(fits.model, data, batched=("data", "model"))
    assert_allclose(again.params["loc"], fits.params["loc"])


def test_a_stacked_batch_keeps_its_weights_and_every_dataset():
    x = D.x.to_numpy().reshape(4, -1)
    data = {"y": x, "z": x**2, "x": x, "w": x + 1, "unread": np.zeros(2)}
    intake = take_in(normal("y ~ center(z) + x"), data, weights="w", batched=True)
    assert_allclose(
        [table["~ center(z) + x"][:, 1].mean() for table in intake.data], [0] * 4, atol=1e-12
    )
    assert_array_equal(intake.batch.groups[0].weights, x + 1)


def test_a_batch_has_its_own_knots_and_survives_an_empty_dataset():
    with pytest.warns(jx.EstimationWarning):
        fits = linear("y ~ bs(x, df=4)", [D[:0], *HALVES], batched=True)
    assert fits.status[0] == jx.Status.NOT_FINITE
    for k, part in enumerate(HALVES, 1):
        assert_allclose(fits.loglik[k], smf.ols("y ~ bs(x, df=4)", part).fit().llf)


def test_several_starts_share_the_centre_of_their_data():
    starts = [jx.Regression(jx.Normal(scale=1.0), "y ~ center(x)", coef=[c, c]) for c in (0, 1)]
    fits = jx.mle(starts, D, batched=("model",))
    assert_allclose(fits.params["loc"], [least_squares(D.x - D.x.mean())] * 2)


def test_an_absent_level_is_unidentified_in_its_dataset_only():
    data = D.assign(dose=DOSE)
    with pytest.warns(jx.EstimationWarning):
        fits = linear("y ~ dose", [data[data.dose != "mid"], data], batched=True)
    assert fits.status.tolist() == [jx.Status.NOT_IDENTIFIED, jx.Status.MAXIMUM]
    exact = smf.ols("y ~ dose", data).fit().params.to_numpy()
    assert_allclose(fits.params["loc"][1], exact)
    assert_allclose(fits.params["loc"][0, [0, 2]], exact[[0, 2]])
    assert np.isnan(fits.se["loc"][0]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("term", "dose", "levels"),
    [
        ("dose", DOSE, ["low", "mid", "high"]),
        ("C(dose)", DOSE, ["low", "mid", "high"]),
        ("dose", np.asarray(DOSE), ["high", "low", "mid"]),
        ("C(dose)", D.arm, [10, 20, 40]),
    ],
)
def test_the_levels_of_a_batch_are_the_union(term, dose, levels):
    parts = [D.assign(dose=dose)[D.arm == arm] for arm in (40, 10, 20)]
    intake = take_in(normal(f"y ~ 0 + {term}", scale="~ center(x)"), parts, batched=True)
    (problem,) = intake.batch.groups
    assert problem.layout.labels["loc"] == tuple(f"{term}[{level}]" for level in levels)
    for part, table in zip(parts, intake.data, strict=True):
        assert_array_equal(table[f"~ 0 + {term}"], part.dose.to_numpy()[:, None] == levels)
        assert_allclose(table["~ center(x)"][:, 1], part.x - part.x.mean())


def test_a_batch_has_room_for_every_code():
    parts = [{"y": np.arange(N) % k, "x": D.x} for k in (2, 3)]
    shape = lambda *given: take_in(*given, batched=True).batch.groups[0].layout.slots["probs"].shape
    assert shape(jx.Categorical(), [part["y"] for part in parts]) == (3,)
    assert shape(jx.Regression(jx.Categorical(), "y ~ x"), parts) == (2, 2)


def test_components_with_different_centres_are_refused():
    parts = [normal("y ~ center(x)").prepare_data(part)[0] for part in HALVES]
    with pytest.raises(jx.DataError, match="different levels or centres"):
        jx.Mixture(parts).prepare_data(D)


def test_a_null_in_an_arrow_category():
    arm = D.arm.astype(str).radd("mg").where(D.index > 9, None)
    table = pa.table({"y": D.y, "arm": pa.array(arm, from_pandas=True).dictionary_encode()})
    with pytest.raises(jx.DataError, match="arm"):
        linear("y ~ arm", table)
    fit = linear("y ~ arm", table, missing="drop")
    assert_allclose(fit.loglik, smf.ols("y ~ C(arm)", D[10:]).fit().llf)
    with pytest.raises(jx.DataError, match="label is missing"):
        jx.robust(linear("y ~ 1", table), clusters="arm")
    with pytest.raises(jx.DataError, match="missing value"):
        jx.mle(Mean(), {"y": pa.chunked_array([[1.0, None, 2.0]]).dictionary_encode()})


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_one_matrix(kind):
    frame = D.assign(text=np.asarray(DOSE), flag=D.x > 4).astype({"flag": object})
    frame.loc[3, "text"], frame.loc[4, "arm"], frame.loc[5, "flag"] = np.nan, np.nan, None
    labels, matrix = design("text + C(arm) + flag", TABLES[kind](frame))
    assert labels[1:] == ("text[T.low]", "text[T.mid]", "C(arm)[T.20]", "C(arm)[T.40]", "flag")
    assert np.flatnonzero(np.isnan(matrix).any(1)).tolist() == [3, 4, 5]
    columns = [DOSE == "low", DOSE == "mid", D.arm == 20, D.arm == 40, D.x > 4]
    assert_array_equal(matrix[6:, 1:], np.column_stack(columns)[6:])


@pytest.mark.parametrize("kind", [*list(TABLES)[:8], "enum"])
def test_the_order_of_levels_in_every_kind_of_table(kind):
    enum = lambda _: pl.DataFrame({"dose": pl.Series(list(DOSE), dtype=pl.Enum(DOSE.categories))})
    labels, matrix = design("dose", TABLES.get(kind, enum)(D.assign(dose=DOSE)))
    assert labels == ("Intercept", "dose[T.mid]", "dose[T.high]")
    assert_array_equal(matrix[:, 2], D.arm == 40)


@pytest.mark.parametrize(
    "table",
    [
        lambda: pd.concat([D, D.x, D.x.rename("arm")], axis=1),
        lambda: pd.concat([D, D.y], axis=1),
        lambda: pa.table([D.y, D.x, D.arm], ["y", "z", "z"]),
        lambda: D.rename(columns={"arm": 0}),
        lambda: pa.RecordBatch.from_pandas(D),
        lambda: pl.from_pandas(D).lazy(),
    ],
    ids=["twins", "equal twins", "arrow twins", "unnamed", "batch", "lazy"],
)
def test_other_tables_and_unread_columns(table):
    assert_allclose(jx.mle(Mean(), table()).params["mu"], D.y.mean())
    assert_allclose(linear("y ~ 1", table()).params["loc"], D.y.mean())


def test_a_repeated_name_that_is_read_is_refused():
    data = pd.concat([D, D.x.rename("y"), D.arm.rename("x")], axis=1)
    for model in (Mean(), normal("arm ~ x")):
        with pytest.raises(jx.DataError, match="several columns"):
            jx.mle(model, data)


def test_durations_have_no_hidden_unit():
    days = pd.to_timedelta(D.x.round(), unit="D")
    for column in (
        days,
        days.to_numpy(),
        pl.from_pandas(days),
        np.array([*days.to_numpy()], object),
    ):
        with pytest.raises(jx.DataError, match="durations"):
            jx.mle(jx.Exponential(), column)
    for term in ("x", "center(x)", "I(2 * x)"):
        with pytest.raises(jx.DataError, match=r"x.*durations"):
            design(term, {"x": days})
    for unit in ("s", "ns"):
        matrix = design("I(x / np.timedelta64(1, 'D'))", {"x": days.dt.as_unit(unit)})[1]
        assert_array_equal(matrix[:, 1], D.x.round())


def test_dates_need_an_origin_and_a_unit():
    dates = pd.Series(pd.date_range("2024-01-01", periods=9))
    for column in (dates, dates.dt.tz_localize("UTC"), dates.dt.date, dates.dt.to_period("D")):
        with pytest.raises(jx.DataError, match="'day' holds values that are not real"):
            design("day", {"day": column})
    later = {"day": pl.Series([datetime.date(2024, 2, 1)])}
    assert design("I((day - day.min()).dt.days)", {"day": dates}, later)[1][0, 1] == 31


def test_columns_in_another_order():
    fit, swapped = (
        jx.em(jx.Mixture(jx.MultivariateNormal(), k=2), POINTS, restarts=1),
        POINTS[["a", "b"]],
    )
    for data in (swapped, pl.from_pandas(swapped), dict(swapped.items()), swapped.assign(c="-")):
        assert_array_equal(fit.model.labels(data), fit.model.labels(POINTS.to_numpy()))
    with pytest.raises(jx.DataError, match="lack 'a'"):
        fit.model.labels(POINTS.rename(columns={"a": "c"}))
    half, renamed = POINTS[:60], POINTS[:60].set_axis(["c", "d"], axis=1)
    for other in (swapped[:60], dict(swapped[:60].items()), renamed):
        fits = jx.mle(jx.MultivariateNormal(), [half, other], batched=True)
        assert_allclose(fits.params["loc"], [half.mean()] * 2)


def test_a_users_vector_is_matched_by_name():
    swapped = POINTS[["a", "b"]]
    fits = jx.mle(Centre(), [POINTS[:60], swapped[:60]], batched=True)
    assert_allclose(fits.params["mu"], [POINTS[:60].mean()] * 2)
    gaps = jx.predict(fits[0], swapped, lambda model, row: row - model.mu).value
    assert_allclose(gaps, POINTS - POINTS[:60].mean())
    model = jx.Mixture([Centre(mu=[0, 9]), Centre(mu=[9, 0])]).prepare_data(POINTS)[0]
    assert_array_equal(model.labels(swapped), np.repeat([0, 1], N // 2))


def test_the_sequences_of_a_chain_are_matched_by_name():
    model = jx.HMM(jx.MultivariateNormal(), k=2)
    model, data = model.prepare_data([POINTS, POINTS[["a", "b"]]])
    assert_array_equal(data.rows, [POINTS] * 2)
    assert_array_equal(model.prepare_data(POINTS[["a", "b"]])[1], POINTS)


def test_series_whose_indexes_disagree():
    y = D.y.sort_values()
    for call in (
        lambda: linear("y ~ x", {"x": D.x, "y": y}),
        lambda: linear("y ~ x", [{"x": D.x, "y": y}], batched=True),
        lambda: linear("y ~ x", D, weights=D.arm.sort_values()),
        lambda: jx.mle(jx.Binomial(), (D.arm.sort_values(), D.arm)),
        lambda: jx.mle(jx.MultivariateNormal(), {"x": D.x, "y": y}),
        lambda: jx.right_censored(y, observed=D.x > 3),
        lambda: jx.interval_censored(D.y - 1, y),
        lambda: jx.robust(jx.mle(Mean(), D), clusters=D.arm.sort_values()),
        lambda: jx.robust(linear("y ~ x", D), clusters=D.arm.sort_values()),
    ):
        with pytest.raises(jx.DataError, match="index"):
            call()
    lagged = linear("y ~ x", {"x": D.x[:-1], "y": D.y[1:]})
    assert_allclose(lagged.params["loc"], least_squares(D.x[:-1], y=D.y[1:]))


@pytest.mark.parametrize(
    "spelling",
    ["{0},5", "{0}%", "${0},200", "{0} 200,50 €", "({0}.5)", "\u2212{0}", "2024-01-0{0}",
     "0{0}/02/2024 10:30", "{0} Jan 2024", "March {0}, 2024", "2024-0{0}", "0{0}:30"],
)  # fmt: skip
def test_numbers_and_dates_saved_as_text_are_not_levels(spelling):
    data = D.assign(x=D.x.astype(int).map(spelling.format))
    with pytest.raises(jx.DataError, match=r"'x' holds (numbers|dates) as text.*C\(x\)"):
        linear("y ~ x", data)
    assert len(design("C(x)", data)[0]) == data.x.nunique()


@pytest.mark.parametrize("spelling", ["{0}0-{0}9", "{0}mg", "Q{0}", "site {0}", "marker{0}0"])
def test_labels_with_digits_are_levels(spelling):
    assert len(design("x", {"x": D.x.astype(int).map(spelling.format)})[0]) == 8


def test_a_label_for_every_row_is_refused_quickly():
    many = pd.DataFrame({"y": rng.normal(size=6000), "person": [f"p{i}" for i in range(6000)]})
    design("x", D)  # formulaic is imported on first use
    begun = time.process_time()
    with pytest.raises(jx.DataError, match=r"C\(person\)"):
        linear("y ~ person", many)
    assert time.process_time() - begun < 1
    assert len(design("pair", {"pair": [f"p{i // 2}" for i in range(N)]})[0]) == N // 2


def test_labels_of_clusters_may_be_anything():
    fit = linear("y ~ x", D.assign(id=[f"{i},5" for i in range(N)]))
    assert_allclose(jx.robust(fit, clusters="id").cov, jx.robust(fit, clusters=np.arange(N)).cov)


def test_categories_counted_from_one():
    model, codes = jx.Regression(jx.Categorical(), "y ~ x"), np.arange(N) % 3
    with pytest.raises(jx.DataError, match="count from 0, but no row has 0"):
        jx.mle(model, D.assign(y=codes + 1))
    exact = sm.MNLogit(codes, sm.add_constant(D.x)).fit(disp=0).params
    assert_allclose(jx.mle(model, D.assign(y=codes)).params["probs"].T, exact, 1e-5)


def test_new_levels_are_found_from_several_threads():
    model, filters = (
        normal("y ~ C(arm, levels=[10, 20, 40])").prepare_data(D)[0],
        warnings.filters[:],
    )

    def refused(arm):
        try:
            model.prepare_data({"arm": [arm]})
        except jx.DataError:
            return True
        return False

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(refused, [10, 30] * 100)) == [False, True] * 100
    assert warnings.filters == filters


def test_simulation_leaves_other_columns_alone():
    days = np.arange(8).astype("datetime64[D]")
    columns = {"id": 2**60 + np.arange(1, 9), "x": np.linspace(0, 1, 8), "day": days}
    truth = jx.Regression(jx.Normal(scale=1.0), "y", loc="x", coef=[0.0, 1.0])
    for data in (columns, pl.DataFrame(columns).lazy()):
        drawn = jx.simulate(truth, 0, design=data)
        assert drawn.keys() == {"y", *columns}
        assert all(drawn[name].tolist() == x.tolist() for name, x in columns.items())
