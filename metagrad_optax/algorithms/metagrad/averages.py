"""Running averages that clip outliers, and stay accurate in float32 for any number of values."""

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core.numerics import replace_zeros

# The n-th value is clipped to CLIP_RATIO + n/4 times the average. So a single outlier has little
# effect, and recurring large values soon count in full.
CLIP_RATIO = 64.0
# A recency-weighted average covers about the last 1/RECENCY of the values. The errors of the first
# rounds can be a million times the later ones, and would otherwise dominate.
RECENCY = 4.0
# Beyond this count an average is exponential, so that a value's weight keeps 8 bits in float32.
MAX_WINDOW = 2**16


def get_clip_ratio(count: jax.Array, power: int) -> jax.Array:
    """Returns the largest ratio of the `count`-th value to the average that is not clipped."""
    numpy = np if isinstance(count, np.ndarray) else jnp
    ratio = CLIP_RATIO + numpy.minimum(count, MAX_WINDOW) / 4
    return numpy.sqrt(ratio) if power == 2 else ratio


def get_step_size(count: jax.Array, recency: float) -> jax.Array:
    """Returns the `count`-th value's weight in a mean that weights the k-th by k^(recency − 1)."""
    return recency / (count + recency - 1)


def update_mean(
    mean: jax.Array, value: jax.Array, count: jax.Array, recency: float = 1
) -> jax.Array:
    """Adds the `count`-th value to a mean, with no clipping."""
    step_size = get_step_size(jnp.clip(count, 1, MAX_WINDOW), recency)
    return jnp.where(count > 1, mean + step_size * (value - mean), value)


def update_average(
    average: jax.Array, value: jax.Array, count: jax.Array, power: int, recency: float = 1
) -> tuple[jax.Array, jax.Array]:
    """Adds the `count`-th positive value to a mean (`power` 1) or a root mean square (`power` 2).

    A zero `value` is skipped, and a zero `average` is replaced by the value.

    Returns:
        The new average, and the factor by which `value` was clipped.
    """
    is_positive, value = value > 0, jnp.where(value > 0, value, 1)
    previous = jnp.where(average > 0, average, value)
    clipped = jnp.minimum(value, get_clip_ratio(count, power) * previous)
    step_size = get_step_size(jnp.clip(count, 1, MAX_WINDOW), recency)
    growth = step_size * ((clipped / previous) ** power - 1)
    if power == 2:  # This is √(1 + growth) − 1, without the rounding bias of a root near 1.
        growth = growth / (1 + jnp.sqrt(1 + growth))
    # The first value with this weight replaces the average, which the sum would cancel inexactly.
    updated = jnp.where(step_size < 1, previous + previous * growth, clipped)
    return (
        jnp.where(is_positive, updated, average),
        jnp.where(is_positive & (clipped < value), clipped / replace_zeros(value), 1),
    )
