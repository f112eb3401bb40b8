"""A function's value, gradient and curvature along the columns of a basis."""

from collections.abc import Callable, Set
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.optimize.linalg import dot

# How second derivatives are taken: forward twice, forward over reverse, reverse twice, or by
# differences of reverse-mode gradients.
Mode = Literal["forward", "mixed", "reverse", "differences"]


def mode_for(operations: Set[str]) -> Mode:
    """The mode that code with these operations allows. "mixed" means that it allows any."""
    rules = [name for name in operations if name.startswith("vjp/")]
    if any(name.endswith(("while", "callback", "unknown")) for name in rules):
        return "differences"  # a derivative rule that may have no derivative itself
    if "custom_vjp_call" in operations:
        return "reverse"
    return "forward" if "while" in operations else "mixed"


def is_reverse(mode: Mode) -> bool:
    """Whether the mode rules out forward differentiation."""
    return mode in ("reverse", "differences")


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


def differentiate(
    fn: Callable[[Array], Array], point: Array, basis: Array, mode: Mode, width: int | None = None
) -> Local:
    """The first half of `expand`. It is additive, so a sum of many parts is `projected` once.

    To bound the memory, only `width` columns are taken at a time.
    """
    if mode == "forward":
        return _by_pairs(fn, point, basis)
    if mode == "differences":
        return _by_differences(fn, point, basis)
    wide = width is None or width >= basis.shape[1]
    by_column = lambda f: jax.vmap(f, 1)(basis) if wide else lax.map(f, basis.T, batch_size=width)
    gradient_of = lambda u: jax.value_and_grad(fn)(u)[::-1]
    if mode == "mixed":
        along = lambda v: jax.jvp(gradient_of, (point,), (v,), has_aux=True)
        gradients, products, values = by_column(along)
        return Local(values[0], gradients[0], products)
    gradient, pull, value = jax.vjp(gradient_of, point, has_aux=True)
    return Local(value, gradient, by_column(pull)[0])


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


def _by_differences(fn: Callable[[Array], Array], point: Array, basis: Array) -> Local:
    """Central differences of exact gradients, over a small share of each column and of `point`."""
    eps, size = jnp.finfo(point.dtype).eps, basis.shape[1]
    reach = 1 / jnp.max(jnp.abs(basis) / (1 + jnp.abs(point))[:, None], 0)
    lengths = jnp.minimum(eps ** (1 / 4), eps ** (1 / 3) * reach)[:, None]
    moves = jnp.vstack([jnp.zeros_like(point), lengths * basis.T, -lengths * basis.T])
    values, gradients = jax.vmap(jax.value_and_grad(fn))(point + moves)
    products = (gradients[1 : size + 1] - gradients[size + 1 :]) / (2 * lengths)
    return Local(values[0], gradients[0], products)


def value_and_grad(
    fn: Callable[[Array], Array], point: Array, forward: bool
) -> tuple[Array, Array]:
    """The value and the gradient; in `forward` mode for a loop, which has no transpose."""
    return (fn(point), jax.jacfwd(fn)(point)) if forward else jax.value_and_grad(fn)(point)


def _pick(x: Array, index: np.ndarray) -> Array:
    """`x[..., index]`. A few slices fuse, and compile much faster than a gather."""
    if index.size > 16:
        return x[..., index]
    picked = jnp.stack([x[..., int(i)] for i in index.ravel()], -1)
    return picked.reshape(x.shape[:-1] + index.shape)


def slopes_along(fn: Callable[[Array], Array], point: Array, basis: Array, mode: Mode) -> Array:
    """The derivatives of an array-valued `fn` along each column of `basis`, on a last axis."""
    if is_reverse(mode):
        return jax.jacrev(fn)(point) @ basis
    return jax.vmap(lambda v: jax.jvp(fn, (point,), (v,))[1], 1, -1)(basis)
