"""`collinea predict`: batched prediction, with one output row for each input row."""

import itertools
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from collinea.design.new_rows import NewRows, build_read_options
from collinea.errors import InputError
from collinea.io.files import translate_read_errors
from collinea.io.read_options import ReadOptions
from collinea.io.table import Table
from collinea.model.model import Model
from collinea.model.sources import iter_source_tables
from collinea.parallel import map_in_parallel
from collinea.storage import open_atomic_writer
from collinea.streaming.sources import build_source
from collinea.text import format_count, format_list, normalize_name

# A spreadsheet evaluates a cell that starts with one of these as a formula, unless it is a number.
_SPREADSHEET_FORMULA_PATTERN = r"^\s*[=+\-@\t\r]"


def _sanitize_cells(cells: pl.Series) -> pl.Series:
    """Prefix formula-like text with an apostrophe, against CSV injection, and replace control characters."""
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return cells
    text = cells.cast(pl.String)
    is_number = text.cast(pl.Float64, strict=False).is_not_null()
    is_formula = (text.str.contains(_SPREADSHEET_FORMULA_PATTERN) & ~is_number).fill_null(False)
    return (
        ("'" + text).zip_with(is_formula, text).str.replace_all(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "�").alias(cells.name)
    )


class PredictionOptions(NamedTuple):
    copied_columns: list[str]
    has_reasons: bool
    interval_level: float | None
    is_original_scale: bool

    @property
    def generated_columns(self) -> list[str]:
        return [
            "prediction",
            "flagged",
            *(["reason"] if self.has_reasons else []),
            *(["low", "high"] if self.interval_level is not None else []),
        ]


def write_predictions(
    model: Model,
    model_path: Path,
    file: str,
    output: str | None,
    prediction_options: PredictionOptions,
    read_keywords: dict[str, Any],
) -> list[str]:
    """Write predictions as CSV to `output` or standard output, and return the notices for the user."""
    copied_columns = prediction_options.copied_columns
    scale_option = {"original_scale": prediction_options.is_original_scale}
    if conflicting_names := [name for name in copied_columns if name in prediction_options.generated_columns]:
        raise InputError(f"--copy cannot repeat {conflicting_names[0]!r}, since the output has a column of that name.")
    read_options = build_read_options(model.design, ReadOptions.from_keywords(read_keywords))
    source = build_source(
        file,
        read_options.replace_options(text_columns=read_options.text_columns | set(map(normalize_name, copied_columns))),
    )

    def predict_table(named_table: tuple[str, Table]) -> list[tuple[pl.DataFrame, dict[str, list[int]], list[str]]]:
        name, table = named_table
        batch_results, first_row = [], 0
        with translate_read_errors(name):
            for rows in model.iter_encoded(table):
                batch_results.append(predict_batch(rows, table.take_rows(slice(first_row, first_row + len(rows)))))
                first_row += len(rows)
        return batch_results

    def predict_batch(rows: NewRows, table: Table) -> tuple[pl.DataFrame, dict[str, list[int]], list[str]]:
        """Return the output rows, the unpredicted row numbers by cause, and the notices."""
        check = model.check(rows)
        predictions = pl.Series(model.predict(rows, **scale_option), nan_to_null=True)
        columns = [*map(table.get_column, copied_columns), predictions, pl.Series(check.flagged)]
        if prediction_options.has_reasons:
            columns.append(pl.Series(check.reason, dtype=pl.String))
        if prediction_options.interval_level is not None:
            columns += [
                pl.Series(bound, nan_to_null=True)
                for bound in model.predict_interval(rows, prediction_options.interval_level, **scale_option).T
            ]
        frame = pl.DataFrame([_sanitize_cells(column).alias(str(j)) for j, column in enumerate(columns)])
        rows_by_cause = {
            row_error.cause: rows.row_numbers[row_error.row_mask].tolist() for row_error in rows.row_errors
        }
        unchecked = [check.unchecked_note] if check.unchecked and len(rows) else []
        return frame, rows_by_cause, [*map(str, table.ledger), *filter(None, [rows.warning]), *unchecked]

    row_count = flagged_count = 0
    names = _sanitize_cells(pl.Series([*copied_columns, *prediction_options.generated_columns]))
    header = pl.DataFrame([[name] for name in names]).write_csv(include_header=False)
    notices = dict.fromkeys(map(str, source.ledger))
    errors_by_cause: dict[str, tuple[int, list[int]]] = {}
    with (
        open_atomic_writer(output, "CSV", (model_path, *source.paths))
        if output
        else nullcontext(sys.stdout.buffer) as sink
    ):
        tables = iter_source_tables(source, is_joined=model.design.has_lags)
        batch_results = map_in_parallel(predict_table, tables, "Predicting" if output else None, 2)
        for frame, batch_errors, ledger in itertools.chain.from_iterable(batch_results):
            if frame.height:
                sink.write((("" if row_count else header) + frame.write_csv(include_header=False)).encode())
            predictions, flags = frame.get_columns()[len(copied_columns) :][:2]
            row_count += frame.height
            flagged_count += int(flags.sum()) - predictions.null_count()
            notices |= dict.fromkeys(ledger)
            for cause, row_numbers in batch_errors.items():
                error_count, first_rows = errors_by_cause.get(cause, (0, []))
                errors_by_cause[cause] = error_count + len(row_numbers), (first_rows + row_numbers)[:5]
        if not row_count:
            raise InputError(f"{file} has no rows to predict.")
        sink.flush()
    unpredicted = [
        f"{cause}, so there is no prediction for {format_count(error_count, 'row')}:"
        f" {'row' if error_count == 1 else 'rows'} {format_list(first_rows)}{', …' if error_count > 5 else ''}."
        for cause, (error_count, first_rows) in list(errors_by_cause.items())[:20]
    ]
    summary = (
        f"Wrote {format_count(row_count, 'row')}{f' to {output}' if output else ''}; {flagged_count:,} of the"
        f" predictions {'is' if flagged_count == 1 else 'are'} flagged as outside the training pattern."
    )
    return [*list(notices)[:20], *unpredicted, _describe_prediction_scale(model, prediction_options), summary]


def _describe_prediction_scale(model: Model, prediction_options: PredictionOptions) -> str:
    if model.event:
        return f"Predictions are the probability that {model.target} = {model.event}."
    if prediction_options.is_original_scale:
        return f"Predictions are the mean of {model.original_target}, from a model of {model.target}."
    hint = f" For {model.original_target} itself, pass --original-scale." if model.original_target else ""
    return f"Predictions are of {model.target}.{hint}"
