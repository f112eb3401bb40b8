"""The one objective: a model's log-likelihood on a dataset, plus an optional log prior."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._jaxpr.safe_derivatives import indexes_fit, with_finite_derivatives
from jaxest._jaxpr.vector_math import vectorised
from jaxest._runtime.code import HoldsCode, check_code
from jaxest._runtime.devices import on_accelerator
from jaxest._runtime.fingerprint import Fingerprint
from jaxest._runtime.lanes import Load
from jaxest._runtime.settings import is_quick
from jaxest.core.effects.coordinates import centred
from jaxest.core.form import Form, is_missing
from jaxest.core.hooks import log_density
from jaxest.core.latent.marginal import refinement
from jaxest.core.layout import Layout, Params
from jaxest.optimize.derivatives import (
    Local,
    Mode,
    differentiate,
    expand,
    projected,
    value_and_grad,
)

_BLOCK_WORK = 1 << 17  # numbers in a block of rows, so that its intermediates stay in cache
_BLOCK_COST = 1 << 24  # numbers computed for a block, where each row computes very many
_BLOCK_ROWS = 8192
_ACCELERATED = 64  # an accelerator's blocks are so much longer, to keep all its cores busy
_PART_COST = 1 << 26  # numbers computed for a part of a pass, in some tens of milliseconds
_MANY_BLOCKS, _FEW_PARTS = 64, 4  # a long pass is shared among cores however cheap its rows
_TAPE = 1 << 26  # numbers that a kernel may hold for its second derivatives
_LANE_ROWS = 4096  # rows in a group of lanes, which is enough to hide the cost of each operation


class Stride(NamedTuple):
    """Every `step`-th block of rows, from block `first`."""

    first: Any
    step: Any


class Penalty(Protocol):
    """A term of the objective, as a function of the parameters and the model."""

    @property
    def mode(self) -> Mode: ...

    def __call__(self, params: Params, model: Any) -> Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem(HoldsCode):
    """A model and one dataset.

    A row model's columns may be padded: only the first `length` rows count. Padding and rows of
    weight zero hold copies of a valid row. Each of `penalties` adds a function of the parameters
    and the model. A `careful` problem has finite derivatives at singular points, at some cost.
    The rows lie in `shards` equal parts, each on a device of its own.
    """

    values: Array
    constants: tuple[Array, ...]
    columns: tuple[Array, ...]
    weights: Array | None
    length: Array | None
    penalties: tuple[Penalty, ...]
    form: Form = dataclasses.field(metadata={"static": True})
    careful: bool = dataclasses.field(default=False, metadata={"static": True})
    shards: int = dataclasses.field(default=1, metadata={"static": True})

    def replace(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, **changes)

    def fields(self, **changes: Any) -> dict[str, Any]:
        """The arguments that every kind of problem takes, with these `changes`."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(Problem)} | changes

    def pooled(self) -> Problem:
        """The problem with any random effects at typical values, and not integrated out."""
        return self

    @property
    def layout(self) -> Layout:
        return self.form.layout

    @property
    def mode(self) -> Mode:
        """The mode of differentiation for the likelihood and the penalties together."""
        modes = {self.form.mode, *(term.mode for term in self.penalties)}
        return next(m for m in ("differences", "reverse", "forward", "mixed") if m in modes)  # type: ignore[return-value]

    def checked_fingerprints(self) -> list[Fingerprint]:
        return [*self.form.checked_fingerprints(), *check_code(self.penalties)]

    @property
    def rows(self) -> int:
        """The number of rows stored, padding included."""
        if self.form.rowwise:
            return self.columns[0].shape[-1 - len(self.form.leaves[self.form.used[0]].shape)]
        shapes = [self.form.leaves[k].shape for k in self.form.used]
        return max((shape[0] for shape in shapes if shape), default=1)

    @property
    def block(self) -> int:
        """The number of rows that are evaluated together."""
        return self._block(self.least_rows)

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block) if self.form.rowwise else 1

    @property
    def parts(self) -> int:
        """Into how many brief parts the host divides a pass for the Hessian."""
        wanted = max(self.pass_cost // _PART_COST, _FEW_PARTS * (self.blocks >= _MANY_BLOCKS))
        return max(min(wanted, self.blocks, _TAPE // self.layout.free_size**2 // _FEW_PARTS), 1)

    @property
    def pass_cost(self) -> int:
        """About how many numbers a pass for the Hessian computes."""
        form, rows = self.form, self.rows if self.form.rowwise else 1
        return rows * max(form.row_cost, form.row_work) * (self.layout.free_size + 1)

    @property
    def least_rows(self) -> int:
        """Each block adds to a whole Hessian, so with many parameters it needs more rows."""
        return min(max(self.layout.free_size, 64), 512)

    def _block(self, least: int) -> int:
        fitting = min(_BLOCK_WORK // self.form.row_work, _BLOCK_COST // self.form.row_cost)
        most = min(max(fitting, least), _BLOCK_ROWS) * (_ACCELERATED if on_accelerator() else 1)
        return -(-self.rows // -(-self.rows // most))

    def run(self, kernel: Callable[..., Any], each: Any, shared: Any = None) -> Any:
        """How code that also runs on the host calls a kernel."""
        return kernel(self, each, shared)

    def load(self) -> Load:
        size = self.layout.free_size
        work = self.form.row_work * (self.rows if self.form.rowwise else 1) + size**2
        looping = self.form.sequential and not self.form.rowwise  # one number at a time
        lanes = 32 if looping else min(_LANE_ROWS // self.rows, 32)
        lanes = min(lanes, 4 * _BLOCK_WORK // work, _TAPE // (self.tape * max(size, 1)))
        return Load(work, 1 << max(lanes, 1).bit_length() - 1)

    @property
    def tape(self) -> int:
        """About how many numbers a derivative in one direction holds."""
        return self.form.row_cost * (self.block if self.form.rowwise else 1)

    @property
    def width(self) -> int:
        """How many directions of a Hessian fit in memory together."""
        return max(_TAPE // self.tape, 1)

    def params(self, free: Array) -> Params:
        return self.layout.tie(self.layout.constrain(free, self.values), self.constants)

    def model(self, params: Params) -> Any:
        return self.layout.build(params, self.constants)

    def data(self) -> Any:
        """The dataset, padding included, as the model's methods take it."""
        return self.form.assemble(self.columns, (self.rows,) if self.form.rowwise else ())

    def row_weights(self) -> Array:
        """The weight of each stored row."""
        weights = jnp.ones(self.rows) if self.weights is None else self.weights
        if self.length is None:
            return weights
        return jnp.where(jnp.arange(self.rows) < self.length, weights, 0)

    def nobs(self) -> Array:
        """The sum of the weights, or the number of a whole-data model's own terms."""
        params = self.layout.unravel(self.values)
        if not self.form.rowwise and self.model(params).defines("log_likelihood_terms"):
            return jnp.asarray(jax.eval_shape(self.terms, params).size, float)
        return jnp.sum(self.row_weights())

    def density(self, params: Params, columns: tuple[Array, ...]) -> Array:
        """The log density of one row of `columns`, or of them all for a whole-data model."""

        def plain(params: Params, columns: tuple[Array, ...]) -> Array:
            model = centred(self.model(params), self.form.effects)
            return log_density(model, self.form.assemble(columns), self.form.rowwise)

        return self.rewritten(plain)(params, columns)

    def rewritten(self, fn: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
        """The model's code in `fn(varied, columns)`, with fast functions or safe derivatives."""

        def refined(varied: Any, columns: Any) -> Array:
            with refinement(self.form.refinement):
                return fn(varied, columns)

        if self.careful:
            return with_finite_derivatives(refined)
        by_row = vectorised(lambda columns, varied: refined(varied, columns), not is_quick())
        return lambda varied, columns: by_row(columns, varied)

    def terms(self, params: Params) -> Array:
        """The unweighted log density of each stored row, or the model's own terms."""
        if self.form.rowwise:
            return jax.vmap(self.density, (None, 0))(params, self.columns)
        model = self.model(params)
        if model.defines("log_likelihood_terms"):
            with refinement(self.form.refinement):
                return jnp.ravel(model.log_likelihood_terms(self.data()))
        return self.density(params, self.columns)[None]

    def total(self, fn: Callable[..., Any], stride: Stride | None = None, least: int = 64) -> Any:
        """The sum over blocks of rows of `fn(columns, weights)`; weights of None are all one.

        With a `stride`, only every so many blocks are read, and the sum is scaled up to match.
        A block has about `least` rows or more.
        """
        if not self.form.rowwise:
            return fn(self.columns, None)
        if self.shards > 1 and self.rows % self.shards == 0:
            # With an axis for the devices, each reads its own blocks and only the sums travel.
            split = lambda x: x.reshape(self.shards, -1, *x.shape[1:])
            own = lambda c, w: self.replace(columns=c, weights=w, length=None, shards=1)
            parts = jax.tree.map(split, (self.columns, self.row_weights()))
            sums = jax.vmap(lambda c, w: own(c, w).total(fn, stride, least))(*parts)
            return jax.tree.map(lambda s: s.sum(0, dtype=s.dtype), sums)
        rows, size = self.rows, self._block(least)
        if size == rows:
            plain = self.weights is None and self.length is None
            return fn(self.columns, None if plain else self.row_weights())
        length = rows if self.length is None else self.length

        @jax.jit
        def part(number: Array) -> Any:
            # The last block is moved back to fit, and the rows it repeats get no weight.
            first = jnp.minimum(number * size, rows - size)
            cut = lambda x: lax.dynamic_slice_in_dim(x, first, size)
            index = first + jnp.arange(size)
            weights = 1.0 if self.weights is None else cut(self.weights)
            weights = jnp.where((number * size <= index) & (index < length), weights, 0)
            return fn(tuple(map(cut, self.columns)), weights)

        zero = jnp.zeros((), int)
        zeros = jax.tree.map(jnp.zeros_like, part.eval_shape(zero))
        add = lambda number, sums: jax.tree.map(jnp.add, sums, part(number))
        if stride is None:
            return lax.scan(lambda s, k: (add(k, s), None), zeros, jnp.arange(-(-rows // size)))[0]
        count = -((stride.first * size - length) // (size * stride.step))
        sums = lax.fori_loop(
            zero, count, lambda k, s: add(stride.first + k * stride.step, s), zeros
        )
        return jax.tree.map(lambda s: s * stride.step, sums)

    def block_loglik(self, params: Params, columns: tuple[Array, ...], weights: Any) -> Array:
        if not self.form.rowwise:
            return self.density(params, columns)
        return weighted_sum(jax.vmap(self.density, (None, 0))(params, columns), weights)

    def loglik(self, params: Params) -> Array:
        return self.total(functools.partial(self.block_loglik, params))

    def penalty(self, params: Params) -> Array:
        return sum((term(params, self.model(params)) for term in self.penalties), jnp.zeros(()))

    def objective(self, params: Params) -> Array:
        return self.loglik(params) + self.penalty(params)

    def expand(
        self,
        point: Array,
        basis: Array,
        chart: Callable[[Array], Params] | None = None,
        stride: Stride | None = None,
    ) -> Local:
        """The objective's quadratic model along `basis`, by default in free coordinates."""
        return self.penalised(self._expand_loglik(point, basis, chart, stride), point, basis, chart)

    def penalised(self, loglik: Local, point: Array, basis: Array, chart: Any = None) -> Local:
        """The objective's quadratic model, given that of the log-likelihood."""
        parts, mode, chart = [loglik], self.form.mode, chart or self.params
        for term in self.penalties:
            own = "forward" if (term.mode, mode) == ("mixed", "forward") else term.mode
            parts.append(expand(self._along(term, chart), point, basis, own))
        return jax.tree.map(lambda first, *rest: sum(rest, first), *parts)

    def _expand_loglik(self, point: Array, basis: Array, chart: Any, stride: Any) -> Local:
        chart, mode = chart or self.params, self.form.mode
        about = lambda fn: differentiate(lambda u: fn(chart(u)), point, basis, mode, self.width)
        part = lambda *block: about(lambda params: self.block_loglik(params, *block))
        return projected(self.total(part, stride, self.least_rows), basis, mode)

    def _along(self, term: Penalty, chart: Callable[[Array], Params]) -> Callable[[Array], Array]:
        return lambda u: term(params := chart(u), self.model(params))

    def value_and_grad(self, point: Array, stride: Stride | None = None) -> tuple[Array, Array]:
        """The objective and its gradient in free coordinates."""
        forward = self.form.sequential and self.form.mode == "forward"
        part = lambda *block: lambda u: self.block_loglik(self.params(u), *block)
        parts = [self.total(lambda *block: value_and_grad(part(*block), point, forward), stride)]
        for term in self.penalties:
            along = self._along(term, self.params)
            parts.append(value_and_grad(along, point, term.mode == "forward"))
        return jax.tree.map(lambda first, *rest: sum(rest, first), *parts)

    def row_faults(self, params: Params, columns: tuple[Array, ...]) -> dict[str, Array]:
        """For each kind of bad data, which of these rows have it."""
        model, form, faults = centred(self.model(params), self.form.effects), self.form, {}
        rowwise = jax.vmap if form.rowwise else lambda fn: lambda c: fn(c)[None]
        if not form.accepts_missing:
            missing = lambda c: functools.reduce(jnp.logical_or, (is_missing(x).any() for x in c))
            faults["missing"] = rowwise(missing)(columns)
        if model.defines("in_support"):
            outside = lambda c: ~jnp.all(model.in_support(form.assemble(c)))
            faults["support"] = jax.vmap(outside)(columns)
        if any(np.issubdtype(column.dtype, np.integer) for column in columns):
            plain = self.replace(careful=False).density
            faults["index"] = rowwise(lambda c: ~indexes_fit(plain)(params, c))(columns)
        return faults

    def data_are_valid(self, params: Params) -> Array:
        """Whether the data and weights pass every check."""
        count = lambda columns, _: sum(
            (jnp.sum(rows) for rows in self.row_faults(params, columns).values()),
            jnp.zeros((), int),
        )
        valid = self.total(count) == 0
        if self.weights is not None:
            valid &= (self.weights >= 0).all() & jnp.isfinite(self.weights).all()
        return valid & (self.nobs() > 0)


def weighted_sum(terms: Array, weights: Array | None) -> Array:
    """The sum over the first axis."""
    if weights is None:
        return jnp.sum(terms, 0, dtype=float)
    return jnp.sum(terms * weights.reshape(-1, *[1] * (terms.ndim - 1)), 0)
