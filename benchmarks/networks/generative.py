"""Flow matching and a GAN on a ring of eight Gaussians."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.networks import models
from benchmarks.networks.tasks import compute_squared_error
from benchmarks.networks.training import Batch, Problem, Task

_ANGLES = np.arange(8) * np.pi / 4
MODES = 2 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype("f4")
DEVIATION = 0.1
SAMPLE_COUNT = 2000
BATCH_SIZE = 128
EULER_STEPS = 50


def _sample_ring(key: jax.Array, count: int) -> jax.Array:
    mode_key, noise_key = jax.random.split(key)
    means = jax.random.choice(mode_key, MODES, (count,))
    return means + DEVIATION * jax.random.normal(noise_key, means.shape)


def _compute_mode_shares(samples: jax.Array) -> jax.Array:
    """Return the fraction of `samples` within three deviations of each mode."""
    return jnp.mean(jnp.linalg.norm(samples[:, None] - MODES, axis=-1) < 3 * DEVIATION, axis=0)


def _make_trapezoid_schedule(steps: int) -> optax.Schedule:
    knots = jnp.array([-1, steps / 30, 0.8 * steps, steps])
    return lambda count: jnp.interp(count, knots, jnp.array([0.0, 1.0, 1.0, 0.0]))


def make_flow_matching() -> Task:
    """The cost is minus the fraction of samples that lie on a mode."""
    model = models.MLP((64, 64, 2), nn.silu)

    def predict_velocity(params: Any, points: jax.Array, times: jax.Array) -> jax.Array:
        return model.apply(params, jnp.column_stack([points, times]))

    def compute_loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        target_key, source_key, time_key = jax.random.split(key, 3)
        target = _sample_ring(target_key, BATCH_SIZE)
        source = jax.random.normal(source_key, target.shape)
        times = jax.random.uniform(time_key, (BATCH_SIZE, 1))
        points = source + times * (target - source)
        return compute_squared_error(predict_velocity(params, points, times), target - source)

    def score_samples(params: Any) -> jax.Array:
        def integrate(index: jax.Array, points: jax.Array) -> jax.Array:
            times = jnp.full(len(points), index / EULER_STEPS)
            return points + predict_velocity(params, points, times) / EULER_STEPS

        source = jax.random.normal(jax.random.key(0), (SAMPLE_COUNT, 2))
        return -jnp.sum(_compute_mode_shares(jax.lax.fori_loop(0, EULER_STEPS, integrate, source)))

    return Task(
        init=lambda key: model.init(key, jnp.zeros((1, 3))),
        loss=compute_loss,
        metric=score_samples,
        steps=3000,
        decay=_make_trapezoid_schedule,
    )


GENERATOR, DISCRIMINATOR = models.MLP((32, 32, 2)), models.MLP((32, 32, 1))
LATENT_SIZE = 4


def _generate_samples(params: Any, key: jax.Array, count: int) -> jax.Array:
    return GENERATOR.apply(params, jax.random.normal(key, (count, LATENT_SIZE)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAN(Problem):
    """Alternating steps on the non-saturating loss. The cost is minus the modes covered."""

    def initialize(self, key: jax.Array) -> tuple[Any, Any]:
        generator_key, discriminator_key, run_key = jax.random.split(key, 3)
        discriminator = DISCRIMINATOR.init(discriminator_key, jnp.zeros((1, 2)))
        return GENERATOR.init(generator_key, jnp.zeros((1, LATENT_SIZE))), (discriminator, run_key)

    def train(self, optimizer: optax.GradientTransformation, params: Any, draws: Any) -> tuple:
        def compute_loss(params: Any, samples: jax.Array, sign: float) -> jax.Array:
            return jnp.mean(nn.softplus(-sign * DISCRIMINATOR.apply(params, samples)))

        def take_step(loss: Any, params: Any, state: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        def play_round(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
            generator, discriminator = carry
            real_key, fake_key, next_key = jax.random.split(key, 3)
            real = _sample_ring(real_key, BATCH_SIZE)
            fake = _generate_samples(generator[0], fake_key, BATCH_SIZE)
            discriminator = take_step(
                lambda p: compute_loss(p, real, 1) + compute_loss(p, fake, -1), *discriminator
            )
            generator = take_step(
                lambda p: compute_loss(
                    discriminator[0], _generate_samples(p, next_key, BATCH_SIZE), 1
                ),
                *generator,
            )
            return (generator, discriminator), None

        players = tuple((player, optimizer.init(player)) for player in (params, draws[0]))
        return jax.lax.scan(play_round, players, jax.random.split(draws[1], self.steps))[0][0]

    def evaluate(self, params: Any) -> jax.Array:
        samples = _generate_samples(params, jax.random.key(0), SAMPLE_COUNT)
        return -jnp.sum(_compute_mode_shares(samples) > 0.01, dtype=float)


def make_gan() -> Problem:
    return GAN(steps=4000)
