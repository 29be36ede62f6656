"""Encoding of a separate test table, on which a fit is scored."""

from dataclasses import replace
from typing import Any

import numpy as np

from collinea.core.rows import Rows, is_wide
from collinea.design.arrays import require_bounded
from collinea.design.design import Design
from collinea.design.encode import apply_response, read_target, read_weights
from collinea.design.encoder import Encoder
from collinea.design.level_types import apply_level_types
from collinea.design.new_data import encode_new_rows
from collinea.design.new_rows import build_read_options
from collinea.design.roles import Roles
from collinea.design.table_assembly import assemble_table
from collinea.errors import InputError
from collinea.formulas.terms import TermComponent
from collinea.io.read_options import ReadOptions
from collinea.ledger import LedgerEntry
from collinea.options import Options
from collinea.text import format_count


def encode_holdout_rows(test_data: Any, design: Design, roles: Roles, options: Options) -> tuple[Rows, LedgerEntry]:
    """Return the scorable rows of a table or a pair (X, y), and a ledger entry that accounts for the others.

    A row is scorable if it can be predicted, has a target value and has a positive weight.
    """

    data, target_values = test_data if isinstance(test_data, tuple) and len(test_data) == 2 else (test_data, None)
    read_options, target = build_read_options(design, ReadOptions.from_options(options)), roles.target
    table, resolved_options = assemble_table(data, Options(target=target_values), read_options, design.inputs)
    if target_values is not None:
        if target and target.kind == "expression":
            raise InputError(f"The target is {target.label}, so test must be a table that has its columns, not a pair.")
        has_labels = (
            target and target.kind == "factor" and not table.get_column(resolved_options.target).dtype.is_numeric()
        )
        target = (
            replace(target, source=resolved_options.target)
            if target and has_labels
            else TermComponent("number", resolved_options.target)
        )
    elif not isinstance(options.target, str) and (target is None or target.source not in table.columns):
        raise InputError("The target was given as values, so test must be a share or a pair (X, y).")
    new_rows, roles = encode_new_rows(table, design, read_options), replace(roles, target=target)
    table = apply_level_types(table, roles.level_types)
    encoder = Encoder(
        table, dict.fromkeys([*roles.list_predictor_columns(factors=False), *roles.numeric_response_inputs]), (), "drop"
    )
    encoder.require_matching_number_format(design)
    if design.na_values is None:
        encoder.compute_extremes().require_no_sentinels(list(encoder.numbers))
    encoder.evaluate_lags(filter(None, [target]), *design.time_and_group_columns, design.time_step)
    y = read_target(table, encoder, roles)
    require_bounded(y[:, None], ["the target"], table.row_numbers)
    weight = read_weights(table, options.weights) if isinstance(options.weights, str) else np.ones(len(y))
    is_scorable = ~new_rows.has_error & ~np.isnan(y) & (weight > 0)
    error_messages = [row_error.format_message(new_rows.row_numbers) for row_error in new_rows.row_errors]
    if not is_scorable.any():
        raise InputError(" ".join(["No row of the test table can be scored.", *error_messages]))
    text = " ".join(
        [
            f"The test table has {format_count(len(y), 'row')}, of which {is_scorable.sum():,} are scored.",
            *error_messages,
        ]
    )
    rows = Rows(
        new_rows.x[is_scorable],
        y[is_scorable],
        weight[is_scorable],
        is_wide(int(is_scorable.sum()), new_rows.x.shape[1]),
    )
    rows = apply_response(
        rows,
        design.response,
        None if new_rows.offset is None else new_rows.offset[is_scorable],
        roles.target_metadata.name,
    )
    rows = rows if new_rows.levels is None else replace(rows, levels=new_rows.levels[is_scorable])
    return rows, LedgerEntry("held out", text, rows=tuple(new_rows.row_numbers[~is_scorable].tolist()))
