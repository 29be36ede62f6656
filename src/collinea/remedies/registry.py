"""Lookup of remedies by name."""

from collinea.errors import InputError, build_unknown_name_error
from collinea.remedies.base import Remedy
from collinea.remedies.elastic_net import ElasticNet, Lasso
from collinea.remedies.firth import Firth
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.pcr import PCR
from collinea.remedies.pls import PLS
from collinea.remedies.ridge import Ridge
from collinea.remedies.select import Select

STANDARD_REMEDIES: dict[str, Remedy] = {
    remedy.name: remedy for remedy in (LeastSquares(), Ridge(), PCR(), PLS(), Lasso(), ElasticNet())
}
REMEDIES_BY_NAME = STANDARD_REMEDIES | {Firth.name: Firth(), Select.name: Select()}


_SKLEARN_EQUIVALENTS = {
    "Ridge": "cl.Ridge(lam), where lam is alpha over the number of rows",
    "Lasso": "cl.Lasso(lam), where lam is twice alpha",
    "ElasticNet": "cl.ElasticNet()", "Linear": "'ols'", "PLS": "cl.PLS()", "PCA": "cl.PCR()",
}  # fmt: skip


def resolve_remedy(remedy: object) -> Remedy:
    """Return the `Remedy` for an instance or a registered name, and raise `InputError` for anything else."""
    if isinstance(remedy, Remedy):
        return remedy
    if isinstance(remedy, type) and issubclass(remedy, Remedy):
        raise InputError(f"{remedy.__name__} is a kind of remedy. Call it to make one, as in {remedy.__name__}().")
    if hasattr(remedy, "get_params"):
        class_name = remedy.__name__ if isinstance(remedy, type) else type(remedy).__name__
        suggestion = next(
            (equivalent for prefix, equivalent in _SKLEARN_EQUIVALENTS.items() if class_name.startswith(prefix)),
            "cl.Ridge()",
        )
        raise InputError(
            f"{class_name} is a scikit-learn estimator, and a remedy is one of Collinea's own, such as {suggestion}. "
            "A penalty that is left out is tuned. For a pipeline, see collinea.sklearn."
        )
    if not isinstance(remedy, str):
        raise InputError(f"A remedy is a value such as Ridge(0.1), or a name such as 'ridge', not {remedy!r}.")
    if remedy not in REMEDIES_BY_NAME:
        raise build_unknown_name_error(remedy, REMEDIES_BY_NAME, "remedy")
    return REMEDIES_BY_NAME[remedy]
