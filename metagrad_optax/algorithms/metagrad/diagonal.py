"""The families whose Σ is diagonal. A round changes only coordinates with a non-zero gradient."""

import dataclasses

import jax
import jax.numpy as jnp

from metagrad_optax.algorithms.metagrad.families import Family, Lines, Observation
from metagrad_optax.core.control_flow import materialize
from metagrad_optax.core.numerics import global_sum, replace_zeros
from metagrad_optax.preconditioners import diagonal

# The diagonal of the online Newton step, with a scale for each feature.
NEWTON = Family(1 / 3, 1.0)
# AdaGrad's step, with one scale for all features: in text, a larger feature is more important.
ADAGRAD = Family(1 / 3, 1.0)
# A constant step size. Its memory counts the rounds in which a feature is non-zero.
CONSTANT_STEP = Family(1 / 8, 0.1, memory=64)


def _compute_variances(square_sums: jax.Array, observation: Observation) -> list[jax.Array]:
    """Returns the diagonal of each family's Σ."""
    scales = observation.feature_scales
    relative_scales = scales / replace_zeros(jnp.maximum(observation.max_feature_scale, scales))
    adagrad_rates = jax.lax.rsqrt(replace_zeros(square_sums + observation.vector**2))
    return [
        1 / (NEWTON.prior_width**-2 + square_sums),
        ADAGRAD.prior_width**2 * relative_scales * adagrad_rates,
        jnp.full_like(square_sums, CONSTANT_STEP.prior_width**2),
    ]


@dataclasses.dataclass(frozen=True)
class DiagonalFamilies:
    """`Families` on arrays of any shape. The curvature state is each coordinate's sum of v²."""

    track: bool

    @property
    def members(self) -> tuple[Family, ...]:
        return (NEWTON, ADAGRAD, CONSTANT_STEP) if self.track else (NEWTON, ADAGRAD)

    def init(self, initial_point: jax.Array) -> jax.Array:
        return 0 * initial_point  # A product keeps the sharding.

    def rescale(
        self, curvature: jax.Array, lines: Lines, ratios: jax.Array
    ) -> tuple[jax.Array, Lines]:
        _, lines = diagonal.rescale(1 / (1 + NEWTON.prior_width**2 * curvature), lines, ratios)
        return curvature * ratios**2, lines

    def forget(self, curvature: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.where(mask, 0, curvature)

    def update(
        self, curvatures: list, observations: list[Observation]
    ) -> tuple[list, list[list[jax.Array]]]:
        """Damps this round's step by the full matrix vvᵀ, and stores only its diagonal."""
        vectors = [observation.vector for observation in observations]
        variances = map(_compute_variances, curvatures, observations)
        directions = [
            materialize([x * vector for x in family_variances[: len(self.members)]])
            for family_variances, vector in zip(variances, vectors, strict=True)
        ]
        damping_factors = [
            1 / (1 + global_sum(map(jnp.multiply, family_directions, vectors)))
            for family_directions in zip(*directions, strict=True)
        ]
        directions = [list(map(jnp.multiply, x, damping_factors)) for x in directions]
        return [x + vector**2 for x, vector in zip(curvatures, vectors, strict=True)], directions
