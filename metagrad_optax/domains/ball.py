"""The Euclidean ball."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from metagrad_optax.core import control_flow, validation
from metagrad_optax.core.numerics import get_epsilon, matvec, safe_norm
from metagrad_optax.domains.base import BoundedDomain, compute_covariance
from metagrad_optax.preconditioners.base import CurvatureState, Projectable

# Newton's method needs about five iterations. This only ends a loop that rounding has stalled.
MAX_NEWTON_ITERATIONS = 50


def _update_multiplier(
    covariance: jax.Array, point: jax.Array, multiplier: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns w = (I + λΣ)⁻¹·point, and Newton's next λ for 1/‖w‖ = 1, which is below the root."""
    lower = jnp.linalg.cholesky(jnp.eye(len(point), dtype=point.dtype) + multiplier * covariance)

    def solve_system(vector: jax.Array) -> jax.Array:
        intermediate = solve_triangular(lower, vector, lower=True)
        return solve_triangular(lower, intermediate, lower=True, trans=1)

    solution = solve_system(point)
    norm = safe_norm(solution)
    direction = solution / norm
    derivative = jnp.sum(direction * solve_system(matvec(covariance, direction)))
    return solution, multiplier + (norm - 1) / derivative


def _project_to_unit_sphere(factor: jax.Array, point: jax.Array) -> jax.Array:
    """Returns the projection of an exterior `point` onto the unit ball, in the norm of Σ⁻¹."""
    covariance = compute_covariance(factor)
    constants = jax.lax.stop_gradient((covariance, point))

    def should_continue(carry: tuple) -> jax.Array:
        iteration, solution, _ = carry
        is_outside = safe_norm(solution) > 1 + get_epsilon(point) ** 0.5
        return (iteration < MAX_NEWTON_ITERATIONS) & is_outside

    def run_iteration(carry: tuple) -> tuple:
        iteration, _, multiplier = carry
        return iteration + 1, *_update_multiplier(*constants, multiplier)

    initial = (0, constants[1], jnp.zeros((), point.dtype))
    multiplier = control_flow.while_loop(should_continue, run_iteration, initial, constants)[2]
    # One more iteration outside the loop provides the derivative of the root.
    multiplier = jnp.maximum(_update_multiplier(covariance, point, multiplier)[1], 0)
    solution, _ = _update_multiplier(covariance, point, multiplier)
    return solution / safe_norm(solution)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ball(BoundedDomain):
    """The Euclidean norm of all parameters together is at most `radius`.

    Args:
        radius: A positive number.
        around_init: Centre the ball on the initial parameters instead of on zero.
    """

    radius: Any
    around_init: bool = dataclasses.field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        validation.check_positive("radius", self.radius)

    def get_default_sigma(self) -> jax.Array:
        return self.radius

    def get_diameter(self) -> jax.Array:
        return 2 * self.radius

    def measure_violation(self, points: jax.Array) -> jax.Array:
        return safe_norm(points) / self.radius - 1

    def project(self, point: jax.Array) -> jax.Array:
        return point / jnp.where(self.is_outside(point), safe_norm(point) / self.radius, 1)

    def compute_regret_range(
        self, point: jax.Array, gradient: jax.Array, regrets: jax.Array
    ) -> jax.Array:
        return self.radius * safe_norm(gradient) + jnp.abs(jnp.sum(point * gradient))

    def compute_corrections(
        self, points: jax.Array, preconditioner: Projectable, state: CurvatureState
    ) -> jax.Array:
        def compute_correction(ball: Ball, factor: jax.Array, point: jax.Array) -> jax.Array:
            return ball.radius * _project_to_unit_sphere(factor, point / ball.radius) - point

        return preconditioner.project(state, points, self.make_projector(compute_correction))
