"""A remedy's hyperparameter (a penalty, a number of components, or none) and its tuning grid."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.errors import InputError

Setting = float | Sequence[float] | FloatArray | IntArray | None
"""None tunes on a grid derived from the data, a sequence tunes on exactly those values, and a number is fixed."""

GRID_SIZE = 100
"""As in glmnet."""


class Hyperparameter(NamedTuple):
    """The name and user-supplied value of a remedy's hyperparameter."""

    name: str
    value: Any
    """A validated `Setting`: None, a tuple or a number."""
    is_count: bool = False
    """Whether it is a count, for which small values give the simplest fit. For a penalty, large values do."""
    is_extendable: bool = True
    """Whether tuning may extend a default grid past its most flexible setting."""

    @property
    def is_tuned(self) -> bool:
        return self.value is None or isinstance(self.value, Sized)

    def build_grid(self, training_set_count: int) -> FloatArray:
        """Return the user's values from simplest to most flexible, training sets × settings."""
        values = np.array(self.value, dtype=np.float64, ndmin=1)
        return np.tile(values[self._order_by_complexity(values)], (training_set_count, 1))

    def compute_input_order(self, setting_count: int) -> IntArray:
        """Return the indices that rearrange results from grid order into the order of the user's sequence."""
        if not isinstance(self.value, Sized):
            return np.arange(setting_count)
        return np.argsort(self._order_by_complexity(np.array(self.value)))

    def _order_by_complexity(self, values: FloatArray) -> IntArray:
        return np.argsort(values if self.is_count else -values, kind="stable")

    def cast_values(self, values: Any) -> Any:
        """Return `values` as integers for a count, and otherwise as floats."""
        return np.asarray(values).astype(np.int64 if self.is_count else np.float64)

    def build_grid_extension(self, grid: FloatArray, column_count: int) -> FloatArray | None:
        """Return further settings past the flexible end of a default grid, or None if it cannot be extended.

        They reach twice the last count, up to `column_count`, or a hundredth of the last penalty.
        """
        if self.value is not None or not self.is_extendable:
            return None
        if not self.is_count:
            return grid[:, -1:] * np.logspace(-0.1, -2, 20)
        extra_counts = np.arange(grid[0, -1] + 1, min(2 * grid[0, -1], column_count) + 1)
        return np.tile(extra_counts, (len(grid), 1)) if len(extra_counts) else None


NO_HYPERPARAMETER = Hyperparameter("", 0.0)
PLACEHOLDER_GRID = np.zeros((1, 1))
"""The grid to pass when querying a property of a remedy that does not depend on its setting."""


def validate_setting(
    option: str, value: Any, validate_value: Callable[[Any], float]
) -> float | tuple[float, ...] | None:
    """Return `value` as None, a number or a non-empty tuple, checked by `validate_value`. Errors name `option`."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str) or not isinstance(value, Iterable):
        return None if value is None else validate_value(value)
    if not (values := tuple(map(validate_value, value))):
        raise InputError(f"{option} is an empty sequence. Give at least one value, or None to tune it.")
    return values


def build_geometric_grid(high: FloatArray, low: FloatArray, grid_size: int) -> FloatArray:
    """Return `grid_size` geometrically spaced values from `high` to `low`, training sets × settings.

    A training set whose `high` or `low` is not positive has nothing to fit, and gets ones.
    """
    is_usable = (high > 0) & (low > 0)
    high, low = np.where(is_usable, high, 1.0)[:, None], np.where(is_usable, low, 1.0)[:, None]
    return high * np.exp(np.log(low / high) * np.linspace(0, 1, grid_size))
