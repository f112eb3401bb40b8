"""BlackJAX's No-U-Turn sampler, run in coordinates that the mode's curvature has whitened."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from blackjax.adaptation.step_size import dual_averaging_adaptation
lazy from blackjax.mcmc import nuts as sampler

from jaxest._runtime.batch import Batch, take
from jaxest.bayes.answer import Answer, Finding, generator, slices
from jaxest.bayes.atoms import Atoms, settled_moments
from jaxest.bayes.methods.diagnostics import mixing
from jaxest.bayes.methods.funnels import Funnel, bend, fit_funnels, scales
from jaxest.bayes.methods.importance import MOST_BEYOND, bridge
from jaxest.bayes.methods.mode_search import ModeSearch
from jaxest.bayes.target import Task, evaluate, log_rest, tasks
from jaxest.core.keys import key_for
from jaxest.core.problem import Problem

MOST_RHAT = 1.01
LEAST_ESS = 400
RIVAL = 1e-2  # the importance of the least mode at which a chain starts
_MOST_DIVERGENT = 1e-3  # of the transitions
_LEAST_SCALE = 1.0  # the strength of the weakest funnel that is worth straightening
_SEGMENT = 250  # the most draws from one call of the kernel
# What is kept of each transition, under ArviZ's names
_STATS = {
    "lp": float, "diverging": bool, "energy": float, "acceptance_rate": np.float32,
    "step_size": np.float32, "n_steps": np.int16, "tree_depth": np.int8,
}  # fmt: skip


class _Plan(NamedTuple):
    acceptance: float
    windows: tuple[int, ...]  # of warm-up; the metric is revised after each but the last
    thinning: int


_QUICK = _Plan(0.8, (100, 50), 1)  # enough where the curvature at the mode is the metric
_PATIENT = _Plan(0.85, (50, 100, 200, 250, 100), 1)
_CAUTIOUS = _Plan(0.97, (100, 250, 250, 150), 4)


class _Chain(NamedTuple):
    point: np.ndarray
    step: np.ndarray
    basis: np.ndarray
    box: np.ndarray | None
    seed: np.ndarray
    funnels: tuple[Funnel, ...]


def _advance(task: Task, chain: _Chain, options: tuple[Array, ...]) -> tuple[Array, ...]:
    """One segment of a chain: its points, their `_STATS` and its next step."""
    problem, (count, thinning, adapting, acceptance) = task.problem, options
    place = lambda white: chain.point + chain.basis @ white

    def located(white: Array) -> tuple[Array, Array]:
        point, stretch = bend(chain.funnels, place(white)[None])
        free, rest = log_rest(problem, point[0], chain.box)  # type: ignore[arg-type]
        return free, rest + jnp.sum(stretch)

    def height(white: Array) -> Array:
        free, rest = located(white)
        value = problem.objective(problem.params(free)) + rest
        return jnp.where(value < jnp.inf, value, -jnp.inf)

    def height_jvp(white: tuple[Array], move: tuple[Array]) -> tuple[Array, Array]:
        """The problem knows which mode of differentiation each of its terms allows."""
        (free, extra), (shift, change) = jax.jvp(located, white, move)
        value, gradient = problem.value_and_grad(free)
        return jnp.where(
            value + extra < jnp.inf, value + extra, -jnp.inf
        ), gradient @ shift + change

    modes = [term.mode for term in problem.penalties] + [
        problem.form.mode
    ] * problem.form.sequential
    if "forward" in modes:  # a loop has no transpose
        height = jax.custom_jvp(height)
        height.defjvp(height_jvp)
    kernel, origin = sampler.build_kernel(), jnp.zeros_like(chain.point)
    begin, update, finish = dual_averaging_adaptation(acceptance)

    def transition(k: Array, carry: tuple) -> tuple:
        state, tuning, points, stats = carry
        step = jnp.where(adapting, jnp.exp(tuning.log_step_size), chain.step)
        state, info = kernel(key_for(chain.seed, k), state, height, step, origin + 1)
        points = points.at[k // thinning].set(state.position)
        diverged = jnp.maximum(stats[k // thinning, 1], info.is_divergent)
        own = [state.logdensity, diverged, info.energy, info.acceptance_rate, step]
        own += [info.num_integration_steps, info.num_trajectory_expansions]
        tuning = update(tuning, jnp.nan_to_num(info.acceptance_rate))
        return state, tuning, points, stats.at[k // thinning].set(jnp.array(own, float))

    blank = jnp.zeros((_SEGMENT, len(origin))), jnp.zeros((_SEGMENT, len(_STATS)))
    carry = (sampler.init(origin, height), begin(chain.step), *blank)
    _, tuning, points, stats = lax.fori_loop(0, count * thinning, transition, carry)
    step = jnp.where(adapting, finish(tuning), chain.step)
    return jax.vmap(place)(points), stats, step


@dataclasses.dataclass(eq=False)
class Nuts(Answer):
    method: ClassVar[str] = "nuts"

    draws: np.ndarray  # flat values: (datasets, chains, draws, elements)
    diverging: np.ndarray
    stats: dict[str, np.ndarray] | None = None  # (datasets, chains, draws); None in old files

    def atom_count(self) -> int:
        return self.diverging[0].size

    def atoms(self, rows: np.ndarray, fine: bool = True) -> Atoms:
        values = self.draws[rows].reshape(len(rows), -1, self.draws.shape[-1])
        return Atoms(values, np.full(values.shape[:2], 1 / values.shape[1]))


def _log_density(
    problems: Batch[Problem], members: np.ndarray, box: np.ndarray, funnels: tuple[Funnel, ...],
    points: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """The density in the coordinates that the chains move in."""
    points, stretch = bend(funnels, points, np)
    height = evaluate(problems, members, points, box).height + stretch
    return np.where(np.isfinite(height), height, -np.inf)


def _funnels(problems: Batch[Problem], members: np.ndarray, found: ModeSearch) -> tuple:
    widths = 1 / np.linalg.norm(np.linalg.inv(found.basis), axis=-2)
    held = scales(problems, members, found.centre, widths, found.box, _LEAST_SCALE)
    # The chains must start at each mode, and a funnel fitted at one would displace the others.
    held &= ((found.importance > RIVAL).sum(1) == 1)[:, None] | ~found.peaked[:, None]
    return fit_funnels(problems, members, found.centre, found.basis, found.box, held)


def _visited(found: ModeSearch, points: np.ndarray) -> np.ndarray:
    """Whether each mode that matters is the nearest to some draw. R-hat cannot see one left out."""
    whitener, rivals = np.linalg.inv(found.basis).mT, found.importance > RIVAL
    draws, modes = ((x - found.centre[:, None]) @ whitener for x in (points, found.modes))
    distance = np.sum(modes**2, -1)[:, None] - 2 * draws @ modes.mT
    nearest = np.where(rivals[:, None], distance, np.inf).argmin(-1)
    return ((nearest[..., None] == np.arange(rivals.shape[1])).any(1) | ~rivals).all(1)


def _first_points(
    log_density: Callable[[np.ndarray], np.ndarray],
    found: ModeSearch,
    chains: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Scattered starts at each mode in turn. Only then can R-hat show that one was not reached."""
    count, size = found.centre.shape
    rivals = found.importance > RIVAL
    turn = np.arange(chains) % rivals.sum(1)[:, None]
    rows = np.arange(count)[:, None]
    modes = found.modes[rows, np.argsort(~rivals, 1, kind="stable")[rows, turn]]
    noise = rng.normal(size=(chains, 16, size)) * np.append(np.geomspace(1.5, 0.01, 15), 0)[:, None]
    tried = modes[:, :, None] + noise @ found.basis.mT[:, None]
    height = log_density(tried.reshape(count, -1, size)).reshape(count, chains, -1)
    return tried[rows, np.arange(chains), np.argmax(height >= height[..., -1:] - 10 - 3 * size, -1)]


def _revised(basis: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A basis that whitens the draws within chains, as far as they say more than their noise."""
    count, _, _, size = points.shape
    white = (points - points.mean(2, keepdims=True)).reshape(count, -1, size)
    white = white @ np.linalg.inv(basis).mT
    scale = np.sqrt(np.nan_to_num(np.mean(white**2, 1), nan=1))
    white = np.nan_to_num(white / np.maximum(scale, 1e-2)[:, None])
    scale = np.clip(scale, 1e-2, 1e3)
    noise = 2 / white.shape[1]  # of one correlation, squared
    shrunk = lambda x, errors: (
        x * np.clip(1 - errors / np.sum(x**2, (1, 2)), 0, 0.99)[:, None, None]
    )
    links = shrunk(white.mT @ white / white.shape[1] * (1 - np.eye(size)) + 1e-12, noise * size**2)
    scale = np.exp(shrunk(np.log(scale)[:, None] + 1e-12, noise * size))
    return (basis * scale) @ np.linalg.cholesky(np.eye(size) + links)


def _run(
    problems: Batch[Problem], members: np.ndarray, found: ModeSearch, plan: _Plan,
    funnels: tuple[Funnel, ...], shape: tuple[int, int], lanes: int, rng: np.random.Generator,
) -> list[np.ndarray]:  # fmt: skip
    """The draws after the warm-up, their `_STATS`, and the log evidence with its error."""
    (chains, draws), (count, size) = shape, found.centre.shape
    log_density = functools.partial(_log_density, problems, members, found.box, funnels)
    point, basis = _first_points(log_density, found, chains, rng), found.basis
    by_chain = jax.tree.map(lambda x: np.repeat(x, chains, 0), funnels)
    step = np.full((count, chains), size**-0.25)
    box = np.repeat(found.box, chains, 0) if np.isfinite(found.box).any() else None

    def advance(length: int, adapting: bool) -> tuple[np.ndarray, ...]:
        nonlocal point, step
        seeds = rng.integers(1 << 32, size=(count * chains, 2), dtype=np.uint32)
        each = _Chain(
            point.reshape(-1, size), step.ravel(), np.repeat(basis, chains, 0), box, seeds, by_chain
        )
        options = (length, 1 if adapting else plan.thinning, adapting, plan.acceptance)
        ran = tasks(problems, lanes, 64).map(_advance, np.repeat(members, chains), each, options)
        points, stats, step = (x.reshape(count, chains, *x.shape[1:]) for x in ran)
        point, step = points[:, :, length - 1], np.tile(np.median(step, 1)[:, None], chains)
        return points[:, :, :length], stats[:, :, :length]

    for window in plan.windows[:-1]:
        basis = _revised(basis, advance(window, True)[0][:, :, window // 10 :])
    advance(plan.windows[-1], True)
    parts = [advance(min(_SEGMENT, draws - done), False) for done in range(0, draws, _SEGMENT)]
    points, stats = (np.concatenate(x, 2) for x in zip(*parts, strict=True))
    evidence = bridge(log_density, found, points, stats[..., 0], rng)
    return [bend(funnels, points.reshape(count, -1, size), np)[0], stats, *evidence]


def nuts(
    problems: Batch[Problem],
    members: np.ndarray,
    found: ModeSearch,
    key: np.ndarray,
    chains: int,
    draws: int,
) -> Nuts:
    """Sample each posterior; and again, longer and with smaller steps, if its checks fail."""
    (count, size), layout = found.centre.shape, problems.groups[0].layout
    kept = np.empty((count, chains, draws, layout.size))
    rhat, ess, ess_tail = np.full((3, count, layout.size), np.nan)
    log_evidence, evidence_error = np.full((2, count), np.nan)
    stats = {name: np.zeros(kept.shape[:3], dtype) for name, dtype in _STATS.items()}
    diverging, finding = stats["diverging"], np.full(count, Finding.UNMIXED)
    modes, rng = (found.importance > RIVAL).sum(1), generator(key, 1)
    # Two lanes leave one dataset's chains enough items for two cores.
    lanes = 2 if count < 4 else min(problems.groups[0].load().lanes, 8)
    for plan in (_QUICK, _PATIENT, _CAUTIOUS):
        wanted = {_QUICK: found.peaked, _PATIENT: ~found.peaked}.get(
            plan, ~np.isin(finding, (Finding.PASSED, Finding.OUT_OF_RANGE))
        )
        for rows in slices(np.flatnonzero(wanted), chains * draws * size):
            own, who = take(found, rows), members[rows]
            funnels = () if plan is _QUICK else _funnels(problems, who, own)
            points, figures, log_evidence[rows], evidence_error[rows] = _run(
                problems, who, own, plan, funnels, (chains, draws), lanes, rng
            )
            for k, whole in enumerate(stats.values()):
                whole[rows] = figures[..., k]
            values = evaluate(problems, who, points, own.box).values
            kept[rows] = values = values.reshape(len(rows), chains, draws, -1)
            moving = np.flatnonzero(np.ptp(values, (0, 1, 2)) != 0)
            checks = mixing(np.ascontiguousarray(np.moveaxis(values[..., moving], -1, 1)))
            for whole, part in zip((rhat, ess, ess_tail), checks, strict=True):
                whole[np.ix_(rows, moving)] = part
            enough = np.minimum(*checks[1:]) >= min(LEAST_ESS, chains * draws / 4)
            mixed = ((checks[0] <= MOST_RHAT) & enough).all(1) & (len(moving) >= size)
            if (modes[rows] > 1).any():
                mixed &= _visited(own, points)
            divergent = diverging[rows].mean((1, 2)) > _MOST_DIVERGENT
            finding[rows] = np.select(
                [own.beyond > MOST_BEYOND, ~mixed & (modes[rows] > 1), ~mixed, divergent],
                [Finding.OUT_OF_RANGE, Finding.SEVERAL_MODES, Finding.UNMIXED, Finding.DIVERGENT],
                Finding.PASSED,
            )
    diagnostics = {
        "rhat": rhat, "ess": ess, "ess_tail": ess_tail, "divergences": diverging.sum((1, 2)),
        "ess_spread": ess_tail,  # the name that release 0.1 had for this check
        "log_evidence_error": evidence_error, "modes": modes,
    }  # fmt: skip
    answer = Nuts(
        problems, members, None, None, log_evidence, finding, diagnostics, kept, diverging, stats
    )
    pieces = slices(np.arange(count), kept[0].size)
    moments = np.concatenate([settled_moments(answer.atoms(rows)) for rows in pieces])
    return dataclasses.replace(answer, mean=moments[:, 0], sd=moments[:, 1])
