"""The Wald test that several linear combinations of coefficients are all zero."""

import math
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray, compute_thin_svd, invert_nonzero
from collinea.core.rowspace import Estimability
from collinea.inference.covariance import Covariance
from collinea.text import format_compact_number, format_list, format_number, format_p_value

_SUBSPACE_TOLERANCE, _RANK_TOLERANCE = 1e-7, 1e-10
SIGNIFICANCE_LEVEL = 0.05
_MIN_DENOMINATOR_DF = 4.0
"""With fewer degrees of freedom, no F distribution matches the tails of a robust Wald statistic."""


@dataclass(frozen=True, repr=False)
class JointTest:
    """A test that several combinations of coefficients are all zero.

    Attributes:
        statistic, freedom: An F, and its two degrees of freedom.
        p_value: That all of the expressions are zero.
        errors: The kind of standard errors.
        tells_little: It does not reject, but has too few degrees of freedom for that to be a finding.

    Example:
        >>> import collinea as cl
        >>> cl.fit(cl.datasets.diabetes(), "target").joint_test("s1", "s2", "s3").p_value < 0.01
        True
    """

    terms: tuple[str, ...]
    statistic: float
    """The Wald statistic divided by the number of restrictions: an F statistic. NaN if no test is valid."""
    freedom: tuple[int, float]
    """The number of independent, estimable restrictions, and the denominator degrees of freedom."""
    p_value: float
    errors: str

    @property
    def tells_little(self) -> bool:
        """Whether the test does not reject, but has too few degrees of freedom for that to be informative."""
        from scipy.special import chdtri

        restriction_count, denominator_df = self.freedom
        would_reject_with_many_rows = self.statistic * restriction_count > chdtri(restriction_count, 0.01)
        return not self.p_value < SIGNIFICANCE_LEVEL and bool(
            denominator_df < _MIN_DENOMINATOR_DF or would_reject_with_many_rows
        )

    @property
    def p_value_text(self) -> str:
        """The p-value as it is reported, such as "p < 0.001"."""
        return "p < 0.001" if self.p_value < 0.001 else f"p = {format_p_value(self.p_value)}"

    def __repr__(self) -> str:
        if math.isnan(self.p_value):
            return f"That {format_list(self.terms)} are zero: no test holds"
        restriction_count, denominator_df = self.freedom
        df_text = f"{restriction_count} and {format_compact_number(denominator_df)} df"
        summary = f"F = {format_number(self.statistic)} on {df_text}, {self.p_value_text}"
        if restriction_count < len(self.terms):
            summary += ", of what the data determine of them"
        if self.tells_little:
            summary += ", which tells little with so few df"
        verb = "is" if len(self.terms) == 1 else "are"
        return f"That {format_list(self.terms)} {verb} zero: {summary} ({self.errors})"


def compute_joint_test(
    terms: tuple[str, ...],
    combinations: FloatArray,
    values: FloatArray,
    covariance: Covariance,
    estimability: Estimability,
) -> JointTest:
    """Test that the linear combinations labelled by `terms` are all zero.

    `combinations` has shape (terms, columns + 1), with the intercept last, and `values` holds their estimates.
    `covariance` is that of the fitted parameters. Only the part of the hypothesis that is estimable according to
    `estimability` is tested. The p-value is NaN if there is no such part, or if it involves a withheld interval (one
    that `covariance` does not report).
    """
    from scipy.special import fdtrc, stdtr

    basis_map = _find_testable_combinations(combinations, estimability)
    requested_combinations, requested_values = combinations, values
    combinations, values, restriction_count = basis_map @ combinations, basis_map @ values, len(basis_map)
    se, degrees_of_freedom = covariance.compute_se_and_df(combinations)
    if not restriction_count or not (se > 0).all():
        return JointTest(terms, math.nan, (restriction_count, math.nan), math.nan, covariance.kind)
    roots = covariance.root @ combinations.T
    _, singular_values, basis = compute_thin_svd(roots * invert_nonzero(np.linalg.norm(roots, axis=0)))
    is_full_rank = len(singular_values) == restriction_count and singular_values[-1] > _SUBSPACE_TOLERANCE
    statistic = (
        float(np.square(basis @ (values / se) / singular_values).sum() / restriction_count)
        if is_full_rank
        else math.nan
    )
    if covariance.corrections is None or restriction_count == 1:
        denominator_df = float(degrees_of_freedom[0])
        return JointTest(
            terms,
            statistic,
            (restriction_count, denominator_df),
            float(fdtrc(restriction_count, denominator_df, statistic)),
            covariance.kind,
        )

    # Hotelling's T², with its degrees of freedom matched to the variance of the estimated covariance (Tipton and
    # Pustejovsky, 2015). Off-diagonal entries are assumed to vary as they would among equal units. Diagonal entries
    # all take the fewest degrees of freedom, since heavy tails matter most where few rows determine a combination.
    if restriction_count == len(requested_combinations):
        requested_se, requested_df = covariance.compute_se_and_df(requested_combinations)
        values, se, degrees_of_freedom = (
            np.append(values, requested_values),
            np.append(se, requested_se),
            np.append(degrees_of_freedom, requested_df),
        )
    max_inverse_df, max_contrast_df = 1 / float(degrees_of_freedom.min()), 1 / float(covariance.corrections[0].min())
    off_diagonal_factor = 1 if covariance.robust_to in ("time", "panel") else 2
    wishart_df = (restriction_count + 1) / (
        2 * max_inverse_df + (restriction_count - 1) * min(max_inverse_df, off_diagonal_factor / max_contrast_df)
    )
    denominator_df = wishart_df - restriction_count + 1
    if is_full_rank and denominator_df >= _MIN_DENOMINATOR_DF and degrees_of_freedom.min() >= _MIN_DENOMINATOR_DF:
        p_value = float(fdtrc(restriction_count, denominator_df, statistic * denominator_df / wishart_df))
    else:  # Bonferroni's bound, over the principal combinations and the requested ones
        denominator_df = float(degrees_of_freedom.min())
        p_value = min(1.0, len(se) * 2 * float(stdtr(degrees_of_freedom, -np.abs(values / se)).min()))
    return JointTest(terms, statistic, (restriction_count, denominator_df), p_value, covariance.kind)


def _find_testable_combinations(combinations: FloatArray, estimability: Estimability) -> FloatArray:
    """Return a matrix, shape (restrictions, terms), that maps `combinations` to a basis of their estimable span.

    The estimates of the basis are uncorrelated under the classical covariance.
    """
    standardising_factors, roots, inestimable_parts = estimability.decompose_contrasts(combinations)
    basis_map = np.eye(len(combinations))
    if np.abs(inestimable_parts).max() > _SUBSPACE_TOLERANCE:
        left_vectors, singular_values, _ = np.linalg.svd(
            inestimable_parts, full_matrices=len(inestimable_parts) > inestimable_parts.shape[1]
        )
        basis_map = left_vectors.T[np.count_nonzero(singular_values > _SUBSPACE_TOLERANCE) :]
    if not len(basis_map):
        return basis_map
    roots = basis_map @ roots
    lengths = np.linalg.norm(roots, axis=1)
    scale = invert_nonzero(lengths * (lengths > _RANK_TOLERANCE * lengths.max()))[:, None]
    left_vectors, singular_values, _ = compute_thin_svd(roots * scale)
    return left_vectors.T[singular_values > _RANK_TOLERANCE] @ (basis_map * scale * standardising_factors)
