"""The master: exponential weights on the slaves' advantages, tilted by their rates.

Every algorithm mixes its slaves with these functions. They differ in their grid of rates, and
in how they bound the advantage e = η·r.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from metagrad_optax.core import slave
from metagrad_optax.core.numerics import replace_zeros
from metagrad_optax.core.pickling import register_state


@register_state("master")
class Master(NamedTuple):
    """A master's rates and weights, with slaves along the last axis of each array.

    Attributes:
        rates: The grid of η.
        weights: Each slave's weight in the master's point. They sum to 1, or to 0 while no slave
            is active.
    """

    rates: Any
    weights: Any


@register_state("memories")
class Memories(NamedTuple):
    """A master's weights by memory length.

    Attributes:
        memories: The approximate number of past rounds that each group of slaves learns from, in
            descending order. It is infinite for the slaves that use every round.
        weights: Each group's weight in the master's point. They sum to 1.
    """

    memories: Any
    weights: Any


def tilt(weights: jax.Array, rates: jax.Array) -> jax.Array:
    """Returns the tilted weights p·η / Σ p·η, which are all zero if no slave is active."""
    tilted = weights * rates
    return tilted / replace_zeros(jnp.sum(tilted, axis=-1, keepdims=True))


def mix_points(tilted_weights: jax.Array, points: jax.Array) -> jax.Array:
    """Returns the average of the slaves' points under the tilted weights."""
    return jnp.sum(jnp.broadcast_to(tilted_weights, points.shape) * points, axis=-1)


def update_weights(weights: jax.Array, advantages: jax.Array, penalised: bool = True) -> jax.Array:
    """Multiplies each weight by exp(e − e²), then rescales so that the weights keep their sum.

    Pass `penalised=False` to omit e² if the rates already decrease with each slave's variance.
    A zero weight marks an inactive slave. A weight that underflowed could never recover, so active
    weights have a floor, which is too small to affect the average or the regret bound.
    """
    exponents = -slave.compute_surrogate_loss(advantages) if penalised else advantages
    updated = weights * jnp.exp(exponents)
    normalised = jnp.sum(weights, axis=-1, keepdims=True) * tilt(updated, jnp.ones_like(updated))
    floor = float(jnp.finfo(weights.dtype).tiny) ** 0.5
    return jnp.where(weights == 0, 0, jnp.maximum(normalised, floor))


def apply_fixed_share(weights: jax.Array, prior: ArrayLike, fraction: ArrayLike) -> jax.Array:
    """Moves `fraction` of the weight to `prior`, so that any slave can regain weight."""
    return weights + fraction * (prior - weights)
