"""`metagrad()`: its equality with a transcription, its bounds and its robustness."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize
from sklearn.datasets import load_digits

import metagrad_optax as mg
from benchmarks import methods
from benchmarks.tasks import compute_geometric_mean, load_linear_tasks
from metagrad_optax.algorithms.metagrad import mixture
from metagrad_optax.algorithms.metagrad.families import Family
from metagrad_optax.preconditioners.rescalable_full import RescalableFullPreconditioner
from tests import reference, reference_metagrad, streams
from tests.streams import distance_loss, linear_loss, sum_losses

INFORMED, PLAIN = mg.metagrad(), methods.GRADIENTS_ONLY
parametrize_inputs = pytest.mark.parametrize("tx", [INFORMED, PLAIN], ids=["informed", "plain"])


def set_rank(tx, rank):
    """Returns `metagrad(rank=rank)`, which receives the same inputs as `tx`."""
    ranked = mg.metagrad(rank=rank)
    return ranked if tx is INFORMED else methods.drop_extra_args(ranked)


def measure_squared_regret(tx, X, y):
    return sum_losses(mg.run_linear(tx, X, y, "squared")) - streams.compute_least_squares_loss(X, y)


def test_curvature_equals_its_definition(dtype, rng):
    """After updates and rescaling, Σ⁻¹ = I + 2Σzzᵀ and Σ⁻¹·point is a plain sum."""
    preconditioner, size = RescalableFullPreconditioner(), 5
    state, points = preconditioner.init(1, size, dtype), ((jnp.zeros(size),),)
    rows = np.zeros((0, size))
    for _ in range(8):
        ratios = np.where(rng.random(size) < 0.4, 10 ** rng.uniform(-6, 0, size), 1)
        state, points = preconditioner.rescale(state, points, jnp.asarray(ratios))
        z = rng.normal(size=size)
        state, (direction,) = preconditioner.update(state, jnp.asarray(z), jnp.ones(1))
        points = ((points[0][0] - direction * (1 + 2 * points[0][0] @ z),),)
        rows = np.vstack([rows * ratios, z])
    covariance = np.linalg.inv(np.eye(size) + 2 * rows.T @ rows)
    tolerance = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(state.factors[0].T @ state.factors[0], covariance, atol=tolerance)
    np.testing.assert_allclose(points[0][0], -covariance @ rows.sum(axis=0), atol=tolerance)


@pytest.mark.parametrize("informed", [True, False], ids=["informed", "plain"])
@pytest.mark.parametrize(("loss", "track"), [("squared", True), ("logistic", False)])
def test_equals_the_transcription(informed, loss, track, dtype, rng):
    X, y = streams.make_correlated_data(rng, 150, 4, 0.5)
    y = np.where(np.arange(150) < 100, y, -y) + 0.3 * rng.normal(size=150)
    X, y = X * [1, 0.01, 30, 1], y if loss == "squared" else np.sign(y)
    X[0, 0], X[40, 1], X[60:, 3] = 100, 3, 5 * X[60:, 3]
    X[:2, 2] = 3e4
    if track:
        y[70:82] += 3000  # It causes a restart.
    expected = reference_metagrad.run_linear(X, y, reference.LOSSES[loss], informed, track)
    tx = mg.metagrad(track=track)
    run = mg.run_linear(tx if informed else methods.drop_extra_args(tx), X, y, loss)
    assert not track or run.state.learner.global_state.detector.restart_count > 0
    tolerance = 1e-6 if dtype == np.float64 else 2e-2
    np.testing.assert_allclose(run.losses, expected, rtol=tolerance, atol=tolerance)


def test_a_restart_from_the_origin_equals_the_transcription(rng):
    X = rng.normal(size=(160, 30)) + 3
    y = X @ rng.normal(size=30) + rng.normal(size=160)
    y[60:80] = 1e5
    expected = reference_metagrad.run_linear(X, y, reference.LOSSES["squared"], True, True)
    with jax.enable_x64(True):
        run = mg.run_linear(mg.metagrad(), X, y, "squared")
    assert np.any(np.asarray(run.predictions)[80:] == 0)
    np.testing.assert_allclose(run.losses, expected, rtol=1e-4)


def test_the_regret_bound_of_the_master(dtype, rng):
    """docs/metagrad.md: a slave's advantages sum to at most ln(1/prior) plus two logarithmic terms.

    A master that keeps its initial weights must violate the bound on the biased streams.
    """
    families, round_counts = (Family(1, 1.0), Family(1, 0.1)), np.arange(2, 10_002)
    prior, initial = mixture.HEURISTIC_PRIOR, mixture.init(families, dtype)

    def step(state, row):
        predictions, slope, round_count = row
        differences = jnp.array([1, 0]) * jnp.sum(state.coefficients * predictions) - predictions
        state = mixture.update(state, families, slope * differences, False, round_count)
        return state, slope * (differences[:, :1] + mixture.RADII * differences[:, 1:])

    def step_without_update(state, row):
        return state, step(state, row)[1]

    def satisfies_bound(step, stream):
        regrets = np.asarray(jax.lax.scan(step, initial, stream)[1], float)
        advantages = regrets / np.sqrt(mixture.RADII**2 + np.cumsum(regrets**2, axis=0))
        bound = 1.4 * np.sum(np.max(advantages**2, axis=(1, 2)))
        bound -= np.sum(np.log1p(-prior.fixed_share / round_counts))
        return np.all(advantages.sum(axis=0) <= bound - np.log(prior.get_weights(families, dtype)))

    for make in (streams.make_adversarial_gradients, streams.make_biased_gradients):
        for name, slopes in make(rng, len(round_counts), 1).items():
            noise = 0.1 * rng.normal(size=(len(round_counts), 2, 2))
            predictions = np.array([[1, 0.01], [-1, -0.01]]) + noise
            stream = optax.tree.cast((predictions, slopes[:, 0], round_counts), dtype)
            assert satisfies_bound(step, stream), name
            if make is streams.make_biased_gradients and name in ("random signs", "faint drift"):
                assert not satisfies_bound(step_without_update, stream), name


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tx", "mean", "worst"), [(INFORMED, 0.55, 1.6), (PLAIN, 0.75, 3.5)])
def test_beats_tuned_adagrad_in_any_order(tx, mean, worst, data):
    """A sample of the tasks, scaled and raw. `benchmarks.linear` runs them all."""
    names = "abalone", "diabetes", "heart", "housing"
    tasks = list(load_linear_tasks(*names, *(f"{name}_scale" for name in names)))
    for order in (tasks, [task.shuffle_rows(1) for task in tasks]):
        ratios = [
            methods.measure_regret(tx, task) / task.reference["adagrad_tuned"] for task in order
        ]
        assert compute_geometric_mean(ratios) < mean
        assert max(ratios) < worst


@pytest.mark.parametrize("size", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_adversarial_streams_on_the_unit_ball(size, rng):
    tx = mg.metagrad(mg.Ball(1.0))
    for make in (streams.make_adversarial_gradients, streams.make_biased_gradients):
        for name, gradients in make(rng, 5000, size).items():
            run = mg.run_online(tx, linear_loss, np.zeros(size), gradients, record=True)
            assert np.linalg.norm(run.history.params, axis=1).max() <= 1 + 1e-6
            constant_regret, bound = np.linalg.norm(gradients.sum(0)), 3 * np.linalg.norm(gradients)
            assert sum_losses(run) + constant_regret <= bound, name
            assert make is streams.make_adversarial_gradients or constant_regret > bound, name


@parametrize_inputs
@pytest.mark.parametrize("loss", [optax.l2_loss, lambda p, y: jax.nn.softplus(-p * jnp.sign(y))])
@pytest.mark.slow
def test_rescaling_the_loss_or_the_features_at_most_doubles_regret(tx, loss, rng):
    X, y = streams.make_correlated_data(rng, 1000, 8, 0.3)
    y += 0.5 * rng.normal(size=1000)
    objective = jax.jit(jax.value_and_grad(lambda w: jnp.sum(loss(X @ w, y))))
    best = optimize.minimize(objective, np.zeros(8), jac=True).fun

    def scaled_loss(w, row):
        return row[2] * loss(w @ row[0], row[1])

    def get_features(row):
        return row[0]

    def measure_regret(loss_scale, feature_scale):
        stream = feature_scale * X, y, np.full(1000, loss_scale)
        return (
            sum_losses(mg.run_online(tx, scaled_loss, np.zeros(8), stream, features=get_features))
            / loss_scale
            - best
        )

    ratios = [
        measure_regret(*s) / measure_regret(1.0, 1)
        for s in [(1e6, 1), (1e-6, 1), (1.0, 1e6), (1.0, 1e-6)]
    ]
    assert measure_regret(1.0, 1) < 0.12 * (objective(np.zeros(8))[0] - best)
    assert max(ratios) < (1.001 if tx is INFORMED else 2)


def test_informed_runs_ignore_the_scale_of_each_feature(dtype, rng):
    X, y = streams.make_correlated_data(rng, 300, 6)
    plain = mg.run_linear(INFORMED, X, y, "squared")
    rescaled = mg.run_linear(INFORMED, X * 2.0 ** np.arange(6), 2.0**20 * y, "squared")
    assert plain.losses[-50:].mean() < 0.015
    np.testing.assert_allclose(rescaled.losses / 2.0**40, plain.losses, rtol=1e-3, atol=1e-6)


@parametrize_inputs
def test_logarithmic_regret_on_the_simulations(tx, rng):
    for stream, best in streams.make_paper_simulations(rng, 100_000):
        regret = mg.run_online(tx, distance_loss, 0.0, stream, comparator=best).regret
        assert regret[-1] <= min(35, 2.5 * regret[999])


@parametrize_inputs
@pytest.mark.parametrize("rank", [None, 2])
def test_degenerate_features(tx, rank, rng):
    tx = set_rank(tx, rank)
    n = 4000
    normal = rng.normal(size=n)
    columns = {
        "rare": 50.0 * (np.arange(n) % 250 == 100),
        "heavy-tailed": rng.standard_t(2, n),
        "constant": np.full(n, 1e4),
        "duplicated": normal,
        "zero": np.zeros(n),
    }
    for name, column in columns.items():
        X = np.c_[normal, np.ones(n), rng.normal(size=n), column]
        y = normal + 1 + column / max(column.std(), column.mean(), 1) + 0.1 * rng.normal(size=n)
        run = mg.run_linear(tx, X, y, "squared")
        assert np.mean((X @ run.params - y) ** 2) < 0.013, name
        assert sum_losses(run) < 0.15 * np.sum(y**2), name


@parametrize_inputs
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_separable_data(tx, loss, rng):
    X = rng.normal(size=(50_000, 4))
    X = X[np.abs(X[:, 0]) > 0.1]
    run = mg.run_linear(tx, X, X[:, 0] > 0, loss)
    assert sum_losses(run) < 60
    assert np.mean(run.losses[-5000:]) < 1e-4


@parametrize_inputs
@pytest.mark.parametrize("location", ["feature", "target"])
def test_one_huge_outlier_has_no_lasting_effect(tx, location, rng):
    X, y = streams.make_correlated_data(rng, 4000, 4, 0.3)
    (X[:, 0] if location == "feature" else y)[500] = 1e8
    assert np.mean(mg.run_linear(tx, X, y, "squared").losses[1500:]) < 0.011


@pytest.mark.slow
@parametrize_inputs
def test_a_million_rounds(tx, rng):
    X, y = streams.make_correlated_data(rng, 1_000_000, 4, correlation=0.9999)
    assert measure_squared_regret(tx, X, y) < 100


@parametrize_inputs
def test_an_unbounded_loss_does_not_overflow(tx):
    run = mg.run_online(tx, linear_loss, np.zeros(4), np.ones((5000, 4)))
    assert np.all((run.params > -1e30) & (run.params < -1e6))


@parametrize_inputs
def test_a_fixed_objective(tx, rng):
    X, y = streams.make_correlated_data(rng, 50, 10)
    run = mg.run_online(tx, lambda w, _: jnp.sum((X @ w - y) ** 2), np.zeros(10), np.zeros(2000))
    np.testing.assert_allclose(run.params, np.linalg.lstsq(X, y)[0], atol=2e-3)


@pytest.mark.slow
@parametrize_inputs
def test_a_small_network_on_repeated_minibatches(tx, rng):
    X, y = load_digits(return_X_y=True)
    model = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(16), nn.relu, nn.Dense(10)])

    def loss(params, batch):
        logits = model.apply(params, batch[0] / 16)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    for seed in range(3):
        rows = rng.integers(len(y), size=(600, 32))
        run = mg.run_online(tx, loss, model.init(jax.random.key(seed), X[:1]), (X[rows], y[rows]))
        assert run.losses.max() < 20
        assert run.losses[-100:].mean() < 0.07


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (mg.Box(0.0, 0.4), [0.4, 0.0, 0.4]),
        (mg.Simplex(), [0.75, 0.0, 0.25]),
        (optax.projections.projection_l1_ball, [2 / 3, -1 / 6, 1 / 6]),
        (optax.projections.projection_non_negative, [1.0, 0.0, 0.5]),
    ],
)
def test_domains_and_projections_on_pytrees(domain, expected, rng):
    def loss(params, target):
        return jnp.sum((jnp.append(params["a"], params["b"]) - target) ** 2)

    targets = [1.0, -0.5, 0.5] + 0.1 * rng.normal(size=(3000, 3))
    run = mg.run_online(mg.metagrad(domain), loss, {"a": np.ones(2) / 3, "b": 1 / 3}, targets)
    np.testing.assert_allclose(np.append(*jax.tree.leaves(run.params)), expected, atol=0.03)


@pytest.mark.slow
@parametrize_inputs
def test_no_jump_in_loss_on_noisy_labels_at_the_switch_to_a_sketch(tx, rng):
    X, y = streams.make_correlated_data(rng, 2000, 512, 0.5)
    full = sum_losses(mg.run_linear(tx, X, y > 0))
    sketched = sum_losses(mg.run_linear(tx, np.c_[X, np.zeros(2000)], y > 0))
    assert sketched != full
    assert sketched < 1.25 * full < 0.8 * 2000 * np.log(2)


@pytest.mark.slow
def test_no_jump_in_loss_on_ill_conditioned_rows_at_the_switch_to_a_sketch(rng):
    """On the same rows, since two draws of the problem differ by more than the switch does."""
    rotation = np.linalg.qr(rng.normal(size=(513, 513)))[0]
    X = (rng.normal(size=(8000, 513)) * np.geomspace(1, 0.01, 513)) @ rotation
    y = X @ rng.normal(size=513) + 0.01 * rng.normal(size=8000)

    def measure_test_error(rank):
        weights = mg.run_linear(mg.metagrad(rank=rank), X[:6000], y[:6000], "squared").params
        return np.mean((X[6000:] @ weights - y[6000:]) ** 2)

    assert measure_test_error(None) < 1.5 * measure_test_error(513) < 1e-3


def count_state_elements(tx, size):
    state = jax.eval_shape(tx.init, jax.ShapeDtypeStruct((size,), "f4"))
    return sum(leaf.size for leaf in jax.tree.leaves(state))


def test_memory_is_linear_and_limited():
    tx = mg.metagrad(mg.Ball(1))
    assert all(count_state_elements(tx, size) <= 100 * size for size in (1100, 10**4, 10**6))
    with pytest.raises(ValueError, match="rank=0"):
        count_state_elements(tx, 10**8)
    assert count_state_elements(mg.metagrad(rank=0), 10**9) <= 16 * 10**9


@pytest.mark.exhaustive
def test_a_million_parameters_beyond_the_first_compression(rng):
    target = rng.normal(size=10**6).astype("f4")
    run = mg.run_online(
        INFORMED, lambda w, x: jnp.mean((w - x * target) ** 2), np.zeros(10**6), np.ones(70)
    )
    assert run.state.learner.leaf_state.curvature.stationary.diagonal_root.min() < 1
    assert run.losses[-1] < run.losses[0] / 100


@parametrize_inputs
@pytest.mark.parametrize("rank", [None, 0])
@pytest.mark.exhaustive
def test_the_shapes_of_the_leaves_have_no_effect(tx, rank, rng):
    tx, sizes = set_rank(tx, rank), np.array([1e-3, 1, 1e3])
    X = rng.normal(size=(3000, 3)) * sizes
    stream = X, X @ [500, -2, 0.003] + 1

    def loss(params, row):
        return (row[0] @ params["W"].ravel() + params["b"].sum() - row[1]) ** 2

    def fit_weights(initial_params, *shapes):
        params = {
            "W": initial_params[:3].reshape(shapes[0]),
            "b": initial_params[3:].reshape(shapes[1]),
        }
        return mg.run_online(tx, loss, params, stream).params["W"].ravel()

    for initial_params in (np.zeros(4), 1e-3 * rng.normal(size=4)):
        as_matrices = fit_weights(initial_params, (3, 1), (1, 1))
        np.testing.assert_allclose(as_matrices, fit_weights(initial_params, (3,), ()), rtol=1e-3)
        np.testing.assert_allclose(as_matrices, [500, -2, 0.003], rtol=0.02)


def test_a_portfolio_moves_to_the_best_allocation(rng):
    price_ratios = rng.permutation(np.resize([1.1, 1 / 1.1], 5000))
    relatives = np.c_[np.ones(5000), price_ratios, np.exp(rng.normal(-0.002, 0.02, (5000, 3)))]
    tx = mg.metagrad(mg.Simplex())
    run = mg.run_online(tx, lambda w, day: -jnp.log(w @ day), np.full(5, 0.2), relatives)
    assert -sum_losses(run) > np.log(relatives.mean(axis=1)).sum() + 3
