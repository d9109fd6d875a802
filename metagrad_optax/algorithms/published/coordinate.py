"""The paper's coordinate MetaGrad: an independent one-dimensional MetaGrad for each parameter.

The state consists of trees like the parameters, with the slaves on a trailing axis. It can
therefore be sharded as the parameters are, and no step moves data between devices.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.published import controller
from metagrad_optax.algorithms.published.controller import ControllerState
from metagrad_optax.core import master, slave, trees
from metagrad_optax.core.pickling import register_state
from metagrad_optax.domains.box import Box
from metagrad_optax.wrappers.layouts import LeafwiseLayout
from metagrad_optax.wrappers.learner import Learner, RoundInputs, static_field


@register_state("published.coordinate")
class CoordinateState(NamedTuple):
    """The masters, each slave's offset w^η − w₁ and precision σ²/Σ^η, and the last σ."""

    controller: ControllerState
    slave_offsets: Any
    slave_precisions: Any
    prior_width: jax.Array | None

    def master(self) -> master.Master:
        def map_leaves(function: Callable[[ControllerState], jax.Array]) -> Any:
            return jax.tree.map(lambda *x: function(ControllerState(*x)), *self.controller)

        rates, weights = map(map_leaves, (controller.get_rates, controller.get_tilted_weights))
        return master.Master(rates, weights)


# The structure of one leaf's state.
_LEAF_TEMPLATE = CoordinateState(ControllerState(0, 0, 0, 0, 0), 0, 0, None)


def _init_leaf(point: jax.Array, slot_count: int) -> CoordinateState:
    controller_state = controller.init(0 * point, slot_count)  # A product keeps the sharding.
    zeros = controller_state.weights
    return CoordinateState(controller_state, zeros, zeros + 1, None)


@jax.jit  # Leaves of the same shape are then traced once.
def _update_leaf(
    state: CoordinateState,
    gradient: jax.Array,
    point: jax.Array,
    origin: jax.Array,
    box: Box,
    sigma: jax.Array,
) -> tuple[CoordinateState, jax.Array]:
    box, sigma = box.to_intervals(point), jnp.asarray(sigma, point.dtype)
    gradient, offset, origin = gradient[..., None], (point - origin)[..., None], origin[..., None]
    offset_box = Box(box.lower - origin, box.upper - origin)

    regrets = (offset - state.slave_offsets) * gradient
    round_range = offset_box.compute_regret_range(offset, gradient, regrets)
    controller_state, rates = controller.update(state.controller, regrets, round_range)

    scaled_gradient = rates * sigma * gradient
    precisions = jnp.where(rates > 0, state.slave_precisions + 2 * scaled_gradient**2, 1)
    directions = sigma * scaled_gradient / precisions
    offsets = slave.update_point(state.slave_offsets, directions, rates * regrets)
    # In one dimension, every norm has the same projection.
    offsets = offset_box.project(jnp.where(rates > 0, offsets, 0))
    offset = master.mix_points(controller.get_tilted_weights(controller_state), offsets)
    point = box.project(origin + offset[..., None])[..., 0]
    return CoordinateState(controller_state, offsets, precisions, None), point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CoordinateLearner(Learner):
    sigma: Any
    slot_count: int = static_field()

    layout = LeafwiseLayout(independent_leaves=True)

    def init(self, initial_point: Any) -> CoordinateState:
        states = [_init_leaf(leaf, self.slot_count) for leaf in jax.tree.leaves(initial_point)]
        state = trees.transpose_leaves(states, initial_point, _LEAF_TEMPLATE)
        return state._replace(prior_width=jnp.zeros((), trees.get_state_dtype(initial_point)))

    def update(self, state: CoordinateState, inputs: RoundInputs) -> tuple[CoordinateState, Any]:
        like, dtype = inputs.point, trees.get_state_dtype(inputs.point)
        boxes = list(map(Box, *map(jax.tree.leaves, (inputs.domain.lower, inputs.domain.upper))))
        sigma = self.sigma
        if sigma is None:
            sigma = jnp.max(jnp.stack([box.get_default_sigma().astype(dtype) for box in boxes]))

        states = trees.split_leaves(state._replace(prior_width=None), like, _LEAF_TEMPLATE)
        arrays = map(jax.tree.leaves, (inputs.gradient, inputs.point, inputs.origin))
        results = [_update_leaf(*x, sigma) for x in zip(states, *arrays, boxes, strict=True)]
        state, point = trees.transpose_leaves(results, like, (_LEAF_TEMPLATE, 0))
        return state._replace(prior_width=jnp.asarray(sigma, dtype)), point
