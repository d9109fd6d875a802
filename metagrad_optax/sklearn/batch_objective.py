"""The objective over a whole data set, and an estimate of its minimum for `fit`'s stopping rule."""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

from metagrad_optax.linear_model.centering import FLOAT64_TOLERANCE
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.streaming import conversion

# L-BFGS stores up to this many correction pairs, or fewer to stay within this many elements.
MAX_CORRECTION_PAIRS, MAX_CORRECTION_ELEMENTS = 30, 2**25
# It stops when a step gains less than this fraction of the initial objective. At a loss's
# non-differentiable points it gains little per step, and needs long line searches.
RELATIVE_TOLERANCE, MAX_ITERATIONS, MAX_LINE_SEARCH_STEPS = 1e-12, 1000, 100


class Minimum(NamedTuple):
    """The lowest value found, and the weights that attain it."""

    value: float
    coefficients: np.ndarray
    intercept: Any


class BatchObjective:
    """The objective on fixed rows. Coefficients have a row for each of `columns`, those in use."""

    def __init__(
        self, X: Any, y: np.ndarray, sample_weight: np.ndarray, objective: Objective
    ) -> None:
        if sparse.issparse(X):
            self.columns, X = conversion.drop_empty_columns(X)
        else:
            self.columns = np.arange(X.shape[1])
        self.X, self.y, self.objective = X.astype(float, copy=False), y, objective
        self.row_weights = sample_weight / sample_weight.sum()

    def compute_losses(self, coefficients: np.ndarray, intercept: Any, y: Any = None) -> np.ndarray:
        """Return each row's term of the weighted mean loss, for its own target or that in `y`."""
        scores, y = self.X @ coefficients + intercept, self.y if y is None else y
        return self.row_weights * self.objective.evaluate_scores(scores, y)[0]

    def compute_value(self, coefficients: np.ndarray, intercept: Any) -> float:
        loss = self.compute_losses(coefficients, intercept).sum()
        return loss + self._compute_penalty(coefficients)

    def _compute_penalty(self, coefficients: np.ndarray) -> float:
        return self.objective.alpha / 2 * np.vdot(coefficients, coefficients)

    def estimate_minimum(
        self, coefficients: np.ndarray, intercept: Any, fit_intercept: bool
    ) -> Minimum:
        """Return the lowest value that L-BFGS finds from these weights, on standardised columns."""
        X, row_weights, alpha = self.X, self.row_weights, self.objective.alpha
        initial_value = self.compute_value(coefficients, intercept)
        if not initial_value > 0:
            return Minimum(initial_value, coefficients, intercept)
        means = fit_intercept * (row_weights @ X)
        if sparse.issparse(X):
            variances = np.maximum(row_weights @ X.power(2) - means**2, 0)
        else:
            variances = row_weights @ (X - means) ** 2
        scores = X @ coefficients + intercept
        # A unit step moves the scores by about the loss over its derivative, at any scale of y.
        derivatives = self.objective.evaluate_scores(scores, self.y)[1].reshape(len(scores), -1)
        curvature = (row_weights @ derivatives**2).mean() / initial_value or 1.0
        variances = np.where(variances > (FLOAT64_TOLERANCE * means) ** 2, variances, 0)
        curvatures = np.append(curvature * variances + alpha, curvature)
        scales = (initial_value / np.where(curvatures > 0, curvatures, np.inf)) ** 0.5
        scales[-1] *= fit_intercept
        shape = (*coefficients.shape[1:], len(scales))

        def compute_value_and_gradient(step: np.ndarray) -> tuple[float, np.ndarray]:
            change = (step.reshape(shape) * scales).T
            new_coefficients = coefficients + change[:-1]
            new_scores = scores + X @ change[:-1] + (change[-1] - means @ change[:-1])
            losses, derivatives = self.objective.evaluate_scores(new_scores, self.y)
            derivatives = (derivatives.T * row_weights).T
            total = derivatives.sum(axis=0)
            gradient = (
                X.T @ derivatives - np.multiply.outer(means, total) + alpha * new_coefficients
            )
            gradient = np.concatenate([gradient, total[None]]).T * scales
            value = row_weights @ losses + self._compute_penalty(new_coefficients)
            return value / initial_value, gradient.ravel() / initial_value

        size = int(np.prod(shape))
        options = {
            "maxcor": int(np.clip(MAX_CORRECTION_ELEMENTS // (2 * size), 3, MAX_CORRECTION_PAIRS)),
            "ftol": RELATIVE_TOLERANCE,
            "gtol": 0,
            "maxiter": MAX_ITERATIONS,
            "maxls": MAX_LINE_SEARCH_STEPS,
        }
        solution = optimize.minimize(
            compute_value_and_gradient, np.zeros(size), jac=True, method="L-BFGS-B", options=options
        )
        step = solution.x if solution.fun < 1 else np.zeros(size)
        change, value = (step.reshape(shape) * scales).T, initial_value * min(1, solution.fun)
        intercept = intercept + change[-1] - means @ change[:-1]
        return Minimum(value, coefficients + change[:-1], intercept)

    def estimate_null_value(self, minimum: Minimum, fit_intercept: bool) -> float:
        """Return the lowest value with all coefficients 0. The search starts at the mean score."""
        scores = self.X @ minimum.coefficients + minimum.intercept
        no_columns = np.zeros((len(self.y), 0))
        null = BatchObjective(no_columns, self.y, self.row_weights, self.objective)
        intercept = fit_intercept * (self.row_weights @ scores)
        if not fit_intercept:
            return null.compute_value(minimum.coefficients[:0], intercept)
        return null.estimate_minimum(minimum.coefficients[:0], intercept, fit_intercept).value
