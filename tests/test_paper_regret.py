"""The paper's guarantees and claims."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metagrad_optax as mg
from tests import streams
from tests.streams import distance_loss, linear_loss

SIZE = 5
BALL, BOX = mg.Ball(2.0), mg.Box(-1.0, 3.0)


def minimise_on_ball(gradient_sum):
    return -2 * gradient_sum / np.linalg.norm(gradient_sum)


def minimise_on_box(gradient_sum):
    return np.where(gradient_sum > 0, -1.0, 3.0)


@pytest.mark.parametrize(
    ("tx", "find_optimum"),
    [
        pytest.param(mg.metagrad_full(BALL), minimise_on_ball, id="full ball"),
        pytest.param(mg.metagrad_full(BOX), minimise_on_box, id="full box"),
        pytest.param(mg.metagrad_full(mg.Simplex()), lambda g: 1.0 * (g == g.min()), id="simplex"),
        pytest.param(mg.metagrad_sketch(BALL, rank=1), minimise_on_ball, id="sketch"),
        pytest.param(mg.metagrad_coordinate(BOX), minimise_on_box, id="coordinate"),
    ],
)
@pytest.mark.slow
def test_the_bound_holds_on_adversarial_streams(tx, find_optimum, dtype, rng):
    """Constant parameters must violate the bound on a biased stream."""
    initial_params = np.ones(SIZE) / SIZE
    biased = 0.1 * rng.normal(size=(5000, SIZE)) - np.eye(SIZE)[0]
    all_gradients = streams.make_adversarial_gradients(rng, 2000, SIZE) | {"biased": biased}
    for name, gradients in all_gradients.items():
        comparator = find_optimum(gradients.sum(axis=0))
        options = {"comparator": comparator, "record": True}
        run = mg.run_online(tx, linear_loss, initial_params, gradients, **options)
        bound = mg.regret_bound(run)
        assert np.all(run.regret <= bound), name
    assert biased.sum(axis=0) @ (initial_params - comparator) > bound[-1]


@pytest.mark.parametrize("rank", [1, SIZE])
def test_the_bound_holds_under_a_prediction_bound(rank, dtype, rng):
    X, comparator = rng.uniform(-1, 1, (2000, SIZE)), np.linspace(-1, 1, SIZE)
    tx = mg.metagrad_sketch(mg.PredictionBound(3.0), 2.0, rank)
    for name, noise in streams.make_adversarial_gradients(rng, 2000, 1).items():
        y = X @ comparator + noise[:, 0]
        run = mg.run_linear(tx, X, y, "squared", comparator=comparator, record=True)
        assert np.abs(np.sum(run.history.params * X, axis=1)).max() <= 3 + 1e-5
        assert np.all(np.cumsum(run.linear_regrets) <= mg.regret_bound(run)), name
        if name == "random signs":  # The bound is too loose here to require any learning.
            assert run.losses[-1000:].mean() < 1.15  # Noise gives 1, and zero weights 1.83.


@pytest.mark.parametrize("tx", [mg.metagrad_full(BALL), mg.metagrad_coordinate(mg.Box(-2, 2))])
def test_the_bound_holds_against_an_adversary_that_observes_the_point(tx):
    def adversarial_loss(w, row):
        return jnp.sum(w * jax.lax.stop_gradient(jnp.where(w > row, 1.0, -1.0)))

    rows = np.linspace(-1, 1, 5000)
    run = mg.run_online(tx, adversarial_loss, np.zeros(1), rows, comparator=[0.5], record=True)
    assert 0 < np.sum(run.linear_regrets) <= mg.regret_bound(run)[-1]
    assert run.params[0] > 0.9  # The loss draws the point towards the last row.


def test_the_bound_equals_the_theorem():
    gradients = np.tile([[1.0], [-1.0]], (500, 1))
    run = mg.run_online(mg.metagrad_full(BALL), linear_loss, np.zeros(1), gradients,
                        comparator=[1.0], record=True)  # fmt: skip
    B, V = 2 + float(np.abs(run.history.params).max()), float(run.variance[-1])
    A = 1 / 8 + 2 * np.log(20) + 0.5 + np.log(1 + 4 * 1000 / (2 * B**2))
    assert mg.regret_bound(run)[-1] == pytest.approx(2.5 * (V * A) ** 0.5 + 5 * B * A + 2 * B, 1e-4)


@pytest.mark.parametrize("factory", [mg.metagrad_full, mg.metagrad_coordinate])
def test_logarithmic_regret_on_the_simulations(factory, rng):
    for stream, best in streams.make_paper_simulations(rng, 100_000):
        run = mg.run_online(factory(mg.Box(-1, 1)), distance_loss, 0.0, stream, comparator=best)
        assert run.regret[-1] <= min(45, 2.5 * run.regret[999])


def make_strongly_convex_problem(rng, rounds):
    targets = 0.3 + rng.uniform(-1, 1, (rounds, 3))
    return lambda w, x: jnp.sum((w - x) ** 2), targets, np.full(3, 0.3)


def make_exp_concave_problem(rng, rounds):
    X = rng.uniform(-1, 1, (rounds, 3))
    best = np.array([0.5, -1.0, 0.2])
    y = X @ best + rng.uniform(-1, 1, rounds)
    return lambda w, row: (w @ row[0] - row[1]) ** 2, (X, y), best


@pytest.mark.parametrize("problem", [make_strongly_convex_problem, make_exp_concave_problem])
def test_logarithmic_regret_on_curved_losses(problem, rng):
    loss, stream, best = problem(rng, 100_000)
    regret, baseline = (
        mg.run_online(tx, loss, np.zeros(3), stream, comparator=best).regret
        for tx in (mg.metagrad_full(BALL), mg.ogd(BALL))
    )
    # At log T, each factor of 10 in T adds the same regret. At √T, each adds 3.2 times more.
    assert regret[-1] - regret[9999] < 1.6 * (regret[9999] - regret[999])
    assert baseline[-1] - baseline[9999] > 2.5 * (baseline[9999] - baseline[999])


def test_square_root_regret_in_the_worst_case(rng):
    def measure_regret(rounds):
        signs = rng.choice([-1.0, 1.0], (32, rounds))
        tx = mg.metagrad_coordinate(mg.Box(-1, 1))
        run = mg.run_online(tx, linear_loss, np.zeros(32), signs.T)
        return (streams.sum_losses(run) + np.abs(signs.sum(axis=1)).sum()) / 32

    assert all(0.5 < measure_regret(rounds) / rounds**0.5 < 1.5 for rounds in (1_000, 50_000))


@pytest.mark.parametrize("rank", [2, 8])
@pytest.mark.slow
def test_a_million_float32_rounds_on_correlated_features(rank, rng):
    X, y = streams.make_correlated_data(rng, 1_000_000, 8, correlation=0.9999)
    run = mg.run_linear(mg.metagrad_sketch(mg.PredictionBound(20), 3.0, rank), X, y, "squared")
    assert np.mean(run.losses[-100_000:]) < 0.0103
    curvature = run.state.learner.curvature
    assert np.linalg.svd(np.asarray(curvature.factors, float), compute_uv=False).min() > 1e-6


@pytest.mark.slow
def test_the_sketch_runs_at_a_hundred_thousand_parameters(rng):
    tx, target = mg.metagrad_sketch(mg.Ball(2.0)), rng.normal(size=100_000) / 300
    run = mg.run_online(tx, lambda w, _: jnp.sum((w - target) ** 2), 0 * target, np.zeros(30))
    assert run.losses[-1] < run.losses[0] / 10
    assert sum(leaf.size for leaf in jax.tree.leaves(run.state)) < 50 * len(target)
