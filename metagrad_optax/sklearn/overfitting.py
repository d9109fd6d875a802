"""The validation losses by which an unpenalised `fit` decides whether more passes overfit."""

from typing import Any

import numpy as np

from metagrad_optax.sklearn.batch_objective import BatchObjective, Minimum


def is_significant(gains: np.ndarray, standard_errors: float) -> bool:
    """Return whether the sum of `gains` exceeds that many of its standard errors."""
    return gains.sum() > standard_errors * gains.std(ddof=1) * len(gains) ** 0.5


def compute_smoothed_losses(
    batch: BatchObjective, coefficients: np.ndarray, intercept: Any
) -> np.ndarray:
    """Return each row's loss. For classes, one wrong label is spread over all the rows.

    Without that label smoothing, ever larger weights would seem to help whenever a small
    validation set has no misclassified row.
    """
    losses = batch.compute_losses(coefficients, intercept)
    if not batch.objective.loss.is_classification:
        return losses
    wrong_labels = (batch.y + 1) % max(np.size(intercept), 2)
    return losses + batch.compute_losses(coefficients, intercept, wrong_labels) / len(losses)


def validate_minimum(
    minimum: Minimum, training: BatchObjective, validation: BatchObjective
) -> np.ndarray:
    """Return the validation rows' losses under a regression's `minimum` on the training rows."""
    coefficients = np.zeros(len(validation.columns))
    _, targets, sources = np.intersect1d(validation.columns, training.columns, return_indices=True)
    coefficients[targets] = minimum.coefficients[sources]
    return validation.compute_losses(coefficients, minimum.intercept)
