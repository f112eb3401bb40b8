"""The joint density of a dataset and its effects, as a function of all their coordinates."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.effects.coordinates import at_coordinates, centre, log_prior
from jaxest.core.effects.structure import Cliques
from jaxest.core.hooks import scalar
from jaxest.core.layout import Params
from jaxest.optimize.derivatives import expand, value_and_grad
from jaxest.optimize.sparse.cholesky import add_at, pick

if TYPE_CHECKING:
    from jaxest.core.effects.problem import Mixed

_FORWARD_SIZE = 2  # up to so many coordinates in a term, forward derivatives are the leaner
_LEAST_COUNT = 1e-30  # a group that counts for nothing still needs a mode


class Expansion(NamedTuple):
    """The joint density by group, its gradient, and the entries of its negated Hessian."""

    values: Array
    gradient: Array
    entries: Array


class _Terms(NamedTuple):
    density: Callable[..., Array]  # of a clique's coordinates and its own `data`
    cliques: Cliques
    data: Any  # (width, terms, ...)
    weights: Array


class Joint:
    """The joint density at some parameters.

    Its values leave out the constant of a standard normal density for every coordinate, which the
    integral cancels.
    """

    def __init__(self, problem: Mixed, params: Params, columns: tuple[Array, ...]) -> None:
        self.problem, self.params, self.columns = problem, params, columns
        self.grouping = grouping = problem.grouping
        self.standard = pick(grouping.standard, grouping.pattern.diagonal)
        self.counts: Any = 1.0
        if problem.integration.coefficients:  # they couple the groups, so counts come first
            self.counts = pick(jnp.maximum(grouping.counts, _LEAST_COUNT), grouping.group)
            self.counts = jnp.where(grouping.group > 0, self.counts, 1)
        in_cells = lambda x: pick(x, grouping.rows)
        weights = grouping.filled * (1 if problem.weights is None else in_cells(problem.weights))
        self.terms = [_Terms(self._row, grouping.cells, tuple(map(in_cells, columns)), weights)]
        for block, own in zip(problem.form.effects, grouping.priors, strict=True):
            density = functools.partial(self._prior, block)
            self.terms += [_Terms(density, x, (), x.coordinates[:1] > 0) for x in own]

    def _row(self, free: Array, row: tuple[Array, ...]) -> Array:
        pooled, name = self.problem.pooled(), self.problem.integration.coefficients

        def plain(varied: tuple[Params, Array], row: tuple[Array, ...]) -> Array:
            params, free = varied
            if name:
                moving = pooled.layout.slots[name].independent
                params = params | {
                    name: params[name].at[moving].add(free[len(free) - moving.sum() :])
                }
            model = at_coordinates(pooled.model(params), pooled.form.effects, free)
            return scalar(model.log_prob(pooled.form.assemble(row)), "log_prob")

        return self.problem.rewritten(plain)((self.params, free), row)

    def _prior(self, block: Any, free: Array, _: tuple[()]) -> Array:
        plain = lambda varied, _: log_prior(self.problem.model(varied[0]), block, varied[1])
        density = self.problem.rewritten(plain)((self.params, free), ())
        return density + block.size * np.log(2 * np.pi) / 2

    def start(self) -> Array:
        """Every effect at a typical value."""
        model = self.problem.model(self.params)
        centres = [centre(model, block) for block in self.problem.form.effects]
        return pick(jnp.concatenate([jnp.zeros(1), *centres]), self.grouping.owner)

    def by_group(self, values: Array, coordinates: Array | None = None) -> Array:
        """Sums over the coordinates of each group, or over terms that have these `coordinates`."""
        group = self.grouping.group
        group = group if coordinates is None else pick(group, coordinates[0])
        return add_at(jnp.zeros(len(self.grouping.counts)), group, values)

    def _each(self, terms: _Terms, method: Callable[..., Any], free: Array) -> Any:
        """`method(density, coordinates)` for each clique, on a last axis, summed over its rows."""
        places = terms.cliques.coordinates
        one = lambda own, data: method(lambda x: terms.density(x, data), own)
        each = jax.vmap(jax.vmap(one, (1, 0), -1), (None, 0), -2, axis_size=len(terms.weights))
        weights = terms.weights * (pick(self.counts, places[0]) if jnp.ndim(self.counts) else 1)
        found = each(pick(free, places), terms.data)
        found = jax.tree.map(lambda x: jnp.where(weights != 0, x * weights, 0), found)
        # Fused into a short sum, the terms would be computed one at a time.
        found = lax.optimization_barrier(found) if len(weights) > 1 else found
        return jax.tree.map(lambda x: x.sum(-2), found)

    def _mode(self, terms: _Terms) -> Any:
        few = len(terms.cliques.coordinates) <= _FORWARD_SIZE
        mode = self.problem.form.mode
        return "forward" if mode == "mixed" and few else mode

    def values(self, free: Array) -> Array:
        """The log density of each group."""
        total = self.by_group(-self.counts * self.standard * free**2 / 2)
        for terms in self.terms:
            own = self._each(terms, lambda density, x: density(x), free)
            total += self.by_group(own, terms.cliques.coordinates)
        return total

    def gradient(self, free: Array) -> Array:
        total = -self.counts * self.standard * free
        for terms in self.terms:
            forward = self._mode(terms) == "forward"
            slopes = self._each(terms, lambda f, x, own=forward: value_and_grad(f, x, own)[1], free)
            total = add_at(total, terms.cliques.coordinates, slopes)
        return total

    def expand(self, free: Array) -> Expansion:
        weights = self.counts * self.standard
        values, gradient = self.by_group(-weights * free**2 / 2), -weights * free
        entries = add_at(
            jnp.zeros(len(self.grouping.standard)), self.grouping.pattern.diagonal, weights * 1.0
        )
        for terms in self.terms:
            (places, own), mode = terms.cliques, self._mode(terms)
            eye = jnp.eye(len(places))
            local = self._each(
                terms, lambda f, x, eye=eye, mode=mode: expand(f, x, eye, mode), free
            )
            values += self.by_group(local.value, places)
            gradient = add_at(gradient, places, local.gradient)
            entries = add_at(entries, own, local.curvature[np.tril_indices(len(places))])
        return Expansion(values, gradient, entries)
