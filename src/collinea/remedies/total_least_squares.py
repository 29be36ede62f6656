"""Total least squares, for measurement error in the predictors as well as the target."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray, compute_thin_svd, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.partial_regression import compute_partial_regression
from collinea.errors import InputError, require_number
from collinea.remedies.base import FitResult, Remedy


def validate_error_sds(errors: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(errors, Mapping):
        raise InputError("errors takes the size of each column's error, such as errors={'a': 0.1, 'y': 0.5}.")
    validated = {name: require_number(f"The error of {name}", sd, 0) for name, sd in errors.items()}
    if not any(validated.values()):
        raise InputError("errors must give at least one column an error above zero.")
    return validated


def build_error_sd_vector(errors: Mapping[str, float], moment_batch: MomentBatch) -> FloatArray:
    """Return the error sd of each column of `[X y]`, with 0 for columns that `errors` does not name."""
    layout = moment_batch.layout
    error_sds = np.zeros(len(layout.columns) + 1)
    for name, sd in errors.items():
        error_sds[-1 if name == layout.target else layout.find_column_index(name)] = sd
    return error_sds


@dataclass(frozen=True, repr=False)
class TotalLeastSquares(Remedy):
    """Allows for errors of the stated standard deviations. Columns not named, the target among them, are exact.

    Args:
        errors: The standard deviation of the error in each of some columns, or in the target.

    Example:
        >>> import collinea as cl
        >>> remedy = cl.TotalLeastSquares({"bmi": 1, "target": 60})
        >>> cl.fit(cl.datasets.diabetes(), "target ~ bmi", remedy).coef.round(1)
        array([10.8])
    """

    name = "tls"
    title = "total least squares"

    errors: Mapping[str, float]

    def __post_init__(self) -> None:
        self._set_fields(errors=validate_error_sds(self.errors))

    def __hash__(self) -> int:
        return hash(tuple(self.errors.items()))

    def _find_min_singular_direction(self, moment_batch: MomentBatch) -> tuple[FloatArray, FloatArray]:
        """Return the combination of `[X y]` nearest to zero in units of its error, and all the singular values.

        Both have one row per training set. The columns without error are partialled out first.
        """
        if moment_batch.likelihood:
            raise InputError(
                "Total least squares needs a target with Gaussian errors, "
                f"and this one is {moment_batch.likelihood.family}."
            )
        if moment_batch.is_wide:
            raise InputError("Total least squares has no unique solution with more columns than rows.")
        error_sds = build_error_sd_vector(self.errors, moment_batch)
        has_error = error_sds > 0
        residual = moment_batch.moments.factor
        slopes: FloatArray = np.zeros((len(moment_batch), 0, len(error_sds)))
        if not has_error.all():
            partialled = compute_partial_regression(moment_batch, ~has_error)
            residual, slopes = partialled.residual_factor, partialled.slopes
        scaled = residual[..., has_error] / error_sds[has_error]
        # A constant or excluded column is given a singular value too large to be the smallest.
        is_excluded = np.column_stack([moment_batch.inverse_scale == 0, np.zeros(len(moment_batch), dtype=bool)])[
            :, has_error
        ]
        large_value = 2 * np.linalg.norm(scaled, axis=(1, 2)) + 1
        padding = np.eye(has_error.sum()) * (is_excluded * large_value[:, None])[:, None]
        _, singular_values, basis = compute_thin_svd(np.concatenate([scaled * ~is_excluded[:, None], padding], axis=1))
        relation = np.zeros((len(moment_batch), len(error_sds)))
        relation[:, has_error] = basis[:, -1] * ~is_excluded / error_sds[has_error]
        relation[:, ~has_error] = -(slopes @ relation[:, :, None])[..., 0]
        return relation, singular_values

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        relation, _ = self._find_min_singular_direction(moment_batch)
        return np.repeat((-relation[:, :-1] * invert_nonzero(relation[:, -1:]))[:, None], grid.shape[1], axis=1)

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        relation, singular_values = (values[0] for values in self._find_min_singular_direction(moment_batch))
        standardised_weights = np.abs(relation * moment_batch.sd[0])
        if moment_batch.rank[0] < moment_batch.active_column_count[0]:
            cause = "the predictors are exactly dependent. Drop or combine some first"
        elif len(singular_values) > 1 and singular_values[-2] - singular_values[-1] <= 1e-9 * singular_values[-2]:
            cause = "two different relations fit equally well. Check the stated errors"
        elif standardised_weights[-1] <= 1e-9 * standardised_weights.max():
            cause = "the tightest relation among the columns leaves out the target. Check the stated errors"
        else:
            return _TotalLeastSquaresFitResult(self, moment_batch, grid)
        raise InputError(f"Total least squares has no unique solution here: {cause}.")


class _TotalLeastSquaresFitResult(FitResult):
    def _build_notes(self) -> list[str]:
        notes = ["Total least squares undoes the shrinkage that errors cause, and so varies more than least squares."]
        if not self.remedy.errors.get(target := self.moment_batch.layout.target):
            notes.append(
                f"{target} has no stated error, so all of the misfit is put down to the predictors' errors, however "
                f"small they are said to be. Only the ratios of errors matter: state one for {target} too."
            )
        return notes
