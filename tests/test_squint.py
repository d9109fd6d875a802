"""Squint's guarantees, and its equality with a plain transcription."""

import numpy as np
import pytest

import metagrad_optax as mg
from tests import streams
from tests.streams import linear_loss

EXPERT_COUNT = 6
PRIOR = np.arange(1, EXPERT_COUNT + 1) / 21


def test_equals_the_closed_form_once_the_range_is_known(dtype, rng):
    losses = rng.random((200, EXPERT_COUNT))
    losses[0] = 0, 0, 0, 0, 0, 4.2  # Sets the range to 3, and its regrets are clipped to zero.
    rates, R, V, weights = 2.0 ** -np.arange(3, 19), 0, 0, PRIOR
    for row in losses[1:]:
        regrets = (weights @ row - row)[:, None]
        R, V = R + regrets, V + regrets**2
        weights = PRIOR * (np.exp(rates * R - rates**2 * V) @ (rates / np.arange(1, 17) ** 2))
        weights /= weights.sum()
    run = mg.run_online(mg.squint(), linear_loss, PRIOR, losses)
    np.testing.assert_allclose(run.params, weights, atol=500 * np.finfo(dtype).eps)


def satisfies_bound(learner_losses, losses):
    regrets = np.asarray(learner_losses)[:, None] - losses
    ranges = np.abs(regrets).max(axis=1)
    A = np.log(16**2 * (2 + np.log2(ranges.max() / ranges[0])) * 2 / PRIOR)
    bound = 2.5 * np.sqrt(np.sum(regrets**2, axis=0) * A) + (5 * A + 2) * ranges.max()
    return np.all(regrets.sum(axis=0) <= bound)


def test_the_second_order_bound(dtype, rng):
    for make in (streams.make_adversarial_gradients, streams.make_biased_gradients):
        for name, losses in make(rng, 20_000, EXPERT_COUNT).items():
            run = mg.run_online(mg.squint(), linear_loss, PRIOR, losses)
            assert satisfies_bound(run.losses, losses), name
            # With heavy tails, a single row determines the bound.
            if make is streams.make_biased_gradients and name != "heavy tails":
                assert not satisfies_bound(losses @ PRIOR, losses), name


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e4, -1e5)])
def test_constant_regret_when_one_expert_is_better(scale, offset, rng):
    losses = rng.random((100_000, EXPERT_COUNT)) - 0.1 * np.eye(EXPERT_COUNT)[0]
    run = mg.run_online(mg.squint(), linear_loss, PRIOR, scale * losses + offset, record=True)
    regret = np.cumsum(np.sum(run.history.params * losses, axis=1) - losses[:, 0])
    assert regret[-1] < 28
    assert regret[-1] < regret[9999] + 1
