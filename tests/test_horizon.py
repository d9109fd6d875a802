"""Predictions that are made before the labels of earlier rows arrive."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from river import evaluate, linear_model, metrics, preprocessing
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, r2_score

import metagrad_optax as mg
from benchmarks import horizon as benchmark
from benchmarks.drift import load_drift_tasks
from benchmarks.tasks import compute_geometric_mean
from metagrad_optax import river
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving import mixture
from metagrad_optax.river import delays
from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor

ROW_COUNT, HORIZON, WEIGHTS = 2400, 48, np.array([1, -2, 0.5, 3])
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
NOISE = np.random.default_rng(1).normal(size=ROW_COUNT)
# Each block ends at a peak of the wave, so the last residual is the worst guide to the next block.
WAVE = 3 * np.cos(2 * np.pi * np.arange(ROW_COUNT) / 24)
Y = X @ WEIGHTS + WAVE + 0.3 * NOISE
# The squared error of the best fixed weights.
FIXED_LOSS = np.var(Y - X @ WEIGHTS)
WIDE_X = sparse.csr_array(np.c_[X, np.random.default_rng(2).random((ROW_COUNT, 600)) < 0.003])
parametrize_rows = pytest.mark.parametrize("features", [X, WIDE_X], ids=["dense", "sparse"])


def copy_through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def compute_block_loss(model, features, y, block_size=HORIZON, first_row=480):
    predictions = benchmark.predict_in_blocks(model, features, y, block_size)
    return np.mean((predictions - y)[first_row:] ** 2)


def add_ones(features):
    ones = np.ones((features.shape[0], 1))
    return sparse.hstack([features, ones], "csr") if sparse.issparse(features) else np.c_[X, ones]


@parametrize_rows
def test_the_default_suits_the_size_of_the_calls(features):
    ramp = np.arange(ROW_COUNT) % 200 / 20  # Each block starts far from where the last one ended.
    y = X @ WEIGHTS + ramp + 0.3 * NOISE
    default, one_row = (
        compute_block_loss(MetaGradRegressor(horizon=horizon), features, y, 200, first_row=1000)
        for horizon in (None, 1)
    )
    assert default < 1.15 * np.var(ramp)
    assert one_row > 2 * np.var(ramp)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_trend_is_extrapolated_at_any_scale(scale):
    y = X @ WEIGHTS + 0.1 * np.arange(ROW_COUNT) + 0.3 * NOISE
    loss = compute_block_loss(MetaGradRegressor(), X / scale, scale * y) / scale**2
    # Even exact weights, if they were frozen for a block, would have the error 0.1²·48²/3.
    assert loss < 0.5 * 0.1**2 * HORIZON**2 / 3


@pytest.mark.parametrize("row", [0, 300, 335])
@pytest.mark.parametrize("column", [0, 4], ids=["feature", "target"])
def test_an_outlier_does_not_freeze_the_mixture(row, column):
    rows = np.c_[X, Y + 0.1 * np.maximum(np.arange(ROW_COUNT) - 1000, 0)]
    clean_loss = compute_block_loss(MetaGradRegressor(), X, rows[:, 4], first_row=1800)
    rows[row, column] = 1e6
    loss = compute_block_loss(MetaGradRegressor(), rows[:, :4], rows[:, 4], first_row=1800)
    assert loss < 2 * clean_loss


def test_single_rows_return_to_the_optimizers_own_weights():
    models = [MetaGradRegressor(horizon=horizon) for horizon in (None, 1)]
    for model in models:
        model.partial_fit(X[:200], Y[:200])
    assert not np.allclose(*(model.intercept_ for model in models), atol=0.1)
    for model in models:
        for row in range(200, 210):
            model.partial_fit(X[row : row + 1], Y[row : row + 1])
    np.testing.assert_allclose(*(model.predict(X) for model in models), atol=1e-4)
    assert models[0].progressive_loss_ == pytest.approx(models[1].progressive_loss_, 1e-6)


def test_a_short_call_keeps_the_horizon():
    model = MetaGradRegressor()
    benchmark.predict_in_blocks(model, X[:961], Y[:961], HORIZON)
    assert np.mean((model.predict(X) - Y) ** 2) < 1.15 * FIXED_LOSS


@parametrize_rows
def test_the_progressive_loss_is_that_of_blocks_at_the_stated_horizon(features):
    model = MetaGradRegressor(horizon=HORIZON).partial_fit(features[:480], Y[:480])
    total = 480 * model.progressive_loss_
    for start in range(480, 960, HORIZON):
        rows = slice(start, start + HORIZON)
        total += np.sum((model.predict(features[rows]) - Y[rows]) ** 2)
        model.partial_fit(features[rows], Y[rows])
    assert model.progressive_loss_ == pytest.approx(total / 960, 1e-5)


@parametrize_rows
@pytest.mark.parametrize("track", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_splits_pickles_and_predictions_do_not_change_the_model(features, track):
    options = {"horizon": HORIZON, "alpha": 0.01, "track": track}
    expected, model = (MetaGradRegressor(**options) for _ in range(2))
    y = np.where(np.arange(700) // 20 == 12, 1e4, Y[:700])  # A burst changes the learner's scales.
    expected.partial_fit(features[:700], y)
    for index, rows in enumerate(np.split(np.arange(700), [2, 9, *range(130, 700, 23)])):
        model.partial_fit(features[rows], y[rows]).predict(features[:5])
        model = copy_through_pickle(model) if index % 5 == 1 else model
    np.testing.assert_array_equal(model.predict(features), expected.predict(features))
    assert model.progressive_loss_ == pytest.approx(expected.progressive_loss_, 1e-12)


@parametrize_rows
def test_learning_continues_from_edits_to_the_served_weights(features):
    model = MetaGradRegressor().partial_fit(features[:500], Y[:500])
    before = model.predict(features)
    model.coef_[3] += 50
    model.intercept_ += 1
    model = copy_through_pickle(model)
    np.testing.assert_allclose(model.predict(features), before + 50 * X[:, 3] + 1, atol=1e-3)
    model.partial_fit(features[500:900], (Y + 50 * X[:, 3] + 1)[500:900])
    assert np.mean((model.predict(features) - Y - 50 * X[:, 3] - 1) ** 2) < 1.2 * FIXED_LOSS


@parametrize_rows
def test_a_call_that_overflows_leaves_the_mixture_unchanged(features):
    model = MetaGradRegressor(horizon=HORIZON).partial_fit(features[:500], Y[:500])
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="row 70"):
        model.partial_fit(features[:99], np.where(np.arange(99) == 70, 3e38, Y[:99]))
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(x, marks=pytest.mark.slow) for x in ({"rank": 0}, {"track": False}))],
    ids=str,
)
def test_batches_sorted_by_label_give_calibrated_probabilities(options, rng):
    features = rng.normal(size=(30_000, 4))
    y = rng.random(30_000) < special.expit(0.3 * features @ WEIGHTS - 2)
    model = MetaGradClassifier(**options)
    for rows in np.split(np.arange(20_000), 20):
        rows = rows[np.argsort(y[rows], kind="stable")]
        model.partial_fit(features[rows], y[rows])
    exact = LogisticRegression().fit(features[:20_000], y[:20_000])
    actual, expected = (
        log_loss(y[20_000:], m.predict_proba(features[20_000:])) for m in (model, exact)
    )
    assert actual < 1.03 * expected


def test_the_mixture_finds_the_least_squares_combination(dtype, rng):
    scores = rng.normal(size=(4000, 3))
    targets = scores @ [0.7, 0, 0.3] + 0.1 * rng.normal(size=4000)

    def judge_row(state, row):
        state = mixture.start_row(state)[0]
        return mixture.update(state, Objective.from_name("squared"), *row, 1.0), None

    rows = jnp.asarray(scores, dtype), jnp.asarray(targets, dtype)
    state, _ = jax.lax.scan(judge_row, mixture.init(10, 3, False, dtype), rows)
    np.testing.assert_allclose(state.current.coefficients, [0.7, 0, 0.3], atol=0.01)


def check_backtest(tx, features):
    """Check that a block is predicted with the `params` before it, and that resuming is exact."""

    def run_rows(start, stop, resume=None):
        rows = features[start:stop], Y[start:stop]
        return mg.run_linear(tx, *rows, "squared", horizon=HORIZON, resume=resume)

    whole, first = run_rows(0, ROW_COUNT), run_rows(0, 480)
    expected = features[480:528] @ np.asarray(first.params)
    np.testing.assert_allclose(whole.predictions[480:528], expected, atol=1e-4)
    np.testing.assert_allclose(whole.losses, (whole.predictions - Y) ** 2, 1e-3, 1e-4)
    last = run_rows(500, ROW_COUNT, copy_through_pickle(run_rows(480, 500, first)))
    np.testing.assert_array_equal(last.losses, whole.losses[500:])
    np.testing.assert_array_equal(last.params, whole.params)
    return whole


@pytest.mark.parametrize(
    "features", [X, pytest.param(WIDE_X, marks=pytest.mark.slow)], ids=["dense", "sparse"]
)
def test_run_linear_backtests_a_horizon(features):
    assert check_backtest(mg.metagrad(), add_ones(features)).losses[480:].mean() < 1.15 * FIXED_LOSS


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"rank": 0}, {"domain": mg.Ball(3.0)}], ids=str)
def test_run_linear_backtests_in_float64(options):
    with jax.enable_x64():
        run = check_backtest(mg.metagrad(**options), add_ones(X))
    assert run.params.dtype == np.float64
    assert np.asarray(run.losses)[480:].mean() < 1.3 * FIXED_LOSS
    assert "domain" not in options or np.linalg.norm(run.params) < 3 + 1e-9


def test_another_optimizer_is_backtested_with_its_own_parameters(dtype):
    weights, expected = np.zeros(4), []
    for index, (x, target) in enumerate(zip(X, Y, strict=True)):
        if index % HORIZON == 0:
            expected.append(X[index : index + HORIZON] @ weights)
        weights = weights - 0.01 * 2 * (x @ weights - target) * x
    run = check_backtest(optax.sgd(0.01), X)
    np.testing.assert_allclose(run.predictions, np.concatenate(expected), atol=1e-4)


@pytest.mark.slow
@parametrize_rows
def test_a_resumed_run_may_change_the_horizon(features):
    features, run = add_ones(features), None
    for rows, horizon in ((slice(500), 1), (slice(500, 600), 7), (slice(600, None), HORIZON)):
        previous = run
        run = mg.run_linear(
            mg.metagrad(), features[rows], Y[rows], "squared", horizon=horizon, resume=run
        )
    expected = features[600:648] @ np.asarray(previous.params)
    np.testing.assert_allclose(run.predictions[:HORIZON], expected, atol=1e-4)
    assert run.losses[480:].mean() < 1.15 * FIXED_LOSS
    last = mg.run_linear(mg.metagrad(), features, Y, "squared", resume=run)
    # The optimizer itself is the same at every horizon.
    expected = mg.run_linear(
        mg.metagrad(),
        features,
        Y,
        "squared",
        resume=mg.run_linear(mg.metagrad(), features, Y, "squared"),
    )
    np.testing.assert_allclose(last.losses.mean(), expected.losses.mean(), 0.01)


@pytest.mark.exhaustive
@parametrize_rows
def test_the_history_holds_the_served_weights(features):
    run = mg.run_linear(mg.metagrad(), features[:60], Y[:60], "squared", horizon=24, record=True)
    scores = np.sum(sparse.csr_array(features[:60]).toarray() * run.history.params, axis=1)
    np.testing.assert_allclose(scores, run.predictions, atol=1e-4)
    assert len(np.unique(run.history.params, axis=0)) == 3


@pytest.mark.exhaustive
def test_a_backtest_runs_under_vmap():
    def compute_losses(y):
        return mg.run_linear(mg.metagrad(), add_ones(X), y, "squared", horizon=HORIZON).losses

    losses = jax.vmap(compute_losses)(jnp.stack([Y, 2 * Y]))
    np.testing.assert_allclose(losses.mean(axis=1) / compute_losses(Y).mean(), [1, 4], 0.02)


@pytest.mark.parametrize("horizon", [0, -1, 1.5, None, "24"])
def test_run_linear_rejects_an_invalid_horizon(horizon):
    with pytest.raises(ValueError, match="`horizon` must be a positive integer"):
        mg.run_linear(mg.metagrad(), X, Y, "squared", horizon=horizon)


def infer_horizon(events):
    """Return the horizon after the events, each of which is a prediction or a label of a row."""
    log, estimate = delays.PredictionLog(), delays.DelayEstimate()
    for is_label, value in events:
        if is_label:
            estimate = estimate.add_label({"x": value}, log)
        else:
            log.add_row({"x": value})
    assert len(log.fingerprints) <= delays.LOG_CAPACITY
    return estimate.get_horizon()


def generate_events(delay=0, label_period=1, prediction_count=1, value_count=10**9, shift=0.0):
    for row in range(6000):
        yield from [(False, row % value_count)] * prediction_count
        if row >= delay and row % label_period == 0:
            yield True, (row - delay) % value_count + shift


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"label_period": 10}, 1),
        ({"label_period": 10, "value_count": 3}, 1),
        ({"prediction_count": 2}, 1),
        ({"prediction_count": 0}, 1),
        ({"shift": 0.5}, 1),
        ({"shift": 0.5, "label_period": 10}, 1),
        ({"prediction_count": 2, "value_count": 1}, 1),
        ({"delay": 20}, 41),
        ({"delay": 20, "label_period": 10}, 41),
        ({"delay": 20, "value_count": 1}, 41),
        ({"delay": 20, "shift": 0.5}, 41),
        ({"delay": 2000}, 4001),
    ],
    ids=str,
)
def test_river_infers_the_horizon_from_the_delay(options, expected):
    assert infer_horizon(generate_events(**options)) == expected


def test_river_infers_the_size_of_a_block():
    blocks = np.arange(4800).reshape(-1, 48)
    events = ((is_label, row) for block in blocks for is_label in (0, 1) for row in block)
    assert infer_horizon(events) == pytest.approx(48, abs=2)


def compute_delayed_loss(model, key_count=0):
    rows = [dict(enumerate(x)) | dict.fromkeys(range(4, key_count), 0.0) for x in X[:1200].tolist()]
    errors = []
    for index, x in enumerate(rows):
        errors.append(model.predict_one(x) - Y[index])
        if index >= 11:  # Half the wave's period.
            model.learn_one(rows[index - 11], Y[index - 11])
    return np.mean(np.square(errors[480:]))


@pytest.mark.slow
def test_river_serves_weights_that_suit_late_labels():
    model = river.MetaGradRegressor()
    assert compute_delayed_loss(model) < 1.2 * FIXED_LOSS
    assert compute_delayed_loss(river.MetaGradRegressor(horizon=1)) > 1.5 * FIXED_LOSS
    copied = copy_through_pickle(model)
    assert compute_delayed_loss(copied) == compute_delayed_loss(model)


@pytest.mark.slow
def test_river_handles_late_labels_after_a_scaler_and_with_many_keys():
    pipeline = preprocessing.StandardScaler() | river.MetaGradRegressor()
    assert compute_delayed_loss(pipeline) < 1.2 * FIXED_LOSS
    assert compute_delayed_loss(river.MetaGradRegressor(), key_count=600) < 1.2 * FIXED_LOSS


@pytest.mark.exhaustive
def test_river_keeps_the_mixture_when_keys_and_classes_appear():
    model = river.MetaGradClassifier(horizon=HORIZON)
    rows, labels = [dict(enumerate(x)) for x in X.tolist()], np.where(X @ WEIGHTS > 0, "a", "b")
    for x, label in zip(rows[:300], labels, strict=False):
        model.learn_one(x, label)
    for new_keys, label in ((range(4, 20), "c"), (range(20, 600), "d")):
        model.learn_one(dict.fromkeys(new_keys, 1.0), label)
        probabilities = pd.DataFrame(map(model.predict_proba_one, rows[300:400]))
        assert np.mean(probabilities[["a", "b"]].idxmax(axis=1) == labels[300:400]) > 0.9


def test_river_memory_is_bounded_if_labels_never_come():
    model, sizes = river.MetaGradRegressor(), []
    for first in (0, 2000):
        for row in range(first, first + 2000):
            model.predict_one({"x": row})
        sizes.append(len(pickle.dumps(model)))
    assert sizes[1] < 1.01 * sizes[0]


@pytest.mark.slow
def test_blocks_of_real_streams_rival_a_tuned_kalman_filter(data):
    tasks = (task for task in load_drift_tasks() if task.name != "gas_sensor")
    ratios = benchmark.compare_blocks(tasks, default={})["default"]
    # The omitted set is the widest, and has the lowest ratios.
    assert compute_geometric_mean(ratios) < 1.0
    assert ratios.max() < 1.2


@pytest.mark.slow
def test_day_ahead_demand_beats_a_model_that_does_not_track(data):
    (task,) = load_drift_tasks("vic_electricity")
    features, y = benchmark.get_features(task)[:9600], task.y[:9600]
    # On these rows, `horizon=1` has an RMSE of 400, and with `track=False` 303.
    assert compute_block_loss(MetaGradRegressor(), features, y, 48, first_row=960) < 303**2


@pytest.mark.slow
def test_river_on_elec2_with_labels_48_rows_late(data):
    table = pd.read_csv(data / "drift" / "elec2.csv.gz")
    labels = (table.pop("target") > 0).tolist()
    stream = list(zip(table.to_dict("records"), labels, strict=True))
    peer = preprocessing.StandardScaler() | linear_model.LogisticRegression()
    actual, expected = (
        evaluate.progressive_val_score(stream, model, metrics.LogLoss(), delay=48).get()
        for model in (river.MetaGradClassifier(), peer)
    )
    assert actual < expected


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_one_ordered_pass_gives_weights_to_freeze(method, data):
    (task,) = load_drift_tasks("bike_sharing")
    features, split = benchmark.get_features(task), int(0.8 * len(task.y))
    model = MetaGradRegressor(max_iter=1, shuffle=False)
    getattr(model, method)(features[:split], task.y[:split])
    exact = Ridge().fit(features[:split], task.y[:split])
    actual, expected = (
        r2_score(task.y[split:], m.predict(features[split:])) for m in (model, exact)
    )
    assert actual > expected
