"""Look for a posterior's other modes as a fit does for its maxima, and also where the prior is."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import Batch, put, take
from jaxest.bayes.methods.modes import Modes, climb
from jaxest.bayes.target import evaluate, unbox
from jaxest.core.keys import key_for
from jaxest.core.links import link
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.estimate.optimiser import FIRST_ORDER_SIZE
from jaxest.estimate.search.candidates import Scales, best_draws, data_values
from jaxest.estimate.search.multistart import BRIEF, ROUNDS, Round
from jaxest.estimate.search.rule import current_rule, sample_size
from jaxest.estimate.search.units import Units, units_of
from jaxest.models.families import Family
from jaxest.optimize import thresholds as th
from jaxest.optimize.newton.state import Outcome

_PRIOR_DRAWS = 128
_KEPT_MODES = 8
_BLOCK = 256  # datasets that are searched together, which bounds the memory


def _prior_draws(problem: Problem, values: Array, key: Array) -> Array:
    """Free coordinates, (draws, coordinates). Those whose prior has no sampler keep `values`."""

    def draw(number: Array) -> Array:
        drawn = values
        for k, term in enumerate(problem.penalties):
            prior, (where, *others) = term.distribution, term.positions  # type: ignore[attr-defined]
            if others or not (isinstance(prior, Model) and prior.defines("sample")):
                continue
            own = key_for(key, number, k)
            keys = jax.random.split(own, where.size // jax.eval_shape(prior.sample, own).size)
            drawn = drawn.at[where].set(jax.vmap(prior.sample)(keys).reshape(where.shape))
        return problem.layout.unconstrain(drawn)

    return lax.map(draw, jnp.arange(_PRIOR_DRAWS))


def _several(found: Modes) -> np.ndarray:
    """Whether each dataset's climbs have reached different modes."""
    mode = np.isin(found.outcome, (Outcome.PEAK, Outcome.KINKED))
    highest, lowest = (np.where(mode, x * found.height, -np.inf).max(1) for x in (1, -1))
    return highest + lowest > th.SAME_OPTIMUM


def _highest(found: Modes) -> Modes:
    """The highest distinct peaks. A copy with its signs or labels switched has mass of its own."""
    height = np.where(found.outcome == Outcome.PEAK, found.height, -np.inf)
    found = take(found, (rows := np.arange(len(height))[:, None], np.argsort(-height, 1)))
    sd = np.linalg.norm(found.basis, axis=-1)
    near = (abs(found.point[:, :, None] - found.point[:, None]) < sd[:, None] / 10).all(-1)
    repeated = np.tril(near, -1).any(-1) | (found.outcome != Outcome.PEAK)
    return take(found, (rows, np.argsort(repeated, 1, kind="stable")[:, :_KEPT_MODES]))


@dataclasses.dataclass
class _Search:
    """Each array has an axis of datasets. `values` are their starts, and `more` what is found."""

    problems: Batch[Problem]
    members: np.ndarray
    values: np.ndarray
    box: np.ndarray
    key: np.ndarray
    known: Modes
    more: Modes

    @functools.cached_property
    def units(self) -> Units | None:
        return units_of(self.problems)

    def examine(self, rows: np.ndarray, thorough: bool) -> bool:
        """Search these datasets, and say whether any has several modes."""
        several = False
        for left in np.array_split(rows, -(-len(rows) // _BLOCK)):
            found = take(self.known, left)
            for number, plan in enumerate(ROUNDS if thorough else BRIEF):
                found = _beside(found, self._round(number, plan, left, found))
                self.more = put(self.more, left, _highest(found)) if thorough else self.more
                left, found = take((left, found), _several(found))
                if not len(left):
                    break
                several = True
        return several

    def _round(self, number: int, plan: Round, rows: np.ndarray, found: Modes) -> Modes:
        problems, members, box = self.problems, self.members[rows], self.box[rows]
        problem, prior = problems.groups[0], None
        # A standard prior has one hump, whose mean was a start, and samplers are slow to compile.
        standard = all(isinstance(x.distribution, Family) for x in problem.penalties)  # type: ignore[attr-defined]
        with problems.compiling_for(0):
            if number or not standard:
                prior = problems.map(_prior_draws, members, self.values[rows], self.key)
        ends = unbox(found.point, box[:, None], np)[0]
        boxed = lambda free: link(free, box[:, None, :, 0], box[:, None, :, 1])
        starts = best_draws(
            problem.layout,
            Scales.of(data_values(problems, members), ends, self.units)._replace(prior=prior),
            lambda free: evaluate(problems, members, boxed(free), box).height,
            ends[:, 0], np.ones((plan.starts, ends.shape[-1]), bool), plan.generations,
            np.random.default_rng([*self.key.tolist(), number]),
        )  # fmt: skip
        return climb(problems, members, boxed(starts), box, th.SEARCH_STEPS)


def _beside(first: Modes, second: Modes) -> Modes:
    return Modes(*map(np.hstack, zip(first, second, strict=True)))


def other_modes(
    problems: Batch[Problem],
    members: np.ndarray,
    known: Modes,
    values: np.ndarray,
    box: np.ndarray,
    key: np.ndarray,
) -> Modes:
    """The ends of the `known` climbs, with any further modes. `values` are each dataset's start."""
    problem, rule = problems.groups[0], current_rule()
    if not rule.enabled or problem.layout.free_size > FIRST_ORDER_SIZE:
        rule.end_trial()
        return known
    copies = take(known, np.s_[:, [0] * _KEPT_MODES])
    search = _Search(problems, members, values, box, key, known, copies)
    irregular = _several(known) | (known.outcome != Outcome.PEAK).all(1)
    rule.apply(
        search.examine, np.isfinite(known.height).any(1), irregular, sample_size(problem.rows)
    )
    return _beside(known, search.more)
