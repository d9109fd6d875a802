"""Estimates from the initial parameters how large the trained weights will be."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core.numerics import replace_zeros

# The weights' scale if all are zero.
DEFAULT_SCALE = 0.3
# A matrix this much smaller than the largest counts as initialised at zero.
NEGLIGIBLE_RATIO = 1e-3
# A prior from the weights' scale is usually right to within this factor. So it bounds each
# departure from the prior that does not rest on the distance that the weights have moved.
PRIOR_RANGE = 3.0


def _compute_geometric_mean(sizes: jax.Array) -> jax.Array:
    is_used = sizes > NEGLIGIBLE_RATIO * jnp.max(sizes, initial=0)
    log_sum = jnp.sum(jnp.log(jnp.where(is_used, sizes, 1)))
    count = jnp.sum(is_used.astype(sizes.dtype))
    return jnp.where(count > 0, jnp.exp(log_sum / replace_zeros(count)), 0)


def _get_fan_in_scale(shape: tuple[int, ...]) -> float:
    """Returns the RMS of a fan-in initialisation along the longer side, or 0 for a vector."""
    return max(math.prod(shape[:-1]), shape[-1], 1) ** -0.5 if len(shape) > 1 else 0.0


def estimate_scales(
    leaf_rms: jax.Array, shapes: list[tuple[int, ...]]
) -> tuple[jax.Array, jax.Array]:
    """Returns the initial scale of the weights, and the scale that they are expected to reach.

    The first is the geometric mean RMS of the non-zero matrices. The second is larger if that is
    below a fan-in initialisation, as a fixed deviation of 0.02 is in a narrow model.

    A vector may be an offset and not a weight. So a model with no such matrix takes DEFAULT_SCALE,
    unless its vectors are smaller, or so large that such steps would be lost in rounding.
    """
    fan_in_scales = np.array(list(map(_get_fan_in_scale, shapes)), leaf_rms.dtype)
    matrix_scale = _compute_geometric_mean(jnp.where(fan_in_scales > 0, leaf_rms, 0))
    fan_in_scale = _compute_geometric_mean(jnp.asarray(fan_in_scales))
    # The bound keeps to the unit of much smaller weights, which may be deliberate.
    expected_scale = jnp.clip(fan_in_scale, matrix_scale, PRIOR_RANGE**2 * matrix_scale)

    vector_scale = _compute_geometric_mean(leaf_rms)
    fallback = jnp.clip(DEFAULT_SCALE, NEGLIGIBLE_RATIO * vector_scale, vector_scale)
    fallback = jnp.where(vector_scale > 0, fallback, DEFAULT_SCALE)
    return (
        jnp.where(matrix_scale > 0, matrix_scale, fallback),
        jnp.where(matrix_scale > 0, expected_scale, fallback),
    )
