"""Search for sparse linear relations among standardised columns.

The most redundant column is regressed on the others and removed, repeatedly, until no VIF is high. Each regression is
pruned to its significant terms. Relations that share a column can come out as mixtures, so each is then sparsified by
subtracting multiples of the others. Columns are identified by index throughout.
"""

import math
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, compute_r_factor
from collinea.core.column_elimination import iter_redundant_columns
from collinea.core.moment_batch import MomentBatch
from collinea.core.spectrum import compute_rank_tolerance

_MAX_SEARCHES = 100
_MAX_FORWARD_STEPS = 12
_MAX_SPARSIFIED_RELATIONS = 40
_MIN_RESIDUAL_INCREASE = 0.2
"""A term is kept if removing it raises the log of the residual variance by at least this much."""
# The next four trade sparsity against fit. They were tuned empirically on tables with known identities.
_MAX_PAIR_RESIDUAL_RATIO = 2.5
"""A single predictor replaces all others if its residual variance is within this factor of theirs."""
_CANCELLATION_RATIO_TOLERANCE = 0.3
"""Two relations cancel in the columns where the ratios of their coefficients agree to this relative tolerance."""
_MAX_RESIDUAL_GROWTH = 10
_MAX_EXPECTED_RESIDUAL_RATIO = 1.5
_MIN_RELATIVE_SLOPE = 1e-3
"""Fraction of the largest slope below which a term would not be visible in a printed equation."""
_MAX_LOG_TERM_THRESHOLD = 3.0
"""Caps the required residual reduction at e³. With few residual degrees of freedom, no term would be kept otherwise."""
_VARIANCE_TOLERANCE, _EXACT_RATIO_TOLERANCE = 1e-10, 1e-6
"""Generous bounds on the rounding error in a difference of variances, and in a ratio of exact coefficients."""


@dataclass(frozen=True)
class Relation:
    """`Z[:, columns] @ coefficients` is nearly zero, with mean square `residual_variance`. `coefficients[0]` is 1."""

    columns: IntArray
    coefficients: FloatArray
    residual_variance: float
    is_exact: bool


class _RelationSearch:
    """Regressions among the standardised columns of one training set, computed from a root of their covariance."""

    def __init__(self, moment_batch: MomentBatch, min_vif: float) -> None:
        spectrum = moment_batch.spectrum
        is_nonzero = spectrum.singular_values[0] > 0
        self.covariance_root = spectrum.basis[0, is_nonzero] * spectrum.singular_values[0, is_nonzero, None]
        self.variance = np.square(self.covariance_root).sum(axis=0)
        self.column_magnitudes = moment_batch.column_rms[0] * moment_batch.inverse_scale[0]
        self.max_singular_value = spectrum.singular_values[0, 0]
        self.degrees_of_freedom = float(moment_batch.sample_size[0]) - moment_batch.layout.has_intercept
        self.min_vif = min_vif
        self.layout, self.sd = moment_batch.layout, moment_batch.sd[0]

    def fit_relation(self, subject: int, others: IntArray, is_exact: bool) -> tuple[Relation, FloatArray]:
        """Regress `subject` on `others`. Return the relation, and the residual variance that removing each term would
        add.
        """
        k = len(others)
        r_factor = compute_r_factor(self.covariance_root[:, np.append(others, subject)])
        inverse = np.linalg.inv(r_factor[:k, :k])
        slopes = inverse @ r_factor[:k, k]
        residual_variance = float(np.square(r_factor[k:, k]).sum())
        relation = Relation(np.append(subject, others), np.append(1.0, -slopes), residual_variance, is_exact)
        return relation, slopes**2 / np.square(inverse).sum(axis=1)

    def compute_rounding_variance(self, columns: IntArray, coefficients: FloatArray) -> FloatArray:
        """Return the residual variance that rounding error alone could cause, for relations along the last axis."""
        unscaled_norm = np.linalg.norm(coefficients * self.column_magnitudes[columns], axis=-1)
        return (
            compute_rank_tolerance(
                unscaled_norm,
                self.max_singular_value * np.linalg.norm(coefficients, axis=-1),
                len(self.column_magnitudes),
            )
            ** 2
        )

    def find_exact_relations(self, subjects: list[int], is_independent: BoolArray) -> list[Relation]:
        """Express each of `subjects` exactly in those columns of the mask `is_independent` that it requires."""
        basis = np.flatnonzero(is_independent)
        if not subjects:
            return []
        q, r_factor = np.linalg.qr(self.covariance_root[:, basis])
        inverse = np.linalg.inv(r_factor)
        relations = []
        for subject, slopes in zip(subjects, (inverse @ (q.T @ self.covariance_root[:, subjects])).T):
            rounding_variance = self.compute_rounding_variance(np.append(subject, basis), np.append(1.0, slopes))
            is_required = slopes**2 > rounding_variance * np.square(inverse).sum(axis=1)
            if not is_required.any():  # the predictors can replace each other, so none is required individually
                is_required = np.abs(slopes) > _MIN_RELATIVE_SLOPE * np.abs(slopes).max()
            relations.append(self.fit_relation(subject, basis[is_required], True)[0])
        return relations

    def compute_term_threshold(self, term_count: int) -> float:
        """Return the factor by which a term must reduce the residual variance to be material and significant."""
        # The best of p irrelevant columns explains about 2·log p degrees of freedom, as in the risk inflation
        # criterion.
        chance_reduction = (2 * math.log(len(self.column_magnitudes)) + 4) / max(
            self.degrees_of_freedom - term_count, 1.0
        )
        return math.exp(min(max(_MIN_RESIDUAL_INCREASE, chance_reduction), _MAX_LOG_TERM_THRESHOLD))

    def prune_terms(self, subject: int, others: IntArray) -> Relation:
        """Regress `subject` on `others`, and remove insignificant terms by backward elimination."""
        relation, variance_increases = self.fit_relation(subject, others, False)
        max_variance = 2 * self.compute_term_threshold(len(others)) * relation.residual_variance
        while len(others) > 1 and relation.residual_variance + variance_increases.min() <= min(
            max_variance, self.compute_term_threshold(len(others)) * relation.residual_variance
        ):
            others = np.delete(others, variance_increases.argmin())
            relation, variance_increases = self.fit_relation(subject, others, False)
        return relation

    def run_forward_selection(
        self, subject: int, candidates: BoolArray, required: IntArray, target_variance: float
    ) -> Relation:
        """Start from `required`, and add `candidates` greedily until the residual is near `target_variance`. Then
        prune.
        """
        residual_root, chosen = self.covariance_root, list(required)
        if len(required):
            q = np.linalg.qr(self.covariance_root[:, required])[0]
            residual_root = residual_root - q @ (q.T @ residual_root)
        for _ in range(_MAX_FORWARD_STEPS):
            residual_variances = np.square(residual_root).sum(axis=0)
            is_usable = candidates & (residual_variances > 1e-24)
            is_usable[chosen] = False
            if (
                chosen and residual_variances[subject] <= target_variance * (1 + _MIN_RESIDUAL_INCREASE / 2)
            ) or not is_usable.any():
                break
            best_index = int(
                np.argmax(
                    np.where(
                        is_usable, (residual_root[:, subject] @ residual_root) ** 2 / (residual_variances + 1e-300), -1
                    )
                )
            )
            chosen.append(best_index)
            residual_root = residual_root - np.outer(
                residual_root[:, best_index],
                residual_root[:, best_index] @ residual_root / residual_variances[best_index],
            )
        return self._include_all_levels(self.prune_terms(subject, np.array(chosen)), candidates)

    def _include_all_levels(self, relation: Relation, candidates: BoolArray) -> Relation:
        """Refit `relation` with all candidate levels of each factor that has at least two levels in it.

        Which levels are significant depends on the reference level, so a subset would be arbitrary.
        """
        others, variable_first_column = relation.columns[1:], self.layout.variable_first_column
        factors = np.flatnonzero(np.bincount(variable_first_column[others[self.layout.is_factor_column[others]]]) > 1)
        expanded_indices = np.union1d(others, np.flatnonzero(candidates & np.isin(variable_first_column, factors)))
        return (
            self.fit_relation(int(relation.columns[0]), expanded_indices, False)[0]
            if len(expanded_indices) > len(others)
            else relation
        )

    def _find_high_vif_relation(
        self, subject: int, candidates: BoolArray, required: IntArray, target_variance: float
    ) -> list[Relation]:
        """Return a list with the forward-selected relation for `subject`, or an empty list if its VIF is too low."""
        relation = self.run_forward_selection(subject, candidates, required, target_variance)
        unbiased_variance = (
            relation.residual_variance
            * self.degrees_of_freedom
            / max(self.degrees_of_freedom - len(relation.columns) + 1, 1.0)
        )
        return [relation] if self._has_high_vif(subject, unbiased_variance) else []

    def find_level_relations(self, is_present: BoolArray) -> list[Relation]:
        """Return, for each factor, a relation for its most frequent level that other variables nearly determine.

        `is_present` masks the columns that remain after the redundant ones were removed.
        """
        is_level, variable_first_column = is_present & self.layout.is_factor_column, self.layout.variable_first_column
        relations: list[Relation] = []
        if not is_level.any() or len(set(variable_first_column[is_present])) < 2:
            return []
        residual_variances = np.full(len(is_present), np.inf)
        residual_variances[is_present] = 1 / np.square(
            np.linalg.inv(compute_r_factor(self.covariance_root[:, is_present]))
        ).sum(axis=1)
        residual_variances *= self.degrees_of_freedom / max(self.degrees_of_freedom - is_present.sum() + 1, 1.0)
        pending_factors = set(
            variable_first_column[is_level & (residual_variances * self.min_vif <= self.variance)].tolist()
        )
        for first_column in sorted(pending_factors, key=self.layout.columns.__getitem__)[:_MAX_SEARCHES]:
            if first_column in pending_factors:
                is_other_variable = is_present & (variable_first_column != first_column)
                level_indices = np.flatnonzero(is_level & (variable_first_column == first_column))
                # A cheap test rules out a level that is collinear only with the other levels of its factor.
                within_factor_variances = 1 / np.square(
                    np.linalg.inv(compute_r_factor(self.covariance_root[:, level_indices]))
                ).sum(axis=1)
                if len(
                    collinear_levels := level_indices[
                        residual_variances[level_indices] * self.min_vif <= within_factor_variances
                    ]
                ):
                    j = int(collinear_levels[self.sd[collinear_levels].argmax()])
                    relations += (
                        new_relations := self._find_high_vif_relation(
                            j, is_other_variable, level_indices[:0], residual_variances[j]
                        )
                    )
                    pending_factors -= {
                        int(k) for relation in new_relations for k in variable_first_column[relation.columns]
                    }
        return relations

    def find_near_relations(self, subjects: list[int], is_independent: BoolArray) -> list[Relation]:
        """Return the inexact relations of `subjects`, which are in the order of their removal."""
        if not subjects:
            return []
        # In reverse order of removal, each subject's regression on the columns before it is one column of the inverse.
        order = np.concatenate(
            [np.flatnonzero(is_independent & ~np.isin(np.arange(len(is_independent)), subjects)), subjects[::-1]]
        )
        inverse = np.linalg.inv(compute_r_factor(self.covariance_root[:, order]))
        precision = np.cumsum(np.square(inverse), axis=1)
        covariance = self.covariance_root[:, subjects].T @ self.covariance_root[:, order]
        relations, search_count = [], 0
        for step, subject in enumerate(subjects):
            order_index = len(order) - 1 - step
            present_indices, residual_variance = order[:order_index], 1 / inverse[order_index, order_index] ** 2
            target_variance = (
                residual_variance * self.degrees_of_freedom / max(self.degrees_of_freedom - order_index, 1.0)
            )
            explained = covariance[step, :order_index] ** 2 / self.variance[present_indices]
            best_index = int(explained.argmax())
            pair_variance = self.variance[subject] - explained[best_index]
            relative_increases = inverse[:order_index, order_index] ** 2 / precision[:order_index, order_index - 1]
            required = present_indices[1 + relative_increases > self.compute_term_threshold(order_index)]
            if _VARIANCE_TOLERANCE < pair_variance <= _MAX_PAIR_RESIDUAL_RATIO * target_variance and self._has_high_vif(
                subject, pair_variance
            ):
                slope = covariance[step, best_index] / self.variance[present_indices[best_index]]
                relations.append(
                    Relation(
                        np.array([subject, present_indices[best_index]]), np.array([1.0, -slope]), pair_variance, False
                    )
                )
            elif (search_count := search_count + 1) <= _MAX_SEARCHES:
                relations += self._find_high_vif_relation(
                    subject, np.isin(np.arange(len(is_independent)), present_indices), required, target_variance
                )
        return relations

    def _has_high_vif(self, subject: int, residual_variance: float) -> bool:
        return bool(residual_variance * self.min_vif <= self.variance[subject] * (1 + 1e-9))

    def eliminate_shared_terms(self, relation: Relation, other: Relation) -> Relation | None:
        """Return `relation` minus a multiple of `other` that cancels more columns than it adds, or None if there is
        none.
        """
        shared_columns, relation_indices, other_indices = np.intersect1d(
            relation.columns, other.columns, assume_unique=True, return_indices=True
        )
        if len(shared_columns) < 2 or (relation.is_exact and not other.is_exact):
            return None
        ratios = relation.coefficients[relation_indices] / other.coefficients[other_indices]
        is_similar = np.abs(ratios - ratios[:, None]) <= (
            _EXACT_RATIO_TOLERANCE if relation.is_exact else _CANCELLATION_RATIO_TOLERANCE
        ) * np.abs(ratios[:, None])
        best_index = int(is_similar.sum(axis=1).argmax())
        if is_similar[best_index].sum() <= len(other.columns) - len(shared_columns):
            return None
        if (
            not relation.is_exact
            and ratios[best_index] ** 2 * other.residual_variance > _MAX_RESIDUAL_GROWTH * relation.residual_variance
        ):
            return None  # subtracting a much looser relation would degrade the fit
        coefficients = np.zeros(len(self.column_magnitudes))
        coefficients[relation.columns] = relation.coefficients
        coefficients[other.columns] -= ratios[best_index] * other.coefficients
        columns = np.setdiff1d(np.union1d(relation.columns, other.columns), shared_columns[is_similar[best_index]])
        if len(columns) < 2:
            return None
        subject = int(columns[np.abs(coefficients[columns]).argmax()])
        others = columns[columns != subject]
        if len(others) > len(self.covariance_root) or np.linalg.matrix_rank(
            self.covariance_root[:, others], tol=1e-13
        ) < len(others):
            return None
        if relation.is_exact:
            reduced = self.fit_relation(subject, others, True)[0]
            return (
                reduced
                if reduced.residual_variance
                <= 4 * self.compute_rounding_variance(reduced.columns, reduced.coefficients)
                else None
            )
        reduced = self.prune_terms(subject, others)
        expected_variance = np.square(self.covariance_root @ coefficients).sum() / coefficients[subject] ** 2
        variance = reduced.residual_variance
        is_inexact = variance > self.compute_rounding_variance(reduced.columns, reduced.coefficients)
        is_new = is_inexact and set(reduced.columns) != set(other.columns)
        is_tight = variance <= _MAX_EXPECTED_RESIDUAL_RATIO * expected_variance and self._has_high_vif(
            subject, variance
        )
        return reduced if is_new and is_tight else None

    def sparsify_relations(self, relations: list[Relation]) -> list[Relation]:
        """Apply `eliminate_shared_terms` to pairs of overlapping relations until none changes."""
        relations, has_changed = list(relations), True
        while has_changed:
            has_changed = False
            column_sets = [set(relation.columns.tolist()) for relation in relations]
            for i in [i for i, columns in enumerate(column_sets) if len(columns) > 2][:_MAX_SPARSIFIED_RELATIONS]:
                overlapping = [
                    k for k, columns in enumerate(column_sets) if k != i and len(columns & column_sets[i]) > 1
                ]
                for k in overlapping[:_MAX_SPARSIFIED_RELATIONS]:
                    if (reduced := self.eliminate_shared_terms(relations[i], relations[k])) is not None:
                        relations[i], has_changed = reduced, True
        return relations


def find_relations(moment_batch: MomentBatch, min_vif: float) -> list[Relation]:
    """Return the relations with a VIF of at least `min_vif`, in standardised units, with the exact ones first.

    `moment_batch` must hold one training set and must not be wide.
    """
    moment_batch = moment_batch.to_standardised()
    is_active = moment_batch.inverse_scale[0] != 0
    if not is_active.any():
        return []
    subjects = [int(column[0]) for column in iter_redundant_columns(moment_batch, min_vif, np.zeros_like(is_active))]
    exact_count = int(is_active.sum() - moment_batch.spectrum.rank[0])
    is_independent = is_active & ~np.isin(np.arange(len(is_active)), subjects[:exact_count])
    search = _RelationSearch(moment_batch, min_vif)
    relations = search.find_exact_relations(subjects[:exact_count], is_independent) + search.find_near_relations(
        subjects[exact_count:], is_independent
    )
    return search.sparsify_relations(
        relations + search.find_level_relations(is_active & ~np.isin(np.arange(len(is_active)), subjects))
    )
