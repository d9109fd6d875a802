"""Estimates from the whole model's slopes whether the gradients are noisy, grow or rotate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad_optax.algorithms.lr_tuner import averaging
from metagrad_optax.algorithms.lr_tuner.weight_scale import PRIOR_RANGE
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state

# For successive changes a and b of the slope, 1 − 2|ab|/(a² + b²) has a mean of about ⅓ under
# normal noise, whatever the slope's own mean. With full batches the changes are smooth or
# alternate in sign, and it is near 0. A mean of this much counts as pure noise.
NOISE_THRESHOLD = 0.3
# A run is a game once the gradients have rotated in this share of its steps. A run counts as at
# least GAME_STEPS long, since one overshoot also looks like rotation for some tens of steps.
GAME_SHARE, GAME_STEPS = 0.35, 200.0


@register_state("lr_tuner.slope_statistics")
class SlopeStatistics(NamedTuple):
    """Statistics of the non-zero slopes.

    Attributes:
        sample_count: Their number.
        last_slope: The latest.
        last_change: Its distance from the one before.
        irregularity: The recent mean of 1 − 2|ab|/(a² + b²), for successive changes a and b.
        derivative_rms: The recent RMS of the loss's derivative along the unit displacement.
        mean_log_rms: The mean of that RMS's logarithm over the whole run.
        uphill_similarity: The recent mean of 2ab/(a² + b²) for successive slopes a and b, or of 0
            where both are negative. It is about −0.2 for white noise.
        rotation_count: The number of steps in which the gradients rotated, as they do in a game:
            the displacement was stale although they were noisy.
        peak_rotation_share: The largest share of the steps that this number has been.
    """

    sample_count: jax.Array
    last_slope: jax.Array
    last_change: jax.Array
    irregularity: jax.Array
    derivative_rms: jax.Array
    mean_log_rms: jax.Array
    uphill_similarity: jax.Array
    rotation_count: jax.Array
    peak_rotation_share: jax.Array


def init(dtype: np.dtype) -> SlopeStatistics:
    """Returns statistics that assume noisy gradients."""
    zeros = SlopeStatistics(*(jnp.zeros((), dtype) for _ in SlopeStatistics._fields))
    return zeros._replace(irregularity=jnp.full((), NOISE_THRESHOLD, dtype))


def _compute_similarity(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns 2ab/(a² + b²) without overflow, or 1 if both are zero."""
    larger = jnp.maximum(jnp.abs(a), jnp.abs(b))
    a, b = jnp.where(larger == 0, 1, jnp.stack([a, b]) / replace_zeros(larger))
    return 2 * a * b / (a**2 + b**2)


def update(state: SlopeStatistics, slope: jax.Array, distance: jax.Array) -> SlopeStatistics:
    """Adds the slope along a displacement whose Euclidean norm is `distance`."""
    count, change = state.sample_count + 1, jnp.abs(slope - state.last_slope)
    irregularity = averaging.update_mean(
        state.irregularity,
        1 - _compute_similarity(change, state.last_change),
        averaging.get_newest_weight(count),
    )
    weight = averaging.get_newest_weight(count, averaging.SQUARES_MEMORY)
    rms = averaging.update_rms(state.derivative_rms, slope / replace_zeros(distance), weight)
    mean_log_rms = averaging.update_mean(state.mean_log_rms, jnp.log(replace_zeros(rms)), 1 / count)
    is_downhill = jnp.maximum(slope, state.last_slope) < 0
    similarity = jnp.where(is_downhill, 0, _compute_similarity(slope, state.last_slope))
    # Less staleness than one step can add is a remainder of earlier steps.
    is_stale = get_staleness(state) > weight
    # Momentum also makes the slopes rotate, but then they decline.
    rotation = jnp.where(is_stale, get_noise_share(state) * get_decline(state), 0)
    rotation_count = state.rotation_count + rotation
    rotation_share = rotation_count / jnp.maximum(count, GAME_STEPS)
    updated = SlopeStatistics(
        sample_count=count,
        last_slope=slope,
        last_change=change,
        irregularity=irregularity,
        derivative_rms=rms,
        mean_log_rms=mean_log_rms,
        uphill_similarity=averaging.update_mean(state.uphill_similarity, similarity, weight),
        rotation_count=rotation_count,
        peak_rotation_share=jnp.maximum(state.peak_rotation_share, rotation_share),
    )
    return optax.tree.where(slope == 0, state, updated)


def get_noise_level(state: SlopeStatistics) -> jax.Array:
    """Returns a number near 1 for minibatch gradients, and near 0 for exact ones."""
    return jnp.minimum(1, state.irregularity / NOISE_THRESHOLD)


def get_noise_share(state: SlopeStatistics) -> jax.Array:
    """Returns the square of the noise level, which weights the rules that only suit noise."""
    return get_noise_level(state) ** 2


def get_exactness(state: SlopeStatistics) -> jax.Array:
    """Returns a number near 1 for full batches. It is 0 from a noise level of NOISE_THRESHOLD.

    Minibatches of noise-free data can have a noise level of ½, and must not count as exact.
    """
    return jnp.maximum(1 - get_noise_share(state) / NOISE_THRESHOLD**2, 0)


def get_staleness(state: SlopeStatistics) -> jax.Array:
    """Returns a number near 1 if the slopes are positive and change slowly, and otherwise near 0.

    Such slopes show an outdated displacement. A rate that is too high gives irregular ones.
    """
    return jnp.maximum(state.uphill_similarity, 0)


def is_game(state: SlopeStatistics) -> jax.Array:
    """Returns whether the gradients have ever rotated for long. A higher rate would hide that."""
    return state.peak_rotation_share > GAME_SHARE


def _get_log_trend(state: SlopeStatistics) -> jax.Array:
    """Returns the logarithm of the derivative's recent size over its size in the whole run."""
    return jnp.log(replace_zeros(state.derivative_rms)) - state.mean_log_rms


def get_decline(state: SlopeStatistics) -> jax.Array:
    """Returns the factor, at most 1, by which the derivative has shrunk. It is 1 without noise."""
    return jnp.exp(get_noise_share(state) * jnp.minimum(_get_log_trend(state), 0))


def get_decrease_weight(state: SlopeStatistics, slope: jax.Array) -> jax.Array:
    """Returns the weight of evidence for a lower rate, which is 1 unless `slope` repeats the last.

    An exact slope that barely changes shows an earlier overshoot, which a lower rate would only
    correct more slowly.
    """
    similarity = jnp.maximum(_compute_similarity(slope, state.last_slope), 0)
    return 1 - (1 - get_noise_share(state)) * similarity


def get_increase_weight(state: SlopeStatistics, confidence: jax.typing.ArrayLike) -> jax.Array:
    """Returns the weight of evidence for a higher rate, which is 1 unless the gradients grow.

    They grow when training is unstable, or when the targets depend on the model, as in Q-learning.
    A higher rate would then fit the targets better, but only make them diverge faster.
    The weight has a floor, so that a model can still adapt to a change in its data.
    `confidence`, between 0 and 1, is an exponent on the growth.
    """
    log_growth = confidence * jnp.maximum(_get_log_trend(state), 0)
    return jnp.maximum(jnp.exp(-2 * log_growth), 1 / PRIOR_RANGE)
