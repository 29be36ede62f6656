"""The test set, which takes part in no choice and is scored once."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray
from collinea.errors import InputError, require_number
from collinea.ledger import LedgerEntry
from collinea.limits import MIN_ROWS
from collinea.options import Options
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.resampling.scheme import ResamplingScheme
from collinea.text import format_percent


def split_test_set(problem: Problem, test: Any, options: Options) -> tuple[Dataset, Problem]:
    """Return the training dataset and the test set.

    `test` is a second table, or the fraction of rows to hold out: at random, as whole groups, or the latest times.
    """
    dataset = problem.dataset
    if not isinstance(test, Real):
        from collinea.design.holdout_table import encode_holdout_rows
        from collinea.design.roles import Roles

        roles = dataset.roles or Roles(dataset.layout.columns, None, None, True, ())
        rows, entry = encode_holdout_rows(test, dataset.design, roles, options)
        return dataset.with_ledger_entry(entry), problem.build_test_set_from_rows(rows)
    test_fraction = require_number("test", test, 0, 1, strict=True)
    weight_sums = (
        problem.sampling_design.weight_sum if dataset.has_frequency_weights else problem.sampling_design.rows_per_unit
    )
    train_mask, test_mask = _compute_train_test_masks(problem, test_fraction)
    if not test_mask.any() or train_mask.sum() < MIN_ROWS:
        raise InputError(f"test={test_fraction:g} leaves too few rows on one side. Choose another share.")
    if not all(class_weights[train_mask].any() for class_weights in problem.sampling_design.class_weight_sums or ()):
        raise InputError(
            f"test={test_fraction:g} leaves the training rows with only one outcome. Choose a smaller share."
        )
    description = "the latest times" if dataset.has_time else "whole groups" if dataset.is_grouped else "at random"
    if problem.sampling_design.class_weight_sums and not dataset.has_time:
        description += ", by outcome"
    test_percent = format_percent(weight_sums[test_mask].sum() / weight_sums.sum())
    text = f"Held out {test_percent} of the rows ({description}) as a test set."
    if unused_weight := weight_sums[~train_mask & ~test_mask].sum():
        unused_percent = format_percent(unused_weight / weight_sums.sum())
        text += f" Another {unused_percent}, which share a group or a time with them, are not used."
    training_dataset = dataset.select_units(np.flatnonzero(train_mask))
    row_numbers = tuple(dict.fromkeys(problem.sampling_design.get_row_numbers(~train_mask)))
    entry = LedgerEntry(
        "held out", text, (), row_numbers, len(row_numbers) or dataset.row_count - training_dataset.row_count
    )
    test_set = problem.build_test_sets(test_mask[None].astype(np.float64))
    return replace(training_dataset, ledger_entries=(*dataset.ledger_entries, entry)), test_set


def _compute_train_test_masks(problem: Problem, test_fraction: float) -> tuple[BoolArray, BoolArray]:
    """Return masks of the sampling units. In a panel, a unit that meets only one criterion is in neither."""
    criteria, sampling_design = [], problem.sampling_design
    if (periods := sampling_design.periods) is not None:
        weight_sums = np.bincount(
            periods.expand_to_sampling_units(np.arange(len(periods))[None])[0], sampling_design.weight_sum
        )
        criteria.append(
            periods.expand_to_sampling_units(
                (np.cumsum(weight_sums) - weight_sums / 2 > (1 - test_fraction) * weight_sums.sum())[None]
            )[0]
        )
    if periods is None or problem.dataset.is_grouped:
        criteria.append(ResamplingScheme.from_problem(problem).draw_holdout_mask(test_fraction))
    return ~np.any(criteria, axis=0), np.all(criteria, axis=0)
