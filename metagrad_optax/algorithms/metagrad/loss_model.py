"""The quadratic model of each round's loss, along the round's features.

A loss ℓ with slope s would reach zero within a *distance* of about ℓ/s, so its curvature is
about s²/ℓ. This Gauss-Newton model is exact for squared errors, and is iteratively reweighted
least squares for absolute errors. If no loss is given, the distance is assumed to be constant.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import averages
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state

# At a typical slope, the curvature is limited to within this factor of its typical value. Otherwise
# the absolute loss would have infinite curvature at zero, and a loss that is positive at its
# minimum would have none there.
CURVATURE_RANGE = 16.0
# The radius at which a slave takes the Newton step on this model.
NEWTON_RADIUS = 2.0


@register_state("metagrad.loss_statistics")
class LossStatistics(NamedTuple):
    """Statistics of the rounds with a non-zero gradient since the last restart.

    Attributes:
        round_count: The number of those rounds, as an int32 that stops at its maximum.
        gradient_rms: The root mean square of the slope.
        mean_loss: The mean loss.
        mean_distance: The recency-weighted mean of loss over slope.
        losses_ignored: 1 once a loss was absent, negative or not finite, and so gave no distance.
    """

    round_count: jax.Array
    gradient_rms: jax.Array
    mean_loss: jax.Array
    mean_distance: jax.Array
    losses_ignored: jax.Array


class QuadraticModel(NamedTuple):
    """A change δ in the prediction changes the loss by a multiple of linear·δ + curvature·δ²/4.

    `curvature` is 1 in a typical round, so `linear` is a distance. Both are 0 in a round that must
    not be learned from.
    """

    linear: jax.Array
    curvature: jax.Array


def init(dtype: jnp.dtype) -> LossStatistics:
    return LossStatistics(jnp.zeros((), jnp.int32), *[jnp.zeros((), dtype)] * 4)


def restart(state: LossStatistics, slope: jax.Array, loss: jax.Array) -> LossStatistics:
    """Returns the statistics of one round, with this slope and loss."""
    distance = jnp.where((state.losses_ignored == 0) & (loss > 0), loss / replace_zeros(slope), 1)
    count = jnp.ones_like(state.round_count)
    return LossStatistics(count, slope, slope * distance, distance, state.losses_ignored)


def scale_losses(state: LossStatistics, factor: jax.Array) -> LossStatistics:
    """Returns the statistics as if every loss so far had been multiplied by `factor`."""
    return state._replace(
        mean_loss=factor * state.mean_loss, mean_distance=factor * state.mean_distance
    )


def is_outlier(state: LossStatistics, slope: jax.Array, loss: jax.Array) -> jax.Array:
    """Returns whether `loss` far exceeds the recent ones, and by more than `slope` explains."""
    typical_loss = state.mean_distance * jnp.maximum(slope, state.gradient_rms)
    return (loss > averages.CLIP_RATIO * typical_loss) & (state.round_count > 1) & (slope > 0)


def count_round(state: LossStatistics, slope: jax.Array) -> jax.Array:
    """Returns `round_count` after a round with this slope."""
    is_counted = (slope > 0) & (state.round_count < jnp.iinfo(jnp.int32).max)
    return state.round_count + is_counted.astype(jnp.int32)


@functools.partial(jax.jit, static_argnames="has_features")
def update(
    state: LossStatistics, slope: jax.Array, loss: jax.Array, has_features: bool
) -> tuple[LossStatistics, QuadraticModel]:
    """Returns the new statistics and this round's model. An outlying slope is clipped.

    A negative `loss` stands for an unknown one.
    """
    ignored = jnp.where(jnp.isfinite(loss) & (loss >= 0), state.losses_ignored, 1)
    round_count = count_round(state, slope)
    count = round_count.astype(slope.dtype)
    gradient_rms, clip_factor = averages.update_average(state.gradient_rms, slope, count, power=2)

    clipped_slope, slope_scale = clip_factor * slope, replace_zeros(gradient_rms)
    relative_slope = clipped_slope / slope_scale

    max_distance = (
        CURVATURE_RANGE * jnp.maximum(1, relative_slope) * (state.mean_loss / slope_scale)
    )
    distance = jnp.minimum(loss / replace_zeros(slope), jnp.where(count > 1, max_distance, jnp.inf))
    distance = jnp.where((ignored == 0) & (loss > 0), distance, replace_zeros(state.mean_distance))
    mean_loss, _ = averages.update_average(
        state.mean_loss, clipped_slope * distance, count, power=1
    )
    # This average is not clipped. Otherwise one rare large error would dominate the master's sums
    # of squared regrets permanently.
    mean_distance = averages.update_mean(state.mean_distance, distance, count - 1, averages.RECENCY)
    mean_distance = jnp.where(slope > 0, mean_distance, state.mean_distance)

    linear = relative_slope * (mean_loss / slope_scale)
    curvature = jnp.minimum(
        linear / replace_zeros(distance), CURVATURE_RANGE * jnp.maximum(1, relative_slope**2)
    )
    if not has_features:
        # The loss may then be a batch's, which no step along one gradient reduces to zero.
        curvature = jnp.maximum(curvature, (1 - ignored) * jnp.minimum(1, relative_slope))
    # The first round only initialises the statistics, since it may be an outlier.
    model = QuadraticModel(*(jnp.where(count > 1, x, 0) for x in (linear, curvature)))
    return LossStatistics(round_count, gradient_rms, mean_loss, mean_distance, ignored), model
