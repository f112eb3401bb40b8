"""The design of a study, which can draw and analyse any of its replicates."""

import contextlib
import dataclasses
import functools
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._runtime.settings import Settings
from jaxest._runtime.tracing import is_array, is_double
from jaxest.bayes.posterior import posterior
from jaxest.core.data.columns import as_arrays
from jaxest.core.errors import DataError, EstimationWarning, ModelError
from jaxest.core.keys import key_for
from jaxest.core.model import Model
from jaxest.core.simulate import draw
from jaxest.estimate.em.algorithm import em
from jaxest.estimate.mle import mle
from jaxest.estimate.search.rule import Decided, Rule, following, sample_size
from jaxest.studies.checkpoint import Chunk
from jaxest.studies.estimators import Estimate, Estimator, required_arguments
from jaxest.studies.measures import Outcome, joined
from jaxest.studies.program import Program
from jaxest.studies.reading import Request, read_result, standardised
from jaxest.studies.truth import AS_IN_0_1, Targets, Truth, starting_model

_FITTING = 2**32 - 1  # no condition has this number, so no dataset shares the estimators' key


class Condition(NamedTuple):
    """One cell of the grid."""

    scenario: str
    n: int | None
    truth: Any


class _Silence:
    """Mutes the verbs while any thread runs a chunk; `catch_warnings` alone is not thread-safe."""

    def __init__(self) -> None:
        self.lock, self.users, self.stack = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                self.stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", EstimationWarning)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.stack.close()


silence = _Silence()


def _kept(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a method's results with the plan, which drops them when it is pickled."""

    @functools.wraps(method)
    def kept(plan: Plan, *args: Any) -> Any:
        return plan.keep((method.__name__, *args), lambda: method(plan, *args))

    return kept


@dataclasses.dataclass(eq=False)
class Plan:
    """`key` is raw key data, and `design` a dataset of arrays or a function that draws one."""

    conditions: list[Condition]
    estimators: dict[str, Estimator]
    targets: Targets
    generator: Callable[..., Any] | None
    design: Any
    key: np.ndarray
    level: float
    double: bool = dataclasses.field(default_factory=is_double)
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    settings: Settings = ()  # JAX's, under which the study began
    code: tuple[str, list[dict[str, str]]] | None = None  # the software, and each condition's
    starts: str = AS_IN_0_1  # the rule for starts; a plan that has none is of that release
    _cache: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": {}}

    def keep(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    @_kept
    def truth(self, condition: int) -> Truth:
        return Truth(self.conditions[condition].truth, self.targets)

    def inputs(self, condition: int) -> tuple[Any, ...]:
        """All that a condition's datasets depend on, apart from code."""
        design = None if callable(self.design) else self.design
        return self.key, np.uint32(condition), self.conditions[condition].truth, design

    def source(self, condition: int) -> Program:
        """The program that draws a replicate's dataset."""
        n, inputs = self.conditions[condition].n, self.inputs(condition)

        def generate(replicate: Any, inputs: tuple[Any, ...]) -> Any:
            root, number, truth, design = inputs
            key = key_for(root, number, replicate)
            if self.generator is not None:
                return _dataset(_call(self.generator, key, n, truth), "generator")
            if callable(self.design):
                first, key = jax.random.split(key)
                design = _dataset(_call(self.design, first, n, truth), "design")
            return draw(truth, key, n, design)

        make = lambda: Program(generate, np.zeros(1, np.uint32), inputs, draws=True)
        try:
            return self.keep(("source", n, _signature(inputs)), make)
        except jax.errors.JAXTypeError as error:
            raise ModelError(
                "The data are drawn in compiled code, which must use jax.numpy and jax.random, and "
                "no Python branch on an array. jax.pure_callback can call other code."
            ) from error

    def datasets(self, condition: int, first: int, stop: int) -> Any:
        replicates = np.arange(first, stop, dtype=np.uint32)
        return self.source(condition).map(replicates, self.inputs(condition))

    def dataset(self, condition: int, replicate: int) -> Any:
        return _member(self.datasets(condition, replicate, replicate + 1), 0)

    @_kept
    def start(self, condition: int, name: str) -> tuple[Any, list[str]]:
        """The model that an estimator gets, and its parameters that start at the truth."""
        estimator, truth = self.estimators[name], self.conditions[condition].truth
        if estimator.model is not None or not estimator.takes_model:
            return estimator.model, []
        if not isinstance(truth, Model):
            raise DataError(f"The truth is not a model, so {name} needs one to fit: pass model=.")
        fixed = estimator.options.get("fixed")
        return starting_model(truth, self.dataset(condition, 0), fixed, self.starts)

    @_kept
    def rule(self, condition: int, name: str) -> Rule:
        """How an estimator searches. The first replicates decide, whatever the chunks are."""
        estimator = self.estimators[name]
        blind = self.starts == "data" and estimator.takes_model and estimator.model is None
        rule = Rule(self.starts != AS_IN_0_1, blind, offers=False)
        if estimator.method not in (mle, em, posterior):  # it may fit several models
            return dataclasses.replace(rule, everyone=True)
        first = next(filter(np.ndim, jax.tree.leaves(self.dataset(condition, 0))), [0])
        data, rule.trial = self.datasets(condition, 0, sample_size(len(first))), True
        with silence(), _noting(name, data), following(rule), contextlib.suppress(Decided):
            self._call(name, self.start(condition, name)[0], data, batched=True)
        return dataclasses.replace(rule, trial=False)

    def call(self, condition: int, name: str, model: Any, data: Any, **options: Any) -> Any:
        """An estimator's own result."""
        with following(dataclasses.replace(self.rule(condition, name))):
            return self._call(name, model, data, **options)

    def _call(self, name: str, model: Any, data: Any, **options: Any) -> Any:
        estimator = self.estimators[name]
        if estimator.takes_batches:
            defaults = {"key": self._fitting_key(), "progress": False}
            options |= {k: value for k, value in defaults.items() if estimator.accepts(k)}
        arguments = (model, data) if estimator.takes_model else (data,)
        return estimator.method(*arguments, **options | estimator.options)

    @_kept
    def _fitting_key(self) -> Any:
        return key_for(self.key, np.uint32(_FITTING))

    def _shared(self, condition: int, name: str) -> tuple[Any, Any]:
        return self.start(condition, name)[0], self.conditions[condition].truth

    def _analyse(self, condition: int, name: str, data: Any, shared: tuple[Any, Any]) -> Any:
        return standardised(self.call(condition, name, shared[0], data), shared[1], self.targets)

    def analysis(self, condition: int, name: str, data: Any) -> Program | None:
        """The program of an estimator that is a function of one dataset, if JAX can trace it."""
        shared = self._shared(condition, name)

        def make() -> Program | None:
            try:
                return Program(functools.partial(self._analyse, condition, name), data, shared)
            except TypeError, ValueError, IndexError, AttributeError:
                return None  # a real fault shows again, more plainly, on a real dataset

        return self.keep(("analysis", name, _signature(data, 1), _signature(shared)), make)

    def _apply(self, condition: int, name: str, data: Any) -> Outcome:
        """Run an estimator that is a function of one dataset."""
        shared, request = self._shared(condition, name), self.request(condition, name)
        if program := self.analysis(condition, name, data):
            return read_result(program.map(data, shared), request)
        parts = []
        for k in range(len(next(filter(is_array, jax.tree.leaves(data))))):
            result = self._analyse(condition, name, _member(data, k), shared)
            if isinstance(result, Estimate):
                result = jax.tree.map(lambda x: np.asarray(x)[None], result)
            parts.append(read_result(result, request))
        return joined(parts)

    def request(self, condition: int, name: str) -> Request:
        interval = self.estimators[name].interval
        return Request(self.truth(condition), self.targets, interval, self.level)

    def run(self, condition: int, first: int, stop: int) -> Chunk:
        """Draw these replicates, and give each estimator the same datasets."""
        # A batch of one would compile every kernel again.
        data, outcomes = self.datasets(condition, first, max(stop, first + 2)), {}
        last, result = None, None
        for name, estimator in self.estimators.items():
            with silence(), _noting(name, data):
                if not estimator.takes_batches:
                    outcome = self._apply(condition, name, data)
                else:
                    if estimator.options is not last:  # else it differs only in its interval
                        last, model = estimator.options, self.start(condition, name)[0]
                        result = self.call(condition, name, model, data, batched=True)
                    outcome = read_result(result, self.request(condition, name))
            outcomes[name] = outcome.take(slice(stop - first))
        return Chunk(condition, first, stop, outcomes)


@contextlib.contextmanager
def _noting(name: str, data: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        shapes = jax.tree.map(lambda x: f"array{list(np.shape(x)[1:])}", data)
        error.add_note(f"This is the study's estimator {name}, on datasets of the form {shapes}.")
        raise


def _member(data: Any, number: int) -> Any:
    """One dataset, as a copy that its reader may change."""
    return jax.tree.map(lambda x: np.array(x[number]) if is_array(x) else x, data)


def _call(fn: Callable[..., Any], key: Any, n: int | None, truth: Any) -> Any:
    """`fn(key, n, truth)`, with as many of these as it needs."""
    count = required_arguments(fn)
    return fn(*(key, n, truth)[: max(count, 1 if n is None else 2)])


def _dataset(data: Any, role: str) -> Any:
    data = as_arrays(data)
    if not any(map(is_array, jax.tree.leaves(data))):
        raise DataError(f"{role} must return an array, or a dict or tuple of arrays.")
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int) else x, data)


def _signature(tree: Any, lead: int = 0) -> Any:
    """All that tracing can see of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    describe = lambda x: (x.shape[lead:], x.dtype) if is_array(x) else x
    return structure, tuple(map(describe, leaves))
