"""Dense linear algebra that stays fast when thousands of tiny matrices are vmapped."""

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to these sizes plain array code beats a library call per matrix, whose threads also keep
# spinning afterwards. It avoids a deadlock of batched LAPACK calls in jaxlib 0.10 too.
_FUSED_PRODUCT = 6
_PLAIN_CHOLESKY = 200


def dot(a: Array, b: Array) -> Array:
    """`a @ b` for vectors and matrices."""
    if b.shape[0] > _FUSED_PRODUCT:
        return a @ b
    if b.ndim == 1:
        return sum((a[..., k] * b[k] for k in range(1, len(b))), a[..., 0] * b[0])
    return sum((jnp.outer(a[:, k], b[k]) for k in range(1, len(b))), jnp.outer(a[:, 0], b[0]))


def norm(x: Array) -> Array:
    """The Euclidean norm of all the elements."""
    return jnp.sqrt(jnp.sum(x * x))


def cholesky_pair(matrix: Array) -> tuple[Array, Array]:
    """`(R, W)` with `matrix = R.T @ R` and `W = inv(R)`; not finite unless positive definite."""
    size = len(matrix)
    eye = jnp.eye(size, dtype=matrix.dtype)
    if size > _PLAIN_CHOLESKY:
        upper = jnp.linalg.cholesky(matrix).T
        return upper, jax.scipy.linalg.solve_triangular(upper, eye)
    index = jnp.arange(size)[:, None]

    def eliminate(j: Array, work: Array) -> Array:
        root = jnp.sqrt(work[j, j])
        row = work[j] / root
        below = jnp.where(index > j, row[:size, None], 0)
        return jnp.where(index == j, row[None], work - below * row[None])

    work = lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, eye]), unroll=size <= 3)
    return jnp.triu(work[:, :size]), work[:, size:].T


def scatter(size: int, seed: Array | int) -> Array:
    """A fixed unit vector with no pattern that a problem's symmetry could share."""
    vector = (0.7548776662 * jnp.arange(1, size + 1) ** 2 + 0.5698402910 * seed) % 1 - 0.5
    vector = vector + 0.25 * jnp.sign(vector)
    return vector / norm(vector)
