"""Detection of columns that are powers or products of others, and of the effect of centring on their VIFs."""

from dataclasses import replace

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rowspace import RowSpace
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.measures import compute_variance_inflation
from collinea.problem.dataset import Dataset
from collinea.problem.fixed_effects import FixedEffects
from collinea.problem.variables import (
    MAX_VERIFICATION_ROWS,
    MIN_PARALLEL_COSINE,
    PROBE_ROW_COUNT,
    is_product,
    normalize_columns,
)

_MAX_CHECKED_DEPENDENCIES = 30
_MIN_UNCENTRED_MEAN = 0.2
"""In standard deviations. With a mean closer to zero, a column's correlation with its square is below 0.3."""
_MAX_CENTRED_VIF_RATIO = 0.5
"""A dependency is attributed to uncentred columns if centring leaves at most this fraction of its VIF."""
_MAX_CANDIDATES, _MAX_POWER = 200, 20  # these only bound the work


def mark_uncentred_products(dependencies: list[Dependency], dataset: Dataset, layout: Layout) -> list[Dependency]:
    """Return `dependencies`, with the kind "powers or products" for those that centring would resolve."""
    # Centring has no effect on columns whose mean is already near zero.
    unabsorbed, fixed_effects = dataset.unabsorbed, dataset.fixed_effects
    is_uncentred = np.abs(unabsorbed.moment_batch.mean[0, :-1]) > _MIN_UNCENTRED_MEAN * unabsorbed.sd
    candidate_sets = [[layout.index_by_name[name] for name in d.columns] for d in dependencies if not d.exact]
    candidate_sets = [columns for columns in candidate_sets if is_uncentred[columns].any()]
    if (
        not candidate_sets
        or (rows := unabsorbed.store.get_rows("This") if fixed_effects else unabsorbed.get_sample()) is None
    ):
        return dependencies
    products = _find_product_columns(rows.x, candidate_sets[:_MAX_CHECKED_DEPENDENCIES])
    if not products:
        return dependencies
    centred = rows.x - np.average(rows.x, axis=0, weights=rows.weight)

    def compute_centred_product(j: int, depth: int = 0) -> FloatArray:
        if j not in products or depth > _MAX_POWER:
            return centred[:, j]
        return compute_centred_product(products[j][0], depth + 1) * compute_centred_product(products[j][1], depth + 1)

    x = rows.x.copy()
    for j in products:
        x[:, j] = compute_centred_product(j)
    rows = replace(rows, x=x)
    rows = FixedEffects.from_rows(rows, fixed_effects.absorber.level_counts, False)[1] if fixed_effects else rows
    moment_batch = MomentBatch.from_statistics(
        rows.compute_statistics(), Layout(layout.columns, has_intercept=layout.has_intercept)
    )
    space = RowSpace.from_moment_batch(moment_batch)
    vif = compute_variance_inflation(moment_batch, space, space.compute_estimable_mask(), layout.has_intercept).by_term
    product_names = {layout.columns[j] for j in products}

    def mark_dependency(dependency: Dependency) -> Dependency:
        centred_vif = max(vif[name] for name in dependency.columns)
        if (
            dependency.exact
            or product_names.isdisjoint(dependency.columns)
            or centred_vif * (1 - dependency.r2) > _MAX_CENTRED_VIF_RATIO
        ):
            return dependency
        return replace(
            dependency, kind="powers or products", vif_after_centring=centred_vif, holds="nearly", tolerance=0.0
        )

    return [mark_dependency(dependency) for dependency in dependencies]


def _find_product_columns(x: FloatArray, candidate_sets: list[list[int]]) -> dict[int, tuple[int, int]]:
    """Map each column that is proportional to a product to the indices of its two factors.

    The product and at least one factor are among the column indices in `candidate_sets`.
    """
    columns = sorted({j for group in candidate_sets for j in group[:10]})
    if not columns or len(x) < 5:
        return {}
    probe = normalize_columns(x[:: max(1, len(x) // PROBE_ROW_COUNT)])
    varying_indices = np.flatnonzero([len(np.unique(column)) > 1 for column in probe.T])
    candidates: list[tuple[float, int, int, int]] = []
    for a in columns:
        probe_products = probe[:, varying_indices] * probe[:, a, None]
        cosines = np.abs(probe[:, columns].T @ probe_products) * invert_nonzero(np.linalg.norm(probe_products, axis=0))
        candidates += [
            (-cosines[j, b], columns[j], a, int(varying_indices[b]))
            for j, b in np.argwhere(cosines > MIN_PARALLEL_COSINE)
        ]
    products: dict[int, tuple[int, int]] = {}
    for _, j, a, b in sorted(candidates)[:_MAX_CANDIDATES]:
        if j not in products and j not in (a, b) and is_product(*x[:MAX_VERIFICATION_ROWS, [j, a, b]].T):
            products[j] = (a, b)
    return products
