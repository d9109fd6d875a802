"""A bound on a linear model's next prediction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core import validation
from metagrad_optax.core.numerics import matvec, max_abs, replace_zeros
from metagrad_optax.domains.base import Domain
from metagrad_optax.preconditioners.base import CurvatureState, Projectable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PredictionBound:
    """The weights w with |w·x| ≤ `limit` for the features x of the round, for losses h(w·x).

    `update` then needs `features`, the x of the current round, and `next_features`, the x of
    the next round. `run_linear` passes both.

    Args:
        limit: A positive number.
    """

    limit: Any

    def __post_init__(self) -> None:
        validation.check_positive("limit", self.limit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slab(Domain):
    """A `PredictionBound` in one round, whose features are known."""

    limit: jax.Array
    features: jax.Array

    def _compute_residuals(self, points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the features and each prediction's excess over the limit, over max|features|."""
        scale = replace_zeros(max_abs(self.features))
        predictions = matvec(points, self.features)
        residuals = predictions - jnp.clip(predictions, -self.limit, self.limit)
        return self.features / scale, residuals / scale

    def measure_violation(self, points: jax.Array) -> jax.Array:
        return jnp.abs(matvec(points, self.features)) / self.limit - 1

    def project(self, point: jax.Array) -> jax.Array:
        normal, residual = self._compute_residuals(point)
        return point - residual * normal / replace_zeros(jnp.sum(normal**2))

    def compute_regret_range(
        self, point: jax.Array, gradient: jax.Array, regrets: jax.Array
    ) -> jax.Array:
        scale = max_abs(self.features)
        slope = jnp.where(scale > 0, max_abs(gradient) / replace_zeros(scale), 0)
        regret_range = (self.limit + jnp.abs(jnp.sum(point * self.features))) * slope
        # A gradient that is not parallel to the features, as under weight decay, has no finite
        # range here. The master only requires that the range bounds its slaves' regrets.
        return jnp.maximum(regret_range, max_abs(regrets))

    def compute_corrections(
        self, points: jax.Array, preconditioner: Projectable, state: CurvatureState
    ) -> jax.Array:
        normal, residuals = self._compute_residuals(points)
        directions, variances = preconditioner.apply(state, normal)
        return -(residuals / replace_zeros(variances))[:, None] * directions
