"""`metagrad()` after a corrupted stretch of a stream, and after very many rounds."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer

import metagrad_optax as mg
from benchmarks.methods import GRADIENTS_ONLY
from benchmarks.tasks import make_stream
from metagrad_optax import river
from metagrad_optax.algorithms.metagrad import averages, feature_scaling, loss_model
from metagrad_optax.sklearn import MetaGradRegressor
from tests import estimator_samples
from tests.test_dirty_streams import (
    TRUE_WEIGHTS,
    compute_excess_error,
    compute_squared_error,
    make_clean_data,
    parametrize_input_modes,
)

# The rows after a corrupted stretch within which the loss recovers, and the rows then scored.
RECOVERY_ROWS, SCORED_ROWS = 2000, 500


def set_targets(X, y, rng):
    y[:] = rng.choice([-1, 0, 1]) * 10 ** rng.uniform(2, 6)


def repeat_first_row(X, y, rng):
    X[:], y[:] = X[0], y[0]


def scale_rows(X, y, rng):
    factor = 10 ** rng.uniform(-6, 4)
    X[:, :5], y[:] = factor * X[:, :5], factor * y


def scale_features(X, y, rng):
    X[:, :5] *= 10 ** rng.uniform(-6, 4)


def scale_column(X, y, rng):
    X[:, rng.integers(5)] *= 10 ** rng.uniform(-6, 4)


def run_linear(tx):
    return lambda X, y: np.asarray(mg.run_linear(tx, X, y, "squared").losses)[-SCORED_ROWS:].mean()


def run_online(X, y):
    run = mg.run_online(mg.metagrad(), compute_squared_error, np.zeros(6), (X, y))
    return np.asarray(run.losses)[-SCORED_ROWS:].mean()


def run_sparse(X, y):
    X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((len(y), 600))], "csr")
    return run_linear(mg.metagrad())(X, y)


def run_estimator(X, y):
    model = MetaGradRegressor().partial_fit(X[:-SCORED_ROWS, :5], y[:-SCORED_ROWS])
    return np.mean((model.predict(X[-SCORED_ROWS:, :5]) - y[-SCORED_ROWS:]) ** 2)


INTERFACES = {
    "with_features": run_linear(mg.metagrad()),
    "gradients_only": run_linear(GRADIENTS_ONLY),
    "with_losses": run_online,
    "sparse": run_sparse,
    "estimator": run_estimator,
}


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "corrupt", [set_targets, repeat_first_row, scale_rows, scale_features, scale_column]
)
@pytest.mark.slow
def test_loss_recovers_from_any_corrupted_stretch(interface, corrupt):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        start = rng.choice([0, rng.integers(3000)])
        stop = start + int(10 ** rng.uniform(0.3, 3.5))
        X, y = make_clean_data(rng, stop + RECOVERY_ROWS + SCORED_ROWS)
        noise_variance = np.mean((y - X[:, :5] @ TRUE_WEIGHTS)[-SCORED_ROWS:] ** 2)
        corrupt(X[start:stop], y[start:stop], rng)
        assert INTERFACES[interface](X, y) < 1.25 * noise_variance, (seed, start, stop)


def make_word_rows(rng, row_count):
    """Return binary rows whose columns have Zipf frequencies, and their noisy targets."""
    columns = np.minimum(rng.zipf(1.3, (row_count, 12)), 3000) - 1
    X = sparse.csr_array((np.ones(columns.size), columns.ravel(), 12 * np.arange(row_count + 1)))
    X.sum_duplicates()
    X.data[:] = 1
    return X, X @ rng.normal(size=3000) + rng.normal(size=row_count)


@pytest.mark.parametrize("value", [1e3, 1e6, -1e9])
@pytest.mark.parametrize("rows", [slice(30), slice(2500, 3000), slice(2980, 3000)])
def test_rare_columns_recover_from_a_burst_of_targets(rows, value, rng):
    X, y = make_word_rows(rng, 3000 + RECOVERY_ROWS + SCORED_ROWS)
    corrupted = y.copy()
    corrupted[rows] = value
    measure_loss = run_linear(mg.metagrad())
    assert measure_loss(X, corrupted) < 1.5 * measure_loss(X, y) < y.var() / 2


@pytest.mark.slow
@pytest.mark.parametrize("track", [True, False])
@pytest.mark.parametrize("rows", [slice(300), slice(2500, 3000)])
def test_a_sparse_estimator_recovers_from_a_burst_of_targets_in_any_chunks(rows, track, rng):
    X, y = make_word_rows(rng, 5000 + SCORED_ROWS)
    y[rows] = 1e6
    whole, split = (MetaGradRegressor(track=track, horizon=1) for _ in range(2))
    whole.partial_fit(X[:5000], y[:5000])
    assert np.mean((whole.predict(X[5000:]) - y[5000:]) ** 2) < 2.5 < y[5000:].var() / 2
    for chunk in np.split(np.arange(5000), [200, 700, 1160, 3010]):
        split = pickle.loads(pickle.dumps(split.partial_fit(X[chunk], y[chunk])))
    np.testing.assert_array_equal(split.coef_, whole.coef_)


def test_a_run_of_zero_targets_keeps_the_weights_of_other_columns(rng):
    X, y = make_word_rows(rng, 3900)
    X = sparse.hstack([X, np.ones((len(y), 1))], "csr")
    y += 5
    y[3000:] = 0
    first = mg.run_linear(mg.metagrad(), X[:3000], y[:3000], "squared")
    run = mg.run_linear(mg.metagrad(), X[3000:], y[3000:], "squared", resume=first)
    is_absent = X[3000:].sum(axis=0) == 0
    assert run.end.state.global_state.learner.detector.restart_count > 0
    assert np.corrcoef(run.params[is_absent], first.params[is_absent])[0, 1] > 0.5


def compute_absolute_error(weights, row):
    return jnp.abs(weights @ row[0] - row[1])


@pytest.mark.parametrize("tx", [mg.metagrad(), GRADIENTS_ONLY], ids=["losses", "gradients_only"])
@pytest.mark.parametrize("corrupt", [set_targets, repeat_first_row, scale_rows])
def test_an_absolute_loss_recovers_without_features(tx, corrupt):
    """Its gradient has the same size in a corrupted stretch as outside it."""
    for seed in range(24):
        rng = np.random.default_rng(seed)
        start = rng.choice([0, rng.integers(3000)])
        stop = start + int(10 ** rng.uniform(0.3, 3.7))
        X, y = make_clean_data(rng, stop + RECOVERY_ROWS + SCORED_ROWS)
        noise_loss = np.mean(np.abs(y - X[:, :5] @ TRUE_WEIGHTS)[-SCORED_ROWS:])
        corrupt(X[start:stop], y[start:stop], rng)
        losses = mg.run_online(tx, compute_absolute_error, np.zeros(6), (X, y)).losses
        assert np.mean(losses[-SCORED_ROWS:]) < 1.35 * noise_loss, (seed, start, stop)


@pytest.mark.slow
def test_weights_served_on_sparse_rows_recover_for_any_chunks(rng):
    X, y = make_clean_data(rng, 2800 + RECOVERY_ROWS + SCORED_ROWS)
    X = sparse.hstack([sparse.csr_array(X[:, :5]), sparse.csr_array((len(y), 600))], "csr")
    y[2000:2800] = 1e5
    whole, split = MetaGradRegressor(horizon=500), MetaGradRegressor(horizon=500)
    whole.partial_fit(X[:-SCORED_ROWS], y[:-SCORED_ROWS])
    assert np.mean((whole.predict(X[-SCORED_ROWS:]) - y[-SCORED_ROWS:]) ** 2) < 1.25
    for chunk in np.split(np.arange(len(y) - SCORED_ROWS), [200, 2850, 3000, 3333]):
        split = pickle.loads(pickle.dumps(split.partial_fit(X[chunk], y[chunk])))
    np.testing.assert_array_equal(split.coef_, whole.coef_)


def test_weights_served_after_one_large_batch_recover(rng):
    X, y = make_clean_data(rng, 2800 + RECOVERY_ROWS + SCORED_ROWS)
    y[2000:2800] = 1e5
    assert run_estimator(X, y) < 1.25


@pytest.mark.parametrize(("rows", "factor"), [(slice(200), 1e4), (slice(1000, 2500), 1e-6)])
def test_offsets_recover_from_corrupt_rows_of_positive_features(rows, factor, rng):
    X, y = make_clean_data(rng, 5000)
    X[:, :5] += 3 if factor > 1 else 1e4
    X[rows, :5] *= factor
    assert run_estimator(X, y) < 1.25
    whole, split = MetaGradRegressor(horizon=24), MetaGradRegressor(horizon=24)
    for chunk in np.split(np.arange(5000), [1, 300, 638, 639, 640, 3000]):
        split = pickle.loads(pickle.dumps(split.partial_fit(X[chunk, :5], y[chunk])))
    np.testing.assert_array_equal(split.coef_, whole.partial_fit(X[:, :5], y).coef_)


def make_indicator_data(rng, first_values):
    """Return rows whose last column is 0 or 1, with the weight 2, after `first_values`."""
    X, y = make_clean_data(rng, 3000)
    X[:, 5] = rng.random(len(y)) < 0.3
    X[: len(first_values), 5] = first_values
    return X, y + 2 * X[:, 5]


TINY_VALUES = {
    "two_values": [1e-8, 2e-8],
    "near_underflow": [1e-25, 2e-25],
    "rounding_noise": 1e-16 * np.random.default_rng(1).normal(size=300),
    "small_noise": 1e-3 * np.random.default_rng(1).normal(size=300),
}


@pytest.mark.parametrize("name", TINY_VALUES)
@pytest.mark.parametrize("horizon", [None, 24])
def test_tiny_first_values_of_an_indicator_cost_little(name, horizon, rng):
    X, y = make_indicator_data(rng, TINY_VALUES[name])
    clean = np.c_[X[:, :5], X[:, 5].round()]
    loss, clean_loss = (
        MetaGradRegressor(horizon=horizon).partial_fit(rows, y).progressive_loss_
        for rows in (X, clean)
    )
    assert loss < 1.15 * clean_loss


@pytest.mark.parametrize("name", TINY_VALUES)
@pytest.mark.slow
def test_predictions_clip_an_indicator_after_tiny_values(name, rng):
    X, y = make_indicator_data(rng, TINY_VALUES[name])
    model = river.MetaGradRegressor()
    assert estimator_samples.learn_rows(model, X, y) / len(y) < 1.3

    model, errors = MetaGradRegressor().partial_fit(X[:10], y[:10]), []
    for rows in np.split(np.arange(10, 3000), 299):
        predictions = model.predict(X[rows])
        assert np.all(np.isfinite(model.coef_))  # Reading it must not change a prediction.
        np.testing.assert_array_equal(model.predict(X[rows]), predictions)
        errors.append(predictions - y[rows])
        model.partial_fit(X[rows], y[rows])
    assert np.mean(np.square(errors)) < 1.3


@pytest.mark.parametrize("name", TINY_VALUES)
@pytest.mark.parametrize("horizon", [1, 10])
def test_sparse_rows_clip_an_indicator_after_tiny_values(name, horizon, rng):
    X, y = make_indicator_data(rng, TINY_VALUES[name])
    wide = sparse.hstack([sparse.csr_array(X), sparse.csr_array((len(y), 600))], "csr")
    for rows in (X, wide):
        losses = mg.run_linear(mg.metagrad(rank=0), rows, y, "squared", horizon=horizon).losses
        assert np.mean(losses) < 1.3

    model, errors = MetaGradRegressor(horizon=horizon).partial_fit(wide[:2], y[:2]), []
    for rows in np.split(np.arange(2, 502), 50):
        predictions = model.predict(wide[rows])
        np.testing.assert_allclose(model.predict(wide[rows].toarray()), predictions)
        errors.append(predictions - y[rows])
        model.partial_fit(wide[rows], y[rows])
    assert np.mean(np.square(errors)) < 3


@pytest.mark.parametrize("scale", [1e8, 1e12])
def test_huge_targets_are_reached_from_gradients_alone(scale, rng):
    X, y = make_clean_data(rng, 3000)
    losses = mg.run_linear(GRADIENTS_ONLY, X, scale * y, "squared").losses
    assert np.mean(losses[-1000:]) < 1.2 * scale**2


def test_fit_extrapolates_without_clipping():
    x = np.arange(5.0)[:, None]
    model = MetaGradRegressor().fit(x, 2 * x[:, 0] + 1)
    assert model.predict([[1e4]]) == pytest.approx(2e4, rel=0.01)


@parametrize_input_modes
@pytest.mark.parametrize(("rows", "value"), [(slice(3), 1e6), (slice(500, 520), 9999)])
def test_final_error_is_robust_to_a_burst_of_targets(tx, rows, value, dtype, rng):
    X, y = make_clean_data(rng, 5000)
    corrupted = y.copy()
    corrupted[rows] = value
    weights = mg.run_linear(tx, X.astype(dtype), corrupted, "squared").params
    assert compute_excess_error(X, y, weights) < 0.05


@parametrize_input_modes
@pytest.mark.parametrize("factor", [None, 1e-6], ids=["stuck", "scaled"])
def test_loss_recovers_within_200_rows_of_a_long_degenerate_start(tx, factor, rng):
    X, y = make_clean_data(rng, 21_200)
    if factor is None:
        repeat_first_row(X[:20_000], y[:20_000], rng)
    else:
        X[:20_000, :5], y[:20_000] = factor * X[:20_000, :5], factor * y[:20_000]
    assert np.mean(mg.run_linear(tx, X, y, "squared").losses[20_200:]) < 1.2


@pytest.mark.parametrize("noise", [0, 1])
def test_rare_large_targets_count_given_losses_but_no_features(noise):
    for rng in map(np.random.default_rng, range(3)):
        X, _ = make_clean_data(rng, 50_000)
        y = (rng.random(len(X)) < 0.002) * rng.lognormal(5, 0.5, len(X))
        y += noise * rng.normal(size=len(y))
        weights = mg.run_online(mg.metagrad(), compute_squared_error, np.zeros(6), (X, y)).params
        assert np.mean(X @ weights) == pytest.approx(y.mean(), rel=0.2)


def compute_shifted_loss(weights, row):
    return compute_squared_error(weights, row) + row[2]


def get_features(row):
    return row[0]


def test_a_constant_in_the_loss_at_most_doubles_regret(rng):
    X, y = make_clean_data(rng, 2000)
    noise_loss = np.sum((y - X[:, :5] @ TRUE_WEIGHTS) ** 2)

    def measure_regret(constant):
        stream = X, y, np.full(len(y), constant)
        run = mg.run_online(
            mg.metagrad(), compute_shifted_loss, np.zeros(6), stream, features=get_features
        )
        return np.sum(np.asarray(run.losses, float) - constant) - noise_loss

    assert measure_regret(0.0) < 400
    assert max(map(measure_regret, [10.0, 1e3, 1e6])) < 2 * measure_regret(0.0)


def compute_scaled_logistic_loss(weights, row):
    return row[2] * jax.nn.softplus(-row[1] * (weights @ row[0]))


def test_a_tiny_loss_on_large_features_costs_little(rng):
    X, y = make_stream(*load_breast_cancer(return_X_y=True))

    def measure_loss(factor):
        stream = X, y, np.full(len(y), factor)
        run = mg.run_online(GRADIENTS_ONLY, compute_scaled_logistic_loss, 0 * X[0], stream)
        return np.asarray(run.losses, float).sum() / factor

    assert measure_loss(1e-6) < 1.5 * measure_loss(1.0) < 0.75 * len(y) * np.log(2)


def test_a_sparse_restart_equals_the_dense_one_for_any_chunks(rng):
    X, y = make_clean_data(rng, 600)
    X[:, :5] *= rng.random((600, 5)) < 0.7
    y[200:230] += 300
    wide = sparse.hstack([sparse.csr_array(X), sparse.csr_array((600, 600))], "csr")
    dense, run = (mg.run_linear(mg.metagrad(rank=0), rows, y, "squared") for rows in (X, wide))
    assert dense.state.learner.global_state.detector.restart_count >= 2
    np.testing.assert_allclose(run.losses, dense.losses, rtol=0.02, atol=0.02)
    np.testing.assert_allclose(run.average[:6], dense.average, rtol=0.01, atol=0.01)
    first = mg.run_linear(mg.metagrad(rank=0), wide[:215], y[:215], "squared")
    resumed = mg.run_linear(mg.metagrad(rank=0), wide[215:], y[215:], "squared", resume=first)
    np.testing.assert_array_equal(resumed.params, run.params)


@pytest.mark.parametrize("count", [2.0**20, 2.0**24, 1e9])
@pytest.mark.parametrize("power", [1, 2])
def test_an_aged_float32_average_converges_to_the_true_value(count, power, rng):
    values = np.abs(rng.normal(size=10**6)).astype("f4")

    def add_value(average, value):
        return averages.update_average(average, value, jnp.float32(count), power)[0], None

    average = jax.lax.scan(add_value, jnp.float32(0.5), values)[0]
    assert average == pytest.approx(np.mean(values**power) ** (1 / power), rel=0.015)


def test_counters_keep_counting_in_float32():
    statistics = loss_model.init(np.float32)._replace(round_count=jnp.int32(10**9))
    assert loss_model.count_round(statistics, jnp.float32(1)) == 10**9 + 1

    def add_value(state, value):
        return feature_scaling.update_statistics(state, value)[0], None

    # The count wraps among the first values, and a later fall of the scale is still detected.
    state = feature_scaling.ScalingState(*jnp.array([1, 2**18 - 100, 1], "f4"))
    state = jax.lax.scan(add_value, state, jnp.ones(200, "f4"))[0]
    assert (state.value_rms, state.nonzero_counts) == (1, 2**17 + 100)
    state = jax.lax.scan(add_value, state, jnp.full(64, 1e-3, "f4"))[0]
    assert state.value_rms == pytest.approx(1e-3)


def age_state(state, round_count):
    """Return the state as if the rounds so far had been repeated to reach `round_count`."""
    global_state, leaf, _ = state.learner
    ratio = round_count / int(global_state.loss_statistics.round_count)
    mixture, stationary = global_state.mixture, leaf.curvature.stationary
    global_state = global_state._replace(
        loss_statistics=global_state.loss_statistics._replace(round_count=jnp.int32(round_count)),
        mixture=mixture._replace(squared_regret_sums=ratio * mixture.squared_regret_sums),
        detector=global_state.detector._replace(
            magnitude_count=jnp.float32(min(round_count, 2**24))
        ),
        curvature_sum=ratio * global_state.curvature_sum,
    )
    stationary = stationary._replace(factors=tuple(x / ratio**0.5 for x in stationary.factors))
    leaf = leaf._replace(curvature=leaf.curvature._replace(stationary=stationary))
    return state._replace(
        learner=state.learner._replace(global_state=global_state, leaf_state=leaf)
    )


@pytest.mark.slow
@parametrize_input_modes
@pytest.mark.parametrize("round_count", [34 * 10**6, 10**9])
def test_an_aged_float32_state_stays_accurate(tx, round_count, rng):
    """The noise then rises by half, which causes no restart, so the averages must follow it."""
    X, y = (array.astype("f4") for array in make_clean_data(rng, 10**6))
    y[500_000:] += rng.normal(size=500_000) * 1.25**0.5
    first = mg.run_linear(tx, X[:500_000], y[:500_000], "squared")
    X, y = X[500_000:], y[500_000:]
    carry, row = first.rewind
    aged = first._replace(rewind=(carry._replace(state=age_state(carry.state, round_count)), row))
    run = mg.run_linear(tx, X, y, "squared", resume=aged)
    old, new = (x.state.learner.global_state for x in (first, run))
    assert new.loss_statistics.round_count > round_count
    assert float(new.detector.rms / old.detector.rms) == pytest.approx(1.5, rel=0.05)
    best_loss = np.mean((X.astype(float) @ np.linalg.lstsq(X.astype(float), y)[0] - y) ** 2)
    assert np.asarray(run.losses, float).mean() - best_loss < 1e-4


@pytest.mark.parametrize("offset", [0, 100])
def test_a_wave_without_noise_beats_the_last_label(offset):
    """Its errors pass slowly through zero, which causes restarts."""
    for time_scale in np.geomspace(20, 300, 12):
        y = offset + np.sin(np.arange(3000) / time_scale + 1)
        losses = mg.run_linear(mg.metagrad(), np.ones((len(y), 1)), y, "squared").losses
        assert np.mean(losses[300:]) < np.mean(np.diff(y) ** 2), time_scale


@pytest.mark.parametrize(("rows", "factor"), [(slice(1800, 1890), 13), (slice(2), 150)])
def test_loss_recovers_from_moderately_large_features(rows, factor):
    """The later values are not small enough to reset the scales."""
    for rng in map(np.random.default_rng, range(4)):
        X, y = make_clean_data(rng, rows.stop + RECOVERY_ROWS + SCORED_ROWS)
        noise_variance = np.mean((y - X[:, :5] @ TRUE_WEIGHTS)[-SCORED_ROWS:] ** 2)
        X[rows, :5] *= factor
        assert INTERFACES["with_features"](X, y) < 1.25 * noise_variance


def test_a_briefly_inactive_coordinate_keeps_its_scale(rng):
    """A network's unit has such gradients, and its weights diverge if their scale follows."""
    tx, params = mg.metagrad(), jnp.ones(2)
    gradients = rng.normal(size=(400, 2))
    gradients[250:, 1] *= 1e-4

    def add_gradient(state, gradient):
        return tx.update(gradient, state)[1], None

    state = jax.lax.scan(add_gradient, tx.init(params), gradients.astype("f4"))[0]
    assert state.learner.leaf_state.gradient_statistics.max_magnitudes[1] > 1


def compute_gaussian_process_loss(log_scales, data):
    """Return the negative log marginal likelihood, without its constant."""
    (x, y), (length, amplitude, noise) = data, jnp.exp(log_scales)
    kernel = amplitude**2 * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)
    root = jnp.linalg.cholesky(kernel + (noise**2 + 1e-6) * jnp.eye(len(x)))
    return y @ jax.scipy.linalg.cho_solve((root, True), y) / 2 + jnp.sum(jnp.log(jnp.diag(root)))


@pytest.mark.slow
@pytest.mark.parametrize("tx", [mg.metagrad(), GRADIENTS_ONLY], ids=["losses", "gradients_only"])
def test_most_gaussian_process_fits_leave_the_plateau(tx):
    """The optimum is between 60 and 75. Where the noise explains everything, the loss is 105."""

    def measure_loss(rng):
        x = rng.uniform(0, 100, 30)
        data = x, 30 * np.sin(x / 5) + 2 * rng.normal(size=30)
        stream = tuple(np.tile(array, (400, 1)) for array in data)
        run = mg.run_online(tx, compute_gaussian_process_loss, 0.1 * rng.normal(size=3), stream)
        return run.losses[-1]

    with jax.enable_x64(True):
        losses = np.array([measure_loss(np.random.default_rng(seed)) for seed in range(32)])
    assert np.mean(losses < 80) >= (0.8 if tx is GRADIENTS_ONLY else 0.9)
