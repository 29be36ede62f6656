"""Arithmetic on columns, as in `log(a) + 2*b`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, make_unit_vector
from collinea.core.layout import Layout
from collinea.errors import InputError
from collinea.formulas.syntax import Node, parse_expression, quote_name
from collinea.text import format_list

_NUMPY_FUNCTION_NAMES = ("abs", "cos", "exp", "log", "log1p", "log2", "log10", "sin", "sqrt")
FUNCTIONS: dict[str, Callable[[Any], Any]] = {"I": np.positive} | {
    name: getattr(np, name) for name in _NUMPY_FUNCTION_NAMES
}
_INVERSES: dict[str, Callable[[Any], Any]] = {
    "I": np.positive, "log": np.exp, "log1p": np.expm1, "log2": np.exp2, "log10": lambda values: 10.0**values,
    "sqrt": lambda values: np.maximum(values, 0) ** 2,
}  # fmt: skip
_LAG_FUNCTION_NAMES = ("lag", "diff")
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}

LagFunction = Callable[[FloatArray, int], FloatArray]
"""Returns, for each row, the value from the given number of time steps earlier, or NaN if there is none."""


class Degrees(NamedTuple):
    """The degrees of a polynomial. Its indeterminates are columns and non-polynomial parts such as `log(x)`."""

    by_indeterminate: Counter[str]
    total: int

    @staticmethod
    def from_indeterminate(name: str) -> Degrees:
        return Degrees(Counter([name]), 1)

    @staticmethod
    def from_product(multiplicands: Iterable[tuple[Degrees, int]]) -> Degrees:
        """Return the degrees of a product. `multiplicands` pairs each polynomial's degrees with its exponent."""
        by_indeterminate: Counter[str] = Counter()
        total = 0
        for degrees, exponent in multiplicands:
            by_indeterminate.update({name: exponent * degree for name, degree in degrees.by_indeterminate.items()})
            total += exponent * degrees.total
        return Degrees(by_indeterminate, total)

    def is_marginal_to(self, other: Degrees) -> bool:
        """Return whether this is a lower-order term of `other`, as x and x·z are of x²·z."""
        return self.total < other.total and self.by_indeterminate <= other.by_indeterminate


@dataclass(frozen=True)
class Expression:
    """A validated arithmetic expression that uses at least one column."""

    tree: Node

    def __post_init__(self) -> None:
        for node in self.tree.iter_nodes():
            unknown_function = node.kind == "call" and node.text not in (*FUNCTIONS, *_LAG_FUNCTION_NAMES)
            if unknown_function or node.kind == "dot" or not _OPERATORS.keys() >= set(node.operators):
                raise InputError(
                    f"{self.text!r} may use only columns, numbers, + - * / ^ and the functions "
                    f"{format_list([*FUNCTIONS, *_LAG_FUNCTION_NAMES], 12)}. For a factor, write C(name)."
                )
            if _is_lag_call(node) and not (node.columns and all(map(_is_positive_integer, node.children[1:]))):
                raise InputError(f"{node.to_text()!r} must be of a column, by a whole number above 0, as in lag(x, 2).")
        if not self.columns:
            raise InputError(f"{self.text!r} names no column. A name that is a number needs `backticks`.")

    @staticmethod
    def from_text(text: str, known_names: Collection[str] = ()) -> Expression:
        """Parse `text`. Column names in `known_names` need no backticks, even if they are not identifiers."""
        if not isinstance(text, str):
            raise InputError(f"Expected an expression such as 'a + 2*b', not {text!r}.")
        return Expression(parse_expression(text, known_names)) if known_names else _parse_cached(text)

    @property
    def text(self) -> str:
        """The stored form. Names have backticks where needed, so it parses independently of the table's columns."""
        return self.tree.to_text(quote_name)

    @property
    def label(self) -> str:
        return (self.tree.children[0] if (self.tree.kind, self.tree.text) == ("call", "I") else self.tree).to_text()

    @property
    def columns(self) -> list[str]:
        return self.tree.columns

    @property
    def has_lags(self) -> bool:
        return any(map(_is_lag_call, self.tree.iter_nodes()))

    def find_missing_mask(self, get_column: Callable[[str], FloatArray], shift_values: LagFunction) -> BoolArray:
        """Return a mask of the rows for which an input value is missing or a lagged row does not exist."""

        def propagate_missing(node: Node) -> Any:
            nan_marker = (
                0.0 * np.sign(get_column(node.text))
                if node.kind == "name"
                else sum(map(propagate_missing, node.children))
            )
            return (
                shift_values(nan_marker, _get_lag_order(node)) + (nan_marker if node.text == "diff" else 0.0)
                if _is_lag_call(node)
                else nan_marker
            )

        return np.isnan(propagate_missing(self.tree))

    def compute_values(
        self, get_column: Callable[[str], FloatArray], shift_values: LagFunction = lambda values, _: values * np.nan
    ) -> FloatArray:
        """Evaluate the expression on the columns that `get_column` returns by name. Lags are NaN by default."""
        with np.errstate(all="ignore"):
            return _evaluate_node(self.tree, get_column, shift_values)

    @property
    def is_invertible(self) -> bool:
        """Whether the expression has one column, which `apply_inverse` can recover from its values."""
        return _build_inverse_steps(self.tree) is not None

    def apply_inverse(self, values: FloatArray) -> FloatArray:
        """Map `values` of the expression back to its column. They are returned unchanged unless `is_invertible`."""
        with np.errstate(over="ignore"):
            return reduce(lambda result, step: step(result), _build_inverse_steps(self.tree) or (), values)

    @property
    def degree(self) -> float:
        """The total degree as a polynomial in the columns, or infinity if the expression is not a polynomial."""
        degrees = self.degrees
        is_polynomial = degrees.by_indeterminate.keys() <= set(map(quote_name, self.columns))
        return degrees.total if is_polynomial else np.inf

    @property
    def exponents(self) -> Counter[str] | None:
        """The exponent of each column if the expression is a monomial, such as `a^2*b/10`, and otherwise None."""
        powers: Counter[str] = Counter()
        pending = [(self.tree, 1)]
        while pending:
            node, exponent = pending.pop()
            if node.kind == "name":
                powers[node.text] += exponent
            elif node.columns:
                if (factors := _split_product(node)) is None:
                    return None
                pending += [(factor, exponent * factor_exponent) for factor, factor_exponent in factors]
        return powers

    @property
    def degrees(self) -> Degrees:
        return _compute_degrees(self.tree)

    def compute_linear_weights(self, layout: Layout) -> FloatArray:
        """Return the weight of each column of `layout`. Raise `InputError` unless the expression is linear."""
        weights, constant = self.compute_affine_weights(layout.find_column_index, len(layout.columns))
        if constant:
            raise self._make_nonlinear_error()
        return weights

    def compute_affine_weights(self, get_index: Callable[[str], int], size: int) -> tuple[FloatArray, float]:
        """Return the weights, of shape (size,), and the constant. Raise `InputError` unless the expression is affine.

        `get_index` maps a column name to its index among the weights.
        """
        used_columns = self.columns
        indices = list(map(get_index, used_columns))
        # Evaluate at each unit vector, and in the last element at the origin.
        values = self.compute_values(lambda name: make_unit_vector(len(used_columns) + 1, used_columns.index(name)))
        if self.degree != 1 or not np.isfinite(values).all():
            raise self._make_nonlinear_error()
        if values[-1]:  # a step far larger than the constant avoids cancellation error in the weights
            step = 2.0 ** np.ceil(np.log2(abs(values[-1]) + 1) + 30)
            values[:-1] = (
                self.compute_values(lambda name: step * make_unit_vector(len(used_columns), used_columns.index(name)))
                - values[-1]
            ) / step
        weights = np.zeros(size)
        weights[indices] = values[:-1]
        if not weights.any():
            raise InputError(f"{self.text!r} comes to {'a constant' if values[-1] else 'zero'}.")
        return weights, float(values[-1])

    def _make_nonlinear_error(self) -> InputError:
        return InputError(f"{self.text!r} must be a sum of multiples of columns, such as 'a + 2*b'.")


def _evaluate_node(node: Node, get_column: Callable[[str], Any], shift_values: LagFunction) -> Any:
    if node.kind in ("name", "number"):
        return get_column(node.text) if node.kind == "name" else float(node.text)
    result = _evaluate_node(node.children[0], get_column, shift_values)
    if _is_lag_call(node):
        return shift_values(result, _get_lag_order(node)) if node.text == "lag" else result - shift_values(result, 1)
    for operator, child in zip(node.operators, node.children[1:]):
        result = _OPERATORS[operator](result, _evaluate_node(child, get_column, shift_values))
    if node.kind == "power":
        return np.power(result, _evaluate_node(node.children[1], get_column, shift_values))
    return FUNCTIONS[node.text](result) if node.kind == "call" else -result if node.text == "-" else result


def _is_lag_call(node: Node) -> bool:
    return node.kind == "call" and node.text in _LAG_FUNCTION_NAMES


def _is_positive_integer(node: Node) -> bool:
    return node.kind == "number" and node.text.isdecimal() and 0 < len(node.text.lstrip("0")) < 10


def _get_lag_order(node: Node) -> int:
    return int(node.children[1].text) if len(node.children) > 1 else 1


@lru_cache(maxsize=4096)
def _parse_cached(text: str) -> Expression:
    return Expression(parse_expression(text))


def _split_product(node: Node) -> list[tuple[Node, int]] | None:
    """Return the multiplicands of `node` with their integer exponents, or None if it is not such a product."""
    if node.kind in ("brackets", "sign") or (node.kind, node.text) == ("call", "I"):
        return [(node.children[0], 1)]
    if node.kind == "power":
        exponent = node.children[1].unwrapped
        is_small_integer = (
            exponent.kind == "number" and exponent.text.isdecimal() and 0 < len(exponent.text.lstrip("0")) < 4
        )
        return [(node.children[0], int(exponent.text))] if is_small_integer else None
    divides_by_column = (
        operator == "/" and child.columns for operator, child in zip(node.operators, node.children[1:])
    )
    is_product = node.kind == "chain" and node.operators[0] in "*/" and not any(divides_by_column)
    return [(child, 1) for child in node.children] if is_product else None


def _compute_degrees(node: Node) -> Degrees:
    if not node.columns:
        return Degrees(Counter(), 0)
    if node.kind == "chain" and node.operators[0] in "+-":
        summands = [_compute_degrees(child) for child in node.children]
        by_indeterminate = reduce(Counter.__or__, (summand.by_indeterminate for summand in summands))
        return Degrees(by_indeterminate, max(summand.total for summand in summands))
    if (factors := _split_product(node)) is None:
        return Degrees.from_indeterminate(node.to_text(quote_name))
    return Degrees.from_product((_compute_degrees(factor), exponent) for factor, exponent in factors)


def _build_inverse_steps(node: Node) -> list[Callable[[FloatArray], FloatArray]] | None:
    """Return the functions that invert `node`, outermost first, or None if it cannot be inverted.

    Logarithms, roots and arithmetic with constants are supported. Each step is monotonic.
    """
    if node.kind == "name":
        return []
    variable_indices = [j for j, child in enumerate(node.children) if child.columns]
    if len(variable_indices) != 1:
        return None
    inner, step = node.children[variable_indices[0]], _INVERSES.get(node.text) if node.kind == "call" else None
    if node.kind == "power" and not variable_indices[0]:
        power = _evaluate_at_constant(node.children[1], 0.0)
        step = (lambda values: np.maximum(values, 0) ** (1 / power)) if 0 < power < 1 else None
    elif node.kind in ("brackets", "sign", "chain"):
        affine_node = replace(
            node, children=tuple(Node("name", "x") if child is inner else child for child in node.children)
        )
        shift = _evaluate_at_constant(affine_node, 0.0)
        slope = _evaluate_at_constant(affine_node, 1.0) - _evaluate_at_constant(affine_node, 0.0)
        step = (lambda values: (values - shift) / slope) if 0 < abs(slope) < np.inf else None
    inner_steps = _build_inverse_steps(inner)
    return None if step is None or inner_steps is None else [step, *inner_steps]


def _evaluate_at_constant(node: Node, value: float) -> float:
    """Evaluate `node` with every column equal to `value`."""
    with np.errstate(all="ignore"):
        return float(_evaluate_node(node, lambda _: value, lambda values, _: values))


def parse_linear_weights(text: str, layout: Layout) -> FloatArray:
    """Return the weight of each column of `layout` in `text`, a column name or a linear combination."""
    if text in layout.index_by_name:
        return make_unit_vector(len(layout.columns), layout.index_by_name[text])
    return Expression.from_text(text, layout.columns).compute_linear_weights(layout)


def parse_affine_weights(text: str, layout: Layout) -> tuple[FloatArray, float]:
    """Return the weights in `text` of the slopes and then the intercept, and its constant.

    The name `intercept` refers to the intercept unless a column has that name.
    """
    column_count = len(layout.columns)

    def get_parameter_index(name: str) -> int:
        return (
            column_count
            if name not in layout.index_by_name and name.lower() == "intercept"
            else layout.find_column_index(name)
        )

    if isinstance(text, str) and text in layout.index_by_name:
        return make_unit_vector(column_count + 1, get_parameter_index(text)), 0.0
    return Expression.from_text(text, layout.columns).compute_affine_weights(get_parameter_index, column_count + 1)
