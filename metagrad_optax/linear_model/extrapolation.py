"""Clips outlying features at prediction time, for dense rows whose next row is not known.

A weight that was fitted to values near 10⁻⁸ is about 10⁸, and says nothing about a value of 1.
One row ahead, `run_linear` passes `next_features` for this. Otherwise a row is clipped on arrival.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad import averages, feature_scaling, learner, states, tabular
from metagrad_optax.algorithms.metagrad.leafwise import LeafwiseLearnerState
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state
from metagrad_optax.linear_model.objective import Example
from metagrad_optax.wrappers.transformation import WrapperState

# No threshold is below this multiple of the feature's root mean square.
MIN_THRESHOLD_RATIO = averages.CLIP_RATIO**0.5


@register_state("linear_model.feature_limits")
class FeatureLimits(NamedTuple):
    """A feature whose magnitude exceeds its threshold is clipped to its limit.

    The threshold is where the learner treats it as an outlier, so all other rows stay linear. Both
    arrays have the shape of the weights, and are equal across classes.
    """

    thresholds: Any
    limits: Any


def get_leaf_state(state: WrapperState) -> states.LeafState:
    """Return the state of the flattened weights, given that of any `metagrad`."""
    if isinstance(state.learner, LeafwiseLearnerState):
        return tabular.from_columns([column.ravel() for column in state.learner.table_columns])
    return state.learner.leaf_state


def compute_limits(state: WrapperState, weights: jax.Array) -> FeatureLimits:
    """Return the limits for `weights`, given the state of a `metagrad` with no domain."""
    global_state, leaf = state.learner.global_state, get_leaf_state(state)
    thresholds = feature_scaling.compute_thresholds(leaf.scaling)
    limits = learner.compute_feature_limits(global_state, leaf, weights.ravel())

    def share_across_classes(values: jax.Array) -> jax.Array:
        maxima = jnp.max(values.reshape(-1, weights.shape[-1]), axis=0)
        return jnp.broadcast_to(maxima, weights.shape)

    return FeatureLimits(share_across_classes(thresholds), share_across_classes(limits))


def find_outliers(features: Any, thresholds: Any) -> Any:
    """Return the mask of the features to clip. A feature that has only been 0 has no threshold."""
    return (abs(features) > thresholds) & (thresholds > 0)


def shrink_weights(weights: jax.Array, row: Example, limits: FeatureLimits) -> jax.Array:
    """Return the weights whose scores on `row` are those of `weights` on the clipped row."""
    features = jnp.broadcast_to(row[0], weights.shape)
    shrunk = weights * limits.limits / replace_zeros(jnp.abs(features))
    return jnp.where(find_outliers(features, limits.thresholds), shrunk, weights)


def shrink_point(
    params: jax.Array, state: WrapperState, row: Example
) -> tuple[jax.Array, WrapperState]:
    """Return the point to play on `row`, and the state in which that is no external change."""
    shrunk = shrink_weights(params, row, compute_limits(state, params))
    expected = state.expected_params.reshape(params.shape)
    expected = jnp.where(shrunk != params, shrunk + (expected - params), expected)
    return shrunk, state._replace(expected_params=expected.reshape(state.expected_params.shape))
