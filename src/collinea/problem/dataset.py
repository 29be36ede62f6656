"""An encoded table: its model columns, its ledger, and the store that holds or streams its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from collinea.cached import set_cached_default
from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows, is_wide
from collinea.design.design import Design
from collinea.errors import InputError
from collinea.families import FAMILIES, Family
from collinea.formulas.syntax import quote_name
from collinea.formulas.terms import TermComponent, format_differenced_term, get_term_components
from collinea.formulas.terms import format_term_label as label_of
from collinea.ledger import LedgerEntry
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT, choose_bucket_count
from collinea.problem.checksum import RowsLostError
from collinea.problem.correlations import Correlations
from collinea.problem.fixed_effects import FixedEffects
from collinea.problem.stores import InMemoryStore, Store
from collinea.problem.variables import detect_variables
from collinea.text import choose_plural_form, format_count, format_list

if TYPE_CHECKING:
    from collinea.design.roles import Roles

_MAX_SHORT_STREAM_ROWS = 20_000
"""A stream with at most this many rows takes negligible time to read again."""
_MAX_SECOND_PASS_OPERATIONS = 2e9
"""In multiply-adds: about a tenth of a second."""
_MAX_LOADED_STREAM_ELEMENTS = 1 << 23
"""A stream with at most this many elements is loaded once, instead of being read at every iteration of a fit."""


@dataclass(frozen=True)
class Dataset:
    """The encoded rows of a table, with the metadata needed to fit models to them and report the results."""

    layout: Layout
    design: Design
    store: Store
    ledger_entries: tuple[LedgerEntry, ...]
    input_row_count: int
    has_target: bool
    roles: Roles | None = None
    """None for finite numeric arrays, which need no role assignment."""
    sources: tuple[Path, ...] = ()
    is_grouped: bool = False
    has_time: bool = False
    has_frequency_weights: bool = False
    """Whether weights count observations. Otherwise they have mean 1 and each row is one observation."""
    covariance_type: str = "robust"
    observation_count: float | None = None
    """The observation count of a working dataset, whose IRLS weights no longer sum to it."""
    unsplit_row_count: int | None = None
    """The original row count, if frequency-weighted rows have been split for resampling."""
    imputation_variance_root: FloatArray | None = None
    """If values were imputed: the root of the `ImputationVariance` in model columns, for a weight sum of 1."""
    fixed_effects: FixedEffects | None = None
    """Set if effects are absorbed. The store then holds the demeaned rows."""
    near_duplicate_labels: IntArray | None = None
    """If there are near-duplicate rows: for each input index, the input index of the first row of its set."""
    weight_scale: float = 1.0
    """Converts row weights to variance weights, which divide the variance that the likelihood implies."""

    def with_ledger_entry(self, entry: LedgerEntry) -> Dataset:
        return replace(self, ledger_entries=(*self.ledger_entries, entry))

    def with_variance_weights(self, weights: FloatArray) -> Dataset:
        """Return a copy whose `weight_scale` restores `weights` (one per input row), which are stored with mean 1."""
        rows = self.loaded_rows[0]
        return replace(self, weight_scale=float(weights[rows.input_indices].sum() / rows.weight.sum()))

    def __getstate__(self) -> dict[str, Any]:
        """Omit the source paths from a pickle."""
        return vars(self) | {"sources": ()}

    @property
    def with_detected_variables(self) -> Dataset:
        """Return the dataset with a layout that groups the columns belonging to one user-level variable."""
        return self._with_detected_variables or self

    @cached_property
    def _with_detected_variables(self) -> Dataset | None:
        """Return None in place of `self`: caching `self` would keep the rows alive until cyclic garbage collection."""
        unabsorbed, sample = self.unabsorbed, self.unabsorbed.get_sample_if_cheap()
        layout = detect_variables(
            self.layout, self.design, unabsorbed.moment_batch, None if sample is None else sample.x
        )
        return None if layout == self.layout else replace(self, layout=layout)

    def absorb_effects(self) -> Dataset:
        """Return the dataset demeaned by the design's absorbed factors, dropping levels that have no rows."""
        rows, design = self.store.get_rows("Absorbing effects"), self.design
        assert rows.levels is not None
        if not (is_present := np.bincount(rows.levels.ravel(), minlength=design.absorbed_level_count) > 0).all():
            rows, design = (
                replace(rows, levels=(np.cumsum(is_present) - 1)[rows.levels]),
                design.filter_absorbed_levels(is_present),
            )
        fixed_effects, demeaned = FixedEffects.from_rows(
            rows, [len(factor.levels) for factor in design.absorbed], self.has_frequency_weights
        )
        names, df_fraction = (
            tuple(factor.name for factor in design.absorbed),
            (fixed_effects.rank - 1) / float(fixed_effects.unabsorbed_statistics.weight_sum[0]),
        )
        layout = replace(self.layout, absorbed=names, absorbed_df_fraction=df_fraction)
        design = replace(design, null_space_effects=fixed_effects.absorber.draw_null_effects())
        if self.family.has_classes and self.has_target and (fixed_effects.rank - 1) ** 2 > self.row_count:
            raise InputError(
                f"With a two-valued target, fitting {fixed_effects.rank:,} effects of {format_list(names)} to "
                f"{self.row_count:,} rows would inflate every slope, up to twice (the incidental-parameter problem). "
                "For effects on the probability, which are sound, give family='gaussian'. Or leave the factor out, "
                "and name it only in groups=."
            )
        return replace(self, layout=layout, design=design, store=InMemoryStore(demeaned), fixed_effects=fixed_effects)

    @property
    def unabsorbed(self) -> Dataset:
        """Return the dataset with any absorbed effects added back to its rows."""
        return self._unabsorbed or self

    @cached_property
    def _unabsorbed(self) -> Dataset | None:
        if self.fixed_effects is None:
            return None
        store = InMemoryStore(self.fixed_effects.shift_by_effects(self.store.get_rows("This"), 1))
        return replace(
            self, layout=replace(self.layout, absorbed=(), absorbed_df_fraction=0.0), store=store, fixed_effects=None
        )

    def select_units(self, unit_indices: IntArray) -> Dataset:
        """Return the subset with the given rows or, for a stream, the given buckets."""
        subset = replace(self.unabsorbed, store=self.unabsorbed.store.select_units(unit_indices))
        return subset.absorb_effects() if self.fixed_effects else subset

    @property
    def nuisance_df(self) -> int:
        """Return the degrees of freedom of the intercept, or of the absorbed effects."""
        return self.fixed_effects.rank if self.fixed_effects else self.layout.has_intercept

    @property
    def row_count(self) -> int:
        return self.store.row_count

    @property
    def family(self) -> Family:
        return FAMILIES[self.design.response.family]

    @cached_property
    def loaded_rows(self) -> tuple[Rows, bool]:
        """Return in-memory rows for iterative fitting, and whether they are complete: a long stream gives a sample."""
        if self.has_dense_matrix:
            return self.store.get_rows("This").to_row_major(), True
        if not self.has_rows:
            raise InputError(
                f"A {self.family.model_name} model is fitted by several passes over the rows, and these can be read "
                "only once, or were summarised. Give the files, a list of tables, or a function that returns the "
                "iterator. For a linear model of the same target, give family='gaussian'."
            )
        if self.is_wide or self.row_count * len(self.layout.columns) <= _MAX_LOADED_STREAM_ELEMENTS:
            return Rows.concatenate_batches(
                list(self.scan_batches(_get_rows_unchanged, "Reading"))
            ).to_row_major(), True
        return self.store.get_sample().to_row_major(), False

    @property
    def is_wide(self) -> bool:
        return is_wide(self.row_count, len(self.layout.columns))

    @property
    def is_saturated(self) -> bool:
        """Return whether there are so many columns that they are linearly dependent, whatever the data."""
        return self.is_wide or bool(
            self.moment_batch.active_column_count[0] > self.row_count - max(self.nuisance_df, 1)
        )

    @cached_property
    def moment_batch(self) -> MomentBatch:
        """Return the moments of all rows as a batch of one. Raise `InputError` if nothing varies enough to fit."""
        moment_batch = MomentBatch.from_statistics(
            self.store.statistics,
            self.layout,
            unabsorbed_statistics=self.fixed_effects.unabsorbed_statistics if self.fixed_effects else None,
        )
        if self.fixed_effects and not (
            moment_batch.inverse_scale.any()
            and (moment_batch.sd[0, -1] or not (self.has_target and self.family.is_gaussian))
        ):
            absorbed_description = (
                f"the target {self.layout.target!r}" if moment_batch.inverse_scale.any() else "every predictor"
            )
            raise InputError(
                f"The effects of {format_list(self.layout.absorbed)} absorb {absorbed_description} whole, "
                "so nothing is left to work with. Absorb fewer factors, or coarser ones."
            )
        if not moment_batch.inverse_scale.any():
            raise InputError("Every predictor is constant, so there is nothing to work with.")
        if self.has_target and moment_batch.sd[0, -1] == 0 and self.family.is_gaussian:
            raise InputError(
                f"The target {self.layout.target!r} is constant ({moment_batch.mean[0, -1]:g} in every row), "
                "so there is nothing to explain."
            )
        return moment_batch

    @cached_property
    def correlations(self) -> Correlations:
        return Correlations.from_moment_batch(self.moment_batch)

    @property
    def weight_sum(self) -> float:
        return float(self.moment_batch.weight_sum[0])

    @property
    def sample_size(self) -> float:
        """Return the observation count: the sum of frequency weights, or else the row count."""
        return (self.observation_count or self.weight_sum) if self.has_frequency_weights else float(self.row_count)

    @property
    def effective_sample_size(self) -> float:
        """Return Kish's effective sample size: the count of equally weighted observations with as precise a mean."""
        if self.has_frequency_weights or (sample := self.get_sample()) is None:
            return self.sample_size
        return self.sample_size * float(np.mean(sample.weight) ** 2 / np.mean(sample.weight**2))

    @property
    def has_weighting_design_effect(self) -> bool:
        """Return whether sampling weights reduce the effective sample size below 90% of the sample size."""
        return self.effective_sample_size < 0.9 * self.sample_size

    @cached_property
    def minority_class_count(self) -> float:
        """Return the number of observations in the minority class of a binomial target."""
        response = self.design.response
        moment_batch = self.unabsorbed.moment_batch if self.fixed_effects else self.moment_batch
        sample_size = self.sample_size
        if self.weight_scale != 1 and (np.asarray((rows := self.loaded_rows[0]).outcome) % 1).any():
            # The variance weight of a proportion is its number of trials.
            event_fraction = np.average(np.asarray(rows.outcome), weights=rows.weight)
            sample_size = self.weight_sum * self.weight_scale
        elif response.offset is None and self.effective_sample_size == self.sample_size:
            event_fraction = (moment_batch.mean[0, -1] - response.coding[0]) / (response.coding[1] - response.coding[0])
        else:
            rows = self.loaded_rows[0]
            event_fraction = np.average(
                np.asarray(rows.outcome), weights=rows.weight if self.has_frequency_weights else None
            )
        return round(float(min(event_fraction, 1 - event_fraction)) * sample_size, 6)

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.store, InMemoryStore)

    @property
    def has_dense_matrix(self) -> bool:
        """Return whether all rows are in one dense array."""
        return self.is_in_memory and not self.store.is_sparse

    @property
    def is_quick_to_scan(self) -> bool:
        return self.has_rows and (self.is_in_memory or self.row_count <= _MAX_SHORT_STREAM_ROWS)

    @property
    def needs_rows_for_covariance(self) -> bool:
        return not (self.has_bucket_covariance and self.covariance_type == "robust")

    @property
    def has_bucket_covariance(self) -> bool:
        """Return whether robust standard errors are computed from buckets.

        This applies to in-memory rows for which a second pass would cost more than the fit.
        """
        width = len(self.layout.columns) + 1
        has_independent_rows = not (self.has_frequency_weights or self.is_grouped or self.has_time)
        is_large = (
            self.row_count >= 10 * DEFAULT_BUCKET_COUNT * width
            and self.row_count * width**2 > _MAX_SECOND_PASS_OPERATIONS
        )
        return (
            is_large
            and has_independent_rows
            and self.is_in_memory
            and (self.has_dense_matrix or choose_bucket_count(width) == DEFAULT_BUCKET_COUNT)
        )

    def prepare_bucket_covariance(self) -> None:
        """Derive the statistics from buckets, so that one pass also serves robust standard errors.

        Call this before the rows are first summarised.
        """
        if (
            self.has_bucket_covariance
            and self.covariance_type == "robust"
            and (self.family.is_gaussian or self.observation_count)
        ):
            set_cached_default(self.store, "statistics", self.store.get_buckets(0).total_statistics)

    def validate_covariance_type(self, errors: str) -> None:
        if (errors == "cluster" and not self.is_grouped) or (errors == "hac" and not self.has_time):
            raise InputError(f"These errors need {'time' if errors == 'hac' else 'groups'}= to be given to the fit.")

    @property
    def target_lag_columns(self) -> list[int]:
        """Return the indices of the model columns that are lags of the target."""
        target, design = self.roles and self.roles.target, self.design
        if not target or not design.has_lags:
            return []
        first_components = (design.get_components(name)[0] for name in design.columns)
        return [
            j
            for j, component in enumerate(first_components)
            if component.has_lags and component.unlagged_label == target.unlagged_label
        ]

    def build_differenced_formula(self, in_use: BoolArray) -> str:
        """Return the first-differenced formula for the columns marked in `in_use`. Factors are not differenced."""
        used_labels = {self.design.get_term_label(name) for name in self.layout.get_names(np.flatnonzero(in_use))} - {
            self.design.time_and_group_columns[0]
        }
        terms = [
            term
            for term in (self.roles.terms if self.roles else self.layout.columns)
            if label_of(get_term_components(term)) in used_labels
        ]
        absorbed = " + ".join(":".join(map(quote_name, factor.columns)) for factor in self.design.absorbed)
        target = self.roles.target if self.roles and self.roles.target else TermComponent("number", self.layout.target)
        differenced_terms = " + ".join(format_differenced_term(get_term_components(term)) for term in terms)
        absorbed_suffix = f" | {absorbed}" if absorbed else ""
        return f"{format_differenced_term((target,))} ~ {differenced_terms}{absorbed_suffix}"

    @property
    def sd(self) -> FloatArray:
        return self.moment_batch.sd[0, :-1]

    @property
    def effect_scale(self) -> float:
        """Return the target's standard deviation, or its equivalent on the scale of the linear predictor."""
        return self.family.link_sd or float(self.moment_batch.sd[0, -1]) or 1.0

    @property
    def constant_columns(self) -> tuple[str, ...]:
        inverse_scale = self.moment_batch.inverse_scale[0]
        return () if inverse_scale.all() else self.layout.get_names(np.flatnonzero(inverse_scale == 0))

    @property
    def provenance(self) -> dict[str, Any]:
        """Return the fields that every result includes: family, ledger, sources and focus."""
        ledger = self.ledger_entries
        if names := self.constant_columns:
            reason = f"absorbed whole by {format_list(self.layout.absorbed)}," if self.fixed_effects else "constant"
            predicate = choose_plural_form(names, f"is {reason} and gets", f"are {reason} and get")
            text = f"{format_list(names)} {predicate} no slope."
            ledger += (LedgerEntry("constant", text, names),)
        if self.fixed_effects and (singleton_count := int(self.fixed_effects.is_singleton.sum())):
            text = (
                f"{format_count(singleton_count, 'row is', 'rows are')} alone in a level, and so fitted exactly by "
                "its effect. Such rows say nothing about the slopes, and standard errors do not count them."
            )
            ledger += (LedgerEntry("read", text),)
        return {"family": self.family, "ledger": ledger, "sources": self.sources, "focus": self.layout.focus}

    @property
    def has_rows(self) -> bool:
        return self.store.has_rows

    def scan_batches[Outcome](self, task: Callable[[Rows], Outcome], label: str | None = None) -> Iterator[Outcome]:
        """Apply `task`, which must be picklable, to each batch of rows in order. `label` names the progress bar."""
        return self.store.scan_batches(task, label)

    def get_sample(self) -> Rows | None:
        """Return a sample drawn from across all rows, or None if the rows are unavailable."""
        return self.retry_if_rows_lost(lambda: self.store.get_sample() if self.has_rows else None)

    def get_sample_if_cheap(self) -> Rows | None:
        """Return `get_sample()`, or None if that would take a pass over a long stream."""
        return self.get_sample() if self.is_quick_to_scan else None

    def retry_if_rows_lost[Outcome](self, task: Callable[[], Outcome]) -> Outcome:
        """Run `task`, which must also work without rows. If they are lost, `has_rows` becomes false and it reruns."""
        try:
            return task()
        except RowsLostError:
            return task()


def _get_rows_unchanged(rows: Rows) -> Rows:
    return rows
