"""The best fixed weights in hindsight, against which regret is measured."""

import numpy as np
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression

from benchmarks.peers.scoring import compute_losses

# The factor on ‖weights‖²/2 that keeps the logistic weights finite on separable data.
LOGISTIC_RIDGE = 1e-4


def fit_comparator(X: np.ndarray, y: np.ndarray, loss: str) -> np.ndarray:
    if loss == "squared":
        return np.linalg.lstsq(X, y)[0]
    if loss == "logistic":
        model = LogisticRegression(
            alpha=LOGISTIC_RIDGE, fit_intercept=False, solver="newton-cholesky", tol=1e-12
        )
        return model.fit(X, y).coef_[0]
    # The weights are the multipliers of the dual linear programme's equality constraints.
    bounds = np.sort(np.c_[np.zeros_like(y), y]) if loss == "hinge" else (-1, 1)
    return -linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=bounds).eqlin.marginals


def describe_comparator(X: np.ndarray, y: np.ndarray, loss: str) -> dict[str, float]:
    weights = fit_comparator(X, y, loss)
    return {
        "best_loss": compute_losses(loss, X @ weights, y).sum(),
        "u_norm2": np.linalg.norm(weights),
        "u_norm_inf": np.abs(weights).max(),
        "max_prediction": np.abs(X @ weights).max(),
    }
