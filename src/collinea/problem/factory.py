"""Selection of the `Problem` subclass for a dataset."""

from collinea.problem.absorbed import AbsorbedProblem
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.problem.gaussian import GaussianProblem


def create_problem(dataset: Dataset, seed: int, has_many_samples: bool = False, needs_rows: bool = False) -> Problem:
    """Return the full-sample problem for `dataset`.

    Set `has_many_samples` if many resamples will be drawn, and `needs_rows` if folds or resamples refer to single rows.
    """
    problem = (AbsorbedProblem if dataset.fixed_effects else GaussianProblem)(
        dataset, seed, has_many_samples, needs_rows
    )
    if dataset.family.is_gaussian:
        return problem
    from collinea.problem.likelihood.problem import LikelihoodProblem

    return LikelihoodProblem.from_gaussian_problem(problem)
