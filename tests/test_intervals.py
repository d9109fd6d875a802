"""Calibrated quantiles, lists of levels, and several targets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from sklearn.linear_model import Ridge

import metagrad_optax as mg
from benchmarks import horizon as benchmark
from benchmarks.drift import load_drift_tasks
from metagrad_optax import river
from metagrad_optax.linear_model.serving import calibration
from metagrad_optax.sklearn import MetaGradRegressor

X = np.random.default_rng(0).normal(size=(5000, 4))
MEAN, NOISE = X @ [1, -2, 0.5, 3], np.random.default_rng(1).normal(size=5000)
Y = MEAN + NOISE
# Smooth noise, which a tracking learner predicts far better one row ahead than many.
SMOOTH_Y = MEAN + signal.lfilter([1], [1, -0.9], NOISE)
TARGETS = np.c_[Y, 100 - 1e3 * X[:, 0] + NOISE]


def compute_coverage(predictions, y):
    return np.mean((predictions[:, 0] <= y) & (y <= predictions[:, 1]))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_residual_quantile_is_accurate_at_any_scale(scale, dtype):
    residuals, weights = scale * (NOISE[:300] + 1), 1.0 + np.arange(300) % 3
    cdf = calibration.init(dtype)
    for count, (residual, weight) in enumerate(zip(residuals, weights, strict=True), 1):
        cdf = calibration.update(cdf, float(residual), float(weight), 1 / count)
    for level in (0.05, 0.5, 0.95):
        quantile = calibration.compute_quantile(cdf, level)
        assert np.average(residuals <= quantile, weights=weights) == pytest.approx(level, abs=0.015)


@pytest.mark.parametrize("level", [0.01, 0.99])
@pytest.mark.parametrize("call_count", [1, 50])
def test_an_extreme_level_is_calibrated(level, call_count):
    model = MetaGradRegressor("quantile", quantile=level)
    for rows in np.split(np.arange(5000), call_count):
        model.partial_fit(X[rows], Y[rows])
    assert stats.norm.cdf(model.predict(X) - MEAN).mean() == pytest.approx(level, abs=0.005)


def test_fit_calibrates_an_extreme_level():
    model = MetaGradRegressor("quantile", quantile=0.99, max_iter=2).fit(X, Y)
    assert stats.norm.cdf(model.predict(X) - MEAN).mean() == pytest.approx(0.99, abs=0.005)


@pytest.mark.parametrize("rank", [None, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.parametrize("horizon", [1, 48])
def test_an_interval_covers_its_share_of_correlated_noise(horizon, rank):
    row_count = 1500 if horizon == 1 else 5000
    model = MetaGradRegressor("quantile", quantile=[0.05, 0.95], rank=rank)
    predictions = benchmark.predict_in_blocks(model, X[:row_count], SMOOTH_Y[:row_count], horizon)
    assert 0.87 < compute_coverage(predictions[500:], SMOOTH_Y[500:row_count]) < 0.93
    # The exact interval for fixed weights is 7.5 wide.
    assert np.diff(predictions[500:]).mean() < 1.2 * 7.5


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [1, 48])
def test_run_linear_calibrates_through_a_constant_column(horizon):
    features = np.c_[np.full(5000, 7.0), X]
    run = mg.run_linear(
        mg.metagrad(), features, SMOOTH_Y, "quantile", quantile=0.95, horizon=horizon
    )
    assert np.mean(run.predictions[500:] > SMOOTH_Y[500:]) == pytest.approx(0.95, abs=0.015)


def test_levels_keep_their_order_and_never_cross():
    levels, distant_rows = [0.6, 0.4, 0.5], 1e3 * X[:100]
    model = MetaGradRegressor("quantile", quantile=np.array(levels)).partial_fit(X, Y)
    singles = [MetaGradRegressor("quantile", quantile=x).partial_fit(X, Y) for x in levels]
    np.testing.assert_array_equal(model.coef_, [single.coef_ for single in singles])
    assert np.any(singles[0].predict(distant_rows) < singles[1].predict(distant_rows))
    predictions = pickle.loads(pickle.dumps(model)).predict(distant_rows)
    assert np.all(np.diff(predictions[:, [1, 2, 0]]) >= 0)
    assert model.progressive_loss_ == pytest.approx(np.mean([x.progressive_loss_ for x in singles]))
    assert 0.7 < model.score(X, Y) < 0.8


@pytest.mark.slow
def test_river_predicts_each_level():
    model, predictions = river.MetaGradRegressor("quantile", [0.95, 0.05]), []
    for x, target in zip(X[:1500].tolist(), SMOOTH_Y, strict=False):
        prediction = model.predict_one(dict(enumerate(x)))
        predictions.append([prediction[0.05], prediction[0.95]])
        model.learn_one(dict(enumerate(x)), target)
    assert 0.87 < compute_coverage(np.array(predictions[500:]), SMOOTH_Y[500:1500]) < 0.93
    assert pickle.loads(pickle.dumps(model)).predict_one({0: 1}) == model.predict_one({0: 1})


@pytest.mark.parametrize("quantile", [[], [[0.1, 0.9]], [0.1, 1.0], ["low"], [0.1, [0.2]], None])
def test_invalid_levels_are_rejected(quantile):
    with pytest.raises(ValueError, match="`quantile` must"):
        MetaGradRegressor("quantile", quantile=quantile).partial_fit(X, Y)
    with pytest.raises(ValueError, match="`quantile` must"):
        river.MetaGradRegressor("quantile", quantile)


def test_a_list_of_levels_is_rejected_where_it_has_no_output():
    with pytest.raises(ValueError, match="requires one target"):
        MetaGradRegressor("quantile", quantile=[0.1, 0.9]).fit(X, TARGETS)
    with pytest.raises(ValueError, match="single level"):
        mg.run_linear(mg.metagrad(), X, Y, "quantile", quantile=[0.1, 0.9])


def test_several_targets_match_ridge_and_separate_models():
    model = MetaGradRegressor(max_iter=2).fit(X, pd.DataFrame(TARGETS))
    exact = Ridge(0).fit(X, TARGETS)
    np.testing.assert_allclose(model.coef_, exact.coef_, atol=0.1, strict=True)
    np.testing.assert_allclose(model.intercept_, exact.intercept_, atol=0.1, strict=True)
    singles = [MetaGradRegressor(max_iter=2).fit(X, y[:, None]).predict(X) for y in TARGETS.T]
    np.testing.assert_allclose(model.predict(X), np.stack(singles, axis=1), 1e-9)


@pytest.mark.slow
def test_several_targets_can_be_edited_and_keep_their_count():
    model = MetaGradRegressor().partial_fit(X[:500], TARGETS[:500])
    expected = model.predict(X) + np.outer(X[:, 2], [0, 5])
    model.coef_[1, 2] += 5
    model = pickle.loads(pickle.dumps(model))
    for y, message in (
        (Y, "2 outputs"),
        (np.c_[TARGETS, Y], "2 outputs"),
        (np.c_[Y, np.where(np.arange(5000) == 9, np.nan, Y)], "row 9"),
        (np.c_[Y, np.where(np.arange(5000) == 9, 3e38, Y)], "row 9"),
    ):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(X, y)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["air_quality", "vic_electricity"])
def test_intervals_on_real_streams_beat_refitted_quantile_regression(name, data):
    (task,) = load_drift_tasks(name)
    task = task._replace(X=task.X[:7200], y=task.y[:7200])
    _, peer_loss = benchmark.score_interval(task, benchmark.predict_refitted_interval(task))
    for horizon in benchmark.INTERVAL_HORIZONS:
        coverage, loss = benchmark.score_interval(task, benchmark.predict_interval(task, horizon))
        assert 0.87 < coverage < 0.93
        assert loss < peer_loss
