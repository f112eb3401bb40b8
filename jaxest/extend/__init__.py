"""Tools for the authors of models. The built-in models use nothing else of the engine."""

from jaxest._jaxpr.vector_math import vectorised
from jaxest._runtime.batch import take
from jaxest._runtime.kernels import call_current
from jaxest._runtime.tracing import is_array, is_tracer, namespace, tracing
from jaxest.core.constraints import Between, cholesky
from jaxest.core.data.columns import as_arrays, as_column, odd_one, read, reads_as_number
from jaxest.core.data.frames import (
    Unreadable,
    as_table,
    categories_of,
    check_indexes,
    collected,
    in_order,
    is_frame,
    names_of,
    shape_of,
    values_of,
)
from jaxest.core.data.preparation import pooled, reserving
from jaxest.core.effects.fields import Effect
from jaxest.core.errors import check_count, listing, rows_named
from jaxest.core.layout import Field, fields_of, params_of, with_params
from jaxest.core.links import link
from jaxest.core.model import has_shortcut
from jaxest.core.tables import require
from jaxest.extend import special
from jaxest.extend.running import apply, as_key
from jaxest.extend.starts import gradient, is_interior, rough_maximum, unconstrained
from jaxest.optimize.linalg import cholesky_pair, dot

__all__ = [
    "Between",
    "Effect",
    "Field",
    "Unreadable",
    "apply",
    "as_arrays",
    "as_column",
    "as_key",
    "as_table",
    "call_current",
    "categories_of",
    "check_count",
    "check_indexes",
    "cholesky",
    "cholesky_pair",
    "collected",
    "dot",
    "fields_of",
    "gradient",
    "has_shortcut",
    "in_order",
    "is_array",
    "is_frame",
    "is_interior",
    "is_tracer",
    "link",
    "listing",
    "names_of",
    "namespace",
    "odd_one",
    "params_of",
    "pooled",
    "read",
    "reads_as_number",
    "require",
    "reserving",
    "rough_maximum",
    "rows_named",
    "shape_of",
    "special",
    "take",
    "tracing",
    "unconstrained",
    "values_of",
    "vectorised",
    "with_params",
]  # fmt: skip
