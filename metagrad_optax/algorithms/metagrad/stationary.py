"""The point that `metagrad` would play without its tracking families, for `eval_params`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.metagrad import factory, learner, tabular, tracking
from metagrad_optax.algorithms.metagrad.diagonal import DiagonalFamilies
from metagrad_optax.algorithms.metagrad.flat import FlatLearnerState
from metagrad_optax.algorithms.metagrad.leafwise import LeafwiseLearnerState
from metagrad_optax.core import introspection, trees
from metagrad_optax.wrappers.transformation import WrapperState


def _compute_flat_shift(state: WrapperState) -> jax.Array:
    global_state, leaf_state, _ = factory.set_tracking(state, None, False).learner
    return state.origin + learner.compute_offset(global_state, leaf_state) - state.expected_params


def _compute_leafwise_shifts(state: WrapperState) -> Any:
    families = DiagonalFamilies(track=False)
    global_state = tracking.convert_global_state(state.learner.global_state, families)

    def compute_shift(origin: jax.Array, point: jax.Array, *columns: jax.Array) -> jax.Array:
        leaf_state = tracking.convert_leaf_state(tabular.from_columns(columns), families)
        return origin + learner.compute_offset(global_state, leaf_state) - point

    columns = state.learner.table_columns
    return jax.tree.map(compute_shift, state.origin, state.expected_params, *columns)


def _is_tracking(state: WrapperState) -> bool:
    """Returns whether `state` is that of `metagrad` with `track` and no domain."""
    inner = state.learner
    if not isinstance(inner, FlatLearnerState | LeafwiseLearnerState):
        return False
    family_count = len(inner.global_state.forgetting_rates)
    is_constrained = getattr(inner, "constraint_normal", None) is not None
    return family_count > len(DiagonalFamilies(track=False).members) and not is_constrained


def compute_shifts(state: optax.OptState, params: optax.Params) -> list[Any]:
    """Returns, for each tracking `metagrad` in `state`, its stationary point minus its point.

    Each is a tree like the parameters that it optimises. A flat state does not record that tree,
    so it is omitted unless it covers all of `params`.
    """
    shifts, params = [], trees.filter_modules(params)
    for wrapper in filter(_is_tracking, introspection.find_states(state, "expected_params")):
        if isinstance(wrapper.learner, LeafwiseLearnerState):
            shifts.append(_compute_leafwise_shifts(wrapper))
        elif jnp.shape(wrapper.origin) == (trees.count_elements(params),):
            shifts.append(trees.unflatten(_compute_flat_shift(wrapper), params))
    return shifts
