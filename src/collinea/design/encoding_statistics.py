"""Statistics collected while a table is encoded. Those of several batches are merged with `+`."""

from dataclasses import dataclass, field

from collinea.design.imputer import ImputationVariance
from collinea.design.response import TargetValues
from collinea.design.sentinel_values import ColumnExtremes
from collinea.design.units import merge_decimal_marks, merge_units
from collinea.ledger import LedgerEntry, RowCounts
from collinea.limits import check_level_count
from collinea.spellings import MAX_RESPELLED_LABELS
from collinea.text import format_count

_MAX_LEDGER_ENTRIES = 200


@dataclass(frozen=True)
class EncodingStatistics:
    entries: tuple[LedgerEntry, ...] = ()
    row_counts: RowCounts = field(default_factory=RowCounts)
    level_counts: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each factor, the weight of each of its labels."""
    units: dict[str, str] = field(default_factory=dict)
    decimal_marks: dict[str, str] = field(default_factory=dict)
    extremes: ColumnExtremes | None = None
    """The extremes of the numeric inputs. None if `na_values` was given, or once they were checked for sentinels."""
    imputation_variance: ImputationVariance | None = None
    target_values: TargetValues = field(default_factory=TargetValues)
    group_label_counts: dict[str, int] | None = field(default_factory=dict)
    """During a stream's first pass, the rows of each label of `groups`. None where labels are compared exactly."""

    def __add__(self, other: EncodingStatistics) -> EncodingStatistics:
        level_counts = {name: dict(label_counts) for name, label_counts in self.level_counts.items()}
        for name, label_counts in other.level_counts.items():
            merged_counts = level_counts.setdefault(name, {})
            merged_counts.update(
                {label: merged_counts.get(label, 0.0) + weight for label, weight in label_counts.items()}
            )
            check_level_count(name, len(merged_counts))
        # Summaries saved in format version 1 have rows but no recorded target values.
        lacks_target_values = any(
            operand.row_counts.kept_count and not operand.target_values.values for operand in (self, other)
        )
        return EncodingStatistics(
            _merge_ledger_entries(self.entries, other.entries),
            self.row_counts + other.row_counts,
            level_counts,
            merge_units(other.units, self.units),
            merge_decimal_marks(other.decimal_marks, self.decimal_marks),
            self.extremes + other.extremes if self.extremes and other.extremes else self.extremes or other.extremes,
            self.imputation_variance + other.imputation_variance
            if self.imputation_variance and other.imputation_variance
            else self.imputation_variance or other.imputation_variance,
            TargetValues() if lacks_target_values else self.target_values + other.target_values,
            _add_label_counts(self.group_label_counts, other.group_label_counts),
        )


def _add_label_counts(first: dict[str, int] | None, second: dict[str, int] | None) -> dict[str, int] | None:
    if first is None or second is None:
        return None
    total = first | {label: first.get(label, 0) + row_count for label, row_count in second.items()}
    return total if len(total) <= MAX_RESPELLED_LABELS else None


def _merge_ledger_entries(first: tuple[LedgerEntry, ...], second: tuple[LedgerEntry, ...]) -> tuple[LedgerEntry, ...]:
    """Concatenate ledger entries, omitting repeats that count no rows.

    Entries beyond `_MAX_LEDGER_ENTRIES` are collapsed into one, which keeps their count of dropped rows.
    """
    entries = (*first, *(entry for entry in second if entry.count or entry not in first))
    if len(entries) <= _MAX_LEDGER_ENTRIES:
        return entries
    dropped_row_count = sum(
        entry.count for entry in entries[_MAX_LEDGER_ENTRIES - 1 :] if entry.action == "dropped rows"
    )
    overflow_entry = LedgerEntry(
        "dropped rows",
        f"Further notes are not listed. They account for {format_count(dropped_row_count, 'more row')}.",
        count=dropped_row_count,
    )
    return (*entries[: _MAX_LEDGER_ENTRIES - 1], overflow_entry)
