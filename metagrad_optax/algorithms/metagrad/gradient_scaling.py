"""Factors a gradient as `feature_scaling` does, when the features are not given.

A large feature is then observed only after its loss is incurred, so a coordinate's scale is its
largest gradient so far and not the root mean square.

Scales also have a floor. In a linear model, a parameter with small gradients has a small feature,
and may need to move far. In a network or a variational family, moving it far changes the other
parameters' gradients, or overflows. So the floor starts near the largest scale, and decreases only
on evidence.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import averages, feature_scaling
from metagrad_optax.algorithms.metagrad.feature_scaling import GradientFactors, ScalingState
from metagrad_optax.core.numerics import global_max_abs, global_sum, replace_zeros
from metagrad_optax.core.pickling import register_state

# The floor starts at this fraction of the largest scale.
INITIAL_FLOOR = 0.25
# If the initial parameters are zero, as no network's are, each round counts as this fraction of a
# reduction. At three times this, a variational family that starts at zero can overflow.
FLOOR_DECAY = 0.0625
# A coordinate's floor is divided by FLOOR_REDUCTION whenever the sum of its gradients exceeds
# SIGNIFICANCE_THRESHOLD standard deviations, which shows that its steps are too small.
SIGNIFICANCE_THRESHOLD, FLOOR_REDUCTION = 5.0, 8.0
# The floor stops here, so that dividing by a scale cannot overflow.
MIN_FLOOR = 1e-12


@register_state("metagrad.gradient_statistics")
class GradientStatistics(NamedTuple):
    """Statistics of each coordinate's gradients.

    Attributes:
        max_magnitudes: The largest gradient, corrected to the largest slope.
        gradient_sums: The sum of the gradients, each divided by their root mean square.
        floor_reductions: The number of times that the floor has been reduced.
    """

    max_magnitudes: jax.Array
    gradient_sums: jax.Array
    floor_reductions: jax.Array


class ScaleFloor(NamedTuple):
    """The floor on the scales.

    Attributes:
        decay: The fraction of a reduction that this round makes in every coordinate.
        uniform_scale: Whether all coordinates must have the same scale.
    """

    decay: jax.Array
    uniform_scale: bool

    def get_fraction(self, reductions: jax.Array) -> jax.typing.ArrayLike:
        """Returns the floor as a fraction of the largest scale."""
        fraction = INITIAL_FLOOR * FLOOR_REDUCTION**-reductions
        return 1.0 if self.uniform_scale else jnp.maximum(fraction, MIN_FLOOR)


def _estimate_magnitudes(
    statistics: list[GradientStatistics], gradients: list[jax.Array]
) -> list[jax.Array]:
    """Returns the gradients' magnitudes, corrected to the largest slope.

    A gradient that is small in every known coordinate has a small slope, not small features.
    """
    pairs = [(s.max_magnitudes, jnp.abs(g)) for s, g in zip(statistics, gradients, strict=True)]
    known = [(jnp.where(g > 0, maximum, 0), jnp.where(maximum > 0, g, 0)) for maximum, g in pairs]
    max_ratio = global_max_abs(g / replace_zeros(maximum) for maximum, g in known)
    slope = jnp.minimum(1, replace_zeros(max_ratio))
    # A coordinate's first magnitude has no other to correct it, so it uses the mean ratio and errs
    # on the high side. The largest ratio is often that of a maximum which was itself too low.
    known_maxima, known_gradients = zip(*known, strict=True)
    mean_slope = 2 * global_sum(known_gradients) / replace_zeros(global_sum(known_maxima))
    first_slope = jnp.minimum(slope, replace_zeros(mean_slope))
    return [g / jnp.where(maximum > 0, slope, first_slope) for maximum, g in pairs]


def _update_statistics(
    floor: ScaleFloor,
    old: ScalingState,
    statistics: GradientStatistics,
    gradient: jax.Array,
    magnitudes: jax.Array,
) -> tuple[ScalingState, GradientStatistics]:
    new, clip_factors, is_reset = feature_scaling.update_statistics(old, gradient, True)
    counts, maxima = new.nonzero_counts, statistics.max_magnitudes
    # As in an average, a value clips earlier values that may have been outliers.
    limits = averages.get_clip_ratio(counts, 2) * magnitudes
    maxima = jnp.maximum(jnp.where(is_reset, jnp.minimum(maxima, limits), maxima), magnitudes)

    sums = statistics.gradient_sums + clip_factors * gradient / replace_zeros(new.value_rms)
    sums = jnp.where(counts < old.nonzero_counts, 0, sums)  # The count was reset, or has wrapped.
    is_significant = (sums**2 > SIGNIFICANCE_THRESHOLD**2 * counts).astype(sums.dtype)
    sums *= 1 - is_significant / SIGNIFICANCE_THRESHOLD
    reductions = statistics.floor_reductions + is_significant + floor.decay
    return new, GradientStatistics(maxima, sums, reductions)


def restart(
    statistics: GradientStatistics, gradient: jax.Array
) -> tuple[ScalingState, GradientStatistics]:
    """Returns the state in which `gradient` is the only value seen. The floor is kept."""
    magnitudes, zeros = jnp.abs(gradient), 0 * gradient
    scaling = ScalingState(magnitudes, -jnp.sign(magnitudes), zeros)
    return scaling, GradientStatistics(magnitudes, zeros, statistics.floor_reductions)


def _compute_sample_weight(
    states: list[ScalingState], statistics: list[GradientStatistics], magnitude: jax.Array
) -> jax.Array:
    """Returns the factor that clips a row as an average clips a value, or less if need be.

    The row must remain able to increase the largest scale. Only a restart decreases the scales, and
    isolated outliers cause none, so each may increase them only a little.
    """
    limit = global_max_abs(map(feature_scaling.compute_thresholds, states))
    maximum = global_max_abs(s.max_magnitudes for s in statistics)
    limit = jnp.maximum(limit, feature_scaling.RESCALE_RATIO * maximum)
    return jnp.where((magnitude > limit) & (maximum > 0), limit / replace_zeros(magnitude), 1)


def factor_gradient(
    states: list[ScalingState],
    statistics: list[GradientStatistics],
    gradients: list[jax.Array],
    floor: ScaleFloor,
) -> tuple[list[ScalingState], list[GradientStatistics], GradientFactors]:
    """Estimates the scales, and down-weights a row that far exceeds every earlier one."""
    magnitude = global_max_abs(gradients)
    sample_weight = _compute_sample_weight(states, statistics, magnitude)
    gradients = [sample_weight * gradient for gradient in gradients]

    magnitudes = _estimate_magnitudes(statistics, gradients)
    update_leaf = functools.partial(_update_statistics, floor)
    updated = list(map(update_leaf, states, statistics, gradients, magnitudes))
    statistics = [leaf_statistics for _, leaf_statistics in updated]
    maximum = global_max_abs(s.max_magnitudes for s in statistics)
    states = [
        feature_scaling.update_scales(
            state,
            jnp.maximum(s.max_magnitudes, floor.get_fraction(s.floor_reductions) * maximum),
            may_decrease=True,
        )
        for state, s in updated
    ]
    gradients = feature_scaling.divide_by_scales(states, gradients)
    slope = global_max_abs(gradients)
    features = [gradient / replace_zeros(slope) for gradient in gradients]
    return states, statistics, GradientFactors(slope, features, sample_weight, magnitude)
