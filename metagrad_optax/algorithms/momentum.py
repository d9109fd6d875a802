"""The Nesterov momentum and the numerical limits that Muon and SOAP share."""

import chex
import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.lr_tuner.averaging import update_mean

# Sums of squares of gradients up to this magnitude fit in float32.
MAX_GRADIENT = 1e14
# Added to the root of a mean square, as in Adam.
EPSILON = 1e-8


def clip_gradient(gradient: jax.Array) -> jax.Array:
    """Returns `gradient` within ±MAX_GRADIENT, and NaN where it is not finite."""
    return jnp.clip(gradient, -MAX_GRADIENT, MAX_GRADIENT) + 0 * gradient


def update_momentum(
    mean: jax.Array, gradient: jax.Array, decay: chex.Numeric, count: chex.Numeric
) -> tuple[jax.Array, jax.Array]:
    """Returns the bias-corrected mean of `count` gradients, and Nesterov's look-ahead from it."""
    decay, count = jnp.asarray(decay, mean.dtype), jnp.asarray(count, mean.dtype)
    mean = update_mean(mean, gradient, (1 - decay) / (1 - decay**count))
    return mean, decay * mean + (1 - decay) * gradient
