"""The forecast combiner."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from benchmarks import experts
from benchmarks.tasks import compute_geometric_mean
from metagrad_optax.sklearn import ForecastCombiner

RNG, ROUND_COUNT = np.random.default_rng(0), 2000
Y = 1e9 + RNG.normal(size=ROUND_COUNT).cumsum()
BEST_FORECASTER = np.arange(ROUND_COUNT) // 500
# The best forecaster's squared error is 0.04, and the others' 4.
FORECASTS = Y[:, None] + RNG.normal(size=(ROUND_COUNT, 4)) * np.where(
    BEST_FORECASTER[:, None] == np.arange(4), 0.2, 2
)


def compute_error(forecasts, y=Y):
    return np.mean((ForecastCombiner().fit(forecasts, y).predictions_ - y)[100:] ** 2)


def test_the_weights_track_a_changing_best_forecaster():
    model = ForecastCombiner().fit(FORECASTS, Y)
    assert model.progressive_loss_ == pytest.approx(np.mean((model.predictions_ - Y) ** 2), 1e-4)
    assert model.progressive_loss_ < 0.08
    assert np.mean(model.weights_history_.argmax(axis=1) == BEST_FORECASTER) > 0.97
    np.testing.assert_allclose(
        np.sum(model.weights_history_ * FORECASTS, axis=1), model.predictions_
    )
    assert model.weights_.sum() == pytest.approx(1)


def test_equally_accurate_forecasters_are_averaged(rng):
    assert compute_error(Y[:, None] + rng.normal(size=(ROUND_COUNT, 4))) < 1.05 / 4


def test_the_loss_is_scale_invariant():
    small = ForecastCombiner().fit((FORECASTS - 1e9) * 1e-9, (Y - 1e9) * 1e-9)
    assert small.progressive_loss_ * 1e18 == pytest.approx(
        ForecastCombiner().fit(FORECASTS, Y).progressive_loss_, 1e-4
    )


@pytest.mark.parametrize("row", [0, 50])
@pytest.mark.parametrize("column", [0, 1, 4], ids=["best", "other", "target"])
def test_an_outlier_has_no_lasting_effect(row, column):
    corrupted = np.c_[FORECASTS, Y]
    corrupted[row, column] = 1e15
    assert compute_error(corrupted[:, :4], corrupted[:, 4]) < 1.5 * compute_error(FORECASTS)


def test_a_biased_forecaster_is_excluded_until_it_recovers():
    biased = FORECASTS + np.outer(np.arange(ROUND_COUNT) < 1000, [0, 0, 0, 1e5])
    assert compute_error(biased) < 1.05 * compute_error(FORECASTS)


def test_a_sleeping_forecaster_has_zero_weight_and_regains_its_weight(rng):
    forecasts = Y[:, None] + rng.normal(size=(ROUND_COUNT, 4)) * [0.2, 2, 2, 2]
    asleep = np.arange(ROUND_COUNT) // 100 % 2 == 1
    forecasts[asleep, 0] = np.nan
    model = ForecastCombiner().fit(forecasts, Y)
    assert not model.weights_history_[asleep, 0].any()
    assert model.weights_history_[200::200, 0].mean() > 0.8
    assert model.predict([[np.nan, np.nan, 7.0, np.nan]]) == pytest.approx([7], 1e-12)


@pytest.mark.parametrize(("loss", "level"), [("quantile", 0.9), ("absolute", 0.5)])
@pytest.mark.slow
def test_quantiles(loss, level, rng):
    y = rng.exponential(size=ROUND_COUNT)
    model = ForecastCombiner(loss, quantile=level).fit(
        np.tile([0.0, 0.1, 3, 4], (ROUND_COUNT, 1)), y
    )
    assert model.predictions_[500:].mean() == pytest.approx(-np.log(1 - level), 0.12)


def test_chunks_and_pickles_equal_one_pass():
    single_pass, model = ForecastCombiner().fit(FORECASTS, Y), ForecastCombiner(keep_history=True)
    for rows in np.split(np.arange(ROUND_COUNT), [1, 2, 300]):
        expected = model.predict(FORECASTS[rows[:1]]) if rows[0] else FORECASTS[0].mean()
        model = pickle.loads(pickle.dumps(model.partial_fit(FORECASTS[rows], Y[rows])))
        assert model.predictions_[rows[0]] == pytest.approx(expected, abs=1e-5)
    np.testing.assert_array_equal(model.weights_history_, single_pass.weights_history_)
    np.testing.assert_array_equal(model.weights_, single_pass.weights_)


def test_invalid_rows_raise_and_leave_the_model_unchanged():
    model = ForecastCombiner().fit(FORECASTS, Y)
    before = pickle.dumps(model)
    for forecasts, y in (
        ([FORECASTS[0], FORECASTS[1] * np.nan], Y[:2]),
        (FORECASTS[:2], [1, None]),
        (FORECASTS[:2], [1, 1e300]),
    ):
        with pytest.raises(ValueError, match="row 1"):
            model.partial_fit(forecasts, y)
    assert pickle.dumps(model) == before


def test_arguments_have_scikit_learn_names():
    model = (
        ForecastCombiner()
        .fit(X=FORECASTS[:300], y=Y[:300])
        .partial_fit(X=FORECASTS[300:], y=Y[300:])
    )
    np.testing.assert_array_equal(
        model.predict(X=FORECASTS[:3]), ForecastCombiner().fit(FORECASTS, Y).predict(FORECASTS[:3])
    )


def test_the_plot_names_the_columns():
    ax = ForecastCombiner().fit(pd.DataFrame(FORECASTS, columns=[*"abcd"]), Y).plot_weights()
    assert [text.get_text() for text in ax.get_legend().texts] == [*"abcd"]


@pytest.mark.slow
def test_scikit_learn_estimator_checks():
    check_estimator(ForecastCombiner(), on_skip=None)


@pytest.mark.slow
def test_real_forecasts_are_close_to_tuned_fixed_share(data):
    assert compute_geometric_mean(experts.measure_loss_ratios()["ForecastCombiner"]) < 1.0
