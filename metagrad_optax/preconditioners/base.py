"""The state and the interfaces of the matrix preconditioners."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from metagrad_optax.core.pickling import register_state

# Maps factors (members, n, n) and points (members, n) to the correction that projects each point.
Projector = Callable[[jax.Array, jax.Array], jax.Array]
# Groups of points, each of which is an array of its own.
Points = tuple[tuple[jax.Array, ...], ...]


@register_state("curvature")
class CurvatureState(NamedTuple):
    """The state of every matrix preconditioner. An unused field holds a scalar zero.

    Attributes:
        factors: F for each member, where Σ = FᵀF. With a sketch, F is in the sketch's basis.
            It is a tuple of matrices in a `Rescalable`, and otherwise a stack.
        sketch_basis: Orthonormal rows that span the sketch.
        sketch_rows: The sketch's rows, in that basis.
        sketch_row_count: The number of rows in use.
        diagonal_root: The square root of the diagonal factor of Σ.
    """

    factors: Any
    sketch_basis: jax.Array
    sketch_rows: jax.Array
    sketch_row_count: jax.Array
    diagonal_root: jax.Array


class Preconditioner(Protocol):
    """A representation of Σ for several members."""

    def init(self, member_count: int, size: int, dtype: jnp.dtype) -> CurvatureState:
        """Returns the state in which every Σ is the identity."""

    def update(
        self, state: CurvatureState, vector: jax.Array, gains: jax.Array
    ) -> tuple[CurvatureState, Any]:
        """Sets Σ to (Σ⁻¹ + 2·gain²·vvᵀ)⁻¹. Returns the new state, and gain·Σv for each member."""


class Projectable(Preconditioner, Protocol):
    """A preconditioner whose Σ⁻¹ can define the norm of a projection."""

    def apply(self, state: CurvatureState, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns Σv and vᵀΣv for each member."""

    def project(self, state: CurvatureState, points: jax.Array, projector: Projector) -> jax.Array:
        """Returns the correction that `projector` gives for each member's point."""


class Rescalable(Preconditioner, Protocol):
    """A preconditioner that supports a change in the coordinates' scales."""

    def rescale(
        self, state: CurvatureState, points: Points, ratios: jax.Array
    ) -> tuple[CurvatureState, Points]:
        """Converts to scales in which coordinate i of a vector is multiplied by `ratios[i]` ≤ 1.

        The prior is the identity in the new scales too, which tightens it. `points` become what
        they would be under that prior. `points[j]` belong to member j modulo the member count.
        """

    def forget(self, state: CurvatureState, mask: jax.Array) -> CurvatureState:
        """Increases the variance of each coordinate in `mask` to 1, and keeps the correlations."""
