"""The `Diagnosis` result, which holds all collinearity findings for a table."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.layout import Layout
from collinea.diagnosis.combinations import CollinearGroup, Combination
from collinea.diagnosis.curves import Curve
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.measures import (
    MAX_RELATIVE_HALF_WIDTH,
    VarianceInflation,
    WeakDirection,
    compute_effective_rank,
)
from collinea.diagnosis.row_suggestions import RowSuggestion
from collinea.inference.influence import Influence
from collinea.inference.joint import JointTest
from collinea.problem.correlations import Correlations
from collinea.result import DataResult
from collinea.text import format_within_clause

_MIN_SPECTRUM_COLUMNS, _MAX_SPECTRUM_RANK_FRACTION = 20, 0.25
"""A table counts as a spectrum if it has at least this many columns and at most this fraction of full effective rank.
"""


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(DataResult):
    """The linear dependencies among a table's columns, and which coefficients can still be interpreted.

    Arrays are in the order of `columns`. Attributes that need a target are NaN or empty without one.

    Attributes:
        dependencies: The equations among the columns. `ties` has the major ones.
        verdicts: For each column: determined, imprecise, entangled, not estimable, separated or unreliable.
        coef, se, interval, p_value: Estimates from the unpenalised fit.
        vif, se_inflation: By term, with one generalised VIF for a factor.
        rank, effective_rank, eigenvalues, condition_number, condition_indices: Conditioning of the columns.
        groups, joint_tests, curves, lag_sums: Inference that remains valid for collinear columns.
        influential_rows, opposite_signs, cautions, ledger: Further findings to review.

    Example:
        >>> import collinea as cl
        >>> round(cl.diagnose(cl.datasets.diabetes(), "target").vif["s1"])
        59
    """

    correlations: Correlations
    target: str | None
    rows: int
    rank: int
    eigenvalues: FloatArray
    condition_number: float
    """Ratio of the extreme eigenvalues of the correlation matrix. Belsley's condition number is
    `condition_indices[-1]`.
    """
    estimable: BoolArray
    inflation: VarianceInflation
    layout: Layout
    verdicts: dict[str, str]
    coef: FloatArray
    se: FloatArray
    interval: FloatArray
    p_value: FloatArray
    sd: FloatArray
    residual_sd: float = math.nan
    errors: str = "robust"
    errors_description: str = ""
    cautions: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    """The subset of `cautions` that concern the data, and not only the intervals."""
    event: str | None = None
    events: float | None = None
    """For a binomial target, the count of the minority class."""
    separation: str = ""
    """Description of the separation of the classes or counts. Empty if there is none."""
    dispersion: float | None = None
    """Pearson's dispersion, for a count target."""
    separated_by: tuple[str, ...] = ()
    """Columns that suffice to separate the target. Other columns may also have no finite estimate."""
    is_saturated: bool = False
    """Whether there are as many columns as rows, so that every column depends on the others regardless of the data."""
    constant_columns: tuple[str, ...] = ()
    absorbed_factors: tuple[str, ...] = ()
    """Names of the absorbed factors. All other findings concern the variation within their levels."""
    absorbed_rank: int = 0
    """Degrees of freedom used by the absorbed effects."""
    absorbed: dict[str, float] = field(default_factory=dict)
    """Fraction of each column's variance that the absorbed effects explain."""
    dependencies: Sequence[Dependency] = field(default_factory=list)
    groups: Sequence[CollinearGroup] = field(default_factory=list)
    joint_tests: dict[tuple[str, ...], JointTest] = field(default_factory=dict)
    """Tests keyed by their columns: each group's uninterpretable columns, each factor's levels and each curve's terms.
    """
    curves: Sequence[Curve] = field(default_factory=list)
    rare: tuple[str, ...] = ()
    """Levels and indicators that occur in few rows, excluding those in `focus`."""
    crowded: tuple[str, ...] = ()
    """Columns whose high VIFs are explained by a high ratio of columns to rows alone."""
    lag_sums: Sequence[Combination] = field(default_factory=list)
    near_duplicates: Sequence[tuple[str, ...]] = field(default_factory=list)
    suggestions: Sequence[RowSuggestion] = field(default_factory=list)
    weak_directions: Sequence[WeakDirection] = field(default_factory=list)
    condition_indices: FloatArray = field(default_factory=lambda: np.empty(0))
    variance_proportions: FloatArray = field(default_factory=lambda: np.empty((0, 0)))
    opposite_signs: tuple[str, ...] = ()
    """Columns whose coefficient has the opposite sign to their clearly nonzero marginal correlation with the target."""
    influential_rows: tuple[Influence, ...] = ()
    autocorrelation: float = math.nan
    has_unmodelled_autocorrelation: bool = False
    """Whether the residuals are strongly autocorrelated in row order, and neither time nor groups were given."""
    not_computed: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return self.correlations.columns

    @property
    def effective_rank(self) -> int:
        return compute_effective_rank(self.eigenvalues)

    @property
    def vif(self) -> dict[str, float]:
        """The VIF of each term. A factor has one generalised VIF (GVIF)."""
        return self.inflation.by_term

    @property
    def se_inflation(self) -> dict[str, float]:
        """The factor by which collinearity inflates each term's standard error: GVIF^(1 / (2·columns))."""
        return {term: self.vif[term] ** (0.5 / len(columns)) for term, columns in self.layout.terms.items()}

    @property
    def column_vif(self) -> FloatArray:
        """Each column's VIF. For a level: its coefficient's variance relative to a model with only its factor."""
        return self.inflation.by_column

    @property
    def chance_vif(self) -> float:
        """The expected VIF of independent columns in a table of this shape."""
        row_count = self.rows - max(self.absorbed_rank, 1)
        return row_count / max(row_count - self.rank + 1, 1)

    @property
    def is_spectrum(self) -> bool:
        """Whether there are many columns with a low effective rank, as in a spectrum."""
        column_count = len(self.columns)
        max_rank = _MAX_SPECTRUM_RANK_FRACTION * min(self.rows, column_count)
        return column_count >= _MIN_SPECTRUM_COLUMNS and self.effective_rank <= max_rank

    @property
    def ties(self) -> list[Dependency]:
        """The major dependencies: those among different variables that many rows support."""
        return [dependency for dependency in self.dependencies if dependency.is_major]

    @property
    def sure_signs(self) -> tuple[str, ...]:
        """Columns whose interval excludes zero but has a half-width above half of the estimate's magnitude."""
        half_width, magnitude = self.interval[:, 1] - self.coef, np.abs(self.coef)
        return self.layout.get_names(
            np.flatnonzero((MAX_RELATIVE_HALF_WIDTH * magnitude < half_width) & (half_width < magnitude))
        )

    @property
    def estimate_to_margin_ratio(self) -> FloatArray:
        """Each estimate's magnitude divided by its interval's half-width: above 1 if the interval excludes zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.nan_to_num(np.abs(self.coef) / (self.interval[:, 1] - self.coef), posinf=1e300)

    def get_display_names(self, columns: Collection[str]) -> list[str]:
        return self.layout.describe_columns(columns)

    def correlation_matrix(self, columns: IntArray | None = None) -> FloatArray:
        """Return the correlation matrix of all columns, or of those with the indices `columns`."""
        return self.correlations.compute_matrix(slice(None) if columns is None else columns)

    @property
    def unquotable(self) -> tuple[str, ...]:
        """Columns not to interpret, because of their verdict or because they are in an identity. Excludes constant
        columns.
        """
        names = set(self.get_columns_with_verdict("not estimable", "separated", "unreliable", "entangled"))
        names.update(name for d in self.dependencies if d.is_identity for name in d.columns)
        names.difference_update(self.constant_columns)
        return tuple(name for name in self.columns if name in names)

    @cached_property
    def major_unquotable(self) -> tuple[str, ...]:
        """The `unquotable` columns, most important first, except those due to minor dependencies or rare levels."""
        minor_columns = {name for d in self.dependencies if d.standing == "minor" for name in d.columns}
        collinear_columns = [name for d in self.ties for name in (*d.columns, *d.nested_names[1:])]
        unquotable = dict.fromkeys(self.unquotable)
        other_columns = [
            name
            for name in unquotable
            if name not in minor_columns or self.verdicts.get(name) in ("separated", "unreliable")
        ]
        other_columns = [
            name for name in other_columns if name not in self.rare or self.verdicts.get(name) != "entangled"
        ]
        return tuple(
            name for name in dict.fromkeys([*self.focus, *collinear_columns, *other_columns]) if name in unquotable
        )

    @property
    def target_label(self) -> str:
        """The target's name, with the modelled event if there is one."""
        return f"{self.target} = {self.event}" if self.event else self.target or ""

    @property
    def within_suffix(self) -> str:
        return format_within_clause(self.absorbed_factors)

    def get_columns_with_verdict(self, *verdicts: str) -> tuple[str, ...]:
        return tuple(name for name, verdict in self.verdicts.items() if verdict in verdicts)

    def as_columns(self) -> Mapping[str, Any]:
        table = {"column": self.columns, "vif": self.column_vif}
        table |= {"absorbed": list(self.absorbed.values())} if self.absorbed else {}
        if self.target:
            table |= {"coef": self.coef, "se": self.se, "low": self.interval[:, 0], "high": self.interval[:, 1]}
            table |= {"p_value": self.p_value, "verdict": list(self.verdicts.values())}
        return table

    def as_fields(self) -> Mapping[str, Any]:
        estimates = self._get_fields("coef se interval p_value") if self.target and not self.is_saturated else {}
        if estimates and not self.family.is_gaussian:
            with np.errstate(over="ignore"):
                estimates |= {"ratio": np.exp(self.coef), "ratio_interval": np.exp(self.interval)}
        if not self.is_saturated:
            estimates |= {"column_vif": self.column_vif, "column_se_inflation": np.sqrt(self.column_vif)}
        return {
            "dependencies": [dependency.to_dict() for dependency in self.dependencies],
            **self._get_fields("columns target family event events rows rank effective_rank chance_vif"),
            "wide": self.is_saturated,
            **self._get_fields(
                "vif se_inflation verdicts opposite_signs influential_rows autocorrelation near_duplicates"
            ),
            **self._get_fields("lag_sums curves rare crowded sure_signs focus"),
            **self._get_fields("eigenvalues condition_number weak_directions condition_indices variance_proportions"),
            **self._get_fields(
                "residual_sd dispersion separation separated_by absorbed_factors absorbed errors cautions "
                "not_computed ledger"
            ),
            **{key: dict(zip(self.columns, values)) for key, values in estimates.items()},
            "groups": [{"columns": group.columns, "combinations": group.combinations} for group in self.groups],
            "joint_tests": list(self.joint_tests.values()),
            "suggestions": [asdict(s) | {"dependency": s.dependency.text} for s in self.suggestions],
        }
