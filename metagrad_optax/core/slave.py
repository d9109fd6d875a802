"""One slave: a second-order learner on the surrogate loss of its own rate η.

A slave's *advantage* is e = η·r, where r = (w − w^η)·g is the master's linearised regret
against it. Every function is elementwise, so it applies to any number of slaves at once.
"""

import jax
from jax.typing import ArrayLike


def compute_surrogate_loss(advantage: jax.Array) -> jax.Array:
    """Returns e² − e, the loss that the slave minimises and that the master weights it by."""
    return advantage**2 - advantage


def update_point(
    point: jax.Array, direction: jax.Array, advantage: jax.Array, linear_coefficient: ArrayLike = 1
) -> jax.Array:
    """Returns `point` after a Newton step on the surrogate loss.

    `direction` is ηΣg, where Σ already includes this round's g. `linear_coefficient` multiplies the
    surrogate's linear term. The step is linear in it, so one call can update a line of slaves.
    """
    return point - (linear_coefficient - 2 * advantage) * direction
