"""Gradient screening: all columns in fast single precision, then the borderline ones in double precision."""

from typing import NamedTuple

import numpy as np

from collinea.core.arrays import Float32Array, FloatArray, IntArray
from collinea.core.compiled import kernel
from collinea.core.thin_product import THIN_MATRIX_WIDTH, add_thin_product
from collinea.parallel import split_into_chunks

_TILE_WIDTH = 2 * THIN_MATRIX_WIDTH
_MAX_PREFETCH_STREAMS = 8
"""Number of rows read concurrently. The hardware prefetcher tracks only a few streams."""


class ApproximateGradients(NamedTuple):
    relative_gradients: Float32Array
    """Residual vectors × columns: each gradient divided by the entry of `safe_thresholds` for its residual vector."""
    safe_thresholds: FloatArray
    """Per residual vector: an approximate gradient below this is certainly below the requested threshold."""
    column_maxima: Float32Array
    """The largest absolute value in each column of `relative_gradients`."""


class GradientScreen:
    """A tiled float32 copy of the predictors. `rows` is a factor of `[X y]`, and `scaling` standardises X."""

    def __init__(self, rows: FloatArray, scaling: FloatArray) -> None:
        self._rows, self._scaling = rows, scaling
        self._tiles = np.empty((-(-len(scaling) // _TILE_WIDTH), len(rows), _TILE_WIDTH), np.float32)
        self._max_column_norm = _pack_float32_tiles(rows, scaling, np.zeros(len(scaling)), self._tiles)

    def approximate_gradients(self, residuals: FloatArray, thresholds: FloatArray) -> ApproximateGradients:
        """Return the float32 gradients for `residuals` (vectors × rows), relative to one threshold per vector."""
        gradient_bound = self._max_column_norm * np.linalg.norm(residuals, axis=1)
        # Subtract the worst-case rounding error. The floor keeps the ratios within the range of float32.
        safe_thresholds = np.maximum(
            thresholds - (len(self._rows) + 3) * 2.0**-24 * gradient_bound, 1e-20 * gradient_bound + 1e-300
        )
        relative_gradients = np.zeros((len(residuals) + 1, len(self._tiles) * _TILE_WIDTH), np.float32)
        _multiply_tiles(
            (residuals * (self._max_column_norm / safe_thresholds)[:, None]).astype(np.float32),
            self._tiles,
            relative_gradients,
        )
        relative_gradients = relative_gradients[:, : len(self._scaling)]
        return ApproximateGradients(relative_gradients[:-1], safe_thresholds, relative_gradients[-1])

    def compute_exact_gradients(self, residuals: FloatArray, columns: IntArray) -> FloatArray:
        """Return the float64 gradients of `columns`, residual vectors × columns."""
        column_chunks = (columns[chunk] for chunk in split_into_chunks(len(columns), 2048))
        return np.hstack(
            [
                residuals @ self._rows.take(column_chunk, axis=1) * self._scaling[column_chunk]
                for column_chunk in column_chunks
            ]
        )


@kernel
def _pack_float32_tiles(rows: FloatArray, scaling: FloatArray, squared_norms: FloatArray, tiles: Float32Array) -> float:
    """Fill `tiles` with the scaled columns divided by the largest column norm, and return that norm."""
    for row in rows:
        for j in range(len(scaling)):
            squared_norms[j] += (row[j] * scaling[j]) ** 2
    max_norm = 1e-300
    for squared_norm in squared_norms:
        max_norm = max(max_norm, squared_norm)
    max_norm = np.sqrt(max_norm)
    for row_start in range(0, len(rows), _MAX_PREFETCH_STREAMS):
        for tile in range(len(tiles)):
            tile_scaling = scaling[tile * _TILE_WIDTH : (tile + 1) * _TILE_WIDTH]
            for i in range(row_start, min(row_start + _MAX_PREFETCH_STREAMS, len(rows))):
                source, target = rows[i, tile * _TILE_WIDTH :], tiles[tile, i]
                for j in range(len(tile_scaling)):
                    target[j] = source[j] * tile_scaling[j] * (1 / max_norm)
                for j in range(len(tile_scaling), _TILE_WIDTH):
                    target[j] = 0.0
    return max_norm


@kernel
def _multiply_tiles(residuals: Float32Array, tiles: Float32Array, products: Float32Array) -> None:
    """Add `residuals` times the tiled matrix to `products`, whose last row receives each column's largest magnitude."""
    for tile in range(len(tiles)):
        add_thin_product(products[:, tile * _TILE_WIDTH :], residuals, tiles[tile])
    column_maxima = products[-1]
    for row in products[:-1]:
        for j in range(len(column_maxima)):
            column_maxima[j] = max(column_maxima[j], abs(row[j]))
