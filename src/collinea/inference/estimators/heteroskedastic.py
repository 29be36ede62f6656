"""Heteroskedasticity-consistent standard errors, as R's `sandwich::vcovHC` computes them."""

from collinea.errors import InputError
from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.sandwich import compute_row_meat


class HC1Estimator:
    """White's estimator times n/(n − k)."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the HC1 covariance, from one pass over the rows."""
        _require_rows(inputs, "HC1")
        meat, _ = compute_row_meat(inputs.row_source, inputs.whitened_fit, leverage_power=0, with_df=False)
        scaled_meat = meat.matrix * inputs.informative_sample_size / inputs.residual_df
        return Covariance("hc1", inputs.compute_covariance_root(scaled_meat), inputs.residual_df)


class HC3Estimator:
    """White's estimator with each residual divided by 1 − leverage. A row of leverage 1 takes the pooled variance."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the HC3 covariance, from one pass over the rows."""
        _require_rows(inputs, "HC3")
        if inputs.fixed_effects and not inputs.fixed_effects.absorber.has_exact_leverage:
            raise InputError("HC3 errors need each row's leverage, which so many absorbed levels put out of reach.")
        meat, _ = compute_row_meat(inputs.row_source, inputs.whitened_fit, leverage_power=1, with_df=False)
        completed_meat = meat.matrix + inputs.sigma**2 * meat.singleton_projection
        return Covariance("hc3", inputs.compute_covariance_root(completed_meat), inputs.residual_df)


def _require_rows(inputs: CovarianceInput, estimator_name: str) -> None:
    """Raise `InputError` if the rows cannot be scanned again."""
    if not inputs.row_source.has_rows:
        raise InputError(f"{estimator_name} errors are not computed: the rows were changed or read only once.")
