"""One round of `metagrad()`, for any `Families`.

The updates of the scalar statistics are jitted, so that a program with a round for each of several
shapes, as on sparse rows, traces them once.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.metagrad import (
    error_statistics,
    feature_scaling,
    gradient_scaling,
    initial_radius,
    mixture,
)
from metagrad_optax.algorithms.metagrad.families import Families, Observation
from metagrad_optax.algorithms.metagrad.feature_scaling import GradientFactors
from metagrad_optax.algorithms.metagrad.loss_model import NEWTON_RADIUS, QuadraticModel
from metagrad_optax.algorithms.metagrad.states import GlobalState, LeafState, StepInputs
from metagrad_optax.core import slave
from metagrad_optax.core.control_flow import apply_if, materialize
from metagrad_optax.core.numerics import (
    global_max_abs,
    global_sum,
    replace_zeros,
    safe_sqrt,
)


def _get_scales(leaf: LeafState) -> jax.Array:
    return replace_zeros(leaf.scaling.feature_scales)


def compute_offset(global_state: GlobalState, leaf: LeafState) -> jax.Array:
    """Returns the master's point minus the origin, or zero if a restart is due from the origin."""
    vectors, coefficients = jax.tree.leaves(leaf.slave_lines), global_state.mixture.coefficients
    coefficients = jnp.where(global_state.detector.returns_to_origin, 0, coefficients)
    return sum(map(jnp.multiply, vectors, coefficients.ravel())) / _get_scales(leaf)


def compute_feature_limits(
    global_state: GlobalState, leaf: LeafState, weights: jax.Array
) -> jax.Array:
    """Returns the magnitude up to which each feature is used in full with these weights."""
    statistics = global_state.loss_statistics
    precision = (1 - statistics.losses_ignored) / replace_zeros(statistics.mean_distance)
    return feature_scaling.compute_limits(leaf.scaling, weights, precision)


def _factor_gradient(
    global_state: GlobalState, leaves: list[LeafState], inputs: StepInputs
) -> tuple[list[LeafState], GradientFactors]:
    """Returns the leaves with their new scales, and the gradient as a slope times features."""
    scalings = [leaf.scaling for leaf in leaves]
    statistics = [leaf.gradient_statistics for leaf in leaves]
    if inputs.features is None:
        decay = gradient_scaling.FLOOR_DECAY * global_state.started_at_zero
        floor = gradient_scaling.ScaleFloor(decay, inputs.uniform_scale)
        scalings, statistics, factors = gradient_scaling.factor_gradient(
            scalings, statistics, inputs.gradients, floor
        )
    else:
        scalings, factors = feature_scaling.factor_gradient(
            scalings, inputs.gradients, inputs.features
        )
    return [
        leaf._replace(scaling=scaling, gradient_statistics=leaf_statistics)
        for leaf, scaling, leaf_statistics in zip(leaves, scalings, statistics, strict=True)
    ], factors


def _get_min_increase(
    state: GlobalState, factors: GradientFactors, has_features: bool
) -> jax.Array:
    """Returns the factor by which a scale must increase to tighten the prior.

    After a restart with features, Σ no longer holds the evidence for the slaves' distance from the
    origin. So only a value that was clipped, or that reset its scale, may shrink them. Without
    features, the origin is then the point of the restart. A model that did not start at zero is
    usually non-convex, and shrinking it towards that point can return it to a plateau.
    """
    one, has_restarted = jnp.ones_like(factors.slope), state.detector.restart_count > 0
    min_increase = jnp.where(state.initial_radius > 0, one, jnp.inf)
    if has_features:
        after_restart = jnp.where(factors.sample_weight < 1, one, feature_scaling.RESET_RATIO)
    else:
        after_restart = jnp.where(state.started_at_zero > 0, min_increase, jnp.inf)
    return jnp.where(has_restarted, after_restart, min_increase)


def _rescale_leaf(
    families: Families, old: LeafState, new: LeafState, min_increase: jax.Array, has_features: bool
) -> LeafState:
    """Converts the lines and Σ to the new scales.

    A scale that increases by over `min_increase` tightens the prior. Other changes move no slave. A
    feature's scale decreases only if its earlier values were atypical, so Σ forgets those.
    """
    change, had_scale = _get_scales(new) / _get_scales(old), old.scaling.feature_scales > 0
    has_increased = (change > min_increase) & had_scale
    ratios = jnp.where(has_increased, jnp.maximum(1 / change, gradient_scaling.MIN_FLOOR), 1)
    ratios, conversion = materialize((ratios, jnp.where(has_increased | ~had_scale, 1, change)))
    lines = jax.tree.map(lambda vector: vector * conversion, new.slave_lines)
    curvature = new.curvature
    if has_features:
        curvature = families.forget(curvature, (change < 1) & had_scale)
    curvature, lines = families.rescale(curvature, lines, ratios)
    return new._replace(slave_lines=lines, curvature=curvature)


def _init_radius_if(
    is_due: jax.Array,
    state: GlobalState,
    leaves: list[LeafState],
    inputs: StepInputs,
    features: list[jax.Array],
) -> GlobalState:
    """Sets `initial_radius` and `started_at_zero` if `is_due`."""
    start = initial_radius.StartingPoint(
        inputs.origins,
        inputs.offsets,
        state.started_at_zero,
        inputs.diameter,
        [leaf.scaling.value_rms for leaf in leaves],
        state.detector.restart_count,
        state.restart_step,
    )
    scales = [leaf.scaling.feature_scales for leaf in leaves]
    has_newton_step = error_statistics.has_newton_step(state, inputs)
    operands = state.loss_statistics, has_newton_step, features, scales, start
    radius, started_at_zero = apply_if(
        initial_radius.initialize, is_due, (state.initial_radius, state.started_at_zero), *operands
    )
    return state._replace(initial_radius=radius, started_at_zero=started_at_zero)


def _update_master(
    families: Families,
    global_state: GlobalState,
    linear: jax.Array,
    differences: jax.Array,
    has_newton_step: jax.Array,
) -> mixture.MixtureState:
    """Updates the master. `differences` is its prediction minus each line's."""
    # Regrets are relative to what a step of the initial radius gains in a typical recent round.
    statistics = global_state.loss_statistics
    distance = replace_zeros(statistics.mean_distance)
    step_length = replace_zeros(global_state.initial_radius * distance)
    regrets = linear / distance * (differences / step_length)
    # The choice of prior is known only in the first round that is learned from: the second. The
    # Newton step means the same after a restart, so the weights are then kept.
    keeps_weights = has_newton_step & (global_state.detector.restart_count > 0)
    count = statistics.round_count
    uses_prior = (count <= 2) & ~keeps_weights
    return mixture.update(
        global_state.mixture, families.members, regrets, has_newton_step, count, uses_prior
    )


def _update_slaves(
    families: Families,
    global_state: GlobalState,
    leaves: list[LeafState],
    features: list[jax.Array],
    model: QuadraticModel,
    differences: jax.Array,
) -> list[LeafState]:
    """Updates the slaves. Their step is linear in D, so it applies to each line's two vectors."""
    root_curvature = safe_sqrt(model.curvature)
    observations = [
        Observation(
            root_curvature * x,
            leaf.scaling.feature_scales,
            global_state.max_feature_scale,
            model.curvature,
            global_state.curvature_sum,
        )
        for leaf, x in zip(leaves, features, strict=True)
    ]
    curvatures, directions = families.update([leaf.curvature for leaf in leaves], observations)
    advantages = [list(row) for row in root_curvature * differences / 2]
    linear = global_state.initial_radius * model.linear / replace_zeros(root_curvature)
    linear_coefficients: tuple[Any, ...] = 0, linear

    def update_line(line: tuple, direction: jax.Array, line_advantages: list) -> tuple:
        arguments = line, [direction] * len(line), line_advantages, linear_coefficients
        return tuple(map(slave.update_point, *arguments))

    def update_leaf(leaf: LeafState, curvature: Any, directions: list[jax.Array]) -> LeafState:
        lines = tuple(map(update_line, leaf.slave_lines, directions, advantages))
        return leaf._replace(slave_lines=lines, curvature=curvature)

    return list(map(update_leaf, leaves, curvatures, directions))


def update(
    families: Families, global_state: GlobalState, leaves: list[LeafState], inputs: StepInputs
) -> tuple[GlobalState, list[LeafState]]:
    """Runs one round. Given features, a coordinate with zero gradient and feature is unchanged.

    The caller must then apply any restart that is pending: see `restart`.
    """
    has_features = inputs.features is not None
    new_leaves, factors = _factor_gradient(global_state, leaves, inputs)
    has_started, features = global_state.initial_radius > 0, factors.features
    min_increase = _get_min_increase(global_state, factors, has_features)
    global_state, model = error_statistics.update(global_state, inputs, factors)
    has_newton_step = error_statistics.has_newton_step(global_state, inputs)
    # A round that calls for a restart moves only the slaves. Their step sets the next radius.
    is_learned = (model.curvature > 0) & ~global_state.detector.is_restart_pending

    pairs = zip(leaves, new_leaves, strict=True)
    leaves = [_rescale_leaf(families, old, new, min_increase, has_features) for old, new in pairs]
    max_scale = global_max_abs(feature_scaling.get_reliable_scales(x.scaling) for x in leaves)
    global_state = global_state._replace(
        curvature_sum=global_state.curvature_sum + model.curvature,
        max_feature_scale=jnp.maximum(global_state.max_feature_scale, max_scale),
    )
    global_state = _init_radius_if(
        is_learned & ~has_started, global_state, leaves, inputs, features
    )

    # Two dot products per family determine every slave's prediction.
    def predict(*vectors: jax.Array) -> jax.Array:
        return global_sum(map(jnp.multiply, vectors, features))

    line_predictions = jnp.asarray(jax.tree.map(predict, *(leaf.slave_lines for leaf in leaves)))
    prediction = master_prediction = jnp.sum(global_state.mixture.coefficients * line_predictions)
    if has_features:
        triples = zip(leaves, features, inputs.offsets, strict=True)
        prediction = global_sum(x * (offset * _get_scales(leaf)) for leaf, x, offset in triples)
    # The point played may differ from the master's point. The model then gives the slope there.
    correction = model.curvature * (master_prediction - prediction) / NEWTON_RADIUS
    linear = model.linear + jnp.where(has_newton_step, correction, 0)

    constant = jnp.asarray([[1, 0]], linear.dtype)  # The line whose slaves all predict 1.
    differences = constant * master_prediction - line_predictions
    mixture_state = _update_master(families, global_state, linear, differences, has_newton_step)
    differences = constant * prediction - line_predictions
    leaves = _update_slaves(families, global_state, leaves, features, model, differences)
    mixture_state = optax.tree.where(is_learned, mixture_state, global_state.mixture)
    return global_state._replace(mixture=mixture_state), leaves
