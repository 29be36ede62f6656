"""Conversion of relations into dependencies: the choice of subject, the exactness and the kind of each equation."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from collinea.core.arrays import FloatArray, compute_r_factor, compute_thin_svd, invert_nonzero
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.core.rowspace import UNIT_LEVERAGE_TOLERANCE, RowSpace, compute_leverage
from collinea.core.spectrum import ROUNDING_TOLERANCE
from collinea.diagnosis.dependency import Dependency, DependencyKind
from collinea.diagnosis.measures import HIGH_VIF
from collinea.diagnosis.powers import mark_uncentred_products
from collinea.diagnosis.relations import Relation, find_relations
from collinea.inference.scores import ScoreTransform
from collinea.problem.dataset import Dataset
from collinea.remedies.least_squares import build_least_squares_smoother

_MIN_IDENTITY_VIF = 200.0
"""Below this VIF a residual is too large for rounding error: values would be rounded to a quarter of their sd."""
_TRIMMING_ROUNDS, _MAX_SEARCH_COST = 3, 2e9
_MAX_EXCEPTION_ROWS = 30
"""An identity may fail in at most this many rows, 1/20 of all rows, and 1/4 of those whose subject is off its median.
"""
_MIN_DISTINCT_VALUES = 10
"""Columns with fewer distinct values, such as codes and ratings, often agree in most rows without being duplicates."""
_MIN_VIOLATION_RATIO = 2.0
"""Multiple of the tolerance that every exception must reach. Smaller residuals are the tail of a near dependency."""
_MIN_TERM_TO_RESIDUAL_RATIO = 5.0
"""Omitting any term of an identity multiplies the residual by at least this. In a close fit, some term adds little."""
_MAX_ROUNDING_ERROR_STEPS = 0.75
"""Rounding error per term, in steps: at most 0.5, plus a margin for error in the fitted coefficients."""
_MAX_ROUNDING_SD_RATIO = 1.4
"""Multiple of the sd of uniform rounding errors, step/√12. It allows about twice their variance."""
_UNIT_MULTIPLE_TOLERANCE = 0.1
_ROUNDING_STEP_TOLERANCE = 1e-3
_MAX_INTEGER_ROUNDING_STEP, _MAX_ROUNDING_STEP = 0.1, 0.25
"""In standard deviations. Values on a coarser grid are counts or codes, not rounded measurements."""
_FLOAT32_EPSILON, _MAX_FLOAT32_STEP = 2.0**-23, 1e-3
"""A column on no decimal grid may have been computed in float32, unless that step exceeds this fraction of its sd."""
_ASSUMED_RANGE_IN_SDS = 3.0
_NEGLIGIBLE_CONTRIBUTION = 1e-4
"""In the subject's standard deviations. A term this small is of rounding size, whatever the columns' steps."""


def is_identity_search_cheap(dataset: Dataset) -> bool:
    """Return whether the search for identities that are masked by outlying rows takes under about a second."""
    return dataset.row_count * int(dataset.moment_batch.rank[0]) ** 2 < _MAX_SEARCH_COST


def find_dependencies(
    input_batch: MomentBatch, dataset: Dataset | None = None, search_trimmed_rows: bool = False
) -> list[Dependency]:
    """Return the linear dependencies among the columns of `input_batch`, from the tightest, with constant columns last.

    If `dataset` is given, its rows are used to verify and classify the dependencies. With `search_trimmed_rows`,
    identities are also sought after removing the high-leverage rows, which could mask them.
    """
    moment_batch = input_batch.centre_if_implicit_intercept()
    layout, sample = moment_batch.layout, dataset.get_sample() if dataset else None
    dependencies = _extract_dependencies(
        moment_batch, HIGH_VIF, sample, dataset.unabsorbed.get_sample() if dataset else None
    )
    if dataset and sample is not None:
        # Absorbing effects spreads one row's error over all rows of its levels, so trimming would not remove it.
        masked_identities = (
            _find_identities(_trim_high_leverage_rows(sample, layout), layout)
            if search_trimmed_rows and not dataset.fixed_effects
            else []
        )
        for candidate in masked_identities:
            if (dependency := _verify_on_all_rows(candidate, dataset, sample, dependencies)) is not None:
                column_set = set(dependency.columns)
                dependencies = [
                    d
                    for d in dependencies
                    if d.is_identity or not (column_set <= set(d.columns) or column_set >= set(d.columns))
                ]
                dependencies.append(dependency)
        dependencies = mark_uncentred_products(
            [replace(d, kind=classify_dependency(d, moment_batch, sample.x)) for d in dependencies], dataset, layout
        )
    else:
        dependencies = [replace(d, kind=classify_dependency(d, moment_batch, None)) for d in dependencies]
    if moment_batch is not input_batch:  # columns that sum to an implicit intercept are not a dependency
        estimable = RowSpace.from_moment_batch(input_batch).compute_estimable_mask()
        dependencies = [d for d in dependencies if not (d.exact and estimable[layout.index_by_name[d.subject]])]
    for name in layout.get_names(np.flatnonzero(input_batch.inverse_scale[0] == 0)):
        value, rms = (
            float(statistic[0, layout.index_by_name[name]])
            for statistic in (moment_batch.mean, moment_batch.column_rms)
        )
        dependencies.append(
            Dependency((name,), name, {}, value, 1.0, 0.0, "exactly", "constant", 1e-9 * rms, mean=(value,))
        )
    if layout.absorbed:
        dependencies = [
            replace(d, constant=0.0, mean=(0.0,) * len(d.mean), within=layout.absorbed) for d in dependencies
        ]
    return sorted(
        dependencies,
        key=lambda d: (d.kind == "constant", not d.exact, not d.is_identity, -round(d.r2, 12), d.subject.casefold()),
    )


def _extract_dependencies(
    moment_batch: MomentBatch, min_vif: float, sample: Rows | None, unabsorbed_sample: Rows | None
) -> list[Dependency]:
    """Return a dependency in the original units for each relation with a VIF of at least `min_vif`.

    `unabsorbed_sample` is `sample` before any effects were absorbed, which shows how its values were rounded.
    """
    standardised = moment_batch.to_standardised()
    spectrum, layout = standardised.spectrum, moment_batch.layout
    covariance_root = (
        spectrum.basis[0] * spectrum.singular_values[0, :, None] * invert_nonzero(standardised.inverse_scale[0])
    )
    dependencies = []
    for relation in find_relations(moment_batch, min_vif):
        column_indices = np.sort(relation.columns)
        mean = moment_batch.moments.mean[0, column_indices]
        factor = compute_r_factor(covariance_root[:, column_indices])
        dependency = Dependency.from_regression(
            layout.get_names(column_indices), _choose_subject(relation, layout, False), mean, factor
        )
        if not relation.is_exact:
            dependency = _drop_rounding_terms(dependency, sample, unabsorbed_sample, layout)
            is_kept = np.isin(relation.columns, [layout.index_by_name[name] for name in dependency.columns])
            relation = replace(relation, columns=relation.columns[is_kept], coefficients=relation.coefficients[is_kept])
        rounding_tolerance = (
            None if relation.is_exact else _compute_rounding_tolerance(dependency, sample, unabsorbed_sample, layout)
        )
        if relation.is_exact or rounding_tolerance is not None:
            magnitude = (
                np.abs(relation.coefficients)
                @ (moment_batch.column_rms[0] * standardised.inverse_scale[0])[relation.columns]
            )
            sd = 1 / standardised.inverse_scale[0, layout.index_by_name[dependency.subject]]
            tolerance = rounding_tolerance or sd * (1e-6 + 8 * ROUNDING_TOLERANCE * magnitude)
            dependency = replace(
                dependency, holds="exactly" if relation.is_exact else "to rounding", tolerance=float(tolerance)
            )
            dependency = dependency.solved_for(_choose_subject(relation, layout, True))
        dependencies.append(replace(dependency, r2=1.0) if relation.is_exact else dependency)
    return dependencies


def _choose_subject(relation: Relation, layout: Layout, is_identity: bool) -> str:
    """Return the column for the left-hand side of the equation.

    In an identity, that is the total of the other columns, if there is one. Otherwise it is the most redundant column,
    preferably not a factor level, with ties going to the later name.
    """
    names, is_positive = layout.get_names(relation.columns), relation.coefficients > 0
    if is_identity and len(names) > 2 and is_positive.sum() in (1, len(names) - 1):
        return names[int(np.argmax(is_positive == (is_positive.sum() == 1)))]
    weight = np.ones(2) if len(names) == 2 else np.abs(relation.coefficients)
    weight = np.round(weight / weight.max(), 6)
    return max(zip(~layout.is_factor_column[relation.columns] & (weight >= 0.5), weight, names))[2]


def _drop_rounding_terms(
    dependency: Dependency, sample: Rows | None, unabsorbed_sample: Rows | None, layout: Layout
) -> Dependency:
    """Remove the variables that explain only a residual of rounding size.

    The search keeps every term that cuts the residual by some factor, however small the residual already is.
    """
    while dependency.r2 >= 1 - 1 / _MIN_IDENTITY_VIF and (weakest := _find_weakest_variable(dependency, layout)):
        names, contribution = weakest
        subject_sd = np.linalg.norm(
            np.array(dependency.covariance_root)[:, dependency.columns.index(dependency.subject)]
        )
        is_negligible = contribution <= _NEGLIGIBLE_CONTRIBUTION * subject_sd
        if not is_negligible and contribution > subject_sd / math.sqrt(_MIN_IDENTITY_VIF):
            break
        reduced = dependency.refit_without(names)
        if not is_negligible:
            rounding_tolerance = _compute_rounding_tolerance(reduced, sample, unabsorbed_sample, layout)
            if rounding_tolerance is None or contribution > rounding_tolerance:
                break
        dependency = reduced
    return dependency


def _find_weakest_variable(dependency: Dependency, layout: Layout) -> tuple[list[str], float] | None:
    """Return the columns of the removable variable whose terms have the least sd together, and that sd.

    The only variable on the right is not removable, and neither is a part of a total, however small.
    """
    factor = dict(zip(dependency.columns, np.transpose(dependency.covariance_root)))
    names_by_variable: dict[int, list[str]] = {}
    for name in dependency.multiples:
        index = layout.index_by_name[name]
        names_by_variable.setdefault(
            int(layout.variable_first_column[index]) if layout.is_factor_column[index] else index, []
        ).append(name)
    if len(names_by_variable) < 2:
        return None
    candidates = [
        (names, float(np.linalg.norm(sum(dependency.multiples[name] * factor[name] for name in names))))
        for names in names_by_variable.values()
        if not all(abs(abs(dependency.multiples[name]) - 1) < _UNIT_MULTIPLE_TOLERANCE for name in names)
    ]
    return min(candidates, key=lambda candidate: candidate[1], default=None)


def _compute_rounding_tolerance(
    dependency: Dependency, sample: Rows | None, unabsorbed_sample: Rows | None, layout: Layout
) -> float | None:
    """Return the largest residual that rounding of the columns could cause, or None if the residuals are larger."""
    if dependency.r2 < 1 - 1 / _MIN_IDENTITY_VIF:
        return None
    if sample is None or unabsorbed_sample is None:
        column_steps = _estimate_float32_steps(dependency)
    else:
        column_steps = {
            name: _infer_rounding_step(unabsorbed_sample.x[:, layout.index_by_name[name]])
            for name in dependency.columns
        }
    coefficients = {dependency.subject: 1.0} | dependency.multiples
    steps = np.array([abs(coefficient) * column_steps[name] for name, coefficient in coefficients.items()])
    rounding_tolerance = _MAX_ROUNDING_ERROR_STEPS * float(steps.sum())
    if dependency.residual_sd > _MAX_ROUNDING_SD_RATIO * np.sqrt(np.square(steps).sum() / 12):
        return None
    is_within = (
        sample is None
        or np.abs(dependency.compute_residuals(sample.x, layout.index_by_name)).max() <= rounding_tolerance
    )
    return rounding_tolerance if is_within and _is_plausible_identity(dependency) else None


def _estimate_float32_steps(dependency: Dependency) -> dict[str, float]:
    """Return each column's float32 rounding step from its moments, for use without rows. Decimal steps need rows."""
    sds = np.linalg.norm(dependency.covariance_root, axis=0)
    steps = _FLOAT32_EPSILON * (np.abs(dependency.mean) + _ASSUMED_RANGE_IN_SDS * sds)
    return dict(zip(dependency.columns, np.where(steps <= _MAX_FLOAT32_STEP * sds, steps, 0.0)))


def _is_plausible_identity(dependency: Dependency) -> bool:
    """Return whether every term is essential, or all coefficients are about ±1.

    Enough smooth or correlated columns can reproduce another to its last digit without a definition behind it.
    """
    predictor_root = np.array(dependency.covariance_root)[
        :, [name != dependency.subject for name in dependency.columns]
    ]
    partial_sd = 1 / np.linalg.norm(np.linalg.pinv(predictor_root, rcond=1e-15), axis=1)
    magnitudes = np.abs(list(dependency.multiples.values()))
    threshold = _MIN_TERM_TO_RESIDUAL_RATIO * dependency.residual_sd
    deviations = np.abs(magnitudes - 1)
    is_unit_term = (deviations < _UNIT_MULTIPLE_TOLERANCE) & (deviations * partial_sd < dependency.residual_sd)
    return bool((magnitudes * partial_sd > threshold).all() or is_unit_term.all())


def _infer_rounding_step(values: FloatArray) -> float:
    """Return the step to which `values` appear to be rounded, or 0 for coarse values such as counts and codes."""
    values = values[:: max(1, len(values) // 500)]
    max_magnitude, sd = np.abs(values).max(), values.std()
    if not sd:
        return 0.0
    for step in 10.0 ** np.arange(np.ceil(np.log10(sd)), np.log10(max_magnitude) - 12, -1):
        if (np.abs(values / step - np.round(values / step)) < _ROUNDING_STEP_TOLERANCE).all():
            return 0.0 if step > sd * (_MAX_INTEGER_ROUNDING_STEP if step >= 1 else _MAX_ROUNDING_STEP) else float(step)
    # No decimal grid fits, so assume float32 precision (seven digits) or a fixed number of significant digits.
    mantissas = values / 10.0 ** np.floor(np.log10(np.abs(values) + (values == 0)))
    digits = next(
        (
            d
            for d in range(3, 12)
            if (np.abs(mantissas * 10**d - np.round(mantissas * 10**d)) < _ROUNDING_STEP_TOLERANCE).all()
        ),
        12,
    )
    float32_step = max_magnitude * _FLOAT32_EPSILON
    may_be_float32 = float32_step <= _MAX_FLOAT32_STEP * sd or (values.astype(np.float32) == values).all()
    return float(max(max_magnitude * 10.0**-digits, float32_step if may_be_float32 else 0.0))


def _build_scaled_moments(rows: Rows, layout: Layout) -> MomentBatch:
    return MomentBatch.from_statistics(rows.compute_statistics(), replace(layout, is_scaled=True))


def _trim_high_leverage_rows(rows: Rows, layout: Layout) -> Rows:
    """Return `rows` without those of the highest leverage, which are removed in several rounds.

    A row that alone violates an identity is the only one in its direction, which gives it the highest leverage.
    """
    rows_per_round, moment_batch = int(np.clip(len(rows) // 20, 1, 10)), _build_scaled_moments(rows, layout)
    score_transform = ScoreTransform(
        build_least_squares_smoother(moment_batch).compute_directions(),
        moment_batch.moments.mean[0],
        layout.has_intercept,
    )
    scores = score_transform.compute_scores_and_residuals(rows, np.zeros(rows.width - 1))[0]
    scores *= np.sqrt(rows.weight / moment_batch.weight_sum)[:, None]
    kept_indices = np.arange(len(rows))
    for _ in range(min(_TRIMMING_ROUNDS, (len(rows) - rows.width - 3) // rows_per_round)):
        kept_indices, removed_indices = np.split(
            kept_indices[np.argsort(compute_leverage(scores, 1.0)[kept_indices], kind="stable")], [-rows_per_round]
        )
        # Make the scores of the remaining rows orthonormal again, dropping directions that only the removed rows had.
        _, singular_values, basis = compute_thin_svd(scores[removed_indices])
        remaining_variance = 1 - singular_values**2
        scores += (
            scores
            @ basis.T
            * (1 / np.sqrt(np.where(remaining_variance > UNIT_LEVERAGE_TOLERANCE, remaining_variance, np.inf)) - 1)
            @ basis
        )
    return rows.take_rows(np.sort(kept_indices))


def _find_identities(rows: Rows, layout: Layout) -> list[Dependency]:
    if len(rows) < rows.width + 3:
        return []
    return [
        d
        for d in _extract_dependencies(_build_scaled_moments(rows, layout), _MIN_IDENTITY_VIF, rows, rows)
        if d.is_identity
    ]


def _find_violations(dependency: Dependency, layout: Layout, batch: Rows) -> tuple[list[int], float, float]:
    """Return the violating row numbers (truncated), the weighted residual sum of squares and the smallest violation."""
    abs_residuals = np.abs(dependency.compute_residuals(batch.x, layout.index_by_name))
    is_violation = abs_residuals > dependency.tolerance
    row_numbers = batch.row_numbers[is_violation][: _MAX_EXCEPTION_ROWS + 1].tolist()
    return row_numbers, float(batch.weight @ abs_residuals**2), float(abs_residuals[is_violation].min(initial=np.inf))


def _verify_on_all_rows(
    candidate: Dependency, dataset: Dataset, sample: Rows, known_dependencies: list[Dependency]
) -> Dependency | None:
    """Return `candidate` as an identity that holds "in most rows", or None if the full dataset refutes that."""
    layout = dataset.layout
    # An identity that holds in every row already explains a subset of its terms that holds in most rows.
    if set(candidate.columns) <= {name for d in known_dependencies if d.is_identity for name in d.columns}:
        return None
    subject_values = sample.x[:, layout.index_by_name[candidate.subject]]
    if len(np.unique(subject_values)) < min(_MIN_DISTINCT_VALUES, len(subject_values) // 2):
        return None
    violating_rows, sums_of_squares, min_violations = zip(
        *dataset.scan_batches(partial(_find_violations, candidate, layout))
    )
    exceptions = tuple(row for batch in violating_rows for row in batch)
    # Sparse columns agree in most rows merely by being zero there.
    informative_row_count = np.mean(subject_values != np.median(subject_values)) * dataset.row_count
    if (
        len(exceptions) > max(1, min(_MAX_EXCEPTION_ROWS, dataset.row_count // 20))
        or len(exceptions) > informative_row_count / 4
    ):
        return None
    if not exceptions or min(min_violations) < _MIN_VIOLATION_RATIO * candidate.tolerance:
        return None
    r2 = max(
        0.0, 1 - sum(sums_of_squares) / dataset.weight_sum / dataset.sd[layout.index_by_name[candidate.subject]] ** 2
    )
    return replace(candidate, holds="in most rows", exceptions=exceptions, r2=float(r2))


def classify_dependency(dependency: Dependency, moment_batch: MomentBatch, x: FloatArray | None) -> DependencyKind:
    """Return the kind of an identity, or "" if it has no recognised form. `x` holds sample rows, if available."""
    if not dependency.is_identity or moment_batch.layout.absorbed:
        return ""
    multiples, constant = dependency.round_coefficients()
    column_indices = [moment_batch.layout.index_by_name[name] for name in dependency.columns]
    mean = moment_batch.mean[0, column_indices]
    if set(multiples.values()) == {-1.0}:
        if constant == 1 and np.allclose(moment_batch.sd[0, column_indices] ** 2, mean * (1 - mean)):
            return "full set of dummies"
        if constant in (1, 100) and (x is None or (x[:, column_indices] >= 0).all()):
            return "shares"
    if set(multiples.values()) == {1.0} and constant == 0:
        return "duplicate" if len(multiples) == 1 else "total"
    return "change of units" if len(multiples) == 1 else ""
