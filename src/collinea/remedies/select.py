"""Subset selection of whole variables, followed by an unpenalised refit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.moment_batch import MomentBatch
from collinea.errors import InputError, require_count
from collinea.options import parse_column_names
from collinea.remedies.base import FitResult, Remedy, Trait
from collinea.remedies.parameter import NO_HYPERPARAMETER, Hyperparameter, Setting, validate_setting
from collinea.remedies.penalised import build_unpenalised_mask
from collinea.remedies.refitting import refit_selected_columns
from collinea.solvers.stepwise import BestSubsets, find_best_subsets

DEFAULT_MAX_TERMS = 30
"""Default limit on the number of selected variables."""
FAMILYWISE_ERROR_RATE = 0.025
"""Probability that any variable with no effect is selected: half of the conventional 5%."""
_MAX_DEVIANCE_INCREASE, _MAX_EXPLAINED_DEVIANCE_LOSS = 0.02, 0.05
"""Limits on the deviance that a smaller subset may add and still be preferred.

The first is a fraction of the best subset's deviance (1% of its RMSE), and the second of the deviance it explains.
"""
_MAX_UNSCREENED_COLUMNS, _MIN_SCREENED_CANDIDATES = 300, 100
"""Above this column count, each round searches only the columns most correlated with the residuals (at least 100)."""
_MAX_ROUNDS = 8


@dataclass(frozen=True, repr=False)
class Select(Remedy):
    """The unpenalised fit on a short list of variables. A factor, or the powers of a column, is one variable.

    Each must pass a 2.5% test that allows for the number of candidates. With `k`, the list has that many instead.
    Variables in `keep` are always in, and are not counted.

    Args:
        k: The length of the list, or several lengths to tune on.
        keep: Variables that are always in.
        max_terms: In place of `k`: the greatest length.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.Select(max_terms=3))
        >>> model.inputs
        ['bmi', 'bp', 's5']
    """

    name = "select"
    title = "short list"
    traits = Trait.SELECTS_COLUMNS | Trait.SELECTS_WHOLE_VARIABLES

    k: Setting = None
    keep: Sequence[str] = ()
    max_terms: int | None = None

    def __post_init__(self) -> None:
        self._set_fields(k=validate_setting("k", self.k, lambda value: require_count("k", value, 0)))
        self._set_fields(keep=parse_column_names("keep", self.keep))
        if self.max_terms is not None:
            self._set_fields(max_terms=require_count("max_terms", self.max_terms))
            if self.k is not None:
                raise InputError("Give k, for a list of that length, or max_terms, for one no longer; not both.")

    @property
    def parameter(self) -> Hyperparameter:
        return NO_HYPERPARAMETER if self.k is None else Hyperparameter("k", self.k, is_count=True)

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        variable_by_column = moment_batch.layout.variable_first_column
        is_kept = np.isin(
            variable_by_column, variable_by_column[build_unpenalised_mask(moment_batch.layout, self.keep)]
        )
        max_size = max(self.max_terms or DEFAULT_MAX_TERMS, int(grid.max()))
        is_selected, has_converged = np.tile(is_kept, (len(moment_batch), 1)), np.zeros(len(moment_batch), dtype=bool)
        fits = refit_selected_columns(moment_batch, is_selected[:, None])[:, 0]
        selected_by_setting = is_selected[:, None].repeat(grid.shape[1], axis=1)
        is_screened = len(variable_by_column) > _MAX_UNSCREENED_COLUMNS
        for _ in range(_MAX_ROUNDS):
            # A NaN fit means that the subset separates the rows, so no other subset could do better.
            has_converged |= np.isnan(fits).any(axis=1)
            training_set_indices = np.flatnonzero(~has_converged)
            correlations = (
                _compute_residual_correlations(moment_batch, np.nan_to_num(fits))
                if is_screened
                else np.ones(is_selected.shape)
            )
            max_candidates = max(_MIN_SCREENED_CANDIDATES, 3 * max_size) if is_screened else len(variable_by_column)
            columns = [
                _select_candidates(variable_by_column, is_kept, is_selected[m], correlations[m], max_candidates)
                for m in training_set_indices
            ]
            grams = _compute_masked_grams(moment_batch, fits, training_set_indices, columns, is_kept)
            for m, candidate_columns, gram in zip(training_set_indices.tolist(), columns, grams):
                masks, subset_size = self._select_subsets(moment_batch, m, candidate_columns, gram, is_kept, max_size)
                has_converged[m] = np.array_equal(masks[subset_size], is_selected[m, candidate_columns])
                subset_sizes = subset_size if self.k is None else np.minimum(grid[m].astype(np.int64), len(masks) - 1)
                is_selected[m], selected_by_setting[m] = False, False
                is_selected[m, candidate_columns] = masks[subset_size]
                selected_by_setting[m][:, candidate_columns] = masks[subset_sizes]
            if has_converged.all() or not (is_screened or moment_batch.likelihood):
                break
            fits = refit_selected_columns(moment_batch, is_selected[:, None])[:, 0]
        return refit_selected_columns(moment_batch, selected_by_setting)

    def _select_subsets(
        self, moment_batch: MomentBatch, m: int, columns: IntArray, gram: FloatArray, is_kept: BoolArray, max_size: int
    ) -> tuple[BoolArray, int]:
        """Return the best subset of each size as masks over `columns`, and the size that the tests select.

        `m` is the training set's index, and `gram` covers `columns` and the target.
        """
        variable_by_column, kept_count = moment_batch.layout.variable_first_column, int(is_kept.sum())
        starts = np.append(
            kept_count + np.flatnonzero(np.diff(variable_by_column[columns[kept_count:]], prepend=-1)), len(columns)
        )
        candidate_count = np.count_nonzero((variable_by_column == np.arange(len(variable_by_column))) & ~is_kept)
        entry_penalties = _compute_entry_penalties(max(int(candidate_count), 1), int(np.diff(starts).max(initial=0)))
        has_known_dispersion = (
            moment_batch.likelihood is not None and moment_batch.likelihood.family.has_known_dispersion
        )
        noise_sd = moment_batch.known_noise_sd if has_known_dispersion else None
        subsets = find_best_subsets(
            gram, starts, entry_penalties, float(moment_batch.sample_size[m]), noise_sd, max_size
        )
        masks = subsets.is_selected[: np.isfinite(subsets.scores).sum()].repeat(np.diff(starts), axis=1)
        masks = np.pad(masks, ((0, 0), (kept_count, 0)), constant_values=True)
        return masks, _choose_subset_size(subsets, self.max_terms or DEFAULT_MAX_TERMS)

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return _SelectFitResult(self, moment_batch, grid)


class _SelectFitResult(FitResult):
    @property
    def degrees_of_freedom(self) -> FloatArray:
        return np.count_nonzero(self.reduced_slopes, axis=1).astype(np.float64)

    def _build_notes(self) -> list[str]:
        return ["The same rows chose these variables, so the coefficients have no valid intervals or p-values."]


@lru_cache(maxsize=64)
def _compute_entry_penalties(candidate_count: int, max_column_count: int) -> FloatArray:
    """Return the deviance reduction that a variable needs to enter, indexed by its number of columns.

    This is the Bonferroni-corrected χ² critical value, but at least the AIC penalty of 2 per column.
    """
    from scipy.special import chdtri

    column_counts = np.arange(1.0, max_column_count + 1)
    return np.append(0.0, np.maximum(chdtri(column_counts, FAMILYWISE_ERROR_RATE / candidate_count), 2 * column_counts))


def _choose_subset_size(subsets: BestSubsets, max_size: int) -> int:
    """Return the smallest size whose RSS is close enough to that of the best-scoring subset up to `max_size`."""
    relative_rss = subsets.relative_rss[: int(subsets.scores[: max_size + 1].argmin()) + 1]
    allowed_increase = min(
        _MAX_DEVIANCE_INCREASE * relative_rss[-1], _MAX_EXPLAINED_DEVIANCE_LOSS * (relative_rss[0] - relative_rss[-1])
    )
    return int(np.argmax(relative_rss <= relative_rss[-1] + max(allowed_increase, 0.0)))


def _compute_residual_correlations(moment_batch: MomentBatch, fits: FloatArray) -> FloatArray:
    """Return the magnitude of each column's correlation with the residuals, up to a factor per training set."""
    gradients = moment_batch.compute_gradient(fits)
    return np.abs(gradients) / np.where(
        moment_batch.inverse_scale != 0, moment_batch.inverse_scale * moment_batch.sd[:, :-1] + 1e-300, 1.0
    )


def _select_candidates(
    variable_by_column: IntArray,
    is_kept: BoolArray,
    is_selected: BoolArray,
    correlations: FloatArray,
    max_candidates: int,
) -> IntArray:
    """Return the kept columns followed by the candidates, grouped by variable with the largest variables first."""
    is_candidate = ~is_kept
    if max_candidates < len(variable_by_column):
        is_candidate &= is_selected | np.isin(
            variable_by_column,
            variable_by_column[np.argpartition(-correlations * ~is_selected, max_candidates)[:max_candidates]],
        )
    columns = np.flatnonzero(is_candidate)
    order = np.lexsort((variable_by_column[columns], -np.bincount(variable_by_column)[variable_by_column[columns]]))
    return np.append(np.flatnonzero(is_kept), columns[order])


def _compute_masked_grams(
    moment_batch: MomentBatch,
    fits: FloatArray,
    training_set_indices: IntArray,
    columns: list[IntArray],
    is_kept: BoolArray,
) -> list[FloatArray]:
    """Return the Gram matrix of each training set's `columns` and the target, with unusable columns zeroed."""
    grams = moment_batch.compute_subset_grams(fits, training_set_indices, columns)
    # A factor must not be selected because of one outlying row that has a level to itself.
    is_usable = (moment_batch.inverse_scale != 0) & ~(
        moment_batch.is_rare & moment_batch.layout.is_factor_column & ~is_kept
    )
    masks = (
        np.append(is_usable[m, candidate_columns], True) for m, candidate_columns in zip(training_set_indices, columns)
    )
    return [gram * np.outer(mask, mask) for gram, mask in zip(grams, masks)]
