"""The true values of a study, and how far a fit may know them."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.hooks import started
from jaxest.core.layout import Layout, fields_of, params_of, with_params
from jaxest.core.model import Model
from jaxest.estimate.fit import Fit
from jaxest.inference.quantity import of_parameters

Targets = Mapping[str, Callable[[Any], Any]]
# The rule of checkpoints from release 0.1: the model's own start, else the truth, and no search.
AS_IN_0_1 = "method or truth"


def scenarios(truth: Any) -> dict[str, Any]:
    """Each truth by its label. A truth is a model, or a dict of true values."""
    nested = lambda x: isinstance(x, (Model, Fit, Mapping))
    if isinstance(truth, Mapping) and truth and all(map(nested, truth.values())):
        return {str(label): _checked(item) for label, item in truth.items()}
    several = isinstance(truth, (list, tuple)) or hasattr(truth, "__next__")
    truths = [_checked(item) for item in (truth if several else [truth])]
    if not truths:
        raise DataError("A study needs at least one true model.")
    values: list[Any] = [params_of(item) if isinstance(item, Model) else item for item in truths]
    varies = lambda name: any(not np.array_equal(v.get(name), values[0].get(name)) for v in values)
    one_kind = len(set(map(type, truths))) == 1
    labels = []
    for item, own in zip(truths, values, strict=True):
        text = ", ".join(f"{name}={_short(x)}" for name, x in own.items() if varies(name))
        title = type(item).__name__ if isinstance(item, Model) else "truth"
        labels.append(text if one_kind and text else f"{title}({text})" if text else title)
    if len(set(labels)) < len(labels):
        labels = [f"{k}: {label}" for k, label in enumerate(labels)]
    return dict(zip(labels, truths, strict=True))


def _short(value: Any) -> str:
    return np.array2string(np.ravel(value).squeeze(), threshold=6, formatter={"all": "{:g}".format})


def _checked(truth: Any) -> Any:
    if isinstance(truth, Fit) and not truth.batched:
        truth.require_unchanged()
        truth = truth.model
    if isinstance(truth, Mapping):
        return {str(name): np.asarray(value, float) for name, value in truth.items()}
    if not isinstance(truth, Model):
        raise ModelError(
            f"The truth must be a jx.Model or a dict of true values, not {truth!r}. "
            "A function that draws the data goes to generator=."
        )
    if unset := [name for name, value in params_of(truth).items() if value is None]:
        raise DataError(f"The true model needs a value for {listing(unset)}.")
    return jax.tree.map(lambda x: np.float64(x) if type(x) is float else x, truth)


def element_names(name: str, shape: Sequence[int]) -> list[str]:
    """'beta[0]', 'beta[1]' and so on; the name itself for a scalar."""
    return [f"{name}[{', '.join(map(str, i))}]" if i else name for i in np.ndindex(*shape)]


def element_labels(layout: Layout) -> dict[str, list[str]]:
    """The names of each parameter's elements, with the labels that the model gives them."""
    positions = layout.unravel(np.arange(layout.size))
    return {name: [layout.names[k] for k in np.ravel(at)] for name, at in positions.items()}


class Truth:
    """The true value of each parameter and target in one condition."""

    def __init__(self, given: Any, targets: Targets) -> None:
        self.given = given
        self.layout = Layout(given) if isinstance(given, Model) else None
        self.params = params_of(given) if self.layout else dict(given)
        self.params = {name: np.asarray(x, float) for name, x in self.params.items()}
        self.labels = element_labels(self.layout) if self.layout else {}
        self.values = dict(self.params)
        if self.layout:
            self._check(self.layout)
            for name, fn in targets.items():
                if name in self.params:
                    raise DataError(f"The target {name} has the name of a parameter.")
                value = of_parameters(fn, given)
                if isinstance(value, Mapping):
                    raise ModelError(f"The target {name} must return a number or an array.")
                self.values[name] = np.asarray(value, float)

    def _check(self, layout: Layout) -> None:
        values, (lower, upper) = layout.ravel(self.params), layout.bounds
        for k in np.flatnonzero(~((lower <= values) & (values <= upper))):
            raise DataError(f"The true {layout.names[k]} = {values[k]:g} breaks its constraint.")

    def of(self, name: str, shape: tuple[int, ...], labels: list[str]) -> np.ndarray:
        """The true value of each element of an estimate; NaN where there is none."""
        value = self.values.get(name, np.full(shape, np.nan))
        own, plain = self.labels.get(name, labels), element_names(name, shape)
        if labels != plain and own != element_names(name, value.shape):
            by_label = dict(zip(own, value.ravel(), strict=False))
            return np.array([by_label.get(label, np.nan) for label in labels])
        matches = value.squeeze().shape == np.empty(shape).squeeze().shape
        return value.ravel() if matches else np.full(len(labels), np.nan)


def starting_model(truth: Model, data: Any, fixed: Any, rule: str) -> tuple[Model, list[str]]:
    """The model to fit under a rule for starts, and the parameters that start at the truth."""
    fixed = () if fixed is None else [fixed] if isinstance(fixed, str) else fixed
    layout, model = Layout(truth, fixed=fixed), truth
    free = [name for name, slot in layout.slots.items() if not slot.held.all()]
    if rule == "truth":
        return truth, free
    declared = [name for name in _declared(truth) if not layout.slots[name].held.any()]
    hidden = []
    if truth.defines("start"):
        blank, data = with_params(truth, dict.fromkeys(declared)).prepare_data(data)
        as_floats = lambda x: jax.ShapeDtypeStruct(x.shape, float)
        propose = lambda data: started(blank, data, jax.random.key(0))
        try:
            proposed = jax.eval_shape(propose, jax.tree.map(as_floats, data))
        except TypeError, IndexError:  # as in a fit, whole numbers are floats unless they index
            proposed = jax.eval_shape(propose, data)
        hidden = [
            n for n in declared if n in proposed and proposed[n].shape == layout.slots[n].shape
        ]
    if rule == AS_IN_0_1:
        return with_params(truth, dict.fromkeys(hidden)), [n for n in free if n not in hidden]
    # A parameter that cannot be unset, or whose shape would be lost, starts at its centre.
    shapes = {field.name: field.shape for field in layout.fields}
    hidden += [name for name in declared if shapes[name] == layout.slots[name].shape]
    if len(set(hidden)) < len(free):
        centre = layout.constrain(jnp.zeros(layout.free_size), layout.ravel(params_of(truth)))
        model = with_params(truth, {name: centre[name] for name in free})
    return with_params(model, dict.fromkeys(hidden)), []


def _declared(model: Model) -> list[str]:
    """The parameters that can be unset, which are those declared with `jx.param`."""
    blank = with_params(model, dict.fromkeys(params_of(model)))
    return [field.name for field, _ in fields_of(blank) if field.role == "parameter"]


def sizes(n: Any) -> list[int | None]:
    """The sample sizes of the grid."""
    found = [n] if n is None or np.ndim(n) == 0 else list(n)
    found = [size if size is None else np.asarray(size).item() for size in found]
    whole = lambda size: isinstance(size, numbers.Integral) and int(size) > 0
    if not found or not (n is None or all(map(whole, found))):
        raise ValueError(f"n must be a whole number of at least 1, or a list of them, not {n!r}.")
    return found
