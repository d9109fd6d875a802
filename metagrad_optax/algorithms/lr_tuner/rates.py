"""The learning rate of each leaf: a prior from the weights' scale, times learned corrections.

The *displacement* D leads from an origin, at first the initial parameters, to the current ones.
With a larger rate the parameters would lie further along D, so the *slope* g·D estimates the
loss's derivative in the logarithm of the rate. That makes the rate an online learning problem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad_optax.algorithms.lr_tuner import averaging, scalar_learner, slope_statistics
from metagrad_optax.algorithms.lr_tuner.weight_scale import PRIOR_RANGE, estimate_scales
from metagrad_optax.core.numerics import replace_zeros, safe_norm
from metagrad_optax.core.pickling import register_state

# The prior rate over the weights' scale, for a base whose steps are as large as Adam's.
RELATIVE_RATE = 0.05
# The rate starts at this multiple of the prior, which trained weights tolerate. It never falls
# below the square of that multiple.
INITIAL_FACTOR = 0.05
# The regulariser's largest slope, in units of the slopes' RMS. Weaker evidence leaves the rate
# near the prior, and stronger evidence moves it any distance.
PRIOR_STRENGTH = 0.2
# The cap on the rate, and the factor that replaces a schedule, fall after about this many steps.
DECAY_STEPS = 100.0
# In a game, such as a GAN, every player gains from a higher rate, but only a low one is stable. A
# game takes some time to detect, so its limit also holds for this many steps.
WARMUP_STEPS = 40.0
# Under noise, step t removes about SHRINKAGE/t of the displacement. That regularises, and offsets
# the slope's bias towards low rates, whose noise a schedule or an average would remove anyway.
SHRINKAGE = 0.5
# The origin moves by this fraction of the displacement, times the staleness.
ORIGIN_DRIFT = 0.05


@register_state("lr_tuner.rates")
class RateState(NamedTuple):
    """The state from which the rates are computed.

    Attributes:
        learners: Row 0 learns the logarithm of the factor that all leaves share. Row i + 1 learns
            the exponent, between 0 and 1, on the growth of leaf i.
        statistics: The noise, the trend and the staleness of the slopes.
        weight_scale: The magnitude that the weights are expected to reach.
        max_displacements: For each leaf, the largest RMS of its displacement so far.
        last_rates: Each leaf's rate in the latest update, without the schedule.
        step_count: The number of updates so far.
        constant_step_count: The number of those before the schedule's value first changed.
        last_multiplier: The schedule's latest value.
        peak_multiplier: Its largest value.
        limit_weight: How far the rates are limited as in a game, between 0 and 1.
    """

    learners: scalar_learner.ScalarLearners
    statistics: slope_statistics.SlopeStatistics
    weight_scale: jax.Array
    max_displacements: jax.Array
    last_rates: jax.Array
    step_count: jax.Array
    constant_step_count: jax.Array
    last_multiplier: jax.Array
    peak_multiplier: jax.Array
    limit_weight: jax.Array


def init(leaf_rms: jax.Array, shapes: list[tuple[int, ...]]) -> RateState:
    """Returns the state before the first update, for leaves with the given RMS and shapes."""
    dtype, leaf_count = leaf_rms.dtype, len(shapes)
    initial_scale, weight_scale = estimate_scales(leaf_rms, shapes)
    initial_point = jnp.log(INITIAL_FACTOR * initial_scale / weight_scale)
    points = jnp.zeros(1 + leaf_count, dtype).at[0].set(initial_point)
    return RateState(
        learners=scalar_learner.init(points),
        statistics=slope_statistics.init(dtype),
        weight_scale=weight_scale,
        max_displacements=jnp.zeros(leaf_count, dtype),
        last_rates=jnp.zeros(leaf_count, dtype),
        step_count=jnp.zeros((), jnp.int32),
        constant_step_count=jnp.zeros((), jnp.int32),
        last_multiplier=jnp.zeros((), dtype),
        peak_multiplier=jnp.zeros((), dtype),
        limit_weight=jnp.zeros((), dtype),
    )


def advance_schedule(state: RateState, multiplier: jax.Array) -> RateState:
    """Counts one more step, at which the schedule has the value `multiplier`."""
    step_count = jnp.asarray(optax.safe_increment(state.step_count))
    is_unchanged = (state.step_count == 0) | (multiplier == state.last_multiplier)
    is_constant = is_unchanged & (state.constant_step_count == state.step_count)
    age = step_count.astype(multiplier.dtype)
    is_warming_up = (multiplier > state.peak_multiplier) | (age <= WARMUP_STEPS)
    is_limited = is_warming_up | slope_statistics.is_game(state.statistics)
    weight = averaging.get_newest_weight(age)
    return state._replace(
        limit_weight=averaging.update_mean(state.limit_weight, is_limited, weight),
        step_count=step_count,
        constant_step_count=jnp.where(is_constant, step_count, state.constant_step_count),
        last_multiplier=multiplier,
        peak_multiplier=jnp.maximum(state.peak_multiplier, multiplier),
    )


def get_schedule_weight(state: RateState) -> jax.Array:
    """Returns the schedule's value over its peak so far."""
    return state.last_multiplier / replace_zeros(state.peak_multiplier)


def _get_decay(state: RateState, count: jax.Array) -> jax.Array:
    return DECAY_STEPS / (DECAY_STEPS + count.astype(state.weight_scale.dtype))


def _get_inverse_age(state: RateState) -> jax.Array:
    return 1 / (scalar_learner.PRIOR_COUNT + state.step_count.astype(state.weight_scale.dtype))


def _get_annealing(state: RateState, is_averaged: bool) -> jax.Array:
    """Returns the factor that replaces a schedule while there is none.

    An average removes part of the noise, so it needs only the factor's root.
    """
    decay = jnp.maximum(jnp.sqrt(_get_decay(state, state.constant_step_count)), 1 / PRIOR_RANGE)
    return jnp.sqrt(decay) if is_averaged else decay


def compute_rates(state: RateState, is_averaged: bool, anneal: bool = True) -> jax.Array:
    """Returns each leaf's rate, without the schedule and the user's `rate_scale`.

    A leaf's *growth* is its displacement over the weights' scale. Above 1, it may raise the rate.
    """
    points = scalar_learner.get_points(state.learners)
    # Noisy gradients vanish when a model separates its data, and growth then only overfits.
    decline = jnp.sqrt(slope_statistics.get_decline(state.statistics))
    growth = decline * state.max_displacements / state.weight_scale
    # The upper bound keeps squared displacements finite on a loss with no minimum.
    log_growth = jnp.log(jnp.clip(growth, 1, jnp.finfo(jnp.float32).max ** 0.25))
    log_factors = points[0] + points[1:] * log_growth
    # The limit rises with a large growth, so that a distant optimum can always be reached.
    # An average smooths the rotation of a game, and so tolerates twice the rate.
    log_limits = jnp.maximum(log_growth - 2 * jnp.log(PRIOR_RANGE), 0)
    log_limits += jnp.log((2 if is_averaged else 1) / PRIOR_RANGE)
    log_factors -= state.limit_weight * jnp.maximum(log_factors - log_limits, 0)
    warmup = 1 - scalar_learner.PRIOR_COUNT * _get_inverse_age(state)
    annealing = _get_annealing(state, is_averaged) if anneal else 1.0
    return RELATIVE_RATE * state.weight_scale * warmup * annealing * jnp.exp(log_factors)


def compute_shrinkage(state: RateState, is_averaged: bool) -> jax.Array:
    """Returns the fraction of the displacement to remove. It is near 0 without noise."""
    # An average regularises too, so it needs half as much.
    weight = get_schedule_weight(state) * (0.5 if is_averaged else _get_annealing(state, False))
    noise_share = slope_statistics.get_noise_share(state.statistics)
    return SHRINKAGE * weight * noise_share * _get_inverse_age(state)


def compute_origin_drift(state: RateState) -> jax.Array:
    """Returns the fraction of the displacement by which the origin moves.

    A displacement that points uphill, as after an overshoot or a change in the data, lowers the
    rate indefinitely, since a lower rate cannot reverse it. So it is discarded gradually while the
    slopes show that it is stale. Noise can hide that, so within a factor e of the rate's floor each
    step discards half. Discarding all would leave no slope to raise the rate.
    """
    is_near_floor = scalar_learner.get_points(state.learners)[0] < 1 + _get_log_floor(state)
    drift = ORIGIN_DRIFT * slope_statistics.get_staleness(state.statistics)
    return jnp.where(is_near_floor, 0.5, drift)


def get_log_cap(state: RateState) -> jax.Array:
    """Returns the logarithm of the largest shared factor.

    Without a cap, steps that a projection undoes would raise the rate indefinitely.
    """
    return jnp.log(PRIOR_RANGE * _get_decay(state, state.step_count) ** 0.25)


def _get_log_floor(state: RateState) -> jax.Array:
    return 2 * jnp.log(jnp.asarray(INITIAL_FACTOR, state.weight_scale.dtype))


def get_iterate_weight(state: RateState) -> jax.Array:
    """Returns the next iterate's weight in the average, which lags less if there is less noise."""
    noise_level = slope_statistics.get_noise_level(state.statistics)
    # Half the count gives a mean over the last tenth of the run.
    count = noise_level * state.step_count.astype(noise_level.dtype) / 2
    return averaging.get_newest_weight(1 + count)


def update(
    state: RateState,
    slopes: jax.Array,
    displacement_rms: jax.Array,
    leaf_sizes: np.ndarray,
    rate_scales: jax.Array,
) -> RateState:
    """Learns from one step.

    Args:
        state: The state, after `advance_schedule`.
        slopes: For each leaf, the product of the gradient and the displacement.
        displacement_rms: For each leaf, the RMS of the displacement.
        leaf_sizes: For each leaf, its number of elements.
        rate_scales: For each leaf, the user's factor on its rate.
    """
    dtype, total_slope = slopes.dtype, jnp.sum(slopes)
    distance = safe_norm(displacement_rms * jnp.asarray(np.sqrt(leaf_sizes), dtype))
    statistics = slope_statistics.update(state.statistics, total_slope, distance)

    log_cap = get_log_cap(state)
    # If the user has reduced every rate, the shared factor must not compensate.
    log_cap = jnp.minimum(log_cap, log_cap * jnp.minimum(jnp.max(rate_scales), 1))
    # Exact slopes that alternate in sign show an oscillation. Without a schedule to remove it, the
    # rate must fall.
    is_constant = state.constant_step_count == state.step_count
    is_oscillating = jnp.sign(total_slope) * jnp.sign(state.statistics.last_slope) < 0
    exactness = slope_statistics.get_exactness(state.statistics)
    oscillation = jnp.where(is_constant & is_oscillating, exactness, 0)
    penalty_slopes = PRIOR_STRENGTH * jnp.clip(scalar_learner.get_points(state.learners), -1, 1)
    is_shared = np.arange(1 + len(slopes)) == 0
    # A derivative also grows while the first steps leave a saddle point, which is harmless.
    confidence = 1 - _get_decay(state, state.step_count)
    increase_weight = slope_statistics.get_increase_weight(statistics, confidence)
    # An exponent changes the rate far faster than the shared factor, so it needs more evidence.
    decrease_weight = slope_statistics.get_decrease_weight(state.statistics, total_slope)
    learners = scalar_learner.update(
        state.learners,
        jnp.concatenate([total_slope[None], slopes]),
        penalty_slopes.at[0].add(oscillation),
        get_schedule_weight(state),
        (increase_weight, jnp.where(is_shared, 1, decrease_weight)),
        (jnp.where(is_shared, _get_log_floor(state), 0), jnp.where(is_shared, log_cap, 1)),
    )
    return state._replace(
        learners=learners,
        statistics=statistics,
        max_displacements=jnp.maximum(state.max_displacements, displacement_rms),
    )
