"""A model's declarations mean what they say."""

import enum
from typing import Literal, Optional

import jax
import numpy as np
import pytest
from support import close

import jaxest as jx

X = np.random.default_rng(1).normal(3.0, 1.0, 60)
ROWS = X.reshape(20, 3) + np.array([0, 5, 10])


class Means(jx.Model):
    mu: jax.Array = jx.param(shape=3, default=0.0)

    def log_prob(self, x):
        return -((x - self.mu) ** 2).sum()


class Started(Means):
    mu: jax.Array = jx.param(shape=3)

    def start(self, data, key):
        return self.replace(mu=data.mean())


@pytest.mark.parametrize("model", [Means(), Means(mu=1.0), Means().replace(mu=2.0), Started()])
def test_a_declared_shape_is_kept(model):
    close(jx.mle(model, ROWS).params["mu"], ROWS.mean(0))


def test_a_value_of_another_shape_is_refused():
    with pytest.raises((jx.ModelError, jx.DataError), match="mu"):
        jx.mle(Means(mu=np.zeros(2)), ROWS[:, :2])


def test_components_keep_their_declared_shape():
    rows = np.concatenate([ROWS, ROWS + 30])
    fit = jx.mle(jx.Mixture([Means(mu=5.0), Means(mu=35.0)]), rows)
    close(np.sort(fit.params["mu"], 0), [ROWS.mean(0), ROWS.mean(0) + 30])


class Kind(enum.IntEnum):
    PLAIN = 2


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Optional[int], 2),  # noqa: UP045
        (int | None, 2),
        ("int | None", 2),
        (Literal[1, 2], 2),
        (Kind, Kind.PLAIN),
        (np.integer, np.int64(2)),
        (tuple[int, ...], (1, 2)),
        (list[int], [1, 2]),
    ],
)
def test_whole_number_settings_are_not_parameters(annotation, value):
    class Powers(jx.Model):
        mu: jax.Array = jx.param()
        order: annotation = None

        def log_prob(self, x):
            return -((x ** int(np.max(self.order)) - self.mu) ** 2)

    fit = jx.mle(Powers(order=value), X)
    assert list(fit.params) == ["mu"]
    close(fit.params["mu"], (X**2).mean())


def test_annotations_may_name_what_does_not_exist_yet():
    type Count = int

    class Early(jx.Model):
        loc: Later = jx.param()
        order: Count = 2
        unimodal: bool = True

        def log_prob(self, x):
            return -((x - self.loc) ** self.order)

    type Later = jax.Array
    assert jx.mle(Early(), [1.0, 3.0]).params == {"loc": pytest.approx(2)}
