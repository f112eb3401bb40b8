"""One dataset over several devices and processes, and the lanes that an accelerator uses."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scale_jobs as jobs

import jaxest as jx
from jaxest._runtime import lanes


def launch(*arguments):
    paths = [str(Path(jx.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "JAX_PLATFORMS": "cpu"}
    env["no_proxy"] = env["NO_PROXY"] = "127.0.0.1"
    if arguments[0] in ("devices", "process"):  # these have rows enough to repay optimisation
        env["XLA_FLAGS"] = ""
    command = [sys.executable, jobs.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def answers(*processes):
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.fixture(scope="module")
def single():
    return jobs.fits(jobs.rows(), lambda data: data)


def assert_same_fits(found, single):
    for name, numbers in single.items():
        np.testing.assert_allclose(found[name], numbers, 1e-6, err_msg=name)


def test_four_devices_agree_with_one(single):
    (found,) = answers(launch("devices"))
    assert_same_fits(found, single)
    np.testing.assert_allclose(found["placed by the caller"], single["weighted"], 1e-6)
    assert found["rows on each device"] == [found["rows stored"] // 4] * 4
    assert found["devices that ran a batch"] == 4
    np.testing.assert_allclose(found["study"], jobs.estimates(jobs.study()), 1e-9)


def test_two_processes_agree_with_one(single):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for found in answers(launch("process", 0, port), launch("process", 1, port)):
        assert_same_fits(found, single)
        assert found["own share"] == 0.5
        assert "differ in their model" in found["another start"]
        assert "missing value" in found["bad data"]
        np.testing.assert_allclose(found["global array"], found["plain"], 1e-6)


def test_only_one_dataset_of_independent_rows_is_sharded():
    class Whole(jx.Model):
        loc: jax.Array = jx.param()

        def log_likelihood(self, data):
            return -((data - self.loc) ** 2).sum()

    with pytest.raises(jx.DataError, match="takes its data whole"):
        jx.mle(Whole(), jx.shard(np.arange(9.0)))
    with pytest.raises(jx.DataError, match="batch already uses"):
        jx.mle(jx.Normal(), jx.shard(np.ones((3, 9))), batched=True)
    with pytest.raises(jx.DataError, match="no rows"):
        jx.mle(jx.Normal(), jx.shard(np.ones(0)))


def test_wide_lanes_agree_with_narrow_ones(monkeypatch, as_accelerator):
    narrow = jobs.study()
    as_accelerator()
    monkeypatch.setattr(lanes, "_ACCELERATOR_LANES", 64)  # so that the last chunk is partly empty
    np.testing.assert_allclose(jobs.estimates(jobs.study()), jobs.estimates(narrow), 1e-9)
