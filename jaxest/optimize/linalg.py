"""Dense linear algebra that stays fast on thousands of tiny matrices.

NumPy arrays may have a last axis of problems, as `control` describes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import lapack

from jaxest._runtime.tracing import namespace

# Up to these sizes plain array code beats a library call per matrix, whose threads also keep
# spinning afterwards.
_FUSED_PRODUCT = 6
_PLAIN_CHOLESKY = 200
_PLAIN_HOST_CHOLESKY = 12


def dot(a: Any, b: Any) -> Any:
    """`a @ b` for the vectors and matrices of one problem."""
    if type(a) is np.ndarray and type(b) is np.ndarray:
        return a.dot(b)
    if b.shape[0] > _FUSED_PRODUCT:
        return a @ b
    if b.ndim == 1:
        return sum((a[..., k] * b[k] for k in range(1, len(b))), a[..., 0] * b[0])
    return sum((jnp.outer(a[:, k], b[k]) for k in range(1, len(b))), jnp.outer(a[:, 0], b[0]))


def inner(a: Any, b: Any) -> Any:
    """The inner product of two vectors."""
    return dot(a, b) if a.ndim == 1 else (a * b).sum(0)


def matvec(matrix: Any, vector: Any) -> Any:
    """`matrix @ vector`."""
    return dot(matrix, vector) if matrix.ndim == 2 else (matrix * vector).sum(1)


def vecmat(vector: Any, matrix: Any) -> Any:
    """`vector @ matrix`."""
    return matvec(matrix.swapaxes(0, 1), vector)


def matmul(a: Any, b: Any) -> Any:
    """The product of two matrices."""
    if a.ndim == 2:
        return dot(a, b)
    if len(b) <= _FUSED_PRODUCT:
        return sum((a[:, k, None] * b[k] for k in range(1, len(b))), a[:, 0, None] * b[0])
    stack = lambda x: np.ascontiguousarray(x.transpose(2, 0, 1))
    return (stack(a) @ stack(b)).transpose(1, 2, 0)


def norm(vector: Any) -> Any:
    """The Euclidean norm."""
    return (np if type(vector) is np.ndarray else jnp).sqrt(inner(vector, vector))


def frobenius(matrix: Any) -> Any:
    """The Euclidean norm of all the elements of a matrix."""
    return namespace().sqrt((matrix * matrix).sum((0, 1)))


def identity(vector: Any) -> Any:
    """The identity matrix that acts on `vector`."""
    eye = namespace().eye(len(vector), dtype=vector.dtype)
    return eye[..., None] if vector.ndim > 1 else eye


def cholesky_pair(matrix: Any) -> tuple[Any, Any]:
    """`(R, W)` with `matrix = R.T @ R` and `W = inv(R)`; not finite unless positive definite."""
    size = len(matrix)
    if type(matrix) is np.ndarray:
        return _host_cholesky_pair(matrix)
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


@np.errstate(all="ignore")
def _host_cholesky_pair(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = len(matrix)
    if matrix.ndim == 2:
        upper, failed = lapack.dpotrf(matrix)
        return (upper * np.nan,) * 2 if failed else (upper, lapack.dtrtri(upper)[0])
    if size > _PLAIN_HOST_CHOLESKY:
        uppers, inverses = zip(*map(_host_cholesky_pair, matrix.transpose(2, 0, 1)), strict=True)
        return np.stack(uppers, -1), np.stack(inverses, -1)
    work = np.zeros((size, 2 * size, matrix.shape[-1]))
    work[:, :size], work[range(size), range(size, 2 * size)] = matrix, 1
    for j in range(size):
        row = work[j, j : size + j + 1]  # the rest of it is zero
        row /= np.sqrt(row[0])
        work[j + 1 :, j + 1 : size + j + 1] -= row[1 : size - j, None] * row[1:]
        work[j + 1 :, j] = 0
    return work[:, :size], work[:, size:].swapaxes(0, 1)


def scatter(size: int, seed: Any) -> Any:
    """A fixed unit vector, for each seed, with no pattern that a problem's symmetry could share."""
    steps = 0.7548776662 * np.arange(1, size + 1) ** 2  # a low-discrepancy sequence
    vector = ((steps[:, None] if np.ndim(seed) else steps) + 0.5698402910 * seed) % 1 - 0.5
    vector = vector + 0.5 * (vector > 0) - 0.25
    return vector / norm(vector)
