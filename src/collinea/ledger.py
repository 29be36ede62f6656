"""The record of every row and column that was dropped or recoded."""

import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from collinea.errors import InputError
from collinea.text import format_count, format_list

_MAX_MERGED_ROW_NUMBERS = 10_000
MIN_NOTABLE_ROW_FRACTION = 0.1
"""A change that affects at least this fraction of the rows could alter a conclusion."""


@dataclass(frozen=True)
class LedgerEntry:
    """One step of data preparation, with its message and the columns and rows that it affected."""

    action: Literal["read", "dropped rows", "set aside", "recoded", "imputed", "constant", "held out"]
    text: str
    columns: tuple[str, ...] = ()
    rows: tuple[int, ...] = ()
    count: int = 0
    """The number of rows affected. For a stream, `rows` may list only the first of them."""
    urgency: Literal["first", "", "routine"] = ""
    """Whether it is shown before the result ("first"), after it (""), or merged with similar entries ("routine")."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", self.count or len(self.rows))

    def __str__(self) -> str:
        return self.text


def format_row_numbers(numbers: tuple[int, ...] | list[int]) -> str:
    return f"{'row' if len(numbers) == 1 else 'rows'} {format_list(numbers, 5)}"


@dataclass(frozen=True)
class RowCounts:
    """Counts of the rows that were read, dropped and imputed. The counts of batches are merged with `+`."""

    read_count: int = 0
    incomplete_count: int = 0
    incomplete_rows: tuple[int, ...] = ()
    missing_counts: dict[str, int] = field(default_factory=dict)
    """For each column, the number of dropped rows in which it is missing."""
    zero_weight_count: int = 0
    zero_weight_rows: tuple[int, ...] = ()
    imputed_counts: dict[str, int] = field(default_factory=dict)
    missing_tokens: dict[str, str] = field(default_factory=dict)
    """For each categorical column, a token such as NA that was read as a missing value."""
    missing_lag_rows: tuple[int, ...] = ()
    """The rows for which `lag` or `diff` has no earlier row. Always empty for a stream."""
    missing_code_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each entry of `na_values`, the number of cells that it matched in each column."""

    @property
    def kept_count(self) -> int:
        return self.read_count - self.incomplete_count - self.zero_weight_count - len(self.missing_lag_rows)

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(
            self.read_count + other.read_count,
            self.incomplete_count + other.incomplete_count,
            (self.incomplete_rows + other.incomplete_rows)[:_MAX_MERGED_ROW_NUMBERS],
            dict(Counter(self.missing_counts) + Counter(other.missing_counts)),
            self.zero_weight_count + other.zero_weight_count,
            (self.zero_weight_rows + other.zero_weight_rows)[:_MAX_MERGED_ROW_NUMBERS],
            dict(Counter(self.imputed_counts) + Counter(other.imputed_counts)),
            other.missing_tokens | self.missing_tokens,
            missing_code_counts={
                code: dict(Counter(self.missing_code_counts.get(code)) + Counter(other.missing_code_counts.get(code)))
                for code in self.missing_code_counts | other.missing_code_counts
            },
        )

    def require_enough_complete_rows(self, policy: str) -> None:
        """Raise `InputError` if over half of the rows are incomplete, or if any is and `policy` is "error"."""
        if not self.incomplete_count or (policy != "error" and 2 * self.incomplete_count <= self.read_count):
            return
        loss = "" if policy == "error" else ", and dropping them would lose more than half"
        advice = (
            "Leave those columns out (exclude=, --exclude), or impute predictors (missing='impute', --missing impute)."
        )
        if policy in ("impute", "level"):
            advice = "A target, weight, group or time is never imputed. Fill it in, or remove those rows."
        row_count_text = format_count(self.read_count, "row")
        raise InputError(
            f"{self.incomplete_count:,} of {row_count_text} have missing values, in "
            f"{_format_column_counts(self.missing_counts)}{loss}. {advice}"
            + self._format_missing_token_hint(self.missing_counts)
        )

    def _format_missing_token_hint(self, columns: dict[str, int]) -> str:
        return "".join(
            f" In {name}, {token!r} was read as missing; if it is a label, give na_values={{{name!r}: []}}"
            f" (--na-values {shlex.quote(name + '=')})."
            for name, token in [item for item in self.missing_tokens.items() if item[0] in columns][:2]
        )

    def _describe_missing_codes(self) -> list[LedgerEntry]:
        entries = [
            LedgerEntry(
                "recoded",
                f"Read {code} as missing in {format_count(sum(cell_counts.values()), 'cell')}: "
                f"{_format_column_counts(cell_counts)}.",
                tuple(cell_counts),
            )
            for code, cell_counts in self.missing_code_counts.items()
            if cell_counts
        ]
        if unmatched_codes := [
            code for code, cell_counts in self.missing_code_counts.items() if code and not cell_counts
        ]:
            text = f"In na_values, {format_list(unmatched_codes)} matched 0 cells of the columns that are used."
            entries.append(LedgerEntry("read", text, urgency="" if entries else "first"))
        return entries

    def build_ledger_entries(
        self, policy: str, factors: Collection[str], imputable_columns: Collection[str]
    ) -> list[LedgerEntry]:
        """Return the ledger entries for these counts. `policy` is the value of the option `missing`."""
        entries = self._describe_missing_codes()
        if self.incomplete_count:
            text = (
                f"Dropped {self.incomplete_count:,} of {format_count(self.read_count, 'row')} for missing values in "
                f"{_format_column_counts(self.missing_counts)}: {format_row_numbers(self.incomplete_rows)}."
                f"{self._format_missing_token_hint(self.missing_counts)}"
            )
            entry = LedgerEntry(
                "dropped rows", text, tuple(self.missing_counts), self.incomplete_rows, self.incomplete_count
            )
            if self.incomplete_count >= MIN_NOTABLE_ROW_FRACTION * self.read_count:
                most_missing_column = max(self.missing_counts, key=self.missing_counts.__getitem__, default="")
                suggested_policy = (
                    "'level', if a gap there means none" if most_missing_column in factors else "'impute'"
                )
                text += " The rows that are left may be unlike them."
                if most_missing_column in imputable_columns and policy == "drop":
                    text += f" To keep them, give missing={suggested_policy}."
                entry = replace(entry, text=text, urgency="first")
            entries.append(entry)
        if self.zero_weight_count:
            text = (
                f"Dropped {format_count(self.zero_weight_count, 'row')} of weight zero: "
                f"{format_row_numbers(self.zero_weight_rows)}."
            )
            entries.append(LedgerEntry("dropped rows", text, (), self.zero_weight_rows, self.zero_weight_count))
        if lag_rows := self.missing_lag_rows:
            cause = "with no earlier time at the distance that a lag needs"
            text = f"Dropped {format_count(len(lag_rows), 'row')} {cause}: {format_row_numbers(lag_rows)}."
            entries.append(LedgerEntry("dropped rows", text, (), lag_rows))
        if self.imputed_counts:
            method = "values predicted from the other predictors"
            if policy == "level":
                method = f"a level of their own or, in numbers, by an indicator and {method}"
            text = (
                f"Missing values in {_format_column_counts(self.imputed_counts)} are replaced by {method}."
                f"{self._format_missing_token_hint(self.imputed_counts)}"
            )
            if policy == "level":
                text += " A level suits gaps that mean 'none'. For labels that went unrecorded, use missing='impute'."
            entries.append(LedgerEntry("imputed", text, tuple(self.imputed_counts)))
        return entries


def _format_column_counts(counts_by_column: dict[str, int]) -> str:
    return format_list([f"{name} ({count:,})" for name, count in Counter(counts_by_column).most_common()])
