"""Selection of the factors to absorb as fixed effects, and encoding of their levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from collinea.core.arrays import BoolArray, IntArray
from collinea.core.labels import count_nesting_violations, factorize_keys, find_representative_indices
from collinea.design.design import MISSING_LEVEL, AbsorbedFactor
from collinea.formulas.terms import Term
from collinea.io.dates import are_dates
from collinea.io.labels import compute_group_keys, read_labels
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.options import Options
from collinea.text import choose_plural_form, format_list

FactorColumns = tuple[tuple[str, ...], ...]
"""For each factor, the columns whose combinations are its levels."""
_MAX_CALENDAR_LEVELS = 40_000
_YEAR_PATTERN = r"^(1[5-9]|2[01])\d\d$"


def get_factor_columns(term: str | Term) -> tuple[str, ...]:
    """Return the columns of `term` if all its components are factors, and otherwise an empty tuple."""
    is_factor = not isinstance(term, str) and all(component.kind == "factor" for component in term)
    return tuple(component.source for component in term) if is_factor else ()  # type: ignore[union-attr]


def find_implied_factors(
    table: Table, options: Options, terms: Sequence[str | Term], is_whole_table: bool
) -> FactorColumns:
    """Return the factors among `terms` that describe the sampling design, and are therefore absorbed.

    These are the groups, the time column, factors nested in the groups and, alongside group effects, factors of years
    or dates. Nesting is tested only if `is_whole_table`, since one batch cannot establish it.
    """
    groups, time = (name and table.resolve_name(name) for name in (options.groups, options.time))
    factors = [factor for factor in map(get_factor_columns, terms) if len(factor) == 1] if groups or time else []
    group_factors = [factor for factor in factors if factor == (groups,)]
    if groups and is_whole_table and factors:
        group_keys, has_no_group = compute_group_keys(table, groups)
        has_several_groups = len(factorize_keys(group_keys[~has_no_group])[0]) > 1
        group_factors += [
            factor
            for factor in factors
            if has_several_groups
            and factor not in group_factors
            and _is_nested(table, factor[0], group_keys, has_no_group)
        ]
    time_factors = [
        factor
        for factor in factors
        if factor not in group_factors
        and (factor == (time,) or (group_factors and is_calendar(read_labels(table, factor[0]).drop_nulls().unique())))
    ]
    return (*group_factors, *time_factors)


def _is_nested(table: Table, name: str, group_keys: IntArray, has_no_group: BoolArray) -> bool:
    """Return whether column `name` has more than two levels, each of which occurs in only one group."""
    keys, is_missing = compute_group_keys(table, name)
    is_complete = ~(is_missing | has_no_group)
    distinct_keys, level_indices = factorize_keys(keys[is_complete])
    return (
        len(distinct_keys) > 2
        and not count_nesting_violations(level_indices, len(distinct_keys), group_keys[is_complete]).any()
    )


def is_calendar(levels: Sequence[str] | pl.Series) -> bool:
    """Return whether `levels` are years or dates. Their count must be from 3 to `_MAX_CALENDAR_LEVELS`."""
    if not 2 < len(levels) <= _MAX_CALENDAR_LEVELS:
        return False
    labels = pl.Series(levels)
    return bool(labels.str.contains(_YEAR_PATTERN).all()) or are_dates(labels, "")


def describe_implied_factors(factors: FactorColumns) -> list[LedgerEntry]:
    names = tuple(name for (name,) in factors)
    text = (
        f"{format_list(names)} {choose_plural_form(names, 'marks', 'mark')} the groups or the times, so "
        f"{choose_plural_form(names, 'its', 'their')} effects are absorbed. "
        "For dummies instead, give absorb=[] (--absorb='')."
    )
    return [LedgerEntry("recoded", text, names)] if names else []


def read_absorbed_labels(table: Table, name: str, missing: str) -> pl.Series:
    """Return the labels of column `name`. A missing one is null, unless the policy `missing` makes it a level."""
    labels = read_labels(table, name)
    return labels.fill_null(MISSING_LEVEL) if missing == "level" else labels


def join_labels(labels: Sequence[pl.Series]) -> pl.Series:
    """Return each row's level of an absorbed factor, from the `labels` of the factor's columns."""
    if len(labels) == 1:
        return labels[0]
    escaped_labels = [column.str.replace_all(r"([:\\])", r"\$1") for column in labels]
    return pl.select(pl.concat_str(escaped_labels, separator=":")).to_series()


def _are_integers(labels: pl.Series) -> bool:
    return labels.cast(pl.Int64, strict=False).cast(pl.String).equals(labels)


class LabelKeys(NamedTuple):
    """The integer keys of the absorbed factors' columns and of the group column, computed once."""

    table: Table
    keys: dict[str, tuple[IntArray, BoolArray]]
    """By column name, each row's key and a mask of the rows without a label."""

    @staticmethod
    def from_table(table: Table, factors: FactorColumns, groups: str | None) -> LabelKeys:
        names = dict.fromkeys([*(name for factor in factors for name in factor), *filter(None, [groups])])
        return LabelKeys(table, {name: compute_group_keys(table, name) for name in names})

    def encode_levels(
        self, factors: FactorColumns, kept_rows: IntArray | slice
    ) -> tuple[tuple[AbsorbedFactor, ...], IntArray]:
        """Return the absorbed factors, and the level indices of `kept_rows`, numbered through all factors."""
        absorbed: list[AbsorbedFactor] = []
        row_indices = np.arange(len(self.table))[kept_rows]
        levels = np.empty((len(row_indices), len(factors)), dtype=np.int64)
        for j, columns in enumerate(factors):
            level_count, level_indices = self._encode_combinations(columns, kept_rows)
            examples = self.table.select_columns(columns).take_rows(
                row_indices[find_representative_indices(level_indices, level_count)]
            )
            column_labels = [read_absorbed_labels(examples, name, "level") for name in columns]
            labels = join_labels(column_labels)
            if not all(map(_are_integers, column_labels)):
                # Only the keys of integers are in order. Folds follow the order, so it must not depend on the dtype.
                level_indices = labels.rank("dense").to_numpy().astype(np.int64)[level_indices] - 1
                labels = labels.unique().sort()
            levels[:, j] = level_indices + sum(len(factor.levels) for factor in absorbed)
            absorbed.append(AbsorbedFactor(columns, tuple(labels.to_list())))
        return tuple(absorbed), levels

    def _encode_combinations(self, columns: Sequence[str], kept_rows: IntArray | slice) -> tuple[int, IntArray]:
        """Return the number of distinct label combinations in `columns`, and the combination index of each kept row."""
        level_count, level_indices = 0, np.empty(0, dtype=np.int64)
        for keys, is_missing in (self.keys[name] for name in columns):
            distinct_keys, combination_indices = factorize_keys(keys[kept_rows])
            if level_count or is_missing.any():
                distinct_keys, combination_indices = factorize_keys(
                    ((level_indices if level_count else 0) * len(distinct_keys) + combination_indices) * 2
                    + is_missing[kept_rows]
                )
            level_count, level_indices = len(distinct_keys), combination_indices
        return level_count, level_indices
