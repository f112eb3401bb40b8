"""The ways of naming an estimator, brought to one form."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxest.bayes.posterior import posterior
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.model import Model
from jaxest.estimate.em.algorithm import em
from jaxest.estimate.mle import mle

_VERBS = {"mle": mle, "em": em, "posterior": posterior, "bayes": posterior}
_INTERVALS = ("wald", "profile", "robust", "credible")


class Estimate(NamedTuple):
    """What a function may return in a study. Each field is a dict by name, or one array.

    Attributes:
        value: The estimates.
        se: Their standard errors, if there are any.
        interval: The limits, on a last axis. By default they are the Wald limits of `se`.
    """

    value: Any
    se: Any = None
    interval: Any = None


class Estimator:
    """One way of analysing each dataset of a study.

    Args:
        method: `jx.mle`, `jx.em` or `jx.posterior`; or a function of one dataset, or of the
            model and one dataset. One that JAX cannot trace runs on each replicate in turn.
        model: The model to fit, with its start. By default it is the study's.
        interval: "wald", "profile" or "robust", or a function from a `Fit` to a `Fit` with other
            errors. A posterior has "credible" intervals.
        **options: Keywords for `method`, such as `prior` or `fixed`.
    """

    def __init__(
        self,
        method: Any = mle,
        model: Model | None = None,
        /,
        *,
        interval: Any = None,
        **options: Any,
    ) -> None:
        model = options.pop("model", model)
        if isinstance(method, type) and issubclass(method, Model):
            method = method()
        if isinstance(method, Model):
            method, model = mle, method
        if isinstance(method, str) and method.lower() in _VERBS:
            method = _VERBS[method.lower()]
        if isinstance(method, functools.partial) and "batched" in _parameters(method.func):
            options = method.keywords | options
            method, model = method.func, method.args[0] if method.args else model
            model = options.pop("model", model)
        if not callable(method):
            raise TypeError(
                f"An estimator is {listing([repr(name) for name in _VERBS])}, a model, a function "
                f"of the data or a jx.Estimator, not {method!r}."
            )
        if not (model is None or isinstance(model, Model)):
            raise ModelError(f"The model must be an instance of jx.Model, not {model!r}.")
        self.method: Callable[..., Any] = method
        self.model, self.options, self.interval = model, options, _checked(interval)

    @property
    def takes_batches(self) -> bool:
        """Whether the method is a verb, which gets a whole chunk of datasets untraced."""
        return self.accepts("batched")

    @property
    def takes_model(self) -> bool:
        return self.takes_batches or required_arguments(self.method, self.options) > 1

    def accepts(self, option: str) -> bool:
        """Whether the method takes the keyword `option`."""
        return option in _parameters(self.method)

    @property
    def name(self) -> str:
        name = getattr(getattr(self.method, "func", self.method), "__name__", "<")
        name = "estimator" if name.startswith("<") else name
        return name if self.model is None else f"{name} {type(self.model).__name__}"

    @property
    def interval_name(self) -> str:
        if self.method is posterior:
            return "credible"
        interval = getattr(self.interval, "func", self.interval)
        return interval if isinstance(interval, str) else getattr(interval, "__name__", "custom")

    def __repr__(self) -> str:
        return f"Estimator({self.name})"


def _parameters(fn: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # a built-in function
        return {}


def required_arguments(fn: Any, given: Any = ()) -> int:
    """How many positional arguments a function needs, apart from those `given` by name."""
    needed = lambda p: p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    return sum(needed(p) and name not in given for name, p in _parameters(fn).items())


def _checked(interval: Any) -> Any:
    interval = interval.lower() if isinstance(interval, str) else interval
    if not (interval is None or callable(interval) or interval in _INTERVALS):
        raise ValueError(f"interval must be one of {listing(_INTERVALS)}, and is {interval!r}.")
    return interval


def by_name(given: Any, name_of: Callable[[Any], str]) -> dict[str, Any]:
    """A dict, a list or one item as a dict. Items of the same name are numbered."""
    if isinstance(given, Mapping):
        return {str(name): item for name, item in given.items()}
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    names = list(map(name_of, items))
    return {
        name if names.count(name) == 1 else f"{name} {names[: k + 1].count(name)}": item
        for k, (name, item) in enumerate(zip(names, items, strict=True))
    }


def gather(given: Any, model: Any, interval: Any, options: dict[str, Any]) -> dict[str, Estimator]:
    """The estimators by name, each completed with the study's model, interval and options."""
    convert = lambda item: copy.copy(item) if isinstance(item, Estimator) else Estimator(item)
    name_of = lambda item: item if isinstance(item, str) else convert(item).name
    named = {k: convert(v) for k, v in by_name(mle if given is None else given, name_of).items()}
    intervals = list(map(_checked, interval if isinstance(interval, (list, tuple)) else [interval]))
    if not (named and intervals):
        raise DataError("A study needs at least one estimator and one kind of interval.")
    verbs = [estimator for estimator in named.values() if estimator.takes_batches]
    bayesian = [estimator for estimator in verbs if estimator.method is posterior]
    for option, value in options.items():
        # A prior that is meant for the posterior must not turn the MLE beside it into a mode.
        takers = [e for e in (option == "prior" and bayesian) or verbs if e.accepts(option)]
        if not takers:
            raise TypeError(f"Neither the study nor any of its estimators takes {option}=.")
        for estimator in takers:
            estimator.options = {option: value} | estimator.options
    found = {}
    for name, estimator in named.items():
        estimator.model = (
            Estimator(mle, model).model if estimator.model is None else estimator.model
        )
        if estimator in bayesian and estimator.options.get("prior") is None:
            raise DataError(f"{name} needs a prior: jx.Estimator(jx.posterior, prior={{...}}).")
        kinds = intervals if estimator in verbs and estimator not in bayesian else intervals[:1]
        kinds = kinds if estimator.interval is None else [estimator.interval]
        for kind in kinds:
            variant = copy.copy(estimator)
            variant.interval = kind or "wald"
            found[name if len(kinds) == 1 else f"{name} ({variant.interval_name})"] = variant
    return found
