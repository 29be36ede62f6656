"""Conversion of a statsmodels model or results object to a table and options, without importing statsmodels."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from collinea.errors import InputError
from collinea.io.frames import convert_array_to_table
from collinea.io.table import Table
from collinea.ledger import LedgerEntry

_FAMILIES = {
    "OLS": "gaussian", "WLS": "gaussian", "Logit": "binomial", "Poisson": "poisson",
    "GLM, Gaussian, Identity": "gaussian", "GLM, Binomial, Logit": "binomial", "GLM, Poisson, Log": "poisson",
}  # fmt: skip


def unpack_statsmodels_model(fitted: Any, target: Any, options: Mapping[str, Any]) -> tuple[Table, str, dict[str, Any]]:
    """Return the model's table, target name and options. Values in `options` override those of the model."""
    model = getattr(fitted, "model", fitted)
    model_parts = [model, *((model.family, model.family.link) if type(model).__name__ == "GLM" else ())]
    if (family := _FAMILIES.get(name := ", ".join(type(model_part).__name__ for model_part in model_parts))) is None:
        raise InputError(
            f"Of statsmodels' models, Collinea takes OLS, WLS, Logit, Poisson and the same as a GLM, not {name}. "
            "To look at its columns alone, give them as a table."
        )
    if target is not None:
        raise InputError(
            "A statsmodels model brings its own target. Give any other argument by name, as in goal='predict'."
        )
    if model.exog is None:
        raise InputError("This model's data were removed, by remove_data(). Fit it again, or give the table.")
    x, names = np.asarray(model.exog, dtype=np.float64), list(map(str, model.exog_names))
    constant_indices = np.flatnonzero((np.ptp(x, axis=0) == 0) & (x[0] != 0))[:1].tolist()
    notes = [f"Took the {name} model's rows, and {names[j]} for its intercept." for j in constant_indices]
    notes = notes or [f"Took the {name} model's rows. It has no constant, and so gets no intercept."]
    if re.search("Regularized|L1", type(fitted).__name__) or getattr(fitted, "constraints", None) is not None:
        notes[0] += " Its penalty or its constraints are not taken over."
    table = convert_array_to_table(
        np.delete(x, constant_indices, axis=1), [name for j, name in enumerate(names) if j not in constant_indices]
    )
    target = str(model.endog_names if isinstance(model.endog_names, str) else model.endog_names[0])
    target = f"({target})" if target in table.columns else target
    model_options = {"family": family, "intercept": bool(constant_indices)} | _extract_weights_and_offset(model, len(x))
    model_options |= _extract_groups_or_time(fitted, len(x)) if options.get("groups") is None else {}
    if options.get("weights") is not None or options.get("freq_weights") is not None:
        model_options |= {"weights": None, "freq_weights": None}
    if model_options["weights"] is not None and model_options["freq_weights"] is not None:
        raise InputError(
            "This model has both var_weights and freq_weights, and Collinea takes one kind of weights. "
            "Repeat each row freq_weights times, and fit it with var_weights alone."
        )
    if model_options["weights"] is not None and family != "gaussian":
        notes[0] += " Its var_weights keep their scale, which classical standard errors depend on."
    table = table.assign_columns({target: pl.Series(np.asarray(model.endog, dtype=np.float64))})
    user_options = {name: value for name, value in options.items() if value is not None}
    return table.add_ledger_entries(LedgerEntry("read", notes[0])), target, model_options | user_options


def _extract_weights_and_offset(model: Any, row_count: int) -> dict[str, Any]:
    def multiply_weights(*values: Any) -> Any:
        product = math.prod(np.ones(row_count) * factor for factor in values)
        return None if np.all(product == 1) else product

    is_glm = type(model).__name__ == "GLM"
    if not is_glm:
        frequency_weights, weights = None, multiply_weights(getattr(model, "weights", 1.0))
    elif multiply_weights(model.var_weights) is None:
        frequency_weights, weights = multiply_weights(model.freq_weights, model.n_trials), None
    else:
        frequency_weights, weights = (
            multiply_weights(model.freq_weights),
            multiply_weights(model.var_weights, model.n_trials),
        )
    # statsmodels keeps the logarithm of an exposure.
    offsets = [offset for name in ("offset", "exposure") if (offset := getattr(model, name, None)) is not None]
    return {
        "freq_weights": frequency_weights,
        "weights": weights,
        "offset": np.ones(row_count) * sum(offsets) if offsets else None,
    }


def _extract_groups_or_time(fitted: Any, row_count: int) -> dict[str, Any]:
    """Return the `groups` or `time` option that corresponds to the covariance type of `fitted`."""
    covariance_type = str(getattr(fitted, "cov_type", "")).lower()
    if covariance_type == "hac":
        return {"time": np.arange(row_count)}
    if covariance_type == "cluster" and np.size(groups := fitted.cov_kwds["groups"]) == row_count:
        return {"groups": np.ravel(groups)}
    if covariance_type == "cluster" or "-" in covariance_type:
        raise InputError(
            "This model's errors are clustered in two ways, or are those of a panel, and Collinea clusters in one. "
            "Give the groups to use, as groups= with one label for each row."
        )
    return {}
