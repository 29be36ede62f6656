"""A linear dependency among columns, as an equation in the user's column names and units."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from collinea.core.arrays import FloatArray, compute_r_factor
from collinea.errors import build_unknown_name_error
from collinea.text import (
    format_compact_number,
    format_count,
    format_linear_combination,
    format_list,
    format_near_one,
    format_number,
    sanitize_for_stdout,
)

Exactness = Literal["exactly", "to rounding", "in most rows", "where observed", "nearly"]
DependencyKind = Literal[
    "", "constant", "duplicate", "change of units", "total", "full set of dummies", "shares", "powers or products",
    "nested",
]  # fmt: skip


@dataclass(frozen=True, repr=False)
class Dependency:
    """The equation `subject = Σ multiples[column]·column + constant`, up to a residual.

    Attributes:
        columns, subject, multiples, constant: The equation, in your units.
        r2, residual_sd: The R² and residual standard deviation of the equation.
        holds: "exactly", "to rounding", "in most rows" or "nearly".
        exceptions: The rows in which it fails.
        kind: The recognised form, such as "total" or "duplicate".

    Example:
        >>> import collinea as cl
        >>> table = {"a": [1, 2, 3, 5], "b": [2, 1, 0, 4], "total": [3, 3, 3, 9]}
        >>> [dependency] = cl.diagnose(table).dependencies
        >>> print(dependency)
        total = a + b
        >>> print(dependency.solved_for("a"))
        a = −b + total
    """

    columns: tuple[str, ...]
    subject: str
    multiples: dict[str, float]
    constant: float
    r2: float
    residual_sd: float
    holds: Exactness = "nearly"
    kind: DependencyKind = ""
    tolerance: float = 0.0
    """A row with a larger absolute residual violates the equation."""
    exceptions: tuple[int, ...] = ()
    """Numbers of the rows that violate an equation that holds "in most rows"."""
    vif_after_centring: float | None = None
    mean: tuple[float, ...] = field(default=(), compare=False)
    covariance_root: tuple[tuple[float, ...], ...] = field(default=(), compare=False)
    """F such that FᵀF is the covariance matrix of `columns`."""
    within: tuple[str, ...] = ()
    """Names of the absorbed factors whose effects replace the constant."""
    factor_by_level: dict[str, str] = field(default_factory=dict)
    """Factor name by level column, for the levels that are printed together as "an effect of" the factor."""
    nested_names: tuple[str, ...] = ()
    """For the kind "nested": the name of the variable that a factor determines, followed by its columns."""
    standing: Literal["major", "minor", "internal"] = "major"
    """"minor" if it rests on few rows or only on missing indicators; "internal" if it is within one variable."""

    @staticmethod
    def from_regression(columns: tuple[str, ...], subject: str, mean: FloatArray, factor: FloatArray) -> Dependency:
        """Regress `subject` on the other `columns`, given their `mean` and `factor` F, with covariance FᵀF."""
        subject_index = columns.index(subject)
        other_indices = [j for j in range(len(columns)) if j != subject_index]
        norms = np.linalg.norm(factor, axis=0)
        slopes = (
            np.linalg.lstsq(factor[:, other_indices] / norms[other_indices], factor[:, subject_index], rcond=1e-15)[0]
            / norms[other_indices]
        )
        residual_sd = float(np.linalg.norm(factor[:, subject_index] - factor[:, other_indices] @ slopes))
        return Dependency(
            columns, subject, dict(zip((columns[j] for j in other_indices), slopes.tolist())),
            float(mean[subject_index] - mean[other_indices] @ slopes),
            float(1 - (residual_sd / norms[subject_index]) ** 2), residual_sd,
            mean=tuple(mean.tolist()), covariance_root=tuple(map(tuple, factor.tolist())),
        )  # fmt: skip

    @property
    def exact(self) -> bool:
        return self.holds == "exactly"

    @property
    def is_identity(self) -> bool:
        """Whether the equation is a definition rather than a statistical association."""
        return self.holds != "nearly"

    def format_summary(self, max_terms: int = 12) -> str:
        """Return the equation, with at most `max_terms` terms, followed by its qualifier."""
        return f"{self.format_equation(max_terms)} ({self.qualifier})".removesuffix(" ()")

    @property
    def is_major(self) -> bool:
        return self.standing == "major" and bool(self.multiples)

    @property
    def variables(self) -> list[str]:
        """The column names, with collapsed levels and nested columns replaced by the name of their variable."""
        nested_variable_by_column = (
            dict.fromkeys(self.nested_names[1:], self.nested_names[0]) if self.nested_names else {}
        )
        return list(
            dict.fromkeys((self.factor_by_level | nested_variable_by_column).get(name, name) for name in self.columns)
        )

    def solved_for(self, column: str) -> Dependency:
        """Return the same dependency as the regression of `column` on its other columns."""
        if column not in self.columns:
            raise build_unknown_name_error(column, self.columns)
        if column == self.subject:
            return self
        regression = Dependency.from_regression(
            self.columns, column, np.array(self.mean), np.array(self.covariance_root)
        )
        return replace(
            self, subject=column, multiples=regression.multiples, constant=regression.constant, r2=regression.r2,
            residual_sd=regression.residual_sd, tolerance=self.tolerance / abs(self.multiples[column]),
            factor_by_level={}, nested_names=(),
        )  # fmt: skip

    def refit_without(self, excluded: Collection[str]) -> Dependency:
        """Return the regression of the subject on its other columns, except the `excluded` ones."""
        kept = [index for index, name in enumerate(self.columns) if name not in excluded]
        columns = tuple(self.columns[index] for index in kept)
        factor = compute_r_factor(np.array(self.covariance_root)[:, kept])
        return Dependency.from_regression(columns, self.subject, np.array(self.mean)[kept], factor)

    def rename_columns(self, get_label: Callable[[str], str]) -> Dependency:
        """Return a copy for display with `get_label` applied to each name, or `self` if two labels would be equal."""
        if len(set(map(get_label, self.columns))) < len(self.columns):
            return self
        multiples, factor_by_level = (
            {get_label(name): value for name, value in mapping.items()}
            for mapping in (self.multiples, self.factor_by_level)
        )
        columns, subject = tuple(map(get_label, self.columns)), get_label(self.subject)
        return replace(self, columns=columns, subject=subject, multiples=multiples, factor_by_level=factor_by_level)  # type: ignore[arg-type]

    def rank_columns(self) -> list[str]:
        """Return the subject, then the other columns in descending order of |coefficient| × sd."""
        sd = dict(zip(self.columns, np.linalg.norm(self.covariance_root, axis=0)))
        return [self.subject, *sorted(self.multiples, key=lambda name: -abs(self.multiples[name]) * sd[name])]

    def compute_residuals(self, x: FloatArray, index_by_name: Mapping[str, int]) -> FloatArray:
        """Return the equation's residual for each row of `x`, whose columns are located by `index_by_name`."""
        others = x[:, [index_by_name[name] for name in self.multiples]]
        return x[:, index_by_name[self.subject]] - others @ np.array(list(self.multiples.values())) - self.constant

    def round_coefficients(self) -> tuple[dict[str, float], float]:
        """Return the coefficients and constant of an identity, rounded to the fewest digits that fit about equally
        well.
        """
        sd = dict(zip(self.columns, np.linalg.norm(self.covariance_root, axis=0).tolist())) if self.multiples else {}
        mean = dict(zip(self.columns, self.mean))
        tolerance = 0.5 * self.residual_sd + 1e-9 * sd.get(self.subject, 0.0) + 1e-14 * abs(mean[self.subject])
        multiples = {
            name: _round_within_tolerance(value, tolerance / sd[name]) for name, value in self.multiples.items()
        }
        constant = mean[self.subject] - sum(value * mean[name] for name, value in multiples.items())
        return multiples, _round_within_tolerance(constant, tolerance + 1e-9 * abs(constant))

    def format_equation(self, max_terms: int = 12) -> str:
        multiples, constant = self.round_coefficients() if self.is_identity else (self.multiples, self.constant)
        constant *= abs(constant) > 1e-9 * self.residual_sd
        sign = "=" if self.holds in ("exactly", "in most rows", "where observed") else "≈"
        terms = [(name, value) for name, value in multiples.items() if name not in self.factor_by_level]
        factors = [*dict.fromkeys(self.factor_by_level.values()), *self.within]
        if self.nested_names:
            return f"{self.nested_names[0]} is determined by {format_list(factors)}"
        if factors:
            effects = f"{'+ ' if terms else ''}an effect of {format_list(factors)}"
            right_side = format_linear_combination(terms, self._format_coefficient, max_terms) + " " if terms else ""
            return f"{self.subject} {sign} {right_side}{effects}"
        if self.is_identity and terms and set(multiples.values()) == {-1.0}:
            left_side = format_linear_combination([(name, 1.0) for name in self.columns], str, max_terms)
            return f"{left_side} {sign} {format_compact_number(constant, 7)}"
        return (
            f"{self.subject} {sign} {format_linear_combination(terms, self._format_coefficient, max_terms, constant)}"
        )

    def _format_coefficient(self, value: float) -> str:
        return format_compact_number(value, 7) if self.is_identity else format_number(value)

    @property
    def qualifier(self) -> str:
        """A phrase for how closely the equation holds. It is empty for an exact dependency."""
        if self.holds == "nearly":
            return f"R² {format_near_one(self.r2)}"
        if self.holds == "in most rows":
            rows = "one row" if len(self.exceptions) == 1 else format_count(len(self.exceptions), "row")
            listed_rows = ", ".join(f"row {row}" for row in self.exceptions[:5])
            return f"in all but {rows}: {listed_rows}{', …' if len(self.exceptions) > 5 else ''}"
        return "" if self.exact else self.holds

    @property
    def text(self) -> str:
        return self.format_summary()

    def __str__(self) -> str:
        return sanitize_for_stdout(self.text)

    def __repr__(self) -> str:
        return f"<Dependency {self}>"

    def to_dict(self) -> dict[str, Any]:
        field_names = (
            "columns exact holds kind r2 subject multiples constant exceptions vif_after_centring within standing"
        )
        return {"equation": self.text} | {name: getattr(self, name) for name in field_names.split()}


def select_columns_to_drop(dependencies: Sequence[Dependency], protected: Collection[str]) -> list[str]:
    """Return the columns whose removal breaks `dependencies`, never choosing a `protected` column.

    For each dependency this is its subject, or else its most important unprotected column. A nested variable is dropped
    whole.
    """
    dropped: list[str] = []
    for dependency in dependencies:
        if (nested_columns := dependency.nested_names[1:]) and not any(name in protected for name in nested_columns):
            dropped += [name for name in nested_columns if name not in dropped]
            continue
        candidates = [name for name in dependency.rank_columns() if name not in protected and name not in dropped]
        if candidates and len(set(dependency.columns).difference(dropped)) > 1:
            dropped.append(candidates[0])
    return dropped


def _round_within_tolerance(value: float, tolerance: float) -> float:
    """Return `value` with the fewest significant digits (up to 7) that change it by at most `tolerance`."""
    if abs(value) <= tolerance:
        return 0.0
    return next(
        (rounded for digits in range(7) if abs((rounded := float(f"{value:.{digits}e}")) - value) <= tolerance), value
    )
