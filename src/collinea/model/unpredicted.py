"""The warnings about new rows that have no prediction, collected over all batches."""

import warnings
from dataclasses import dataclass, field

from collinea.design.new_rows import NewRows, describe_invalid_rows
from collinea.text import format_count

_MAX_LISTED_CAUSES = 20


class UnpredictedRowsWarning(UserWarning):
    """Some rows have no prediction: NaN for a missing value or an unseen level, no output for a non-data row."""


@dataclass
class UnpredictedRows:
    """Accumulates the causes of missing predictions over batches, so that one warning reports them all."""

    row_numbers_by_cause: dict[str, list[int]] = field(default_factory=dict)
    dropped_row_notes: list[str] = field(default_factory=list)
    other_warnings: list[str] = field(default_factory=list)

    def add_batch(self, rows: NewRows) -> None:
        for row_error in rows.row_errors:
            self.row_numbers_by_cause.setdefault(row_error.cause, []).extend(
                rows.row_numbers[row_error.row_mask].tolist()
            )
        self.dropped_row_notes += map(str, rows.dropped_row_entries)
        if rows.warning and rows.warning not in self.other_warnings:
            self.other_warnings.append(rows.warning)

    def emit_warnings(self, stacklevel: int) -> None:
        """Warn at the frame `stacklevel`, counted from this method's caller."""
        rows_by_cause = sorted(self.row_numbers_by_cause.items(), key=lambda item: item[1][0])
        causes = [describe_invalid_rows(*item) for item in rows_by_cause] + self.dropped_row_notes
        if len(causes) > _MAX_LISTED_CAUSES:
            causes[_MAX_LISTED_CAUSES:] = [
                f"Not listed: {format_count(len(causes) - _MAX_LISTED_CAUSES, 'more cause')}."
            ]
        if causes:
            warnings.warn(f"Some rows have no prediction. {' '.join(causes)}", UnpredictedRowsWarning, stacklevel + 1)
        for message in self.other_warnings[:_MAX_LISTED_CAUSES]:
            warnings.warn(message, stacklevel=stacklevel + 1)
