"""The covariance of fitted coefficients, and the standard errors, intervals and p-values derived from it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, invert_nonzero
from collinea.text import format_interval, format_number

NO_INTERVAL_LABEL = "no interval holds"
NORMAL_LIMIT_DF = 1e12
"""Degrees of freedom at which the t distribution is numerically the normal distribution."""
_COVARIANCE_DESCRIPTIONS = {
    "classical": "classical errors", "hc1": "HC1 errors", "hc3": "HC3 errors", "cluster": "errors clustered by group",
    "hac": "Newey-West errors", "robust": "robust errors",
    "rows": "errors robust to uneven noise", "groups": "robust errors, clustered by group",
    "time": "errors robust to autocorrelation", "panel": "robust errors, by group and over time",
    "posterior": "posterior intervals",
}  # fmt: skip


@dataclass(frozen=True, repr=False)
class Estimate:
    """A linear combination of coefficients. A penalised fit has a value only: its `se` and `interval` are NaN.

    Attributes:
        expression, value: The combination, and its estimate.
        se, interval, errors: Its standard error, its interval, and their kind.

    Example:
        >>> import collinea as cl
        >>> estimate = cl.fit(cl.datasets.diabetes(), "target").estimate("s1 + s2")
        >>> round(estimate.value, 2)
        -0.34
    """

    expression: str
    value: float
    se: float
    interval: tuple[float, float]
    errors: str

    def __repr__(self) -> str:
        if math.isnan(self.se):
            return f"{self.expression} = {format_number(self.value, 4)} ({self.errors})"
        uncertainty = f"se {format_number(self.se)}, {self.errors}; {format_interval(*self.interval)}"
        return f"{self.expression} = {format_number(self.value, 4)} ({uncertainty})"


@dataclass(frozen=True)
class Covariance:
    """The estimated covariance of the slopes and the intercept, with its small-sample corrections."""

    kind: str
    """The `errors` name of the estimator, or "posterior"."""
    root: FloatArray
    """R, with columns + 1 columns: RᵀR is the covariance of the slopes and the intercept, before `corrections`."""
    degrees_of_freedom: float
    """Applies to every coefficient if `corrections` is None. At 0, all standard errors are NaN."""
    robust_to: str = ""
    """For robust errors, the design: "rows", "groups", "time" or "panel"."""
    corrections: FloatArray | None = None
    """The reciprocal degrees of freedom (row 0) and the standard error multiplier (row 1) of each contrast.

    The contrasts are the columns of `root`, followed by its rows.
    """
    withheld_indices: tuple[int, ...] = ()
    """Indices of the slopes that have no valid interval. Their standard errors are NaN."""
    cautions: tuple[str, ...] = ()

    @staticmethod
    def without_intervals(kind: str, slope_count: int, cautions: tuple[str, ...] = ()) -> Covariance:
        """Return a covariance with no degrees of freedom, whose standard errors and intervals are all NaN."""
        return Covariance(kind, np.zeros((1, slope_count + 1)), 0.0, cautions=cautions)

    @property
    def description(self) -> str:
        """The name of these standard errors in reports."""
        return _COVARIANCE_DESCRIPTIONS[self.robust_to or self.kind]

    def compute_se_and_df(self, combinations: FloatArray | None = None) -> tuple[FloatArray, FloatArray]:
        """Return the standard errors and degrees of freedom of linear combinations of the coefficients.

        `combinations` has shape (combinations, columns + 1), with the intercept last. The default is each coefficient
        by itself. A combination that involves a withheld slope has a NaN standard error.
        """
        coefficient_count, corrections = self.root.shape[1], self.corrections
        roots = self.root if combinations is None else self.root @ combinations.T
        se = np.linalg.norm(roots, axis=0)
        if not self.degrees_of_freedom > 0:
            return se * np.nan, se * np.nan
        if corrections is None:
            corrections = np.array([[1 / self.degrees_of_freedom], [1.0]]).repeat(len(se), axis=1)
        elif combinations is None:
            corrections = corrections[:, :coefficient_count]
        else:
            # The rows are unavailable here, so a combination takes the mean of the contrasts' corrections, weighted by
            # the fourth power of its cosine with each. A multiple of one coefficient takes that coefficient's.
            cosines = np.hstack([roots.T @ self._normalized_root, roots.T]) * invert_nonzero(se)[:, None]
            similarity, is_single_coefficient = cosines**4 + 1e-300, np.count_nonzero(combinations, axis=1) == 1
            similarity[is_single_coefficient] = np.pad(
                combinations[is_single_coefficient] != 0, ((0, 0), (0, len(self.root)))
            )
            corrections = corrections @ similarity.T / similarity.sum(axis=1)
        withheld_indices = list(self.withheld_indices)
        se[withheld_indices if combinations is None else combinations[:, withheld_indices].any(axis=1)] = np.nan
        return se * corrections[1], 1 / corrections[0]

    @cached_property
    def _normalized_root(self) -> FloatArray:
        """`root` with each nonzero column scaled to unit length."""
        return self.root * invert_nonzero(np.linalg.norm(self.root, axis=0))

    @property
    def se(self) -> FloatArray:
        """The standard errors of the slopes and, last, the intercept."""
        return self.compute_se_and_df()[0]

    def compute_intervals(self, coefficients: FloatArray, estimable: BoolArray) -> FloatArray:
        """Return the 95% confidence intervals of the slopes, shape (columns, 2); NaN where `estimable` is false."""
        half_widths = np.where(estimable, _compute_half_widths(*self.compute_se_and_df(), 0.95)[:-1], np.nan)
        return np.column_stack([coefficients - half_widths, coefficients + half_widths])

    def compute_p_values(self, coefficients: FloatArray) -> FloatArray:
        """Return two-sided t-test p-values for `coefficients`: the slopes, optionally followed by the intercept."""
        from scipy.special import stdtr

        se, degrees_of_freedom = (values[: len(coefficients)] for values in self.compute_se_and_df())
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * stdtr(degrees_of_freedom, -np.abs(coefficients / se))

    def estimate_combination(
        self,
        expression: str,
        combination: FloatArray,
        coefficients: FloatArray,
        level: float = 0.95,
        constant: float = 0.0,
    ) -> Estimate:
        """Estimate `combination @ coefficients + constant`, with a confidence interval at `level`.

        Both arrays cover the slopes, optionally followed by the intercept. `expression` labels the result.
        """
        value = float(combination @ np.where(combination != 0, coefficients, 0.0)) + constant
        se, degrees_of_freedom = self.compute_se_and_df(
            np.pad(combination, (0, self.root.shape[1] - len(combination)))[None]
        )
        half_width = float(_compute_half_widths(se, degrees_of_freedom, level)[0])
        errors_label = NO_INTERVAL_LABEL if combination[list(self.withheld_indices)].any() else self.kind
        return Estimate(expression, value, float(se[0]), (value - half_width, value + half_width), errors_label)


def _compute_half_widths(se: FloatArray, degrees_of_freedom: FloatArray, level: float) -> FloatArray:
    """Return the half-widths of two-sided t intervals at confidence `level`."""
    from scipy.special import stdtrit

    return se * stdtrit(degrees_of_freedom, (1 + level) / 2)
