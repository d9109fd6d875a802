"""A full matrix for each member, stored as a factor F, so that Σ = FᵀF stays positive definite."""

import dataclasses

import jax
import jax.numpy as jnp

from metagrad_optax.core.numerics import matvec, vecmat
from metagrad_optax.preconditioners.base import CurvatureState, Projector


def apply_factors(factors: jax.Array, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns Σv and vᵀΣv for each member."""
    whitened = matvec(factors, vector)
    return vecmat(whitened, factors), jnp.sum(whitened**2, axis=-1)


def update_factors(
    factors: jax.Array, vector: jax.Array, gains: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sets Σ to (Σ⁻¹ + 2·gain²·vvᵀ)⁻¹ by Potter's update. Returns the new factors and gain·Σv."""
    whitened = gains[..., None] * matvec(factors, vector)
    product = vecmat(whitened, factors)
    denominator = 1 + 2 * jnp.sum(whitened**2, axis=-1, keepdims=True)
    downdate = 2 * whitened / (denominator + jnp.sqrt(denominator))
    return factors - downdate[..., None] * product[..., None, :], product / denominator


def reset_members(state: CurvatureState, keep: jax.Array) -> CurvatureState:
    """Resets Σ to the identity for the members where `keep` is false."""
    identity = jnp.eye(state.factors.shape[-1], dtype=state.factors.dtype)[None]
    return state._replace(factors=jnp.where(keep[:, None, None], state.factors, identity))


@dataclasses.dataclass(frozen=True)
class FullPreconditioner:
    """The exact Σ, with d² elements per member. It is `Projectable`."""

    def init(self, member_count: int, size: int, dtype: jnp.dtype) -> CurvatureState:
        factors = jnp.tile(jnp.eye(size, dtype=dtype)[None], (member_count, 1, 1))
        unused = jnp.zeros((), dtype)
        return CurvatureState(factors, unused, unused, jnp.zeros((), jnp.int32), unused)

    def apply(self, state: CurvatureState, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        return apply_factors(state.factors, vector)

    def update(
        self, state: CurvatureState, vector: jax.Array, gains: jax.Array
    ) -> tuple[CurvatureState, jax.Array]:
        factors, directions = update_factors(state.factors, vector, gains)
        return state._replace(factors=factors), directions

    def project(self, state: CurvatureState, points: jax.Array, projector: Projector) -> jax.Array:
        return projector(state.factors, points)
