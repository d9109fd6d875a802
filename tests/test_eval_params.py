"""`eval_params` on the state of `metagrad`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad_optax as mg

ROW_COUNT = 3000
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
MEAN, NOISE = X @ [1, -2, 0.5] + 3, np.random.default_rng(1).normal(size=ROW_COUNT)
# The stream ends near a peak of this wave.
WAVE = 3 * np.cos(2 * np.pi * np.arange(ROW_COUNT) / 200)


def compute_loss(params, row):
    return (jnp.sum(params["weights"] * row[0]) + params["bias"] - row[1]) ** 2


def compute_errors(tx, y, mean):
    """Return the squared distance to `mean` of the final parameters, and of `eval_params`."""
    run = mg.run_online(tx, compute_loss, {"weights": np.zeros(3), "bias": 0.0}, (X, y))
    return [
        np.mean((X @ np.asarray(params["weights"]) + float(params["bias"]) - mean) ** 2)
        for params in (run.params, jax.jit(mg.eval_params)(run.state, run.params))
    ]


@pytest.mark.parametrize(
    "tx",
    [
        mg.metagrad(),
        pytest.param(optax.chain(optax.clip(1e3), mg.metagrad(rank=0)), marks=pytest.mark.slow),
    ],
    ids=["default", "diagonal_in_a_chain"],
)
def test_the_last_residual_is_not_frozen(tx, dtype):
    last_error, error = compute_errors(tx, MEAN + WAVE + 0.3 * NOISE, MEAN)
    assert error < 0.2 * last_error


@pytest.mark.parametrize(("offset", "noise_scale"), [(0, 1), (100, 1), (100, 0.01)])
def test_a_stationary_problem_is_still_solved(offset, noise_scale):
    _, error = compute_errors(mg.metagrad(), MEAN + offset + noise_scale * NOISE, MEAN + offset)
    assert error < 0.1 * noise_scale**2


@pytest.mark.parametrize(
    "tx",
    [
        mg.metagrad(track=False),
        mg.metagrad(mg.Ball(1.0)),
        optax.masked(mg.metagrad(), {"weights": True, "bias": False}),
    ],
    ids=["untracked", "domain", "masked"],
)
def test_other_states_leave_the_parameters_unchanged(tx):
    params = {"weights": jnp.zeros(3), "bias": jnp.zeros(())}
    assert mg.eval_params(tx.init(params), params)["weights"] is params["weights"]
