"""Factors a gradient into a slope times scaled features, when the features are given.

For a loss h(w·x) the gradient is h′·x: the *slope* |h′| times the features, up to sign. Each list
has an entry for each array of parameters.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import averages, counters
from metagrad_optax.core.control_flow import materialize
from metagrad_optax.core.numerics import global_max_abs, replace_zeros
from metagrad_optax.core.pickling import register_state

# A scale changes only once it is off by this factor, since each change costs as much as a round.
RESCALE_RATIO = 1.5
# If the next feature exceeds this multiple of its root mean square, its weight is shrunk in
# proportion. `compute_limits` raises the limit for a feature with a large effect.
EXTRAPOLATION_LIMIT = 4.0
# A feature's values are divided into periods. Its root mean square is reset to the latest value if
# it is RESET_RATIO times as large as every value of a period. Each such reset makes the periods
# four times as long, so resets soon stop for a feature whose magnitude alternates.
RESET_RATIO, INITIAL_PERIOD = 8.0, 32
# Up to this count the ratio is CLIP_RATIO. A running standardiser's output settles in that time,
# and a scale fitted to what is left would amplify its change between predicting and learning.
SETTLING_COUNT = 256
# It is also reset once this many of INITIAL_PERIOD values exceed EXTRAPOLATION_LIMIT times it.
# That is four times as many as Chebyshev's inequality allows. A clipped value counts twice.
MAX_OUTLIER_COUNT = counters.MAX_FIELD + 1


@register_state("metagrad.scaling")
class ScalingState(NamedTuple):
    """Statistics of each coordinate's non-zero values. All are 0 until there is such a value.

    Attributes:
        value_rms: The root mean square of the feature or, without features, of the gradient.
        packed_counters: See `counters.Counters`.
        feature_scales: What features are divided by, and weights multiplied by.
    """

    value_rms: jax.Array
    packed_counters: jax.Array
    feature_scales: jax.Array

    @property
    def nonzero_counts(self) -> jax.Array:
        return counters.unpack(self.packed_counters).value_count.astype(self.value_rms.dtype)


class GradientFactors(NamedTuple):
    """A gradient as `slope` times scaled `features`, after weighting it by `sample_weight`.

    `magnitude` is the slope before that weighting or, without features, the largest gradient.
    """

    slope: jax.Array
    features: list[jax.Array]
    sample_weight: jax.Array
    magnitude: jax.Array


def _is_period_end(count: jax.Array, reset_count: jax.Array, are_gradients: bool) -> jax.Array:
    """Returns whether the `count`-th value ends a period.

    Each period of gradients is four times the last. A network's unit can be nearly inactive for
    many rounds, and a scale fitted to those makes its weights diverge once it is active again.
    """
    if are_gradients:
        # This has a bit for INITIAL_PERIOD times each power of four, and for the count that wraps.
        mask = INITIAL_PERIOD * 0x55555 | 2**counters.COUNT_BITS
        return (count & (count - 1) == 0) & (count & mask != 0)
    period = jnp.minimum(INITIAL_PERIOD << 2 * reset_count, 2 * averages.MAX_WINDOW)
    return count & (period - 1) == 0


def update_statistics(
    state: ScalingState, values: jax.Array, are_gradients: bool = False
) -> tuple[ScalingState, jax.Array, jax.Array]:
    """Returns the new state, the factor by which each value was clipped, and the mask of the
    coordinates where it may have shown the earlier values to be outliers."""
    values, is_nonzero = jnp.abs(values), values != 0
    old, rms = counters.unpack(state.packed_counters), state.value_rms
    count = old.value_count + is_nonzero.astype(old.value_count.dtype)
    float_count, is_second = count.astype(values.dtype), is_nonzero & (count == 2)
    # The first value has no predecessor, so the second value clips it.
    rms = jnp.where(is_second, jnp.minimum(rms, averages.CLIP_RATIO**0.5 * values), rms)
    recency = averages.RECENCY if are_gradients else 1
    rms, clip_factors = averages.update_average(rms, values, float_count, 2, recency)

    is_settling = (count <= SETTLING_COUNT) & (not are_gradients)
    min_rms = jnp.where(is_settling, averages.CLIP_RATIO * values, RESET_RATIO * values)
    is_all_small = old.is_all_small & (min_rms < state.value_rms)
    outlier_count = old.outlier_count
    if not are_gradients:  # Large gradients are left to `change_detection`.
        is_outlier = (values > EXTRAPOLATION_LIMIT * state.value_rms) & (count > 1)
        outlier_count += is_outlier.astype("int32") + (clip_factors < 1).astype("int32")
    ends_period = is_nonzero & _is_period_end(count, old.reset_count, are_gradients)
    has_fallen = ends_period & is_all_small
    is_reset = materialize(has_fallen | (outlier_count >= MAX_OUTLIER_COUNT))
    starts_period = ends_period | is_reset | (count == 1)
    new = counters.Counters(
        jnp.where(is_reset, 1, count),
        jnp.minimum(old.reset_count + has_fallen.astype("int32"), counters.MAX_FIELD),
        jnp.where(is_reset | (count & (INITIAL_PERIOD - 1) == 0), 0, outlier_count),
        starts_period | is_all_small,
    )
    rms, packed = jnp.where(is_reset, values, rms), counters.pack(new, values.dtype)
    state = ScalingState(*materialize((rms, packed)), state.feature_scales)
    return state, jnp.where(is_reset, 1, clip_factors), is_reset | is_second


def shorten_memory(state: ScalingState) -> ScalingState:
    """Returns the state in which the values so far count as at most one period's."""
    old = counters.unpack(state.packed_counters)
    new = old._replace(value_count=jnp.minimum(old.value_count, INITIAL_PERIOD))
    return state._replace(packed_counters=counters.pack(new, state.value_rms.dtype))


def update_scales(
    state: ScalingState, targets: jax.Array, may_decrease: jax.typing.ArrayLike
) -> ScalingState:
    """Replaces the scales that differ from `targets` by more than `RESCALE_RATIO`."""
    scales = state.feature_scales
    is_stale = (targets > RESCALE_RATIO * scales) | (
        may_decrease & (RESCALE_RATIO * targets < scales)
    )
    return state._replace(feature_scales=materialize(jnp.where(is_stale, targets, scales)))


def _has_decayed(state: ScalingState) -> jax.Array:
    """Returns where the root mean square has gradually fallen far below the scale.

    A decrease discards the feature's curvature. So it must undo more than one increase, and a
    feature that was reset before, whose magnitude may alternate, is left to the resets.
    """
    was_reset = counters.unpack(state.packed_counters).reset_count > 0
    return (RESCALE_RATIO**2 * state.value_rms < state.feature_scales) & ~was_reset


def divide_by_scales(states: list[ScalingState], arrays: Iterable[jax.Array]) -> list[jax.Array]:
    pairs = zip(states, arrays, strict=True)
    return [array / replace_zeros(state.feature_scales) for state, array in pairs]


def factor_gradient(
    states: list[ScalingState], gradients: list[jax.Array], features: list[jax.Array]
) -> tuple[list[ScalingState], GradientFactors]:
    """Scales each feature by its root mean square, and down-weights a row with an outlier."""
    updated, clip_factors, resets = zip(*map(update_statistics, states, features), strict=True)
    states = [
        update_scales(state, state.value_rms, may_decrease=is_reset | _has_decayed(state))
        for state, is_reset in zip(updated, resets, strict=True)
    ]
    # Both the features and the slope shrink by this, so that an extreme outlier has no effect.
    shrinkage = functools.reduce(jnp.minimum, (jnp.min(x, initial=1) for x in clip_factors)) ** 2
    gradients = divide_by_scales(states, (shrinkage * g * shrinkage for g in gradients))
    features = divide_by_scales(states, (shrinkage * x for x in features))
    slope = global_max_abs(gradients) / replace_zeros(global_max_abs(features))
    features = [gradient / replace_zeros(slope) for gradient in gradients]
    return states, GradientFactors(slope, features, shrinkage**2, slope / replace_zeros(shrinkage))


def get_reliable_scales(state: ScalingState) -> jax.Array:
    """Returns the scales, with 0 for those based on a single value, which may be an outlier."""
    return jnp.where(state.nonzero_counts > 1, state.feature_scales, 0)


def compute_thresholds(state: ScalingState) -> jax.Array:
    """Returns the magnitude above which a value is an outlier, or 0 if there has been no value."""
    return averages.get_clip_ratio(state.nonzero_counts, 2) * state.value_rms


def shrink_outliers(thresholds: jax.Array, features: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the weights that have the effect of clipping each feature to a non-zero threshold."""
    return jnp.where(thresholds > 0, compute_shrinkage(features, thresholds), 1) * weights


def compute_limits(state: ScalingState, weights: jax.Array, precision: jax.Array) -> jax.Array:
    """Returns the limit on each feature that keeps an outlier from dominating w·x.

    A feature whose typical effect is k times the typical error, 1/`precision`, is used in full up
    to k times its root mean square, but not beyond the ratio at which its values are clipped.
    """
    effects = jnp.abs(weights) * state.value_rms * precision
    clip_ratios = averages.get_clip_ratio(state.nonzero_counts, 2)
    return jnp.clip(effects, EXTRAPOLATION_LIMIT, clip_ratios) * state.value_rms


def compute_shrinkage(features: jax.Array, limits: jax.Array) -> jax.Array:
    """Returns the factor on each weight that has the effect of clipping its feature."""
    return jnp.where(jnp.abs(features) > limits, limits / replace_zeros(jnp.abs(features)), 1)
