"""Feeds a round's loss and slope to the loss model, the baseline and the change detector."""

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.metagrad import (
    change_detection,
    loss_baseline,
    loss_model,
    mixture,
)
from metagrad_optax.algorithms.metagrad.feature_scaling import GradientFactors
from metagrad_optax.algorithms.metagrad.loss_model import QuadraticModel
from metagrad_optax.algorithms.metagrad.states import GlobalState, StepInputs
from metagrad_optax.core.numerics import (
    get_epsilon,
    global_max_abs,
    global_sum,
    replace_zeros,
    safe_sqrt,
)


def _has_loss_jumped(state: GlobalState, inputs: StepInputs, factors: GradientFactors) -> jax.Array:
    """Returns whether, without features, the loss is an outlier although the gradient is not."""
    if inputs.value is None or inputs.features is not None:
        return jnp.zeros_like(factors.slope, bool)
    is_outlier = loss_model.is_outlier(state.loss_statistics, factors.slope, inputs.value)
    return is_outlier & (factors.sample_weight == 1) & (state.loss_statistics.losses_ignored == 0)


def _update_loss_statistics(
    state: GlobalState, inputs: StepInputs, factors: GradientFactors, has_loss_jumped: jax.Array
) -> tuple[GlobalState, QuadraticModel, jax.Array]:
    """Returns the new state, this round's model, and its loss above the baseline or else −1."""
    statistics, baseline, slope = state.loss_statistics, state.loss_baseline, factors.slope
    has_features = inputs.features is not None
    if inputs.value is None:
        loss = -jnp.ones_like(slope)
    elif not has_features:
        # An outlier shows heavy tails. The losses would then make the master discount the rare
        # rounds that determine the optimum, so they are ignored from here on.
        is_outlier = (factors.sample_weight < 1) | has_loss_jumped
        loss = jnp.where(is_outlier, -1, inputs.value)
    else:
        count = loss_model.count_round(statistics, slope).astype(slope.dtype)
        baseline = loss_baseline.update(baseline, inputs.value, factors.magnitude, count)
        factor = loss_baseline.compute_loss_factor(state.loss_baseline, baseline)
        statistics = loss_model.scale_losses(statistics, factor)
        # The difference is at least its rounding error, and a negative loss stays negative.
        min_loss = get_epsilon(slope) * inputs.value
        loss = jnp.maximum(inputs.value - baseline.level, min_loss)
    weighted_loss = factors.sample_weight * loss
    statistics, model = loss_model.update(statistics, slope, weighted_loss, has_features)
    return state._replace(loss_statistics=statistics, loss_baseline=baseline), model, loss


def has_newton_step(state: GlobalState, inputs: StepInputs) -> jax.Array:
    """Returns whether both features and losses are in use, which determine the Newton step."""
    return (state.loss_statistics.losses_ignored == 0) & (inputs.features is not None)


def _compute_origin_error(inputs: StepInputs, loss: jax.Array) -> jax.Array:
    """Returns the origin's error over the point's, given the features and a squared error.

    The slope times the error is 2·`loss` at the point, and less by gradient·offset at the origin.
    """
    descent = global_sum(map(jnp.multiply, inputs.gradients, inputs.offsets))
    return jnp.abs(1 - descent / replace_zeros(loss) / 2)


def _detect_change(
    state: GlobalState,
    inputs: StepInputs,
    factors: GradientFactors,
    loss: jax.Array,
    has_loss_jumped: jax.Array,
) -> GlobalState:
    """Updates the detector. A round that calls for a restart starts the loss statistics anew."""
    points = list(map(jnp.add, inputs.origins, inputs.offsets))
    has_loss, magnitude = has_newton_step(state, inputs), factors.magnitude
    error_magnitude = jnp.where(has_loss, safe_sqrt(jnp.where(has_loss, loss, 0)), magnitude)
    point_norm = jnp.zeros_like(magnitude)
    if inputs.features is None or inputs.value is None:  # A sparse row has only part of the point.
        point_norm = state.loss_statistics.losses_ignored * global_max_abs(points)
    signals = change_detection.Signals(
        magnitude=jnp.where(factors.slope > 0, error_magnitude, 0),
        has_loss=has_loss,
        is_inward=global_sum(map(jnp.multiply, inputs.gradients, points)) >= 0,
        point_norm=point_norm,
        is_saturated=mixture.is_saturated(state.mixture),
        has_loss_jumped=has_loss_jumped,
        origin_error=jnp.where(has_loss, _compute_origin_error(inputs, loss), 1),
    )
    detector = change_detection.update(
        state.detector, signals, track=len(state.forgetting_rates) > 2
    )

    # Without features, the slope is relative to scales that the restart sets from this gradient.
    slope = jnp.ones_like(magnitude) if inputs.features is None else magnitude
    statistics, baseline = state.loss_statistics, state.loss_baseline
    restarted = (
        loss_model.restart(statistics, slope, loss),
        loss_baseline.restart(baseline, loss + baseline.level, slope),
    )
    is_due = detector.is_restart_pending
    statistics, baseline = optax.tree.where(is_due, restarted, (statistics, baseline))
    return state._replace(loss_statistics=statistics, loss_baseline=baseline, detector=detector)


def update(
    state: GlobalState, inputs: StepInputs, factors: GradientFactors
) -> tuple[GlobalState, QuadraticModel]:
    """Returns the state with this round's error added, and the round's model of the loss."""
    has_loss_jumped = _has_loss_jumped(state, inputs, factors)
    state, model, loss = _update_loss_statistics(state, inputs, factors, has_loss_jumped)
    return _detect_change(state, inputs, factors, loss, has_loss_jumped), model
