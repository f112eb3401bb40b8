"""The value of each random effect in each group."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call
from jaxest.core.effects.coordinates import Block, at_coordinates, range_of
from jaxest.core.effects.fields import effects_of
from jaxest.core.effects.intake import label_columns, levels_in
from jaxest.core.effects.labels import Levels, with_numeric_labels
from jaxest.core.errors import DataError, ModelError
from jaxest.core.labels import Labels
from jaxest.core.links import wald_interval
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark
from jaxest.inference.derived import at_95
from jaxest.inference.effects.conditional import conditional, limits_known, own_labels
from jaxest.inference.guards import has_estimate, require_estimate
from jaxest.inference.refits import members


def effects(fit: Fit) -> Effects:
    """The most probable value of each random effect, given the data.

    Args:
        fit: A fit of a model with random effects; or a batch whose datasets have the same groups.

    Returns:
        Labels, values and errors by effect. The errors allow for the estimated parameters.

    Raises:
        ModelError: If the model has no random effects.
        DataError: If a single fit reached no maximum, or the datasets of a batch differ in groups.
    """
    require_estimate(fit, "effects")
    if not (blocks := fit.problems.groups[0].form.effects):
        raise ModelError(f"{fit.layout.title} has no random effects.")
    found = list(map(_of_one, members(limits_known(fit))))
    if not fit.batched:
        return found[0]
    labels = found[0].labels
    if not all(np.array_equal(x.labels[k], labels[k]) for x in found for k in labels):
        raise DataError("The datasets differ in their groups. Pick one, as in fits[0].")
    stack = lambda field: {
        x.name: np.stack([getattr(e, field)[x.name] for e in found]) for x in blocks
    }
    fields: dict[str, Any] = {field: stack(field) for field in ("value", "se", "conditional_sd")}
    return dataclasses.replace(found[0], **fields, datasets=fit.labels)


def _of_one(fit: Fit) -> Effects:
    problem, (raw, rows, length) = fit.problems.groups[0], own_labels(fit)
    blocks = problem.form.effects
    columns = label_columns(blocks, with_numeric_labels(fit.model, raw))
    levels = levels_in(blocks, columns, rows, length)
    # Each level is asked about in a row that has it, since one effect may follow another.
    asked = lambda own: [np.arange(len(x.rows)) if x is own else own.codes[x.rows] for x in levels]
    extended = [own._replace(codes=np.concatenate([own.codes, *asked(own)])) for own in levels]
    mode, slopes, cov = conditional(fit, extended, rows)
    with fit.problems.compiling_for(1, 1):
        found = call(_values, problem.pooled(), fit.solution.values, mode)
    usable = fit.solution.marks == Mark.REGULAR
    result = Effects({}, {}, {}, {}, {}, {}, fit.layout.title)
    result.steps.update({x.name: x.over or "step" for x in blocks if x.serial})
    start = 0
    for block, own in zip(blocks, levels, strict=True):
        part = slice(start, start := start + len(own.rows))
        value, by_params, by_mode, (lower, upper) = found[block.name]
        value, by_params, by_mode = value[part], by_params[part], by_mode[part]
        gradient = np.where(fit.layout.fixed, 0, by_params) + by_mode @ slopes[part]
        moved = (gradient @ np.where(usable[:, None], fit.solution.factor, 0)) ** 2
        given = np.maximum((by_mode @ cov[part] * by_mode).sum(-1), 0)
        variance = np.where((gradient[..., ~usable] != 0).any(-1), np.nan, given + moved.sum(-1))
        shaped = lambda x, b=block: np.where(has_estimate(fit), x.reshape(-1, *b.shape), np.nan)
        name = block.name
        result.labels[name] = _labels(block, own, raw, columns, rows)
        result.value[name], result.se[name] = shaped(value), shaped(np.sqrt(variance))
        result.conditional_sd[name], result.bounds[name] = shaped(np.sqrt(given)), (lower, upper)
        indexes = (", ".join(map(str, index)) for index in np.ndindex(block.shape))
        result.terms[name] = block.terms or tuple(indexes)
    return result


def _values(problem: Problem, values: Array, modes: Array) -> dict[str, Any]:
    """Each effect at each row of `modes`, its derivatives in both, and its range."""
    layout = problem.layout

    def at(moved: Array, free: Array) -> dict[str, Array]:
        model = at_coordinates(
            problem.model(layout.natural(moved, values)), problem.form.effects, free
        )
        return {k: jnp.ravel(getattr(x.owner, x.field)) for k, x in effects_of(model).items()}

    each = lambda fn: jax.vmap(fn, (None, 0))(values, modes)
    found, slopes = each(at), each(jax.jacfwd(at, (0, 1)))
    model = at_coordinates(problem.model(layout.unravel(values)), problem.form.effects, modes[0])
    bounds = {k: range_of(x).bounds(x.effect.shape) for k, x in effects_of(model).items()}
    return {name: (found[name], *slopes[name], bounds[name]) for name in found}


def _labels(block: Block, levels: Levels, raw: Any, numeric: Any, rows: np.ndarray) -> np.ndarray:
    """A label for each level: a tuple if it has several columns, the last being a chain's step."""
    at = rows[levels.rows]
    parts = [raw[name][at] for name in block.by]
    if block.over:
        steps = raw[block.over][at]
        # Only whole numbers have gaps, which count in ones.
        parts.append(steps + levels.ahead if levels.ahead.any() else steps)
    elif block.serial:
        numbers = np.arange(len(at))
        parts.append(numbers - np.maximum.accumulate(np.where(levels.begins, numbers, 0)))
        parts[-1] += 0 if block.by else rows[0]
    if len(parts) == 1:
        return parts[0]
    return np.fromiter(zip(*(x.tolist() for x in parts), strict=True), object)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """Each is a dict by effect. An array has an axis of labels, after a batch's axis.

    Attributes:
        labels: Of the groups, or of a chain's steps.
        value: The mode given the data, on the scale on which the effect is unbounded.
        se: Its error as a prediction of the effect, which allows for the estimated parameters.
        conditional_sd: That error if the parameters were known, as lme4 gives it.
        terms: A name for each element of one value.
        steps: For each process, the name of what its steps count.
    """

    labels: dict[str, np.ndarray] = dataclasses.field()  # type: ignore[assignment]
    value: dict[str, np.ndarray]
    se: dict[str, np.ndarray]
    conditional_sd: dict[str, np.ndarray]
    terms: dict[str, tuple[str, ...]]
    bounds: dict[str, tuple[np.ndarray, np.ndarray]]
    title: str
    datasets: Labels | None = None
    steps: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def _dataset_labels(self) -> Labels | None:
        return self.datasets

    def conf_int(self, *, level: float = 0.95) -> dict[str, np.ndarray]:
        """Intervals for the effects, formed on the scale on which each is unbounded.

        Args:
            level: The probability that an interval covers the effect.

        Returns:
            For each effect, the shape of its `value` with a last axis of the two limits.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        interval = lambda k: wald_interval(self.value[k], self.se[k], level, *self.bounds[k])
        return {name: interval(name) for name in self.value}

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        tables: list[dict[str, Any]] = []
        for name, limits in self.conf_int().items():
            labels, terms = self.labels[name], np.array(self.terms[name], object)
            size, each = self.value[name].size, len(labels) * len(terms)
            batched = self.value[name].ndim > 1 + np.ndim(self.bounds[name][0])
            table = {"dataset": np.arange(size) // each} if batched else {}
            table["effect"] = np.full(size, name, object)
            listed = np.fromiter(labels if labels.dtype.kind in "mM" else labels.tolist(), object)
            table["label"] = np.resize(listed.repeat(len(terms)), size)
            table["term"] = np.resize(terms, size)
            table |= {"value": self.value[name].ravel(), "se": self.se[name].ravel()}
            tables.append(
                table | {"lower": limits[..., 0].ravel(), "upper": limits[..., 1].ravel()}
            )
        joined: Any = {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
        return joined

    def _page(self) -> Page:
        note = (
            "Each value is the mode given the data. Its error allows for the estimated parameters."
        )
        return Page(f"Random effects of {self.title}", at_95(self._columns()), [note])
