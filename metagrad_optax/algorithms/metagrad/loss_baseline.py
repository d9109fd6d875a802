"""Estimates a constant that was added to the loss, from the losses and slopes seen so far."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.metagrad import averages
from metagrad_optax.algorithms.metagrad.loss_model import CURVATURE_RANGE, NEWTON_RADIUS
from metagrad_optax.core.numerics import get_epsilon, replace_zeros
from metagrad_optax.core.pickling import register_state


@register_state("metagrad.loss_baseline")
class BaselineState(NamedTuple):
    """Unclipped statistics, and the estimate. The means cover the rounds since the last restart.

    Attributes:
        min_loss: The lowest loss.
        min_loss_slope: The slope in that round, or 0 before the first round.
        mean_loss: The mean loss.
        slope_rms: The root mean square of the slope.
        level: The constant to subtract from each loss.
    """

    min_loss: jax.Array
    min_loss_slope: jax.Array
    mean_loss: jax.Array
    slope_rms: jax.Array
    level: jax.Array


def init(dtype: jnp.dtype) -> BaselineState:
    return BaselineState(*[jnp.zeros((), dtype)] * len(BaselineState._fields))


def restart(state: BaselineState, loss: jax.Array, slope: jax.Array) -> BaselineState:
    """Returns the state whose means cover one round, with this loss and slope."""
    return state._replace(mean_loss=loss, slope_rms=slope)


@jax.jit
def update(
    state: BaselineState, loss: jax.Array, slope: jax.Array, count: jax.Array
) -> BaselineState:
    """Adds the `count`-th loss and its slope. A round with a zero slope is skipped."""
    is_lowest = (state.min_loss_slope == 0) | (loss < state.min_loss)
    scale = replace_zeros(jnp.maximum(state.slope_rms, slope))
    mean_square = averages.update_mean((state.slope_rms / scale) ** 2, (slope / scale) ** 2, count)
    new_state = BaselineState(
        jnp.where(is_lowest, loss, state.min_loss),
        jnp.where(is_lowest, slope, state.min_loss_slope),
        averages.update_mean(state.mean_loss, loss, count),
        jnp.where(count == 1, slope, scale * jnp.sqrt(replace_zeros(mean_square))),
        state.level,
    )
    new_state = new_state._replace(level=_estimate_level(new_state, count))
    is_valid = (slope > 0) & jnp.isfinite(loss)
    return optax.tree.where(is_valid, new_state, state)


def compute_loss_factor(old: BaselineState, new: BaselineState) -> jax.Array:
    """Returns the factor by which the new level changes the mean of the earlier losses."""
    excess = old.mean_loss - old.level
    factor = jnp.where(excess > 0, (old.mean_loss - new.level) / replace_zeros(excess), 1)
    return jnp.maximum(factor, 1 / CURVATURE_RANGE)


def _estimate_level(state: BaselineState, count: jax.Array) -> jax.Array:
    """Returns the loss of a perfect fit if that is over half the mean loss, and otherwise 0.

    A quadratic loss is linear in its squared slope, so two points extrapolate it to a slope of 0.
    If the slopes are equal, as for the absolute loss, it lies below the lowest loss by a multiple
    of their spread. The first hinge losses are nearly equal, so the distance is then at least
    NEWTON_RADIUS.
    """
    spread = state.mean_loss - state.min_loss
    slope_ratio = state.min_loss_slope / replace_zeros(state.slope_rms)
    is_curved = 1 - slope_ratio**2 > get_epsilon(spread) ** 0.5
    factor = slope_ratio**2 / jnp.where(is_curved, 1 - slope_ratio**2, 1)
    factor = jnp.where(is_curved, factor, 1 + averages.CLIP_RATIO / jnp.maximum(count, 1) ** 2)
    min_excess = jnp.where(is_curved & (spread > 0), 0, NEWTON_RADIUS * state.min_loss_slope)
    excess = jnp.maximum(factor * spread, min_excess)
    baseline = state.min_loss - excess
    return jnp.where(2 * baseline > state.mean_loss, baseline, 0)
