"""The interface between a dataset and the code that tunes, validates and resamples fits to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.problem.dataset import Dataset
from collinea.problem.folds import Folds
from collinea.problem.sampling_design import SamplingDesign
from collinea.problem.scores import OutOfFoldResult, Score
from collinea.problem.separation import Separation
from collinea.remedies.base import FitResult, Remedy
from collinea.remedies.parameter import PLACEHOLDER_GRID

LeaveOneOutEvaluator = Callable[[FloatArray], tuple[FloatArray, FloatArray] | None]
"""Maps a grid to the mean loss and its standard error at each setting, or to None if refitting is required."""


class FittedParameters(NamedTuple):
    """The parameters of one training set's fit at one setting, as a model reports them."""

    coefficients: FloatArray
    intercept: float
    effects: FloatArray | None = None
    """The fixed effect of each absorbed level."""
    separation: Separation | None = None
    unabsorbed_separation: Separation | None = None
    """With absorbed effects: `separation` expressed for the original columns instead of the demeaned ones."""

    @property
    def parameters(self) -> FloatArray:
        """Return the slopes and the intercept; under separation, those fitted to the non-separated rows."""
        return self.separation.finite_parameters if self.separation else np.append(self.coefficients, self.intercept)


class Problem(ABC):
    """A batch of training sets and a loss. A new problem has one training set, which holds all rows.

    The first axis of every array indexes the training sets. Fits have shape (training sets, settings, parameters): the
    slopes, followed by the intercept unless the slopes determine it. The loss of a fit is its deviance. If no finite
    fit exists, some of its parameters are NaN, and so is its loss.
    """

    dataset: Dataset
    seed: int
    folds: Folds | None

    @property
    @abstractmethod
    def sampling_design(self) -> SamplingDesign: ...

    @property
    @abstractmethod
    def moment_batch(self) -> MomentBatch:
        """Return the least-squares problem that represents this one. It is the only input that remedies receive."""

    @property
    @abstractmethod
    def weight_sum(self) -> FloatArray:
        """Return the total row weight of each training set."""

    @property
    def can_be_fitted(self) -> BoolArray:
        return self.weight_sum > 0

    def extract_slopes(self, fits: FloatArray) -> FloatArray:
        return fits[..., : len(self.dataset.layout.columns)]

    @abstractmethod
    def build_training_sets(
        self, counts: FloatArray, folds: Folds | None = None, share_target_scale: bool = False
    ) -> Self:
        """Return a problem with one training set for each row of `counts`.

        `counts` has shape (training sets, sampling units) and holds the multiplicity of each unit. With
        `share_target_scale`, every set uses this problem's target standard deviation, so that a penalty has the same
        scale in all of them.
        """

    @abstractmethod
    def build_test_sets(self, counts: FloatArray) -> Problem:
        """Return a problem with one test set for each row of `counts`, as in `build_training_sets`."""

    @abstractmethod
    def attach_folds(self, folds: Folds) -> Self:
        """Return the full-sample problem with `folds` attached, ready for `split_train_test`."""

    @abstractmethod
    def split_train_test(self, training_set_indices: IntArray, splits: IntArray) -> tuple[Self, Problem]:
        """Return the training and test sets of each pair `(training_set_indices[i], splits[i])` under `folds`."""

    @abstractmethod
    def build_test_set_from_rows(self, rows: Rows) -> Problem:
        """Return a test set of new `rows` that have the same columns."""

    def replace_rows(self, rows: Rows) -> Problem:
        """Return a problem with one training set: the dataset's rows, with their values replaced by `rows`."""
        return self.build_test_set_from_rows(rows)

    @abstractmethod
    def copy_borrowed_rows(self) -> Self:
        """Return a problem that can be resampled after the caller's data have changed, and after pickling."""

    def propose_grid(self, remedy: Remedy) -> FloatArray:
        return remedy.propose_grid(self.moment_batch)

    @abstractmethod
    def fit_remedy(self, remedy: Remedy, grid: FloatArray) -> FloatArray:
        """Return the fits of `remedy` at each setting of `grid`, with shape (training sets, settings, parameters)."""

    @abstractmethod
    def describe_fit(self, remedy: Remedy, grid: FloatArray = PLACEHOLDER_GRID) -> FitResult:
        """Return the detailed result for a single training set. Its `coefficients` are the final fit."""

    @abstractmethod
    def compute_losses(self, test: Problem, fits: Iterable[FloatArray]) -> list[FloatArray]:
        """Return each fit's loss, summed over the matching set of `test`, with shape (training sets, settings)."""

    @abstractmethod
    def finalize_fit(self, fit_result: FitResult) -> FittedParameters:
        """Convert the result of `describe_fit` to the parameters that a model reports."""

    @abstractmethod
    def score_fit(self, test: Problem, fitted: FittedParameters | None) -> Score:
        """Score one fit to a single training set on `test`. `fitted=None` denotes the null model (no slopes)."""

    def build_quadratic_approximation(self, fitted: FittedParameters) -> MomentBatch:
        """For one training set, return Gaussian moments whose MSE is the mean loss near `fitted`, plus a constant."""
        return self.moment_batch

    def build_working_dataset(self, fitted: FittedParameters) -> Dataset | None:
        """Return the dataset whose weighted least-squares solution is `fitted`, or None if separation empties it."""
        return self.dataset

    def append_intercepts(self, fits: FloatArray) -> FloatArray:
        """Return `fits`, of shape (training sets, settings, parameters), with the intercept as the last parameter."""
        return fits

    @abstractmethod
    def predict_out_of_fold(self, folds: Folds, parameters: FloatArray) -> list[OutOfFoldResult] | None:
        """Return the out-of-fold predictions of each remedy, or None if the rows are unavailable.

        `parameters` has shape (remedies, repeats * splits, slopes + 1).
        """

    @abstractmethod
    def compute_null_losses(self, test: Problem) -> FloatArray:
        """Return the loss of each training set's null model (no slopes), summed over the matching set of `test`."""

    @abstractmethod
    def compute_null_parameters(self) -> FloatArray:
        """Return the slopes and the intercept of the null model, with shape (training sets, slopes + 1)."""

    @property
    @abstractmethod
    def null_loss(self) -> float:
        """Return the mean training loss of the null model, for a single training set."""

    @abstractmethod
    def estimate_uncorrelated_sd(self, min_loss: float) -> float:
        """Estimate the standard deviation that standardised coefficients would have with uncorrelated columns.

        The problem must have a single training set. `min_loss` is the lowest mean loss achieved on it.
        """

    def build_leave_one_out_evaluator(self, remedy: Remedy | None) -> LeaveOneOutEvaluator | None:
        """Return a closed-form leave-one-out evaluator for the full sample, or None if `remedy` has none.

        `remedy=None` denotes the null model.
        """
        return None

    @property
    @abstractmethod
    def estimated_operations(self) -> float:
        """Estimate the multiply-adds needed to tune and fit the six standard remedies on one sample."""

    @abstractmethod
    def compute_samples_per_chunk(self, splits_per_sample: int = 1) -> int:
        """Return how many resamples to process together.

        The count depends only on the shape of the data, so that results are independent of the thread count.
        """

    @property
    @abstractmethod
    def splits_per_chunk(self) -> int:
        """Return how many of the train/test pairs of `split_train_test` to process together."""

    @property
    def max_threads(self) -> int | None:
        """Return the thread limit that memory use imposes, or None if there is none."""
        return None
