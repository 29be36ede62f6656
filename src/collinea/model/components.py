"""The components of a PCR or PLS fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.errors import InputError
from collinea.model.predictor import Predictor
from collinea.result import Result


@dataclass(frozen=True)
class Decomposition:
    """The saved arrays of a PCR or PLS fit. `loadings` and `projection` have shape (components, columns)."""

    loadings: FloatArray
    projection: FloatArray
    """Maps the columns, in the user's units and minus `centre`, to the scores."""
    centre: FloatArray
    vip: FloatArray
    explained_variance: FloatArray
    """Each component's fraction of the columns' variance."""

    @staticmethod
    def from_directions(moment_batch: MomentBatch, directions: FloatArray) -> Decomposition:
        """Build the decomposition from `directions`, which has shape (components, columns) and orthonormal scores.

        Orthonormalising the directions in order gives the NIPALS weights.
        """
        z = moment_batch.moments.factor[0, :, :-1] * moment_batch.factor_scaling[0]
        scale = moment_batch.inverse_scale[0]
        standardised = directions * invert_nonzero(scale)
        weights, r_factor = np.linalg.qr(standardised.T)
        norms = np.abs(r_factor.diagonal())[:, None]
        loadings = norms * (standardised @ z.T) @ z
        explained_variance = np.square(loadings / norms).sum(axis=1) / np.square(z).sum()
        explained_target_variance = np.square(standardised @ moment_batch.null_gradient[0])
        vip = np.sqrt(
            moment_batch.active_column_count[0]
            * np.square(weights)
            @ explained_target_variance
            / (explained_target_variance.sum() or 1.0)
        )
        return Decomposition(loadings, directions / norms, moment_batch.moments.mean[0, :-1], vip, explained_variance)


@dataclass(frozen=True, repr=False, eq=False)
class Components(Result):
    """The components of a PCR or PLS model, in order of extraction. They are scaled as in R's pls package.

    Attributes:
        loadings: Columns × components. The standardised columns are about `scores @ loadings.T`.
        explained_variance: Each component's share of the standardised columns' variance, from 0 to 1.
        vip: Each column's importance in the projection. Its mean square is 1, so columns above 1 stand out.
        columns: The column names, in the order of the arrays.

    Example:
        >>> import collinea as cl
        >>> data = cl.datasets.diabetes()
        >>> components = cl.fit(data, "target", cl.PLS(2)).components
        >>> components.explained_variance.round(2)
        array([0.39, 0.13])
        >>> components.scores(data).shape
        (442, 2)
    """

    label: str
    columns: tuple[str, ...]
    decomposition: Decomposition
    predictor: Predictor
    wavelengths: FloatArray | None = None

    @property
    def loadings(self) -> FloatArray:
        return self.decomposition.loadings.T

    @property
    def explained_variance(self) -> FloatArray:
        return self.decomposition.explained_variance

    @property
    def vip(self) -> FloatArray:
        return self.decomposition.vip

    def scores(self, data: Any, **reading: Any) -> FloatArray:
        """Return the scores, with shape (rows, components). `data` and `reading` are as in `Model.predict`."""
        design, is_used = self.predictor.design, self.predictor.is_used
        if design.absorbed:
            raise InputError("These components are of what the absorbed effects leave, so new rows have no scores.")
        projection, offset = self.decomposition.projection[:, is_used], 0.0 if design.response.offset else None
        batches = self.predictor.map_batches(
            lambda rows: rows.x @ projection.T, data, offset, reading, len(design.columns), stacklevel=2
        )
        return np.concatenate(batches) - projection @ self.decomposition.centre[is_used]

    def as_columns(self) -> Mapping[str, Any]:
        loadings = {f"loading_{k}": loading for k, loading in enumerate(self.decomposition.loadings, 1)}
        return {"column": self.columns, "vip": self.vip, **loadings}

    def as_fields(self) -> Mapping[str, Any]:
        return self._get_fields("columns explained_variance vip loadings")
