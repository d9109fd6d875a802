"""Restarts the learner from its current point, once `change_detection` calls for it.

With features, every slave moves to that point and the feature scales are kept, so an increase in a
scale can still shrink a weight to the origin. Without features the scales are estimated anew, which
would shrink every weight. So the point becomes the origin.
"""

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import (
    feature_scaling,
    gradient_scaling,
    learner,
    mixture,
    states,
)
from metagrad_optax.algorithms.metagrad.families import Families
from metagrad_optax.algorithms.metagrad.states import GlobalState, LeafState, StepInputs
from metagrad_optax.core import control_flow
from metagrad_optax.core.numerics import get_epsilon, global_norm, replace_zeros


def is_pending(global_state: GlobalState) -> jax.Array:
    return global_state.detector.is_restart_pending


def restart_global_state(families: Families, global_state: GlobalState) -> GlobalState:
    """Resets the master's rates. The round that called for it has reset the loss statistics.

    The master keeps its weights, so a needless restart does not displace a tracking family. Fixed
    share starts anew, which soon returns weight to the others.
    """
    initial = states.init_global_state(families, global_state.initial_radius.dtype)
    weights, initial_sums = global_state.mixture.slave_weights, initial.mixture.squared_regret_sums
    return initial._replace(
        mixture=mixture.build_state(families.members, weights, initial_sums),
        loss_statistics=global_state.loss_statistics,
        loss_baseline=global_state.loss_baseline,
        detector=global_state.detector._replace(
            pending_rise=initial.detector.pending_rise, origin_lead=initial.detector.origin_lead
        ),
        started_at_zero=global_state.started_at_zero,
    )


def gather_slaves(families: Families, global_state: GlobalState, leaf: LeafState) -> LeafState:
    """Moves every slave to the master's point, resets Σ, and lets the scales adapt."""
    point = learner.compute_offset(global_state, leaf) * replace_zeros(leaf.scaling.feature_scales)
    lines = ((point, 0 * point),) * len(leaf.slave_lines)
    scaling = feature_scaling.shorten_memory(leaf.scaling)
    return leaf._replace(scaling=scaling, slave_lines=lines, curvature=families.init(point))


def _clear_leaf(families: Families, leaf: LeafState, gradient: jax.Array) -> LeafState:
    """Moves every slave to the origin, and resets Σ and the scales."""
    scaling, statistics = gradient_scaling.restart(leaf.gradient_statistics, gradient)
    lines = jax.tree.map(lambda vector: 0 * vector, leaf.slave_lines)
    return LeafState(scaling, statistics, lines, families.init(gradient))


def _measure_step(points: list[jax.Array], previous_points: list[jax.Array]) -> jax.Array:
    """Returns the norm of the last step, and at least the rounding error of the point."""
    step_norm = global_norm(list(map(jnp.subtract, points, previous_points)))
    return jnp.maximum(step_norm, get_epsilon(step_norm) * global_norm(points))


def restart_if_pending(
    families: Families,
    global_state: GlobalState,
    leaves: list[LeafState],
    inputs: StepInputs,
    points: list[jax.Array],
    previous_points: list[jax.Array],
) -> tuple[GlobalState, list[LeafState]]:
    """Finishes the round of `inputs`, which moved from `previous_points` to `points`."""

    has_features = inputs.features is not None

    def apply_restart(state: tuple, gradients: list, *step_ends: list) -> tuple:
        global_state, leaves = state
        leaves = [
            gather_slaves(families, global_state, leaf)
            if has_features
            else _clear_leaf(families, leaf, gradient)
            for leaf, gradient in zip(leaves, gradients, strict=True)
        ]
        # The next step is to its gradient as the last one was.
        step_norm = _measure_step(*step_ends) * global_state.detector.pending_rise
        global_state = restart_global_state(families, global_state)
        return global_state._replace(restart_step=jax.lax.stop_gradient(step_norm)), leaves

    operands = inputs.gradients, points, previous_points
    return control_flow.apply_if(
        apply_restart, is_pending(global_state), (global_state, leaves), *operands
    )


def has_moved_origin(old: GlobalState, new: GlobalState) -> jax.Array:
    """Returns whether a round without features has made its resulting point the origin."""
    return new.detector.restart_count != old.detector.restart_count
