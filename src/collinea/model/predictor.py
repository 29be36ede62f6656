"""Computation of the linear predictor for new rows, reading only the columns that the model uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.design.arrays import as_record
from collinea.design.design import Design
from collinea.design.new_rows import NewRows, add_offset_values, gather_columns
from collinea.design.record_encoder import RecordEncoder
from collinea.errors import InputError
from collinea.io.read_options import ReadOptions
from collinea.model.sources import iter_source_rows
from collinea.model.unpredicted import UnpredictedRows
from collinea.parallel import open_run_context
from collinea.problem.separation import Separation

_MAX_FULL_PRODUCT_COLUMNS = 64
"""Up to this width, zero coefficients are multiplied too, so that sums are rounded exactly as in `X @ coef`."""


class Predictor:
    """Encodes new rows and computes their linear predictor. Its `design` is restricted to the columns in `is_used`."""

    def __init__(
        self, design: Design, parameters: FloatArray, effects: FloatArray | None, separation: Separation | None
    ) -> None:
        """Store `parameters`: the slopes, then the intercept. Under separation, those of the unseparated rows."""
        self.is_used: BoolArray = mark_used_columns(parameters, separation)
        self._full_design, self.design, self._effects = design, restrict_design(design, self.is_used), effects
        self._slopes, self._intercept, self._separation = parameters[:-1][self.is_used], parameters[-1], separation
        self._all_slopes = parameters[:-1]
        if separation:
            self._separation = replace(separation, direction=separation.direction[np.append(self.is_used, True)])

    @cached_property
    def _record_encoder(self) -> RecordEncoder:
        return RecordEncoder(self.design)

    def encode_rows(self, data: Any, offset: Any, reading: dict[str, Any]) -> NewRows:
        """Return all of `data` as one batch."""
        [rows] = self.iter_batches(data, offset, reading, None)
        return rows

    def iter_batches(
        self, data: Any, offset: Any, reading: dict[str, Any], column_count: int | None
    ) -> Iterator[NewRows]:
        """Yield `data` as encoded batches. `column_count` is that of `iter_new_rows`."""
        if isinstance(data, NewRows):
            if data.design is not self.design or offset is not None or reading:
                raise InputError("Encoded rows are for the model that encoded them, and take no offset or options.")
            yield data
            return
        full_design, used_design = self._full_design, self.design
        if offset is not None:
            from collinea.design.table_assembly import require_aligned

            if used_design.response.offset is None:
                raise InputError("The model was fitted without an offset, so it has no use for one.")
            require_aligned({"the data": data, "offset": offset})
            full_design, used_design = (
                replace(design, response=replace(design.response, offset=None)) for design in (full_design, used_design)
            )
        if column_count is not None and used_design.imputer:
            column_count += len(used_design.imputer.columns)
        batches = iter_source_rows(data, full_design, ReadOptions.from_keywords(reading), used_design, column_count)
        for rows in batches if offset is None else add_offset_values(batches, offset):
            yield replace(rows, design=self.design)

    def map_batches[BatchResult](
        self, function: Callable[[NewRows], BatchResult], data: Any, offset: Any, reading: dict[str, Any],
        column_count: int, stacklevel: int | None,
    ) -> list[BatchResult]:  # fmt: skip
        """Return the result of `function` for each batch of `data`. It needs at most `column_count` columns per row.

        One warning covers all rows that have no prediction. `stacklevel` is its frame, counted from this method's
        caller. There is no warning if `stacklevel` is None or `data` is already encoded.
        """
        results, unpredicted = [], UnpredictedRows()
        with open_run_context():
            for rows in self.iter_batches(data, offset, reading, column_count):
                results.append(function(rows))
                unpredicted.add_batch(rows)
        if stacklevel is not None and not isinstance(data, NewRows):
            unpredicted.emit_warnings(stacklevel + 1)
        return results

    def get_columns(self, rows: NewRows, names: Sequence[str]) -> FloatArray:
        """Return the columns `names` of the full design for `rows`, with NaN where the rows do not supply them."""
        return gather_columns(rows.x, self.design.columns, rows.get_columns, names)

    def predict_linear(self, data: Any, offset: Any, reading: dict[str, Any]) -> FloatArray:
        """Return the linear predictor of each row of `data`, and warn about any row that has none."""
        record = as_record(data) if offset is None and not reading else None
        if record is not None and (rows := self._record_encoder(record)):
            return self.compute_linear_predictor(rows)
        batches = self.map_batches(
            self.compute_linear_predictor, data, offset, reading, len(self.design.columns), stacklevel=3
        )
        return batches[0] if len(batches) == 1 else np.concatenate(batches)

    def compute_linear_predictor(self, rows: NewRows) -> FloatArray:
        """Return the linear predictor: infinite for a separated row, and NaN for a row that could not be encoded."""
        x, slopes = rows.x, self._slopes
        if len(slopes) < len(self.is_used) <= _MAX_FULL_PRODUCT_COLUMNS and isinstance(x, np.ndarray):
            x, slopes = np.zeros((len(x), len(self.is_used)), order="F"), self._all_slopes
            x[:, self.is_used] = rows.x
        linear_predictor = self._intercept + x @ slopes + (0.0 if rows.offset is None else rows.offset)
        if self._effects is not None:
            linear_predictor += self._effects[rows.levels].sum(axis=1)
        if self._separation:
            margin_signs = self._separation.compute_margin_signs(rows)
            linear_predictor[margin_signs != 0] = np.inf * margin_signs[margin_signs != 0]
        if rows.row_errors:
            linear_predictor[rows.has_error] = np.nan
        return linear_predictor


def mark_used_columns(parameters: FloatArray, separation: Separation | None) -> BoolArray:
    """Return a mask of the columns that have a nonzero slope or are part of the separating direction."""
    return (parameters[:-1] != 0) | (separation is not None and separation.direction[:-1] != 0)


def restrict_design(design: Design, is_used: BoolArray) -> Design:
    """Return `design` with only the columns in the mask `is_used`, and only the imputation that they need."""
    if is_used.all():
        return design
    restricted = design.select_columns([design.columns[j] for j in np.flatnonzero(is_used)])
    imputation_means = {
        name: design.imputation_means[name] for name in restricted.columns if name in design.imputation_means
    }
    return replace(
        restricted,
        imputation_means=imputation_means,
        imputer=design.imputer.restrict_to_columns(imputation_means) if design.imputer and imputation_means else None,
    )
