"""Long sittings and large models neither crash nor hang. Each case has a process of its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxest as jx

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def launch(code):
    start = "import numpy as np, jax.numpy as jnp, jaxest as jx\nfrom support import model\n"
    paths = [Path(jx.__file__).parents[1], Path(__file__).parents[1]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", start + code]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def test_a_ten_state_hidden_markov_model_fits_in_little_memory():
    process = launch(
        "rng = np.random.default_rng(0)\n"
        "y = 3.0 * np.repeat(rng.integers(10, size=200), 10) + rng.normal(size=2000)\n"
        "assert np.isfinite(jx.em(jx.HMM(jx.Normal(), k=10), y, restarts=2, max_iter=20).loglik)\n"
        "print([x.split()[1] for x in open('/proc/self/status') if x.startswith('VmHWM')][0])"
    )
    assert int(process.communicate()[0]) < 2_500_000


# Newton's method takes a few long passes, and this EM takes 10,000 shorter ones.
@pytest.mark.parametrize(("verb", "terms"), [("mle", 100), ("em", 10)])
def test_ctrl_c_stops_one_long_fit_and_the_process_goes_on(verb, terms):
    process = launch(
        "import jax, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job has none
        "class Slow(jx.Model):\n"
        "    mu: jax.Array = 3.0\n"
        "    def log_prob(self, x):\n"
        f"        wave = jnp.sin(jnp.arange(1.0, {terms}) * (x - self.mu)).mean()\n"
        "        return -wave**2 / 1e3 - (x - self.mu) ** 2\n"
        "    def expected_stats(self, x):\n"
        "        return x\n"
        "    def m_step(self, stats):\n"
        "        return self.replace(mu=self.mu - 1e-4)\n"
        "x = np.random.default_rng(0).normal(size=1_000_000)\n"
        f"fit = lambda steps: jx.{verb}(Slow(), x, max_iter=steps, restarts=1, **"
        f"{ {'accelerate': False, 'trace': False} if verb == 'em' else {} })\n"
        "fit(1)\n"
        "try:\n"
        "    print('fitting', flush=True)\n"
        "    while True:\n"
        "        fit(10_000)\n"
        "except KeyboardInterrupt:\n"
        "    print(jx.mle(jx.Poisson(), [1, 2]).params['rate'])"
    )
    process.stdout.readline()
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    try:
        assert float(process.communicate(timeout=60)[0]) == pytest.approx(1.5)
    finally:
        process.kill()


def test_compiled_code_is_released():
    process = launch(
        "import functools\n"
        "from jaxest._runtime import kernels\n"
        "assert kernels._compile.cache_info().maxsize == kernels._MOST_KERNELS\n"
        "kernels._compile = functools.lru_cache(24)(kernels._compile.__wrapped__)\n"  # full sooner
        "x, maps = np.arange(1.0, 30), []\n"
        "for k in range(24):\n"
        "    jx.mle(model(lambda m, x, k=k: -(x - m.mu - k) ** 2, mu=jx.real)(), x, restarts=1)\n"
        "    maps.append(len(open('/proc/self/maps').readlines()))\n"
        "print(maps[8] - maps[0], maps[-1] - maps[-9])"
    )
    early, late = map(int, process.communicate()[0].split())
    assert late < early / 4
