"""The probability simplex."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core.numerics import max_abs, replace_zeros, vecmat
from metagrad_optax.domains.base import BoundedDomain
from metagrad_optax.domains.pivoting import compute_bound_correction
from metagrad_optax.preconditioners.base import CurvatureState, Projectable


def _compute_correction(_: BoundedDomain, factor: jax.Array, point: jax.Array) -> jax.Array:
    """Projects onto the plane sum(w) = 1, then onto w ≥ 0 with Σ restricted to that plane."""
    whitened_normal = jnp.sum(factor, axis=1)
    direction = vecmat(whitened_normal, factor) / jnp.sum(whitened_normal**2)
    restricted_factor = factor - whitened_normal[:, None] * direction[None]
    projected = point + (1 - jnp.sum(point)) * direction
    projected += compute_bound_correction(restricted_factor, projected, 0, jnp.finfo(point).max)
    # A nearly singular Σ amplifies rounding error, which must not move the point off the plane.
    return projected / replace_zeros(jnp.sum(projected)) - point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Simplex(BoundedDomain):
    """The parameters are non-negative, and all of them together sum to 1."""

    holds_probabilities: ClassVar[bool] = True

    def get_default_sigma(self) -> float:
        return 1.0

    def get_diameter(self) -> float:
        return 2**0.5

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        return gradient - jnp.mean(gradient)

    def measure_violation(self, points: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.abs(jnp.sum(points, axis=-1) - 1), -jnp.min(points, axis=-1))

    def project(self, point: jax.Array) -> jax.Array:
        # The shift does not change the result, but keeps the largest entries small and accurate.
        with jax.numpy_dtype_promotion("standard"):  # Optax's projection promotes integers.
            projected = optax.projections.projection_simplex(point - jnp.max(point))
        return jnp.where(self.is_outside(point), projected, jnp.maximum(point, 0))

    def compute_regret_range(
        self, point: jax.Array, gradient: jax.Array, regrets: jax.Array
    ) -> jax.Array:
        return max_abs(gradient - jnp.sum(point * gradient))

    def compute_corrections(
        self, points: jax.Array, preconditioner: Projectable, state: CurvatureState
    ) -> jax.Array:
        return preconditioner.project(state, points, self.make_projector(_compute_correction))
