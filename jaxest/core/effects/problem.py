"""A problem whose likelihood has random effects integrated out."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.lanes import Load
from jaxest._runtime.tracing import is_tracer
from jaxest.core.effects.expansion import expand_loglik
from jaxest.core.effects.integral import NODE_WORK, laplace, quadrature, restricted
from jaxest.core.effects.joint import Joint
from jaxest.core.effects.mode import mode_of
from jaxest.core.effects.rules import ladder
from jaxest.core.effects.structure import Grouping
from jaxest.core.errors import ModelError
from jaxest.core.form import Column, Form
from jaxest.core.layout import Params
from jaxest.core.problem import Problem
from jaxest.optimize.derivatives import Local

_NODES_IN_A_PASS = 16
_NODE_BUDGET = 1 << 24  # rows times nodes
_FUSED = 32  # numbers computed for each that a derivative keeps
_MODE_PASSES = 8  # over the rows, to find the mode and to differentiate it


class Integration(NamedTuple):
    """How the effects are integrated out.

    Attributes:
        nodes: On each axis of a group; one is Laplace's approximation.
        dimensions: The most coordinates that an independent group has, or zero for no nodes.
        heavy: Whether the nodes are spread for tails that are heavier than the normal's.
        automatic: Whether the library chose the nodes, and so may add more.
        coefficients: The parameter that REML integrates out as well.
    """

    nodes: int = 1
    dimensions: int = 0
    heavy: bool = False
    automatic: bool = True
    coefficients: str | None = None


@functools.lru_cache(maxsize=256)
def whole_form(form: Form, rows: int) -> Form:
    """The form of the whole dataset, whose rows are not independent once the effects are gone."""
    whole = lambda x: Column((rows, *x.shape), x.dtype) if isinstance(x, Column) else x
    leaves = tuple(map(whole, form.leaves))
    return dataclasses.replace(form, leaves=leaves, rowwise=False, restarts=1, of_rows=form)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed(Problem):
    """To the verbs it takes its data whole, with one term for each independent group.

    Its columns, weights and length are those of the row model, which `pooled` gives.
    """

    grouping: Grouping = dataclasses.field(kw_only=True)
    integration: Integration = dataclasses.field(kw_only=True, metadata={"static": True})

    def pooled(self) -> Problem:
        """The problem of independent rows in which every effect is at a typical value."""
        return Problem(**self.fields(form=self.form.of_rows))

    @property
    def is_exact(self) -> bool:
        """Whether the joint density is normal in the effects, so that any rule is exact."""
        return self.form.quadratic

    @property
    def group_count(self) -> int:
        """How many independent groups there are; in a batch, the most. Crossed effects make one."""
        return int(np.max(self.grouping.group))

    def require_groups(self, feature: str, advice: str) -> None:
        """Refuse a feature that needs independent groups."""
        if not is_tracer(self.grouping.group) and self.group_count < 2:
            raise ModelError(
                f"{feature} needs independent groups, but these random effects are crossed or form "
                f"one chain, so they tie all the rows together. {advice}"
            )

    @property
    def rules(self) -> tuple[int, ...]:
        """The numbers of nodes to try in turn; none if only Laplace's approximation is in reach."""
        dimensions = self.integration.dimensions
        rules = ladder(dimensions, self.integration.heavy)
        return rules[:2] + tuple(x for x in rules[2:] if x**dimensions * self.rows <= _NODE_BUDGET)

    @property
    def blocks(self) -> int:
        return 1 if self.grouping.pieces is None else self.grouping.pieces.groups.shape[-2]

    @property
    def _passes(self) -> int:
        return self.integration.nodes**self.integration.dimensions + _MODE_PASSES

    @property
    def factor_work(self) -> int:
        """About how many numbers a factorisation updates."""
        pattern = self.grouping.pattern
        return pattern.updates.shape[-1] * pattern.updates.shape[-3] + pattern.dense.shape[-1] ** 2

    @property
    def tape(self) -> int:
        rows = min(self.rows, math.prod(self.grouping.rows.shape[-2:]))  # fewer in a piece
        held = min(rows * self._passes, max(NODE_WORK, _MODE_PASSES * rows))
        return held * self.form.row_cost // _FUSED + 4 * self.factor_work

    @property
    def pass_cost(self) -> int:
        work = self.rows * self._passes * self.form.row_cost + 16 * self.factor_work
        return work * (self.layout.free_size + 1)

    def load(self) -> Load:
        # A node reuses the row that is in cache, so it counts for much less than a pass.
        passes = _MODE_PASSES + self._passes // _NODES_IN_A_PASS
        work = self.rows * passes * self.form.row_work + 4 * self.factor_work
        return Load(work, 1)

    def nobs(self) -> Array:
        return jnp.sum(self.row_weights())

    def row_faults(self, params: Params, columns: tuple[Array, ...]) -> dict[str, Array]:
        return self.pooled().row_faults(params, columns)

    def density(self, params: Params, columns: tuple[Array, ...]) -> Array:
        joint = Joint(self, params, columns)
        if self.integration.coefficients:
            return restricted(joint, mode_of(joint))
        return jnp.sum(self._terms(joint))

    def terms(self, params: Params) -> Array:
        """The log-likelihood of each independent group, and zero for padding."""
        if not self.integration.coefficients:
            return self._terms(Joint(self, params, self.columns))
        # The coefficients couple the groups, so a group's part is the slope in its count.
        counts = self.grouping.counts
        at = lambda counts: self.counting(counts).density(params, self.columns)
        total, slopes = jax.value_and_grad(at)(counts)
        slopes = jnp.where(counts > 0, slopes * counts, 0)
        return (slopes + counts * (total - slopes.sum()) / counts.sum())[1:]

    def _terms(self, joint: Joint) -> Array:
        mode, nodes = mode_of(joint), self.integration.nodes
        return self.counted(laplace(joint, mode) if nodes == 1 else quadrature(joint, mode, nodes))

    def counted(self, by_group: Array) -> Array:
        """Each group's term, times how often it counts."""
        counts = self.grouping.counts
        return jnp.where(counts > 0, by_group * counts, 0)[1:]

    def _expand_loglik(self, point: Array, basis: Array, chart: Any, stride: Any) -> Local:
        if self.grouping.pieces is None:
            return expand_loglik(self, point, basis, chart)
        (first, step), size = stride or (0, 1), basis.shape[1]

        def add(number: Array, sums: Local) -> Local:
            own = expand_loglik(self._piece(first + number * step), point, basis, chart)
            return jax.tree.map(lambda total, x: total + step * x, sums, own)

        zeros = Local(jnp.zeros(()), jnp.zeros(size), jnp.zeros((size, size)))
        return lax.fori_loop(0, -((first - self.blocks) // step), add, zeros)

    def _piece(self, number: Array) -> Mixed:
        """The problem of only the groups in one piece."""
        grouping, groups = jax.tree.map(lambda x: jnp.asarray(x)[number], self.grouping.pieces)
        counts = jnp.where(groups > 0, jnp.asarray(self.grouping.counts)[groups], 0)
        return dataclasses.replace(self, grouping=grouping._replace(counts=counts))

    def counting(self, counts: Any) -> Mixed:
        """The problem in which each group counts so many times."""
        return dataclasses.replace(self, grouping=self.grouping._replace(counts=counts))

    def with_nodes(self, nodes: int) -> Mixed:
        return dataclasses.replace(self, integration=self.integration._replace(nodes=nodes))
