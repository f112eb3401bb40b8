"""Small helpers that many tests share."""

import types

import jax
import numpy as np

import jaxest as jx


def model(log_prob, **constraints):
    """A model class from its row density and a constraint for each parameter."""
    body = {name: jx.param(constraint) for name, constraint in constraints.items()}
    body |= {"__annotations__": dict.fromkeys(constraints, jax.Array), "log_prob": log_prob}
    body["__module__"] = __name__
    return types.new_class("UserModel", (jx.Model,), exec_body=lambda space: space.update(body))


def close(got, want, rtol=1e-6, atol=0.0):
    np.testing.assert_allclose(np.asarray(got, float), np.asarray(want, float), rtol, atol)
