"""AdaGrad, Adam, COCOB and DoG on a linear model, from zero weights and in float64."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from scipy import sparse, special

import metagrad_optax as mg
from benchmarks.grid_search import search_grid
from metagrad_optax.demo import ADAGRAD_RATES as RATES
from metagrad_optax.demo import build_adagrad


def measure_total_losses(X: np.ndarray, y: np.ndarray, loss: str) -> dict[str, float]:
    """Return each optimizer's summed loss. AdaGrad and Adam have the best of `RATES`."""

    def sum_losses(tx: optax.GradientTransformation) -> jax.Array:
        return mg.run_linear(tx, X, y, loss).losses.sum()

    def sweep_rates(factory: Callable[[jax.Array], optax.GradientTransformation]) -> float:
        return float(np.nanmin(jax.vmap(lambda rate: sum_losses(factory(rate)))(RATES)))

    with jax.enable_x64():
        totals = {
            "adagrad_tuned": sweep_rates(build_adagrad),
            "adam_tuned": sweep_rates(optax.adam),
            "cocob": float(sum_losses(optax.contrib.cocob())),
            "dog": float(sum_losses(optax.contrib.dog())),
        }
    jax.clear_caches()
    return totals


def _evaluate_scores(loss: str, scores: np.ndarray, target: float) -> tuple[float, np.ndarray]:
    """Return one row's loss, and its gradient with respect to `scores`."""
    if loss == "squared":
        return (scores[0] - target) ** 2, 2 * (scores - target)
    if loss == "logistic":
        return np.logaddexp(0, -target * scores[0]), -target * special.expit(-target * scores)
    log_probabilities = scores - np.logaddexp.reduce(scores)
    is_target = np.arange(len(scores)) == target
    return -log_probabilities[int(target)], np.exp(log_probabilities) - is_target


def measure_sparse_adagrad(X: sparse.csr_array, y: np.ndarray, loss: str, rate: float) -> float:
    """Return AdaGrad's mean loss. With the softmax loss, `y` holds class indices."""
    score_count = int(y.max()) + 1 if loss == "softmax" else 1
    weights, square_sums = np.zeros((2, X.shape[1], score_count))
    total_loss = 0.0
    for start, stop, target in zip(X.indptr[:-1], X.indptr[1:], y, strict=True):
        columns, values = X.indices[start:stop], X.data[start:stop]
        row_loss, slopes = _evaluate_scores(loss, values @ weights[columns], target)
        gradient = np.outer(values, slopes)
        square_sums[columns] += gradient**2
        weights[columns] -= rate * gradient / np.sqrt(square_sums[columns] + 1e-30)
        total_loss += row_loss
    return total_loss / len(y)


def tune_sparse_adagrad(X: sparse.csr_array, y: np.ndarray, loss: str) -> float:
    """Return the mean loss at the best of `RATES`, found by a local search from the rate ¼."""
    losses = {}

    def measure_rate(rate: float) -> float:
        return losses.setdefault(rate, measure_sparse_adagrad(X, y, loss, rate))

    return losses[search_grid(RATES.tolist(), 0.25, measure_rate)]
