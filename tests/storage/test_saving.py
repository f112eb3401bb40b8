"""jx.save and jx.load."""

import datetime
import errno
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import stored_results as stored
from numpy.testing import assert_allclose, assert_array_equal
from stored_results import Lomax

import jaxest as jx
from jaxest.storage import migration
from storage.test_old_pickles import SAID, assert_says, old, pickled

VERSION_1 = stored.FOLDER.with_name("saved_v1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.jaxest"


@pytest.fixture
def again(path):
    def saved_and_loaded(result, model=None):
        jx.save(result, path)
        return jx.load(path, model)

    return saved_and_loaded


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "fit.jaxest"
    jx.save(jx.mle(Lomax(), stored.waits()), path)
    return path


def assert_reads_alike(found, expected):
    assert type(found) is type(expected)
    assert found.summary() == expected.summary()
    assert found.to_frame().equals(expected.to_frame())


def rewritten(path, name, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members[name]
    with zipfile.ZipFile(path, "w") as archive:
        for key, content in (members | {name: members[name].replace(old, new)}).items():
            archive.writestr(key, content)


@pytest.mark.parametrize("name", SAID)
def test_every_kind_of_result_is_read_without_its_code(name, again):
    result = old(name)
    assert_reads_alike(again(again(result)), result)


@pytest.mark.parametrize("name", stored.SAVED)
def test_a_file_of_version_1_says_what_its_header_does(name):
    file = VERSION_1 / f"{name}.jaxest"
    with np.load(file) as members:
        header = json.loads(members["result.json"])
        frame = {key: members[str(x["array"])].tolist() for key, x in header["table"].items()}
    assert_says(jx.load(file), {"summary": header["summary"], "frame": frame})


def test_a_file_of_version_1_still_works():
    load = lambda name, model=None: jx.load(VERSION_1 / f"{name}.jaxest", model)
    limits = jx.profile(load("fit")).conf_int()
    assert_allclose(limits["shape"], load("profile").conf_int()["shape"], 1e-5)
    assert jx.bootstrap(load("fit"), 0, 20).failed == 0
    expected = SAID["frame_formula"]["at new rows"]["frame"]["prediction"]
    assert_allclose(jx.predict(load("frame_formula"), stored.NEW).value, expected, 1e-5)
    assert type(load("own_options", Lomax()).model) is Lomax
    assert load("study").replay(3).converged


def test_a_file_names_no_module_and_holds_no_pickle(again, path):
    again([old(name) for name in ("own", "frame_formula", "study", "conjugate", "profile")])
    with zipfile.ZipFile(path) as archive:
        text = archive.read("records.json").decode()
        for name in set(archive.namelist()) - {"records.json", "result.json"}:
            np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
    assert not any(word in text for word in ("jaxest.", "stored_results", "pandas", "formulaic"))


@pytest.mark.quick
def test_without_the_model_a_fit_is_read_and_verbs_ask_for_it(own):
    fit, whole = jx.load(own), jx.load(own, Lomax())
    for read in (lambda x: x.params, lambda x: x.se, lambda x: x.cov, lambda x: x.conf_int()):
        jax.tree.map(assert_array_equal, read(fit), read(whole))
    assert (fit.status, fit.message) == (jx.Status.MAXIMUM, whole.message)
    assert_reads_alike(pickle.loads(pickle.dumps(fit)), whole)
    ratio = fit.params["scale"] / fit.params["shape"]
    assert_allclose(jx.derive(fit, lambda m: m.scale / m.shape).value, ratio)
    verbs = jx.profile, jx.bootstrap, jx.robust, jx.predict, jx.stability, jx.calibrate
    others = lambda x: x.checks, lambda x: jx.mle(x.model, stored.waits())
    for verb in *verbs, *others, lambda x: jx.simulate(x.model, 0, 3):
        with pytest.raises(jx.ModelError, match=r"model=Lomax\(\)"):
            verb(fit)


@pytest.mark.quick
def test_with_the_model_a_fit_goes_on_and_sees_a_later_edit(own, monkeypatch):
    fit = jx.load(own, model=Lomax())
    expected = SAID["own_profile"]["frame"]
    assert_allclose(jx.profile(fit, "shape").conf_int()[0], expected["lower"], 1e-4)
    monkeypatch.setattr(Lomax, "log_prob", lambda self, row: -row["time"] / self.scale)
    with pytest.raises(jx.ModelError, match="has changed"):
        jx.bootstrap(fit)


def variant(extra=lambda model, row: 0.0, constraint=jx.positive):
    class Renamed(jx.Model):
        shape: jax.Array = jx.param(constraint)
        scale: jax.Array = jx.param(jx.positive)
        shift: jax.Array = jx.const(default=0.0)
        column: str = "time"

        def log_prob(self, row):
            return Lomax.log_prob(self, row) + extra(self, row)

    return Renamed()


def test_only_the_model_that_made_a_fit_is_accepted(own):
    shape = jx.load(own, variant()).params["shape"]
    for wrong, words in [
        (variant(lambda m, row: 1e-5), "log-likelihood"),
        (variant(lambda m, row: -((m.shape - shape) ** 2)), "log-likelihood"),
        (variant(lambda m, row: row["age"]), "not a column"),
        (variant(constraint=jx.real), "constraints"),
        (Lomax(column="age"), "its column is age"),
        (Lomax(shift=0.5), "its shift"),
        (jx.Weibull(), "holds Weibull"),
        ("Lomax", "must be the"),
    ]:
        with pytest.raises(jx.ModelError, match=words):
            jx.load(own, wrong)
    with pytest.raises(jx.ModelError, match="holds Gamma"):
        jx.load(VERSION_1 / "fit.jaxest", jx.Gamma())


def test_loading_evaluates_no_formula(again, monkeypatch):
    fit = migration.unpickle(io.BytesIO(pickled("formula_summary")), {})
    with monkeypatch.context() as patch:
        patch.setattr("formulaic.utils.stateful_transforms.stateful_eval", None)
        patch.setattr(pickle, "loads", None)
        patch.setattr("jaxest.storage.migration.encode", None)
        assert_reads_alike(again(fit), fit)
    with pytest.raises(jx.ModelError, match="no formula with ~ z"):
        again(fit, jx.Regression(jx.Normal(), "y ~ z"))


def test_a_fit_whose_code_has_changed_is_saved_and_waits_for_the_old_code(path, monkeypatch):
    fit = jx.mle(Lomax(), stored.waits())
    with monkeypatch.context() as patch:
        patch.setattr(Lomax, "log_prob", lambda self, row: -row["time"] / self.scale)
        jx.save(fit, path)
        with pytest.raises(jx.ModelError, match="log-likelihood"):
            jx.load(path, Lomax())
    assert_reads_alike(jx.load(path, Lomax()), fit)


def test_a_posterior_saved_after_an_edit_accepts_no_model(again, path, monkeypatch):
    posterior = old("own_posterior", Lomax())
    monkeypatch.setattr(Lomax, "log_prob", lambda self, row: -row["time"] / self.scale)
    assert again(posterior).mean == posterior.mean
    with pytest.raises(jx.ModelError, match="no model can be checked"):
        jx.load(path, Lomax())


def test_a_posterior_and_a_study_check_the_model_too(again, path):
    posterior = old("own_posterior")
    assert again(posterior).credible_interval()["shape"].tolist() == pytest.approx(
        posterior.credible_interval()["shape"]
    )
    assert_allclose(jx.load(path, Lomax()).quantile(0.1)["shape"], posterior.quantile(0.1)["shape"])
    with pytest.raises(jx.ModelError, match="log-likelihood"):
        jx.load(path, variant(lambda m, row: 0.1))
    with pytest.raises(jx.ModelError, match="model="):
        again(old("study")).replay(0, estimator="plain")
    assert jx.load(path, [stored.inverse_mean]).replay(0, estimator="plain") > 0
    edited = lambda x: 2 / x.mean()
    edited.__name__ = "inverse_mean"
    with pytest.raises(jx.ModelError, match="replicates of plain"):
        jx.load(path, [edited])


class Above(jx.Constraint):
    def __init__(self, lower):
        self.lower = lower

    def constrain(self, free, shape):
        return self.lower + jnp.exp(free).reshape(shape)

    def unconstrain(self, value):
        return jnp.log(value - self.lower).ravel()


class Edge(jx.Model):
    top: jax.Array = jx.param(Above(0.5), default=9.0)
    change: object = None

    def log_prob(self, x):
        return jnp.where(self.change(x) <= self.top, -jnp.log(self.top), -jnp.inf)


class Shrink:
    def log_prob(self, x):
        return -x / 100


@pytest.mark.filterwarnings("ignore::jaxest.EstimationWarning")
def test_messages_constraints_functions_and_priors_of_ones_own(again, path):
    data = np.linspace([1, 1], [2, 3], 9).T
    fits = jx.mle(Edge(change=lambda x: 2 * x), data, prior={"top": Shrink()}, batched=True)
    assert "edge of the support" in fits.message[1]
    assert list(again(fits).message) == list(fits.message)
    assert_reads_alike(jx.load(path)[1], fits[1])
    with pytest.raises(jx.ModelError, match="Shrink"):
        _ = jx.load(path, Edge(change=lambda x: 2 * x)).checks
    whole = jx.load(path, [Edge(change=lambda x: x + x), Shrink()])
    assert_allclose(whole.checks.gradient, fits.checks.gradient)
    with pytest.raises(jx.ModelError, match="log-likelihood"):
        jx.load(path, Edge(change=lambda x: 3 * x))


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_table_keeps_its_labels_and_a_formula_what_it_learned(library, again):
    rows = stored.table()
    rows["day"] = [datetime.date(2020, 1, 1 + k % 5) for k in range(30)]
    frame = pd.DataFrame(rows, index=np.arange(30)[::-1])
    frame["g"] = pd.Categorical(frame["g"], ["c", "b", "a"], ordered=True)
    frame["n"] = frame["n"].astype("Int64").where(frame["n"] > 0)
    frame["at"] = pd.date_range("2020", periods=30, tz="UTC")
    if library == "pandas":
        frame["band"] = pd.cut(frame["z"], 2)
    else:
        module = pytest.importorskip(library)
        frame = (module.from_pandas if library == "polars" else module.table)(frame)
    fit = jx.mle(jx.Regression(jx.Normal(), "y ~ center(x) + I(z - np.mean(z)) + g"), frame)
    loaded = again(fit)
    assert_reads_alike(jx.predict(loaded, stored.NEW), jx.predict(fit, stored.NEW))
    assert_reads_alike(jx.robust(loaded, "day"), jx.robust(fit, "day"))


def test_a_list_of_numbers_is_kept_exactly_and_not_as_a_member_for_each(again, path):
    times = list(np.random.default_rng(0).weibull(1.5, 300))
    assert again(jx.mle(jx.Weibull(), times)).source.data == times
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) < len(times)


def test_a_failed_write_leaves_the_earlier_file(path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    jx.save(old("fit"), path)
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space"):
        jx.save(old("batch"), path)
    assert list(path.parent.iterdir()) == [path]
    assert_says(jx.load(path), SAID["fit"])


def test_a_file_cut_short_or_with_any_byte_changed_is_read_rightly_or_refused(path):
    content, expected = (
        (VERSION_1 / "derived.jaxest").read_bytes(),
        jx.load(VERSION_1 / "derived.jaxest"),
    )
    for place in range(len(content)):
        damaged = bytearray(content)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            assert jx.load(path).summary() == expected.summary()
        except jx.DataError as error:
            assert "damaged" in str(error)
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        with pytest.raises(jx.DataError, match="cut short"):
            jx.load(path)


def test_what_is_not_a_result_of_this_format_is_refused(path):
    with pytest.raises(TypeError, match="takes a result"):
        jx.save(jx.Weibull(), path)
    with pytest.raises(jx.DataError, match="load_study"):
        jx.load(path.parent)
    with path.open("wb") as file:
        np.savez(file, x=[1.0])
    with pytest.raises(jx.DataError, match=r"not written by jx\.save"):
        jx.load(path)
    path.write_bytes(pickled("fit"))
    with pytest.raises(jx.DataError, match="allow_pickle=True"):
        jx.load(path)
    path.write_bytes(pickled("fit")[:500])
    with pytest.raises(jx.DataError, match="cut short"):
        jx.load(path, allow_pickle=True)
    for member, before, after, words in [
        ("result.json", b'"version": 1', b'"version": 2', "Upgrade"),
        ("records.json", b'"Solution"', b'"save"', "Upgrade"),
        ("records.json", b'"column"', b'"two words"', "damaged"),
    ]:
        path.write_bytes((VERSION_1 / "own_options.jaxest").read_bytes())
        rewritten(path, member, before, after)
        with pytest.raises(jx.DataError, match=words):
            jx.load(path)


MAKE = """
import sys, cloudpickle, jax.numpy as jnp, numpy as np, jaxest as jx

POWER = 1

class Base(jx.Model):
    rate: float = jx.param(jx.positive)
    column: str = "x"

class Waiting(Base):
    unit: float = jx.const(default=1.0)

    def log_prob(self, x):
        return jnp.log(self.rate) - self.rate * self.unit * x[self.column] ** POWER

fit = jx.mle(Waiting(), {"x": np.arange(1.0, 8.0)})
results = fit, jx.derive(fit, lambda m: 1 / m.rate)
open(sys.argv[1], "wb").write(cloudpickle.dumps(results))
"""


def test_cloudpickle_carries_a_model_defined_in_a_script_to_another_process(path):
    env = os.environ | {"PYTHONPATH": str(Path(jx.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", MAKE, path], env=env, check=True)
    for fit, mean in pickle.loads(path.read_bytes()), jx.load(path, allow_pickle=True):
        assert_allclose([1 / fit.params["rate"], mean.value], 4, 1e-6)
        assert_allclose(jx.profile(fit, "rate").loglik_at(0.5), 7 * np.log(0.5) - 14)
    refit = jx.mle(type(fit.model)(column="t", unit=2.0), {"t": np.arange(1.0, 8.0)})
    assert_allclose(refit.params["rate"], 1 / 8, 1e-6)
