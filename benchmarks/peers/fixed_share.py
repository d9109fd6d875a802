"""Exponentiated gradient with fixed share, for combining forecasts under the squared error."""

import numpy as np
from scipy.special import softmax

# Rates are relative to the forecasters' mean squared error, so the grid has no units.
RELATIVE_RATES = 10.0 ** np.arange(-4, 3.5, 0.5)
SHARES = np.r_[0, 10.0 ** np.arange(-4, 0)]


def tune_fixed_share(forecasts: np.ndarray, y: np.ndarray) -> float:
    """Return the mean squared error at the best pair of `RELATIVE_RATES` and `SHARES`."""
    errors = forecasts - y[:, None]
    rates, shares = np.reshape(np.meshgrid(RELATIVE_RATES / np.mean(errors**2), SHARES), (2, -1, 1))
    weights = np.full((len(rates), errors.shape[1]), 1 / errors.shape[1])
    total_losses = np.zeros(len(rates))
    for row in errors:
        combined_errors = weights @ row
        total_losses += combined_errors**2
        with np.errstate(divide="ignore"):  # With a share of 0, a weight can underflow to 0.
            log_weights = np.log(weights) - rates * np.outer(2 * combined_errors, row)
        weights = (1 - shares) * softmax(log_weights, axis=1) + shares / len(row)
    return total_losses.min() / len(y)
