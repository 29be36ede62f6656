"""The limit of a fit that has no finite maximum-likelihood estimate."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.layout import Layout
from collinea.core.rows import Rows
from collinea.families import Family
from collinea.text import format_list

BOUNDARY_MARGIN_TOLERANCE = 1e-6
"""The largest margin that counts as zero, on a scale where that of the nearest separated row is about 1."""
INFINITE_EFFECT_SENTINEL = 1e100


@dataclass(frozen=True)
class Separation:
    """The limit of a separated fit.

    A row off the boundary is predicted at the end of the target's range, and `finite_parameters` fit the other rows.
    """

    direction: FloatArray
    """The separating slopes and intercept, using as few columns as possible. Margins are positive for events."""
    divergent_directions: FloatArray
    """Directions of the parameters that the boundary rows leave undetermined, with shape (directions, slopes + 1)."""
    separated_row_count: int
    """The number of rows off the boundary."""
    finite_parameters: FloatArray
    """The slopes and the intercept fitted to the boundary rows."""
    level_offsets: FloatArray | None = None
    """Each absorbed level's term in the margin. It is `INFINITE_EFFECT_SENTINEL` if the level's effect is infinite."""

    @property
    def is_divergent_column(self) -> BoolArray:
        """Return a mask of the columns that have no finite estimate."""
        return np.count_nonzero(self.divergent_directions[:, :-1], axis=0) > 0

    @property
    def reported_parameters(self) -> FloatArray:
        """Return the slopes and the intercept, with NaN for those that have no finite estimate."""
        return np.where(self.divergent_directions.any(axis=0), np.nan, self.finite_parameters)

    def is_estimable(self, coefficients: FloatArray) -> bool:
        """Return whether a linear combination of the slopes, and optionally the intercept, has a finite estimate."""
        divergent = self.divergent_directions[:, : len(coefficients)]
        return bool((np.abs(divergent @ coefficients) <= 1e-7 * np.abs(divergent) @ np.abs(coefficients)).all())

    def format_description(self, layout: Layout, family: Family, row_count: int) -> str:
        """Return the user-facing explanation of the separation in a dataset of `row_count` rows."""
        separating_names, divergent_names = (
            layout.get_names(np.flatnonzero(column_flags))
            for column_flags in (self.direction[:-1], self.is_divergent_column)
        )
        target = layout.target
        together = " together" if len(separating_names) > 1 else ""
        cause = (
            format_list(layout.describe_columns(separating_names), 8) + together
            if separating_names
            else "The intercept"
        )
        verb = "predict" if len(separating_names) > 1 else "predicts"
        if layout.absorbed:
            effects = f"the effects of {format_list(layout.absorbed)}"
            cause, verb = (f"{cause}, beside {effects},", verb) if separating_names else (effects, "predict")
        extent = (
            f"all {row_count:,} rows"
            if self.separated_row_count == row_count
            else f"{self.separated_row_count:,} of the {row_count:,} rows"
        )
        statement = family.separation_template.format(cause=cause, verb=verb, target=target, extent=extent)
        if len(divergent_names) == len(layout.columns) or self.separated_row_count == row_count:
            return f"{statement}, so no unpenalised fit exists."
        if layout.absorbed and not divergent_names:
            return f"{statement}. The coefficients are from the other rows."
        remainder_note = "The other coefficients are from the other rows."
        divergent_list = format_list(layout.describe_columns(divergent_names), 8)
        return f"{statement}, so no finite estimate exists for {divergent_list}. {remainder_note}"

    def compute_margin_signs(self, rows: Any) -> FloatArray:
        """Return the sign of each row's margin, or 0 on the boundary. `rows` needs only `x` and `levels`."""
        margins = rows.x @ self.direction[:-1] + self.direction[-1]
        if self.level_offsets is not None:
            margins += self.level_offsets[rows.levels].sum(axis=1)
        return np.sign(margins) * (
            (np.abs(margins) > BOUNDARY_MARGIN_TOLERANCE) & (margins < INFINITE_EFFECT_SENTINEL / 2)
        )

    def compute_separated_mask(self, rows: Rows) -> BoolArray:
        return self.compute_margin_signs(rows) != 0
