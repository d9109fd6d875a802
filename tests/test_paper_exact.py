"""The published variants against a plain transcription and against their authors' figures."""

import jax
import numpy as np
import pandas as pd
import pytest

import metagrad_optax as mg
from benchmarks import methods
from benchmarks.tasks import compute_geometric_mean, load_linear_tasks
from tests import reference
from tests.streams import make_correlated_data

SIZE = 6
ZERO, UNIFORM = np.zeros(SIZE), np.full(SIZE, 1 / SIZE)
LOWER, UPPER = np.linspace(-0.7, -0.1, SIZE), np.linspace(0.1, 0.5, SIZE)
BALL, BOUND = reference.make_ball(0.5), reference.make_prediction_bound(1.5)

BOX = mg.Box(LOWER.tolist(), UPPER.tolist())

VARIANTS = {
    "full ball": (mg.metagrad_full(mg.Ball(0.5)), ZERO, BALL, 0.5),
    "full box": (mg.metagrad_full(BOX), ZERO, reference.make_box(LOWER, UPPER), 0.4),
    "full simplex": (mg.metagrad_full(mg.Simplex()), UNIFORM, reference.make_simplex(), 1),
    "full bound": (mg.metagrad_full(mg.PredictionBound(1.5), 2.0), ZERO, BOUND, 2),
    "three slaves": (mg.metagrad_full(mg.Ball(0.5), num_slaves=3), UNIFORM / 2, BALL, 0.5, None, 3),
    "sketch ball": (mg.metagrad_sketch(mg.Ball(0.5), rank=1), UNIFORM / 2, BALL, 0.5, 1),
    "sketch bound": (mg.metagrad_sketch(mg.PredictionBound(1.5), 2.0, 2), ZERO, BOUND, 2, 2),
    "more rows than d": (mg.metagrad_sketch(mg.Ball(0.5), rank=4), ZERO, BALL, 0.5, 4),
    "rank d": (mg.metagrad_sketch(mg.Ball(0.5), rank=SIZE), ZERO, BALL, 0.5),
}


def squared_loss(w, row):
    return (w @ row[0] - row[1]) ** 2


def get_features(row):
    return row[0]


def assert_same_run(tx, learner, initial_params, dtype, rng):
    X, y = make_correlated_data(rng, 300, SIZE, 0.5)
    y[150] += 400  # A jump in range, which removes slaves and starts an epoch.
    run = mg.run_online(tx, squared_loss, initial_params, (X, y), features=get_features)
    expected = reference.run_linear(learner, X, y, "squared")
    tolerance = 1e-8 if dtype == np.float64 else 2e-3
    np.testing.assert_allclose(run.losses, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", VARIANTS)
def test_equals_the_transcription(name, dtype, rng):
    tx, initial_params, *settings = VARIANTS[name]
    assert_same_run(
        tx, reference.ReferenceMetaGrad(initial_params, *settings), initial_params, dtype, rng
    )


def test_coordinate_equals_the_transcription(dtype, rng):
    learner = reference.ReferenceCoordinate(UNIFORM / 2, LOWER, UPPER, 0.4)
    assert_same_run(mg.metagrad_coordinate(BOX), learner, UNIFORM / 2, dtype, rng)


def test_ogd_equals_its_formula(dtype, rng):
    gradients, w, max_norm = rng.normal(size=(50, SIZE)), ZERO, 0
    for t, g in enumerate(gradients, 1):
        max_norm = max(max_norm, np.linalg.norm(g))
        w = w - 2**0.5 * 3 * g / (t**0.5 * max_norm)
        w = w / max(1, np.linalg.norm(w) / 3)
    run = mg.run_online(mg.ogd(mg.Ball(3)), lambda w, g: w @ g, ZERO, gradients)
    np.testing.assert_allclose(run.params, w, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("factory", "domain"),
    [
        (mg.metagrad_full, lambda **options: mg.Ball(0.5, **options)),
        (mg.metagrad_coordinate, lambda **options: mg.Box(-0.2, 0.3, **options)),
        (mg.ogd, lambda **options: mg.Box(-0.2, 0.3, **options)),
    ],
)
def test_a_domain_around_the_initial_parameters_is_a_shifted_domain(factory, domain, rng):
    gradients, initial_params = rng.normal(size=(60, SIZE)) + 0.5, np.arange(SIZE) + 3.0
    centred = mg.run_online(
        factory(domain(around_init=True)), jax.numpy.dot, initial_params, gradients
    )
    plain = mg.run_online(factory(domain()), jax.numpy.dot, ZERO, gradients)
    assert np.abs(plain.params).max() > 0.1
    np.testing.assert_allclose(centred.params - initial_params, plain.params, atol=1e-4)


@pytest.mark.parametrize("factory", [mg.metagrad_full, mg.metagrad_coordinate, mg.metagrad])
def test_weight_decay_is_a_penalty(factory, rng):
    gradients, box = rng.normal(size=(40, SIZE)) + 1, mg.Box(-5, 5)
    decayed = mg.run_online(factory(box, weight_decay=0.5), jax.numpy.dot, UNIFORM, -gradients)
    penalised = mg.run_online(factory(box), lambda w, g: w @ g + w @ w / 4, UNIFORM, -gradients)
    assert np.mean(decayed.params) > 1  # The penalised optimum is near 2.
    np.testing.assert_allclose(decayed.params, penalised.params, atol=1e-3)


def test_reproduces_the_authors_traces(data):
    traces = pd.read_csv(data / "traces.csv").groupby(["dataset", "loss"])
    assert len(traces) == 4
    with jax.enable_x64():
        for (name, loss), trace in traces:
            (task,) = (task for task in load_linear_tasks(name) if task.loss == loss)
            run = mg.run_linear(methods.build_paper_variants(task)["full"], task.X, task.y, loss)
            np.testing.assert_allclose(run.losses, trace["value"], rtol=0, atol=1e-7)


@pytest.mark.parametrize(("name", "limit"), [("full", 1.02), ("sketch", 1.1), ("coordinate", 1.2)])
@pytest.mark.slow
def test_float32_regret_is_near_the_published(name, limit, data):
    """A sample of the tasks. `benchmarks.linear` runs them all."""
    ratios = [
        methods.measure_regret(methods.build_paper_variants(task)[name], task)
        / task.reference[f"metagrad_{name}"]
        for task in load_linear_tasks("phishing", "housing_scale")
    ]
    assert 0.7 < compute_geometric_mean(ratios) < limit
