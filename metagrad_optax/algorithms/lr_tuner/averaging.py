"""The running means of the tuner and its bases."""

import math

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad.averages import get_step_size
from metagrad_optax.core.numerics import safe_norm, safe_sqrt

# Value s of t has a weight proportional to s⁴, so a mean mostly covers the last fifth of the run.
# That needs no knowledge of the run's length, and soon discounts the first steps.
RECENCY = 5.0
# A mean of squares covers at most this many steps, so that a long run recovers from a spike.
SQUARES_MEMORY = 1000.0


def get_newest_weight(count: jax.Array, memory: jax.typing.ArrayLike = math.inf) -> jax.Array:
    """Returns the weight of the `count`-th value in a mean over at most `memory` values."""
    return jnp.maximum(get_step_size(count, RECENCY), 1 / memory)


def update_mean(mean: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `mean` after giving `weight` to `value`."""
    return mean + weight.astype(mean.dtype) * (value.astype(mean.dtype) - mean)


def update_rms(rms: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `rms` after giving `weight` to `value`, even where the squares would overflow."""
    return safe_norm(jnp.stack([safe_sqrt(1 - weight) * rms, safe_sqrt(weight) * value], axis=-1))
