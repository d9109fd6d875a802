"""Decides when the learner restarts from the point played.

Every scale that the learner has estimated assumes that errors stay of one size. The detector
watches one *magnitude* per round, and calls for a restart once that assumption has failed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.metagrad import averages
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state

# A magnitude is *small* below 1/CHANGE_RATIO of the mean, and *large* above CHANGE_RATIO times the
# root mean square. At an optimum, rare large errors balance the others, so those are not small.
CHANGE_RATIO = 4.0
# A run of small magnitudes needs at least this length for a restart, and a run of large ones half.
MIN_TIMEOUT = 16.0
# A downward restart can be refuted for this many rounds. Afterwards the timeout returns to its
# minimum, with a quarter of this as its time constant, and `min_origin_mean` is updated.
SETTLING_ROUNDS = 1024.0


@register_state("metagrad.change_detector")
class DetectorState(NamedTuple):
    """Statistics of the magnitudes since the last restart, and what outlasts a restart.

    Attributes:
        magnitude_count: Their number.
        last_magnitude: The latest of them.
        mean: Their mean.
        rms: Their root mean square.
        max_norm: The largest `Signals.point_norm` since the last large magnitude.
        run_length: The length of the run of small magnitudes, or minus that of the large ones.
        timeout: The length at which a run of small magnitudes causes a restart.
        pre_fall_mean: The mean before the downward restarts, or 0 if they were refuted.
        restart_count: The number of restarts so far.
        pending_rise: If positive, a restart is due, and this is the factor by which the magnitude
            has risen, at least 1.
        origin_lead: The length of the run of rounds that favour the origin, up to MIN_TIMEOUT.
        origin_mean: The mean magnitude that the origin would have had.
        min_origin_mean: The run's lowest `origin_mean` of over SETTLING_ROUNDS rounds, or 0.
    """

    magnitude_count: jax.Array
    last_magnitude: jax.Array
    mean: jax.Array
    rms: jax.Array
    max_norm: jax.Array
    run_length: jax.Array
    timeout: jax.Array
    pre_fall_mean: jax.Array
    restart_count: jax.Array
    pending_rise: jax.Array
    origin_lead: jax.Array
    origin_mean: jax.Array
    min_origin_mean: jax.Array

    @property
    def is_restart_pending(self) -> jax.Array:
        return self.pending_rise > 0

    @property
    def returns_to_origin(self) -> jax.Array:
        """Whether a restart is due from the origin, since outliers have corrupted the point.

        On correlated or rare features, a diagonal Σ would need thousands of rounds to correct it.
        """
        return self.is_restart_pending & (2 * self.origin_lead >= MIN_TIMEOUT)


class Signals(NamedTuple):
    """What the detector observes in one round.

    Attributes:
        magnitude: The magnitude of the error, or 0 to skip the round.
        has_loss: Whether that is derived from the loss, and not from the gradient.
        is_inward: Whether the step is towards zero.
        point_norm: The largest magnitude of any parameter, or 0 if the losses are in use.
        is_saturated: Whether the master has reached its largest radius.
        has_loss_jumped: Whether the loss has risen far more than the gradient shows.
        origin_error: The error of the origin over that of the point, or 1 if that is unknown.
    """

    magnitude: jax.Array
    has_loss: jax.Array
    is_inward: jax.Array
    point_norm: jax.Array
    is_saturated: jax.Array
    has_loss_jumped: jax.Array
    origin_error: jax.Array


def init(dtype: jnp.dtype) -> DetectorState:
    state = DetectorState(*[jnp.zeros((), dtype)] * len(DetectorState._fields))
    return state._replace(timeout=state.timeout + MIN_TIMEOUT)


def _update_timeout(state: DetectorState) -> jax.Array:
    """Returns the timeout once a run of small magnitudes has ended, and so was no change."""
    is_settled = (state.pre_fall_mean == 0) | (state.magnitude_count > SETTLING_ROUNDS)
    has_light_tails = state.rms < CHANGE_RATIO * state.mean
    timeout = state.timeout * jnp.where(is_settled & has_light_tails, 1 - 4 / SETTLING_ROUNDS, 1)
    return jnp.maximum(timeout, jnp.maximum(CHANGE_RATIO * state.run_length, MIN_TIMEOUT))


def is_deep_fall(state: DetectorState) -> jax.Array:
    """Returns whether enough magnitudes since the last restart confirm a deep fall.

    An error that passes slowly through zero also causes a restart, but only a shallow fall.
    """
    is_deep = state.pre_fall_mean > CHANGE_RATIO**2 * state.mean
    return (state.magnitude_count >= MIN_TIMEOUT) & is_deep


def confirms_fall(state: DetectorState) -> jax.Array:
    """Returns whether this is the first round in which `is_deep_fall` can hold, and it does."""
    return (state.magnitude_count == MIN_TIMEOUT) & is_deep_fall(state)


def _compute_evidence(state: DetectorState, signals: Signals, ratio: jax.Array) -> jax.Array:
    """Returns what a round at `ratio` times the mean adds to a run of small magnitudes.

    On separable data the errors fall as the point moves outwards, and a restart would only inflate
    the margins. Without losses, the steps after outliers at the start can all be outwards too, but
    those errors are of one order of magnitude. So such rounds count towards the first restart.
    It needs a fall twice as deep, since ordinary convergence is no reason to discard the scales.
    """
    current, previous, is_inward = signals.magnitude, state.last_magnitude, signals.is_inward
    is_steady = (current < CHANGE_RATIO * previous) & (previous < CHANGE_RATIO * current)
    evidence = 2 * is_inward.astype(current.dtype)
    first_evidence = jnp.where(is_inward, evidence, jnp.where(is_steady, 1, evidence - 2))
    is_first = ~signals.has_loss & (state.restart_count == 0)
    return (
        jnp.where(is_first, first_evidence - CHANGE_RATIO * ratio, evidence) - CHANGE_RATIO * ratio
    )


def _compare_origin(state: DetectorState, signals: Signals, count: jax.Array) -> DetectorState:
    """Updates the fields that decide whether a restart is from the origin.

    A round favours the origin if its error is small beside the point's. So it is in a run of zero
    targets, which must not discard a trained model. The origin's usual error must be small too.
    """
    origin_magnitude, min_mean = signals.origin_error * signals.magnitude, state.min_origin_mean
    favours_origin = CHANGE_RATIO * jnp.maximum(origin_magnitude, min_mean) < signals.magnitude
    mean = averages.update_mean(state.origin_mean, origin_magnitude, count)
    is_lowest = (count > SETTLING_ROUNDS) & ((min_mean == 0) | (mean < min_mean))
    return state._replace(
        origin_lead=jnp.clip(state.origin_lead + jnp.where(favours_origin, 1, -1), 0, MIN_TIMEOUT),
        origin_mean=mean,
        min_origin_mean=jnp.where(is_lowest, mean, min_mean),
    )


@functools.partial(jax.jit, static_argnames="track")
def update(state: DetectorState, signals: Signals, track: bool) -> DetectorState:
    """Adds a round to a state with no restart pending.

    Without `track`, a changed optimum is averaged in, so only a far larger rise counts.
    """
    signals = jax.lax.stop_gradient(signals)
    magnitude, count = signals.magnitude, state.magnitude_count + 1
    ratio = jnp.where(state.mean > 0, magnitude / replace_zeros(state.mean), 1)
    # An absolute loss's gradient keeps its size after a burst. The point's return shows the fall.
    # It must be deep, since the point also returns after an overshoot and between rare events.
    max_norm = jnp.maximum(state.max_norm, signals.point_norm)
    fall_ratio = jnp.where(averages.CLIP_RATIO * signals.point_norm < max_norm, 0, ratio)
    is_large = (magnitude > CHANGE_RATIO * state.rms) & (state.rms > 0)
    # A cumulative sum, so that a run of small magnitudes outlasts a few moderate ones.
    small_run = jnp.maximum(state.run_length, 0) + _compute_evidence(state, signals, fall_ratio)
    timeout = jnp.where(small_run > 0, state.timeout, _update_timeout(state))
    run_length = jnp.where(state.run_length < 0, state.run_length + 1, jnp.maximum(small_run, 0))
    # A rise is relative to the size-weighted mean, rms²/mean. If most errors are near zero, as on
    # runs of one label, that is the size of the other errors, which the root mean square is not.
    weighted_mean = state.rms * (state.rms / replace_zeros(state.mean))
    rise_ratio = CHANGE_RATIO if track else averages.CLIP_RATIO
    is_rising = is_large & (magnitude > rise_ratio * weighted_mean)
    run_length = jnp.where(is_rising, jnp.minimum(state.run_length, 0) - 1, run_length)

    # Without tracking, errors on a drifting stream are correlated, and have long small runs. So the
    # more rounds a restart would discard, the longer the run must be.
    min_run_length = timeout if track else jnp.maximum(timeout, jnp.sqrt(count))
    has_fallen, has_risen = run_length >= min_run_length, -2 * run_length >= MIN_TIMEOUT
    # After a long run of large targets, the origin's error falls although the point's may not.
    is_corrupt = (state.min_origin_mean > 0) & (state.origin_lead >= MIN_TIMEOUT)
    has_fallen |= is_corrupt & (magnitude > averages.CLIP_RATIO * state.min_origin_mean)
    # The earlier magnitudes recur, so they were rare events and not outliers. With only the new
    # scales, every such event would be clipped.
    is_refuted = is_large & (magnitude > state.pre_fall_mean) & (state.pre_fall_mean > 0)
    is_refuted &= count < SETTLING_ROUNDS * timeout / MIN_TIMEOUT
    # A restart re-centres the radii. Without this condition, a diverging point would overflow.
    exceeds_radii = signals.is_saturated & ((state.restart_count == 0) | (state.pre_fall_mean > 0))
    is_due = has_fallen | has_risen | is_refuted | exceeds_radii | signals.has_loss_jumped
    timeout = jnp.where(is_refuted, CHANGE_RATIO * timeout, timeout)
    pre_fall_mean = jnp.where(
        has_fallen, jnp.maximum(state.pre_fall_mean, state.mean), state.pre_fall_mean
    )
    mean, rms = (
        jnp.where(is_due, magnitude, averages.update_average(average, magnitude, count, power)[0])
        for power, average in ((1, state.mean), (2, state.rms))
    )
    compared = _compare_origin(state, signals, jnp.where(is_due, 1, count))
    new_state = DetectorState(
        jnp.where(is_due, 1, count),
        magnitude,
        mean,
        rms,
        jnp.where(is_due | is_large, 0, max_norm),  # A scale that rises shrinks the point.
        jnp.where(is_due, 0, run_length),
        jnp.where(has_risen, MIN_TIMEOUT, jnp.minimum(timeout, averages.MAX_WINDOW)),
        jnp.where(is_refuted, 0, pre_fall_mean),
        state.restart_count + is_due.astype(mean.dtype),
        jnp.where(is_due, jnp.maximum(ratio, 1), 0),
        jnp.where(is_due & ~has_fallen, 0, compared.origin_lead),
        compared.origin_mean,
        compared.min_origin_mean,
    )
    return optax.tree.where(magnitude > 0, new_state, state)
