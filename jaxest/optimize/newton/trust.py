"""The trust-region step: the best point of a quadratic model inside an ellipsoid."""

from typing import Any, NamedTuple

from jaxest._runtime.tracing import namespace, tracing
from jaxest.optimize import thresholds as th
from jaxest.optimize.control import choose, per_problem, while_loop
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import (
    cholesky_pair,
    frobenius,
    identity,
    inner,
    matmul,
    matvec,
    norm,
    scatter,
    vecmat,
)


class Step(NamedTuple):
    """A move `z`, and the factors `root.T @ root` of the shifted curvature that gave it."""

    z: Any
    gain: Any
    pure: Any  # an unshifted Newton step of full length
    root: Any
    inverse_root: Any


class _Search(NamedTuple):
    tries: Any
    shift: Any
    low: Any
    high: Any
    weakest: Any  # the direction of least curvature, as far as it is known
    best: Step


def gain_of(local: Local, z: Any) -> Any:
    """What the quadratic model expects from the move `z`."""
    return inner(local.gradient - matvec(local.curvature, z) / 2, z)


def trust_step(local: Local, shape: Any, inverse_shape: Any, negligible: Any) -> Step:
    """Maximise the model over `norm(shape @ z) <= 1`, to a tenth of the possible gain."""
    xp, gradient = namespace(), local.gradient
    root, inverse = cholesky_pair(local.curvature)
    z = matvec(inverse, vecmat(gradient, inverse))
    pure = xp.isfinite(inverse).all((0, 1)) & (norm(matvec(shape, z)) <= 1)
    newton = Step(z, gain_of(local, z), pure, root, inverse)
    if not tracing() and pure.all():
        return newton
    whitened = matmul(inverse_shape.swapaxes(0, 1), matmul(local.curvature, inverse_shape))
    high = norm(vecmat(gradient, inverse_shape)) + 2 * frobenius(whitened) + negligible
    zero, eye = xp.zeros_like(high), identity(gradient)
    best = choose(pure, newton, Step(xp.zeros_like(z), zero, pure, eye, eye))
    weakest = matvec(inverse_shape, per_problem(scatter(len(z), 0), z))
    search = _Search(pure * th.MOST_FACTORISATIONS, zero, zero, high, weakest, best)
    given = local, shape, matmul(shape.swapaxes(0, 1), shape), negligible
    return while_loop(lambda s: s.tries < th.MOST_FACTORISATIONS, _refine, search, given).best


def _refine(search: _Search, given: tuple[Local, Any, Any, Any]) -> _Search:
    """A step of Moré and Sorensen's search for the shift that puts the step on the ellipsoid.

    Each shift also bounds the gain from above, which tells when to stop. Inverse iteration finds
    the direction of least curvature, so a saddle with no gradient is left too.
    """
    xp, (tries, shift, low, high, weakest, best) = namespace(), search
    local, shape, metric, negligible = given
    root, inverse = cholesky_pair(local.curvature + shift * metric)
    definite = xp.isfinite(inverse).all((0, 1))
    solve = lambda vector: matvec(inverse, vecmat(vector, inverse))
    z = solve(local.gradient)
    length, measured = norm(matvec(shape, z)), matvec(metric, z)
    inside = definite & (length <= 1)

    turned = solve(matvec(metric, weakest))
    turned = turned / norm(matvec(shape, turned))
    weakest = choose(xp.isfinite(turned).all(0), turned, weakest)
    along = inner(measured, weakest)
    room = xp.sqrt(along**2 + xp.maximum(1 - length**2, 0)) - abs(along)
    plain = z / xp.maximum(length, 1)
    bent = plain + choose(along < 0, -room, room) * weakest
    plain_gain, bent_gain = gain_of(local, plain), gain_of(local, bent)
    bend = bent_gain > th.WORTH_BENDING * plain_gain + negligible
    move, gain = choose(bend, (bent, bent_gain), (plain, plain_gain))
    best = choose(definite & (gain >= best.gain), Step(move, gain, best.pure, root, inverse), best)

    bound = (inner(local.gradient, z) + shift) / 2
    done = definite & (best.gain + negligible >= th.ENOUGH_GAIN * bound)
    low, high = choose(inside, (low, shift), (shift, high))
    low = xp.maximum(low, -inner(matvec(local.curvature, weakest), weakest))
    secant = shift + (length / norm(vecmat(measured, inverse))) ** 2 * (length - 1)
    middle = xp.maximum(xp.sqrt(low) * xp.sqrt(high), th.LEAST_SHIFT * high)
    shift = choose((low < secant) & (secant < high), secant, middle)
    return _Search(choose(done, th.MOST_FACTORISATIONS, tries + 1), shift, low, high, weakest, best)
