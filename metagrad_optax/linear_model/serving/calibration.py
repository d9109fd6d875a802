"""The distribution of recent residuals, whose quantile calibrates a quantile prediction.

It is stored as a cumulative distribution on a fixed logarithmic grid. That needs no scale and no
step size, and an outlier counts as one row whatever its size.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core.numerics import replace_zeros

_MAGNITUDES = 2.0 ** np.arange(-64, 64, 0.25)
GRID = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])


def init(dtype: Any) -> jax.Array:
    return jnp.zeros(len(GRID), dtype)


def update(
    cdf: jax.Array, residual: jax.Array, sample_weight: jax.Array, step_size: jax.Array
) -> jax.Array:
    """Return the running mean weight of the residuals up to each point of the grid."""
    is_below = jnp.minimum(residual, float(GRID[-1])) <= jnp.asarray(GRID, cdf.dtype)
    return cdf + step_size * (jnp.where(is_below, sample_weight, 0) - cdf)


def compute_quantile(cdf: jax.Array, level: Any) -> jax.Array:
    """Return the quantile by linear interpolation, or 0 if there is no residual yet."""
    grid, threshold = jnp.asarray(GRID, cdf.dtype), level * cdf[-1]
    index = jnp.clip(jnp.sum(cdf < threshold, dtype=jnp.int32) - 1, 0, len(GRID) - 2)
    (low, high), (low_weight, high_weight) = (
        jax.lax.dynamic_slice_in_dim(values, index, 2, allow_negative_indices=False)
        for values in (grid, cdf)
    )
    fraction = jnp.clip((threshold - low_weight) / replace_zeros(high_weight - low_weight), 0, 1)
    return jnp.where(cdf[-1] > 0, low + fraction * (high - low), 0)
