"""One-dimensional MetaGrad on an interval, for several independent learners at once.

Each gradient is divided by the root mean square of the recent ones. It then has no unit, so one
short grid of rates η serves every problem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.lr_tuner import averaging
from metagrad_optax.core import master, slave
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state

# The smallest η takes the longest steps. The gradients are strongly autocorrelated, so a smaller
# one makes the learning rate oscillate.
SLAVE_RATES = np.array([0.25, 0.5, 1, 2])
# The number of gradients that the prior is worth: gradient n moves a slave by 1/(η·(n + this)).
PRIOR_COUNT = 6.0


@register_state("lr_tuner.scalar_learners")
class ScalarLearners(NamedTuple):
    """One learner in each row, with its slaves on the last axis.

    Attributes:
        slave_points: The slaves' points.
        slave_weights: The master's weights p, before the tilt.
        slope_count: The number of non-zero gradients so far.
        slope_rms: The root mean square of the recent ones.
    """

    slave_points: jax.Array
    slave_weights: jax.Array
    slope_count: jax.Array
    slope_rms: jax.Array


def _get_slave_rates(like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(SLAVE_RATES, like.dtype), like.shape)


def init(points: jax.Array) -> ScalarLearners:
    """Returns learners at `points`. After the tilt, the prior halves with each doubling of η."""
    slave_points = jnp.repeat(points[:, None], len(SLAVE_RATES), axis=1)
    weights = _get_slave_rates(slave_points) ** -2
    return ScalarLearners(slave_points, weights, jnp.zeros_like(points), jnp.zeros_like(points))


def get_master(state: ScalarLearners) -> master.Master:
    """Returns the grid of rates and the tilted weights."""
    rates = _get_slave_rates(state.slave_weights)
    return master.Master(rates, master.tilt(state.slave_weights, rates))


def get_points(state: ScalarLearners) -> jax.Array:
    """Returns each master's point."""
    return master.mix_points(get_master(state).weights, state.slave_points)


def update(
    state: ScalarLearners,
    slopes: jax.Array,
    penalty_slopes: jax.Array,
    weight: jax.Array,
    direction_weights: tuple[jax.Array, jax.Array],
    bounds: tuple[jax.Array, jax.Array],
) -> ScalarLearners:
    """Takes one step. A learner is unchanged if its slope or `weight` is zero.

    Args:
        state: The learners.
        slopes: For each learner, the derivative of the loss at its point.
        penalty_slopes: The derivative of a regulariser, added to each standardised slope.
        weight: The weight of this round, between 0 and 1.
        direction_weights: Further weights, between 0 and 1, on negative and on positive slopes.
        bounds: The lower and the upper end of each learner's interval.
    """
    count = state.slope_count + 1
    newest_weight = averaging.get_newest_weight(count, averaging.SQUARES_MEMORY)
    rms = averaging.update_rms(state.slope_rms, slopes, newest_weight)
    # The RMS includes this slope, which bounds their ratio. Clipping it further would discard the
    # rare large slopes of small batches, which are the evidence for a lower rate.
    terms = jnp.stack([slopes / replace_zeros(rms), penalty_slopes])
    gradients = weight * jnp.sum(jnp.where(terms < 0, *direction_weights) * terms, axis=0)[:, None]

    rates = _get_slave_rates(state.slave_points)
    advantages = rates * (get_points(state)[:, None] - state.slave_points) * gradients
    advantages = jnp.clip(advantages, -0.5, 0.5)  # exp(e − e²) increases only up to e = ½.
    # Standardised slopes have a mean square of 1, so their sum of squares is their count. Bounding
    # its memory lets the learner follow a change late in a long run.
    precisions = PRIOR_COUNT + jnp.minimum(count, averaging.SQUARES_MEMORY)
    directions = gradients / (rates * precisions[:, None])
    points = slave.update_point(state.slave_points, directions, advantages)
    points = jnp.clip(points, bounds[0][:, None], bounds[1][:, None])

    updated = ScalarLearners(
        points, master.update_weights(state.slave_weights, advantages), count, rms
    )
    is_idle = weight * slopes == 0
    return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(is_idle, old, new), state, updated)
