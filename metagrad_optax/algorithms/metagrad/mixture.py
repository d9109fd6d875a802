"""The master, whose arrays have a row for each family of slaves and a column for each radius.

A slave's *radius* D scales its steps, and corresponds to 1/η. A family's slaves lie on a *line*:
the slave of radius D is at `line[0] + D·line[1]`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms.metagrad.families import Family
from metagrad_optax.core import master
from metagrad_optax.core.pickling import register_state

# Multiples of the initial radius. A spacing of 4 performs as well as 2, since the master averages
# adjacent radii.
RADII = 4.0 ** np.arange(-8, 24)
# Below the initial radius, the prior decreases as this power of the radius, to outweigh the tilt.
SMALL_RADIUS_DECAY = 3.0
# Regrets are clipped to this, so that the sums of their squares stay finite at the largest radii.
MAX_REGRET = 1e15


class RadiusPrior(NamedTuple):
    """The master's prior on the radii.

    Attributes:
        large_radius_decay: Above the initial radius, the prior decreases as this power of it.
        max_radius: Slaves with a larger radius are inactive.
        fixed_share: Round t moves `fixed_share`/t of the weight to the prior, so that a slave can
            regain weight in any round, at a cost of about ln t.
    """

    large_radius_decay: float
    max_radius: float
    fixed_share: float

    def get_weights(self, families: Sequence[Family], dtype: jnp.dtype) -> jax.Array:
        """Returns each slave's prior weight."""
        powers = RADII ** np.where(RADII > 1, -self.large_radius_decay, SMALL_RADIUS_DECAY)
        family_weights = [family.prior_weight for family in families]
        weights = np.outer(family_weights, np.where(self.max_radius >= RADII, powers, 0))
        return jnp.asarray(weights / weights.sum(), dtype)


# Given features and losses, the initial radius is that of the Newton step. A much larger radius
# helps only on separable data, where a single misclassified row then has a very large loss.
NEWTON_PRIOR = RadiusPrior(large_radius_decay=1.5, max_radius=4.0, fixed_share=0.5)
# Otherwise the initial radius is a conservative estimate.
HEURISTIC_PRIOR = RadiusPrior(large_radius_decay=0.25, max_radius=np.inf, fixed_share=0.03)


@register_state("metagrad.mixture")
class MixtureState(NamedTuple):
    """The master's state.

    Attributes:
        slave_weights: The weights p, before the tilt. They sum to 1.
        squared_regret_sums: The sum V of each slave's squared regrets. Its rate is 1/√V.
        coefficients: The coefficient of each vector of each line in the master's point.
    """

    slave_weights: jax.Array
    squared_regret_sums: jax.Array
    coefficients: jax.Array


def get_radii(families: Sequence[Family]) -> np.ndarray:
    """Returns each slave's radius, as a multiple of the initial radius.

    With a memory of one round, a step of over twice the Newton step amplifies the error in every
    round. So such a family has that radius in place of NEWTON_PRIOR's largest.
    """
    stable_radii = np.where(NEWTON_PRIOR.max_radius == RADII, 2, RADII)
    return np.stack([stable_radii if family.memory == 1 else RADII for family in families])


def compute_tilted_weights(weights: jax.Array, squared_regret_sums: jax.Array) -> jax.Array:
    """Returns each slave's weight in the master's point."""
    rates = jax.lax.rsqrt(squared_regret_sums)
    return master.tilt(weights.ravel(), rates.ravel()).reshape(weights.shape)


def is_saturated(state: MixtureState) -> jax.Array:
    """Returns whether the mean radius is above all but the largest of `RADII`."""
    return jnp.sum(state.coefficients[:, 1]) > RADII[-2]


def build_state(
    families: Sequence[Family], weights: jax.Array, squared_regret_sums: jax.Array
) -> MixtureState:
    """Returns the state with these fields and the coefficients that they imply."""
    radii = get_radii(families)
    basis = jnp.asarray(np.stack([np.ones_like(radii), radii], axis=1), weights.dtype)
    tilted_weights = compute_tilted_weights(weights, squared_regret_sums)
    coefficients = master.mix_points(tilted_weights[:, None], basis)
    return MixtureState(weights, squared_regret_sums, coefficients)


def init(families: Sequence[Family], dtype: jnp.dtype) -> MixtureState:
    squared_regret_sums = jnp.asarray(get_radii(families) ** 2, dtype)
    return build_state(families, HEURISTIC_PRIOR.get_weights(families, dtype), squared_regret_sums)


@functools.partial(jax.jit, static_argnames="families")
def update(
    state: MixtureState,
    families: tuple[Family, ...],
    line_regrets: jax.Array,
    has_newton_step: jax.Array,
    round_count: jax.Array,
    uses_prior: jax.typing.ArrayLike = False,
) -> MixtureState:
    """Runs one round, given each line's regret as a constant and a coefficient of the radius.

    A slave's rate includes this round's regret, so no advantage exceeds 1 and none is clipped.
    If `uses_prior`, the round starts from the prior and not from the weights in `state`.
    """
    dtype = line_regrets.dtype
    newton_weights = NEWTON_PRIOR.get_weights(families, dtype)
    heuristic_weights = HEURISTIC_PRIOR.get_weights(families, dtype)
    prior = jnp.where(has_newton_step, newton_weights, heuristic_weights)
    fraction = jnp.where(has_newton_step, NEWTON_PRIOR.fixed_share, HEURISTIC_PRIOR.fixed_share)
    fraction = fraction / jnp.maximum(round_count, 1).astype(dtype)
    weights = jnp.where(uses_prior, prior, jnp.where(prior > 0, state.slave_weights, 0))

    regrets = line_regrets[:, :1] + jnp.asarray(get_radii(families), dtype) * line_regrets[:, 1:]
    regrets = jnp.clip(regrets, -MAX_REGRET, MAX_REGRET)
    squared_regret_sums = state.squared_regret_sums + regrets**2
    advantages = regrets * jax.lax.rsqrt(squared_regret_sums)
    weights = master.update_weights(weights.ravel(), advantages.ravel(), penalised=False)
    weights = master.apply_fixed_share(weights.reshape(prior.shape), prior, fraction)
    return build_state(families, weights, squared_regret_sums)
