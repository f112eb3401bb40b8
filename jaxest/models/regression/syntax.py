"""Parse a formula, and refuse the spellings that would drop or add a term unseen."""

import ast
import functools
from collections.abc import Iterator
from typing import Any

from jaxest.core.errors import DataError, ModelError
from jaxest.extend import require

_AVAILABLE = "__formulaic_variables_available__"  # where formulaic looks for what '.' means


def formulaic() -> Any:
    """The formulaic package, which is optional."""
    return require("formulaic", "frames")


def _nodes(node: Any) -> Iterator[Any]:
    """The operations of a formula's syntax tree."""
    pending = [node]
    while pending:
        if hasattr(node := pending.pop(), "operator"):
            pending += node.args
            yield node


@functools.lru_cache(maxsize=256)
def _operations(formula: str) -> list[Any]:
    try:
        return list(_nodes(formulaic().parser.DefaultFormulaParser().get_ast(formula)))
    except (formulaic().errors.FormulaicError, SyntaxError) as error:
        raise DataError(f"The formula {formula!r} cannot be parsed. {error}") from error


def has_dot(formula: str) -> bool:
    """Whether the formula has '.', which stands for all the other columns."""
    return any(node.operator.symbol == "." for node in _operations(formula))


@functools.lru_cache(maxsize=256)
def parsed(formula: str, others: tuple[str, ...] = (), reserved: frozenset = frozenset()) -> Any:
    """The formula's terms. '.' stands for `others`, which leaves out the columns `reserved`."""
    context = {_AVAILABLE: others, "__formulaic_variables_used_lhs__": ()}
    operations = _operations(formula)
    if any(node.operator.symbol in "|~" for node in operations):
        raise ModelError(
            f"The formula {formula!r} has several parts. Give each parameter its own, and add each "
            "random term in brackets, as in x + (1 | g)."
        )
    try:
        terms = formulaic().Formula(formula, _context=context)
    except formulaic().errors.FormulaicError as error:
        raise DataError(f"The formula {formula!r} cannot be parsed. {error}") from error
    for node in operations:
        if fault := _fault(node, context, reserved):
            raise ModelError(f"In the formula {formula!r}, {fault}.")
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "python" and any(
            map(_is_caret, ast.walk(tree(factor.expr)[0]))
        ):
            power = factor.expr.replace(" ^ ", "**")
            raise ModelError(f"In {factor.expr}, ^ is Python's exclusive or. Write {power}.")
    return terms


def _fault(node: Any, context: dict[str, Any], reserved: frozenset) -> str | None:
    """What this operation leaves out without a word, if anything."""
    symbol = node.operator.symbol
    if symbol not in ("**", "^", "*", ":", "-"):
        return None
    sides = [[x for x in side.to_terms(context=context) if x.degree] for side in node.args]
    left, right = sides[0] if len(sides) > 1 else [], sides[-1]
    if symbol == "-":
        absent = [x for x in right if x not in left and x.factors[0].expr not in reserved]
        return (
            f"the minus removes {absent[0]}, which is not among the terms before it. For "
            f"arithmetic, write I(... - {absent[0]})" if absent else None
        )  # fmt: skip
    raised = symbol in ("**", "^")
    if len(left) != 1 or not (raised or left == right) or any(_is_dot(x) for x in node.args):
        return None
    power = node.args[1] if raised else 2
    return (
        f"{symbol} crosses {left[0]} with itself, which adds nothing. For the power, write "
        f"I({left[0]}**{power})"
    )


def _is_dot(node: Any) -> bool:
    return any(part.operator.symbol == "." for part in _nodes(node))


def _is_caret(node: ast.AST) -> bool:
    """Whether the node is a ^ with a number on either side, which was meant as a power."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor)):
        return False
    has_name = lambda side: any(isinstance(x, ast.Name) for x in ast.walk(side))
    return not (has_name(node.left) and has_name(node.right))


def tree(expr: str) -> tuple[ast.Expression, dict[str, str]]:
    """A factor's Python code, and the column that each name from backticks stands for."""
    aliases: dict[str, str] = {}
    code = formulaic().utils.code.sanitize_variable_names(expr, {}, aliases)
    return ast.parse(code, mode="eval"), aliases


def names_in(node: ast.AST, aliases: dict[str, str]) -> list[str]:
    """The names in some code that may be columns."""
    calls = [x for x in ast.walk(node) if isinstance(x, ast.Call)]
    functions = {call.func for call in calls}
    names = [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and x not in functions]
    quoted = [call.args[0] for call in calls if getattr(call.func, "id", None) == "Q" and call.args]
    return [aliases.get(x, x) for x in names] + [getattr(x, "value", "") for x in quoted]


@functools.lru_cache(maxsize=1024)
def code_names(expr: str) -> list[str]:
    """The names in a factor's code that may be columns."""
    return names_in(*tree(expr))


def factors(terms: Any) -> dict[str, bool]:
    """Each factor that reads data, and whether it is code and not just a column's name."""
    kinds = {x.expr: x.eval_method.value for term in terms for x in term.factors}
    return {expr: kind == "python" for expr, kind in kinds.items() if kind != "literal"}


def variables(terms: Any) -> list[str]:
    """The names in the terms that may be columns."""
    each = (code_names(expr) if code else [expr] for expr, code in factors(terms).items())
    return list(dict.fromkeys(name for names in each for name in names))
