"""`metagrad()` on streams with outliers, skew, rare events and drift, against exact solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import metagrad_optax as mg
from benchmarks import drift
from benchmarks.methods import drop_extra_args
from benchmarks.tasks import compute_geometric_mean

TRUE_WEIGHTS = np.array([1, -2, 0.5, 3, -1])
INPUT_MODES = {"with_features": mg.metagrad(), "gradients_only": drop_extra_args(mg.metagrad())}
parametrize_input_modes = pytest.mark.parametrize("tx", INPUT_MODES.values(), ids=INPUT_MODES)
VARIANTS = INPUT_MODES | {"untracked": mg.metagrad(track=False), "diagonal": mg.metagrad(rank=0)}
parametrize_variants = pytest.mark.parametrize("tx", VARIANTS.values(), ids=VARIANTS)


def make_clean_data(rng, row_count=20_000):
    X = rng.normal(size=(row_count, 5))
    return np.c_[X, np.ones(row_count)], X @ TRUE_WEIGHTS + rng.normal(size=row_count)


def compute_mse(X, y, weights):
    return np.mean((X @ np.asarray(weights, float) - y) ** 2)


def compute_least_squares_mse(X, y):
    return compute_mse(X, y, np.linalg.lstsq(X, y)[0])


def compute_excess_error(X, y, weights):
    """Return the relative excess of the mean squared error over that of least squares."""
    return compute_mse(X, y, weights) / compute_least_squares_mse(X, y) - 1


@parametrize_variants
@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.slow
def test_final_error_is_robust_to_an_outlying_target_in_any_row(tx, loss, rng):
    X, y = make_clean_data(rng)
    for row, value in [(0, 999), (1, 9999), (0, 1e9), (1, -1e9), (2, 1e9), (19_000, 1e9)]:
        corrupted = np.where(np.arange(len(y)) == row, value, y)
        weights = mg.run_linear(tx, X, corrupted, loss).params
        assert compute_excess_error(X, y, weights) < 0.005, (row, value)


def compute_squared_error(weights, row):
    return (weights @ row[0] - row[1]) ** 2


@pytest.mark.parametrize("tx", [*INPUT_MODES.values(), drop_extra_args(VARIANTS["diagonal"])])
@pytest.mark.parametrize(
    "rows", [[10, 20, 30], [100, 101], range(2000, 2004), range(1000, 9000, 1500)], ids=str
)
def test_final_error_is_robust_to_several_outlying_targets_without_features(tx, rows, rng):
    X, y = make_clean_data(rng, 10_000)
    for value in 3e3, 1e5, 1e9:
        corrupted = np.where(np.isin(np.arange(len(y)), rows), value, y)
        weights = mg.run_online(tx, compute_squared_error, np.zeros(6), (X, corrupted)).params
        assert compute_excess_error(X, y, weights) < 0.025, value


@parametrize_input_modes
def test_loss_stays_near_zero_on_noiseless_data(tx, rng):
    X, _ = make_clean_data(rng)
    losses = mg.run_online(
        tx, compute_squared_error, np.zeros(6), (X, X[:, :5] @ TRUE_WEIGHTS)
    ).losses
    assert np.max(losses[500:]) < 3e-4


@parametrize_variants
@pytest.mark.slow
def test_accuracy_is_robust_to_an_outlying_feature_in_any_row(tx, rng):
    X, y = make_clean_data(rng)
    best_accuracy = np.mean((X[:, :5] @ TRUE_WEIGHTS > 0) == (y > 0))
    for row, value in [(0, 999), (1, 999), (100, 999), (0, -1e9), (1, 1e9)]:
        corrupted = X.copy()
        corrupted[row, 3] = value
        weights = mg.run_linear(tx, corrupted, y > 0).params
        assert np.mean((X @ weights > 0) == (y > 0)) > best_accuracy - 0.002, (row, value)


@parametrize_variants
@pytest.mark.parametrize(
    ("row_count", "column_count", "value"), [(2, 1, 100), (2, 1, 1e4), (20, 1, 1e8), (3, 5, 1e4)]
)
def test_final_error_is_robust_to_outlying_features_in_the_first_rows(
    tx, row_count, column_count, value, rng
):
    X, y = make_clean_data(rng, 5000)
    corrupted = X.copy()
    corrupted[:row_count, :column_count] *= value
    weights = mg.run_linear(tx, corrupted, y, "squared").params
    assert compute_excess_error(X, y, weights) < 0.025


def test_weight_of_an_intermittent_feature_is_retained_while_it_is_inactive(rng):
    X, y = make_clean_data(rng, 6000)
    is_active = np.arange(len(y)) % 500 < 20
    X[:, 5] = np.where(is_active, 3, 1e-3 * rng.normal(size=len(y)))
    losses = mg.run_linear(mg.metagrad(), X, y + 10 * X[:, 5], "squared").losses
    assert np.mean(losses[3000:][is_active[3000:]]) < 1.4


def test_heavy_tailed_features_are_not_clipped_in_predictions(rng):
    X = rng.laplace(size=(20_000, 5))
    losses = mg.run_linear(
        mg.metagrad(), X, 1e3 * X @ TRUE_WEIGHTS + rng.normal(size=len(X)), "squared"
    ).losses
    assert np.mean(losses[2000:]) < 1.05


@parametrize_input_modes
def test_rare_large_targets_do_not_bias_the_mean_prediction(tx):
    for rng in map(np.random.default_rng, range(5)):
        X, _ = make_clean_data(rng, 50_000)
        y = (rng.random(len(X)) < 0.01 * np.exp(X[:, 0] / 2)) * rng.lognormal(5, 1, len(X))
        weights = mg.run_linear(tx, X, y, "squared").params
        assert np.mean(X @ weights) == pytest.approx(y.mean(), rel=0.13)


@parametrize_variants
@pytest.mark.slow
def test_auc_on_a_weighted_rare_class_is_near_the_batch_solution(tx, rng):
    X = np.c_[rng.normal(size=(25_000, 20)), np.ones(25_000)]
    odds = np.exp(0.3 * X @ rng.normal(size=21))
    y = rng.random(len(X)) < 0.005 * odds / odds.mean()
    sample_weight = 0.5 / np.where(y, y.mean(), 1 - y.mean())
    batch_scores = LogisticRegression().fit(X, y, sample_weight).decision_function(X)
    weights = mg.run_linear(tx, X, y, sample_weight=sample_weight).params
    assert roc_auc_score(y, X @ weights) > roc_auc_score(y, batch_scores) - 0.012


def add_outlier(X, y, rng):
    row = rng.choice([rng.integers(4), rng.integers(len(y) * 9 // 10)])
    (y if rng.random() < 0.5 else X[:, rng.integers(5)])[row] = 10 ** rng.uniform(2, 9)


def add_skewed_noise(X, y, rng):
    y += rng.lognormal(0, rng.uniform(1, 2), len(y))


def add_offsets(X, y, rng):
    X[:, 0] += rng.uniform(-10, 10)
    y += rng.uniform(-100, 100)


def duplicate_column(X, y, rng):
    X[:, 1] = X[:, 0] * 10 ** rng.uniform(-3, 3)


def make_column_constant(X, y, rng):
    X[:, 1] = 10 ** rng.uniform(-3, 3)


def add_rare_indicator(X, y, rng):
    X[:, 1] = rng.random(len(y)) < 0.01
    y += 20 * X[:, 1]


@parametrize_input_modes
@pytest.mark.parametrize(
    "corrupt",
    [
        add_outlier,
        add_skewed_noise,
        add_offsets,
        duplicate_column,
        make_column_constant,
        add_rare_indicator,
    ],
)
def test_final_error_on_corrupted_data_is_near_least_squares(tx, corrupt):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, y = make_clean_data(rng, 10_000)
        corrupted = X.copy(), y.copy()
        corrupt(*corrupted, rng)
        evaluation_data = (X, y) if corrupt is add_outlier else corrupted
        weights = mg.run_linear(tx, *corrupted, "squared").params
        # From gradients alone, a large offset leaves up to 7% excess error after 10,000 rows.
        is_slow_case = tx is INPUT_MODES["gradients_only"] and corrupt is add_offsets
        limit = 0.085 if is_slow_case else 0.015
        assert compute_excess_error(*evaluation_data, weights) < limit, seed


@pytest.mark.parametrize(("level", "period"), [(1e3, 7), (1e3, 24), (1e3, 365), (1e5, 24)])
def test_random_walk_far_from_zero_is_tracked_with_the_shortest_memory(level, period, rng):
    y, angle = level + np.cumsum(rng.normal(size=5000)), 2 * np.pi * np.arange(5000) / period
    X = np.c_[np.sin(angle), np.cos(angle), np.ones(5000)]
    run = mg.run_linear(mg.metagrad(), X, y, "squared")
    assert np.mean(run.losses[100:]) < 1.8 * np.mean(np.diff(y) ** 2)
    memories, weights = mg.read_memories(run.state)
    assert memories[weights.argmax()] == 1


def make_change_point_data(rng, rows_before, rows_after, feature_count=10):
    X = rng.normal(size=(rows_before + rows_after, feature_count))
    weights = np.repeat(rng.normal(size=(2, feature_count)), [rows_before, rows_after], axis=0)
    return X, np.sum(X * weights, axis=1) + 0.3 * rng.normal(size=len(X))


@pytest.mark.parametrize("change_point", [5000, 50_000, 500_000])
def test_loss_recovers_within_200_rows_of_any_change_point(change_point, rng):
    X, y = make_change_point_data(rng, change_point, 400)
    assert np.mean(mg.run_linear(mg.metagrad(), X, y, "squared").losses[change_point + 200 :]) < 0.2


def test_track_false_competes_with_the_best_fixed_weights(rng):
    X, y = make_change_point_data(rng, 3000, 3000)
    run = mg.run_linear(mg.metagrad(track=False), X, y, "squared")
    assert np.mean(run.losses) < compute_least_squares_mse(X, y)
    assert np.mean(run.losses[3200:3400]) > 5
    assert mg.read_memories(run.state).memories.tolist() == [np.inf]


@pytest.mark.slow
def test_sketch_recovers_from_a_change_point_only_with_tracking(rng):
    factors, y = make_change_point_data(rng, 3000, 1000)
    X = factors @ rng.normal(size=(10, 1100)) + 0.1 * rng.normal(size=(4000, 1100))
    tracked, untracked = (
        np.mean(mg.run_linear(mg.metagrad(track=track), X, y, "squared").losses[3200:])
        for track in (True, False)
    )
    assert tracked < 0.2
    assert untracked > 4


@parametrize_input_modes
def test_loss_adapts_to_label_noise_after_separable_data(tx, rng):
    X = rng.normal(size=(9000, 5))
    X += 3 * np.sign(X)
    flipped = (rng.random(9000) < 0.05) & (np.arange(9000) > 3000)
    run = mg.run_linear(tx, np.c_[X, np.ones(9000)], (X[:, 0] > 0) ^ flipped)
    assert np.mean(run.losses[3000:]) < 0.205  # The best fixed weights have a loss of 0.2.


@pytest.mark.exhaustive
def test_loss_ratios_on_the_drift_data_sets_match_the_docs(data):
    ratios = [drift.measure_loss_ratio(mg.metagrad(), task) for task in drift.load_drift_tasks()]
    assert compute_geometric_mean(ratios) < 0.76  # The docs have 0.74.
    assert max(ratios) < 1.0  # The docs have 0.97.


@pytest.mark.parametrize("log_scale", [0.0, -2.3])
def test_variational_inference_with_a_learned_prior_scale(log_scale, rng):
    X = rng.normal(size=(200, 5))
    y = np.sign(X @ rng.normal(size=5) + rng.logistic(size=200))

    def compute_negative_elbo(params, noise):
        *weights, log_prior = params["mean"] + jnp.exp(params["log_scale"]) * noise
        weights = jnp.stack(weights)
        prior = jnp.sum(weights**2) / 2 * jnp.exp(-2 * log_prior) + 5 * log_prior + log_prior**2 / 2
        return jnp.sum(jax.nn.softplus(-y * (X @ weights))) + prior - jnp.sum(params["log_scale"])

    initial_params = {"mean": np.zeros(6), "log_scale": np.full(6, log_scale)}
    final_losses = [
        np.median(
            mg.run_online(
                INPUT_MODES["gradients_only"], compute_negative_elbo, initial_params, noise
            ).losses[-200:]
        )
        for noise in rng.normal(size=(20, 1000, 6))
    ]
    assert max(final_losses) < 1.03 * min(final_losses) < 0.8 * 200 * np.log(2)
