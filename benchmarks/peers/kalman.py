"""A Kalman filter for a random walk in the weights; for the logistic loss, an extended one."""

import numpy as np
from scipy.special import expit

from benchmarks.peers.scoring import compute_losses

PROCESS_NOISES = np.r_[0, 10.0 ** np.arange(-7, 3)]
# Without a floor, a confident error leaves the covariance large, and the next step overshoots.
MIN_LOGISTIC_CURVATURE = 0.01


def predict_kalman(X: np.ndarray, y: np.ndarray, loss: str, block_size: int) -> np.ndarray:
    """Return the predictions, with a column for each of `PROCESS_NOISES`.

    The prior covariance is the identity, and the observation noise of the squared loss is 1. Each
    block of `block_size` rows is predicted with the weights from before that block.
    """
    identity = np.eye(X.shape[1])
    process_covariances = PROCESS_NOISES[:, None, None] * identity
    weights, covariances = np.zeros((len(PROCESS_NOISES), X.shape[1])), identity
    predictions = np.empty((len(y), len(PROCESS_NOISES)))
    for index, (x, target) in enumerate(zip(X, y, strict=True)):
        if index % block_size == 0:
            predictions[index : index + block_size] = X[index : index + block_size] @ weights.T
        scores = weights @ x
        if loss == "squared":
            residuals, curvatures = target - scores, np.ones_like(scores)
        else:
            probabilities = expit(scores)
            residuals = (target > 0) - probabilities
            curvatures = np.maximum(probabilities * (1 - probabilities), MIN_LOGISTIC_CURVATURE)
        covariances = covariances + process_covariances
        directions = covariances @ x
        gains = directions / (1 + curvatures * (directions @ x))[:, None]
        weights = weights + residuals[:, None] * gains
        covariances -= np.einsum("k,ki,kj->kij", curvatures, gains, directions)
    return predictions


def tune_kalman(
    X: np.ndarray, y: np.ndarray, loss: str, first_row: int, block_size: int = 1
) -> float:
    """Return the mean loss from `first_row` on, at the best process noise.

    `X` has no intercept column. It and a regression's target are standardised in hindsight.
    """
    deviations = X.std(axis=0)
    X = np.c_[(X - X.mean(axis=0)) / np.where(deviations > 0, deviations, 1), np.ones(len(y))]
    offset, scale = (y.mean(), y.std()) if loss == "squared" else (0, 1)
    predictions = offset + scale * predict_kalman(X, (y - offset) / scale, loss, block_size)
    return np.nanmin(compute_losses(loss, predictions, y[:, None])[first_row:].mean(axis=0))
