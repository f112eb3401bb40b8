"""Studies that are interrupted, resumed or run by other processes."""

import errno
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import scale_jobs as jobs
from distributed import Client, LocalCluster
from runtime.test_sharding import answers, launch

import jaxest as jx
from jaxest.studies.checkpoint import Checkpoint
from jaxest.studies.plan import Plan

STORED = Path(__file__).parents[1] / "cases" / "checkpoint_v1"


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def assert_same(found, expected):
    assert found.to_frame().equals(expected.to_frame())
    assert found.replicates().to_frame().equals(expected.replicates().to_frame())


@pytest.fixture
def runs(monkeypatch):
    """The ranges of replicates that are computed, apart from the four that identify a design."""
    seen, run = [], Plan.run

    def recorded(plan, condition, first, stop):
        seen.extend([(first, stop)] * (stop != 4))
        return run(plan, condition, first, stop)

    monkeypatch.setattr(Plan, "run", recorded)
    return seen


def test_a_killed_study_resumes_to_the_same_result(tmp_path, runs):
    path = tmp_path / "study"
    with launch("killed", path) as process:
        try:
            expected = jobs.rich_study()
            while not (tmp_path / "stalled").exists() and process.poll() is None:
                time.sleep(0.05)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert jx.load_study(path).table["replicates"].max() == 60
    runs.clear()
    assert_same(jobs.rich_study(checkpoint=path, chunk_size=100), expected)
    assert runs == [(60, 160), (160, 200)]
    assert_same(jx.load_study(path), expected)


def test_a_full_disk_and_torn_files_lose_no_other_chunk(tmp_path, monkeypatch, runs):
    save = np.savez

    def filling(file, **arrays):
        if arrays["place"][1] == 150:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, **arrays)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", filling)
        jobs.study(checkpoint=tmp_path, chunk_size=50)
    assert len(contents(tmp_path)) == 4
    torn, flipped = tmp_path / "chunk-0-0-50.npz", tmp_path / "chunk-0-100-150.npz"
    torn.write_bytes(torn.read_bytes()[:2000])
    damaged = bytearray(flipped.read_bytes())
    damaged[damaged.index(b"0.estimate") + 400] ^= 1
    flipped.write_bytes(damaged)
    runs.clear()
    resumed = jobs.study(checkpoint=tmp_path, chunk_size=50)
    assert runs == [(0, 50), (100, 150), (150, 200)]
    assert_same(resumed, jobs.study())


def test_a_checkpoint_serves_fewer_or_more_replicates(tmp_path, runs):
    jobs.study(100, checkpoint=tmp_path, chunk_size=100)
    fewer = jobs.study(30, checkpoint=tmp_path)
    more = jobs.study(150, checkpoint=tmp_path, chunk_size=100)
    assert runs == [(0, 100), (100, 150)]
    assert_same(fewer, jobs.study(30))
    assert_same(more, jobs.study(150))


def capped(limit=50.0, trim=50.0, power=1.0, **changes):
    """Each number changes some code, but none of the first replicates."""
    return {
        "truth": jx.Exponential(1.0),
        "n": 8,
        "replicates": 8,
        "generator": lambda key, n: jnp.minimum(jax.random.exponential(key, (n,)), limit),
        "estimators": {"mle": jx.mle, "own": lambda x: 1 / jnp.minimum(x.mean(), trim)},
        "targets": {"mean": lambda m: jnp.where(m.rate > 99, power, 1 / m.rate)},
    } | changes


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("written")
    jx.study(**capped(), checkpoint=path)
    return path


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"key": 1}, "their key"),
        ({"n": 9}, "their conditions"),
        ({"truth": jx.Exponential(1.001)}, "their conditions"),
        ({"level": 0.9}, "their level"),
        ({"interval": "robust"}, "their estimators"),
        ({"limit": 51.0}, "how the data are drawn"),
        ({"trim": 51.0}, "the estimator own"),
        ({"power": 2.0}, "the target mean"),
        ({"max_iter": 99}, "the estimator mle"),
    ],
)
def test_another_design_is_refused_and_the_checkpoint_left_intact(written, changes, words):
    before = contents(written)
    with pytest.raises(jx.CheckpointError, match=words):
        jx.study(**capped(**changes), checkpoint=written)
    assert contents(written) == before


def test_what_is_not_a_checkpoint_of_this_format_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("draft")
    with pytest.raises(jx.CheckpointError, match=r"no study\.json"):
        jobs.study(checkpoint=tmp_path)
    with pytest.raises(jx.CheckpointError, match="is a file"):
        jobs.study(checkpoint=tmp_path / "thesis.tex")
    with pytest.raises(jx.CheckpointError, match="no finished chunk"):
        jx.load_study(tmp_path / "absent")
    for text, words in [
        ('{"form', "damaged"),
        ('{"format": "jaxest study", "version": 3}', "Upgr"),
    ]:
        (tmp_path / "study.json").write_text(text)
        with pytest.raises(jx.CheckpointError, match=words):
            jx.load_study(tmp_path)


def stored_design(power=1.0):
    """The study in the stored checkpoint. Neither may change: users' checkpoints are like it."""
    return {
        "truth": [jx.Exponential(1.0), jx.Exponential(2.0)],
        "n": 8,
        "key": 5,
        "generator": lambda key, n, truth: jax.random.exponential(key, (n,)) ** power / truth.rate,
        "estimators": {"mle": jx.mle, "unbiased": lambda x: 7 / x.sum()},
    }


@pytest.mark.quick
def test_a_checkpoint_of_version_1_opens_and_resumes(tmp_path, runs):
    assert json.loads((STORED / "study.json").read_text())["version"] == 1
    path = shutil.copytree(STORED, tmp_path / "copy")
    assert jx.load_study(path).table["replicates"].tolist() == [10] * 4
    with pytest.raises(jx.CheckpointError, match="another study"):
        jx.study(**stored_design(power=1.1), checkpoint=path)
    resumed = jx.study(**stored_design(), replicates=16, checkpoint=path)
    assert runs == [(10, 16)] * 2 and "rule of jaxest 0.1" in resumed.notes[0]
    exact = [8 / resumed.dataset(k, 1).sum() for k in range(16)]
    np.testing.assert_allclose(resumed.cells[1].outcomes["mle"].estimate[:, 0], exact, 1e-6)


def test_a_chunk_with_any_byte_changed_is_read_rightly_or_not_at_all(tmp_path):
    shutil.copy(STORED / "study.json", tmp_path)
    store, file = Checkpoint(tmp_path), tmp_path / "chunk-0-0-10.npz"
    whole = next(Checkpoint(STORED).chunks())
    plain = lambda chunk: [np.asarray(x).tobytes() for x in jax.tree.leaves(chunk)]
    content = (STORED / file.name).read_bytes()
    for place in range(len(content)):
        damaged = bytearray(content)
        damaged[place] ^= 1 << place % 8
        file.write_bytes(damaged)
        assert [plain(chunk) for chunk in store.chunks()] in ([], [plain(whole)])


def test_a_header_that_understates_a_long_array_is_damage(tmp_path, runs):
    design = {"truth": jx.Exponential(1.0), "n": 8, "replicates": 2000, "chunk_size": 2000}
    design |= {"estimators": lambda x: 7 / x.sum(), "checkpoint": tmp_path}
    expected, file = jx.study(**design), tmp_path / "chunk-0-0-2000.npz"
    file.write_bytes(file.read_bytes().replace(b"(2000, 1)", b"(1000, 1)", 1))
    assert_same(jx.study(**design), expected)
    assert runs == [(0, 2000)] * 2


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_study_that_is_second_to_begin_joins_the_first_or_is_refused(
    tmp_path, monkeypatch, hard_links
):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    def overtaken(checkpoint, identity):
        shutil.copytree(STORED, checkpoint.path)
        return begin(checkpoint, identity)

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    begin = Checkpoint.begin
    assert begin(Checkpoint(tmp_path / "alone"), {})
    monkeypatch.setattr(Checkpoint, "begin", overtaken)
    jx.study(**stored_design(), replicates=16, checkpoint=tmp_path / "same")
    assert contents(STORED).items() < contents(tmp_path / "same").items()
    assert jx.load_study(tmp_path / "same").table["replicates"].tolist() == [16] * 4
    with pytest.raises(jx.CheckpointError, match="another study"):
        jx.study(**stored_design() | {"key": 6}, checkpoint=tmp_path / "other")
    assert contents(tmp_path / "other") == contents(STORED)


def test_two_processes_that_begin_one_checkpoint_at_once_lose_nothing(tmp_path):
    path = tmp_path / "study"
    first, second = answers(launch("beside", path, 10), launch("beside", path, 25))
    np.testing.assert_allclose(first, second, 1e-9)
    np.testing.assert_allclose(jobs.estimates(jx.load_study(path)), first, 1e-9)
    assert len(list(Checkpoint(path).chunks())) == len(contents(path)) - 1


def test_threads_agree_and_pass_on_an_error():
    with ThreadPoolExecutor(2) as pool:
        assert_same(jobs.study(executor=pool), jobs.study())
        with pytest.raises(jx.ModelError, match="what it estimates"):
            jobs.study(executor=pool, estimators=lambda data: data["time"][0])


def test_dask_agrees_though_a_worker_is_killed_midway(tmp_path, monkeypatch):
    save, waiting = Checkpoint.save, []

    def save_then_kill(checkpoint, chunk):
        save(checkpoint, chunk)
        if not waiting:
            waiting.append(sum(map(len, client.processing().values())))
            os.kill(cluster.workers[0].pid, signal.SIGKILL)

    monkeypatch.setattr(Checkpoint, "save", save_then_kill)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        own = [psutil.Process(pid) for pid in (None, *(w.pid for w in cluster.workers.values()))]
        listening = [c for process in own for c in process.net_connections() if not c.raddr]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        found = jobs.rich_study(replicates=400, executor=client, checkpoint=tmp_path, chunk_size=10)
    assert waiting[0] > 0
    np.testing.assert_allclose(
        jobs.estimates(found), jobs.estimates(jobs.rich_study(replicates=400)), 1e-9
    )
