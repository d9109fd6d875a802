"""Converts a state to the other value of `track`, keeping the stationary families' progress."""

import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad import mixture, states
from metagrad_optax.algorithms.metagrad.coupled import CoupledState
from metagrad_optax.algorithms.metagrad.families import Families


def _get_source_indices(families: Families) -> np.ndarray:
    """Returns the stationary family, 0 or 1, that each of `families` is copied from."""
    return np.arange(len(families.members)) % 2


def convert_global_state(state: states.GlobalState, families: Families) -> states.GlobalState:
    """Keeps the master's weights on the radii, and resets its weights on the families."""
    initial = states.init_global_state(families, state.initial_radius.dtype)
    weights = jnp.sum(state.mixture.slave_weights, axis=0, keepdims=True)
    weights = weights * jnp.sum(initial.mixture.slave_weights, axis=1, keepdims=True)
    squared_regret_sums = state.mixture.squared_regret_sums[_get_source_indices(families)]
    mixture_state = mixture.build_state(families.members, weights, squared_regret_sums)
    return state._replace(mixture=mixture_state, forgetting_rates=initial.forgetting_rates)


def convert_leaf_state(state: states.LeafState, families: Families) -> states.LeafState:
    """Copies the stationary families' lines to `families`, and resets the Kalman covariance."""
    curvature = state.curvature
    lines = tuple(state.slave_lines[index] for index in _get_source_indices(families))
    if isinstance(curvature, CoupledState):
        initial = families.init(state.scaling.feature_scales)
        curvature = curvature._replace(kalman_covariance=initial.kalman_covariance)
    return state._replace(slave_lines=lines, curvature=curvature)
