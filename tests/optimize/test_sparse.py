import jax
import numpy as np
import pytest

from jaxest.optimize.sparse import ordering
from jaxest.optimize.sparse.cholesky import factorise, selected_inverse


def _edges(kind, random):
    if kind == "chain":
        return np.arange(1, 60), np.arange(2, 61), np.zeros(61, int)
    if kind == "crossed":  # which fills in
        return random.integers(1, 151, 1200), random.integers(151, 171, 1200), np.arange(171) > 150
    return *random.integers(1, 50, (2, 70)), random.integers(0, 3, 50)


@pytest.mark.parametrize(("kind", "kept"), [("chain", 0), ("crossed", 0), ("random", 2)])
def test_the_factor_agrees_with_dense_algebra(kind, kept):
    random = np.random.default_rng(0)
    i, j, rank = _edges(kind, random)
    size = len(rank)
    pattern, numbering = ordering.plan(rank.astype(int), i, j, kept)
    assert len(pattern.dense) == {"chain": 0, "crossed": 20, "random": 2}[kind]
    matrix = np.zeros((size, size))
    matrix[i, j] = random.normal(size=len(i))
    matrix += matrix.T
    matrix[np.diag_indices(size)] = np.abs(matrix).sum(1) + 1
    entries, (rows, columns) = np.zeros(numbering.count), np.nonzero(matrix)
    entries[numbering.at(rows, columns)] = matrix[rows, columns]

    @jax.jit
    def run(entries, units):
        factor = factorise(pattern, entries)
        log_det = factor.log_pivots.sum() + factor.dense_log_det
        each = lambda method: jax.vmap(method)(units)
        return log_det, each(factor.solve), each(factor.colour), selected_inverse(pattern, entries)

    log_det, inverse, root, selected = run(entries, np.eye(size))
    exact = np.linalg.inv(matrix)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(inverse, exact, atol=1e-13)
    np.testing.assert_allclose(root.T @ root, exact, atol=1e-13)
    np.testing.assert_allclose(selected[numbering.at(i, j)], exact[i, j] * (1 + (i != j)))


def test_a_chain_takes_work_in_proportion_to_its_length():
    work = lambda n: ordering.plan(np.zeros(n, int), np.arange(1, n - 1), np.arange(2, n), 0)[0]
    assert work(100_000).updates.size < 11 * work(10_000).updates.size
