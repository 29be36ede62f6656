"""How much of the fit each variable accounts for, by Shapley's convention."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, convert_gram_to_correlations
from collinea.core.labels import group_indices_by_label, label_connected_components
from collinea.core.layout import Variable
from collinea.errors import InputError
from collinea.formulas.terms import compute_degrees
from collinea.parallel import Resumable, map_in_parallel, resumable_cached_property, split_into_chunks
from collinea.problem.base import Problem
from collinea.problem.correlations import Correlations
from collinea.remedies.least_squares import LeastSquares, solve_least_squares
from collinea.remedies.refitting import refit_selected_columns
from collinea.remedies.ridge import Ridge
from collinea.resampling.scheme import RandomStream, ResamplingScheme
from collinea.result import DataResult
from collinea.studies.hierarchy import AdmissibleSubsets, Hierarchy
from collinea.studies.shapley_values import ShapleyGame, ShapleyValues
from collinea.text import format_count

MAX_COLUMNS = 2000
_MAX_REFITTED_VARIABLES, _MAX_REFITTED_ROWS = 8, 3e6
"""Up to this many variables, and this many rows over all subsets, every subset gets its own likelihood fit."""
_STABILISING_PENALTY = 1e-2
"""A ridge penalty, to be divided by the sum of the weights, that keeps a separated fit finite."""
_EXPANSION_POINT_FRACTION = 0.5
"""The approximation is taken halfway from no slopes to the fit, since the subsets' own fits lie between them."""
_MIN_EXCHANGEABLE_CORRELATION, _MIN_NOTABLE_CHANCE_R2 = 0.7, 0.02
_MAX_RESAMPLE_COST = 2e7


class SamplingLimits(NamedTuple):
    """The target error of sampled shares, and the multiply-adds that sampling may take."""

    tolerance: float
    max_cost: float


@dataclass(frozen=True, eq=False)
class BootstrapShares:
    """The deviation of each share from its bootstrap mean, resamples × variables."""

    deviations: FloatArray


@dataclass(frozen=True, eq=False)
class LazyBootstrapShares(Resumable):
    """`BootstrapShares` that are computed on first use, since they cost many times the shares themselves."""

    problem: Problem
    game: ShapleyGame
    columns: IntArray
    resamples: int

    @resumable_cached_property
    def deviations(self) -> FloatArray:
        problem, draws = self.problem, int(np.clip(_MAX_RESAMPLE_COST / self.game.cost_per_draw, 1, 32))

        def compute_chunk_shares(chunk: slice) -> FloatArray:
            samples = problem.build_training_sets(
                ResamplingScheme.from_problem(problem).draw_bootstrap_counts(
                    np.arange(chunk.start, chunk.stop), RandomStream.RESAMPLE
                )
            )
            if problem.dataset.family.is_gaussian:  # these add up to R² as they are
                moment_batch = samples.moment_batch
                gram_matrices = _compute_correlation_matrices(
                    samples, moment_batch.mean, self.columns, moment_batch.sd[:, -1] > 0
                )
                return np.array(
                    [self.game.approximate_shares(correlation_matrix, draws) for correlation_matrix in gram_matrices]
                )[samples.can_be_fitted]
            shares = [
                _rescale_shares(self.game.approximate_shares(correlation_matrix, draws), r2)
                for correlation_matrix, r2 in _compute_quadratic_approximations(samples, self.columns)
            ]
            return np.array(shares)[samples.can_be_fitted]

        chunks = split_into_chunks(self.resamples, min(problem.compute_samples_per_chunk(), -(-self.resamples // 8)))
        shares = np.concatenate(list(map_in_parallel(compute_chunk_shares, chunks, "Resampling", problem.max_threads)))
        return shares - shares.mean(axis=0)

    def __reduce__(self) -> tuple[type[BootstrapShares], tuple[FloatArray]]:
        """Pickle the computed deviations, and not the rows."""
        return BootstrapShares, (self.deviations,)


@dataclass(frozen=True, repr=False, eq=False)
class Importance(DataResult):
    """Shapley shares of R², which is the share of the deviance that the unpenalised fit explains.

    A variable's share is what it adds to R², averaged over all the orders in which the variables could enter.
    A product or a power enters only after its lower-order terms, so the shares do not depend on a column's origin.

    Attributes:
        r2: What is shared out.
        share, interval, alone: By variable: its Shapley share, a 95% interval, and what it adds to all the rest.
        group_share, group_interval, group_alone: The same by group of substitutes.
        method, error, notes: How they were worked out.

    Example:
        >>> import collinea as cl
        >>> shares = cl.importance(cl.datasets.diabetes(), "target")
        >>> round(sum(shares.share.values()), 3), round(shares.r2, 3)
        (0.518, 0.518)
    """

    target: str
    r2: float
    share: dict[str, float]
    """By variable: any in focus, and then from the largest. They sum to `r2`."""
    alone: dict[str, float]
    """What each adds to all the others, except the products that it is part of."""
    group_alone: dict[tuple[str, ...], float]
    """The same for each group of substitutes. A variable that has none is a group of one."""
    error: float
    """Zero where the shares are exact. Otherwise, at 95%, a bound on their distance from those, as one vector."""
    method: str
    notes: tuple[str, ...]
    measure: str
    """The name of the quantity that R² is a fraction of."""
    resampling_unit: str
    absorbed_factors: tuple[str, ...]
    focus_variables: frozenset[str]
    """The variables that are in focus."""
    is_hierarchical: bool
    """Whether some variable is a product or a power that enters only after others."""
    _variable_names: tuple[str, ...]
    _bootstrap_shares: BootstrapShares | LazyBootstrapShares

    @property
    def group_share(self) -> dict[tuple[str, ...], float]:
        """The sum of its variables' shares."""
        return {group: sum(map(self.share.__getitem__, group)) for group in self.group_alone}

    @property
    def resamples(self) -> int:
        return len(self._bootstrap_shares.deviations)

    def _compute_interval(self, group: tuple[str, ...]) -> tuple[float, float]:
        deviations = self._bootstrap_shares.deviations[:, [self._variable_names.index(name) for name in group]].sum(
            axis=1
        )
        low, high = np.clip(sum(map(self.share.__getitem__, group)) + np.quantile(deviations, [0.025, 0.975]), 0, 1)
        return float(low), float(high)

    @resumable_cached_property
    def interval(self) -> dict[str, tuple[float, float]]:
        """A 95% bootstrap interval for each share. The resamples are drawn on first use."""
        return {name: self._compute_interval((name,)) for name in self.share}

    @resumable_cached_property
    def group_interval(self) -> dict[tuple[str, ...], tuple[float, float]]:
        return {group: self._compute_interval(group) for group in self.group_alone}

    def as_columns(self) -> Mapping[str, Any]:
        low, high = zip(*self.interval.values())
        return {"term": list(self.share), "share": list(self.share.values()), "low": low, "high": high} | {
            "alone": list(self.alone.values())
        }

    def as_fields(self) -> Mapping[str, Any]:
        groups = [
            {"terms": group, "share": share, "interval": self.group_interval[group], "alone": self.group_alone[group]}
            | {"share_of_r2": share / (self.r2 or 1.0)}
            for group, share in self.group_share.items()
        ]
        return self._get_fields("target family r2 share interval alone error method notes resamples ledger") | {
            "groups": groups,
            "share_of_r2": {name: share / (self.r2 or 1.0) for name, share in self.share.items()},
        }


def compute_importance(
    problem: Problem, resamples: int, group_correlation: float, sampling_limits: SamplingLimits
) -> Importance:
    """Compute the Shapley shares of R²: by refitting every subset if that is affordable, and otherwise from moments."""
    dataset, layout = problem.dataset, problem.dataset.layout
    if dataset.is_saturated or len(layout.columns) > MAX_COLUMNS:
        reason = (
            "any columns explain all of the target" if dataset.is_saturated else f"the limit is {MAX_COLUMNS:,} columns"
        )
        raise InputError(
            f"With {format_count(len(layout.columns), 'column')} and {format_count(dataset.row_count, 'row')}, "
            f"{reason}, so R² cannot be shared out. Choose fewer first, as with analyze's goal 'select'."
        )
    # Ordering by name keeps sampled shares the same, whatever the order of the columns.
    players = sorted(
        layout.get_variables(range(len(layout.columns))), key=lambda variable: (-len(variable.columns), variable.name)
    )
    columns = np.concatenate([variable.columns for variable in players])
    hierarchy = _build_hierarchy(problem, players)
    is_hierarchical = bool(hierarchy.is_constrained.any())
    column_offsets = np.cumsum([0, *(len(variable.columns) for variable in players)])
    game = ShapleyGame(
        column_offsets,
        problem.seed,
        _group_correlated_variables(problem, players, hierarchy, _MIN_EXCHANGEABLE_CORRELATION),
        hierarchy,
    )
    groups = _group_correlated_variables(problem, players, hierarchy, group_correlation)
    player_sets = [[player_index] for player_index in range(len(players))] + [
        group for group in groups if len(group) > 1
    ]
    subsets = None if dataset.family.is_gaussian else hierarchy.enumerate_subsets(2**_MAX_REFITTED_VARIABLES)
    subset_r2 = _compute_subset_r2(problem, players, subsets) if subsets else None
    if subsets and subset_r2 is not None:
        r2, shapley_values = float(subset_r2[-1]), ShapleyValues(subsets.weights @ subset_r2)
        unique_contributions = np.array(
            [_compute_unique_gain(subset_r2, subsets, hierarchy, variables) for variables in player_sets]
        )
    else:
        [(correlation_matrix, r2)] = _compute_quadratic_approximations(problem, columns)
        shapley_values = game.compute_shares(correlation_matrix, *sampling_limits)
        scale = r2 / (shapley_values.values.sum() or 1.0)
        shapley_values = shapley_values._replace(
            values=scale * shapley_values.values, error=scale * shapley_values.error
        )
        unique_contributions = scale * game.compute_unique_contributions(correlation_matrix, player_sets)

    names, focus_variables = (
        tuple(variable.name for variable in players),
        layout.get_variables(map(layout.find_column_index, layout.focus)),
    )
    order = sorted(
        range(len(names)),
        key=lambda player_index: (
            players[player_index] not in focus_variables,
            -round(float(shapley_values.values[player_index]), 12),
        ),
    )
    contribution_by_set = {
        frozenset(player_set): max(float(value), 0.0) for player_set, value in zip(player_sets, unique_contributions)
    }
    groups = sorted(
        (sorted(group, key=order.index) for group in groups), key=lambda group: -shapley_values.values[group].sum()
    )
    return Importance(
        f"{layout.target} = {event}" if (event := dataset.design.response.event) else layout.target,
        r2,
        {names[player_index]: max(float(shapley_values.values[player_index]), 0.0) for player_index in order},
        {names[player_index]: contribution_by_set[frozenset([player_index])] for player_index in order},
        {
            tuple(names[player_index] for player_index in group): contribution_by_set[frozenset(group)]
            for group in groups
        },
        shapley_values.error,
        _describe_method(problem, shapley_values, subset_r2 is not None, is_hierarchical),
        tuple(_iter_notes(problem, players)),
        _get_measure_name(problem),
        ResamplingScheme.from_problem(problem).unit_description,
        layout.absorbed,
        frozenset(variable.name for variable in focus_variables),
        is_hierarchical,
        names,
        LazyBootstrapShares(problem.copy_borrowed_rows(), game, columns, resamples),
        **dataset.provenance,
    )


def _build_hierarchy(problem: Problem, players: list[Variable]) -> Hierarchy:
    design, layout = problem.dataset.design, problem.dataset.layout
    return Hierarchy.from_degrees(
        [
            [compute_degrees(design.get_components(name)) for name in layout.get_names(player.columns)]
            for player in players
        ]
    )


def _group_correlated_variables(
    problem: Problem, players: list[Variable], hierarchy: Hierarchy, correlation: float
) -> list[list[int]]:
    """Return groups of indices into `players`, linked by columns that are correlated at `correlation` or more.

    Two factors that only share a level are not linked. Nor are products, whose correlations depend on the origins of
    their parts.
    """
    correlations = problem.dataset.correlations
    if hierarchy.has_predecessor.any():
        scaling = correlations.scaling.copy()
        for index in np.flatnonzero(hierarchy.has_predecessor):
            scaling[list(players[index].columns)] = 0.0
        correlations = Correlations(correlations.columns, correlations.factor, scaling)
    player_by_column = {
        j: player_index
        for player_index, variable in enumerate(players)
        for j in variable.columns
        if (variable.kind != "factor" or len(variable.columns) == 1) and not hierarchy.has_predecessor[player_index]
    }
    clusters = (
        [player_by_column[j] for j in cluster.tolist() if j in player_by_column]
        for cluster in correlations.find_clusters(correlation)
    )
    edges = np.array([(0, 0), *((cluster[0], player_index) for cluster in clusters for player_index in cluster)])
    return [group.tolist() for group in group_indices_by_label(label_connected_components(len(players), *edges.T))]


def _compute_subset_r2(problem: Problem, players: list[Variable], subsets: AdmissibleSubsets) -> FloatArray | None:
    """Return the fraction of the deviance that each subset explains; None if too costly, or if a fit is not finite."""
    dataset, membership = problem.dataset, subsets.membership
    cost_per_subset = dataset.row_count * (1 + len(dataset.layout.columns) / 20) * (30 if dataset.fixed_effects else 1)
    if len(membership) * cost_per_subset > _MAX_REFITTED_ROWS:
        return None
    column_masks = np.zeros((1, len(membership), len(dataset.layout.columns)), dtype=bool)
    for player_index, variable in enumerate(players):
        column_masks[0][:, variable.columns] = membership[:, player_index, None]
    losses = problem.compute_losses(problem, [refit_selected_columns(problem.moment_batch, column_masks)])[0][0]
    return None if np.isnan(losses).any() else 1 - losses / losses[0]


def _compute_unique_gain(
    subset_r2: FloatArray, subsets: AdmissibleSubsets, hierarchy: Hierarchy, variables: list[int]
) -> float:
    """Return the R² that `variables` add to all that can enter before them."""
    baseline = hierarchy.find_baseline(variables)
    extended = baseline.copy()
    extended[variables] = True
    return float(subset_r2[subsets.find_index(extended)] - subset_r2[subsets.find_index(baseline)])


def _compute_quadratic_approximations(samples: Problem, columns: IntArray) -> list[tuple[FloatArray, float]]:
    """Return, for each training set, the correlation matrix of a least-squares approximation to its fit, and its R²."""
    moment_batch = samples.moment_batch
    if samples.dataset.family.is_gaussian:
        spectrum = moment_batch.to_standardised().spectrum
        fits = spectrum.compute_coefficients(spectrum.least_squares_coordinates[:, None])
        null_losses = moment_batch.moments.sum_of_squares[:, -1]
    else:
        standardised_batch = replace(moment_batch, layout=replace(moment_batch.layout, focus=())).to_standardised()
        # Any penalty would make the fit depend on the origins of the columns in products and powers.
        fits = solve_least_squares(standardised_batch)[:, None]
        if (is_separated := np.isnan(fits).any(axis=2, keepdims=True)).any():
            penalised = np.nan_to_num(
                Ridge().solve_path(standardised_batch, _STABILISING_PENALTY / samples.weight_sum[:, None])
            )
            fits = np.where(is_separated, penalised, fits)
        null_losses = samples.compute_null_losses(samples)
    r2 = 1 - samples.compute_losses(samples, [fits])[0][:, 0] / np.where(null_losses > 0, null_losses, np.inf)
    expansion_points = fits[:, 0] * _EXPANSION_POINT_FRACTION + (1 - _EXPANSION_POINT_FRACTION) * np.nan_to_num(
        samples.compute_null_parameters()[:, : fits.shape[2]]
    )
    return list(zip(_compute_correlation_matrices(samples, expansion_points, columns, null_losses > 0), r2.tolist()))


def _compute_correlation_matrices(
    samples: Problem, fits: FloatArray, columns: IntArray, target_varies: BoolArray
) -> list[FloatArray]:
    """Return each training set's correlations of `columns` and the working response, weighted as at `fits`."""
    moment_batch = samples.moment_batch
    used_masks = np.column_stack([moment_batch.inverse_scale[:, columns] != 0, target_varies])
    gram_matrices = moment_batch.compute_subset_grams(fits, np.arange(len(moment_batch)), [columns] * len(moment_batch))
    return [
        convert_gram_to_correlations(gram * is_used * is_used[:, None])
        for gram, is_used in zip(gram_matrices, used_masks)
    ]


def _rescale_shares(shares: FloatArray, r2: float) -> FloatArray:
    return shares * (r2 / (shares.sum() or 1.0))


def _get_measure_name(problem: Problem) -> str:
    if not problem.dataset.family.is_gaussian:
        return "deviance"
    return (
        "variance"
        if problem.dataset.layout.has_intercept or problem.dataset.fixed_effects
        else "uncentred sum of squares"
    )


def _iter_notes(problem: Problem, players: list[Variable]) -> Iterator[str]:
    """Yield the caveats on separation and on chance shares. The first of `players` has the most columns."""
    dataset, largest = problem.dataset, players[0]
    separation = (
        None if dataset.family.is_gaussian else problem.finalize_fit(problem.describe_fit(LeastSquares())).separation
    )
    if separation and separation.divergent_directions.any():
        description = separation.format_description(dataset.layout, dataset.family, dataset.row_count)
        yield f"{description} So the shares are only rough."
    if (
        chance_r2 := len(largest.columns) / max(dataset.sample_size - dataset.nuisance_df, 1)
    ) >= _MIN_NOTABLE_CHANCE_R2:
        subject = f"{largest.name}, with its {len(largest.columns):,} columns," if largest.columns[1:] else "a variable"
        yield (
            f"With so few rows, {subject} would get up to about {100 * chance_r2:.0f} points by chance, even with no "
            "effect. The intervals do not allow for that."
        )


def _describe_method(problem: Problem, shapley_values: ShapleyValues, is_refitted: bool, is_hierarchical: bool) -> str:
    orders = (
        f"{shapley_values.permutation_count:,} random orders, to within {shapley_values.error:.1g}"
        if shapley_values.permutation_count
        else "all orders"
    )
    text = f"A share is what a variable adds to R², averaged over {orders}."
    if is_hierarchical:
        text += " A product enters only after its lower-order terms."
    if problem.dataset.family.is_gaussian:
        return text
    if is_refitted:
        return f"{text} R² is the share of the deviance that is explained, and every subset was fitted."
    return (
        f"{text} R² is the share of the deviance that is explained. It is divided as a weighted least-squares "
        "approximation divides its own."
    )
