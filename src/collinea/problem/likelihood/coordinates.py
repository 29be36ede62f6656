"""The coordinates in which each training set is fitted: its intercept, some directions, and its scaled columns."""

from dataclasses import dataclass, replace

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.compiled import kernel
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty


@dataclass(frozen=True)
class CoordinateSystem:
    """A linear map between solver coordinates and parameters, for each training set.

    The first axis of every array indexes the training sets. Parameters are in the user's units: the slopes, and then
    the intercept. Coordinates are the intercept at `mean`, one per direction, and one per scaled column.
    """

    mean: FloatArray
    has_intercept: bool
    directions: FloatArray
    """Shape (training sets, directions, columns)."""
    scale: FloatArray
    """Shape (training sets, columns), or (training sets, 0) if the columns are not coordinates."""
    always_unpenalised_count: int
    """The number of leading coordinates that are unpenalised at every setting, including the intercept."""
    first_penalised_index: int
    """The index of the first penalised coordinate."""
    bounds: FloatArray | None = None
    """Lower and upper bounds on the coordinates from `always_unpenalised_count` onward."""

    @staticmethod
    def from_penalty(
        moment_batch: MomentBatch, penalty: Penalty, always_unpenalised: FloatArray | None
    ) -> CoordinateSystem:
        """Return the coordinates for `penalty`. `always_unpenalised` holds directions that no setting penalises."""
        mean = moment_batch.moments.mean[:, :-1]
        always_directions, free_directions, basis = (
            np.empty((len(mean), 0, mean.shape[1])) if given_directions is None else given_directions
            for given_directions in (always_unpenalised, penalty.unpenalised_directions, penalty.penalised_directions)
        )
        directions = (
            np.concatenate([always_directions, free_directions, basis], axis=1)
            if always_directions.size or not basis.size
            else basis
        )
        scale, always_count = (
            mean[:, :0] if penalty.column_scale is None else penalty.column_scale,
            1 + always_directions.shape[1],
        )
        has_intercept = moment_batch.layout.has_intercept and not moment_batch.layout.absorbed
        return CoordinateSystem(
            mean,
            has_intercept,
            directions,
            scale,
            always_count,
            always_count + free_directions.shape[1],
            penalty.bounds,
        )

    @property
    def dimension(self) -> int:
        return 1 + self.directions.shape[1] + self.scale.shape[1]

    def take_sets(self, training_set_indices: IntArray | slice) -> CoordinateSystem:
        selected = replace(
            self,
            mean=self.mean[training_set_indices],
            directions=self.directions[training_set_indices],
            scale=self.scale[training_set_indices],
        )
        return selected if self.bounds is None else replace(selected, bounds=self.bounds[training_set_indices])

    @property
    def solver_bounds(self) -> FloatArray | None:
        """Return the bounds in the active-set solver's format, with shape (training sets, 3, coordinates)."""
        if self.bounds is None:
            return None
        bounds = np.tile([[-np.inf], [np.inf], [0.0]], (len(self.mean), 1, self.dimension))
        bounded_count = self.dimension - self.always_unpenalised_count
        bounds[:, :2, self.always_unpenalised_count :] = self.bounds[..., :bounded_count]
        bounds[:, 2, self.first_penalised_index :] = 1.0
        return bounds

    def transform_linear_forms(self, slopes: FloatArray, intercepts: FloatArray | float) -> FloatArray:
        """Convert linear forms of the slopes and of the intercept at the mean to linear forms of the coordinates.

        `slopes` has shape (training sets, forms, columns), and the result (training sets, forms, coordinates).
        """
        output, first_column = np.empty((*slopes.shape[:2], self.dimension)), 1 + self.directions.shape[1]
        output[..., 0] = intercepts * self.has_intercept
        np.matmul(slopes, self.directions.mT, out=output[..., 1:first_column])
        np.multiply(slopes[..., : self.scale.shape[1]], self.scale[:, None], out=output[..., first_column:])
        return output

    def transform_rows(self, x: FloatArray) -> FloatArray:
        """Return `x` in each training set's coordinates, with shape (training sets, rows, coordinates)."""
        return self.transform_linear_forms(x - self.mean[:, None], 1.0)

    def transform_sums(self, sums: FloatArray, centre: FloatArray) -> FloatArray:
        """Convert sums over rows of the columns minus `centre` and, last, of ones to these coordinates."""
        return self.transform_linear_forms(
            sums[..., :-1] - sums[..., -1:] * (self.mean - centre)[:, None], sums[..., -1]
        )

    def set_hessian(self, output: FloatArray, hessian: FloatArray, centre: FloatArray) -> None:
        """Write `hessian` to `output` in the coordinates of a single training set.

        `hessian` is that of the columns minus `centre` and, last, a column of ones.
        """
        if self.dimension == len(hessian) and self.scale.size:
            _shift_and_scale_hessian(hessian, self.mean[0] - centre, self.scale[0], self.has_intercept, output)
        else:
            output[:] = self.transform_sums(self.transform_sums(hessian[None], centre).mT, centre)[0]

    def to_parameters(self, values: FloatArray, centre: FloatArray | float = 0.0) -> FloatArray:
        """Convert `values` (training sets, settings, coordinates) to slopes and the intercept at `centre`."""
        first_column, parameters = 1 + self.directions.shape[1], np.zeros((*values.shape[:2], self.mean.shape[1] + 1))
        if first_column > 1:
            parameters[..., :-1] = values[..., 1:first_column] @ self.directions
        if self.scale.size:
            parameters[..., :-1] += values[..., first_column:] * self.scale[:, None]
        parameters[..., -1] = (
            values[..., 0] * self.has_intercept + (parameters[..., :-1] @ (centre - self.mean)[..., None])[..., 0]
        )
        return parameters

    def approximate_coordinates(self, parameters: FloatArray, sd: FloatArray) -> FloatArray:
        """Return each training set's coordinates that approximate `parameters`, of shape (settings, slopes + 1)."""
        slopes = parameters[:, :-1]
        direction_values = slopes * sd @ np.linalg.pinv(self.directions * sd)
        scaled = slopes[:, : self.scale.shape[1]] * invert_nonzero(self.scale)[:, None]
        intercept_at_mean = (parameters[:, -1] + self.mean @ slopes.T) * self.has_intercept
        return np.concatenate([intercept_at_mean[..., None], direction_values, scaled], axis=2)


@kernel
def _shift_and_scale_hessian(
    hessian: FloatArray, mean_shift: FloatArray, scale: FloatArray, has_intercept: bool, output: FloatArray
) -> None:
    size = len(mean_shift)
    column_sums, total = hessian[size, :size], hessian[size, size]
    output[0, 0] = total * has_intercept
    for j in range(size):
        centred_sum, source, row = column_sums[j] - mean_shift[j] * total, hessian[j, :size], output[1 + j, 1:]
        output[0, 1 + j] = output[1 + j, 0] = centred_sum * scale[j] * has_intercept
        for k in range(size):
            row[k] = (source[k] - mean_shift[j] * column_sums[k] - centred_sum * mean_shift[k]) * scale[j] * scale[k]
