"""A sketch, with a diagonal that accumulates what the sketch discards.

Σ = T·Σ′·T, where T = diag(`diagonal_root`) and Σ′ is a plain sketch's Σ for the gradients T·g.
The step size in directions outside the sketch therefore also decreases as data arrives.
"""

import dataclasses

import jax
import jax.numpy as jnp

from metagrad_optax.core.numerics import matmul, vecmat
from metagrad_optax.preconditioners import diagonal, full, sketch
from metagrad_optax.preconditioners.base import CurvatureState, Points

# See `rescale`. At 1, a high rank hardly tightens its prior and overfits noisy data. At 0, it fits
# noise-free data badly.
RESCALE_EXPONENT = 0.7


def _compute_geometric_mean(gains: jax.Array) -> jax.Array:
    return jnp.exp(jnp.mean(jnp.log(gains)))


def _adjust_gains(state: CurvatureState, gains: jax.Array) -> jax.Array:
    """Returns gains that correct for the shared T, which is exact only at the geometric mean gain.

    As the discarded data comes to dominate the priors, every adjusted gain tends to that mean.
    """
    precision = jnp.maximum(jnp.mean(state.diagonal_root**-2), 1)
    return jnp.sqrt(precision / (gains**-2 + (precision - 1) / _compute_geometric_mean(gains) ** 2))


@dataclasses.dataclass(frozen=True)
class SketchDiagonalPreconditioner:
    """Keeps `rank` directions unshrunk, and the rest on the diagonal. It is `Rescalable`."""

    rank: int

    def init(self, member_count: int, size: int, dtype: jnp.dtype) -> CurvatureState:
        state = sketch.init_sketch(member_count, self.rank, size, dtype)
        return state._replace(factors=tuple(state.factors), diagonal_root=jnp.ones(size, dtype))

    def update(
        self, state: CurvatureState, vector: jax.Array, gains: jax.Array
    ) -> tuple[CurvatureState, jax.Array]:
        state = sketch.compress_if_full(self._compress, state, gains)
        adjusted_gains = _adjust_gains(state, gains)
        state, coordinates = sketch.append_row(state, state.diagonal_root * vector)
        # A CPU multiplies a vector by one matrix several times faster than by a stack.
        results = [
            full.update_factors(factor, coordinates, gain)
            for factor, gain in zip(state.factors, adjusted_gains, strict=True)
        ]
        directions = jnp.stack([vecmat(direction, state.sketch_basis) for _, direction in results])
        state = state._replace(factors=tuple(factor for factor, _ in results))
        return state, (adjusted_gains / gains)[:, None] * state.diagonal_root[None] * directions

    def _compress(self, state: CurvatureState, gains: jax.Array) -> CurvatureState:
        values, axes = sketch.compute_principal_axes(state.sketch_rows)
        discarded = matmul(values[self.rank :, None] * axes[self.rank :], state.sketch_basis)
        mean_gain = _compute_geometric_mean(gains)
        shrinkage = jax.lax.rsqrt(1 + 2 * mean_gain**2 * jnp.sum(discarded**2, axis=0))
        state = state._replace(diagonal_root=state.diagonal_root * shrinkage)
        leading_axes = matmul(axes[: self.rank], state.sketch_basis) * shrinkage[None]
        gains = _adjust_gains(state, gains)
        state = sketch.build_state(state, values[: self.rank], leading_axes, gains)
        return state._replace(factors=tuple(state.factors))

    def rescale(
        self, state: CurvatureState, points: Points, ratios: jax.Array
    ) -> tuple[CurvatureState, Points]:
        """Rescales only the diagonal.

        In full, that would undo the fit within the sketch. So its strength is a power of the
        fraction of directions that lie outside the sketch.
        """
        strength = (1 - self.rank / len(ratios)) ** RESCALE_EXPONENT
        variances, points = diagonal.rescale(strength * state.diagonal_root**2, points, ratios)
        return state._replace(diagonal_root=jnp.sqrt(variances / strength)), points

    def forget(self, state: CurvatureState, mask: jax.Array) -> CurvatureState:
        """Resets only the diagonal."""
        return state._replace(diagonal_root=jnp.where(mask, 1, state.diagonal_root))
