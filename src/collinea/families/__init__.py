"""GLM families and their registry. Other packages use a family's properties, and never compare it with another."""

from collinea.families.base import Family
from collinea.families.binomial import Binomial
from collinea.families.gaussian import Gaussian
from collinea.families.poisson import Poisson

__all__ = ["FAMILIES", "GAUSSIAN", "Family", "infer_family"]

GAUSSIAN = Gaussian("gaussian")
FAMILIES: dict[str, Family] = {str(family): family for family in (GAUSSIAN, Binomial("binomial"), Poisson("poisson"))}


def infer_family(distinct_value_count: int) -> Family:
    """Return the default family for a target with `distinct_value_count` values."""
    return FAMILIES["binomial"] if distinct_value_count == 2 else GAUSSIAN
