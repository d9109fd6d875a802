"""Validates a list of quantile levels, and keeps their predictions from crossing."""

import numbers
from typing import Any

import numpy as np


def convert_levels(quantile: Any) -> tuple[float, ...] | None:
    """Return the levels of a list, tuple or array, or None if `quantile` is a single number."""
    if isinstance(quantile, numbers.Real):
        return None
    try:
        levels = np.asarray(quantile)
    except ValueError:  # A ragged list.
        levels = np.zeros(0)
    if levels.ndim > 1 or not levels.size or levels.dtype.kind not in "iuf":
        raise ValueError(
            "`quantile` must be a number or a non-empty list of numbers, such as [0.05, 0.95]. "
            f"Got {quantile!r}."
        )
    return tuple(map(float, levels)) if levels.ndim else None


def get_levels(loss: Any, quantile: Any) -> tuple[float, ...] | None:
    """Return the levels to predict, or None unless `quantile` is a list and `loss` uses it."""
    return convert_levels(quantile) if loss == "quantile" else None


def sort_predictions(predictions: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Reorder the last axis so that it increases with the level.

    That never increases the sum of the levels' pinball losses.
    """
    ranks = np.argsort(np.argsort(levels, kind="stable"))
    return np.sort(predictions, axis=-1)[..., ranks]
