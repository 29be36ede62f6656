import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, settings

import collinea as cl

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def diabetes():
    return pl.read_csv(cl.datasets.diabetes(), infer_schema_length=None)


@pytest.fixture(scope="session")
def houses():
    """Numbers, two factors, and a total beside its parts."""
    rng = np.random.default_rng(3)
    n = 240
    ground, upper = rng.integers(500, 1500, n), rng.integers(0, 900, n)
    cars = rng.integers(0, 4, n)
    garage = np.round(220 * cars + rng.normal(40, 25, n))
    kind, pool = rng.choice(["flat", "house", "None"], n, p=[0.3, 0.5, 0.2]), rng.random(n) < 0.3
    price = (
        0.1 * ground + 0.07 * upper + 8 * cars + 0.02 * garage + 15 * (kind == "flat") + 9 * pool + rng.normal(0, 20, n)
    )
    columns = {"ground": ground, "upper": upper, "area": ground + upper, "cars": cars, "garage": garage}
    return pl.DataFrame(columns | {"kind": kind, "pool": pool, "price": price.round(2)})
