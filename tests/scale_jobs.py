"""Work that the tests of scaling do both in their own process and in others."""

import functools
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lib import _jax

import jaxest as jx
from jaxest._runtime.lanes import Load, run_items
from jaxest.studies.checkpoint import Checkpoint


class Lifetime(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = jnp.log(row["time"] / self.scale)
        hazard = jnp.log(self.shape / self.scale) + (self.shape - 1) * z
        return row["event"] * hazard - jnp.exp(self.shape * z)

    def sample(self, key, row=None):
        time = self.scale * jax.random.exponential(key) ** (1 / self.shape)
        return {"time": jnp.minimum(time, 3.0), "event": time < 3.0}

    def start(self, data, key):
        return self.replace(shape=1.0, scale=data["time"].mean())


def study(replicates=200, **options):
    truth = Lifetime(shape=1.5, scale=2.0)
    return jx.study(truth, n=40, replicates=replicates, key=7, **options)


def estimates(result):
    outcome = result.cells[0].outcomes["mle"]
    return np.stack([outcome.estimate, outcome.se]).tolist()


def rows(count=40_001):
    random = np.random.default_rng(0)
    time = np.sort(2 * random.weibull(1.5, count))  # sorted, so that no shard speaks for the rest
    data = {"time": np.minimum(time, 3), "event": time < 3, "w": random.integers(0, 4, count)}
    data["time"][[5, -5]] = np.nan
    return data


def numbers(fit):
    assert fit.status == jx.Status.MAXIMUM, fit.message
    return np.concatenate([fit.flat_params, fit.flat_se, [fit.loglik, fit.nobs]]).tolist()


def fits(data, shard):
    fit = jx.mle(Lifetime(), shard(data), weights="w", missing="drop")
    held = jx.mle(Lifetime(shape=1.0), shard(data), missing="drop", fixed=["shape"], restarts=2)
    return {"weighted": numbers(fit), "robust": numbers(jx.robust(fit)), "restarts": numbers(held)}


def on_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    data = rows()
    found = fits(data, jx.shard)
    extra = {"time": [1.0] * 3, "event": [True] * 3, "w": [0] * 3}
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    placed = jax.device_put({k: np.append(x, extra[k]) for k, x in data.items()}, sharding)
    fit = jx.mle(Lifetime(), placed, weights=placed["w"], missing="drop")
    column = fit.problems.groups[0].columns[0]
    used, take = set(), np.asarray

    def spy(array, *args, **options):
        used.update(array.devices() if isinstance(array, jax.Array) else ())
        return take(array, *args, **options)

    np.asarray = spy
    run_items(jnp.sin, (np.arange(64.0),), [np.arange(64)], Load(1, 1), None)
    np.asarray = take
    return found | {
        "placed by the caller": numbers(fit),
        "rows stored": len(column),
        "rows on each device": [len(piece.data) for piece in column.addressable_shards],
        "devices that ran a batch": len(used),
        "study": estimates(study()),
    }


def as_one_of_two_processes(number, port):
    number, address = int(number), f"127.0.0.1:{port}"
    # Gloo would listen at the host's name, and JAX has no option that keeps it on loopback.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo
    jax.distributed.initialize(
        address,
        2,
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=400,
    )
    own = slice(15_000, None) if number else slice(15_000)
    found = fits({name: column[own] for name, column in rows().items()}, jx.shard)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    x = np.arange(1.0, 51.0) + 50 * number
    fit = jx.em(jx.Exponential(), jax.make_array_from_process_local_data(sharding, x))
    column = fit.problems.groups[0].columns[0]
    mean = jx.derive(fit, lambda m: 1 / m.rate)
    found["own share"] = len(column.addressable_shards[0].data) / len(column)
    found["global array"], found["plain"] = [mean.value, mean.se], [50.5, 5.05]
    try:
        jx.mle(jx.Exponential(1 / x.mean()), jx.shard(x))
    except jx.DataError as error:
        found["another start"] = str(error)
    try:
        jx.mle(jx.Exponential(), jx.shard(np.where(x == 60, np.nan, x)))
    except jx.DataError as error:
        found["bad data"] = str(error)
    return found


def until_killed(path):
    """A study with a function and a target too, which stalls in the middle of its fourth write."""
    write, written = Checkpoint._write, []

    def stalling(self, name, fill):
        def half(file):
            file.write(b"PK\3\4")
            file.flush()
            Path(path).with_name("stalled").touch()
            time.sleep(300)

        written.append(name)
        write(self, name, half if len(written) > 4 else fill)

    Checkpoint._write = stalling
    rich_study(checkpoint=path, chunk_size=20)


def beside_another(path, chunk_size):
    """A study that waits to begin its checkpoint until a second process is about to as well."""
    begin, folder = Checkpoint.begin, Path(path).parent

    def together(self, identity):
        (folder / f"ready {chunk_size}").touch()
        while len(list(folder.glob("ready *"))) < 2:
            time.sleep(0.001)
        return begin(self, identity)

    Checkpoint.begin = together
    return estimates(study(checkpoint=path, chunk_size=int(chunk_size)))


def rich_study(**options):
    naive = lambda data: {"scale": data["time"].mean()}
    median = lambda m: m.scale * jnp.log(2) ** (1 / m.shape)
    return study(estimators={"mle": jx.mle, "naive": naive}, targets={"median": median}, **options)


if __name__ == "__main__":
    job = {"devices": on_four_devices, "process": as_one_of_two_processes, "killed": until_killed}
    job["beside"] = beside_another
    print(json.dumps(job[sys.argv[1]](*sys.argv[2:])))
