"""A correction to the steady weights that fits the last few blocks.

The steady learner remembers every row, and the tracking one about twenty at most. This fills the
range between them, with normalised gradient steps on a quadratic model of the loss.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.core.numerics import replace_zeros, safe_sqrt
from metagrad_optax.core.pickling import register_state
from metagrad_optax.linear_model.serving.schedule import Schedule

# The memories, in blocks, of the correction and of the scales that normalise its steps.
MEMORY_BLOCKS, SCALE_MEMORY_BLOCKS = 4, 16
# The correction decays to zero in this many blocks, in directions that no row observes.
DECAY_BLOCKS = 40


@register_state("serving.correction")
class CorrectionState(NamedTuple):
    """The correction, and the running means that make its steps independent of all units."""

    weights: Any
    feature_rms: Any
    slope_rms: Any
    mean_loss: Any


def init(params: jax.Array) -> CorrectionState:
    zeros, zero = jnp.zeros_like(params), jnp.zeros((), params.dtype)
    return CorrectionState(zeros, zeros, zero, zero)


def _update_rms(rms: jax.Array, value: jax.Array, step_size: jax.Array) -> jax.Array:
    """Return the new running root mean square, also where the squares would overflow."""
    scale = jax.lax.stop_gradient(replace_zeros(jnp.maximum(rms, jnp.abs(value))))
    return scale * safe_sqrt(
        (1 - step_size) * (rms / scale) ** 2 + step_size * (value / scale) ** 2
    )


def update(
    state: CorrectionState,
    schedule: Schedule,
    loss: jax.Array,
    gradient: jax.Array,
    features: jax.Array,
) -> CorrectionState:
    """Take one step, given the loss and the gradient at the corrected weights."""
    scale_step_size = schedule.get_block_step_size(SCALE_MEMORY_BLOCKS)
    feature_rms = _update_rms(state.feature_rms, features, scale_step_size)
    inverse_scales = 1 / replace_zeros(feature_rms)
    gradient, loss = gradient * inverse_scales, jnp.maximum(loss, 0)
    feature_norm = replace_zeros(jnp.sum((features * inverse_scales) ** 2))
    slope = safe_sqrt(jnp.sum(gradient**2) / feature_norm)
    slope_rms = _update_rms(state.slope_rms, slope, scale_step_size)
    mean_loss = state.mean_loss + scale_step_size * (loss - state.mean_loss)

    # With the curvature slope²/(2·loss), a step of `distance` is Newton's for a typical row. The
    # damping keeps the step from passing the point at which this row's loss would be zero.
    gradient, distance = (x / replace_zeros(slope_rms) for x in (gradient, 2 * mean_loss))
    damping = jnp.sum(gradient**2) * mean_loss / replace_zeros(loss)
    memory = 1 / schedule.get_block_step_size(MEMORY_BLOCKS)
    step = distance / (memory + damping) * gradient * inverse_scales
    weights = (1 - MEMORY_BLOCKS / DECAY_BLOCKS / memory) * state.weights - step
    # An overflow restarts the correction. It is only a candidate, so that must not end the run.
    is_finite = jnp.isfinite(jnp.sum(jnp.abs(weights)) + mean_loss + slope_rms)
    new_state = CorrectionState(weights, feature_rms, slope_rms, mean_loss)
    return jax.tree.map(lambda x: jnp.where(is_finite, x, 0), new_state)
