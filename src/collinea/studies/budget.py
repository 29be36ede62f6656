"""How much resampling `analyze` does by default. It follows from the table, and never from the clock."""

from dataclasses import dataclass

from collinea.problem.base import Problem

MAX_RESAMPLING_COST = 1.2e11
"""In approximate multiply-adds: a few seconds on a laptop."""
_RESAMPLE_AND_REPEAT_COUNTS = ((500, 10), (200, 5), (100, 3), (100, 1), (50, 1))
_MIN_TALL_ROWS_PER_COLUMN = 50
"""From this ratio on, five folds overstate an error by under 0.2% more than ten do."""
_SEPARATION_COST_MULTIPLIER = 3
"""Fits beside a separation take about this many times as many Newton steps."""


@dataclass(frozen=True)
class ResamplingBudget:
    resamples: int
    repeats: int
    folds: int
    has_fixed_settings: bool
    """Whether resamples keep the settings that were tuned on all rows."""

    @property
    def is_reduced(self) -> bool:
        return self.resamples < _RESAMPLE_AND_REPEAT_COUNTS[0][0]


def choose_resampling_budget(problem: Problem, is_separated: bool = False) -> ResamplingBudget:
    """Return the largest numbers of resamples, repeats and folds whose estimated cost is within the limit."""
    affordable_fit_count = (
        MAX_RESAMPLING_COST / problem.estimated_operations / (_SEPARATION_COST_MULTIPLIER if is_separated else 1)
    )
    for resamples, repeats in _RESAMPLE_AND_REPEAT_COUNTS:
        if resamples + 10 * repeats <= affordable_fit_count:
            return ResamplingBudget(resamples, repeats, 10, has_fixed_settings=False)
    # Held at one setting, a resample costs about a tenth of a tuned fit.
    is_tall = problem.dataset.row_count >= _MIN_TALL_ROWS_PER_COLUMN * len(problem.dataset.layout.columns)
    folds = 10 if affordable_fit_count >= (16 if is_tall else 5) else 5
    return ResamplingBudget(
        100 if affordable_fit_count >= 30 else 50 if affordable_fit_count >= 5 else 20,
        1,
        folds,
        has_fixed_settings=True,
    )
