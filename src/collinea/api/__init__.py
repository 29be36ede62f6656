"""The public names. The package imports this module on the first access to any of them."""

from collinea import datasets
from collinea.advice.advice import Advice
from collinea.advice.analysis import Analysis
from collinea.api.verbs import (
    analyze,
    compare,
    diagnose,
    error_by_length,
    fit,
    importance,
    learning_curve,
    load,
    path,
    perturb,
    simulate,
    stability,
    stability_selection,
    summarize,
)
from collinea.diagnosis.applicability_domain import Check
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.errors import InputError
from collinea.inference.covariance import Estimate
from collinea.inference.joint import JointTest
from collinea.model.components import Components
from collinea.model.model import Model
from collinea.model.path import Path
from collinea.model.table import RegressionTable, table
from collinea.model.unpredicted import UnpredictedRowsWarning
from collinea.remedies.base import Remedy
from collinea.remedies.elastic_net import ElasticNet, Lasso
from collinea.remedies.firth import Firth
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.pcr import PCR
from collinea.remedies.pls import PLS
from collinea.remedies.prior import Prior
from collinea.remedies.reductions import Combine, Drop
from collinea.remedies.ridge import Ridge
from collinea.remedies.select import Select
from collinea.remedies.total_least_squares import TotalLeastSquares
from collinea.resampling.tuning import Tuning
from collinea.streaming.table_summary import TableSummary
from collinea.studies.comparison import Comparison
from collinea.studies.importance import Importance
from collinea.studies.learning_curve import LearningCurve
from collinea.studies.perturbation import Perturbation
from collinea.studies.selection import ErrorByLength, StabilitySelection
from collinea.studies.simulation import Simulation
from collinea.studies.stability import Stability

__all__ = [
    "PCR",
    "PLS",
    "Advice",
    "Analysis",
    "Check",
    "Combine",
    "Comparison",
    "Components",
    "Dependency",
    "Diagnosis",
    "Drop",
    "ElasticNet",
    "ErrorByLength",
    "Estimate",
    "Firth",
    "Importance",
    "InputError",
    "JointTest",
    "Lasso",
    "LearningCurve",
    "LeastSquares",
    "Model",
    "Path",
    "Perturbation",
    "Prior",
    "RegressionTable",
    "Remedy",
    "Ridge",
    "Select",
    "Simulation",
    "Stability",
    "StabilitySelection",
    "TableSummary",
    "TotalLeastSquares",
    "Tuning",
    "UnpredictedRowsWarning",
    "analyze",
    "compare",
    "datasets",
    "diagnose",
    "error_by_length",
    "fit",
    "importance",
    "learning_curve",
    "load",
    "path",
    "perturb",
    "simulate",
    "stability",
    "stability_selection",
    "summarize",
    "table",
]
