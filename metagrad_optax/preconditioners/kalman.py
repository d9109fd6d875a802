"""The Σ of a Kalman filter for a drifting optimum: one full matrix that decays to the identity.

In each round Σ moves a fraction of the way to the identity. That keeps its eigenvalues between the
fraction and 1, far above rounding error, so it stays positive definite without a factorisation.
"""

import jax
import jax.numpy as jnp

from metagrad_optax.core.control_flow import apply_if, materialize
from metagrad_optax.core.numerics import vecmat
from metagrad_optax.preconditioners.padding import get_padded_size, pad_vector


def init_covariance(size: int, dtype: jnp.dtype) -> jax.Array:
    return jnp.eye(get_padded_size(size), dtype=dtype)


def rescale_covariance(covariance: jax.Array, ratios: jax.Array) -> jax.Array:
    """Converts Σ to scales in which coordinate i of a vector is multiplied by `ratios[i]` ≤ 1.

    Each variance is limited to the prior's.
    """

    def rescale(covariance: jax.Array, ratios: jax.Array) -> jax.Array:
        variances = jax.lax.slice_in_dim(covariance.ravel(), 0, None, len(covariance) + 1)
        scaling = materialize(jnp.minimum(1 / pad_vector(ratios, 1), jax.lax.rsqrt(variances)))
        return jnp.outer(scaling, scaling) * covariance

    return apply_if(rescale, jnp.min(ratios) < 1, covariance, ratios)


def update_covariance(
    covariance: jax.Array, vector: jax.Array, decay_rate: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sets Σ to (Σ⁻¹ + vvᵀ)⁻¹, then decays it. Returns the new Σ, and Σv before the decay."""
    padded = pad_vector(vector)
    product = vecmat(padded, covariance)
    denominator = 1 + jnp.sum(padded * product)
    downdate = product * jax.lax.rsqrt(denominator)  # Keeps Σ exactly symmetric.
    posterior = covariance - jnp.outer(downdate, downdate)
    # With constant indices, XLA would store the identity and read it from memory in every round.
    indices = materialize(jnp.arange(len(padded), dtype=vector.dtype) + 0 * downdate)
    identity = (indices[:, None] == indices[None]).astype(vector.dtype)
    return posterior + decay_rate * (identity - posterior), (product / denominator)[: len(vector)]
