"""Random sets of forecasts with faults, and the two peers that the combiner is compared with."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROUND_COUNT, WARMUP_ROUND_COUNT = 2000, 50


class SpoiledForecasts(NamedTuple):
    """The forecasts, the targets, and the mask of the rounds to score.

    The first round of a fault is not scored, since no method can know of it. Nor are the rounds
    whose target is wrong.
    """

    forecasts: np.ndarray
    y: np.ndarray
    is_scored: np.ndarray

    def compute_error(self, predictions: np.ndarray) -> float:
        return float(np.mean((predictions - self.y)[self.is_scored] ** 2))


# Each takes a generator, the forecasts of a stretch and a magnitude, and returns their replacement.
FORECAST_FAULTS: dict[str, Callable] = {
    "constant": lambda rng, x, size: np.full_like(x, size),
    "offset": lambda rng, x, size: x + size,
    "scaled": lambda rng, x, size: x * size,
    "noise": lambda rng, x, size: x + size * rng.normal(size=x.shape),
    "stuck": lambda rng, x, size: np.broadcast_to(x[0], x.shape),
    "intermittent": lambda rng, x, size: x + size * (np.arange(len(x)) % 37 == 0)[:, None],
    "asleep": lambda rng, x, size: np.full_like(x, np.nan),
}
FAULTS = (*FORECAST_FAULTS, "wrong_targets", "near_zero", "other_units")


def _make_clean_forecasts(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return forecasts with unequal noise and bias, whose ranking may change, and the targets."""
    signal = 20 + 10 * np.sin(np.arange(ROUND_COUNT) / 30) + rng.normal(size=ROUND_COUNT)
    regime_count = rng.choice([1, 1, 4])
    deviations = np.exp(rng.choice([0.2, 1, 2]) * rng.normal(size=(regime_count, count)))
    biases = rng.choice([0, 1]) * rng.normal(size=count)
    errors = biases + rng.normal(size=(ROUND_COUNT, count))
    errors *= np.repeat(deviations, ROUND_COUNT // regime_count, axis=0)
    return signal[:, None] + errors, signal + rng.choice([0, 1]) * rng.normal(size=ROUND_COUNT)


def make_spoiled_forecasts(seed: int) -> SpoiledForecasts:
    """Return 2, 3 or 6 forecasters with one to three faults, in stretches that do not overlap."""
    rng = np.random.default_rng(seed)
    count, fault_count = rng.choice([2, 3, 6]), rng.integers(1, 4)
    forecasts, y = _make_clean_forecasts(rng, count)
    is_scored = np.arange(ROUND_COUNT) >= WARMUP_ROUND_COUNT
    bounds = np.sort(rng.choice(ROUND_COUNT, 2 * fault_count, replace=False))
    for start, stop in bounds.reshape(-1, 2):
        fault, size = rng.choice(FAULTS), rng.choice([-1, 1]) * 10 ** rng.uniform(1, 9)
        rows = np.arange(start, min(stop, start + rng.choice([1, 20, ROUND_COUNT, ROUND_COUNT])))
        is_scored[start] = False
        if fault in FORECAST_FAULTS:
            entries = np.ix_(rows, rng.permutation(count)[: rng.integers(1, count)])
            forecasts[entries] = FORECAST_FAULTS[fault](rng, forecasts[entries], size)
        elif fault == "wrong_targets":
            y[rows], is_scored[rows] = size, False
        elif fault == "near_zero":
            rows = rows[rows % 24 < 12]
            forecasts[rows], y[rows] = rng.normal(size=(len(rows), count)) / size, 0
        else:
            forecasts[rows], y[rows], is_scored[rows] = (
                forecasts[rows] * size,
                y[rows] * size,
                False,
            )
    return SpoiledForecasts(forecasts, y, is_scored)


def predict_equal_weights(forecasts: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.nanmean(forecasts, axis=1)


def predict_mlpol(forecasts: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the predictions of ML-Poly (Gaillard, Stoltz and van Erven, 2014) on squared errors.

    A weight is the positive part of the linearised regret, over the sum of the squared regrets
    plus the largest squared regret against any forecaster.
    """
    regret_sums, square_sums = np.zeros((2, forecasts.shape[1]))
    predictions, max_square = np.empty(len(y)), 0.0
    for index, (row, target) in enumerate(zip(forecasts, y, strict=True)):
        is_awake = ~np.isnan(row)
        weights = is_awake * np.maximum(regret_sums, 0)
        weights = weights / (square_sums + max_square) if weights.any() else is_awake
        predictions[index] = prediction = weights[is_awake] @ row[is_awake] / weights.sum()
        regrets = np.where(is_awake, (prediction - target) * (prediction - row), 0)
        regret_sums, square_sums = regret_sums + regrets, square_sums + regrets**2
        max_square = max(max_square, np.max(regrets**2))
    return predictions
