"""Replicates have the chains of the likelihood, whichever rows do not count."""

import jax
import numpy as np
import pytest

import jaxest as jx
from jaxest.checking.replicates import Setting, replicate
from jaxest.core.data.intake import take_in
from jaxest.core.keys import key_data
from jaxest.inference.bootstrap.parametric import extras_of


class Clock(jx.Model):
    """Each chain counts its steps, so a draw shows where its row lies."""

    sd: jax.Array = jx.param(jx.positive)
    state: jax.Array = jx.process(
        lambda m: jx.Normal(0.0, m.sd), lambda m, last: jx.Normal(last + 1, m.sd), by="g"
    )

    def log_prob(self, row):
        return jx.Normal(self.state, 1.0).log_prob(row["y"])

    def sample(self, key, row):
        return {"y": self.state}


def table(seed, rows):
    """Some rows lack a response and some a label, at the start of a chain too."""
    random = np.random.default_rng(seed)
    g, y = random.integers(3, size=rows) * 1.0, np.ones(rows)
    y[[0, *random.choice(rows, 5)]], g[random.choice(rows, 2)] = np.nan, np.nan
    return {"g": g, "y": y}


def steps(g, live):
    """For each row that counts, the rows of its group since the first that counts."""
    first = lambda k: np.flatnonzero(live & (g == g[k]))[0]
    return [np.sum(g[first(k) : k] == g[k]) for k in np.flatnonzero(live)]


@pytest.mark.quick
@pytest.mark.parametrize("weighted", [False, True])
def test_a_row_that_does_not_count_stays_a_step_of_its_own_chain(weighted):
    tables = [table(seed, 20 + seed) for seed in range(6)]
    lives = [~np.isnan(x["g"] + x["y"]) for x in tables]
    options = {"weights": [x * 1.0 for x in lives]} if weighted else {"missing": "drop"}
    batch = take_in(Clock(sd=1e-9), tables, batched=True, **options).batch
    draw = jax.jit(replicate)
    for k, (own, live) in enumerate(zip(tables, lives, strict=True)):
        (problem,) = batch.member(k).groups
        (drawn,) = draw(problem, Setting(extras_of(problem, None), key_data(0))).values()
        np.testing.assert_allclose(drawn[: len(live)][live], steps(own["g"], live), atol=1e-6)
