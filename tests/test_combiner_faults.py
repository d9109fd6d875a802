"""The forecast combiner on forecasts whose scale varies, and on forecasters that fail."""

import numpy as np
import pytest

from benchmarks import experts
from benchmarks.spoiled_forecasts import predict_equal_weights, predict_mlpol
from metagrad_optax.sklearn import ForecastCombiner

ROUND_COUNT = 3000
ROUNDS = np.arange(ROUND_COUNT)


def make_forecasts(rng, deviations):
    y = 100 + rng.normal(size=ROUND_COUNT).cumsum()
    return y[:, None] + rng.normal(size=(ROUND_COUNT, len(deviations))) * deviations, y


def compute_losses(forecasts, y):
    return (ForecastCombiner().fit(forecasts, y).predictions_ - y) ** 2


def compute_best_loss(deviations):
    """Return the loss of the best weights for independent errors: the inverse variances."""
    return 1 / np.sum(np.power(deviations, -2.0))


@pytest.mark.parametrize("night_error", [0, 1e-12, 1e-3, 0.1])
@pytest.mark.parametrize("period", [24, 600])
def test_rounds_with_tiny_errors_do_not_disturb_the_others(night_error, period, rng):
    forecasts, y = make_forecasts(rng, [5, 7, 15])
    is_night = ROUNDS % period < period // 2
    forecasts[is_night] = night_error * rng.uniform(-1, 1, (is_night.sum(), 3))
    y[is_night] = 0
    assert compute_losses(forecasts, y)[~is_night].mean() < 1.1 * compute_best_loss([5, 7, 15])


@pytest.mark.parametrize(("noise", "relative_noise"), [(0.3, 0), (1.5, 0), (0.01, 0.3)])
@pytest.mark.parametrize("zero_noise", [0, 1e-3, 0.1])
def test_rare_demand_is_learned_as_well_as_by_mlpol(noise, relative_noise, zero_noise, rng):
    losses = np.zeros(3)
    for _ in range(3):
        y = (rng.random(ROUND_COUNT) < 0.01) * rng.uniform(20, 40, ROUND_COUNT)
        forecasts = rng.normal(size=(ROUND_COUNT, 3))
        forecasts[:, :2] *= zero_noise
        forecasts[:, 2] = y + forecasts[:, 2] * (noise + relative_noise * y)
        peers = [(f(forecasts, y) - y) ** 2 for f in (predict_mlpol, predict_equal_weights)]
        # Until the first demand, nothing speaks for the third forecaster.
        is_scored = (y > 0).argmax() < ROUNDS
        losses += np.mean([compute_losses(forecasts, y), *peers], axis=1, where=is_scored[None])
    assert losses[0] < min(losses[1:])


@pytest.mark.parametrize("value", [1e9, -9999, 0, 1e100])
@pytest.mark.parametrize("columns", [[0], [0, 1], [1, 2]])
def test_predictions_are_sound_from_the_first_label_of_a_fault(value, columns, rng):
    forecasts, y = make_forecasts(rng, [1, 1.5, 2])
    y, forecasts = y + 500, forecasts + 500
    forecasts[1000:2000, columns] = value
    losses = compute_losses(forecasts, y)
    assert losses[1001:].max() < 100
    assert losses[1001:2000].mean() < 1.15 * compute_best_loss(np.delete([1, 1.5, 2], columns))
    assert losses[2000:].mean() < 1.15 * compute_best_loss([1, 1.5, 2])


def test_the_weights_and_predict_exclude_a_failed_forecaster(rng):
    forecasts, y = make_forecasts(rng, [1, 1, 1])
    forecasts[1000:, 0] = 1e9
    model = ForecastCombiner().fit(forecasts[:1001], y[:1001])
    assert model.weights_[0] == 0
    np.testing.assert_allclose(model.predict(forecasts[1001:]), forecasts[1001:] @ model.weights_)


def test_the_leader_is_used_between_its_recurring_faults(rng):
    forecasts, y = make_forecasts(rng, [0.1, 2, 2])
    is_fault = rng.random(ROUND_COUNT) < 0.02
    forecasts[is_fault, 0] = 1e9 * rng.normal(size=is_fault.sum())
    losses, is_later = compute_losses(forecasts, y), is_fault.argmax() < ROUNDS
    assert losses[is_later].max() < 100
    assert losses[is_later & ~is_fault][100:].mean() < 1.2 * 0.1**2


def test_each_forecaster_may_fail_in_turn(rng):
    forecasts, y = make_forecasts(rng, [1, 1, 1])
    starts = [500, 1000, 1500, 2000, 2500]
    for index, start in enumerate(starts):
        forecasts[start : start + 400 : 20, index % 3] = 10.0 ** (9 - index)
    assert np.delete(compute_losses(forecasts, y), starts).max() < 100


def test_forecasters_that_recover_from_a_common_fault_are_found(rng):
    forecasts, y = make_forecasts(rng, [1, 1, 1])
    forecasts[1000:1100] = [1e9, 2e9, -1e9]
    forecasts[1100:, 2] = -1e9
    assert compute_losses(forecasts, y)[1110:].max() < 100


@pytest.mark.parametrize("other_noise", [0.3, 1, 50, 1e4])
def test_a_clear_leader_keeps_its_weight(other_noise, rng):
    deviations = [0.1, other_noise, other_noise, other_noise]
    forecasts, y = make_forecasts(rng, deviations)
    assert compute_losses(forecasts, y)[100:].mean() < 1.15 * compute_best_loss(deviations)


def test_a_forecaster_that_starts_late_does_not_exclude_the_others(rng):
    forecasts, y = make_forecasts(rng, [1, 1, 30])
    forecasts[:1000, 2] = np.nan
    weights = ForecastCombiner().fit(forecasts, y).weights_history_
    assert weights[1000, :2].min() > 0.1
    assert weights[1100:, 2].mean() < 0.02


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 120), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.slow
def test_spoiled_forecasts_are_never_far_behind_mlpol_or_equal_weights(seeds):
    ratios = experts.measure_spoiled_ratios(seeds)
    assert ratios.max() < 2, ratios.nlargest(3)
    assert ratios.median() < 1
