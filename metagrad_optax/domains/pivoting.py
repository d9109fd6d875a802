"""The quadratic programme that projects onto a box or the simplex.

Block principal pivoting (Júdice and Pires, 1994) solves for a candidate set of active bounds, then
exchanges every coordinate that violates the optimality conditions. If the number of violations
stops decreasing, it exchanges one coordinate at a time, which cannot cycle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from metagrad_optax.core import control_flow
from metagrad_optax.core.numerics import get_epsilon, matvec, max_abs
from metagrad_optax.domains.base import TOLERANCE_EPSILONS, compute_covariance

# The number of block exchanges that may fail to reduce the violations before single ones begin.
MAX_BLOCK_RETRIES = 3
# A few iterations in total are typical. This only ends a loop that rounding has stalled.
MAX_ITERATIONS_PER_COORDINATE = 20


class _PivotingState(NamedTuple):
    active_set: jax.Array  # −1 at the lower bound, +1 at the upper bound, 0 if free.
    violation_count: jax.Array
    min_violation_count: jax.Array
    retries_left: jax.Array
    iteration: jax.Array


def _solve_active_set(
    covariance: jax.Array, lower: jax.Array, upper: jax.Array, active_set: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the shortest correction Σλ that puts active coordinates on their bounds, and λ."""
    is_active, identity = active_set != 0, jnp.eye(len(lower), dtype=lower.dtype)
    system = jnp.where(is_active[:, None] & is_active[None], covariance, identity)
    targets = jnp.where(is_active, jnp.where(active_set < 0, lower, upper), 0)
    multipliers = cho_solve((jnp.linalg.cholesky(system), True), targets)
    return jnp.where(is_active, targets, matvec(covariance, multipliers)), multipliers


def _find_active_set(covariance: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    size = len(lower)
    tolerance = TOLERANCE_EPSILONS * get_epsilon(lower) * max_abs(jnp.clip(0, lower, upper))

    def find_violated_bounds(correction: jax.Array) -> jax.Array:
        is_above = correction > upper + tolerance
        return jnp.where(correction < lower - tolerance, -1, jnp.where(is_above, 1, 0))

    def exchange_bounds(state: _PivotingState) -> _PivotingState:
        current = state.active_set
        correction, multipliers = _solve_active_set(covariance, lower, upper, current)
        has_wrong_sign = jnp.where(current < 0, multipliers < 0, multipliers > 0) & (lower < upper)
        proposed = jnp.where(
            current == 0, find_violated_bounds(correction), jnp.where(has_wrong_sign, 0, current)
        )
        is_violated = proposed != current
        count = jnp.sum(is_violated)
        has_improved = count < state.min_violation_count
        retries_left = jnp.where(has_improved, MAX_BLOCK_RETRIES, state.retries_left - 1)
        is_exchanged = (retries_left >= 0) | (jnp.arange(size) == jnp.argmax(is_violated))
        active_set = jnp.where(is_exchanged, proposed, current)
        min_count = jnp.minimum(count, state.min_violation_count)
        return _PivotingState(active_set, count, min_count, retries_left, state.iteration + 1)

    def should_continue(state: _PivotingState) -> jax.Array:
        max_iterations = MAX_ITERATIONS_PER_COORDINATE * size
        return (state.violation_count > 0) & (state.iteration < max_iterations)

    counters = map(jnp.asarray, (size + 1, size + 1, MAX_BLOCK_RETRIES, 0))
    initial = _PivotingState(find_violated_bounds(jnp.zeros_like(lower)), *counters)
    return control_flow.while_loop(should_continue, exchange_bounds, initial, covariance).active_set


def compute_bound_correction(
    factor: jax.Array, point: jax.Array, lower: jax.typing.ArrayLike, upper: jax.typing.ArrayLike
) -> jax.Array:
    """Returns the vector of least Σ⁻¹ norm, for Σ = FᵀF, that moves `point` within the bounds."""
    problem = compute_covariance(factor), jnp.subtract(lower, point), jnp.subtract(upper, point)
    correction, _ = _solve_active_set(*problem, _find_active_set(*jax.lax.stop_gradient(problem)))
    return jnp.clip(correction, *problem[1:])
