"""The reduction from constrained to unconstrained learning (Cutkosky, 2020).

An unconstrained learner proposes z, and the Euclidean projection of z is played. The gradient that
the learner receives omits the component that would move z further outside. Its regret then bounds
the regret of the points played.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core.numerics import get_epsilon, replace_zeros, safe_norm
from metagrad_optax.domains.base import TOLERANCE_EPSILONS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProjectionDomain:
    """A domain defined only by `project`, a function that returns the Euclidean projection."""

    project: Callable[[Any], Any] = dataclasses.field(metadata={"static": True})

    holds_probabilities = False

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        return gradient

    def get_diameter(self) -> None:
        return None

    def measure_violation(self, point: jax.Array) -> jax.Array:
        return safe_norm(point - self.project(point)) / replace_zeros(safe_norm(point))


def project_proposal(
    project: Callable[[jax.Array], jax.Array], proposal: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the projection, and the unit vector from it to `proposal` (zero if they coincide)."""
    point = project(proposal)
    distance = safe_norm(proposal - point)
    is_outside = distance > TOLERANCE_EPSILONS * get_epsilon(point) * safe_norm(proposal)
    return point, jnp.where(is_outside, (proposal - point) / replace_zeros(distance), 0)


def compute_surrogate_gradient(gradient: jax.Array, constraint_normal: jax.Array) -> jax.Array:
    """Returns the gradient to pass to the unconstrained learner."""
    return gradient - jnp.minimum(jnp.sum(gradient * constraint_normal), 0) * constraint_normal
