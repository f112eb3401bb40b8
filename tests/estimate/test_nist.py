"""NIST's StRD nonlinear regressions, as Gaussian likelihoods with an unknown sigma."""

import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from jax.numpy import cos, exp, pi, sin
from jax.scipy import stats

import jaxest as jx


def rational(b, x):
    top = (len(b) + 1) // 2
    return jnp.polyval(b[:top][::-1], x) / (1 + x * jnp.polyval(b[top:][::-1], x))


def enso(b, x):
    wave = lambda period, c, s: c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period)
    return b[0] + wave(12, b[1], b[2]) + wave(*b[3:6]) + wave(*b[6:])


def peaks(b, x):
    peak = lambda height, centre, width: height * exp(-(((x - centre) / width) ** 2))
    return b[0] * exp(-b[1] * x) + peak(*b[2:5]) + peak(*b[5:])


CURVES = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD|Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1|Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1|Gauss2|Gauss3": peaks,
    "Hahn1|Kirby2|Thurber": rational,
    "Lanczos1|Lanczos2|Lanczos3": lambda b, x: b[::2] @ exp(-b[1::2] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
}


class Curve(jx.Model):
    b: jax.Array
    sigma: jax.Array = jx.param(jx.positive, default=1.0)
    kind: str

    def log_prob(self, row):
        return stats.norm.logpdf(row["y"], CURVES[self.kind](self.b, row["x"]), self.sigma)


def problems():
    for kind in CURVES:
        for name in kind.split("|"):
            lines = (Path(os.environ["NIST_STRD_DIR"]) / f"{name}.dat").read_text().splitlines()
            rows = [line.split()[2:] for line in lines[40:60] if re.match(r"\s*b\d+ =", line)]
            first, second, certified, _ = np.array(rows, float).T
            table = np.loadtxt(lines[60:])
            y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
            for start in (first, second):
                yield (
                    name,
                    Curve(b=start, kind=kind),
                    {"x": table[:, 1:].squeeze(), "y": y},
                    certified,
                )


@pytest.mark.skipif("NIST_STRD_DIR" not in os.environ, reason="needs NIST's files in NIST_STRD_DIR")
def test_certified_values_from_both_starts():
    missed = []
    for name, model, data, certified in problems():
        fit = quietly(jx.mle, model, data)
        if not (
            fit.status == jx.Status.MAXIMUM and np.allclose(fit.params["b"], certified, 1e-6, 0)
        ):
            missed.append(name)
            assert jx.check(fit.model, data).is_maximum and fit.improvable, name
            np.testing.assert_allclose(fit.better.params["b"], certified, 1e-6)
    assert len(missed) <= 1, missed
