"""The master of the paper's MetaGrad: which slaves are active, and their weights.

Leading axes hold independent learners, so the coordinate variant uses the same code. The step
numbers are those of `docs/algorithms.md`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.published import grid
from metagrad_optax.core import master
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state


@register_state("published.controller")
class ControllerState(NamedTuple):
    """The master's state. A round's range b is the most that g·w can change within the domain.

    Attributes:
        weights: The weights p, which are zero for inactive slaves.
        regret_range: B, the largest b so far.
        range_sum: S, the sum of b clipped to the previous B.
        range_ratio_sum: Q, the sum of b/B.
        epoch_range: B at the last reset of the weights.
    """

    weights: Any
    regret_range: Any
    range_sum: Any
    range_ratio_sum: Any
    epoch_range: Any


def init(zeros: jax.Array, slot_count: int) -> ControllerState:
    """Returns the state with no active slave. `zeros` has the learners' shape and sharding."""
    weights = jnp.broadcast_to(zeros[..., None], (*zeros.shape, slot_count))
    return ControllerState(weights, zeros, zeros, zeros, zeros)


def get_rates(state: ControllerState) -> jax.Array:
    """Returns the rate η in each slot."""
    return grid.compute_rates(state.regret_range, state.weights.shape[-1])


def get_tilted_weights(state: ControllerState) -> jax.Array:
    """Returns each slave's weight in the master's point (step 3)."""
    # The rates are multiplied by B, so that their products with small weights cannot underflow.
    return master.tilt(state.weights, get_rates(state) * state.regret_range[..., None])


def update(
    state: ControllerState, regrets: jax.Array, round_range: jax.Array
) -> tuple[ControllerState, jax.Array]:
    """Runs steps 4, 5 and 7 and the next round's step 1, given each slave's r and this round's b.

    Returns:
        The new state, and each slave's rate for this round. The rate is zero in the slots to be
        reset: those that are inactive, being removed or about to become active.
    """
    old_range, new_range = state.regret_range, jnp.maximum(state.regret_range, round_range)
    rates = get_rates(state)
    advantages = regrets / replace_zeros(new_range)[..., None] * (rates * old_range[..., None])
    weights = master.update_weights(state.weights, advantages)

    range_sum = state.range_sum + jnp.minimum(round_range, old_range)
    ratio_sum = state.range_ratio_sum + round_range / replace_zeros(new_range)
    is_new_epoch = new_range > state.epoch_range * ratio_sum

    stays_active = (state.weights > 0) & grid.is_within_upper_limit(rates, new_range)
    next_rates = grid.compute_rates(new_range, weights.shape[-1])
    is_active = grid.is_within_lower_limit(next_rates, range_sum + new_range)
    keeps_weight = stays_active & ~is_new_epoch[..., None]
    weights = jnp.where(keeps_weight, weights, is_active.astype(weights.dtype))
    epoch_range = jnp.where(is_new_epoch, new_range, state.epoch_range)
    state = ControllerState(weights, new_range, range_sum, ratio_sum, epoch_range)
    return state, jnp.where(stays_active, rates, 0)
