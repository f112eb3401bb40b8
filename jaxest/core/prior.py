"""Priors as terms of the objective."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.code import HoldsCode, check_code, is_built_in, trace
from jaxest._runtime.fingerprint import Fingerprint
from jaxest._runtime.tracing import is_array
from jaxest.core.errors import DataError
from jaxest.core.hooks import MISFITS, unchanged
from jaxest.core.layout import Layout, Params, Structure, params_of
from jaxest.core.model import Model
from jaxest.optimize.derivatives import Mode, mode_for


@dataclasses.dataclass(frozen=True, eq=False)
class _Opaque:
    """An object that JAX cannot see into. The term's fingerprint shows if it has changed."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class PriorTerm(eqx.Module, HoldsCode):
    """The log density of one entry of a prior, at the elements that it names."""

    numbers: list[Any]
    structure: Any = eqx.field(static=True)
    others: tuple[Any, ...] = eqx.field(static=True)
    key: Any = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    shapes: tuple[Any, ...] = eqx.field(static=True, default=())  # of `numbers`, for one dataset
    fingerprint: Fingerprint | None = eqx.field(static=True, default=None)

    @property
    def mode(self) -> Mode:
        return "mixed" if self.fingerprint is None else mode_for(self.fingerprint.operations)

    def checked_fingerprints(self) -> list[Fingerprint]:
        if self.fingerprint is None:
            return []
        return [unchanged(self.fingerprint, self.traced, f"the prior for {self.key}")]

    def traced(self) -> Fingerprint:
        """The fingerprint of the methods of the distribution that a fit or a posterior runs."""
        numbers = [None if x is None else jax.ShapeDtypeStruct(*x) for x in self.shapes]
        params = {n: jax.ShapeDtypeStruct(s.shape, float) for n, s in self.layout.slots.items()}
        term = lambda numbers: dataclasses.replace(self, numbers=numbers)
        found = trace(lambda numbers, params: term(numbers)(params, None), numbers, params)
        total, prior = found.fingerprint, self.distribution
        for hook, *args in (("log_cdf", 0.5), ("log_sf", 0.5), ("expected_value",)):
            method = lambda x, hook=hook, args=args: getattr(term(x).distribution, hook)(*args)
            with contextlib.suppress(*MISFITS):
                if isinstance(prior, Model) and prior.defines(hook):
                    other = trace(method, numbers).fingerprint
                    total += dataclasses.replace(other, operations=frozenset())
        return total

    @property
    def distribution(self) -> Any:
        leaves = [
            o.value if isinstance(o, _Opaque) else o if n is None else n
            for n, o in zip(self.numbers, self.others, strict=True)
        ]
        return self.structure.treedef.unflatten(leaves)

    @property
    def positions(self) -> list[np.ndarray]:
        names = self.key if isinstance(self.key, tuple) else (self.key,)
        return [self.layout.locate(name, "prior") for name in names]

    def quantity(self, params: Params) -> Any:
        """What the distribution describes: an array, or a tuple of them for a joint prior."""
        names = self.key if isinstance(self.key, tuple) else (self.key,)
        parts = [
            params[name] if name in params else self.layout.ravel(params)[position]
            for name, position in zip(names, self.positions, strict=True)
        ]
        if not isinstance(self.key, tuple):
            return parts[0]
        scalars = all(jnp.ndim(part) == 0 for part in parts)
        return jnp.stack(parts) if scalars else tuple(parts)

    def __call__(self, params: Params, model: Any) -> Array:
        held = np.concatenate([self.layout.held[where].ravel() for where in self.positions])
        if held.all():
            return jnp.zeros(())
        distribution, quantity = self.distribution, self.quantity(params)
        density = distribution.log_prob(quantity)
        if jnp.size(density) > held.size:
            raise DataError(
                f"The prior for {self.key} has shape {jnp.shape(density)}, which is more than "
                f"{self.key} has elements."
            )
        # NumPyro's densities ignore their support, which they give apart.
        if callable(support := getattr(distribution, "support", None)) and hasattr(
            support, "check"
        ):
            density = jnp.where(jnp.all(support(quantity)), density, -jnp.inf)
        if held.any() and jnp.size(density) == held.size:  # fixed elements add nothing
            density = jnp.ravel(density)[~held]
        return jnp.sum(density)


def as_penalties(
    prior: Mapping[Any, Any] | None, layout: Layout, lead: int = 0
) -> tuple[PriorTerm, ...]:
    """A term for each entry of `prior`. `lead` axes of its arrays count datasets."""
    if prior is None:
        return ()
    if not isinstance(prior, Mapping):
        raise DataError("prior maps names to distributions, as in {'rate': jx.Gamma(2, 1)}.")
    terms, covered = [], np.zeros(layout.size, int)
    for key, distribution in prior.items():
        if not hasattr(distribution, "log_prob"):
            raise DataError(
                f"The prior for {key} has no log_prob method. Use a family such as jx.Gamma."
            )
        if isinstance(distribution, Model):
            unset = [name for name, value in params_of(distribution).items() if value is None]
            if unset:
                raise DataError(f"The prior for {key} needs a value for its {unset[0]}.")
        leaves, structure = jax.tree.flatten(distribution)
        leaves = [np.float64(x) if type(x) is float else x for x in leaves]
        keep = lambda x: x if isinstance(x, (int, str)) else _Opaque(x)
        term = PriorTerm(
            [x if is_array(x) else None for x in leaves],
            Structure(structure),
            tuple(None if is_array(x) else keep(x) for x in leaves),
            key,
            layout,
            tuple((x.shape[lead:], x.dtype) if is_array(x) else None for x in leaves),
        )
        if not is_built_in(distribution):
            check_code(distribution)
            term = dataclasses.replace(term, fingerprint=term.traced())
        for position in term.positions:
            covered[position] += 1
        if (covered * layout.tied).any():
            raise DataError(f"{key} is tied, so it takes no prior. Give one to what it follows.")
        terms.append(term)
    if (covered > 1).any():
        raise DataError(f"{layout.names[int(np.argmax(covered))]} has more than one prior.")
    return tuple(terms)
