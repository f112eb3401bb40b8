"""A function's value, gradient and curvature along the columns of a basis."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.solvers.linalg import dot

Mode = Literal["forward", "mixed", "reverse"]


class Local(NamedTuple):
    """The quadratic model `value + gradient @ z - z @ curvature @ z / 2`."""

    value: Array
    gradient: Array
    curvature: Array


def expand(fn: Callable[[Array], Array], point: Array, basis: Array, mode: Mode) -> Local:
    """Expand `z -> fn(point + basis @ z)` about zero.

    Differentiating along a whitening basis keeps the digits that forming the Hessian first and
    transforming it afterwards would lose.
    """
    return projected(differentiate(fn, point, basis, mode), basis, mode)


def differentiate(fn: Callable[[Array], Array], point: Array, basis: Array, mode: Mode) -> Local:
    """The first half of `expand`. It is additive, so a sum of many parts is `projected` once."""
    if mode == "forward":
        return _by_pairs(fn, point, basis)
    if mode == "mixed":
        (value, gradient), (_, products) = jax.vmap(
            lambda v: jax.jvp(jax.value_and_grad(fn), (point,), (v,)), 1, (None, 0)
        )(basis)
    else:
        gradient, pull, value = jax.vjp(
            lambda u: jax.value_and_grad(fn)(u)[::-1], point, has_aux=True
        )
        (products,) = jax.vmap(pull, 1)(basis)
    return Local(value, gradient, products)


def projected(derivatives: Local, basis: Array, mode: Mode) -> Local:
    """The second half of `expand`."""
    if mode == "forward":
        return derivatives
    value, gradient, products = derivatives
    hessian = dot(products, basis)
    return Local(value, dot(basis.T, gradient), -(hessian + hessian.T) / 2)


def _by_pairs(fn: Callable[[Array], Array], point: Array, basis: Array) -> Local:
    """Forward over forward, once for each element of the lower triangle."""

    def second(v: Array, w: Array) -> tuple[Array, Array, Array]:
        first = lambda u: jax.jvp(fn, (u,), (v,))
        (value, slope), (_, bend) = jax.jvp(first, (point,), (w,))
        return value, slope, bend

    size = basis.shape[1]
    rows, columns = np.tril_indices(size)
    place = np.zeros((size, size), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    value, slopes, bends = jax.vmap(second, 1, (None, 0, 0))(
        _pick(basis, rows), _pick(basis, columns)
    )
    return Local(value, _pick(slopes, place.diagonal()), -_pick(bends, place))


def _pick(x: Array, index: np.ndarray) -> Array:
    """`x[..., index]`. A few slices fuse, and compile much faster than a gather."""
    if index.size > 16:
        return x[..., index]
    picked = jnp.stack([x[..., int(i)] for i in index.ravel()], -1)
    return picked.reshape(x.shape[:-1] + index.shape)


def slopes_along(fn: Callable[[Array], Array], point: Array, basis: Array, mode: Mode) -> Array:
    """The derivatives of an array-valued `fn` along each column of `basis`, on a last axis."""
    if mode == "reverse":
        return jax.jacrev(fn)(point) @ basis
    return jax.vmap(lambda v: jax.jvp(fn, (point,), (v,))[1], 1, -1)(basis)
