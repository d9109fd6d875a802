"""Seeded streams that several test modules share."""

import jax.numpy as jnp
import numpy as np


def linear_loss(w, gradient):
    return jnp.sum(w * gradient)


def distance_loss(w, x):
    return jnp.abs(w - x)


def make_adversarial_gradients(rng, rounds, size):
    """Return sequences of gradients of linear losses, by name."""
    signs, axis = rng.choice([-1.0, 1.0], (rounds, size)), np.eye(size)[0]
    progress = np.linspace(0, 1, rounds)[:, None]
    return {
        "random signs": signs,
        "faint drift": signs + 0.05 * axis,
        "reversal": 0.3 * signs + np.where(progress < 0.4, 1, -1) * axis,
        "growing": (signs + 0.1) * 1e4**progress,
        "late jump": (signs + 0.3) * np.where(progress < 0.9, 1, -1e4),
        "heavy tails": rng.standard_cauchy((rounds, size)) + 0.2,
    }


def make_biased_gradients(rng, rounds, size):
    """Return the adversarial gradients, biased so that a constant learner breaks a regret bound."""
    bias_direction = np.eye(size)[0]
    biased = {}
    for name, gradients in make_adversarial_gradients(rng, rounds, size).items():
        norms = np.linalg.norm(gradients, axis=1, keepdims=True)
        biased[name] = gradients - bias_direction * np.where(
            name == "heavy tails", 3 * norms.mean(), norms / 2
        )
    return biased


def make_paper_simulations(rng, rounds):
    """Return the stream and the best point of the paper's two absolute losses on [−1, 1]."""
    samples = np.where(rng.random(rounds) < 0.6, 0.5, -0.5)
    return [(np.full(rounds, 0.25), 0.25), (samples, 0.5)]


def make_correlated_data(rng, rounds, size, correlation=0.9):
    """Return features that share one factor, and noisy linear targets."""
    shared_factor, noise = rng.normal(size=(rounds, 1)), rng.normal(size=(rounds, size))
    X = correlation**0.5 * shared_factor + (1 - correlation) ** 0.5 * noise
    return X, X @ rng.normal(size=size) / size**0.5 + 0.1 * rng.normal(size=rounds)


def compute_least_squares_loss(X, y):
    scaled = X / np.maximum(np.abs(X).max(axis=0), 1e-300)
    return np.sum((scaled @ np.linalg.lstsq(scaled, y)[0] - y) ** 2)


def sum_losses(run):
    return np.asarray(run.losses, float).sum()
